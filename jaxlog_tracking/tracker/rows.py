"""From totals to a saved row. Every row is made here, whether it ends a window, a phase or a write.

A `Draft` holds what differs between those, and `RowMaker.make` takes each draft through the same steps. It runs on
the worker thread, in the order of the user's calls.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlog_tracking.buffers.fold import Totals
from jaxlog_tracking.buffers.select import Selection
from jaxlog_tracking.errors import Once
from jaxlog_tracking.media import Media
from jaxlog_tracking.replicas import Replicas
from jaxlog_tracking.rows import COUNT_KEY, SPEED_KEY, Row, Value
from jaxlog_tracking.runs.format import PER_SECOND
from jaxlog_tracking.tracker.alarm import NonFiniteAlarm
from jaxlog_tracking.tracker.derived import derived
from jaxlog_tracking.tracker.destinations import Destinations
from jaxlog_tracking.tracker.keys import RowKeys, Values, keeps_own_key
from jaxlog_tracking.tracker.options import Options


class RowRequest(NamedTuple):
    """How things stood on the calling thread when a row was asked for.

    Attributes:
        number: Rows are numbered in the order in which they are asked for.
        steps_so_far: The count of steps.
        asked: The time, by `time.perf_counter`.
        fence: An array that is ready once the device has done all that it had been given by then. A tape serves as
            well, so it is needed only if the last call put nothing on one.
        is_from_worker: Whether a function from `derive` asked for it. Deriving from that row might never end.
    """

    number: int
    steps_so_far: int
    asked: float
    fence: jax.Array | None = None
    is_from_worker: bool = False


@dataclass(kw_only=True)
class Draft:
    """All that a row is made from.

    Attributes:
        selection: The tracker's own, with the prefix of the phase if the row is one's.
        seconds: How long the row's values took to come, by which rates are divided.
        ended: When the last of them was computed, by `time.perf_counter`.
        steps: For a window, the number of its steps. It is `None` for any other row.
        is_mid_step: Whether a flush ended the window while a step was in progress.
        own_labels: Each replica's label, if the row was given one that is not the run's.
        timings: The keys of `timer` and of `monitor=True`.
        only: The replicas that get a row, if not all do.
        counted: By replica and key, how much of these totals has been added to the running totals. Making the row
            fills it in. A row that replaces an earlier one starts with that row's, so that nothing is added twice.
    """

    totals: Totals
    request: RowRequest
    selection: Selection
    seconds: float
    ended: float
    steps: int | None = None
    is_mid_step: bool = False
    own_labels: list[int] | None = None
    media: Mapping[str, Media] = field(default_factory=dict)
    timings: Mapping[str, float] = field(default_factory=dict)
    only: Sequence[int] | None = None
    counted: dict[tuple[int, str], Any] = field(default_factory=dict)


class RowMaker:
    """Makes rows from drafts, and remembers what one row passes on to the next.

    Attributes:
        latest: The newest value of each key. It is replaced whole, so other threads can read it without a lock.
        labels: What rows show in place of the count.
        keys: Names and checks the keys.
    """

    def __init__(
        self, options: Options, destinations: Destinations, alarm: NonFiniteAlarm, once: Once
    ) -> None:
        self.latest: dict[str, Any] = {}
        self.labels = Labels(options.step_key, once)
        self._options, self._destinations, self._alarm, self._once = options, destinations, alarm, once
        self.keys = RowKeys(once)
        self._described: dict[str, set[str]] = defaultdict(set)  # the keys that run.json has, by their prefix
        self._described_timings: set[str] = set()
        self._orders: set[tuple[str, tuple[str, ...]]] = set()

    def make(self, draft: Draft) -> Values:
        """Make the row and hand it on. Returns its values, under their keys without a phase's prefix."""
        values = self._finish(draft)
        self._carry_totals(draft, values)
        timed = self._add_timings(draft, values)
        if self._options.derive and not draft.request.is_from_worker:
            self._derive(draft, values)
        if draft.steps and draft.selection.excludes(SPEED_KEY):  # Only now, since `derive` may read it.
            for own in values:
                del own[SPEED_KEY]
        for key, problem in sorted(draft.totals.problems.items()):
            self._once(problem, topic=key)
        named = self.keys.in_row(values, draft.selection)
        if draft.steps is not None or any(named):
            self._save(draft, named, self._new_reducers(draft, timed))
        if draft.totals.first_nonfinite:
            self._sound_alarm(draft)
        return values

    def note_order(self, order: tuple[str, ...], selection: Selection) -> None:
        """Take the keys of a call in the order in which it computed them, for the run folder."""
        if (selection.prefix, order) not in self._orders:
            self._orders.add((selection.prefix, order))
            self._destinations.note_order(list(map(selection.with_prefix, order)))

    def _finish(self, draft: Draft) -> Values:
        """Each key's value, for every replica of the run. One that gets no row has no values."""
        values = [
            own | self.keys.of_parts(parts, own, draft.totals.layouts, draft.selection) if parts else own
            for own, parts in draft.totals.finish(draft.seconds)
        ]
        for own in values:
            own.update(draft.media)
            if draft.steps:
                own[SPEED_KEY] = draft.steps / draft.seconds
        if draft.only is None:
            return values
        if not draft.totals.replicas:  # The values of a write for one replica have no axis of replicas.
            values *= self._options.replicas.size
        return [own if at in draft.only else {} for at, own in enumerate(values)]

    def _add_timings(self, draft: Draft, values: Values) -> list[str]:
        """Returns the keys that were added. `include` does not apply to them, and a logged value wins over one."""
        if not draft.timings:
            return []
        selection = replace(draft.selection, include=None)
        timings = {key: x for key, x in draft.timings.items() if keeps_own_key(key, selection)}
        for key in sorted(key for key in timings if any(key in own for own in values)):
            del timings[key]
            self._once(
                f"{selection.with_prefix(key)!r} is logged, and is also a key of timer or monitor. Rows hold the "
                "logged value; rename it to get both."
            )
        for own in values:
            own.update(timings)
        return list(timings)

    def _carry_totals(self, draft: Draft, values: Values) -> None:
        """Replace the sum of each cumulative key by its total since the run began."""
        name, reducers = draft.selection.with_prefix, draft.totals.cumulative_keys()
        if not reducers:
            self._destinations.totals.go_to(draft.request.steps_so_far)
            return
        amounts = [
            {name(key): own[key] - draft.counted.get((at, key), 0) for key in reducers if key in own}
            for at, own in enumerate(values)
        ]
        totals = self._destinations.totals.add(
            amounts,
            {name(key): reducer for key, reducer in reducers.items()},
            draft.request.steps_so_far,
            "single" if draft.steps is None else "mid-step" if draft.is_mid_step else "window",
            values[0],
        )
        for at, own in enumerate(values):
            for key in reducers.keys() & own.keys():
                draft.counted[at, key], own[key] = own[key], totals[at][name(key)]

    def _derive(self, draft: Draft, values: Values) -> None:
        for own in filter(None, values):
            new = derived(self._options.derive, own, self._once, is_window=draft.steps is not None)
            own.update({key: value for key, value in new.items() if keeps_own_key(key, draft.selection)})

    def _new_reducers(self, draft: Draft, timed: Collection[str]) -> dict[str, str]:
        """For `run.json`: the name of the reducer of each key that it does not have yet."""
        known = self._described[draft.selection.prefix]
        new = {key: reducer.name for key, reducer in draft.totals.reducers(known).items()}
        if not new and not timed:
            return {}
        known.update(new)
        timings = {draft.selection.with_prefix(key) for key in timed} - self._described_timings
        self._described_timings |= timings
        named = {draft.selection.with_prefix(key): name for key, name in new.items()}
        return named | dict.fromkeys(sorted(timings), PER_SECOND)

    def _save(self, draft: Draft, values: Values, new_reducers: Mapping[str, str]) -> None:
        count, replicas = draft.request.steps_so_far, self._options.replicas
        labels, must_note = self.labels.for_row(count, draft.own_labels)
        if labels is not None:
            for own in values:
                own[COUNT_KEY] = count
        has_row = [draft.only is None or at in draft.only for at in range(replicas.size)]
        self.latest = self.latest | by_key(values, replicas, self.latest)
        self.keys.check_step(labels or [count], values, draft.selection.prefix)
        wall_time = time.time() - (time.perf_counter() - draft.ended)
        rows = [
            Row(labels[at] if labels else count, wall_time, own) if has_row[at] else None
            for at, own in enumerate(values)
        ]
        noted: Sequence[int | None] = self.labels.current or [None] * len(rows)
        self._destinations.add_rows(rows, new_reducers, noted if must_note else ())

    def _sound_alarm(self, draft: Draft) -> None:
        """Report the NaNs by the run's keys, replicas and steps. A phase or a write has its own of each."""
        totals, request, name = draft.totals, draft.request, draft.selection.with_prefix
        moments = {
            (name(key), draft.only[0] if draft.only and not totals.replicas else replica): (
                moment._replace(step=request.steps_so_far) if draft.steps is None else moment
            )
            for (key, replica), moment in totals.first_nonfinite.items()
        }
        self._alarm.see(request.number, moments, set(map(name, totals.local_keys)))


