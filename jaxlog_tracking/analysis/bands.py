"""Summarising a group of runs at each step: the centre of their values, such as the mean, and a band around it.

The bands by formula are those of SciPy. For a mean, `sem` is `stats.sem` and `ci` is Student's t. For an interquartile
mean they are `mstats.trimmed_stde` and `mstats.trimmed_mean_ci`. A median has no `sem`, and its `ci` is the interval of
`stats.quantile_test`. The bootstrap takes the percentiles of 4,000 seeded resamples of the runs.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.analysis.fields import find_fields, partition
from jaxlog_tracking.analysis.wording import option
from jaxlog_tracking.errors import JaxLogValueError, listed, suggest, warn
from jaxlog_tracking.runs.config import Config

CENTERS = ("mean", "median", "iqm")
_BAND_NAMES = {
    "std": "± population std",
    "sem": "± sem",
    "ci": "and 95% CI",
    "range": "and range",
    "bootstrap": "and 95% bootstrap CI",
}
BANDS = tuple(_BAND_NAMES)
# With fewer, even the least and the greatest value enclose the median less often than 95 times in 100.
_RUNS_FOR_MEDIAN_INTERVAL = 6
# Another seed would then move an edge by about 1% of the interval's width.
_RESAMPLES = 4000
_RESAMPLED_VALUES_AT_ONCE = 1 << 21


class Band(NamedTuple):
    """All are NaN at a step without values. `low` and `high` also are where there are too few for a band."""

    center: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


@dataclass(frozen=True)
class Estimator:
    """A choice of `CENTERS` and one of `BANDS`. A bootstrap resamples among the runs that agree in the `strata`."""

    center: str = "mean"
    band: str = "std"
    strata: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, value, choices in (("center", self.center, CENTERS), ("band", self.band, BANDS)):
            if value not in choices:
                raise JaxLogValueError(
                    f"{option(name)} takes one of {listed(choices)}, and got {value!r}.{suggest(value, choices)}"
                )
        if (self.center, self.band) == ("median", "sem"):
            raise JaxLogValueError(
                f"A median has no simple standard error. Use {option('band', 'ci')} or {option('band', 'range')}."
            )
        if self.strata and self.band != "bootstrap":
            raise JaxLogValueError(f"Only a bootstrap has strata. Add {option('band', 'bootstrap')}.")

    def __str__(self) -> str:
        name = _BAND_NAMES[self.band].replace("bootstrap", "stratified " * bool(self.strata) + "bootstrap")
        return f"{self.center.replace('iqm', 'IQM')} {name}"

    def check_groups(self, groups: Sequence[Sequence[Config]]) -> None:
        """Raise if no run has the strata, and warn if a group is too small for its band. A run is its flat config."""
        find_fields(self.strata, [config for group in groups for config in group])
        sizes = map(len, groups)
        if self == Estimator("median", "ci") and any(1 < size < _RUNS_FOR_MEDIAN_INTERVAL for size in sizes):
            warn(
                f"A 95% interval of a median takes {_RUNS_FOR_MEDIAN_INTERVAL} runs, so smaller groups have no "
                f"band. Try {option('band', 'range')}."
            )
        if any(len(runs) == 1 for group in groups if len(group) > 1 for runs in self._strata_of(group)):
            warn(
                f"In a group, only one run has some value of {listed(self.strata)}. A bootstrap cannot tell how such "
                "runs vary, so that group has no band."
            )

    def estimate(
        self, values: NDArray[np.float64], counted: NDArray[np.bool_], configs: Sequence[Config] = ()
    ) -> Band:
        """`values` has the axes (run, step), and `counted` says which to take in. Strata need each run's config."""
        if len(values) == 1:
            return Band(np.where(counted[0], values[0], np.nan), *np.full((2, values.shape[1]), np.nan))
        strata = self._strata_of(configs) if self.strata else [list(range(len(values)))]
        counts = np.array([counted[runs].sum(axis=0) for runs in strata])
        by_stratum = [np.sort(np.where(counted[runs], values[runs], np.inf), axis=0) for runs in strata]
        result, is_left = np.full((3, values.shape[1]), np.nan), counts.any(axis=0)
        # The steps at which each stratum has the same number of values are done together.
        while is_left.any():
            sizes = counts[:, is_left.argmax()]
            steps = (counts == sizes[:, None]).all(axis=0)
            is_left &= ~steps
            parts = [own[:size, steps] for own, size in zip(by_stratum, sizes, strict=True) if size]
            result[:, steps] = self._estimate(parts)
        return Band(*result)

    def _strata_of(self, configs: Sequence[Config]) -> list[list[int]]:
        names = [*self.strata, *(name.removeprefix("config/") for name in self.strata)]
        return partition(configs, names)

    def _estimate(self, strata: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
        """The centre and the edges, from each stratum's values in order."""
        ordered = strata[0] if len(strata) == 1 else np.sort(np.concatenate(strata), axis=0)
        with np.errstate(all="ignore"):
            center = self._center(ordered)
            if min(map(len, strata)) == 1:
                edges = np.full((2, len(center)), np.nan)
            else:
                edges = self._bootstrap(strata) if self.band == "bootstrap" else self._edges(ordered, center)
        # Equal values have no spread, whatever the rounding.
        result = np.vstack([center, edges])
        return np.where((ordered[0] == ordered[-1]) & ~np.isnan(result), ordered[0], result)

    def _bootstrap(self, strata: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
        """The percentile interval. It depends neither on the order of the runs nor on the other steps.

        `scipy.stats.bootstrap` would work through every resample at every step. Few runs have few distinct resamples,
        such as 126 for five, so each is computed once and weighted.
        """
        values, (draws, weights) = np.concatenate(strata), _resamples(tuple(map(len, strata)))
        edges, width = [], max(1, _RESAMPLED_VALUES_AT_ONCE // draws.size)
        for start in range(0, values.shape[1], width):
            resampled = values[:, start : start + width].T[:, draws]  # (step, resample, run)
            if len(strata) > 1 and self.center != "mean":
                resampled.sort(axis=-1)
            centers = self._center(np.moveaxis(resampled, -1, 0))
            edges.append(np.quantile(centers, [0.025, 0.975], axis=1, weights=weights, method="inverted_cdf"))
        return np.concatenate(edges, axis=1)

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


@functools.lru_cache(maxsize=32)
def _resamples(sizes: tuple[int, ...]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """The distinct resamples of strata of these sizes, as rising indices into all runs, and how often each came."""
    random, ends = np.random.default_rng(0), np.cumsum(sizes)
    draws = [
        random.integers(end - size, end, (_RESAMPLES, size)) for size, end in zip(sizes, ends, strict=True)
    ]
    return np.unique(np.sort(np.hstack(draws), axis=1), axis=0, return_counts=True)
