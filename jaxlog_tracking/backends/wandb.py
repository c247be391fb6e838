"""The Weights & Biases mirror."""

import contextlib
import inspect
import json
import math
import re
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlog_tracking.backends.base import Backend, RunInfo, UnreachableError
from jaxlog_tracking.backends.wandb_login import active_run, api_key, check_login, given_settings, is_offline
from jaxlog_tracking.backends.wandb_queries import last_row
from jaxlog_tracking.backends.wandb_values import STEP_METRIC, wandb_values
from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogTypeError, import_extra, suggest
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.format import METRICS_FILE, read_manifest
from jaxlog_tracking.runs.stored import merged_rows

_ID_FIELDS = ("id", "entity", "project")
# wandb gives these the same class as a refusal.
_PASSING_ERROR = re.compile("timed out|deadline exceeded|while retrying|giving up|is in use", re.IGNORECASE)
# wandb.init changes state that all runs share.
_init_lock = threading.Lock()


class WandbBackend(Backend):
    """Mirrors a run to W&B, with a metric named `step` as the x axis.

    An active `wandb.run`, such as a sweep's, is used and left open. Otherwise the backend makes a run of
    its own, and leaves `wandb.run` alone.

    Args:
        options: Arguments for `wandb.init`, such as `entity`, `tags` or `mode`.

    Attributes:
        run: wandb's run object, once the run has started.

    >>> WandbBackend(entity="my-team", tags=["baseline"], mode="offline").run is None
    True
    """

    _thread_per_replica = True

    def __init__(self, **options: Any) -> None:
        for name in ("config", "reinit"):
            if name in options:
                raise JaxLogTypeError(f"WandbBackend sets {name} itself. Pass config to JaxLogTracker.")
        self.options = options
        self.run: Any = None
        self._adopted: Any = None
        self._new_id: str | None = None

    def start(self, run: RunInfo) -> None:
        self._wandb = import_extra("wandb", "wandb")
        self._defined: set[str] = {STEP_METRIC, "_timestamp"}
        self._arrived_until = (-math.inf, -math.inf)
        if run.replica is not None:
            self._adopted = None
        elif not run.live:
            self._adopted = active_run()
        if self._adopted is not None:
            self.run = self._adopted
            self.run.config.update(dict(run.config), allow_val_change=True)
        else:
            self.run = self._init(run)
            self._new_id = None
            self.run.define_metric("*", step_metric=STEP_METRIC)
        self.run.define_metric(STEP_METRIC)
        if not self.run.disabled:  # A disabled run makes these up.
            _save_ids(run, {key: getattr(self.run, key) for key in (*_ID_FIELDS, "name")})
        # An adopted run uploads after we have closed, so nothing is known of what arrives.
        self._stays_local = self.run.offline or self.run.disabled or self._adopted is not None
        self._fills_gaps = not self._stays_local
        if self._fills_gaps:
            self._fill_gap(run)

    def write(self, row: Row) -> None:
        step, wall_time = self._arrived_until
        if row.step <= step and row.wall_time <= wall_time:
            return
        values = wandb_values(self._wandb, row)
        if self._adopted is not None:
            # A wildcard would also move the user's own charts to our axis.
            for key in values.keys() - self._defined:
                self._defined.add(key)
                if "*" not in key:
                    self.run.define_metric(key, step_metric=STEP_METRIC)
        # With step=, wandb would drop every row that does not go beyond the last.
        self.run.log(values)

    def close(self, failed: bool) -> None:
        adopted, self._adopted = self._adopted, None
        log = Path(self.run.settings.log_internal)
        if adopted is None:
            self.run.finish(exit_code=int(failed))
        if refusal := _upload_error(log):
            raise JaxLogRuntimeError(f"wandb gave up on an upload: {refusal}")

    def _check_setup(self) -> None:
        wandb = import_extra("wandb", "wandb")
        known = inspect.signature(wandb.init).parameters
        for name in self.options.keys() - known.keys():
            raise JaxLogTypeError(
                f"WandbBackend takes the options of wandb.init, which has no {name!r}.{suggest(name, known)}"
            )
        check_login(self.options, wandb.Settings().base_url)

    def _check_sync(self) -> None:
        if is_offline(self.options):
            raise JaxLogRuntimeError(
                "W&B is set to offline or disabled, so nothing would reach it. Set WANDB_MODE=online."
            )
        self._check_setup()

    def _sync_command(self, command: list[str]) -> list[str]:
        url = given_settings(self.options).get("base_url")
        return ["env", f"WANDB_BASE_URL={url}", *command] if url else command

    def _prepare(self) -> None:
        # Which run is active must not depend on how soon the background thread gets going.
        self._adopted = active_run()
        # This registers wandb's exit hook. The tracker's must run before it, even if `start` never returns.
        import_extra("wandb", "wandb").setup()

    def _init(self, run: RunInfo) -> Any:
        self._new_id = self._new_id or secrets.token_hex(6)  # The same in every attempt.
        chosen = {"id": self._wandb.setup().settings.run_id, **self.options}
        for key in ("id", "name"):
            if chosen.get(key) and run.replica is not None:
                chosen[key] = f"{chosen[key]}-{run.replica}"
        options: dict[str, Any] = {"id": self._new_id, "dir": run.dir}
        options.update(project=run.project, name=run.name, group=run.group)
        for overrides in (chosen, run.ids):
            options |= {key: value for key, value in overrides.items() if value is not None}
        # Saved first, so that `jaxlog sync` and a resumed run find the same run whatever happens next.
        _save_ids(run, options)
        options["settings"] = self._settings(run)
        if options["id"] != self._new_id and not is_offline(self.options):
            options.setdefault("resume", "allow")
        try:
            with _init_lock:
                return self._wandb.init(
                    **options, config=dict(run.config), allow_val_change=True, reinit="create_new"
                )
        except Exception as error:
            if isinstance(error, self._wandb.errors.CommError):
                # wandb's service would keep the id of a failed attempt "in use" for good.
                with contextlib.suppress(Exception):
                    self._wandb.setup().assert_service().inform_finish(options["id"])
            if _PASSING_ERROR.search(str(error)):
                raise UnreachableError(f"W&B did not answer: {error}") from error
            raise

    def _settings(self, run: RunInfo) -> dict[str, Any]:
        # Unbounded, these two waits would go on in wandb's own exit hook after the tracker has given up.
        patience = min(max(0.8 * run.close_timeout, 1), 86_400)
        settings: dict[str, Any] = {
            "finish_timeout": patience,
            "finish_timeout_raises": True,
            "init_timeout": min(max(patience, 3), 20),
        }
        if run.replica:  # One copy of the process's output and system charts is enough.
            settings.update(console="off", x_disable_stats=True, silent=True)
        return settings | given_settings(self.options)

    def _fill_gap(self, run: RunInfo) -> None:
        """Send the kept rows that the server lacks."""
        if self.run.resumed:
            # A summary can arrive without its rows, so it serves only where the history does not tell.
            key, summary = api_key(self.options), self.run.summary
            if not key or (last := last_row(self.run, key)) is None:
                last = summary
            step, wall_time = last.get(STEP_METRIC, summary.get(STEP_METRIC)), last.get("_timestamp")
            if isinstance(step, int | float) and isinstance(wall_time, int | float):
                self._arrived_until = (step, wall_time)
        if not run.live:
            return
        if run.resume_step is not None and (run.dir / METRICS_FILE).exists():
            for row in merged_rows(run.dir, self._known_until(run) + 1):
                if row.step <= run.resume_step:
                    self.write(row)
        # A new row must not be taken for an old one, whatever the clock of this host says.
        self._arrived_until = (-math.inf, -math.inf)

    def _known_until(self, run: RunInfo) -> float:
        """The step up to which `run.json` vouches for the server's rows."""
        manifest = read_manifest(run.dir)
        ours = (name for name, ids in manifest.backends.items() if ids.get("id") == self.run.id)
        return manifest.delivered.get(next(ours, ""), -math.inf) if self.run.resumed else -math.inf


def _save_ids(run: RunInfo, fields: Mapping[str, Any]) -> None:
    ids = {key: fields.get(key) or None for key in _ID_FIELDS}
    # Taking the run up again must not rename it.
    run.save_ids(ids if fields.get("name") in (None, run.name) else ids | {"name": fields["name"]})


def _upload_error(log: Path) -> str | None:
    """wandb's `finish` returns normally after the server has refused rows. Only its log tells."""
    if not log.exists():
        return None
    with open(log, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if '"level":"ERROR' in line and ("filestream" in line or "upload" in line):
                return str(json.loads(line)["msg"])[:300]
    return None
