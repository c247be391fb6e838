"""The MLflow backend."""

import functools
import hashlib
import io
import json
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlog_tracking.backends.base import BUILT_IN_MEDIA, Backend, RunInfo, without_password
from jaxlog_tracking.errors import JaxLogRuntimeError, import_extra
from jaxlog_tracking.media import Audio, Histogram, Image, Media, Table, Text, Video
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.config import flatten_config
from jaxlog_tracking.runs.format import encode

_MAX_METRICS, _MAX_PARAMS = 1000, 100
_MAX_PARAM_CHARS, _MAX_TAG_CHARS = 6000, 5000
# MLflow shows a JSON file as a table if this tag lists it.
_TABLES_TAG = "mlflow.loggedArtifacts"
_NOTES_TAG = "mlflow.note.content"
# A request may have a million bytes. Beside its key and value, an entry takes less than 150.
_MAX_BYTES, _ENTRY_BYTES = 990_000, 150
_MAX_KEY, _MAX_FOLDER = 250, 100
_HASHED = re.compile(r"__[0-9a-f]{10}\Z")
_SEND_SECONDS = 1.0
_NAME_AN_EXPERIMENT = "Name one, with project= or jaxlog sync --project."
# The client gives a failed request the error code of any internal error, so only its words tell.
_OUT_OF_REACH = re.compile(r"API request to .* failed with (exception|timeout|error code (408|429|5\d\d))")
_DESTINATION_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID")


