"""Reading and swapping the arrays of each kind of object that `get_pure_function` supports."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import equinox as eqx
import jax

from jaxlog_tracking.stateful import slots
from jaxlog_tracking.stateful.cells import State, is_cell
from jaxlog_tracking.stateful.editable import EditableModule
from jaxlog_tracking.stateful.packed import is_array, pack

Undo = Callable[[], object]


class Source(Protocol):
    def get(self) -> list[Any]: ...
    def swap(self, params: Sequence[Any]) -> Undo: ...


class CellSource:
    def __init__(self, cell: State) -> None:
        self.cell = cell

    def get(self) -> list[Any]:
        return pack(self.cell.value).traced

    def swap(self, params: Sequence[Any]) -> Undo:
        before = slots.read(self.cell)
        packed = pack(before.value)
        packed.traced = list(params)
        slots.assign([(self.cell, packed.unpack(), before.weight)], any_level=True)
        return functools.partial(slots.put, self.cell, before)


class EditableSource:
    def __init__(self, module: EditableModule, methodname: str) -> None:
        self._module, self._methodname = module, methodname

    def get(self) -> list[Any]:
        return list(self._module.getparams(self._methodname))

    def swap(self, params: Sequence[Any]) -> Undo:
        undo = functools.partial(self._module.setparams, self._methodname, *self.get())
        try:
            self._module.setparams(self._methodname, *params)
        except BaseException:
            undo()
            raise
        return undo


class EquinoxSource:
    """Swaps make a copy of the module, which `current` gives. Cells in it have sources of their own."""

    def __init__(self, module: eqx.Module) -> None:
        self._module = module

    def current(self) -> Any:
        return self._module

    def get(self) -> list[Any]:
        return list(filter(is_array, jax.tree.leaves(self._module, is_leaf=is_cell)))

    def swap(self, params: Sequence[Any]) -> Undo:
        undo = functools.partial(setattr, self, "_module", self._module)
        remaining = iter(params)
        self._module = jax.tree.map(
            lambda leaf: next(remaining) if is_array(leaf) else leaf, self._module, is_leaf=is_cell
        )
        return undo


def is_nnx_module(obj: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(obj, sys.modules["flax.nnx"].Module)


class NnxSource:
    def __init__(self, module: Any) -> None:
        self._module, self._nnx = module, sys.modules["flax.nnx"]
        self._swaps = 0

    def current(self) -> Any:
        # Flax lets a module update itself, as BatchNorm does, only in the JAX trace that made it.
        return self._nnx.clone(self._module) if self._swaps else self._module

    def get(self) -> list[Any]:
        return pack(self._state()).traced

    def swap(self, params: Sequence[Any]) -> Undo:
        before, packed = self._state(), pack(self._state())
        packed.traced = list(params)
        self._update(packed.unpack())
        self._swaps += 1

        def undo() -> None:
            self._swaps -= 1
            self._update(before)

        return undo

    def _state(self) -> Any:
        # A copy, since the state shares its variables with the module.
        return jax.tree.map(lambda leaf: leaf, self._nnx.state(self._module))

    def _update(self, state: Any) -> None:
        try:
            self._nnx.update(self._module, state)
        except sys.modules["flax.errors"].TraceContextError:
            # Flax fears a leaked tracer, but every swap is undone.
            with jax.core.eval_context():
                self._nnx.update(self._module, state)
