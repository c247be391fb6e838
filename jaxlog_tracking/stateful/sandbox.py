"""Running a function on stand-ins for the cells, and carrying what it wrote out of the transformation."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state as current_level

from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.stateful import slots
from jaxlog_tracking.stateful.cells import State, is_cell
from jaxlog_tracking.stateful.packed import Packed, is_array, pack
from jaxlog_tracking.stateful.reach import Reach

# JAX caches the traces of inner jits, scans and conds, along with any cell's value that they read. This
# context is part of those caches' keys. A token is used again only if nothing was read under it that way.
_cache_token = jax.make_user_context(None)
_clean_tokens: list[object] = []


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Reference:
    """Stands in a result for a cell that exists outside: the cell, or its number among the arguments'."""

    target: State | int


@jax.tree_util.register_dataclass
@dataclass
class Written:
    """The cells that a call assigned, and their new contents."""

    contents: Packed
    targets: tuple[State | int, ...] = field(metadata={"static": True})
    result_has_cells: bool = field(metadata={"static": True})

    def store(self, result: Any, argument_cells: Sequence[State] = ()) -> Any:
        """Assign the cells, and return `result` with the cells that it referred to back in their places."""

        def cell(target: State | int) -> State:
            return argument_cells[target] if isinstance(target, int) else target

        def resolve(node: Any) -> Any:
            return cell(node.target) if isinstance(node, _Reference) else node

        pairs = zip(self.targets, self.contents.unpack(), strict=True)
        slots.assign((cell(target), value, weight) for target, (value, weight) in pairs)
        if self.result_has_cells:
            return jax.tree.map(resolve, result, is_leaf=lambda node: isinstance(node, _Reference))
        return result


class Sandbox:
    """A `Layer` for one run of `fn`. Cells that were not given a value show the one they have outside.

    Attributes:
        inputs: The outside cells whose earlier value was used, each with that value, flattened.
    """

    def __init__(self, fn: Any, arguments: Sequence[Any]) -> None:
        self.level = current_level()
        self.slots: dict[State, slots.Slot] = {}
        self.created: set[State] = set()
        self.inputs: dict[State, tuple[list[Any], Any]] = {}
        self._roots = (fn, *arguments)
        self._first: dict[State, slots.Slot] = {}
        self._touched: dict[State, None] = {}
        self._tokens = contextlib.ExitStack()
        self._token_is_clean = True

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        try:
            self._token = _clean_tokens.pop()
        except IndexError:
            self._token = object()
        thread = slots.thread
        observers, thread.observers = thread.observers, []
        thread.layers.append(self)
        try:
            with _cache_token(self._token), self._tokens:
                yield
        finally:
            thread.layers.pop()
            thread.observers = observers
            if self._token_is_clean:
                _clean_tokens.append(self._token)

    def give(self, cell: State, value: Any, weight: Any) -> None:
        if any(map(is_cell, jax.tree.leaves(value, is_leaf=is_cell))):
            raise JaxLogTypeError(
                f"{slots.describe(cell)} holds other cells, whose changes a transformation would lose. "
                "Keep those in a plain dict or list."
            )
        self.slots[cell] = self._first[cell] = slots.Slot(value, weight, self.level)

    def read(self, cell: State) -> slots.Slot:
        if cell not in self.slots:
            self.give(cell, *outside_copy(cell))
        slot = self.slots[cell]
        if slot is self._first.get(cell) and cell not in self.inputs:
            self.inputs[cell] = jax.tree.flatten(slot.value)
        self._touched[cell] = None
        if current_level() != self.level:
            self._token_is_clean = False
        return slot

    def write(self, cell: State, slot: slots.Slot) -> None:
        self.slots[cell] = slot
        self._touched[cell] = None
        if not self._token_is_clean and current_level() == self.level:
            self._token, self._token_is_clean = object(), True
            self._tokens.enter_context(_cache_token(self._token))

    def touched(self) -> list[State]:
        return [cell for cell in self._touched if cell not in self.created]

    def written(self) -> list[State]:
        return [cell for cell in self.touched() if self._has_changed(cell)]

    def _has_changed(self, cell: State) -> bool:
        if self.slots[cell] is not self._first.get(cell):
            return True
        # `cell.value["v"] = x` changes a cell without assigning it.
        leaves, treedef = jax.tree.flatten(self.slots[cell].value)
        old_leaves, old_treedef = self.inputs[cell]
        return treedef != old_treedef or not all(map(operator.is_, leaves, old_leaves))

    def export(self, result: Any, argument_cells: Sequence[State] = ()) -> tuple[Packed, Written]:
        """`result` and the writes, in a form that outlives the sandbox. Call it while entered."""
        if self.created:
            for cell in self.created & Reach(self._roots).cells:
                raise slots.escaped(cell)
        numbers = {cell: number for number, cell in enumerate(argument_cells)}
        nodes, treedef = jax.tree.flatten(result, is_leaf=is_cell)
        outside = [is_cell(node) and node not in self.created for node in nodes]
        for position, node in enumerate(nodes):
            if outside[position]:
                self.read(node)
                nodes[position] = _Reference(numbers.get(node, node))
        packed = pack(jax.tree.unflatten(treedef, nodes))
        written = self.written()
        contents = pack([self.slots[cell][:2] for cell in written])
        return packed, Written(contents, tuple(numbers.get(cell, cell) for cell in written), any(outside))


def outside_copy(cell: State) -> Any:
    """`(value, weight)` in new containers and without NumPy arrays, which `+=` would change in place."""

    def immutable(leaf: Any) -> Any:
        return jnp.array(leaf) if isinstance(leaf, np.ndarray) and is_array(leaf) else leaf

    return jax.tree.map(immutable, slots.peek(cell)[:2])
