"""`History` keeps the latest calls after they have been folded, so that single steps can still be looked at.

A healthy run only looks at the few keys that are watched for spikes. So the calls are kept as they came, and
nothing is worked out until it is asked for.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jaxlog_tracking.buffers.fold import FetchedCalls, Totals
from jaxlog_tracking.buffers.pack import KeyGroup, Layout
from jaxlog_tracking.reducers.histogram import Counting
from jaxlog_tracking.reducers.quantiles import Quantile
from jaxlog_tracking.replicas import Replicas

# What a key was in one step, in an order that lets the worst of several calls win.
_ABSENT, _FINITE, _NONFINITE = range(3)

MOST_BYTES = 64 * 2**20


class Series(NamedTuple):
    """One key's value in each step alone, and where it has one. Both have the axes (step, replica)."""

    values: np.ndarray
    present: np.ndarray


class ScalarKeys:
    """Picks the wanted keys from each layout, and remembers them. Histograms are left out."""

    def __init__(self, wanted: Callable[[str], bool]) -> None:
        self._wanted = wanted
        self._picked: WeakKeyDictionary[Layout, list[KeyGroup]] = WeakKeyDictionary()

    def groups_in(self, layout: Layout) -> list[KeyGroup]:
        if layout not in self._picked:
            groups = (
                group.take([at for at, key in enumerate(group.keys) if self._wanted(key)])
                for group in layout.groups
                if isinstance(group.reducer, Quantile) or not isinstance(group.reducer, Counting)
            )
            self._picked[layout] = [group for group in groups if group.keys]
        return self._picked[layout]


class History:
    """The calls of the latest steps."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._calls: list[FetchedCalls] = []
        self._bytes = 0

    def add(self, fetched: Iterable[FetchedCalls]) -> None:
        for calls in fetched:
            self._calls.append(calls)
            self._bytes += calls.nbytes

    @property
    def is_large(self) -> bool:
        return self._bytes > MOST_BYTES or len(self._calls) > 4096

    @property
    def first_step(self) -> float:
        return min((calls.steps[0] for calls in self._calls), default=math.inf)

    def forget_before(self, step: int) -> None:
        """Also forgets later steps, oldest first, for as long as there are too many bytes."""
        kept = [calls.copied() if calls.is_part else calls for calls in self._within(step, math.inf)]
        self._calls, self._bytes = kept, sum(calls.nbytes for calls in kept)
        while self._bytes > MOST_BYTES // 2 or len(self._calls) > 2048:
            self._bytes -= self._calls.pop(0).nbytes

    def _within(self, first: float, last: float) -> Iterator[FetchedCalls]:
        return (part for calls in self._calls if (part := calls.within(first, last)) is not None)

    def has_nonfinite(self, steps: range) -> bool:
        return any(calls.has_nonfinite and calls.steps[-1] >= steps.start for calls in self._calls)

    def order_in(self, steps: range) -> list[str]:
        """The keys of these steps, in the order in which they were computed."""
        calls = sorted(self._within(steps[0], steps[-1]), key=lambda calls: calls.serials[0])
        layouts = dict.fromkeys(each.layout for each in calls)
        return list(dict.fromkeys(itertools.chain.from_iterable(layout.order for layout in layouts)))

    def totals(self, step: int, groups_in: Callable[[Layout], list[KeyGroup]] | None = None) -> Totals:
        """The totals that a window of this one step would have."""
        totals = Totals(self._replicas)
        for calls in self._within(step, step):
            totals.add_groups(calls, groups_in(calls.layout) if groups_in else calls.layout.groups)
        return totals

    def series(self, steps: range, keys: ScalarKeys) -> dict[str, Series]:
        """What a window of one step would show. For a rate or a total, that is the step's own amount."""
        found: dict[str, Series] = {}

        def series_of(key: str) -> Series:
            if key not in found:
                shape = len(steps), self._replicas.size
                found[key] = Series(np.zeros(shape), np.zeros(shape, bool))
            return found[key]

        # The steps that have to be folded: those in which a key came twice, or whose reducer takes one at a time.
        folded: set[int] = set()
        for calls in self._within(steps[0], steps[-1]):
            if not (groups := keys.groups_in(calls.layout)):
                continue
            if len(set(calls.steps)) < len(calls.steps):
                folded.update(calls.steps)
                continue
            rows: slice | np.ndarray = slice(calls.steps[0] - steps.start, calls.steps[-1] - steps.start + 1)
            if calls.steps[-1] - calls.steps[0] >= len(calls.steps):
                rows = np.array(calls.steps) - steps.start
            for group in groups:
                if (numbers := calls.finished(group)) is None:
                    folded.update(calls.steps)
                    continue
                for at, key in enumerate(group.keys):
                    values, present = series_of(key)
                    if present[rows].any():
                        folded.update(calls.steps)
                    values[rows], present[rows] = numbers[0][..., at], numbers[1][..., at]
        for step in folded:
            for replica, own in enumerate(self.totals(step, keys.groups_in).values(seconds=1)):
                for key, value in own.items():
                    values, present = series_of(key)
                    values[step - steps.start, replica], present[step - steps.start, replica] = value, True
        return found

    def soundness(self, steps: range) -> tuple[list[str], np.ndarray, np.ndarray]:
        """All keys, where each was NaN or infinite, and where it was finite. The axes are (step, replica, key)."""
        keys = self.order_in(steps)
        columns = {key: at for at, key in enumerate(keys)}
        states = np.full((len(steps), self._replicas.size, len(keys)), _ABSENT, np.int8)
        for calls in self._within(steps[0], steps[-1]):
            own, starts = np.unique(np.array(calls.steps) - steps.start, return_index=True)
            for group in calls.layout.groups:
                peak = calls.peaks(group)
                worst = np.maximum.reduceat((peak != 0).astype(np.int8) + ~np.isfinite(peak), starts)
                places = np.ix_(
                    own, np.arange(self._replicas.size), np.array([columns[key] for key in group.keys])
                )
                states[places] = np.maximum(states[places], worst)
        return keys, states == _NONFINITE, states == _FINITE
