"""What `record`, `record_grad` and `scope` leave in a jaxpr, and how JAX's transforms treat it.

A marker stands for one `Recorded` value. It has no outputs, and an effect keeps it alive. An effect left in a
compiled program makes each dispatch many times slower, so markers are bound only inside a collector.

A tap is the identity behind `record_grad`, whose transpose binds a marker for the cotangent. Its operands are
the value, the weight, and the owner's arrays. A `jax.custom_vjp` would rule out forward mode.
"""

import contextlib
import enum
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.source_info_util import NameStack
from jax.interpreters import ad, batching, mlir

from jaxlog_tracking.errors import JaxLogError, JaxLogRuntimeError, JaxLogTypeError, JaxLogWarning
from jaxlog_tracking.reducers.base import Partial, collapse, measure, merge
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tracing.hooks import debug_effect, varying_axes
from jaxlog_tracking.tree.log import PyTree, Reduce, reducers_in


class Collector(NamedTuple):
    """The `collect`, `tracker.jit` or `tracker.scan` that is tracing the current code."""

    replicas: Replicas = NO_REPLICAS
    # For `record_grad`, whose backward pass may be started after the `with` blocks have ended.
    scopes: tuple[str, ...] = ()
    # Set by `probe` where a trace may close over another module's arrays, so that no later call reuses it.
    occasion: object = None


# Part of the key of JAX's caches, so a trace with markers never serves a call that wants none.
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
    """The scopes on a name stack. A derivative rule may be traced after their blocks have ended."""
    return tuple(part.name for part in stack.stack if isinstance(part.name, _Scope))


def nested(outer: tuple[str, ...], inner: tuple[str, ...]) -> tuple[str, ...]:
    """The scopes joined, each `with` block once, although a backward pass repeats them."""
    last_first = {id(name): name for name in reversed(outer + inner)}
    return tuple(reversed(last_first.values()))


# Layers of one shape then share a trace.
_merge = jax.jit(merge)


class InLoop(NamedTuple):
    """Where a record comes among those that a scan keeps apart by layer, and which way the scan runs."""

    position: int
    reverse: bool


@dataclass(frozen=True)
class Owner:
    """The module given as `at`, or called in a probed model, known by a few of its arrays.

    Numbers are positions among the operands of the equation, or the inputs of the jaxpr, that holds the
    record. They are translated at each step outwards, until they count the collected function's arrays.
    """

    cls: type
    arrays: tuple[tuple[tuple[Any, ...], int], ...]  # each array's path within the module, and its position
    stacks: tuple[tuple[int, ...], ...] = ()  # for each scan over the module, all that it scans over
    loops: tuple[InLoop, ...] = ()  # for each of those scans
    is_mapped: bool = False  # whether a `vmap` runs over its arrays
    # Whether a stack was reordered between `probe` and the scan over it; `None` until all that code has been seen.
    is_reordered: bool | None = None

    def moved(self, new_position: Callable[[int], int | None]) -> "Owner":
        """Positions for which there is no new one are forgotten."""
        arrays = [(path, new_position(position)) for path, position in self.arrays]
        stacks = [map(new_position, stack) for stack in self.stacks]
        return replace(
            self,
            arrays=tuple((path, position) for path, position in arrays if position is not None),
            stacks=tuple(tuple(position for position in stack if position is not None) for stack in stacks),
        )


@dataclass(frozen=True, eq=False)
class Probe:
    """One call of `probe`. No two are equal, so a cached trace of a probed module never serves another."""

    site: str
    stats: tuple[str, ...]
    modules: tuple[str, ...] | None
    grads: bool
    passed_over: set[str] = field(default_factory=set, repr=False)  # the paths that `modules` left out


class Stacked(NamedTuple):
    """A module whose arrays hold `size` layers. Its path is the first `depth` parts of a longer one."""

    depth: int
    size: int


