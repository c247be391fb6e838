"""The identity behind `record_grad`. Its transpose binds a marker for the cotangent.

Operands are the value, the weight, and the owner's arrays. A `jax.custom_vjp` would rule out forward mode.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.tracing.context import is_collecting
from jaxlog_tracking.tracing.marker import emit, label_in_lanes, lanes_first, weight_in_lanes
from jaxlog_tracking.tracing.records import Label, Record

tap_p = Primitive("jaxlog_record_grad")


class Role(enum.Flag):
    PRIMAL = 0
    TANGENT = enum.auto()
    WEIGHTED = enum.auto()  # the weight operand is more than a placeholder
    SERVED = enum.auto()  # it has been differentiated before


def tap(value: Any, weight: Any, arrays: Sequence[Any], label: Label) -> Any:
    role = Role.PRIMAL if weight is None else Role.WEIGHTED
    return tap_p.bind(value, True if weight is None else weight, *arrays, label=label, role=role)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, label: Label, role: Role) -> tuple[Any, Any]:
    (value, *others), tangent = primals, tangents[0]
    if Role.TANGENT in role or isinstance(tangent, ad.Zero):
        return tap_p.bind(*primals, label=label, role=role), tangent
    return (
        tap_p.bind(value, *others, label=label, role=role | Role.SERVED),
        tap_p.bind(tangent, *others, label=label, role=role | Role.TANGENT),
    )


def _transpose(cotangent: Any, value: Any, weight: Any, *arrays: Any, label: Label, role: Role) -> list[Any]:
    if not is_collecting() and Role.SERVED not in role:
        raise JaxLogRuntimeError(
            f"The gradient through {label.site} is taken outside the collector, where it cannot be recorded. "
            "Write collect(jax.grad(f)), not jax.grad around collect(f)."
        )
    emit(Record(label, ad.instantiate_zeros(cotangent), weight if Role.WEIGHTED in role else None), arrays)
    return [cotangent, None, *[None] * len(arrays)]


def _batch(axis_data: Any, operands: Sequence[Any], dims: Sequence[Any], *, label: Label, role: Role) -> Any:
    if dims[0] is None and dims[1] is None:
        # Repeating it, as a marker does, would make the function's own results differ between lanes.
        return tap_p.bind(*operands, label=label, role=role), None
    value = lanes_first(operands[0], dims[0], axis_data)
    weight = weight_in_lanes(jnp.asarray(operands[1]), dims[1], value, axis_data)
    return tap_p.bind(value, weight, *operands[2:], label=label_in_lanes(label), role=role), 0


tap_p.def_abstract_eval(lambda value, *others, **params: value)
tap_p.def_impl(lambda value, *others, **params: value)
mlir.register_lowering(tap_p, lambda ctx, value, *others, **params: [value])
batching.fancy_primitive_batchers[tap_p] = _batch
ad.primitive_jvps[tap_p] = _jvp
ad.primitive_transposes[tap_p] = _transpose
