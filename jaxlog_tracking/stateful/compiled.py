"""What a compiled function needs in order to use cells. `stateful.jit` and `tracker.jit` stand on it.

```py
cells = CellFunction(fn)

@jax.jit
def compiled(args, kwargs, operand):
    result, written, logs = cells.run(operand, args, kwargs)
    return result, written

while True:
    try:
        result, written = compiled(args, kwargs, cells.operand(args, kwargs))
    except NewCells:
        continue
    return cells.store(result, written, args, kwargs)
```

Until `fn` touches a cell, `operand` and `written` are `None` and nothing is traced twice.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogValueError
from jaxlog_tracking.stateful import slots
from jaxlog_tracking.stateful.cells import LogState, State, any_cell_exists, is_cell
from jaxlog_tracking.stateful.packed import Packed, is_array, is_number, pack
from jaxlog_tracking.stateful.reach import Reach, cell_keys
from jaxlog_tracking.stateful.sandbox import Sandbox, Written, outside_copy
from jaxlog_tracking.stateful.static import Static
from jaxlog_tracking.tree.keys import KeyClaims
from jaxlog_tracking.tree.log import Log

_MAX_ATTEMPTS = 10


class NewCells(Exception):
    """The trace met cells that were not operands. They are now: call again."""


@dataclass(frozen=True, eq=False)
class _Layout:
    """Which cells are operands. It is in the jit's cache key by identity, so a new one means a new trace."""

    read: tuple[State, ...] = ()
    # The earlier value of these is no operand, so its shape costs no trace. Their weight is one.
    only_written: tuple[State, ...] = ()
    # The function turns their weak types into strong ones. Doing so beforehand saves a compilation.
    strengthened: frozenset[State] = frozenset()


@dataclass
class _Known:
    reach: Reach
    layout: _Layout = field(default_factory=_Layout)
    attempts: int = 0


@jax.tree_util.register_dataclass
@dataclass
class Operand:
    contents: Packed
    layout: _Layout = field(metadata={"static": True})
    # For each cell in the arguments: itself if it is an operand too, else the number of its first occurrence.
    aliases: tuple[State | int, ...] = field(metadata={"static": True})


