"""`Record`: one recorded value on its way out of a jaxpr, and what is known about it at trace time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxlog_tracking.buffers.partial import Partial, collapse, measure, merge
from jaxlog_tracking.errors import JaxLogError
from jaxlog_tracking.tracing.compat import varying_axes
from jaxlog_tracking.tree.log import Reduce, reducers_in

# Layers of one shape then share a trace.
_merge = jax.jit(merge)


@dataclass(frozen=True)
class Owner:
    """The module given as `at`, known by a few of its arrays.

    Numbers are positions among the operands of the equation, or the inputs of the jaxpr, that holds the
    record. They are translated at each step outwards, until they count the collected function's arrays.
    """

    cls: type
    arrays: tuple[tuple[tuple[Any, ...], int], ...]  # each array's path within the module, and its position
    stacks: tuple[tuple[int, ...], ...] = ()  # for each scan over the module, all that it scans over

    def moved(self, new_position: Callable[[int], int | None]) -> "Owner":
        """Positions for which there is no new one are forgotten."""
        arrays = [(path, new_position(position)) for path, position in self.arrays]
        stacks = [map(new_position, stack) for stack in self.stacks]
        return Owner(
            self.cls,
            tuple((path, position) for path, position in arrays if position is not None),
            tuple(tuple(position for position in stack if position is not None) for stack in stacks),
        )


@dataclass(frozen=True)
class Label:
    name: str
    site: str  # the call, with its file and line
    reduce: Reduce
    split: int | None = None
    owner: Owner | None = None
    scopes: tuple[str, ...] = ()
    replicas: int | None = None  # the size of an outermost `vmap` whose lanes are runs of their own
    is_mapped: bool = False
    is_gradient: bool = False
    backward: bool = False  # it runs in a backward pass
    problem: JaxLogError | None = None  # raised once the full key is known to be wanted

    def __repr__(self) -> str:
        return repr(self.name)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Record:
    """Holds a raw `value` and `weight`, or else `partials`.

    The key axes of the partials are: `lanes` axes from `vmap` that are yet to be merged, one for each of
    the owner's stacks, one for the replicas if it is `per_replica`, and one for the split.
    """

    label: Label = field(metadata={"static": True})
    value: Any = None
    weight: Any = None
    partials: dict[str, Partial] = field(default_factory=dict)
    lanes: int = field(default=0, metadata={"static": True})
    per_replica: bool = field(default=False, metadata={"static": True})

    def relabelled(self, **changes: Any) -> "Record":
        return replace(self, label=replace(self.label, **changes))

    def moved(self, new_position: Callable[[int], int | None]) -> "Record":
        owner = self.label.owner
        return self if owner is None else self.relabelled(owner=owner.moved(new_position))

    def measured(self) -> "Record":
        """With partials in place of a raw value, and no lanes.

        The outermost axis so far is kept if it may be that of the replicas. A further `vmap` merges it.
        """
        label, per_replica = self.label, self.has_replica_axis
        if self.value is not None:
            keep = (0,) * per_replica + (() if label.split is None else (label.split,))
            value = _on_current_mesh(self.value)
            partials = {name: measure(value, name, self.weight, keep) for name in reducers_in(label.reduce)}
        elif self.lanes:
            partials = {name: self._without_lanes(partial) for name, partial in self.partials.items()}
        else:
            return self
        label = replace(label, split=None if label.split is None else 0, is_mapped=False)
        return Record(label, partials=partials, per_replica=per_replica)

    def _without_lanes(self, partial: Partial) -> Partial:
        after_stacks = self.lanes + len(self.layers)
        if self.per_replica:
            partial = collapse(partial.map(lambda array: jnp.moveaxis(array, after_stacks, 0)))
        if self.has_replica_axis:
            return collapse(
                partial.map(lambda array: jnp.moveaxis(array, 0, after_stacks - 1)), self.lanes - 1
            )
        return collapse(partial, self.lanes)

    @property
    def has_replica_axis(self) -> bool:
        label = self.label
        if self.value is not None:
            # Outside a `vmap` it is the value's own first axis, and it would be unclear how `split` counts.
            return self.value.shape[:1] == (label.replicas,) and (label.is_mapped or label.split is None)
        if self.lanes:
            return any(partial.shape[0] == label.replicas for partial in self.partials.values())
        return self.per_replica

    def map(self, fn: Callable[[Partial], Partial]) -> "Record":
        record = self.measured()
        return replace(record, partials={name: fn(partial) for name, partial in record.partials.items()})

    def only(self, keep: Any) -> "Record":
        """Emptied unless the scalar `keep` is true."""
        return self.map(lambda partial: partial.only(keep))

    def merged(self, other: "Record") -> "Record":
        return self.map(lambda partial: _merge(partial, other.partials[partial.reducer]))

    @property
    def layers(self) -> tuple[int, ...]:
        """The length of each of the owner's stacks."""
        count = len(self.label.owner.stacks) if self.label.owner else 0
        shapes = (partial.shape[self.lanes :][:count] for partial in self.partials.values())
        # A record with a problem has no partials, and one key is enough to raise it.
        return next(shapes, (1,) * count)

    @property
    def varying_axes(self) -> frozenset[Any]:
        return frozenset().union(*map(varying_axes, jax.tree.leaves(self)))


def tallied(records: Iterable[Record]) -> list[Record]:
    """The records measured, and those that only differ in their numbers merged."""
    groups: dict[Any, Record] = {}
    for record in map(Record.measured, records):
        shapes = tuple(partial.shape for partial in record.partials.values())
        kind = record.label, record.per_replica, record.varying_axes, shapes
        groups[kind] = groups[kind].merged(record) if kind in groups else record
    return list(groups.values())


def made_to_vary(tree: Any, axes: frozenset[Any]) -> Any:
    """`tree` with types that allow it to differ between the shards along `axes`."""

    def cast(array: Any) -> Any:
        missing = tuple(axes - varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def _on_current_mesh(array: Any) -> Any:
    """The type of a constant names no mesh, and JAX cannot map such a type over an explicit mesh axis."""
    is_adrift = jax.sharding.get_abstract_mesh().explicit_axes and jax.typeof(array).sharding.mesh.empty
    return jax.sharding.reshard(array, jax.sharding.PartitionSpec()) if is_adrift else array
