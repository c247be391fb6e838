"""`StateTrace`, which notes the cells that a block touches."""

from typing import Any, Self

import numpy as np

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.stateful import slots
from jaxlog_tracking.stateful.cells import State


class StateTrace:
    """Notes each cell that this thread touches in the block, but for those created in it. Traces nest.

    Example:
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
        self._originals: dict[State, slots.Slot] = {}
        self._as_read: dict[State, slots.Slot] = {}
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
        slots.thread.observers.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        slots.thread.observers.remove(self)

    def collect_values(self, *kinds: str) -> tuple[Any, ...]:
        """The present values of the cells of these kinds (`"read"`, `"write"`), or of all."""
        if not set(kinds) <= {"read", "write"}:
            raise JaxLogValueError(f"collect_values takes 'read', 'write' or both; got {kinds!r}.")
        return tuple(cell.value for cell, kind in list(self._kinds.items()) if not kinds or kind in kinds)

    def recovery_original_values(self) -> None:
        """Give each assigned cell the value that it had before."""
        for cell, slot in self._originals.items():
            slots.put(cell, slot)

    def _note(self, cell: State, kind: str) -> None:
        if cell in self._created or cell in self._originals:
            return
        is_new, self._kinds[cell] = cell not in self._kinds, kind
        if kind == "write":
            # In a compiled function the value to go back to has to be an input, so it counts as read.
            layers = slots.thread.layers
            present = layers[-1].read(cell) if layers else slots.peek(cell)
            self._originals[cell] = self._as_read.pop(cell, present)
        elif is_new and isinstance((slot := slots.peek(cell)).value, np.ndarray | list):
            # `cell.value += x` changes these in place, before it assigns them.
            self._as_read[cell] = slot._replace(value=slot.value.copy())

    def _ignore(self, cell: State) -> None:
        self._created.add(cell)
