"""Functions over the `Log` nodes of a tree. All but `named_logs` treat a `Log` inside a `Log` as data."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.tree.keys import KeyClaims, column_key, split_axis
from jaxlog_tracking.tree.log import Log, LogBundle, PackedStates, PyTree, SummaryLog, is_log, reducers_in
from jaxlog_tracking.tree.walk import flatten, survey

Tree = TypeVar("Tree")


def _identity(leaf: object) -> Any:
    return leaf


def _with_data(log: Log[Any], data: Any) -> Log[Any]:
    if data is log.data:
        return log
    if isinstance(log, LogBundle) and data is not None:
        raise JaxLogValueError(
            "The result of pack_logs holds words, not values. Change the logs before you pack them."
        )
    if isinstance(log, PackedStates) and data is not None:
        raise JaxLogValueError(f"The logs of {log.names[0]!r} and others hold bits, which cannot be changed.")
    if isinstance(log, SummaryLog):
        # The partial state no longer describes the data, which from here on stands for its elements.
        (reducer,) = reducers_in(log.reduce)
        weight = log.weight != 0 if reducer.additive and log.weight is not None else log.weight
        return Log(data, log.reduce if reducer.repeatable else "mean", weight=weight)
    # Rebuilt through its treedef, so that a subclass keeps its type and its other fields.
    (_, *others), treedef = eqx.tree_flatten_one_level(log)
    rebuilt: Log[Any] = treedef.unflatten([data, *others])
    return rebuilt


def map_logs(fn: Callable[[Any], Any], tree: Tree, state_fn: Callable[[Any], Any] = _identity) -> Tree:
    """Replace each `Log`'s data with `fn(data)`, keeping its options, and other leaves with `state_fn(leaf)`.

    Examples:
        >>> from jaxlog_tracking import Log, map_logs
        >>> map_logs(lambda x: 100 * x, {"accuracy": Log(0.5), "lr": 0.1})["accuracy"].data
        50.0
    """

    def apply(node: object) -> Any:
        return _with_data(node, fn(node.data)) if is_log(node) else state_fn(node)

    mapped: Tree = jax.tree.map(apply, tree, is_leaf=is_log)
    return mapped


def filter_logs(tree: Tree) -> Tree:
    """The same structure with `None` for every leaf outside a `Log`."""
    return map_logs(_identity, tree, lambda _: None)


def list_of_logs(tree: PyTree, keep_none: bool = False) -> list[Any]:
    """The data of each `Log` in tree order, without those that hold `None` unless `keep_none` is set."""
    logs = filter(is_log, jax.tree.leaves(tree, is_leaf=is_log))
    return [log.data for log in logs if keep_none or log.data is not None]


def set_all_logs(tree: Tree, value: object = None) -> Tree:
    """The same tree with `value` in every `Log`. The tracker skips a `Log` that holds `None`."""
    return map_logs(lambda _: value, tree)


def prune_logs(tree: Tree) -> tuple[Tree, Tree]:
    """`(tree with None in each Log's place, the logs)`, for instance to keep logs away from an optimiser.

    Examples:
        >>> from jaxlog_tracking import Log, merge_logs, prune_logs
        >>> params, logs = prune_logs({"w": 2.0, "loss": Log(0.5)})
        >>> params
        {'loss': None, 'w': 2.0}
        >>> merge_logs(params, logs)["loss"].data
        0.5
    """
    return jax.tree.map(lambda node: None if is_log(node) else node, tree, is_leaf=is_log), filter_logs(tree)


def merge_logs(pruned: Tree, logs: Tree) -> Tree:
    """Undo `prune_logs`."""

    def choose(log: Any, other: object) -> Any:
        return other if log is None else log

    try:
        merged: Tree = jax.tree.map(choose, logs, pruned, is_leaf=lambda node: node is None or is_log(node))
    except ValueError as error:
        raise JaxLogValueError(f"merge_logs needs the two halves of one prune_logs call: {error}") from error
    return merged


def named_logs(tree: PyTree) -> dict[str, Any]:
    """A flat `{key: unreduced value}` of the `Log`s in `tree`, with the keys that the tracker would write.

    Examples:
        >>> from jaxlog_tracking import Log, named_logs
        >>> named_logs({"layers": [{"act": Log(1.0)}, {"act": Log(2.0)}]})
        {'layers/0/act': 1.0, 'layers/1/act': 2.0}
    """
    tree, leaves, _ = flatten(tree)
    claims, named = KeyClaims(), {}
    for site in survey(tree).logged:
        value = site.value(leaves)
        parts: dict[int | None, Any] = {None: value}
        if site.split is not None and not site.is_metric:
            axis = split_axis(site.key, site.split, np.shape(value))
            parts = {index: value[(slice(None),) * axis + (index,)] for index in range(value.shape[axis])}
        for index, part in parts.items():
            for reducer in reducers_in(site.reduce):
                key = column_key(site.key, site.reduce, reducer, index)
                claims.claim(key, site.path)
                named[key] = part
    return named
