"""`probe`: the output of each module in a model, and the gradient that flows back through it.

Equinox and NNX models are replaced by `twins`. Linen has a hook of its own for calls of modules, and is served
here. Either way, each call ends up in `calls`.
"""

import functools
import importlib
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.rows import as_globs
from jaxlog_tracking.tracing.hooks import check_once, separate_traces_of_linen_jit
from jaxlog_tracking.tracing.interpreter import run_collecting
from jaxlog_tracking.tracing.primitives import (
    Activation,
    ProbeCall,
    Recorded,
    RecordSpec,
    emit,
    is_collecting,
)
from jaxlog_tracking.tracing.record import line_of
from jaxlog_tracking.tree.libraries import is_flax_module
from jaxlog_tracking.tree.log import ReduceArgument
from jaxlog_tracking.watching.arrays import check_stats
from jaxlog_tracking.watching.calls import ModelOutline, Path, is_floats, run_method, running_around
from jaxlog_tracking.watching.twins import is_module, nodes_in, twin_of

Model = TypeVar("Model")


def probe(
    model: Model,
    stats: ReduceArgument = ("rms",),
    *,
    modules: str | Iterable[str] | None = None,
    grads: bool = True,
) -> Model:
    """A stand-in for `model` that records the output of each module, inside `collect`, `tracker.jit` or `tracker.scan`.

    The keys are `act/<path>/<stat>`, and `act_grads/<path>/<stat>` for the gradient that flows back through the
    output. The path has the index of a scanned layer in it. Outside a collector, `model` itself is returned.

    Args:
        model: A module of Equinox, Flax Linen or Flax NNX, one of its methods, or a function that applies Linen
            modules, such as a train state's `apply_fn`.
        stats: As for `watch`. Each is of all that the module returns in one step.
        modules: Globs for the paths to record, such as `"blocks/*/mlp"`. By default, all. One that ends with the
            name of another method than `__call__`, such as `"*/attend"`, records that method's result.
        grads: Whether to record gradients, which must be taken inside the collector.

    Examples:
        >>> import equinox as eqx
        >>> import jax
        >>> from jaxlog_tracking import collect, probe
        >>> model = eqx.nn.MLP(2, "scalar", 8, depth=1, key=jax.random.key(0))
        >>> def loss(model, x):
        ...     return probe(model, modules="layers/*")(x) ** 2
        >>> grads, logs = collect(eqx.filter_grad(loss))(model, jax.numpy.ones(2))
        >>> list(logs)
        ['act/layers/0/rms', 'act/layers/1/rms', 'act_grads/layers/1/rms', 'act_grads/layers/0/rms']
    """
    stats, globs = check_stats(stats), None if modules is None else as_globs(modules, "modules")
    if not stats or globs == ():
        raise JaxLogValueError(
            f"probe would log nothing with {'modules' if stats else 'stats'}=(). Name one."
        )
    if not isinstance(grads, bool):
        raise JaxLogTypeError(f"grads takes True or False; got {grads!r}.")
    if isinstance(model, type):
        raise JaxLogTypeError(f"probe takes a model, and got the class {model.__name__}. Make an instance.")
    if not is_collecting():
        return model
    options = ProbeCall(f"probe at {line_of(sys._getframe(1))}", stats, globs, grads)
    stand_in = _stand_in(model, options)
    # With this marker, the collector can tell that a probe has seen nothing.
    emit(Recorded(RecordSpec("act", options.site, "mean", activation=Activation(options))))
    return cast(Model, stand_in)


def _stand_in(model: Any, options: ProbeCall) -> Any:
    if is_module(owner := getattr(model, "__self__", None)) and hasattr(model, "__func__"):
        return getattr(_stand_in(owner, options), model.__func__.__name__)
    if isinstance(model, _ProbedLinen):
        return _ProbedLinen(model._model, options)
    if any(is_module(node) for _, node in nodes_in(model)):
        return twin_of(model, options)
    if not callable(model) and not is_flax_module(model):
        raise JaxLogTypeError(
            f"probe found no module of Equinox or Flax in this {type(model).__name__}. With Linen, pass the model "
            "or its apply function, and not its variables. In plain functions, use record and record_grad."
        )
    return _ProbedLinen(model, options)


_LINEN_PROBE: ContextVar[ProbeCall | None] = ContextVar("linen_probe", default=None)


class _ProbedLinen:
    """Stands for a Linen module, or a function that applies one. Calling it or its methods sets Linen's hook."""

    def __init__(self, model: Any, options: ProbeCall) -> None:
        self._model, self._options = model, options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "flax.linen" not in sys.modules:
            return self._model(*args, **kwargs)
        separate_traces_of_linen_jit(_linen_place)
        check_once("flax.linen", _linen_case, "probe cannot tell layers apart")
        token = _LINEN_PROBE.set(self._options)
        try:
            with sys.modules["flax.linen"].intercept_methods(functools.partial(_intercept, self._options)):
                return self._model(*args, **kwargs)
        finally:
            _LINEN_PROBE.reset(token)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        if isinstance(found, types.MethodType) or is_flax_module(found):
            return _ProbedLinen(found, self._options)
        return found


def _linen_place(module: Any) -> Hashable:
    if (options := _LINEN_PROBE.get()) is None or module.scope is None:
        return None
    outer = running_around(options, module.path)
    return options, module.path, outer and outer.occasion


def _intercept(options: ProbeCall, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module, name = context.module, context.method_name
    # Of two probes around one module, the inner one records.
    if name == "setup" or module.scope is None or _LINEN_PROBE.get() is not options or not is_collecting():
        return method(*args, **kwargs)
    path: Path = module.path
    arrays = {
        (*at, collection): node
        for collection, variables in module.variables.items()
        for at, node in nodes_in(variables, path)
        if is_floats(node)
    }
    if (outer := running_around(options, path)) is not None:
        outline = outer.outline
    else:
        modules = frozenset(at[:depth] for at in arrays for depth in range(len(at) - 1))
        outline = ModelOutline(options, {at: x.shape for at, x in arrays.items()}, modules, root=len(path))
    return run_method(outline, path, type(module), name, arrays, lambda: method(*args, **kwargs))


def _paths_recorded_by(fn: Callable[[Any], object]) -> list[Path | None]:
    """For the self-checks, which trace and never compile."""
    paths: list[Path | None] = []

    def traced(x: jax.Array) -> None:
        specs = [record.spec for record in run_collecting(fn, x)[1]]
        paths.extend(spec.activation.path for spec in specs if spec.activation and spec.activation.path)

    jax.eval_shape(traced, np.float32(0))
    return paths


def _linen_case() -> tuple[object, object]:
    """Two layers under `nn.jit` must each record under their own path."""
    linen = importlib.import_module("flax.linen")

    class Layer(linen.Module):  # type: ignore[name-defined, misc]
        def __call__(self, x: jax.Array) -> jax.Array:
            return x

    class Pair(linen.Module):  # type: ignore[name-defined, misc]
        @linen.compact  # type: ignore[untyped-decorator]
        def __call__(self, x: jax.Array) -> jax.Array:
            jitted = linen.jit(Layer)
            return cast(jax.Array, jitted(name="b")(jitted(name="a")(x)))

    return _paths_recorded_by(lambda x: probe(Pair()).apply({}, x)), [("a",), ("b",)]
