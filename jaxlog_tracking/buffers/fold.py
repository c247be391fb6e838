"""Folding: on the host, merging the calls on a window's tapes into one value for each key.

`Totals.add` fetches a tape and decodes its words into `FetchedCalls`, which have each call's own numbers. Those are
merged in float64, a group of keys with the same reducer at a time, and `Totals.finish` finishes the merged states.
Starting from single calls keeps long windows precise, and shows the very step of the first NaN.
"""

import bisect
import functools
import itertools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxlog_tracking.buffers.pack import KeyGroup, Layout, Section, WriteLayout
from jaxlog_tracking.buffers.select import as_float
from jaxlog_tracking.buffers.tape import Call, Tape
from jaxlog_tracking.reducers.base import Fields, Partial, Reducer, collapse, measure_on_host, merge
from jaxlog_tracking.reducers.moments import Mean
from jaxlog_tracking.reducers.numerics import Array, from_words
from jaxlog_tracking.reducers.quantiles import EXACT_STEPS, Quantile
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.rows import Value
from jaxlog_tracking.tree.boundary import picker
from jaxlog_tracking.tree.keys import column_key, join
from jaxlog_tracking.tree.log import as_reduce

# Each section's numbers, with the axes (call, replica, position).
_Numbers: TypeAlias = Mapping[Section, Array]

# Readers hold steps in float64.
_LARGEST_LABEL = 2**53


class Moment(NamedTuple):
    """When a value was computed: its step, its call's number, and its place in the order of that call's keys."""

    step: int
    serial: int
    place: int


@dataclass(slots=True)
class FetchedCalls:
    """Calls of one layout, in order, with their numbers on the host.

    Attributes:
        fresh: Where a key's value is new, with the axes (call, replica). It lists only the keys that repeated an old
            value in some call, as `watch_optimizer(every=k)` does between two measurements.
        is_part: Whether its arrays are views that keep larger ones alive.
    """

    layout: Layout
    numbers: _Numbers
    steps: Sequence[int]
    serials: Sequence[int]
    fresh: dict[str, Array]
    has_nonfinite: bool = False
    is_part: bool = True

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.numbers.values())

    def within(self, first: float, last: float) -> "FetchedCalls | None":
        """The calls of these steps, if there are any."""
        if first <= self.steps[0] and self.steps[-1] <= last:
            return self
        own = slice(bisect.bisect_left(self.steps, first), bisect.bisect_right(self.steps, last))
        if own.start >= own.stop:
            return None
        numbers = {section: array[own] for section, array in self.numbers.items()}
        fresh = {key: array[own] for key, array in self.fresh.items()}
        return FetchedCalls(
            self.layout, numbers, self.steps[own], self.serials[own], fresh, self.has_nonfinite
        )

    def copied(self) -> "FetchedCalls":
        return replace(
            self, numbers={section: x.copy() for section, x in self.numbers.items()}, is_part=False
        )

    def _rounded(self) -> "FetchedCalls":
        """The same calls, with floats in place of Python integers that do not fit in 64 bits."""
        numbers = {section: _as_floats(x) if x.dtype == object else x for section, x in self.numbers.items()}
        return replace(self, numbers=numbers)

    def each(self, group: KeyGroup) -> Partial:
        """The group's state with the key axes (call, replica, key), and nothing that is stale."""
        partial, fresh = _each_call(group, self.numbers), self.fresh.get(group.keys[0])
        return partial if fresh is None else partial.only(fresh[..., None])

    def peaks(self, group: KeyGroup) -> Array:
        """The largest magnitudes, by call, replica and key. It is 0 only if no element had weight."""
        if group.raw:
            return self._rounded().each(replace(group, reducer=Mean())).fields["peak"]
        section, at = group.fields["peak"]
        fresh = self.fresh.get(group.keys[0])
        return np.where(True if fresh is None else fresh[..., None], self.numbers[section][:, :, at], 0)

    def finished(self, group: KeyGroup) -> tuple[Array, Array] | None:
        """Each call's own value of each key, and where it has one. `None` if the reducer must go call by call."""
        if not group.reducer.batched or isinstance(group.reducer, Quantile):
            return None
        if group.raw and group.reducer.name in ("mean", "last") and len(group.fields) == 1:
            section, at = group.fields["value"]
            if section.dtype.kind == "f" and group.keys[0] not in self.fresh:
                values = self.numbers[section][:, :, at]
                return values, np.ones(values.shape, bool)
        partial = self._rounded().each(group)
        with np.errstate(all="ignore"):
            values = partial.reducer.finish(partial.map(lambda x: x.reshape(-1, *x.shape[3:])).fields)
        return np.reshape(np.array(values, np.float64), partial.shape), partial.counted


