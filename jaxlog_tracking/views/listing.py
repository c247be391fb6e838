"""What `jaxlog ls` prints: a line for each run or group, for a terminal or as JSON. The report shows the same texts."""

import json
from collections.abc import Sequence

from rich.cells import cell_len

from jaxlog_tracking.analysis.fields import describe_fields
from jaxlog_tracking.analysis.listing import Line, shown_fields
from jaxlog_tracking.plain_text import printable, shortened
from jaxlog_tracking.runs.config import field_text
from jaxlog_tracking.views.terminal import json_number, number


def step_text(line: Line) -> str:
    return " to ".join(map(str, sorted({*line.steps[:1], *line.steps[-1:]})))


def cell_text(line: Line, key: str) -> str:
    if (cell := line.cell(key)) is None:
        return ""
    spread = f" ± {cell.std:.2g}" if cell.count > 1 else ""
    is_partial = 0 < cell.count < len(line.runs)
    return number(cell.mean) + spread + (f" ({cell.count} of {len(line.runs)})" if is_partial else "")


def field_title(field: str, keys: Sequence[str]) -> str:
    return f"config/{field}" if field in ("name", "status", "step", *keys) else field


def listing_text(lines: Sequence[Line], keys: Sequence[str], stat: str, is_grouped: bool) -> list[str]:
    """The header and the lines, in aligned columns. Laying out a thousand lines would take Rich seconds."""
    left = [["group" if is_grouped else "name", *(line.name for line in lines)]]
    left += [["runs", *(str(len(line.runs)) for line in lines)]] * is_grouped
    left.append(["status", *(line.status for line in lines)])
    for field in shown_fields(lines):
        if not (is_grouped and all(describe_fields(line.config, [field]) in line.name for line in lines)):
            texts = (field_text(line.config.get(field, "")) for line in lines)
            left.append([field_title(field, keys), *(shortened(text, 32) for text in texts)])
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
    def of_run(line: Line) -> dict[str, object]:
        (run,), keys = line.runs, {key: json_number(value) for key, (value,) in line.values.items()}
        return {
            "name": run.name,
            "status": run.status,
            "step": run.summary.step,
            "config": run.config,
            "keys": keys,
        }

    def of_group(line: Line) -> dict[str, object]:
        cells = {key: vars(cell) for key in line.values if (cell := line.cell(key))}
        keys = {key: {name: json_number(x) for name, x in cell.items()} for key, cell in cells.items()}
        return {
            "name": line.name,
            "runs": [run.name for run in line.runs],
            "config": line.config,
            "keys": keys,
        }

    return json.dumps(list(map(of_group if is_grouped else of_run, lines)))
