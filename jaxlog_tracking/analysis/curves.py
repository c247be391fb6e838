"""One key's course through a group of runs: aligned on shared steps, and with the runs that diverged marked.

`curve_of` makes a `Curve`, whose `band` gives the centre and spread. `summarise_key` reduces it to a few numbers.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.analysis.bands import Band, Estimator
from jaxlog_tracking.analysis.forks import branch_step, shared_until
from jaxlog_tracking.analysis.groups import configs_of, member_names, numbered
from jaxlog_tracking.analysis.keys import select_keys, series_or_empty
from jaxlog_tracking.analysis.standing import Standing
from jaxlog_tracking.analysis.wording import option
from jaxlog_tracking.errors import JaxLogKeyError, JaxLogTypeError, JaxLogValueError, listed, suggest, warn
from jaxlog_tracking.rows import COUNT_KEY, matches
from jaxlog_tracking.runs.reader import StoredRun


@dataclass(frozen=True)
class Fault:
    """A run whose values of one key went bad.

    Attributes:
        row: Its index in the curve's `values`, or `None` if it diverged before it had a value of the key.
        number: Its number in the group, as `groups.numbered` gives it.
        name: What to call it.
        step: Where it diverged, or else where it first was not finite.
        diverged: Whether it has not recovered.
    """

    row: int | None
    number: int
    name: str
    step: int
    diverged: bool

    def __str__(self) -> str:
        return f"{self.name} {'diverged' if self.diverged else 'was not finite'} at step {self.step}"


@dataclass(frozen=True)
class Curve:
    """One key over the steps. Along another key, `steps` and all other places are values of that key.

    Attributes:
        runs: The runs that have a value of the key.
        values: `values[i]` is `runs[i]` at `steps`.
        covered: Where each run has a value. Rows that forks share are covered by only one of them.
        lasts: The last values that count as final: those that a table would average.
        faults: What went bad. A single run has none.
        unfinished: By name, the running or failed runs that stop short of the others, with their rows if they have any.
        branches: The places at which runs were forked.
        own_from: The index in `steps` before which the curves of other groups show the same rows.
    """

    runs: list[StoredRun]
    steps: NDArray[Any]
    values: NDArray[np.float64]
    covered: NDArray[np.bool_]
    lasts: list[float]
    faults: list[Fault]
    unfinished: dict[str, int | None]
    branches: list[float]
    own_from: int = 0

    @property
    def left_out(self) -> list[int]:
        """The rows of the runs that diverged, unless all did. Their rise would swamp the mean."""
        rows = [fault.row for fault in self.faults if fault.diverged and fault.row is not None]
        return rows if len(rows) < len(self.values) else []

    @property
    def left_out_faults(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.row is None or fault.row in self.left_out]

    def counted(self) -> NDArray[np.bool_]:
        """Which of `values` the mean takes in."""
        counted = self.covered & np.isfinite(self.values)
        counted[self.left_out] = False
        return counted

    def last(self) -> float:
        return sum(self.lasts) / len(self.lasts)

    def mean(self) -> NDArray[np.float64]:
        """NaN where no run counts."""
        return self.band(Estimator()).center

    def band(self, estimator: Estimator) -> Band:
        return estimator.estimate(
            self.values, self.counted(), configs_of(self.runs) if estimator.strata else ()
        )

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


class _Track(NamedTuple):
    """One run along the x axis: the `steps` of its rows and their `places`, and its `values` of a key `at` places."""

    steps: NDArray[np.int64]
    places: NDArray[Any]
    at: NDArray[Any]
    values: NDArray[np.float64]

    def place_of(self, step: float) -> float:
        return float(np.interp(step, self.steps, self.places, left=-math.inf))


def curve_of(runs: Sequence[StoredRun], key: str, x: str | None = None) -> Curve | None:
    """The key over the steps, or along the key `x`. `None` if no run has a value.

    Each run is interpolated linearly between its values, and unless it diverged keeps its last one up to its last
    row: a key that is masked, such as the return of finished episodes, has gaps although the run goes on.
    """
    tracks = {index: track for index, run in enumerate(runs) if len((track := _track_of(run, key, x)).at)}
    if not tracks:
        return None
    standing, logged = standing_of(runs), [runs[index] for index in tracks]
    diverged = standing.diverged(key) if len(runs) > 1 else {}
    sound = [index for index in tracks if index not in diverged] or list(tracks)
    grid = _grid(list(tracks.values()), [tracks[index] for index in sound])
    shared = shared_until(logged, key, [row for row, index in enumerate(tracks) if index not in sound])
    values, covered, branches = [], [], set()
    for (index, track), until in zip(tracks.items(), shared, strict=True):
        values.append(
            track.values if np.array_equal(track.at, grid) else np.interp(grid, track.at, track.values)
        )
        end = track.at[-1] if index in diverged else track.places[-1]
        covered.append((track.at[0] <= grid) & (grid <= end))
        if math.isfinite(until):
            covered[-1] &= grid > track.place_of(until)
        if (step := branch_step(runs[index])) is not None:
            branches.add(track.place_of(step))

    faults, unfinished = [], {}
    final = standing.at_the_end([index for index in sound if index not in diverged]) or sound
    if len(runs) > 1:
        names, rows = member_names(runs), {index: row for row, index in enumerate(tracks)}
        for index, (number, run) in enumerate(numbered(runs)):
            if index in diverged:
                since = standing.since(index, diverged[index])
                faults.append(Fault(rows.get(index), number, names[number], since, diverged=True))
                continue
            steps, own = series_or_empty(run, key)
            if index in rows and len(bad := steps[~np.isfinite(own)]):
                faults.append(Fault(rows[index], number, names[number], int(bad[0]), diverged=False))
            if index in standing.unfinished and index not in final:
                unfinished[names[number]] = rows.get(index)
    lasts = [float(tracks[index].values[-1]) for index in final]
    marks = sorted(filter(math.isfinite, branches))
    return Curve(logged, grid, np.array(values), np.array(covered), lasts, faults, unfinished, marks)


def curves_of_groups(groups: Sequence[Sequence[StoredRun]], key: str, x: str | None) -> list[Curve | None]:
    """A curve for each group, to be drawn together: each knows which part of it another one shows already."""
    curves = [curve_of(group, key, x) for group in groups]
    shared = iter(shared_until([run for curve in curves if curve for run in curve.runs], key))
    for index, curve in enumerate(curves):
        if curve and all(map(math.isfinite, until := [next(shared) for _ in curve.runs])):
            start = min(
                _track_of(run, key, x).place_of(step) for run, step in zip(curve.runs, until, strict=True)
            )
            curves[index] = replace(curve, own_from=max(0, int(np.sum(curve.steps <= start)) - 1))
    return curves


def standing_of(runs: Sequence[StoredRun]) -> Standing:
    return Standing([run.summary for run in runs], [run.manifest.status for run in runs], runs.__getitem__)


def _grid(tracks: Sequence[_Track], sound: Sequence[_Track]) -> NDArray[Any]:
    """The places at which to read all runs: the rows of the one that reaches furthest, at which any has a value."""
    first, *others = sorted(tracks, key=lambda track: (track.at[-1], len(track.at)), reverse=True)
    grid = first.at
    for track in others:
        if not np.array_equal(track.at, grid):
            grid = np.union1d(grid, track.at[(track.at < grid[0]) | np.isin(track.at, first.places)])
    # Until each run that is under way has a value, the centre would be that of the few whose episodes ended first. A
    # run that has none for over half of the curve is not waited for.
    is_early = np.zeros(len(grid), bool)
    for track in sound:
        if track.places[0] < track.at[0] <= grid[len(grid) // 2]:
            is_early |= (track.places[0] <= grid) & (grid < track.at[0])
    return grid[~is_early]


def _track_of(run: StoredRun, key: str, x: str | None) -> _Track:
    """Along the key `x`, that is interpolated to each row's step. Values that share a place are averaged."""
    rows, (steps, values) = run.columns.steps, series_or_empty(run, key)
    if x is None or not len(steps):
        return _Track(rows, rows, steps, values)
    known, places = series_or_empty(run, x)
    known, places = known[np.isfinite(places)], places[np.isfinite(places)]
    if not len(known):
        return _Track(known, places, places, places)
    if x == "wall_time":  # A row that was added to later has a later time than the rows after it.
        places = np.minimum.accumulate(places[::-1])[::-1] - places.min()
    if len(falls := np.flatnonzero(np.diff(places) < 0)):
        raise JaxLogValueError(
            f"The x axis takes a key that never falls, and {x!r} falls at step {known[falls[0] + 1]} of "
            f"{run.manifest.name}."
        )
    rows, inside = rows[(known[0] <= rows) & (rows <= known[-1])], (known[0] <= steps) & (steps <= known[-1])
    unique, at = np.unique(np.interp(steps[inside], known, places), return_inverse=True)
    return _Track(
        rows, np.interp(rows, known, places), unique, np.bincount(at, values[inside]) / np.bincount(at)
    )


def x_title(runs: Sequence[StoredRun], x: str | None) -> str:
    """What the x axis shows. It is a warning if some runs lack the key `x`, and an error if all do."""
    if x is None:
        return " / ".join(dict.fromkeys(_step_name(run) for run in runs if len(run.columns.steps))) or "step"
    if not isinstance(x, str):
        raise JaxLogTypeError(f"x takes one key, and got {x!r:.80}.")
    lacking = [run.manifest.name for run in runs if not len(series_or_empty(run, x)[0])]
    if len(lacking) == len(runs):
        keys = {key for run in runs for key in run.columns.positions}
        hint = f" For the step, leave {option('x')} out." if x == "step" else suggest(x, keys)
        raise JaxLogKeyError(f"No run has the key {x!r} for the x axis.{hint}")
    if lacking:
        warn(f"These runs have no key {x!r} for the x axis, and are not drawn: {listed(lacking, show=str)}.")
    return "seconds since the first row" if x == "wall_time" else x


def _step_name(run: StoredRun) -> str:
    # Rows show counts, and have no column for them, if the tracker never came across its step key.
    return (COUNT_KEY in run.columns.positions and run.manifest.step_key) or run.columns.step_name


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
