"""Makes logging a tree from Python cost one flatten and one call of a jitted function.

Finding and packing the values is slow, so it is done once and cached, at three levels:

- `TreePacker` caches, for each tree structure, which leaves are logged.
- `_Route` caches, for each combination of those leaves' types, which are packed on the host and which on a device.
- `_PackFunction` is the jitted function that packs the leaves on one set of devices and pushes them onto a tape.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlog_tracking.buffers.pack import Layout, Words, pack
from jaxlog_tracking.buffers.select import (
    Chosen,
    HostNumber,
    Selection,
    check_real,
    check_site_count,
    for_device,
    host_can_reduce,
    label_at,
    marked_values,
)
from jaxlog_tracking.buffers.tape import (
    Push,
    TapeWriter,
    Window,
    devices_of,
    dispatch_again,
    replicated_beside,
)
from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tree.boundary import Retrace, picker
from jaxlog_tracking.tree.keys import KeyClaims
from jaxlog_tracking.tree.log import PyTree, reducers_in
from jaxlog_tracking.tree.walk import REGISTERED, Site, flatten

_CACHE_SIZE = 128

Key = TypeVar("Key")
Item = TypeVar("Item")

_Dispatch: TypeAlias = Callable[[Sequence[Any], Window], list[Push]]
_Routes: TypeAlias = dict[tuple[object, ...], _Dispatch]  # by the types of the leaves


class _Structure(NamedTuple):
    """What is known of one treedef: how to pick the leaves that are logged, and the sites among those."""

    pick: Callable[[Sequence[Any]], Sequence[Any]]
    chosen: Chosen
    routes: _Routes


class TreePacker:
    """Pushes the values that `choose(tree, leaves)` picks from each tree onto a window's tapes."""

    def __init__(
        self,
        choose: Callable[[Any, Sequence[Any]], Chosen],
        selection: Selection,
        replicas: Replicas = NO_REPLICAS,
    ) -> None:
        self._choose, self._selection, self._replicas = choose, selection, replicas
        self._structures: dict[tuple[bool, PyTreeDef], _Structure] = {}
        # Structures that differ only in what is not logged share their routes, and so their compiled code.
        self._routes: dict[Chosen, _Routes] = {}
        self._latest: tuple[tuple[bool, PyTreeDef], _Structure] | None = None
        self._registered = len(REGISTERED)  # A later `register_value` makes the cached structures wrong.

    def __call__(self, tree: PyTree, label: object, window: Window, capacity: int) -> list[Push]:
        """Start packing the tree on the device. The window is unchanged until the caller adds the results to it.

        `label` is the step label or `None`, and `capacity` is about how many calls a new tape should hold.
        """
        tree, leaves, treedef = flatten(tree)
        key, latest = (label is not None, treedef), self._latest
        if self._registered != len(REGISTERED):
            self._registered, self._structures, latest = len(REGISTERED), {}, None
        # Comparing two treedefs is cheaper than hashing one.
        if latest is None or key != latest[0]:
            latest = self._latest = key, self._structures.get(key) or self._learn(key, tree, leaves)
        pick, chosen, routes = latest[1]
        leaves.append(label)
        pushes = self._dispatch(chosen, routes, pick(leaves), window, capacity)
        for layout, _, _, _, _ in pushes:
            if layout.admitted_by is not window.book:
                window.book.admit(layout)
        return pushes

    def _learn(self, key: tuple[bool, PyTreeDef], tree: PyTree, leaves: Sequence[object]) -> _Structure:
        """Find the sites in a structure that is new, and renumber them for a list of only the logged leaves."""
        chosen = self._choose(tree, leaves)
        check_site_count(chosen.sites)
        label = chosen.label and replace(chosen.label, weight=None, stamp=None)
        if key[0]:
            label = Site("step", "step", range(len(leaves), len(leaves) + 1))
        needed = sorted(
            {position for site in Chosen(chosen.sites, label).all_sites for position in site.needs()}
        )
        moved = {position: index for index, position in enumerate(needed)}
        chosen = Chosen(tuple(site.moved(moved) for site in chosen.sites), label and label.moved(moved))
        routes = self._routes[chosen] if chosen in self._routes else _remember(self._routes, chosen, {})
        return _remember(self._structures, key, _Structure(picker(needed), chosen, routes))

    def _dispatch(
        self, chosen: Chosen, routes: _Routes, leaves: Sequence[object], window: Window, capacity: int
    ) -> list[Push]:
        route = routes.get(tuple(map(type, leaves)))
        if route is None:
            # `np.ndarray` says nothing of rank or dtype, so NumPy arrays always come here. Those of rank 0 become
            # scalars, and the others are looked up by their dtype.
            leaves = [
                leaf[()] if type(leaf) is np.ndarray and leaf.dtype != object else leaf for leaf in leaves
            ]
            types = tuple(leaf.dtype.name if type(leaf) is np.ndarray else type(leaf) for leaf in leaves)
            route = routes.get(types) or _remember(routes, types, self._new_route(chosen, leaves, capacity))
        return route(leaves, window)

    def _new_route(self, chosen: Chosen, example: Sequence[object], capacity: int) -> _Dispatch:
        for site in chosen.all_sites:
            if any(isinstance(example[position], jax.core.Tracer) for position in site.needs()):
                raise JaxLogRuntimeError(
                    f"{site.key!r} is a tracer that has leaked out of a JAX transformation. Return the value "
                    "from the transformed function, or use record inside it."
                )
        converted = [
            site
            for site in chosen.all_sites
            if site.composite and not site.is_metric and not _compiles(site, example)
        ]
        if not converted:
            return _Route(chosen, example, self._selection, self._replicas, capacity)
        # Objects of a `register_value` class that cannot be passed to `jax.jit` are converted on each call. The
        # resulting arrays are appended to the leaves, and the sites point there.
        plain = {
            site: replace(site, positions=range(at, at + 1), composite=None)
            for at, site in enumerate(converted, len(example))
        }
        chosen = Chosen(
            tuple(plain.get(site, site) for site in chosen.sites),
            chosen.label and plain.get(chosen.label, chosen.label),
        )
        routes: _Routes = {}
        return lambda leaves, window: self._dispatch(
            chosen, routes, (*leaves, *(site.value(leaves) for site in converted)), window, capacity
        )


