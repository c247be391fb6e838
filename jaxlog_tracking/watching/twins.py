"""Twins of Equinox and NNX modules: copies that share the arrays, and whose methods tell `probe` when they run.

A twin has a subclass of its module's class, and a static attribute with its path. So it keeps both through any
transform, and no class or object of the user's is ever patched. What an NNX twin does to its attributes is done to
its module too.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx

from jaxlog_tracking.errors import listed, warn
from jaxlog_tracking.tracing.hooks import HIDDEN_ATTRIBUTE, NNX_MUTATORS, nnx_subclass_options
from jaxlog_tracking.tracing.owners import own_class
from jaxlog_tracking.tracing.primitives import ProbeCall, is_collecting
from jaxlog_tracking.tree.keys import join
from jaxlog_tracking.tree.libraries import is_flax_module
from jaxlog_tracking.tree.log import PyTree
from jaxlog_tracking.watching.calls import (
    ModelOutline,
    Path,
    is_floats,
    is_inside_a_module,
    map_children,
    run_method,
    visited,
)


@dataclass(frozen=True, repr=False)
class _Place:
    """Where a twin is in its model."""

    outline: ModelOutline
    path: Path

    def __repr__(self) -> str:
        # JAX shows this when it finds that two modules differ in structure.
        return (
            f"<{self.outline} has marked this module as {join(*self.path)!r}, so its structure differs from all "
            "others. Stack or combine modules before probing them, and differentiate the model itself>"
        )


def _is_nnx(node: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(node, sys.modules["flax.nnx"].Module)


def is_module(node: object) -> bool:
    return isinstance(node, eqx.Module) or _is_nnx(node)


def _parts(node: object) -> list[tuple[Path, Any]]:
    """A node's children. An NNX module need not be a pytree."""
    if _is_nnx(node):
        return [((name,), child) for name, child in vars(node).items()]
    return visited(map_children, node)


