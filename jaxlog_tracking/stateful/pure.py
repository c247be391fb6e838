"""Functions whose hidden arrays can be listed and swapped, so that JAX can transform them."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx

from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.stateful.editable import EditableModule
from jaxlog_tracking.stateful.packed import is_array
from jaxlog_tracking.stateful.reach import owner_of
from jaxlog_tracking.stateful.sources import (
    CellSource,
    EditableSource,
    EquinoxSource,
    NnxSource,
    Source,
    is_nnx_module,
)
from jaxlog_tracking.stateful.walk import states


class PureFunction:
    """A callable that exposes the arrays hidden in its object. `get_pure_function` makes one.

    Swaps are seen by every thread.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        sources: Callable[[], Sequence[Source]],
        parents: Sequence["PureFunction"] = (),
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._find_sources, self._parents = fn, sources, parents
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
            for source, numbers in sharing.numbers:
                undo.callback(source.swap([params[number] for number in numbers]))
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
        return self._swaps[0][0] if self._swaps else _Sharing(self._find_sources())


class _Sharing:
    """Which parameter each array of each source is."""

    def __init__(self, sources: Sequence[Source]) -> None:
        unique = {source.cell if isinstance(source, CellSource) else source: source for source in sources}
        held = [(source, source.get()) for source in unique.values()]
        seen: dict[object, int] = {}
        # Equal Python numbers are often one object without being one parameter.
        self.numbers = [
            (source, [seen.setdefault(id(x) if is_array(x) else object(), len(seen)) for x in arrays])
            for source, arrays in held
        ]
        self.count = len(seen)

    def params(self) -> list[Any]:
        pairs = (zip(numbers, source.get(), strict=True) for source, numbers in self.numbers)
        return list(dict(itertools.chain.from_iterable(pairs)).values())


def get_pure_function(f: Callable[..., Any]) -> PureFunction:
    """Expose the arrays behind `f`: a function (it has none), a bound method or a callable object.

    The object holds cells, or is an Equinox module, a Flax NNX module or an `EditableModule`.

    Example:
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
    if isinstance(obj, eqx.Module) or is_nnx_module(obj):
        return _from_module(f, obj)
    inner = inspect.unwrap(f)
    obj = owner_of(f)
    if inspect.isroutine(obj) or inspect.isclass(obj) or inspect.ismodule(obj):
        return PureFunction(f, tuple)
    # A wrapper such as jax.jit would go on using the arrays that it saw first.
    if inner is f or (inspect.isroutine(f) and not hasattr(f, "lower")):
        if isinstance(obj, EditableModule):
            source = EditableSource(obj, "__call__" if obj is inner else inner.__name__)
            return PureFunction(f, lambda: [source])
        if not isinstance(obj, eqx.Module) and states(obj):
            return PureFunction(f, lambda: _cell_sources(obj))
    raise JaxLogTypeError(
        f"Cannot swap the parameters of this {type(obj).__name__}. It must hold State cells, be an Equinox "
        "or Flax NNX module, or subclass EditableModule, and its method must not be wrapped in jax.jit."
    )


def _cell_sources(obj: Any) -> list[Source]:
    return [CellSource(cell) for cell in states(obj).values()]


def _from_module(f: Any, module: Any) -> PureFunction:
    source = EquinoxSource(module) if isinstance(module, eqx.Module) else NnxSource(module)

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if f is module:
            return source.current()(*args, **kwargs)
        return f.__func__(source.current(), *args, **kwargs)

    return PureFunction(call, lambda: [source, *_cell_sources(module)])


def make_sibling(*fns: Callable[..., Any]) -> Callable[[Callable[..., Any]], PureFunction]:
    """A decorator that gives a new function the hidden parameters of `fns`, in their order.

    Example:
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
        if fn is not parent and any(isinstance(s, EquinoxSource) and s.get() for s in parent._find_sources()):
            raise JaxLogTypeError(
                "An Equinox module is never changed, so a sibling that calls it would not see swapped "
                "parameters. Use pure = get_pure_function(module), make_sibling(pure), and call pure."
            )

    def sources() -> list[Source]:
        return [source for parent in parents for source in parent._find_sources()]

    return lambda fn: PureFunction(fn, sources, parents)
