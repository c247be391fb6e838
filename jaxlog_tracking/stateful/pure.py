"""Functions whose hidden arrays can be listed and swapped, so that JAX can transform them.

A `_Holder` reads and swaps the arrays of one kind of object: a cell, an `EditableModule`, or a module of
Equinox or Flax NNX.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import equinox as eqx
import jax

from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.stateful.cells import State, assign_slots, is_cell, put_slot, read_slot
from jaxlog_tracking.stateful.discovery import owner_of, states
from jaxlog_tracking.stateful.manager import StateDictManager
from jaxlog_tracking.tree.boundary import is_array, partition

_Step = tuple[bool, Any]  # whether it is an attribute, and its name or index


class EditableModule:
    """A base class for objects that list the attributes on which each method depends.

    Examples:
        >>> from jaxlog_tracking.stateful import EditableModule
        >>> class Line(EditableModule):
        ...     def __init__(self):
        ...         self.terms = [2.0, 1.0]
        ...     def getparamnames(self, methodname, prefix=""):
        ...         return [prefix + "terms[0]", prefix + "terms[1]"]
        >>> Line().getparams("__call__")
        [2.0, 1.0]
    """

    def getparamnames(self, methodname: str, prefix: str = "") -> Sequence[str]:
        """The paths, such as `prefix + "layers[0].w"`, of the arrays that the method uses. Define this."""
        raise JaxLogTypeError(
            f"{type(self).__name__} must define getparamnames(self, methodname, prefix=''), which returns "
            "paths such as [prefix + 'layers[0].w']."
        )

    def getparams(self, methodname: str) -> list[Any]:
        """The value at each path of `getparamnames`; for a cell, the value in it."""
        nodes = [_follow(self, name) for name in _names(self, methodname)]
        return [node.value if isinstance(node, State) else node for node in nodes]

    def setparams(self, methodname: str, *params: Any) -> int:
        """Put `params` at the paths of `getparamnames`, and return their number."""
        names = _names(self, methodname)
        if len(params) != len(names):
            raise JaxLogValueError(
                f"{type(self).__name__}.{methodname} has {len(names)} parameters, {names}; got {len(params)}."
            )
        self.getparams(methodname)  # so that a wrong path is found before anything has changed
        for name, param in zip(names, params, strict=True):
            _set(self, _parse(name), param)
        return len(names)


def _names(module: EditableModule, methodname: str) -> list[str]:
    names = module.getparamnames(methodname)
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise JaxLogTypeError(
            f"{type(module).__name__}.getparamnames({methodname!r}) must be a list of paths; got {names!r}."
        )
    return list(names)


def _parse(name: str) -> list[_Step]:
    def steps(node: ast.expr) -> list[_Step]:
        match node:
            case ast.Name():
                return [(True, node.id)]
            case ast.Attribute():
                return [*steps(node.value), (True, node.attr)]
            case ast.Subscript():
                return [*steps(node.value), (False, ast.literal_eval(node.slice))]
        raise ValueError(name)

    try:
        return steps(ast.parse(name, mode="eval").body)
    except (SyntaxError, ValueError):
        raise JaxLogValueError(f'{name!r} is not a path such as "layers[0].w" or "params[\'b\']".') from None


def _get(node: Any, step: _Step) -> Any:
    is_attribute, key = step
    return getattr(node, key) if is_attribute else node[key]


def _follow(module: EditableModule, name: str) -> Any:
    node = module
    for step in _parse(name):
        try:
            node = _get(node, step)
        except (AttributeError, LookupError, TypeError) as error:
            raise JaxLogValueError(
                f"getparamnames lists {name!r}, but this {type(module).__name__} has no such path: {error!r}."
            ) from error
    return node


def _set(node: Any, steps: Sequence[_Step], value: object) -> Any:
    """`node` with `value` at `steps`: itself, or a copy if it is immutable."""
    if isinstance(node, State) and (not steps or steps[0] == (True, "value")):
        StateDictManager(cell=node).assign_values({"cell": _set(node.value, steps[1:], value)})
        return node
    if not steps:
        return value
    (is_attribute, key), old = steps[0], _get(node, steps[0])
    if (new := _set(old, steps[1:], value)) is old:
        return node
    if isinstance(node, eqx.Module):
        return eqx.tree_at(lambda module: _get(module, steps[0]), node, new)
    if isinstance(node, tuple):
        items, fields = list(node), getattr(node, "_fields", ())
        items[fields.index(key) if is_attribute else key] = new
        return type(node)(*items) if fields else tuple(items)
    if is_attribute:
        setattr(node, key, new)
    else:
        node[key] = new
    return node


_Undo = Callable[[], object]


class _Holder(Protocol):
    """An object's arrays: `get` lists them, and `swap` replaces them until its result is called."""

    def get(self) -> list[Any]: ...
    def swap(self, params: Sequence[Any]) -> _Undo: ...


