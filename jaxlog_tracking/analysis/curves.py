"""One key's course through a group of runs: aligned on shared steps, and with the runs that diverged marked.

`curve_of` makes a `Curve`, whose `band` gives the centre and spread. `summarise_key` reduces it to a few numbers.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.analysis.bands import Band, Estimator
from jaxlog_tracking.analysis.groups import member_names, numbered
from jaxlog_tracking.analysis.keys import select_keys
from jaxlog_tracking.errors import JaxLogKeyError, JaxLogValueError, listed, suggest, warn
from jaxlog_tracking.rows import COUNT_KEY, matches
from jaxlog_tracking.runs.reader import StoredRun

# A value that has grown by this factor would flatten the other runs' curves as surely as an infinity.
_BLOW_UP = 1e6

_Points: TypeAlias = tuple[NDArray[Any], NDArray[np.float64]]


@dataclass(frozen=True)
class Fault:
    """A run whose values of one key went bad.

    Attributes:
        row: Its index in the curve's `values`.
        number: Its number in the group, as `groups.numbered` gives it.
        name: What to call it.
        step: Where it diverged, or else where it first was not finite.
        diverged: Whether it has not recovered.
    """

    row: int
    number: int
    name: str
    step: int
    diverged: bool

    def __str__(self) -> str:
        return f"{self.name} {'diverged' if self.diverged else 'was not finite'} at step {self.step}"


@dataclass(frozen=True)
class Curve:
    """One key over the steps. `values[i]` is a run at `steps`, where `covered[i]` says that it has a value.

    `lasts[i]` is its own last value. A single run has no `faults`. Along a key, `steps` are its values.
    """

    steps: NDArray[Any]
    values: NDArray[np.float64]
    covered: NDArray[np.bool_]
    lasts: NDArray[np.float64]
    faults: list[Fault]

    @property
    def left_out(self) -> list[int]:
        """The rows of the runs that diverged, unless all did. Their rise would swamp the mean."""
        rows = [fault.row for fault in self.faults if fault.diverged]
        return rows if len(rows) < len(self.values) else []

    @property
    def left_out_faults(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.row in self.left_out]

    def counted(self) -> NDArray[np.bool_]:
        """Which of `values` the mean takes in."""
        counted = self.covered & np.isfinite(self.values)
        counted[self.left_out] = False
        return counted

    def last(self) -> float:
        """The mean of the last values of the runs that are not left out."""
        lasts: list[float] = np.delete(self.lasts, self.left_out).tolist()
        return sum(lasts) / len(lasts)

    def mean(self) -> NDArray[np.float64]:
        """NaN where no run counts."""
        return self.band(Estimator()).center

    def band(self, estimator: Estimator) -> Band:
        return estimator.estimate(self.values, self.counted())

    def smoothed(self, weight: float) -> "Curve":
        """An exponential moving average that has no pull towards 0, and passes over what is not finite."""
        values = self.values.copy()
        for own, counts in zip(values, self.covered & np.isfinite(values), strict=True):
            level, mass, levels = 0.0, 0.0, []
            for value in own[counts].tolist():
                mass = mass * weight + 1
                level += value / mass - level / mass
                levels.append(level)
            own[counts] = levels
        return replace(self, values=values)


def curve_of(runs: Sequence[StoredRun], key: str, x: str | None = None) -> Curve | None:
    """The key over the steps, or along the key `x`. `None` if no run has a value.

    All are read at the steps of the one that reaches furthest, and before its start at those of the next. Each is
    interpolated linearly between its own first and last step, and has no value outside them.
    """
    logged, series = {}, []
    for number, run in numbered(runs):
        own = series_or_empty(run, key)
        if len((points := own if x is None else _along(run, x, *own))[0]):
            logged[number] = own
            series.append(points)
    if not series:
        return None
    grid, *others = sorted(
        (steps for steps, _ in series), key=lambda steps: (steps[-1], len(steps)), reverse=True
    )
    for steps in others:
        if steps[0] < grid[0]:
            grid = np.concatenate([steps[steps < grid[0]], grid])
    values = [own if np.array_equal(steps, grid) else np.interp(grid, steps, own) for steps, own in series]
    covered = [(steps[0] <= grid) & (grid <= steps[-1]) for steps, _ in series]
    lasts = np.array([own[-1] for _, own in series])
    faults = _faults(logged, member_names(runs)) if len(runs) > 1 else []
    return Curve(grid, np.array(values), np.array(covered), lasts, faults)


def series_or_empty(run: StoredRun, key: str) -> _Points:
    return run.columns.series(key) if key in run.columns.positions else (np.empty(0, np.int64), np.empty(0))


def _along(run: StoredRun, x: str, steps: NDArray[np.int64], values: NDArray[np.float64]) -> _Points:
    """The values at the key `x`, which is interpolated to their steps. Those that share a place are averaged."""
    known, places = series_or_empty(run, x)
    known, places = known[np.isfinite(places)], places[np.isfinite(places)]
    if not len(known) or not len(steps):
        return places[:0], values[:0]
    if x == "wall_time":  # A row that was added to later has a later time than the rows after it.
        places = np.minimum.accumulate(places[::-1])[::-1] - places.min()
    if len(falls := np.flatnonzero(np.diff(places) < 0)):
        raise JaxLogValueError(
            f"--x takes a key that never falls, and {x!r} falls at step {known[falls[0] + 1]} of {run.manifest.name}."
        )
    inside = (known[0] <= steps) & (steps <= known[-1])
    unique, at = np.unique(np.interp(steps[inside], known, places), return_inverse=True)
    return unique, np.bincount(at, values[inside]) / np.bincount(at)


def x_title(runs: Sequence[StoredRun], x: str | None) -> str:
    """What the x axis shows. It is a warning if some runs lack the key `x`, and an error if all do."""
    if x is None:
        return " / ".join(dict.fromkeys(_step_name(run) for run in runs if len(run.columns.steps))) or "step"
    lacking = [run.manifest.name for run in runs if not len(series_or_empty(run, x)[0])]
    if len(lacking) == len(runs):
        keys = {key for run in runs for key in run.columns.positions}
        raise JaxLogKeyError(f"No run has the key {x!r} for the x axis.{suggest(x, keys)}")
    if lacking:
        warn(f"These runs have no key {x!r} for the x axis, and are not drawn: {listed(lacking, show=str)}.")
    return "seconds since the first row" if x == "wall_time" else x


def _step_name(run: StoredRun) -> str:
    # Rows show counts, and have no column for them, if the tracker never came across its step key.
    return (COUNT_KEY in run.columns.positions and run.manifest.step_key) or run.columns.step_name


def _faults(logged: dict[int, _Points], names: dict[int, str]) -> list[Fault]:
    sizes = [abs(values[np.isfinite(values) & (values != 0)]) for _, values in logged.values()]
    usual = statistics.median_low([float(own.max()) for own in sizes if len(own)] or [0.0])
    faults = []
    for row, (number, (steps, values)) in enumerate(logged.items()):
        # A run that is large from its start, as a swept setting is, has not blown up.
        scale = max([usual, *sizes[row][:1].tolist()])
        good = np.isfinite(values) & (abs(values) <= _BLOW_UP * scale)
        if not good[-1]:
            since = np.flatnonzero(good).max(initial=-1) + 1
            faults.append(Fault(row, number, names[number], int(steps[since]), diverged=True))
        elif len(bad := steps[~np.isfinite(values)]):
            faults.append(Fault(row, number, names[number], int(bad[0]), diverged=False))
    return faults


def curves_of(runs: Sequence[StoredRun], patterns: list[str], more_may_come: bool) -> dict[str, Curve]:
    """The curve of each key that matches. A glob without a match is an error unless `more_may_come`."""
    keys = [key for run in runs for key in run.keys]
    try:
        keys = select_keys(keys, patterns)
    except JaxLogKeyError:
        if not more_may_come:
            raise
        keys = [key for key in keys if matches(key, patterns)]
    return {key: curve for key in keys if (curve := curve_of(runs, key))}


def faults_by_run(curves: dict[str, Curve]) -> dict[int, dict[str, Fault]]:
    """For each run's number, its fault in each key that has one."""
    faults: dict[int, dict[str, Fault]] = defaultdict(dict)
    for key, curve in curves.items():
        for fault in curve.faults:
            faults[fault.number][key] = fault
    return faults


@dataclass(frozen=True)
class KeySummary:
    """One key in a few numbers. Over several runs, `last` is the mean of those that have not diverged.

    The other fields take in all runs. `min` and `max` pass over NaN, and their steps are the first at which they
    were reached, if any value is a number.
    """

    last: float
    min: float
    max: float
    min_step: int | None
    max_step: int | None
    step: int
    count: int
    nonfinite: int


def summarise_key(runs: Sequence[StoredRun], key: str, curve: Curve) -> KeySummary:
    series = [run.columns.series(key) for run in runs if key in run.columns.positions]
    steps, values = map(np.concatenate, zip(*series, strict=True))
    least, greatest = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
    return KeySummary(
        last=curve.last(),
        min=least,
        max=greatest,
        min_step=None if math.isnan(least) else int(steps[values == least].min()),
        max_step=None if math.isnan(greatest) else int(steps[values == greatest].min()),
        step=int(steps.max()),
        count=len(values),
        nonfinite=int(np.count_nonzero(~np.isfinite(values))),
    )
