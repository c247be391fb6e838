"""The JAX primitives that `record` and `record_grad` leave in a jaxpr, and the data that they carry.

The file has four parts:

- The current `Collector`, and `scope`. They are context, which tells `record` whether and how to record.
- `Recorded`, a value on its way out of a jaxpr, and `RecordSpec`, all that is static about it.
- The *marker*, `record_p`, which stands for one `Recorded`. It has no outputs, and an effect keeps JAX from
  removing it. An effect left in a compiled program makes each dispatch many times slower, so markers are bound only
  inside a collector, which takes them out again.
- The *tap*, `tap_p`, the identity function behind `record_grad`. Its transpose binds a marker for the cotangent. A
  `jax.custom_vjp` could do that too, but would rule out forward mode.

A *lane* is one index along a vmapped axis. A *stack* is a module whose arrays hold several layers along an axis,
for a scan to run over. An *owner* is the module that a value is recorded for.
"""

import contextlib
import enum
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.source_info_util import NameStack
from jax.interpreters import ad, batching, mlir

from jaxlog_tracking.buffers.select import Marked, WritePart
from jaxlog_tracking.errors import (
    JaxLogError,
    JaxLogRuntimeError,
    JaxLogTypeError,
    JaxLogValueError,
    JaxLogWarning,
)
from jaxlog_tracking.reducers.base import Partial, Reducer, collapse, measure, merge
from jaxlog_tracking.reducers.numerics import in_device_memory
from jaxlog_tracking.reducers.one_step import Condensed
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tracing.hooks import debug_effect, varying_axes
from jaxlog_tracking.tree.log import PyTree, Reduce, reducers_in


class Collector(NamedTuple):
    """The `collect`, `tracker.jit` or `tracker.scan` that is tracing the current code."""

    replicas: Replicas = NO_REPLICAS
    # The open `scope` blocks. `record_grad` notes them, as its backward pass may run after they have ended.
    scopes: tuple[str, ...] = ()
    # A unique object, which keeps JAX from reusing a trace. `probe` sets it where a trace may close over the
    # arrays of another module.
    occasion: object = None

    def spec(self, name: str, site: str, reduce: Reduce = "mean", **options: Any) -> "RecordSpec":
        """The spec of a value that is recorded under this collector."""
        return RecordSpec(name, site, reduce, replicas=self.replicas, **options)


# JAX includes this in the keys of its caches, so a trace with markers is never reused outside a collector.
_COLLECTOR = jax.make_user_context(default_value=None)


def is_collecting() -> bool:
    return _COLLECTOR.value is not None


def current_collector() -> Collector:
    return _COLLECTOR.value  # type: ignore[no-any-return]


def collecting(collector: Collector | None) -> AbstractContextManager[Any]:
    return _COLLECTOR(collector)  # type: ignore[no-any-return]


def no_collector() -> AbstractContextManager[Any]:
    """In this block `record` binds nothing, even inside a collector."""
    return collecting(None)


class _Scope(str):
    """A name on JAX's name stack that is ours, not one from `jax.named_scope`."""


def scope(name: str) -> AbstractContextManager[Any]:
    """Prefix the keys recorded in the `with` block. Outside a collector it does nothing.

    Examples:
        >>> from jaxlog_tracking import collect, record, scope
        >>> def forward(x):
        ...     with scope("encoder"):
        ...         return record("act", x)
        >>> list(collect(forward)(1.0)[1])
        ['encoder/act']
    """
    if not isinstance(name, str):
        raise JaxLogTypeError(f"A scope's name must be a string; got {name!r}. Use scope(str(name)).")
    return _scoped(name)


@contextlib.contextmanager
def _scoped(name: str) -> Iterator[None]:
    if not is_collecting():
        yield
        return
    outer = current_collector()
    with jax.named_scope(_Scope(name)), collecting(outer._replace(scopes=(*outer.scopes, name))):
        yield


def scopes_in(stack: NameStack) -> tuple[str, ...]:
    """The scopes on an equation's name stack, which still has them after their `with` blocks have ended."""
    return tuple(part.name for part in stack.stack if isinstance(part.name, _Scope))