class MLflowBackend(Backend):
    """Mirrors a run to MLflow: numbers as metrics, the config as params, and the rest as artifacts.

    A run that is active in MLflow is adopted, and left open. Replicas get a run each, with a shared tag `group`.

    Metrics are sent within two seconds, and SQL stores keep infinity as the greatest float. A param is cut to
    6,000 characters. It cannot change, so a new value becomes the tag `config.KEY`. The tracker's tags become tags
    with an empty value, and its notes the description.

    Media go to `images/KEY/STEP.png`, and likewise under `text`, `histograms`, `videos`, `audio` and `tables`.
    MLflow's pages list only the latest 80 or so tables.

    Args:
        tracking_uri: By default, MLflow's own: `mlflow.set_tracking_uri` or `MLFLOW_TRACKING_URI`.
        experiment: By default, the tracker's `project`, or else MLflow's current experiment.
        tags: Tags for a new run.

    >>> backend = MLflowBackend(tracking_uri="sqlite:///mlflow.db", tags={"team": "vision"})
    """

    accepted_media = BUILT_IN_MEDIA
    idle_flush_seconds = _SEND_SECONDS

    def __init__(
        self,
        *,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._tracking_uri, self._experiment, self._tags = tracking_uri, experiment, dict(tags or {})
        self._active_id: str | None = None
        self._attempt: RunInfo | None = None

    def check_can_start(self, live: bool) -> None:
        import_extra("mlflow", "mlflow")

    def amend_sync_command(self, command: list[str]) -> list[str]:
        # `mlflow.set_tracking_uri` and `mlflow.set_experiment` set these variables, for this process alone.
        settings = {name: os.environ.get(name) for name in _DESTINATION_VARIABLES}
        if uri := self._tracking_uri or settings["MLFLOW_TRACKING_URI"]:
            settings["MLFLOW_TRACKING_URI"] = without_password(str(uri))
        prefix = [f"{name}={value}" for name, value in settings.items() if value]
        project = ["--project", self._experiment] if self._experiment else []
        return [*(["env", *prefix] if prefix else []), *command, *project]

    def prepare_on_user_thread(self) -> None:
        # MLflow's active run belongs to the thread that started it.
        self._active_id = _active_run_id()

    def start(self, run: RunInfo) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        if self._attempt is not run:
            # An attempt that fails halfway may have made the run, which the next must then take up.
            self._attempt, self._id = run, run.ids.get("run_id")
        self._client = self._connect()
        self._waiting: list[Any] = []
        self._sent_at = -math.inf
        self._lost = False
        stored = self._open(run)
        self._id = stored.info.run_id
        run.save_ids({"run_id": self._id})
        # MLflow forgets nothing, so what may come a second time is looked up first.
        self._unchecked, self._resume_step = set(stored.data.metrics), run.resume_step
        self._stored: dict[str, dict[int, set[float | None]]] = {}
        self._send_config(run.config, stored.data.params)
        self._describe(run, stored.data.tags)

    def write(self, row: Row) -> None:
        for key, value in row.values.items():
            if not isinstance(value, int | float):
                self._send_media(key, row.step, value)
            elif not self._is_stored(name := legal_key(key), row.step, float(value)):
                metric = self._mlflow.entities.Metric(name, float(value), int(row.wall_time * 1000), row.step)
                self._waiting.append(metric)
        if len(self._waiting) >= _MAX_METRICS or time.monotonic() > self._sent_at + _SEND_SECONDS:
            self.flush()

    def flush(self) -> None:
        # The client has retried by the time that it raises, and keeping the rows would let memory grow.
        waiting, self._waiting = self._waiting, []
        try:
            for batch in _batches(waiting, _MAX_METRICS):
                self._client.log_batch(self._id, metrics=batch, synchronous=True)
        except BaseException:
            self._lost = True
            raise
        finally:
            self._sent_at = time.monotonic()

    def close(self, failed: bool) -> None:
        try:
            self.flush()
        finally:
            if not self._adopted:
                self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")
        if self._lost:
            raise JaxLogRuntimeError("MLflow did not take some of the rows.")

    def is_worth_retrying(self, error: Exception) -> bool:
        return _is_out_of_reach(error)

    def _connect(self) -> Any:
        try:
            return self._mlflow.MlflowClient(self._tracking_uri)
        except Exception as error:
            if _is_out_of_reach(error):
                raise
            uri = str(self._tracking_uri or self._mlflow.get_tracking_uri())
            message = (
                f"MLflow has no usable store at {uri}. Set MLFLOW_TRACKING_URI to a tracking server, or to a "
                "database such as sqlite:///mlflow.db, for which mlflow-skinny needs: pip install sqlalchemy "
                f"alembic. MLflow said: {str(error).strip()}"
            )
            raise JaxLogRuntimeError(without_password(message)) from error

    def _open(self, run: RunInfo) -> Any:
        active = self._active_id or _active_run_id()
        own = self._id or (active if run.replica is None else None)
        self._adopted = own is not None and own == active
        if own:
            return self._reopen(own)
        tags = self._tags | ({"group": run.group} if run.group else {})
        if active:
            experiment = self._client.get_run(active).info.experiment_id
            tags["mlflow.parentRunId"] = active
        else:
            experiment = self._usable_experiment(self._experiment or run.project)
        try:
            return self._client.create_run(experiment, tags=tags, run_name=run.name)
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                raise JaxLogRuntimeError(
                    f"MLflow has no experiment with the id {experiment}. {_NAME_AN_EXPERIMENT}"
                ) from error
            if not _is_out_of_reach(error):
                self._check_not_deleted(experiment)
            raise

    def _check_not_deleted(self, experiment_id: str) -> None:
        if (experiment := self._client.get_experiment(experiment_id)).lifecycle_stage == "deleted":
            raise JaxLogRuntimeError(
                f"The MLflow experiment {experiment.name!r} was deleted. Bring it back with: mlflow experiments "
                f"restore -x {experiment_id}. Or choose another, with project= or jaxlog sync --again --project."
            )

    def _reopen(self, run_id: str) -> Any:
        try:
            stored = self._client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            stored = None
        if stored is not None and stored.info.lifecycle_stage == "deleted":
            self._check_not_deleted(stored.info.experiment_id)
        if stored is None or stored.info.lifecycle_stage == "deleted":
            raise JaxLogRuntimeError(
                f"MLflow has no run {run_id}. Check the tracking URI, or use jaxlog sync --again."
            )
        if not self._adopted:
            self._client.update_run(run_id, status="RUNNING")
        return stored

    def _usable_experiment(self, name: str | None) -> str:
        """The id of the experiment with this name, or without one, of MLflow's current experiment."""
        from mlflow.tracking.default_experiment.registry import get_experiment_id

        if name := name or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            return self._named_experiment(name)
        # `mlflow.set_experiment` sets this variable. The default comes from providers, and Databricks has none.
        if not (found := os.environ.get("MLFLOW_EXPERIMENT_ID") or get_experiment_id()):
            raise JaxLogRuntimeError(f"This MLflow server has no default experiment. {_NAME_AN_EXPERIMENT}")
        return found

    def _named_experiment(self, name: str) -> str:
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except self._mlflow.MlflowException as error:
                # The jobs of a sweep start together, and one of them wins.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return str((experiment or self._client.get_experiment_by_name(name)).experiment_id)

    def _describe(self, run: RunInfo, stored: Mapping[str, str]) -> None:
        """Pass on the tags and notes, and a name that has changed. A tag becomes a key with an empty value."""
        earlier, tags = run._described, dict.fromkeys(map(legal_key, run.tags))
        for key in tags.keys() - stored.keys():
            self._client.set_tag(self._id, key, "")
        for key in set(map(legal_key, earlier.get("tags", ()))) - tags.keys():
            if stored.get(key) == "":
                self._client.delete_tag(self._id, key)
        if run.notes != earlier.get("notes", ""):
            self._client.set_tag(self._id, _NOTES_TAG, encode(run.notes).decode()[:_MAX_TAG_CHARS])
        if run.name != earlier.get("name", run.name):
            self._client.update_run(self._id, name=run.name)

    def update_config(self, config: Mapping[str, Any]) -> None:
        self._send_config(config, self._client.get_run(self._id).data.params)

    def _send_config(self, config: Mapping[str, Any], stored: Mapping[str, str]) -> None:
        params, tags = [], []
        for key, value in flatten_config(config).items():
            name, text = legal_key(key), encode(str(value)).decode()[:_MAX_PARAM_CHARS]
            if name not in stored:
                params.append(self._mlflow.entities.Param(name, text))
            elif stored[name] != text:  # A param can never change.
                tags.append(self._mlflow.entities.RunTag(legal_key(f"config.{key}"), text))
        for kind, entries in (("params", params), ("tags", tags)):
            for batch in _batches(entries, _MAX_PARAMS):
                self._client.log_batch(self._id, **{kind: batch}, synchronous=True)

    def _is_stored(self, name: str, step: int, value: float) -> bool:
        if name in self._unchecked:
            self._stored[name] = {}
            for metric in self._client.get_metric_history(self._id, name):
                if self._resume_step is None or metric.step > self._resume_step:
                    self._stored[name].setdefault(metric.step, set()).add(_as_stored(metric.value))
            self._unchecked.remove(name)
        return name in self._stored and _as_stored(value) in self._stored[name].pop(step, ())

    def _send_media(self, key: str, step: int, value: Media) -> None:
        path = f"{artifact_folder(key)}/{step}"
        if isinstance(value, Histogram):
            self._client.log_dict(self._id, value.to_fields(), f"histograms/{path}.json")
        elif isinstance(value, Text):
            self._client.log_text(self._id, encode(value.text).decode(), f"text/{path}.txt")
        elif isinstance(value, Image):
            import PIL.Image

            with PIL.Image.open(io.BytesIO(value.png)) as picture:
                self._client.log_image(self._id, picture, f"images/{path}.png")
        elif isinstance(value, Video):
            self._send_file(value.mp4, f"videos/{path}.mp4")
        elif isinstance(value, Audio):
            self._send_file(value.wav, f"audio/{path}.wav")
        elif isinstance(value, Table):
            self._send_table(value, f"tables/{path}.json")

    def _send_file(self, data: bytes, path: str) -> None:
        folder, _, name = path.rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name).write_bytes(data)
            self._client.log_artifact(self._id, str(Path(scratch, name)), folder)

    def _send_table(self, table: Table, path: str) -> None:
        """What `log_table` would store. That needs pandas, rounds floats, and appends a table that comes again."""
        # A browser's JSON has no NaN or infinity.
        rows = [
            [str(x) if isinstance(x, float) and not math.isfinite(x) else x for x in row]
            for row in table.rows
        ]
        self._send_file(json.dumps({"columns": list(table.columns), "data": rows}).encode(), path)
        listed = json.loads(self._client.get_run(self._id).data.tags.get(_TABLES_TAG, "[]"))
        listed = [*(entry for entry in listed if entry["path"] != path), {"path": path, "type": "table"}]
        for oldest in [entry for entry in listed if entry["path"].startswith("tables/")]:
            if len(json.dumps(listed)) > _MAX_TAG_CHARS:
                listed.remove(oldest)
        self._client.set_tag(self._id, _TABLES_TAG, json.dumps(listed))


