"""What one step of `tracker.jit` or `tracker.scan` logs, and `tracker.write` in compiled code.

Inside a step, a write records its values under a name of its own. So it needs no callback, and its words go with
the step's, together with whether it ran. Anywhere else it is a callback.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.pack import Layout, Words, WriteLayout, pack
from jaxlog_tracking.buffers.select import (
    Marked,
    Selection,
    check_site_count,
    choose_for_write,
    find_label,
    is_step_key,
    kept,
    label_at,
    marked_values,
    shape_of,
)
from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.media import Media
from jaxlog_tracking.reducers import REDUCERS
from jaxlog_tracking.reducers.base import measure
from jaxlog_tracking.reducers.numerics import with_automatic_sharding
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tracing.primitives import current_collector, is_collecting
from jaxlog_tracking.tracing.record import WRITE_MARK, collect_marked, record
from jaxlog_tracking.tracker.channel import Address, Channel, either_way
from jaxlog_tracking.tracker.lifecycle import Lifecycle
from jaxlog_tracking.tree.keys import ROOT_KEY
from jaxlog_tracking.tree.log import PyTree, is_log
from jaxlog_tracking.tree.walk import flatten, survey

STILL_COMPILED = (
    "tracker.jit and tracker.scan compile even under jax.disable_jit, since records are found by tracing. To "
    "debug with real values, call the function itself: there, record does nothing."
)

# The keys of a write's records: its number, its replica, whether it has bare values, and which of its parts it is.
_WRITE_KEY = re.compile(WRITE_MARK + r"([0-9]+) ([0-9]*) ([01]) (values|step|tracker)>/?(.*)", re.DOTALL)
_write_numbers = itertools.count()


class _Step(NamedTuple):
    call: str | None  # `None` if it does not advance the count
    tracker_number: int | None  # `None` if that is traced


# Part of the key of JAX's caches, since a function that writes is traced differently inside a step.
_STEP = jax.make_user_context(default_value=None)


def step_of(call: str | None, address: Address) -> AbstractContextManager[Any]:
    """The block in which a step is traced."""
    number = address.number if isinstance(address.number, int) else None
    return _STEP(_Step(call, number))  # type: ignore[no-any-return]


def outer_step(address: Address) -> str | None:
    """The call whose step is being traced, unless that is known to be another tracker's."""
    step: _Step | None = _STEP.value
    if step is None or (address.lifecycle is not None and step.tracker_number not in (None, address.number)):
        return None
    return step.call


@dataclass
class StepValues:
    """What one trace of a compiled step logs: its `record` calls, and the `Log` nodes that it returns."""

    selection: Selection
    step_key: str | None

    def __post_init__(self) -> None:
        self.values: list[Marked] = []
        self.label: Marked | None = None
        self._written: list[Marked] = []
        self._write_selection = replace(self.selection, prefix="")  # A write is no part of a phase.
        self.has_records = False
        self.found_any = False  # also counts what the selection leaves out

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], replicas: Replicas
    ) -> Any:
        """`fn`'s result, after taking its records."""
        result, records = collect_marked(fn, tuple(args), kwargs, self._wanted, replicas)
        self.has_records = bool(records)
        self._written = [marked for marked in records if _WRITE_KEY.search(marked.key)]
        records = [marked for marked in records if not _WRITE_KEY.search(marked.key)]
        self.values += records
        self.label = next(
            (marked for marked in records if is_step_key(marked.key, self.step_key, self.selection)), None
        )
        return result

    def _wanted(self, key: str) -> bool:
        self.found_any = True
        selection = self.selection
        if written := _WRITE_KEY.search(key):
            if written[4] != "values":
                return True
            key, selection = written[5] or ROOT_KEY, self._write_selection
        may_be_kept = selection.keeps(key) or selection.may_keep(key, "mean", split=0)
        return may_be_kept or is_step_key(key, self.step_key, selection)

    def add_logs(self, tree: PyTree, only_new: bool = False) -> None:
        """Take the tree's `Log` nodes; with `only_new`, those whose keys the step does not have yet."""
        tree, leaves, _ = flatten(tree)
        found = survey(tree)
        sites = kept(found.logged, self.selection)
        if only_new:
            taken = {site.key for marked in self.values for site in marked.parts or (marked,)}
            sites = tuple(site for site in sites if site.key not in taken)
        check_site_count(sites)
        self.values += marked_values(sites, leaves)
        self.found_any |= found.has_log
        self.label = self.label or label_at(find_label(found, self.step_key, self.selection), leaves)

    def pack(self, replicas: Replicas) -> Words:
        words = pack(self.values, self.label, self.selection, replicas, fused=True)
        return _with_writes(words, self._written, self._write_selection, replicas) if self._written else words


def nothing_to_log(call: str, fn: object) -> str:
    return (
        f"{call} found nothing to log in {getattr(fn, '__name__', type(fn).__name__)}. Call record(name, value) "
        "inside it, or return values wrapped in Log."
    )


