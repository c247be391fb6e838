"""Gathers what one step of `tracker.jit` or `tracker.scan` logs, and implements `tracker.write` in compiled code.

All of this runs while JAX traces. `TracedStep` runs the user's step under a collector, adds the `Log` nodes that it
returns, and packs everything into the step's words.

`write_in_compiled_code` has two ways. Inside such a step, it records its values, each with a `WritePart` that keeps
it apart from the step's own. Their words are appended to the step's, with a *receipt* that tells the host whether
the write ran, so no callback is needed, unless it has `step=` and is in a loop: see `repeated_writes`.
In any other compiled code, it sends its words in a host callback.
"""

import contextlib
import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.pack import Layout, Words, WriteLayout, pack
from jaxlog_tracking.buffers.replica_axes import with_replica_axes
from jaxlog_tracking.buffers.select import (
    Marked,
    Selection,
    Write,
    WritePart,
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
from jaxlog_tracking.reducers.base import Partial, collapse, measure
from jaxlog_tracking.reducers.numerics import with_automatic_sharding
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.tracing.activations import join_finished
from jaxlog_tracking.tracing.flow import Traced
from jaxlog_tracking.tracing.hooks import stable_scans
from jaxlog_tracking.tracing.primitives import Collector, Recorded, current_collector, is_collecting
from jaxlog_tracking.tracing.record import collect_marked, marked_of_writes, record_logs
from jaxlog_tracking.tracker.channel import Address, Channel, either_way, has_cpu_backend
from jaxlog_tracking.tracker.lifecycle import BY_NUMBER, Lifecycle
from jaxlog_tracking.tracker.repeated_writes import KeptRuns, LabelledLayout
from jaxlog_tracking.tracker.stale import StaleLogs
from jaxlog_tracking.tree.log import Log, PyTree
from jaxlog_tracking.tree.walk import flatten, survey

STILL_COMPILED = (
    "tracker.jit and tracker.scan compile even under jax.disable_jit, since records are found by tracing. To "
    "debug with real values, call the function itself: there, record does nothing."
)

_WRITE = "tracker.write"
_write_numbers = itertools.count()


class _Step(NamedTuple):
    """The compiled step that is being traced."""

    call: str | None  # such as "tracker.jit"; `None` if the step does not advance the count
    tracker_number: int | None  # `None` if the tracker is an argument, so its number is traced


# JAX includes this in the keys of its caches, since a function that writes is traced differently inside a step.
_STEP = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def step_of(call: str | None, address: Address) -> Iterator[None]:
    """A context manager to trace a step in, so that a `tracker.write` inside it knows where it is."""
    number = address.number if isinstance(address.number, int) else None
    with _STEP(_Step(call, number)), stable_scans():
        yield


def outer_step(address: Address) -> str | None:
    """The name of the call whose step is being traced; `None` if there is none, or it is another tracker's."""
    step: _Step | None = _STEP.value
    if step is None or (address.lifecycle is not None and step.tracker_number not in (None, address.number)):
        return None
    return step.call


@dataclass
class TracedStep:
    """What one trace of a compiled step logs: its `record` calls, and the `Log` nodes that it returns."""

    selection: Selection
    step_key: str | None

    def __post_init__(self) -> None:
        self.values: list[Marked] = []
        self.label: Marked | None = None
        self._written: list[Marked] = []
        self._write_selection = replace(self.selection, prefix="")  # A write is no part of a phase.
        self._stale: StaleLogs | None = None
        self.has_records = False
        self.found_any = False  # whether the step logs anything, even if the selection leaves it all out

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], replicas: Replicas
    ) -> Any:
        """Call `fn` under a collector, keep what it records, and return its result."""
        traced: list[Traced] = []
        result, records = collect_marked(
            fn, tuple(args), kwargs, self._wanted, self._wanted_in_write, Collector(replicas), traced.append
        )
        lifecycle = BY_NUMBER.get(_STEP.value.tracker_number)
        self._stale = StaleLogs(lifecycle, traced[0], (*args, *kwargs.values()))
        self.has_records = bool(records)
        self.found_any |= self.has_records
        self._written = [marked for marked in records if marked.part_of]
        records = [marked for marked in records if not marked.part_of]
        self.values += join_finished(records, self.selection)
        self.label = next(
            (marked for marked in records if is_step_key(marked.key, self.step_key, self.selection)), None
        )
        return result

    def _wanted(self, key: str) -> bool:
        self.found_any = True
        return self._may_need(key, self.selection)

    def _wanted_in_write(self, key: str) -> bool:
        return self._may_need(key, self._write_selection)

    def _may_need(self, key: str, selection: Selection) -> bool:
        """Whether a recorded key may end up in a row, or label one. Its reducer and split are not known here."""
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
        if self._stale is not None:
            self._stale.check(sites, leaves)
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
    """While tracing: `tracker.write(tree, step=step, replica=replica)`."""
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
        return lifecycle.loops.receive_write(layout, words[:, 0], replica)

    outgoing = jax.lax.stop_gradient(either_way(_WRITE, pack_write, settings.replicas))
    channel = Channel(_WRITE, address, outgoing)
    channel.send(receive, jax.tree.map(lambda words: words[None], outgoing), jnp.int32(0))


