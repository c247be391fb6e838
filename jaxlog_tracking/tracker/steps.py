"""Counting steps and cutting them into windows, on whichever thread makes the call.

Nothing is computed here. When a window ends or its tapes fill up, `Steps` hands the tapes to the worker thread, as a
job for `Windows`. Rows outside the windows are queued here too, so that all rows are made in the order of the calls.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxlog_tracking.buffers.pack import Layout
from jaxlog_tracking.buffers.tape import MAX_CALLS, Push, Window
from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.media import Media
from jaxlog_tracking.tracker.monitor import Monitor, Reading
from jaxlog_tracking.tracker.rows import RowRequest
from jaxlog_tracking.tracker.windows import CompiledRow, SingleRow, WindowEnd, Windows
from jaxlog_tracking.tracker.worker import Worker, fence

_OVERTAKEN = "Another thread called close() during this call, which is not logged."


class Steps:
    """The count of training steps, and the window that is open.

    Methods take `lock` themselves. It is never held during a dispatch, which may run the user's callbacks.

    Attributes:
        count: The steps so far.
        rows: The number of rows requested so far.
        aggregates: False for the backend `"none"`, which only counts.
    """

    def __init__(self, windows: Windows, worker: Worker, monitor: Monitor, aggregates: bool) -> None:
        options = windows.options
        self.every, self.aggregates = options.every, aggregates
        self.window = Window(options.selection, windows.row_maker.keys.of_run)
        self.count = self.rows = 0
        self.closed = False
        self._waits_for_rows = options.on_nonfinite == "raise"
        self.lock = threading.Lock()
        self.windows, self.worker, self._monitor = windows, worker, monitor
        self._reading: Reading = {}  # when the open window began
        self._window_start = 0
        self._last_news = time.perf_counter()  # when a window last ended, or a phase
        self._ends: dict[int, float] = {}  # when steps ended that are added only afterwards
        self._mid_step = False  # whether the window holds values of the step in progress

    def start_at(self, count: int) -> None:
        self.count = self._window_start = count

    def tape_capacity(self, advance: bool) -> int:
        """How many calls a new tape should hold, to be fetched once per window."""
        return self.every if advance else MAX_CALLS

    def add(self, pushes: Sequence[Push], advance: bool) -> tuple[int, threading.Event] | None:
        """Add one call.

        With `on_nonfinite="raise"`, a call that ends a window returns the number of rows before that window, and an
        event that is set once they are made. Any other call returns `None`.
        """
        with self.lock:
            if self.closed:
                raise JaxLogRuntimeError(_OVERTAKEN)
            window, step, earlier = self.window, self.count + 1, None
            self._mid_step = True
            window.add(pushes, step)
            if advance:
                self.count, self._mid_step = step, False
            if advance and not step % self.every and self.aggregates:
                if self._waits_for_rows:
                    earlier = self.rows, self.worker.mark()
                ended = self._ends.get(step)
                is_timed = ended is not None or any(after is not None for *_, after in pushes[:1])
                self._end_window(None if is_timed else fence(), ended)
            elif window.crowded:
                self._fold(window, self.windows.fold)
            else:
                return None
        self.worker.keep_up()
        return earlier

    def add_fetched(self, words: np.ndarray, layout: Layout, times: np.ndarray | None = None) -> None:
        """Add the steps of a compiled loop. `words` has the axes (replica, step, word).

        `times` has the time at which each step ended, if that is not now.
        """
        with self.lock:
            if self.closed and times is not None:
                raise JaxLogRuntimeError(_OVERTAKEN)
            first = self.count
            while words.shape[1]:
                now, words = words[:, : self.steps_left()], words[:, self.steps_left() :]
                steps = range(self.count + 1, self.count + 1 + now.shape[1])
                self.window.add_fetched(now.reshape(len(now), now[0].size), layout, steps)
                self.count, self._mid_step = steps[-1], False
                if self.count % self.every:
                    self._fold(self.window, self.windows.fold)
                else:
                    self._end_window(None, None if times is None else float(times[self.count - first - 1]))
        self.worker.keep_up()

    def times_of(self, steps: int) -> np.ndarray:
        """When each of so many steps ended, if they took equally long and filled the time since the last news."""
        began, self._last_news = self._last_news, time.perf_counter()
        return np.linspace(began, self._last_news, steps + 1)[1:]

    @contextlib.contextmanager
    def catching_up(self, steps: int) -> Iterator[None]:
        """A block that adds so many steps, which have ended already, as `times_of` says."""
        self._ends = dict(enumerate(self.times_of(steps).tolist(), self.count + 1))
        try:
            yield
        finally:
            self._ends = {}

    def skip(self, steps: int) -> None:
        """Count steps that log nothing."""
        with self.lock:
            self.count += steps

    def steps_left(self) -> int:
        """The number of steps until the open window ends."""
        return self.every - self.count % self.every

    def end_window(self) -> None:
        """End the open window early, unless it is empty."""
        with self.lock:
            if self.aggregates and (self._mid_step or self.count > self._window_start or self.window.tapes):
                self._end_window(fence())

    def request_single_row(self, window: Window, make: Callable[..., object]) -> None:
        """Have the worker call `make(tapes, request)` with the tapes of a phase or a write."""
        with self.lock:
            if self.closed and not self.worker.is_current:
                raise JaxLogRuntimeError(_OVERTAKEN)
            # The row shows the latest label, and comes after the writes in earlier steps. Both are still on tapes.
            layouts = (layout for tape in self.window.tapes for layout, *_ in tape.calls[-1:])
            if any(layout.label or layout.writes for layout in layouts):
                self._fold(self.window, self.windows.fold)
            self.worker.submit(functools.partial(make, request=self._request(self.count)), window)
        self.worker.hurry()
        self.worker.keep_up()

    def write(self, window: Window, replica: int | None, media: Mapping[str, Media]) -> None:
        """Make a row of the one call in `window`. For one `replica`, its values have no axis of replicas."""
        self.request_single_row(window, SingleRow(self.windows, window.selection, replica, media).end)

    def write_fetched(self, words: np.ndarray, layout: Layout, replica: int | None) -> None:
        """A write from compiled code. `words` has the axes (replica, word)."""
        window = Window(self.window.selection, {})
        window.add_fetched(words if replica is None else words[replica, None], layout, range(1))
        self.request_single_row(window, CompiledRow(self.windows, window.selection, replica).end)

    def when_device_is_here(self, run: Callable[[int], object]) -> None:
        """Have the worker call `run(count)`, with its clock at the time when the device reaches this point."""
        count, after = self.count, fence()
        self._last_news = asked = time.perf_counter()

        def job() -> None:
            self.windows.clock.catch_up(asked, [after])
            run(count)

        self.worker.call(job, after)

    def hand_over(self, window: Window, row: SingleRow) -> None:
        """Have the tapes of a phase folded before it ends."""
        with self.lock:
            self._fold(window, row.fold)
        self.worker.keep_up()

    def _fold(self, window: Window, fold: Callable[..., None]) -> None:
        # Folding makes the rows of the writes inside the steps. They share the number of the next row.
        self.worker.submit(
            functools.partial(fold, request=RowRequest(self.rows + 1, self.count, 0.0)), window
        )

    def _request(self, count: int, after: jax.Array | None = None) -> RowRequest:
        self.rows += 1
        return RowRequest(self.rows, count, time.perf_counter(), after, self.worker.is_current)

    def _end_window(self, after: jax.Array | None, ended: float | None = None) -> None:
        began = self._reading
        if self._monitor.is_on or self._monitor.timers:
            self._reading = self._monitor.read()
        end = WindowEnd(self.count - self._window_start, self._mid_step, (began, self._reading))
        request = self._request(self.count + self._mid_step, after)
        if ended is None:
            self._last_news = request.asked
        else:
            request = request._replace(asked=ended)
        self.worker.submit(functools.partial(self.windows.end, request=request, end=end), self.window, after)
        self._window_start, self._mid_step = self.count, False
