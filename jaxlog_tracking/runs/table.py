"""`metrics.csv` as the tracker writes it. Cells stay bytes, so rewriting the file changes no digit."""

import contextlib
import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import orjson

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.rows import COUNT_KEY
from jaxlog_tracking.runs.format import FIXED_COLUMNS, encode, escape_key, replacing, unescape_key


class Table:
    """An open `metrics.csv`, read as a stream."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header = file.readline()
        while header.count(b'"') % 2 and (more := file.readline()):
            header += more
        columns = next(csv.reader(io.StringIO(header.decode("utf-8-sig", "replace"), newline="")), [])
        if tuple(columns[:2]) != FIXED_COLUMNS:
            raise self._changed("its header does not start with step,wall_time")
        self.keys = [unescape_key(cell) for cell in columns[2:]]
        self._start = file.tell()
        self._count_column = self.keys.index(COUNT_KEY) + 2 if COUNT_KEY in self.keys else None

    def lines(self) -> Iterator[bytes]:
        """The whole lines below the header."""
        self._file.seek(self._start)
        for line in self._file:
            if not line.endswith(b"\n"):
                return
            if not line.isspace():
                yield line

    def lines_by_step(self) -> Iterator[list[bytes]]:
        """The lines of each step as they were written, with the steps in order."""
        places = [(self.step(line), self._file.tell() - len(line)) for line in self.lines()]
        for _, group in itertools.groupby(sorted(places), key=lambda place: place[0]):
            yield [self._line_at(offset) for _, offset in group]

    def step(self, line: bytes) -> int:
        cell = line.partition(b",")[0]
        if line.count(b",") != len(self.keys) + 1 or not cell.lstrip(b"-").isdigit():
            raise self._changed(f"the line that starts with {line[:40]!r} does not fit its header")
        return int(cell)

    def count(self, line: bytes) -> int | None:
        """The count of a labelled line."""
        if self._count_column is None:
            return None
        cell = line.split(b",", self._count_column + 1)[self._count_column].strip()
        return int(float(cell)) if cell else None

    def position(self, line: bytes) -> int:
        """The count of steps at which the line was written."""
        step, count = self.step(line), self.count(line)
        return step if count is None else count

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _changed(self, cause: str) -> JaxLogValueError:
        return JaxLogValueError(
            f"{self._file.name} was changed by another program: {cause}. Restore it, or start a new run."
        )


@contextlib.contextmanager
def open_table(path: Path) -> Iterator[Table]:
    with open(path, "rb") as file:
        yield Table(file)


def sort_keys(keys: Iterable[str]) -> list[str]:
    """An order that does not depend on when each key came.

    >>> sort_keys(["loss", "act/10", "act/2"])
    ['act/2', 'act/10', 'loss']
    """
    return sorted(keys, key=lambda key: (re.sub("[0-9]+", lambda digits: digits[0].zfill(20), key), key))


def header_line(keys: Sequence[str]) -> bytes:
    cells = [*FIXED_COLUMNS, *map(escape_key, keys)]
    # Spreadsheets in other locales also split at semicolons and tabs.
    quoted = (
        '"' + cell.replace('"', '""') + '"' if re.search(r'[,;"\t\r\n]', cell) else cell for cell in cells
    )
    return encode(",".join(quoted) + "\n")


def format_line(step: int, wall_time: float, numbers: Mapping[str, float], keys: Sequence[str]) -> bytes:
    cells = [step, wall_time, *map(numbers.get, keys)]
    # orjson is twenty times faster, but refuses huge integers, and spells NaN and infinity as null too.
    with contextlib.suppress(orjson.JSONEncodeError):
        line = orjson.dumps(cells)[1:-1]
        if b"n" not in line or line.count(b"null") == cells.count(None):
            return line.replace(b"null", b"") + b"\n"
    return (",".join("" if cell is None else str(cell) for cell in cells) + "\n").encode()


def split_line(line: bytes) -> list[bytes]:
    return line.rstrip().split(b",")


def merge_lines(lines: Sequence[bytes]) -> bytes:
    """One line from those of one step: in each column, the last write wins."""
    if len(lines) == 1:
        return lines[0]
    columns = zip(*map(split_line, reversed(lines)), strict=True)
    return b",".join(next(filter(None, column), b"") for column in columns) + b"\n"


def create_table(path: Path) -> None:
    with replacing(path) as file:
        file.write(header_line([]))


def copy_table(
    source: Path, target: Path, keys: Sequence[str], keep: Callable[[int], bool] | None = None
) -> None:
    """Copy a table, also onto itself, with the columns `keys` and the lines whose count `keep` accepts."""
    with replacing(target) as file, open_table(source) as table:
        file.write(header_line(keys))
        old_columns = {key: column for column, key in enumerate(table.keys, 2)}
        columns = [0, 1, *(old_columns.get(key, -1) for key in keys)]
        for line in table.lines():
            if keep is None or keep(table.position(line)):
                cells = [*split_line(line), b""]
                file.write(b",".join([cells[column] for column in columns]) + b"\n")


def append(path: Path, data: bytes, *, create: bool = False) -> None:
    """Add all of `data` to a file, or none of it.

    The file is open only meanwhile: hundreds of replicas then fit the limit on descriptors, and a forked
    child inherits no buffer.
    """
    flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0) | (os.O_CREAT if create else 0)
    descriptor = os.open(path, flags, 0o666)
    try:
        written = 0
        try:
            while written < len(data):
                written += os.write(descriptor, data[written:])
        except OSError:
            if written:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
            raise
    finally:
        os.close(descriptor)
