"""The `"histogram"` reducer: fixed memory, and no range to choose beforehand.

Bins are a power of two wide and start at a multiple of their width. A wider grid therefore holds each bin of
a narrower one whole, and merging moves counts without splitting any.
"""

import math

import numpy as np

from jaxlog_tracking.buffers.arrays import Array, Axes, is_float, namespace, power_of_two_below
from jaxlog_tracking.buffers.operands import Elements, Fields, Stack, extreme
from jaxlog_tracking.buffers.reducers import Reducer
from jaxlog_tracking.rows import Histogram, Value

# The values span at least half of these, so a bin is under 1% of their range.
BINS = 256


class HistogramReducer(Reducer):
    """`counts` has one slot more than there are bins, for the values that are not finite."""

    def measure(self, elements: Elements) -> Fields:
        xp, floats, weight = elements.xp, elements.floats, elements.given_weight
        finite = xp.isfinite(floats)
        counted = finite if elements.counted is None else finite & elements.counted
        grid = _grid(elements.raw, elements.raw, counted, elements.axes, floats.dtype)
        bins = xp.floor(floats / elements.spread(grid["width"])) - elements.spread(grid["start"])
        if weight is None or weight.dtype == bool:
            # A float32 count would stop growing at 2**24.
            amounts = xp.ones(floats.shape, np.uint32) if weight is None else weight.astype(np.uint32)
        else:
            amounts = elements.weights
        return grid | {"counts": _count(bins, finite, amounts, elements.axes)}

    def combine(self, stack: Stack) -> Fields:
        xp, parts = stack.xp, stack.fields
        counts, dtype = parts["counts"], parts["width"].dtype
        counted = stack.counted & (parts["width"] > 0)
        grid = _grid(parts["min"], parts["max"], counted, (0,), dtype, parts["width"].max(0))
        slots = xp.broadcast_to(xp.arange(BINS + 1, dtype=dtype), counts.shape)
        ratio = parts["width"] / xp.where(grid["width"] > 0, grid["width"], 1)[None]
        bins = (
            xp.floor((parts["start"][..., None] + slots) * ratio[..., None]) - grid["start"][None, ..., None]
        )
        return grid | {"counts": _count(bins, slots < BINS, counts, (0, counts.ndim - 1))}

    def value(self, fields: Fields) -> Fields:
        xp, width = namespace(fields["width"]), fields["width"]
        counts = fields["counts"].astype(width.dtype)
        slots = xp.broadcast_to(xp.arange(BINS + 1, dtype=width.dtype), counts.shape)
        edges = (fields["start"][..., None] + slots) * width[..., None]
        low, high = (fields[name].astype(width.dtype)[..., None] for name in ("min", "max"))
        return {"edges": xp.clip(edges, low, high), "counts": counts[..., :BINS]}

    def finish(self, fields: Fields, seconds: float) -> list[Value]:
        shown = self.value(fields)
        return [
            _trimmed(edges, counts, nonfinite)
            for edges, counts, nonfinite in zip(
                shown["edges"], shown["counts"], fields["counts"][:, BINS].tolist(), strict=True
            )
        ]


def _grid(
    lows: Array, highs: Array, counted: Array, axes: Axes, dtype: np.dtype, at_least: Array = 0
) -> Fields:
    """The narrowest bins that cover the counted values. Without any, all fields are 0."""
    xp = namespace(lows)
    found = xp.any(counted, axes)
    zero = np.zeros((), lows.dtype)
    lowest = xp.where(found, extreme("min", lows, counted, axes), zero)
    highest = xp.where(found, extreme("max", highs, counted, axes), zero)
    low, high = lowest.astype(dtype), highest.astype(dtype)
    # Halved first, as the range of finite floats need not be finite.
    needed = (high / 2 - low / 2) * (2 / (BINS - 2))
    # In narrower bins than these, a bin's number would not be an exact float.
    resolution = xp.maximum(xp.abs(low), xp.abs(high)) * (2 * float(np.finfo(dtype).eps))
    width = xp.maximum(2 * _power_of_two(xp.maximum(needed, resolution)), at_least)
    return {"min": lowest, "max": highest, "width": xp.where(found, width, 0), "start": xp.floor(low / width)}


def _power_of_two(x: Array) -> Array:
    if x.dtype == np.float32:
        return power_of_two_below(x)
    xp = namespace(x)
    return xp.ldexp(xp.ones_like(x), xp.frexp(xp.maximum(x, np.finfo(x.dtype).tiny))[1] - 1)


def _count(bins: Array, finite: Array, amounts: Array, axes: Axes) -> Array:
    """The sum of the amounts in each slot, for each index of the axes that stay."""
    xp = namespace(bins)
    slots = xp.where(finite, xp.clip(xp.nan_to_num(bins), 0, BINS - 1), BINS).astype(np.int32)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(bins.shape))
    size = math.prod(kept) * (BINS + 1)
    slots = slots + xp.arange(0, size, BINS + 1, dtype=np.int32).reshape(kept)
    if xp is np:
        counts = np.bincount(np.ravel(slots), np.ravel(amounts), size)
        counts = counts if is_float(amounts) else counts.astype(np.int64)
    else:
        counts = xp.zeros(size, amounts.dtype).at[slots].add(amounts)
    return counts.reshape(*(size for axis, size in enumerate(bins.shape) if axis not in axes), BINS + 1)


def _trimmed(edges: Array, counts: Array, nonfinite: float) -> Histogram:
    """Without the bins beyond the maximum. As in NumPy, the last bin includes its right edge."""
    used = max(1, int(np.searchsorted(edges, edges[-1])))
    counts = np.append(counts[: used - 1], counts[used - 1 :].sum())
    # A Histogram has no way to show what negative or non-finite weights add up to.
    showable = np.nan_to_num(np.append(counts, nonfinite), posinf=0).clip(0)
    return Histogram(edges[: used + 1], showable[:-1], showable[-1])
