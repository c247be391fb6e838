"""The tracker's one background thread, and its work: fetching tapes, folding them, and making rows."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlog_tracking.buffers.fold import CompiledWrite, Totals
from jaxlog_tracking.buffers.select import Selection
from jaxlog_tracking.buffers.tape import Call, Tape, Window
from jaxlog_tracking.media import Media
from jaxlog_tracking.reducers.numerics import Array
from jaxlog_tracking.replicas import Replicas
from jaxlog_tracking.rows import COUNT_KEY, SPEED_KEY, Row, Value
from jaxlog_tracking.tracker.clock import Clock, is_ready
from jaxlog_tracking.tracker.derived import RunningTotals, derived
from jaxlog_tracking.tracker.incidents import SECONDS_BETWEEN_LOOKS, IncidentFinder, NonFiniteAlarm
from jaxlog_tracking.tracker.monitor import Monitor
from jaxlog_tracking.tracker.options import Options

# If the thread falls this far behind, callers wait for it: memory stays bounded, and no row is dropped.
_MOST_WORDS = 2**26
_MOST_JOBS = 256

# Two threads that take turns at Python's lock slow each other down far beyond their work. So when rows come
# faster than this, the worker lets them gather and makes them in one go.
_GATHER_SECONDS = 0.03


class _Job(NamedTuple):
    """A function to run, which holds `words` of device memory, or an event to set. Neither stops the thread."""

    run: Callable[[], object] | None
    words: int
    done: threading.Event | None
    arrays: Sequence[Array] = ()  # that it will wait for


class Worker:
    """Runs jobs in order on a thread of its own. One that fails does not stop the rest.

    `when_idle` is called after each run of jobs, before anyone who waits for them is told, and once more if no job
    follows within `SECONDS_BETWEEN_LOOKS`.
    """

    def __init__(self, notify: Callable[[str], None], when_idle: Callable[[], None]) -> None:
        self._notify, self._when_idle = notify, when_idle
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="jaxlog-rows", daemon=True)
        self._words_given = self._words_done = 0  # each is changed by one side only
        self._hurry: queue.SimpleQueue[None] = (
            queue.SimpleQueue()
        )  # An `Event` is not safe in a signal handler.
        self._stopped = False

    def start(self) -> None:
        self._thread.start()

    def submit(
        self, run: Callable[[list[Tape]], object], window: Window, after: jax.Array | None = None
    ) -> None:
        """Take the window's tapes from it, and queue `run(tapes)`."""
        words, arrays = (
            sum(tape.words_held() for tape in window.tapes),
            [after, *(tape.array for tape in window.tapes)],
        )
        window.hand_over(self._jobs.put, _Job(functools.partial(run, window.tapes), words, None, arrays))
        self._words_given += words

    def call(self, run: Callable[[], object], after: jax.Array | None) -> None:
        self._jobs.put(_Job(run, 0, None, [after]))

    def mark(self) -> threading.Event:
        """An event that is set once all jobs so far are done."""
        done = threading.Event()
        self._jobs.put(_Job(None, 0, done))
        self.hurry()
        if self._stopped:
            done.set()
        return done

    def hurry(self) -> None:
        """Someone is about to wait for the jobs so far."""
        self._hurry.put(None)

    def keep_up(self) -> None:
        if self._jobs.qsize() > _MOST_JOBS or self._words_given - self._words_done > _MOST_WORDS:
            self.mark().wait()

    def stop(self, wait: bool) -> None:
        """Without `wait`, the thread may be inside JAX as Python exits, which aborts the process."""
        self._stopped = True
        self._jobs.put(_Job(None, 0, None))
        self.hurry()
        if wait:
            self._thread.join()

    def _serve(self) -> None:
        with jax.transfer_guard("allow"):
            while (pause := self._do_all(self._next_job())) is not None:
                with contextlib.suppress(queue.Empty):
                    self._hurry.get(timeout=pause)

    def _next_job(self) -> _Job:
        with contextlib.suppress(queue.Empty):
            return self._jobs.get(timeout=SECONDS_BETWEEN_LOOKS)
        self._when_idle()
        return self._jobs.get()

    def _do_all(self, first: _Job) -> float | None:
        """Do all the jobs that wait. Returns how long to let more gather, or `None` at the end."""
        for _ in range(self._hurry.qsize()):
            self._hurry.get()
        jobs = deque([first, *(self._jobs.get() for _ in range(self._jobs.qsize()))])
        until = time.perf_counter() + _GATHER_SECONDS
        while jobs:
            job = jobs.popleft()
            waits = not all(map(is_ready, job.arrays))
            if waits or job.run is None:  # Earlier rows should not wait with it to be saved.
                self._when_idle()
            began = time.perf_counter()
            if not self._do(job):
                return None
            if waits and time.perf_counter() - began > _GATHER_SECONDS / 10:
                until = 0  # The device sets the pace, and the clock has to see when each window ends there.
        self._when_idle()
        return max(0, until - time.perf_counter())

    def _do(self, job: _Job) -> bool:
        if job.done is not None:
            job.done.set()
        elif job.run is None:
            return False
        else:
            try:
                job.run()
            except Exception as error:
                self._notify(f"A row could not be made, and is lost: {error!r}")
            self._words_done += job.words
        return True


