"""The walk that finds a tree's values and their keys, once per structure.

A `Site` holds positions in the tree's flat list of leaves and no values, so it serves every later tree of
the same structure for the price of a plain flatten.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef, tree_flatten
from numpy.typing import ArrayLike

from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.order import UNKNOWN_TURN, Turn
from jaxlog_tracking.reducers.base import Partial
from jaxlog_tracking.reducers.merging import is_metric, partial_of_metric
from jaxlog_tracking.tree.keys import ROOT_KEY, children, join
from jaxlog_tracking.tree.libraries import child_name, holds_copy, holds_sown, is_box
from jaxlog_tracking.tree.log import (
    CollectedLog,
    Format,
    Log,
    LogBundle,
    PackedLog,
    PackedStates,
    PyTree,
    Reduce,
    SummaryLog,
    WordsOfKeys,
    as_collected_log,
    partial_in_collected_log,
    reducers_in,
)

T = TypeVar("T")

# Only ever appended to, so its length tells a cache whether it is out of date.
REGISTERED: list[tuple[type, Callable[[Any], ArrayLike]]] = []


def register_value(cls: type[T], to_array: Callable[[T], ArrayLike]) -> None:
    """Log each instance of `cls`, or of a subclass, as the one array `to_array(instance)`.

    If `cls` is a pytree of arrays, `to_array` runs inside the tracker's compiled code.

    Examples:
        >>> from typing import NamedTuple
        >>> from jaxlog_tracking import Log, named_logs, register_value
        >>> class Scaled(NamedTuple):
        ...     data: float
        ...     scale: float
        >>> register_value(Scaled, lambda x: x.data * x.scale)
        >>> named_logs({"act": Log(Scaled(3.0, 0.5))})
        {'act': 1.5}
    """
    if not isinstance(cls, type) or not callable(to_array):
        raise JaxLogTypeError(
            f"register_value takes a class and a function from an instance to an array; got {cls!r} and "
            f"{to_array!r}."
        )
    REGISTERED.append((cls, to_array))


def _converter_for(value: object) -> Callable[[Any], ArrayLike] | None:
    """The latest `to_array` registered for the nearest class of `value`."""
    converters = dict(REGISTERED)
    return next((converters[cls] for cls in type(value).__mro__ if cls in converters), None)


@dataclass(frozen=True)
class Site:
    """Where one value lies among a tree's leaves, and how it is to be logged."""

    key: str
    path: str = field(compare=False)  # as Python would spell it, for error messages
    positions: range
    reduce: Reduce = "mean"
    split: int | None = None
    weight: int | None = None
    composite: tuple[PyTreeDef, Callable[[Any], ArrayLike]] | None = None
    collected: tuple[int, Format] | None = None  # position and format of a `SummaryLog`'s bits
    part: int | None = None  # which of the names of a `PackedLog` or of `PackedStates` it has
    is_metric: bool = False  # whether its composite is an object for `reduce="merge"`
    stamp: int | None = None  # position of a counter that changes whenever a `PackedLog` is refreshed
    bundled: WordsOfKeys | None = None  # where a `LogBundle` holds it, as the key at `part`
    value_key: str | None = None  # in a bundle: the key without what a split or a reducer has added
    bare: bool = True  # outside any `Log`
    turn: Turn = field(default=UNKNOWN_TURN, compare=False)
    only_dicts_above: bool = field(default=False, compare=False)
    depth: int = field(default=0, compare=False)
    sown: bool = field(default=False, compare=False)  # among Flax's intermediates

    def needs(self) -> list[int]:
        """The positions of all leaves that logging this value reads."""
        value = [self.collected[0]] if self.collected else list(self.positions)
        return value + [position for position in (self.weight, self.stamp) if position is not None]

    def moved(self, position: Mapping[int, int]) -> "Site":
        """The site with its positions renumbered, for a list of only the leaves that are logged."""
        start = position[self.needs()[0]] if self.positions else 0
        return replace(
            self,
            positions=range(start, start + (1 if self.collected else len(self.positions))),
            weight=None if self.weight is None else position[self.weight],
            stamp=None if self.stamp is None else position[self.stamp],
            collected=self.collected and (start, self.collected[1]),
            composite=None if self.collected else self.composite,
        )

    @property
    def reads_bits(self) -> bool:
        """Whether one of its reducers needs the value in its own dtype."""
        return any(reducer.reads_bits for reducer in reducers_in(self.reduce))

    def value(self, leaves: Sequence[Any]) -> Any:
        if self.bundled is not None or (self.collected and self.part is not None):
            partial = self.partial_in(leaves)
            return (
                self._bundled_field("value", leaves)
                if partial is None
                else as_collected_log(partial, None).data
            )
        if self.composite is None:
            return self._own_part(leaves[self.positions.start])
        treedef, to_array = self.composite
        return to_array(treedef.unflatten([leaves[position] for position in self.positions]))

    def weight_in(self, leaves: Sequence[Any]) -> Any:
        if self.bundled is not None:
            return self._bundled_field("weight", leaves)
        return None if self.weight is None else self._own_part(leaves[self.weight])

    def stamp_in(self, leaves: Sequence[Any]) -> Any:
        if self.bundled is not None:
            return self.bundled.read(leaves[self.positions.start]).get("stamp")
        return None if self.stamp is None else leaves[self.stamp]

    def _bundled_field(self, name: str, leaves: Sequence[Any]) -> Any:
        return self.bundled and self._own_part(self.bundled.read(leaves[self.positions.start]).get(name))

    def partial_in(self, leaves: Sequence[Any], kept_axes: int = 0) -> Partial | None:
        """The state of the values, if they are reduced already, as by `collect`.

        `kept_axes` leading axes are known to come from the caller's `vmap`, and not to be a metric object's own.
        """
        if self.bundled is not None and not self.bundled.raw:
            words = jnp.asarray(leaves[self.positions.start])
            fields = {name: x for name, x in self.bundled.read(words).items() if name != "stamp"}
            own = (slice(None),) * (fields["peak"].ndim - 1) + (
                slice(None) if self.part is None else self.part,
            )
            return Partial(fields, *reducers_in(self.reduce)).map(lambda x: x[own])
        if self.is_metric:
            return partial_of_metric(
                self.key, self.value(leaves), self.weight_in(leaves), self.split, kept_axes
            )
        if self.collected is None:
            return None
        (position, format), (reducer,) = self.collected, reducers_in(self.reduce)
        bits = leaves[position] if self.part is None else leaves[position][..., self.part, :]
        return partial_in_collected_log(self.key, reducer, bits, self.weight_in(leaves), format)

    def _own_part(self, leaf: Any) -> Any:
        return leaf if self.part is None or not getattr(leaf, "ndim", 0) else leaf[..., self.part]


