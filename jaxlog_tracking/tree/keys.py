"""From paths in a pytree to the keys of a row."""

import enum
from typing import Any

import jax.tree_util as jtu

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.reducers.base import Reducer
from jaxlog_tracking.rows import COUNT_KEY, SPEED_KEY
from jaxlog_tracking.tree.log import Reduce

ROOT_KEY = "value"
MAX_KEYS = 20_000
# A split may be longer than `MAX_KEYS` where `include` can still pick a few of its keys.
_LONGEST_SPLIT = 500_000
_RESERVED = frozenset({"step", "wall_time", COUNT_KEY, SPEED_KEY})


def children(node: object) -> list[tuple[Any, Any]] | None:
    """The `(path entry, child)` pairs of a pytree node in flattening order; `None` for a leaf."""
    pairs, _ = jtu.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    if len(pairs) == 1 and not pairs[0][0]:
        return None
    return [(path[0], child) for path, child in pairs]


def entry_name(entry: object) -> str:
    """The part of a key that one entry of a `jax.tree_util` path stands for."""
    match entry:
        case jtu.GetAttrKey():
            return _text(entry.name)
        case jtu.SequenceKey():
            return str(entry.idx)
        case jtu.DictKey() | jtu.FlattenedIndexKey():
            return _text(entry.key)
    return _text(entry)


def _text(name: object) -> str:
    if isinstance(name, enum.Enum):
        return name.value if isinstance(name, str) else name.name
    if isinstance(name, tuple):
        return "/".join(map(_text, name))
    if isinstance(name, bytes):
        return name.decode(errors="backslashreplace")
    # The text of a class or a function holds a module path or an address, which differs between runs.
    return str(getattr(name, "__name__", name) if callable(name) else name)


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def column_key(
    key: str, reduce: Reduce = "last", reducer: Reducer | None = None, index: int | None = None
) -> str:
    """The key in a row, for one of the reducers in `reduce` and one index of a split."""
    key = join(
        key,
        "" if index is None else str(index),
        reducer.name if reducer and isinstance(reduce, tuple) else "",
    )
    return key + "_" if key in _RESERVED else storable(key)


def storable(key: str) -> str:
    """Lone surrogates and NUL cannot be stored in a UTF-8 text file."""
    return key.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def split_axis(key: str, split: int, shape: tuple[int, ...]) -> int:
    """The axis, counted from the front. Raises if there is none, or if it would give too many keys."""
    if not -len(shape) <= split < len(shape):
        raise JaxLogValueError(
            f"{key!r} has split={split}, but a value of shape {shape} has no such axis. "
            "Name one of its axes, or leave split out."
        )
    if shape[split] > _LONGEST_SPLIT:
        raise JaxLogValueError(
            f"{key!r} has split={split}, which would give {shape[split]:,} keys, and the limit is {MAX_KEYS:,}. "
            "Name a shorter axis, or use 'histogram' in place of a split."
        )
    return split % len(shape)


class KeyClaims:
    """Makes sure that no two paths give one key."""

    def __init__(self) -> None:
        self.paths: dict[str, str] = {}

    def claim(self, key: str, path: str) -> None:
        if key in self.paths:
            raise JaxLogValueError(
                f"{self.paths[key]} and {path} both give the key {key!r}. Rename one of them, or put them "
                "under different names in one dict."
            )
        self.paths[key] = path