def nested(outer: tuple[str, ...], inner: tuple[str, ...]) -> tuple[str, ...]:
    """`outer + inner`, with each `with` block only once. The name stack of a backward pass repeats them."""
    last_first = {id(name): name for name in reversed(outer + inner)}
    return tuple(reversed(last_first.values()))


# Jitted so that all layers of one shape share one trace.
_merge = jax.jit(merge)


class InLoop(NamedTuple):
    """A record's position among the per-layer records of one scan, and whether that scan runs in reverse."""

    position: int
    reverse: bool


@dataclass(frozen=True)
class Owner:
    """The module that was given as `at`, or called in a probed model. A few of its arrays serve to recognise it.

    The integers here are positions among the operands of the equation, or the inputs of the jaxpr, that holds the
    record. Each time that the record leaves a nested jaxpr, `moved` translates them, until they are positions among
    the collected function's arguments.
    """

    cls: type
    arrays: tuple[tuple[tuple[Any, ...], int], ...]  # each array's path within the module, and its position
    stacks: tuple[tuple[int, ...], ...] = ()  # for each scan over the module, the positions of all its `xs`
    loops: tuple[InLoop, ...] = ()  # for each of those scans
    is_mapped: bool = False  # whether a `vmap` runs over its arrays
    # Whether a stack was reordered between `probe` and the scan over it; `None` until all that code has been seen.
    is_reordered: bool | None = None

    def moved(self, new_position: Callable[[int], int | None]) -> "Owner":
        """The owner with its positions translated. Those for which `new_position` gives `None` are dropped."""
        arrays = [(path, new_position(position)) for path, position in self.arrays]
        stacks = [map(new_position, stack) for stack in self.stacks]
        return replace(
            self,
            arrays=tuple((path, position) for path, position in arrays if position is not None),
            stacks=tuple(tuple(position for position in stack if position is not None) for stack in stacks),
        )


@dataclass(frozen=True, eq=False)
class ProbeCall:
    """One call of `probe`, with its options. No two are equal, so JAX never reuses the trace of one for another."""

    site: str
    stats: tuple[str | Reducer, ...]
    modules: tuple[str, ...] | None
    grads: bool
    passed_over: set[str] = field(default_factory=set, repr=False)  # the paths that `modules` left out
    # For each module's path, a method other than `__call__` from which code outside the module got floats.
    other_methods: dict[tuple[str, ...], str] = field(default_factory=dict, repr=False)


class Stacked(NamedTuple):
    """A stack of `size` layers around a module. The stack's path is the first `depth` parts of that module's path."""

    depth: int
    size: int


@dataclass(frozen=True)
class Activation:
    """One array that a module of a probed model has returned.

    Attributes:
        path: The module's place in the model. With `None`, the record only says that `probe` was called.
        stacked: The stacks that the module is a layer of, or lies in a layer of, from the outermost.
        root: The depth in `path` of the outermost module that `probe` has seen whole.
        part: The array's path within the output, if the module returns several arrays.
    """

    probe: ProbeCall
    path: tuple[str, ...] | None = None
    stacked: tuple[Stacked, ...] = ()
    root: int = 0
    part: str = ""


