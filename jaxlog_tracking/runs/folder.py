"""`RunFolder`, which writes rows, media, incidents and `run.json` into one open run folder.

`add` puts a row in a backlog in memory, and `save` writes the backlog out. Rows are appended, and every other change
replaces a file whole, so a kill can tear only a last line. `writer.py` decides when to save, and what to do if that
fails.
"""

import contextlib
import operator
import os
import shutil
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxlog_tracking.errors import JaxLogError, JaxLogOSError
from jaxlog_tracking.media import Media
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.incidents import Incident, format_incident
from jaxlog_tracking.runs.rewind import Progress

# A rough size of one key with its number, in memory or in `run.json`.
_BYTES_PER_VALUE = 100
# A new key means rewriting `metrics.csv` and `run.json`. So that the total work stays linear in the size of the run,
# each appended byte adds this many bytes to a budget for rewrites.
_REWRITES_PER_BYTE = 4
# What a rewrite takes from that budget beyond the size of its file.
_REWRITE_OVERHEAD = 2**14


class LineNumbers(NamedTuple):
    """Where a row is: the number of lines before it in `metrics.csv` (without the header) and `media.jsonl`."""

    metrics: int
    media: int


class _UnsavedRow(NamedTuple):
    """A row in the backlog, encoded as far as possible.

    Attributes:
        media: Each value's line for `media.jsonl` and its files. The list is emptied once they are written, so that a
            retry does not repeat them.
        size: About how many bytes of memory the row holds.
        label_line: Its line for `labels.jsonl`, if it has one.
    """

    row: Row
    numbers: Mapping[str, Any]
    media: list[tuple[bytes, dict[str, bytes]]]
    size: int
    label_line: bytes = b""


class DisplacedError(Exception):
    """Another program has changed or replaced a file that this process was appending to."""


