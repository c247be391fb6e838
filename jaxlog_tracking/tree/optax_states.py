"""What an Optax state, before and after an update, says about that update."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxlog_tracking.errors import import_extra
from jaxlog_tracking.tree.keys import entry_name, join
from jaxlog_tracking.tree.statistics import Measured


def _states_in(tree: Any, kinds: tuple[type, ...], label: str = "") -> Iterator[tuple[str, Any]]:
    """Each state of these kinds below `tree`, with the labels that `partition` or `named_chain` gave it."""

    def is_wanted(node: Any) -> bool:
        return node is not tree and isinstance(node, kinds)

    for path, node in jax.tree.leaves_with_path(tree, is_wanted):
        if is_wanted(node):
            labels = join(
                label, *(entry_name(entry) for entry in path if isinstance(entry, jax.tree_util.DictKey))
            )
            yield labels, node
            yield from _states_in(node, kinds, labels)


def _changes(before: Any, after: Any, *kinds: type) -> Iterator[tuple[str, Any, Any]]:
    for (label, old), (_, new) in zip(_states_in([before], kinds), _states_in([after], kinds), strict=True):
        yield label, old, new


def hyperparameters(before: Any, after: Any) -> dict[str, Measured]:
    """The injected hyperparameters, weighted by whether the update applied them."""
    optax = import_extra("optax", "optax")
    kinds = optax.InjectStatefulHyperparamsState, optax.InjectHyperparamsState
    found = [
        # Wrappers such as MultiSteps put the old state back when they do not apply an update.
        (join(label, name), Measured(jnp.mean(value), jnp.asarray(new.count != old.count)))
        for label, old, new in _changes(before, after, *kinds)
        for name, value in sorted(new.hyperparams.items())
    ]
    totals, seen = Counter(key for key, _ in found), Counter[str]()
    named = {}
    for key, measured in found:
        named[key if totals[key] == 1 else join(key, str(seen[key]))] = measured
        seen[key] += 1
    return named


def is_accumulating(before: Any, after: Any) -> jax.Array:
    """Whether a `MultiSteps` has only added the gradients to its sum."""
    states = _changes(before, after, import_extra("optax", "optax").MultiStepsState)
    return jnp.array([new.gradient_step == old.gradient_step for _, old, new in states], bool).any()


def trained_part(params: Any) -> Any:
    """Lookahead keeps two models, and takes the gradients of one."""
    return params.fast if isinstance(params, import_extra("optax", "optax").LookaheadParams) else params
