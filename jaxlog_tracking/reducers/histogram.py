"""Histograms in fixed memory, with no range to choose beforehand.

Linear bins are a power of two wide and start at a multiple of their width. A wider grid therefore holds each
bin of a narrower one whole, and merging moves counts without splitting any. Logarithmic bins are the exponents
of float32, which never change.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.media import Histogram
from jaxlog_tracking.reducers.base import Elements, Fields, Partial, Reducer, Stack, collapse, sum_in
from jaxlog_tracking.reducers.numerics import (
    Array,
    Axes,
    bits_of,
    extreme,
    is_float,
    namespace,
    on_one_cpu,
    without_mantissa,
)

# The values span about half of these or more, so a bin is under 1% of their range.
BINS = 256
_SLOTS = np.arange(BINS + 1)

# Floats added one by one drift, so many weights are summed in up to this many subtotals first.
_MAX_SUBTOTALS = 256
_ELEMENTS_PER_SUBTOTAL = 1024

_BLOCK = 2**16


class Counting(Reducer):
    """A reducer that counts elements into slots.

    `counts` holds floats, which round. Where the weights are whole numbers, `wrapped` holds the same counts exactly
    but modulo 2**32, and the two together give them in full.
    """

    batched = True
    weighted_fields = ("counts",)

    def measure_large(self, value: jax.Array, weight: jax.Array | None, axes: Axes) -> Fields | None:
        """A CPU would hold several temporaries of the array's size, so there it is measured block by block."""
        axis = max(axes, key=lambda axis: value.shape[axis])
        length = value.shape[axis]
        size = max(1, length * _BLOCK // value.size)
        if size >= length // 2 or jax.dtypes.itemsize_bits(value.dtype) < 8:
            return None

        dtype = value.dtype

        def block(bits: jax.Array, start: Array, size: int) -> Partial:
            def cut(x: jax.Array) -> jax.Array:
                return (
                    jax.lax.dynamic_slice_in_dim(x, start, size, axis)
                    if x.shape[axis : axis + 1] == (length,)
                    else x
                )

            return Partial(
                self.measure_all(cut(bits).view(dtype), None if weight is None else cut(weight), axes), self
            )

        def in_blocks(value: jax.Array) -> Fields:
            # As integers, since a CPU would widen a whole array of narrow floats before it cuts it.
            bits, (whole, rest) = (
                value if dtype == np.float32 else value.view(f"u{dtype.itemsize}"),
                divmod(length, size),
            )
            parts = jax.lax.map(
                lambda start: block(bits, start, size), np.arange(whole, dtype=np.int32) * size
            )
            if rest:
                last = block(bits, length - rest, rest)
                parts = jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), parts, last)
            fields = collapse(parts).fields
            return {name: sum_in(fields, name) for name in parts.fields}

        return on_one_cpu(in_blocks, lambda value: self.measure_all(value, weight, axes), value)

    @staticmethod
    def count(slots: Array, elements: Elements, length: int) -> Fields:
        """The fields `counts` and perhaps `wrapped`, from each element's slot."""
        xp, weight, axes = elements.xp, elements.given_weight, elements.axes
        if weight is not None and is_float(weight):
            return {"counts": count_slots(slots, elements.weights, axes, length)}
        amounts = xp.ones(slots.shape, np.uint32) if weight is None else weight.astype(np.uint32)
        wrapped = count_slots(slots, amounts, axes, length)
        at_most_one = weight is None or weight.dtype == bool
        counts = (
            wrapped.astype(elements.floats.dtype)
            if at_most_one
            else count_slots(slots, elements.weights, axes, length)
        )
        return {"counts": counts, "wrapped": wrapped}

    @staticmethod
    def counts_in(fields: Fields) -> Array:
        """The counts in the weights' own unit. On the host they are exact if they can be, and never negative."""
        counts = sum_in(fields, "counts") * (fields["scale"][..., None] if "scale" in fields else 1)
        if namespace(counts) is not np:
            return counts
        if "wrapped" in fields:
            exact = fields["wrapped"] + np.round((counts - fields["wrapped"]) / 2**32) * 2**32
            counts = np.where(counts < 2**48, exact, counts)
        # There is no way to show what negative or non-finite weights add up to.
        return np.nan_to_num(counts, posinf=0).clip(0)


