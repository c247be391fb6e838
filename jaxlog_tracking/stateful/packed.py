"""Carrying any pytree into and out of a JAX transformation, whatever its leaves are."""

import functools
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlog_tracking.stateful.cells import State
from jaxlog_tracking.stateful.static import Static
from jaxlog_tracking.tree.log import Log

_NUMPY = (np.ndarray, np.generic)


def is_array(leaf: object) -> bool:
    if isinstance(leaf, _NUMPY):
        return leaf.dtype.kind not in "OSUTMm"
    return isinstance(leaf, jax.Array)


def is_number(leaf: object) -> bool:
    return type(leaf) in (int, float, complex)


@jax.tree_util.register_dataclass
@dataclass
class Packed:
    """A pytree whose only leaves are arrays, and the Python numbers outside Equinox modules' fields."""

    traced: list[Any]
    others: tuple[tuple[int, Static], ...] = field(metadata={"static": True})
    treedef: PyTreeDef = field(metadata={"static": True})

    def unpack(self) -> Any:
        leaves = list(self.traced)
        for position, other in self.others:
            leaves.insert(position, other.value)
        return self.treedef.unflatten(leaves)


def pack(tree: Any) -> Packed:
    leaves, treedef = jax.tree.flatten(tree)
    traced, others = [], []
    settings = None
    for position, leaf in enumerate(leaves):
        if is_number(leaf):
            settings = settings or module_settings(treedef)
            is_traced = not settings[position]
        else:
            is_traced = is_array(leaf)
        if is_traced:
            traced.append(leaf)
        else:
            others.append((position, Static(leaf)))
    return Packed(traced, tuple(others), treedef)


@functools.lru_cache(maxsize=1024)
def module_settings(treedef: PyTreeDef, in_module: bool = False) -> tuple[bool, ...]:
    """For each leaf, whether a number there is a module's setting, on which its code may branch."""
    if (node := treedef.node_data()) is None:
        return (in_module,)
    if issubclass(node[0], State | eqx.Module):
        in_module = not issubclass(node[0], State | Log)
    return tuple(flag for child in treedef.children() for flag in module_settings(child, in_module))