@dataclass(frozen=True)
class RecordSpec:
    """All that is known of a recorded value at trace time."""

    name: str
    site: str  # the call, with its file and line
    reduce: Reduce
    split: int | None = None
    owner: Owner | None = None
    scopes: tuple[str, ...] = ()
    replicas: Replicas = NO_REPLICAS  # the sizes of the outermost `vmap`s, whose lanes are separate runs
    vmaps: int = 0  # how many leading axes of a raw value are lanes
    is_gradient: bool = False  # whether the value is a cotangent, as from `record_grad`
    backward: bool = False  # whether a plain `record` runs in a backward pass, as under `jax.checkpoint`
    problem: JaxLogError | None = None  # what is wrong with the value; raised only if its key is not excluded
    activation: Activation | None = None  # if it comes from `probe`
    part_of: WritePart | None = None  # if it comes from `tracker.write`
    position: int = 0  # among all records, once they are collected

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def collector(self) -> Collector:
        """A collector like the one that it was recorded under, to trace the same code again."""
        return Collector(self.replicas)

    @property
    def ignores_axes(self) -> bool:
        """Whether the order of the elements does not matter. Then `probe` need not transpose a module's output."""
        return self.activation is not None and not self.replicas

    @property
    def can_be_condensed(self) -> bool:
        """Whether each statistic is finished in each step, and can be made from those of the array's parts."""
        stats = reducers_in(self.reduce)
        return self.ignores_axes and all(x.repeatable and x.over_steps not in (None, x.name) for x in stats)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recorded:
    """A recorded value on its way out of a jaxpr: a raw `value` and `weight`, or else its reducers' `partials`.

    A value stays raw until it has to leave a loop, a branch or a shard. `measured` then reduces it. The partials
    have these leading axes, in this order:

    - `lanes` axes that `vmap` has added since, and that are yet to be merged;
    - one axis for each of the owner's stacks;
    - `kept` axes that were not merged, because they may prove to be those of the replicas;
    - one axis for the split, if there is one.

    After `condensed`, each of the `partials` may be a `Condensed`, which `measured` turns into a partial state.
    """

    spec: RecordSpec = field(metadata={"static": True})
    value: Any = None
    weight: Any = None
    partials: dict[str, Any] = field(default_factory=dict)
    lanes: int = field(default=0, metadata={"static": True})
    kept: int = field(default=0, metadata={"static": True})

    def with_spec(self, **changes: Any) -> "Recorded":
        return replace(self, spec=replace(self.spec, **changes))

    def moved(self, new_position: Callable[[int], int | None]) -> "Recorded":
        owner = self.spec.owner
        return self if owner is None else self.with_spec(owner=owner.moved(new_position))

    def measured(self) -> "Recorded":
        """The record with partials in place of a raw value, and with its lanes merged.

        The outermost axes are kept if their sizes fit the replicas. If another `vmap` turns out to lie around them,
        they can still be merged later.
        """
        spec, kept = self.spec, self.replica_axes
        if self.value is not None:
            keep = tuple(range(kept)) + (() if spec.split is None else (spec.split,))
            value = _on_current_mesh(self.value)
            partials = {
                each.state.name: measure(value, each.state, self.weight, keep)
                for each in reducers_in(spec.reduce)
            }
        elif self.is_condensed:
            partials = {name: each.over(self.lanes).as_partial() for name, each in self.partials.items()}
        elif self.lanes:
            partials = {name: self._without_lanes(partial) for name, partial in self.partials.items()}
        else:
            return self
        spec = replace(spec, split=None if spec.split is None else 0, vmaps=0)
        return Recorded(spec, partials=partials, kept=kept)

    def condensed(self) -> "Recorded":
        """As `measured`, for a record that is unlikely to be merged. Those of `probe` can then do with less."""
        if self.is_condensed:
            partials = {name: each.over(self.lanes) for name, each in self.partials.items()}
        elif self.value is not None and self.spec.can_be_condensed:
            value = _on_current_mesh(self.value)
            partials = {stat.state.name: Condensed.of(value, stat) for stat in reducers_in(self.spec.reduce)}
        else:
            return self.measured()
        return Recorded(replace(self.spec, vmaps=0), partials=partials)

    @property
    def is_condensed(self) -> bool:
        return any(isinstance(each, Condensed) for each in self.partials.values())

    @property
    def _unmerged_axes(self) -> list[int]:
        """The partials' axes that come from `vmap`, outermost first."""
        after_stacks = self.lanes + len(self.layers)
        return [*range(self.lanes), *range(after_stacks, after_stacks + self.kept)]

    def _without_lanes(self, partial: Partial) -> Partial:
        axes, kept = self._unmerged_axes, self.replica_axes
        order = [*axes[kept:], *range(self.lanes, self.lanes + len(self.layers)), *axes[:kept]]
        moved = partial.map(lambda array: jnp.moveaxis(array, order, range(len(order))))
        return collapse(moved, len(axes) - kept)

    @property
    def replica_axes(self) -> int:
        """How many of the outermost axes may be those of the replicas, going by their sizes.

        They are compared with the last axes of the replicas, since the record may not have left the outer `vmap`s
        yet.
        """
        spec = self.spec
        if self.value is not None:
            # The value's own axes may serve too, but not with a split, whose axis number would be ambiguous.
            sizes = self.value.shape[: None if spec.split is None else spec.vmaps]
        elif self.lanes and self.partials:
            shape = next(iter(self.partials.values())).shape
            sizes = tuple(shape[axis] for axis in self._unmerged_axes)
        else:
            return self.kept
        ranks = range(len(spec.replicas), 0, -1)
        return next((rank for rank in ranks if sizes[:rank] == spec.replicas[-rank:]), 0)

    def check_axes(self, key: str) -> None:
        """Raise unless it has the axes of the tracker's replicas."""
        replicas = self.spec.replicas
        if self.replica_axes < len(replicas):
            raise JaxLogValueError(
                f"With replicas={replicas}, {key!r} needs {replicas.axes_needed}. Put {self.spec.site} under "
                "the vmap over the replicas, and make that the outermost vmap."
            )

    def marked(self, key: str) -> Marked:
        """The record as a value to pack under `key`. There, `split` leaves out the axes of the replicas."""
        spec = self.spec
        if self.value is None:
            return Marked(key, spec.site, self.partials, spec.reduce, split=spec.split, part_of=spec.part_of)
        split = None if spec.split is None else spec.split - len(spec.replicas)
        return Marked(key, spec.site, self.value, spec.reduce, self.weight, split, part_of=spec.part_of)

    def map(self, fn: Callable[[Partial], Partial]) -> "Recorded":
        record = self.measured()
        return replace(record, partials={name: fn(partial) for name, partial in record.partials.items()})

    def only(self, keep: Any) -> "Recorded":
        """The record if the scalar `keep` is true, and otherwise one that has counted nothing."""
        return self.map(lambda partial: partial.only(keep))

    def merged(self, other: "Recorded") -> "Recorded":
        others = other.measured().partials
        return self.map(lambda partial: _merge(partial, others[partial.reducer.state.name]))

    def without_stacks(self, depth: int) -> "Recorded":
        """With the layers of the owner's first `depth` stacks merged."""
        if not depth or (owner := self.spec.owner) is None:
            return self
        merged = self.map(lambda partial: collapse(partial, depth))
        return merged.with_spec(owner=replace(owner, stacks=owner.stacks[depth:], loops=owner.loops[depth:]))

    def is_per_layer(self, scanned: range) -> bool:
        """Whether its owner is a layer of a scan over the arrays at these positions."""
        owner = self.spec.owner
        return owner is not None and any(position in scanned for _, position in owner.arrays)

    @property
    def layers(self) -> tuple[int, ...]:
        """The length of each of the owner's stacks."""
        depth = len(self.spec.owner.stacks) if self.spec.owner else 0
        shapes = (partial.shape[self.lanes :][:depth] for partial in self.partials.values())
        # A record with a problem has no partials, and one key is enough to raise it.
        return next(shapes, (1,) * depth)

    @property
    def varying_axes(self) -> frozenset[Any]:
        return frozenset().union(*map(varying_axes, jax.tree.leaves(self)))


