"""The TensorBoard backend.

TensorBoard's readers disagree on how to forget: some obey a START event, and the fast server ignores it. So
rows are taken back by cutting the event files short, and a START event tells the servers that are running.
"""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxlog_tracking.backends.base import BUILT_IN_MEDIA, Backend, RunInfo
from jaxlog_tracking.errors import import_extra
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.format import EVENTS_SUFFIX, METRICS_FILE, TENSORBOARD_DIR, append
from jaxlog_tracking.runs.reader import step_times

if TYPE_CHECKING:
    from jaxlog_tracking.backends.tensorboard_events import RowEvent


class TensorBoardBackend(Backend):
    """Writes event files to `tensorboard/` in the run folder, with the config as hparams.

    After a resume, and at the end if a value was written again, it makes the events agree with the folder.

    >>> from jaxlog_tracking import JaxLogTracker
    >>> with JaxLogTracker(TensorBoardBackend(), dir="first") as tracker:
    ...     tracker.write({"loss": 0.25})
    >>> len(list(tracker.dir.glob("tensorboard/events.out.tfevents.*")))
    1
    """

    accepted_media = BUILT_IN_MEDIA
    fills_gaps_at_start = rewinds_at_start = True
    _has_new_config = False
    _wrong_from: float = math.inf  # The least step for which a key came again, or came late.

    def start(self, run: RunInfo) -> None:
        self.check_can_start(run.live)
        from jaxlog_tracking.backends import tensorboard_events

        self._protos, self._run = tensorboard_events, run
        self._can_replay = run.live and (run.dir / METRICS_FILE).exists()
        self._last_step = run.resume_step or 0
        (run.dir / TENSORBOARD_DIR).mkdir(parents=True, exist_ok=True)
        events = self._protos.find_row_events(self._files())
        if run.resume_step is None:
            self._begin_file(events, min([0, *(event.step for event in events)]))
        elif not self._can_replay:
            self._begin_file(events, run.resume_step + 1)
        else:
            # A killed run leaves events that were abandoned or written again, and rows that never became events.
            shown = {event.step: event.wall_time for event in events}
            stored = step_times(run.dir)
            wrong = [step for step in shown | stored if shown.get(step) != stored.get(step)]
            wrong += [event.step for event in events if event.goes_back]
            self._replay(events, min([run.resume_step, *wrong]), run.resume_step)

    def write(self, row: Row) -> None:
        for key in row.values:
            if row.step <= self._last_step_of.get(key, self._first_step - 1):
                self._wrong_from = min(self._wrong_from, row.step)
            else:
                self._last_step_of[key] = row.step
        self._last_step = max(self._last_step, row.step)
        self._append(self._protos.row_event(row))

    def update_config(self, config: Mapping[str, Any]) -> None:
        self._run, self._has_new_config = dataclasses.replace(self._run, config=config), True

    def close(self, failed: bool) -> None:
        self._path.stat()  # It raises if the folder has been replaced, whose new events must not be cut.
        if self._has_new_config and self._can_replay:
            # TensorBoard keeps the first hparams that it finds, so all is written again.
            old = self._files()
            self._replay(
                [], min(0, *(event.step for event in self._protos.find_row_events(old)), 0), self._last_step
            )
            for path in old:
                path.unlink()
        # One reader would show both values of a step; another drops the later steps of a key that went back.
        if self._wrong_from < math.inf and self._can_replay:
            self._replay(self._protos.find_row_events(self._files()), int(self._wrong_from), self._last_step)
        if self._run.config:
            self._append(self._protos.status_event(failed, self._last_step, time.time()))

    def check_can_start(self, live: bool) -> None:
        import_extra("tensorboardX", "tensorboard")

    def _replay(self, events: Sequence["RowEvent"], first_step: int, last_step: int) -> None:
        """Replace the events from `first_step` on with the folder's rows up to `last_step`."""
        # A cut also takes the rows for earlier steps that came after it.
        while earlier := [late.step for late in _from_step(events, first_step) if late.step < first_step]:
            first_step = min(earlier)
        self._begin_file(events, first_step)
        for row in self._run.read_rows(first_step):
            if row.step > last_step:
                break
            self.write(row)

    def _begin_file(self, events: Sequence["RowEvent"], first_step: int) -> None:
        """Forget the events from `first_step` on. A running server reads only forwards, hence a new file."""
        cut = _from_step(events, first_step)
        if all(event.step >= first_step for event in cut):
            for path, size in {event.path: event.offset for event in reversed(cut)}.items():
                os.truncate(path, size)
        # Readers take the files in the order of their names, and the clock of this host may be behind.
        now = time.time()
        second = max([int(now), *(int(path.name.split(".")[3]) + 1 for path in self._files())])
        self._path = self._run.dir / TENSORBOARD_DIR / f"events.out.tfevents.{second}{EVENTS_SUFFIX}"
        self._first_step, self._wrong_from = first_step, math.inf
        self._last_step_of: dict[str, int] = {}
        self._path.touch()
        self._append(self._protos.version_event(now))
        self._append(self._protos.forget_event(first_step, now))
        if self._run.config:
            self._append(self._protos.config_event(self._run.config, self._files_nearby(), first_step, now))

    def _files(self) -> list[Path]:
        return sorted((self._run.dir / TENSORBOARD_DIR).glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"))

    def _files_nearby(self) -> Iterator[Path]:
        """The event files of the runs and replicas beside this one, which TensorBoard is likely to show with it."""
        outer = self._run.dir.parent if self._run.replica is None else self._run.dir.parent.parent
        with contextlib.suppress(OSError):
            for folders in ("*", "*/replica_*"):
                yield from outer.glob(f"{folders}/{TENSORBOARD_DIR}/events.out.tfevents.*{EVENTS_SUFFIX}")

    def _append(self, event: Any) -> None:
        append(self._path, self._protos.frame(event))


def _from_step(events: Sequence["RowEvent"], first_step: int) -> Sequence["RowEvent"]:
    """The first event that reaches a step, and all that follow it."""
    return events[next((i for i, event in enumerate(events) if event.step >= first_step), len(events)) :]
