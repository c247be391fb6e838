"""Reducing arrays where they lie, whatever the kind of their mesh's axes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

Result = TypeVar("Result")


def with_automatic_sharding(fn: Callable[..., Result], *args: Any) -> Result:
    """`fn(*args)`, replicated, with the compiler left to place the steps even on explicit mesh axes."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn(*args)
    replicated = NamedSharding(mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        result: Result = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=replicated)(*args)
    return result
