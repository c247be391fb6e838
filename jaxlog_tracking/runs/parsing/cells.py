"""Turning the lines below the header into numbers, or saying which line is wrong and why."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.runs.parsing.blocks import Block, LineError
from jaxlog_tracking.runs.parsing.header import Header, is_filler
from jaxlog_tracking.runs.parsing.numbers import NotANumberError, Notation, mark_shown_by
from jaxlog_tracking.runs.parsing.plain import Cells, parse_plain


def shared_notation(blocks: Iterable[Block], header: Header) -> list[Notation]:
    """The same for every column. Reads only as far as the first number that shows the decimal mark."""
    # Spreadsheets separate with semicolons or tabs where the point groups thousands.
    unknown = Notation(None, point_by_default=header.delimiter not in ";\t")
    return [next((notation for _, notation in _evidence(blocks, header)), unknown)] * len(header.cells)


def notation_by_column(blocks: Iterable[Block], header: Header) -> list[Notation]:
    """For a file with both marks, as when a spreadsheet took some of its columns for text."""
    found: dict[int, Notation] = {}
    for column, notation in _evidence(blocks, header):
        found.setdefault(column, notation)
    return [found.get(column, Notation(None, point_by_default=False)) for column in range(len(header.cells))]


def _evidence(blocks: Iterable[Block], header: Header) -> Iterator[tuple[int, Notation]]:
    signs = '."' if header.delimiter == "," else ".,"
    for block in blocks:
        if any(sign in block.text for sign in signs):
            for line, cells in block.records(header.delimiter):
                for column, cell in enumerate(cells):
                    if ("." in cell or "," in cell) and (mark := mark_shown_by(cell)):
                        yield column, Notation(mark, line)


class CellParser:
    """Parses one file's blocks.

    Attributes:
        first_text: For each column with text in it, the error about the first such cell. Whether it is
            raised depends on whether the column has numbers too.
    """

    def __init__(self, header: Header, notations: list[Notation]) -> None:
        self._header = header
        self._notations = notations
        marks = {notation.plain_mark for notation in notations}
        self._plain_mark = marks.pop() if len(marks) == 1 else None
        self._width = len(header.cells)
        self.first_text: dict[int, LineError] = {}

    def parse(self, block: Block) -> Cells:
        header, mark = self._header, self._plain_mark
        if mark and block.ended and (cells := parse_plain(block.text, self._width, header.delimiter, mark)):
            values, present = cells
            if present[:, header.step].all() and are_whole(values[:, header.step]):
                return cells
        return self._parse_with_care(block)

    def _parse_with_care(self, block: Block) -> Cells:
        rows = []
        for line, cells in block.records(self._header.delimiter):
            # Files that were joined repeat their header.
            if is_filler(cells) or cells == self._header.cells:
                continue
            if any("\n" in cell for cell in cells) and block.text.count('"') % 2:
                raise LineError(line, "a quote is never closed.")
            if len(cells) < self._width or any(map(str.strip, cells[self._width :])):
                raise LineError(line, self._width_problem(len(cells)))
            row = [self._parse_cell(line, column, cell) for column, cell in enumerate(cells[: self._width])]
            step = row[self._header.step]
            if step is None or not are_whole(np.array(step)):
                found = cells[self._header.step].strip()[:40]
                raise LineError(
                    line, f"the step {found!r} is not a whole number up to 2^53. Correct or remove the row."
                )
            rows.append(row)
        present = np.array([[value is not None for value in row] for row in rows], np.bool_)
        return np.array(rows, np.float64).reshape(-1, self._width), present.reshape(-1, self._width)

    def _parse_cell(self, line: int, column: int, cell: str) -> float | None:
        # Keras writes NA for the epochs in which it did not validate.
        if not cell or cell.isspace() or (cell == "NA" and self._header.counts_epochs):
            return None
        try:
            return self._notations[column].parse(cell)
        except ValueError as cause:
            error = LineError(line, f"in column {self._header.cells[column].strip()!r}, {cause}")
            if not isinstance(cause, NotANumberError):
                raise error from cause
            self.first_text.setdefault(column, error)
            return None

    def _width_problem(self, count: int) -> str:
        problem = f"the header on line {self._header.line} has {self._width} cells, and this has {count}. "
        if count > self._width and self._header.delimiter == ",":
            return problem + "Numbers with commas in them need quotes, or semicolons between the cells."
        return problem + "Correct or remove the row."


def are_whole(values: NDArray[np.float64]) -> bool:
    return bool(((np.abs(values) <= 2**53) & (values == np.floor(values))).all())
