"""The host's side of a window: fetches tapes, and folds their rows in float64, many keys at a time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlog_tracking.buffers.arrays import Array
from jaxlog_tracking.buffers.layout import Block, Layout, Tables
from jaxlog_tracking.buffers.partial import REDUCERS, Partial, collapse, merge
from jaxlog_tracking.buffers.picker import picker
from jaxlog_tracking.buffers.window import Call, Lane
from jaxlog_tracking.rows import Value


class _Folded(NamedTuple):
    partial: Partial  # with the key axes (replica, key)
    latest: Array | None  # for "last": the step that each state is from

    def merged(self, other: "_Folded") -> "_Folded":
        if self.latest is None or other.latest is None:
            return _Folded(merge(self.partial, other.partial), None)
        latest = np.maximum(self.latest, other.latest)
        kept = (folded.partial.only(folded.latest == latest) for folded in (self, other))
        return _Folded(merge(*kept), latest)

    def take(self, indices: Sequence[int]) -> "_Folded":
        latest = None if self.latest is None else self.latest[:, indices]
        return _Folded(self.partial.map(lambda array: array[:, indices]), latest)


class Totals:
    def __init__(self, replicas: int | None) -> None:
        self._replicas = replicas or 1
        self._groups: dict[tuple[str, tuple[str, ...]], _Folded] = {}
        self._label_serial = 0
        self.labels: list[int] | None = None  # each replica's label in the latest call that had one
        self.first_nonfinite: dict[str, int] = {}  # the step in which each key went bad
        self.local_keys: set[str] = set()  # covers those of them whose values other processes do not see
        self.failures: list[tuple[int, BaseException]] = []  # from which step on a tape was lost, and why

    def add(self, lane: Lane) -> None:
        """Waits for the lane's tape, and folds its rows."""
        calls, words = self._fetch(lane)
        if not calls:
            return
        local = lane.array is None or getattr(lane.array, "is_fully_addressable", False)
        layouts, steps, serials, host_values, _ = zip(*calls, strict=True)
        for layout, own, rows in _rows_by_layout(layouts, words):
            self._add_rows(layout, rows, own(steps), own(host_values), local)
            self._note_label(layout, rows[-1:], own(host_values)[-1], own(serials)[-1])

    def _fetch(self, lane: Lane) -> tuple[list[Call], Array]:
        """The calls that the device completed, and a tape that ends with their rows."""
        if lane.array is None:
            return lane.calls, np.zeros((self._replicas, 0), np.uint32)
        try:
            return lane.calls, np.asarray(lane.array).reshape(self._replicas, -1)
        except RuntimeError as error:
            if lane.tape is not None:
                lane.tape.spare = None
            count, words = next(_readable_fallbacks(lane.calls), (0, np.zeros(0, np.uint32)))
            self.failures += [(step, error) for _, step, *_ in lane.calls[count : count + 1]]
            return lane.calls[:count], words.reshape(self._replicas, words.size // self._replicas)

    def _add_rows(
        self, layout: Layout, rows: Array, steps: Sequence[int], host_values: Sequence[Any], local: bool
    ) -> None:
        tables = layout.tables(rows, host_values)
        for block in layout.blocks:
            self._add_group((block.reducer, block.keys), self._fold(block, tables, steps))
            if self.first_nonfinite and (local or any(s.source == "host" for s, _ in block.columns.values())):
                self.local_keys.update(block.keys)

    def _note_label(self, layout: Layout, row: Array, host_values: tuple[Any, ...], serial: int) -> None:
        if layout.label is not None and serial > self._label_serial:
            state = layout.label.each_call(layout.tables(row, [host_values]))
            if state.counted.all():
                labels = REDUCERS[state.reducer].finish(state.map(lambda x: x[0, :, 0]).fields, 1)
                self.labels, self._label_serial = np.array(labels).astype(np.int64).tolist(), serial

    def _add_group(self, name: tuple[str, tuple[str, ...]], folded: _Folded) -> None:
        self._groups[name] = self._groups[name].merged(folded) if name in self._groups else folded

    def include(self, earlier: "Totals") -> None:
        for name, folded in earlier._groups.items():
            self._add_group(name, folded)

    def _fold(self, block: Block, tables: Tables, steps: Sequence[int]) -> _Folded:
        if block.reducer == "last":
            each, step = block.each_call(tables), np.array(steps)[:, None, None]
            latest = np.where(each.counted, step, -1).max(0)
            self._note_nonfinite(block, each, steps)
            return _Folded(collapse(each.only(step == latest)), latest)
        partial = block.all_calls(tables)
        if not np.isfinite(partial.fields["peak"]).all():
            self._note_nonfinite(block, block.each_call(tables), steps)
        return _Folded(partial, None)

    def _note_nonfinite(self, block: Block, each: Partial, steps: Sequence[int]) -> None:
        bad = ~np.isfinite(each.fields["peak"]).all(axis=1)
        for index in np.flatnonzero(bad.any(axis=0)):
            key, step = block.keys[index], int(np.array(steps)[bad[:, index]].min())
            self.first_nonfinite[key] = min(step, self.first_nonfinite.get(key, step))

    def reducers(self, known: set[str], prefix: str = "") -> dict[str, str]:
        """Of the keys that, with the prefix, are not known yet."""
        groups = [(reducer, keys) for reducer, keys in self._groups if prefix or not known.issuperset(keys)]
        return {
            prefix + key: reducer for reducer, keys in groups for key in keys if prefix + key not in known
        }

    def values(self, seconds: float) -> list[dict[str, Value]]:
        """For each replica, the value of every key that had weight."""
        values: list[dict[str, Value]] = [{} for _ in range(self._replicas)]
        for keys, partial in self._disjoint_groups():
            flat = partial.map(lambda array: array.reshape(-1, *array.shape[2:]))
            with np.errstate(all="ignore"):
                finished = REDUCERS[partial.reducer].finish(flat.fields, seconds)
            for replica, counted in enumerate(partial.counted.tolist()):
                own = finished[replica * len(keys) : (replica + 1) * len(keys)]
                values[replica].update(itertools.compress(zip(keys, own, strict=True), counted))
        return values

    def _disjoint_groups(self) -> Iterator[tuple[Sequence[str], Partial]]:
        """The groups, with those keys merged that came in more than one."""
        all_keys, groups = [keys for _, keys in self._groups], list(self._groups.values())
        if len(groups) < 2 or len(set().union(*all_keys)) == sum(map(len, all_keys)):
            yield from zip(all_keys, (group.partial for group in groups), strict=True)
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
            for other in others:
                merged = merged.merged(other)
            yield shared_keys, merged.partial


def _rows_by_layout(
    layouts: Sequence[Layout], words: Array
) -> Iterator[tuple[Layout, Callable[[Sequence[Any]], Sequence[Any]], Array]]:
    """Each layout, what picks its calls, and their rows with the axes (call, replica, word)."""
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


def _readable_fallbacks(calls: list[Call]) -> Iterator[tuple[int, Array]]:
    for count, (*_, fallback) in reversed(list(enumerate(calls, 1))):
        if fallback is not None:
            try:
                yield count, np.asarray(fallback)
            except RuntimeError:
                continue
