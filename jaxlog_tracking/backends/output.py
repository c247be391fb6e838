"""Where a tracker's rows go: into the run folder at once, and from there to the mirrors in the background.

`write` never raises and never waits for a mirror. Rows that the folder cannot take are kept and retried, and
`flush` and `close` raise while any remain.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence

from jaxlog_tracking.backends.base import Backend, RunInfo
from jaxlog_tracking.backends.fanout import Fanout
from jaxlog_tracking.backends.mirror import seconds_until
from jaxlog_tracking.backends.registry import resolve_backends as resolve_backends
from jaxlog_tracking.errors import JaxLogValueError, check_count
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.lock import FolderLock, live_writer_error
from jaxlog_tracking.runs.place import check_writable, explaining_os_errors
from jaxlog_tracking.runs.plan import RunPlan
from jaxlog_tracking.runs.restart import Progress
from jaxlog_tracking.runs.store import RunStore
from jaxlog_tracking.runs.writer import row_size

# The folders of this process that are spoken for, also before they exist.
_claims: weakref.WeakValueDictionary[tuple[int, str], "Output"] = weakref.WeakValueDictionary()


class Output:
    """The run folders and mirrors of one tracker. Nothing on disk changes before `open`.

    Attributes:
        dir: The run folder, or the folder of the replicas' run folders.
        start_count: The count of steps from which to go on. Set by `check`, and again by `open`.
        start_label: The label of the last row that a resumed run keeps, if it has one.
    """

    def __init__(
        self,
        backends: Sequence[Backend],
        *,
        dir: str | os.PathLike[str] | None = None,
        project: str | None = None,
        name: str | None = None,
        config: object = None,
        total_steps: int | None = None,
        resume: bool = False,
        start_step: int | None = None,
        overwrite: bool = False,
        replicas: int | None = None,
        close_timeout: float = 60,
        notify: Callable[[str], None],
        at_exit: Callable[[], object] | None = None,
    ) -> None:
        if not isinstance(close_timeout, int | float) or not close_timeout >= 0:
            raise JaxLogValueError(f"close_timeout takes seconds, 0 or more, and got {close_timeout!r}.")
        self._plan = RunPlan(
            dir=dir,
            project=project,
            name=name,
            config=config,
            resume=resume,
            start_step=start_step,
            overwrite=overwrite,
            replicas=replicas,
        )
        self.dir = self._plan.dir
        self._set_start([Progress()])
        self._total_steps = None if total_steps is None else check_count("total_steps", total_steps, 0)
        self._backends, self._close_timeout = backends, close_timeout
        self._notify, self._at_exit = notify, at_exit
        self._claim = (os.getpid(), os.path.realpath(self.dir))
        self._opened: tuple[RunStore, Fanout] | None = None
        self._closing = threading.RLock()
        self._closed = self._failed = False

    def check(self) -> None:
        """Raise what `open` would, and change nothing."""
        if _claims.get(self._claim, self) is not self:
            raise live_writer_error(self.dir)
        with explaining_os_errors(self.dir):
            check_writable(self.dir)
            FolderLock(self.dir).check()
            self._set_start(self._plan.inspect())
        for backend in self._backends:
            backend._check_setup()
        _claims[self._claim] = self

    def open(self) -> None:
        """Lock the folder, create, replace or rewind it, and start the mirrors."""
        store = RunStore(self._plan, self._notify)
        self._set_start([writer.progress for writer in store.writers])
        shared = RunInfo(
            dir=self.dir,
            name=self.dir.name,
            start_count=self.start_count,
            live=True,
            close_timeout=self._close_timeout,
            total_steps=self._total_steps,
            notify=self._notify,
        )
        self._opened = store, Fanout(self._backends, store, shared, self._at_exit)

    def write(self, rows: Sequence[Row], reducers: Mapping[str, str]) -> None:
        """Take one row for each replica, and the reducers of the keys that are new."""
        if self._opened is None or self._closed:
            return
        store, fanout = self._opened
        for replica, (writer, row) in enumerate(zip(store.writers, rows, strict=True)):
            if reducers:
                with writer.editing_manifest() as manifest:
                    manifest.reducers.update(reducers)
            size = row_size(row)
            fanout.offer(replica, row, size, writer.add(row, size))
        store.save_soon()
        fanout.wake()

    def flush(self) -> None:
        """On return, the folder holds every row. The mirrors are asked to flush, and not waited for."""
        if self._opened is None or self._closed:
            return
        store, fanout = self._opened
        saved = store.save()
        fanout.wake(flush=True)
        store.raise_if_lost(saved)

    def close(self, failed: bool, timeout: float | None = None) -> None:
        """Finish the folder and the mirrors. It raises if rows remain unsaved; a later call tries again."""
        deadline = time.monotonic() + (self._close_timeout if timeout is None else timeout)
        if not self._closing.acquire(timeout=seconds_until(deadline)):
            return
        try:
            first, self._closed = not self._closed, True
            if _claims.get(self._claim) is self:
                del _claims[self._claim]
            if self._opened is None:
                return
            store, fanout = self._opened
            if first:
                self._failed = failed
                store.save()
                fanout.begin_close(failed, deadline)
                with store.finishing(failed, deadline):
                    fanout.end_close()
            elif store.unsaved:
                with store.finishing(self._failed, deadline):
                    pass
        finally:
            self._closing.release()

    def _set_start(self, runs: Sequence[Progress]) -> None:
        furthest = max(runs, key=lambda run: run.count)
        self.start_count = furthest.count if self._plan.start_step is None else self._plan.start_step
        self.start_label = furthest.label
