"""Finding the header, the delimiter and the step column."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property

from jaxlog_tracking.runs.parsing.blocks import Block, LineError

MAX_TITLE_LINES = 100

_DELIMITERS = ",;\t|"
# In order of preference. Keras has only `epoch`; Lightning has `epoch` beside `step`.
_STEP_NAMES = ("step", "global_step", "_step", "epoch")
_STARTS_WITH_DIGIT = re.compile(r"\s*'?[+-]?\d")


@dataclass(frozen=True)
class Header:
    """`cells` are as the file has them; `step` is an index into them."""

    line: int
    delimiter: str
    cells: list[str]
    step: int

    @cached_property
    def next_line(self) -> int:
        return self.line + 1 + sum(cell.count("\n") for cell in self.cells)

    @property
    def counts_epochs(self) -> bool:
        return self.cells[self.step].strip().lower() == "epoch"


def is_filler(cells: list[str]) -> bool:
    """Whether a record is empty or a comment."""
    return not any(map(str.strip, cells)) or (cells[0].startswith("# ") and not any(cells[1:]))


def find_header(block: Block) -> Header:
    """The first line that names a step column and stands above a number, so that a title is passed over."""
    candidates = []
    for delimiter in _DELIMITERS:
        records = _first_records(block, delimiter)
        for (line, cells), (_, below) in itertools.pairwise([*records, (0, [])]):
            step = _step_column(cells)
            if step is None:
                continue
            above_number = step < len(below) and _STARTS_WITH_DIGIT.match(below[step]) is not None
            candidates.append(((not above_number, line, -len(cells)), Header(line, delimiter, cells, step)))
            if above_number:
                break
    if not candidates:
        first = block.text.lstrip()[:60].partition("\n")[0]
        raise LineError(
            1, f"found no header with a 'step' (or 'epoch') column. The file starts with {first!r}."
        )
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _first_records(block: Block, delimiter: str) -> list[tuple[int, list[str]]]:
    records = []
    try:
        for line, cells in itertools.islice(block.records(delimiter), MAX_TITLE_LINES + 2):
            if not is_filler(cells):
                records.append((line, cells))
    except LineError:
        pass  # With the wrong delimiter, a long line is one cell that is too large.
    return records


def _step_column(cells: list[str]) -> int | None:
    # A run may have a key `Step` beside its `step`.
    if "step" in cells:
        return cells.index("step")
    names = [cell.strip().lower() for cell in cells]
    return next((names.index(name) for name in _STEP_NAMES if name in names), None)
