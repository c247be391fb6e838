"""Finding cells: in an object, and wherever a function can reach through its arguments, closure and globals."""

import functools
import inspect
import operator
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.tree_util as jtu
import numpy as np

from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.stateful.cells import State
from jaxlog_tracking.stateful.manager import StateDictManager, visible_state_dict
from jaxlog_tracking.tree.keys import ROOT_KEY, KeyClaims, entry_name

# Their code names no cell of the user's, and leads to a great many other functions.
_LIBRARIES = sys.stdlib_module_names | {"equinox", "flax", "jax", "jaxlog_tracking", "numpy", "optax"}

_ENDS: Any = (
    *(int, float, str, bytes, type(None), np.ndarray, np.generic, jax.Array, jax.core.Tracer),
    *(type, types.ModuleType, *weakref.ProxyTypes),
)

_Path = tuple[Any, ...]


class _Edge(NamedTuple):
    """One step from an object to another: `get(holder, key)` gave `child`."""

    get: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    child: Any
    name: Any


def _members(node: Any) -> Iterator[_Edge]:
    """The entries and attributes of `node`."""
    # Copied first, since another thread may be changing them.
    if isinstance(node, dict | types.MappingProxyType):
        for key, child in list(node.items()):
            yield _Edge(operator.getitem, node, key, child, key)
    elif isinstance(node, list | tuple | deque):
        fields = getattr(node, "_fields", None)
        for index, child in enumerate(list(node)):
            yield _Edge(operator.getitem, node, index, child, fields[index] if fields else index)
    if isinstance(attributes := _stored(node, "__dict__"), dict):
        for name, child in list(attributes.items()):
            yield _Edge(operator.getitem, attributes, name, child, name)
    for name in _slot_names(node.__class__):
        yield _Edge(_stored, node, name, _stored(node, name), name)


def _stored(node: object, name: str) -> Any:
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


def _walk(root: object, edges: Callable[[Any], Iterator[_Edge]]) -> Iterator[tuple[Any, _Edge, bool]]:
    """`(node, edge from it, whether the child is new)`, breadth first and without looking inside cells."""
    seen, queue = {id(root): root}, deque([root])
    while queue:
        node = queue.popleft()
        for edge in edges(node):
            if issubclass(type(edge.child), _ENDS):
                continue
            is_new = id(edge.child) not in seen
            yield node, edge, is_new
            if is_new:
                seen[id(edge.child)] = edge.child
                if not isinstance(edge.child, State):
                    queue.append(edge.child)


def _key_of(path: _Path) -> str:
    return "/".join(entry_name(jtu.DictKey(name)) for name in path)


def states(obj: object) -> StateDictManager:
    """The cells in `obj`'s attributes, lists, tuples and dicts, at any depth, by `/` path.

    A cell that can be reached in several ways is listed once, under its shortest path.

    Examples:
        >>> from types import SimpleNamespace
        >>> from jaxlog_tracking.stateful import State, states
        >>> net = SimpleNamespace(layers=[SimpleNamespace(v=State(0.0))], time=State(0))
        >>> list(states(net))
        ['layers/0/v', 'time']
    """
    if isinstance(obj, State):
        return StateDictManager({ROOT_KEY: obj})

    def visible(node: object) -> Iterator[_Edge]:
        is_view = isinstance(node, StateDictManager) and not isinstance(node, visible_state_dict)
        return (
            _members(node)
            if node is obj or not (is_view or isinstance(node, types.FunctionType))
            else iter(())
        )

    places: dict[int, tuple[tuple[int, ...], _Path]] = {id(obj): ((), ())}
    found = []
    for count, (node, edge, is_new) in enumerate(_walk(obj, visible)):
        if is_new:
            order, path = places[id(node)]
            places[id(edge.child)] = (*order, count), (*path, edge.name)
            if isinstance(edge.child, State):
                found.append(edge.child)
    claims, cells = KeyClaims(), {}
    for cell in sorted(found, key=lambda cell: places[id(cell)][0]):
        _, path = places[id(cell)]
        key = _key_of(path)
        claims.claim(key, f"The cell at {list(path)}")
        cells[key] = cell
    return StateDictManager(cells)


def owner_of(fn: Any) -> Any:
    """The object behind a bound method, or `fn` itself."""
    fn = inspect.unwrap(fn, stop=lambda wrapper: hasattr(wrapper, "__self__"))
    return owner_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__self__", fn)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _attributes(node: object, *names: str) -> Iterator[_Edge]:
    return (_Edge(getattr, node, name, getattr(node, name), name) for name in names if hasattr(node, name))


def _variables(fn: types.FunctionType) -> Iterator[_Edge]:
    for name, box in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield _Edge(getattr, box, "cell_contents", box.cell_contents, name)
        except ValueError:  # not assigned yet
            continue
    for name in dict.fromkeys(_names_in(fn.__code__)):
        if name in fn.__globals__:
            yield _Edge(operator.getitem, fn.__globals__, name, fn.__globals__[name], name)


def _edges(node: object) -> Iterator[_Edge]:
    if isinstance(node, types.FunctionType):
        yield from _attributes(node, "__wrapped__", "__defaults__", "__kwdefaults__")
        if node.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            yield from _variables(node)
    elif isinstance(node, types.MethodType):
        yield from _attributes(node, "__self__", "__func__")
    elif isinstance(node, functools.partial):
        yield from _attributes(node, "func", "args", "keywords")
    elif type(node).__module__.startswith("jaxlog_tracking.") and not isinstance(node, StateDictManager):
        # The caches of compiled functions hold cells that their objects no longer do.
        yield from _attributes(node, "__wrapped__")
    else:
        yield from _members(node)


