"""Many runs as the lines of a table: each run's or group's value of each key, and the order of the lines.

It works on outlines, so rows are read only where a `Reading` needs them. `views/listing.py` prints the lines, and
`Runs.table` makes a DataFrame of them.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.choosing import Group
from jaxlog_tracking.analysis.fields import (
    MISSING,
    all_fields,
    differing_fields,
    find_fields,
    rank_of,
    shared_config,
    value_of,
)
from jaxlog_tracking.analysis.forks import parent_text, shared_until
from jaxlog_tracking.analysis.outlines import Outline, keys_of
from jaxlog_tracking.analysis.reading import Reading
from jaxlog_tracking.analysis.standing import Standing
from jaxlog_tracking.analysis.wording import option
from jaxlog_tracking.errors import JaxLogKeyError, listed, suggest, warn
from jaxlog_tracking.runs.config import Config

# Runs that log at the end of each episode never end at quite the same step.
_NEAR_THE_END = 0.9


@dataclass(frozen=True)
class Cell:
    """One key over a line's runs.

    Attributes:
        center: That of the values that count. Where none is finite, it is the first run's value.
        low: The lower edge of the band, or NaN if there are too few values for one.
        high: The upper edge.
        values: The values that count: the finite and final ones, of runs that have not diverged unless all have. One
            that several forks have inherited counts once.
        diverged: The names of the runs that diverged.
        unfinished: Those of the other runs that are running or have failed, whether or not they count.
        is_sound: Whether it may rank among the best. It may not if a run diverged or gave a value that is not finite,
            or if all that count have failed.
    """

    center: float
    low: float
    high: float
    values: list[float]
    diverged: list[str]
    unfinished: list[str]
    is_sound: bool

    @property
    def count(self) -> int:
        return len(self.values)

    @property
    def mean(self) -> float:
        return self._moments[0]

    @property
    def std(self) -> float:
        return self._moments[1]

    @functools.cached_property
    def _moments(self) -> tuple[float, float]:
        if self.count < 2:
            return self.center, 0.0 if self.values else math.nan
        with np.errstate(all="ignore"):
            # Measured from one of them, equal values have no spread, whatever the rounding.
            offsets = np.subtract(self.values, self.values[0])
            return self.values[0] + float(offsets.mean()), float(offsets.std())


@dataclass(frozen=True)
class Line:
    """A run or a group.

    Attributes:
        config: The fields that its runs share.
        values: For each run, its value of each key.
        steps: The steps at which the runs were read, each once, in order.
    """

    name: str
    runs: list[Outline]
    config: Config
    values: list[dict[str, float]]
    steps: list[int]
    reading: Reading
    estimator: Estimator
    _cells: dict[str, Cell | None] = field(default_factory=dict)

    @property
    def status(self) -> str:
        counts = Counter(run.status or "file" for run in self.runs)
        if len(counts) == 1:
            return self.runs[0].status or ""
        return ", ".join(f"{count} {status}" for status, count in counts.most_common())

    @property
    def parents(self) -> str:
        return parent_text(run.parent for run in self.runs)

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys(tag for run in self.runs for tag in run.tags))

    @functools.cached_property
    def standing(self) -> Standing:
        runs = self.runs
        return Standing(
            [run.summary for run in runs], [run.status for run in runs], lambda at: runs[at].rows()
        )

    def cell(self, key: str) -> Cell | None:
        """`None` if no run has a value of the key."""
        if key not in self._cells:
            self._cells[key] = self._cell(key)
        return self._cells[key]

    def _cell(self, key: str) -> Cell | None:
        if not (values := {run: own[key] for run, own in enumerate(self.values) if key in own}):
            return None
        diverged = self.standing.diverged(key)
        final = self.standing.at_the_end([run for run in values if run not in diverged]) or list(values)
        final = self._without_repeats(key, {run: values[run] for run in final})
        counted = [run for run in final if math.isfinite(values[run])]
        center, low, high = values[(counted or final)[0]], math.nan, math.nan
        if len(counted) > 1:
            column, configs = (
                np.array([[values[run]] for run in counted]),
                [self.runs[run].config for run in counted],
            )
            center, low, high = np.ravel(
                self.estimator.estimate(column, np.isfinite(column), configs)
            ).tolist()
        has_failed = all(self.runs[run].status == "failed" for run in counted)
        return Cell(
            center,
            low,
            high,
            [values[run] for run in counted],
            diverged=[self.runs[run].name for run in diverged],
            unfinished=[self.runs[run].name for run in self.standing.unfinished if run not in diverged],
            is_sound=not diverged and counted == final and not has_failed,
        )

    def _without_repeats(self, key: str, values: dict[int, float]) -> list[int]:
        """These runs, but only one of those that have their value from the same inherited rows."""
        if not any(self.runs[run].parent for run in values):
            return list(values)
        alike, repeats = defaultdict(list), set()
        for run, value in values.items():
            alike[value].append(run)
        for runs in (runs for runs in alike.values() if len(runs) > 1):
            stored = [self.runs[run].rows() for run in runs]
            for run, own, until in zip(runs, stored, shared_until(stored, key), strict=True):
                if self.reading.settled_at(own, key) <= until:
                    repeats.add(run)
        return [run for run in values if run not in repeats]


def lines_of(
    outlines: Sequence[Outline],
    groups: Sequence[Group],
    keys: Sequence[str],
    reading: Reading,
    estimator: Estimator,
) -> list[Line]:
    """A line for each group, after a check that the options suit these runs."""
    members = [[outlines[index] for index in group.members] for group in groups]
    reading.check_runs(outlines)
    estimator.check_groups([[run.config for run in runs] for runs in members])
    lines = [
        line_of(group.name, runs, keys, reading, estimator)
        for group, runs in zip(groups, members, strict=True)
    ]
    _warn_of_short_runs(lines)
    if reading.at:
        read = (pair for line in lines for pair in zip(line.runs, line.values, strict=True))
        lacking = [
            (key, run.name) for run, own in read for key in keys if key in run.summary.keys and key not in own
        ]
        if lacking:
            names, runs = zip(*lacking, strict=True)
            warn(
                f"The table has no {listed(names, 3)} of {listed(runs, 3, str)}: there is no such value at the step "
                f"of the {reading.at[0]} of {reading.at[1]!r}."
            )
    return lines


def _warn_of_short_runs(lines: Sequence[Line]) -> None:
    """A file from elsewhere does not say that its run was killed, and a parent may have ended where its forks began."""
    short = []
    for line in (line for line in lines if len(line.runs) > 1):
        parents = {Path(run.parent.path).name for run in line.runs if run.parent}
        furthest = max(run.summary.step or 0 for run in line.runs)
        for run, values in zip(line.runs, line.values, strict=True):
            is_in_doubt = run.status is None or (run.status == "finished" and run.path.name in parents)
            if is_in_doubt and values and (end := run.summary.step or 0) < _NEAR_THE_END * furthest:
                short.append(f"{run.name} (step {end} of {furthest})")
    if short:
        warn(
            f"Some runs end well before others of their group, yet count as finished: {listed(short, 3, str)}. "
            f"If they are not, leave them out with {option('where')}."
        )


def line_of(
    name: str,
    runs: list[Outline],
    keys: Sequence[str],
    reading: Reading,
    estimator: Estimator,
) -> Line:
    read = [reading.read(run, keys) for run in runs]
    values = [{key: own[key] for key in keys if key in own} for _, own in read]
    steps = sorted({step for step, _ in read if step is not None})
    return Line(name, runs, shared_config([run.config for run in runs]), values, steps, reading, estimator)


def shown_fields(lines: Sequence[Line]) -> list[str]:
    """The fields that differ between the lines, and not inside any."""
    inside = {
        field for line in lines for run in line.runs for field in run.config.keys() - line.config.keys()
    }
    return [field for field in differing_fields([line.config for line in lines]) if field not in inside]


def sort_lines(lines: Sequence[Line], column: str | None, reverse: bool) -> list[Line]:
    """In order of a key, a config field, `name`, `status` or `step`.

    In either direction, the cells that are not sound come after those that are. Then come infinities, NaN, and what is
    missing.
    """
    if column is None:
        return list(reversed(lines) if reverse else lines)
    runs, unsound = [run for line in lines for run in line.runs], [False] * len(lines)
    values: list[object]
    if column in (keys := keys_of(runs)):
        cells = [line.cell(column) for line in lines]
        values = [cell.center if cell else MISSING for cell in cells]
        unsound = [not (cell and cell.is_sound) for cell in cells]
    elif column in ("name", "status"):
        values = [getattr(line, column) for line in lines]
    elif column == "step":
        values = [line.steps[-1] if line.steps else MISSING for line in lines]
    else:
        configs = [run.config for run in runs]
        try:
            (column,) = find_fields([column], configs)
        except JaxLogKeyError:
            hint = suggest(column, [*keys, *all_fields(configs)])
            raise JaxLogKeyError(
                f"Cannot sort by {column!r}, which is no key and no config field.{hint}"
            ) from None
        values = [value_of(line.config, column) for line in lines]

    def tier(at: int) -> tuple[bool, ...]:
        value = values[at]
        return value is MISSING, value != value, value in (math.inf, -math.inf), unsound[at]

    # Ranks are only as exact as float32, so equal ones are put in order by their values.
    places = [(rank_of(x), x if isinstance(x, float) and x == x else 0) for x in values]
    by_value = sorted(range(len(lines)), key=places.__getitem__, reverse=reverse)
    return [lines[at] for at in sorted(by_value, key=tier)]