class CompiledWrite(NamedTuple):
    """A `tracker.write` that ran inside a step.

    Attributes:
        words: Its own, with the axes (replica, word).
        times: How often it ran, for each replica.
        labels: The step's own, if it has any.
    """

    place: WriteLayout
    step: int
    serial: int
    words: Array
    times: Array
    tracker_number: int
    labels: list[int] | None


class _Folded(NamedTuple):
    """The merged state of a group of keys, with the key axes (replica, key).

    Attributes:
        latest: For a reducer of the latest step only: the step that each state is from.
    """

    partial: Partial
    latest: Array | None = None

    def merged(self, other: "_State") -> "_Folded":
        if not isinstance(other, _Folded) or self.latest is None or other.latest is None:
            return _Folded(merge(self.partial, other.partial))
        latest = np.maximum(self.latest, other.latest)
        kept = (folded.partial.only(folded.latest == latest) for folded in (self, other))
        return _Folded(merge(*kept), latest)

    def take(self, indices: Sequence[int]) -> "_Folded":
        latest = None if self.latest is None else self.latest[:, indices]
        return _Folded(self.partial.map(lambda array: array[:, indices]), latest)

    @property
    def reducer(self) -> Reducer:
        return self.partial.reducer


class _Samples(NamedTuple):
    """For exact quantiles: each call's one number and its weight, with the axes (replica, key, call)."""

    values: np.ndarray
    weights: np.ndarray
    reducer: Quantile

    @classmethod
    def of(cls, group: KeyGroup, numbers: _Numbers) -> "_Samples | None":
        """`None` unless it is a quantile, and each call has one number for each key."""
        if not isinstance(group.reducer, Quantile):
            return None
        fields = _fields(group, numbers)
        if group.raw:
            values, weights = fields["value"], fields.get("weight", 1.0)
        elif (
            np.isfinite(fields["peak"]).all()
            and ((fields["min"] == fields["max"]) | (fields["peak"] == 0)).all()
        ):
            values, weights = fields["min"], Partial(fields, group.reducer).weight
        else:
            return None
        values, weights = (
            np.moveaxis(x, 0, -1).astype(np.float64) for x in np.broadcast_arrays(values, weights)
        )
        return cls(values, weights, group.reducer)

    @property
    def partial(self) -> Partial:
        return measure_on_host(self.values, self.reducer, self.weights, keep=(0, 1))

    def merged(self, other: "_State") -> "_Folded | _Samples":
        if not isinstance(other, _Samples) or self.values.shape[-1] + other.values.shape[-1] > EXACT_STEPS:
            return _Folded(self.partial).merged(other)
        values, weights = (np.concatenate(pair, -1) for pair in zip(self[:2], other[:2], strict=True))
        return _Samples(values, weights, self.reducer)

    def take(self, indices: Sequence[int]) -> "_Samples":
        return _Samples(self.values[:, indices], self.weights[:, indices], self.reducer)