@dataclass
class Survey:
    """The sites that a walk has found."""

    logged: list[Site] = field(default_factory=list)  # the values inside a `Log`
    bare: list[Site] = field(default_factory=list)  # all others
    has_log: bool = False  # also true for a `Log(None)`


def flatten(tree: PyTree) -> tuple[Any, list[Any], PyTreeDef]:
    """`(tree, leaves, treedef)`, where dicts whose keys JAX cannot sort have been given an order."""
    try:
        return tree, *tree_flatten(tree)
    except (TypeError, ValueError):
        tree = _with_ordered_dicts(tree)
        return tree, *tree_flatten(tree)


def _with_ordered_dicts(tree: PyTree) -> Any:
    def order(node: object) -> Any:
        if type(node) is not dict:
            return node
        return OrderedDict((name, _with_ordered_dicts(child)) for name, child in node.items())

    return jax.tree.map(order, tree, is_leaf=lambda node: type(node) is dict)


def survey(tree: PyTree) -> Survey:
    """Every value in `tree` but the copies in Optax's states. `tree` comes from `flatten`."""
    walk = _Walk()
    root = Site("", "tree", range(0), only_dicts_above=True)
    if type(tree) is tuple:
        for index, element in enumerate(tree):
            walk.visit(element, replace(root, path=f"tree[{index}]"))
    else:
        walk.visit(tree, root)
    return walk.found


