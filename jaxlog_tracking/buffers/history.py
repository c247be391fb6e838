"""`History` keeps the latest calls after they have been folded, so that single steps can still be looked at.

A healthy run only looks at the few keys that are watched for spikes. So the calls are kept as they came, and
nothing is worked out until it is asked for.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jaxlog_tracking.buffers.fold import FetchedCalls, Totals
from jaxlog_tracking.buffers.pack import KeyGroup, Layout
from jaxlog_tracking.reducers.base import Partial, collapse
from jaxlog_tracking.reducers.histogram import Counting
from jaxlog_tracking.reducers.quantiles import Quantile
from jaxlog_tracking.replicas import Replicas
from jaxlog_tracking.tree.keys import column_key, join

# What a key was in one step, in an order that lets the worst of several calls win.
_ABSENT, _FINITE, _NONFINITE = range(3)

MOST_BYTES = 64 * 2**20


class Series(NamedTuple):
    """One key's value in each step alone, and where it has one. Both have the axes (step, replica)."""

    values: np.ndarray
    present: np.ndarray


class ScalarKeys:
    """Picks some keys from each layout, and remembers them. Histograms are left out."""

    def __init__(self, pick: Callable[[Sequence[str]], Collection[str]]) -> None:
        self._pick = pick
        self._picked: WeakKeyDictionary[Layout, list[KeyGroup]] = WeakKeyDictionary()

    def groups_in(self, layout: Layout) -> list[KeyGroup]:
        if layout not in self._picked:
            scalars = [
                group
                for group in layout.groups
                if isinstance(group.reducer, Quantile) or not isinstance(group.reducer, Counting)
            ]
            wanted = set(self._pick([key for group in scalars for key in group.keys]))
            groups = (
                group.take([at for at, key in enumerate(group.keys) if key in wanted]) for group in scalars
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

        # The steps whose calls of one key are spread over several tapes or layouts. Folding those is far slower.
        folded: set[int] = set()
        for calls in self._within(steps[0], steps[-1]):
            if not (groups := keys.groups_in(calls.layout)):
                continue
            own, starts, counts = np.unique(calls.steps, return_index=True, return_counts=True)
            rows = own - steps.start
            for group in groups:
                try:
                    with np.errstate(all="ignore"):
                        finished = _each_step(calls, group, starts, counts)
                except Exception:  # Folding leaves out just the key whose reducer fails.
                    folded.update(calls.steps)
                    continue
                for key, (numbers, counted) in finished.items():
                    values, present = series_of(key)
                    folded.update(own[present[rows].any(1)].tolist())
                    values[rows], present[rows] = numbers, counted
        for step in folded:
            for replica, row in enumerate(self.totals(step, keys.groups_in).values(seconds=1)):
                for key, value in row.items():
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


def _each_step(
    calls: FetchedCalls, group: KeyGroup, starts: np.ndarray, counts: np.ndarray
) -> dict[str, Series]:
    """Each key's value in each step of these calls. A step has `counts` calls, from `starts` on."""
    if counts.max() == 1 and (numbers := calls.finished(group)) is not None:
        return _by_key(group, *numbers)
    # The axes are (call of the step, step). A step with fewer calls repeats its last, which then does not count.
    within = np.arange(counts.max())[:, None]
    at, is_own = starts + np.minimum(within, counts - 1), (within < counts)[..., None, None]
    if isinstance(group.reducer, Quantile) and group.raw:
        fields = {name: calls.numbers[section][:, :, own] for name, (section, own) in group.fields.items()}
        weights = (fields.get("weight", 1) * (calls.peaks(group) != 0))[at] * is_own
        values, weights = (np.moveaxis(x, 0, -1).astype(np.float64) for x in (fields["value"][at], weights))
        return _by_key(group, group.reducer.of_values(values, weights), weights.any(-1))
    if isinstance(group.reducer, Quantile) and counts.max() == 1:
        # A step fills few of a quantile's thousands of slots, and finishing all would cost far more than the step.
        section, slots = group.fields["counts"]
        used = np.union1d(0, np.flatnonzero(calls.numbers[section].any((0, 1))[slots].any(0))).astype(
            np.int32
        )
        cut = {name: (own, at[:, used] if at.ndim > 1 else at) for name, (own, at) in group.fields.items()}
        partial = calls.each(replace(group, fields=cut))
        return _by_key(group, group.reducer.of_slots(partial.fields, used), partial.counted)
    partial = calls.each(group)
    if counts.max() > 1:
        partial = collapse(partial.map(lambda x: x[at]).only(is_own))
    if not group.reducer.batched:
        return _finished_singly(group, partial)
    values = partial.reducer.finish(partial.map(lambda x: x.reshape(-1, *x.shape[3:])).fields)
    return _by_key(group, np.reshape(np.array(values, np.float64), partial.shape), partial.counted)


def _by_key(group: KeyGroup, values: np.ndarray, present: np.ndarray) -> dict[str, Series]:
    return {key: Series(values[..., at], present[..., at]) for at, key in enumerate(group.keys)}


def _finished_singly(group: KeyGroup, partial: Partial) -> dict[str, Series]:
    """For a user's reducer, which finishes one state at a time, and may give a dict of several keys."""
    found: dict[tuple[int, str], Series] = {}
    fields, shape = partial.for_finishing(), partial.shape[:2]
    for step, replica, at in np.argwhere(partial.counted).tolist():
        result = partial.reducer.finish({name: array[step, replica, at] for name, array in fields.items()})
        for name, value in result.items() if isinstance(result, Mapping) else [("", result)]:
            if (at, name) not in found:
                found[at, name] = Series(np.zeros(shape), np.zeros(shape, bool))
            values, present = found[at, name]
            values[step, replica], present[step, replica] = value, True
    return {column_key(join(group.keys[at], name)): series for (at, name), series in found.items()}
