"""Array arithmetic that runs both on the device, with `jax.numpy`, and on the host, with NumPy."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any  # a `jax.Array` or a `np.ndarray`, with `xp` the module that goes with it
Axes: TypeAlias = tuple[int, ...]

# Powers of two whose reciprocals are normal float32 numbers too.
SMALLEST = 2.0**-126
LARGEST = 2.0**126


def namespace(*arrays: Array) -> Any:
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


def working_float(*arrays: Array) -> type:
    """float64 where that is free or asked for. Many accelerators are slow at it, or lack it."""
    wide = namespace(*arrays) is np or any(array.dtype.itemsize == 8 for array in arrays)
    return np.float64 if wide else np.float32


def _bits(x: Array) -> Array:
    return x.view(f"i{x.dtype.itemsize}")


def largest_magnitude(x: Array, axes: Axes) -> Array:
    """`max(abs(x))`, and NaN if there is one. Compared as integers: collectives may pass over a NaN."""
    xp = namespace(x)
    return xp.asarray(xp.max(_bits(xp.abs(x)), axes, initial=0)).view(x.dtype)


def power_of_two_below(x: Array) -> Array:
    """The largest power of two up to `abs(x)`, kept within float32's range; `LARGEST` for NaN."""
    xp = namespace(x)
    exponent_mask = _bits(np.array(np.inf, x.dtype))
    power = xp.asarray(_bits(x) & exponent_mask).view(x.dtype)
    return xp.minimum(xp.maximum(power, SMALLEST), LARGEST)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    xp = namespace(a, b)
    total = a + b
    b_part = total - a
    lost = (a - (total - b_part)) + (b - b_part)
    return total, xp.where(xp.isfinite(total), lost, 0)
