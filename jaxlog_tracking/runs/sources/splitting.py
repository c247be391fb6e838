"""Splitting a table into runs by its column `run` or `seed`.

Such a column does not always name runs: one run may log the seed of each episode, or a new job's name after each
restart. So it splits the table only if the steps show several runs.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError, listed
from jaxlog_tracking.runs.columns import Columns, Lines, note_restart
from jaxlog_tracking.runs.config import Config
from jaxlog_tracking.runs.sources.table import Table, names_runs

_Cell: TypeAlias = str | float | None
_Rows: TypeAlias = NDArray[np.intp]


@dataclass(frozen=True)
class Part:
    """One run of a table.

    Attributes:
        address: What follows the file's name in the run's path, such as `("algo=ppo", "seed=1")`. It is empty if the
            table is one run.
    """

    address: tuple[str, ...]
    config: Config
    lines: Lines


def split(path: Path, table: Table, notify: Callable[[str], None]) -> list[Part]:
    """The table's runs, in the order in which they first appear. What is constant in each becomes its config."""
    columns = table.lines.columns
    cells: dict[str, Sequence[_Cell]] = {
        name: [text or None for text in texts] for name, texts in table.texts.items()
    }
    cells |= {name: _numbers(columns, name) for name in columns.positions if names_runs(name)}
    by = _columns_that_split(table, cells, notify)
    for name in by:
        if None in cells[name]:
            line = table.lines.line_of(cells[name].index(None))
            raise JaxLogValueError(
                f"{path}, line {line}: {name!r} is empty, so the line belongs to none of the runs. Fill it in."
            )
    groups = _groups([cells[name] for name in by]) if by else {(): np.arange(len(columns.steps))}

    configs: list[Config] = [dict(table.config) for _ in groups]
    left_out = []
    for name, column in cells.items():
        values = [{column[row] for row in rows.tolist()} - {None} for rows in groups.values()]
        if all(len(own) <= 1 for own in values):
            for config, own in zip(configs, values, strict=True):
                if own:
                    config[name] = own.pop()
        elif name in table.texts:
            left_out.append(name)
    if left_out:
        notify(f"the text in {listed(left_out)} changes within a run, and is left out.")

    parts = []
    for (values_of_run, rows), config in zip(groups.items(), configs, strict=True):
        pairs = zip(by, values_of_run, strict=True)
        address = tuple(f"{_escaped(name)}={_escaped(value)}" for name, value in pairs)
        parts.append(Part(address, config, _taken(table.lines, rows, by) if by else table.lines))
    _note_mixing(parts, notify)
    return parts


def _numbers(columns: Columns, name: str) -> list[_Cell]:
    values = columns.values[:, columns.positions[name]]
    named = columns.present[:, columns.positions[name]] & np.isfinite(values)
    return [
        None if not is_named else int(value) if value.is_integer() else value
        for value, is_named in zip(values.tolist(), named.tolist(), strict=True)
    ]


def _escaped(value: _Cell) -> str:
    """The value as part of a file's name."""
    return "".join(c if c.isalnum() else quote(c, safe=" +", errors="replace") for c in str(value))


def _groups(columns: Sequence[Sequence[_Cell]]) -> dict[tuple[_Cell, ...], _Rows]:
    """The rows that have each combination of values."""
    groups: dict[tuple[_Cell, ...], list[int]] = {}
    for row, values in enumerate(zip(*columns, strict=True)):
        groups.setdefault(values, []).append(row)
    return {values: np.array(rows) for values, rows in groups.items()}


def _columns_that_split(
    table: Table, cells: Mapping[str, Sequence[_Cell]], notify: Callable[[str], None]
) -> list[str]:
    """The columns that tell the table's runs apart, with the seed last. There are none if it is one run."""
    columns = table.lines.columns
    varying = [name for name, column in cells.items() if len(set(column) - {None}) > 1]
    by = [name for name in varying if names_runs(name)]
    if by and _is_one_run(columns, cells, by, notify):
        by = []
    # Several algorithms often share their seeds. So other text names runs too, if lines differ in nothing else but
    # their values. That leaves out dates, which are new at each step.
    if others := [name for name in varying if not names_runs(name)]:
        named = [column for name, column in cells.items() if names_runs(name)]
        alike = list(zip(*named, columns.steps.tolist(), map(bytes, columns.present), strict=True))
        for name in others:
            if len(set(zip(alike, cells[name], strict=True))) > len(set(alike)):
                spans = [np.ptp(columns.steps[rows]) for rows in _groups([cells[name]]).values()]
                by += [name] * bool(all(spans) or not np.ptp(columns.steps))
    return sorted(by, key=lambda name: name.lower() == "seed")


def _is_one_run(
    columns: Columns,
    cells: Mapping[str, Sequence[_Cell]],
    by: Sequence[str],
    notify: Callable[[str], None],
) -> bool:
    """Whether the columns `by` may as well hold values that one run logged."""
    steps = columns.steps
    groups = [rows for values, rows in _groups([cells[name] for name in by]).items() if set(values) != {None}]
    own = sorted((np.unique(steps[rows]) for rows in groups), key=lambda steps: int(steps[0]))
    if all(first[-1] < second[0] for first, second in itertools.pairwise(own)):
        return True
    named = np.sort(np.concatenate(groups))
    if (np.diff(steps[named]) < 0).any() and (np.diff(steps[named]) > 0).any():
        return False
    for key, at in columns.positions.items():
        logged = steps[named[columns.present[named, at]]]
        if key not in (*by, "wall_time") and not np.diff(logged).all():
            return False
    notify(
        f"{listed(by)} has several values, but the steps never start again, so the file is read as one run. "
        f"If it holds several, sort it by {listed(by)}."
    )
    return True


def _taken(lines: Lines, rows: _Rows, without: Sequence[str]) -> Lines:
    """These rows, with the keys that have a value in them."""
    columns = lines.columns
    is_used = np.asarray(columns.present[rows].any(axis=0))
    kept = {key: at for key, at in columns.positions.items() if is_used[at] and key not in without}
    index = np.ix_(rows, np.array(list(kept.values()), np.intp))
    positions = {key: at for at, key in enumerate(kept)}
    own = Columns(
        columns.steps[rows], positions, columns.values[index], columns.present[index], columns.step_name
    )
    return Lines(own, lambda index: lines.line_of(int(rows[index])))


def _clash(columns: Columns) -> tuple[str, int] | None:
    """A key that has two values at one step, and the row of the second."""
    order = np.argsort(columns.steps, kind="stable")
    for key, at in columns.positions.items():
        if key != "wall_time":
            rows = order[columns.present[order, at]]
            values = np.nan_to_num(columns.values[rows, at], nan=np.inf)
            if len(found := rows[1:][(np.diff(columns.steps[rows]) == 0) & (values[1:] != values[:-1])]):
                return key, int(found.min())
    return None


def _note_mixing(parts: Sequence[Part], notify: Callable[[str], None]) -> None:
    """Warn of the first part that seems to hold more than one run."""
    notes: list[str] = []
    for part in parts:
        if part.address and (clash := _clash(part.lines.columns)):
            key, row = clash
            notes.append(
                f"line {part.lines.line_of(row)}: {'/'.join(part.address)} has a second value of {key!r} at step "
                f"{part.lines.columns.steps[row]}, and the last one wins. If those are different runs, add a column "
                "'run' that tells them apart."
            )
        else:
            note_restart(part.lines, notes.append)
        if notes:
            return notify(notes[0])
