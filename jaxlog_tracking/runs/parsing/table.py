"""A whole file as a table with one row per step, in order."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.runs.format import unescape_key
from jaxlog_tracking.runs.parsing.blocks import Block, LineError, encodings_of, read_blocks
from jaxlog_tracking.runs.parsing.cells import CellParser, notation_by_column, shared_notation
from jaxlog_tracking.runs.parsing.header import Header, find_header, is_filler
from jaxlog_tracking.runs.parsing.numbers import OtherMarkError
from jaxlog_tracking.runs.parsing.plain import Cells

MAX_BYTES = 2 << 30
MAX_CELLS = 250_000_000

KeepUnended: TypeAlias = Callable[[int, bool], bool]


@dataclass(frozen=True)
class Table:
    """`values[i, columns[key]]` is the key's value at `steps[i]`, where `present` says there is one."""

    steps: NDArray[np.int64]
    columns: dict[str, int]
    values: NDArray[np.float64]
    present: NDArray[np.bool_]

    def series(self, key: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        # Gathering a column before masking it is much the faster order.
        logged = self.present[:, self.columns[key]].copy()
        return self.steps[logged], self.values[:, self.columns[key]].copy()[logged]


EMPTY = Table(np.empty(0, np.int64), {}, np.empty((0, 0)), np.empty((0, 0), np.bool_))


def read_table(path: Path, keep_unended: KeepUnended, notify: Callable[[str], None]) -> Table:
    """`keep_unended(line, has_all_cells)` decides on a last line that has no line break."""
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise _too_large(path, f"{size / 2**30:.1f} GiB", f"{MAX_BYTES / 2**30:g} GiB")
    encodings = encodings_of(path)
    for encoding in encodings:
        try:
            # Opened once for all passes, because a live writer replaces the file to widen it.
            with path.open(encoding=encoding) as file:
                return _read(file, keep_unended, notify)
        except UnicodeError:
            continue
        except LineError as error:
            raise JaxLogValueError(f"{path}, {error}") from None
    tried = " or ".join(encoding.removesuffix("-sig") for encoding in encodings)
    raise JaxLogValueError(f"{path} is not text in {tried}. Save it as CSV in UTF-8.")


def _read(file: TextIOWrapper, keep_unended: KeepUnended, notify: Callable[[str], None]) -> Table:
    first = next(read_blocks(file), None)
    if first is None or not (first.ended or keep_unended(1, True)):
        return EMPTY
    header = find_header(first)

    def body() -> Iterator[Block]:
        for block in read_blocks(file):
            if block.first_line < header.next_line:
                block = block.from_line(header.next_line)
            if block.ended or _is_kept(block, header, keep_unended):
                yield block

    try:
        parser = CellParser(header, shared_notation(body(), header))
        values, present = _stack(file.name, map(parser.parse, body()), len(header.cells))
    except LineError as error:
        if not isinstance(error.__cause__, OtherMarkError):
            raise
        parser = CellParser(header, notation_by_column(body(), header))
        values, present = _stack(file.name, map(parser.parse, body()), len(header.cells))
    has_numbers = np.asarray(present.any(axis=0))
    columns = _columns(header, _exact_cells(file, header), has_numbers, parser, notify)
    return _by_step(values[:, header.step].astype(np.int64), columns, values, present)


def _is_kept(block: Block, header: Header, keep_unended: KeepUnended) -> bool:
    records = (cells for _, cells in block.records(header.delimiter) if not is_filler(cells))
    return any(keep_unended(block.first_line, len(cells) >= len(header.cells)) for cells in records)


def _stack(path: str, parts: Iterator[Cells], width: int) -> Cells:
    # These grow in place; concatenating would hold everything twice.
    values, present = bytearray(), bytearray()
    for part_values, part_present in parts:
        values += part_values.tobytes()
        present += part_present.tobytes()
        if len(present) > MAX_CELLS:
            raise _too_large(path, "more cells", f"{MAX_CELLS:,}")
    return np.frombuffer(values).reshape(-1, width), np.frombuffer(present, np.bool_).reshape(-1, width)


def _exact_cells(file: TextIOWrapper, header: Header) -> list[str]:
    """Blocks have one kind of line break, but one inside a key must stay as it is."""
    if header.next_line == header.line + 1:
        return header.cells
    file.seek(0)
    file.reconfigure(newline="")
    lines = itertools.islice(file, header.line - 1, None)
    return next(csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True))


def _columns(
    header: Header,
    cells: list[str],
    has_numbers: NDArray[np.bool_],
    parser: CellParser,
    notify: Callable[[str], None],
) -> dict[str, int]:
    names = [unescape_key(cell if unescape_key(cell) != cell else cell.strip()) for cell in cells]
    names[header.step] = "step"
    if "wall_time" not in names:
        names = [re.sub(r"(?i)\Awall[ _-]?time\Z", "wall_time", name) for name in names]
    columns: dict[str, int] = {}
    for index, name in enumerate(names):
        if index in parser.first_text and has_numbers[index]:
            raise parser.first_text[index]
        if not cells[index].strip():
            # pandas saves its index as a first column with no name.
            if index > 0 and has_numbers[index]:
                raise LineError(header.line, f"column {index + 1} has numbers but no name. Give it one.")
        elif name in columns:
            raise LineError(header.line, f"two columns are named {name!r}. Rename or remove one.")
        elif index not in parser.first_text:
            columns[name] = index
    del columns["step"]
    if parser.first_text and not columns.keys() - {"wall_time"}:
        raise next(iter(parser.first_text.values()))
    for error in parser.first_text.values():
        notify(f"{error} As the column has no numbers at all, it is left out.")
    return columns


def _by_step(
    steps: NDArray[np.int64], columns: dict[str, int], values: NDArray[np.float64], present: NDArray[np.bool_]
) -> Table:
    if (steps[1:] > steps[:-1]).all():
        return Table(steps, columns, values, present)
    unique, first, target = np.unique(steps, return_index=True, return_inverse=True)
    table = Table(unique, columns, values[first], present[first])
    for line in np.flatnonzero(first[target] != np.arange(len(steps))):
        np.copyto(table.values[target[line]], values[line], where=present[line])
        table.present[target[line]] |= present[line]
    return table


def _too_large(path: str | Path, found: str, limit: str) -> JaxLogValueError:
    return JaxLogValueError(
        f"{path} is too large: it has {found}, and the limit is {limit}. "
        "Split the file, or read it in parts with pandas.read_csv(path, chunksize=...)."
    )
