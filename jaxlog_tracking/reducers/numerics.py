"""The array arithmetic that reducers share. It runs on the device with `jax.numpy`, and on the host with NumPy.

JAX has no 64-bit numbers by default, so precision comes from elsewhere: floats are scaled by powers of two,
which is exact, and integer sums are held as two 32-bit halves.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

Array: TypeAlias = Any  # a `jax.Array` or a `np.ndarray`, with `xp` the module that goes with it
Axes: TypeAlias = tuple[int, ...]

# Powers of two whose reciprocals are normal float32 numbers too.
SMALLEST = 2.0**-126
LARGEST = 2.0**126


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise NumPy."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or bool(jnp.issubdtype(array.dtype, jnp.floating))


def widened(array: Array) -> Array:
    """The same numbers in a dtype of 32 or 64 bits."""
    if array.dtype.itemsize >= 4:
        return array
    return array.astype(np.float32 if is_float(array) else np.int32)


def as_rounded(array: Array) -> Array:
    """The same array. If it is of narrow floats, what is computed from it is sure to see them as they were rounded.

    On a GPU or a TPU, and for 8 bits on a CPU too, XLA removes a cast to a narrow float that is followed by a cast
    back. A statistic would then see values that never overflowed, or never fell to 0.
    """
    is_narrow = namespace(array) is jnp and is_float(array) and array.dtype.itemsize < 4
    return _rounded_on_device(array) if is_narrow else array


@jax.jit
def _rounded_on_device(array: jax.Array) -> Array:
    def kept_apart(x: jax.Array) -> Array:
        # Unlike a barrier, `reduce_precision` does not make XLA store the array. But where a device computes in
        # a wider format, it has no subnormal numbers and reserves an exponent, which is right only for bfloat16.
        if x.dtype == jnp.bfloat16:
            return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        return jax.lax.optimization_barrier(x)

    if array.dtype.itemsize == 1:
        return kept_apart(array)
    return jax.lax.platform_dependent(array, cpu=lambda x: x, default=kept_apart)


def working_float(*arrays: Array) -> type:
    """float64 where that is free or asked for. Many accelerators are slow at it, or lack it."""
    wide = namespace(*arrays) is np or any(array.dtype.itemsize == 8 for array in arrays)
    return np.float64 if wide else np.float32


def bits_of(x: Array) -> Array:
    """The signed integers that have the bits of these floats, of 32 or 64 bits."""
    if namespace(x) is jnp and x.dtype.itemsize == 8:
        return _bits_of_float64(x)
    return x.view(f"i{x.dtype.itemsize}")


def float_of(bits: Array) -> Array:
    """Undoes `bits_of`."""
    if namespace(bits) is jnp and bits.dtype.itemsize == 8:
        return _float64_of(bits)
    return bits.view(f"f{bits.dtype.itemsize}")


# A TPU emulates 64-bit numbers, and cannot compile a bitcast of them. There the bits are found by arithmetic, in
# which multiplying by these powers of two is exact. It knows one NaN, and no subnormal numbers.
_EXPONENT_STEPS = tuple(2**n for n in range(9, -1, -1))
_INFINITY = 0x7FF << 52


def computed_bits(x: jax.Array) -> jax.Array:
    mantissa, exponent = jnp.abs(x), jnp.full_like(x, 1023, np.int64)
    for step in _EXPONENT_STEPS:
        above, below = mantissa >= 2.0**step, mantissa < 2.0 ** (1 - step)
        mantissa *= jnp.where(above, 2.0**-step, jnp.where(below, 2.0**step, 1))
        exponent += jnp.where(above, step, jnp.where(below, -step, 0))
    bits = jnp.where(x == 0, 0, (exponent << 52) + ((mantissa - 1) * 2.0**52).astype(np.int64))
    bits = jnp.where(jnp.isfinite(x), bits, _INFINITY | jnp.isnan(x).astype(np.int64) << 51)
    return bits | jnp.signbit(x.astype(np.float32)).astype(np.int64) << 63


def computed_float(bits: jax.Array) -> jax.Array:
    stored, fraction = bits >> 52 & 0x7FF, bits & (2**52 - 1)
    x, exponent = 1 + fraction.astype(np.float64) * 2.0**-52, stored - 1023
    for step in _EXPONENT_STEPS:
        x *= jnp.where(jnp.abs(exponent) & step == 0, 1, jnp.where(exponent > 0, 2.0**step, 2.0**-step))
    x = jnp.where(stored == 0x7FF, jnp.where(fraction == 0, np.inf, np.nan), jnp.where(stored == 0, 0, x))
    return jnp.where(bits < 0, -x, x)


@jax.jit
def _bits_of_float64(x: jax.Array) -> Array:
    return jax.lax.platform_dependent(x, tpu=computed_bits, default=lambda x: x.view(np.int64))


@jax.jit
def _float64_of(bits: jax.Array) -> Array:
    return jax.lax.platform_dependent(bits, tpu=computed_float, default=lambda x: x.view(np.float64))


def largest_magnitude(x: Array, axes: Axes) -> Array:
    """`max(abs(x))`, and NaN if there is one. Compared as integers: collectives may pass over a NaN."""
    xp = namespace(x)
    return float_of(xp.asarray(xp.max(bits_of(xp.abs(x)), axes, initial=0)))


def power_of_two_below(x: Array) -> Array:
    """The largest power of two up to `abs(x)`, kept within float32's range; `LARGEST` for NaN."""
    xp = namespace(x)
    return xp.minimum(xp.maximum(without_mantissa(x), SMALLEST), LARGEST)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    xp = namespace(a, b)
    total = a + b
    b_part = total - a
    lost = (a - (total - b_part)) + (b - b_part)
    return total, xp.where(xp.isfinite(total), lost, 0)


