"""Compiled writes that run more than once: a row for each `step=`, and a warning where rows replace each other.

A step's words have one place for each write, however often it runs, since a `while_loop` has no known length. So a
write that has `step=` and is in a loop also hands each *run* to the host, in a callback. The host keeps it in
`KeptRuns`, and answers with a rising number, its *ticket*. The step's words hold the lowest and the highest ticket, by
which `tapes_of` finds the runs of that step. To JAX the callback is a pure function, so it works under any transform.

Where the kept runs do not add up to what the step has counted, as in `shard_map`, they make one row, with a warning.
"""

import functools
import itertools
import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxlog_tracking.buffers.fold import CompiledWrite
from jaxlog_tracking.buffers.pack import Layout
from jaxlog_tracking.buffers.tape import Call, Tape
from jaxlog_tracking.errors import Once, listed
from jaxlog_tracking.replicas import Replicas
from jaxlog_tracking.rows import COUNT_KEY

_MOST_REMEMBERED_ROWS = 10_000
_MOST_UNCLAIMED_RUNS = 100_000

Source: TypeAlias = Literal["window", "write", "compiled write"]  # what has made a row
_CLASHES: dict[Source, tuple[Source, ...]] = {
    "window": ("write", "compiled write"),
    "write": ("window",),
    "compiled write": ("window", "compiled write"),
}


class Run(NamedTuple):
    """What a write gave in one iteration. Each array begins with an axis for each `vmap` around the write."""

    layout: Layout
    words: np.ndarray
    times: np.ndarray  # how often the write ran, which is 0 in a branch that was not taken
    label: np.ndarray
    is_mixed: np.ndarray  # whether it ran with several labels

    def lanes(self, replicas: Replicas) -> list["Run"]:
        """A run with the one axis of replicas for each lane of any other `vmap`; none if the axes do not fit."""
        shape, arrays = self.times.shape, list(self[1:])
        if not shape:
            shape, arrays = replicas, [np.broadcast_to(x, (*replicas, *np.shape(x))) for x in arrays]
        if shape[: len(replicas)] != replicas:
            return []
        arrays = [np.reshape(x, (replicas.size, -1, *np.shape(x)[len(shape) :])) for x in arrays]
        return [Run(self.layout, *lane) for lane in zip(*(x.swapaxes(0, 1) for x in arrays), strict=True)]


class KeptRuns:
    """The runs of one write whose steps have not been folded yet. It lives as long as the compiled program."""

    def __init__(self) -> None:
        self._runs: OrderedDict[int, Run] = OrderedDict()
        self._tickets, self._lock = itertools.count(1), threading.Lock()

    def keep(self, layout: Layout, *arrays: Any) -> np.ndarray:
        """In a callback: keep a run, and return its ticket for each lane. A loop reuses its arrays, hence the copy."""
        run = Run(layout, *map(np.array, arrays))
        with self._lock:
            ticket = next(self._tickets)
            if run.times.any():
                self._runs[ticket] = run
        return np.full(run.times.shape, ticket, np.int32)

    def take(self, first: int, last: int) -> dict[int, Run]:
        """The runs with these tickets.

        No step claims a run in a branch that `vmap` computed although no replica took it. But an earlier run may also
        belong to a phase or a tracker that is folded later, so earlier ones are dropped only once there are many.
        """
        with self._lock:
            taken = {at: self._runs.pop(at) for at in range(first, last + 1) if at in self._runs}
            while len(self._runs) > _MOST_UNCLAIMED_RUNS and next(iter(self._runs)) < first:
                self._runs.popitem(last=False)
            return taken


@dataclass(eq=False)
class LabelledLayout(Layout):
    """The layout of a write with `step=` inside a step. Three more words come before those that it describes.

    They are the lowest and the highest ticket, or 0, and whether the write ran with several labels.
    """

    kept: KeptRuns = field(default_factory=KeptRuns)


