"""Sending a run folder's rows to backends: live under a tracker, or afterwards with `jaxlog sync`.

Both ways use a `Mirror`, which is one backend following one run folder. It starts the backend, gives it rows, and
records in `run.json` the step up to which the backend has them all, so that a later sync sends only the rest. That
record advances only after the backend's `close` has returned, so a kill never leaves it too high.

- `sync` drives a mirror on the calling thread, and raises its errors.
- `LiveDelivery` drives a tracker's mirrors in the background. Each has a `_Feed`, the queue of its rows, which a
  `_FeedThread` empties. If a backend raises or hangs, training goes on and the user gets one warning.
"""

import atexit
import contextlib
import copy
import dataclasses
import functools
import math
import os
import shlex
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from jaxlog_tracking.backends.base import Backend, RunInfo, without_password
from jaxlog_tracking.backends.mean import ReplicaMean
from jaxlog_tracking.backends.registry import backend_name
from jaxlog_tracking.errors import JaxLogRuntimeError, Once, RunExistsError
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.config import snapshot_config
from jaxlog_tracking.runs.folder import LineNumbers, RunFolder
from jaxlog_tracking.runs.format import MANIFEST_FILE, Manifest, read_manifest, write_manifest
from jaxlog_tracking.runs.incidents import read_incidents
from jaxlog_tracking.runs.lock import FolderLock
from jaxlog_tracking.runs.reader import (
    StoredRun,
    appended_rows,
    folder_of,
    load_replicas,
    merged_rows,
    run_paths,
)
from jaxlog_tracking.runs.remote import uploading_changes
from jaxlog_tracking.runs.sources import sync_folder
from jaxlog_tracking.runs.writer import RunWriter

# The memory for rows that one backend has not taken yet. Further rows are read back from the run folder.
QUEUE_BYTES = 8 * 2**20
_RETRY_SECONDS = 5.0


