"""A tracker's life: building its parts, opening them at the first use, flushing and closing them.

Nothing is created before the first use, because a tracker may be made before `jax.distributed.initialize`,
and until then no process knows whether it is the one that writes.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NoReturn

import jax
import numpy as np

from jaxlog_tracking.backends.registry import BackendArgument
from jaxlog_tracking.buffers.pack import Layout
from jaxlog_tracking.buffers.tape import Push
from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogTypeError, JaxLogValueError, Once, warn
from jaxlog_tracking.runs.incidents import Incident
from jaxlog_tracking.tracing.hooks import has_backend_started
from jaxlog_tracking.tracker.alarm import NonFiniteAlarm
from jaxlog_tracking.tracker.destinations import Destinations
from jaxlog_tracking.tracker.endings import Endings
from jaxlog_tracking.tracker.incidents import IncidentFinder
from jaxlog_tracking.tracker.loops import RunningLoops
from jaxlog_tracking.tracker.monitor import Monitor, Timer
from jaxlog_tracking.tracker.options import Options
from jaxlog_tracking.tracker.phase import OpenPhase, Phase, current_phase
from jaxlog_tracking.tracker.reactions import Contexts, IncidentCalls
from jaxlog_tracking.tracker.rows import RowMaker
from jaxlog_tracking.tracker.steps import Steps
from jaxlog_tracking.tracker.windows import Windows
from jaxlog_tracking.tracker.worker import Worker
from jaxlog_tracking.tree.boundary import check_not_traced, is_traced

# Schedulers follow SIGTERM with SIGKILL after about 30 seconds.
_SIGTERM_SECONDS = 10.0
# The host keeps a note for each step until the worker has folded it.
_MOST_STEPS_AT_ONCE = 4096

_ON_WORKER = (
    "{} was called by code that is making a row, such as a function in derive, and would wait for that row for ever. "
    "Call it from the training loop, which can read tracker.latest."
)

# Each tracker of this process by its number, which is how compiled code refers to it.
BY_NUMBER: weakref.WeakValueDictionary[int, "Lifecycle"] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class Lifecycle:
    """Owns the parts of one tracker, and takes them from unopened to open to closed.

    Attributes:
        tracker: A weak reference to the object that the user holds. This one can outlive it.
        accepts_rows: True until it is closed, and false in a forked child.
    """

    def __init__(self, tracker: object, backend: BackendArgument, options: Options) -> None:
        self.tracker, self.options, self.number = weakref.ref(tracker), options, next(_numbers)
        self.accepts_rows = True
        self._opened = self.is_forked = self._has_phases = False
        self._maker = threading.current_thread()
        self._transition = threading.Lock()  # held while opening, flushing or closing
        self._notices: deque[str] = deque()
        notify = self.notify
        once = self._once = Once(notify)
        save = self._save_on_sigterm if options.flush_on_sigterm else None
        self._endings = Endings(self.close, save, self._is_busy)
        self.destinations = Destinations(backend, options, notify, self._is_preempted)
        self._alarm = NonFiniteAlarm(options, notify)
        self._monitor = Monitor(options.monitor, once)
        self._worker = Worker(notify, self._when_idle)
        self.incident_calls, self._contexts = IncidentCalls(options.on_incident), Contexts()
        self.incidents = IncidentFinder(
            options, self._alarm, self._take_incident, once, self._contexts.in_steps
        )
        self.row_maker = RowMaker(options, self.destinations, self._alarm, once)
        windows = Windows(options, self.number, self.row_maker, self.incidents, notify)
        self.steps = Steps(windows, self._worker, self._monitor, aggregates=self.destinations.are_wanted)
        self.loops = RunningLoops(self.steps, self._worker, self._alarm, notify)
        if options.folder.overwrite and self.destinations.are_wanted:
            self._take_over()
        # Once processes have joined, process 0 may have made the folder that this one would object to.
        if self.destinations.are_wanted and not _have_processes_joined():
            self.destinations.check()
        self.steps.start_at(self.destinations.writer.start_count)
        BY_NUMBER[self.number] = self
        self._monitor.start()
        self._endings.watch_signals()

    def _take_over(self) -> None:
        """Close a tracker that this thread has left open on the same folder, as when a notebook's cell is run again."""
        folder = os.path.realpath(self.options.folder.dir)
        for other in list(BY_NUMBER.values()):
            is_left_open = (
                other.accepts_rows and other.destinations.are_wanted and other._maker is self._maker
            )
            if is_left_open and os.path.realpath(other.options.folder.dir) == folder:
                other.loops.wait()
                with other._transition:
                    other._close(False, None, other.options.close_timeout)
                self.notify(
                    f"An earlier tracker was still open on {self.options.folder.dir}. It has been closed, and "
                    "overwrite=True replaces its run."
                )

    @property
    def distributed(self) -> bool:
        """Whether several processes run this program. It is known once the tracker is open."""
        return self._alarm.distributed

    def notify(self, message: str) -> None:
        """Take a warning from any thread, for the user's next call to give."""
        self._notices.append(message)

    def give_warnings(self) -> None:
        while self._notices and not self._worker.is_current:
            with contextlib.suppress(IndexError):  # Another thread took the last one.
                warn(self._notices.popleft())

    def begin(self, call: str) -> Steps | OpenPhase | None:
        """Before a call: where its values go, or `None` in a forked child, which logs nothing."""
        if is_traced():
            check_not_traced(call)
        if not self._opened or not self.accepts_rows:
            if self.is_forked:
                return None
            self.open(call)
        if self.loops.may_be_running:
            self.loops.wait()
            self._raise_nonfinite(self.loops.take_last_row())
        return self.target() if self._has_phases else self.steps

    def check_not_on_worker(self, call: str) -> None:
        """For calls that wait for the worker thread."""
        if self._worker.is_current:
            raise JaxLogRuntimeError(_ON_WORKER.format(call))

    def _is_ignored(self, call: str) -> bool:
        """Whether a flush or a close comes from where it cannot work."""
        if self._worker.is_current:
            self._once(_ON_WORKER.format(call) + " The call is ignored.")
        return self.is_forked or self._worker.is_current

    def target(self) -> Steps | OpenPhase:
        """The innermost phase that the caller is in, or else the training steps."""
        return (self._has_phases and current_phase(self.steps)) or self.steps

    def commit(self, target: Steps | OpenPhase, pushes: Sequence[Push], advance: bool) -> None:
        """After a call has dispatched its values: count it, and give the errors and warnings that are due."""
        earlier = target.add(pushes, advance)
        if earlier is not None:
            # Waiting for the window before this one makes the point of raising the same in every run.
            rows, saved = earlier
            saved.wait()
            self._raise_nonfinite(rows)
        if self._notices:
            self.give_warnings()

    @contextlib.contextmanager
    def phase(self, name: str, opener: FrameType) -> Iterator[Phase]:
        """The block of `tracker.phase`. Its row is made only if it ends without an error."""
        self.check_not_on_worker("tracker.phase")
        is_live, self._has_phases = self.begin("tracker.phase") is not None, True
        phase = OpenPhase(name, self.steps, opener)
        del opener
        if is_live:
            self.steps.when_device_is_here(phase.row.enter)
        phase.enter()
        try:
            yield phase.handle
        finally:
            phase.leave()
            if self.accepts_rows:
                self.steps.when_device_is_here(phase.row.leave)
        if self.begin("tracker.phase") is not None:
            phase.finish(self.distributed)
            self.give_warnings()
            self.call_on_incident()

    def timer(self, name: str) -> Timer:
        check_not_traced("tracker.timer")
        return (current_phase(self.steps) or self._monitor).timers.named(name)

    def update_config(self, values: object) -> None:
        configs = self.options.folder.snapshot_configs(values)
        if self.begin("tracker.update_config") is not None:
            self.destinations.update_config(configs)
        self.give_warnings()

    def set_context(self, values: object) -> None:
        if self.begin("tracker.set_context") is not None:
            step = self.steps.count + 1
            self._contexts.set(
                step, values, self.incidents.earliest_needed_step if self.steps.aggregates else step
            )

    def _take_incident(self, incident: Incident) -> None:
        self.destinations.add_incident(incident)
        self.incident_calls.add(incident)

    def call_on_incident(self) -> None:
        """Call the user's function for the incidents that are new. It may raise, or save the user's state.

        So `log` and the like do this after they have taken their values. A compiled step does it before it runs,
        while the state that it may donate is whole.
        """
        if self.incident_calls.waiting and not (self.is_forked or self._worker.is_current or is_traced()):
            self.incident_calls.call()

    def add_steps(self, target: Steps | OpenPhase, layout: Layout, words: np.ndarray) -> None:
        """Count the steps of `log_steps`, whose words have the axes (replica, step, word)."""
        if layout.admitted_by is not target.window.book:
            target.window.book.admit(layout)
        times = self.steps.times_of(words.shape[1])
        for start in range(0, len(times), _MOST_STEPS_AT_ONCE):
            own = slice(start, start + _MOST_STEPS_AT_ONCE)
            if isinstance(target, Steps):
                target.add_fetched(words[:, own], layout, times[own])
            else:
                target.add_fetched(words[:, own], layout)
        if self._alarm.raises:
            self._worker.mark().wait()
            self._raise_nonfinite(self.steps.rows)
        self.give_warnings()

    def raise_if_loop_was_stopped(self) -> None:
        """Call this after starting a loop from Python. The results of one that was stopped must not be returned."""
        if self._alarm.raises:
            self.loops.wait()
            if self.loops.was_stopped:
                self._raise_nonfinite(self.loops.take_last_row())

    def _raise_nonfinite(self, up_to_row: int) -> None:
        """With `on_nonfinite="raise"`: raise for the first NaN in the rows up to that number."""
        if (
            not self._worker.is_current
            and (error := self._alarm.take(up_to_row, self.steps.rows)) is not None
        ):
            self.loops.let_run_again()
            self.destinations.writer.save()
            self.give_warnings()
            raise error

    def _when_idle(self) -> float | None:
        """The worker's chores between jobs. Returns the seconds until there are more."""
        seconds = self.incidents.search_if_due()
        self.destinations.pass_on()
        return seconds

    def open(self, call: str) -> None:
        if self._opened and self.accepts_rows:  # The lock may be held by a flush that waits for the caller.
            return
        with self._transition:
            if not self.accepts_rows:
                raise JaxLogRuntimeError(
                    f"{call} was called after close(). To add to this run, make a new tracker with resume=True."
                )
            self._open()

    def _open(self) -> None:
        """Take up the run, unless that has been done or another thread has closed the tracker."""
        if self._opened or not self.accepts_rows:
            return
        # Asking for the process count sets up the devices, so it is done only if they are, or may be a pod's.
        may_ask = (
            jax.distributed.is_initialized() or has_backend_started() or importlib.util.find_spec("libtpu")
        )
        distributed = self._alarm.distributed = bool(may_ask) and jax.process_count() > 1
        self._endings.take_signals_back()
        folder, writer = self.options.folder, self.destinations.writer
        if self.destinations.are_wanted:
            if distributed and (folder.resume or folder.fork) and folder.start_step is None:
                raise JaxLogValueError(
                    "With several processes, resume=True needs start_step, and so does fork_from: only process 0 "
                    "reads the run folder, and all must count from the same step. Pass your checkpoint's step, or 0."
                )
            if not distributed or jax.process_index() == 0:
                self.incidents.start_with(self.destinations.open(self._endings.close_at_exit))
                self.steps.start_at(writer.start_count)
                self.row_maker.labels.start_at(writer.start_count, writer.start_labels)
        self._worker.start()
        self._endings.watch_exit()
        self._opened = True

    def flush(self) -> None:
        if not self.accepts_rows or self._is_ignored("tracker.flush"):
            return
        check_not_traced("tracker.flush")
        self.loops.wait()
        with self._transition:
            self._open()
            self._save(timeout=None)
        self.call_on_incident()
        self._raise_nonfinite(self.steps.rows)
        self.give_warnings()

    def _save(self, timeout: float | None) -> None:
        if self._opened and self.accepts_rows:
            self._drain(timeout)
            self.destinations.flush(timeout)

    def _drain(self, timeout: float | None) -> bool:
        """End the open window, and wait for the worker. Returns whether that got through all its jobs in time."""
        self.steps.end_window()
        self._worker.call(functools.partial(self.incidents.search, save_all=True, closing=self.steps.closed))
        if not (is_done := self._worker.mark().wait(timeout)):
            self.notify(f"The device did not finish within {timeout:g} s, so the last rows are not saved.")
        return is_done

    def close(self, failed: bool) -> None:
        if self._is_ignored("tracker.close"):
            return
        if not failed and self.options.on_incident is not None:
            try:
                self.flush()  # The function gets the last incidents while it can still use the tracker.
            except BaseException:
                self.close(failed=True)
                raise
        if not failed:  # A Ctrl-C should not have to wait for a long scan, whose rows so far are saved.
            self.loops.wait()
        self.loops.report_early_end()
        with self._transition:
            if not failed:
                self._open()
            # A collective with a dead peer never ends. One process's own device always does.
            timeout = self.options.close_timeout
            self._close(failed, timeout if self.distributed else None, timeout)
        if not failed:
            self.call_on_incident()
            self._raise_nonfinite(self.steps.rows)
        self.give_warnings()

    def _close(self, failed: bool, device_timeout: float | None, mirror_timeout: float) -> None:
        if self._opened and self.accepts_rows:
            self.steps.closed = True
            try:
                is_drained = self._drain(device_timeout)
            except BaseException:  # After a Ctrl-C in a notebook, training may go on.
                self.steps.closed = False
                raise
            self._worker.stop(wait=is_drained)
        self.accepts_rows = False
        self._endings.ignore_signals()
        self._monitor.stop()
        # A NaN that has yet to be raised is about to end the program. If rows remain unsaved this raises, and the
        # exit of the interpreter tries again.
        self.destinations.finish(failed or self._alarm.has_error, mirror_timeout)
        self._endings.ignore_exit()

    def _is_busy(self) -> bool:
        return self._transition.locked() or self.steps.lock.locked()

    def _is_preempted(self) -> bool:
        """Whether this process or a peer was told to end, with training still to do."""
        total = self.options.total_steps
        return (total is None or self.steps.count < total) and self._endings.was_told_to_end

    def _save_on_sigterm(self, fatal: bool) -> None:
        timeout = min(self.options.close_timeout, _SIGTERM_SECONDS)
        with self._transition:
            if fatal:
                self._close(True, _SIGTERM_SECONDS, timeout)
            else:
                self._save(_SIGTERM_SECONDS)

    def become_inert(self) -> None:
        """In a forked child: from now on, log and close nothing."""
        self.is_forked, self.accepts_rows = True, False
        self.loops.may_be_running = False
        self._endings.ignore_exit()
        self._endings.ignore_signals()

    def __reduce__(self) -> NoReturn:
        raise JaxLogTypeError(
            "A tracker cannot be pickled or copied, since it owns threads and its run folder. Keep it out of "
            "checkpoints and of what goes to other processes. To go on with the run elsewhere, save tracker.dir "
            "and tracker.step, and make JaxLogTracker(dir=..., resume=True, start_step=...) there."
        )


def _have_processes_joined() -> bool:
    """The hosts of a TPU pod join when the devices are set up, with no `jax.distributed.initialize`."""
    return bool(jax.distributed.is_initialized()) or (has_backend_started() and jax.process_count() > 1)


def _forget_in_child() -> None:
    for lifecycle in list(BY_NUMBER.values()):
        lifecycle.become_inert()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_in_child)
