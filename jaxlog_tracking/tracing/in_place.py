"""Lets a compiled step change the Flax NNX objects among its arguments, as `nnx.jit` does.

JAX traces copies of the arguments, so a change in place would be lost. `run_tracking_changes` runs during tracing,
and returns the `Changes` as further results of the compiled program. After each call, `Mutables.update` assigns
them to the caller's objects. `collect` is a pure function and cannot do that, so it warns instead.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax

from jaxlog_tracking.errors import listed, warn
from jaxlog_tracking.tracing.flow import NEW, Traced
from jaxlog_tracking.tree.boundary import Partition, is_array, partition
from jaxlog_tracking.tree.log import PyTree


def _nnx() -> ModuleType:
    return sys.modules["flax.nnx"]


def _is_variable(node: object) -> bool:
    return isinstance(node, _nnx().Variable)


def _is_object(node: object) -> bool:
    return isinstance(node, (_nnx().Pytree, _nnx().Variable))


def _objects(tree: PyTree) -> list[Any]:
    return list(filter(_is_object, jax.tree.leaves(tree, _is_object)))


def _variables(tree: PyTree) -> list[Any]:
    return list(filter(_is_variable, jax.tree.leaves(tree, _is_variable)))


def holds_nnx_objects(tree: PyTree) -> bool:
    return "flax.nnx" in sys.modules and bool(_objects(tree))


class Mutables:
    """The NNX objects among the arguments of one call.

    Attributes:
        ties: For each variable, the index at which it first occurs. Tracing would make separate copies of a variable
            that two modules share, and this lets them be joined again.
    """

    def __init__(self, arguments: PyTree) -> None:
        self._arguments, self._variables = arguments, _variables(arguments)
        first: dict[int, int] = {}
        self.ties = tuple(
            first.setdefault(id(variable), number) for number, variable in enumerate(self._variables)
        )

    def update(self, changes: "Changes") -> None:
        for number, value in changes.values.items():
            self._variables[number].set_raw_value(value)
        if changes.rebuilt is not None:
            for old, new in zip(_objects(self._arguments), changes.rebuilt.whole(), strict=True):
                _take_over(old, new)


class Changes(NamedTuple):
    """What a step did to its NNX arguments.

    Attributes:
        values: The new values, by the index of their variable.
        rebuilt: In their place, the whole objects, if the step also added, removed or replaced attributes.
    """

    values: dict[int, PyTree]
    rebuilt: Partition | None


def run_tracking_changes(
    fn: Callable[..., Any], arguments: PyTree, ties: Sequence[int], donates: bool
) -> tuple[Any, Changes, PyTree]:
    """While tracing: call `fn` with `arguments`, which is `(args, kwargs)`, and find what it changes in them.

    If the step `donates`, the values that it leaves alone have to come back too, as the old ones are deleted.

    Returns:
        The result, the changes, and copies of the objects with only the changed variables, to be searched for logs.
    """
    variables = _variables(arguments)
    tied = (variables[number] for number in ties)
    args, kwargs = arguments = jax.tree.map(
        lambda x: next(tied) if _is_variable(x) else x, arguments, is_leaf=_is_variable
    )
    objects, variables = _objects(arguments), _variables(arguments)
    before = [jax.tree.flatten(variable.get_raw_value()) for variable in variables]
    structure = _structure_of(objects)
    result = fn(*args, **kwargs)
    unchanged = {
        id(variable)
        for variable, old in zip(variables, before, strict=True)
        if _is_same(old, jax.tree.flatten(variable.get_raw_value()))
    }
    if _is_same(structure, _structure_of(objects)):
        numbers = [
            number for number in sorted(set(ties)) if donates or id(variables[number]) not in unchanged
        ]
        changes = Changes({number: variables[number].get_raw_value() for number in numbers}, None)
    else:
        changes = Changes({}, partition(objects, numbers=()))
    # An object that is returned is logged from there.
    returned = set(map(id, _objects(result)))
    changed = [
        jax.tree.map(
            lambda x: x if _is_variable(x) and id(x) not in unchanged else None, each, is_leaf=_is_variable
        )
        for each in objects
        if id(each) not in returned
    ]
    return result, changes, changed


def run_on_copies(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, list[tuple[str, Any]]]:
    """While tracing: `fn`'s result, and each array that it has assigned to an NNX argument and does not return.

    With each comes the name of its variable's class.
    """
    if not holds_nnx_objects((args, kwargs)):
        return fn(*args, **kwargs), []
    variables = _variables((args, kwargs))
    before = [jax.tree.leaves(each) for each in variables]
    result = fn(*args, **kwargs)
    known = set(map(id, jax.tree.leaves((before, result))))
    return result, [
        (type(each).__name__, new)
        for each, old in zip(variables, before, strict=True)
        for new in jax.tree.leaves(each)
        # A transform of NNX makes a weakly typed array of a Python number, also if it leaves that unchanged.
        if id(new) not in known and (all(map(is_array, old)) or not getattr(new, "weak_type", False))
    ]


def warn_of_lost_changes(assigned: Sequence[tuple[str, Any]], traced: Traced) -> None:
    """Take what `run_on_copies` found. What a transform has only handed on is no change."""
    if not assigned:
        return
    flow = traced.follow(traced.inputs)
    if kinds := listed((kind for kind, leaf in assigned if flow.of(leaf) >= NEW), show=str):
        warn(
            f"The collected function changes NNX variables in place ({kinds}), but collect works on copies, so "
            "the changes are lost. Use tracker.jit, or return nnx.state(model) and pass that to nnx.update."
        )


def _structure_of(objects: PyTree) -> tuple[list[Any], Any]:
    return jax.tree.flatten(objects, _is_variable)


def _is_same(a: tuple[list[Any], Any], b: tuple[list[Any], Any]) -> bool:
    """Whether two results of `jax.tree.flatten` have equal structures and the very same leaves."""
    return bool(a[1] == b[1]) and all(map(operator.is_, a[0], b[0]))


def _take_over(old: Any, new: Any) -> None:
    """Make `old` like `new`, keeping the modules and variables in it that others may refer to."""
    if _is_variable(old):
        old.set_raw_value(new.get_raw_value())
        return

    for name in vars(old).keys() - vars(new).keys():
        delattr(old, name)
    for name, child in vars(new).items():
        if _is_object(child) and type(vars(old).get(name)) is type(child):
            _take_over(vars(old)[name], child)
        elif not name.startswith("_pytree__"):
            setattr(old, name, child)