class _Walk:
    """Visits nodes depth first, counting leaves. `here` is the site that a value at the node would have."""

    def __init__(self) -> None:
        self.found = Survey()
        self._position = 0
        self._in_copy = False

    def visit(self, node: object, here: Site) -> None:
        if isinstance(node, Log) and self._in_copy:
            self._position += len(jax.tree.leaves(node))
        elif isinstance(node, Log):
            self._visit_log(node, here)
        elif here.reduce == "merge" and is_metric(node):
            self._add(node, replace(here, composite=(jax.tree.structure(node), _as_it_is), is_metric=True))
        elif (to_array := _converter_for(node)) is not None:
            self._add(node, replace(here, composite=(jax.tree.structure(node), to_array)))
        elif (pairs := children(node)) is None:
            self._add(node, here)
        else:
            # The last leaf in the state of `watch_optimizer` is the stamp for the logs in it.
            if getattr(type(node), "_ends_with_stamp", False) and jax.tree.leaves(pairs[-1][1]):
                here = replace(here, stamp=self._position + len(jax.tree.leaves(node)) - 1)
            for entry, child in pairs:
                below = replace(
                    here,
                    key=join(here.key, child_name(node, entry, here.sown)),
                    path=f"{here.path}{entry}",
                    only_dicts_above=here.only_dicts_above and isinstance(node, dict),
                    depth=here.depth + 1,
                    sown=here.sown or holds_sown(node, entry),
                )
                if here.bare and holds_copy(node, entry):
                    self._visit_copy(child, below)
                else:
                    self.visit(child, below)

    def _visit_copy(self, node: object, here: Site) -> None:
        """Keeps the bare values, such as a step count or a learning rate, and drops the `Log`s."""
        outer, self._in_copy = self._in_copy, True
        self.visit(node, here)
        self._in_copy = outer

    def _visit_log(self, log: Log[Any], here: Site) -> None:
        self.found.has_log = True
        spans, end = {}, self._position
        for entry, child in children(log) or ():
            spans[entry.name] = range(end, end + len(jax.tree.leaves(child)))
            end = spans[entry.name].stop
        if log.weight is not None and children(log.weight) is not None and not is_box(log.weight):
            raise JaxLogTypeError(
                f"The weight of {here.key or ROOT_KEY!r} is a {type(log.weight).__name__}. "
                "It must be one number or one array: use jnp.asarray(weight)."
            )
        weight = spans["weight"].start if spans["weight"] else None
        here = replace(here, reduce=log.reduce, split=log.split, weight=weight, bare=False)
        if isinstance(log, CollectedLog):
            here = replace(here, turn=log.turn)
        if isinstance(log, SummaryLog) and spans["bits"] and spans["data"]:
            composite = jax.tree.structure(log.data), _as_it_is
            collected = spans["bits"].start, log.format
            self._add(log.data, replace(here, composite=composite, collected=collected))
        elif isinstance(log, LogBundle):
            for group in log.contents if spans["data"] else ():
                each = replace(here, reduce=group.reduce, positions=spans["data"], bundled=group, stamp=None)
                for part, (name, suffix) in enumerate(group.keys):
                    key, path = join(here.key, name) or ROOT_KEY, f"{here.path}[{name!r}]"
                    turn = group.turns[part] if group.turns else UNKNOWN_TURN
                    self.found.logged.append(
                        replace(each, key=key + suffix, value_key=key, path=path, part=part, turn=turn)
                    )
        elif isinstance(log, PackedLog | PackedStates):
            if isinstance(log, PackedStates):
                here = replace(here, collected=(spans["data"].start, log.format))
            for part, name in enumerate(log.names if spans["data"] else ()):
                key, path = join(here.key, name), f"{here.path}[{name!r}]"
                self.found.logged.append(
                    replace(here, key=key, path=path, positions=spans["data"], part=part)
                )
        else:
            self.visit(log.data, here)
        self._position = end

    def _add(self, node: object, here: Site) -> None:
        positions = range(self._position, self._position + len(jax.tree.leaves(node)))
        sites = self.found.bare if here.bare else self.found.logged
        sites.append(replace(here, key=here.key or ROOT_KEY, positions=positions, stamp=None))
        self._position = positions.stop


def _as_it_is(data: Any) -> Any:
    return data
