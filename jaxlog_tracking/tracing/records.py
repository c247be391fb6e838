"""`Record`: one recorded value on its way out of a jaxpr, and what is known about it at trace time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jaxlog_tracking.buffers.entries import Entry
from jaxlog_tracking.buffers.partial import Partial, collapse, merge
from jaxlog_tracking.buffers.summary import partials_of
from jaxlog_tracking.errors import JaxLogError
from jaxlog_tracking.tracing.compat import varying_axes
from jaxlog_tracking.tree.log import Reduce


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
    backward: bool = False  # it runs in a backward pass
    problem: JaxLogError | None = None  # raised once the full key is known to be wanted

    def __repr__(self) -> str:
        return repr(self.name)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Record:
    """Holds a raw `value` and `weight`, or else `partials`.

    The key axes of the partials are: `lanes` axes from `vmap` that are yet to be merged, one for each of
    the owner's stacks, and one for the split.
    """

    label: Label = field(metadata={"static": True})
    value: Any = None
    weight: Any = None
    partials: dict[str, Partial] = field(default_factory=dict)
    lanes: int = field(default=0, metadata={"static": True})

    def relabelled(self, **changes: Any) -> "Record":
        return replace(self, label=replace(self.label, **changes))

    def moved(self, new_position: Callable[[int], int | None]) -> "Record":
        owner = self.label.owner
        return self if owner is None else self.relabelled(owner=owner.moved(new_position))

    def measured(self) -> "Record":
        """With partials in place of a raw value, and no lanes."""
        label = self.label
        if self.value is None:
            partials = {name: collapse(partial, self.lanes) for name, partial in self.partials.items()}
            return Record(label, partials=partials)
        partials = partials_of(
            Entry(label.name, label.site, self.value, label.reduce, self.weight, label.split)
        )
        return Record(label if label.split is None else replace(label, split=0), partials=partials)

    def map(self, fn: Callable[[Partial], Partial]) -> "Record":
        record = self.measured()
        return replace(record, partials={name: fn(partial) for name, partial in record.partials.items()})

    def only(self, keep: Any) -> "Record":
        """Emptied unless the scalar `keep` is true."""
        return self.map(lambda partial: partial.only(keep))

    def merged(self, other: "Record") -> "Record":
        return self.map(lambda partial: merge(partial, other.partials[partial.reducer]))

    @property
    def varying_axes(self) -> frozenset[Any]:
        return frozenset().union(*map(varying_axes, jax.tree.leaves(self)))


def tallied(records: Iterable[Record]) -> list[Record]:
    """The records measured, and those that only differ in their numbers merged."""
    groups: dict[Any, Record] = {}
    for record in map(Record.measured, records):
        kind = record.label, record.varying_axes, tuple(partial.shape for partial in record.partials.values())
        groups[kind] = groups[kind].merged(record) if kind in groups else record
    return list(groups.values())


def made_to_vary(tree: Any, axes: frozenset[Any]) -> Any:
    """`tree` with types that allow it to differ between the shards along `axes`."""

    def cast(array: Any) -> Any:
        missing = tuple(axes - varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)
