"""The primitive that stands for a `Record` in a jaxpr. It has no outputs, and an effect keeps it alive."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogWarning
from jaxlog_tracking.tracing.compat import debug_effect
from jaxlog_tracking.tracing.context import is_collecting
from jaxlog_tracking.tracing.records import Label, Record

record_p = Primitive("jaxlog_record")
record_p.multiple_results = True


@functools.cache
def record_effect() -> Any:
    return type("RecordEffect", (type(debug_effect(False)),), {"__str__": lambda self: "Record"})()


def emit(record: Record, operands: Sequence[Any] = ()) -> None:
    """Bind a marker for `record`, whose owner's positions count `operands`."""
    if is_collecting():
        places: dict[int, int] = {}
        record = record.moved(lambda position: places.setdefault(position, len(places)))
        leaves, structure = jax.tree.flatten(record)
        record_p.bind(*(operands[position] for position in places), *leaves, structure=structure)


def record_in(operands: Sequence[Any], structure: Any) -> Record:
    """The record that a marker stands for. Its leaves follow the owner's arrays."""
    return structure.unflatten(operands[len(operands) - structure.num_leaves :])  # type: ignore[no-any-return]


def lanes_first(array: Any, dim: int | None, axis_data: Any) -> Any:
    """A value that is the same in all lanes of a `vmap` is repeated, as a Python loop would repeat it."""
    return batching.bdim_at_front(array, dim, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis)


def weight_in_lanes(weight: Any, dim: int | None, value: Any, axis_data: Any) -> Any:
    """`weight` in the rank of `value`, whose lanes are in front."""
    if weight is None or (dim is None and weight.ndim == 0):
        return weight
    weight = weight[None] if dim is None else lanes_first(weight, dim, axis_data)
    return jnp.expand_dims(weight, range(weight.ndim, value.ndim))


def label_in_lanes(label: Label) -> Label:
    return replace(label, is_mapped=True, split=None if label.split is None else label.split + 1)


def _batch(axis_data: Any, operands: Sequence[Any], dims: Sequence[Any], *, structure: Any) -> Any:
    record, record_dims = record_in(operands, structure), record_in(dims, structure)
    if record.value is None:
        partials = jax.tree.map(
            lambda array, dim: lanes_first(array, dim, axis_data), record.partials, record_dims.partials
        )
        record = replace(record, partials=partials, lanes=record.lanes + 1)
    else:
        value = lanes_first(record.value, record_dims.value, axis_data)
        weight = weight_in_lanes(record.weight, record_dims.weight, value, axis_data)
        record = Record(label_in_lanes(record.label), value, weight)
    emit(record, operands)
    return [], []


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, structure: Any) -> Any:
    return record_p.bind(*primals, structure=structure), []


def _transpose(cotangents: Any, *operands: Any, structure: Any) -> NoReturn:
    raise JaxLogRuntimeError(
        f"{record_in(operands, structure).label.site} records a tangent, which reverse-mode differentiation "
        "never computes. Record a primal value, or use record_grad."
    )


def _run(*operands: Any, structure: Any) -> list[Any]:
    """A marker that runs has escaped: its collector would have taken it out."""
    site = record_in(operands, structure).label.site
    if is_collecting():
        raise JaxLogRuntimeError(
            f"{site} ran at trace time, out of the collector's sight. Move it out of "
            "jax.ensure_compile_time_eval, or out of the function that is compiled ahead of time."
        )
    warnings.warn(
        f"{site} runs again from a jaxpr that a library has kept, where it cannot be collected. Those values "
        "are not recorded.",
        JaxLogWarning,
        stacklevel=2,
    )
    return []


record_p.def_effectful_abstract_eval(lambda *avals, structure: ([], {record_effect()}))
record_p.def_impl(_run)
mlir.register_lowering(record_p, lambda ctx, *operands, structure: _run(*operands, structure=structure))
batching.fancy_primitive_batchers[record_p] = _batch
ad.primitive_jvps[record_p] = _jvp
ad.primitive_transposes[record_p] = _transpose