def tapes_of(write: CompiledWrite, replicas: Replicas, once: Once) -> Iterator[tuple[int | None, Tape]]:
    """A tape for each row of a write inside a step, with the one replica that it is for, or `None` for all."""
    place, layout = write.place, write.place.layout
    nothing = np.zeros(replicas.size, int)
    runs = [Run(layout, write.words[:, -layout.width :], write.times, nothing, nothing)]
    if isinstance(layout, LabelledLayout):
        runs = _kept_runs(write, layout.kept, replicas) or [runs[0]._replace(is_mixed=write.words[:, 2])]
    # Each row's runs, and the replicas that have such a row.
    rows: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for replica in range(replicas.size) if place.replica is None else [place.replica]:
        by_label: dict[int, list[int]] = defaultdict(list)
        for index, run in enumerate(runs):
            if run.times[replica]:
                by_label[int(run.label[replica])].append(index)
        for indices in by_label.values():
            rows[tuple(indices)].append(replica)
    for row, having in sorted(rows.items()):
        own = [runs[index] for index in row]
        if any(run.is_mixed[having].any() for run in own):
            once(
                f"A write of {listed(layout.order)} ran several times in one step with different values of step=, "
                "and they share one row, at the highest. Each gets its own row only from a lax.scan, fori_loop or "
                "while_loop that is outside shard_map, in a job of one process with JAX's CPU backend."
            )
        elif place.has_bare_values and sum(int(run.times[having].max()) for run in own) > 1:
            once(
                f"A write of {listed(layout.order)} ran several times in one step, in a loop or under vmap, so its "
                "row has their mean. Give each iteration its own step=, or wrap the values in Log to choose how "
                "they are combined."
            )
        words = np.concatenate([run.words for run in own], -1)
        calls: list[Call] = [(run.layout, write.step, serial, ()) for serial, run in enumerate(own, 1)]
        if len(having) == replicas.size:
            yield None, Tape(None, words, calls=calls)
        else:
            yield from ((replica, Tape(None, words[replica], calls=calls)) for replica in having)


def _kept_runs(write: CompiledWrite, kept: KeptRuns, replicas: Replicas) -> list[Run]:
    """The runs of the write in its step, if all of them reached the host."""
    first, last = write.words[:, :2].T
    if not last.any():
        return []
    runs = [
        # Under `vmap`, the callback also sees a replica whose `cond` around the loop was false.
        lane._replace(times=lane.times * ((first <= ticket) & (ticket <= last)))
        for ticket, run in kept.take(int(first[last > 0].min()), int(last.max())).items()
        for lane in run.lanes(replicas)
    ]
    return runs if np.array_equal(sum(run.times for run in runs), write.times) else []


class Replacements:
    """Warns when a write and a window replace each other's value, and when a compiled write replaces another's.

    A write from Python may correct an earlier one, but in a compiled loop that is seldom meant. To bound its memory,
    this remembers the first rows and the latest one. A loop that starts again meets the first.

    Args:
        ignored: The `step_key` and the keys of `derive`, which may be in rows of any kind.
    """

    def __init__(self, once: Once, replicas: Replicas, ignored: Iterable[str | None]) -> None:
        self._once, self._ignored = once, {COUNT_KEY, *ignored}
        self._most_rows = max(_MOST_REMEMBERED_ROWS // replicas.size, 100)
        # By source and replica, and then by step. Rows with the same keys share one set.
        self._keys: dict[tuple[Source, int], dict[int, frozenset[str]]] = defaultdict(dict)
        self._latest: dict[tuple[Source, int], tuple[int, Mapping[str, object]]] = {}  # a step and its values
        self._shared = functools.lru_cache(lambda keys: keys)

    def see(
        self,
        source: Source,
        steps: Sequence[int],
        values: Sequence[Mapping[str, object]],
        but: Iterable[str] = (),
    ) -> None:
        """Take note of a row, `but` for some keys. `values` has an item for each replica, and `steps` that or one."""
        for replica, own in enumerate(values):
            step, rows = steps[replica % len(steps)], self._keys[source, replica]
            keys = frozenset(own).difference(self._ignored, but)
            for other in _CLASHES[source]:
                repeated = keys.intersection(self._keys[other, replica].get(step, ()))
                if repeated and other != source and (latest := self._latest[other, replica])[0] == step:
                    # Both often have a number such as the epoch, and then nothing is lost.
                    repeated -= {key for key in repeated if _agree(own[key], latest[1].get(key))}
                if repeated:
                    self._warn(sorted(repeated), step, source == other)
            self._latest[source, replica] = step, own
            if step not in rows and len(rows) >= self._most_rows:
                rows.popitem()
            rows[step] = self._shared(keys.union(rows.get(step, ())))

    def _warn(self, keys: Sequence[str], step: int, both_are_compiled: bool) -> None:
        self._once(
            f"Compiled code wrote {listed(keys)} more than once at step {step}, and only the last value is kept. "
            "Give each write its own step=, such as the loop's counter."
            if both_are_compiled
            else f"At step {step}, both a window and tracker.write have {listed(keys)}, and only the later value "
            "is kept. Write under another key.",
            topic=(Replacements, both_are_compiled, *keys),
        )


def _agree(one: object, other: object) -> bool:
    """Whether both are the same number, up to the rounding of float32."""
    return (
        isinstance(one, int | float)
        and isinstance(other, int | float)
        and math.isclose(one, other, rel_tol=2e-7)
    )
