"""Quantiles in fixed memory, to within 0.8% of their value and 1% of the range of all values.

Elements are counted by sign and magnitude, in slots of one of two kinds.

- *Logarithmic* slots go by the leading bits of a float32. The octaves next to the largest magnitude have 64 slots
  each, so the middle of a slot is within 0.8% of all that is in it. Each octave below those has one slot.
- *Linear* slots are the bins of a histogram from the least magnitude to the largest. They are used for as long as
  all values have one sign and a bin is under 0.8% of each. Beyond that the range is most of the largest magnitude,
  so the logarithmic slots are within 1% of it.

Each slot lies whole in a slot of any state that it is merged into, so no count is ever split.
"""

import re

import numpy as np

from jaxlog_tracking.reducers.base import Elements, Fields, Reducer, Stack
from jaxlog_tracking.reducers.histogram import Counting, bins_of, count_slots, grid_of, left_edges
from jaxlog_tracking.reducers.numerics import (
    Array,
    extreme,
    is_float,
    namespace,
    without_mantissa,
    working_float,
)

# A window keeps the values themselves while each call gave one number, up to this many.
EXACT_STEPS = 10_000

_FINE_OCTAVES = 24  # over six decades
_FINE_BITS = 6
_SHIFT = 23 - _FINE_BITS
# For one sign: a slot for each exponent, the fine slots, and infinity. Negative slots mirror them.
_COARSE = 255
_HALF = _COARSE + (_FINE_OCTAVES << _FINE_BITS) + 1
_LINEAR = _HALF - 1
_SLOTS = np.arange(2 * _HALF, dtype=np.int32)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Quantile(Counting):
    """The value below which `percent` of the weight lies."""

    def __init__(self, name: str, percent: float) -> None:
        self.name, self.percent = name, percent

    @property
    def state(self) -> Reducer:
        return Quantile("median", 50.0)

    def measure_batch(self, elements: Elements) -> Fields:
        xp, axes = elements.xp, elements.axes
        finite = xp.isfinite(elements.floats)
        counted = finite if elements.counted is None else finite & elements.counted
        ends = {name: extreme(name, elements.raw, counted, axes) for name in ("min", "max")}
        width = _linear_width(ends, elements.floats.dtype)
        slots = _slots(
            _magnitude(elements.floats if is_float(elements.raw) else elements.raw),
            elements.floats,
            {name: elements.spread(x) for name, x in ends.items()},
            elements.spread(width),
        )
        slots = xp.where(elements.floats < 0, _HALF - 1 - slots, _HALF + slots)
        # Fractional weights can add up to whole ones in every slot, so the slots cannot tell.
        weight, fractional = elements.given_weight, xp.zeros_like(elements.common["peak"])
        if weight is not None and is_float(weight):
            fractional = (weight != xp.round(weight)).astype(fractional.dtype).max(axes, initial=0)
        counts = self.count(slots, elements, 2 * _HALF)["counts"]
        return ends | {"counts": counts, "fractional": _joined(width, fractional != 0)}

    def merge_batch(self, stack: Stack) -> Fields:
        xp, parts = stack.xp, stack.fields
        ends = {name: extreme(name, parts[name], stack.counted, (0,)) for name in ("min", "max")}
        widths, fractional = _parted(parts)
        has_values = stack.counted & (parts["min"] <= parts["max"])
        width = _linear_width(ends, widths.dtype, xp.where(has_values, widths, 0).max(0))
        width = xp.where((has_values & (widths == 0)).any(0), 0, width)
        merged = {name: x[None, ..., None] for name, x in ends.items()}
        half = _slots(*_magnitudes(parts, _SLOTS[:_HALF]), merged, width[None, ..., None])
        slots = xp.concatenate([_HALF - 1 - half[..., ::-1], _HALF + half], -1)
        counts = count_slots(slots, parts["counts"], (0, slots.ndim - 1), 2 * _HALF)
        return ends | {"counts": counts, "fractional": _joined(width, fractional.any(0))}

    def finish(self, fields: Fields) -> Array:
        return self.of_slots(fields, _SLOTS)

    def of_slots(self, fields: Fields, used: np.ndarray) -> Array:
        """As `finish`, for counts that have been cut down to the slots in `used`."""
        xp, dtype = namespace(fields["peak"]), fields["peak"].dtype
        magnitudes = _magnitudes(fields, np.where(used < _HALF, _HALF - 1 - used, used - _HALF))[1]
        values = xp.where(np.broadcast_to(used < _HALF, magnitudes.shape), -magnitudes + 0, magnitudes)
        if not is_float(fields["min"]):  # Small integers have a slot each, and come back as they are.
            values = xp.trunc(values)
        low, high = (fields[name].astype(dtype)[..., None] for name in ("min", "max"))
        ends = {0: low, 100: high}.get(self.percent)  # type: ignore[call-overload]
        values = xp.where(xp.isinf(values), values, xp.clip(values, low, high) if ends is None else ends)
        found = self._of_sorted(values, self.counts_in(fields), ~_parted(fields)[1][..., None])
        return xp.where(xp.isnan(fields["peak"]), np.nan, found)

    def of_values(self, values: np.ndarray, weights: np.ndarray) -> Array:
        """The exact quantile over the last axis."""
        order, are_whole = np.argsort(values), (weights == np.round(weights)).all(-1, keepdims=True)
        found = self._of_sorted(
            np.take_along_axis(values, order, -1), np.take_along_axis(weights, order, -1), are_whole
        )
        return np.where((np.isnan(values) & (weights != 0)).any(-1), np.nan, found)

    def _of_sorted(self, values: Array, weights: Array, are_whole: Array) -> Array:
        """Whole weights repeat a value, and the result is `np.quantile`'s. For others it is the inverted CDF."""
        xp = namespace(values, weights)
        below = xp.cumsum(weights, -1)
        total = below[..., -1:]
        rank = self.percent / 100 * xp.where(are_whole, total - 1, total)

        def first(reached: Array) -> Array:
            return xp.take_along_axis(
                values, (((below >= total) | reached) & (weights > 0)).argmax(-1, keepdims=True), -1
            )

        low = first(xp.where(are_whole, below > xp.floor(rank), below >= rank))
        high, part = first(below > xp.ceil(rank)), rank - xp.floor(rank)
        return xp.where(are_whole & (part > 0) & (low != high), low * (1 - part) + high * part, low)[..., 0]


