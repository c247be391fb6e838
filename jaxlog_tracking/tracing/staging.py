"""Runs a Python function once, and takes the records out of what it did."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.tracing.context import Collector, collecting
from jaxlog_tracking.tracing.interpreter import evaluate
from jaxlog_tracking.tracing.records import Record


def is_traceable(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OUSMm" and leaf.dtype.names is None
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.generic) and is_traceable(np.asarray(leaf)))


def run_collecting(fn: Callable[..., Any], *args: Any, replicas: int | None) -> tuple[Any, list[Record]]:
    """`fn(*args)` and its records, whose positions count the leaves of `args`.

    Leaves that are no arrays reach `fn` as they are, and so do the leaves of its result that were not traced.
    """
    leaves, structure = jax.tree.flatten(args)
    inputs = [position for position, leaf in enumerate(leaves) if is_traceable(leaf)]
    returned: list[Any] = []

    def of_arrays(*arrays: Any) -> list[Any]:
        traced = dict(zip(inputs, arrays, strict=True))
        given = [traced.get(position, leaf) for position, leaf in enumerate(leaves)]
        result = fn(*jax.tree.unflatten(structure, given))
        parts, shape = jax.tree.flatten(result)
        returned[:] = shape, [None if _is_tracer(part) else part for part in parts]
        return list(filter(_is_tracer, parts))

    arrays = [leaves[position] for position in inputs]
    with collecting(Collector(replicas)):
        jaxpr = jax.make_jaxpr(of_arrays)(*arrays)
    outputs, records = evaluate(jaxpr, arrays)
    shape, parts = returned
    computed = iter(outputs)
    result = shape.unflatten([_as_array(next(computed)) if part is None else part for part in parts])
    return result, [record.moved(inputs.__getitem__) for record in records]


def _is_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _as_array(output: Any) -> Any:
    """A jaxpr's constants are Python and NumPy values."""
    is_constant = not isinstance(output, jax.Array) and jax.typeof(output).dtype != jax.dtypes.float0
    return jnp.asarray(output) if is_constant else output