class Binning(Counting):
    """The `"histogram"` reducer. It has a slot for each bin, and one for the values that are not finite."""

    name, repeatable, over_steps = "histogram", True, "histogram"

    @property
    def of_one_step(self) -> Reducer:
        return BinningAsValues()

    def measure_batch(self, elements: Elements) -> Fields:
        values = elements.floats if is_float(elements.raw) else elements.raw
        finite = elements.xp.isfinite(elements.floats)
        counted = finite if elements.counted is None else finite & elements.counted
        grid = grid_of(values, values, counted, elements.axes, elements.floats.dtype)
        slots = bins_of(values, finite, elements.spread(grid["min"]), elements.spread(grid["width"]))
        return grid | self.count(slots, elements, BINS + 1)

    def merge_batch(self, stack: Stack) -> Fields:
        xp, parts = stack.xp, stack.fields
        counted = stack.counted & (parts["width"] > 0)
        grid = grid_of(parts["min"], parts["max"], counted, (0,), parts["width"].dtype, parts["width"].max(0))
        edges = left_edges(parts["min"], parts["width"])
        is_bin = xp.broadcast_to(xp.arange(BINS + 1) < BINS, edges.shape)
        slots = bins_of(edges, is_bin, grid["min"][None, ..., None], grid["width"][None, ..., None])
        axes = 0, slots.ndim - 1
        return grid | {
            name: count_slots(slots, parts[name], axes, BINS + 1)
            for name in ("counts", "wrapped")
            if name in parts
        }

    def finish(self, fields: Fields) -> Any:
        """A `Histogram` for each key. Compiled code cannot make one, and gets its edges and counts."""
        counts, edges = self.counts_in(fields), _edges(fields)
        if namespace(counts) is not np:
            return {"edges": edges, "counts": counts[..., :BINS]}
        return [_trimmed(own_edges, own) for own_edges, own in zip(edges, counts, strict=True)]


class BinningAsValues(Binning):
    """Finishes to a few weighted values that have the array's histogram, so that a plain `Log` can hold it.

    They are each bin's left edge, the maximum, and a NaN for all that is not finite.
    """

    def finish(self, fields: Fields) -> tuple[jax.Array, jax.Array]:
        low, high, width = (fields[name][..., None] for name in ("min", "max", "width"))
        counts, nonfinite = fields["wrapped"][..., :BINS], fields["wrapped"][..., BINS:]
        found = width > 0
        bins = jnp.broadcast_to(jnp.arange(BINS, dtype=np.int32), counts.shape)
        holds_maximum = bins == bins_of(high, found, low, width)
        weights = jnp.concatenate(
            [counts - holds_maximum.astype(np.uint32), found.astype(np.uint32), nonfinite], -1
        )
        values = jnp.concatenate([_edges(fields)[..., :BINS], high, jnp.full_like(high, np.nan)], -1)
        # Values without weight are zeroed, so that a check for NaN in a train state finds none of our making.
        return jnp.where(weights > 0, values, 0), weights


# The edges of the logarithmic bins. The first bin has all below float32's normal numbers, the last all above them.
_LOG_EDGES = 2.0 ** np.array([-1074, *range(-126, 129), 1023], np.float64)


