"""`Layout`: what the words of a packed row mean, and how the host reads many such rows at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxlog_tracking.buffers.arrays import Array
from jaxlog_tracking.buffers.partial import Partial, collapse, measure_on_host
from jaxlog_tracking.buffers.words import from_words


class Section(NamedTuple):
    """Numbers of one dtype from one source. Only `scalars` and `arrays` take up room in the row."""

    source: Literal["scalars", "arrays", "host", "constants"]
    dtype: np.dtype


# A section's numbers, with the axes (call, replica, position).
Tables: TypeAlias = Mapping[Section, Array]


@dataclass(frozen=True)
class Block:
    """Keys of one reducer that are read together.

    `columns` gives a section and each key's positions in it: for `value` and perhaps `weight` if the block is
    `raw`, and otherwise for each field of a `Partial`.
    """

    reducer: str
    keys: tuple[str, ...]
    raw: bool
    columns: Mapping[str, tuple[Section, Array]]

    def _read(self, tables: Tables) -> dict[str, Array]:
        arrays = {name: tables[section][:, :, at] for name, (section, at) in self.columns.items()}
        # Device values come in 32 bits, and are folded in 64.
        with np.errstate(invalid="ignore"):
            return {name: _in_64_bits(name, array) for name, array in arrays.items()}

    def each_call(self, tables: Tables) -> Partial:
        """State with the key axes (call, replica, key)."""
        arrays = self._read(tables)
        if self.raw:
            return measure_on_host(arrays["value"], self.reducer, arrays.get("weight"), keep=(0, 1, 2))
        return Partial(arrays, self.reducer)

    def all_calls(self, tables: Tables) -> Partial:
        """State with the key axes (replica, key)."""
        if self.raw and self.reducer == "mean" and "weight" not in self.columns:
            section, at = self.columns["value"]
            if section.dtype == np.float32:
                return _plain_mean(tables[section], at)
        arrays = self._read(tables)
        if self.raw:
            return measure_on_host(arrays["value"], self.reducer, arrays.get("weight"), keep=(1, 2))
        return collapse(Partial(arrays, self.reducer))


def _plain_mean(table: Array, at: Array) -> Partial:
    """The commonest fold, in one pass. Sums of float32 cannot overflow float64, so their unit can be 1."""
    with np.errstate(invalid="ignore"):
        total = np.add.reduce(table, 0, np.float64).take(at, -1)
        peak = total - total + 1  # NaN unless all are finite
    return Partial({"peak": peak, "weight": np.full(peak.shape, float(len(table))), "total": total}, "mean")


def _in_64_bits(name: str, array: Array) -> Array:
    if name in ("upper", "lower") or array.dtype.itemsize == 8:
        return array
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)


@jax.tree_util.register_static
@dataclass(eq=False)
class Layout:
    """A static pytree, so a compiled function returns the layout of the row that it has just packed."""

    width: int = 0
    blocks: list[Block] = field(default_factory=list)
    label: Block | None = None
    reducers: dict[str, str] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    # For each section: its words in the row, its indices among the host values, or its constants.
    sections: dict[Section, Any] = field(default_factory=dict)
    admitted_by: object = None  # the latest `KeyBook` to have checked its keys

    def tables(self, words: Array, host_values: Sequence[tuple[Any, ...]]) -> Tables:
        """From `words` with the axes (call, replica, word), and each call's host values."""
        tables = {}
        for section, where in self.sections.items():
            if section.source == "constants":
                table = where[None]
            elif section.source == "host":
                table = _host_table(host_values, where, section.dtype)[:, None]
            else:
                table = from_words(words[..., where], section.dtype)
            shape = *words.shape[:2], table.shape[-1]
            tables[section] = table if table.shape == shape else np.broadcast_to(table, shape)
        return tables


def _host_table(host_values: Sequence[tuple[Any, ...]], indices: list[int], dtype: np.dtype) -> Array:
    numbers = np.array(host_values, object)[:, indices]
    try:
        return numbers.astype(dtype)
    except OverflowError:
        # Python's integers have no bounds.
        return np.vectorize(lambda number: float(str(number)), otypes=[np.float64])(numbers)
