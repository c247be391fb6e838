"""`"checksum"`: an integer that stands for the bits of all elements, and for their order.

Each element's bits are scrambled one to one, and the results are the coefficients of a polynomial that is evaluated
modulo 2**32. Integer sums do not depend on the order in which devices add them up. And the polynomial of two
sequences, one after the other, follows from their own two, so it does not matter where a loop, a shard or a tape
has cut the sequence.

Modulo 2**32, positions that are a multiple of 2**k apart get factors that agree in k bits, so rows of millions of
elements could now and then change places unseen. A second polynomial therefore runs over the rows, modulo a prime.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.reducers.base import LARGE, Fields, Reducer, Stack
from jaxlog_tracking.reducers.numerics import Array, Axes, bits_of, is_float, namespace, on_one_cpu, to_halves

# A row is the fewest last axes that have this many elements, and never includes the first, which shards may cut.
_SHORTEST_ROW = 256
_LONGEST_TABLE = 4096  # of powers, which is a constant in the program


class _Polynomial(NamedTuple):
    """Its state is its value, and the power of `base` for the next position, less 1 so that empty is all zeros."""

    name: str
    base: int
    modulus: int

    def reduced(self, x: Array) -> Array:
        """Both moduli let uint32 hold a product and a sum: one by wrapping around, the other as it is below 2**16."""
        return x if self.modulus == 2**32 else x % np.uint32(self.modulus)

    def times_powers(self, terms: Array, axes: Axes, stride: int = 1) -> Array:
        """Each term times the power for its position along `axes`. Neighbours are `stride` positions apart."""
        xp = namespace(terms)
        for axis in reversed(axes):
            length = terms.shape[axis]
            powers = self._powers(xp, pow(self.base, stride, self.modulus), length)
            terms = self.reduced(
                terms * powers.reshape([length if at == axis else 1 for at in range(terms.ndim)])
            )
            stride *= length
        return terms

    def _powers(self, xp: Array, base: int, length: int) -> Array:
        if length <= _LONGEST_TABLE:
            return xp.asarray(_table(base, self.modulus, length))
        coarse = self._powers(xp, pow(base, _LONGEST_TABLE, self.modulus), -(-length // _LONGEST_TABLE))
        return self.reduced(coarse[:, None] * self._powers(xp, base, _LONGEST_TABLE)[None]).ravel()[:length]

    def state(self, value: Array, length: int) -> Fields:
        power = np.uint32(pow(self.base, length, self.modulus) - 1)
        return {self.name: value, f"{self.name}_power": namespace(value).full_like(value, power)}

    def merged(self, fields: Fields) -> Fields:
        """The states along the first axis, one after the other. Neighbours are joined until one is left."""
        value, power = (fields[name].astype(np.uint32) for name in (self.name, f"{self.name}_power"))
        xp = namespace(value)
        while len(value) > 1:
            if len(value) % 2:
                value, power = (xp.concatenate([x, xp.zeros_like(x[:1])]) for x in (value, power))
            value = self.reduced(value[::2] + (power[::2] + 1) * value[1::2])
            power = self.reduced((power[::2] + 1) * (power[1::2] + 1)) - 1
        return {self.name: value[0], f"{self.name}_power": power[0]}


@functools.lru_cache(64)
def _table(base: int, modulus: int, length: int) -> np.ndarray:
    return np.array([pow(base, exponent, modulus) for exponent in range(length)], np.uint32)


# The powers of each base take as many values as its modulus allows. Stored checksums depend on these numbers.
_ELEMENTS = _Polynomial("elements", 0x9E3779B3, 2**32)
_ROWS = _Polynomial("rows", 17, 65521)


class Checksum(Reducer):
    """An element of weight 0 keeps its position, and its bits do not count. Other weights make no difference."""

    name = "checksum"
    batched, ordered, reads_bits = True, True, True

    def measure_all(self, value: Array, weight: Array | None, axes: Axes) -> Fields:
        xp = namespace(value, weight)
        terms = _scrambled_bits(xp.asarray(value))
        counted = xp.broadcast_to(True if weight is None else weight != 0, value.shape)
        if weight is not None:
            terms = xp.where(counted, terms, np.uint32(0))

        def size(axes: Axes) -> int:
            return math.prod(value.shape[axis] for axis in axes)

        cut = next((at for at in range(len(axes) - 1, 0, -1) if size(axes[at:]) >= _SHORTEST_ROW), 0)
        across, along = axes[:cut], axes[cut:]
        rows = xp.expand_dims(_along(terms, along), along)
        of_elements = _ELEMENTS.times_powers(rows, across, size(along)).sum(axes, dtype=np.uint32)
        of_rows = xp.zeros_like(of_elements)
        if across:
            terms = _ROWS.times_powers(_ROWS.reduced(rows), across)
            # A byte at a time, so that the sums do not wrap around.
            high, low = (_ROWS.reduced(x.sum(axes, dtype=np.uint32)) for x in (terms >> 8, terms & 0xFF))
            of_rows = _ROWS.reduced((high << 8) + low)
        # A NaN is bits like any others here, so `peak` only says whether anything counted.
        peak = xp.full_like(of_elements, size(axes) > 0 if weight is None else counted.any(axes), np.float32)
        fields = _ELEMENTS.state(of_elements, size(axes)) | _ROWS.state(
            of_rows, size(across) if across else 0
        )
        return fields | {"peak": peak, "weight": peak}

    def merge_batch(self, stack: Stack) -> Fields:
        return _ELEMENTS.merged(stack.fields) | _ROWS.merged(stack.fields)

    def finish(self, fields: Fields) -> Array:
        elements, length, rows = (
            fields[name].astype(np.uint32) for name in ("elements", "elements_power", "rows")
        )
        return elements + _scrambled(_scrambled(length) + rows)


def _scrambled(words: Array) -> Array:
    """A one-to-one map in which the high bits reach the low ones, which multiplying alone would not let them."""
    words = (words ^ (words >> 16) ^ np.uint32(0x5BD1E995)) * np.uint32(0x7FEB352D)
    return words ^ (words >> 15)


def _scrambled_bits(x: Array) -> Array:
    """A uint32 for each element, which changes whenever one of its bits does."""
    if x.dtype.itemsize >= 8:
        upper, lower = to_halves(bits_of(x.astype(np.float64)) if is_float(x) else x)
        return _scrambled(_scrambled(upper) + lower)
    if x.dtype == bool:
        return _scrambled(x.astype(np.uint32))
    if namespace(x) is np:
        return _scrambled(x.view(f"u{x.dtype.itemsize}").astype(np.uint32))
    unsigned = np.dtype(f"uint{jax.dtypes.itemsize_bits(x.dtype)}")
    return _scrambled(jax.lax.bitcast_convert_type(x, unsigned).astype(np.uint32))


def _along(terms: Array, axes: Axes) -> Array:
    """The polynomial of the elements along `axes`."""

    def plain(terms: Array) -> Array:
        return _ELEMENTS.times_powers(terms, axes).sum(axes, dtype=np.uint32)

    def on_a_cpu(terms: jax.Array) -> Array:
        if all(terms.shape[axis] <= _LONGEST_TABLE for axis in axes):
            return _fused_sum(_ELEMENTS.times_powers(terms, axes), axes)
        # A CPU is slow to look up each element's power in two tables, so there the elements are cut into lines.
        kept = terms.ndim - len(axes)
        flat = jnp.moveaxis(terms, axes, range(kept, terms.ndim))
        flat = flat.reshape(*flat.shape[:kept], -1)
        length = next(size for size in range(_LONGEST_TABLE, 0, -1) if flat.shape[-1] % size == 0)
        lines = flat.reshape(*flat.shape[:kept], -1, length)
        sums = _fused_sum(_ELEMENTS.times_powers(lines, (kept + 1,)), (kept + 1,))
        return _ELEMENTS.times_powers(sums, (kept,), length).sum(kept, dtype=np.uint32)

    is_small = namespace(terms) is np or terms.size < LARGE
    return plain(terms) if is_small else on_one_cpu(on_a_cpu, plain, terms)


def _fused_sum(terms: jax.Array, axes: Axes) -> Array:
    """A CPU stores all terms of a plain sum of integers first. Two sums in one operation are fused with them."""
    parts, zero = (terms & 0xFFFF, terms >> 16), np.uint32(0)
    low, high = jax.lax.reduce(parts, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)
    return low + (high << 16)