def merged_records(records: Sequence[Recorded], scanned: range = range(0)) -> list[Recorded]:
    """The records reduced to partials. Those with the same spec and shapes are merged into one.

    In the body of a scan, `scanned` has the positions of the arrays that it runs over.
    """
    firsts: dict[Hashable, Recorded] = {}

    def reduced(record: Recorded) -> Recorded:
        spec, way = record.spec, Recorded.condensed if record.is_per_layer(scanned) else Recorded.measured
        if spec.activation is None or record.value is None:
            return way(record)
        # A module that only passes on its child's output has the same array, which is measured once.
        same = id(record.value), id(record.weight), way, spec.reduce, spec.replicas, spec.vmaps
        if same not in firsts:
            firsts[same] = way(record)
        return replace(firsts[same], spec=replace(spec, vmaps=0))

    groups: dict[Any, Recorded] = {}
    for record in map(reduced, records):
        shapes = tuple(partial.shape for partial in record.partials.values())
        kind = record.spec, record.kept, record.varying_axes, shapes
        groups[kind] = groups[kind].merged(record) if kind in groups else record
    return list(groups.values())


def made_to_vary(tree: PyTree, axes: frozenset[Any]) -> Any:
    """`tree` with types that allow it to differ between the shards along `axes`."""

    def cast(array: jax.Array) -> Any:
        missing = tuple(axes - varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def _on_current_mesh(array: jax.Array) -> Any:
    """Puts a constant on the current mesh. Its type names none, so JAX could not vmap it over an explicit axis."""
    is_adrift = jax.sharding.get_abstract_mesh().explicit_axes and jax.typeof(array).sharding.mesh.empty
    return jax.sharding.reshard(array, jax.sharding.PartitionSpec()) if is_adrift else array


record_p = Primitive("jaxlog_record")
record_p.multiple_results = True


@functools.cache
def record_effect() -> Any:
    """The markers' effect. It subclasses that of `jax.debug.callback`, which JAX allows under every transform."""
    return type("RecordEffect", (type(debug_effect(False)),), {"__str__": lambda self: "Record"})()


def emit(record: Recorded, operands: Sequence[Any] = ()) -> None:
    """Inside a collector: bind a marker for `record`. The positions in its owner are indices into `operands`."""
    if is_collecting():
        places: dict[int, int] = {}
        record = record.moved(lambda position: places.setdefault(position, len(places)))
        leaves, structure = jax.tree.flatten(record)
        leaves = list(map(in_device_memory, leaves))
        record_p.bind(*(operands[position] for position in places), *leaves, structure=structure)


def hand_on(record: Recorded) -> None:
    """Pass a record that an inner `collect` has taken out to the collector around it, if there is one."""
    if is_collecting():
        emit(record.measured().with_spec(replicas=current_collector().replicas, backward=False))


def record_in(operands: Sequence[Any], structure: Any) -> Recorded:
    """The record that a marker stands for. A marker's operands are the owner's arrays, then the record's leaves."""
    return structure.unflatten(operands[len(operands) - structure.num_leaves :])  # type: ignore[no-any-return]


def _lanes_first(array: Any, dim: int | None, axis_data: Any) -> Any:
    """The array with the vmapped axis in front. One without that axis is repeated, so it counts once per lane."""
    return batching.bdim_at_front(array, dim, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis)


def _weight_in_lanes(weight: Any, dim: int | None, value: Any, axis_data: Any) -> Any:
    """The weight under `vmap`, shaped to broadcast against `value`, whose vmapped axis is in front."""
    if weight is None or (dim is None and weight.ndim == 0):
        return weight
    weight = weight[None] if dim is None else _lanes_first(weight, dim, axis_data)
    return jnp.expand_dims(weight, range(weight.ndim, value.ndim))


def _spec_in_lanes(spec: RecordSpec) -> RecordSpec:
    return replace(spec, vmaps=spec.vmaps + 1, split=None if spec.split is None else spec.split + 1)


def _batch(axis_data: Any, operands: Sequence[Any], dims: Sequence[Any], *, structure: Any) -> Any:
    record, record_dims = record_in(operands, structure), record_in(dims, structure)
    if record.value is None:
        partials = jax.tree.map(
            lambda array, dim: _lanes_first(array, dim, axis_data), record.partials, record_dims.partials
        )
        record = replace(record, partials=partials, lanes=record.lanes + 1)
    elif record_dims.value is None or not record.spec.ignores_axes:
        value = _lanes_first(record.value, record_dims.value, axis_data)
        weight = _weight_in_lanes(record.weight, record_dims.weight, value, axis_data)
        record = Recorded(_spec_in_lanes(record.spec), value, weight)
    if (owner := record.spec.owner) and any(dims[position] is not None for _, position in owner.arrays):
        record = record.with_spec(owner=replace(owner, is_mapped=True))
    emit(record, operands)
    return [], []


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, structure: Any) -> Any:
    return record_p.bind(*primals, structure=structure), []


