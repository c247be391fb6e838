"""`State`, a mutable cell; the subclasses that say what one is for; and who may change one.

A transformed function never changes a cell: its thread reads and writes an `Overlay` over the cells instead. So
other threads see no tracers, and an exception leaves none behind.
"""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.tree_util as jtu
import numpy as np
from jax.extend.core import get_opaque_trace_state as current_level

from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogValueError
from jaxlog_tracking.tree.boundary import Static
from jaxlog_tracking.tree.log import Log, Reduce, ReduceArgument, check_reduce, check_split

with jax.core.eval_context():
    _EAGER = current_level()


class Slot(NamedTuple):
    """What a cell holds. Each assignment makes a new one."""

    value: Any
    weight: Any  # of a `LogState`
    level: object  # the JAX trace in which it was assigned


class Overlay(Protocol):
    """The cells' contents as one transformed function sees them."""

    slots: dict["State", Slot]
    created: set["State"]
    level: object

    def read(self, cell: "State") -> Slot: ...
    def write(self, cell: "State", slot: Slot) -> None: ...


class _Thread(threading.local):
    """What one thread has opened."""

    def __init__(self) -> None:
        self.overlays: list[Overlay] = []
        self.observers: list[StateTrace] = []  # the traces that were opened on the innermost overlay
        self.checks_structure = False


this_thread = _Thread()

_VALUE = jtu.GetAttrKey("value")


class State:
    """Holds `value`, any pytree, behind the mutable `.value`. Given another cell, it takes that one's value.

    A cell is a pytree, and so is every subclass.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxlog_tracking.stateful import State
        >>> voltage = State(jnp.zeros(3))
        >>> voltage.value += 1
        >>> voltage
        State(float32[3])
    """

    # With these out of `__dict__`, it holds just the attributes of a subclass.
    __slots__ = ("__dict__", "__weakref__", "_origin", "_slot")
    _slot: Slot | None  # `None` if the value exists only in an overlay
    _origin: str
    _adds_no_key: ClassVar[bool] = True  # read by the tree walk

    _holds_traced_numbers: ClassVar[bool] = True  # read by `boundary.partition`
    # Replaced with each new cell, which tells compiled functions that an object may have gained one.
    _latest: ClassVar[list[object]] = [None]

    def __init__(self, value: object) -> None:
        self._begin(_unwrapped(value), None)

    def _begin(self, value: object, weight: object) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name == "__init__" and _constructs(frame, self):
            frame = frame.f_back
        self._origin = f"at {frame.f_code.co_filename}:{frame.f_lineno}"
        State._latest[0] = object()
        _create_slot(self, value, weight)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _register(cls)

    @property
    def value(self) -> Any:
        return read_slot(self).value

    @value.setter
    def value(self, value: object) -> None:
        assign_slots([(self, _unwrapped(value), peek_slot(self).weight)])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shapes()})"

    def _shapes(self) -> str:
        try:
            return repr(jax.tree.map(_Shape, peek_slot(self).value))
        except RuntimeError:
            return "<no value>"

    def __getstate__(self) -> tuple[Any, Any, dict[str, Any]]:
        return *read_slot(self)[:2], vars(self)

    def __setstate__(self, state: tuple[Any, Any, dict[str, Any]]) -> None:
        value, weight, attributes = state
        vars(self).update(attributes)
        self._origin = "by copying or unpickling"
        State._latest[0] = object()
        _create_slot(self, value, weight)

    def _child(self) -> Any:
        return self.value

    @classmethod
    def _from_child(cls, attributes: dict[str, Any], child: object, weight: object = None) -> Self:
        cell = object.__new__(cls)
        vars(cell).update(attributes)
        cell._origin = "by a pytree operation"
        _create_slot(cell, child, weight)
        return cell


def _register(cls: type[State]) -> None:
    def flatten(cell: State) -> tuple[tuple[Any], Any]:
        return (cell._child(),), tuple((name, Static(value)) for name, value in vars(cell).items())

    def flatten_with_keys(cell: State) -> tuple[list[tuple[Any, Any]], Any]:
        (child,), attributes = flatten(cell)
        return [(_VALUE, child)], attributes

    def unflatten(attributes: Any, children: Any) -> State:
        return cls._from_child({name: static.value for name, static in attributes}, *children)

    jtu.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


_register(State)


class ShortTermState(State):
    """A cell that changes from step to step, such as a membrane potential."""