class RowRequest(NamedTuple):
    """A request for a row, with the count of steps and the training thread's time when it was made."""

    row_number: int
    steps_so_far: int
    asked: float  # `time.perf_counter()`
    fence: jax.Array | None = None  # ready once the device has caught up, if no tape shows that
    reading: Mapping[str, float] = {}  # the monitor's, at the end of a window


@dataclass
class _EndedWindow:
    """The latest window. A flush in mid-step can give two windows one step, whose row must then cover both."""

    shown: list[int]
    mid_step: bool
    totals: Totals
    steps: int
    seconds: float
    sums: list[dict[str, Any]] = field(default_factory=list)  # what it has added to the running totals


def by_key(values: Sequence[Mapping[str, Value]], replicas: Replicas) -> dict[str, Any]:
    """Each key's value or, with replicas, an array of them that has NaN where one is absent."""
    if not replicas:
        return dict(values[0])
    keys = dict.fromkeys(key for own in values for key in own)
    return {key: np.array([own.get(key, math.nan) for own in values]).reshape(replicas) for key in keys}


class RowMaker:
    """Turns tapes into rows, on the worker thread and in the order of the user's calls.

    Attributes:
        latest: The newest value of each key.
        labels: Each replica's latest label, which rows show in place of the count.
        distributed: Whether several processes run this program.
    """

    def __init__(
        self,
        options: Options,
        number: int,
        alarm: NonFiniteAlarm,
        incidents: IncidentFinder,
        write: Callable[[Sequence[Row | None], Mapping[str, str], Sequence[int | None]], None],
        running: RunningTotals,
        notify: Callable[[str], None],
    ) -> None:
        self.latest: dict[str, Any] = {}
        self.labels: list[int] | None = None
        self.distributed = False
        self._replicas, self._alarm, self._write, self._notify = options.replicas, alarm, write, notify
        self._number, self._incidents, self._replica_shape = number, incidents, options.replicas
        self._selection, self._derive, self._running = options.selection, options.derive, running
        self._times_steps = not options.selection.excludes(SPEED_KEY)
        self._missing_step_key = options.step_key
        self._totals = Totals(options.replicas)
        self._ended: _EndedWindow | None = None
        self.clock = Clock()
        self.monitor = Monitor(options, notify)
        self._window_began = self.clock.training_time(0)
        self._noted_count: int | None = None  # at which a row has not shown the run's latest label
        self._last_shown: tuple[int, list[int] | None] = -1, None
        self._reported_keys: dict[str, set[str]] = defaultdict(set)  # by the prefix of their phase
        self._reported_problems: set[str] = set()
        self._label_has_wrapped = False

    def start_at(self, count: int, labels: list[int] | None) -> None:
        self.labels, self._last_shown = labels, (count if count or labels else -1, labels)

    def fold(self, tapes: Sequence[Tape], request: RowRequest, totals: Totals | None = None) -> None:
        """Add tapes to the open window, or to `totals`, and make the rows of the writes that ran in their steps."""
        totals = totals or self._totals
        fetched = [calls for tape in tapes for calls in totals.add(tape)]
        writes, totals.writes = totals.writes, []
        for write in sorted(writes, key=lambda write: write.serial):
            if totals is self._totals:
                self.labels = write.labels or self.labels
                request = request._replace(steps_so_far=write.step)
            self._make_written_row(write, request)
        if totals is self._totals:
            self._incidents.add(fetched)
            if self._incidents.is_behind:
                self.look_for_incidents()
        for first, last, error in totals.failures:
            steps = f"step {first}" if first == last else f"steps {first} to {last}"
            self._notify(f"The device failed, so values of {steps} are missing from their row: {error}")
        totals.failures.clear()
        if totals is self._totals and totals.labels is not None:
            self._take_labels(totals.labels)

    def _make_written_row(self, write: CompiledWrite, request: RowRequest) -> None:
        place, totals = write.place, Totals(self._replicas)
        keys = ", ".join(map(repr, place.layout.order))
        if write.tracker_number != self._number:
            self._tell_once(
                f"A write of {keys} belongs to another tracker than the step that it is in, and is not logged. "
                "Return the values from the step, and write them outside."
            )
            return
        if place.has_bare_values and write.runs.max() > 1:
            self._tell_once(
                f"A write of {keys} ran several times in one step, in a loop or under vmap, so its row has their "
                "mean. Wrap the values in Log to choose how they are combined."
            )
        totals.add(Tape(None, write.words, calls=[Call(place.layout, write.step, 1)]))
        ran = [at for at in np.flatnonzero(write.runs).tolist() if place.replica in (None, at)]
        only = None if len(ran) == len(write.runs) else ran
        self.make_single_row(totals, request, selection=self._selection, only=only)

    def _tell_once(self, message: str) -> None:
        if message not in self._reported_problems:
            self._reported_problems.add(message)
            self._notify(message)

    def look_for_incidents(self, *, save_all: bool = False, closing: bool = False) -> None:
        try:
            self._incidents.look(save_all=save_all, closing=closing)
        except Exception as error:
            self._tell_once(
                f"Some steps could not be searched for incidents ({error!r}). No row is affected."
            )

    def catch_up(self, request: RowRequest, tapes: Sequence[Tape] = ()) -> float:
        return self.clock.catch_up(request.asked, [request.fence, *(tape.array for tape in tapes)])

    def end_window(self, tapes: Sequence[Tape], request: RowRequest, steps: int, mid_step: bool) -> None:
        ended, totals = self.catch_up(request, tapes), self._totals
        try:
            self.fold(tapes, request)
            self._incidents.end_steps(request.steps_so_far - mid_step)
        finally:  # A window that fails must not leak into the next.
            self._totals = Totals(self._replicas, totals.stamps)
        began, self._window_began = self._window_began, self.clock.training_time(request.steps_so_far)
        seconds = max(self._window_began - began, 1e-9)
        if not mid_step and totals.labels is None:
            self._go_without_labels()
        earlier, shown = self._ended, self.labels or [request.steps_so_far]
        counted: Sequence[Mapping[str, Any]] = ()
        joins_last = earlier is not None and earlier.shown == shown and (earlier.mid_step or mid_step)
        if earlier is not None and joins_last:
            totals.include(earlier.totals)
            counted = earlier.sums
            steps, seconds = steps + earlier.steps, seconds + earlier.seconds
        self._ended = _EndedWindow(shown, mid_step, totals, steps, seconds)
        values = totals.values(seconds)
        self._ended.sums = self._accumulate(values, totals, self._selection, counted)
        if steps:
            for own in values:
                own[SPEED_KEY] = steps / seconds
        timings = self.monitor.add(self.monitor.of_window(request.reading, steps, joins_last), values)
        self._add_derived(values, totals, self._selection, is_window=True)
        for own in () if self._times_steps else values:
            own.pop(SPEED_KEY, None)
        self._emit(values, self._new_reducers(totals, self._selection) | timings, self.labels, request, ended)
        self._alarm.see(
            request.row_number, totals.first_nonfinite, totals.local_keys if self.distributed else ()
        )

    def make_single_row(
        self,
        totals: Totals,
        request: RowRequest,
        *,
        selection: Selection,
        seconds: float | None = None,
        media: Mapping[str, Media] | None = None,
        own_label: bool = True,
        only: Sequence[int] | None = None,
        measured: Mapping[str, float] | None = None,
    ) -> list[dict[str, Value]]:
        """A row outside the windows, for all replicas or `only` for some. Returns its values without the prefix."""
        ended = time.perf_counter()
        if seconds is None:
            seconds = (
                self.clock.training_time(request.steps_so_far) + ended - self.clock.now - self._window_began
            )
        values = [own | dict(media or {}) for own in totals.values(max(seconds, 1e-9))]
        labels = totals.labels if own_label else None
        alone = len(values) < self._replicas.size  # The values have no axis of replicas.
        if only is not None:
            values = [values[0 if alone else at] if at in only else {} for at in range(self._replicas.size)]
            labels = labels * len(values) if labels and alone else labels
        self._accumulate(values, totals, selection)
        timings = self.monitor.add(measured or {}, values, selection.with_prefix)
        self._add_derived(values, totals, selection, is_window=False)
        if any(values):
            if labels is not None:
                self._noted_count = request.steps_so_far
            named = [{selection.with_prefix(key): value for key, value in own.items()} for own in values]
            reducers = self._new_reducers(totals, selection) | timings
            self._emit(named, reducers, labels or self.labels, request, ended, only)
        local = {selection.with_prefix(key) for key in totals.local_keys if self.distributed}
        moments = {
            (selection.with_prefix(key), only[0] if only and alone else at): moment._replace(
                step=request.steps_so_far
            )
            for (key, at), moment in totals.first_nonfinite.items()
        }
        self._alarm.see(request.row_number, moments, local)
        return values

    def _accumulate(
        self,
        values: Sequence[dict[str, Any]],
        totals: Totals,
        selection: Selection,
        counted: Sequence[Mapping[str, Any]] = (),
    ) -> list[dict[str, Any]]:
        """Turn the sums of cumulative keys into running totals, and return them. `counted` are in those already."""
        keys = totals.cumulative_keys()
        self._running.look_up(set(map(selection.with_prefix, keys)))
        sums = [{key: own[key] for key in keys if key in own} for own in values]
        for replica, own in enumerate(sums):
            for key, amount in own.items():
                earlier = counted[replica].get(key, 0) if counted else 0
                values[replica][key] = self._running.add(
                    replica, selection.with_prefix(key), amount - earlier
                )
        return sums

    def _add_derived(
        self, values: Sequence[dict[str, Value]], totals: Totals, selection: Selection, is_window: bool
    ) -> None:
        """Also tells of each key that could not be folded or derived, once."""
        problems = dict(totals.problems)
        for own in filter(None, values if self._derive else ()):
            new = derived(self._derive, own, problems, is_window)
            own.update(
                {key: value for key, value in new.items() if replace(selection, renames=()).keeps(key)}
            )
        for key in sorted(problems.keys() - self._reported_problems):
            self._reported_problems.add(key)
            self._notify(problems[key])

    def _new_reducers(self, totals: Totals, selection: Selection) -> dict[str, str]:
        """For `run.json`: the name of the reducer of each key that it does not have yet."""
        new = totals.reducers(self._reported_keys[selection.prefix])
        self._reported_keys[selection.prefix].update(new)
        return {selection.with_prefix(key): reducer.name for key, reducer in new.items()}

    def _emit(
        self,
        values: list[dict[str, Value]],
        new_reducers: dict[str, str],
        labels: list[int] | None,
        request: RowRequest,
        clock: float,
        only: Collection[int] | None = None,
    ) -> None:
        wall_time = time.time() - (time.perf_counter() - clock)
        if labels is not None:
            for own in values:
                own[COUNT_KEY] = request.steps_so_far
        # A new dict each time, so that the training thread can read it without a lock.
        new = by_key(values, self._replica_shape)
        is_own = [only is None or at in only for at in range(len(values))]
        if only is not None:  # The other replicas keep their values.
            mask = np.reshape(is_own, self._replica_shape)
            new = {key: np.where(mask, x, self.latest.get(key, math.nan)) for key, x in new.items()}
        self.latest = self.latest | new
        steps = labels or [request.steps_so_far] * len(values)
        rows = [Row(steps[at], wall_time, own) if is_own[at] else None for at, own in enumerate(values)]
        # A resume takes the run's label from the rows of its last count, unless it finds a note.
        if self._last_shown[0] == request.steps_so_far and self._last_shown[1] != labels:
            self._noted_count = request.steps_so_far
        self._last_shown = request.steps_so_far, labels
        is_noted = request.steps_so_far == self._noted_count
        self._write(rows, new_reducers, (self.labels or [None] * len(rows)) if is_noted else ())

    def _take_labels(self, labels: list[int]) -> None:
        label, before = min(labels), min(self.labels or [0])
        if label < 0 and (before > 0 or label < -(2**30)) and not self._label_has_wrapped:
            self._label_has_wrapped = True
            self._notify(
                f"The step label is {label}: an int32 counter has most likely wrapped around at 2**31. Count in "
                "larger units, pass a Python int, or use an int64 with jax_enable_x64."
            )
        self.labels, self._missing_step_key = labels, None

    def _go_without_labels(self) -> None:
        self.labels = None
        if self._missing_step_key is not None:
            self._notify(
                f"step_key={self._missing_step_key!r} is not among the logged keys, so rows show the count of "
                "steps. named_logs(tree) lists the keys."
            )
            self._missing_step_key = None
