"""On the worker thread: folding tapes into totals, and timing them, until a row is due.

`Windows` does this for the training steps. A `SingleRow` does it for the calls of one phase or one write, which stand
outside the windows. Both end by giving a `Draft` to the `RowMaker`.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxlog_tracking.buffers.fold import CompiledWrite, FetchedCalls, Totals
from jaxlog_tracking.buffers.select import Selection
from jaxlog_tracking.buffers.tape import Tape
from jaxlog_tracking.errors import Once, listed
from jaxlog_tracking.media import Media
from jaxlog_tracking.reducers.numerics import Array
from jaxlog_tracking.replicas import NO_REPLICAS
from jaxlog_tracking.tracker.incidents import IncidentFinder
from jaxlog_tracking.tracker.keys import Values
from jaxlog_tracking.tracker.monitor import Reading, timings_of_phase, timings_of_window
from jaxlog_tracking.tracker.options import Options
from jaxlog_tracking.tracker.repeated_writes import Replacements, Source, tapes_of
from jaxlog_tracking.tracker.rows import Draft, RowMaker, RowRequest
from jaxlog_tracking.tracker.weights import warn_of_negative_weights
from jaxlog_tracking.tracker.worker import is_ready

_LEAST_SECONDS = 1e-9


class WindowEnd(NamedTuple):
    """What the calling thread knows of a window when it ends it.

    Attributes:
        is_mid_step: Whether a flush ended it while a step was in progress.
        readings: Those of the timers and the monitor, when the window began and now.
    """

    steps: int
    is_mid_step: bool
    readings: tuple[Reading, Reading]


class _Ended(NamedTuple):
    """The latest window, with the count or the labels that its row showed."""

    draft: Draft
    end: WindowEnd
    row_steps: list[int]


class Windows:
    """Holds the totals of the open window, and drafts its row when it ends.

    Args:
        tracker_number: Tells this tracker's compiled writes from those of another.
    """

    def __init__(
        self,
        options: Options,
        tracker_number: int,
        row_maker: RowMaker,
        incidents: IncidentFinder,
        notify: Callable[[str], None],
    ) -> None:
        self.options, self.row_maker, self.clock = options, row_maker, Clock()
        self._tracker_number, self._incidents = tracker_number, incidents
        self._notify, self._once = notify, Once(notify)
        self.replacements = Replacements(self._once, options.replicas, [options.step_key, *options.derive])
        self._totals = Totals(options.replicas)
        self._began = self.clock.training_time(0)
        self._ended: _Ended | None = None

    def fold(self, tapes: Sequence[Tape], request: RowRequest) -> None:
        """Add tapes to the open window, and make the rows of the writes that ran inside their steps."""
        labels = self.row_maker.labels
        fetched, writes = self.fetch(tapes, self._totals, self.options.selection)
        for write in writes:
            labels.current = write.labels or labels.current
            self.make_written_row(write, request._replace(steps_so_far=write.step))
        self._incidents.add(fetched)
        if self._totals.labels is not None:
            labels.take(self._totals.labels)

    def end(self, tapes: Sequence[Tape], request: RowRequest, end: WindowEnd) -> None:
        """Fold the window's last tapes, make its row, and open the next window."""
        count, totals, labels = request.steps_so_far, self._totals, self.row_maker.labels
        ended = self.clock.catch_up(request.asked, [request.fence, *(tape.array for tape in tapes)])
        try:
            self.fold(tapes, request)
            self._incidents.end_steps(count - 1 if end.is_mid_step else count)
        finally:  # A window that fails must not leak into the next.
            self._totals = Totals(self.options.replicas, totals.stamps)
        now = self.clock.training_time(count)
        seconds, self._began = max(now - self._began, _LEAST_SECONDS), now
        if totals.labels is None and not end.is_mid_step:
            labels.go_without()
        draft = Draft(
            totals=totals, request=request, selection=self.options.selection, seconds=seconds, ended=ended
        )
        row_steps, last = labels.current or [count], self._ended
        # A flush or a close can give two windows the same step. The later row replaces the earlier, so it covers both.
        joins = last is not None and last.row_steps == row_steps and self._is_cut(last, count, end)
        labels.end_window(count, joins)
        if last is not None and joins:
            totals.include(last.draft.totals)
            draft.seconds, draft.counted = seconds + last.draft.seconds, last.draft.counted
            end = end._replace(
                steps=end.steps + last.end.steps, readings=(last.end.readings[0], end.readings[1])
            )
        draft.steps, draft.is_mid_step = end.steps, end.is_mid_step
        if any(end.readings):
            draft.timings = timings_of_window(*end.readings, end.steps, self.options.monitor)
        self._ended = _Ended(draft, end, row_steps)
        # A running total includes the writes' amounts, so nothing is lost where it replaces one.
        self.replacements.see("window", row_steps, self.row_maker.make(draft), totals.cumulative_keys())

    def _is_cut(self, last: _Ended, count: int, end: WindowEnd) -> bool:
        """Whether this window or the last has ended early. One that a Ctrl-C has ended twice has not."""
        before, every = last.draft.request.steps_so_far, self.options.every
        return (
            last.end.is_mid_step
            or end.is_mid_step
            or (before < count and bool(before % every or count % every))
        )

    def seconds_open(self, count: int) -> float:
        """For how long training has gone on in the open window."""
        return self.clock.training_time(count) + time.perf_counter() - self.clock.reached - self._began

    def fetch(
        self, tapes: Sequence[Tape], totals: Totals, selection: Selection
    ) -> tuple[list[FetchedCalls], list[CompiledWrite]]:
        """Fold tapes into `totals`. Returns their calls, and the writes that ran inside those, in order."""
        fetched = [calls for tape in tapes for calls in totals.add(tape)]
        totals.merge_in_order()
        for calls in fetched:
            self.row_maker.note_order(calls.layout.order, selection)
            warn_of_negative_weights(calls, self._once)
        for first, last, error in totals.failures:
            steps = f"step {first}" if first == last else f"steps {first} to {last}"
            self._notify(f"The device failed, so values of {steps} are missing from their row: {error}")
        writes, totals.writes, totals.failures = totals.writes, [], []
        return fetched, sorted(writes, key=lambda write: write.serial)

    def make_written_row(self, write: CompiledWrite, request: RowRequest) -> None:
        """Make the rows of a `tracker.write` that ran inside a compiled step."""
        place = write.place  # where its words lay among the step's, and what it was called with
        keys = listed(place.layout.order)
        if write.tracker_number != self._tracker_number:
            self._once(
                f"A write of {keys} belongs to another tracker than the step that it is in, and is not logged. "
                "Return the values from the step, and write them outside."
            )
            return
        for replica, tape in tapes_of(write, self.options.replicas, self._once):
            CompiledRow(self, self.options.selection, replica).end([tape], request)