class _Route:
    """Packs sites whose leaves have given types: NumPy arrays on the host, and the rest with `_PackFunction`s."""

    def __init__(
        self,
        chosen: Chosen,
        example: Sequence[object],
        selection: Selection,
        replicas: Replicas,
        capacity: int,
    ) -> None:
        self._selection, self._replicas = selection, replicas
        self._program = functools.partial(
            _PackFunction, selection=selection, replicas=replicas, capacity=capacity
        )
        sites = [each for site in chosen.sites for each in _with_bits_apart(site, example)]
        self._on_host = [site for site in sites if _is_host_array(site, example)]
        self._rest = Chosen(tuple(site for site in sites if not _is_host_array(site, example)), chosen.label)
        self._programs = [self._program(self._rest.sites, chosen.label, example)]
        self._by_placement: dict[Any, list[_PackFunction]] = {}
        # With several processes, always group by device. If global arrays and a process's own went into one call,
        # JAX would not raise, but assume that the latter are equal in all processes.
        self._distributed = jax.distributed.is_initialized()

    def __call__(self, leaves: Sequence[object], window: Window) -> list[Push]:
        if self._by_placement or self._distributed:
            pushes = self._pack_by_placement(leaves, window)
        else:
            try:
                pushes = [self._programs[0](leaves, window)]
            except ValueError:
                if len(set(map(devices_of, leaves)) - {None}) < 2:
                    raise
                pushes = self._pack_by_placement(leaves, window)
        if self._on_host:
            values = marked_values(self._on_host, leaves, self._replicas)
            pushes.append(_host_push(pack(values, None, self._selection, self._replicas).layout))
        if len(pushes) > 1:
            _check_no_collisions(pushes)
        return pushes

    def _pack_by_placement(self, leaves: Sequence[object], window: Window) -> list[Push]:
        """One computation cannot span arrays on different devices, so each set of devices gets its own."""
        sites, label = self._rest.all_sites, self._rest.label
        homes = tuple(
            next(filter(None, (devices_of(leaves[at]) for at in site.needs())), None) for site in sites
        )
        if homes not in self._by_placement:
            groups: dict[Any, list[Site]] = defaultdict(list)
            for site, home in zip(self._rest.sites, homes, strict=False):
                groups[home].append(site)
            if label is not None:
                groups.setdefault(homes[-1], [])
            programs = [
                self._program(group, label if home == homes[-1] else None, leaves)
                for home, group in groups.items()
            ]
            _remember(self._by_placement, homes, programs)
        return [
            program(_with_weights_beside_values(program.sites, leaves), window)
            for program in self._by_placement[homes]
        ]


