"""From marked values to `Words`: one uint32 vector, and the `Layout` that says what each word means.

Each array that enters or leaves a compiled call costs microseconds, so a step's values all travel in one. A
key with one element per step travels raw, and the host does its arithmetic in float64. Larger arrays are
reduced where they lie, and only their partial state travels. This code runs once per compilation.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlog_tracking.buffers.select import (
    HostArray,
    HostNumber,
    Marked,
    Selection,
    as_jax_array,
    check_key_count,
    check_real,
    check_site_count,
    checked,
    for_device,
    host_array,
    marked_values,
    shape_of,
)
from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.order import Turn, in_computed_order
from jaxlog_tracking.reducers.base import Partial, Reducer, collapse, measure, measure_on_host
from jaxlog_tracking.reducers.moments import Last
from jaxlog_tracking.reducers.numerics import Array, is_float, to_words, widened, with_automatic_sharding
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tree.keys import ROOT_KEY, KeyClaims, column_key, storable
from jaxlog_tracking.tree.log import LogBundle, PyTree, WordsOfKeys, as_reduce, reducers_in
from jaxlog_tracking.tree.walk import flatten, survey

# Small arrays of one shape are stacked and reduced together, which compiles far faster than one by one.
_SMALL = 2048

# XLA's compile time grows much faster than the number of operands in one fused operation.
_CHUNK = 64
# Selecting reads each array once for every array in its chunk.
_CHUNK_OF_ARRAYS = 16
_MOST_TO_SELECT = 256

_Keys: TypeAlias = list[tuple[int, str]]  # keys, each with its index on the key axis


class Section(NamedTuple):
    """Numbers of one dtype and kind. Only `scalars` and `arrays` take up words; the others stay on the host."""

    kind: Literal["scalars", "arrays", "host", "constants"]
    dtype: np.dtype


@dataclass(frozen=True)
class KeyGroup:
    """Keys of one reducer that the host folds together.

    `fields` gives a section and each key's positions in it: for `value` and perhaps `weight` if the group is
    `raw`, and otherwise for each field of a `Partial`.
    """

    reducer: Reducer
    keys: tuple[str, ...]
    raw: bool
    fields: Mapping[str, tuple[Section, Array]]
    stamp: tuple[Section, Array] | None = None  # a number that stays the same if the values are stale

    def take(self, indices: list[int]) -> "KeyGroup":
        fields = {name: (section, at[indices]) for name, (section, at) in self.fields.items()}
        return replace(self, keys=tuple(self.keys[index] for index in indices), fields=fields)


@jax.tree_util.register_static
@dataclass(eq=False)
class Layout:
    """What each of a call's words means. It is a static pytree, so a compiled function can return it."""

    width: int = 0
    groups: list[KeyGroup] = field(default_factory=list)
    label: KeyGroup | None = None
    order: tuple[str, ...] = ()  # all keys, in the order in which the program computed them
    writes: list["WriteLayout"] = field(default_factory=list)
    reducers: dict[str, Reducer] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    renamed_from: dict[str, str] = field(default_factory=dict)
    # Each key without what a split or a reducer adds.
    value_keys: dict[str, str] = field(default_factory=dict)
    turns: dict[str, Turn] = field(default_factory=dict)
    # For each section: its slice of the words, its indices among the host values, or its constants.
    sections: dict[Section, Any] = field(default_factory=dict)
    admitted_by: object = None  # the latest `KeyBook` to have checked its keys


class WriteLayout(NamedTuple):
    """Where a step's words hold the values of a `tracker.write` inside it, which make a row of their own."""

    layout: Layout
    words: slice
    stamp: slice  # two words: how often it ran in the step, and the number of its tracker
    replica: int | None
    has_bare_values: bool


class Words(NamedTuple):
    """One call's values. `array` has a leading axis of replicas if there are any, and is `None` if it is empty."""

    layout: Layout
    array: jax.Array | None


def pack(
    values: Sequence[Marked],
    label: Marked | None,
    selection: Selection,
    replicas: Replicas = NO_REPLICAS,
    fused: bool = False,
) -> Words:
    """Pack the values and the step label. `fused` says that they are computed in the same program."""

    def pack_one(values: Sequence[Marked]) -> Words:
        builder = _LayoutBuilder(selection, fused)
        for marked in values if label is None else values[:-1]:
            builder.add(marked)
        if label is not None:
            builder.add_label(values[-1])
        return builder.finish()

    values = values if label is None else [*values, label]
    operands = [(marked.value, marked.weight, marked.stamp) for marked in values]

    def pack_all(arrays: list[jax.Array]) -> Words:
        given = iter(arrays)
        traced = jax.tree.map(lambda leaf: next(given) if isinstance(leaf, jax.Array) else leaf, operands)
        rebuilt = _with_operands(values, traced)
        return _for_each_replica(pack_one, rebuilt, replicas) if replicas else pack_one(rebuilt)

    return with_automatic_sharding(
        pack_all, [x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array)]
    )