class Mirror:
    """One backend following one run folder.

    Args:
        name: The name under which `run.json` keeps this backend's ids and progress.
        editing_manifest: Opens a block in which the manifest can be changed, and has it saved.
        info: The `RunInfo` for the backend, which is completed here from the manifest.

    Attributes:
        started: Whether the backend's `start` returned.
        closed: Whether the backend's `close` returned. Only then are the rows that it took known to have arrived.
        missed_from: The least step of a row that the backend refused or was never given.
        least_step: The least step of all rows that this process has made for it.
    """

    def __init__(
        self,
        backend: Backend,
        name: str,
        manifest: Manifest,
        editing_manifest: Callable[[], AbstractContextManager[Manifest]],
        info: RunInfo,
    ) -> None:
        self.backend, self._name, self._editing_manifest = backend, name, editing_manifest
        self.started = self.closed = self._is_recorded = self._has_earlier_rows = False
        self.missed_from = self.least_step = math.inf
        self._delivered_before = manifest.delivered.get(name, -math.inf)
        self._description, self._inherited_note = manifest.description, f"{name}/inherited"
        is_known = name in manifest.delivered or self._inherited_note in manifest.backends
        self._lacks_inherited = manifest.parent is not None and not is_known
        self.tell_once = Once(info.notify)
        self.run = dataclasses.replace(
            info,
            name=manifest.name,
            project=info.project or manifest.project,
            tags=tuple(manifest.tags),
            notes=manifest.notes,
            _described=manifest.described.get(name, {}),
            config=copy.deepcopy(manifest.config),
            replica=manifest.replica,
            group=manifest.group,
            ids=copy.deepcopy(manifest.backends.get(name, {})),
            save_ids=self._save_ids,
            read_rows=lambda first_step: map(self._with_accepted_media, info.read_rows(first_step)),
        )

    def start(self) -> None:
        self.backend.start(self.run)
        self.started = True
        if not self.backend.keeps_rows_local and not self._is_recorded:
            with self._editing_manifest() as manifest:
                manifest.described[self._name] = self._description

    def send_inherited(self, rows: Iterable[Row]) -> None:
        """Give the backend of a fork the rows that the folder began with, unless it has had them or fetches them."""
        if self._lacks_inherited and not self.backend.fills_gaps_at_start:
            for row in rows:
                self.write(row)
            self.backend.flush()
            self._has_earlier_rows = True
            if not self._is_recorded:
                with self._editing_manifest() as manifest:
                    manifest.backends[self._inherited_note] = {}

    def write(self, row: Row) -> None:
        self.backend.write(self._with_accepted_media(row))

    def close(self, failed: bool) -> None:
        self.backend.close(failed)
        self.closed = True

    def record_delivered(self, last_step: int | None) -> None:
        """Record in `run.json` the step up to which the backend has every row. The run ends at `last_step`.

        If this process cannot vouch for its rows, the earlier record stays, lowered to before the first of them. After
        this call, the mirror no longer changes the manifest.
        """
        backend, before, resume_step = self.backend, self._delivered_before, self.run.resume_step
        had_all = resume_step is None or before >= resume_step or backend.fills_gaps_at_start
        had_all |= self._has_earlier_rows
        if self.closed and had_all and not backend.keeps_rows_local and last_step is not None:
            step = min(last_step, self.missed_from - 1)
        else:
            step = min(before, self.least_step - 1)
        self._is_recorded = True
        with self._editing_manifest() as manifest:
            manifest.delivered.pop(self._name, None)
            if step > -math.inf:
                manifest.delivered[self._name] = int(step)

    def _save_ids(self, ids: Mapping[str, object]) -> None:
        # A backend that outlives `close_timeout` may call this when the folder has another writer.
        if not self._is_recorded:
            with self._editing_manifest() as manifest:
                manifest.backends[self._name] = snapshot_config(ids)

    def _with_accepted_media(self, row: Row) -> Row:
        """A copy of the row in which media that the backend cannot take are replaced by a fallback or left out.

        The row itself is not changed, because other mirrors hold it too.
        """
        values, accepted = dict(row.values), self.backend.accepted_media
        for key, value in row.values.items():
            if not isinstance(value, int | float) and not isinstance(value, accepted):
                try:
                    fallback, cause = value.fallback_media(), ""
                except Exception as error:
                    fallback, cause = None, f" Its fallback_media raised {error!r}."
                if isinstance(fallback, accepted):
                    values[key] = fallback
                else:
                    del values[key]
                    kind = type(value).__name__
                    self.tell_once(f"The backend {self._name} cannot show a {kind}, and skips those.{cause}")
        return Row(row.step, row.wall_time, values)


