"""What reducers compute from: raw `Elements`, or a `Stack` of partial states.

Every partial state has two fields. `weight` is the sum of the weights. `peak` is the largest magnitude among
the elements that count: 0 only if there are none, and not finite if one of them is not. Sums are kept in
units of the power of two below `peak`, which is exact and keeps squares from overflowing or vanishing.
"""

import math
from typing import TypeAlias

import numpy as np

from jaxlog_tracking.buffers import integers
from jaxlog_tracking.buffers.arrays import (
    SMALLEST,
    Array,
    Axes,
    is_float,
    largest_magnitude,
    namespace,
    power_of_two_below,
    two_sum,
    widened,
    working_float,
)

Fields: TypeAlias = dict[str, Array]


def unit_of(fields: Fields) -> Array:
    return power_of_two_below(fields["peak"])


def sum_in(fields: Fields, name: str) -> Array:
    """A sum with the correction that merging has kept for it."""
    return fields[name] + fields[f"{name}_lost"] if f"{name}_lost" in fields else fields[name]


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


class Elements:
    """An array and its weight, to be reduced over `axes`."""

    def __init__(self, value: Array, weight: Array | None, axes: Axes) -> None:
        xp = self.xp = namespace(value, weight)
        self.axes = axes
        self.raw = widened(xp.asarray(value))
        self.given_weight = None if weight is None else xp.broadcast_to(weight, value.shape)
        dtype = working_float(self.raw) if weight is None else working_float(self.raw, weight)
        self.floats = self.raw.astype(dtype)
        magnitudes = xp.maximum(xp.abs(self.floats), SMALLEST)
        if self.given_weight is None:
            self.weights = self.counted = None
            peak = largest_magnitude(magnitudes, axes)
            total_weight = xp.full_like(peak, math.prod(value.shape[axis] for axis in axes))
        else:
            self.weights = self.given_weight.astype(dtype)
            self.counted = self.weights != 0
            self.floats = xp.where(self.counted, self.floats, 0)
            total_weight = xp.sum(self.weights, axes)
            peak = largest_magnitude(xp.where(self.counted, magnitudes, 0), axes)
            peak = xp.where(xp.isfinite(total_weight), peak, np.nan)
        self.common = {"peak": peak, "weight": total_weight}

    def spread(self, reduced: Array) -> Array:
        """A reduced array, shaped to broadcast against the elements."""
        return self.xp.expand_dims(reduced, self.axes)

    def scaled(self) -> Array:
        return self.floats * self.spread(1 / unit_of(self.common))

    def sum(self, terms: Array) -> Array:
        return self.xp.sum(terms if self.weights is None else terms * self.weights, self.axes)

    def exact_sum(self) -> integers.Halves | None:
        """The weighted sum, if both values and weights are integers."""
        weight = self.given_weight
        if is_float(self.raw) or (weight is not None and is_float(weight)):
            return None
        terms = integers.halves(self.raw)
        if weight is not None:
            terms = integers.multiply(terms, integers.halves(weight))
        return integers.total(terms, self.axes)


class Stack:
    """Partial states, to be merged along axis 0."""

    def __init__(self, fields: Fields) -> None:
        self.xp = namespace(*fields.values())
        self.fields = fields
        self.counted = fields["peak"] != 0
        self.common = {"peak": largest_magnitude(fields["peak"], (0,))}
        # What takes each part from its own unit to that of the whole.
        self.ratio = unit_of(fields) / unit_of(self.common)[None]
        self.common |= self.sum("weight")

    def sum(self, name: str, factor: Array = 1, plus: Array = 0) -> Fields:
        """The sum of `field * factor + plus`, and what it lost to rounding, so that long loops lose nothing."""
        terms = self.fields[name] * factor
        small = self.fields.get(f"{name}_lost", self.xp.zeros_like(terms)) * factor + plus
        total, lost = two_sum(terms[0], terms[1]) if len(terms) == 2 else (terms.sum(0), 0)
        total, lost = two_sum(total, lost + small.sum(0))
        return {name: total, f"{name}_lost": lost}
