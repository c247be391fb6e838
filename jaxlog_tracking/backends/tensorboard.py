"""The TensorBoard mirror."""

import math
import os
import time
from pathlib import Path
from typing import Any

from jaxlog_tracking.backends.base import Backend, RunInfo
from jaxlog_tracking.errors import import_extra
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.format import EVENTS_SUFFIX, METRICS_FILE, TENSORBOARD_DIR
from jaxlog_tracking.runs.stored import merged_rows, step_times
from jaxlog_tracking.runs.table import append


class TensorBoardBackend(Backend):
    """Writes event files to `tensorboard/` in the run folder, with the config as hparams.

    After a resume, and at the end if a value was written again, it makes the events agree with the folder.

    >>> from jaxlog_tracking import JaxLogTracker
    >>> with JaxLogTracker(TensorBoardBackend(), dir="first") as tracker:
    ...     tracker.write({"loss": 0.25})
    >>> len(list(tracker.dir.glob("tensorboard/events.out.tfevents.*")))
    1
    """

    _fills_gaps = True

    def start(self, run: RunInfo) -> None:
        self._check_setup()
        from jaxlog_tracking.backends import tensorboard_events

        self._events, self._run = tensorboard_events, run
        self._last_step_of: dict[str, int] = {}
        self._wrong_from = math.inf
        folder = run.dir / TENSORBOARD_DIR
        folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(folder.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"))
        shown = self._events.shown_rows(earlier)
        self._path = _next_path(folder, earlier)
        append(self._path, self._events.frame(self._events.version_event(time.time())), create=True)

        kept_until = -math.inf if run.resume_step is None else run.resume_step
        stored = step_times(run.dir) if self._has_table() else shown
        kept = {step: wall_time for step, wall_time in stored.items() if step <= kept_until}
        wrong = [step for step in shown | kept if shown.get(step) != kept.get(step)]
        self._last_step = run.resume_step or 0
        if run.resume_step is not None:
            # The row of a checkpoint's own step may be followed by values that the killed run also wrote.
            wrong.append(run.resume_step)
        # Without a table there is nothing to write again.
        first = min(wrong, default=0) if self._has_table() or run.resume_step is None else run.resume_step + 1
        self._rewrite(first, kept_until)

    def write(self, row: Row) -> None:
        for key in row.values:
            if row.step <= self._last_step_of.get(key, self._written_before):
                self._wrong_from = min(self._wrong_from, row.step)
            else:
                self._last_step_of[key] = row.step
        self._last_step = max(self._last_step, row.step)
        self._append(self._events.row_event(row))

    def close(self, failed: bool) -> None:
        # One reader shows both values of a step, and another drops the later steps of a key that went back.
        if self._wrong_from < math.inf and self._has_table():
            self._rewrite(int(self._wrong_from), math.inf)
        if self._run.config:
            self._append(self._events.status_event(failed, self._last_step, time.time()))

    def _check_setup(self) -> None:
        import_extra("tensorboardX", "tensorboard")

    def _rewrite(self, first_step: int, last_step: float) -> None:
        """Replace what TensorBoard has from `first_step` on with the folder's rows up to `last_step`."""
        self._append(self._events.forget_event(first_step, time.time()))
        if self._run.config:
            self._append(self._events.config_event(self._run.config, first_step, time.time()))
        self._last_step_of, self._written_before = {}, first_step - 1
        if first_step <= last_step and self._has_table():
            for row in merged_rows(self._run.dir, first_step):
                if row.step > last_step:
                    break
                self.write(row)

    def _has_table(self) -> bool:
        return (self._run.dir / METRICS_FILE).exists()

    def _append(self, event: Any) -> None:
        append(self._path, self._events.frame(event))


def _next_path(folder: Path, earlier: list[Path]) -> Path:
    # Readers take the files in the order of their names, and the clock of this host may be behind.
    second = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in earlier)])
    return folder / f"events.out.tfevents.{second}.{os.getpid()}{EVENTS_SUFFIX}"