def pack_logs(tree: PyTree) -> LogBundle:
    """Inside your own `jax.jit`: one array that stands for all the `Log` nodes in `tree`, also those from `collect`.

    Each array that leaves a compiled function costs microseconds, and again when it is logged. `tracker.log` takes
    the result in the place of the logs, anywhere in a tree, and makes the same rows. With `replicas`, call this
    under the `vmap` over them. Python numbers become arrays, as all results of `jax.jit` do.

    Examples:
        >>> import jax
        >>> from jaxlog_tracking import JaxLogTracker, Log, pack_logs
        >>> step = jax.jit(lambda x: pack_logs({"x": Log(x), "square": Log(x * x, "max")}))
        >>> with JaxLogTracker(name="packed") as tracker:
        ...     tracker.log({"train": step(3.0)})
        >>> tracker.latest["train/square"]
        9.0
    """
    tree, leaves, _ = flatten(tree)
    found = survey(tree)
    if not found.has_log:
        raise JaxLogTypeError(
            f"There is no Log in this {type(tree).__name__} to pack. Wrap the values: Log(tree)."
        )
    check_site_count(found.logged)
    values = [
        marked
        if isinstance(marked.value, dict)
        else replace(
            marked,
            value=as_jax_array(marked.value, marked.key),
            weight=None if marked.weight is None else as_jax_array(marked.weight, marked.key),
        )
        for marked in map(checked, marked_values(found.logged, leaves))
    ]
    layout, words = pack(values, None, Selection(), fused=True)
    # A value at the root gets its key from the bundle's own place.
    at_root = any(site.key == ROOT_KEY and not site.depth for site in found.logged)

    def key_parts(key: str) -> tuple[str, str]:
        name = layout.value_keys[key]
        suffix = "" if key == column_key(name) else key.removeprefix(storable(name))
        return "" if at_root and name == ROOT_KEY else name, suffix

    def describe(group: KeyGroup) -> WordsOfKeys:
        placed = {**group.fields, **({"stamp": group.stamp} if group.stamp else {})}
        fields = tuple(
            (
                name,
                section.dtype.name,
                at.shape,
                (layout.sections[section].start, layout.sections[section].stop),
                tuple(at.ravel().tolist()),
            )
            for name, (section, at) in placed.items()
        )
        keys, turns = tuple(map(key_parts, group.keys)), tuple(layout.turns[key] for key in group.keys)
        return WordsOfKeys(as_reduce(group.reducer), keys, group.raw, layout.width, fields, turns)

    return LogBundle(words, tuple(map(describe, layout.groups)))


def _with_operands(values: Sequence[Marked], operands: Sequence[tuple[Any, ...]]) -> list[Marked]:
    return [
        replace(marked, value=x, weight=w, stamp=stamp)
        for marked, (x, w, stamp) in zip(values, operands, strict=True)
    ]


