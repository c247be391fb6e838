"""A tracker's life: opening at first use, what each call does before and after its work, and every way to end.

Nothing is created before the first use, because a tracker may be made before `jax.distributed.initialize`,
and until then no process knows whether it is the one that writes.
"""

import atexit
import contextlib
import importlib.util
import itertools
import os
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import NoReturn

import jax

from jaxlog_tracking.backends.base import RunInfo
from jaxlog_tracking.backends.delivery import LiveDelivery
from jaxlog_tracking.backends.registry import BackendArgument, resolve_backends
from jaxlog_tracking.buffers.tape import Push, Window
from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogTypeError, JaxLogValueError, warn
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.incidents import Incident, read_incidents
from jaxlog_tracking.runs.reader import latest_values
from jaxlog_tracking.runs.upload import BucketWriter
from jaxlog_tracking.runs.writer import RunWriter
from jaxlog_tracking.tracing.hooks import has_backend_started, has_preemption_notice
from jaxlog_tracking.tracker.derived import RunningTotals
from jaxlog_tracking.tracker.incidents import IncidentFinder, NonFiniteAlarm
from jaxlog_tracking.tracker.monitor import Timer
from jaxlog_tracking.tracker.options import Options
from jaxlog_tracking.tracker.phase import OpenPhase, Phase, current_phase
from jaxlog_tracking.tracker.signals import SigtermHook
from jaxlog_tracking.tracker.steps import Steps
from jaxlog_tracking.tracker.worker import RowMaker, Worker
from jaxlog_tracking.tree.boundary import check_not_traced

# Schedulers follow SIGTERM with SIGKILL after about 30 seconds.
_SIGTERM_SECONDS = 10.0

