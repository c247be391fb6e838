"""The host's side of compiled loops: taking their steps, waiting for them, and stopping them.

A loop from `tracker.scan` runs on after the call has returned, and reports through host callbacks: once when it
begins, and then with each chunk of steps. `RunningLoops` answers those. It stops a loop when a NaN is to be raised, and
`InterruptRelay` lets a Ctrl-C stop one.
"""

import functools
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

import jax
import numpy as np

from jaxlog_tracking.buffers.pack import Layout
from jaxlog_tracking.errors import JaxLogError
from jaxlog_tracking.tracing.hooks import caller_of_callback
from jaxlog_tracking.tracker.alarm import NonFiniteAlarm
from jaxlog_tracking.tracker.steps import Steps
from jaxlog_tracking.tracker.worker import Worker

# A stopped loop returns its carry unchanged, so a `while_loop` around it that waits for a change would never end.
# After this many have been stopped, loops therefore run again.
MOST_STOPPED_LOOPS = 10_000


class RunningLoops:
    """One tracker's compiled loops. The methods for callbacks return whether the loop has to stop.

    Attributes:
        may_be_running: False until a loop or a compiled write has been traced, so that other programs never wait.
        was_stopped: Whether a loop has been stopped for a NaN that is yet to be raised.
    """

    def __init__(
        self, steps: Steps, worker: Worker, alarm: NonFiniteAlarm, notify: Callable[[str], None]
    ) -> None:
        self.may_be_running = self.was_stopped = False
        self._steps, self._worker, self._alarm, self._notify = steps, worker, alarm, notify
        self._steps_owed = 0  # those that the latest loop has announced and not sent yet
        self._stopped = 0  # how many loops have been stopped for the same NaN
        self._last_row = 0  # the number of the last row that a loop has asked for
        self._rows_checked = 0

    def begin(self, steps: int) -> bool:
        """In a callback: a loop of so many steps begins."""
        self.report_early_end()
        self._steps_owed = steps
        InterruptRelay.set_installed(steps > 0)
        return self._answer()

    def receive_steps(self, layout: Layout, words: np.ndarray) -> bool:
        """In a callback: a chunk of steps, whose words have the axes (replica, step, word)."""
        book = self._steps.window.book
        if layout.admitted_by is not book:  # The program was traced for another tracker, or for none.
            try:
                book.admit(layout)
            except JaxLogError as error:
                layout.admitted_by = book
                self._notify(str(error))
        self._steps.add_fetched(words, layout)
        self._steps_owed -= words.shape[1]
        return self._answer()

    def receive_write(self, layout: Layout, words: np.ndarray, replica: int | None) -> bool:
        """In a callback: a write outside any step, whose words have the axes (replica, word)."""
        # After a loop was stopped, all later writes would land on the step at which it was.
        if not self.was_stopped:
            self._steps.write_fetched(words, layout, replica)
            self._last_row = self._steps.rows
        return False

    def _answer(self) -> bool:
        """End a callback: decide whether the loop has to stop, and take note if it stops or has ended."""
        must_stop = self._steps_owed > 0 and self._has_error()
        if must_stop and self._stopped < MOST_STOPPED_LOOPS:
            self._steps_owed, self.was_stopped = 0, True
            self._stopped += 1
        elif must_stop:
            must_stop = self.was_stopped = False
        self._last_row = self._steps.rows
        if self._steps_owed <= 0:
            InterruptRelay.set_installed(False)
        return must_stop

    def _has_error(self) -> bool:
        """Whether a row so far has a NaN that is to be raised. It waits for those rows."""
        if self._alarm.raises and self._steps.rows > self._rows_checked:
            self._rows_checked = self._steps.rows
            self._worker.mark().wait()
        return self._alarm.has_error

    def wait(self) -> None:
        """Wait until no loop is running."""
        # A loop may itself be waiting for the worker.
        if self.may_be_running and not self._worker.is_current:
            try:
                jax.effects_barrier()
            except RuntimeError:  # The error itself is for the code that reads the loop's result.
                self.report_early_end()

    def report_early_end(self) -> None:
        """Warn if the latest loop has not sent all its steps. Call this only when it cannot be running any more."""
        if self._steps_owed > 0:
            self._notify(
                f"A loop from tracker.scan stopped early. Its steps are logged up to step {self._steps.count}, and "
                "those that it ran after that, at most one window, are lost."
            )
        self._steps_owed = 0

    def take_last_row(self) -> int:
        """The number of the last row that loops have asked for since the last call, or 0.

        With `on_nonfinite="raise"`, this waits until that row has been made.
        """
        row, self._last_row = self._last_row, 0
        if row and self._alarm.raises:
            self._worker.mark().wait()
        return row

    def let_run_again(self) -> None:
        """The NaN for which loops were stopped has been raised."""
        self.was_stopped, self._stopped = False, 0


class InterruptRelay:
    """A SIGINT handler for while a loop runs on the main thread, as it does on a CPU.

    There, Python handles a Ctrl-C inside a callback, and JAX turns whatever a callback raises into its own error.
    The loop may be inside the user's own `jax.jit`, where the tracker has no frame in which to catch that error. So
    a trace function raises the `KeyboardInterrupt` again, in the frame that called the compiled program.
    """

    def __init__(self, previous: Callable[[int, FrameType | None], object]) -> None:
        self._previous = previous

    @classmethod
    def set_installed(cls, wanted: bool) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            return
        if isinstance(handler, cls) != wanted:
            signal.signal(signal.SIGINT, handler._previous if isinstance(handler, cls) else cls(handler))

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous(number, frame)
        except BaseException as error:
            self.set_installed(False)
            if (caller := caller_of_callback(frame)) is not None:
                caller.f_trace = functools.partial(raise_error, error=error)
                sys.settrace(lambda *_: None)  # Python turns tracing off again when a trace function raises.
            raise


def raise_error(*_: object, error: BaseException) -> NoReturn:
    raise error
