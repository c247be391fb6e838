"""What happens when a module of a probed model is called, in any library: its output is marked.

A layer of a stack is known by its arrays, which have lost an axis since `probe` first saw them. A few of them go
into each marker, so that a scan over them keeps its layers apart, as it does for `record(at=...)`.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxlog_tracking.rows import matches
from jaxlog_tracking.tracing.activations import layer_paths
from jaxlog_tracking.tracing.primitives import (
    Activation,
    Owner,
    ProbeCall,
    Recorded,
    Stacked,
    collecting,
    current_collector,
    emit,
    tap,
)
from jaxlog_tracking.tree.boundary import is_array
from jaxlog_tracking.tree.keys import children, join
from jaxlog_tracking.tree.libraries import child_name, is_box, is_flax_module
from jaxlog_tracking.tree.log import Log, PyTree

Path: TypeAlias = tuple[str, ...]
Shape: TypeAlias = tuple[int, ...]

# One is not enough, since an array may be tied to another module's, or computed from others.
_ARRAYS_TO_FOLLOW = 2


@dataclass(frozen=True, eq=False, repr=False)
class ModelOutline:
    """A model as `probe` first saw it: the shape of each array of floats, and where its modules are."""

    probe: ProbeCall
    shapes: Mapping[Path, Shape]
    modules: frozenset[Path]
    without_arrays: frozenset[Path] = frozenset()  # the modules that have none, as far as they are known
    root: int = 0  # the depth of its outermost module

    def __repr__(self) -> str:
        return self.probe.site

    def shapes_below(self, path: Path) -> list[Shape]:
        return [shape for at, shape in self.shapes.items() if at[: len(path)] == path]


@dataclass(frozen=True)
class MethodCall:
    """A method of a module, while it runs.

    Attributes:
        stacked: The stacks that the module is a layer of, or lies in a layer of.
        arrays: A few arrays of that layer, by which a scan over it is known.
        has_output: Whether it is `__call__`, or runs inside the `__call__` of the same module.
        occasion: Stands for this call in the keys of caches, which must not hold its arrays.
    """

    outline: ModelOutline
    path: Path
    stacked: tuple[Stacked, ...]
    arrays: tuple[Any, ...]
    has_output: bool
    occasion: object = field(default_factory=object)


_RUNNING: ContextVar[tuple[MethodCall, ...]] = ContextVar("running_modules", default=())


def running_around(probe: ProbeCall, path: Path) -> MethodCall | None:
    """The innermost call of the module at `path`, or of one that holds it."""
    calls = (call for call in reversed(_RUNNING.get()) if call.outline.probe is probe)
    return next((call for call in calls if path[: len(call.path)] == call.path), None)


def is_inside_a_module() -> bool:
    return bool(_RUNNING.get())


def is_floats(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and bool(leaf.size)


def run_method(
    outline: ModelOutline,
    path: Path,
    cls: type,
    name: str,
    arrays: Mapping[Path, Any],
    method: Callable[[], Any],
) -> Any:
    """What `method` returns, marked if it is the module's output. `arrays` are those that the module has now."""
    outer = running_around(outline.probe, path)
    # Such as `super().__call__`, whose result is not yet the module's output.
    is_nested = outer is not None and outer.path == path and outer.has_output
    stacked, followed = _place_in_stacks(outline, path, arrays, outer)
    call = MethodCall(outline, path, stacked, followed, is_nested or name == "__call__")
    with _running(call):
        result = method()
    if call.has_output:
        return result if is_nested else _marked_output(call, cls, result)
    # The result of a method that its own module calls is a step on the way to another.
    return result if outer is not None and outer.path == path else _other_output(call, cls, name, result)


def _other_output(call: MethodCall, cls: type, name: str, output: PyTree) -> PyTree:
    """The result of another method than `__call__`. It is marked only if a glob in `modules` ends with its name."""
    probe = call.outline.probe
    if any(glob.rpartition("/")[2] == name for glob in probe.modules or ()):
        return _marked_output(replace(call, path=(*call.path, name)), cls, output)
    # The caller of the whole model has its result in hand, and the first state of an RNN is no output.
    is_missed = len(call.path) > call.outline.root and name != "initialize_carry"
    if is_missed and _may_be_chosen(call) and visited(_map_floats, output):
        probe.other_methods.setdefault(call.path, name)
    return output


@contextlib.contextmanager
def _running(call: MethodCall) -> Iterator[None]:
    # A module without arrays borrows those of the call around it. If it is jitted, JAX must not keep them.
    lends = any(path[: len(call.path)] == call.path for path in call.outline.without_arrays)
    token = _RUNNING.set((*_RUNNING.get(), call))
    try:
        with collecting(current_collector()._replace(occasion=call.occasion if lends else None)):
            yield
    finally:
        _RUNNING.reset(token)


