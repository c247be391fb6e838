"""Packs marked values into `Words`: one uint32 array, and the `Layout` that says what each of its elements means.

Each array that enters or leaves a compiled call costs microseconds, so the bits of all a step's values travel in
one. A key with one element per step is packed *raw*, as it is, and the host does its arithmetic in float64. A
larger array is reduced on its own device, and only the reducer's partial state is packed.

`pack` is the entry. It hands each value to a `_LayoutBuilder`, which sorts the numbers into a `Section` for each
dtype and describes their keys in `KeyGroup`s. `pack_logs` is the public form, for use in the user's own `jax.jit`.
All of this runs while JAX traces, so once per compilation and not once per step.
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

from jaxlog_tracking.buffers.replica_axes import for_each_replica
from jaxlog_tracking.buffers.select import (
    HostArray,
    HostNumber,
    Marked,
    Selection,
    as_jax_array,
    check_key_count,
    check_site_count,
    checked,
    for_device,
    host_array,
    marked_values,
    shape_of,
)
from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.order import Turn, in_computed_order
from jaxlog_tracking.reducers.base import Partial, Reducer, collapse, measure, measure_on_host
from jaxlog_tracking.reducers.moments import Last, Mean
from jaxlog_tracking.reducers.numerics import (
    Array,
    as_rounded,
    is_float,
    to_words,
    widened,
    with_automatic_sharding,
)
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tree.keys import ROOT_KEY, KeyClaims, column_key, storable
from jaxlog_tracking.tree.log import LogBundle, PyTree, WordsOfKeys, as_reduce, reducers_in
from jaxlog_tracking.tree.walk import flatten, survey

# Small arrays of one shape are stacked and reduced together, which compiles far faster than one by one.
_SMALL = 2048

# XLA's compile time grows much faster than the number of operands in one fused operation.
_CHUNK = 64
# On a CPU, XLA fuses a concatenation with the code that computes its operands only if there are at most so many.
_MOST_FUSED = 8
_MOST_TO_NEST = 512  # scalars; a step that computes more is not tiny
# The work of `_select` is quadratic in the number of arrays, so it gets few at a time, and only small ones.
_CHUNK_OF_ARRAYS = 16
_MOST_TO_SELECT = 256  # elements in each array

_Keys: TypeAlias = list[tuple[int, str]]  # the keys of one value, each with its index in the split, or 0


class Section(NamedTuple):
    """The numbers of a call that have one dtype and are stored in one way.

    `scalars` and `arrays` are in the words. `host` numbers are in each call's `host_values`, and `constants` are
    NumPy data that the layout itself holds.
    """

    kind: Literal["scalars", "arrays", "host", "constants"]
    dtype: np.dtype


@dataclass(frozen=True)
class KeyGroup:
    """Keys that have the same reducer and are stored alike, so that the host can fold them in one NumPy operation.

    Attributes:
        raw: Whether the numbers are the values themselves, and not a partial state.
        fields: For each field of the state, its section and each key's positions in that section. A raw group has
            the fields `value` and perhaps `weight`.
        stamp: The place of a number that is the same as in the previous call if the values are stale.
    """

    reducer: Reducer
    keys: tuple[str, ...]
    raw: bool
    fields: Mapping[str, tuple[Section, Array]]
    stamp: tuple[Section, Array] | None = None

    def take(self, indices: list[int]) -> "KeyGroup":
        """The group with only the keys at these indices."""
        fields = {name: (section, at[indices]) for name, (section, at) in self.fields.items()}
        return replace(self, keys=tuple(self.keys[index] for index in indices), fields=fields)


@jax.tree_util.register_static
@dataclass(eq=False)
class Layout:
    """What each of a call's words means. It is a static pytree, so a compiled function can return it."""

    width: int = 0  # the number of words
    groups: list[KeyGroup] = field(default_factory=list)
    label: KeyGroup | None = None  # the user's step label, if the call has one
    order: tuple[str, ...] = ()  # all keys, in the order in which the program computed them
    writes: list["WriteLayout"] = field(default_factory=list)
    reducers: dict[str, Reducer] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)  # where each key came from, for error messages
    renamed_from: dict[str, str] = field(default_factory=dict)  # each key as it was before `rename`
    # For each key, that of the value it comes from: `loss` for `loss/max`.
    value_keys: dict[str, str] = field(default_factory=dict)
    turns: dict[str, Turn] = field(default_factory=dict)
    # For each section: its slice of the words, its indices among the host values, or its constants.
    sections: dict[Section, Any] = field(default_factory=dict)
    admitted_by: object = None  # the latest `KeyBook` to have checked its keys


