"""Finding room for values in a packed row, and joining them in the way that XLA runs fastest."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlog_tracking.buffers.arrays import Array, is_float, widened
from jaxlog_tracking.buffers.entries import HostArray, HostNumber
from jaxlog_tracking.buffers.layout import Section
from jaxlog_tracking.buffers.words import to_words

# XLA's compile time grows much faster than the number of operands in one fused operation.
_CHUNK = 64


def in_chunks(join: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> jax.Array:
    """`join(*arrays)`, for a `join` whose results concatenate."""
    if len(arrays) <= _CHUNK:
        return join(*arrays)
    chunks = [join(*arrays[start : start + _CHUNK]) for start in range(0, len(arrays), _CHUNK)]
    return concatenate(*lax.optimization_barrier(chunks))


def concatenate(*arrays: jax.Array) -> jax.Array:
    return lax.concatenate(arrays, 0)


@jax.jit
def stack(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)


@jax.jit
def _select(*scalars: jax.Array) -> jax.Array:
    """`stack` for scalars that are still to be computed. On a CPU it fuses with them into one loop."""
    size = len(scalars)
    return lax.select_n(lax.iota(jnp.int32, size), *(lax.broadcast(scalar, (size,)) for scalar in scalars))


class RowBuilder:
    def __init__(self) -> None:
        self._items: dict[Section, list[Any]] = defaultdict(list)
        self._sizes: dict[Section, int] = defaultdict(int)
        self._placed: dict[int, tuple[Any, Section, Array]] = {}
        self.computes = False  # whether some scalars are results, and not arguments, of the program

    def place(self, value: jax.Array | HostNumber | HostArray) -> tuple[Section, Array]:
        """The section that will hold `value`, and the position there of each of its elements."""
        if id(value) not in self._placed:
            section, item = self._section_and_item(value)
            start, size = self._sizes[section], math.prod(value.shape)
            self._items[section].append(item)
            self._sizes[section] += size
            # Holding on to the value keeps its id from being used again.
            self._placed[id(value)] = value, section, np.arange(start, start + size).reshape(value.shape)
        return self._placed[id(value)][1:]

    @staticmethod
    def _section_and_item(value: jax.Array | HostNumber | HostArray) -> tuple[Section, Any]:
        if isinstance(value, HostNumber):
            dtype = np.float64 if is_float(value) else np.uint64 if value.dtype == np.uint64 else np.int64
            return Section("host", np.dtype(dtype)), value.index
        if isinstance(value, HostArray):
            data = value.data.astype(np.float64) if is_float(value) else widened(value.data)
            return Section("constants", data.dtype), data.reshape(len(data), -1)
        array = widened(value)
        if array.size == 1:
            return Section("scalars", array.dtype), array.reshape(()) if array.ndim else array
        return Section("arrays", array.dtype), array.reshape(-1)

    def finish(self) -> tuple[dict[Section, Any], jax.Array | None]:
        """A layout's `sections`, and the row, if anything is on the device."""
        sections: dict[Section, Any] = {}
        parts, width = [], 0
        for section, items in self._items.items():
            if section.source == "host":
                sections[section] = items
            elif section.source == "constants":
                replicas = max(map(len, items))
                sections[section] = np.hstack([np.broadcast_to(x, (replicas, x.shape[1])) for x in items])
            else:
                join = concatenate if section.source == "arrays" else _select if self.computes else stack
                parts.append(to_words(in_chunks(join, items)))
                sections[section] = slice(width, width + parts[-1].size)
                width += parts[-1].size
        return sections, concatenate(*parts) if parts else None
