"""Turns the records of `probe` into keyed values: one for each module, each statistic, and each step.

A module's path is known when it is called, but its index in a stack of layers is not, because one trace of a scan's
body stands for all layers. The scan gives the record an axis of layers, and here each index goes into the path.

`activation_values` is the entry. `_outputs` matches each record's axes to its stacks, `_stat_keys_of` makes the
keys, and `_numbers` or `_states` gives them their values.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.select import Marked, Selection, kept
from jaxlog_tracking.errors import JaxLogValueError, listed, suggest, warn
from jaxlog_tracking.reducers.base import Partial, Reducer, merge
from jaxlog_tracking.reducers.numerics import with_automatic_sharding
from jaxlog_tracking.reducers.one_step import Condensed, joined, statistic
from jaxlog_tracking.rows import matches
from jaxlog_tracking.tracing.primitives import Activation, Owner, ProbeCall, Recorded, Stacked
from jaxlog_tracking.tracing.turns import Timed, Timing, timing_of
from jaxlog_tracking.tree.keys import join
from jaxlog_tracking.tree.log import as_reduce, reducers_in
from jaxlog_tracking.tree.walk import Site


@dataclass(frozen=True)
class Finished(Marked):
    """One number, such as a norm, for all that a module returned in a step. `reduce` merges the steps of a window.

    The value and the weight are shared by many keys, along their last axis. This key's are at `index`.
    """

    index: int = 0


def join_finished(values: Iterable[Marked], selection: Selection) -> list[Marked]:
    """The values, with one for all `Finished` that share their arrays, which compiles far faster than one for each."""
    groups: dict[int, list[Marked]] = defaultdict(list)
    for marked in values:
        groups[id(marked.value if isinstance(marked, Finished) else marked)].append(marked)
    result = []
    for first, *others in groups.values():
        if not isinstance(first, Finished):
            result.append(first)
            continue
        sites = [
            Site(each.key, each.path, range(0), each.reduce, part=each.index, bare=False, turn=each.turn)
            for each in cast(list[Finished], [first, *others])
        ]
        if parts := kept(sites, selection):
            result.append(replace(first, split=-1, parts=parts))
    return result


def layer_paths(path: Sequence[str], stacked: Sequence[Stacked]) -> Iterator[str]:
    """The module's path in each layer of its stacks, in row-major order."""
    for indices in itertools.product(*(range(stack.size) for stack in stacked)):
        parts = list(path)
        for stack, index in reversed(list(zip(stacked, indices, strict=True))):
            parts.insert(stack.depth, str(index))
        yield join(*parts)


class _Output(NamedTuple):
    """The record of one call of a module, with the stacks that give it a key per layer."""

    record: Recorded
    activation: Activation
    path: tuple[str, ...]
    stacked: tuple[Stacked, ...]

    def timing(self, index: int) -> Timing:
        """For the layer with this index among those of `layer_paths`."""
        return timing_of(self.record, [int(at) for at in np.unravel_index(index, self.record.layers)])


class _StatKeys(NamedTuple):
    """One statistic for one output, with its key in each layer, or `None` where that key is not wanted."""

    stat: Reducer
    keys: tuple[str | None, ...]


class _Calls(NamedTuple):
    """The keys of one statistic, as in `_StatKeys`, and the outputs of all the calls that count towards them."""

    keys: tuple[str | None, ...]
    outputs: list[_Output]


