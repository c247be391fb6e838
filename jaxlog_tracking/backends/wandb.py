"""The Weights & Biases backend."""

import contextlib
import copy
import inspect
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlog_tracking.backends import wandb_login as login
from jaxlog_tracking.backends.base import BUILT_IN_MEDIA, Backend, RunInfo
from jaxlog_tracking.backends.wandb_history import ServerHistory
from jaxlog_tracking.backends.wandb_start import DeletedError, RunStarter, UnreachableError, save_ids
from jaxlog_tracking.backends.wandb_values import STEP_METRIC, in_parts, nameable_key, wandb_values
from jaxlog_tracking.errors import (
    JaxLogRuntimeError,
    JaxLogTypeError,
    JaxLogValueError,
    import_extra,
    suggest,
)
from jaxlog_tracking.media import Table
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.config import snapshot_config
from jaxlog_tracking.runs.format import MANIFEST_FILE, encode, read_manifest, shorten
from jaxlog_tracking.runs.incidents import Incident, describe

_ALERT_PAUSE_SECONDS = 600
_MAX_TAG = 64


class WandbBackend(Backend):
    """Mirrors a run to W&B, with a metric named `step` as the x axis.

    An active `wandb.run`, such as a sweep's, is used and left open. Otherwise the backend makes a run of
    its own, and leaves `wandb.run` alone. Replicas get a run each, and the active run or the sweep's gets
    their mean, over the replicas that have each key. The mean is sent only while the tracker runs. Once you
    have finished a run of your own, `jaxlog sync` sends any rows that the server lacks.

    `WANDB_RUN_ID` names the first run that claims it, and replicas add `-0` and so on. Later runs get a random
    id, whereas the option `id` always continues that run. With `WANDB_RESUME` too, and a `start_step` above 0,
    a new folder continues that W&B run. `WANDB_NAME` names a new run that has no `name`, and `WANDB_RUN_GROUP`
    replaces the replicas' group.

    The keys `_step`, `_runtime`, `_timestamp` and `_wandb` get a trailing `_`. Characters that W&B cannot put
    in the name of a file or an axis are percent-encoded. A media key is shortened to 160 bytes, a table's to
    fit an artifact's name, and a tag to 64. A histogram's bins are joined until there are at most 512. If wandb
    cannot take a table, as while its server is down, it gets the table as text, with a warning.

    Incidents are summary values under `incidents/`. A live run also sends an alert, at most one of each kind in
    ten minutes.

    Args:
        options: Arguments for `wandb.init`, such as `entity`, `tags` or `mode`.

    Attributes:
        run: wandb's run object, once the run has started.

    >>> WandbBackend(entity="my-team", tags=["baseline"], mode="offline").run is None
    True
    """

    accepted_media = BUILT_IN_MEDIA
    thread_per_replica = True

    def __init__(self, **options: Any) -> None:
        for name in ("config", "reinit"):
            if name in options:
                raise JaxLogTypeError(f"WandbBackend sets {name} itself. Pass config to JaxLogTracker.")
        self.options = options
        self.run: Any = None
        self._adopted: Any = None
        self._starter: RunStarter | None = None
        self._is_deleted = False

    def start(self, run: RunInfo) -> None:
        self._wandb = import_extra("wandb", "wandb")
        self._defined, self._notify = {STEP_METRIC}, run.notify
        self._is_preempted, self._is_live = run._is_preempted, run.live
        self._history: ServerHistory | None = None
        if run.replica is not None:
            self._adopted = None
        elif not run.live:
            self._adopted = login.active_run()
        if self._adopted is not None:
            self.run = self._adopted
            # wandb warns of any update to a value that a sweep chose, even to the same value.
            self.update_config(run.config)
            save_ids(run, self.run)
        else:
            self.run = self._start_own(run)
            self.run.define_metric("*", step_metric=STEP_METRIC)
        self._describe(run)
        self.run.define_metric(STEP_METRIC)
        self._row_limit = self.run.settings.x_file_stream_max_line_bytes
        # An adopted run uploads after we have closed, so nothing is known of what arrives.
        self.keeps_rows_local = self.run.offline or self.run.disabled or self._adopted is not None
        self.fills_gaps_at_start = not self.keeps_rows_local
        if self.fills_gaps_at_start:
            self._fill_gap(run)

    def write(self, row: Row) -> None:
        if self._history is not None and self._history.holds(row):
            return
        with contextlib.ExitStack() as files:
            try:
                self._log(row, wandb_values(self._wandb, self.run.id, row, files))
            except Exception as error:
                # Only for a table does wandb need an answer from its server, without which it drops the row.
                texts = {key: x.fallback_media() for key, x in row.values.items() if isinstance(x, Table)}
                if not texts:
                    raise
                row = Row(row.step, row.wall_time, {**row.values, **texts})
                self._log(row, wandb_values(self._wandb, self.run.id, row, files))
                self._notify(f"wandb did not take a Table at step {row.step} ({error}), and got it as text.")

    def update_config(self, config: Mapping[str, Any]) -> None:
        # A sweep warns of each value of its own that it is sent back.
        known = snapshot_config(dict(self.run.config))
        news = {key: value for key, value in config.items() if known.get(key, ...) != value}
        self.run.config.update(news, allow_val_change=True)

    def note_incident(self, incident: Incident) -> None:
        """The summary lists them all. An alert may reach the user's phone, so it is for a run that is going on."""
        self.run.summary[f"incidents/{incident.kind}_{incident.step}"] = describe(incident)
        if self._is_live:
            title = "NaN or infinity" if incident.kind == "nonfinite" else incident.kind.capitalize()
            self.run.alert(title, describe(incident)[:1000], level="WARN", wait_duration=_ALERT_PAUSE_SECONDS)

    def _log(self, row: Row, values: dict[str, object]) -> None:
        if self._adopted is not None:
            values = {nameable_key(key): value for key, value in values.items()}
        if self._history is not None and not (values := self._history.lacking(row, values)):
            return
        for key in values.keys() - self._defined:
            self._define(key)
        for part in in_parts(values, row, self._row_limit):
            # With step=, wandb would drop every row that does not go beyond the last.
            self.run.log(part)

    def flush(self) -> None:
        # SIGTERM brings a flush, and the process may be killed before it can close.
        if self._is_preempted():
            self.run.mark_preempting()

    def close(self, failed: bool) -> None:
        if self._is_preempted():
            self.run.mark_preempting()
            failed = True  # With the exit code 0, W&B would count the run as finished.
        adopted, self._adopted = self._adopted, None
        log = Path(self.run.settings.log_internal)
        if adopted is None:
            self.run.finish(exit_code=int(failed))
        if refusal := _upload_error(log):
            raise JaxLogRuntimeError(f"wandb gave up on an upload: {refusal}")

    def check_can_start(self, live: bool) -> None:
        if not live and login.is_offline(self.options):
            raise JaxLogRuntimeError(
                "W&B is set to offline or disabled, so nothing would reach it. Set WANDB_MODE=online."
            )
        wandb = import_extra("wandb", "wandb")
        known = inspect.signature(wandb.init).parameters
        for name in self.options.keys() - known.keys():
            raise JaxLogTypeError(
                f"WandbBackend takes the options of wandb.init, which has no {name!r}.{suggest(name, known)}"
            )
        login.check_login(self.options, wandb.Settings().base_url)

    def check_project(self, project: str | None) -> None:
        project = self.options.get("project") or project or login.setting("project", self.options)
        # An active run and a sweep have a project of their own.
        if project and login.active_run() is None and not login.setting("sweep_id", {}):
            wandb = import_extra("wandb", "wandb")
            try:
                wandb.Settings(project=project)
            except wandb.errors.UsageError as error:
                raise JaxLogValueError(f"W&B would refuse this project. {error}. Choose another.") from None

    def backend_for_mean(self) -> Backend | None:
        in_sweep = import_extra("wandb", "wandb").setup().settings.sweep_id
        return copy.copy(self) if self._adopted is not None or in_sweep else None

    def is_worth_retrying(self, error: Exception) -> bool:
        return isinstance(error, UnreachableError)

    def reason_to_skip_in_ci(self) -> str | None:
        if os.environ.get("WANDB_MODE") or login.has_credentials(self.options):
            return None
        return "This is CI and there are no W&B credentials, so this run goes to its folder and not to W&B."

    def amend_sync_command(self, command: list[str]) -> list[str]:
        url = login.given_settings(self.options).get("base_url")
        command = [*command, "--again"] if self._is_deleted else command
        return ["env", f"WANDB_BASE_URL={url}", *command] if url else command

    def prepare_on_user_thread(self) -> None:
        # Which run is active must not depend on how soon the background thread gets going.
        self._adopted = login.active_run()
        # This registers wandb's exit hook. The tracker's must run before it, even if `start` never returns.
        import_extra("wandb", "wandb").setup()

    def _start_own(self, run: RunInfo) -> Any:
        # While the server is out of reach, each attempt must ask for the same run.
        if self._starter is None or self._starter.run is not run:
            self._starter = RunStarter(self._wandb, self.options, run)
        self._is_deleted = False
        try:
            return self._starter.start()
        except DeletedError:
            self._is_deleted = True
            raise

    def _describe(self, run: RunInfo) -> None:
        """Pass on the tags and notes, and a name that has changed. Given to `wandb.init`, tags would replace all."""
        earlier = run._described
        tags, earlier_tags = (
            [shorten(tag, _MAX_TAG) for tag in each] for each in (run.tags, earlier.get("tags", ()))
        )
        if tags or earlier_tags:
            kept = [tag for tag in self.run.tags if tag not in earlier_tags]
            self.run.tags = tuple(dict.fromkeys([*kept, *tags]))
        if run.notes != earlier.get("notes", ""):
            # wandb sends no notes that are empty.
            self.run.notes = encode(run.notes).decode() or " "
        if run.name != earlier.get("name", run.name):
            self.run.name = run.name
            save_ids(run, self.run)

    def _define(self, key: str) -> None:
        """Give a key the step axis, unless the wildcard does. That would also move an adopted run's own charts."""
        self._defined.add(key)
        escapes_wildcard = "." in key or key.startswith("_")
        if self._adopted is not None or (escapes_wildcard and key == nameable_key(key)):
            # A bare dot would mean a nested key.
            self.run.define_metric(key.replace(".", r"\."), step_metric=STEP_METRIC)

    def _fill_gap(self, run: RunInfo) -> None:
        """Send the kept rows that the server lacks."""
        if self.run.resumed:
            self._history = ServerHistory(self.run, login.api_key(self.options))
        if run.live:
            if run.resume_step is not None:
                for row in run.read_rows(self._known_until(run) + 1):
                    self.write(row)
            # A new row must not be taken for an old one, whatever the clock of this host says.
            self._history = None

    def _known_until(self, run: RunInfo) -> float:
        """The step up to which `run.json` vouches for the server's rows."""
        if not self.run.resumed or not (run.dir / MANIFEST_FILE).exists():
            return -math.inf
        manifest = read_manifest(run.dir)
        ours = (name for name, ids in manifest.backends.items() if ids.get("id") == self.run.id)
        return manifest.delivered.get(next(ours, ""), -math.inf)


def _upload_error(log: Path) -> str | None:
    """wandb's `finish` returns normally after the server has refused rows. Only its log tells."""
    if not log.exists():
        return None
    with open(log, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            is_error = '"level":"ERROR' in line and ("filestream" in line or "upload" in line)
            if is_error or "history line too long" in line:
                return str(json.loads(line)["msg"])[:300]
    return None