def _record_write(address: Address, tree: PyTree, step: object, replica: int | None) -> None:
    """Inside a step: record a write's values, its label and its tracker's number, for `_with_writes` to pack."""
    tree, leaves, _ = flatten(tree)
    sites = choose_for_write(tree, address.settings.selection).sites
    bare = [site for site in sites if site.bare]
    # In a step with replicas, a write is either under their vmap, or outside it with values that have their axes.
    replicas = current_collector().replicas
    shapes = [shape_of(leaves[site.needs()[0]])[: len(replicas)] for site in bare or sites]
    axes = replicas if replica is not None or replicas in shapes else NO_REPLICAS
    # Called only for its check, which refuses an array outside a `Log`.
    marked_values(bare, leaves, axes if replica is None else NO_REPLICAS)
    with_axes = functools.partial(with_replica_axes, replicas=axes, arrays_too=replica is not None)
    write = _Write(next(_write_numbers), replica, bool(bare))
    sender = (
        None
        if step is None
        else _RunSender(address.settings.selection, address.settings.distributed, write.kept)
    )
    for root in tree if type(tree) is tuple else (tree,):
        record_logs(Log(with_axes(root), "last"), _WRITE, WritePart(write, "value"), sender)
    # The weight of this record tells the host how often the write ran, which may be never under a `cond`.
    notes = {"tracker": Log(with_axes(jnp.int32(address.number)), "max")}
    if step is not None:
        record_logs({"step": Log(with_axes(step), "max")}, _WRITE, WritePart(write, "label"), sender)
        notes["lowest label"] = Log(with_axes(step), "min")
    record_logs(notes, _WRITE, WritePart(write, "tracker"), sender)


class _Write(Write):
    @functools.cached_property
    def kept(self) -> KeptRuns:
        return KeptRuns()


@dataclass(frozen=True, eq=False)
class _RunSender:
    """For a write with `step=`: in a loop, sends each iteration's values to the host, and records their ticket."""

    selection: Selection
    is_distributed: bool
    kept: KeptRuns

    def __call__(self, records: Sequence[Recorded]) -> list[Recorded]:
        # A callback would run on each shard, or reach only one of the processes.
        if jax.sharding.get_abstract_mesh().manual_axes or self.is_distributed or not has_cpu_backend():
            return []
        # The step raises a record's problem, unless its key is excluded.
        return with_automatic_sharding(self._send, [record for record in records if not record.spec.problem])

    def _send(self, records: list[Recorded]) -> list[Recorded]:
        axes = min(record.kept for record in records)
        words, times, *labels = functools.reduce(
            lambda fn, _: jax.vmap(fn), range(axes), functools.partial(self._pack, axes)
        )(records)
        if words.array is None:
            return []

        def send() -> Any:
            keep, like = (
                functools.partial(self.kept.keep, words.layout),
                jax.ShapeDtypeStruct(times.shape, np.int32),
            )
            return jax.pure_callback(keep, like, words.array, times, *labels, vmap_method="broadcast_all")

        ticket = jax.lax.cond(times.any(), send, lambda: jnp.zeros(times.shape, np.int32))
        spec = next(
            record.spec for record in records if record.spec.part_of and record.spec.part_of.role == "tracker"
        )
        return [
            Recorded(
                replace(spec, name=f"{reduce} ticket", reduce=reduce, on_iteration=None),  # type: ignore[call-arg]
                partials={reduce: measure(ticket, REDUCERS[reduce], times > 0, tuple(range(axes)))},
                kept=axes,
            )
            for reduce in ("min", "max")
        ]

    def _pack(self, axes: int, records: list[Recorded]) -> tuple[Words, jax.Array, jax.Array, jax.Array]:
        """For one lane of the first `axes` kept axes: the write's words, and the other arrays of a `Run`."""
        own = [
            replace(record.map(functools.partial(collapse, count=record.kept - axes)), kept=0).with_spec(
                replicas=NO_REPLICAS
            )
            for record in records
        ]
        parts = _WriteParts(marked_of_writes(own))
        words = pack(parts.values, parts.label, self.selection, fused=True)
        return (
            words,
            parts.receipt(NO_REPLICAS)[0],
            parts.extreme("step", "max", NO_REPLICAS),
            parts.is_mixed(NO_REPLICAS),
        )


