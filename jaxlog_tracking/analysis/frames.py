"""Tables and curves as DataFrames. The numbers are made elsewhere, so that the command needs no pandas."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.choosing import Group
from jaxlog_tracking.analysis.curves import curve_of, standing_of
from jaxlog_tracking.analysis.listing import Cell, Line
from jaxlog_tracking.errors import import_extra, warn
from jaxlog_tracking.runs.reader import StoredRun

if TYPE_CHECKING:
    import pandas

_MARKS = ("diverged", "unfinished")
_EDGES = {"": "center", "/low": "low", "/high": "high"}


def table_frame(groups: Sequence[Group], lines: Sequence[Line], keys: Sequence[str]) -> "pandas.DataFrame":
    """What `Runs.table` returns."""
    cells = [[cell for key in keys if (cell := line.cell(key))] for line in lines]
    # A run that broke before it had a value is marked too, although its line may have no cell.
    diverged = [{run for key in keys for run in line.standing.diverged(key)} for line in lines]
    extras: dict[str, Sequence[object]] = {
        "diverged": list(map(len, diverged)),
        "unfinished": [
            len(set(line.standing.unfinished) - own) for line, own in zip(lines, diverged, strict=True)
        ],
        "parent": [line.parents for line in lines],
    }
    columns = _field_columns(groups, ["runs", *extras, *keys]) | {"runs": [len(line.runs) for line in lines]}
    for key in keys:
        # A logged key `x/low` keeps its name, and it is the columns of `x` that give way.
        name, taken = key, {*columns, *extras, *(set(keys) - {key})}
        while any(name + end in taken for end in _EDGES):
            name = f"key/{name}"
        own = [line.cell(key) for line in lines]
        for end, edge in _EDGES.items():
            columns[name + end] = [getattr(cell, edge) if cell else math.nan for cell in own]
        _warn_if_it_would_win(key, lines, own)
    frame = _frame(columns | {name: values for name, values in extras.items() if any(values)})
    order = sorted(
        range(len(lines)), key=lambda at: bool(diverged[at]) or not all(cell.is_sound for cell in cells[at])
    )
    return frame.take(order).reset_index(drop=True)


def _warn_if_it_would_win(key: str, lines: Sequence[Line], cells: Sequence[Cell | None]) -> None:
    """`sort_values` and `idxmin` know nothing of the marks, and whether less is better is the user's to say."""
    ranked = [
        (cell, line) for cell, line in zip(cells, lines, strict=True) if cell and not math.isnan(cell.center)
    ]
    if not any(cell.is_sound for cell, _ in ranked):
        return
    for word, choose in (("least", min), ("greatest", max)):
        cell, line = choose(ranked, key=lambda pair: pair[0].center)
        if not cell.is_sound:
            cause = "diverged" if cell.diverged else "failed, or whose value is not finite"
            warn(
                f"The {word} {key!r} in the table is that of {line.name}, which has a run that {cause}. Such rows "
                "come last; leave them out before you sort by value."
            )
            return


def curves_frame(
    groups: Sequence[Group], runs: Sequence[StoredRun], key: str, x: str | None, estimator: Estimator
) -> "pandas.DataFrame":
    """What `Runs.curves` returns."""
    parts, drawn = [], []
    for group in groups:
        members = [runs[index] for index in group.members]
        if curve := curve_of(members, key, x):
            standing, size = standing_of(members), len(curve.steps)
            diverged = standing.diverged(key)
            marks = len(diverged), len(set(standing.unfinished).difference(diverged))
            counts = curve.counted().sum(axis=0)
            parts.append([curve.steps, *curve.band(estimator), counts, *(np.full(size, n) for n in marks)])
            drawn.append(group)
    names = ["x", "center", "low", "high", "runs", *_MARKS]
    numbers = {name: np.concatenate([part[at] for part in parts] or [[]]) for at, name in enumerate(names)}
    fields = _frame(_field_columns(drawn, names), len(drawn))
    frame = fields.take(np.repeat(fields.index, [len(part[0]) for part in parts])).reset_index(drop=True)
    return frame.assign(**{name: own for name, own in numbers.items() if name not in _MARKS or own.any()})


def _field_columns(groups: Sequence[Group], taken: Collection[str]) -> dict[str, Sequence[object]]:
    return {
        f"config/{field}" if field in taken else field: [group.values[field] for group in groups]
        for first in groups[:1]
        for field in first.values
    }


def _frame(columns: Mapping[str, Sequence[object]], rows: int | None = None) -> "pandas.DataFrame":
    index = None if rows is None else range(rows)
    frame: pandas.DataFrame = import_extra("pandas", "pandas").DataFrame(columns, index)
    return frame
