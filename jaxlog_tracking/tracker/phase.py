"""A block of calls, such as an evaluation, that makes one row of its own."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from jaxlog_tracking.buffers.totals import Totals
from jaxlog_tracking.buffers.window import Lane, Packed, Window
from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.rows import Value
from jaxlog_tracking.tracker.hosts import from_process_0
from jaxlog_tracking.tracker.reporter import Moment, Reporter, by_key
from jaxlog_tracking.tracker.timeline import Timeline


class Phase:
    """What `with tracker.phase(name)` gives."""

    def __init__(self) -> None:
        self._result: Future[dict[str, Any]] | None = None

    @property
    def result(self) -> dict[str, Any]:
        """After the block: `{key without the prefix: float}`. Reading it waits for the device."""
        if self._result is None:
            raise JaxLogRuntimeError(
                "A phase has a result only after its with block has ended without an error."
            )
        return self._result.result()


class OpenPhase:
    """Takes the place of the timeline for one thread's calls."""

    aggregates = True

    def __init__(
        self, prefix: str, window: Window, timeline: Timeline, reporter: Reporter, replicas: int | None
    ) -> None:
        self.prefix, self.window = prefix, window
        self.labelled = False  # whether a call in it had `step=`
        self.handle = Phase()
        self._timeline, self._reporter, self._replicas = timeline, reporter, replicas
        self._totals = Totals(replicas)
        self._steps = 0  # of its own, for "last"
        self._began = time.perf_counter()

    def add(self, packed: Sequence[Packed], advance: bool) -> None:
        self.window.add(packed, self._steps + 1)
        self._steps += advance
        if self.window.crowded:
            self._timeline.hand_over(self.window, lambda lanes: self._reporter.fold(lanes, self._totals))

    def finish(self) -> None:
        result: Future[dict[str, Any]] = Future()

        def make_row(lanes: Sequence[Lane], moment: Moment) -> None:
            try:
                self._reporter.fold(lanes, self._totals)
                values = self._reporter.single_row(
                    self._totals, moment, began=self._began, prefix=self.prefix, own_label=self.labelled
                )
                result.set_result(by_key([_as_floats(own) for own in values], self._replicas))
            except Exception as error:
                result.set_exception(error)
                raise

        self._timeline.single_row(self.window, make_row)
        self.handle._result = result
        if self._reporter.distributed:
            self.handle._result = Future()
            self.handle._result.set_result(from_process_0(result.result()))


def _as_floats(values: dict[str, Value]) -> dict[str, Value]:
    return {key: float(value) if isinstance(value, int) else value for key, value in values.items()}
