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
# Selecting reads each array once for every array in its chunk.
_CHUNK_OF_ARRAYS = 16
_MOST_TO_SELECT = 256


def stacked(arrays: Sequence[jax.Array], computed: bool) -> jax.Array:
    """`jnp.stack(arrays)`. `computed` says that they are results, and not arguments, of the program."""
    if not computed or arrays[0].size > _MOST_TO_SELECT:
        return _in_chunks(_stack, arrays)
    return _in_chunks(_select, arrays, _CHUNK if arrays[0].size == 1 else _CHUNK_OF_ARRAYS)


def _in_chunks(join: Callable[..., jax.Array], arrays: Sequence[jax.Array], size: int = _CHUNK) -> jax.Array:
    """`join(*arrays)`, for a `join` whose results concatenate."""
    if len(arrays) <= size:
        return join(*arrays)
    chunks = [join(*arrays[start : start + size]) for start in range(0, len(arrays), size)]
    return _concatenate(*lax.optimization_barrier(chunks))


def _concatenate(*arrays: jax.Array) -> jax.Array:
    return lax.concatenate(arrays, 0)


@jax.jit
def _stack(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)


@jax.jit
def _select(*arrays: jax.Array) -> jax.Array:
    """Stacks by a tree of selects, which on a CPU fuses into one loop with what computes the arrays.

    Stacking them plainly leaves a kernel for each, which is many times slower to compile and to run.
    """
    count = len(arrays)
    index = lax.broadcasted_iota(jnp.int32, (count, *arrays[0].shape), 0)
    options, bit = [lax.broadcast(array, (count,)) for array in arrays], 1
    while len(options) > 1:
        is_odd = (index & bit) != 0
        pairs = zip(options[::2], options[1::2], strict=False)
        chosen = [lax.select(is_odd, odd, even) for even, odd in pairs]
        options, bit = chosen + options[2 * len(chosen) :], 2 * bit
    return options[0]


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
                is_flat = section.source == "arrays"
                parts.append(
                    to_words(_in_chunks(_concatenate, items) if is_flat else stacked(items, self.computes))
                )
                sections[section] = slice(width, width + parts[-1].size)
                width += parts[-1].size
        return sections, _concatenate(*parts) if parts else None