def _place_in_stacks(
    outline: ModelOutline, path: Path, arrays: Mapping[Path, Any], outer: MethodCall | None
) -> tuple[tuple[Stacked, ...], tuple[Any, ...]]:
    """The stacks around a module, and the arrays to know its layer by."""
    lost = {at: _lost_axes(outline.shapes[at], x.shape) for at, x in arrays.items() if at in outline.shapes}
    sizes = max(lost.values(), key=len, default=())
    stacked = outer.stacked if outer else ()
    if outer is not None and (not lost or len(sizes) < len(stacked)):
        return stacked, outer.arrays
    for size in (Counter(sizes) - Counter(stack.size for stack in stacked)).elements():
        start = min(len(outer.path) + 1, len(path)) if outer else outline.root
        stacked += (Stacked(_depth_of_stack(outline, path, start, size), size),)
    # The backward pass keeps these, so they should be small.
    own = sorted((arrays[at] for at in lost if len(lost[at]) == len(sizes)), key=lambda x: x.size)
    return stacked, tuple(own[:_ARRAYS_TO_FOLLOW])


def _lost_axes(before: Shape, now: Shape) -> Shape:
    """The sizes of the axes that an array no longer has."""
    count = max(len(before) - len(now), 0)
    if before[count:] == now:
        return before[:count]
    lost = tuple((Counter(before) - Counter(now)).elements())
    return lost if len(lost) == count else ()


def _depth_of_stack(outline: ModelOutline, path: Path, start: int, size: int) -> int:
    """The stack is the smallest module that has all arrays of the largest module that can be one."""
    below = {depth: outline.shapes_below(path[:depth]) for depth in range(start, len(path) + 1)}
    depths = [depth for depth in below if path[:depth] in outline.modules]
    largest = next((d for d in depths if all(size in shape for shape in below[d] if shape)), len(path))
    return max((depth for depth in depths if len(below[depth]) == len(below[largest])), default=len(path))


def _marked_output(call: MethodCall, cls: type, output: PyTree) -> PyTree:
    probe, collector = call.outline.probe, current_collector()
    if not _may_be_chosen(call):
        probe.passed_over.update(layer_paths(call.path, call.stacked))
        return output
    parts = visited(_map_floats, output)
    owner = Owner(cls, tuple(((), position) for position in range(len(call.arrays))))
    site = f"{probe.site} (the {cls.__name__} at {join(*call.path)!r})"

    def marked(part: Path, x: Any) -> Any:
        name = join(*part) if len(parts) > 1 else ""
        activation = Activation(probe, call.path, call.stacked, call.outline.root, name)
        spec = collector.spec("act", site, probe.stats, owner=owner, activation=activation)
        emit(Recorded(spec, x), call.arrays)
        if not probe.grads or not isinstance(x, jax.core.Tracer):
            return x
        return tap(
            x, None, call.arrays, replace(spec, name="act_grads", scopes=collector.scopes, is_gradient=True)
        )

    return _map_floats(output, marked)


def _may_be_chosen(call: MethodCall) -> bool:
    """Which stacks give an index to the path is only known later: those that a scan runs over."""
    globs = call.outline.probe.modules
    if globs is None:
        return True
    choices: list[tuple[Stacked, ...]] = [()]
    for stack in call.stacked:
        choices += [(*choice, stack) for choice in choices]
    return any(matches(path, globs) for choice in choices for path in layer_paths(call.path, choice))


def _map_floats(node: PyTree, fn: Callable[[Path, Any], Any], path: Path = ()) -> PyTree:
    """An output with `fn(path, array)` for its arrays of floats, but for those of states and models in it."""
    if is_floats(node):
        return fn(path, node)
    is_model = is_flax_module(node) or (isinstance(node, eqx.Module) and callable(node))
    if is_model or is_box(node) or isinstance(node, Log | eqx.nn.State):
        return node
    return map_children(node, lambda name, child: _map_floats(child, fn, (*path, *name)))


def visited(
    mapping: Callable[[PyTree, Callable[[Path, Any], Any]], PyTree], node: PyTree
) -> list[tuple[Path, Any]]:
    """The parts of `node` to which `mapping` applies its function, with their paths."""
    found = []

    def note(path: Path, part: Any) -> Any:
        found.append((path, part))
        return part

    mapping(node, note)
    return found


def map_children(node: PyTree, fn: Callable[[Path, Any], Any]) -> PyTree:
    """`node` with `fn(path, child)` for each child. A dict keeps its order, and an unchanged node its identity."""
    name = functools.partial(child_name, node)
    if type(node) is dict:
        mapped = {key: fn((name(jax.tree_util.DictKey(key)),), child) for key, child in node.items()}
        return node if all(mapped[key] is child for key, child in node.items()) else mapped
    pairs = children(node) or []
    results = [fn(tuple(filter(None, [name(entry)])), child) for entry, child in pairs]
    if all(new is old for new, (_, old) in zip(results, pairs, strict=True)):
        return node
    return jax.tree.unflatten(jax.tree.structure(node, is_leaf=lambda child: child is not node), results)
