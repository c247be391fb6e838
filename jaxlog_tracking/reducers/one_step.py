"""A statistic of one step's array, finished on the device, as `probe` and `watch` take it for each of many arrays.

It is rarely merged with another, so it needs no partial state. That matters, because XLA makes kernels for the
arithmetic on each array's few numbers, and those cost more to compile and to run than the pass over the array.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.reducers.base import Partial, Reducer, measure
from jaxlog_tracking.reducers.numerics import (
    Axes,
    as_rounded,
    largest_magnitude,
    rescaled,
    with_automatic_sharding,
    without_mantissa,
)
from jaxlog_tracking.reducers.power_sums import Moments


def statistic(value: jax.Array, reducer: Reducer, keep: Axes = ()) -> Any:
    """What the reducer's `finish` gives for an array of floats, for each index of the axes in `keep`."""
    value, axes = jax.lax.stop_gradient(value), tuple(axis for axis in range(value.ndim) if axis not in keep)
    if not isinstance(reducer, Moments):
        return reducer.finish(measure(value, reducer.state, keep=keep).for_finishing())
    if value.dtype != np.float64:
        return reducer.finished(as_rounded(value), axes)
    # Reducers rescale only within float32's range, and the squares of float64 can overflow beyond it.
    tiny = float(np.finfo(value.dtype).tiny)
    factor = 1 / without_mantissa(largest_magnitude(value, axes)).clip(tiny, 1 / tiny)
    scaled = rescaled(value, jnp.expand_dims(factor, axes))
    return reducer.finish(measure(scaled, reducer, keep=keep).fields) / factor


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Condensed:
    """Takes the place of a partial state until that has to be merged: the statistic of `count` elements for each key.

    The reducer must be `repeatable`, so that the statistic of these values is that of all their elements.
    """

    values: jax.Array
    count: int = field(metadata={"static": True})
    reducer: Reducer = field(metadata={"static": True})

    @classmethod
    def of(cls, array: jax.Array, reducer: Reducer) -> "Condensed":
        return cls(_over(array, reducer, array.ndim), array.size, reducer)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def over(self, axes: int) -> "Condensed":
        """With so many leading axes merged."""
        values = _over(self.values, self.reducer, axes) if axes else self.values
        return Condensed(values, self.count * math.prod(self.shape[:axes]), self.reducer)

    def as_partial(self) -> Partial:
        return measure(self.values, self.reducer, np.float32(self.count), tuple(range(len(self.shape))))


# Jitted so that layers of one shape share a trace.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _over(values: jax.Array, reducer: Reducer, axes: int) -> Any:
    return with_automatic_sharding(lambda x: statistic(x, reducer, tuple(range(axes, x.ndim))), values)


def joined(parts: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """The concatenation, in the widest of their dtypes."""
    dtype = max((x.dtype for x in parts), key=lambda dtype: dtype.itemsize)
    return jax.lax.concatenate([x if x.dtype == dtype else x.astype(dtype) for x in parts], axis)
