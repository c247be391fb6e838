"""Delivering rows to backends in the background.

A backend gets its rows in the order in which they were written, on one thread. Whatever it does there,
raise or hang, reaches the other threads only as one report.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from jaxlog_tracking.backends.base import Backend, RunInfo, UnreachableError
from jaxlog_tracking.backends.feed import Feed
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.stored import Place

_RETRY_SECONDS = 5.0


class Mirror:
    """One backend following one run folder.

    Attributes:
        closed: Whether the backend's `close` returned, which vouches for the rows that it was given.
        missed_from: The least step of a row that the backend refused or was never given.
        least_step: The least step of all rows offered.
    """

    def __init__(self, backend: Backend, run: RunInfo, feed: Feed, report: Callable[[str], None]) -> None:
        self.backend, self.run, self.feed, self.report = backend, run, feed, report
        self.started = self.closed = False
        self.missed_from = self.least_step = math.inf
        self._greatest_step = -math.inf
        self._least_late_step = math.inf

    def offer(self, row: Row, size: int, place: Place | None) -> None:
        if row.step < self._greatest_step:
            self._least_late_step = min(self._least_late_step, row.step)
        self._greatest_step = max(self._greatest_step, row.step)
        self.least_step = min(self.least_step, row.step)
        self.feed.offer(row, size, place)

    def deliver(self, in_time: Callable[[], bool]) -> bool:
        """Pass on the next rows. Returns whether there may be more."""
        rows = self.feed.take()
        try:
            for row in rows or ():
                if not in_time():
                    # No row that is still waiting has a lower step than this one, unless it came late.
                    self.miss(min(row.step, self._least_late_step), "was too slow for close_timeout")
                    return False
                with self.guard("write", row.step):
                    # The other mirrors and the folder's backlog hold the same values.
                    self.backend.write(Row(row.step, row.wall_time, dict(row.values)))
        except Exception as error:
            self.miss(self.least_step, f"could not catch up from the run folder ({error})")
        return rows is not None

    def close(self, failed: bool) -> None:
        if self.feed.lost_from < math.inf or (len(self.feed) and self.missed_from == math.inf):
            self.miss(self.least_step, "fell behind while the run folder could not be written")
        with self.guard("close", self.least_step):
            self.backend.close(failed)
            self.closed = True

    def miss(self, step: float, cause: str) -> None:
        self.missed_from = min(self.missed_from, step)
        self.report(cause)

    @contextlib.contextmanager
    def guard(self, method: str, step: float) -> Iterator[None]:
        """Turn an error into a report that rows from `step` on may be missing."""
        try:
            yield
        except BaseException as error:  # Some clients call sys.exit.
            self.miss(step, f"raised {type(error).__name__} in {method} ({error})")


class Courier:
    """The thread that serves some mirrors. It starts at once: no thread can start in an exit hook."""

    def __init__(
        self,
        mirrors: Sequence[Mirror],
        on_started: Callable[[], None],
        on_unreachable: Callable[[Exception], None],
    ) -> None:
        self.mirrors = mirrors
        self.has_started = threading.Event()
        self._on_started, self._on_unreachable = on_started, on_unreachable
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._done = threading.Event()
        self._flush_wanted = self._failed = False
        self._feed_until = math.inf
        threading.Thread(target=self._serve, name="jaxlog-mirror", daemon=True).start()

    def wake(self, *, flush: bool = False) -> None:
        if flush:
            self._flush_wanted = True
        self._wake.set()

    def begin_close(self, failed: bool, deadline: float) -> None:
        # The last part of the time is for `close`, without which no row is known to have arrived.
        now = time.monotonic()
        self._failed, self._feed_until = failed, now + 0.8 * (deadline - now)
        self._closing.set()
        self._wake.set()

    def end_close(self, deadline: float) -> None:
        if not self._done.wait(seconds_until(deadline)):
            for mirror in self.mirrors:
                if not mirror.closed:
                    mirror.report("did not finish within close_timeout")

    def _serve(self) -> None:
        for mirror in self.mirrors:
            self._start(mirror)
        self._on_started()
        self.has_started.set()
        live = [mirror for mirror in self.mirrors if mirror.started]
        closing, patience = False, None
        while not closing:
            idle = not self._wake.wait(patience)
            self._wake.clear()
            closing = self._closing.is_set()
            flush, self._flush_wanted = self._flush_wanted or idle, False
            patience = None if flush else self.mirrors[0].backend._flush_when_idle_for
            busy = live
            while busy := [mirror for mirror in busy if mirror.deliver(self._in_time)]:
                pass
            for mirror in live if flush else ():
                with mirror.guard("flush", mirror.least_step):
                    mirror.backend.flush()
        for mirror in live:
            mirror.close(self._failed)
        self._done.set()

    def _start(self, mirror: Mirror) -> None:
        with mirror.guard("start", -math.inf):
            while not mirror.started and self._in_time():
                try:
                    mirror.backend.start(mirror.run)
                    mirror.started = True
                except UnreachableError as error:
                    if not self._closing.is_set():
                        self._on_unreachable(error)
                    if self._closing.wait(_RETRY_SECONDS):
                        raise
        if not mirror.started:
            mirror.report("did not start within close_timeout")

    def _in_time(self) -> bool:
        return time.monotonic() < self._feed_until


def seconds_until(deadline: float) -> float:
    """A timeout that `threading` accepts, also for a deadline that has passed or never comes."""
    return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX / 2)