# Each tracker of this process by its number, which is how compiled code refers to it.
BY_NUMBER: weakref.WeakValueDictionary[int, "Lifecycle"] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class Lifecycle:
    """Owns the parts of one tracker, and takes them from unopened to open to closed.

    Attributes:
        notify: Takes a warning from any thread, for the user's next call to give.
        accepts_rows: True until it is closed, and false in a forked child.
        has_scanned: Whether a compiled loop may still be sending rows.
        scanned_rows: The number of the last row that such a loop has made, until the next call.
        has_cut_a_scan: Whether a loop has been stopped for a NaN that is yet to be raised.
        stopped_scans: How many loops have been stopped for it.
        steps_owed: The steps that loops have announced and not sent yet.
    """

    def __init__(self, backend: BackendArgument, options: Options) -> None:
        self.options, self.number = options, next(_numbers)
        self.has_cut_a_scan = False
        self.accepts_rows, self.has_scanned, self.scanned_rows = True, False, 0
        self.steps_owed = self.stopped_scans = self._rows_checked = 0
        self._notices: deque[str] = deque()
        self.notify = self._notices.append
        self._has_new_rows = self._opened = self._closed = self.is_forked = self._failed = False
        self._has_noted_devices = False
        self._earlier_error = getattr(sys, "last_value", None)
        self._transition = threading.Lock()  # held while opening, flushing or closing
        self._sigterm = (
            SigtermHook(self._save_on_sigterm, self._is_busy) if options.flush_on_sigterm else None
        )

        self._backends = resolve_backends(backend, self.notify)  # The backend "none" gives `None`.
        if options.folder.url is None or self._backends is None:
            self._writer = RunWriter(options.folder, self.notify)
        else:
            self._writer = BucketWriter(
                options.folder, self.notify, options.close_timeout, self._is_preempted
            )
        if url := options.folder.skipped_url:
            self.notify(
                f"JAXLOG_BACKEND=csv keeps this run offline, so it goes to {options.folder.dir} and not to {url}."
            )
        self._delivery: LiveDelivery | None = None
        self._alarm = NonFiniteAlarm(options, self.notify)
        self._worker = Worker(self.notify, self._pass_rows_on)
        self.incidents = IncidentFinder(options, self._alarm, self._write_incident)
        self.row_maker = RowMaker(
            options,
            self.number,
            self._alarm,
            self.incidents,
            self._write_rows,
            RunningTotals(options.replicas.size, self._stored_totals),
            self.notify,
        )
        self.steps = Steps(options, self._worker, self.row_maker, aggregates=self._backends is not None)
        # Once processes have joined, process 0 may have made the folder that this one would object to.
        if self._backends is not None and not _have_processes_joined():
            self._check_destinations()
        self.steps.start_at(self._writer.start_count)
        BY_NUMBER[self.number] = self
        self.row_maker.monitor.start()
        if self._sigterm is not None:
            self._sigterm.install()

    def begin(self, call: str) -> Steps | OpenPhase | None:
        """Before a call: where its values go, or `None` in a forked child, which logs nothing."""
        check_not_traced(call)
        if not self._opened or not self.accepts_rows:
            if self.is_forked:
                return None
            self.open(call)
        if self.has_scanned:
            self.wait_for_scans()
            self.raise_nonfinite(self._rows_after_scan())
        return current_phase(self.steps) or self.steps

    def commit(self, target: Steps | OpenPhase, pushes: Sequence[Push], advance: bool) -> None:
        """After a call's dispatch."""
        earlier = target.add(pushes, advance)
        if earlier is not None:
            # Waiting for the window before this one makes the point of raising the same in every run.
            rows, saved = earlier
            saved.wait()
            self.raise_nonfinite(rows)
        if self._notices:
            self.give_warnings()

    def current_window(self) -> Window:
        return (current_phase(self.steps) or self.steps).window

    @contextlib.contextmanager
    def phase(self, name: str, opener: FrameType) -> Iterator[Phase]:
        """The block of `tracker.phase`. Its row is made only if it ends without an error."""
        is_live = self.begin("tracker.phase") is not None
        phase = OpenPhase(name, self.options, self.steps, self.row_maker, opener)
        del opener
        if is_live:
            self.steps.when_device_is_here(phase.start_timing)
        phase.enter()
        try:
            yield phase.handle
        finally:
            phase.leave()
            if self.accepts_rows:
                self.steps.when_device_is_here(self.row_maker.clock.leave_phase)
        if self.begin("tracker.phase") is not None:
            phase.finish()
            self.give_warnings()

    def timer(self, name: str) -> Timer:
        check_not_traced("tracker.timer")
        return (current_phase(self.steps) or self.row_maker.monitor).timers.named(name)

    def open(self, call: str) -> None:
        with self._transition:
            if self._closed:
                raise JaxLogRuntimeError(
                    f"{call} was called after close(). To add to this run, make a new tracker with resume=True."
                )
            if not self._opened:
                self._open()

    def _open(self) -> None:
        # Asking for the process count sets up the devices, so it is done only if they are, or may be a pod's.
        may_ask = (
            jax.distributed.is_initialized() or has_backend_started() or importlib.util.find_spec("libtpu")
        )
        distributed = bool(may_ask) and jax.process_count() > 1
        if self._sigterm is not None:
            self._sigterm.take_back()
        self.row_maker.distributed, folder = distributed, self.options.folder
        if self._backends is not None:
            if distributed and folder.resume and folder.start_step is None:
                raise JaxLogValueError(
                    "With several processes, resume=True needs start_step: only process 0 reads the run "
                    "folder, and all must count from the same step. Pass your checkpoint's step, or 0."
                )
            if not distributed or jax.process_index() == 0:
                self._open_destinations()
        self._worker.start()
        atexit.register(self._close_at_exit)
        self._opened = True

    def _check_destinations(self) -> None:
        self._writer.check()
        for backend in self._backends or ():
            backend.check_can_start(live=True)
            backend.check_project(self.options.folder.project)
        self._writer.claim()

    def _open_destinations(self) -> None:
        """Take up the run folder, go on from where its run stands, and start the mirrors."""
        writer, options = self._writer, self.options
        self._check_destinations()
        writer.open()
        self._note_devices()
        self.steps.start_at(writer.start_count)
        self.row_maker.start_at(writer.start_count, writer.start_labels)
        self.incidents.start_with(each for folder in writer.folders for each in read_incidents(folder.path))
        if self._backends:
            facts = RunInfo(
                dir=options.folder.dir,
                name="",
                is_named=bool(options.folder.name),
                project=options.folder.project,
                start_count=writer.start_count,
                live=True,
                close_timeout=options.close_timeout,
                total_steps=options.total_steps,
                notify=self.notify,
                _is_preempted=self._is_preempted,
            )
            self._delivery = LiveDelivery(self._backends, writer, facts, self._close_at_exit)

    def _write_rows(
        self, rows: Sequence[Row | None], reducers: Mapping[str, str], labels: Sequence[int | None] = ()
    ) -> None:
        """Take a row for each replica. With "none", and beyond process 0, there is no folder."""
        if self._writer.folders:
            self._note_devices()
            self._writer.add(rows, reducers, labels)
            self._has_new_rows = True

    def _write_incident(self, incident: Incident) -> None:
        if self._writer.folders:
            self._writer.folders[incident.replica or 0].add_incident(incident)
            self._has_new_rows = True

    def _pass_rows_on(self) -> None:
        """Save the rows that were taken and their incidents, and wake the mirrors."""
        if self.incidents.is_due:
            self.row_maker.look_for_incidents()
        if self._has_new_rows:
            self._has_new_rows = False
            self._writer.save_soon()
            if self._delivery is not None:
                self._delivery.wake()

    def _stored_totals(self, keys: Collection[str]) -> list[dict[str, float]]:
        writer = self._writer
        stored = [
            latest_values(folder.path, keys, lines)
            for folder, (_, lines) in zip(writer.folders, writer.kept, strict=False)
        ]
        if any(stored) and (count := min(count for count, _ in writer.kept)) < writer.start_count:
            self.notify(
                f"The total of {', '.join(map(repr, keys))} lacks steps {count + 1} to {writer.start_count}, which no "
                "row of the resumed run holds. Call tracker.flush() before each checkpoint."
            )
        return stored

    def update_config(self, values: object) -> None:
        configs = self.options.folder.snapshot(values)
        if self.begin("tracker.update_config") is not None and self._writer.folders:
            self._writer.update_config(configs)
            if self._delivery is not None:
                self._delivery.wake()
        self.give_warnings()

    def _note_devices(self) -> None:
        """Add the devices to the run's origin, as soon as the program has set them up."""
        if not self._has_noted_devices and has_backend_started():
            self._has_noted_devices = True
            devices = dict(Counter(device.device_kind for device in jax.devices()))
            for folder in self._writer.folders:
                with folder.editing_manifest() as manifest:
                    (manifest.resumes or [manifest.origin])[-1].update(
                        devices=devices, processes=jax.process_count()
                    )

    def wait_for_scans(self) -> None:
        if self.has_scanned and not self.is_forked:
            try:
                jax.effects_barrier()
            except RuntimeError:  # The error itself is for the code that reads the loop's result.
                self.report_stopped_scan()

    def report_stopped_scan(self) -> None:
        """Call this when no loop can be running any more."""
        if self.steps_owed > 0:
            self.notify(
                f"A loop from tracker.scan stopped early. Its steps are logged up to step {self.steps.count}, and "
                "those that it ran after that, at most one window, are lost."
            )
        self.steps_owed = 0

    def must_stop_scans(self) -> bool:
        """In a loop's callback: whether a row so far has a NaN that is to be raised. It waits for those rows."""
        if self._alarm.raises and self.accepts_rows and self.steps.rows > self._rows_checked:
            self._rows_checked = self.steps.rows
            self._worker.mark().wait()
        return self.accepts_rows and self._alarm.has_error

    def raise_if_scan_was_cut(self) -> None:
        """After a loop was started from Python: the results of one that did not finish must not be returned."""
        if self._alarm.raises:
            self.wait_for_scans()
            if self.has_cut_a_scan:
                self.raise_nonfinite(self._rows_after_scan())

    def _rows_after_scan(self) -> int:
        """The number of the last row that scans have made. If NaNs raise, it waits for that row."""
        rows, self.scanned_rows = self.scanned_rows, 0
        if rows and self._alarm.raises:
            self._worker.mark().wait()
        return rows

    def raise_nonfinite(self, up_to_row: int) -> None:
        """With `on_nonfinite="raise"`: raise for the first NaN in the rows up to that number."""
        if (error := self._alarm.take(up_to_row, self.steps.rows)) is not None:
            self.has_cut_a_scan, self.stopped_scans = False, 0
            self._writer.save()
            self.give_warnings()
            raise error

    def give_warnings(self) -> None:
        while self._notices:
            with contextlib.suppress(IndexError):  # Another thread took the last one.
                warn(self._notices.popleft())

    def flush(self) -> None:
        if self._closed or self.is_forked:
            return
        check_not_traced("tracker.flush")
        self.wait_for_scans()
        with self._transition:
            if not self._opened and not self._closed:  # Another thread may have closed it meanwhile.
                self._open()
            self._save(timeout=None)
        self.raise_nonfinite(self.steps.rows)
        self.give_warnings()

    def _save(self, timeout: float | None) -> None:
        if self._opened and not self._closed:
            self._drain(timeout)
            if self._delivery is not None:
                self._delivery.wake(flush=True)
            self._writer.flush(timeout)

    def _drain(self, timeout: float | None) -> bool:
        """Returns whether the worker got through all its jobs."""
        self.steps.end_window()
        closing = self.steps.closed
        self._worker.call(lambda: self.row_maker.look_for_incidents(save_all=True, closing=closing), None)
        if not (is_done := self._worker.mark().wait(timeout)):
            self.notify(f"The device did not finish within {timeout:g} s, so the last rows are not saved.")
        return is_done

    def close(self, failed: bool) -> None:
        if self.is_forked:
            return
        if not failed:
            # A Ctrl-C should not have to wait for a long scan, whose rows so far are saved.
            self.wait_for_scans()
        self.report_stopped_scan()
        with self._transition:
            if not self._opened and not self._closed and not failed:
                self._open()
            # A collective with a dead peer never ends. One process's own device always does.
            self._close(
                failed,
                self.options.close_timeout if self.row_maker.distributed else None,
                self.options.close_timeout,
            )
        if not failed:
            self.raise_nonfinite(self.steps.rows)
        self.give_warnings()

    def _close_at_exit(self) -> None:
        """Runs at interpreter exit, and until then keeps the tracker alive."""
        # At a prompt or in a notebook, an error does not end the program.
        self.close(getattr(sys, "last_value", None) is not self._earlier_error and not hasattr(sys, "ps1"))

    def _close(self, failed: bool, device_timeout: float | None, mirror_timeout: float) -> None:
        first = not self._closed
        if self._opened and first:
            self.steps.closed = True
            try:
                is_drained = self._drain(device_timeout)
            except BaseException:  # After a Ctrl-C in a notebook, training may go on.
                self.steps.closed = False
                raise
            self._worker.stop(wait=is_drained)
        self._closed, self.accepts_rows = True, False
        if self._sigterm is not None:
            self._sigterm.remove()
        self.row_maker.monitor.stop()
        self._writer.drop_claim()
        # If rows remain unsaved this raises, and a later call tries again.
        if self._writer.folders and (first or self._writer.unsaved):
            if first:  # A NaN that has yet to be raised is about to end the program.
                self._failed = failed or self._alarm.has_error
            self._finish_destinations(time.monotonic() + mirror_timeout)
        atexit.unregister(self._close_at_exit)

    def _finish_destinations(self, deadline: float) -> None:
        delivery, self._delivery = self._delivery, None
        if delivery is not None:
            self._writer.save()  # A mirror that is behind catches up from the folder.
            delivery.begin_close(self._failed, deadline)
        with self._writer.finishing(self._failed, deadline):
            if delivery is not None:
                delivery.end_close()

    def _is_busy(self) -> bool:
        return self._transition.locked() or self.steps.lock.locked()

    def _is_preempted(self) -> bool:
        """Whether this process or a peer was told to end, with training still to do."""
        if (total := self.options.total_steps) is not None and self.steps.count >= total:
            return False
        return (self._sigterm is not None and self._sigterm.has_fired) or has_preemption_notice()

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
        atexit.unregister(self._close_at_exit)
        if self._sigterm is not None:
            self._sigterm.remove()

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