class LogBinning(Counting):
    """The `"log_histogram"` reducer. Its slots are one for the zeros, the bins, and one for what is not finite."""

    name, repeatable, over_steps = "log_histogram", True, "log_histogram"

    @property
    def of_one_step(self) -> Reducer:
        return LogBinningAsValues()

    def measure_batch(self, elements: Elements) -> Fields:
        x, xp = elements.floats, elements.xp
        # By the bits, since a device may take a subnormal number for 0.
        limits, bits = np.finfo(x.dtype), bits_of(xp.asarray(x))
        magnitude = bits & np.iinfo(bits.dtype).max
        bins = xp.clip((magnitude >> limits.nmant) - limits.maxexp + 128, 0, len(_LOG_EDGES) - 2)
        slots = xp.where(xp.isfinite(x), xp.where(magnitude == 0, 0, 1 + bins), len(_LOG_EDGES))
        return self.count(slots.astype(np.int32), elements, len(_LOG_EDGES) + 1)

    def merge_batch(self, stack: Stack) -> Fields:
        wrapped = stack.fields.get("wrapped")
        return stack.sum("counts") | (
            {} if wrapped is None else {"wrapped": wrapped.sum(0, dtype=wrapped.dtype)}
        )

    def finish(self, fields: Fields) -> Any:
        """A `Histogram` for each key, from the first bin in use to the last. Compiled code gets all the counts."""
        counts = self.counts_in(fields)
        if namespace(counts) is not np:
            return {"zeros": counts[..., 0], "counts": counts[..., 1:-1]}
        histograms = []
        for zeros, *bins, nonfinite in counts.tolist():
            used = np.flatnonzero(bins)
            first, last = (used[0], used[-1]) if used.size else (127, 127)
            histograms.append(
                Histogram(_LOG_EDGES[first : last + 2], bins[first : last + 1], nonfinite, zeros)
            )
        return histograms


class LogBinningAsValues(LogBinning):
    """Finishes to a weighted value for each slot, so that a plain `Log` can hold the histogram."""

    def finish(self, fields: Fields) -> tuple[jax.Array, jax.Array]:
        dtype, weights = fields["peak"].dtype, fields["wrapped"]
        values = np.array([0, 2.0**-127, *_LOG_EDGES[1:-1].clip(max=np.finfo(dtype).max), np.nan]).astype(
            dtype
        )
        return jnp.where(weights > 0, jnp.broadcast_to(values, weights.shape), 0), weights


def _edges(fields: Fields) -> Array:
    width = fields["width"]
    low, high = (fields[name].astype(width.dtype) for name in ("min", "max"))
    return namespace(width).minimum(left_edges(low, width), high[..., None])


def grid_of(
    lows: Array,
    highs: Array,
    counted: Array,
    axes: Axes,
    dtype: np.dtype,
    at_least: Array = 0,
    count: int = BINS,
) -> Fields:
    """The narrowest `count` bins that cover the counted values. Without any, all fields are 0."""
    xp = namespace(lows)
    found = xp.any(counted, axes)
    zero = np.zeros((), lows.dtype)
    low = xp.where(found, extreme("min", lows, counted, axes), zero)
    high = xp.where(found, extreme("max", highs, counted, axes), zero)
    magnitude = xp.maximum(xp.abs(low.astype(dtype)), xp.abs(high.astype(dtype)))
    if is_float(lows):
        half_range = high / 2 - low / 2
    else:
        # Large integers that lie close together would be equal as floats.
        half_range = (high // 2 - low // 2).astype(dtype) + (
            (high % 2).astype(dtype) - (low % 2).astype(dtype)
        ) / 2
        magnitude = xp.minimum(magnitude, 1)
    width = xp.maximum(_bin_width(half_range, magnitude, count), at_least)
    return {"min": low, "max": high, "width": xp.where(found, width, 0)}


