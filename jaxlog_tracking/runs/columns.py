"""`Columns`, a run's numbers as NumPy arrays, and the fast way to parse them.

`read_own` parses a `metrics.csv` that is as the tracker wrote it, using `parse_plain` on each chunk of text. It gives
`Lines`, the numbers in the file's order, as do the readers in `sources`. `by_step` sorts and merges those into one row
per step, and `note_restart` warns if that would mix two runs.
"""

import csv
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import orjson
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.runs import format as fmt

MAX_BYTES = 2 << 30
MAX_CELLS = 250_000_000
_CHUNK_BYTES = 1 << 18

# The values of some lines' cells, and which of the cells are not empty.
Cells: TypeAlias = tuple[NDArray[np.float64], NDArray[np.bool_]]
# Called with the number of a last line that has no line break, and whether it has all its cells. Returns whether
# to read that line.
KeepUnended: TypeAlias = Callable[[int, bool], bool]

_WORDS = {b"nan": np.nan, b"inf": np.inf, b"-inf": -np.inf}
_LINE_END, _COMMA, _SPACE, _ZERO = b"\n, 0"


@dataclass(frozen=True)
class Columns:
    """A table of numbers, with a row for each entry of `steps`.

    Attributes:
        positions: The index of each key's column in `values` and `present`.
        values: The numbers, with the axes (row, column).
        present: Whether each cell has a value. This keeps a logged NaN apart from an empty cell.
        step_name: The file's name for the column of steps.
    """

    steps: NDArray[np.int64]
    positions: dict[str, int]
    values: NDArray[np.float64]
    present: NDArray[np.bool_]
    step_name: str = "step"

    def series(self, key: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        # Copying a column before masking it is much faster than masking it in place.
        logged = self.present[:, self.positions[key]].copy()
        return self.steps[logged], self.values[:, self.positions[key]].copy()[logged]


EMPTY = Columns(np.empty(0, np.int64), {}, np.empty((0, 0)), np.empty((0, 0), np.bool_))


class Lines(NamedTuple):
    """A file's numbers in the file's own order. `line_of(i)` is the number of the line behind `steps[i]`."""

    columns: Columns
    line_of: Callable[[int], int]


def by_step(lines: Columns) -> Columns:
    """Columns with the steps in order. Where a step has several lines, the last value of each key wins."""
    steps, values, present = lines.steps, lines.values, lines.present
    if (steps[1:] > steps[:-1]).all():
        return lines
    unique, first, target = np.unique(steps, return_index=True, return_inverse=True)
    merged = replace(lines, steps=unique, values=values[first], present=present[first])
    for line in np.flatnonzero(first[target] != np.arange(len(steps))):
        np.copyto(merged.values[target[line]], values[line], where=present[line])
        merged.present[target[line]] |= present[line]
    return merged


def note_restart(file: Lines, notify: Callable[[str], None]) -> None:
    """Warn if the steps start again partway through the file, as when a restarted run appended to it."""
    lines, line_of = file
    if (lines.steps[1:] >= lines.steps[:-1]).all():
        return
    clock, found = lines.positions.get("wall_time"), []
    # Each key is checked alone, since evaluations may come late or in a block of their own. `wall_time` and `epoch`
    # are skipped, because lines of training and of evaluation both have them.
    for column in (at for key, at in lines.positions.items() if key not in ("wall_time", "epoch")):
        own = np.flatnonzero(lines.present[:, column])
        own = own[np.diff(lines.steps[own], append=np.inf) != 0]
        has_times = clock is not None and lines.present[own, clock].all()
        times = lines.values[own, clock] if has_times else np.zeros(len(own))
        if (restart := _restart(lines.steps[own], lines.values[own, column], times)) is not None:
            found.append(own[restart])
    if found:
        before, index = min(found, key=lambda pair: pair[1])
        step = lines.steps[index]
        while index and lines.steps[index - 1] == step:
            index -= 1
        notify(
            f"line {line_of(index)}: the steps start again, at {step} after {lines.steps[before]}, as when a "
            "run is restarted. The lines are merged by step, so curves mix both parts, and the last line of a "
            "step wins. Split the file there, or name another step column."
        )


def _restart(
    steps: NDArray[np.int64], values: NDArray[np.float64], times: NDArray[np.float64]
) -> NDArray[np.intp] | None:
    """The indices of one key's lines just before and at a restart, or `None` if they are merely out of order."""
    moves = np.diff(steps)
    # The places where the steps go against their usual direction, which is down in a file with the newest first.
    reversals = min(np.flatnonzero(moves < 0), np.flatnonzero(moves > 0), key=len)
    if not len(reversals):
        return None
    order = np.argsort(steps, kind="stable")
    gaps, ranked = np.diff(steps[order]), np.nan_to_num(values[order], nan=np.inf)
    # If a step has two different values that lie apart in the file, no reordering of one run explains it.
    if len(repeats := order[1:][(gaps == 0) & (ranked[1:] != ranked[:-1])]):
        return np.arange(2) + int(reversals[reversals < repeats.min()].max(initial=reversals[0]))
    if np.isfinite(times).all() and np.ptp(times) > 0:
        by_time = np.lexsort((steps, times))
        falls = np.flatnonzero(np.diff(steps[by_time]) < 0)
        return by_time[falls[0] : falls[0] + 2] if len(falls) else None
    # Shuffled lines reverse direction at about every other line, and a restarted run seldom does.
    if 4 * len(reversals) > len(moves):
        return None
    # A jump is a place where neighbours by step are not neighbours in the file. Whole blocks that are merely out of
    # order cause one jump per reversal, or three if a block belongs in a gap of another. More than that means that two
    # parts of the file cover the same steps.
    jumps = np.count_nonzero(np.diff(order) != np.sign(np.sign(moves).sum()))
    fills_gaps = np.ptp(gaps[gaps > 0]) == 0
    return np.arange(2) + reversals[0] if jumps > len(reversals) * (3 if fills_gaps else 1) else None


def read_own(file: Path) -> tuple[Lines, int | None] | None:
    """Parse a file that is as the tracker wrote it, or return `None` if another program saved it.

    With the numbers comes the line number of a last line that has no line break, if any. That line is not parsed.
    """
    new_cells = fmt.new_cells_of(file)
    # Opened once, because a live writer replaces the file to widen it.
    with open(file, "rb") as stream:
        try:
            metrics = fmt.MetricsFile(stream, new_cells)
        except (JaxLogValueError, csv.Error):
            return None
        names, unended = [*fmt.FIXED_COLUMNS, *metrics.keys], False
        is_plain, widened = metrics.has_own_header, metrics.lines()

        def read() -> bytes:
            if metrics.new_keys:
                return b"".join(itertools.islice(widened, 1 + _CHUNK_BYTES // len(names)))
            return stream.read(_CHUNK_BYTES) + stream.readline()

        def chunks() -> Iterator[Cells]:
            nonlocal is_plain, unended
            # What a live writer adds after an unended line is the rest of that line, so reading stops there.
            while is_plain and not unended and (data := read()):
                unended = not data.endswith(b"\n")
                cells = parse_plain(
                    data[: data.rfind(b"\n") + 1].decode(errors="replace"), len(names), ",", "."
                )
                if cells is None or not has_whole_steps(cells, 0):
                    is_plain = False
                else:
                    yield cells

        values, present = stack_cells(file, chunks(), len(names))
    if not is_plain:
        return None
    positions = {name: column for column, name in enumerate(names) if column}
    first_line = 2 + "".join(names).count("\n")
    columns = Columns(values[:, 0].astype(np.int64), positions, values, present)
    return Lines(columns, lambda index: first_line + index), first_line + len(values) if unended else None


def stack_cells(path: Path, parts: Iterable[Cells], width: int) -> Cells:
    """The cells of a file's chunks, joined."""
    # These grow in place; concatenating would hold everything twice.
    values, present = bytearray(), bytearray()
    for part_values, part_present in parts:
        values += part_values.tobytes()
        present += part_present.tobytes()
        if len(present) > MAX_CELLS:
            raise too_large(path, "more cells", f"{MAX_CELLS:,}")
    return np.frombuffer(values).reshape(-1, width), np.frombuffer(present, np.bool_).reshape(-1, width)


def too_large(path: Path, found: str, limit: str) -> JaxLogValueError:
    return JaxLogValueError(
        f"{path} is too large: it has {found}, and the limit is {limit}. "
        "Split the file, or read it in parts with pandas.read_csv(path, chunksize=...)."
    )


def has_whole_steps(cells: Cells, column: int) -> bool:
    """Whether each line has a whole number in this column."""
    values, present = cells
    return bool(present[:, column].all()) and are_whole(values[:, column])


def are_whole(values: NDArray[np.float64]) -> bool:
    return bool(((np.abs(values) <= 2**53) & (values == np.floor(values))).all())


def parse_plain(text: str, width: int, delimiter: str, mark: str) -> Cells | None:
    """The cells of whole lines, or `None` unless each has `width` cells that are empty or plain numbers.

    Such text is a JSON array but for its line ends, empty cells and non-finite values. orjson reads floats
    exactly, and four times as fast as NumPy does.
    """
    # Without these characters, a JSON value can only be a number.
    if not text.isascii() or mark == delimiter or any(char in text for char in '[]{"ul'):
        return None
    raw = bytearray(text, "ascii")
    if delimiter != ",":
        if ("," if mark == "." else ".") in text:
            return None
        chars = np.frombuffer(raw, np.uint8)
        for old, new in [(ord(mark), ord(".")), (ord(delimiter), _COMMA)]:
            chars ^= (chars == old).view(np.uint8) * np.uint8(old ^ new)
    try:
        return _parse_full(raw, width)
    except (orjson.JSONDecodeError, struct.error):
        return _parse_with_gaps(raw, width)


def _parse_full(raw: bytearray, width: int) -> Cells:
    """Parse lines in which every cell is a finite number, as a JSON array of arrays."""
    lines = orjson.loads(b"".join([b"[[", raw.replace(b"\n", b"],["), b"]]"]))[:-1]
    # struct is twice as fast as any of NumPy's ways from a list.
    values = np.frombuffer(b"".join(itertools.starmap(struct.Struct(f"{width}d").pack, lines))).reshape(
        -1, width
    )
    return values, np.ones(values.shape, np.bool_)


def _parse_with_gaps(raw: bytearray, width: int) -> Cells | None:
    """Parse lines with empty or non-finite cells. Those are noted and blanked, and the rest is one JSON array."""
    json = bytearray().join([b"[", raw, b"0]"])
    chars = np.frombuffer(json, np.uint8)[1:-2]
    line_ends = np.flatnonzero(chars == _LINE_END)
    chars[line_ends] = _COMMA
    ends = np.flatnonzero(chars == _COMMA)
    if not np.array_equal(ends[width - 1 :: width], line_ends):
        return None

    values = np.zeros(len(ends))
    last_chars = chars[ends - 1]
    present = last_chars != _COMMA
    is_number = last_chars - np.uint8(_ZERO) < 10
    if len(others := np.flatnonzero(present & ~is_number)):
        lengths = np.diff(ends, prepend=-1)[others] - 1
        for word, value in _WORDS.items():
            cells = others[lengths == len(word)]
            places = ends[cells, None] + np.arange(-len(word), 0)
            matches = (chars[places] == np.frombuffer(word, np.uint8)).all(axis=1)
            values[cells[matches]] = value
            chars[places[matches]] = _SPACE
        if not values[others].all():
            return None

    chars[ends[np.flatnonzero(~is_number)]] = _SPACE
    try:
        numbers = orjson.loads(json)
    except orjson.JSONDecodeError:
        return None
    values[is_number] = np.frombuffer(struct.Struct(f"{len(numbers)}d").pack(*numbers))[:-1]
    return values.reshape(-1, width), present.reshape(-1, width)
