"""Reading a run again and again while it is written, at the cost of only what was appended.

A writer also replaces its files: to add a column, to take rows back on a resume, and to merge lines at the end. A
`_Bookmark` notices that by the file's contents, since the copy of a run in a bucket is a new file after every change.
"""

import contextlib
import csv
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import sources
from jaxlog_tracking.runs.columns import Cells, Columns, by_step, has_whole_steps, parse_plain, stack_cells
from jaxlog_tracking.runs.reader import StoredRun, folder_of, has_fixed_steps, load_replicas

_FILES = (fmt.MANIFEST_FILE, fmt.METRICS_FILE, fmt.NEW_CELLS_FILE, fmt.MEDIA_FILE, fmt.INCIDENTS_FILE)
_CHUNK_BYTES = 1 << 18


def stamp_of(path: Path) -> list[tuple[int, int] | None]:
    """The time and size of each of a run's files, or `None` for one that it lacks."""

    def stamp(file: str | Path) -> tuple[int, int] | None:
        try:
            stat = os.stat(file)
        except OSError:
            return None
        return stat.st_mtime_ns, stat.st_size

    own = [stamp(f"{path}/{name}") for name in _FILES]
    if own[0] is None and (folder := folder_of(path)):
        return stamp_of(folder)
    return own if own[0] else list(map(stamp, sources.files_of(path)))


class _Bookmark:
    """How far a file of lines has been read."""

    def __init__(self) -> None:
        self.offset, self._last_line, self._stat = 0, b"", (0, 0)

    def is_valid(self, stream: BinaryIO) -> bool:
        """Whether the file has only grown. A tracker's lines hold the time, so no other line equals the last one."""
        stat, (time, size) = os.fstat(stream.fileno()), self._stat
        self._stat = stat.st_mtime_ns, stat.st_size
        stream.seek(self.offset - len(self._last_line))
        is_edited = stat.st_size == size and stat.st_mtime_ns != time
        return not is_edited and stream.read(len(self._last_line)) == self._last_line

    def rewind(self, offset: int = 0) -> None:
        self.offset, self._last_line = offset, b""

    def chunks(self, stream: BinaryIO) -> Iterator[bytes]:
        """The whole lines after the bookmark, which moves past each chunk once that has been dealt with."""
        while True:
            stream.seek(self.offset)
            data = stream.read(_CHUNK_BYTES) + stream.readline()
            if not (data := data[: data.rfind(b"\n") + 1]):
                return
            yield data
            self.offset += len(data)
            self._last_line = data[data.rfind(b"\n", 0, -1) + 1 :]


class GrowingRun:
    """The run at a path. `read` gives it as it is now, and leaves what it gave before unchanged."""

    def __init__(self, path: Path, step_names: Sequence[str] = ()) -> None:
        self._path, self._step_names = path, step_names
        self._bookmark, self._names, self._length = _Bookmark(), list[str](), 0
        self._values, self._present = np.empty((0, 0)), np.empty((0, 0), np.bool_)

    def read(self) -> StoredRun:
        if folder := folder_of(self._path):
            # The manifest comes first: a run that it calls finished then has all its rows.
            manifest = fmt.read_manifest(folder)
            with contextlib.suppress(FileNotFoundError, JaxLogValueError, csv.Error):
                return StoredRun(self._path, folder, manifest, self._columns(folder), is_foreign=False)
            self._names = []
        # What is not as the tracker writes it is read whole, by the reader that can also say what is wrong with it.
        step_names = () if has_fixed_steps(self._path) else self._step_names
        run, *others = runs = load_replicas(self._path, step_names)
        if others:
            error = sources.SeveralRunsError(f"{self._path} holds {len(runs)} runs.")
            error.paths = [each.path for each in runs]
            raise error
        return run

    def _columns(self, folder: Path) -> Columns:
        new_cells = fmt.new_cells_of(file := folder / fmt.METRICS_FILE)
        with open(file, "rb") as stream:
            header = fmt.MetricsFile(stream)
            names, start = [*fmt.FIXED_COLUMNS, *header.keys], stream.tell()
            if not header.has_own_header:
                raise JaxLogValueError("Another program wrote the header.")
            if not self._bookmark.is_valid(stream) or names != self._names:
                self._bookmark.rewind(start)
                self._names, self._length = names, 0
            self._append(stack_cells(file, map(self._parse, self._bookmark.chunks(stream)), len(names)))
        values, present = self._values[: self._length], self._present[: self._length]
        positions = {name: column for column, name in enumerate(names) if column}
        if waiting := {key: None for _, cells in new_cells for key in cells if key not in positions}:
            positions |= {key: column for column, key in enumerate(waiting, len(names))}
            room = [(0, 0), (0, len(waiting))]
            values, present = np.pad(values, room), np.pad(present, room)
            for line, cells in new_cells:
                for key in cells.keys() & waiting.keys() if line < len(values) else ():
                    values[line, positions[key]], present[line, positions[key]] = cells[key], True
        return by_step(Columns(values[:, 0].astype(np.int64), positions, values, present))

    def _parse(self, lines: bytes) -> Cells:
        cells = parse_plain(lines.decode(errors="replace"), len(self._names), ",", ".")
        if cells is None or not has_whole_steps(cells, 0):
            raise JaxLogValueError("Another program wrote a line.")
        return cells

    def _append(self, cells: Cells) -> None:
        start, end = self._length, self._length + len(cells[0])
        if not start:
            self._values, self._present = cells
        else:
            if end > len(self._values):
                room = [(0, end - start + end // 4), (0, 0)]
                self._values = np.pad(self._values[:start], room)
                self._present = np.pad(self._present[:start], room)
            self._values[start:end], self._present[start:end] = cells
        self._length = end


@dataclass
class MediaKey:
    """The values of one key in `media.jsonl`: their latest type, and for each step the offset of its last line."""

    type: str = ""
    offsets: dict[int, int] = field(default_factory=dict)


class MediaIndex:
    """Where each of a run's media is, so that one can be loaded without the rest.

    Attributes:
        rewrites: How often the file was replaced. An offset stands for the same value as long as this stays.
    """

    def __init__(self) -> None:
        self.keys: dict[str, MediaKey] = {}
        self.rewrites = 0
        self._bookmark = _Bookmark()

    def update(self, folder: Path) -> None:
        try:
            with open(folder / fmt.MEDIA_FILE, "rb") as stream:
                if not self._bookmark.is_valid(stream):
                    self._restart()
                for chunk in self._bookmark.chunks(stream):
                    self._index(folder, chunk)
        except FileNotFoundError:
            self._restart()

    def _restart(self) -> None:
        self._bookmark.rewind()
        self.keys, self.rewrites = {}, self.rewrites + 1

    def _index(self, folder: Path, chunk: bytes) -> None:
        offset = self._bookmark.offset
        for text in chunk.splitlines(keepends=True):
            if not text.isspace():
                line = fmt.parse_media_line(folder, text)
                own = self.keys.setdefault(line["key"], MediaKey())
                own.type, own.offsets[line["step"]] = line["type"], offset
            offset += len(text)

    def lines(self, folder: Path, key: str, steps: Sequence[int]) -> Iterator[fmt.MediaLine]:
        with open(folder / fmt.MEDIA_FILE, "rb") as stream:
            for step in steps:
                stream.seek(self.keys[key].offsets[step])
                line = fmt.parse_media_line(folder, stream.readline())
                if (line.get("key"), line.get("step")) != (key, step):
                    raise JaxLogValueError(f"{folder / fmt.MEDIA_FILE} has just been replaced.")
                yield line
