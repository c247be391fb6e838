"""Counting steps and cutting them into windows, on whichever thread makes the call."""

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxlog_tracking.buffers.fold import Totals
from jaxlog_tracking.buffers.pack import Layout
from jaxlog_tracking.buffers.tape import MAX_CALLS, Push, Tape, Window
from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.media import Media
from jaxlog_tracking.tracker.clock import fence
from jaxlog_tracking.tracker.options import Options
from jaxlog_tracking.tracker.worker import RowMaker, RowRequest, Worker

_OVERTAKEN = "Another thread called close() during this call, which is not logged."


class Steps:
    """The count of training steps, and the window that is open.

    Methods take `lock` themselves. It is never held during a dispatch, which may run the user's callbacks.

    Attributes:
        count: The steps so far.
        rows: The number of rows requested so far.
        aggregates: False for the backend `"none"`, which only counts.
    """

    def __init__(self, options: Options, worker: Worker, row_maker: RowMaker, aggregates: bool) -> None:
        self.every, self.aggregates = options.every, aggregates
        self.window, self._replicas = Window(options.selection, {}), options.replicas
        self.count = self.rows = 0
        self.closed = False
        self._marks_windows = options.on_nonfinite == "raise"
        self.lock = threading.Lock()
        self._worker, self._row_maker = worker, row_maker
        self._window_start = 0
        self._mid_step = False  # whether the window holds values of the step in progress

    def start_at(self, count: int) -> None:
        self.count = self._window_start = count

    def tape_capacity(self, advance: bool) -> int:
        """How many calls a new tape should hold, to be fetched once per window."""
        return self.every if advance else MAX_CALLS

    def add(self, pushes: Sequence[Push], advance: bool) -> tuple[int, threading.Event] | None:
        """Add one call.

        If NaNs raise and it ends a window, this returns the number of earlier rows, and an event that is set once
        they are made.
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
                if self._marks_windows:
                    earlier = self.rows, self._worker.mark()
                self._end_window(None if pushes and pushes[0].after is not None else fence())
            elif window.crowded:
                self._fold(window)
            else:
                return None
        self._worker.keep_up()
        return earlier

    def add_fetched(self, words: np.ndarray, layout: Layout) -> None:
        """Add the steps of a compiled loop. `words` has the axes (replica, step, word)."""
        with self.lock:
            while words.shape[1]:
                now, words = words[:, : self.steps_left()], words[:, self.steps_left() :]
                steps = range(self.count + 1, self.count + 1 + now.shape[1])
                self.window.add_fetched(now.reshape(len(now), now[0].size), layout, steps)
                self.count, self._mid_step = steps[-1], False
                if self.count % self.every:
                    self._fold(self.window)
                else:
                    self._end_window(None)
        self._worker.keep_up()

    def skip(self, steps: int) -> None:
        with self.lock:
            self.count += steps

    def steps_left(self) -> int:
        """The number of steps until the open window ends."""
        return self.every - self.count % self.every

    def end_window(self) -> None:
        with self.lock:
            if self.aggregates and (self._mid_step or self.count > self._window_start or self.window.tapes):
                self._end_window(fence())

    def request_single_row(self, window: Window, make: Callable[..., object]) -> None:
        """Have `make(tapes, request)` turn another window into a row, once the latest label is known."""
        with self.lock:
            if self.closed:
                raise JaxLogRuntimeError(_OVERTAKEN)
            layouts = (tape.calls[-1].layout for tape in self.window.tapes if tape.calls)
            if any(layout.label or layout.writes for layout in layouts):
                self._fold(self.window)
            self._worker.submit(functools.partial(make, request=self._request(self.count)), window)
        self._worker.hurry()
        self._worker.keep_up()

    def write(self, window: Window, replica: int | None, media: Mapping[str, Media]) -> None:
        """Make a row of the one call in `window`. For one `replica`, its values have no axis of replicas."""

        def make_row(tapes: Sequence[Tape], request: RowRequest) -> None:
            totals, only = (Totals(self._replicas), None) if replica is None else (Totals(), [replica])
            self._row_maker.fold(tapes, request, totals)
            self._row_maker.make_single_row(
                totals, request, selection=window.selection, media=media, only=only
            )

        self.request_single_row(window, make_row)

    def write_fetched(self, words: np.ndarray, layout: Layout, replica: int | None) -> None:
        """A write from compiled code. `words` has the axes (replica, word)."""
        window = Window(self.window.selection, {})
        window.add_fetched(words if replica is None else words[replica, None], layout, range(1))
        self.write(window, replica, {})

    def when_device_is_here(self, run: Callable[[int], object]) -> None:
        """Have the worker call `run(count)`, with its clock at the time when the device reaches this point."""
        request = RowRequest(self.rows, self.count, time.perf_counter(), fence())

        def job() -> None:
            self._row_maker.catch_up(request)
            run(request.steps_so_far)

        self._worker.call(job, request.fence)

    def hand_over(self, window: Window, totals: Totals) -> None:
        """Have a phase's tapes folded."""
        with self.lock:
            self._fold(window, totals)
        self._worker.keep_up()

    def _fold(self, window: Window, totals: Totals | None = None) -> None:
        # Writes inside the steps make rows now, which count as part of the next one.
        request = RowRequest(self.rows + 1, self.count, 0.0)
        self._worker.submit(functools.partial(self._row_maker.fold, request=request, totals=totals), window)

    def _request(self, count: int, after: jax.Array | None = None) -> RowRequest:
        self.rows += 1
        return RowRequest(self.rows, count, time.perf_counter(), after)

    def _end_window(self, after: jax.Array | None) -> None:
        request, steps = self._request(self.count + self._mid_step, after), self.count - self._window_start
        request = request._replace(reading=self._row_maker.monitor.read())
        job = functools.partial(
            self._row_maker.end_window, request=request, steps=steps, mid_step=self._mid_step
        )
        self._worker.submit(job, self.window, after)
        self._window_start, self._mid_step = self.count, False
