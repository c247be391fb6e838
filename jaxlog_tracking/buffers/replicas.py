"""Entries whose leading axis indexes independent runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.entries import Entry, HostArray, check_real, for_device, host_array, shape_of
from jaxlog_tracking.errors import JaxLogValueError

Result = TypeVar("Result")


def for_each_replica(fn: Callable[[list[Entry]], Result], entries: Sequence[Entry], replicas: int) -> Result:
    """`fn` of one replica's entries, vectorised over the replicas."""
    operands = [_with_replica_axis(entry, replicas) for entry in entries]
    leaves, treedef = jax.tree.flatten(operands)
    mapped = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) and leaf.ndim}

    def one(mapped: dict[int, jax.Array]) -> Result:
        pairs = jax.tree.unflatten(treedef, [mapped.get(index, leaf) for index, leaf in enumerate(leaves)])
        return fn([replace(e, value=value, weight=w) for e, (value, w) in zip(entries, pairs, strict=True)])

    return jax.vmap(one, axis_size=replicas)(mapped)


def _with_replica_axis(entry: Entry, replicas: int) -> tuple[Any, Any]:
    """The entry's value and weight, each either one number for all replicas, or with their axis."""
    value, weight = entry.value, entry.weight
    if isinstance(value, dict):
        for partial in value.values():
            _check_axis(repr(entry.key), partial.shape[: None if entry.split is None else -1], replicas)
        return value, None
    check_real(value, repr(entry.key))
    if shape_of(value) or (isinstance(value, jax.Array) and not entry.shared):
        _check_axis(repr(entry.key), value.shape, replicas)
    if shape_of(weight):
        if weight.shape[0] != 1:
            _check_axis(f"the weight of {entry.key!r}", weight.shape, replicas)
        xp = jnp if isinstance(weight, jax.Array) else np
        weight = xp.broadcast_to(weight, (replicas, *weight.shape[1:]))
    on_device = isinstance(value, jax.Array) or isinstance(weight, jax.Array)

    def operand(x: Any) -> Any:
        if not isinstance(x, np.ndarray) or not x.ndim:
            return x
        return jnp.asarray(for_device(x, entry.key)) if on_device else HostArray(host_array(x))

    return operand(value), operand(weight)


def _check_axis(subject: str, shape: tuple[int, ...], replicas: int) -> None:
    if shape[:1] != (replicas,):
        raise JaxLogValueError(
            f"With replicas={replicas}, {subject} needs a leading axis of {replicas}, and has shape {shape}. "
            "Compute it under the vmap over the replicas, or use jnp.broadcast_to."
        )