class _PlainMeans(NamedTuple):
    """The commonest keys, means of finite float32 scalars without weights, with their calls still unmerged.

    Most windows have one tape. Its means then need no partial state, which costs far more than adding them up.
    """

    group: KeyGroup
    numbers: _Numbers

    @classmethod
    def of(cls, group: KeyGroup, numbers: _Numbers) -> "_PlainMeans | None":
        if type(group.reducer) is not Mean or not group.raw or "weight" in group.fields:
            return None
        section = group.fields["value"][0]
        is_plain = section.dtype == np.float32 and np.isfinite(numbers[section]).all()
        # A view might keep all the steps of a `log_steps` alive.
        return cls(group, {section: numbers[section].copy()}) if is_plain else None

    @property
    def reducer(self) -> Reducer:
        return self.group.reducer

    @property
    def partial(self) -> Partial:
        return _all_calls(self.group, self.numbers)

    def means(self) -> Array:
        """With the axes (replica, key)."""
        section, at = self.group.fields["value"]
        return np.add.reduce(self.numbers[section], 0, np.float64).take(at, -1) / len(self.numbers[section])

    def merged(self, other: "_State") -> _Folded:
        return _Folded(self.partial).merged(other)

    def take(self, indices: Sequence[int]) -> "_PlainMeans":
        return _PlainMeans(self.group.take(list(indices)), self.numbers)


_State: TypeAlias = _Folded | _Samples | _PlainMeans
# The serial numbers of some calls, and their states with the key axes (call, replica, key).
_Calls: TypeAlias = tuple[Sequence[int], Partial]


class Finished(NamedTuple):
    """One replica's values, for every key that had weight.

    Attributes:
        values: Those from batched reducers, by key.
        parts: Those from the other reducers, which may finish to a dict. Each is under its logged key and its name in
            that dict, which is empty for a plain number.
    """

    values: dict[str, Value]
    parts: dict[tuple[str, str], float]