def sync(
    path: str | os.PathLike[str],
    backend: Backend,
    *,
    project: str | None = None,
    again: bool = False,
    step_names: Sequence[str] = (),
    on_progress: Callable[[int, int], None] = lambda sent, total: None,
) -> int:
    """Send the run, or each of its replicas, and return the number of rows sent.

    `again` forgets what was sent before, so that the backend gets all of it as a new run.
    """
    paths = run_paths(path)
    backend.check_can_start(live=False)
    backend.prepare_on_user_thread()
    sent = 0
    with uploading_changes(path):
        for found in paths:
            # Reading under the lock keeps a tracker from resuming the run in between.
            with _locked(folder_of(found)):
                for stored in (runs := load_replicas(found, step_names)):
                    own = copy.copy(backend) if len(paths) > 1 or len(runs) > 1 else backend
                    sent += _send(stored, own, project, again, on_progress)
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
    stored: StoredRun,
    backend: Backend,
    project: str | None,
    again: bool,
    on_progress: Callable[[int, int], None],
) -> int:
    """Send the rows of one run that the backend does not have yet, and return how many those were."""
    folder, manifest = stored.folder, stored.manifest
    if folder is None:
        # A run from elsewhere has no run.json for our notes, nor a folder for the backend's files.
        folder = sync_folder(stored.path)
        folder.mkdir(parents=True, exist_ok=True)
        manifest = read_manifest(folder) if (folder / MANIFEST_FILE).exists() else manifest

    @contextlib.contextmanager
    def editing_manifest() -> Iterator[Manifest]:
        yield manifest
        write_manifest(folder, manifest)

    name = backend_name(backend)
    if again:
        with editing_manifest():
            manifest.backends.pop(name, None)
            manifest.delivered.pop(name, None)
            manifest.described.pop(name, None)
    last_step = manifest.delivered.get(name)
    if stored.folder is None:
        # The record of delivered steps refers to one step column, and would be wrong for another.
        note, column = manifest.backends.setdefault(f"{name}/steps", {}), stored.columns.step_name
        if last_step is not None and note.get("column", column) != column:
            raise JaxLogRuntimeError(
                f"{name} has {stored.path} with the steps of {note['column']!r}, not {column!r}. "
                "Give that column as --step, or send a new run with --again."
            )
        note["column"] = column
    first_step = -math.inf if last_step is None else last_step + 1
    steps = {*stored.columns.steps.tolist(), *(line["step"] for line in stored.media())}
    total = sum(step >= first_step for step in steps)
    if (
        last_step is not None
        and not total
        and not backend.rewinds_at_start
        and manifest.is_described_to(name)
    ):
        return 0

    info = RunInfo(dir=folder, name="", project=project, resume_step=last_step, read_rows=stored.rows)
    mirror = Mirror(backend, name, manifest, editing_manifest, info)
    mirror.start()
    try:
        for sent, row in enumerate(stored.rows(first_step), 1):
            mirror.write(row)
            last_step = row.step
            on_progress(sent, total)
        for incident in read_incidents(folder):
            if incident.step >= first_step:
                backend.note_incident(incident)
    except BaseException:
        # The first error is the one to report.
        with contextlib.suppress(Exception):
            mirror.close(failed=True)
        raise
    else:
        mirror.close(failed=manifest.status != "finished")
    finally:
        mirror.record_delivered(last_step)
    return total