def _transpose(cotangents: Any, *operands: jax.Array, structure: Any) -> NoReturn:
    raise JaxLogRuntimeError(
        f"{record_in(operands, structure).spec.site} records a tangent, which reverse-mode differentiation "
        "never computes. Record a primal value, or use record_grad."
    )


def _run(*operands: jax.Array, structure: Any) -> list[Any]:
    """Reached only if a marker is executed or lowered, which means that no collector has taken it out."""
    site = record_in(operands, structure).spec.site
    if is_collecting():
        raise JaxLogRuntimeError(
            f"{site} ran at trace time, out of the collector's sight. Move it out of "
            "jax.ensure_compile_time_eval, or out of the function that is compiled ahead of time."
        )
    warnings.warn(
        f"{site} runs again from a jaxpr that a library has kept, where it cannot be collected. Those values "
        "are not recorded.",
        JaxLogWarning,
        stacklevel=2,
    )
    return []


record_p.def_effectful_abstract_eval(lambda *avals, structure: ([], {record_effect()}))
record_p.def_impl(_run)
mlir.register_lowering(record_p, lambda ctx, *operands, structure: _run(*operands, structure=structure))
batching.fancy_primitive_batchers[record_p] = _batch
ad.primitive_jvps[record_p] = _jvp
ad.primitive_transposes[record_p] = _transpose

