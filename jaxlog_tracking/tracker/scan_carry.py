"""A loop's carry, less the leaves that cannot be carried, such as a model's functions and settings."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
from jax.tree_util import PyTreeDef

from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.stateful.packed import Packed, module_settings
from jaxlog_tracking.stateful.static import Static


class MustBeCarriedError(Exception):
    """Raised while tracing: the body changes numbers that were taken for settings."""

    def __init__(self, positions: set[int]) -> None:
        self.positions = positions


@jax.tree_util.register_dataclass
@dataclass
class Carry:
    tree: Any  # with `None` in the place of each fixed leaf
    fixed: tuple[tuple[int, Static], ...] = field(metadata={"static": True})
    treedef: PyTreeDef = field(metadata={"static": True})

    @classmethod
    def of(cls, whole: Any) -> "Carry":
        leaves, treedef = jax.tree.flatten(whole)
        pairs = enumerate(zip(leaves, module_settings(treedef), strict=True))
        is_carried = {False: eqx.is_array_like, True: eqx.is_array}
        return cls._fixing(
            whole, {at for at, (leaf, is_setting) in pairs if not is_carried[is_setting](leaf)}
        )

    @classmethod
    def _fixing(cls, whole: Any, positions: Collection[int]) -> "Carry":
        leaves, treedef = jax.tree.flatten(whole)
        tree = jax.tree.unflatten(treedef, [None if at in positions else x for at, x in enumerate(leaves)])
        return cls(tree, tuple((at, Static(leaves[at])) for at in sorted(positions)), treedef)

    def whole(self) -> Any:
        return Packed(jax.tree.leaves(self.tree), self.fixed, self.treedef).unpack()

    def carrying(self, positions: set[int]) -> "Carry":
        return self._fixing(self.whole(), dict(self.fixed).keys() - positions)

    def followed_by(self, whole: Any) -> "Carry":
        """The carry that the body returned, with the same leaves fixed."""
        found, treedef = jax.tree.flatten_with_path(whole)
        if treedef != self.treedef:
            raise JaxLogTypeError(
                "The function given to tracker.scan must return a carry of the structure that it was given, with "
                f"each Log's options the same. It was given {self.treedef}, and returned {treedef}."
            )
        changed = {at: old.value for at, old in self.fixed if Static(found[at][1]) != old}
        for at, old in changed.items():
            if not eqx.is_array_like(old):
                raise JaxLogTypeError(
                    f"The function given to tracker.scan replaces carry{jax.tree_util.keystr(found[at][0])}, a "
                    f"{type(old).__name__}. Only arrays and numbers can change in a compiled loop."
                )
        if changed:
            raise MustBeCarriedError(set(changed))
        return self._fixing(whole, dict(self.fixed))
