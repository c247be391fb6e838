"""Reading JSON Lines: a file with one object on each line, such as `{"step": 1, "loss": 0.5}`.

The standard library parses the lines, because orjson refuses the `NaN` and `Infinity` that `json.dumps` writes.
"""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxlog_tracking.errors import JaxLogValueError, listed, suggest
from jaxlog_tracking.rows import COUNT_KEY
from jaxlog_tracking.runs.columns import EMPTY, Lines
from jaxlog_tracking.runs.sources.table import (
    STEP_NAMES,
    Table,
    check_size,
    decoded,
    names_runs,
    sparse_columns,
    step_column,
)

SUFFIXES = (".jsonl", ".ndjson")


def accepts(path: Path) -> bool:
    """Whether the file is named as JSON is, or, like many a `log.txt`, has only objects on its first lines."""
    if path.suffix.lower() in (*SUFFIXES, ".json"):
        return True
    with open(path, "rb") as file:
        return re.match(rb"\{.*\}\s*(\{|\Z)", file.read(1 << 16)) is not None


def read(path: Path, step_names: Sequence[str], live: bool, notify: Callable[[str], None]) -> Table:
    """The file's numbers. Nested keys are joined by slashes, and `null` means that a value was not logged."""
    check_size(path)
    records = {line: dict(_flattened(record)) for line, record in _records(path, live, notify)}
    if not records:
        return Table(Lines(EMPTY, lambda index: 1))
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    if (column := step_column(names, step_names or STEP_NAMES)) is None:
        wanted = " or ".join(map(repr, step_names)) or "'step' (or 'epoch')"
        raise JaxLogValueError(
            f"{path} has no key {wanted}.{suggest((step_names or STEP_NAMES)[0], names)} Name the key of the steps "
            f"with --step NAME, or read_run(path, step=NAME). It has {listed(names, 8) or 'no keys'}."
        )
    step_name = names[column]
    if stepless := [line for line, record in records.items() if record and step_name not in record]:
        notify(f"lines without {step_name!r} are left out: {listed(stepless)}.")
    lines = [line for line, record in records.items() if step_name in record]

    steps = []
    numbers: dict[str, dict[int, float]] = defaultdict(dict)
    others: dict[str, dict[int, Any]] = defaultdict(dict)
    for row, line in enumerate(lines):
        step = _number(given := records[line].pop(step_name))
        if step is None or not step.is_integer() or abs(step) > 2**53:
            raise JaxLogValueError(
                f"{path}, line {line}: the step {given!r:.40} is not a whole number up to 2^53. "
                "Correct or remove the line."
            )
        steps.append(step)
        for name, value in records[line].items():
            if (number := _number(value)) is None or (names_runs(name) and abs(number) > 2**53):
                others[name][row] = value
            else:
                numbers[name][row] = number

    texts = {}
    has_runs = any(map(names_runs, names))
    for name, values in others.items():
        if name in numbers and not names_runs(name):
            row, value = next(iter(values.items()))
            raise JaxLogValueError(
                f"{path}, line {lines[row]}: {name!r} is {value!r:.40}, and a number on other lines. "
                "Correct or remove it."
            )
        if names_runs(name) or (has_runs and all(isinstance(value, str) for value in values.values())):
            texts[name] = [str(records[line].get(name, "")) for line in lines]
            numbers.pop(name, None)
    if left_out := [name for name in others if name not in texts]:
        notify(f"keys that hold no numbers are left out: {listed(left_out, 8)}.")
    # If another key holds the steps, `step` gets the key under which a labelled run has its count.
    cells = {
        COUNT_KEY if name == "step" else name: (list(values), list(values.values()))
        for name, values in numbers.items()
    }
    return Table(Lines(sparse_columns(path, steps, cells, step_name), lines.__getitem__), texts)


def _records(path: Path, live: bool, notify: Callable[[str], None]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the number of its line."""
    lines = re.split(r"\r\n?|\n", decoded(path))
    for line, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            # An object that parses is whole, so only one that does not can have been torn by a kill.
            if 1 < line == len(lines) or (live and line == len(lines)):
                if not live:
                    notify(f"line {line}: the last line is cut short, and is left out.")
                return
            cause = (
                f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise JaxLogValueError(
                f"{path}, line {line}: {text.strip()[:40]!r} is not JSON ({cause}). "
                "Each line must hold one whole object."
            ) from None
        if not isinstance(record, dict):
            raise JaxLogValueError(
                f"{path}, line {line}: {text.strip()[:40]!r} is not an object. "
                'Each line must hold one, as in {"step": 1, "loss": 0.5}.'
            )
        yield line, record


def _flattened(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}/")
        elif value is not None:
            yield prefix + name, value


def _number(value: Any) -> float | None:
    """The value as a float, if it is one. Strict JSON has to put `"NaN"` in quotes, and some loggers quote all."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None
