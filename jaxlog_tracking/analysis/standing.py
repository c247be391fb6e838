"""The one rule by which tables and curves tell the sound runs of a group from those that diverged or have not ended.

A run has *diverged* in a key whose values end in NaN or infinity, or have blown up: they end at over a million times
the greatest of 1, the run's own start and the group's median peak. If that key is a loss, or the run failed on a NaN,
the run has diverged in every key, since whatever it logged earlier is stale. A run is *unfinished* while it is
running, and if it was killed or failed.

The rule works on summaries. It reads a run's rows only if its last value looks as if it had blown up.
"""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from jaxlog_tracking.analysis.keys import headline_keys, series_or_empty
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.runs.summary import RunSummary

# A value that has grown by this factor would flatten the other runs' curves as surely as an infinity.
_BLOW_UP = 1e6
_KEYS_IN_PLACE_OF_A_LOSS = 4


class Standing:
    """How the runs of one group stand. Each is known by its index, and `rows_of(index)` gives its rows."""

    def __init__(
        self,
        summaries: Sequence[RunSummary],
        statuses: Sequence[str | None],
        rows_of: Callable[[int], StoredRun],
    ) -> None:
        self._summaries, self._rows_of = summaries, rows_of
        self._known_extremes: dict[str, list[list[float]]] = {}
        self._known_usual: dict[str, float] = {}
        self.unfinished = [run for run, status in enumerate(statuses) if status in ("running", "failed")]
        # Most lines of a long listing are settled by this.
        self._is_sound = len(summaries) == 1 and bool((abs(summaries[0].values[0]) <= _BLOW_UP**2).all())
        causes = (
            self._broken_by(run, status) for run, status in enumerate(() if self._is_sound else statuses)
        )
        self._broken = {run: key for run, key in enumerate(causes) if key is not None}

    def diverged(self, key: str) -> dict[int, str]:
        """The runs that diverged in this key, each with the key that shows it: this one, or else a loss."""
        if self._is_sound:
            return {}
        own = {run: key for run in range(len(self._summaries)) if self._ends_badly(run, key)}
        return dict(sorted((self._broken | own).items()))

    def since(self, run: int, key: str) -> int:
        """The step from which a key that ends badly stays so."""
        steps, values = series_or_empty(self._rows_of(run), key)
        good = np.isfinite(values) & (abs(values) <= self._limit(run, key))
        return int(steps[np.flatnonzero(good[:-1]).max(initial=-1) + 1])

    def at_the_end(self, runs: Sequence[int]) -> list[int]:
        """Those of the runs whose values may be averaged as final.

        They are the finished ones, and any other that stands where the furthest of those ended. If none has finished,
        they are the ones that got furthest.
        """
        finished = set(runs).difference(self.unfinished)
        end = max((self._summaries[run].step or 0 for run in finished or runs), default=None)
        return [run for run in runs if run in finished or self._summaries[run].step == end]

    def _broken_by(self, run: int, status: str | None) -> str | None:
        """The key whose end shows that the whole run diverged, if there is one."""
        summary = self._summaries[run]
        telling = telling_keys(tuple(summary.keys))
        bad = [key for key in telling if self._ends_badly(run, key)]
        if bad and len(bad) == len(telling):
            return bad[0]
        if status == "failed":  # The tracker may have stopped it at a NaN that had not reached the loss.
            bad += [key for key, last in summary.of("last").items() if not math.isfinite(last)]
        # One key among sound ones that never was finite, such as a mean of nothing, says nothing of the run.
        return next((key for key in bad if any(map(math.isfinite, self._extremes(run, key)))), None)

    def _ends_badly(self, run: int, key: str) -> bool:
        if not (extremes := self._extremes(run, key)):
            return False
        if not math.isfinite(last := extremes[0]):
            return True
        return abs(last) > _BLOW_UP * self._usual(key) and abs(last) > self._limit(run, key)

    def _extremes(self, run: int, key: str) -> list[float]:
        """The key's last, least and greatest value, or nothing if the run has none."""
        if key not in self._known_extremes:
            self._known_extremes[key] = [
                own.values[:3, own.keys.index(key)].tolist() if key in own.keys else []
                for own in self._summaries
            ]
        return self._known_extremes[key][run]

    def _usual(self, key: str) -> float:
        """The greatest size that the key reaches in the median run, and at least 1.

        Where rewards are sparse, most seeds stay next to 0, and the one that learns must not look as if it blew up.
        For a loss it is at most a million, as the median run may have blown up too. A total may rightly be any size.
        """
        if key not in self._known_usual:
            every = (self._extremes(run, key) for run in range(len(self._summaries)))
            peaks = (max(map(abs, filter(math.isfinite, own)), default=0) for own in every)
            usual = max(1.0, statistics.median_low([peak for peak in peaks if peak] or [0.0]))
            is_loss = "loss" in key.lower() and "scale" not in key.lower()
            self._known_usual[key] = min(usual, _BLOW_UP) if is_loss else usual
        return self._known_usual[key]

    def _limit(self, run: int, key: str) -> float:
        values = series_or_empty(self._rows_of(run), key)[1]
        # A run that is large from its start, as a swept setting is, has not blown up.
        start: list[float] = abs(values[np.isfinite(values) & (values != 0)][:1]).tolist()
        return _BLOW_UP * max([self._usual(key), *start])


@functools.lru_cache(maxsize=64)
def telling_keys(keys: tuple[str, ...]) -> list[str]:
    """The losses. A run that calls nothing a loss is judged by the keys that a table would show."""
    logged = [key for key in keys if not key.startswith(("time/", "memory/"))]
    losses = [key for key in logged if "loss" in key.lower()]
    return headline_keys(losses, len(losses)) or headline_keys(logged, _KEYS_IN_PLACE_OF_A_LOSS)