class _LayoutBuilder:
    """Takes marked values one by one, finds room for each among the words, and notes that in a layout."""

    def __init__(self, selection: Selection, fused: bool) -> None:
        self._selection, self._fused = selection, fused
        self._computes = fused  # whether some scalars are results, and not arguments, of the program
        self._claims = KeyClaims()
        self._layout = Layout()
        self._groups: dict[Hashable, list[KeyGroup]] = defaultdict(list)
        self._batches: dict[Hashable, list[tuple[Marked, Reducer, _Keys]]] = defaultdict(list)
        self._items: dict[Section, list[Any]] = defaultdict(list)
        self._sizes: dict[Section, int] = defaultdict(int)
        self._placed: dict[int, tuple[object, Section, Array]] = {}

    def add(self, marked: Marked) -> None:
        marked = checked(marked)
        marked = replace(marked, value=_as_operand(marked.value), weight=_as_operand(marked.weight))
        states: dict[Reducer, Partial] = {}  # Reducers that share one then share its words.
        for reducer in reducers_in(marked.reduce):
            reduced = marked.value[reducer.state.name] if isinstance(marked.value, dict) else None
            if reduced is not None:
                reducer = reduced.finished_by(reducer).reducer
            size = (
                None
                if marked.split is None
                else (reduced or marked.value).shape[-1 if reduced else marked.split]
            )
            if not (keys := self._claim(marked, reducer, size)):
                continue
            if reduced is None and reducer.batched and math.prod(marked.value.shape) == (size or 1):
                self._keep(self._raw_group(marked, reducer, keys), marked)
            elif reduced is None and self._joins_a_batch(marked, reducer):
                value, weight = _device_operands(marked)
                kind = reducer, value.shape, value.dtype, shape_of(weight), getattr(weight, "dtype", "none")
                self._batches[kind].append((replace(marked, value=value, weight=weight), reducer, keys))
            else:
                if reducer.state not in states:
                    # Summaries that `vmap` or `scan` has stacked have axes in front.
                    stacked = reduced and collapse(reduced, len(reduced.shape) - (size is not None))
                    states[reducer.state] = stacked or _measured(marked, reducer.state)
                self._keep(self._partial_group(states[reducer.state].finished_by(reducer), keys), marked)

    @staticmethod
    def _joins_a_batch(marked: Marked, reducer: Reducer) -> bool:
        shares_state = sum(each.state == reducer.state for each in reducers_in(marked.reduce)) > 1
        return (
            marked.needs_device
            and marked.split is None
            and math.prod(marked.value.shape) <= _SMALL
            and not shares_state
        )

    def add_label(self, marked: Marked) -> None:
        keys, value = [(0, marked.key)], _as_operand(checked(marked).value)
        if isinstance(value, dict):
            exact = [partial for partial in value.values() if partial.reducer.keeps_integers(partial.fields)]
            if exact and marked.split is None:
                self._layout.label = self._partial_group(collapse(exact[0], len(exact[0].shape)), keys)
                return
            found = "has been reduced to a float; record it as an integer with reduce='max'"
        elif is_float(value) or value.dtype == bool or value.shape:
            found = (
                f"has dtype {value.dtype} and shape {value.shape}; pass one integer, such as step.astype(int)"
            )
        else:
            self._layout.label = self._raw_group(replace(marked, value=value, weight=None), Last(), keys)
            return
        raise JaxLogTypeError(f"{marked.key!r} cannot label rows: it {found}.")

    def _claim(self, marked: Marked, reducer: Reducer, size: int | None) -> _Keys:
        found: Iterable[tuple[int, str, str, str, Turn]]
        if marked.parts:
            found = [
                (site.part or 0, column_key(site.key), site.path, site.value_key or site.key, site.turn)
                for site in marked.parts
            ]
        else:
            columns = self._selection.columns(marked.key, marked.reduce, reducer, size)
            found = ((index, key, marked.path, marked.key, marked.turn) for index, key in columns)
        keys = []
        for index, source, path, value_key, turn in found:
            key = self._selection.renamed(source)
            self._layout.value_keys[key], self._layout.renamed_from[key] = value_key, source
            self._claims.claim(key, path)
            check_key_count(len(self._claims.paths), marked.key)
            self._layout.reducers[key], self._layout.turns[key] = reducer, turn
            keys.append((index, key))
        return keys

    def _add_batch(self, batch: list[tuple[Marked, Reducer, _Keys]]) -> None:
        first, reducer, keys = batch[0]
        if len(batch) == 1:
            partial = measure(first.value, reducer, first.weight)
        else:
            values = stack_arrays([marked.value for marked, _, _ in batch], self._fused)
            weights = None
            if first.weight is not None:
                weights = stack_arrays([marked.weight for marked, _, _ in batch], self._fused)
                weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
            partial = measure(values, reducer, weights, keep=(0,))
            keys = [(index, key) for index, (_, _, [(_, key)]) in enumerate(batch)]
        self._keep(self._partial_group(partial, keys))

    def _raw_group(self, marked: Marked, reducer: Reducer, keys: _Keys) -> KeyGroup:
        indices = [index for index, _ in keys]
        placed = {}
        for name, operand in (("value", marked.value), ("weight", marked.weight)):
            if operand is not None:
                section, positions = self._place(operand)
                placed[name] = (
                    section,
                    positions.reshape(-1)[indices if positions.size > 1 else [0] * len(indices)],
                )
        return KeyGroup(reducer, tuple(key for _, key in keys), True, placed)

    def _partial_group(self, partial: Partial, keys: _Keys) -> KeyGroup:
        self._computes = True
        partial.reducer.prepare()
        indices = [index for index, _ in keys]
        placed = {}
        for name, array in partial.fields.items():
            section, positions = self._place(array)
            placed[name] = section, positions[indices] if partial.shape else positions[None]
        return KeyGroup(partial.reducer, tuple(key for _, key in keys), False, placed)

    def _keep(self, group: KeyGroup, marked: Marked | None = None) -> None:
        kind: Hashable = tuple(
            (name, section, at.shape[1:]) for name, (section, at) in sorted(group.fields.items())
        )
        if marked is not None and marked.stamp is not None:
            # The values are part of it, since two states that are logged in turn may have one count.
            words = to_words(widened(jax.tree.leaves(marked.value)[-1]))
            stamp = marked.stamp.astype(np.uint32).sum(dtype=np.uint32) + words.sum(
                dtype=np.uint32
            ) * np.uint32(2**16 + 1)
            group, kind = replace(group, stamp=self._place(stamp)), group.keys
        self._groups[group.reducer, group.raw, kind].append(group)

    def _place(self, value: jax.Array | HostNumber | HostArray) -> tuple[Section, Array]:
        """The section that will hold `value`, and the position there of each of its elements."""
        if id(value) not in self._placed:
            section, item = _section_and_item(value)
            start, size = self._sizes[section], math.prod(value.shape)
            self._items[section].append(item)
            self._sizes[section] += size
            # Holding on to the value keeps its id from being used again.
            self._placed[id(value)] = value, section, np.arange(start, start + size).reshape(value.shape)
        return self._placed[id(value)][1:]

    def finish(self) -> Words:
        for batch in self._batches.values():
            self._add_batch(batch)
        layout, parts = self._layout, []
        layout.groups = [_joined(groups) for groups in self._groups.values()]
        layout.paths = self._claims.paths
        layout.order = in_computed_order(layout.turns, layout.renamed_from)
        for section, items in self._items.items():
            if section.kind == "host":
                layout.sections[section] = items
            elif section.kind == "constants":
                replicas = max(map(len, items))
                layout.sections[section] = np.hstack(
                    [np.broadcast_to(x, (replicas, x.shape[1])) for x in items]
                )
            else:
                is_flat = section.kind == "arrays"
                parts.append(
                    to_words(
                        _in_chunks(_concatenate, items) if is_flat else stack_arrays(items, self._computes)
                    )
                )
                layout.sections[section] = slice(layout.width, layout.width + parts[-1].size)
                layout.width += parts[-1].size
        return Words(layout, _concatenate(*parts) if parts else None)


