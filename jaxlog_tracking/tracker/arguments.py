"""Sorting a call's arguments into what `jax.jit` traces and what is static, and translating its options."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxlog_tracking.buffers.picker import picker
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.stateful.packed import pack


class Parameters:
    """The arguments that a pair of options such as `donate_argnums` and `donate_argnames` picks."""

    def __init__(
        self, fn: Callable[..., Any], numbers: int | Iterable[int] | None, names: str | Iterable[str] | None
    ) -> None:
        self._numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        # As in JAX, giving only one of the two covers an argument however it is passed.
        if (numbers is None) != (names is None):
            for number, name in enumerate(_parameter_names(fn)):
                if number in self._numbers or name in self._names:
                    self._numbers.add(number)
                    self._names.add(name)

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[bool]:
        """For each leaf of `(args, kwargs)`, whether it is in a picked argument."""
        by_number = tuple(bool({number, number - len(args)} & self._numbers) for number in range(len(args)))
        return for_each_leaf((by_number, {name: name in self._names for name in kwargs}), (args, kwargs))

    def has_number(self, number: int) -> bool:
        return number in self._numbers


def _parameter_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def for_each_leaf(prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, what stands above it in `prefix`."""
    treedef: Any
    items, treedef = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
    subtrees = treedef.flatten_up_to(tree)
    return [item for item, subtree in zip(items, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]


def shardings_of_leaves(
    in_shardings: Any, static: Parameters, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """`in_shardings`, which passes over static arguments, for each leaf of `(args, kwargs)`."""
    try:
        if isinstance(in_shardings, list | tuple):
            numbers = [number for number in range(len(args)) if not static.has_number(number)]
            given = dict(zip(numbers, in_shardings, strict=True))
            in_shardings = tuple(map(given.get, range(len(args))))
        return for_each_leaf((in_shardings, None), (args, kwargs))
    except ValueError as error:
        raise JaxLogValueError(
            f"in_shardings does not fit the {len(args)} positional arguments: {error}"
        ) from error


class Split:
    """Which leaves of `(args, kwargs)` are traced, for one structure and one type of each leaf."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], static: Parameters) -> None:
        packed = pack((args, kwargs))
        not_arrays = {position for position, _ in packed.others}
        fixed = [by_name or at in not_arrays for at, by_name in enumerate(static.leaves(args, kwargs))]
        self.treedef: PyTreeDef = packed.treedef
        self.static_positions = tuple(position for position, is_static in enumerate(fixed) if is_static)
        self.traced_positions = tuple(position for position, is_static in enumerate(fixed) if not is_static)
        self.static = picker(self.static_positions)
        self.traced = picker(self.traced_positions)

    def join(self, traced: Sequence[Any], static: Sequence[Any]) -> Any:
        leaves = dict(zip(self.traced_positions + self.static_positions, (*traced, *static), strict=True))
        return self.treedef.unflatten([leaves[position] for position in range(len(leaves))])
