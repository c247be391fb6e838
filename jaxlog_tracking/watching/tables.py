"""The statistics of a model's arrays, in few kernels: small arrays are joined as the rows of tables."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.reducers.base import LARGE, Reducer
from jaxlog_tracking.reducers.moments import Norm
from jaxlog_tracking.reducers.numerics import in_device_memory, is_float, is_on_a_mesh, on_one_cpu
from jaxlog_tracking.reducers.one_step import joined, statistic
from jaxlog_tracking.reducers.power_sums import SHORT_ROW, Moments
from jaxlog_tracking.tree.log import reducers_in

Stats: TypeAlias = tuple[str | Reducer, ...]

# XLA would otherwise turn a slice of a concatenation into a further copy, and its sum into a kernel for each part.
_opaque: Any = jax.lax.optimization_barrier


class Measured(NamedTuple):
    """One statistic of one array, as the data and weight of a `Log`. A split is the first axis."""

    data: jax.Array
    weight: jax.Array | None = None


class _Table(NamedTuple):
    """Small arrays as one, with a row for each of their keys. `sources` has the number of each row's array."""

    rows: jax.Array
    sources: list[int]


class Tables:
    """Arrays, each with the axis of its split or `None`, sorted so that they can share kernels.

    Of the `stats`, it takes those that are finished in each step, and always the norm.
    """

    def __init__(self, arrays: Sequence[tuple[jax.Array, int | None]], stats: Stats) -> None:
        all_stats = reducers_in(tuple(dict.fromkeys(("norm", *stats))))
        self._reducers = tuple(stat.of_one_step for stat in all_stats if stat.over_steps)
        self._arrays = [in_device_memory(array) for array, _ in arrays]
        self._splits = [split for _, split in arrays]
        self._others: list[list[int]] = []  # arrays of one type that are in no table
        equals: dict[Hashable, list[int]] = defaultdict(list)
        for at, (array, split) in enumerate(zip(self._arrays, self._splits, strict=True)):
            equals[jax.typeof(array), split].append(at)
        sharing: dict[Hashable, list[list[int]]] = defaultdict(list)
        for kind, group in equals.items():
            first = self._arrays[group[0]]
            if len(arrays) == 1 or first.size >= LARGE:
                self._others.append(group)
                continue
            length = first.size // len(self._sources_of(group[:1]))
            if length <= SHORT_ROW and len(self._reducers) == 1:
                length = SHORT_ROW  # Zeros change no norm, so short rows can be padded to one length.
            # On a mesh, flattening the rows could move them between devices.
            sharing[kind if is_on_a_mesh(first) else (first.dtype, length)].append(group)
        # The tables of equal arrays, by the number of their first array.
        self._stacks = {group[0]: self._stack_of(group) for own in sharing.values() for group in own}
        self._tables = [_table_of([self._stacks[group[0]] for group in own]) for own in sharing.values()]

    def _stack_of(self, group: Sequence[int]) -> _Table:
        """The table of arrays that have one type and one split."""
        arrays, split = [self._arrays[at] for at in group], self._splits[group[0]]
        rows = jnp.stack(arrays) if split is None else jnp.moveaxis(jnp.concatenate(arrays, split), split, 0)
        return _Table(rows, self._sources_of(group))

    def _sources_of(self, group: Sequence[int]) -> list[int]:
        split = self._splits[group[0]]
        return [at for at in group for _ in range(1 if split is None else self._arrays[at].shape[split])]

    def statistics(self) -> dict[str, Measured]:
        """Each statistic, with a row for each array, or each index of its split."""
        found = [_rows_of(table.rows, self._reducers, 0) for table in self._tables]
        found += [rows for group in self._others for rows in self._rows_of_equals(group)]
        sources = [at for table in self._tables for at in table.sources]
        sources += [at for group in self._others for at in self._sources_of(group)]
        order = np.argsort(sources, kind="stable")
        return cast(dict[str, Measured], jax.tree.map(lambda *parts: take(joined(parts), order), *found))

    def _rows_of_equals(self, group: Sequence[int]) -> list[dict[str, Measured]]:
        """The statistics of large arrays of one type, with their rows in order."""
        arrays, split = [self._arrays[at] for at in group], self._splits[group[0]]
        rows_of = functools.partial(_rows_of, reducers=self._reducers, split=split)
        # Sums are quick to compile. Other statistics are worth a loop, which compiles them once.
        are_sums = all(isinstance(reducer, Moments) for reducer in self._reducers)
        # The rows of a split may be on different devices. Stacked, those of all arrays are gathered at once.
        may_be_sharded = split is not None and is_on_a_mesh(arrays[0])
        if len(arrays) == 1 or (are_sums and not may_be_sharded):
            return list(map(rows_of, arrays))

        def one_by_one(*arrays: jax.Array) -> Any:
            return jax.tree.map(lambda *parts: jnp.stack(parts), *map(rows_of, arrays))

        def in_a_loop(*arrays: jax.Array) -> Any:
            # Stacking the arrays would copy them all at once. This copies one at a time.
            branches = [lambda x=x: x for x in arrays]
            numbers = np.arange(len(arrays), dtype=np.int32)
            return jax.lax.map(lambda at: rows_of(jax.lax.switch(at, branches)), numbers)

        found = on_one_cpu(in_a_loop, one_by_one, *arrays)
        return [jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), found)]

    def inner_product(self, pairs: Sequence[tuple[int, int]], dtype: np.dtype) -> jax.Array:
        """The real part of the inner products of pairs of arrays, summed. Arrays are given by their numbers."""
        firsts = {at: first for first, stack in self._stacks.items() for at in stack.sources}
        by_stacks: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        for pair in pairs:
            by_stacks[tuple(firsts.get(at, at) for at in pair)].append(pair)

        def elements_of(numbers: Sequence[int]) -> jax.Array:
            """Those of equal arrays as a vector, from their stack if they follow each other there."""
            rows, sources = self._stacks[firsts[numbers[0]]]
            wanted, start = self._sources_of(numbers), sources.index(numbers[0])
            if len(numbers) == 1 or sources[start : start + len(wanted)] != wanted:
                return self._stack_of(numbers).rows.ravel()
            length = rows.size // len(rows)
            return cast(jax.Array, _opaque(rows.ravel())[start * length : (start + len(wanted)) * length])

        sums = []
        for own in by_stacks.values():
            sides = list(zip(*own, strict=True))
            # Large arrays are in no stack, and those on a mesh must not be flattened.
            if any(at not in firsts or is_on_a_mesh(self._arrays[at]) for at in own[0]):
                x, y = (jnp.stack([self._arrays[at] for at in numbers]) for numbers in sides)
                sums.append(_products(x, y, dtype).sum()[None])
            else:
                sums.append(_folded_products(*map(elements_of, sides), dtype))
        return jnp.sum(_opaque(jnp.concatenate(_opaque(sums))))


