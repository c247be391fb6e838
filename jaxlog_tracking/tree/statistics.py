"""The statistics of one array that `watch` and `watch_optimizer` offer, in float32 or wider."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, suggest
from jaxlog_tracking.tree.bins import BINS, bin_width, without_mantissa

Axes = tuple[int, ...]


class Measured(NamedTuple):
    """What goes into a `Log`. A split is the first axis."""

    data: jax.Array
    weight: jax.Array | None = None


def _max_abs(x: jax.Array, axes: Axes) -> jax.Array:
    # Compared as integers, since a maximum across devices may pass over a NaN.
    return jnp.abs(x).view(f"i{x.dtype.itemsize}").max(axes).view(x.dtype)


def _at_unit_scale(fn: Callable[[jax.Array, Axes], jax.Array], x: jax.Array, axes: Axes) -> jax.Array:
    """`fn(x)` for a `fn` that scales as `x` does, without its squares and sums overflowing or vanishing."""
    tiny = float(np.finfo(x.dtype).tiny)
    unit = without_mantissa(jnp.abs(x).max(axes)).clip(tiny, 1 / tiny)
    # Without the `where`, XLA squares the two factors apart if they are constants, and gets 0 * inf.
    scaled = jnp.where(x == 0, 0, x * jnp.expand_dims(1 / unit, axes))
    return jnp.multiply(fn(scaled, axes), unit)


def _plain_norm(x: jax.Array, axes: Axes) -> jax.Array:
    return jnp.sqrt((x * x).sum(axes))


def _plain_rms(x: jax.Array, axes: Axes) -> jax.Array:
    return jnp.sqrt((x * x).mean(axes))


def _plain_std(x: jax.Array, axes: Axes) -> jax.Array:
    offsets = x - x.mean(axes, keepdims=True)
    # The second term takes out the rounding error of the mean.
    return jnp.sqrt(jnp.maximum((offsets * offsets).mean(axes) - offsets.mean(axes) ** 2, 0))


def _norm(x: jax.Array, axes: Axes) -> jax.Array:
    scaled = functools.partial(_at_unit_scale, _plain_norm, axes=axes)

    def scaled_only_if_needed(x: jax.Array) -> jax.Array:
        plain, limits = _plain_norm(x, axes), np.finfo(x.dtype)
        # Above this, the squares that were too small to count are lost in rounding anyway.
        least = math.sqrt(x.size * float(limits.tiny) / float(limits.eps))
        norm: jax.Array = jax.lax.cond(
            ((plain > least) & (plain < np.inf)).all(), lambda: plain, lambda: scaled(x)
        )
        return norm

    # A CPU branches for free, and is slow at finding the scale. A GPU's branch waits for the host.
    norm: jax.Array = jax.lax.platform_dependent(x, cpu=scaled_only_if_needed, default=scaled)
    return norm


def _sketch(x: jax.Array, axes: Axes) -> Measured:
    """Weighted values with the histogram of `x`: one for each bin, the maximum, and a NaN."""
    finite = jnp.isfinite(x)
    low, high = (
        jnp.where(finite.any(axes, keepdims=True), extreme, 0)
        for extreme in (
            x.min(axes, keepdims=True, where=finite, initial=np.inf),
            x.max(axes, keepdims=True, where=finite, initial=-np.inf),
        )
    )
    width = bin_width(jnp, high / 2 - low / 2, jnp.maximum(-low, high))
    start = jnp.floor(low / width)
    slots = (jnp.floor(x / width) - start).clip(0, BINS - 1)
    slots = jnp.where(finite, jnp.where(x == high, BINS, slots), BINS + 1).astype(np.int32)
    kept = jnp.arange(low.size).reshape(low.shape)
    counts = jnp.zeros((low.size, BINS + 2), np.uint32).at[kept, slots].add(1)
    low, high, width, start = (column.reshape(-1, 1) for column in (low, high, width, start))
    left_edges = ((start + jnp.arange(BINS, dtype=x.dtype)[None]) * width).clip(low, high)
    values = jnp.hstack([left_edges, high, jnp.full_like(high, np.nan)])
    shape = (BINS + 2,) if len(axes) == x.ndim else counts.shape
    # Values without weight are zeroed, so that a check for NaN in a train state finds none of our making.
    return Measured(jnp.where(counts > 0, values, 0).reshape(shape), counts.reshape(shape))


class Statistic(NamedTuple):
    compute: Callable[[jax.Array, Axes], Any]
    reduce: str = "mean"  # over the steps of a window


STATISTICS = {
    "norm": Statistic(_norm),
    "rms": Statistic(functools.partial(_at_unit_scale, _plain_rms)),
    "mean": Statistic(functools.partial(_at_unit_scale, jnp.mean)),
    "std": Statistic(functools.partial(_at_unit_scale, _plain_std)),
    "max_abs": Statistic(_max_abs, "max"),
    "zero_fraction": Statistic(lambda x, axes: (x == 0).mean(axes, dtype=x.dtype)),
    "nonfinite_fraction": Statistic(lambda x, axes: (~jnp.isfinite(x)).mean(axes, dtype=x.dtype)),
    "histogram": Statistic(_sketch, "histogram"),
}


def check_stats(stats: str | Sequence[str]) -> tuple[str, ...]:
    names = (stats,) if isinstance(stats, str) else stats
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise JaxLogTypeError(f"stats takes a tuple of names, such as ('norm', 'max_abs'); got {stats!r}.")
    for name in names:
        if name not in STATISTICS:
            raise JaxLogValueError(
                f"Unknown statistic {name!r}.{suggest(name, STATISTICS)} Use any of: {', '.join(STATISTICS)}."
            )
    return tuple(dict.fromkeys(names))


@functools.partial(jax.jit, static_argnames=("stats", "split"))
def measure(array: jax.Array, stats: tuple[str, ...], split: int | None = None) -> dict[str, Measured]:
    """The statistics, and always the norm. Compiled, so that layers of one shape share a trace."""
    x = jax.lax.stop_gradient(array)
    if jnp.iscomplexobj(x):
        x = jnp.abs(x)
    x = x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)
    axes = tuple(axis for axis in range(x.ndim) if axis != split)
    found = {name: STATISTICS[name].compute(x, axes) for name in dict.fromkeys(("norm", *stats))}
    return {name: value if isinstance(value, Measured) else Measured(value) for name, value in found.items()}


@jax.jit
def norm_of_norms(norms: Sequence[jax.Array]) -> jax.Array:
    dtype = max((norm.dtype for norm in norms), key=lambda dtype: dtype.itemsize)
    return _at_unit_scale(_plain_norm, jnp.concatenate([norm.astype(dtype).ravel() for norm in norms]), (0,))