def by_key(
    values: Sequence[Mapping[str, Value]], replicas: Replicas, earlier: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Each key's value or, with replicas, an array of them. A replica that has none keeps its `earlier` one, or NaN."""
    if not replicas:
        return dict(values[0])
    found = {}
    for key in dict.fromkeys(key for own in values for key in own):
        old = np.ravel(earlier[key]) if key in earlier else [math.nan] * len(values)
        found[key] = np.array([own.get(key, x) for own, x in zip(values, old, strict=True)]).reshape(replicas)
    return found


class Labels:
    """The numbers that rows show in place of the count, from `step=` or `step_key`.

    Attributes:
        current: Each replica's latest label, or `None` while rows show the count.
    """

    def __init__(self, step_key: str | None, once: Once) -> None:
        self.current: list[int] | None = None
        self._unseen_step_key, self._once = step_key, once
        self._last_row: tuple[int, list[int] | None] = -1, None  # its count and its labels
        self._noted_count: int | None = None
        self._last_window: tuple[int, list[int] | None] = 0, None  # its count and its labels

    def start_at(self, count: int, labels: list[int] | None) -> None:
        self.current, self._last_window = labels, (count, labels)
        if count or labels:  # The run is resumed, and has rows at this count.
            self._last_row = count, labels

    def take(self, labels: list[int]) -> None:
        """Go on with the labels of a training step."""
        label, before = min(labels), min(self.current or [0])
        if label < 0 and (before > 0 or label < -(2**30)):
            self._once(
                f"The step label is {label}: an int32 counter has most likely wrapped around at 2**31. Count in "
                "larger units, pass a Python int, or use an int64 with jax_enable_x64.",
                topic=Labels,
            )
        self.current, self._unseen_step_key = labels, None

    def end_window(self, count: int, joins_the_last: bool) -> None:
        """Warn if training has gone on since the last window, and a label has not."""
        (earlier_count, earlier), self._last_window = self._last_window, (count, self.current)
        if earlier and self.current and count > earlier_count and not joins_the_last:
            for before, label in zip(earlier, self.current, strict=False):
                if label <= before:
                    self._once(
                        f"A window ended on the label {before}, and the next on {label}. Rows stand at their labels, "
                        "and a later one replaces an earlier. Use a step= or step_key that grows in each window, "
                        "and log a number such as the epoch as a value.",
                        topic=Labels,
                    )

    def go_without(self) -> None:
        """No step of a window had a label, so rows show the count again."""
        self.current = None
        if self._unseen_step_key is not None:
            self._once(
                f"step_key={self._unseen_step_key!r} is not among the logged keys, so rows show the count of "
                "steps. named_logs(tree) lists the keys."
            )

    def for_row(self, count: int, own: list[int] | None) -> tuple[list[int] | None, bool]:
        """The labels of the next row, and whether the run's labels have to be noted in `labels.jsonl`.

        Without such a note, a resume takes the run's label from the rows of its last count. That would be wrong if one
        of those rows has a label of its own, or if their labels differ.
        """
        labels = own or self.current
        if own is not None or (self._last_row[0] == count and self._last_row[1] != labels):
            self._noted_count = count
        self._last_row = count, labels
        return labels, count == self._noted_count
