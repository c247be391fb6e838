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

Arrays: TypeAlias = Mapping[str, jax.Array]
# A value, and whether it is known.
Reading: TypeAlias = tuple[Array, Array]

# Adam treats all elements alike, so a corner of a few matrices shows what it does, at a cost that no model changes.
_MATRICES = 4
_CORNER = 16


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
