"""`RunWriter`, through which a tracker writes its run folders.

The tracker calls `check` when it is made, `open` before the first row, `add` and `save_soon` for rows, and `finishing`
at the end. The writer holds the lock (`lock.py`) and a `RunFolder` for each run (`folder.py`), and keeps trouble with
the disk away from training:

- If saving is slow or fails, it moves to a background thread, and rows wait in memory, in order.
- If the folder is *displaced*, that is deleted, replaced or changed by another program, later rows go to a new folder
  beside it.
"""

import contextlib
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

from jaxlog_tracking.errors import JaxLogError, JaxLogOSError, Once
from jaxlog_tracking.rows import COUNT_KEY, Row
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.config import Config, merge_config
from jaxlog_tracking.runs.folder import DisplacedError, RunFolder
from jaxlog_tracking.runs.lock import FolderLock, live_writer_error
from jaxlog_tracking.runs.resume import FolderSetup
from jaxlog_tracking.runs.rewind import Progress
from jaxlog_tracking.runs.summary import write_summary

# The most memory that unsaved rows may take while the disk fails.
BACKLOG_BYTES = 128 * 2**20
# How many bytes each folder may rewrite for new keys at its start. It earns more by appending rows.
_REWRITE_ALLOWANCE = 2**21

# The pause after a save that failed or was slow. On a mounted bucket each append makes a new object, and the bucket
# takes about one a second.
_PAUSE_SECONDS = 1.0
# Once two saves in a row have taken this long, saving moves to a thread of its own.
_SLOW_SECONDS = 0.01
# Merging the lines of each step gets at least this long, even if `close_timeout` has run out.
_LEAST_MERGE_SECONDS = 1.0
# A `metrics.csv` with fewer cells gets no summary file, as it is read about as quickly.
_LEAST_SUMMARY_CELLS = 10_000
# The most cells to summarise at the close, over all folders. Parsing so many takes about a second.
_MOST_SUMMARY_CELLS = 10_000_000

# The writer that has claimed each folder, by process id and path. Unlike a lock, a claim needs no folder on disk.
_claims: weakref.WeakValueDictionary[tuple[int, str], "RunWriter"] = weakref.WeakValueDictionary()


