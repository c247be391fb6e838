"""`Moments`, the base of the reducers that sum powers of the values, and how it sums an array in one pass.

The plain sums are right unless they leave a safe range, which they also do if an element is not finite. Only then
are the values summed again, times a factor. One CPU decides that in a branch. Other devices make all sums at once.

The sums are one primitive, so that only the way of the platform in use is traced, and only once all `vmap`s are
known: under one, a branch would always run both of its sides. Another gives the finished value. That fits float32
without a factor, so a CPU can sum again in float64, which takes far less code.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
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
    rescaled,
    widened,
)

# Sums whose magnitude is in this range have neither overflowed nor lost anything that matters to underflow. If
# they are below or above it, one of these factors brings the values in.
_SAFE_RANGE = 2.0**-30, 2.0**45
_FACTORS = np.float32(2.0**80), np.float32(2.0**-80)
# A branch costs a CPU more than the slower sums of float64 do, unless the array has so many elements. Of many keys
# with at most `SHORT_ROW` elements each, such as biases, one is likely to be all zeros, and to take the branch.
_WORTH_A_BRANCH = 2**13
SHORT_ROW = 2**9


class Moments(Reducer):
    """A reducer whose fields are sums of powers of the values."""

    batched = True
    powers: ClassVar[Mapping[str, int]]  # for each field, the power of the values that it grows with

    def is_large(self, shape: tuple[int, ...], axes: Axes) -> bool:
        # The whole array counts, as one pass serves all its keys.
        return bool(axes) and math.prod(shape) >= 2**11

    def measure_large(self, value: jax.Array, weight: jax.Array | None, axes: Axes) -> Fields:
        if weight is None or weight.dtype == bool:
            masks = [] if weight is None else [weight.reshape(weight.shape or (1,) * value.ndim)]
            sums = zip(
                ("factor", *self.powers), _sums_p.bind(value, *masks, reducer=self, axes=axes), strict=True
            )
            return cast(Fields, _in_own_unit(self, dict(sums, weight=total_weight_of(value, weight, axes))))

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

    def finished(self, value: jax.Array, axes: Axes) -> jax.Array:
        """The finished value of an array of floats of up to 32 bits, whose gradient has been stopped."""
        return cast(jax.Array, _finished_p.bind(value, reducer=self, axes=axes)[0])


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
        self.floats, self.common = widened(jnp.asarray(value)), {"weight": total_weight}
        self.weights = None if weight is None else jnp.broadcast_to(weight, value.shape).astype(np.float32)

    def scaled(self) -> Array:
        if self._factor is None:
            return self.floats
        if isinstance(self._factor, np.generic):
            return rescaled(self.floats, self._factor)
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
        again = sums_times(other)
        sums = {name: jnp.where(factor == other, again[name], x) for name, x in sums.items()}
    return [factor, *(sums[name] for name in reducer.powers)]


def _sums_on_a_cpu(
    value: jax.Array, mask: jax.Array | None = None, *, reducer: Moments, axes: Axes
) -> list[jax.Array]:
    sums_times = _summing(reducer, axes, value, mask)
    plain = sums_times(None)
    factor = _safe_factor(reducer, plain)
    sums = jax.lax.cond((factor == 1).all(), lambda: plain, lambda: sums_times(factor))
    return [factor, *(sums[name] for name in reducer.powers)]


def _finish(reducer: Moments, sums: Fields, count: int) -> jax.Array:
    """The value of the plain sums of so many elements."""
    one = np.ones((), next(iter(sums.values())).dtype)
    return cast(jax.Array, reducer.finish(sums | {"peak": one, "weight": one * count}))


def _finished_without_branch(value: jax.Array, *, reducer: Moments, axes: Axes) -> list[jax.Array]:
    if not reducer.is_large(value.shape, axes):
        return [reducer.finish(reducer.measure_all(value, None, axes))]
    factor, *sums = _sums_without_branch(value, reducer=reducer, axes=axes)
    count = math.prod(value.shape[axis] for axis in axes)
    return [_finish(reducer, dict(zip(reducer.powers, sums, strict=True)), count) / factor]


def _finished_on_a_cpu(value: jax.Array, *, reducer: Moments, axes: Axes) -> list[jax.Array]:
    count = math.prod(value.shape[axis] for axis in axes)

    def sums_in(dtype: type) -> Fields:
        return reducer.measure_batch(_Unscaled(value.astype(dtype), None, axes, dtype(count), None))

    # Without `disable_jit`, each function of `jax.numpy` would be traced and lowered apart for each shape.
    with jax.enable_x64(), jax.disable_jit():
        if value.size < _WORTH_A_BRANCH or count <= SHORT_ROW:
            sums = sums_in(np.float64)
        else:
            # Otherwise the branch may get another layout than the plain sums, and so a second copy of the array.
            value = with_layout_constraint(value, Layout(tuple(range(value.ndim))))
            plain = sums_in(np.float32)
            sums = jax.lax.cond(
                _is_safe(reducer, plain).all(),
                lambda: {name: x.astype(np.float64) for name, x in plain.items()},
                lambda: sums_in(np.float64),
            )
        return [_finish(reducer, sums, count).astype(np.float32)]


def _is_for_one_device(context: Any) -> bool:
    """Whether the program that is being lowered is sure to run on one. If in doubt, the general way is always right.

    Across devices, each branch would have collectives of its own, and with `in_shardings` no type tells of them. An
    exported program may be run on any devices, and must not hold a layout constraint.
    """
    module = context.module_context
    is_exported = getattr(module.lowering_parameters, "for_export", True)
    return getattr(module.axis_context, "num_devices", None) == 1 and not is_exported


def _primitive(
    name: str, general: Callable[..., Any], on_a_cpu: Callable[..., Any], count: Callable[[Moments], int]
) -> Primitive:
    """A primitive with `count(reducer)` results, each like a sum over `axes`.

    Its operands are values and perhaps a mask of their rank. They come from `stop_gradient`, so it needs no derivative.
    """

    def types(*operands: Any, reducer: Moments, axes: Axes) -> list[Any]:
        def one_sum(value: jax.Array, *masks: jax.Array) -> jax.Array:
            terms = jnp.where(masks[0], value, 0) if masks else value
            return jax.lax.reduce_sum(jax.lax.convert_element_type(terms, np.float32), axes)

        return list(jax.make_jaxpr(one_sum)(*operands).out_avals) * count(reducer)

    def in_lanes(
        axis_data: Any,
        operands: Sequence[jax.Array],
        dims: Sequence[int | None],
        *,
        reducer: Moments,
        axes: Axes,
    ) -> tuple[list[jax.Array], list[int | None]]:
        """The rule for `vmap`. The axis of its lanes is one more to keep, and stays where the values have it."""
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, reducer=reducer, axes=axes), [None] * count(reducer)
        lanes = dims[0] or 0
        moved = [
            x
            if dim == lanes
            else jnp.moveaxis(
                batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis), 0, lanes
            )
            for x, dim in zip(operands, dims, strict=True)
        ]
        results = primitive.bind(*moved, reducer=reducer, axes=tuple(axis + (axis >= lanes) for axis in axes))
        return results, [lanes - sum(axis < lanes for axis in axes)] * count(reducer)

    def lower_for_cpus(context: Any, *operands: Any, **params: Any) -> Any:
        way = on_a_cpu if _is_for_one_device(context) else general
        return mlir.lower_fun(way, multiple_results=True)(context, *operands, **params)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(general)
    primitive.def_abstract_eval(types)
    batching.fancy_primitive_batchers[primitive] = in_lanes
    mlir.register_lowering(primitive, mlir.lower_fun(general, multiple_results=True))
    mlir.register_lowering(primitive, lower_for_cpus, platform="cpu")
    return primitive


_sums_p = _primitive(
    "jaxlog_sums", _sums_without_branch, _sums_on_a_cpu, lambda reducer: 1 + len(reducer.powers)
)
_finished_p = _primitive("jaxlog_finished", _finished_without_branch, _finished_on_a_cpu, lambda reducer: 1)
