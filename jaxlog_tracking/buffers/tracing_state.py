"""Whether the caller is inside a JAX transformation."""

import jax
from jax.extend.core import find_top_trace

from jaxlog_tracking.errors import JaxLogRuntimeError

with jax.ensure_compile_time_eval():
    _EAGER = type(find_top_trace(()))


def is_traced() -> bool:
    return type(find_top_trace(())) is not _EAGER


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined, no-any-return]


def check_not_traced(call: str) -> None:
    if is_traced():
        raise JaxLogRuntimeError(
            f"{call} was called under a JAX transformation (jit, grad, vmap or scan), where it would run once, "
            "while tracing. Call it from the Python loop. Inside compiled code, use record with tracker.jit or "
            "tracker.scan, or return Log values."
        )
