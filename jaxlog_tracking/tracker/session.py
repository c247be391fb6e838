"""A tracker's life: opening at first use, what each call does before and after its work, and closing.

Nothing is created before the first use, because a tracker may be made before `jax.distributed.initialize`,
and until then no process knows whether it is the one that writes.
"""

import contextlib
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxlog_tracking.backends.output import Output, resolve_backends
from jaxlog_tracking.buffers.selection import Selection
from jaxlog_tracking.buffers.tracing_state import check_not_traced
from jaxlog_tracking.buffers.window import KeyBook, Packed, Window
from jaxlog_tracking.errors import JaxLogRuntimeError, JaxLogValueError, JaxLogWarning, check_count
from jaxlog_tracking.tracker.exits import ExitHook, SigtermHook, after_fork
from jaxlog_tracking.tracker.hosts import is_distributed
from jaxlog_tracking.tracker.nonfinite import NonFiniteWatch
from jaxlog_tracking.tracker.phase import OpenPhase, Phase
from jaxlog_tracking.tracker.reporter import Reporter
from jaxlog_tracking.tracker.timeline import Timeline
from jaxlog_tracking.tracker.worker import Worker

# Schedulers follow SIGTERM with SIGKILL after about 30 seconds.
_SIGTERM_SECONDS = 10.0


class _PerThread(threading.local):
    phase: OpenPhase | None = None