@dataclass(frozen=True)
class Activation:
    """One array that a module of a probed model has returned.

    Attributes:
        path: The module's place in the model. With `None`, the record only says that the probe was made.
        stacked: The stacks that the module is a layer of, or lies in a layer of, from the outermost.
        root: The depth in `path` of the outermost module that the probe has seen whole.
        part: The array's path in an output of several.
    """

    probe: Probe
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
    replicas: Replicas = (
        NO_REPLICAS  # the sizes of the outermost `vmap`s, if their lanes are runs of their own
    )
    vmaps: int = 0  # how many leading axes of a raw value are lanes
    is_gradient: bool = False
    backward: bool = False  # it runs in a backward pass
    problem: JaxLogError | None = None  # raised once the full key is known to be wanted
    activation: Activation | None = None  # if it comes from `probe`
    position: int = 0  # among all records, once they are collected

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def ignores_axes(self) -> bool:
        """Whether the elements may come in any order. That saves a probe a copy of most modules' outputs."""
        return self.activation is not None and not self.replicas


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recorded:
    """A recorded value on its way out of a jaxpr: a raw `value` and `weight`, or else `partials`.

    The key axes of the partials are: `lanes` axes from `vmap` that are yet to be merged, one for each of
    the owner's stacks, `kept` axes that may be those of the replicas, and one for the split.
    """

    spec: RecordSpec = field(metadata={"static": True})
    value: Any = None
    weight: Any = None
    partials: dict[str, Partial] = field(default_factory=dict)
    lanes: int = field(default=0, metadata={"static": True})
    kept: int = field(default=0, metadata={"static": True})

    def with_spec(self, **changes: Any) -> "Recorded":
        return replace(self, spec=replace(self.spec, **changes))

    def moved(self, new_position: Callable[[int], int | None]) -> "Recorded":
        owner = self.spec.owner
        return self if owner is None else self.with_spec(owner=owner.moved(new_position))

    def measured(self) -> "Recorded":
        """With partials in place of a raw value, and no lanes.

        The outermost axes so far are kept if they may be those of the replicas. A further `vmap` may merge them.
        """
        spec, kept = self.spec, self.replica_axes
        if self.value is not None:
            keep = tuple(range(kept)) + (() if spec.split is None else (spec.split,))
            value = _on_current_mesh(self.value)
            partials = {
                each.state.name: measure(value, each.state, self.weight, keep)
                for each in reducers_in(spec.reduce)
            }
        elif self.lanes:
            partials = {name: self._without_lanes(partial) for name, partial in self.partials.items()}
        else:
            return self
        spec = replace(spec, split=None if spec.split is None else 0, vmaps=0)
        return Recorded(spec, partials=partials, kept=kept)

    @property
    def _unmerged_axes(self) -> list[int]:
        """Those of the partials that `vmap` has given them, from the outermost."""
        after_stacks = self.lanes + len(self.layers)
        return [*range(self.lanes), *range(after_stacks, after_stacks + self.kept)]

    def _without_lanes(self, partial: Partial) -> Partial:
        axes, kept = self._unmerged_axes, self.replica_axes
        order = [*axes[kept:], *range(self.lanes, self.lanes + len(self.layers)), *axes[:kept]]
        moved = partial.map(lambda array: jnp.moveaxis(array, order, range(len(order))))
        return collapse(moved, len(axes) - kept)

    @property
    def replica_axes(self) -> int:
        """How many of the outermost axes have the sizes of the replicas' innermost."""
        spec = self.spec
        if self.value is not None:
            # Beyond the lanes come the value's own axes, and it would be unclear how `split` counts those.
            sizes = self.value.shape[: None if spec.split is None else spec.vmaps]
        elif self.lanes and self.partials:
            shape = next(iter(self.partials.values())).shape
            sizes = tuple(shape[axis] for axis in self._unmerged_axes)
        else:
            return self.kept
        counts = range(len(spec.replicas), 0, -1)
        return next((count for count in counts if sizes[:count] == spec.replicas[-count:]), 0)

    def map(self, fn: Callable[[Partial], Partial]) -> "Recorded":
        record = self.measured()
        return replace(record, partials={name: fn(partial) for name, partial in record.partials.items()})

    def only(self, keep: Any) -> "Recorded":
        """Emptied unless the scalar `keep` is true."""
        return self.map(lambda partial: partial.only(keep))

    def merged(self, other: "Recorded") -> "Recorded":
        return self.map(lambda partial: _merge(partial, other.partials[partial.reducer.state.name]))

    def without_stacks(self, count: int) -> "Recorded":
        """With the layers of the owner's first `count` stacks merged."""
        if not count or (owner := self.spec.owner) is None:
            return self
        merged = self.map(lambda partial: collapse(partial, count))
        return merged.with_spec(owner=replace(owner, stacks=owner.stacks[count:], loops=owner.loops[count:]))

    @property
    def layers(self) -> tuple[int, ...]:
        """The length of each of the owner's stacks."""
        count = len(self.spec.owner.stacks) if self.spec.owner else 0
        shapes = (partial.shape[self.lanes :][:count] for partial in self.partials.values())
        # A record with a problem has no partials, and one key is enough to raise it.
        return next(shapes, (1,) * count)

    @property
    def varying_axes(self) -> frozenset[Any]:
        return frozenset().union(*map(varying_axes, jax.tree.leaves(self)))


