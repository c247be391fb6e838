"""The rule that says which single steps of a curve are spikes.

A step's score is how far it lies above the mean of the 8 steps before, in deviations. The deviation comes from the
differences between neighbouring steps among the last 128, so a curve's trend hardly adds to it. A spike scores over
6.5, which Gaussian noise does far less than once in a million steps. Heavy-tailed noise does it often, so the bar rises
with the 99th percentile of the last 1,000 scores. Some curves spike by nature, as a value loss does with each rollout.
So after three spikes within 1,000 steps, the next has to score twice as high as the second highest of them.
"""

import math
from collections import defaultdict, deque

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxlog_tracking.runs.incidents import STEPS_AFTER

LEVEL_STEPS = 8
DEVIATION_STEPS = 128
TAIL_STEPS = 1000
WARM_UP_STEPS = 32
THRESHOLD = 6.5
# The threshold rises by this factor times the excess of the 99th percentile over that of Gaussian noise.
_GAUSSIAN_TAIL, _TAIL_FACTOR = 2.7, 5.0
# Rounding is no spike, also on a curve that is flat.
_LEAST_RELATIVE_DEVIATION = 1e-5
_LEAST_ROUNDING_STEPS = 4


class SpikeFinder:
    """Follows one key, for all replicas at once. Arrays have the axes (step, replica), and NaN for no value."""

    def __init__(self, replicas: int) -> None:
        self._values = np.full((DEVIATION_STEPS + 1, replicas), np.nan)
        self._scores = np.full((TAIL_STEPS, replicas), np.nan)
        self._steps_seen = 0
        self._latest: dict[int, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=16))

    def spikes_in(self, values: np.ndarray) -> list[tuple[int, int, float]]:
        """Take the next steps. Returns the index, the replica and the score of each that is a spike."""
        known = len(self._values)
        curves = np.concatenate([self._values, values])
        indices = np.broadcast_to(np.arange(-known, len(values))[:, None], curves.shape)
        if has_gaps := np.isnan(values).any():
            # Each replica's values close ranks at the end, so that a key that is logged rarely has neighbours too.
            order = np.argsort(~np.isnan(curves), axis=0, kind="stable")
            curves, indices = np.take_along_axis(curves, order, 0), order - known
        scores = np.where(indices[known:] >= 0, scores_of(curves, known, WARM_UP_STEPS)[0], np.nan)
        found = [
            (int(indices[known + at, replica]), replica, score)
            for replica in np.flatnonzero((scores > THRESHOLD).any(0)).tolist()
            for at, score in self._confirm(curves[:, replica], scores[:, replica], self._scores[:, replica])
        ]
        found = [spike for spike in found if self._is_unusual(*spike)]
        self._steps_seen += len(values)
        scores = np.concatenate([self._scores, scores])
        if has_gaps:
            scores = np.take_along_axis(scores, np.argsort(~np.isnan(scores), axis=0, kind="stable"), 0)
        self._values, self._scores = curves[-known:].copy(), scores[-TAIL_STEPS:].copy()
        return found

    def _is_unusual(self, index: int, replica: int, score: float) -> bool:
        """Note a spike, and tell whether it stands out from the latest ones."""
        step, latest = self._steps_seen + index, self._latest[replica]
        earlier = sorted(own for at, own in latest if STEPS_AFTER < step - at <= TAIL_STEPS)
        # A burst counts once.
        if not latest or step - latest[-1][0] > STEPS_AFTER:
            latest.append((step, score))
        return len(earlier) < 3 or score > 2 * earlier[-2]

    def _confirm(self, curve: np.ndarray, scores: np.ndarray, earlier: np.ndarray) -> list[tuple[int, float]]:
        """Go through one replica's candidates in turn. Each spike is cut down in place, so as not to hide the next."""
        known, found, at = len(self._values), [], -1
        while (later := np.flatnonzero(scores[at + 1 :] > THRESHOLD)).size:
            at += 1 + int(later[0])
            tail = np.concatenate([earlier, scores[:at]])
            tail = tail[~np.isnan(tail)][-TAIL_STEPS:]
            excess = np.quantile(tail, 0.99) - _GAUSSIAN_TAIL if tail.size else 0
            is_high = scores[at] > THRESHOLD + _TAIL_FACTOR * max(0, excess)
            if is_high and _exceeds_rounding(curve[known + at - LEVEL_STEPS : known + at + 1]):
                found.append((at, float(scores[at])))
                curve[known + at] = scores_of(curve[at : known + at + 1], known, WARM_UP_STEPS)[1][0]
                scores[at:] = scores_of(curve[at:], known, WARM_UP_STEPS)[0]
        return found


class Bursts:
    """Groups one run's spikes, so that those which follow each other closely are one incident."""

    def __init__(self) -> None:
        self._first = self._latest = -math.inf
        self._score = 0.0

    def begins_one(self, step: int, score: float) -> bool:
        """Take the next spike. It begins an incident after a quiet time, or if it dwarfs a burst that is under way."""
        is_new = step - self._latest > STEPS_AFTER or (
            step - self._first > STEPS_AFTER and score > 4 * self._score
        )
        self._first, self._score = (step, score) if is_new else (self._first, max(score, self._score))
        self._latest = step
        return is_new


def _exceeds_rounding(values: np.ndarray) -> bool:
    """Whether the last value is clearly above the others, given the bits that they use, which are few in bfloat16."""
    bits = int(np.bitwise_or.reduce(values.view(np.uint64))) | 1 << 45
    level, relative_step = values[:-1].mean(), (bits & -bits) / 2**52
    return bool(values[-1] - level > _LEAST_ROUNDING_STEPS * relative_step * abs(level))


def scores_of(curves: np.ndarray, start: int, warm_up: int) -> tuple[np.ndarray, np.ndarray]:
    """For each step from `start` on: its score, or NaN if too few came before, and the highest usual value.

    `start` is over `DEVIATION_STEPS`, and any NaN in `curves` stands before all numbers.
    """

    def sums_before(terms: np.ndarray, count: int) -> np.ndarray:
        # Differences of a running sum would be quicker, but one huge value would wipe out all after it.
        return np.asarray(sliding_window_view(terms[start - count : -1], count, axis=0).sum(-1))

    with np.errstate(all="ignore"):
        gaps = np.abs(np.diff(curves, axis=0, prepend=np.nan))
        has_gap = ~np.isnan(gaps)
        counts = np.minimum(np.cumsum(has_gap, 0)[start - 1 : -1], DEVIATION_STEPS)
        level = sums_before(np.where(np.isnan(curves), 0, curves), LEVEL_STEPS) / LEVEL_STEPS
        # Two Gaussian samples lie 2 / sqrt(pi) deviations apart on average.
        deviation = (
            sums_before(np.where(has_gap, gaps, 0), DEVIATION_STEPS) / counts * (math.sqrt(math.pi) / 2)
        )
        deviation = np.maximum(deviation, _LEAST_RELATIVE_DEVIATION * np.abs(level))
        scores = np.where(
            (counts >= warm_up - 1) & (deviation > 0), (curves[start:] - level) / deviation, np.nan
        )
    return scores, level + 3 * deviation


def leaves_its_range(values: np.ndarray) -> bool:
    """Whether the last of a few values is as far from the others as a spike, in either direction."""
    if not np.isfinite(values[-1]):
        return True
    curve = np.concatenate([np.full(DEVIATION_STEPS + 1, np.nan), values[np.isfinite(values)]])
    return bool(abs(scores_of(curve, len(curve) - 1, LEVEL_STEPS)[0][0]) > THRESHOLD)
