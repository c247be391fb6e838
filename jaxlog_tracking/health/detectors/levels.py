"""The detectors of a curve's level: rises that pass or stay, drops off its trend, and stalls.

A curve that is positive throughout is judged by its logarithm, so that only ratios count. Its noise comes from its
second differences, to which a smooth trend adds little. A long curve is first averaged down to a few hundred points.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from jaxlog_tracking.health.findings import When

Floats: TypeAlias = NDArray[np.float64]

MOST_POINTS = 256
# In deviations of the noise: how far a curve has to leave its level, and within what it is at that level.
_AWAY, _NEAR = 6, 2


def final_stretch(holds: NDArray[np.bool_]) -> int:
    """The index from which all are true."""
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1


@dataclass(frozen=True)
class Curve:
    """A key's finite values. Each stands for the steps after the one before it, up to its own."""

    key: str
    steps: NDArray[np.int64]
    values: Floats

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def widths(self) -> NDArray[np.int64]:
        return np.diff(self.steps, prepend=min(0, self.steps[0] - 1))

    @property
    def first(self) -> float:
        """The level at the start, which on a long curve is not one noisy step."""
        return float(self.thinned().values[0])

    @property
    def last(self) -> float:
        """The level in the last tenth."""
        return float(np.median(self.values[-max(1, round(len(self) / 10)) :]))

    def window(self, at: int) -> When:
        last = int(self.steps[at])
        return When(int(self.steps[at - 1]) + 1 if at else min(1, last), last)

    def onset(self, at: int) -> When:
        """When a change can have begun that this value is the first to show."""
        return self.window(at).or_in(self.window(at - 1)) if at else self.window(at)

    def between(self, first: float, last: float = math.inf) -> Self:
        kept = (first <= self.steps) & (self.steps <= last)
        return type(self)(self.key, self.steps[kept], self.values[kept])

    def median(self) -> float:
        return float(np.median(self.values)) if len(self) else math.nan

    def thinned(self, most: int = MOST_POINTS) -> Self:
        """The means of equal blocks of values, so that there are at most so many."""
        if len(self) <= most:
            return self
        starts = np.arange(0, len(self), -(-len(self) // max(most, 1)))
        sizes = np.diff(starts, append=len(self))
        return type(self)(
            self.key, self.steps[starts + sizes - 1], np.add.reduceat(self.values, starts) / sizes
        )

    def levels(self) -> Floats:
        """The values on the scale on which they are compared."""
        return np.log(self.values) if (self.values > 0).all() else self.values

    def noise(self) -> float:
        """The deviation of `levels` from their trend."""
        levels = self.levels()
        least = 1e-3 * (1 if (self.values > 0).all() else np.abs(levels).max()) or 1e-300
        # For Gaussian noise, the median second difference is 1.65 deviations.
        return max(float(np.median(np.abs(np.diff(levels, 2)))) / 1.65 if len(self) > 2 else math.inf, least)


@dataclass(frozen=True)
class Event:
    """A curve left its level.

    Attributes:
        kind: A `spike` is back at once, and an `excursion` later. A `shift` is abrupt and stays, and a `drift` is
            slow and stays. All those are upwards; a `drop` is downwards.
        plain_by: The step by which it had gone half of the way.
        extreme: The value farthest from `before`, which came at step `extreme_at`.
        back_at: The first step at which it was back, if it came back.
    """

    kind: Literal["spike", "excursion", "shift", "drift", "drop"]
    key: str
    when: When
    plain_by: int
    before: float
    extreme: float
    extreme_at: int
    back_at: int | None
    is_abrupt: bool


def rises(curve: Curve) -> Iterator[Event]:
    """The times at which a curve rose clearly above the lowest level that it had held."""
    curve = curve.thinned()
    if len(curve) < 4:
        return
    levels, noise = curve.levels(), curve.noise()
    held = np.median(sliding_window_view(np.concatenate([levels[[0, 0]], levels]), 3), 1)
    # The median lags on a falling curve, so the level is also lowered to the latest value, give or take noise.
    base = np.minimum.accumulate(np.minimum(held, levels + _NEAR * noise))
    excess = levels - np.concatenate([base[:1], base[:-1]])
    edges = np.flatnonzero(np.diff(excess > _NEAR * noise, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        top = start + int(excess[start:stop].argmax())
        if (height := excess[top]) < _AWAY * noise:
            continue
        halfway = start + int((excess[start:stop] >= height / 2).argmax())
        first = max(start, final_stretch(excess[: halfway + 1] > height / 10))
        back = top + np.flatnonzero(excess[top:] <= max(height / 5, _NEAR * noise))[:1]
        # A change in the middle of a window takes two rows to show in full.
        is_abrupt = halfway - first <= 1
        kind: Literal["spike", "excursion", "shift", "drift"] = "shift" if is_abrupt else "drift"
        if back.size:
            kind = "spike" if back[0] - first == 1 else "excursion"
        yield Event(
            kind,
            curve.key,
            curve.window(first) if kind == "spike" else curve.onset(first),
            int(curve.steps[halfway]),
            float(np.median(curve.values[max(0, first - 3) : first][-1 if first < 4 else 0 :])),
            float(curve.values[top]),
            int(curve.steps[top]),
            int(curve.steps[back[0]]) if back.size else None,
            is_abrupt,
        )


def drop(curve: Curve) -> Event | None:
    """Where a positive curve whose fall had slowed left its trend downwards, for a third of its level or less."""
    curve = curve.thinned(64)
    if len(curve) < 8 or (curve.values < 0).any() or not curve.values.any():
        return None
    curve = Curve(curve.key, curve.steps, np.maximum(curve.values, curve.values[curve.values > 0].min()))
    levels, steps = curve.levels(), curve.steps
    found: list[tuple[float, Event]] = []
    for at in range(max(3, len(curve) // 6), len(curve) - 2):
        past, ahead = slice(at // 2, at + 1), slice(at + 1, 2 * at + 2)
        slope, start = np.polyfit(steps[past] - steps[at], levels[past], 1)
        noise = max(float(np.std(levels[past] - slope * steps[past])), 1e-3)
        has_slowed = levels[0] - levels[at // 2] > max(-2 * slope * (steps[at // 2] - steps[0]), 3 * noise)
        lead = start + 2 * min(slope, 0) * (steps[ahead] - steps[at]) - levels[ahead]
        is_away = lead > max(_AWAY * noise, math.log(4 / 3))
        if not has_slowed or not (plain := at + 1 + np.flatnonzero(is_away[:-1] & is_away[1:])).size:
            continue
        first = min(at + 1 + final_stretch(lead[: plain[0] - at] > _NEAR * noise), int(plain[0]))
        back = plain[0] + np.flatnonzero(levels[plain[0] :] > start - math.log(4 / 3) / 2)[:1]
        low = curve.between(steps[plain[0]], steps[back[0]] - 1 if back.size else math.inf)
        before, extreme = math.exp(start), float(np.quantile(low.values, 0.25))
        is_abrupt = bool(before - curve.values[first + 1] > 0.8 * (before - extreme))
        # A stretch of other data begins and ends at once, and need not be as deep.
        is_stretch = (
            is_abrupt
            and back.size
            and lead[is_away].max() > 2 * _AWAY * noise
            and low.values[-2:].min() < before * 0.75
        )
        if is_stretch or extreme < before / 3:
            lowest, back_at = int(low.steps[low.values.argmin()]), int(steps[back[0]]) if back.size else None
            event = Event(
                "drop",
                curve.key,
                curve.onset(first),
                int(steps[plain[0]]),
                before,
                extreme,
                lowest,
                back_at,
                bool(is_stretch),
            )
            found.append((float(lead.max() / noise), event))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def fall(curve: Curve) -> float:
    """By how many deviations of its noise a curve ends below its start. A stalled curve has few."""
    curve = curve.thinned(12)
    levels = curve.levels()
    return float(levels[0] - np.median(levels[-3:])) / curve.noise()


def stalls(curve: Curve) -> bool:
    """Whether a curve never got clearly below where it began."""
    # A steep or uneven fall passes for noise. But noise does not halve a loss, or double a return, for half a run.
    late = curve.between(np.median(curve.steps)).median()
    if curve.first - late > max(abs(curve.first), abs(late)) / 2:
        return False
    return fall(curve) < _AWAY or curve.first - curve.last < 0.05 * abs(curve.first)


class DriftFinder:
    """Follows a loss while it comes, for all replicas at once, and tells when it has climbed and stays up.

    It keeps the means of blocks of steps, and doubles their length when they get too many, so its cost falls as the
    run goes on. What it finds does not depend on how many steps it is given at a time.
    """

    def __init__(self, replicas: int) -> None:
        self._means = np.empty((0, replicas))
        self._length, self._filled = 16, 0
        self._sums, self._counts = np.zeros((2, replicas))
        self._is_up = np.zeros(replicas, bool)

    def drifts_in(self, values: np.ndarray) -> list[tuple[int, int]]:
        """Take the next steps, as `SpikeFinder` does. Returns the index and the replica at which each became plain."""
        found, at = [], 0
        while len(part := values[at : at + self._length - self._filled]):
            self._sums += np.nansum(part, 0)
            self._counts += (~np.isnan(part)).sum(0)
            at, self._filled = at + len(part), self._filled + len(part)
            if self._filled == self._length:
                with np.errstate(all="ignore"):
                    found += [(at - 1, replica) for replica in self._end_block()]
        return found

    def _end_block(self) -> list[int]:
        means = self._means = np.vstack([self._means, self._sums / self._counts])
        self._sums, self._counts, self._filled = 0 * self._sums, 0 * self._counts, 0
        # The last three blocks have lost half of what the run had gained, and a quarter of the lowest level.
        low = np.fmin.reduce(means)
        is_up = means[-3:].min(0) > low + np.maximum((means[0] - low) / 2, np.abs(low) / 4)
        self._is_up &= is_up
        found = []
        for replica in np.flatnonzero(is_up & ~self._is_up).tolist():
            steps = np.flatnonzero(np.isfinite(means[:, replica]))
            if any(rise.back_at is None for rise in rises(Curve("", steps, means[steps, replica]))):
                self._is_up[replica] = True
                found.append(replica)
        if len(means) == 32:
            self._means, self._length = (means[::2] + means[1::2]) / 2, 2 * self._length
        return found
