"""The mean of a tracker's replicas as one run, for a sweep that needs a single objective."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxlog_tracking.backends.base import Backend, RunInfo
from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.media import Media
from jaxlog_tracking.rows import Row


@dataclasses.dataclass
class _Sum:
    """The rows that some of the replicas have for one call."""

    rows: int = 0
    steps: int = 0
    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)

    def add(self, row: Row) -> None:
        self.rows += 1
        self.steps += row.step
        for key, value in row.values.items():
            if isinstance(value, int | float):
                self.totals[key] = self.totals.get(key, 0) + value
                self.counts[key] = self.counts.get(key, 0) + 1

    def mean(self, wall_time: float) -> Row:
        values = {key: total / self.counts[key] for key, total in self.totals.items()}
        return Row(self.steps // self.rows, wall_time, values)


class ReplicaMean(Backend):
    """Follows every replica, and gives `target` one run with the mean of their numbers.

    Like any backend it is copied for each replica. The copies share one thread, the target and the sums.
    """

    accepted_media = (Media,)  # They are left out without a warning, as each replica's own run shows them.

    def __init__(self, target: Backend, configs: Sequence[Mapping[str, Any]]) -> None:
        self._target, self._rows_per_mean = target, len(configs)
        self._config = {
            key: value
            for key, value in configs[0].items()
            if all(one.get(key, ...) == value for one in configs)
        }
        self._started: set[int | None] = set()
        self._sums: dict[tuple[float, int], _Sum] = {}

    def start(self, run: RunInfo) -> None:
        self._replica, self._call = run.replica, (0.0, 0)
        if run.replica == 0:
            whole = dataclasses.replace(
                run, dir=run.dir.parent, name=str(run.group), replica=None, group=None, _described={}
            )
            self._target.start(
                dataclasses.replace(whole, config=self._config, resume_step=None, read_rows=lambda first: ())
            )
        elif not self._started:
            raise JaxLogRuntimeError("The run for the mean has not started.")
        self._started.add(run.replica)

    def write(self, row: Row) -> None:
        # The rows of one call have the same time. With a coarse clock, so may those of the next.
        self._call = row.wall_time, self._call[1] + 1 if row.wall_time == self._call[0] else 0
        total = self._sums.setdefault(self._call, _Sum())
        total.add(row)
        if total.rows == self._rows_per_mean and self._sums.pop(self._call).totals:
            self._target.write(total.mean(row.wall_time))

    def flush(self) -> None:
        if self._replica == 0:
            self._target.flush()

    def close(self, failed: bool) -> None:
        if self._replica == 0:
            self._target.close(failed)

    def is_worth_retrying(self, error: Exception) -> bool:
        return self._target.is_worth_retrying(error)
