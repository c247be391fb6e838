"""Logging a tree: the caches that make a call cost one plain flatten and one dispatch."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlog_tracking.buffers.choice import Choice, check_site_count, entry_of
from jaxlog_tracking.buffers.packing import pack
from jaxlog_tracking.buffers.picker import picker
from jaxlog_tracking.buffers.program import Program
from jaxlog_tracking.buffers.selection import Selection
from jaxlog_tracking.buffers.tape import devices_of, replicated_beside
from jaxlog_tracking.buffers.window import Packed, Window
from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.tree.keys import KeyClaims
from jaxlog_tracking.tree.sites import Site, flatten
from jaxlog_tracking.tree.values import REGISTERED

_CACHE_SIZE = 128


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= _CACHE_SIZE:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value


class Plan:
    """How to pack some sites whose leaves have given types."""

    def __init__(
        self, choice: Choice, example: Sequence[Any], selection: Selection, replicas: int | None, rows: int
    ) -> None:
        self._selection, self._replicas = selection, replicas
        self._program = functools.partial(Program, selection=selection, replicas=replicas, rows=rows)
        # Composites that cannot enter compiled code become arrays first, which go after the other leaves.
        self._converted = [s for s in _all_sites(choice) if s.composite and not _compiles(s, example)]
        if self._converted:
            places = {site: range(i, i + 1) for i, site in enumerate(self._converted, len(example))}
            plain = {site: replace(site, positions=at, composite=None) for site, at in places.items()}
            choice = Choice(
                tuple(plain.get(s, s) for s in choice.sites),
                choice.label and plain.get(choice.label, choice.label),
            )
            self._plain = Plans(choice, selection, replicas, rows)
            return
        self._on_host = [site for site in choice.sites if _is_host_array(site, example)]
        self._rest = Choice(tuple(s for s in choice.sites if not _is_host_array(s, example)), choice.label)
        self._programs = [self._program(self._rest.sites, choice.label, example)]
        self._by_placement: dict[Any, list[Program]] = {}
        # Beside global arrays, JAX would take one process's own arrays for the same everywhere.
        self._distributed = jax.distributed.is_initialized()

    def __call__(self, leaves: Sequence[Any], window: Window) -> list[Packed]:
        if self._converted:
            return self._plain((*leaves, *(site.value(leaves) for site in self._converted)), window)
        if self._by_placement or self._distributed:
            packed = self._pack_by_placement(leaves, window)
        else:
            try:
                packed = [self._programs[0](leaves, window)]
            except ValueError:
                if len(set(map(devices_of, leaves)) - {None}) < 2:
                    raise
                packed = self._pack_by_placement(leaves, window)
        if self._on_host:
            entries = [entry_of(site, leaves, self._replicas) for site in self._on_host]
            packed.append((None, None, None, pack(entries, None, self._selection, self._replicas)[0], ()))
        if len(packed) > 1:
            _check_no_collisions(packed)
        return packed

    def _pack_by_placement(self, leaves: Sequence[Any], window: Window) -> list[Packed]:
        """One computation cannot span arrays on different devices, so each set of devices gets its own."""
        sites, label = _all_sites(self._rest), self._rest.label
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


def _all_sites(choice: Choice) -> tuple[Site, ...]:
    return choice.sites if choice.label is None else (*choice.sites, choice.label)


def _compiles(site: Site, leaves: Sequence[Any]) -> bool:
    own = [leaves[position] for position in site.positions]
    numeric = all(isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float) for leaf in own)
    return numeric and any(isinstance(leaf, jax.Array) for leaf in own)


def _is_host_array(site: Site, leaves: Sequence[Any]) -> bool:
    own = [leaves[position] for position in site.needs()]
    on_host = not site.summary and not any(isinstance(leaf, jax.Array) for leaf in own)
    return on_host and any(isinstance(leaf, np.ndarray) for leaf in own)


def _with_weights_beside_values(sites: Sequence[Site], leaves: Sequence[Any]) -> list[Any]:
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


def _check_no_collisions(packed: Sequence[Packed]) -> None:
    claims = KeyClaims()
    for _, _, _, layout, _ in packed:
        for key, path in layout.paths.items():
            claims.claim(key, path)


class Plans:
    """A `Plan` for each combination of types that the leaves of some sites have come in."""

    def __init__(self, choice: Choice, selection: Selection, replicas: int | None, rows: int) -> None:
        self._choice = choice
        self._plan = functools.partial(Plan, choice, selection=selection, replicas=replicas, rows=rows)
        self._plans: dict[tuple[Any, ...], Callable[[Sequence[Any], Window], list[Packed]]] = {}

    def __call__(self, leaves: Sequence[Any], window: Window) -> list[Packed]:
        return self._plans.get(tuple(map(type, leaves)), self._first_call)(leaves, window)

    def _first_call(self, leaves: Sequence[Any], window: Window) -> list[Packed]:
        # One type covers NumPy arrays of every rank, so these calls never find a plan by types alone.
        leaves = [leaf[()] if type(leaf) is np.ndarray and leaf.dtype != object else leaf for leaf in leaves]
        types = tuple(leaf.dtype.name if type(leaf) is np.ndarray else type(leaf) for leaf in leaves)
        if types not in self._plans:
            for site in _all_sites(self._choice):
                if any(isinstance(leaves[position], jax.core.Tracer) for position in site.needs()):
                    raise JaxLogRuntimeError(
                        f"{site.key!r} is a tracer that has leaked out of a JAX transformation. Return the value "
                        "from the transformed function, or use record inside it."
                    )
            _remember(self._plans, types, self._plan(leaves))
        return self._plans[types](leaves, window)


class TreePacker:
    """Packs trees, and remembers what to do for each structure."""

    def __init__(
        self, choose: Callable[[Any, Sequence[Any]], Choice], selection: Selection, replicas: int | None
    ) -> None:
        self._choose, self._selection, self._replicas = choose, selection, replicas
        self._structures: dict[tuple[bool, PyTreeDef], tuple[Any, Plans]] = {}
        self._plans: dict[Choice, Plans] = {}  # shared by structures that differ only in what is not logged
        self._latest: tuple[tuple[bool, PyTreeDef] | None, Any, Any] = None, None, None
        self._registered = len(REGISTERED)

    def __call__(self, tree: Any, label: Any, window: Window, rows: int) -> list[Packed]:
        """Dispatch the packing. The window is unchanged until the caller adds the results to it."""
        tree, leaves, treedef = flatten(tree)
        structure = label is not None, treedef
        latest, pick, plans = self._latest
        if self._registered != len(REGISTERED):
            self._registered, self._structures, latest = len(REGISTERED), {}, None
        if structure != latest:
            pick, plans = self._structures.get(structure) or self._learn(structure, tree, leaves, rows)
            self._latest = structure, pick, plans
        leaves.append(label)
        packed: list[Packed] = plans(pick(leaves), window)
        for _, _, _, layout, _ in packed:
            if layout.admitted_by is not window.book:
                window.book.admit(layout)
        return packed

    def _learn(self, structure: tuple[bool, PyTreeDef], tree: Any, leaves: Sequence[Any], rows: int) -> Any:
        choice = self._choose(tree, leaves)
        check_site_count(choice.sites)
        label = choice.label and replace(choice.label, weight=None)
        if structure[0]:
            label = Site("step", "step", range(len(leaves), len(leaves) + 1))
        needed = sorted(
            {position for site in _all_sites(Choice(choice.sites, label)) for position in site.needs()}
        )
        moved = {position: index for index, position in enumerate(needed)}
        choice = Choice(tuple(site.moved(moved) for site in choice.sites), label and label.moved(moved))
        plans = self._plans.get(choice) or _remember(
            self._plans, choice, Plans(choice, self._selection, self._replicas, rows)
        )
        return _remember(self._structures, structure, (picker(needed), plans))