def _far_edges(node: object) -> Iterator[_Edge]:
    """As `_edges`, and also to the members of an object's class, and of the classes and modules that code names."""
    edges = list(_edges(node))
    yield from edges
    if isinstance(node, types.FunctionType):
        names, holders = set(_names_in(node.__code__)), [edge.child for edge in edges]
        for holder in holders:
            for edge in (edge for edge in _shared_members(holder) if edge.name in names):
                yield edge
                if not any(edge.child is each for each in holders):
                    holders.append(edge.child)
    elif isinstance(node, staticmethod | classmethod | property):
        yield from _attributes(node, "__func__", "fget")
    else:
        yield from _shared_members(type(node))


def _shared_members(holder: object) -> Iterator[_Edge]:
    """Those of a class with its bases, or of a module, unless it is a library's."""
    owners: list[tuple[object, object]] = []
    if isinstance(holder, type):
        owners = [(base, base.__module__) for base in holder.__mro__]
    elif isinstance(holder, types.ModuleType):
        owners = [(holder, holder.__name__)]
    for owner, module in owners:
        if str(module).partition(".")[0] not in _LIBRARIES:
            yield from _members(vars(owner))


class Reach:
    """The ways from `roots` to cells, kept so that a change to them is found without another walk.

    Args:
        is_far: Whether the ways may lead through classes and modules, which makes the walk much longer. A name that
            is computed, as for `getattr`, is not followed into a module, so a cell replaced there goes unseen.

    Attributes:
        wiring: Equal for two of these if the same paths lead to the same cells.
    """

    def __init__(self, roots: Sequence[object], is_far: bool = False) -> None:
        self._roots, self._latest, self.is_far = tuple(roots), State._latest[0], is_far
        paths: dict[int, _Path] = {id(self._roots): ()}
        incoming = defaultdict(list)
        pending = []
        for node, edge, is_new in _walk(self._roots, _far_edges if is_far else _edges):
            incoming[id(edge.child)].append((node, edge))
            if is_new:
                paths[id(edge.child)] = (*paths[id(node)], edge.name)
                if isinstance(edge.child, State):
                    pending.append(edge.child)
        self.cells = frozenset(pending)
        self._edges: list[_Edge] = []
        self._sizes: dict[int, tuple[Any, int]] = {}
        wiring = set()
        while pending:
            child = pending.pop()
            for node, edge in incoming.pop(id(child), ()):
                wiring.add(
                    (paths[id(node)], edge.name, child if isinstance(child, State) else paths[id(child)])
                )
                self._edges.append(edge)
                if edge.get is operator.getitem:
                    self._sizes[id(edge.holder)] = edge.holder, len(edge.holder)
                pending.append(node)
        self.wiring = frozenset(wiring)

    def covering(self, cells: Iterable[State]) -> "Reach":
        """This one, or a far one if it misses any of these cells."""
        return self if self.is_far or self.cells.issuperset(cells) else Reach(self._roots, is_far=True)

    def is_current(self, roots: Sequence[object]) -> bool:
        return (
            self._latest is State._latest[0]
            and all(map(operator.is_, roots, self._roots))
            and all(len(holder) == size for holder, size in self._sizes.values())
            and self._edges_hold()
        )

    def _edges_hold(self) -> bool:
        try:
            return all(get(holder, key) is child for get, holder, key, child, _ in self._edges)
        except (AttributeError, LookupError, ValueError):
            return False

    def check_unchanged(self) -> None:
        """Refuse a traced function that has moved or replaced cells, and put back what can be."""
        now = Reach(self._roots)
        # A further way to the same cells, such as a cached `states(self)`, does no harm.
        if now.wiring == self.wiring or (now.cells == self.cells and self._edges_hold()):
            return
        for edge in self._edges:
            if isinstance(edge.holder, dict) or (
                isinstance(edge.holder, list) and edge.key < len(edge.holder)
            ):
                edge.holder[edge.key] = edge.child
        raise JaxLogRuntimeError(
            "The function replaced, moved or added a cell while it was traced, which compiled code cannot "
            "repeat. Write `self.v.value = x`, not `self.v = x`, and create every cell beforehand."
        )


def cell_keys(fn: object, arguments: Sequence[object]) -> dict[State, str]:
    """Each cell's path in `fn`'s object, or else in an argument, or else in a variable that `fn` names."""
    keys: dict[State, str] = {}
    for root in (owner_of(fn), *arguments):
        for key, cell in states(root).items():
            keys.setdefault(cell, key)
    roots = (fn, *arguments)
    # A function's variables, like its arguments, are roots: their own names are no part of a path.
    paths: dict[int, _Path] = {id(roots): ()}
    for node, edge, is_new in _walk(roots, _edges):
        if is_new:
            is_root = node is roots or isinstance(
                node, types.FunctionType | types.MethodType | functools.partial
            )
            paths[id(edge.child)] = () if is_root else (*paths[id(node)], edge.name)
            if isinstance(edge.child, State):
                keys.setdefault(edge.child, _key_of(paths[id(edge.child)] or (edge.name,)))
    return keys