def write_in_compiled_code(address: Address, tree: PyTree, step: object, replica: int | None) -> None:
    settings = address.settings
    tree, leaves, _ = flatten(tree)
    if medium := next((leaf for leaf in leaves if isinstance(leaf, Media)), None):
        raise JaxLogTypeError(
            f"tracker.write got a {type(medium).__name__} in compiled code, where it takes only numbers. Return the "
            "array, and write it from the Python loop."
        )
    sites = choose_for_write(tree, settings.selection).sites
    if not settings.aggregates or not sites:
        return
    if _STEP.value is not None:
        if is_collecting():
            _record_write(address, tree, step, replica)
        return

    def pack_write(replicas: Replicas) -> Words:
        replicas = replicas if replica is None else NO_REPLICAS
        label = None if step is None else Marked("step", "step", step, shared=True)
        return pack(marked_values(sites, leaves, replicas), label, settings.selection, replicas, fused=True)

    def receive(lifecycle: Lifecycle, layout: Layout, words: np.ndarray) -> bool:
        # After a loop was cut short, all later writes would land on the step at which it was.
        if not lifecycle.has_cut_a_scan:
            lifecycle.steps.write_fetched(words[:, 0], layout, replica)
            lifecycle.scanned_rows = lifecycle.steps.rows
        return False

    outgoing = jax.lax.stop_gradient(either_way("tracker.write", pack_write, settings.replicas))
    channel = Channel("tracker.write", address, outgoing)
    channel.send(receive, jax.tree.map(lambda words: words[None], outgoing), jnp.int32(0))


def _record_write(address: Address, tree: PyTree, step: object, replica: int | None) -> None:
    tree, leaves, _ = flatten(tree)
    sites = choose_for_write(tree, address.settings.selection).sites
    bare = [site for site in sites if site.bare]
    # In a step with replicas, a write is either under their vmap, or outside it with values that have their axes.
    replicas = current_collector().replicas
    shapes = [shape_of(leaves[site.needs()[0]])[: len(replicas)] for site in bare or sites]
    axes = replicas if replica is not None or replicas in shapes else NO_REPLICAS
    marked_values(
        bare, leaves, axes if replica is None else NO_REPLICAS
    )  # It refuses an array outside a `Log`.

    def for_each_replica(x: Any) -> Any:
        lacks_axes = replica is not None or not shape_of(x)
        return jnp.broadcast_to(x, (*axes, *shape_of(x))) if axes and lacks_axes and not is_log(x) else x

    def is_left_alone(node: object) -> bool:
        return replica is None and is_log(node)

    name = f"{WRITE_MARK}{next(_write_numbers)} {'' if replica is None else replica} {int(bool(bare))} {{}}>".format
    for root in tree if type(tree) is tuple else (tree,):
        record(name("values"), jax.tree.map(for_each_replica, root, is_leaf=is_left_alone), "last")
    record(name("tracker"), for_each_replica(jnp.int32(address.number)), "max")
    if step is not None:
        record(name("step"), for_each_replica(step), "max")


def _with_writes(words: Words, records: Sequence[Marked], selection: Selection, replicas: Replicas) -> Words:
    """The step's words, followed by those of each write."""
    writes: dict[tuple[int, str, str], dict[str, list[Marked]]] = defaultdict(lambda: defaultdict(list))
    for marked in records:
        number, replica, has_bare_values, part, key = _WRITE_KEY.findall(marked.key)[0]
        named = replace(marked, key=key or (ROOT_KEY if part == "values" else part), path="tracker.write")
        writes[int(number), replica, has_bare_values][part].append(named)
    layout, arrays = words.layout, [] if words.array is None else [words.array]
    for (_, replica, has_bare_values), parts in sorted(writes.items()):
        own = pack(parts["values"], next(iter(parts["step"]), None), selection, replicas, fused=True)
        if own.array is not None:
            start, end = layout.width, layout.width + own.layout.width
            place = slice(start, end), slice(end, end + 2), int(replica) if replica else None
            layout.writes.append(WriteLayout(own.layout, *place, has_bare_values == "1"))
            layout.width = end + 2
            arrays += [
                own.array,
                with_automatic_sharding(functools.partial(_stamp, replicas), parts["tracker"][0].value),
            ]
    return Words(layout, jnp.concatenate(arrays, -1) if arrays else None)


def _stamp(replicas: Replicas, recorded: Any) -> jax.Array:
    """From the record of the tracker's number: how often the write ran, and that number."""
    partial = (
        recorded["max"]
        if isinstance(recorded, dict)
        else measure(recorded, REDUCERS["max"], keep=tuple(range(len(replicas))))
    )
    stamp = jnp.stack([partial.weight, jnp.where(partial.counted, partial.fields["max"], 0)], -1)
    return stamp.astype(np.uint32).reshape((-1, 2) if replicas else 2)
