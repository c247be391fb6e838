"""Making any object part of a cache key."""

from typing import Any


class Static:
    """Compares as `value` does if that is hashable, and by identity if not."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._key = type(value), value  # with the type, since True == 1 == 1.0
        except TypeError:
            self._key = type(value), id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self.value)
