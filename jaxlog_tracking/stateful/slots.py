"""Where a cell's value is kept, and who may change it.

A transformed function never changes a cell: its thread reads and writes a `Layer` over the cells instead. So
other threads see no tracers, and an exception leaves none behind.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
from jax.extend.core import get_opaque_trace_state as current_level

from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogValueError

if TYPE_CHECKING:
    from jaxlog_tracking.stateful.cells import State

with jax.core.eval_context():
    _EAGER = current_level()


class Slot(NamedTuple):
    """What a cell holds. Each assignment makes a new one."""

    value: Any
    weight: Any  # of a `LogState`
    level: object  # the JAX trace in which it was assigned


class Layer(Protocol):
    slots: dict["State", Slot]
    created: set["State"]
    level: object

    def read(self, cell: "State") -> Slot: ...
    def write(self, cell: "State", slot: Slot) -> None: ...


class Observer(Protocol):
    def _note(self, cell: "State", kind: str) -> None: ...
    def _ignore(self, cell: "State") -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.observers: list[Observer] = []  # those opened on the innermost layer
        self.checks_structure = False


thread = _Thread()


@contextlib.contextmanager
def check_state_value_tree() -> Iterator[None]:
    """In this block and thread, assigning a value of another pytree structure raises a `ValueError`.

    Example:
        >>> from jaxlog_tracking.stateful import State, check_state_value_tree
        >>> cell = State({"v": 0.0})
        >>> with check_state_value_tree():
        ...     cell.value = {"v": 1.0}
    """
    before, thread.checks_structure = thread.checks_structure, True
    try:
        yield
    finally:
        thread.checks_structure = before


def create(cell: "State", value: Any, weight: Any) -> None:
    slot = Slot(value, weight, current_level())
    if thread.layers:
        cell._slot = None
        thread.layers[-1].slots[cell] = slot
        thread.layers[-1].created.add(cell)
    else:
        cell._slot = slot
    for observer in thread.observers:
        observer._ignore(cell)


def peek(cell: "State") -> Slot:
    """What `cell` holds for this thread. It does not count as a read."""
    for layer in reversed(thread.layers):
        if cell in layer.slots:
            return layer.slots[cell]
    if cell._slot is None:
        raise escaped(cell)
    return cell._slot


def read(cell: "State") -> Slot:
    slot = thread.layers[-1].read(cell) if thread.layers else peek(cell)
    for observer in thread.observers:
        observer._note(cell, "read")
    return slot


def put(cell: "State", slot: Slot) -> None:
    """Write without any check."""
    for observer in thread.observers:
        observer._note(cell, "write")
    if thread.layers:
        thread.layers[-1].write(cell, slot)
    else:
        cell._slot = slot


def assign(contents: Iterable[tuple["State", Any, Any]], *, any_level: bool = False) -> None:
    """Write every `(cell, value, weight)`, or none if one is refused.

    With `any_level` the cells move into the current JAX trace, and the caller has to take them out again.
    """
    contents, level = list(contents), current_level()
    home = thread.layers[-1].level if thread.layers else _EAGER
    # Whoever opens a `StateTrace` has the means to put the values back.
    if not (any_level or level == home or thread.observers):
        for cell, _, _ in contents:
            if peek(cell).level != level:
                raise JaxLogRuntimeError(
                    f"{describe(cell)} was assigned inside a JAX transformation (such as jax.jit, jax.grad, "
                    "jax.vmap, lax.scan or lax.cond), which would lose the value or leak a tracer. Use "
                    "stateful.jit or stateful.grad, return the value and assign it outside, or pass the "
                    "cells in with assign_values and out with collect_values."
                )
    if thread.checks_structure:
        for cell, value, _ in contents:
            old: Any = jax.tree.structure(peek(cell).value)
            new = jax.tree.structure(value)
            if old != new:
                raise JaxLogValueError(f"{describe(cell)} holds a {old}, but was assigned a {new}.")
    for cell, value, weight in contents:
        put(cell, Slot(value, weight, level))


def describe(cell: "State") -> str:
    return f"The {type(cell).__name__} created {cell._origin}"


def escaped(cell: "State") -> JaxLogRuntimeError:
    return JaxLogRuntimeError(
        f"{describe(cell)} was made inside a compiled or differentiated function and kept outside it, where "
        "it has no value. Create the cell beforehand, and assign its .value in the function."
    )
