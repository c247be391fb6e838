"""Composite types that log as one value."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax.typing import ArrayLike

from jaxlog_tracking.errors import JaxLogTypeError

T = TypeVar("T")

# Only ever appended to, so its length tells a cache whether it is out of date.
REGISTERED: list[tuple[type, Callable[[Any], ArrayLike]]] = []


def register_value(cls: type[T], to_array: Callable[[T], ArrayLike]) -> None:
    """Log each instance of `cls`, or of a subclass, as the one array `to_array(instance)`.

    If `cls` is a pytree of arrays, `to_array` runs inside the tracker's compiled code.

    Example:
        >>> from typing import NamedTuple
        >>> from jaxlog_tracking import Log, named_logs, register_value
        >>> class Scaled(NamedTuple):
        ...     data: float
        ...     scale: float
        >>> register_value(Scaled, lambda x: x.data * x.scale)
        >>> named_logs({"act": Log(Scaled(3.0, 0.5))})
        {'act': 1.5}
    """
    if not isinstance(cls, type) or not callable(to_array):
        raise JaxLogTypeError(
            f"register_value takes a class and a function from an instance to an array; got {cls!r} and "
            f"{to_array!r}."
        )
    REGISTERED.append((cls, to_array))


def converter_for(value: object) -> Callable[[Any], ArrayLike] | None:
    """The latest `to_array` registered for the nearest class of `value`."""
    converters = dict(REGISTERED)
    return next((converters[cls] for cls in type(value).__mro__ if cls in converters), None)
