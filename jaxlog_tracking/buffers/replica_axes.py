"""The leading axes that logged values have when a tracker follows several replicas, such as vmapped seeds.

Packing is written for a single run. `for_each_replica` checks each value's axes, flattens them into one, and maps
the packing over that axis with `jax.vmap`. `with_replica_axes` adds the axes to values that lack them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.select import HostArray, Marked, check_real, for_device, host_array, shape_of
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.replicas import Replicas
from jaxlog_tracking.tree.log import PyTree, is_log

Result = TypeVar("Result")


def for_each_replica(
    fn: Callable[[list[Marked]], Result], values: Sequence[Marked], replicas: Replicas
) -> Result:
    """`fn`, which takes one replica's values, vmapped over all replicas. Arrays in the result get one axis."""
    operands = [(*_with_one_axis(marked, replicas), marked.stamp) for marked in values]
    leaves, treedef = jax.tree.flatten(operands)
    mapped = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) and leaf.ndim}

    def one(mapped: dict[int, jax.Array]) -> Result:
        traced = jax.tree.unflatten(treedef, [mapped.get(index, leaf) for index, leaf in enumerate(leaves)])
        return fn(list(map(Marked.with_operands, values, traced)))

    return jax.vmap(one, axis_size=replicas.size)(mapped)


def _with_one_axis(marked: Marked, replicas: Replicas) -> tuple[Any, Any]:
    """The value and the weight, each a scalar for all replicas, or with the replicas' axes flattened into one."""

    def flat(x: Any) -> Any:
        is_nested = len(replicas) > 1 and shape_of(x)
        return x.reshape(replicas.size, *x.shape[len(replicas) :]) if is_nested else x

    value, weight = marked.value, marked.weight
    if isinstance(value, dict):
        for partial in value.values():
            _check_axes(repr(marked.key), partial.shape[: None if marked.split is None else -1], replicas)
        return {name: partial.map(flat) for name, partial in value.items()}, None
    check_real(value, repr(marked.key))
    if shape_of(value) or (isinstance(value, jax.Array) and not marked.shared):
        _check_axes(repr(marked.key), value.shape, replicas)
    if shape_of(weight):
        given = tuple(size if own == 1 else own for own, size in zip(weight.shape, replicas, strict=False))
        if given != replicas:
            _check_axes(f"the weight of {marked.key!r}", weight.shape, replicas)
        xp = jnp if isinstance(weight, jax.Array) else np
        weight = xp.broadcast_to(weight, (*replicas, *weight.shape[len(replicas) :]))

    def operand(x: Any) -> Any:
        if not isinstance(x, np.ndarray) or not x.ndim:
            return x
        return jnp.asarray(for_device(x, marked.key)) if marked.needs_device else HostArray(host_array(x))

    return operand(flat(value)), operand(flat(weight))


def _check_axes(subject: str, shape: tuple[int, ...], replicas: Replicas) -> None:
    if shape[: len(replicas)] != replicas:
        raise JaxLogValueError(
            f"With replicas={replicas}, {subject} needs {replicas.axes_needed}, and has shape {shape}. "
            "Compute it under the vmap over the replicas, or use jnp.broadcast_to."
        )


def with_replica_axes(tree: PyTree, replicas: Replicas, arrays_too: bool = False) -> PyTree:
    """The tree with each scalar outside a `Log` repeated for all replicas.

    Other leaves are taken to have the axes already. With `arrays_too`, none has them, and every leaf is repeated.
    """

    def repeated(x: Any) -> Any:
        lacks_axes = arrays_too or not (shape_of(x) or is_log(x))
        return jnp.broadcast_to(x, (*replicas, *shape_of(x))) if lacks_axes else x

    return jax.tree.map(repeated, tree, is_leaf=None if arrays_too else is_log) if replicas else tree
