"""`Table`, which is stored as JSON: a CSV file would lose the types, and a spreadsheet would run its text."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.media.base import Media, real_array
from jaxlog_tracking.media.text import Text

Cell: TypeAlias = str | int | float | None

# W&B cuts a table off at this many rows.
MAX_ROWS, MAX_CELLS, MAX_CHARACTERS = 10_000, 1_000_000, 50_000_000
_PLAIN = {str, int, float, bool, type(None)}
_ALIGNED_WIDTH = 40


class Table(Media):
    """Named columns of text, numbers, booleans and `None`, copied when it is made. Text is shown as it is.

    Args:
        columns: A dict of lists or one-dimensional arrays of one length, or a pandas DataFrame, whose index
            becomes a column unless it is unnamed integers. There may be 10,000 rows and a million cells.

    Attributes:
        columns: A list of Python values for each name.

    >>> Table({"prompt": ["2+2", "3+3"], "correct": np.array([True, False])}).rows
    [['2+2', True], ['3+3', False]]
    """

    media_type = "table"
    file_suffix = ".json"

    def __init__(self, columns: Any) -> None:
        pairs = _named_columns(columns)
        lengths = {name: _length(name, column) for name, column in pairs}
        if len(lengths) < len(pairs):
            names = [name for name, _ in pairs]
            raise JaxLogValueError(
                f"A Table has two columns named {max(names, key=names.count)!r}. Rename one."
            )
        if len(set(lengths.values())) != 1:
            raise JaxLogValueError(f"A Table needs columns, all of one length, and got {lengths!r:.300}.")
        if (rows := max(lengths.values())) > MAX_ROWS or rows * len(pairs) > MAX_CELLS:
            raise JaxLogValueError(
                f"A Table may have {MAX_ROWS:,} rows and {MAX_CELLS:,} cells, and has {rows:,} rows of "
                f"{len(pairs):,}. Pass a sample of them."
            )
        self.columns = {name: _cells(name, column) for name, column in pairs}
        size = sum(len(cell) for column in self.columns.values() for cell in column if isinstance(cell, str))
        if size > MAX_CHARACTERS:
            raise JaxLogValueError(
                f"A Table may have {MAX_CHARACTERS:,} characters, and has {size:,}. Shorten its texts."
            )

    @property
    def rows(self) -> list[list[Cell]]:
        """The cells, row by row."""
        return list(map(list, zip(*self.columns.values(), strict=True)))

    def to_fields(self) -> dict[str, Any]:
        return {"file": json.dumps({"columns": list(self.columns), "data": self.rows}).encode()}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Table":
        stored = json.loads(fields["file"])
        return cls({name: [row[at] for row in stored["data"]] for at, name in enumerate(stored["columns"])})

    def fallback_media(self) -> Text:
        """A line for each row. Line breaks and control characters in a cell are spelled out."""
        columns = []
        for name, column in self.columns.items():
            texts = ["" if cell is None else str(cell) for cell in (name, *column)]
            texts = [text if text.isprintable() else repr(text)[1:-1] for text in texts]
            width = min(max(map(len, texts)), _ALIGNED_WIDTH)
            columns.append([text.ljust(width) for text in texts])
        return Text("\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True)))

    def __eq__(self, other: object) -> bool:
        # In JSON, a NaN equals itself.
        return isinstance(other, Table) and self.to_fields() == other.to_fields()

    def __repr__(self) -> str:
        return f"Table(columns={list(self.columns)}, rows={len(next(iter(self.columns.values())))})"


def _named_columns(columns: Any) -> list[tuple[str, Any]]:
    if hasattr(columns, "reset_index") and hasattr(columns, "columns"):
        # An index that only numbers the rows says nothing, but that of a groupby does.
        if any(columns.index.names) or columns.index.dtype.kind not in "iu":
            columns = columns.reset_index(allow_duplicates=True)
    elif not isinstance(columns, Mapping):
        raise JaxLogTypeError(
            f"Table takes a dict of lists or a DataFrame, and got {type(columns).__name__}. For a list of "
            "rows, pass pandas.DataFrame(rows)."
        )
    return [(str(name), column) for name, column in columns.items()]


def _length(name: str, column: Any) -> int:
    is_list = isinstance(column, Sequence) and not isinstance(column, str | bytes)
    if not is_list and getattr(column, "ndim", None) != 1:
        found = f"has shape {column.shape}" if hasattr(column, "shape") else f"is a {type(column).__name__}"
        raise JaxLogTypeError(f"A Table's column must be a list or have one axis, and {name!r} {found}.")
    return len(column)


def _cells(name: str, column: Any) -> list[Cell]:
    if hasattr(column, "isna"):
        # pandas has several missing values. Among floats, a NaN may be a result.
        if column.dtype.kind != "f" or not isinstance(column.dtype, np.dtype):
            column = column.astype(object).where(column.notna(), None)
        column = column.tolist()
    elif hasattr(column, "dtype") and getattr(column.dtype, "kind", "") not in tuple("OUTMm"):
        column = real_array(column, f"A Table's column {name!r}").tolist()
    return [cell if type(cell) in _PLAIN else _cell(name, cell) for cell in column]


def _cell(name: str, cell: Any) -> Cell:
    if isinstance(cell, Text):
        return cell.text
    if isinstance(cell, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        return str(cell)
    value = cell.item() if getattr(cell, "shape", None) == () else cell
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    raise JaxLogTypeError(
        f"A Table's cells are text, numbers, booleans or None, and the column {name!r} has a "
        f"{type(cell).__name__}. Pass str(x), or write it under a key of its own."
    )