class _CellHolder:
    """The arrays and numbers in one cell."""

    def __init__(self, cell: State) -> None:
        self.cell = cell

    def get(self) -> list[Any]:
        return list(partition(self.cell.value).traced)

    def swap(self, params: Sequence[Any]) -> _Undo:
        before = read_slot(self.cell)
        assign_slots([(self.cell, partition(before.value).filled(params), before.weight)], any_level=True)
        return functools.partial(put_slot, self.cell, before)


class _EditableHolder:
    """The arrays that an `EditableModule` lists for one method."""

    def __init__(self, module: EditableModule, methodname: str) -> None:
        self._module, self._methodname = module, methodname

    def get(self) -> list[Any]:
        return list(self._module.getparams(self._methodname))

    def swap(self, params: Sequence[Any]) -> _Undo:
        undo = functools.partial(self._module.setparams, self._methodname, *self.get())
        try:
            self._module.setparams(self._methodname, *params)
        except BaseException:
            undo()
            raise
        return undo


class _EquinoxHolder:
    """Swaps make a copy of the module, which `current` gives. Cells in it have holders of their own."""

    def __init__(self, module: eqx.Module) -> None:
        self._module = module

    def current(self) -> Any:
        return self._module

    def get(self) -> list[Any]:
        return list(filter(is_array, jax.tree.leaves(self._module, is_leaf=is_cell)))

    def swap(self, params: Sequence[Any]) -> _Undo:
        undo = functools.partial(setattr, self, "_module", self._module)
        remaining = iter(params)
        self._module = jax.tree.map(
            lambda leaf: next(remaining) if is_array(leaf) else leaf, self._module, is_leaf=is_cell
        )
        return undo


