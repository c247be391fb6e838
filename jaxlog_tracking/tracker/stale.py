"""Warns of a `Log` in the state that compiled steps refresh only at times, so that its old value counts again.

That is so if a branch or a `jnp.where` may hand the old value on, or if one step of a tracker does and another
refreshes it. A `Log` that a step reads, such as a counter or a loss scale, is state, and is right to count in each
step. So is one that no step refreshes. `tracker.log` sees no program, and cannot tell an old value from an equal one.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal
from weakref import WeakKeyDictionary

import jax

from jaxlog_tracking.errors import listed, warn
from jaxlog_tracking.tracing.flow import Traced
from jaxlog_tracking.tracker.lifecycle import Lifecycle
from jaxlog_tracking.tree.log import PyTree, is_log, reducers_in
from jaxlog_tracking.tree.walk import Site, flatten, survey

_UNHARMED_BY_REPEATS = {"last", "min", "max", "max_abs"}

# For each tracker and key: what its steps have been seen to do.
_Uses = dict[str, set[Literal["kept", "refreshed", "read", "warned of"]]]
_USES: WeakKeyDictionary[Lifecycle, _Uses] = WeakKeyDictionary()


class StaleLogs:
    """Compares the logs that one traced step returns with those among its arguments.

    Args:
        lifecycle: The step's tracker, unless that is an argument of `jax.jit`.
    """

    def __init__(self, lifecycle: Lifecycle | None, traced: Traced, arguments: Iterable[PyTree]) -> None:
        self._notify = warn if lifecycle is None else lifecycle.notify
        self._uses: _Uses = defaultdict(set)
        if lifecycle is not None:
            self._uses = _USES.setdefault(lifecycle, self._uses)
        self._given: dict[str, list[Any]] = {}
        for argument in arguments:
            if any(map(is_log, jax.tree.leaves(argument, is_leaf=is_log))):
                tree, leaves, _ = flatten(argument)
                for site in filter(_may_go_stale, survey(tree).logged):
                    self._given.setdefault(site.key, [leaves[at] for at in site.needs()])
        self._flow = traced.follow(leaf for own in self._given.values() for leaf in own)

    def check(self, sites: Iterable[Site], leaves: Sequence[Any]) -> None:
        stale = []
        for site in sites:
            if not (given := self._given.get(site.key)):
                continue
            old, uses = set(map(id, given)), self._uses[site.key]
            sources = [self._flow.of(leaves[at]) for at in site.needs()]
            # A new weight can make an old value count for nothing, so all leaves have to be the old ones.
            if all(each & old for each in sources):
                uses.add("kept")
            if any(each - old for each in sources):
                uses.add("refreshed")
            if old & self._flow.read:
                uses.add("read")
            if uses == {"kept", "refreshed"}:
                uses.add("warned of")
                stale.append(site.key)
        if stale:
            self._notify(
                f"Some steps hand on the old value of {listed(stale)}, which then counts again. In those steps, give "
                "the Log weight=0 or empty it with set_all_logs, or use record in its place. If the value is meant "
                "to stand, use reduce='last'."
            )


def _may_go_stale(site: Site) -> bool:
    """Packed logs, such as those of `watch_optimizer`, have stamps to tell old values by."""
    return site.part is None and any(
        each.name not in _UNHARMED_BY_REPEATS for each in reducers_in(site.reduce)
    )
