"""Exact 64-bit integer sums, held as two uint32 halves because JAX has no int64 by default."""

from typing import TypeAlias

import jax
import numpy as np

from jaxlog_tracking.buffers.arrays import Array, Axes, namespace, widened

Halves: TypeAlias = tuple[Array, Array]  # upper and lower, in two's complement


def halves(x: Array) -> Halves:
    x = widened(x)
    if x.dtype.itemsize == 8:
        return (x >> 32).astype(np.uint32), x.astype(np.uint32)
    upper = x >> 31 if x.dtype.kind == "i" else namespace(x).zeros_like(x)
    return upper.astype(np.uint32), x.astype(np.uint32)


def joined(number: Halves) -> Array:
    """On the host: the int64 that the halves make."""
    upper, lower = number
    return (upper.astype(np.int64) << 32) | lower.astype(np.int64)


def _add(a: Halves, b: Halves) -> Halves:
    lower = a[1] + b[1]
    return a[0] + b[0] + (lower < a[1]).astype(np.uint32), lower


def multiply(a: Halves, b: Halves) -> Halves:
    a1, a0, b1, b0 = a[1] >> 16, a[1] & 0xFFFF, b[1] >> 16, b[1] & 0xFFFF
    product = a[0] * b[1] + a[1] * b[0] + a1 * b1, a0 * b0
    for middle in (a1 * b0, a0 * b1):
        product = _add(product, (middle >> 16, middle << 16))
    return product


def total(number: Halves, axes: Axes) -> Halves:
    if not axes:
        return number
    if namespace(*number) is np:
        return halves(np.asarray(joined(number).sum(axes)))
    zero = np.uint32(0)
    upper, lower = jax.lax.reduce(number, (zero, zero), _add, axes)
    return upper, lower