class _PackFunction:
    """Packs sites in one dispatch at most. Python and NumPy numbers stay on the host wherever they can."""

    def __init__(
        self,
        sites: Sequence[Site],
        label: Site | None,
        example: Sequence[object],
        selection: Selection,
        replicas: Replicas,
        capacity: int,
    ) -> None:
        self.sites, self.label = sites, label
        self._selection, self._replicas = selection, replicas
        # By position among the leaves: the keys of those that go to the device, and placeholders for the others.
        self._keys: dict[int, str] = {}
        self._stand_ins: dict[int, HostNumber] = {}
        for site in sites if label is None else (*sites, label):
            self._sort_leaves(site, example)
        # A Python number stands for all replicas, also if it has to go to the device.
        self._numbers = {
            site.key for site in sites if isinstance(example[site.needs()[0]], int | float | np.generic)
        }
        self._operands = picker(list(self._keys))
        self._host_values = picker(list(self._stand_ins))
        self._to_transfer = [
            (index, key)
            for index, (position, key) in enumerate(self._keys.items())
            if not isinstance(example[position], jax.Array)
        ]
        self._writer = TapeWriter(capacity)
        # `_push` is traced again if its tape proves too short. With a jit of its own, the packing is traced once.
        self._pack = jax.jit(self._pack_operands)
        self._push = jax.jit(self._pack_and_push)
        self._host_layout = None if self._keys else self._pack_operands().layout

    def _sort_leaves(self, site: Site, example: Sequence[Any]) -> None:
        """Decide for each of a site's leaves whether it goes to the device or stays on the host."""
        may_stay = not site.composite and not site.collected and host_can_reduce(site.reduce)
        for position in site.needs():
            leaf, is_weight = example[position], position == site.weight
            if site.composite is None or site.is_metric or is_weight:
                check_real(leaf, f"The weight of {site.key!r}" if is_weight else repr(site.key))
            stays = may_stay and isinstance(leaf, int | float | np.generic)
            if stays and is_weight:
                stays = not isinstance(example[site.positions.start], jax.Array | np.ndarray)
            if stays and position not in self._keys:
                self._stand_ins.setdefault(position, HostNumber(len(self._stand_ins), _dtype_of(leaf)))
            else:
                self._keys.setdefault(position, site.key)

    def _pack_operands(self, *operands: jax.Array) -> Words:
        leaves: Any = self._stand_ins | dict(zip(self._keys, operands, strict=True))
        values = marked_values(self.sites, leaves, self._replicas)
        values = [
            replace(marked, shared=True) if marked.key in self._numbers else marked for marked in values
        ]
        return pack(values, label_at(self.label, leaves), self._selection, self._replicas)

    def _pack_and_push(self, tape: jax.Array | None, *operands: jax.Array) -> tuple[jax.Array | None, Layout]:
        layout, words = self._pack(*operands)
        return self._writer.push(tape, words), layout

    def __call__(self, leaves: Sequence[object], window: Window) -> Push:
        if self._host_layout is not None:
            return _host_push(self._host_layout, self._host_values(leaves))
        operands: Sequence[Any] = self._operands(leaves)
        if self._to_transfer:
            operands = list(operands)
            for index, key in self._to_transfer:
                operands[index] = for_device(operands[index], key)
            # These transfers are the tracker's own, which the user's guard is not meant to catch.
            with jax.transfer_guard_host_to_device("allow"):
                return self._dispatch(leaves, operands, window)
        return self._dispatch(leaves, operands, window)

    def _dispatch(self, leaves: Sequence[object], operands: Sequence[Any], window: Window) -> Push:
        before = window.array_of(self._writer)
        try:
            after, layout = self._push(before, *operands)
        except Exception as error:
            self._check_not_deleted(operands)
            if not isinstance(error, Retrace | ValueError):
                raise
            before, (after, layout) = dispatch_again(
                error, lambda tape: self._push(tape, *operands), before, operands
            )
        return layout, self._host_values(leaves) if self._stand_ins else (), self._writer, before, after

    def _check_not_deleted(self, operands: Sequence[Any]) -> None:
        for operand, key in zip(operands, self._keys.values(), strict=True):
            if isinstance(operand, jax.Array) and operand.is_deleted():
                raise JaxLogRuntimeError(
                    f"{key!r} has been deleted, most likely because it was donated to a jitted function. "
                    "Log a state before you pass it to the next step."
                ) from None


