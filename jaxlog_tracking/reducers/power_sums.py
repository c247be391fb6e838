"""`Moments`, the base of the reducers that sum powers of the values, and how it sums an array in one pass.

The plain sums are right unless they leave a safe range, which they also do if an element is not finite. Only then
are the values summed again, times a factor. One CPU decides that in a branch. Other devices make all sums at once.

The sums are one primitive, so that only the way of the platform in use is traced, and only once all `vmap`s are
known: under one, a branch would always run both of its sides.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxlog_tracking.reducers.base import Elements, Fields, Reducer, unit_of
from jaxlog_tracking.reducers.numerics import (
    LARGEST,
    SMALLEST,
    Array,
    Axes,
    is_float,
    is_on_a_mesh,
    on_one_cpu,
)

# Sums whose magnitude is in this range have neither overflowed nor lost anything that matters to underflow. If
# they are below or above it, one of these factors brings the values in.
_SAFE_RANGE = 2.0**-30, 2.0**45
_FACTORS = np.float32(2.0**80), np.float32(2.0**-80)


class Moments(Reducer):
    """A reducer whose fields are sums of powers of the values."""

    batched = True
    powers: ClassVar[Mapping[str, int]]  # for each field, the power of the values that it grows with

    def is_large(self, shape: tuple[int, ...], axes: Axes) -> bool:
        # The whole array counts, as one pass serves all its keys.
        return bool(axes) and math.prod(shape) >= 2**11

    def measure_large(self, value: jax.Array, weight: jax.Array | None, axes: Axes) -> Fields:
        if weight is None or weight.dtype == bool:
            return cast(Fields, _in_own_unit(self, self.sum_powers(value, axes, weight)))

        # Other weights have a range of their own to mind, so no factor would do.
        def carefully(value: jax.Array) -> Fields:
            return self.measure_all(value, weight, axes)

        def carefully_if_needed(value: jax.Array) -> Fields:
            total = total_weight_of(value, weight, axes)
            sums, ones = self.measure_batch(_Unscaled(value, weight, axes, total, None)), jnp.ones_like(total)
            fields = _in_own_unit(self, sums | {"factor": ones, "weight": total})
            is_safe = _is_safe(self, sums) & (abs(total) > 2.0**-10) & (abs(total) < _SAFE_RANGE[1])
            if is_float(weight):
                fields, is_safe = fields | {"scale": ones}, is_safe & (_size(self, sums) >= _SAFE_RANGE[0])
            chosen: Fields = jax.lax.cond(is_safe.all(), lambda: fields, lambda: carefully(value))
            return chosen

        return on_one_cpu(carefully_if_needed, carefully, value)

    def sum_powers(self, value: jax.Array, axes: Axes, mask: jax.Array | None = None) -> Fields:
        """The `weight` of a large array, and the sums of its values times `factor`. They cannot be merged yet."""
        masks = [] if mask is None else [mask.reshape(mask.shape or (1,) * value.ndim)]
        sums = _sums_p.bind(value, *masks, reducer=self, axes=axes)
        return dict(
            zip(("factor", *self.powers), sums, strict=True), weight=total_weight_of(value, mask, axes)
        )


class _Unscaled(Elements):
    """Elements times a factor that is guessed, which saves the pass that finds their peak."""

    def __init__(
        self,
        value: jax.Array,
        weight: jax.Array | None,
        axes: Axes,
        total_weight: Array,
        factor: Array | None,
    ) -> None:
        self.xp, self.axes, self.raw, self.given_weight, self._factor = jnp, axes, value, weight, factor
        self.floats, self.common = jnp.asarray(value, np.float32), {"weight": total_weight}
        self.weights = None if weight is None else jnp.broadcast_to(weight, value.shape).astype(np.float32)

    def scaled(self) -> Array:
        if self._factor is None:
            return self.floats
        factor, self._factor = self._factor, lookalike(self._factor)
        return self.floats * self.spread(factor)

    def weighted(self, terms: Array) -> Array:
        if self.given_weight is not None and self.given_weight.dtype == bool:
            return jnp.where(self.given_weight, terms, 0)
        return super().weighted(terms)


def lookalike(x: Array) -> Array:
    """The same finite number, which XLA takes for another. It stores an array whole if two sums share it."""
    return x + 0 * x


def total_weight_of(value: jax.Array, weight: jax.Array | None, axes: Axes) -> jax.Array:
    """The sum of the weights, broadcast to the values, over `axes`. Without weights, each element counts once."""
    shape = value.shape
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    if weight is None:
        return jnp.full_like(value, float(math.prod(shape[axis] for axis in axes)), np.float32, kept)
    weight = weight.reshape(weight.shape or (1,) * len(shape))
    repeats = math.prod(shape[axis] // weight.shape[axis] for axis in axes)
    axis = max(axes, key=weight.shape.__getitem__)
    if weight.dtype == bool and not is_on_a_mesh(weight):
        # A CPU would first widen the whole mask. So it is counted in bytes, in groups too small to overflow one.
        length = weight.shape[axis]
        group = next(size for size in range(255, 0, -1) if length % size == 0)
        grouped = weight.astype(np.uint8).reshape(
            *weight.shape[:axis], group, length // group, *weight.shape[axis + 1 :]
        )
        weight = grouped.sum(axis, dtype=np.uint8)
    return jnp.broadcast_to(weight.sum(axes, dtype=np.float32) * float(repeats), kept)


def _size(reducer: Moments, sums: Fields) -> jax.Array:
    """How large the sums are, in the unit of the values."""
    sizes = [(jnp.sqrt if power == 2 else abs)(abs(sums[name])) for name, power in reducer.powers.items()]
    return functools.reduce(jnp.maximum, sizes)


# The next three are jitted so that arrays of all shapes share their traces.
@functools.partial(jax.jit, static_argnums=0)
def _is_safe(reducer: Moments, sums: Fields) -> Array:
    lowest, highest = _SAFE_RANGE
    sizes = [(abs(sums[name]), power) for name, power in reducer.powers.items()]
    fits = functools.reduce(operator.and_, [size < highest**power for size, power in sizes])
    if 2 not in reducer.powers.values():
        return fits
    return fits & functools.reduce(operator.or_, [size >= lowest**power for size, power in sizes])


@functools.partial(jax.jit, static_argnums=0)
def _safe_factor(reducer: Moments, sums: Fields) -> jax.Array:
    """What to multiply the values by, going by their plain sums."""
    is_small = functools.reduce(operator.and_, [abs(sums[name]) < 1 for name in reducer.powers])
    return jnp.where(_is_safe(reducer, sums), 1, jnp.where(is_small, *_FACTORS))


@functools.partial(jax.jit, static_argnums=0)
def _in_own_unit(reducer: Moments, sums: Fields) -> Fields:
    """The size of the sums stands in for the peak. They go into its unit, so that merging them cannot overflow."""
    size, unit = _size(reducer, sums), 1 / sums["factor"]
    peak = jnp.where(jnp.isfinite(size), (size * unit).clip(SMALLEST, LARGEST), size)
    fields = {"peak": jnp.where(sums["weight"] == 0, 0, peak), "weight": sums["weight"]}
    ratio = unit / unit_of(fields)
    for name, power in reducer.powers.items():
        fields[name] = jnp.where(sums[name] == 0, 0, sums[name] * ratio * (ratio if power == 2 else 1))
    return fields


def _summing(reducer: Moments, axes: Axes, value: jax.Array, mask: jax.Array | None) -> Callable[..., Fields]:
    """A function from a factor, or `None`, to the sums of the values times that."""
    total_weight = total_weight_of(value, mask, axes)
    return lambda factor: reducer.measure_batch(_Unscaled(value, mask, axes, total_weight, factor))


def _sums_without_branch(
    value: jax.Array, mask: jax.Array | None = None, *, reducer: Moments, axes: Axes
) -> list[jax.Array]:
    """The factor, and each sum. An accelerator makes the sums for all three factors in one pass."""
    sums_times = _summing(reducer, axes, value, mask)
    sums = sums_times(None)
    factor = _safe_factor(reducer, sums)
    for other in _FACTORS:
        again = sums_times(jnp.full_like(factor, other))
        sums = {name: jnp.where(factor == other, again[name], x) for name, x in sums.items()}
    return [factor, *(sums[name] for name in reducer.powers)]


def _sums_on_a_cpu(
    value: jax.Array, mask: jax.Array | None = None, *, reducer: Moments, axes: Axes
) -> list[jax.Array]:
    if is_on_a_mesh(value):  # There each branch would have collectives of its own.
        return _sums_without_branch(value, mask, reducer=reducer, axes=axes)
    sums_times = _summing(reducer, axes, value, mask)
    plain = sums_times(None)
    factor = _safe_factor(reducer, plain)
    sums = jax.lax.cond((factor == 1).all(), lambda: plain, lambda: sums_times(factor))
    return [factor, *(sums[name] for name in reducer.powers)]


def _types_of_sums(*operands: Any, reducer: Moments, axes: Axes) -> list[Any]:
    def one_sum(value: jax.Array, *masks: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(masks[0], value, 0) if masks else value, axes, np.float32)

    return list(jax.make_jaxpr(one_sum)(*operands).out_avals) * (1 + len(reducer.powers))


def _sums_in_lanes(
    axis_data: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, reducer: Moments, axes: Axes
) -> tuple[list[jax.Array], list[int | None]]:
    """The rule for `vmap`. The axis of its lanes is one more to keep, and stays where the values have it."""
    count = 1 + len(reducer.powers)
    if all(dim is None for dim in dims):
        return _sums_p.bind(*operands, reducer=reducer, axes=axes), [None] * count
    lanes = dims[0] or 0
    moved = [
        x
        if dim == lanes
        else jnp.moveaxis(
            batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis), 0, lanes
        )
        for x, dim in zip(operands, dims, strict=True)
    ]
    sums = _sums_p.bind(*moved, reducer=reducer, axes=tuple(axis + (axis >= lanes) for axis in axes))
    return sums, [lanes - sum(axis < lanes for axis in axes)] * count


# Its operands are values and perhaps a mask of their rank. They come from `stop_gradient`, so it needs no derivative.
_sums_p = Primitive("jaxlog_sums")
_sums_p.multiple_results = True
_sums_p.def_impl(_sums_without_branch)
_sums_p.def_abstract_eval(_types_of_sums)
batching.fancy_primitive_batchers[_sums_p] = _sums_in_lanes
mlir.register_lowering(_sums_p, mlir.lower_fun(_sums_without_branch, multiple_results=True))
mlir.register_lowering(_sums_p, mlir.lower_fun(_sums_on_a_cpu, multiple_results=True), platform="cpu")