def without_mantissa(x: Array) -> Array:
    """The power of two at or below `abs(x)`. `ldexp` goes through `pow`, which need not be exact."""
    return float_of(namespace(x).asarray(bits_of(x) & bits_of(np.array(np.inf, x.dtype))))


def trailing_ones(array: Array, rank: int) -> Array:
    """The array with axes of length 1 added at the end, up to that rank."""
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def rescaled(x: Array, factor: Array) -> Array:
    """`x * factor`, safe to square. XLA would square a constant factor apart, and get 0 or infinity."""
    product = x * factor
    return namespace(product).where(product == 0, 0, product)


def quotient(a: Array, b: Array) -> Array:
    """`a / b`, but finite where there is no weight to divide by."""
    return a / namespace(b).where(b == 0, 1, b)


def extreme(name: str, values: Array, counted: Array | None, axes: Axes) -> Array:
    """The `"min"` or `"max"` of the counted values, in their own dtype."""
    xp = namespace(values)
    if is_float(values):
        lowest, highest = -np.inf, np.inf
    else:
        lowest, highest = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    neutral = np.array(highest if name == "min" else lowest, values.dtype)
    if counted is not None:
        values = xp.where(counted, values, neutral)
    return getattr(xp, name)(values, axes, initial=neutral)


Halves: TypeAlias = tuple[Array, Array]  # upper and lower, in two's complement


def to_halves(x: Array) -> Halves:
    """An integer array as the halves of 64-bit integers."""
    x = widened(x)
    if x.dtype.itemsize == 8:
        return (x >> 32).astype(np.uint32), x.astype(np.uint32)
    upper = x >> 31 if x.dtype.kind == "i" else namespace(x).zeros_like(x)
    return upper.astype(np.uint32), x.astype(np.uint32)


def from_halves(number: Halves) -> Array:
    """The int64 that the halves make."""
    upper, lower = number
    return (upper.astype(np.int64) << 32) | lower.astype(np.int64)


def _add_halves(a: Halves, b: Halves) -> Halves:
    lower = a[1] + b[1]
    return a[0] + b[0] + (lower < a[1]).astype(np.uint32), lower


def multiply_halves(a: Halves, b: Halves) -> Halves:
    """The product, modulo 2**64."""
    a1, a0, b1, b0 = a[1] >> 16, a[1] & 0xFFFF, b[1] >> 16, b[1] & 0xFFFF
    product = a[0] * b[1] + a[1] * b[0] + a1 * b1, a0 * b0
    for middle in (a1 * b0, a0 * b1):
        product = _add_halves(product, (middle >> 16, middle << 16))
    return product