def _is_nnx_module(obj: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(obj, sys.modules["flax.nnx"].Module)


class _NnxHolder:
    """The state of an NNX module, which is swapped in place."""

    def __init__(self, module: object) -> None:
        self._module, self._nnx = module, sys.modules["flax.nnx"]
        self._swaps = 0

    def current(self) -> Any:
        # Flax lets a module update itself, as BatchNorm does, only in the JAX trace that made it.
        return self._nnx.clone(self._module) if self._swaps else self._module

    def get(self) -> list[Any]:
        return list(partition(self._state()).traced)

    def swap(self, params: Sequence[Any]) -> _Undo:
        before = self._state()
        self._update(partition(before).filled(params))
        self._swaps += 1

        def undo() -> None:
            self._swaps -= 1
            self._update(before)

        return undo

    def _state(self) -> Any:
        # A copy, since the state shares its variables with the module.
        return jax.tree.map(lambda leaf: leaf, self._nnx.state(self._module))

    def _update(self, state: Any) -> None:
        try:
            self._nnx.update(self._module, state)
        except sys.modules["flax.errors"].TraceContextError:
            # Flax fears a leaked tracer, but every swap is undone.
            with jax.core.eval_context():
                self._nnx.update(self._module, state)


class PureFunction:
    """A callable that exposes the arrays hidden in its object. `get_pure_function` makes one.

    Swaps are seen by every thread.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        sources: Callable[[], Sequence[_Holder]],
        parents: Sequence["PureFunction"] = (),
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._find_holders, self._parents = fn, sources, parents
        self._swaps: list[tuple[_Sharing, contextlib.ExitStack]] = []
        self._locks = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fn(*args, **kwargs)

    def objparams(self) -> list[Any]:
        """The object's present arrays. One that it holds in several places is listed once."""
        return self._sharing().params()

    def set_objparams(self, params: Sequence[Any]) -> None:
        """Use `params`, in the order of `objparams`, until the matching `restore_objparams`."""
        self._check_unlocked()
        sharing = self._sharing()
        if not isinstance(params, list | tuple):
            raise JaxLogTypeError(f"params must be a list like objparams(); got a {type(params).__name__}.")
        if len(params) != sharing.count:
            raise JaxLogValueError(
                f"The function has {sharing.count} parameters, but {len(params)} were given. "
                "Pass one for each entry of objparams()."
            )
        with contextlib.ExitStack() as undo:
            for holder, numbers in sharing.numbers:
                undo.callback(holder.swap([params[number] for number in numbers]))
            self._swaps.append((sharing, undo.pop_all()))

    def restore_objparams(self) -> None:
        """Undo the latest `set_objparams`, and whatever the function has since assigned to those cells."""
        self._check_unlocked()
        if not self._swaps:
            raise JaxLogRuntimeError("There is nothing to restore: call set_objparams first.")
        self._swaps.pop()[1].close()

    @contextlib.contextmanager
    def useobjparams(self, params: Sequence[Any]) -> Iterator[None]:
        """Use `params` in this block, and restore the object after it, also on an error."""
        depth = len(self._swaps)
        self.set_objparams(params)
        try:
            yield
        finally:
            while len(self._swaps) > depth:
                self._swaps.pop()[1].close()

    @contextlib.contextmanager
    def disable_state_change(self) -> Iterator[None]:
        """In this block a swap, also through a sibling, raises a `RuntimeError`."""
        self._locks += 1
        try:
            yield
        finally:
            self._locks -= 1

    def _check_unlocked(self) -> None:
        if self._locks:
            raise JaxLogRuntimeError("Parameters cannot be swapped inside disable_state_change().")
        for parent in self._parents:
            parent._check_unlocked()

    def _sharing(self) -> "_Sharing":
        # Swapping in one array for two parameters must not merge them.
        return self._swaps[0][0] if self._swaps else _Sharing(self._find_holders())


class _Sharing:
    """Which parameter each array of each holder is."""

    def __init__(self, holders: Sequence[_Holder]) -> None:
        unique = {holder.cell if isinstance(holder, _CellHolder) else holder: holder for holder in holders}
        held = [(holder, holder.get()) for holder in unique.values()]
        seen: dict[object, int] = {}
        # Equal Python numbers are often one object without being one parameter.
        self.numbers = [
            (holder, [seen.setdefault(id(x) if is_array(x) else object(), len(seen)) for x in arrays])
            for holder, arrays in held
        ]
        self.count = len(seen)

    def params(self) -> list[Any]:
        pairs = (zip(numbers, holder.get(), strict=True) for holder, numbers in self.numbers)
        return list(dict(itertools.chain.from_iterable(pairs)).values())


def get_pure_function(f: Callable[..., Any]) -> PureFunction:
    """Expose the arrays behind `f`: a function (it has none), a bound method or a callable object.

    The parameters depend on the object:

    - If it holds cells, they are the arrays and numbers in those. Restoring also undoes what the function assigned.
    - An Equinox module is never changed, so call the pure function and not the module.
    - Of a Flax NNX module, they are the arrays in its variables. Updates during a swap, such as those of batch
      statistics, are dropped.
    - An `EditableModule` lists them in `getparamnames`.

    Integer arrays and random keys are parameters too, so `jax.grad` may need `allow_int=True`.

    Examples:
        >>> import jax
        >>> from jaxlog_tracking.stateful import ParamState, get_pure_function
        >>> class Scale:
        ...     def __init__(self):
        ...         self.w = ParamState(3.0)
        ...     def __call__(self, x):
        ...         return self.w.value * x
        >>> scale = get_pure_function(Scale())
        >>> def loss(params):
        ...     with scale.useobjparams(params):
        ...         return scale(2.0)
        >>> [float(g) for g in jax.grad(loss)(scale.objparams())]
        [2.0]
    """
    if isinstance(f, PureFunction):
        return f
    if not callable(f):
        raise JaxLogTypeError(
            f"get_pure_function takes a function, a method or a callable object; got a {type(f).__name__}."
        )
    if isinstance(f, functools.partial):
        whole = get_pure_function(f.func)
        return make_sibling(whole)(functools.partial(whole, *f.args, **f.keywords))
    obj = getattr(f, "__self__", f)
    if isinstance(obj, eqx.Module) or _is_nnx_module(obj):
        return _from_module(f, obj)
    inner = inspect.unwrap(f)
    obj = owner_of(f)
    if inspect.isroutine(obj) or inspect.isclass(obj) or inspect.ismodule(obj):
        return PureFunction(f, tuple)
    # A wrapper such as jax.jit would go on using the arrays that it saw first.
    if inner is f or (inspect.isroutine(f) and not hasattr(f, "lower")):
        if isinstance(obj, EditableModule):
            holder = _EditableHolder(obj, "__call__" if obj is inner else inner.__name__)
            return PureFunction(f, lambda: [holder])
        if not isinstance(obj, eqx.Module) and states(obj):
            return PureFunction(f, lambda: _cell_holders(obj))
    raise JaxLogTypeError(
        f"Cannot swap the parameters of this {type(obj).__name__}. It must hold State cells, be an Equinox "
        "or Flax NNX module, or subclass EditableModule, and its method must not be wrapped in jax.jit."
    )


def _cell_holders(obj: object) -> list[_Holder]:
    return [_CellHolder(cell) for cell in states(obj).values()]


def _from_module(f: Any, module: object) -> PureFunction:
    holder = _EquinoxHolder(module) if isinstance(module, eqx.Module) else _NnxHolder(module)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if f is module:
            return holder.current()(*args, **kwargs)
        return f.__func__(holder.current(), *args, **kwargs)

    return PureFunction(call, lambda: [holder, *_cell_holders(module)])


def make_sibling(*fns: Callable[..., Any]) -> Callable[[Callable[..., Any]], PureFunction]:
    """A decorator that gives a new function the hidden parameters of `fns`, in their order.

    Examples:
        >>> import equinox as eqx, jax
        >>> from jaxlog_tracking.stateful import get_pure_function, make_sibling
        >>> layer = get_pure_function(eqx.nn.Linear(2, 1, key=jax.random.key(0)))
        >>> @make_sibling(layer)
        ... def squared(x):
        ...     return layer(x) ** 2
        >>> [p.shape for p in squared.objparams()]
        [(1, 2), (1,)]
    """
    if not fns:
        raise JaxLogTypeError("make_sibling needs at least one function: @make_sibling(fn).")
    parents = [get_pure_function(fn) for fn in fns]
    for fn, parent in zip(fns, parents, strict=True):
        if fn is not parent and any(
            isinstance(s, _EquinoxHolder) and s.get() for s in parent._find_holders()
        ):
            raise JaxLogTypeError(
                "An Equinox module is never changed, so a sibling that calls it would not see swapped "
                "parameters. Use pure = get_pure_function(module), make_sibling(pure), and call pure."
            )

    def holders() -> list[_Holder]:
        return [holder for parent in parents for holder in parent._find_holders()]

    return lambda fn: PureFunction(fn, holders, parents)