class RunWriter:
    """Writes the run folders of one tracker, under one lock. There is one folder, or one for each replica.

    `add` and `save_soon` never raise. While the folders cannot be written, the writer warns once and keeps trying, and
    `flush` and `finishing` raise.

    Attributes:
        folders: Empty until `open`, before which nothing on disk changes.
        start_count: The count of steps from which training goes on. `check` sets it, and `open` sets it again.
        resumed_ends: For each folder of a resumed run, the count at its last row and the number of its lines.
        start_labels: Each folder's label at `start_count`, or `None` if the run had no labels then.
    """

    def __init__(self, setup: FolderSetup, notify: Callable[[str], None]) -> None:
        self._setup, self._dir, self._notify = setup, setup.dir, notify
        self.folders: list[RunFolder] = []
        self._start_from([Progress()])
        self._lock = FolderLock(setup.dir)
        self._claim = os.getpid(), os.path.realpath(setup.dir)
        self._error: Exception | None = None
        self._saving, self._is_saving = threading.RLock(), False
        self._save_thread: threading.Thread | None = None
        self._save_wanted = threading.Event()
        self._slow_saves = 0
        self._is_failing = self._is_displaced = False
        self._tell_once = Once(notify)
        self._finishing = threading.Event()
        self._drops_reported = 0

    def check(self) -> None:
        """Raise any error that `open` would raise, without changing anything on disk."""
        if _claims.get(self._claim, self) is not self:
            raise live_writer_error(self._dir)
        with _explaining_os_errors(self._dir):
            _check_writable(self._dir)
            self._lock.check()
            self._start_from(self._inspect())

    def _inspect(self) -> list[Progress]:
        return self._setup.inspect()

    def _prepare(self) -> None:
        """Called once the folder is locked and before it is read, so that a subclass can fill it."""

    def claim(self) -> None:
        """Keep the other trackers of this process away from the folder, although it may not exist yet."""
        _claims[self._claim] = self

    def drop_claim(self) -> None:
        if _claims.get(self._claim) is self:
            del _claims[self._claim]

    def open(self) -> None:
        """Lock the folders, and create, replace or rewind them."""
        with _explaining_os_errors(self._dir), contextlib.ExitStack() as undo:
            self._dir.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            undo.callback(self._lock.release)
            self._prepare()
            runs = self._setup.take_up(self._notify)
            self.folders = [RunFolder(*run, BACKLOG_BYTES // len(runs), _REWRITE_ALLOWANCE) for run in runs]
            undo.pop_all()
        self._start_from([folder.progress for folder in self.folders])

    def _start_from(self, runs: Sequence[Progress]) -> None:
        furthest = max(runs, key=lambda run: run.count)
        self.resumed_ends = [(run.count, run.lines) for run in runs]
        self.start_count = furthest.count if self._setup.start_step is None else self._setup.start_step
        # A kill can leave some folders a row behind. Those take the label of the one that got furthest.
        labels = [run.label if run.count == furthest.count else furthest.label for run in runs]
        self.start_labels = None if None in labels else cast(list[int], labels)

    def add(
        self, rows: Sequence[Row | None], reducers: Mapping[str, str], labels: Sequence[int | None] = ()
    ) -> None:
        """Queue one row for each folder, or `None` to skip a folder.

        Args:
            reducers: The name of the reducer of each key that is new.
            labels: Each run's current label. Pass them for a row that has a step of its own, from which a resume would
                take the wrong label. They are saved in `labels.jsonl`.
        """
        if self._finishing.is_set():
            return
        for folder, row, label in zip(self.folders, rows, labels or [None] * len(rows), strict=True):
            if row is None:
                continue
            line = fmt.json_line([row.values.get(COUNT_KEY, row.step), label]) if labels else b""
            folder.add(row, reducers, line, self._notify)
        if any(folder.is_half_full for folder in self.folders):
            self.save_soon()

    def update_config(self, configs: Sequence[Config | None]) -> None:
        """Merge one config into each folder's `run.json`."""
        for folder, more in zip(self.folders, configs, strict=False):
            with folder.editing_manifest() as manifest:
                manifest.config = merge_config(manifest.config, more or {})
                manifest.added_config = merge_config(manifest.added_config, more or {})
        self.save_soon()

    def flush(self, timeout: float | None = None) -> None:
        """Save every row, or raise. `timeout` is for a subclass that also waits for an upload."""
        self._raise_if_lost(self._save_or_warn())

    @property
    def url(self) -> str | None:
        return self._setup.url

    @property
    def unsaved(self) -> int:
        return sum(folder.unsaved for folder in self.folders)

    def save_soon(self, folders: Sequence[RunFolder] = ()) -> None:
        """Save these folders, or all: at once, or on the background thread if the disk has been slow or has failed."""
        if self._save_thread is not None:
            self._save_wanted.set()
            # If the disk works but cannot keep up, the caller saves too. That slows it down, and loses no row.
            if self._is_failing or not any(folder.is_half_full for folder in self.folders):
                return
        worked = self._save_or_warn(folders)
        if self._save_thread is None and (not worked or self._slow_saves > 1):
            self._save_thread = threading.Thread(target=self._keep_saving, name="jaxlog-save", daemon=True)
            # In an exit hook no thread can start, and `finishing` saves anyway.
            with contextlib.suppress(RuntimeError):
                self._save_thread.start()

    def _save_or_warn(self, folders: Sequence[RunFolder] = ()) -> bool:
        began = time.perf_counter()
        worked = self.save(folders)
        self._slow_saves = self._slow_saves + 1 if time.perf_counter() - began > _SLOW_SECONDS else 0
        if not worked and not self._is_failing:
            self._notify(
                f"Cannot write to {self._dir} ({self._error}). Training goes on, and up to "
                f"{BACKLOG_BYTES // 2**20} MB of rows wait in memory until it works again. Free some space, or "
                "close the program that holds the file."
            )
        self._is_failing = not worked
        return worked

    def save(self, folders: Sequence[RunFolder] = ()) -> bool:
        """Write what is waiting in these folders, or in all, and say whether that worked."""
        with self._saving:
            if self._is_saving:  # A signal handler has interrupted a save on this thread.
                return True
            self._is_saving = True
            try:
                return self._save(folders or self.folders)
            finally:
                self._is_saving = False

    def _save(self, folders: Sequence[RunFolder]) -> bool:
        worked, is_displaced = True, self._lock.is_displaced()
        for folder in () if is_displaced else folders:
            try:
                folder.save(final=self._finishing.is_set())
                folder.is_failing = False
            except DisplacedError:
                is_displaced = True
            except Exception as error:
                self._error, worked, folder.is_failing = error, False, True
        self._is_displaced = is_displaced
        return self._move_to_rescue_folder() if is_displaced else worked

    def _move_to_rescue_folder(self) -> bool:
        """Send the waiting rows to a new folder beside a displaced one, and say whether that worked.

        Whatever is in the old folder now belongs to someone else, so it is not touched.
        """
        old = self._dir
        cause = f"{old} was deleted, replaced or changed while this run was writing to it"
        if not self.unsaved:
            if self._finishing.is_set():
                self._tell_once(f"{cause}. It is left alone.", topic="displaced")
            return True
        lock = FolderLock(old.with_name(f"{old.name}-rescued-{secrets.token_hex(3)}"))
        try:
            lock.folder.mkdir()
            lock.acquire()
            for folder, path in zip(self.folders, self._setup.folders_in(lock.folder), strict=True):
                folder.move_to(path)
        except OSError as error:
            self._error = JaxLogOSError(f"{cause}, and no folder can be made beside it: {error}")
            return False
        self._lock.release()
        self._lock, self._dir = lock, lock.folder
        self._setup.dir = lock.folder
        self._notify(f"{cause}. It is left alone, and this run's further rows go to {lock.folder}.")
        return self._save(self.folders)

    def _raise_if_lost(self, saved: bool) -> None:
        """Raise if rows were dropped since the last such error, or if `saved` is false and rows still wait."""
        dropped = sum(folder.dropped for folder in self.folders) - self._drops_reported
        self._drops_reported += dropped
        waiting = 0 if saved else self.unsaved
        facts = [f"{waiting} unsaved rows are waiting: remove the cause, and call this again."] * bool(
            waiting
        )
        facts += [f"{dropped} rows were lost because no more fitted in memory."] * bool(dropped)
        if facts:
            message = f"Writing to {self._dir} failed ({self._error}). {' '.join(facts)}"
            raise JaxLogOSError(message) from self._error

    @contextlib.contextmanager
    def finishing(self, failed: bool, deadline: float) -> Iterator[None]:
        """Save every row, run the block, and then merge the lines of each step, mark the run as ended and unlock.

        The tracker waits for its mirrors inside the block, where `metrics.csv` still has its lines as they were
        appended. If rows remain unsaved, the lock is kept, so that this can be called again.
        """
        self._finishing.set()
        self._save_wanted.set()
        saved = self.save()
        deadline = max(deadline, time.monotonic() + _LEAST_MERGE_SECONDS)
        commits, was_uninterrupted = [], False
        try:
            with self._reporting_merge_errors():
                for folder in self.folders:
                    if not folder.progress.merged and saved and not self._is_displaced:
                        commits.append(folder.prepare_merged(deadline))
            yield
            was_uninterrupted = True
        finally:  # Also after a Ctrl-C that ends the wait for the mirrors.
            with self._reporting_merge_errors():
                for commit in () if self._lock.is_displaced() else commits:
                    commit()
            for folder in self.folders:
                with folder.editing_manifest() as manifest:
                    manifest.status = "failed" if failed else "finished"
            if not self.save() and not self.unsaved:
                self._notify(
                    f"Every row is saved in {self._dir}, but not that the run ended ({self._error})."
                )
            if not self.unsaved:
                try:
                    # A run at a URL gets no summary: readers download it whole, and its upload needs the time.
                    if was_uninterrupted and not self._is_displaced and not self.url:
                        self._summarise(deadline)
                finally:
                    self._lock.release()
        self._raise_if_lost(saved=False)

    def _summarise(self, deadline: float) -> None:
        """Write the summary files. Readers compute a missing one, so errors are ignored and the work is bounded."""
        cells_left = _MOST_SUMMARY_CELLS
        for folder in self.folders:
            if _LEAST_SUMMARY_CELLS <= folder.cells <= cells_left and time.monotonic() < deadline:
                cells_left -= folder.cells
                with contextlib.suppress(Exception):
                    write_summary(folder.path)

    def _keep_saving(self) -> None:
        """The background thread. It saves on request, but only once a second while saving fails or is slow."""
        while not self._finishing.is_set():
            if self._is_failing or self._slow_saves > 1:
                self._finishing.wait(_PAUSE_SECONDS)
            if not self._is_failing:
                self._save_wanted.wait()
            self._save_wanted.clear()
            if not self._finishing.is_set():
                self._save_or_warn()

    @contextlib.contextmanager
    def _reporting_merge_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notify(
                f"Every row is saved in {self._dir}, but a step may have several lines in {fmt.METRICS_FILE}, "
                f"because merging them failed ({error}). read_run merges them."
            )


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file")
    # `os.access` allows the superuser everything, but not even it can make a folder in /proc or /sys.
    if not os.access(nearest, os.W_OK | os.X_OK) or nearest.parts[1:2] in (("proc",), ("sys",)):
        raise PermissionError(f"there is no permission to write in {nearest}")


@contextlib.contextmanager
def _explaining_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except JaxLogError:
        raise
    except OSError as error:
        raise JaxLogOSError(
            f"Cannot write the run to {folder}: {error}. Pass another dir, or set JAXLOG_DIR."
        ) from error