def _active_run_id() -> str | None:
    """The run of `mlflow.start_run`, or the one that `mlflow run` made for this process."""
    active = import_extra("mlflow", "mlflow").active_run()
    return str(active.info.run_id) if active else os.environ.get("MLFLOW_RUN_ID")


def _is_out_of_reach(error: Exception) -> bool:
    """Whether a tracking server or a database server did not answer. SQLite has none to wait for."""
    if type(error).__name__ == "OperationalError":
        return "sqlite3" not in str(error) or "locked" in str(error)
    return getattr(error, "error_code", "") == "TEMPORARILY_UNAVAILABLE" or bool(
        _OUT_OF_REACH.search(str(error))
    )


def _as_stored(value: float) -> float | None:
    """SQL stores keep infinity as the greatest float, and NaN does not equal itself."""
    return None if math.isnan(value) else max(-sys.float_info.max, min(value, sys.float_info.max))


def _batches(entries: Sequence[Any], most: int) -> Iterator[list[Any]]:
    batch: list[Any] = []
    used = 0
    for entry in entries:
        size = len(json.dumps([entry.key, entry.value])) + _ENTRY_BYTES
        if len(batch) == most or used + size > _MAX_BYTES:
            yield batch
            batch, used = [], 0
        batch.append(entry)
        used += size
    if batch:
        yield batch


@functools.lru_cache(maxsize=2**16)
def legal_key(key: str) -> str:
    """The name of a metric or a param.

    >>> legal_key("eval/loss"), legal_key("top[5]")
    ('eval/loss', 'top_5___e910a5e54a')
    """
    # MLflow allows the colon, but not on Windows.
    parts = re.sub(r"[^\w./\- ]", "_", key).split("/")
    name = "/".join(re.sub(r"\A(\.\.|\.?\Z)", "_", part) for part in parts)
    return _marked(name, key, _MAX_KEY)


def artifact_folder(key: str) -> str:
    """One path component that every file system takes."""
    return _marked(re.sub(r"[^a-z0-9_-]", "_", key.lower()) or "_", key, _MAX_FOLDER)


def _marked(name: str, key: str, limit: int) -> str:
    """The name, ending in a hash of its key if it had to change.

    So two keys never share a name, and a resumed run finds the same names without keeping a list of them.
    """
    if name == key and len(key) <= limit and not _HASHED.search(key):
        return key
    digest = hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()[:10]
    return f"{name[: limit - 12]}__{digest}"