class Session:
    def __init__(
        self,
        backend: Any,
        *,
        every: int,
        step_key: str | None,
        selection: Selection,
        on_nonfinite: str,
        flush_on_sigterm: bool,
        replicas: int | None,
        close_timeout: float,
        resume: bool,
        start_step: int | None,
        **output_options: Any,
    ) -> None:
        self.step_key, self.selection = step_key, selection
        self.replicas = None if replicas is None else check_count("replicas", replicas, 1)
        self.every = check_count("every", every, 1)
        self.has_scanned = False
        self.scanned_rows = 0  # the number of the last row that a scan has made, until the next call
        self.accepts_rows = True  # until it is closed, and not in a forked child
        self._notices: deque[str] = deque()
        self.notify = self._notices.append  # from any thread; the user's next call gives the warning
        self._watch = NonFiniteWatch(on_nonfinite, self.notify)
        self._exit_hook = ExitHook(self.close)
        self._sigterm = SigtermHook(self._save_on_sigterm, self._is_busy) if flush_on_sigterm else None
        self._close_timeout, self._resumes_from_folder = close_timeout, resume and start_step is None
        self._opened = self._closed = self._forked = False
        self._transition = threading.Lock()  # held while opening, flushing or closing
        self._thread = _PerThread()
        self._worker = Worker(self.notify)
        self.reporter = Reporter(selection, self.replicas, step_key, self._watch, self.notify)
        backends = resolve_backends(backend, self.notify)
        window = Window(selection, KeyBook())
        self.timeline = Timeline(self.every, window, self._worker, self.reporter, backends is not None)
        self.timeline.marks_windows = self._watch.raises
        output = Output(
            backends or [],
            replicas=replicas,
            close_timeout=close_timeout,
            resume=resume,
            start_step=start_step,
            notify=self.notify,
            at_exit=self._exit_hook,
            **output_options,
        )
        self.dir = output.dir
        self.output = None if backends is None else output
        # Once processes have joined, process 0 may have made the folder that this one would object to.
        if backends is not None and not jax.distributed.is_initialized():
            output.check()
        self.timeline.start_at(output.start_count)
        after_fork(self._become_inert)
        if self._sigterm is not None:
            self._sigterm.install()

    def begin(self, call: str) -> Timeline | OpenPhase | None:
        """Before a call: where its values go, or `None` in a forked child, which logs nothing."""
        check_not_traced(call)
        if not self._opened or not self.accepts_rows:
            if self._forked:
                return None
            self.open(call)
        if self.has_scanned:
            self.wait_for_scans()
            self.raise_nonfinite(self._rows_after_scan())
        return self._thread.phase or self.timeline

    def commit(self, target: Timeline | OpenPhase, packed: Sequence[Packed], advance: bool) -> None:
        """After a call's dispatch."""
        earlier = target.add(packed, advance)
        if earlier is not None:
            # Waiting for the window before this one makes the point of raising the same in every run.
            rows, saved = earlier
            saved.wait()
            self.raise_nonfinite(rows)
        if self._notices:
            self.give_warnings()

    @property
    def in_phase(self) -> bool:
        return self._thread.phase is not None

    def current_window(self) -> Window:
        return (self._thread.phase or self.timeline).window

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[Phase]:
        self.begin("tracker.phase")
        outer = self._thread.phase
        prefix = f"{outer.prefix if outer else ''}{name}/"
        window = Window(self.selection.under(prefix), KeyBook())
        phase = self._thread.phase = OpenPhase(prefix, window, self.timeline, self.reporter, self.replicas)
        try:
            yield phase.handle
        finally:
            self._thread.phase = outer
        if self.begin("tracker.phase") is not None:
            phase.finish()
            self.give_warnings()

    def open(self, call: str) -> None:
        with self._transition:
            if self._closed:
                raise JaxLogRuntimeError(
                    f"{call} was called after close(). To add to this run, make a new tracker with resume=True."
                )
            if not self._opened:
                self._open()

    def _open(self) -> None:
        self.reporter.distributed = distributed = is_distributed()
        if self.output is not None:
            if distributed and self._resumes_from_folder:
                raise JaxLogValueError(
                    "With several processes, resume=True needs start_step: only process 0 reads the run "
                    "folder, and all must count from the same step. Pass your checkpoint's step, or 0."
                )
            if not distributed or jax.process_index() == 0:
                self.output.check()
                self.output.open()
                self.timeline.start_at(self.output.start_count)
                self.reporter.output = self.output
                if self.output.start_label is not None:
                    self.reporter.labels = [self.output.start_label] * (self.replicas or 1)
        self._worker.start()
        self._exit_hook.register()
        self._opened = True

    def wait_for_scans(self) -> None:
        # A computation that failed is for the code that reads its result to report.
        with contextlib.suppress(RuntimeError):
            if self.has_scanned and not self._forked:
                jax.effects_barrier()

    def _rows_after_scan(self) -> int:
        """The rows that scans have made, once they are saved, if an error is due for them."""
        rows, self.scanned_rows = self.scanned_rows, 0
        if rows and self._watch.raises:
            self._worker.mark().wait()
        return rows

    def raise_nonfinite(self, up_to_row: int) -> None:
        if (error := self._watch.take(up_to_row, self.timeline.rows)) is not None:
            self.give_warnings()
            raise error

    def give_warnings(self) -> None:
        while self._notices:
            with contextlib.suppress(IndexError):  # Another thread took the last one.
                warnings.warn(self._notices.popleft(), JaxLogWarning, stacklevel=_level_of_user())

    def flush(self) -> None:
        if self._closed or self._forked:
            return
        check_not_traced("tracker.flush")
        self.open("tracker.flush")
        self.wait_for_scans()
        with self._transition:
            self._save(timeout=None)
        self.raise_nonfinite(self.timeline.rows)
        self.give_warnings()

    def _save(self, timeout: float | None) -> None:
        if self._opened and not self._closed:
            self._drain(timeout)
            if self.reporter.output is not None:
                self.reporter.output.flush()

    def _drain(self, timeout: float | None) -> None:
        self.timeline.end_window()
        if not self._worker.mark().wait(timeout):
            self.notify(f"The device did not finish within {timeout:g} s, so the last rows are not saved.")

    def close(self, failed: bool) -> None:
        if self._forked:
            return
        if not failed:
            # A Ctrl-C should not have to wait for a long scan, whose rows so far are saved.
            self.wait_for_scans()
        with self._transition:
            if not self._opened and not self._closed and not failed:
                self._open()
            # A collective with a dead peer never ends. One process's own device always does.
            self._close(failed, self._close_timeout if self.reporter.distributed else None)
        if not failed:
            self.raise_nonfinite(self.timeline.rows)
        self.give_warnings()

    def _close(self, failed: bool, device_timeout: float | None, mirror_timeout: float | None = None) -> None:
        if self._opened and not self._closed:
            self.timeline.closed = True
            try:
                self._drain(device_timeout)
            except BaseException:  # After a Ctrl-C in a notebook, training may go on.
                self.timeline.closed = False
                raise
            self._worker.stop()
        self._closed, self.accepts_rows = True, False
        if self._sigterm is not None:
            self._sigterm.remove()
        if self.output is not None:
            self.output.close(failed, mirror_timeout)
        self._exit_hook.unregister()

    def _is_busy(self) -> bool:
        return self._transition.locked() or self.timeline.lock.locked()

    def _save_on_sigterm(self, fatal: bool) -> None:
        timeout = min(self._close_timeout, _SIGTERM_SECONDS)
        with self._transition:
            if fatal:
                self._close(True, _SIGTERM_SECONDS, timeout)
            else:
                self._save(_SIGTERM_SECONDS)

    def _become_inert(self) -> None:
        self._forked, self.accepts_rows = True, False
        self._exit_hook.unregister()
        if self._sigterm is not None:
            self._sigterm.remove()


def _level_of_user() -> int:
    """The `stacklevel`, for the caller, of the first frame outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("jaxlog_tracking.", "contextlib")):
        frame, level = frame.f_back, level + 1
    return level
