"""From entries to one row of words and its `Layout`. This runs while tracing, once per compilation.

A key with one element per step travels raw, and the host does all of its arithmetic in float64. Larger
arrays are reduced where they lie, and only their partial state travels.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxlog_tracking.buffers.arrays import Array, is_float
from jaxlog_tracking.buffers.entries import Entry, HostArray, checked, for_device, host_array, shape_of
from jaxlog_tracking.buffers.layout import Block, Layout, Section
from jaxlog_tracking.buffers.partial import Partial, collapse, measure, measure_on_host
from jaxlog_tracking.buffers.replicas import for_each_replica
from jaxlog_tracking.buffers.rowbuilder import RowBuilder, stacked
from jaxlog_tracking.buffers.selection import Selection, check_key_count
from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.tree.keys import KeyClaims
from jaxlog_tracking.tree.log import reducers_in
from jaxlog_tracking.tree.sharding import with_automatic_sharding

# Small arrays of one shape are stacked and reduced together, which compiles far faster than one by one.
_SMALL = 2048

Columns: TypeAlias = list[tuple[int, str]]  # keys, each with its index on the key axis


def pack(
    entries: Sequence[Entry],
    label: Entry | None,
    selection: Selection,
    replicas: int | None = None,
    fused: bool = False,
) -> tuple[Layout, jax.Array | None]:
    """The layout and its row, which has a leading axis of replicas if there are any.

    `fused` says that the values are computed in the same program.
    """

    def pack_one(entries: Sequence[Entry]) -> tuple[Layout, jax.Array | None]:
        packer = _Packer(selection, fused)
        for entry in entries if label is None else entries[:-1]:
            packer.add(entry)
        if label is not None:
            packer.add_label(entries[-1])
        return packer.finish()

    entries = entries if label is None else [*entries, label]
    operands = [(entry.value, entry.weight) for entry in entries]
    on_device = [leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.Array)]

    def pack_all(arrays: list[jax.Array]) -> tuple[Layout, jax.Array | None]:
        given = iter(arrays)
        pairs = jax.tree.map(lambda leaf: next(given) if isinstance(leaf, jax.Array) else leaf, operands)
        rebuilt = [replace(e, value=value, weight=w) for e, (value, w) in zip(entries, pairs, strict=True)]
        return pack_one(rebuilt) if replicas is None else for_each_replica(pack_one, rebuilt, replicas)

    return with_automatic_sharding(pack_all, on_device)


def _as_operand(value: Any) -> Any:
    return (
        HostArray(host_array(value)[None])
        if isinstance(value, int | float | np.ndarray | np.generic)
        else value
    )


class _Packer:
    def __init__(self, selection: Selection, fused: bool) -> None:
        self._selection = selection
        self._row = RowBuilder()
        self._fused = self._row.computes = fused
        self._claims = KeyClaims()
        self._layout = Layout()
        self._blocks: dict[Hashable, list[Block]] = defaultdict(list)
        self._batches: dict[Hashable, list[tuple[Entry, str, Columns]]] = defaultdict(list)

    def add(self, entry: Entry) -> None:
        entry = checked(entry)
        entry = replace(entry, value=_as_operand(entry.value), weight=_as_operand(entry.weight))
        for reducer in reducers_in(entry.reduce):
            if isinstance(entry.value, dict):
                self._add_partial(entry, entry.value[reducer])
                continue
            size = None if entry.split is None else entry.value.shape[entry.split]
            columns = self._claim(entry, reducer, size)
            if not columns:
                continue
            if math.prod(entry.value.shape) == (size or 1):
                self._keep(self._raw_block(entry, reducer, columns))
            else:
                self._add_array(entry, reducer, columns)

    def add_label(self, entry: Entry) -> None:
        columns, value = [(0, entry.key)], _as_operand(checked(entry).value)
        if isinstance(value, dict):
            exact = [partial for partial in value.values() if _holds_integer(partial)]
            if exact and entry.split is None:
                self._layout.label = self._partial_block(collapse(exact[0], len(exact[0].shape)), columns)
                return
            found = "has been reduced to a float; record it as an integer with reduce='max'"
        elif is_float(value) or value.dtype == bool or value.shape:
            found = (
                f"has dtype {value.dtype} and shape {value.shape}; pass one integer, such as step.astype(int)"
            )
        else:
            self._layout.label = self._raw_block(replace(entry, value=value, weight=None), "last", columns)
            return
        raise JaxLogTypeError(f"{entry.key!r} cannot label rows: it {found}.")

    def _claim(self, entry: Entry, reducer: str, size: int | None) -> Columns:
        columns = []
        for index, key in self._selection.columns(entry.key, entry.reduce, reducer, size):
            self._claims.claim(key, entry.path)
            check_key_count(len(self._claims.paths), entry.key)
            self._layout.reducers[key] = reducer
            columns.append((index, key))
        return columns

    def _add_partial(self, entry: Entry, partial: Partial) -> None:
        size = None if entry.split is None else partial.shape[-1]
        if columns := self._claim(entry, partial.reducer, size):
            # Summaries that `vmap` or `scan` has stacked have axes in front.
            self._keep(
                self._partial_block(collapse(partial, len(partial.shape) - (size is not None)), columns)
            )

    def _add_array(self, entry: Entry, reducer: str, columns: Columns) -> None:
        value, weight = entry.value, entry.weight
        keep = () if entry.split is None else (entry.split,)
        if not isinstance(value, jax.Array) and not isinstance(weight, jax.Array):
            self._keep(self._partial_block(_measure_host_array(value, weight, reducer, keep), columns))
            return
        value, weight = (
            for_device(x.data[0], entry.key) if isinstance(x, HostArray) else x for x in (value, weight)
        )
        if value.size <= _SMALL and not keep:
            kind = reducer, value.shape, value.dtype, shape_of(weight), getattr(weight, "dtype", "none")
            self._batches[kind].append((replace(entry, value=value, weight=weight), reducer, columns))
        else:
            self._keep(self._partial_block(measure(value, reducer, weight, keep), columns))

    def _add_batch(self, batch: list[tuple[Entry, str, Columns]]) -> None:
        first, reducer, columns = batch[0]
        if len(batch) == 1:
            partial = measure(first.value, reducer, first.weight)
        else:
            values = stacked([entry.value for entry, _, _ in batch], self._fused)
            weights = None
            if first.weight is not None:
                weights = stacked([entry.weight for entry, _, _ in batch], self._fused)
                weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
            partial = measure(values, reducer, weights, keep=(0,))
            columns = [(index, key) for index, (_, _, [(_, key)]) in enumerate(batch)]
        self._keep(self._partial_block(partial, columns))

    def _raw_block(self, entry: Entry, reducer: str, columns: Columns) -> Block:
        indices = [index for index, _ in columns]
        placed = {}
        for name, operand in (("value", entry.value), ("weight", entry.weight)):
            if operand is not None:
                section, positions = self._row.place(operand)
                placed[name] = (
                    section,
                    positions.reshape(-1)[indices if positions.size > 1 else [0] * len(indices)],
                )
        return Block(reducer, tuple(key for _, key in columns), True, placed)

    def _partial_block(self, partial: Partial, columns: Columns) -> Block:
        self._row.computes = True
        indices = [index for index, _ in columns]
        placed = {}
        for name, array in partial.fields.items():
            section, positions = self._row.place(array)
            placed[name] = section, positions[indices] if partial.shape else positions[None]
        return Block(partial.reducer, tuple(key for _, key in columns), False, placed)

    def _keep(self, block: Block) -> None:
        sections = tuple((name, section) for name, (section, _) in sorted(block.columns.items()))
        self._blocks[block.reducer, block.raw, sections].append(block)

    def finish(self) -> tuple[Layout, jax.Array | None]:
        for batch in self._batches.values():
            self._add_batch(batch)
        layout = self._layout
        layout.blocks = [_joined(blocks) for blocks in self._blocks.values()]
        layout.paths = self._claims.paths
        layout.sections, row = self._row.finish()
        layout.width = 0 if row is None else row.size
        return layout, row


def _holds_integer(partial: Partial) -> bool:
    return any(name in ("upper", partial.reducer) and not is_float(x) for name, x in partial.fields.items())


def _measure_host_array(
    value: HostArray, weight: HostArray | None, reducer: str, keep: tuple[int, ...]
) -> Partial:
    data, weights = value.data, None
    if weight is not None:
        data, weights = np.broadcast_arrays(
            data, weight.data.reshape(-1, *(weight.shape or [1] * len(value.shape)))
        )
    return measure_on_host(data, reducer, weights, (0, *(axis + 1 for axis in keep))).map(HostArray)


def _joined(blocks: list[Block]) -> Block:
    columns: dict[str, tuple[Section, Array]] = {
        name: (section, np.concatenate([block.columns[name][1] for block in blocks]))
        for name, (section, _) in blocks[0].columns.items()
    }
    return replace(blocks[0], keys=tuple(key for block in blocks for key in block.keys), columns=columns)