def _as_operand(value: object) -> Any:
    return (
        HostArray(host_array(value)[None])
        if isinstance(value, int | float | np.ndarray | np.generic)
        else value
    )


def _device_operands(marked: Marked) -> tuple[Array, Array | None]:
    value, weight = (
        for_device(x.data[0], marked.key) if isinstance(x, HostArray) else x
        for x in (marked.value, marked.weight)
    )
    return value, weight


def _measured(marked: Marked, reducer: Reducer) -> Partial:
    keep = () if marked.split is None else (marked.split,)
    if not marked.needs_device:
        return _measure_host_array(marked.value, marked.weight, reducer, keep)
    value, weight = _device_operands(marked)
    return measure(value, reducer, weight, keep)


def _section_and_item(value: jax.Array | HostNumber | HostArray) -> tuple[Section, Any]:
    if isinstance(value, HostNumber):
        dtype = np.float64 if is_float(value) else np.uint64 if value.dtype == np.uint64 else np.int64
        return Section("host", np.dtype(dtype)), value.index
    if isinstance(value, HostArray):
        data = value.data.astype(np.float64) if is_float(value) else widened(value.data)
        return Section("constants", data.dtype), data.reshape(len(data), -1)
    array = widened(value)
    if array.size == 1:
        return Section("scalars", array.dtype), array.reshape(()) if array.ndim else array
    return Section("arrays", array.dtype), array.reshape(-1)


def _measure_host_array(
    value: HostArray, weight: HostArray | None, reducer: Reducer, keep: tuple[int, ...]
) -> Partial:
    data, weights = value.data, None
    if weight is not None:
        data, weights = np.broadcast_arrays(
            data, weight.data.reshape(len(weight.data), *(weight.shape or [1] * len(value.shape)))
        )
    return measure_on_host(data, reducer, weights, (0, *(axis + 1 for axis in keep))).map(HostArray)


