"""The cells that a function can reach: through its object, its arguments, its closure and its globals."""

import functools
import inspect
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.stateful.cells import State
from jaxlog_tracking.stateful.manager import StateDictManager
from jaxlog_tracking.stateful.walk import Link, Path, key_of, members, states, walk

# Their code names no cell of the user's, and leads to a great many other functions.
_LIBRARIES = sys.stdlib_module_names | {"equinox", "flax", "jax", "jaxlog_tracking", "numpy", "optax"}


def owner_of(fn: Any) -> Any:
    """The object behind a bound method, or `fn` itself."""
    fn = inspect.unwrap(fn, stop=lambda wrapper: hasattr(wrapper, "__self__"))
    return owner_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__self__", fn)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _attributes(node: Any, *names: str) -> Iterator[Link]:
    return (Link(getattr, node, name, getattr(node, name), name) for name in names if hasattr(node, name))


def _variables(fn: types.FunctionType) -> Iterator[Link]:
    for name, box in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield Link(getattr, box, "cell_contents", box.cell_contents, name)
        except ValueError:  # not assigned yet
            continue
    for name in dict.fromkeys(_names_in(fn.__code__)):
        if name in fn.__globals__:
            yield Link(operator.getitem, fn.__globals__, name, fn.__globals__[name], name)


def _links(node: Any) -> Iterator[Link]:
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
        yield from members(node)


class Reach:
    """The ways from `roots` to cells, kept so that a change to them is found without another walk.

    Attributes:
        wiring: Equal for two of these if the same paths lead to the same cells.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots, self._latest = tuple(roots), State._latest[0]
        paths: dict[int, Path] = {id(self._roots): ()}
        incoming = defaultdict(list)
        pending = []
        for node, link, is_new in walk(self._roots, _links):
            incoming[id(link.child)].append((node, link))
            if is_new:
                paths[id(link.child)] = (*paths[id(node)], link.name)
                if isinstance(link.child, State):
                    pending.append(link.child)
        self.cells = frozenset(pending)
        self._links: list[Link] = []
        self._sizes: dict[int, tuple[Any, int]] = {}
        wiring = set()
        while pending:
            child = pending.pop()
            for node, link in incoming.pop(id(child), ()):
                wiring.add(
                    (paths[id(node)], link.name, child if isinstance(child, State) else paths[id(child)])
                )
                self._links.append(link)
                if link.get is operator.getitem:
                    self._sizes[id(link.holder)] = link.holder, len(link.holder)
                pending.append(node)
        self.wiring = frozenset(wiring)

    def is_current(self, roots: Sequence[Any]) -> bool:
        return (
            self._latest is State._latest[0]
            and all(map(operator.is_, roots, self._roots))
            and all(len(holder) == size for holder, size in self._sizes.values())
            and self._links_hold()
        )

    def _links_hold(self) -> bool:
        try:
            return all(get(holder, key) is child for get, holder, key, child, _ in self._links)
        except (AttributeError, LookupError, ValueError):
            return False

    def check_unchanged(self) -> None:
        """Refuse a traced function that has moved or replaced cells, and put back what can be."""
        now = Reach(self._roots)
        # A further way to the same cells, such as a cached `states(self)`, does no harm.
        if now.wiring == self.wiring or (now.cells == self.cells and self._links_hold()):
            return
        for link in self._links:
            if isinstance(link.holder, dict) or (
                isinstance(link.holder, list) and link.key < len(link.holder)
            ):
                link.holder[link.key] = link.child
        raise JaxLogRuntimeError(
            "The function replaced, moved or added a cell while it was traced, which compiled code cannot "
            "repeat. Write `self.v.value = x`, not `self.v = x`, and create every cell beforehand."
        )


def cell_keys(fn: Any, arguments: Sequence[Any]) -> dict[State, str]:
    """Each cell's path in `fn`'s object, or else in an argument, or else in a variable that `fn` names."""
    keys: dict[State, str] = {}
    for root in (owner_of(fn), *arguments):
        for key, cell in states(root).items():
            keys.setdefault(cell, key)
    roots = (fn, *arguments)
    # A function's variables, like its arguments, are roots: their own names are no part of a path.
    paths: dict[int, Path] = {id(roots): ()}
    for node, link, is_new in walk(roots, _links):
        if is_new:
            is_root = node is roots or isinstance(
                node, types.FunctionType | types.MethodType | functools.partial
            )
            paths[id(link.child)] = () if is_root else (*paths[id(node)], link.name)
            if isinstance(link.child, State):
                keys.setdefault(link.child, key_of(paths[id(link.child)] or (link.name,)))
    return keys
