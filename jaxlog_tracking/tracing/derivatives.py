"""The rules for `custom_jvp` and `custom_vjp`: a function with the same derivative that also returns records.

Differentiation replaces the function by the user's rule, which may or may not record the same values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters.ad import Zero

from jaxlog_tracking.tracing.compat import Params
from jaxlog_tracking.tracing.interpreter import Outcome, Rewritten, rule, with_tallies
from jaxlog_tracking.tracing.marker import emit
from jaxlog_tracking.tracing.records import Record, tallied
from jaxlog_tracking.tracing.staging import run_collecting


@rule("custom_jvp_call")
def _custom_jvp(primitive: Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    body = with_tallies(params["call_jaxpr"])

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if _is_nonzero(tangent)}

        def differentiate(primals: Sequence[Any], tangents: dict[int, Any]) -> Any:
            original = _original(primitive, params, primals)
            return jax.jvp(original, ({i: primals[i] for i in tangents},), (tangents,))

        (outputs, slopes), records = _run_rule(body, differentiate, primals, moving)
        slopes = [slope if _is_nonzero(slope) else _zero(y) for y, slope in zip(outputs, slopes, strict=True)]
        return (outputs, records), (slopes, jax.tree.map(_zero, records))

    call = jax.custom_jvp(lambda *args: body(*args))
    call.defjvp(jvp, symbolic_zeros=True)
    return call(*operands)


@rule("custom_vjp_call")
def _custom_vjp(primitive: Primitive, params: Params, operands: Sequence[Any]) -> Outcome:
    body = with_tallies(params["call_jaxpr"])
    count = len(operands)

    def forward(*args: Any) -> Any:
        moving = [i for i, arg in enumerate(args) if arg.perturbed and _is_inexact(arg.value)]

        def differentiate(primals: Sequence[Any]) -> Any:
            return jax.vjp(_original(primitive, params, primals), {i: primals[i] for i in moving})

        (outputs, pullback), records = _run_rule(body, differentiate, [arg.value for arg in args])
        return (outputs, records), pullback

    def backward(pullback: Any, cotangents: Any) -> tuple[Any, ...]:
        (gradients,) = pullback([Zero(c.aval) if type(c) is SymbolicZero else c for c in cotangents[0]])
        return tuple(gradients.get(i) for i in range(count))

    call = jax.custom_vjp(lambda *args: body(*args))
    call.defvjp(forward, backward, symbolic_zeros=True)
    outputs, records = call(*operands)
    return outputs, jax.lax.stop_gradient(records)


def _original(primitive: Primitive, params: Params, args: Sequence[Any]) -> Any:
    """The user's function, as one of the arguments that are being differentiated, by their positions."""

    def call(moving: dict[int, Any]) -> list[Any]:
        operands = [moving.get(i, arg) for i, arg in enumerate(args)]
        return list(primitive.bind(*operands, **primitive.get_bind_params(params)))

    return call


def _run_rule(
    body: Rewritten, differentiate: Callable[..., Any], primals: Sequence[Any], *others: Any
) -> tuple[Any, list[Record]]:
    """What `differentiate` returns, and the records that `body` would give."""
    expected = body.record_types
    result, found = run_collecting(differentiate, list(primals), *others, replicas=expected[0].label.replicas)
    keys = {(record.label.scopes, record.label.name) for record in expected}
    shared = []
    for record in found:
        if (record.label.scopes, record.label.name) in keys:
            shared.append(record)
        else:  # The function has no output for it, so it goes on as a marker.
            emit(record.moved(lambda at: at if at < len(primals) else None), primals)
    records = tallied(shared)
    # A rule that does not call the function leaves no choice but to run both.
    if jax.tree.flatten(jax.tree.map(jax.typeof, records)) != jax.tree.flatten(expected):
        _, records = body(*[jax.lax.stop_gradient(x) if _is_inexact(x) else x for x in primals])
    return result, records


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


def _is_nonzero(tangent: Any) -> bool:
    return type(tangent) is not SymbolicZero and _is_inexact(tangent)


def _zero(array: Any) -> SymbolicZero:
    return SymbolicZero(jax.typeof(array).to_tangent_aval())