def _host_push(layout: Layout, host_values: tuple[Any, ...] = ()) -> Push:
    """For values that are all on the host."""
    return layout, host_values, None, None, None


def _remember(cache: dict[Key, Item], key: Key, item: Item) -> Item:
    """Put the item in the cache and return it. A full cache drops its oldest item."""
    if len(cache) >= _CACHE_SIZE:
        cache.pop(next(iter(cache)), None)
    cache[key] = item
    return item


def _dtype_of(number: float | np.generic) -> np.dtype:
    if isinstance(number, np.generic):
        return number.dtype
    return np.dtype(next(kind for kind in (bool, int, float) if isinstance(number, kind)))


def _compiles(site: Site, leaves: Sequence[object]) -> bool:
    """Whether the leaves of a `register_value` object are all numeric, and at least one is a JAX array."""
    own = [leaves[position] for position in site.positions]
    numeric = all(isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float) for leaf in own)
    return numeric and any(isinstance(leaf, jax.Array) for leaf in own)


def _is_host_array(site: Site, leaves: Sequence[object]) -> bool:
    """Whether the site has a NumPy array and nothing on a device, so that NumPy can reduce it."""
    own = [leaves[position] for position in site.needs()]
    # Collected logs and bundles are unpacked on the device, even if a checkpoint has put them on the host.
    on_host = (
        not (site.collected or site.bundled)
        and host_can_reduce(site.reduce)
        and not any(isinstance(leaf, jax.Array) for leaf in own)
    )
    # A number would otherwise be widened to 64 bits, so one whose own bits matter is treated as an array.
    return on_host and (site.reads_bits or any(isinstance(leaf, np.ndarray) for leaf in own))


def _with_bits_apart(site: Site, leaves: Sequence[object]) -> list[Site]:
    """Two sites in place of one whose other reducers would narrow a host value before its bits are read."""
    if not site.reads_bits or host_can_reduce(site.reduce) or isinstance(leaves[site.needs()[0]], jax.Array):
        return [site]
    reducers = reducers_in(site.reduce)
    halves = (tuple(each for each in reducers if each.reads_bits == flag) for flag in (False, True))
    return [replace(site, reduce=half) for half in halves]


def _with_weights_beside_values(sites: Sequence[Site], leaves: Sequence[object]) -> list[Any]:
    """The leaves, with each weight copied to its value's devices if it lies on others."""
    leaves = list(leaves)
    for site in sites:
        value = leaves[site.needs()[0]]
        if (
            site.weight is not None
            and devices_of(value)
            and devices_of(leaves[site.weight]) not in (None, devices_of(value))
        ):
            leaves[site.weight] = jax.device_put(leaves[site.weight], replicated_beside([value]))
    return leaves


def _check_no_collisions(pushes: Sequence[Push]) -> None:
    claims = KeyClaims()
    for layout, *_ in pushes:
        for key, path in layout.paths.items():
            claims.claim(key, path)