def merged_records(records: Iterable[Recorded]) -> list[Recorded]:
    """The records measured, and those that only differ in their numbers merged."""
    groups: dict[Any, Recorded] = {}
    for record in map(Recorded.measured, records):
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
    """The type of a constant names no mesh, and JAX cannot map such a type over an explicit mesh axis."""
    is_adrift = jax.sharding.get_abstract_mesh().explicit_axes and jax.typeof(array).sharding.mesh.empty
    return jax.sharding.reshard(array, jax.sharding.PartitionSpec()) if is_adrift else array


record_p = Primitive("jaxlog_record")
record_p.multiple_results = True


@functools.cache
def record_effect() -> Any:
    return type("RecordEffect", (type(debug_effect(False)),), {"__str__": lambda self: "Record"})()


def emit(record: Recorded, operands: Sequence[Any] = ()) -> None:
    """Bind a marker for `record`, whose owner's positions count `operands`."""
    if is_collecting():
        places: dict[int, int] = {}
        record = record.moved(lambda position: places.setdefault(position, len(places)))
        leaves, structure = jax.tree.flatten(record)
        record_p.bind(*(operands[position] for position in places), *leaves, structure=structure)


def record_in(operands: Sequence[Any], structure: Any) -> Recorded:
    """The record that a marker stands for. Its leaves follow the owner's arrays."""
    return structure.unflatten(operands[len(operands) - structure.num_leaves :])  # type: ignore[no-any-return]


def _lanes_first(array: Any, dim: int | None, axis_data: Any) -> Any:
    """A value that is the same in all lanes of a `vmap` is repeated, as a Python loop would repeat it."""
    return batching.bdim_at_front(array, dim, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis)


def _weight_in_lanes(weight: Any, dim: int | None, value: Any, axis_data: Any) -> Any:
    """`weight` in the rank of `value`, whose lanes are in front."""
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
    """A marker that runs has escaped: its collector would have taken it out."""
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
    TANGENT = enum.auto()
    WEIGHTED = enum.auto()  # the weight operand is more than a placeholder
    SERVED = enum.auto()  # it has been differentiated before


def tap(value: object, weight: object, arrays: Sequence[jax.Array], spec: RecordSpec) -> Any:
    role = Role.PRIMAL if weight is None else Role.WEIGHTED
    return tap_p.bind(value, True if weight is None else weight, *arrays, spec=spec, role=role)


def _tap_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, spec: RecordSpec, role: Role
) -> tuple[Any, Any]:
    (value, *others), tangent = primals, tangents[0]
    if Role.TANGENT in role or isinstance(tangent, ad.Zero):
        return tap_p.bind(*primals, spec=spec, role=role), tangent
    return (
        tap_p.bind(value, *others, spec=spec, role=role | Role.SERVED),
        tap_p.bind(tangent, *others, spec=spec, role=role | Role.TANGENT),
    )


def _tap_transpose(
    cotangent: jax.Array, value: object, weight: object, *arrays: jax.Array, spec: RecordSpec, role: Role
) -> list[Any]:
    if not is_collecting() and Role.SERVED not in role:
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
        # Repeating it, as a marker does, would make the function's own results differ between lanes.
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
