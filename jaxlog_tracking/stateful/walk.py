"""Finding the cells in an object."""

import functools
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.tree_util as jtu
import numpy as np

from jaxlog_tracking.stateful.cells import State
from jaxlog_tracking.stateful.manager import StateDictManager, visible_state_dict
from jaxlog_tracking.tree.keys import ROOT_KEY, KeyClaims, entry_name

_ENDS: Any = (
    *(int, float, str, bytes, type(None), np.ndarray, np.generic, jax.Array, jax.core.Tracer),
    *(type, types.ModuleType, *weakref.ProxyTypes),
)

Path = tuple[Any, ...]


class Link(NamedTuple):
    """`get(holder, key)` gave `child`."""

    get: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    child: Any
    name: Any


def members(node: Any) -> Iterator[Link]:
    """The entries and attributes of `node`."""
    # Copied first, since another thread may be changing them.
    if isinstance(node, dict | types.MappingProxyType):
        for key, child in list(node.items()):
            yield Link(operator.getitem, node, key, child, key)
    elif isinstance(node, list | tuple | deque):
        fields = getattr(node, "_fields", None)
        for index, child in enumerate(list(node)):
            yield Link(operator.getitem, node, index, child, fields[index] if fields else index)
    if isinstance(attributes := _stored(node, "__dict__"), dict):
        for name, child in list(attributes.items()):
            yield Link(operator.getitem, attributes, name, child, name)
    for name in _slot_names(node.__class__):
        yield Link(_stored, node, name, _stored(node, name), name)


def _stored(node: Any, name: str) -> Any:
    """An attribute, without running the `__getattr__` of an object that merely lies on the way."""
    try:
        return object.__getattribute__(node, name)
    except AttributeError:
        return None


@functools.lru_cache(maxsize=1024)
def _slot_names(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )


def walk(root: Any, links: Callable[[Any], Iterator[Link]]) -> Iterator[tuple[Any, Link, bool]]:
    """`(node, link from it, whether the child is new)`, breadth first and without looking inside cells."""
    seen, queue = {id(root): root}, deque([root])
    while queue:
        node = queue.popleft()
        for link in links(node):
            if issubclass(type(link.child), _ENDS):
                continue
            is_new = id(link.child) not in seen
            yield node, link, is_new
            if is_new:
                seen[id(link.child)] = link.child
                if not isinstance(link.child, State):
                    queue.append(link.child)


def key_of(path: Path) -> str:
    return "/".join(entry_name(jtu.DictKey(name)) for name in path)


def states(obj: Any) -> StateDictManager:
    """The cells in `obj`'s attributes, lists, tuples and dicts, at any depth, by `/` path.

    A cell that can be reached in several ways is listed once, under its shortest path.

    Example:
        >>> from types import SimpleNamespace
        >>> from jaxlog_tracking.stateful import State, states
        >>> net = SimpleNamespace(layers=[SimpleNamespace(v=State(0.0))], time=State(0))
        >>> list(states(net))
        ['layers/0/v', 'time']
    """
    if isinstance(obj, State):
        return StateDictManager({ROOT_KEY: obj})

    def visible(node: Any) -> Iterator[Link]:
        is_view = isinstance(node, StateDictManager) and not isinstance(node, visible_state_dict)
        return (
            members(node)
            if node is obj or not (is_view or isinstance(node, types.FunctionType))
            else iter(())
        )

    places: dict[int, tuple[tuple[int, ...], Path]] = {id(obj): ((), ())}
    found = []
    for count, (node, link, is_new) in enumerate(walk(obj, visible)):
        if is_new:
            order, path = places[id(node)]
            places[id(link.child)] = (*order, count), (*path, link.name)
            if isinstance(link.child, State):
                found.append(link.child)
    claims, cells = KeyClaims(), {}
    for cell in sorted(found, key=lambda cell: places[id(cell)][0]):
        _, path = places[id(cell)]
        key = key_of(path)
        claims.claim(key, f"The cell at {list(path)}")
        cells[key] = cell
    return StateDictManager(cells)