def activation_values(records: Sequence[Recorded], wanted: Callable[[str], bool]) -> list[Timed]:
    """A marked value for each key that the records of `probe` give and that is `wanted`."""
    outputs = _outputs(records)
    _warn_of_idle_probes(records, outputs)
    _warn_of_other_methods(records, outputs)
    modules = {output.path[:depth] for output in outputs for depth in range(len(output.path) + 1)}
    groups: dict[_StatKeys, list[_Output]] = defaultdict(list)
    for output in outputs:
        for stat_keys in _stat_keys_of(output, modules, wanted):
            groups[stat_keys].append(output)
    by_stat: dict[Reducer, list[_Calls]] = defaultdict(list)
    for stat_keys, group in groups.items():
        key = next(filter(None, stat_keys.keys))
        _check_one_module(key, group)
        for output in group:
            output.record.check_axes(key)
        by_stat[stat_keys.stat].append(_Calls(stat_keys.keys, group))
    return [
        timed
        for stat, found in by_stat.items()
        # Where a window's value is of all its elements, a step's state is merged and not finished.
        for timed in (_states if stat.over_steps in (None, stat.name) else _numbers)(stat, found)
    ]


_merge = jax.jit(merge)


def _outputs(records: Sequence[Recorded]) -> list[_Output]:
    """The records with the stacks that scans ran over. Layers that cannot be told apart are merged, with a warning."""
    outputs, unscanned = [], {}
    forward: dict[Activation, Owner] = {}
    for record in records:
        activation, owner = record.spec.activation, record.spec.owner
        if activation is None or activation.path is None or owner is None:
            continue
        if record.spec.is_gradient:
            # Where a loop changes the weights, its backward pass scans over their copies, which are no layers.
            surplus = len(record.layers) - len(forward.get(activation, owner).stacks)
            record = record.without_stacks(max(surplus, 0))
        else:
            forward[activation] = owner
        stacked, missed = _scanned_stacks(activation, record.layers)
        if stacked and forward.get(activation, owner).is_reordered:
            missed, stacked = list(stacked), None
        if missed and not record.spec.is_gradient and (stacked is None or not owner.is_mapped):
            unscanned[join(*activation.path[: missed[0].depth])] = activation.probe
        if stacked is None:
            record, stacked = record.without_stacks(len(record.layers)), ()
        outputs.append(_Output(record, activation, activation.path, stacked))
    for path, probe in unscanned.items():
        warn(
            f"{probe.site} cannot tell the layers of the stack {path!r} apart, so they share their keys. They "
            "get a key each if a scan runs over the whole stack, and not if they are taken out by indexing or "
            "reordered first. To run them backwards, use reverse=True."
        )
    return outputs


def _scanned_stacks(
    activation: Activation, lengths: tuple[int, ...]
) -> tuple[tuple[Stacked, ...] | None, list[Stacked]]:
    """Match the lengths of the scans around a record to the stacks around its module.

    Returns:
        The stacks that were scanned over, or `None` if the lengths do not fit; and the stacks that were not.
    """
    for surplus in range(len(lengths) + 1):
        # Scans around the whole probed model come first.
        scanned = [Stacked(activation.root, length) for length in lengths[:surplus]]
        missed: list[Stacked] = []
        rest = lengths[surplus:]
        for stack in activation.stacked:
            # Nested scans may share one stack, as for checkpointing in groups of layers.
            scans = next((n for n in range(1, len(rest) + 1) if math.prod(rest[:n]) == stack.size), 0)
            (scanned if scans else missed).append(stack)
            rest = rest[scans:]
        if not rest and not (surplus and missed):
            return tuple(scanned), missed
    return None, list(activation.stacked)


def _stat_keys_of(
    output: _Output, modules: set[tuple[str, ...]], wanted: Callable[[str], bool]
) -> Iterator[_StatKeys]:
    spec, probe, part = output.record.spec, output.activation.probe, output.activation.part
    if part and (*output.path, part.partition("/")[0]) in modules:
        part = join("output", part)  # A submodule has that name too.
    paths = list(layer_paths(output.path, output.stacked))
    chosen = [probe.modules is None or matches(path, probe.modules) for path in paths]
    for stat in reducers_in(probe.stats):
        keys = (join(*spec.scopes, spec.name, path, part, stat.name) for path in paths)
        chosen_keys = tuple(
            key if is_chosen and wanted(key) else None for key, is_chosen in zip(keys, chosen, strict=True)
        )
        if any(chosen_keys):
            yield _StatKeys(stat, chosen_keys)