def sum_halves(number: Halves, axes: Axes, bits: int = 32) -> Halves:
    """The sum over `axes`, modulo 2**64. The lower halves use at most so many `bits`."""
    upper, lower = number
    if not axes:
        return number
    if namespace(*number) is np:
        return to_halves(np.asarray(from_halves(number).sum(axes)))
    # Plain sums share one collective across devices. Each is over a limb so narrow that it cannot overflow.
    width = max(1, 32 - math.prod(lower.shape[axis] for axis in axes).bit_length())
    upper = upper.sum(axes, dtype=np.uint32)
    total = upper, jnp.zeros_like(upper)
    for shift in range(0, bits, width):
        limb = ((lower >> shift) & np.uint32(2**width - 1)).sum(axes, dtype=np.uint32)
        total = _add_halves(total, (limb >> (32 - shift) if shift else jnp.zeros_like(limb), limb << shift))
    return total


def words_per_element(dtype: Any) -> int:
    return int(np.dtype(dtype).itemsize) // 4


def to_words(array: jax.Array) -> jax.Array:
    """An array of 32-bit or 64-bit numbers as flat uint32 words, so that one buffer holds any dtype bit for bit."""
    if array.dtype.itemsize == 8:
        upper, lower = to_halves(bits_of(array) if is_float(array) else array)
        return jnp.concatenate([lower[..., None], upper[..., None]], -1).reshape(-1)
    return jax.lax.bitcast_convert_type(array, jnp.uint32).reshape(-1)


def from_words(words: Array, dtype: Any) -> Array:
    """The array whose last axis is spelt by the last axis of `words`."""
    if namespace(words) is np:
        return np.ascontiguousarray(words).view(dtype)
    if words_per_element(dtype) == 1 or not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return words.view(dtype)
    bits = from_halves((words[..., 1::2], words[..., ::2]))
    return float_of(bits) if np.dtype(dtype).kind == "f" else bits.astype(dtype)


Result = TypeVar("Result")


def with_automatic_sharding(fn: Callable[..., Result], *args: Any) -> Result:
    """`fn(*args)`, replicated, with the compiler left to place the steps even on explicit mesh axes."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn(*args)
    replicated = NamedSharding(mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        result: Result = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=replicated)(*args)
    return result


def in_device_memory(value: Any) -> Any:
    """An array that is offloaded to the host's memory has to come back before anything is computed from it."""
    is_offloaded = isinstance(value, jax.Array) and jax.typeof(value).memory_space == jax.memory.Space.Host
    return jax.device_put(value, jax.memory.Space.Device) if is_offloaded else value


def on_one_cpu(special: Callable[..., Result], general: Callable[..., Result], *args: Any) -> Result:
    """`special(*args)` in a program for a single CPU device, and otherwise `general(*args)`.

    A CPU branches and loops for free. On a GPU a branch waits for the host, and across devices each branch or
    loop has collectives of its own. The choice is made when the program is lowered, and leaves no branch in it.
    """
    if any(map(is_on_a_mesh, jax.tree.leaves(args))):
        return general(*args)
    result: Result = jax.lax.platform_dependent(*args, cpu=special, default=general)
    return result


@jax.jit
def computed_once(array: jax.Array) -> jax.Array:
    """The same array. One CPU stores it, and does not repeat its computation in each kernel that reads it."""

    def through_a_branch(x: jax.Array) -> Any:
        # With JAX 0.10, XLA drops a barrier before it makes its kernels, but after it has simplified the branches.
        barrier: Any = jax.lax.optimization_barrier
        return jax.lax.cond(barrier(np.True_), lambda: x, lambda: barrier(x))

    stored: jax.Array = on_one_cpu(through_a_branch, lambda x: x, array)
    return stored


def is_on_a_mesh(array: jax.Array) -> bool:
    return bool(jax.typeof(array).sharding.mesh.size > 1)
