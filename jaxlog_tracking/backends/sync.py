"""Sending a stored run to a backend.

`run.json` notes the step up to which each backend is known to hold every row, and only later rows are sent.
That note is made when the backend's `close` returns, also after an error or Ctrl-C. After a kill there is no
note, and `RunInfo.resume_step` tells the backend from where rows may come again.
"""

import contextlib
import copy
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxlog_tracking.backends.base import Backend, RunInfo
from jaxlog_tracking.backends.registry import backend_name
from jaxlog_tracking.errors import JaxLogRuntimeError, RunExistsError
from jaxlog_tracking.rows import Row, Value
from jaxlog_tracking.runs.config import snapshot_config
from jaxlog_tracking.runs.format import MANIFEST_FILE, read_manifest, write_manifest
from jaxlog_tracking.runs.lock import FolderLock
from jaxlog_tracking.runs.media import Entry, load_media
from jaxlog_tracking.runs.parsing.cells import are_whole
from jaxlog_tracking.runs.source import Source, csv_of, folder_of, load, run_paths


def sync(
    path: str | os.PathLike[str],
    backend: Backend,
    *,
    project: str | None = None,
    again: bool = False,
    on_progress: Callable[[int, int], None] = lambda sent, total: None,
) -> int:
    """Send the run, or each of its replicas, and return the number of rows sent.

    `again` forgets what was sent before, so that the backend gets all of it as a new run.
    """
    paths = run_paths(path)
    backend._check_sync()
    backend._prepare()
    sent = 0
    for found in paths:
        # Reading under the lock keeps a tracker from resuming the run in between.
        with _locked(folder_of(found)):
            own = copy.copy(backend) if len(paths) > 1 else backend
            sent += _send(load(found), own, project, again, on_progress)
    return sent


@contextlib.contextmanager
def _locked(folder: Path | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if folder is not None:
            lock = FolderLock(folder)
            try:
                lock.acquire()
            except RunExistsError:
                raise JaxLogRuntimeError(
                    f"A tracker or another sync is using {folder}. Sync it once that has ended."
                ) from None
            stack.callback(lock.release)
        yield


def _send(
    source: Source,
    backend: Backend,
    project: str | None,
    again: bool,
    on_progress: Callable[[int, int], None],
) -> int:
    folder, manifest = source.folder, source.manifest
    if folder is None:
        # A CSV file on its own has no run.json for our notes, nor a folder for the backend's files.
        file = csv_of(source.path)
        folder = file.with_name(f"{file.name}.sync")
        folder.mkdir(exist_ok=True)
        manifest = read_manifest(folder) if (folder / MANIFEST_FILE).exists() else manifest
    name = backend_name(backend)
    if again:
        manifest.backends.pop(name, None)
        manifest.delivered.pop(name, None)
        write_manifest(folder, manifest)
    done = manifest.delivered.get(name)
    total, rows = _rows_after(source, done)
    # TensorBoard may still have rows to forget, after a rewind that it had no part in.
    if done is not None and not total and name != "tensorboard":
        return 0

    def save_ids(ids: Mapping[str, Any]) -> None:
        manifest.backends[name] = snapshot_config(ids)
        write_manifest(folder, manifest)

    def close(failed: bool) -> None:
        backend.close(failed)
        if done is not None:
            manifest.delivered[name] = done
            write_manifest(folder, manifest)

    backend.start(
        RunInfo(
            dir=folder,
            name=manifest.name,
            project=project or manifest.project,
            config=copy.deepcopy(manifest.config),
            resume_step=done,
            replica=manifest.replica,
            group=manifest.group,
            ids=copy.deepcopy(manifest.backends.get(name, {})),
            save_ids=save_ids,
        )
    )
    try:
        for sent, row in enumerate(rows, 1):
            backend.write(row)
            done = row.step
            on_progress(sent, total)
    except BaseException:
        # The first error is the one to report. If this one raises too, nothing is noted as delivered.
        with contextlib.suppress(Exception):
            close(failed=True)
        raise
    close(failed=manifest.status != "finished")
    return total


def _rows_after(source: Source, done: int | None) -> tuple[int, Iterator[Row]]:
    table = source.table
    media: dict[int, dict[str, Entry]] = defaultdict(dict)
    for entry in source.media():
        media[entry["step"]][entry["key"]] = entry
    lines = {step: line for line, step in enumerate(table.steps.tolist())}
    steps = sorted(step for step in lines.keys() | media.keys() if done is None or step > done)
    kinds = {key: int if are_whole(table.series(key)[1]) else float for key in table.columns}
    saved_at = os.path.getmtime(csv_of(source.path) if lines else source.path)

    def row(step: int) -> Row:
        values: dict[str, Value] = {}
        if step in lines:
            cells, present = table.values[lines[step]].tolist(), table.present[lines[step]].tolist()
            values = {key: kinds[key](cells[at]) for key, at in table.columns.items() if present[at]}
        wall_time = values.pop("wall_time", None)
        for key, entry in media.get(step, {}).items():
            values[key] = load_media(source.folder or source.path, entry)
        if not isinstance(wall_time, int | float) or not math.isfinite(wall_time):
            wall_time = saved_at
        return Row(step, float(wall_time), values)

    return len(steps), map(row, steps)