def _check_one_module(key: str, group: Sequence[_Output]) -> None:
    """Raise if two calls of `probe` give this key to different models.

    Probing one model twice is fine. Models are known to differ if their classes do, or if their arrays come from
    different arguments.
    """
    first = group[0]
    for output in group[1:]:
        a, b = first.record.spec.owner, output.record.spec.owner
        assert a is not None
        assert b is not None
        positions = [{position for _, position in owner.arrays} for owner in (a, b)]
        differ = a.cls is not b.cls or (all(positions) and positions[0].isdisjoint(positions[1]))
        if differ and output.activation.probe is not first.activation.probe:
            raise JaxLogValueError(
                f"{first.activation.probe.site} and {output.activation.probe.site} look into two models that "
                f"both give the key {key!r}. Call each under its own `with scope(...)`."
            )


def _warn_of_idle_probes(records: Iterable[Recorded], outputs: Iterable[_Output]) -> None:
    """Warn of each call of `probe`, and each of its `modules` globs, that has recorded nothing."""
    paths: dict[ProbeCall, set[str]] = {
        record.spec.activation.probe: set() for record in records if record.spec.activation
    }
    for output in outputs:
        paths[output.activation.probe].update(layer_paths(output.path, output.stacked))
    for probe, seen in paths.items():
        if probe.modules is None and not seen:
            warn(
                f"{probe.site} saw no module return floats, so it logs nothing. Call what probe returns, in the "
                "model's place. Give it an Equinox or NNX model itself, and not a function that uses one."
            )
        for glob in probe.modules or ():
            if not any(matches(path, [glob]) for path in seen):
                hint = suggest(glob, probe.passed_over | seen)
                warn(f"{probe.site} saw no call of a module whose path matches {glob!r}.{hint}")


def _warn_of_other_methods(records: Iterable[Recorded], outputs: Iterable[_Output]) -> None:
    """Warn of the modules that have no keys because they were used only through other methods than `__call__`."""
    called = {(output.activation.probe, output.path) for output in outputs}
    for probe in dict.fromkeys(record.spec.activation.probe for record in records if record.spec.activation):
        missed = [
            join(*path, name) for path, name in probe.other_methods.items() if (probe, path) not in called
        ]
        if missed:
            warn(
                f"{probe.site} records what a module's __call__ returns, and so has no keys for the output of "
                f"{listed(missed)}. To record a method too, name it: modules=('*', '*/{missed[0].rpartition('/')[2]}')."
            )


def _state_of(records: Sequence[Recorded], stat: Reducer) -> Partial:
    """The merged state of the records, with the axes of all their stacks flattened into one leading axis."""

    def by_layer(record: Recorded) -> Partial:
        partial: Partial = record.partials[stat.state.name]
        depth = len(record.layers)
        return partial.map(lambda x: x.reshape(-1, *x.shape[depth:])) if depth > 1 else partial

    merged: Partial = functools.reduce(_merge, [by_layer(record.measured()) for record in records])
    return merged


def _states(stat: Reducer, found: Sequence[_Calls]) -> Iterator[Timed]:
    """The marked values of all outputs for one statistic, each with its partial state."""
    for keys, outputs in found:
        output, partial = outputs[-1], _state_of([each.record for each in outputs], stat)
        for index, key in enumerate(keys):
            if key:
                own = partial.map(operator.itemgetter(index)) if output.stacked else partial
                marked = Marked(key, output.record.spec.site, {stat.state.name: own}, as_reduce(stat))
                yield Timed(output.timing(index), marked)