class CellFunction:
    """Finds out which cells `fn` uses, and passes their values in and out. One for each compiled function."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__ = fn
        self._known: dict[tuple[Static, ...], _Known] = {}  # by the plain objects among the arguments

    def operand(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operand | None:
        """Before each call: the present values of the known cells, as a pytree of arrays and numbers."""
        if not self._known:
            return None
        nodes = _nodes(args, kwargs)
        layout = self._known_for(nodes).layout
        contents = [slots.read(cell)[:2] for cell in layout.read]
        if layout.strengthened:
            contents = [
                (jax.tree.map(_strong, value), weight) if cell in layout.strengthened else (value, weight)
                for cell, (value, weight) in zip(layout.read, contents, strict=True)
            ]
        contents += [(None, slots.peek(cell).weight) for cell in layout.only_written]
        aliases: tuple[State | int, ...] = ()
        if cells := list(filter(is_cell, nodes)):
            first: dict[State, State | int] = {cell: cell for cell in layout.read + layout.only_written}
            aliases = tuple(first.setdefault(cell, number) for number, cell in enumerate(cells))
        return Operand(pack(contents), layout, aliases)

    def run(
        self, operand: Operand | None, args: Sequence[Any], kwargs: Mapping[str, Any], *, logs: bool = True
    ) -> tuple[Any, Written | None, dict[str, Log[Any]]]:
        """While tracing: `(fn's result, what it wrote, {key: Log} of the LogState cells that it wrote)`.

        No cell is changed. Cells in the result are placeholders without leaves until `store`.

        Raises:
            NewCells: The trace is of no use; call again with a new `operand`.
        """
        fn, layout = self.__wrapped__, operand.layout if operand else _Layout()
        nodes, treedef = jax.tree.flatten((args, kwargs), is_leaf=is_cell)
        copies = list(filter(is_cell, nodes))
        if operand and copies:
            shared = (copies[alias] if isinstance(alias, int) else alias for alias in operand.aliases)
            args, kwargs = jax.tree.unflatten(treedef, [next(shared) if is_cell(n) else n for n in nodes])
        arguments = (*args, *kwargs.values())
        sandbox = Sandbox(fn, arguments)
        if operand:
            contents = iter(operand.contents.unpack())
            for cell in layout.read:
                sandbox.give(cell, *next(contents))
            for cell in layout.only_written:
                # If this trace does read the value, it is discarded, so a constant will do.
                sandbox.give(cell, outside_copy(cell)[0], next(contents)[1])
        reach = Reach((fn, *arguments)) if any_cell_exists() else None
        with sandbox.entered():
            result = fn(*args, **kwargs)
            if reach:
                reach.check_unchanged()
            if not (sandbox.slots or any(map(is_cell, jax.tree.leaves(result, is_leaf=is_cell)))):
                return result, None, {}
            packed, written = sandbox.export(result, copies)
            self._learn(sandbox, operand, nodes)
            named = _written_logs(fn, arguments, sandbox) if logs else {}
        return packed.unpack(), written, named

    def store(
        self, result: Any, written: Written | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """After the call: assign the cells, and return the result that the caller should see."""
        if written is None:
            return result
        return written.store(result, list(filter(is_cell, _nodes(args, kwargs))))

    def _known_for(self, nodes: Sequence[Any]) -> _Known:
        objects = [node for node in nodes if not (is_array(node) or is_cell(node) or _is_plain(node))]
        key, roots = tuple(map(Static, objects)), (self.__wrapped__, *objects)
        known = self._known.get(key)
        if known is None or not known.reach.is_current(roots):
            reach = Reach(roots)
            if known is None or known.reach.wiring != reach.wiring:
                known = self._known[key] = _Known(reach)
            known.reach = reach
        return known

    def _learn(self, sandbox: Sandbox, operand: Operand | None, nodes: Sequence[Any]) -> None:
        layout = operand.layout if operand else _Layout()
        copies = set(filter(is_cell, nodes))
        read = dict.fromkeys([*layout.read, *(cell for cell in sandbox.inputs if cell not in copies)])
        touched = dict.fromkeys([*layout.only_written, *sandbox.touched()])
        only_written = tuple(cell for cell in touched if cell not in read and cell not in copies)
        known = self._known_for(nodes)
        if operand and (tuple(read), only_written) == (layout.read, layout.only_written):
            known.attempts = 0
            return
        known.attempts += 1
        if known.attempts > _MAX_ATTEMPTS:
            known.attempts = 0
            raise JaxLogRuntimeError(
                "The function uses other cells each time it is traced, so it cannot be compiled. Pass the "
                "cells that vary as arguments."
            )
        strengthened = {cell for cell in read if cell in sandbox.inputs and _is_strengthened(sandbox, cell)}
        known.layout = _Layout(tuple(read), only_written, layout.strengthened | strengthened)
        raise NewCells


def _nodes(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return jax.tree.leaves((args, kwargs), is_leaf=is_cell)


def _is_plain(leaf: object) -> bool:
    return isinstance(leaf, int | float | complex | str)


def _is_weak(leaf: Any) -> bool:
    return is_number(leaf) or getattr(leaf, "weak_type", False)


def _strong(leaf: Any) -> Any:
    if not _is_weak(leaf):
        return leaf
    return np.asarray(leaf, jnp.result_type(leaf)) if is_number(leaf) else jnp.asarray(leaf, leaf.dtype)


def _is_strengthened(sandbox: Sandbox, cell: State) -> bool:
    before, structure = sandbox.inputs[cell]
    after, new_structure = jax.tree.flatten(sandbox.slots[cell].value)
    if structure != new_structure:
        return False
    weak = [(old, new) for old, new in zip(before, after, strict=True) if _is_weak(old)]
    return bool(weak) and all(
        is_array(new) and not _is_weak(new) and new.dtype == jnp.result_type(old) for old, new in weak
    )


def _written_logs(fn: Any, arguments: Sequence[Any], sandbox: Sandbox) -> dict[str, Log[Any]]:
    cells = [cell for cell in sandbox.written() if isinstance(cell, LogState)]
    keys = cell_keys(fn, arguments) if cells else {}
    claims, logs = KeyClaims(), {}
    for cell in cells:
        if cell not in keys:
            raise JaxLogValueError(
                f"{slots.describe(cell)} has no path to log it under. Keep it on the object whose method you "
                "compile, or pass it as an argument."
            )
        claims.claim(keys[cell], slots.describe(cell))
        logs[keys[cell]] = cell._child()
    return logs
