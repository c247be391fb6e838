"""What `jaxlog ls` prints: a line for each run or group, for a terminal or as JSON. The report shows the same texts."""

import json
import math
from collections.abc import Sequence

from rich.cells import cell_len

from jaxlog_tracking.analysis.bands import Band, Estimator
from jaxlog_tracking.analysis.fields import describe_fields
from jaxlog_tracking.analysis.listing import Cell, Line, shown_fields
from jaxlog_tracking.analysis.reading import Reading
from jaxlog_tracking.plain_text import printable, shortened
from jaxlog_tracking.runs.config import field_text
from jaxlog_tracking.views.terminal import json_number, number


def step_text(line: Line) -> str:
    return " to ".join(map(str, sorted({*line.steps[:1], *line.steps[-1:]})))


def cell_text(line: Line, key: str) -> str:
    """The value and its band, and which runs are not in it or are not sound."""
    if (cell := line.cell(key)) is None:
        return ""
    text = number(cell.center)
    if not math.isnan(cell.low):
        is_even = line.estimator.band in ("std", "sem")
        text += (
            f" ± {(cell.high - cell.low) / 2:.2g}"
            if is_even
            else f" [{number(cell.low)}, {number(cell.high)}]"
        )
    if len(line.runs) == 1:  # Its status says whether it is unfinished, and a NaN speaks for itself.
        return text + " (diverged)" * (bool(cell.diverged) and not math.isnan(cell.center))
    notes = [f"{cell.count} of {len(line.runs)}"] * (0 < cell.count < len(line.runs))
    notes += [f"{len(names)} {mark}" for mark, names in _marks(cell).items()]
    return f"{text} ({', '.join(notes)})" if notes else text


def _marks(cell: Cell) -> dict[str, list[str]]:
    return {mark: names for mark in ("diverged", "unfinished") if (names := getattr(cell, mark))}


def field_title(field: str, keys: Sequence[str]) -> str:
    return f"config/{field}" if field in ("name", "status", "step", *keys) else field


def listing_text(lines: Sequence[Line], keys: Sequence[str], reading: Reading, is_grouped: bool) -> list[str]:
    """The header and the lines, in aligned columns. Laying out a thousand lines would take Rich seconds."""
    left = [["group" if is_grouped else "name", *(line.name for line in lines)]]
    left += [["runs", *(str(len(line.runs)) for line in lines)]] * is_grouped
    left.append(["status", *(line.status for line in lines)])
    for field in shown_fields(lines):
        if not (is_grouped and all(describe_fields(line.config, [field]) in line.name for line in lines)):
            texts = (field_text(line.config.get(field, "")) for line in lines)
            left.append([field_title(field, keys), *(shortened(text, 32) for text in texts)])
    for title, own in (
        ("tags", [", ".join(line.tags) for line in lines]),
        ("parent", [line.parents for line in lines]),
    ):
        left += [[title, *(shortened(text, 40) for text in own)]] * any(own)
    stat = "mean" if reading.tail and reading.stat == "last" else reading.stat
    right = [["step", *(step_text(line) for line in lines)]]
    for key in keys:
        right.append([key if stat == "last" else f"{stat}({key})", *(cell_text(line, key) for line in lines)])
    columns = [_padded(column, False) for column in left] + [_padded(column, True) for column in right]
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _padded(cells: Sequence[str], to_the_right: bool) -> list[str]:
    texts = [cell if cell.isprintable() else printable(cell) for cell in cells]
    width = max(widths := list(map(cell_len, texts)))
    gaps = (" " * (width - own) for own in widths)
    return [gap + text if to_the_right else text + gap for gap, text in zip(gaps, texts, strict=True)]


def listing_json(lines: Sequence[Line], is_grouped: bool) -> str:
    """Fields for forks, tags, marks and other estimators than the default appear only where there are such."""

    def of_run(line: Line) -> dict[str, object]:
        (run,), (values,) = line.runs, line.values
        extras: dict[str, object] = {
            "tags": line.tags,
            "parent": run.parent and vars(run.parent) | {"path": str(run.parent.path)},
            "diverged": [key for key in values if line.standing.diverged(key)],
        }
        return {
            "name": run.name,
            "status": run.status,
            "step": line.steps[-1] if line.steps else None,
            "config": run.config,
            "keys": {key: json_number(value) for key, value in values.items()},
            **{name: value for name, value in extras.items() if value},
        }

    def of_cell(cell: Cell, estimator: Estimator) -> dict[str, object]:
        names = ["mean", "std", "count", *(Band._fields if estimator != Estimator() else ())]
        return {**{name: json_number(getattr(cell, name)) for name in names}, **_marks(cell)}

    def of_group(line: Line) -> dict[str, object]:
        keys = dict.fromkeys(key for own in line.values for key in own)
        return {
            "name": line.name,
            "runs": [run.name for run in line.runs],
            "config": line.config,
            "keys": {key: of_cell(cell, line.estimator) for key in keys if (cell := line.cell(key))},
        }

    return json.dumps(list(map(of_group if is_grouped else of_run, lines)))
