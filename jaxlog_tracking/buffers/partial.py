"""`Partial`: the mergeable state of one reducer, on the device or on the host."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers import reducers
from jaxlog_tracking.buffers.arrays import Array, Axes, is_float, namespace
from jaxlog_tracking.buffers.histogram import HistogramReducer
from jaxlog_tracking.buffers.operands import Elements, Fields, Stack, sum_in
from jaxlog_tracking.tree.sharding import with_automatic_sharding

REDUCERS: dict[str, reducers.Reducer] = {
    "mean": reducers.Mean(),
    "sum": reducers.Sum(),
    "min": reducers.Extreme("min"),
    "max": reducers.Extreme("max"),
    "std": reducers.Std(),
    "rms": reducers.Rms(),
    "last": reducers.Last(),
    "rate": reducers.Rate(),
    "histogram": HistogramReducer(),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Partial:
    """State for as many keys as `shape` has places. Where its fields are all zero, it is empty."""

    fields: Fields
    reducer: str = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.fields["peak"].shape)

    @property
    def counted(self) -> Array:
        """Where any element had weight."""
        return self.fields["peak"] != 0

    @property
    def weight(self) -> Array:
        return sum_in(self.fields, "weight")

    def map(self, fn: Callable[[Array], Array]) -> "Partial":
        return Partial({name: fn(array) for name, array in self.fields.items()}, self.reducer)

    def only(self, keep: Array) -> "Partial":
        """Emptied where `keep`, a scalar or an array of this shape, is false."""
        xp = namespace(keep, self.fields["peak"])
        keep = xp.broadcast_to(keep, self.shape)
        return self.map(lambda x: xp.where(_trailing_ones(keep, x.ndim), x, xp.zeros_like(x)))


def _trailing_ones(array: Array, rank: int) -> Array:
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def measure(value: Any, reducer: str, weight: Any = None, keep: Axes = ()) -> Partial:
    """On the device: reduce all axes of `value` but `keep`, which become key axes in their own order."""
    operands = jax.lax.stop_gradient((jnp.asarray(value), None if weight is None else jnp.asarray(weight)))
    kept = tuple(axis % operands[0].ndim for axis in keep)
    return with_automatic_sharding(
        functools.partial(_compiled_measure, reducer=reducer, keep=kept), *operands
    )


def measure_on_host(value: Array, reducer: str, weight: Array | None = None, keep: Axes = ()) -> Partial:
    with np.errstate(all="ignore"):
        return _measure(value, weight, reducer, keep)


def _measure(value: Array, weight: Array | None, reducer: str, keep: Axes) -> Partial:
    elements = Elements(value, weight, tuple(axis for axis in range(value.ndim) if axis not in keep))
    return Partial(elements.common | REDUCERS[reducer].measure(elements), reducer)


# Layers of one shape then share a trace.
_compiled_measure: Callable[..., Partial] = jax.jit(_measure, static_argnames=("reducer", "keep"))


def collapse(partial: Partial, count: int = 1) -> Partial:
    """Merge the first `count` key axes away."""
    if count == 0:
        return partial
    if namespace(partial.fields["peak"]) is jnp:
        return with_automatic_sharding(functools.partial(_compiled_collapse, count=count), partial)
    with np.errstate(all="ignore"):
        return _collapse(partial, count)


def _collapse(partial: Partial, count: int) -> Partial:
    for _ in range(count):
        if partial.shape[0] == 0:
            partial = partial.map(lambda x: namespace(x).zeros((1, *x.shape[1:]), x.dtype))
        stack = Stack(partial.fields)
        partial = Partial(stack.common | REDUCERS[partial.reducer].combine(stack), partial.reducer)
    return partial


_compiled_collapse: Callable[..., Partial] = jax.jit(_collapse, static_argnames="count")


def merge(a: Partial, b: Partial) -> Partial:
    """The state of the elements of both. Merging the result with either again keeps its structure."""
    xp = namespace(a.fields["peak"], b.fields["peak"])
    floats = np.promote_types(a.fields["peak"].dtype, b.fields["peak"].dtype)
    stacked = {}
    # An exact integer sum is dropped once floats join it. A missing rounding correction is zero.
    for name in {**a.fields, **b.fields}:
        if name.endswith("_lost"):
            pair = [p.fields.get(name, xp.zeros_like(p.fields["peak"])) for p in (a, b)]
        elif name in a.fields and name in b.fields:
            pair = [a.fields[name], b.fields[name]]
        else:
            continue
        same_integers = pair[0].dtype == pair[1].dtype and not is_float(pair[0])
        # Not `stack`, which fails under a vmap over an explicit mesh axis.
        stacked[name] = xp.concatenate([(x if same_integers else x.astype(floats))[None] for x in pair])
    return collapse(Partial(stacked, a.reducer))