class Totals:
    """The merged states of all keys of one window, or of one phase or `write`.

    Attributes:
        labels: Each replica's step label in the latest call that had one.
        first_nonfinite: When each key went bad, by key and replica.
        writes: Those that ran inside the steps, for the caller to take.
        local_keys: The non-finite keys whose values other processes do not see, and perhaps others.
        failures: For each tape that the device failed on: the first and last step that are lost, and why.
        layouts: For each key whose reducer may finish to a dict, a layout that says where the key came from.
        problems: A message for each key that could not be folded or finished, and so is missing.
        stamps: For each group that can repeat old values, the number by which its latest call told them from new
            ones. They carry on into the next window.
    """

    def __init__(
        self, replicas: Replicas = NO_REPLICAS, stamps: dict[tuple[str, ...], Array] | None = None
    ) -> None:
        self.stamps = {} if stamps is None else stamps
        self.replicas = replicas
        self._groups: dict[tuple[Reducer, tuple[str, ...]], _State] = {}
        # For reducers that depend on the order of the calls: the states that are yet to be merged.
        self._unordered: dict[tuple[Reducer, tuple[str, ...]], list[_Calls]] = defaultdict(list)
        self._label_serial = 0
        self.layouts: dict[str, Layout] = {}
        self.labels: list[int] | None = None
        self.first_nonfinite: dict[tuple[str, int], Moment] = {}
        self.writes: list[CompiledWrite] = []
        self.local_keys: set[str] = set()
        self.failures: list[tuple[int, int, BaseException]] = []
        self.problems: dict[str, str] = {}

    def add(self, tape: Tape) -> list[FetchedCalls]:
        """Wait for the tape, and fold its words. Returns its calls, by layout."""
        calls, fetched = self._fetch(tape)
        if not calls:
            return []
        local, found = tape.array is None or getattr(tape.array, "is_fully_addressable", False), []
        layouts, steps, serials, host_values = zip(*calls, strict=True)
        for layout, own, words in _by_layout(layouts, fetched):
            numbers = _numbers(layout, words, own(host_values))
            found.append(
                FetchedCalls(layout, numbers, own(steps), own(serials), self._fresh(layout, numbers))
            )
            self.add_groups(found[-1], layout.groups, local)
            if found[-1].serials[-1] > self._label_serial and (labels := self._labels_of(found[-1], -1)):
                self.labels, self._label_serial = labels, found[-1].serials[-1]
            for place in layout.writes:
                self._note_writes(place, found[-1], words)
        return found

    def _fetch(self, tape: Tape) -> tuple[list[Call], Array]:
        """The calls that the device completed, and an array with the axes (replica, word) that ends with theirs."""
        if tape.array is None:
            return tape.calls, np.zeros((self.replicas.size, 0), np.uint32)
        try:
            return tape.calls, np.asarray(tape.array).reshape(self.replicas.size, -1)
        except RuntimeError as error:
            count, words = next(_readable_fallbacks(tape), (0, np.zeros(0, np.uint32)))
            if lost := [step for _, step, _, _ in tape.calls[count:]]:
                self.failures.append((lost[0], lost[-1], error))
            return tape.calls[:count], words.reshape(self.replicas.size, words.size // self.replicas.size)

    def add_groups(self, calls: FetchedCalls, groups: Iterable[KeyGroup], local: bool = False) -> None:
        for group in groups:
            self._fold_or_split(group, calls)
            if not group.reducer.batched:
                self.layouts |= dict.fromkeys(group.keys, calls.layout)
            if self.first_nonfinite and (local or any(s.kind == "host" for s, _ in group.fields.values())):
                self.local_keys.update(group.keys)

    def _fresh(self, layout: Layout, numbers: _Numbers) -> dict[str, Array]:
        fresh: dict[str, Array] = {}
        for group in layout.groups:
            if group.stamp is not None:
                stamps = numbers[group.stamp[0]][:, :, group.stamp[1]]
                earlier = np.concatenate([self.stamps.get(group.keys, ~stamps[:1]), stamps[:-1]])
                self.stamps[group.keys] = stamps[-1:].copy()
                if not (stamps != earlier).all():
                    fresh |= dict.fromkeys(group.keys, stamps != earlier)
        return fresh

    def _fold_or_split(self, group: KeyGroup, calls: FetchedCalls) -> None:
        """If the keys cannot be folded together, each is folded alone, so that a bad value costs only its key."""
        try:
            if group.reducer.ordered:
                self._set_aside(group, calls)
            else:
                self._add_group((group.reducer, group.keys), self._fold(group, calls))
        except BaseException as error:
            _reraise_ctrl_c(error)
            if len(group.keys) == 1:
                self._give_up(group.keys, group.reducer, error)
                return
            for index in range(len(group.keys)):
                self._fold_or_split(group.take([index]), calls)

    def _set_aside(self, group: KeyGroup, calls: FetchedCalls) -> None:
        """The calls that came between these may be of another layout, or on another tape."""
        self._note_nonfinite(group, ~np.isfinite(calls.peaks(group)), calls)
        self._unordered[group.reducer, group.keys].append((calls.serials, calls.each(group)))

    def merge_in_order(self) -> None:
        """Merge the states that were set aside. Call it when all calls up to the latest have been added."""
        if not self._unordered:
            return
        names = {*self._unordered, *(name for name in self._groups if name[0].ordered)}
        if len({key for _, keys in names for key in keys}) < sum(len(keys) for _, keys in names):
            self._split_up(names)
        unordered, self._unordered = self._unordered, defaultdict(list)
        for (reducer, keys), batches in unordered.items():
            calls = sorted(
                (serial, n, at) for n, (serials, _) in enumerate(batches) for at, serial in enumerate(serials)
            )
            try:
                for n, neighbours in itertools.groupby(calls, operator.itemgetter(1)):
                    states = batches[n][1].map(operator.itemgetter([at for _, _, at in neighbours]))
                    self._add_group((reducer, keys), _Folded(collapse(states)))
            except BaseException as error:
                _reraise_ctrl_c(error)
                self._give_up(keys, reducer, error)

    def _split_up(self, names: Iterable[tuple[Reducer, tuple[str, ...]]]) -> None:
        """Give each key of these groups a group of its own. One that is in two groups could not be kept in order."""
        for reducer, keys in [name for name in names if len(name[1]) > 1]:
            merged, waiting = (
                self._groups.pop((reducer, keys), None),
                self._unordered.pop((reducer, keys), []),
            )
            for index, key in enumerate(keys):
                if merged is not None:
                    self._add_group((reducer, (key,)), merged.take([index]))
                own = operator.itemgetter((slice(None), slice(None), [index]))
                self._unordered[reducer, (key,)] += [
                    (serials, states.map(own)) for serials, states in waiting
                ]

    def _give_up(self, keys: Iterable[str], reducer: Reducer, error: BaseException) -> None:
        for key in keys:
            self.problems[key] = (
                f"{key!r} is left out of its row: reducing it with {as_reduce(reducer)!r} gave {error!r}."
            )

    def _labels_of(self, calls: FetchedCalls, index: int) -> list[int] | None:
        """Each replica's step label in one of the calls."""
        if calls.layout.label is None:
            return None
        state = _each_call(calls.layout.label, {section: x[[index]] for section, x in calls.numbers.items()})
        labels = state.reducer.finish(state.map(lambda x: x[0, :, 0]).fields).tolist()
        if not all(abs(label) <= _LARGEST_LABEL for label in labels):
            self.problems["step"] = (
                f"The step label {labels[0]} is beyond 2**53, so its row does not show it."
            )
            return None
        return list(map(int, labels)) if state.counted.all() else None

    def _note_writes(self, place: WriteLayout, calls: FetchedCalls, words: Array) -> None:
        receipts = words[..., place.receipt]
        for at in np.flatnonzero(receipts[..., 0].any(1)).tolist():
            own, (times, numbers) = words[at, :, place.words], receipts[at].T
            labels = self._labels_of(calls, at)
            self.writes.append(
                CompiledWrite(
                    place, calls.steps[at], calls.serials[at], own, times, int(numbers.max()), labels
                )
            )

    def _add_group(self, name: tuple[Reducer, tuple[str, ...]], folded: _State) -> None:
        self._groups[name] = self._groups[name].merged(folded) if name in self._groups else folded

    def include(self, earlier: "Totals") -> None:
        """Merge in the totals of an earlier window."""
        later, self._groups, self.layouts = (
            self._groups,
            dict(earlier._groups),
            earlier.layouts | self.layouts,
        )
        for name, folded in later.items():
            self._add_group(name, folded)

    def _fold(self, group: KeyGroup, calls: FetchedCalls) -> _State:
        if (samples := _Samples.of(group, calls.numbers)) is not None:
            bad = ~np.isfinite(samples.values + samples.weights) & (samples.weights != 0)
            self._note_nonfinite(group, np.moveaxis(bad, -1, 0), calls)
            return samples
        if group.keys[0] not in calls.fresh and not group.reducer.latest_step_only:
            if (means := _PlainMeans.of(group, calls.numbers)) is not None:
                return means
            partial = _all_calls(group, calls.numbers)
            if not np.isfinite(partial.fields["peak"]).all():
                self._note_nonfinite(group, ~np.isfinite(calls.peaks(group)), calls)
            return _Folded(partial, None)
        each, step = calls.each(group), np.array(calls.steps)[:, None, None]
        self._note_nonfinite(group, ~np.isfinite(each.fields["peak"]), calls)
        if not group.reducer.latest_step_only:
            return _Folded(collapse(each), None)
        latest = np.where(each.counted, step, -1).max(0)
        return _Folded(collapse(each.only(step == latest)), latest)

    def _note_nonfinite(self, group: KeyGroup, bad: Array, calls: FetchedCalls) -> None:
        """`bad` has the axes (call, replica, key)."""
        if not bad.any():
            return
        calls.has_nonfinite, first_calls = True, bad.argmax(0)
        places = {key: place for place, key in enumerate(calls.layout.order)}
        for replica, index in np.argwhere(bad.any(axis=0)).tolist():
            key, at = group.keys[index], first_calls[replica, index]
            moment = Moment(calls.steps[at], calls.serials[at], places[key])
            self.first_nonfinite[key, replica] = min(moment, self.first_nonfinite.get((key, replica), moment))

    def reducers(self, known: set[str]) -> dict[str, Reducer]:
        """The reducer of each key that is not known yet."""
        groups = [(reducer, keys) for reducer, keys in self._groups if not known.issuperset(keys)]
        return {key: reducer for reducer, keys in groups for key in keys if key not in known}

    def cumulative_keys(self) -> dict[str, str]:
        """The keys whose rows hold a total since the run began, each with the name of its reducer."""
        return {key: reducer.name for reducer, keys in self._groups if reducer.cumulative for key in keys}

    def finish(self, seconds: float) -> list[Finished]:
        """Each replica's values. Rates are divided by `seconds`."""
        self.merge_in_order()
        finished = [Finished({}, {}) for _ in range(self.replicas.size)]
        with np.errstate(all="ignore"):
            for keys, state in self._disjoint_groups():
                self._finish(keys, state, seconds if state.reducer.per_second else None, finished)
        # A part of the window may have been folded, and would pass for all of it.
        for values, parts in finished if self.problems else ():
            for key in self.problems.keys() & values.keys():
                del values[key]
            for name in [name for name in parts if name[0] in self.problems]:
                del parts[name]
        return finished

    def values(self, seconds: float) -> list[dict[str, Value]]:
        """As `finish`, with each part of a dict under its plain key. That is for keys that no row is to show."""
        return [
            {column_key(join(*name)): x for name, x in parts.items()} | values
            for values, parts in self.finish(seconds)
        ]

    def _finish(
        self, keys: Sequence[str], state: _State, seconds: float | None, finished: list[Finished]
    ) -> None:
        try:
            if isinstance(state, _PlainMeans):
                for own, row in zip(finished, state.means().tolist(), strict=True):
                    own.values.update(zip(keys, row, strict=True))
            elif isinstance(state, _Samples):
                found, counted = state.reducer.of_values(state.values, state.weights), state.weights.any(-1)
                for own, row, kept in zip(
                    finished, found.tolist(), np.asarray(counted).tolist(), strict=True
                ):
                    own.values.update(itertools.compress(zip(keys, row, strict=True), kept))
            elif state.reducer.batched:
                _finish_batch(keys, state.partial, seconds, finished)
            else:
                _finish_each(keys, state.partial, seconds, finished)
        except BaseException as error:
            _reraise_ctrl_c(error)
            if len(keys) == 1:
                self._give_up(keys, state.reducer, error)
                return
            for index, key in enumerate(keys):
                self._finish([key], state.take([index]), seconds, finished)

    def _disjoint_groups(self) -> Iterator[tuple[Sequence[str], _State]]:
        """The groups, such that each key is in one. A key can start in several if the logged tree changes."""
        all_keys, groups = [keys for _, keys in self._groups], list(self._groups.values())
        if len(groups) < 2 or len(set().union(*all_keys)) == sum(map(len, all_keys)):
            yield from zip(all_keys, groups, strict=True)
            return
        places: dict[str, dict[int, int]] = defaultdict(dict)
        for group, keys in enumerate(all_keys):
            for index, key in enumerate(keys):
                places[key][group] = index
        keys_by_groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for key, place in places.items():
            keys_by_groups[tuple(place)].append(key)
        for shared, shared_keys in keys_by_groups.items():
            merged, *others = (groups[g].take([places[key][g] for key in shared_keys]) for g in shared)
            try:
                merged = functools.reduce(lambda a, b: a.merged(b), others, merged)
            except Exception as error:
                self._give_up(shared_keys, merged.reducer, error)
            else:
                yield shared_keys, merged


def _reraise_ctrl_c(error: BaseException) -> None:
    """A user's reducer may raise anything, even `SystemExit`. Only the main thread can have had a real Ctrl-C."""
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error


def _finish_batch(
    keys: Sequence[str], partial: Partial, seconds: float | None, finished: list[Finished]
) -> None:
    values = partial.reducer.finish(partial.map(lambda array: array.reshape(-1, *array.shape[2:])).fields)
    if isinstance(values, np.ndarray):
        values = (values if seconds is None else values / seconds).tolist()
    for replica, counted in enumerate(partial.counted.tolist()):
        own = values[replica * len(keys) : (replica + 1) * len(keys)]
        finished[replica].values.update(itertools.compress(zip(keys, own, strict=True), counted))


def _finish_each(
    keys: Sequence[str], partial: Partial, seconds: float | None, finished: list[Finished]
) -> None:
    fields = partial.for_finishing()
    for replica, index in np.argwhere(partial.counted):
        result = partial.reducer.finish({name: array[replica, index] for name, array in fields.items()})
        for name, x in (result if isinstance(result, Mapping) else {"": result}).items():
            finished[replica].parts[keys[index], str(name)] = float(x) / (seconds or 1)


def _by_layout(
    layouts: Sequence[Layout], words: Array
) -> Iterator[tuple[Layout, Callable[[Sequence[Any]], Sequence[Any]], Array]]:
    """Each layout, a function that picks its calls out of all, and their words with the axes (call, replica, word)."""
    replicas, length = words.shape
    if layouts.count(layouts[0]) == len(layouts):
        count, width = len(layouts), layouts[0].width
        yield (
            layouts[0],
            tuple,
            words[:, length - count * width :].reshape(replicas, count, width).swapaxes(0, 1),
        )
        return
    ends = np.cumsum([layout.width for layout in layouts], dtype=int)
    by_layout: dict[Layout, list[int]] = defaultdict(list)
    for index, layout in enumerate(layouts):
        by_layout[layout].append(index)
    for layout, indices in by_layout.items():
        at = length - ends[-1] + ends[indices, None] + np.arange(-layout.width, 0)
        yield layout, picker(indices), words[:, at].swapaxes(0, 1)


def _readable_fallbacks(tape: Tape) -> Iterator[tuple[int, Array]]:
    """After the device failed: the tape's earlier arrays that survived, latest first, and their number of calls."""
    for count, array in reversed(tape.fallbacks.items()):
        try:
            yield count, np.asarray(array)
        except RuntimeError:
            continue


def _numbers(layout: Layout, words: Array, host_values: Sequence[tuple[Any, ...]]) -> _Numbers:
    """From `words` with the axes (call, replica, word), and each call's host values."""
    numbers = {}
    for section, where in layout.sections.items():
        if section.kind == "constants":
            own = where[None]
        elif section.kind == "host":
            own = _host_numbers(host_values, where, section.dtype)[:, None]
        else:
            own = from_words(words[..., where], section.dtype)
        shape = *words.shape[:2], own.shape[-1]
        numbers[section] = own if own.shape == shape else np.broadcast_to(own, shape)
    return numbers


def _host_numbers(host_values: Sequence[tuple[Any, ...]], indices: list[int], dtype: np.dtype) -> Array:
    numbers = np.array(host_values, object)[:, indices]
    try:
        return numbers.astype(dtype)
    except OverflowError:  # Python's integers have no bounds. `_in_64_bits` sees to these, key by key.
        return numbers


def _fields(group: KeyGroup, numbers: _Numbers) -> Fields:
    # Device values come in 32 bits, and are folded in 64.
    with np.errstate(invalid="ignore"):
        return {
            name: _in_64_bits(name, numbers[section][:, :, at])
            for name, (section, at) in group.fields.items()
        }


def _as_floats(integers: Array) -> Array:
    return np.vectorize(as_float, otypes=[np.float64])(integers)


def _in_64_bits(name: str, array: Array) -> Array:
    if array.dtype == object:
        try:
            return array.astype(np.int64)
        except OverflowError:
            if array.shape[-1] > 1:  # The other keys stay exact.
                raise
            return _as_floats(array)
    if name in ("upper", "lower") or array.dtype.itemsize == 8:
        return array
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)


def _each_call(group: KeyGroup, numbers: _Numbers) -> Partial:
    """The group's state with the key axes (call, replica, key)."""
    fields = _fields(group, numbers)
    if group.raw:
        return measure_on_host(fields["value"], group.reducer, fields.get("weight"), keep=(0, 1, 2))
    return Partial(fields, group.reducer)


def _all_calls(group: KeyGroup, numbers: _Numbers) -> Partial:
    """The group's state with the key axes (replica, key)."""
    if not group.raw:
        return collapse(_each_call(group, numbers))
    section, at = group.fields["value"]
    is_plain = "weight" not in group.fields and section.dtype == np.float32
    if is_plain and (fields := group.reducer.measure_float32_steps(numbers[section])):
        return Partial(fields, group.reducer).map(lambda array: array.take(at, -1))
    fields = _fields(group, numbers)
    return measure_on_host(fields["value"], group.reducer, fields.get("weight"), keep=(1, 2))