def _joined(groups: list[KeyGroup]) -> KeyGroup:
    fields = {
        name: (section, np.concatenate([group.fields[name][1] for group in groups]))
        for name, (section, _) in groups[0].fields.items()
    }
    return replace(groups[0], keys=tuple(key for group in groups for key in group.keys), fields=fields)


def _for_each_replica(
    fn: Callable[[list[Marked]], Words], values: Sequence[Marked], replicas: Replicas
) -> Words:
    """`fn` of one replica's values, vectorised over the replicas."""
    operands = [(*_with_replica_axis(marked, replicas), marked.stamp) for marked in values]
    leaves, treedef = jax.tree.flatten(operands)
    mapped = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) and leaf.ndim}

    def one(mapped: dict[int, jax.Array]) -> Words:
        traced = jax.tree.unflatten(treedef, [mapped.get(index, leaf) for index, leaf in enumerate(leaves)])
        return fn(_with_operands(values, traced))

    return jax.vmap(one, axis_size=replicas.size)(mapped)


def _with_replica_axis(marked: Marked, replicas: Replicas) -> tuple[Any, Any]:
    """The value and the weight, each either one number for all replicas, or with one axis for them."""

    def flat(x: Any) -> Any:
        is_nested = len(replicas) > 1 and shape_of(x)
        return x.reshape(replicas.size, *x.shape[len(replicas) :]) if is_nested else x

    value, weight = marked.value, marked.weight
    if isinstance(value, dict):
        for partial in value.values():
            _check_axes(repr(marked.key), partial.shape[: None if marked.split is None else -1], replicas)
        return {name: partial.map(flat) for name, partial in value.items()}, None
    check_real(value, repr(marked.key))
    if shape_of(value) or (isinstance(value, jax.Array) and not marked.shared):
        _check_axes(repr(marked.key), value.shape, replicas)
    if shape_of(weight):
        given = tuple(size if own == 1 else own for own, size in zip(weight.shape, replicas, strict=False))
        if given != replicas:
            _check_axes(f"the weight of {marked.key!r}", weight.shape, replicas)
        xp = jnp if isinstance(weight, jax.Array) else np
        weight = xp.broadcast_to(weight, (*replicas, *weight.shape[len(replicas) :]))

    def operand(x: Any) -> Any:
        if not isinstance(x, np.ndarray) or not x.ndim:
            return x
        return jnp.asarray(for_device(x, marked.key)) if marked.needs_device else HostArray(host_array(x))

    return operand(flat(value)), operand(flat(weight))


def _check_axes(subject: str, shape: tuple[int, ...], replicas: Replicas) -> None:
    if shape[: len(replicas)] != replicas:
        raise JaxLogValueError(
            f"With replicas={replicas}, {subject} needs {replicas.axes_needed}, and has shape {shape}. "
            "Compute it under the vmap over the replicas, or use jnp.broadcast_to."
        )


def stack_arrays(arrays: Sequence[jax.Array], computed: bool) -> jax.Array:
    """`jnp.stack(arrays)`. `computed` says that they are results, and not arguments, of the program."""
    if not computed or arrays[0].size > _MOST_TO_SELECT:
        return _in_chunks(_stack, arrays)
    return _in_chunks(_select, arrays, _CHUNK if arrays[0].size == 1 else _CHUNK_OF_ARRAYS)


def _in_chunks(join: Callable[..., jax.Array], arrays: Sequence[jax.Array], size: int = _CHUNK) -> jax.Array:
    """`join(*arrays)`, for a `join` whose results concatenate."""
    if len(arrays) <= size:
        return join(*arrays)
    chunks = [join(*arrays[start : start + size]) for start in range(0, len(arrays), size)]
    return _concatenate(*lax.optimization_barrier(chunks))


def _concatenate(*arrays: jax.Array) -> jax.Array:
    return lax.concatenate(arrays, 0)


@jax.jit
def _stack(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)


@jax.jit
def _select(*arrays: jax.Array) -> jax.Array:
    """Stacks by a tree of selects, which on a CPU fuses into one loop with what computes the arrays.

    Stacking them plainly leaves a kernel for each, which is many times slower to compile and to run.
    """
    count = len(arrays)
    index = lax.broadcasted_iota(jnp.int32, (count, *arrays[0].shape), 0)
    options, bit = [lax.broadcast(array, (count,)) for array in arrays], 1
    while len(options) > 1:
        is_odd = (index & bit) != 0
        pairs = zip(options[::2], options[1::2], strict=False)
        chosen = [lax.select(is_odd, odd, even) for even, odd in pairs]
        options, bit = chosen + options[2 * len(chosen) :], 2 * bit
    return options[0]
