"""`State`, a mutable cell, and the subclasses that say what one is for."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.tree_util as jtu

from jaxlog_tracking.stateful import slots
from jaxlog_tracking.stateful.static import Static
from jaxlog_tracking.tree.log import Log, Reduce, check_reduce, check_split

_VALUE = jtu.GetAttrKey("value")


class State:
    """Holds `value`, any pytree, behind the mutable `.value`. Given another cell, it takes that one's value.

    A cell is a pytree, and so is every subclass.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxlog_tracking.stateful import State
        >>> voltage = State(jnp.zeros(3))
        >>> voltage.value += 1
        >>> voltage
        State(float32[3])
    """

    # With these out of `__dict__`, it holds just the attributes of a subclass.
    __slots__ = ("__dict__", "__weakref__", "_origin", "_slot")
    _slot: slots.Slot | None  # `None` if the value exists only in a layer
    _origin: str
    _adds_no_key: ClassVar[bool] = True  # read by the tree walk
    # Replaced with each new cell, which tells compiled functions that an object may have gained one.
    _latest: ClassVar[list[object]] = [None]

    def __init__(self, value: Any) -> None:
        self._begin(_unwrapped(value), None)

    def _begin(self, value: Any, weight: Any) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name == "__init__" and _constructs(frame, self):
            frame = frame.f_back
        self._origin = f"at {frame.f_code.co_filename}:{frame.f_lineno}"
        State._latest[0] = object()
        slots.create(self, value, weight)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _register(cls)

    @property
    def value(self) -> Any:
        return slots.read(self).value

    @value.setter
    def value(self, value: Any) -> None:
        slots.assign([(self, _unwrapped(value), slots.peek(self).weight)])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shapes()})"

    def _shapes(self) -> str:
        try:
            return repr(jax.tree.map(_Shape, slots.peek(self).value))
        except RuntimeError:
            return "<no value>"

    def __getstate__(self) -> tuple[Any, Any, dict[str, Any]]:
        return *slots.read(self)[:2], vars(self)

    def __setstate__(self, state: tuple[Any, Any, dict[str, Any]]) -> None:
        value, weight, attributes = state
        vars(self).update(attributes)
        self._origin = "by copying or unpickling"
        State._latest[0] = object()
        slots.create(self, value, weight)

    def _child(self) -> Any:
        return self.value

    @classmethod
    def _from_child(cls, attributes: dict[str, Any], child: Any, weight: Any = None) -> Self:
        cell = object.__new__(cls)
        vars(cell).update(attributes)
        cell._origin = "by a pytree operation"
        slots.create(cell, child, weight)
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

    Example:
        >>> from jaxlog_tracking import named_logs
        >>> from jaxlog_tracking.stateful import LogState, State, states
        >>> named_logs(states({"pop": {"rate": LogState(4.0, "max"), "v": State(0.0)}}))
        {'pop/rate': 4.0}
    """

    def __init__(
        self,
        value: Any,
        reduce: str | Sequence[str] = "mean",
        *,
        weight: Any = None,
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
        return slots.read(self).weight

    @weight.setter
    def weight(self, weight: Any) -> None:
        slots.assign([(self, self.value, _unwrapped(weight))])

    def __repr__(self) -> str:
        split = "" if self.split is None else f", split={self.split}"
        return f"{type(self).__name__}({self._shapes()}, reduce={self.reduce!r}{split})"

    def _child(self) -> Log[Any]:
        if self._options not in _LOG_SHELLS:
            _LOG_SHELLS[self._options] = jax.tree.structure(Log(0, self.reduce, weight=0, split=self.split))
        log: Log[Any] = _LOG_SHELLS[self._options].unflatten(slots.read(self)[:2])
        return log

    @classmethod
    def _from_child(cls, attributes: dict[str, Any], child: Any, weight: Any = None) -> Self:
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


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, State) else value


def _constructs(frame: Any, cell: State) -> bool:
    return any(frame.f_locals.get(name) is cell for name in frame.f_code.co_varnames[:1])


class _Shape:
    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf

    def __repr__(self) -> str:
        leaf = self._leaf
        if isinstance(leaf, int | float | complex):
            return f"{type(leaf).__name__}[]"
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
        return repr(leaf)
