"""`Table`, which the reader of each format gives, and the conventions that those readers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.runs.columns import MAX_BYTES, MAX_CELLS, Columns, Lines, too_large
from jaxlog_tracking.runs.config import Config

# In order of preference. Keras has only `epoch`; Lightning has `epoch` beside `step`.
STEP_NAMES = ("step", "global_step", "_step", "epoch")

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
}
# In order of preference. Left to choose, charset_normalizer takes one small UTF-8 table in ten for Windows-1252.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be"]


@dataclass(frozen=True)
class Table:
    """What a file holds, before it is split into runs.

    Attributes:
        lines: The numbers, in the file's own order.
        texts: The cells of each column of text, if some column `names_runs`. An empty cell is `""`.
        config: The config that the file states.
        is_foreign: False for a CSV file that is exactly as the tracker writes it.
    """

    lines: Lines
    texts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    config: Config = field(default_factory=dict)
    is_foreign: bool = True


def names_runs(column: str) -> bool:
    """Whether a column of this name says which run each line belongs to."""
    return column.strip().lower() in ("run", "seed")


def step_column(names: Sequence[str], step_names: Sequence[str]) -> int | None:
    """The index among `names` of the first of `step_names` that is there, in any letter case."""
    lowered = [name.strip().lower() for name in names]
    for name in step_names:
        # A run may have a key `Step` beside its `step`.
        if name in names:
            return names.index(name)
        if name.strip().lower() in lowered:
            return lowered.index(name.strip().lower())
    return None


def sparse_columns(
    path: Path, steps: ArrayLike, cells: Mapping[str, tuple[ArrayLike, ArrayLike]], step_name: str = "step"
) -> Columns:
    """Columns with a row for each of `steps`. For each key, `cells` has the indices of its rows and its values."""
    steps = np.asarray(steps, np.int64)
    if len(steps) * len(cells) > MAX_CELLS:
        raise JaxLogValueError(
            f"{path} is too large: {len(steps):,} rows of {len(cells):,} keys are over {MAX_CELLS:,} cells."
        )
    values = np.zeros((len(steps), len(cells)))
    present = np.zeros(values.shape, np.bool_)
    for column, (rows, numbers) in enumerate(cells.values()):
        at = np.asarray(rows, np.intp), column
        values[at], present[at] = numbers, True
    return Columns(steps, {key: column for column, key in enumerate(cells)}, values, present, step_name)


def check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise too_large(path, f"{size / 2**30:.1f} GiB", f"{MAX_BYTES / 2**30:g} GiB")


def decoded(path: Path) -> str:
    """The file's text."""
    import charset_normalizer

    data = path.read_bytes()
    for signature, what in _NOT_TEXT.items():
        if data.startswith(signature):
            raise JaxLogValueError(f"{path} is {what}.")
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1)
    if not readings:
        raise JaxLogValueError(
            f"{path} is not text in utf-8 or cp1252, nor in utf-16 or utf-32. Save it in UTF-8."
        )
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))