class LiveDelivery:
    """Starts a mirror for each backend and open run folder, and feeds it in the background.

    Args:
        info: The part of `RunInfo` that all mirrors share. Its `dir` is the tracker's.
        at_exit: The tracker's exit hook, which has to run before any hook that a backend registers.
    """

    def __init__(
        self, backends: Sequence[Backend], writer: RunWriter, info: RunInfo, at_exit: Callable[[], object]
    ) -> None:
        self._writer, self._info, self._at_exit = writer, info, at_exit
        self._threads: list[_FeedThread] = []
        self._tell_once = Once(lambda message: info.notify(without_password(message)))
        self._closing = False
        self._exit_began = self._deadline = math.inf
        kinds = [backend_name(backend) for backend in backends]
        for index, (backend, kind) in enumerate(zip(backends, kinds, strict=True)):
            # A second backend of one kind gets a `+` after its name, so that each has its own ids in `run.json`.
            self._add(backend, kind, name=kind + "+" * kinds[:index].count(kind))
        if self._threads:
            self._register_exit_hook()
            threading.Thread(
                target=self._delay_exit_while_starting, name="jaxlog-start", daemon=False
            ).start()

    def wake(self, *, flush: bool = False) -> None:
        """Have the mirrors take the waiting rows, and with `flush` also flush their backends. This does not wait."""
        for thread in self._threads:
            thread.wake(flush=flush)

    def begin_close(self, failed: bool, deadline: float) -> None:
        """Have the mirrors send their last rows and close by `deadline`. `end_close` waits for them."""
        self._closing = True
        # Time spent holding up the interpreter's exit counts towards the timeout.
        self._deadline = min(deadline, self._exit_began + self._info.close_timeout)
        for thread in self._threads:
            thread.begin_close(failed, self._deadline)

    def end_close(self) -> None:
        """Wait for the mirrors, and note in each `run.json` how far they got."""
        for thread in self._threads:
            thread.end_close(self._deadline)
        for feed in (feed for thread in self._threads for feed in thread.feeds):
            feed.mirror.record_delivered(feed.folder.progress.last_step)

    def _add(self, backend: Backend, kind: str, name: str) -> None:
        """Start the mirrors of one backend, and one for the mean of the replicas if the backend asks for that."""
        report = functools.partial(self._report, backend, kind)
        manifests = [folder.manifest for folder in self._writer.folders]
        try:
            backend.prepare_on_user_thread()
            target = None if manifests[0].replica is None else backend.backend_for_mean()
        except Exception as error:
            report(f"could not start ({error})")
            return
        if target is not None:
            mean = ReplicaMean(target, [manifest.config for manifest in manifests])
            self._follow(mean, kind, f"{name} mean", functools.partial(self._report_mean, kind))
        self._follow(backend, kind, name, report)

    def _follow(self, backend: Backend, kind: str, name: str, report: Callable[[str], None]) -> None:
        """Give each run folder a mirror with this backend."""
        folders = self._writer.folders
        feeds = [
            _Feed(self._mirror(backend, name, folder), folder, QUEUE_BYTES // len(folders), report)
            for folder in folders
        ]
        unreachable = functools.partial(self._report_unreachable, kind)
        for group in [[feed] for feed in feeds] if backend.thread_per_replica else [feeds]:
            self._threads.append(_FeedThread(group, self._register_exit_hook, unreachable))

    def _mirror(self, backend: Backend, name: str, folder: RunFolder) -> Mirror:
        kept = folder.next_lines

        def read_rows(first_step: float) -> Iterator[Row]:
            # While the backend starts, it reads only the rows of earlier processes. Its feed brings the new ones.
            return merged_rows(folder.path, first_step, self._info.notify, None if mirror.started else kept)

        own = backend if folder.manifest.replica is None else copy.copy(backend)
        info = dataclasses.replace(
            self._info, dir=folder.path, resume_step=folder.progress.last_step, read_rows=read_rows
        )
        mirror = Mirror(own, name, folder.manifest, functools.partial(self._editing, folder), info)
        return mirror

    @contextlib.contextmanager
    def _editing(self, folder: RunFolder) -> Iterator[Manifest]:
        with folder.editing_manifest() as manifest:
            yield manifest
        self._writer.save_soon([folder])

    def _report(self, backend: Backend, name: str, cause: str) -> None:
        """Warn, once for each backend, that it may lack rows, and give the command that sends them."""
        command = backend.amend_sync_command(
            ["jaxlog", "sync", self._writer.url or str(self._info.dir), "--to", name]
        )
        self._tell_once(
            f"The backend {name} {cause}, so it may lack rows. The run folder is not affected. Once the run "
            f"has ended, send them with: {shlex.join(command)}",
            topic=(name, "lacks rows"),
        )

    def _report_mean(self, name: str, cause: str) -> None:
        self._tell_once(
            f"The backend {name} {cause}, so the run that gets the replicas' mean may lack rows. The run folders "
            "are not affected.",
            topic=(name, "lacks the mean"),
        )

    def _report_unreachable(self, name: str, error: Exception) -> None:
        self._tell_once(
            f"The backend {name} cannot reach its server ({error}). Training goes on, and the backend keeps "
            "trying and will catch up from the run folder.",
            topic=(name, "unreachable"),
        )

    def _register_exit_hook(self) -> None:
        # Exit hooks run last in, first out. Registering ours again after a backend has started makes it run before
        # wandb's, which ends the service that our last row needs.
        if not self._closing:
            atexit.register(self._at_exit)

    def _delay_exit_while_starting(self) -> None:
        """Keep Python from running exit hooks while a backend is starting, as no thread can start after that.

        This runs on a thread that is not a daemon, which Python waits for. It uses at most half of `close_timeout`.
        """
        for thread in self._threads:
            while not thread.has_started.wait(0.05) and not self._closing:
                if not threading.main_thread().is_alive():
                    self._exit_began = min(self._exit_began, time.monotonic())
                    if time.monotonic() > self._exit_began + self._info.close_timeout / 2:
                        return


class _Feed:
    """The rows that one mirror has yet to get, in bounded memory.

    The thread that adds rows to the run folder calls `_offer`, and a `_FeedThread` calls `deliver`. When the queue is
    full, the feed notes only which lines of `metrics.csv` it has skipped, and later reads those rows back from the
    file. Either way, the backend gets the rows in order.

    Args:
        report: Warns the user that the backend may lack rows, given the cause.
    """

    def __init__(
        self, mirror: Mirror, folder: RunFolder, queue_bytes: int, report: Callable[[str], None]
    ) -> None:
        self.mirror, self.folder, self.report = mirror, folder, report
        self._first_lines = folder.next_lines
        self._config = folder.manifest.config  # An update replaces this object, so `is` detects one.
        self._free_bytes, self._incidents_noted = queue_bytes, 0
        self._queue: deque[tuple[Row, int]] = deque()
        # The rows that did not fit in the queue: where they start in the run folder, and how many they are.
        self._skipped_from: LineNumbers | None = None
        self._skipped = 0
        self._has_lost_rows = False  # whether a row fitted neither in the queue nor in the folder's backlog
        # A row is late if one with a greater step came before it.
        self._greatest_step, self._least_late_step = -math.inf, math.inf
        self._lock = threading.Lock()
        folder.listeners.append(self._offer)

    def _offer(self, row: Row, size: int, lines: LineNumbers | None) -> None:
        if row.step < self._greatest_step:
            self._least_late_step = min(self._least_late_step, row.step)
        self._greatest_step = max(self._greatest_step, row.step)
        self.mirror.least_step = min(self.mirror.least_step, row.step)
        with self._lock:
            if not self._skipped and (size <= self._free_bytes or not self._queue):
                self._queue.append((row, size))
                self._free_bytes -= size
            elif lines is None:
                self._has_lost_rows = True
            else:
                self._skipped_from = self._skipped_from or lines
                self._skipped += 1

    def _take(self) -> Iterable[Row] | None:
        """The next rows: one from the queue, or else all that were skipped. `None` if none is ready.

        Skipped rows are ready once the run folder has saved them.
        """
        with self._lock:
            if self._queue:
                row, size = self._queue.popleft()
                self._free_bytes += size
                return [row]
            start, length = self._skipped_from, self._skipped
            if start is None or start.metrics + length > self.folder.saved_lines:
                return None
            self._skipped_from, self._skipped = None, 0
        return appended_rows(self.folder.path, self.folder.in_files(start), length, self.mirror.tell_once)

    def send_inherited(self) -> None:
        def rows() -> Iterator[Row]:
            yield from merged_rows(self.folder.path, notify=self.mirror.tell_once, end=self._first_lines)

        with self.guard("write", -math.inf):
            self.mirror.send_inherited(rows())

    def deliver(self, in_time: Callable[[], bool]) -> bool:
        """Give the backend any new incidents, a changed config and the next rows. Returns whether more may wait."""
        for incident in self.folder.incidents[self._incidents_noted :]:
            self._incidents_noted += 1
            with self.guard("note_incident", math.inf):
                self.mirror.backend.note_incident(incident)
        if self._config is not self.folder.manifest.config:
            self._config = self.folder.manifest.config
            with self.guard("update_config", math.inf):
                self.mirror.backend.update_config(copy.deepcopy(self._config))
        rows = None
        try:
            rows = self._take()
            for row in rows or ():
                if not in_time():
                    # No row that is still waiting has a lower step than this one, unless it came late.
                    self._miss("was too slow for close_timeout", min(row.step, self._least_late_step))
                    return False
                with self.guard("write", row.step):
                    self.mirror.write(row)
        except Exception as error:
            self._miss(f"could not catch up from the run folder ({error})")
        return rows is not None

    def close(self, failed: bool) -> None:
        if self._has_lost_rows or ((self._queue or self._skipped) and self.mirror.missed_from == math.inf):
            self._miss("fell behind while the run folder could not be written")
        with self.guard("close"):
            self.mirror.close(failed)

    @contextlib.contextmanager
    def guard(self, method: str, step: float | None = None) -> Iterator[None]:
        """Catch any error of the backend, and report that the rows from `step` on may be missing.

        Without a `step`, any row of this process may be. With infinity, none is.
        """
        try:
            yield
        except BaseException as error:  # Some clients call sys.exit.
            self._miss(f"raised {type(error).__name__} in {method} ({error})", step)

    def _miss(self, cause: str, step: float | None = None) -> None:
        mirror = self.mirror
        mirror.missed_from = min(mirror.missed_from, mirror.least_step if step is None else step)
        self.report(cause)


class _FeedThread:
    """A thread that starts some mirrors, delivers their rows and closes them.

    It is started at once and not at the first row, since that may come in an exit hook, where no thread can start.
    """

    def __init__(
        self,
        feeds: Sequence[_Feed],
        on_started: Callable[[], None],
        on_unreachable: Callable[[Exception], None],
    ) -> None:
        self.feeds = feeds
        self.has_started = threading.Event()
        self._on_started, self._on_unreachable = on_started, on_unreachable
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._done = threading.Event()
        self._flush_wanted = self._failed = False
        self._feed_until = math.inf
        threading.Thread(target=self._serve, name="jaxlog-mirror", daemon=True).start()

    def wake(self, *, flush: bool = False) -> None:
        if flush:
            self._flush_wanted = True
        self._wake.set()

    def begin_close(self, failed: bool, deadline: float) -> None:
        # A fifth of the time is kept for `close`, without which no row is known to have arrived.
        now = time.monotonic()
        self._failed, self._feed_until = failed, now + 0.8 * (deadline - now)
        self._closing.set()
        self._wake.set()

    def end_close(self, deadline: float) -> None:
        # `threading` refuses an infinite timeout.
        if not self._done.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX / 2)):
            for feed in self.feeds:
                if not feed.mirror.closed:
                    feed.report("did not finish within close_timeout")

    def _serve(self) -> None:
        started = [feed for feed in self.feeds if self._start(feed)]
        self._on_started()
        self.has_started.set()
        for feed in started:
            feed.send_inherited()
        closing, idle_seconds = False, None
        while not closing:
            idle = not self._wake.wait(idle_seconds)
            self._wake.clear()
            closing = self._closing.is_set()
            flush, self._flush_wanted = self._flush_wanted or idle, False
            idle_seconds = None if flush else self.feeds[0].mirror.backend.idle_flush_seconds
            busy = started
            while busy := [feed for feed in busy if feed.deliver(self._in_time)]:
                pass
            for feed in started if flush else ():
                with feed.guard("flush"):
                    feed.mirror.backend.flush()
        for feed in started:
            feed.close(self._failed)
        self._done.set()

    def _start(self, feed: _Feed) -> bool:
        """Start a backend, and retry while its server is out of reach. Returns whether it has started."""
        backend = feed.mirror.backend
        with feed.guard("start", -math.inf):
            while self._in_time():
                try:
                    feed.mirror.start()
                    return True
                except Exception as error:
                    if not backend.is_worth_retrying(error):
                        raise
                    if not self._closing.is_set():
                        self._on_unreachable(error)
                    if self._closing.wait(_RETRY_SECONDS):
                        raise
        feed.report("did not start within close_timeout")
        return False

    def _in_time(self) -> bool:
        return time.monotonic() < self._feed_until