def nodes_in(node: object, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """`node` and all below it, with their paths. NNX modules may refer back to one above them."""
    if id(node) not in above:
        yield path, node
        for name, child in () if is_floats(node) else _parts(node):
            yield from nodes_in(child, (*path, *name), (*above, id(node)))


def twin_of(model: PyTree, probe: ProbeCall) -> PyTree:
    """`model` with a twin in the place of each module."""
    model = without_twins(model)
    nodes = list(nodes_in(model))
    shapes = {path: node.shape for path, node in nodes if is_floats(node)}
    with_arrays = {path[:depth] for path in shapes for depth in range(len(path) + 1)}
    with_methods = frozenset(path for path, node in nodes if is_module(node) and _methods(own_class(node)))
    modules = frozenset(path for path, node in nodes if is_module(node))
    outline = ModelOutline(probe, shapes, modules, with_methods - with_arrays)
    if hidden := _hidden_modules(nodes):
        warn(
            f"{probe.site} cannot look into {listed(hidden)}: a module that is held by a function, "
            "a static field or a module of another library gets no keys. Keep it in a plain field of the model."
        )
    shared: dict[int, Any] = {}

    def copied(path: Path, node: Any) -> Any:
        if id(node) in shared:
            return shared[id(node)]
        if _is_nnx(node):
            twin = shared[id(node)] = _empty_twin(node, _Place(outline, path))
            vars(twin).update({name: copied((*path, name), child) for name, child in vars(node).items()})
            _tie(twin, node)
            return twin
        node = map_children(node, lambda name, child: copied((*path, *name), child))
        if not isinstance(node, eqx.Module) or not _methods(type(node)):
            return node
        twin = _empty_twin(node, _Place(outline, path))
        vars(twin).update(vars(node))
        return twin

    return copied((), model)


def without_twins(node: PyTree) -> PyTree:
    """`node` with plain modules in the place of twins."""
    if id(node) in _TIES:
        return _TIES[id(node)].module
    if _is_nnx(node) and own_class(node) is type(node):
        return node
    attributes: Mapping[str, Any] | None = None
    if _is_nnx(node):
        attributes = {name: without_twins(child) for name, child in vars(node).items()}
    elif own_class(node := map_children(node, lambda _, child: without_twins(child))) is not type(node):
        attributes = vars(node)
    if attributes is None:
        return node
    module: Any = object.__new__(own_class(node))
    vars(module).update({name: child for name, child in attributes.items() if name != HIDDEN_ATTRIBUTE})
    return module


def _empty_twin(module: object, place: _Place) -> Any:
    try:
        cls = _twin_class(own_class(module))
    except Exception as error:
        warn(
            f"{place.outline} cannot see the output of {join(*place.path)!r}, as the class "
            f"{type(module).__name__} cannot be subclassed: {error!r}."
        )
        return object.__new__(type(module))
    twin: Any = object.__new__(cls)
    vars(twin)[HIDDEN_ATTRIBUTE] = place
    return twin


@functools.cache
def _methods(cls: type) -> tuple[str, ...]:
    """`__call__`, and the other methods that may run layers: the user's own, and such as NNX's `Embed.attend`."""
    if issubclass(cls, eqx.nn.Shared):  # Calling it gives a part of the model.
        return ()
    own = (
        base
        for base in cls.__mro__
        if not base.__module__.startswith(("equinox.", "flax.", "jaxlog_tracking."))
        or base.__module__.startswith("flax.nnx.nn.linear")
    )
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    names = {name for base in own for name in vars(base) if not name.startswith("__")} - fields
    methods = sorted(name for name in names if inspect.isfunction(inspect.getattr_static(cls, name)))
    return (*methods, *(["__call__"] if any("__call__" in vars(base) for base in cls.__mro__) else []))


@functools.cache
def _twin_class(cls: type) -> type:
    namespace: dict[str, Any] = {name: _reporting(cls, name) for name in _methods(cls)}
    namespace |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_unprobed_class": cls}
    options = {}
    if issubclass(cls, eqx.Module):
        namespace["__annotations__"] = {HIDDEN_ATTRIBUTE: Any}
        namespace[HIDDEN_ATTRIBUTE] = eqx.field(static=True, default=None, kw_only=True, repr=False)
    else:
        namespace |= {name: _passing_changes_on(getattr(cls, name)) for name in NNX_MUTATORS}
        options = nnx_subclass_options(cls)
    return types.new_class(cls.__name__, (cls,), options, lambda body: body.update(namespace))


def _reporting(cls: type, name: str) -> Callable[..., Any]:
    plain = inspect.getattr_static(cls, name)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = plain.__get__(self, type(self)) if hasattr(plain, "__get__") else plain
        place = vars(self).get(HIDDEN_ATTRIBUTE)
        if place is None or not is_collecting():
            return bound(*args, **kwargs)
        arrays = {path: node for path, node in nodes_in(self, place.path) if is_floats(node)}
        result = run_method(place.outline, place.path, cls, name, arrays, lambda: bound(*args, **kwargs))
        # A model that returns a changed copy of itself must not hand out twins.
        is_final = not is_inside_a_module() and (name == "__call__" or _is_like(result, self))
        return without_twins(result) if is_final else result

    # Some containers read the signature of a layer, to choose the arguments that they pass to it.
    return functools.wraps(plain)(method) if inspect.isfunction(plain) else method


def _is_like(result: PyTree, twin: object) -> bool:
    """Whether the result holds a new version of the module, and not only some of its parts."""
    return any(type(node) is type(twin) for _, node in nodes_in(result))


@dataclass
class _Tie:
    """The NNX module that a twin stands for, and the names of the attributes that they had in common last."""

    module: Any
    names: set[str]


# By the twin's id, as NNX modules may define equality. The copies that transforms make of a twin have no tie.
_TIES: dict[int, _Tie] = {}


def _tie(twin: object, module: object) -> None:
    _TIES[id(twin)] = _Tie(module, set(vars(module)))
    weakref.finalize(twin, _TIES.pop, id(twin))


def _passing_changes_on(mutator: Callable[..., None]) -> Callable[..., None]:
    def mutate(twin: Any, /, *args: Any) -> None:
        before = dict(vars(twin))
        mutator(twin, *args)
        if (tie := _TIES.get(id(twin))) is None:
            return
        names = vars(twin).keys() - {HIDDEN_ATTRIBUTE}
        for name in tie.names - names:
            vars(tie.module).pop(name, None)
        for name, child in vars(twin).items():
            if name in names and (name not in before or before[name] is not child):
                vars(tie.module)[name] = without_twins(child)
        tie.names = names

    return mutate


def _hidden_modules(nodes: list[tuple[Path, Any]]) -> list[str]:
    """The paths at which a model holds modules that are none of its nodes."""
    hidden = []
    for path, node in nodes:
        held = [(path, each) for each in _held_by(node)]
        if isinstance(node, eqx.Module):
            static = (field.name for field in dataclasses.fields(node) if field.metadata.get("static"))
            for name in static:
                held += [
                    ((*path, name), each)
                    for _, x in nodes_in(vars(node).get(name))
                    for each in (x, *_held_by(x))
                ]
        hidden += [
            join(*at) for at, each in held if callable(each) and (is_module(each) or is_flax_module(each))
        ]
    return list(dict.fromkeys(hidden))


def _held_by(node: object, depth: int = 3) -> Iterator[object]:
    """What a function has closed over, wraps or is bound to."""
    held: list[object] = []
    if isinstance(node, functools.partial):
        held = [node.func, *node.args, *node.keywords.values()]
    elif isinstance(node, types.MethodType):
        held = [node.__self__]
    elif isinstance(node, types.FunctionType):
        for cell in node.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                held.append(cell.cell_contents)
    elif is_flax_module(node) and not is_module(node):
        yield node
    elif callable(node) and (wrapped := getattr(node, "__wrapped__", None)) is not None:
        held = [] if any(child is wrapped for _, child in _parts(node)) else [wrapped]
    for each in held if depth else ():
        yield each
        yield from _held_by(each, depth - 1)