tap_p = Primitive("jaxlog_record_grad")


class Role(enum.Flag):
    """What a tap's value is, and what has been done to it."""

    PRIMAL = 0
    TANGENT = enum.auto()  # the value is a tangent, so reverse mode will transpose this tap
    WEIGHTED = enum.auto()  # the weight operand is more than a placeholder
    DIFFERENTIATED = enum.auto()  # it has been differentiated before, so its gradient has been recorded


def tap(value: object, weight: object, arrays: Sequence[jax.Array], spec: RecordSpec) -> Any:
    """Return `value`, and record its cotangent in the backward pass. `arrays` are those of the spec's owner."""
    role = Role.PRIMAL if weight is None else Role.WEIGHTED
    return tap_p.bind(value, True if weight is None else weight, *arrays, spec=spec, role=role)


def _tap_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, spec: RecordSpec, role: Role
) -> tuple[Any, Any]:
    (value, *others), tangent = primals, tangents[0]
    if Role.TANGENT in role or isinstance(tangent, ad.Zero):
        return tap_p.bind(*primals, spec=spec, role=role), tangent
    return (
        tap_p.bind(value, *others, spec=spec, role=role | Role.DIFFERENTIATED),
        tap_p.bind(tangent, *others, spec=spec, role=role | Role.TANGENT),
    )


def _tap_transpose(
    cotangent: jax.Array, value: object, weight: object, *arrays: jax.Array, spec: RecordSpec, role: Role
) -> list[Any]:
    if not is_collecting() and Role.DIFFERENTIATED not in role:
        raise JaxLogRuntimeError(
            f"The gradient through {spec.site} is taken outside the collector, where it cannot be recorded. "
            "Write collect(jax.grad(f)), not jax.grad around collect(f)."
        )
    emit(Recorded(spec, ad.instantiate_zeros(cotangent), weight if Role.WEIGHTED in role else None), arrays)
    return [cotangent, None, *[None] * len(arrays)]


def _tap_batch(
    axis_data: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, spec: RecordSpec, role: Role
) -> Any:
    if dims[0] is None and dims[1] is None:
        # A marker would repeat the value for each lane. Here that would add an axis to the user's own results.
        return tap_p.bind(*operands, spec=spec, role=role), None
    if spec.ignores_axes:
        return tap_p.bind(*operands, spec=spec, role=role), dims[0]
    value = _lanes_first(operands[0], dims[0], axis_data)
    weight = _weight_in_lanes(jnp.asarray(operands[1]), dims[1], value, axis_data)
    return tap_p.bind(value, weight, *operands[2:], spec=_spec_in_lanes(spec), role=role), 0


tap_p.def_abstract_eval(lambda value, *others, **params: value)
tap_p.def_impl(lambda value, *others, **params: value)
mlir.register_lowering(tap_p, lambda ctx, value, *others, **params: [value])
batching.fancy_primitive_batchers[tap_p] = _tap_batch
ad.primitive_jvps[tap_p] = _tap_jvp
ad.primitive_transposes[tap_p] = _tap_transpose