class WriteLayout(NamedTuple):
    """Where a step's words hold the values of a `tracker.write` inside it, which make a row of their own."""

    layout: Layout
    words: slice
    receipt: slice  # its receipt, two words: how often it ran in the step, and the number of its tracker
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
    """Pack the values and the step label. `fused` says that the program being traced also computes the values."""

    def pack_one(values: Sequence[Marked]) -> Words:
        builder = _LayoutBuilder(selection, fused)
        for marked in values if label is None else values[:-1]:
            builder.add(marked)
        if label is not None:
            builder.add_label(values[-1])
        return builder.finish()

    values = values if label is None else [*values, label]
    operands = [marked.operands for marked in values]

    def pack_all(arrays: list[jax.Array]) -> Words:
        given = iter(arrays)
        traced = jax.tree.map(lambda leaf: next(given) if isinstance(leaf, jax.Array) else leaf, operands)
        rebuilt = list(map(Marked.with_operands, values, traced))
        return for_each_replica(pack_one, rebuilt, replicas) if replicas else pack_one(rebuilt)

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


class _LayoutBuilder:
    """Takes marked values one by one, gives their numbers places among the words, and notes those in a layout.

    `add` either keeps a value raw, puts it aside to be reduced in a batch with others of its shape, or reduces it
    at once. `finish` reduces the batches and concatenates all sections into the words.
    """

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
        states: dict[Reducer, Partial] = {}  # Reducers with the same state, such as quantiles, pack it once.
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
            if reduced is None and self._stays_raw(marked, reducer, size):
                self._keep(self._raw_group(marked, reducer, keys), marked)
            elif reduced is None and self._joins_a_batch(marked, reducer):
                value, weight = _device_operands(marked)
                kind = reducer, value.shape, value.dtype, shape_of(weight), getattr(weight, "dtype", "none")
                self._batches[kind].append((replace(marked, value=value, weight=weight), reducer, keys))
            else:
                if reducer.state not in states:
                    # A collected log that `vmap` or `scan` has stacked has leading axes, which are merged here.
                    stacked = reduced and collapse(reduced, len(reduced.shape) - (size is not None))
                    states[reducer.state] = stacked or _measured(marked, reducer.state)
                self._keep(
                    self._reduced_group(marked, states[reducer.state].finished_by(reducer), keys), marked
                )

    @staticmethod
    def _stays_raw(marked: Marked, reducer: Reducer, size: int | None) -> bool:
        keeps_bits = isinstance(marked.value, HostNumber) or not reducer.reads_bits
        is_single = math.prod(marked.value.shape) == (size or 1)
        return is_single and reducer.batched and keeps_bits and not reducer.per_call

    @staticmethod
    def _joins_a_batch(marked: Marked, reducer: Reducer) -> bool:
        shares_state = sum(each.state == reducer.state for each in reducers_in(marked.reduce)) > 1
        return (
            marked.needs_device
            and marked.split is None
            and math.prod(marked.value.shape) <= _SMALL
            and not (shares_state or reducer.per_call)
            # A CPU widens narrow floats to stack them, which may change a NaN.
            and not (reducer.reads_bits and marked.value.dtype.itemsize < 4)
        )

    def add_label(self, marked: Marked) -> None:
        """Add the step label, which must be one exact integer."""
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
        """Enter the keys that one reducer gives the value in the layout, and return them. `size` is the split's."""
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
        """Reduce small arrays of one shape, dtype and reducer in a single operation."""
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

    def _reduced_group(self, marked: Marked, partial: Partial, keys: _Keys) -> KeyGroup:
        if not partial.reducer.per_call:
            return self._partial_group(partial, keys)
        self._computes = True
        finished = replace(marked, value=partial.reducer.finish(partial.fields), weight=partial.counted)
        return self._raw_group(finished, Mean(), keys)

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
        """File the group with those that `finish` can join it to. One with a stamp stays by itself."""
        kind: Hashable = tuple(
            (name, section, at.shape[1:]) for name, (section, at) in sorted(group.fields.items())
        )
        if marked is not None and marked.stamp is not None:
            # The values' bits are mixed in, since two optimiser states that are logged alternately may have
            # equal counters.
            words = _concatenate(*(to_words(widened(x)) for x in jax.tree.leaves(marked.value)))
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
                height = max(map(len, items))
                layout.sections[section] = np.hstack(
                    [np.broadcast_to(x, (height, x.shape[1])) for x in items]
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
    """Wraps a Python or NumPy value as a `HostArray`, and leaves anything else as it is."""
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
    """The section that a value belongs in, and what that section stores for it."""
    if isinstance(value, HostNumber):
        dtype = np.float64 if is_float(value) else np.uint64 if value.dtype == np.uint64 else np.int64
        return Section("host", np.dtype(dtype)), value.index
    if isinstance(value, HostArray):
        data = value.data.astype(np.float64) if is_float(value) else widened(value.data)
        return Section("constants", data.dtype), data.reshape(len(data), -1)
    array = widened(as_rounded(value))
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


def stack_arrays(arrays: Sequence[jax.Array], computed: bool) -> jax.Array:
    """`jnp.stack(arrays)`. `computed` says that they are results, and not arguments, of the program."""
    if not computed or arrays[0].size > _MOST_TO_SELECT:
        return _in_chunks(_stack, arrays)
    if arrays[0].size == 1:
        return _in_chunks(_nested_stack if len(arrays) <= _MOST_TO_NEST else _select, arrays)
    return _in_chunks(_select, arrays, _CHUNK_OF_ARRAYS)


def _in_chunks(join: Callable[..., jax.Array], arrays: Sequence[jax.Array], size: int = _CHUNK) -> jax.Array:
    """`join(*arrays)`, computed for `size` arrays at a time and concatenated, to keep the compile time low."""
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
    """`jnp.stack(arrays)`, written as a binary tree of selects.

    On a CPU, XLA fuses the selects into one loop with the code that computes the arrays. A plain stack leaves a
    kernel for each array, which is many times slower to compile and to run.
    """
    size = len(arrays)
    index = lax.broadcasted_iota(jnp.int32, (size, *arrays[0].shape), 0)
    options, bit = [lax.broadcast(array, (size,)) for array in arrays], 1
    while len(options) > 1:
        is_odd = (index & bit) != 0
        pairs = zip(options[::2], options[1::2], strict=False)
        chosen = [lax.select(is_odd, odd, even) for even, odd in pairs]
        options, bit = chosen + options[2 * len(chosen) :], 2 * bit
    return options[0]


@jax.jit
def _nested_stack(*arrays: jax.Array) -> jax.Array:
    """`jnp.stack(arrays)`, written as a stack of short stacks, which fuses as `_select` does.

    It has no arithmetic. That matters to a tiny step, since XLA hands a program of 1,000 operations or more to another
    thread on a CPU. It takes a tenth longer to compile for scalars, and twice as long for arrays.
    """

    def stack(arrays: Sequence[jax.Array]) -> jax.Array:
        return _concatenate(*(lax.expand_dims(array, [0]) for array in arrays))

    size = min(len(arrays), _MOST_FUSED)
    padded = [*arrays, *arrays[-1:] * (-len(arrays) % size)]
    nested = stack([stack(padded[start : start + size]) for start in range(0, len(padded), size)])
    return nested.reshape(len(padded), *arrays[0].shape)[: len(arrays)]