class _WriteParts:
    """The marked values of one write, by their roles."""

    def __init__(self, records: Sequence[Marked]) -> None:
        self.values = [marked for marked in records if marked.part_of and marked.part_of.role == "value"]
        others = [marked for marked in records if marked.part_of and marked.part_of.role != "value"]
        self.label = next((marked for marked in others if marked.key == "step"), None)
        self._notes = {marked.key: marked.value for marked in others}

    def own_words(self, replicas: Replicas) -> tuple[jax.Array | None, jax.Array]:
        """The preface, if the write has a label, and the receipt."""

        def compute(notes: dict[str, Any]) -> tuple[jax.Array | None, jax.Array]:
            parts = copy.copy(self)
            parts._notes = notes
            return parts.preface(replicas) if self.label else None, parts.receipt(replicas)

        return with_automatic_sharding(compute, self._notes)

    def _partial(self, name: str, reduce: str, replicas: Replicas) -> Partial:
        recorded = self._notes[name]
        if isinstance(recorded, dict):
            return cast(Partial, recorded[reduce])
        return measure(recorded, REDUCERS[reduce], keep=tuple(range(len(replicas))))

    def extreme(self, name: str, reduce: str, replicas: Replicas) -> jax.Array:
        """The `"min"` or `"max"` of a note for each replica, or 0 where the write did not run."""
        if name not in self._notes:
            return jnp.zeros(replicas, np.int32)
        partial = self._partial(name, reduce, replicas)
        return jnp.where(partial.counted, partial.fields[reduce], 0)

    def is_mixed(self, replicas: Replicas) -> jax.Array:
        return self.extreme("lowest label", "min", replicas) != self.extreme("step", "max", replicas)

    def receipt(self, replicas: Replicas) -> jax.Array:
        """Two words: how often the write ran in the step, and the number of its tracker."""
        times = self._partial("tracker", "max", replicas).weight
        return _as_words([times, self.extreme("tracker", "max", replicas)], replicas)

    def preface(self, replicas: Replicas) -> jax.Array:
        """The three words that a `LabelledLayout` describes."""
        tickets = [self.extreme(f"{reduce} ticket", reduce, replicas) for reduce in ("min", "max")]
        return _as_words([*tickets, self.is_mixed(replicas)], replicas)


def _as_words(numbers: Sequence[Any], replicas: Replicas) -> jax.Array:
    words = jnp.stack([number.astype(np.uint32) for number in numbers], -1)
    return words.reshape((-1, len(numbers)) if replicas else len(numbers))


def _with_writes(words: Words, records: Sequence[Marked], selection: Selection, replicas: Replicas) -> Words:
    """The step's words, followed for each write by the words of its values and by its receipt."""
    writes: dict[Write, list[Marked]] = defaultdict(list)
    for marked in records:
        assert marked.part_of is not None
        writes[marked.part_of.write].append(marked)
    layout, arrays = words.layout, [] if words.array is None else [words.array]
    for write in sorted(writes):
        parts = _WriteParts(writes[write])
        own, array = pack(parts.values, parts.label, selection, replicas, fused=True)
        if array is None:
            continue
        preface, receipt = parts.own_words(replicas)
        if preface is not None:
            own = LabelledLayout(**vars(own), kept=cast(_Write, write).kept)
            array = jnp.concatenate([preface, array], -1)
        start, end = layout.width, layout.width + array.shape[-1]
        places = slice(start, end), slice(end, end + 2)
        layout.writes.append(WriteLayout(own, *places, write.replica, write.has_bare_values))
        layout.width = end + 2
        arrays += [array, receipt]
    return Words(layout, jnp.concatenate(arrays, -1) if arrays else None)
