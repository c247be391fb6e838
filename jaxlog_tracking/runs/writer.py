"""Writing one run folder.

Rows are appended, and every other change replaces a file whole, so a kill can tear only a last line. Rows
that cannot be written wait in a bounded backlog, in order.
"""

import contextlib
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxlog_tracking.rows import Histogram, Image, Media, Row, Text
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import table
from jaxlog_tracking.runs.media import media_lines, store_media
from jaxlog_tracking.runs.restart import Progress
from jaxlog_tracking.runs.stored import Place

_BYTES_PER_VALUE = 100


class _Unsaved(NamedTuple):
    row: Row
    numbers: Mapping[str, Any]
    media: dict[str, Media]
    size: int


class RunWriter:
    """Appends to a folder whose `metrics.csv` stands at `progress`. Every method is thread-safe.

    Attributes:
        saved_lines: How many lines of `metrics.csv` are known to be whole.
        dropped: How many rows found the backlog full.
    """

    def __init__(self, folder: Path, manifest: fmt.Manifest, progress: Progress, backlog_bytes: int) -> None:
        self.folder = folder
        self.manifest = manifest
        self.progress = progress
        self.saved_lines = progress.lines
        self.dropped = 0
        self._path = folder / fmt.METRICS_FILE
        with table.open_table(self._path) as existing:
            self._keys = existing.keys
        self._key_set = set(self._keys)
        self._media_lines = sum(1 for _ in media_lines(folder))
        self._backlog: deque[_Unsaved] = deque()
        self._room = backlog_bytes
        self._manifest_is_stale = False
        self._saving = False
        # Reentrant for the sake of signal handlers, which may interrupt the thread that holds it.
        self._lock = threading.RLock()

    @property
    def unsaved(self) -> int:
        return len(self._backlog)

    def add(self, row: Row, size: int) -> Place | None:
        """Take a row for the next `save`. Returns where it will stand, or `None` if there is no room."""
        numbers: Mapping[str, Any] = row.values
        media = {}
        if not {int, float}.issuperset(map(type, numbers.values())):
            media = {key: value for key, value in numbers.items() if isinstance(value, Media)}
            numbers = {key: value + 0 for key, value in numbers.items() if key not in media}  # True is 1.
        with self._lock:
            if self._backlog and size > self._room:
                self.dropped += 1
                return None
            place = Place(self.progress.lines, self._media_lines)
            self._backlog.append(_Unsaved(row, numbers, media, size))
            self._room -= size
            self._media_lines += len(media)
            self.progress.add_step(row.step)
            # A resumed run may add to a step that was sent, which `jaxlog sync` must then send again.
            for name, step in self.manifest.delivered.items():
                if row.step <= step:
                    self.manifest.delivered[name], self._manifest_is_stale = row.step - 1, True
            return place

    @contextlib.contextmanager
    def editing_manifest(self) -> Iterator[fmt.Manifest]:
        """Changes made in the block are written by the next `save`."""
        with self._lock:
            yield self.manifest
            self._manifest_is_stale = True

    def save(self) -> None:
        """Write what is waiting. After an error, the rest is still waiting."""
        with self._lock:
            if self._saving:
                return
            self._saving = True
            try:
                while self._backlog:
                    self._save_row(self._backlog[0])
                    self._room += self._backlog.popleft().size
                    self.saved_lines += 1
                if self._manifest_is_stale:
                    fmt.write_manifest(self.folder, self.manifest)
                    self._manifest_is_stale = False
            finally:
                self._saving = False

    def _save_row(self, unsaved: _Unsaved) -> None:
        row, numbers, media, _ = unsaved
        if not self._key_set.issuperset(numbers):
            # The header gives back a key that UTF-8 cannot hold in another spelling.
            numbers = {fmt.encode(key).decode(): number for key, number in numbers.items()}
            if not self._key_set.issuperset(numbers):
                keys = table.sort_keys(self._key_set.union(numbers))
                table.copy_table(self._path, self._path, keys)
                self._keys, self._key_set = keys, set(keys)
        if media:
            lines = b"".join(store_media(self.folder, row, key, value) for key, value in media.items())
            table.append(self.folder / fmt.MEDIA_FILE, lines, create=True)
            media.clear()  # A retry must not write them again.
        table.append(self._path, table.format_line(row.step, row.wall_time, numbers, self._keys))

    def draft_merged(self, in_time: Callable[[], bool]) -> Callable[[], object]:
        """Write a table of one line per step beside the live one. Returns the call that puts it in place.

        The two are apart because a mirror that is catching up reads the live table by line number.
        """
        draft = self._path.with_name(f".{fmt.METRICS_FILE}.merged.tmp")
        mixes_counts = False
        with fmt.replacing(draft) as file, table.open_table(self._path) as live:
            file.write(table.header_line(live.keys))
            for lines in live.lines_by_step():
                if not in_time():
                    raise TimeoutError("close_timeout ran out")
                file.write(table.merge_lines(lines))
                mixes_counts |= len(lines) > 1 and len(set(map(live.position, lines))) > 1
        if mixes_counts:
            # A rewind to a count between two of those has to take the line apart again.
            (self.folder / fmt.BACKUP_DIR).mkdir(exist_ok=True)
            with fmt.replacing(self.folder / fmt.UNMERGED_FILE) as file, open(self._path, "rb") as source:
                shutil.copyfileobj(source, file)
        return lambda: draft.replace(self._path)


def row_size(row: Row) -> int:
    """About how many bytes of memory a row holds."""
    size = _BYTES_PER_VALUE * (len(row.values) + 4)
    if not {int, float}.issuperset(map(type, row.values.values())):
        for value in row.values.values():
            if isinstance(value, Image):
                size += 2 * value.pixels.nbytes
            elif isinstance(value, Histogram):
                size += 2 * value.edges.nbytes
            elif isinstance(value, Text):
                size += len(value.text)
    return size