class SingleRow:
    """Holds the totals of one write, and drafts its row.

    Args:
        replica: The one replica that it is for, if any. The values then have no axis of replicas.

    Attributes:
        only: The replicas that get a row, if not all do.
    """

    source: Source | None = "write"

    def __init__(
        self,
        windows: Windows,
        selection: Selection,
        replica: int | None = None,
        media: Mapping[str, Media] = {},
    ) -> None:
        self._windows, self._selection, self._media = windows, selection, media
        self._totals = Totals(windows.options.replicas if replica is None else NO_REPLICAS)
        self.only = None if replica is None else [replica]

    def fold(self, tapes: Sequence[Tape], request: RowRequest) -> None:
        for write in self._windows.fetch(tapes, self._totals, self._selection)[1]:
            self._windows.make_written_row(write, request)

    def end(self, tapes: Sequence[Tape], request: RowRequest) -> Values:
        """Fold the last tapes and make the row. Returns its values."""
        self.fold(tapes, request)
        row_maker, draft = self._windows.row_maker, self._draft(request)
        values = row_maker.make(draft)
        if self.source is not None:
            steps = draft.own_labels or row_maker.labels.current or [request.steps_so_far]
            self._windows.replacements.see(self.source, steps, values)
        return values

    def _draft(self, request: RowRequest) -> Draft:
        labels = self._totals.labels
        if labels is not None and not self._totals.replicas:
            labels = labels * self._windows.options.replicas.size
        return Draft(
            totals=self._totals,
            request=request,
            selection=self._selection,
            seconds=max(self._windows.seconds_open(request.steps_so_far), _LEAST_SECONDS),
            ended=time.perf_counter(),
            own_labels=labels,
            media=self._media,
            only=self.only,
        )


class CompiledRow(SingleRow):
    """The row of a write in compiled code."""

    source = "compiled write"


class PhaseRow(SingleRow):
    """Holds the totals of one phase, and times it. The calling thread sets the attributes before the row is made.

    Attributes:
        calls: The number of calls in the phase.
        has_label: Whether one of them had `step=`. A `step_key` among its values does not label the row.
        reading: That of the phase's own timers.
    """

    source = None  # Its keys have a prefix, which `RowKeys.check_step` sees to.
    calls, has_label, _began = 0, False, 0.0
    reading: Reading = {}  # noqa: RUF012

    def enter(self, count: int) -> None:
        self._windows.clock.enter_phase(count)
        self._began = self._windows.clock.reached

    def leave(self, count: int) -> None:
        self._windows.clock.leave_phase(count)

    def _draft(self, request: RowRequest) -> Draft:
        draft, seconds = super()._draft(request), self._windows.clock.reached - self._began
        draft.seconds = max(seconds, _LEAST_SECONDS)
        draft.own_labels = draft.own_labels if self.has_label else None
        draft.timings = timings_of_phase(self.reading, self.calls, seconds, self._windows.options.monitor)
        return draft


class Clock:
    """Times training as the device sees it, although Python runs ahead of the device and phases come in between.

    Attributes:
        reached: When the device reached the point that `catch_up` was last asked about, by `time.perf_counter`.
    """

    def __init__(self) -> None:
        self.reached = time.perf_counter()
        self._lag = 0.0  # how far the device was behind the training thread
        self._open_phases = 0
        self._paused: tuple[float, int] | None = None  # when the first open phase began, and at which count
        self._in_phases = 0.0

    def catch_up(self, asked: float, arrays: Iterable[Array]) -> float:
        """Wait for arrays that were dispatched at the time `asked`, and return the time at which they were ready.

        If they are ready already, that time is not known, and the device is taken to have lagged as it did before.
        """
        waited = False
        for array in arrays:
            if not is_ready(array):
                waited = True
                with contextlib.suppress(RuntimeError):  # Folding reports a failure.
                    array.block_until_ready()
        self.reached = max(self.reached, min(time.perf_counter(), math.inf if waited else asked + self._lag))
        self._lag = self.reached - asked
        return self.reached

    def training_time(self, count: int) -> float:
        """The time, less that spent in phases. A phase counts as training if another thread made steps during it."""
        return (
            self._paused[0] if self._paused and self._paused[1] == count else self.reached
        ) - self._in_phases

    def enter_phase(self, count: int) -> None:
        self._open_phases += 1
        if self._paused is None or self._paused[1] != count:
            self._paused = self.reached, count

    def leave_phase(self, count: int) -> None:
        self._open_phases -= 1
        if not self._open_phases:
            self._in_phases, self._paused = self.reached - self.training_time(count), None
