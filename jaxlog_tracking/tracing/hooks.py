"""All that patches or reads the insides of JAX, Flax and Equinox, or differs between their versions.

If a library changes under one of these hooks, counts would go wrong in silence. So each hook has a self-check:
a tiny case with a known count, which is traced, though never compiled, when the hook is first needed. A hook that
only leads to a warning has a test in its place, since a self-check that fails stops the program.

The file begins with what the interpreter and `probe` need: readers of jaxprs and tracers, and patches for Flax. The
self-checks follow. At the end is what the tracker and `watch_optimizer` read from JAX's state and the call stack.
"""

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.extend.backend
import numpy as np
from jax.extend import core
from jax.extend.source_info_util import NameStack

from jaxlog_tracking.errors import JaxLogRuntimeError

# Before 0.12 a jaxpr is open or closed. From then on one class is both.
AnyJaxpr: TypeAlias = Any
Params: TypeAlias = Mapping[str, Any]


def opened(jaxpr: AnyJaxpr) -> core.Jaxpr:
    """The plain jaxpr, without its constants."""
    return cast(core.Jaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def consts_of(jaxpr: AnyJaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def jaxprs_in(params: Params) -> Iterator[core.Jaxpr]:
    yield from core.jaxprs_in_params(params)
    for value in params.values():
        if isinstance(value, jax.stages.Traced):
            yield opened(value.jaxpr)
        elif isinstance(own := getattr(value, "params", None), dict):  # an operation, as for `operation_in`
            yield from jaxprs_in(own)


# The classes that replace primitives under the flags `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`.
_KINDS = {
    "RematTraced": "remat3",
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}


def operation_in(params: Params) -> Any:
    """From 0.12, one primitive stands for many operations, each an object in its parameters. Otherwise `None`."""
    return params.get("_prim")


def kind_of(eqn: core.JaxprEqn) -> str:
    """The name of the equation's primitive. An operation goes by that of the primitive which it replaces, if any."""
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name
    name = type(operation_in(eqn.params)).__name__
    return _KINDS.get(name, name)


def called_jaxpr(params: Params) -> AnyJaxpr:
    """For a primitive that calls one function: its jaxpr, whose inputs are the primitive's operands."""
    if (operation := operation_in(params)) is None:
        return params.get("call_jaxpr") or params["jaxpr"]
    traced = operation.params.get("traced")
    jaxpr = operation.params["jaxpr"] if traced is None else traced.jaxpr
    # Under `jax.checkpoint`, a `custom_vjp` can have operands that only its forward rule takes.
    return jaxpr if len(jaxpr.in_avals) == len(operation.in_avals_flat) else expansion_of(operation)


def expansion_of(operation: Any) -> AnyJaxpr:
    """The jaxpr that takes the operation's place when the program is compiled."""

    def expand(*operands: Any) -> list[Any]:
        return jax.tree.leaves(operation.expand(*operation.in_tree.unflatten(operands)))

    return jax.make_jaxpr(expand)(*operation.in_avals_flat)


@contextlib.contextmanager
def without_flag(name: str) -> Iterator[None]:
    """Turn one of JAX's flags off for this thread, if this JAX has it. `jax.config.update` would reach all threads."""
    config: Any = jax.config
    with contextlib.ExitStack() as stack:
        if getattr(config, name, False):
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                stack.enter_context(config._value_holders[name](False))
            if getattr(config, name):
                raise JaxLogRuntimeError(
                    f"record needs {name} off while it traces, and cannot turn it off with jax {jax.__version__}. "
                    f"Set {name.upper()}=0, or upgrade jaxlog-tracking."
                )
        yield


def stable_scans() -> "contextlib._GeneratorContextManager[None]":
    """In this block, `lax.scan` binds the `scan` primitive even if the flag `jax_scan3` is on.

    In JAX 0.12, the loop behind that flag has no `vmap` and no reverse mode, and ignores `reverse` and `unroll`.
    Counting lanes and keeping layers apart need all of those.
    """
    return without_flag("jax_scan3")


def scan_layout(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are the carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def varying_axes(array: jax.Array) -> frozenset[Any]:
    """The axes of the enclosing `shard_map` along which the shards of `array` may differ."""
    aval: Any = array if isinstance(array, jax.core.AbstractValue) else jax.typeof(array)
    return frozenset(aval.manual_axis_type.varying)


def is_batched(array: jax.Array) -> bool:
    """Whether `array` differs between the lanes of the innermost transform, a `vmap`."""
    return isinstance(array, jax.core.Tracer) and getattr(array, "batch_dim", None) is not None


def trace_around(trace: object) -> Any:
    """The trace to which a transform hands its equations; `None` if `trace` is no transform."""
    return getattr(trace, "parent_trace", None)


def is_linearizing(trace: object) -> bool:
    """Whether `trace` is that of `jax.grad` or `jax.vjp`."""
    return hasattr(trace, "tangent_trace")


def count_callbacks(params: Params, scope: str) -> int:
    """The `io_callback`s with this name scope in a primitive's jaxprs, at any depth."""
    return sum(
        scope in str(eqn.source_info.name_stack)
        if eqn.primitive.name == "io_callback"
        else count_callbacks(eqn.params, scope)
        for jaxpr in jaxprs_in(params)
        for eqn in jaxpr.eqns
        if eqn.effects
    )


@functools.cache
def debug_effect(ordered: bool) -> Any:
    """The effect of `jax.debug.callback`. JAX allows it, and its subclasses, under every transform."""
    with jax.core.eval_context():
        (effect,) = jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=ordered))().effects
    return effect


@functools.cache
def unspecified_sharding() -> Any:
    """What stands in a jit equation for an output whose sharding is left to the compiler."""
    with jax.core.eval_context(), jax.disable_jit(False):
        (eqn,) = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns
    return eqn.params["out_shardings"][0]


def is_backward(stack: NameStack) -> bool:
    """Whether an equation with these names belongs to a backward pass."""
    return any(type(part).__name__ == "Transform" and part.name == "transpose" for part in stack.stack)


def intercept_binds(primitive: core.Primitive, bind: Callable[..., Any]) -> None:
    """Call `bind(plain_bind, trace, operands, avals, params)` whenever any trace binds the primitive."""
    primitive.def_bind_with_trace(functools.partial(bind, primitive.bind_with_trace))


def lane_predicate(jaxpr: core.Jaxpr) -> core.Var | None:
    """If `jaxpr` is one step of an Equinox loop: the variable that says whether this lane is still running.

    Diffrax and Optimistix are built on these loops. Under `vmap` they run the body in all lanes until the last one
    is done, and discard the surplus results themselves. The surplus records have to be discarded too.
    """
    predicate: Any = None
    latest_test = None
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name == "select_if_vmap":  # the kinds "lax" and "checkpointed"
            predicate = eqn.invars[0]
        elif name == "unvmap_any":
            latest_test = eqn.invars[0]
        elif name == "nonbatchable" and "internal.while_loop" in eqn.params["msg"]:  # the kind "bounded"
            predicate = latest_test
    # If the predicate has a shape, `vmap` has been applied already, and it no longer speaks of one lane.
    return None if predicate is None or predicate.aval.shape else predicate


def wrap_trial_of_linen_scan(context: Callable[[], AbstractContextManager[object]]) -> None:
    """If Flax is imported, make `nn.scan` trace its trial of the body inside `context()`.

    Before the loop, it traces the body once to find what is constant, and runs all that does not depend on the
    loop. A marker in that trial either counts once too often or makes Flax refuse the scan. Flax has no hook for
    it. `nn.RNN` and `nn.remat_scan` are built on the same function.
    """
    if (module := sys.modules.get("flax.core.axes_scan")) is not None:
        _wrap_scan(module, context)


@functools.cache
def _wrap_scan(module: ModuleType, context: Callable[[], AbstractContextManager[object]]) -> None:
    plain = module.scan

    @functools.wraps(plain)
    def scan(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        @functools.wraps(fn)
        def body(*args: Any) -> Any:
            with context() if sys._getframe(1).f_locals.get("init_mode") else contextlib.nullcontext():
                return fn(*args)

        return plain(body, *args, **kwargs)

    vars(module)["scan"] = scan


def separate_traces_of_linen_jit(distinction: Callable[[Any], Hashable]) -> None:
    """Make `nn.jit` trace a module anew for each `distinction(module)` that is not `None`.

    Otherwise two layers that differ only in name share a trace, and the second records under the first's path.
    """
    _wrap_fingerprint(importlib.import_module("flax.linen.transforms"), distinction)


@functools.cache
def _wrap_fingerprint(module: ModuleType, distinction: Callable[[Any], Hashable]) -> None:
    if (plain := getattr(module, "_module_fingerprint", None)) is None:
        return  # This version of Flax works otherwise. The self-check raises if the traces are still shared.

    def fingerprint(layer: object) -> object:
        return plain(layer) if (extra := distinction(layer)) is None else (plain(layer), extra)

    vars(module)["_module_fingerprint"] = fingerprint


# NNX passes over attributes with this prefix where it lists or prints a module's own.
HIDDEN_ATTRIBUTE = "_pytree__probed"
# The methods through which all changes to an NNX module's attributes go, also those of NNX's transforms.
NNX_MUTATORS = ("__setattr__", "__delattr__", "_graph_node_init")


def nnx_subclass_options(cls: type) -> dict[str, bool]:
    """The keywords without which a subclass of this NNX module would be another kind of node."""
    return {"pytree": getattr(cls, "_pytree__is_pytree", True)}


def is_inside_scan3() -> bool:
    """Whether the loop behind `jax_scan3` is tracing its body. That loop does not pass on the body's effects."""
    return any(frame.f_code.co_name == "scan_nocarry" for frame, _ in traceback.walk_stack(None))


def is_searching_for_nan() -> bool:
    """Whether `jax_debug_nans` is running a jitted function again, without its `jit`, to find the cause."""
    return any(frame.f_code.co_name == "maybe_recursive_nan_check" for frame, _ in traceback.walk_stack(None))


class Markers(NamedTuple):
    """How a self-check binds and finds markers. It is passed in, since `primitives` imports this file."""

    bind: Callable[[], None]  # binds one marker
    trace: Callable[..., AnyJaxpr]  # `trace(fn, *args)` is the jaxpr of `fn` under a collector
    primitive: core.Primitive

    def count_in(self, fn: Callable[..., object], *args: object) -> int:
        """The markers that have come out of all of `fn`'s loops and branches."""
        return sum(eqn.primitive is self.primitive for eqn in self.trace(fn, *args).eqns)


def _jax_case(markers: Markers) -> tuple[object, object]:
    """A marker must leave each kind of loop and branch, and what is read from JAX's traces must be there."""
    seen = []

    def marked(x: jax.Array) -> jax.Array:
        markers.bind()
        return x

    def lane(x: jax.Array) -> None:
        jax.lax.scan(lambda x, _: (marked(x), None), x, length=2)
        jax.lax.while_loop(lambda x: x < 0, marked, x)
        jax.lax.cond(x < 0, marked, lambda x: x, x)
        seen.extend([is_batched(x), trace_around(core.find_top_trace(())) is not None])

    count = markers.count_in(jax.vmap(lane), np.zeros(2, np.float32))
    gradient = jax.make_jaxpr(jax.grad(jax.lax.sin))(np.float32(0))
    seen.append(is_backward(gradient.eqns[-1].source_info.name_stack))
    return (count, seen), (3, [True] * 3)


def _flax_case(markers: Markers) -> tuple[object, object]:
    """The body of `nn.scan` must give one marker, and none from the trial."""
    linen = importlib.import_module("flax.linen")

    class Cell(linen.Module):  # type: ignore[name-defined, misc]
        def __call__(self, carry: jax.Array, _: None) -> tuple[jax.Array, None]:
            markers.bind()
            return carry, None

    loop = linen.scan(Cell, variable_broadcast="params", length=2)()
    return markers.count_in(lambda x: loop.apply({}, x, None), np.float32(0)), 1


def _equinox_case(markers: Markers) -> tuple[object, object]:
    """In each kind of loop, a jaxpr around the body must show which of its lanes are running."""
    while_loop = importlib.import_module("equinox.internal").while_loop

    def body_is_masked(jaxpr: core.Jaxpr, masked: bool) -> bool:
        masked = masked or lane_predicate(jaxpr) is not None
        inner = (each for eqn in jaxpr.eqns for each in jaxprs_in(eqn.params))
        is_body = any(eqn.primitive is jax.lax.sin_p for eqn in jaxpr.eqns)
        return masked if is_body else any(body_is_masked(each, masked) for each in inner)

    def trace(kind: str) -> core.Jaxpr:
        loop = functools.partial(
            while_loop, lambda x: x < 0, jax.lax.sin, max_steps=2, kind=kind, checkpoints=1, base=2
        )
        return opened(jax.make_jaxpr(loop)(np.float32(0)))

    return sum(body_is_masked(trace(kind), False) for kind in ("lax", "checkpointed", "bounded")), 3


_CASES = {"jax": _jax_case, "flax": _flax_case, "equinox": _equinox_case}
_checked: set[str] = set()


def self_check(library: str, markers: Markers) -> None:
    """Raise if the hooks into this library no longer work. Once it has passed, it costs nothing."""
    if library in _CASES:
        check_once(library, lambda: _CASES[library](markers), "record cannot count rightly in loops")


def check_once(name: str, case: Callable[[], tuple[object, object]], failure: str) -> None:
    """Run a self-check, unless it has passed before, and raise an error that begins with `failure` if it fails.

    `case` returns what it found and what it should have found. `name` is a library or one of its modules.
    """
    if name in _checked:
        return
    _checked.add(name)  # The case itself uses the hooks, which would start the check again.
    # A new thread is outside the caller's traces, meshes and modules.
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(stable_scans()(case))
    error = outcome.exception()
    counted, known = (None, None) if error else outcome.result()
    if error is None and counted == known:
        return
    _checked.discard(name)
    library = name.partition(".")[0]
    found = f"raised {error!r}" if error else f"counted {counted} in place of {known}"
    raise JaxLogRuntimeError(
        f"{failure} with {library} {importlib.import_module(library).__version__}: a self-check {found}. "
        f"Upgrade jaxlog-tracking or go back to an earlier {library}, or return Log values."
    ) from error


def calling_library() -> str:
    """The package whose code is binding a JAX primitive right now."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    return next((name for name in packages if name not in ("jax", "jaxlog_tracking", "contextlib")), "")


def is_inside_multi_steps() -> bool:
    """Whether `optax.MultiSteps` is calling the transformation that it wraps."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code.co_qualname.startswith("MultiSteps.update") for frame in frames)


def has_backend_started() -> bool:
    """Whether JAX has set up its devices. Asking for them would do that, and take a GPU's memory."""
    is_started = jax.extend.backend.backends.__globals__.get("backends_are_initialized")
    return is_started is None or bool(is_started())


# The `jax.monitoring` events for the stages of compiling. The last comes once for each program.
COMPILE_EVENTS = tuple(
    f"/jax/core/compile/{stage}_duration"
    for stage in ("jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile")
)


def compiled_function(details: Mapping[str, object]) -> tuple[str, str]:
    """In a listener for those events: the function's name, and the module outside JAX that called it."""
    name = str(details.get("fun_name", "")).removeprefix("jit(").removesuffix(")")
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return name, next((each for each in modules if each.partition(".")[0] not in ("jax", "contextlib")), "")


def has_preemption_notice() -> bool:
    """Whether any process of the job has had SIGTERM. The public call for this needs all of them to take part."""
    state = jax.distributed.is_initialized.__globals__.get("global_state")
    try:
        return bool(cast(Any, state).client.key_value_try_get("RECEIVED_PREEMPTION_NOTICE"))
    except (AttributeError, RuntimeError):  # There is no such job, or no notice.
        return False


def caller_of_callback(frame: FrameType | None) -> FrameType | None:
    """If `frame` runs inside a host callback: the frame that started the compiled program which called it."""
    frames = [each for each, _ in traceback.walk_stack(frame)] if frame else []
    inside = [each for each in frames if each.f_globals.get("__name__") == jax.pure_callback.__module__]
    return inside[-1].f_back if inside else None
