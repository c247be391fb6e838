"""Summarising a group of runs at each step: the centre of their values, such as the mean, and a band around it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError, warn

CENTERS = ("mean", "median", "iqm")
BANDS = ("std", "sem", "ci", "range")
# With fewer, even the least and the greatest value enclose the median less often than 95 times in 100.
_RUNS_FOR_MEDIAN_INTERVAL = 6


class Band(NamedTuple):
    """All are NaN at a step without values. `low` and `high` also are where there are too few for a band."""

    center: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


@dataclass(frozen=True)
class Estimator:
    """A choice of `CENTERS` and one of `BANDS`."""

    center: str = "mean"
    band: str = "std"

    def __post_init__(self) -> None:
        if (self.center, self.band) == ("median", "sem"):
            raise JaxLogValueError("A median has no simple standard error. Use --band ci or --band range.")

    def __str__(self) -> str:
        band = {"std": " ± std", "sem": " ± sem", "ci": " and 95% CI", "range": " and range"}[self.band]
        return self.center.replace("iqm", "IQM") + band

    def check_sizes(self, sizes: Iterable[int]) -> None:
        """Warn if a group of one of these sizes is too small for its band."""
        if self == Estimator("median", "ci") and any(1 < size < _RUNS_FOR_MEDIAN_INTERVAL for size in sizes):
            warn(
                f"A 95% interval of a median takes {_RUNS_FOR_MEDIAN_INTERVAL} runs, so smaller groups have no "
                "band. Try --band range."
            )

    def estimate(self, values: NDArray[np.float64], counted: NDArray[np.bool_]) -> Band:
        """`values` has the axes (run, step), and `counted` says which of them to take in."""
        if len(values) == 1:
            return Band(np.where(counted[0], values[0], np.nan), *np.full((2, values.shape[1]), np.nan))
        counts, result = counted.sum(axis=0), np.full((3, values.shape[1]), np.nan)
        ordered = np.sort(np.where(counted, values, np.inf), axis=0)
        with np.errstate(all="ignore"):
            for count in np.flatnonzero(np.bincount(counts)[1:]) + 1:
                own = ordered[:count, counts == count]
                result[0, counts == count] = center = self._center(own)
                if count > 1:
                    result[1:, counts == count] = self._edges(own, center)
        return Band(*result)

    def _trimmed(self, count: int) -> int:
        """How many values the centre leaves out at each end."""
        return {"mean": 0, "iqm": count // 4, "median": (count - 1) // 2}[self.center]

    def _center(self, ordered: NDArray[np.float64]) -> NDArray[np.float64]:
        cut = self._trimmed(len(ordered))
        return np.asarray(ordered[cut : len(ordered) - cut].mean(axis=0))

    def _edges(self, ordered: NDArray[np.float64], center: NDArray[np.float64]) -> NDArray[np.float64]:
        count, cut = len(ordered), self._trimmed(len(ordered))
        if self.band == "range":
            return ordered[[0, -1]]
        if self.band == "std":
            return center + np.outer([-1, 1], ordered.std(axis=0))
        from scipy import special  # It takes longer to import than most commands take to run.

        if self.center == "median":
            outside = np.count_nonzero(special.bdtr(np.arange(count), count, 0.5) <= 0.025)
            return ordered[[outside - 1, count - outside]] if outside else np.full((2, len(center)), np.nan)
        # Tukey and McLaughlin's standard error of a trimmed mean, which is the usual one if nothing is trimmed.
        spread = np.clip(ordered, ordered[cut], ordered[-1 - cut]).std(axis=0, ddof=1)
        error = spread / np.sqrt(count) / (0.5 if self.center == "iqm" else 1)
        if self.band == "ci":
            error *= special.stdtrit(count - 2 * cut - 1, 0.975)
        return np.asarray(center + np.outer([-1, 1], error))