def quantile_named(name: str) -> Quantile | None:
    """The reducer for `"median"`, or for a name from `"p0"` to `"p100"`."""
    found = re.fullmatch(r"p([0-9]+(?:\.[0-9]+)?)", "p50" if name == "median" else name)
    return Quantile(name, float(found[1])) if found and float(found[1]) <= 100 else None


def _bits(x: Array) -> Array:
    xp = namespace(x)
    return xp.asarray(xp.minimum(xp.abs(x.astype(working_float(x))), _LARGEST_FLOAT).astype(np.float32)).view(
        np.int32
    )


def _first_fine_exponent(ends: Fields) -> Array:
    xp = namespace(ends["min"])
    largest = xp.maximum(_bits(ends["min"]), _bits(ends["max"]))
    return xp.maximum((largest >> 23) - (_FINE_OCTAVES - 1), 1)


# Checkpoints hold these states, so they cannot get another field. With logarithmic slots, `fractional` is 1 if
# some weight was not whole, and otherwise 0. With linear ones it is minus their width, times 1.5 in the first case.
def _joined(width: Array, fractional: Array) -> Array:
    flag = fractional.astype(width.dtype)
    return namespace(width).where(width > 0, -width * (1 + flag / 2), flag)


def _parted(fields: Fields) -> tuple[Array, Array]:
    """The width of the linear slots, or 0 if they are logarithmic; and whether some weight was not whole."""
    joined = fields["fractional"]
    width = namespace(joined).where(joined < 0, without_mantissa(joined), 0)
    return width, joined != -width


def _magnitude(x: Array) -> Array:
    """The absolute value. That of the least integer fits only in an unsigned dtype."""
    magnitude = namespace(x).abs(x)
    return magnitude.astype(f"u{x.dtype.itemsize}") if x.dtype.kind == "i" else magnitude


def _least_magnitude(ends: Fields) -> Array:
    return namespace(ends["min"]).minimum(_magnitude(ends["min"]), _magnitude(ends["max"]))


def _linear_width(ends: Fields, dtype: np.dtype, at_least: Array = 0) -> Array:
    """The width of linear slots for values between these ends, or 0 if they need logarithmic ones."""
    low, high = ends["min"], ends["max"]
    has_one_sign = (low <= high) & ((low > 0) | (high < 0))
    width = grid_of(low, high, has_one_sign, (), dtype, at_least, _LINEAR)["width"]
    is_fine = width <= _least_magnitude(ends).astype(dtype) / 2 ** (_FINE_BITS + 1)
    return namespace(width).where(is_fine, width, 0)


def _slots(exact: Array, floats: Array, ends: Fields, width: Array) -> Array:
    """The slot of each magnitude, among those of one sign. They are given in their own dtype, and as floats."""
    xp, bits = namespace(floats), _bits(floats)
    fine = (bits >> _SHIFT) - (_first_fine_exponent(ends) << _FINE_BITS)
    # An empty state's slots may lie anywhere, hence the bound.
    slots = xp.where(fine < 0, bits >> 23, xp.minimum(_COARSE + fine, _HALF - 2))
    finite = xp.isfinite(floats)
    linear = bins_of(exact, finite, _least_magnitude(ends), width, _LINEAR)
    return xp.where((width > 0) | ~finite, linear, slots).astype(np.int32)


def _magnitudes(fields: Fields, used: np.ndarray) -> tuple[Array, Array]:
    """What these slots of one sign stand for, on a new last axis: exactly if they are linear, and as floats.

    That is the left edge of a linear slot, and the middle of a logarithmic one, or 0 for the least exponent.
    """
    first_fine, (width, _) = _first_fine_exponent(fields), _parted(fields)
    xp = namespace(first_fine)
    slots = xp.broadcast_to(used.astype(np.int32), (*first_fine.shape, len(used)))
    fine = (slots - _COARSE + (first_fine[..., None] << _FINE_BITS)) << _SHIFT | 1 << (_SHIFT - 1)
    bits = xp.where(slots < _COARSE, xp.where(slots == 0, 0, slots << 23 | 1 << 22), fine)
    middles = bits.astype(np.int32).view(np.float32).astype(width.dtype)
    edges = left_edges(_least_magnitude(fields), width, used)
    floats = xp.where(width[..., None] > 0, edges.astype(width.dtype), middles)
    return edges, xp.where(slots == _HALF - 1, np.inf, floats)