class LongTermState(State):
    """A cell that outlasts an episode, such as a running average."""


class ParamState(LongTermState):
    """A cell that is trained."""


class LogState(State):
    """A cell that the tracker logs under its attribute path. The options are those of `Log`.

    `.weight` can be assigned like `.value`, for a mask that changes from step to step.

    Examples:
        >>> from jaxlog_tracking import named_logs
        >>> from jaxlog_tracking.stateful import LogState, State, states
        >>> named_logs(states({"pop": {"rate": LogState(4.0, "max"), "v": State(0.0)}}))
        {'pop/rate': 4.0}
    """

    def __init__(
        self,
        value: object,
        reduce: ReduceArgument = "mean",
        *,
        weight: object = None,
        split: int | None = None,
    ) -> None:
        self._options = check_reduce(reduce), check_split(split)
        self._begin(_unwrapped(value), _unwrapped(weight))

    @property
    def reduce(self) -> Reduce:
        return self._options[0]

    @property
    def split(self) -> int | None:
        return self._options[1]

    @property
    def weight(self) -> Any:
        return read_slot(self).weight

    @weight.setter
    def weight(self, weight: object) -> None:
        assign_slots([(self, self.value, _unwrapped(weight))])

    def __repr__(self) -> str:
        split = "" if self.split is None else f", split={self.split}"
        return f"{type(self).__name__}({self._shapes()}, reduce={self.reduce!r}{split})"

    def _child(self) -> Log[Any]:
        if self._options not in _LOG_SHELLS:
            _LOG_SHELLS[self._options] = jax.tree.structure(Log(0, self.reduce, weight=0, split=self.split))
        log: Log[Any] = _LOG_SHELLS[self._options].unflatten(read_slot(self)[:2])
        return log

    @classmethod
    def _from_child(cls, attributes: dict[str, Any], child: object, weight: object = None) -> Self:
        # Helpers such as `prune_logs` put something else in the `Log`'s place.
        if isinstance(child, Log):
            return super()._from_child(attributes, child.data, child.weight)
        return super()._from_child(attributes, child)


# Each step flattens each cell, and filling in a treedef is several times cheaper than calling `Log`.
_LOG_SHELLS: dict[tuple[Reduce, int | None], jtu.PyTreeDef] = {}


def is_cell(node: object) -> bool:
    return isinstance(node, State)


def any_cell_exists() -> bool:
    return State._latest[0] is not None


def _unwrapped(value: object) -> Any:
    return value.value if isinstance(value, State) else value


def _constructs(frame: Any, cell: State) -> bool:
    return any(frame.f_locals.get(name) is cell for name in frame.f_code.co_varnames[:1])


class _Shape:
    """Shows a leaf by its dtype and shape."""

    def __init__(self, leaf: object) -> None:
        self._leaf = leaf

    def __repr__(self) -> str:
        leaf = self._leaf
        if isinstance(leaf, int | float | complex):
            return f"{type(leaf).__name__}[]"
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
        return repr(leaf)


@contextlib.contextmanager
def check_state_value_tree() -> Iterator[None]:
    """In this block and thread, assigning a value of another pytree structure raises a `ValueError`.

    Examples:
        >>> from jaxlog_tracking.stateful import State, check_state_value_tree
        >>> cell = State({"v": 0.0})
        >>> with check_state_value_tree():
        ...     cell.value = {"v": 1.0}
    """
    before, this_thread.checks_structure = this_thread.checks_structure, True
    try:
        yield
    finally:
        this_thread.checks_structure = before


def _create_slot(cell: State, value: object, weight: object) -> None:
    slot = Slot(value, weight, current_level())
    if this_thread.overlays:
        cell._slot = None
        this_thread.overlays[-1].slots[cell] = slot
        this_thread.overlays[-1].created.add(cell)
    else:
        cell._slot = slot
    for observer in this_thread.observers:
        observer._ignore(cell)


def peek_slot(cell: State) -> Slot:
    """What `cell` holds for this thread. It does not count as a read."""
    for overlay in reversed(this_thread.overlays):
        if cell in overlay.slots:
            return overlay.slots[cell]
    if cell._slot is None:
        raise escaped(cell)
    return cell._slot


def read_slot(cell: State) -> Slot:
    slot = this_thread.overlays[-1].read(cell) if this_thread.overlays else peek_slot(cell)
    for observer in this_thread.observers:
        observer._note(cell, "read")
    return slot


