"""Arrays of any real dtype as uint32 words, so that one buffer holds them all bit for bit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.arrays import Array, namespace


def words_per_element(dtype: Any) -> int:
    return int(np.dtype(dtype).itemsize) // 4


def to_words(array: jax.Array) -> jax.Array:
    """The flat words of an array whose dtype has 32 or 64 bits."""
    return jax.lax.bitcast_convert_type(array, jnp.uint32).reshape(-1)


def from_words(words: Array, dtype: Any) -> Array:
    """The array whose last axis is spelt by the last axis of `words`."""
    return (np.ascontiguousarray(words) if namespace(words) is np else words).view(dtype)
