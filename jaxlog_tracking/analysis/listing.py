"""Many runs as the lines of a table: choosing runs, joining them into groups, and sorting the lines.

It works on outlines, so no rows are read. `views/listing.py` prints the lines.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxlog_tracking.analysis.fields import (
    Rank,
    all_fields,
    describe_fields,
    differing_fields,
    find_field,
    partition,
    rank,
    shared_config,
)
from jaxlog_tracking.analysis.outlines import Outline, keys_of
from jaxlog_tracking.errors import JaxLogKeyError, JaxLogValueError, suggest
from jaxlog_tracking.rows import matches
from jaxlog_tracking.runs.config import Config

_PYTHON_WORDS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Cell:
    """The mean and standard deviation of the `count` finite values among a line's runs.

    Where none is finite, `mean` is the first run's value.
    """

    mean: float
    std: float
    count: int


@dataclass(frozen=True)
class Line:
    """A run or a group. `config` has the fields that its runs share, and `values` each run's value of each key."""

    name: str
    runs: list[Outline]
    config: Config
    values: dict[str, list[float]]

    @property
    def status(self) -> str:
        counts = Counter(run.status or "file" for run in self.runs)
        if len(counts) == 1:
            return self.runs[0].status or ""
        return ", ".join(f"{count} {status}" for status, count in counts.most_common())

    @property
    def steps(self) -> list[int]:
        """The last steps of its runs, each once, in order."""
        return sorted({run.summary.step for run in self.runs if run.summary.step is not None})

    def cell(self, key: str) -> Cell | None:
        if not (values := self.values.get(key)):
            return None
        finite = [value for value in values if math.isfinite(value)]
        if len(finite) < 2:
            return Cell((finite or values)[0], 0.0 if finite else math.nan, len(finite))
        with np.errstate(all="ignore"):
            # Measured from one of them, equal values have no spread, whatever the rounding.
            offsets = np.subtract(finite, finite[0])
            return Cell(finite[0] + float(offsets.mean()), float(offsets.std()), len(finite))


def where(outlines: Sequence[Outline], conditions: Sequence[str]) -> list[Outline]:
    """The runs that meet the conditions `FIELD=VALUE`: for each field that is named, one of its values."""
    facts, wanted = _facts(outlines), dict[str, list[str]]()
    for condition in conditions:
        name, has_sign, text = condition.partition("=")
        if not has_sign:
            raise JaxLogValueError(f"--where takes FIELD=VALUE, such as lr=0.01, and got {condition!r}.")
        wanted.setdefault(find_field(name, all_fields(facts)), []).append(text)
    return [
        outline
        for outline, own in zip(outlines, facts, strict=True)
        if all(any(_has(own, field, text) for text in texts) for field, texts in wanted.items())
    ]


def _facts(outlines: Sequence[Outline]) -> list[Config]:
    """What runs can be chosen and grouped by. A config's own `name` or `status` is `config/name` there."""
    return [
        {f"config/{field}" if field in ("name", "status") else field: x for field, x in run.config.items()}
        | {"name": run.name, "status": run.status}
        for run in outlines
    ]


def _has(config: Config, field: str, text: str) -> bool:
    if isinstance(value := config.get(field), str):
        return matches(value, [text])
    for parse in (_PYTHON_WORDS.__getitem__, json.loads, float):
        try:
            wanted = parse(text)
            # A config that was made from an array holds 0.001 as float32 has it.
            if type(value) is float and type(wanted) is float:
                return math.isclose(value, wanted, rel_tol=2**-23) or repr(value) == repr(wanted)
            return rank({field: wanted}, field) == rank(config, field)
        except (KeyError, ValueError):
            continue
    return False


def lines_of(
    outlines: Sequence[Outline], keys: Sequence[str], stat: str, by: Sequence[str] = ()
) -> list[Line]:
    """A line for each run or, with `by`, for each group of those that agree in these fields."""
    facts = _facts(outlines)
    fields = [find_field(name, all_fields(facts)) for name in by]
    lines = []
    for group in partition(facts, fields) if fields else ([index] for index in range(len(outlines))):
        runs = [outlines[index] for index in group]
        lines.append(line_of(describe_fields(facts[group[0]], fields) or runs[0].name, runs, keys, stat))
    return lines


def line_of(name: str, runs: list[Outline], keys: Sequence[str], stat: str) -> Line:
    stats = [run.summary.of(stat) for run in runs]
    values = {key: found for key in keys if (found := [own[key] for own in stats if key in own])}
    return Line(name, runs, shared_config([run.config for run in runs]), values)


def shown_fields(lines: Sequence[Line]) -> list[str]:
    """The fields that differ between the lines, and not inside any."""
    inside = {
        field for line in lines for run in line.runs for field in run.config.keys() - line.config.keys()
    }
    return [field for field in differing_fields([line.config for line in lines]) if field not in inside]


def sort_lines(lines: Sequence[Line], column: str | None, reverse: bool) -> list[Line]:
    """In order of a key, a config field, `name`, `status` or `step`. What is missing or NaN is always last."""
    if column is None:
        return list(reversed(lines) if reverse else lines)
    runs = [run for line in lines for run in line.runs]
    rows: list[Config]
    if any(column in line.values for line in lines):
        rows = [{column: cell.mean} if (cell := line.cell(column)) else {} for line in lines]
    elif column in ("name", "status"):
        rows = [{column: getattr(line, column)} for line in lines]
    elif column == "step":
        rows = [{column: line.steps[-1]} if line.steps else {} for line in lines]
    else:
        fields = all_fields([run.config for run in runs])
        if not {column, column.removeprefix("config/")}.intersection(fields):
            hint = suggest(column, [*keys_of(runs), *fields])
            raise JaxLogKeyError(f"Cannot sort by {column!r}, which is no key and no config field.{hint}")
        column, rows = find_field(column, fields), [line.config for line in lines]
    last: list[Rank] = [rank({column: math.nan}, column), rank({}, column)]
    pairs = [(rank(row, column), line) for row, line in zip(rows, lines, strict=True)]
    ranked = sorted(
        (pair for pair in pairs if pair[0] not in last), key=lambda pair: pair[0], reverse=reverse
    )
    return [line for _, line in ranked] + [line for kind in last for own, line in pairs if own == kind]