def put_slot(cell: State, slot: Slot) -> None:
    """Write without any check."""
    for observer in this_thread.observers:
        observer._note(cell, "write")
    if this_thread.overlays:
        this_thread.overlays[-1].write(cell, slot)
    else:
        cell._slot = slot


def assign_slots(contents: Iterable[tuple["State", Any, Any]], *, any_level: bool = False) -> None:
    """Write every `(cell, value, weight)`, or none if one is refused.

    With `any_level` the cells move into the current JAX trace, and the caller has to take them out again.
    """
    contents, level = list(contents), current_level()
    home = this_thread.overlays[-1].level if this_thread.overlays else _EAGER
    # Whoever opens a `StateTrace` has the means to put the values back.
    if not (any_level or level == home or this_thread.observers):
        for cell, _, _ in contents:
            if peek_slot(cell).level != level:
                raise JaxLogRuntimeError(
                    f"{describe(cell)} was assigned inside a JAX transformation (such as jax.jit, jax.grad, "
                    "jax.vmap, lax.scan or lax.cond), which would lose the value or leak a tracer. Use "
                    "stateful.jit or stateful.grad, return the value and assign it outside, or pass the "
                    "cells in with assign_values and out with collect_values."
                )
    if this_thread.checks_structure:
        for cell, value, _ in contents:
            old: Any = jax.tree.structure(peek_slot(cell).value)
            new = jax.tree.structure(value)
            if old != new:
                raise JaxLogValueError(f"{describe(cell)} holds a {old}, but was assigned a {new}.")
    for cell, value, weight in contents:
        put_slot(cell, Slot(value, weight, level))


def describe(cell: State) -> str:
    return f"The {type(cell).__name__} created {cell._origin}"


def escaped(cell: State) -> JaxLogRuntimeError:
    return JaxLogRuntimeError(
        f"{describe(cell)} was made inside a compiled or differentiated function and kept outside it, where "
        "it has no value. Create the cell beforehand, and assign its .value in the function."
    )


class StateTrace:
    """Notes each cell that this thread touches in the block, but for those created in it. Traces nest.

    In the block, a cell may be assigned inside any JAX transformation. Recover the original values afterwards.

    Examples:
        >>> from jaxlog_tracking.stateful import State, StateTrace
        >>> rate, total = State(2), State(10)
        >>> with StateTrace() as trace:
        ...     total.value = rate.value + total.value
        >>> trace.types, trace.collect_values("write")
        (['read', 'write'], (12,))
        >>> trace.recovery_original_values()
        >>> total.value
        10
    """

    def __init__(self) -> None:
        self._kinds: dict[State, str] = {}
        self._originals: dict[State, Slot] = {}
        self._as_read: dict[State, Slot] = {}
        self._created: set[State] = set()

    @property
    def states(self) -> list[State]:
        """The cells, in the order in which they were first touched."""
        return list(self._kinds)

    @property
    def types(self) -> list[str]:
        """For each of `states`, `"write"` if it was ever assigned, else `"read"`."""
        return list(self._kinds.values())

    def __enter__(self) -> Self:
        this_thread.observers.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        this_thread.observers.remove(self)

    def collect_values(self, *kinds: str) -> tuple[Any, ...]:
        """The present values of the cells of these kinds (`"read"`, `"write"`), or of all."""
        if not set(kinds) <= {"read", "write"}:
            raise JaxLogValueError(f"collect_values takes 'read', 'write' or both; got {kinds!r}.")
        return tuple(cell.value for cell, kind in list(self._kinds.items()) if not kinds or kind in kinds)

    def recovery_original_values(self) -> None:
        """Give each assigned cell the value that it had before."""
        for cell, slot in self._originals.items():
            put_slot(cell, slot)

    def _note(self, cell: State, kind: str) -> None:
        if cell in self._created or cell in self._originals:
            return
        is_new, self._kinds[cell] = cell not in self._kinds, kind
        if kind == "write":
            # In a compiled function the value to go back to has to be an input, so it counts as read.
            overlays = this_thread.overlays
            present = overlays[-1].read(cell) if overlays else peek_slot(cell)
            self._originals[cell] = self._as_read.pop(cell, present)
        elif is_new and isinstance((slot := peek_slot(cell)).value, np.ndarray | list):
            # `cell.value += x` changes these in place, before it assigns them.
            self._as_read[cell] = slot._replace(value=slot.value.copy())

    def _ignore(self, cell: State) -> None:
        self._created.add(cell)
