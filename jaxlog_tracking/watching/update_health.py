"""The keys of `watch_optimizer(health=True)`: a few numbers for the whole model that tell causes of failure apart.

Norms say that updates are small or large. These say why: where the updates point, and what Adam made them of.
"""

import math
from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.reducers.numerics import Array
from jaxlog_tracking.watching.tables import Tables

Arrays: TypeAlias = Mapping[str, jax.Array]
# A value, and whether it is known.
Reading: TypeAlias = tuple[Array, Array]

# All have a place whichever optimiser is watched, so that the state's shape depends on `health` alone.
HEALTH_KEYS = (
    "cosine_to_grads",
    "cosine_to_params",
    "global_rms",
    "adam_step_size",
    "adam_epsilon_share",
    "adam_decay",
)
_UNKNOWN: Reading = np.float32(0), np.False_

# Adam treats all elements alike, so a corner of a few matrices shows what it does, at a cost that no model changes.
_MATRICES = 4
_CORNER = 16


def health_readings(
    trees: Mapping[str, Arrays],
    moments: Mapping[str, tuple[jax.Array, jax.Array]],
    tables: Tables,
    norms: jax.Array,
) -> Reading:
    """Those of all `HEALTH_KEYS`, as vectors.

    `trees` has the `grads`, `updates` and `params`. In its order, `tables` holds their arrays, and `norms` their norms.
    """
    updates, total = trees["updates"], dict(zip(trees, norms, strict=True))
    elements = sum(x.size for x in updates.values())
    numbers = {place: at for at, place in enumerate((name, key) for name in trees for key in trees[name])}

    def cosine_to(other: str) -> Reading:
        keys = [key for key in updates if key in trees[other]]
        # Per-example gradients have one more axis than their updates.
        if not keys or any(updates[key].shape != trees[other][key].shape for key in keys):
            return _UNKNOWN
        pairs = [(numbers["updates", key], numbers[other, key]) for key in keys]
        value = tables.inner_product(pairs, norms.dtype) / total["updates"] / total[other]
        # Each product that is too small for the dtype counts as 0. Below this, they could shift it by 0.01.
        least = 100 * elements * float(np.finfo(norms.dtype).tiny)
        return jnp.clip(value, -1, 1), jnp.isfinite(value) & (total["updates"] * total[other] > least)

    readings = {
        "cosine_to_grads": cosine_to("grads"),
        "cosine_to_params": cosine_to("params"),
        "global_rms": (total["updates"] / max(elements, 1) ** 0.5, jnp.isfinite(total["updates"])),
        **parts_of_adam(updates, trees["params"], moments),
    }
    values, known = zip(*(readings.get(name, _UNKNOWN) for name in HEALTH_KEYS), strict=True)
    are_known = jnp.stack(known)
    return jnp.where(are_known, jnp.stack([x.astype(norms.dtype) for x in values]), 0), are_known


def parts_of_adam(
    updates: Arrays, params: Arrays, moments: Mapping[str, tuple[jax.Array, jax.Array]]
) -> dict[str, Reading]:
    """Split Adam's updates into what they are made of. Its settings are not in its state, so they are fitted.

    An update is a sum of three directions: `mu / sqrt(nu)`, which is all of it while epsilon is negligible; `mu`,
    which takes its place once epsilon swamps the gradients; and the weights, which decay adds. Where that sum does
    not fit, a later transformation has changed the updates, and nothing is known.
    """
    keys = [
        key
        for key, (mu, _) in moments.items()
        if key in updates and mu.shape == updates[key].shape and not jnp.iscomplexobj(mu)
        if math.prod(_corner_shape(mu.shape)) >= 2 * _CORNER and mu.ndim > 1
    ]
    if not keys:
        return {}
    keys = [keys[at] for at in np.unique(np.linspace(0, len(keys) - 1, _MATRICES).round().astype(int))]
    step = -jnp.stack([_corner(updates[key]) for key in keys])
    mu, nu = (jnp.stack([_corner(moments[key][at]) for key in keys]) for at in range(2))
    weights = jnp.stack([_corner(params[key]) if key in params else jnp.zeros_like(step[0]) for key in keys])
    normalised = jnp.where(nu > 0, mu * jax.lax.rsqrt(nu), 0)

    def dot(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sum(x * y, (-2, -1), keepdims=True)

    def along(x: jax.Array, direction: jax.Array) -> jax.Array:
        size = dot(direction, direction)
        return jnp.where(size > 0, dot(x, direction) / size, 0)

    # Least squares by Gram-Schmidt, which stays accurate in float32 when decay is most of the update.
    both = jnp.stack([step, normalised, mu])
    of_weights = along(both, weights)
    rest, first, second = both - of_weights * weights
    overlap = along(second, first)
    across = second - overlap * first
    of_mu, step_size = along(rest, across), along(rest, first)
    of_normalised = step_size - of_mu * overlap
    decay = of_weights[0] - of_normalised * of_weights[1] - of_mu * of_weights[2]
    misfit = rest - step_size * first - of_mu * across
    damped, free = (
        abs(of_mu) * jnp.sqrt(dot(second, second)),
        abs(of_normalised) * jnp.sqrt(dot(first, first)),
    )
    fits = dot(misfit, misfit) < 0.1 * dot(rest, rest)
    # If all elements have gradients of one size, the first two directions are the same.
    distinct = dot(across, across) > 1e-3 * dot(second, second)

    def mean(values: jax.Array, known: jax.Array) -> Reading:
        known &= jnp.isfinite(values)
        return jnp.where(known, values, 0).sum() / jnp.maximum(known.sum(), 1), known.any()

    return {
        "adam_step_size": mean(step_size, fits),
        "adam_epsilon_share": mean(damped / (damped + free), fits & distinct),
        "adam_decay": mean(
            decay, (dot(misfit, misfit) < 0.1 * dot(step, step)) & (dot(weights, weights) > 0)
        ),
    }


def _corner_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """At most `_CORNER` squared elements, from the longest axes."""
    sizes, room = list(shape), _CORNER**2
    for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
        sizes[axis] = min(shape[axis], _CORNER, room)
        room //= max(sizes[axis], 1)
    return tuple(sizes)


def _corner(x: jax.Array) -> jax.Array:
    flat = x[tuple(map(slice, _corner_shape(x.shape)))].astype(np.float32).ravel()
    # XLA sums a square this small in one kernel, and a row of as many elements in three.
    return jnp.pad(flat, (0, _CORNER**2 - flat.size)).reshape(_CORNER, _CORNER)
