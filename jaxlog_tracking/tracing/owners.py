"""From the module given as `at` to its path among the collected function's arguments."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxlog_tracking.tracing.records import Owner
from jaxlog_tracking.tracing.staging import is_traceable
from jaxlog_tracking.tree.keys import children, join
from jaxlog_tracking.tree.libraries import child_name

# One is not enough, since an array may be tied to another module's, or computed from others.
_ARRAYS_TO_FOLLOW = 4


def describe_owner(module: Any) -> tuple[Owner, list[Any]]:
    """The `Owner`, and the arrays that its positions count."""
    pairs = [pair for pair in jax.tree.leaves_with_path(module) if is_traceable(pair[1])]
    pairs = sorted(pairs, key=lambda pair: len(pair[0]))[:_ARRAYS_TO_FOLLOW]
    arrays = tuple((path, position) for position, (path, _) in enumerate(pairs))
    return Owner(type(module), arrays), [array for _, array in pairs]


@dataclass(frozen=True, eq=False)
class Place:
    """A node in an argument."""

    node: Any
    path: str  # as Python would spell it
    leaves: range
    entry: Any = None
    parent: "Place | None" = None

    def lineage(self) -> list["Place"]:
        """From the argument down to this node."""
        return [*(self.parent.lineage() if self.parent else []), self]

    @property
    def name(self) -> str:
        return child_name(self.parent.node, self.entry) if self.parent else ""


class Arguments:
    """The arguments of a call. Positions count the leaves of `(args, kwargs)`."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._leaves: list[Place] = []
        named = [(f"args[{index}]", arg) for index, arg in enumerate(args)] + sorted(kwargs.items())
        for name, argument in named:
            # As in a logged tree, the elements of a plain tuple are keyed each from its own root.
            if type(argument) is tuple:
                for index, element in enumerate(argument):
                    self._visit(element, f"{name}[{index}]")
            else:
                self._visit(argument, name)

    def _visit(self, node: Any, path: str, entry: Any = None, parent: Place | None = None) -> None:
        start = len(self._leaves)
        place = Place(node, path, range(start, start + len(jax.tree.leaves(node))), entry, parent)
        if (pairs := children(node)) is None:
            self._leaves.append(place)
        for below, child in pairs or ():
            self._visit(child, f"{path}{below}", below, place)

    def find(self, owner: Owner) -> Place | None:
        """The node that has the owner's class, and one of its arrays in the same place."""
        for path, position in owner.arrays:
            lineage = self._leaves[position].lineage()
            depth = len(lineage) - len(path) - 1
            if (
                depth >= 0
                and type(lineage[depth].node) is owner.cls
                and tuple(place.entry for place in lineage[depth + 1 :]) == path
            ):
                return lineage[depth]
        return None

    def prefixes(self, owner: Owner, place: Place, layers: tuple[int, ...]) -> Iterator[tuple[Any, str]]:
        """Each index into the stacks of `layers` that hold the owner, with the start of its keys."""
        lineage = place.lineage()
        stacks = [
            self._stack(lineage, scanned, size) for scanned, size in zip(owner.stacks, layers, strict=True)
        ]
        for index in itertools.product(*map(range, layers)):
            parts = []
            for node in lineage:
                parts.append(node.name)
                parts += [str(i) for i, stack in zip(index, stacks, strict=True) if stack is node]
            yield index, join(*parts)

    def _stack(self, lineage: list[Place], scanned: tuple[int, ...], size: int) -> Place:
        """Within the largest module that could be a stack, the smallest that holds all that is scanned."""

        def can_be_stacked(place: Place) -> bool:
            leaves = [self._leaves[position].node for position in place.leaves]
            return all(size in leaf.shape for leaf in leaves if is_traceable(leaf) and leaf.ndim)

        largest = next(filter(can_be_stacked, lineage), lineage[-1])
        inside = [position for position in scanned if position in largest.leaves]
        return next(place for place in reversed(lineage) if all(at in place.leaves for at in inside))
