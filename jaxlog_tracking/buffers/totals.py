"""The host's side of a window: fetches tapes, and folds their rows in float64, many keys at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlog_tracking.buffers.arrays import Array
from jaxlog_tracking.buffers.layout import Block, Layout, Tables
from jaxlog_tracking.buffers.partial import REDUCERS, Partial, collapse, merge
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
        ends = np.cumsum([call.layout.width for call in calls], dtype=int)
        local = lane.array is None or getattr(lane.array, "is_fully_addressable", False)
        by_layout: dict[Layout, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            by_layout[call.layout].append(index)
        for layout, indices in by_layout.items():
            used = words[:, words.shape[1] - ends[-1] :]
            if len(by_layout) > 1:
                used = used[:, (ends[indices, None] + np.arange(-layout.width, 0)).ravel()]
            rows = used.reshape(self._replicas, len(indices), layout.width).swapaxes(0, 1)
            self._add_rows(layout, rows, [calls[index] for index in indices], local)

    def _fetch(self, lane: Lane) -> tuple[list[Call], Array]:
        """The calls that the device completed, and a tape that ends with their rows."""
        if lane.array is None:
            return lane.calls, np.zeros((self._replicas, 0), np.uint32)
        try:
            return lane.calls, np.asarray(lane.array).reshape(self._replicas, -1)
        except RuntimeError as error:
            if lane.tape is not None:
                lane.tape.latest = None
            count, words = next(_readable_fallbacks(lane.calls), (0, np.zeros(0, np.uint32)))
            self.failures += [(call.step, error) for call in lane.calls[count : count + 1]]
            return lane.calls[:count], words.reshape(self._replicas, words.size // self._replicas)

    def _add_rows(self, layout: Layout, rows: Array, calls: list[Call], local: bool) -> None:
        tables = layout.tables(rows, [call.host_values for call in calls])
        steps = np.array([call.step for call in calls])[:, None, None]
        for block in layout.blocks:
            self._add_group((block.reducer, block.keys), self._fold(block, tables, steps))
            from_host = any(section.source == "host" for section, _ in block.columns.values())
            if self.first_nonfinite and (local or from_host):
                self.local_keys.update(block.keys)
        if layout.label is not None and calls[-1].serial > self._label_serial:
            state = layout.label.each_call({section: table[-1:] for section, table in tables.items()})
            if state.counted.all():
                labels = REDUCERS[state.reducer].finish(state.map(lambda x: x[0, :, 0]).fields, 1)
                self.labels, self._label_serial = np.array(labels).astype(np.int64).tolist(), calls[-1].serial

    def _add_group(self, name: tuple[str, tuple[str, ...]], folded: _Folded) -> None:
        self._groups[name] = self._groups[name].merged(folded) if name in self._groups else folded

    def include(self, earlier: "Totals") -> None:
        for name, folded in earlier._groups.items():
            self._add_group(name, folded)

    def _fold(self, block: Block, tables: Tables, steps: Array) -> _Folded:
        if block.reducer == "last":
            each = block.each_call(tables)
            latest = np.where(each.counted, steps, -1).max(0)
            self._note_nonfinite(block, each, steps)
            return _Folded(collapse(each.only(steps == latest)), latest)
        partial = block.all_calls(tables)
        if not np.isfinite(partial.fields["peak"]).all():
            self._note_nonfinite(block, block.each_call(tables), steps)
        return _Folded(partial, None)

    def _note_nonfinite(self, block: Block, each: Partial, steps: Array) -> None:
        bad = ~np.isfinite(each.fields["peak"]).all(axis=1)
        for index in np.flatnonzero(bad.any(axis=0)):
            key, step = block.keys[index], int(steps[bad[:, index]].min())
            self.first_nonfinite[key] = min(step, self.first_nonfinite.get(key, step))

    def reducers(self) -> dict[str, str]:
        return {key: reducer for reducer, keys in self._groups for key in keys}

    def values(self, seconds: float) -> list[dict[str, Value]]:
        """For each replica, the value of every key that had weight."""
        values: list[dict[str, Value]] = [{} for _ in range(self._replicas)]
        for keys, partial in self._disjoint_groups():
            flat = partial.map(lambda array: array.reshape(-1, *array.shape[2:]))
            with np.errstate(all="ignore"):
                finished = REDUCERS[partial.reducer].finish(flat.fields, seconds)
            for replica, counted in enumerate(partial.counted.tolist()):
                own = finished[replica * len(keys) : (replica + 1) * len(keys)]
                values[replica].update(
                    (key, value) for key, value, keep in zip(keys, own, counted, strict=True) if keep
                )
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


def _readable_fallbacks(calls: list[Call]) -> Iterator[tuple[int, Array]]:
    for count in range(len(calls), 0, -1):
        if calls[count - 1].fallback is not None:
            try:
                yield count, np.asarray(calls[count - 1].fallback)
            except RuntimeError:
                continue