def _table_of(stacks: Sequence[_Table]) -> _Table:
    """One table with the rows of all, flattened and padded to one length."""
    if len(stacks) == 1:
        return stacks[0]
    flat = [jax.lax.collapse(stack.rows, 1) for stack in stacks]
    length = max(rows.shape[1] for rows in flat)
    sources = [at for stack in stacks for at in stack.sources]
    return _Table(jnp.concatenate([pad(rows, 1, length - rows.shape[1]) for rows in flat]), sources)


# Jitted so that layers of one shape share a trace.
@functools.partial(jax.jit, static_argnames=("reducers", "split"))
def _rows_of(x: jax.Array, reducers: tuple[Reducer, ...], split: int | None) -> dict[str, Measured]:
    """The statistics of an array, with one row, or one for each index of its split."""
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x = x if is_float(x) else x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)
    found = {each.name: statistic(x, each, () if split is None else (split,)) for each in reducers}
    found = {name: Measured(*own) if isinstance(own, tuple) else Measured(own) for name, own in found.items()}
    return jax.tree.map(lambda own: own[None], found) if split is None else found


def _products(x: jax.Array, y: jax.Array, dtype: np.dtype) -> jax.Array:
    # A CPU's `dot` is little faster than their sum, and loses two or three digits over a long one.
    common = np.promote_types(dtype, np.complex64) if jnp.iscomplexobj(x) or jnp.iscomplexobj(y) else dtype
    return (jnp.conj(x.astype(common)) * y.astype(common)).real


@functools.partial(jax.jit, static_argnames="dtype")
def _folded_products(x: jax.Array, y: jax.Array, dtype: np.dtype) -> jax.Array:
    """A shorter vector with the sum of the products. A CPU makes it in one pass, but copies slices to sum them."""
    # Only with slices of a vector are the indices so simple that it works on many elements at once.
    length = len(x) // math.gcd(len(x), 8)
    pieces = (slice(start, start + length) for start in range(0, len(x), length))
    return functools.reduce(operator.add, (_products(x[piece], y[piece], dtype) for piece in pieces))


@functools.partial(jax.jit, static_argnames=("stats", "split"))
def statistics_of(array: jax.Array, stats: Stats, split: int | None = None) -> dict[str, Measured]:
    """Those of one array. Compiled, so layers of one shape share a trace."""
    found = Tables([(array, split)], stats).statistics()
    return found if split is not None else jax.tree.map(operator.itemgetter(0), found)


@jax.jit
def norm_of_norms(norms: Sequence[jax.Array]) -> jax.Array:
    """The norm of all the arrays that have these norms."""
    norm: jax.Array = statistic(joined([norm.ravel() for norm in norms]), Norm())
    return norm


def norms_of_groups(norms: jax.Array, groups: Sequence[Sequence[int]]) -> jax.Array:
    """For each group of indices, the norm of the arrays that have those norms. The last of the `norms` must be 0."""
    # XLA sums over axes of up to 32 in one kernel, and over a longer one in three.
    rows = np.full((len(groups), max(map(len, groups)) // 32 + 1, 32), -1)
    for own, group in zip(rows, groups, strict=True):
        own.flat[: len(group)] = group
    return cast(jax.Array, statistic(take(norms, rows.ravel()).reshape(rows.shape), Norm(), (0,)))


def take(array: jax.Array, rows: np.ndarray) -> jax.Array:
    """`array[rows]`, which is many times quicker to trace without the handling of indices out of range."""
    rows = rows.astype(np.int32) % len(array)
    if len(rows) and (np.diff(rows) == 1).all():
        return jax.lax.slice_in_dim(array, int(rows[0]), int(rows[-1]) + 1)
    axes = jax.lax.GatherDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
    return jax.lax.gather(array, rows[:, None], axes, (1, *array.shape[1:]), mode="promise_in_bounds")


def pad(array: jax.Array, axis: int, count: int) -> jax.Array:
    """The array with so many zeros at the end of that axis."""
    widths = [(0, count * (at == axis), 0) for at in range(array.ndim)]
    return jax.lax.pad(array, np.zeros((), array.dtype), widths)