class _GrowingFile:
    """A file that only this process appends to. Its size is tracked, to notice changes by anyone else."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.accept_current_size()

    def accept_current_size(self) -> None:
        self.size, self._may_be_torn = self.path.stat().st_size if self.path.exists() else 0, False

    def check(self) -> None:
        """Cut off what a failed append left, and raise if another program has changed the file."""
        if self._may_be_torn and self.path.exists():
            os.truncate(self.path, self.size)
        self._may_be_torn = False
        if self.size and stat.S_ISREG((found := os.stat(self.path)).st_mode) and found.st_size != self.size:
            raise DisplacedError

    def append(self, data: bytes) -> None:
        self._may_be_torn = True
        fmt.append(self.path, data, create=not self.size)
        self.size, self._may_be_torn = self.size + len(data), False


class _KeyOrder:
    """Keys in the order in which the program computes them, pieced together from calls that each have some."""

    def __init__(self, keys: Sequence[str]) -> None:
        # A linked list, so that a call costs as much as it has keys. `None` stands for both of its ends.
        self._before: dict[str | None, str | None] = {None: None}
        self.add(keys)

    def add(self, keys: Sequence[str]) -> bool:
        """Put each new key in front of the one that follows it in `keys`. Returns whether there were any."""
        size, following = len(self._before), None
        for key in reversed(dict.fromkeys(keys)):
            if key not in self._before:
                self._before[key], self._before[following] = self._before[following], key
            following = key
        return len(self._before) > size

    def as_list(self) -> list[str]:
        keys, key = [], None
        while (key := self._before[key]) is not None:
            keys.append(key)
        return keys[::-1]


class RunFolder:
    """One open run folder, with the rows that wait to be saved in it.

    Any thread may add to it, and one thread at a time may save.

    Args:
        backlog_bytes: How much memory the waiting rows may take while saving fails.
        rewrite_allowance: How many bytes may be rewritten for new keys before any row has been appended.

    Attributes:
        manifest: The contents of `run.json`. Change it inside `editing_manifest`.
        progress: Where the run's rows end, including those that are not saved yet.
        saved_lines: How many lines of `metrics.csv` are known to be whole.
        dropped: How many rows were lost because the backlog was full.
        is_failing: Whether the last `save` raised. A full backlog drops rows only then.
        incidents: The incidents that this process has added, in order.
        listeners: Functions that are called with each new row, its size in memory, and the lines at which it will be
            saved, or `None` if it was dropped. Mirrors get their rows this way.
    """

    def __init__(
        self,
        path: Path,
        manifest: fmt.Manifest,
        progress: Progress,
        backlog_bytes: int,
        rewrite_allowance: int,
    ) -> None:
        self._rewrite_allowance = rewrite_allowance
        self.manifest, self.progress = manifest, progress
        self.saved_lines, self.dropped = progress.lines, 0
        self.listeners: list[Callable[[Row, int, LineNumbers | None], None]] = []
        self.incidents: list[Incident] = []
        self._unsaved_incidents: deque[Incident] = deque()
        self._unsaved_totals: deque[bytes] = deque()
        self._media_lines = sum(1 for _ in fmt.media_lines(path))
        self._backlog: deque[_UnsavedRow] = deque()
        self._free_bytes = self._backlog_bytes = backlog_bytes
        self._manifest_is_stale = self._has_new_keys = self.is_failing = False
        self._order = _KeyOrder(manifest.order)
        self._lines_left_behind = LineNumbers(0, 0)  # in the old folder, after `move_to`
        # This lock is not held while rows are written, so a slow disk does not block `add`. It is reentrant because a
        # signal handler may interrupt the thread that holds it.
        self._lock = threading.RLock()
        self._open_files(path)

    def _open_files(self, path: Path) -> None:
        self.path = path
        self._incident_file = _GrowingFile(path / fmt.INCIDENTS_FILE)
        self._totals_file = _GrowingFile(path / fmt.TOTALS_FILE)
        self._table, self._new_cells, self._media, self._labels = (
            _GrowingFile(path / name)
            for name in (fmt.METRICS_FILE, fmt.NEW_CELLS_FILE, fmt.MEDIA_FILE, fmt.LABELS_FILE)
        )
        with fmt.open_metrics(self._table.path) as existing:
            self._keys = existing.keys
        self._key_set = set(self._keys)
        self._rewrite_budget = self._rewrite_allowance + _REWRITES_PER_BYTE * self._table.size

    def move_to(self, path: Path) -> None:
        """Leave the current folder as it is, and write the waiting rows and all later ones to `path`."""
        path.mkdir(exist_ok=True)
        with self._lock:
            # The backends hold rows that the new folder lacks, so the notes of how far they got do not apply to it.
            self.manifest.delivered.clear()
            fmt.write_manifest(path, self.manifest)
            fmt.write_whole(path / fmt.METRICS_FILE, fmt.header_line([]))
            waiting_media = sum(len(unsaved.media) for unsaved in self._backlog)
            self._lines_left_behind = LineNumbers(self.saved_lines, self._media_lines - waiting_media)
            self._open_files(path)

    def in_files(self, lines: LineNumbers) -> LineNumbers:
        """Convert line numbers that a listener was given to those in today's files. They differ after `move_to`."""
        if lines.metrics < self._lines_left_behind.metrics:
            raise JaxLogOSError("the folder that held the rows was deleted or replaced")
        return LineNumbers(*map(operator.sub, lines, self._lines_left_behind))

    @property
    def unsaved(self) -> int:
        """The number of rows in the backlog."""
        return len(self._backlog)

    @property
    def next_lines(self) -> LineNumbers:
        """The lines at which the next row will be saved."""
        return LineNumbers(self.progress.lines, self._media_lines)

    @property
    def cells(self) -> int:
        """The number of cells in `metrics.csv`, including empty ones."""
        return self.progress.lines * (len(self._keys) + len(fmt.FIXED_COLUMNS))

    @property
    def is_half_full(self) -> bool:
        return self._free_bytes < self._backlog_bytes / 2

    def add(
        self, row: Row, reducers: Mapping[str, str], label_line: bytes, notify: Callable[[str], None]
    ) -> None:
        """Put a row in the backlog for the next `save`, and pass it to the listeners."""
        unsaved, lines = _ready_to_save(row, label_line, notify), None
        with self._lock:
            if reducers:
                self.manifest.reducers.update(reducers)
                self._has_new_keys = True
            if self.is_failing and self._backlog and unsaved.size > self._free_bytes:
                self.dropped += 1
            else:
                lines = self.next_lines
                self._backlog.append(unsaved)
                self._free_bytes -= unsaved.size
                self._media_lines += len(unsaved.media)
                self.progress.add_step(row.step)
                # A resumed run may add to a step that was sent, which `jaxlog sync` must then send again.
                for name, step in self.manifest.delivered.items():
                    if row.step <= step:
                        self.manifest.delivered[name], self._manifest_is_stale = row.step - 1, True
        for listener in self.listeners:
            listener(row, unsaved.size, lines)

    def note_order(self, keys: Sequence[str]) -> None:
        """Take the keys of one call, in the order in which they were computed, for the next `run.json`."""
        with self._lock:
            self._has_new_keys |= self._order.add(keys)

    def note_totals(self, line: bytes) -> None:
        """Queue a line of `totals.jsonl`. Call this before adding its row, which is then never saved without it."""
        self._unsaved_totals.append(line)

    def add_incident(self, incident: Incident) -> None:
        """Queue an incident for the next `save`. It may be added again once the steps after it are known."""
        self._unsaved_incidents.append(incident)
        if incident not in self.incidents:
            self.incidents.append(incident)

    @contextlib.contextmanager
    def editing_manifest(self) -> Iterator[fmt.Manifest]:
        """Changes made in the block are written by the next `save`."""
        with self._lock:
            yield self.manifest
            self._manifest_is_stale = True

    def save(self, final: bool) -> None:
        """Write the waiting rows, incidents and changes to `run.json`. After an error, the rest still waits.

        Unless the save is `final`, the cells of new keys may be left in `new_cells.jsonl`; see `_store_new_keys`.
        """
        self._table.check()
        with self._lock:
            batch = list(self._backlog)
        if notes := list(self._unsaved_totals.copy()):
            self._totals_file.check()
            self._totals_file.append(b"".join(notes))
            for _ in notes:
                self._unsaved_totals.popleft()
        if batch:
            self._save_rows(batch)
            with self._lock:
                self._free_bytes += sum(self._backlog.popleft().size for _ in batch)
                self.saved_lines += len(batch)
        while self._unsaved_incidents:
            self._incident_file.check()
            self._incident_file.append(format_incident(self._unsaved_incidents[0]))
            self._unsaved_incidents.popleft()
        if self._new_cells.size and (final or self._spend_on_rewrite(self._table.size)):
            self._widen(())
        keys_size = _BYTES_PER_VALUE * (len(self.manifest.reducers) + len(self.manifest.order))
        if self._manifest_is_stale or (self._has_new_keys and self._spend_on_rewrite(keys_size)):
            self._keep_edits()
            with self._lock:
                self.manifest.order = self._order.as_list()
                text = fmt.format_manifest(self.manifest)
                self._manifest_is_stale = self._has_new_keys = False
            try:
                fmt.write_whole(self.path / fmt.MANIFEST_FILE, text)
            except BaseException:
                self._manifest_is_stale = True
                raise

    def _keep_edits(self) -> None:
        """Take over what `jaxlog edit` has changed. It refuses a live run, but only where it can see the lock."""
        with contextlib.suppress(JaxLogError, OSError):
            if not fmt.is_manifest_lost(self.path):
                vars(self.manifest).update(fmt.read_manifest(self.path).description)

    def _spend_on_rewrite(self, size: int) -> bool:
        """Whether the budget covers rewriting a file of `size` bytes. If it does, the cost is deducted."""
        if self._rewrite_budget < size + _REWRITE_OVERHEAD:
            return False
        self._rewrite_budget -= size + _REWRITE_OVERHEAD
        return True

    def _widen(self, keys: Iterable[str]) -> None:
        self._keys = fmt.widen_metrics(self.path, keys)
        self._key_set = set(self._keys)
        self._table.accept_current_size()
        self._new_cells.accept_current_size()

    def _save_rows(self, batch: Sequence[_UnsavedRow]) -> None:
        """Append to each file once. `metrics.csv` comes last, so any row in it already has its media on disk."""
        numbers = [unsaved.numbers for unsaved in batch]
        if not all(map(self._key_set.issuperset, numbers)):
            # A key with lone surrogates comes back from the header escaped, so it has to be looked up that way.
            numbers = [{fmt.encode(key).decode(): number for key, number in own.items()} for own in numbers]
            self._store_new_keys(numbers)
        if media := [medium for unsaved in batch for medium in unsaved.media]:
            self._media.check()
            for name, data in (file for _, files in media for file in files.items()):
                (self.path / fmt.MEDIA_DIR).mkdir(exist_ok=True)
                fmt.write_whole(self.path / fmt.MEDIA_DIR / name, data)
            self._media.append(b"".join(line for line, _ in media))
            for unsaved in batch:
                unsaved.media.clear()
        if labels := b"".join(unsaved.label_line for unsaved in batch):
            self._labels.check()
            self._labels.append(labels)
        pairs = zip(batch, numbers, strict=True)
        lines = b"".join(
            [fmt.format_line(each.row.step, each.row.wall_time, own, self._keys) for each, own in pairs]
        )
        self._table.append(lines)
        self._rewrite_budget += _REWRITES_PER_BYTE * len(lines)

    def _store_new_keys(self, numbers: Sequence[Mapping[str, float]]) -> None:
        """Add columns for the keys that `metrics.csv` lacks.

        That rewrites the file, so it is put off until enough rows have been appended to keep the total cost linear.
        Until then, the cells of those keys go to `new_cells.jsonl`, each with the number of its line.
        """
        new = [{key: number for key, number in own.items() if key not in self._key_set} for own in numbers]
        if any(new) and self._spend_on_rewrite(self._table.size):
            self._widen(key for cells in new for key in cells)
        elif any(new):
            first = self.saved_lines - self._lines_left_behind.metrics
            lines = b"".join(fmt.json_line([line, cells]) for line, cells in enumerate(new, first) if cells)
            self._new_cells.check()
            self._new_cells.append(lines)
            self._rewrite_budget += _REWRITES_PER_BYTE * len(lines)

    def prepare_merged(self, deadline: float) -> Callable[[], object]:
        """Write a copy of `metrics.csv` with one line per step, and return a function that puts it in place.

        These are two stages because a mirror that is catching up still reads the unmerged file by line number.
        """
        draft = self._table.path.with_name(f".{fmt.METRICS_FILE}.merged.tmp")
        mixes_counts = False
        with fmt.replacing(draft) as file, fmt.open_metrics(self._table.path) as live:
            file.write(fmt.header_line(live.keys))
            for lines in live.lines_by_step():
                if time.monotonic() >= deadline:
                    raise TimeoutError("close_timeout ran out")
                file.write(fmt.merge_lines(lines))
                mixes_counts |= len(lines) > 1 and len(set(map(live.count, lines))) > 1
        if mixes_counts:
            # A merged line holds values from several counts. A resume from between them needs the original lines.
            (self.path / fmt.BACKUP_DIR).mkdir(exist_ok=True)
            with fmt.replacing(self.path / fmt.UNMERGED_FILE) as file, open(self._table.path, "rb") as source:
                shutil.copyfileobj(source, file)

        def put_in_place() -> None:
            draft.replace(self._table.path)
            self._table.accept_current_size()

        return put_in_place


def _ready_to_save(row: Row, label_line: bytes, notify: Callable[[str], None]) -> _UnsavedRow:
    """Split a row into numbers and encoded media.

    Media are encoded now and not in `save`, where one that cannot be encoded would block every later row.
    """
    size = _BYTES_PER_VALUE * (len(row.values) + 4)
    if {int, float}.issuperset(map(type, row.values.values())):
        return _UnsavedRow(row, row.values, [], size, label_line)
    numbers, media = {}, []
    for key, value in row.values.items():
        if not isinstance(value, Media):
            numbers[key] = value + 0  # This turns a bool into 0 or 1.
            continue
        try:
            media.append(fmt.format_media(row, key, value))
        except Exception as error:
            notify(f"The {type(value).__name__} {key!r} cannot be stored, and is skipped: {error!r}")
        else:
            held = sum(max(sys.getsizeof(part), getattr(part, "nbytes", 0)) for part in vars(value).values())
            size += len(media[-1][0]) + held
    return _UnsavedRow(row, numbers, media, size, label_line)
