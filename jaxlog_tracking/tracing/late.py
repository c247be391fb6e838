"""Markers that only come to exist during differentiation, too late for `early.py` to take them out.

They come from `record_grad`, and from a `record` that stands in a custom derivative rule alone.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax

from jaxlog_tracking.errors import JaxLogWarning
from jaxlog_tracking.tracing.compat import Params, is_batched, opened
from jaxlog_tracking.tracing.context import is_collecting
from jaxlog_tracking.tracing.equinox_loops import lane_predicate
from jaxlog_tracking.tracing.interpreter import finder
from jaxlog_tracking.tracing.marker import record_in
from jaxlog_tracking.tracing.tap import Role, tap_p

_tap_in = finder(lambda eqn: eqn.primitive is tap_p)
_waiting_tap_in = finder(lambda eqn: eqn.primitive is tap_p and eqn.params["role"] in Role.WEIGHTED)
_AROUND_SCAN: ContextVar[Any] = ContextVar("around_scan", default=None)


def hides_lanes(index: Any, params: Params) -> bool:
    """Whether a backward pass through this `cond` would record a zero for each lane that did not take it."""
    return is_collecting() and is_batched(index) and _waiting_tap_in(params) is not None


def differentiated_per_lane(cond: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    """In a `custom_vjp`, the `cond` is differentiated first and mapped afterwards."""
    call = jax.custom_vjp(cond)
    call.defvjp(lambda *args: jax.vjp(cond, *args), lambda pullback, cotangents: pullback(cotangents))
    return call(*operands)


def check_lanes_of_scan(operands: Sequence[Any], params: Params) -> None:
    is_loop = any(map(is_batched, operands)) and lane_predicate(opened(params["jaxpr"])) is not None
    if is_loop and (tap := _tap_in(params)) is not None:
        warnings.warn(
            f"{tap.params['label'].site} is in an Equinox loop of kind 'bounded' under vmap, where each lane "
            "that has finished records gradients of zero. Use kind='checkpointed'.",
            JaxLogWarning,
            stacklevel=2,
        )


@contextlib.contextmanager
def watching(trace: Any) -> Iterator[None]:
    """While JAX transforms a scan, a marker that reaches `trace`, the one around it, has left the loop."""
    token = _AROUND_SCAN.set(trace)
    try:
        yield
    finally:
        _AROUND_SCAN.reset(token)


def bind_marker(plain: Any, trace: Any, operands: Sequence[Any], avals: Any, params: Params) -> Any:
    if trace is _AROUND_SCAN.get():
        warnings.warn(
            f"{record_in(operands, params['structure']).label.site} counts once for a whole scan: its value "
            "is the same in every iteration, and JAX moves it out of the loop. Record it in the function "
            "itself, not only in the function's custom derivative rule.",
            JaxLogWarning,
            stacklevel=2,
        )
    return plain(trace, operands, avals, params)
