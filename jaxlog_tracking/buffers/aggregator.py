"""`MetricAggregator`: means of scalars over several steps, for use without a tracker.

It is the shortest way through this package: a `TreePacker` pushes each tree onto the tapes of a `Window`, and
`Totals` adds the tapes up. There is no background thread, so the caller's thread does the adding.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from jaxlog_tracking.buffers.dispatch import TreePacker
from jaxlog_tracking.buffers.fold import Totals
from jaxlog_tracking.buffers.select import Chosen, Selection, check_real, shape_of
from jaxlog_tracking.buffers.tape import Tape, Window
from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogValueError, check_count
from jaxlog_tracking.tree.boundary import check_not_traced
from jaxlog_tracking.tree.log import PyTree
from jaxlog_tracking.tree.walk import Site


class MetricAggregator:
    """Means of a tree of scalars over up to `length` updates, for one dispatch each.

    Examples:
        >>> from jaxlog_tracking import MetricAggregator
        >>> aggregator = MetricAggregator(10)
        >>> for loss in (1.0, 2.0):
        ...     aggregator.update({"loss": loss})
        >>> aggregator.pop()
        {'loss': 1.5}
    """

    def __init__(self, length: int) -> None:
        self._length = check_count("length", length, 1)
        self._updates = 0
        self._treedef: PyTreeDef = jax.tree.structure(None)
        self._window = Window(Selection(), {})
        self._packer = TreePacker(_every_leaf, Selection())
        self._totals = Totals()
        self._full: list[Tape] = []

    def update(self, tree_of_scalars: PyTree) -> None:
        """Add one tree. All trees between two pops have the same structure."""
        check_not_traced("MetricAggregator.update")
        if self._updates == self._length:
            raise JaxLogRuntimeError(
                f"The aggregator is full after {self._length} updates. Call pop() first."
            )
        leaves, treedef = jax.tree.flatten(tree_of_scalars)
        if self._updates and treedef != self._treedef:
            raise JaxLogValueError(
                f"The aggregator holds trees like {self._treedef}, and got {treedef}. Call pop() before the "
                "structure changes."
            )
        try:
            pushes = self._packer(leaves, None, self._window, self._length)
        except (TypeError, ValueError):
            _name_the_bad_leaf(tree_of_scalars)
            raise
        self._window.add(pushes, self._updates)
        self._updates, self._treedef = self._updates + 1, treedef
        if self._window.crowded:
            # Only the tapes of the previous hand-over are read now, so this hardly ever waits for the device.
            self._hand_over()

    def _hand_over(self) -> None:
        """Add the tapes that were set aside last time to the totals, and set the current ones aside."""
        while self._full:
            self._totals.add(self._full.pop(0))
        self._window.hand_over(self._full.extend, self._window.tapes)

    def pop(self, to_cpu: bool = True) -> Any:
        """Wait for the tree of means, and clear. It holds Python floats, or JAX scalars if not `to_cpu`."""
        if not self._updates:
            raise JaxLogRuntimeError("The aggregator is empty. Call update(tree) before pop().")
        while self._full or self._window.tapes:
            self._hand_over()
        totals, self._totals, self._updates = self._totals, Totals(), 0
        for _, _, error in totals.failures:
            raise error
        [values] = totals.values(seconds=1)
        means = [values.get(str(index), math.nan) for index in range(self._treedef.num_leaves)]
        return self._treedef.unflatten(means if to_cpu else map(jnp.asarray, means))


def _every_leaf(_: Any, leaves: Any) -> Chosen:
    return Chosen(tuple(Site(str(index), "", range(index, index + 1)) for index in range(len(leaves))))


def _name_the_bad_leaf(tree: PyTree) -> None:
    """After packing has failed: raise an error with the leaf's path, since the packer knows only its index."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = f"tree{jax.tree_util.keystr(path)}"
        check_real(leaf, name)
        if shape_of(leaf):
            raise JaxLogValueError(
                f"{name} has shape {leaf.shape}. Pass scalars, such as x.mean()."
            ) from None