def _numbers(stat: Reducer, found: Sequence[_Calls]) -> Iterator[Timed]:
    """The marked values of all outputs for one statistic, each with a finished number."""
    assert stat.over_steps is not None
    replicas = len(found[0].outputs[0].record.spec.replicas)
    # A module that only passes on its child's output has the same array, which is measured once.
    arrays: dict[int, jax.Array] = {}
    # Records of one type have their lanes and calls merged together.
    batches: dict[Hashable, list[list[Recorded]]] = defaultdict(list)
    places: list[tuple[Hashable, int]] = []
    for _, outputs in found:
        records = [each.record for each in outputs]
        if len(records) == 1 and (array := records[0].value) is not None:
            arrays[id(array)] = array
            places.append((id(array), 0))
            continue
        kind: Hashable
        if own := _condensed(records, stat):
            kind = records[0].lanes, jax.typeof(own.values), own.count > 0
        else:
            records = [record if record.partials else record.measured() for record in records]
            types = (jax.tree.flatten(jax.tree.map(jax.typeof, record.partials)) for record in records)
            kind = (
                *((x.lanes, x.kept, x.layers) for x in records),
                *((*leaves, tree) for leaves, tree in types),
            )
        places.append((kind, len(batches[kind])))
        batches[kind].append(records)
    starts: dict[Hashable, int] = {}

    def finish(raw: list[jax.Array], reduced: list[list[list[Recorded]]]) -> _Columns:
        values = [_column_of(array, stat, replicas) for array in raw]
        # A `vmap` may have no lanes.
        has_elements = np.array([array.size > 0 for array in raw])
        counted = [jnp.broadcast_to(has_elements, (*values[0].shape[:-1], len(raw)))] if raw else []
        for own, is_counted in (_columns_of(batch, stat) for batch in reduced):
            values.append(own)
            counted.append(is_counted)
        offsets = itertools.accumulate((x.shape[-1] for x in values[:-1]), initial=0)
        starts.update(zip([*arrays, *batches], offsets, strict=True))
        are_counted = joined(counted, replicas)
        return jnp.where(are_counted, joined(values, replicas), np.nan), are_counted

    values, counted = with_automatic_sharding(finish, list(arrays.values()), list(batches.values()))
    for (keys, (*_, output)), (source, position) in zip(found, places, strict=True):
        for index, key in enumerate(keys):
            if key:
                column, site = starts[source] + position * len(keys) + index, output.record.spec.site
                yield Timed(
                    output.timing(index), Finished(key, site, values, stat.over_steps, counted, index=column)
                )


def _condensed(records: Sequence[Recorded], stat: Reducer) -> Condensed | None:
    """The condensed statistic of a module's only call, which needs no merging."""
    return records[0].partials[stat.state.name] if len(records) == 1 and records[0].is_condensed else None


# Values, and whether any element counted for them. Their last axis is that of the keys, after those of the replicas.
_Columns: TypeAlias = tuple[jax.Array, jax.Array]


# Jitted so that layers of one shape share a trace.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _column_of(array: jax.Array, stat: Reducer, replicas: int) -> jax.Array:
    return jnp.expand_dims(statistic(array, stat, tuple(range(replicas))), -1)


def _columns_of(batch: Sequence[Sequence[Recorded]], stat: Reducer) -> _Columns:
    """For each list of records in a batch of one type, and each of its layers, the statistic of the whole list."""
    first = batch[0][0]
    if own := _condensed(batch[0], stat):
        stacked = jnp.stack([record.partials[stat.state.name].values for (record,) in batch], first.lanes)
        values = replace(own, values=stacked).over(first.lanes).values.ravel()
        return values, jnp.full(values.shape, own.count * stacked.size > 0)

    def state(partials: Sequence[dict[str, Partial]]) -> Partial:
        return _state_of([replace(x, partials=own) for x, own in zip(batch[0], partials, strict=True)], stat)

    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *([x.partials for x in records] for records in batch))
    merged: Partial = jax.vmap(state)(stacked)
    merged = merged.map(lambda x: jax.lax.collapse(x, 0, 2)) if first.layers else merged
    return jnp.moveaxis(stat.finish(merged.for_finishing()), 0, -1), jnp.moveaxis(merged.counted, 0, -1)