def bins_of(values: Array, finite: Array, low: Array, width: Array, count: int = BINS) -> Array:
    """Each value's bin in the grid that starts at or below `low`, or `count` if it is not finite."""
    xp = namespace(values)
    width = xp.where(width > 0, width, 1)
    if is_float(values):
        bins = xp.floor(values / width) - xp.floor(low / width)
    else:
        step = xp.maximum(width, 1).astype(values.dtype)
        bins = (values // step - low // step).astype(width.dtype) / xp.minimum(width, 1)
    return xp.where(finite, xp.clip(xp.nan_to_num(bins), 0, count - 1), count).astype(np.int32)


def left_edges(low: Array, width: Array, slots: Array = _SLOTS) -> Array:
    """The least value that each of these slots can hold, on a new last axis. It is exact wherever a bin is in use."""
    xp = namespace(width)
    low, width = low[..., None], xp.where(width > 0, width, 1)[..., None]
    slots = xp.broadcast_to(slots.astype(width.dtype), (*width.shape[:-1], len(slots)))
    if is_float(low):
        return xp.maximum((xp.floor(low / width) + slots) * width, low)
    step = xp.maximum(width, 1).astype(low.dtype)
    return xp.maximum((low // step + (slots * xp.minimum(width, 1)).astype(low.dtype)) * step, low)


def count_slots(slots: Array, amounts: Array, axes: Axes, length: int) -> Array:
    """The sum of the amounts in each of `length` slots, for each index of the axes that stay."""

    def by_comparing(slots: jax.Array, amounts: jax.Array) -> jax.Array:
        hits = slots[..., None] == jax.lax.broadcasted_iota(np.int32, (*slots.shape, length), slots.ndim)
        return jnp.where(hits, amounts[..., None], 0).sum(axes, dtype=amounts.dtype)

    if namespace(slots) is np:
        return _scatter(slots, amounts, axes, length)
    # A TPU is very slow to scatter into few places.
    return jax.lax.platform_dependent(
        slots, amounts, tpu=by_comparing, default=functools.partial(_scatter, axes=axes, length=length)
    )


def _scatter(slots: Array, amounts: Array, axes: Axes, length: int) -> Array:
    xp = namespace(slots)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(slots.shape))
    shape = (*(size for axis, size in enumerate(slots.shape) if axis not in axes), length)
    size = math.prod(shape)
    slots = slots + xp.arange(0, size, length, dtype=np.int32).reshape(kept)
    if xp is np:
        counts = np.bincount(np.ravel(slots), np.ravel(amounts), size).reshape(shape)
        return counts if is_float(amounts) else counts.astype(np.int64)
    summed = tuple(size if axis in axes else 1 for axis, size in enumerate(slots.shape))
    subtotals = (
        min(1 + math.prod(summed) // _ELEMENTS_PER_SUBTOTAL, _MAX_SUBTOTALS) if is_float(amounts) else 1
    )
    subtotal = (
        (xp.arange(math.prod(summed), dtype=np.int32) % subtotals).reshape(summed) if subtotals > 1 else 0
    )
    counts = xp.zeros(subtotals * size, amounts.dtype).at[slots + subtotal * size].add(amounts)
    return counts.reshape(subtotals, *shape).sum(0, dtype=amounts.dtype)


def _trimmed(edges: Array, counts: Array) -> Histogram:
    """Without the bins beyond the maximum. As in NumPy, the last bin includes its right edge."""
    used = max(1, int(np.searchsorted(edges, edges[-1])))
    return Histogram(
        edges[: used + 1], np.append(counts[: used - 1], counts[used - 1 : BINS].sum()), counts[BINS]
    )


def _bin_width(half_range: Array, magnitude: Array, count: int) -> Array:
    """The narrowest width for values up to `magnitude`. Half their range is finite; the whole need not be."""
    xp, limits = namespace(half_range), np.finfo(half_range.dtype)
    # Constant values get narrower bins than two neighbouring floats would, so they never coarsen a merge.
    least = xp.maximum(magnitude * float(limits.eps / (4 * count)), float(limits.tiny))
    return 2 * without_mantissa(xp.asarray(xp.maximum(half_range * (2 / (count - 2)), least)))
