"""The open run folders of one tracker: one, or one for each replica, under one lock."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from jaxlog_tracking.errors import JaxLogOSError
from jaxlog_tracking.runs.format import METRICS_FILE
from jaxlog_tracking.runs.lock import FolderLock
from jaxlog_tracking.runs.place import explaining_os_errors
from jaxlog_tracking.runs.plan import BACKLOG_BYTES, RunPlan

_RETRY_SECONDS = 1.0
# However little time is left to close in, a merged table is worth this much.
_LEAST_MERGE_SECONDS = 1.0


class RunStore:
    """Locks and opens the folders of a plan. While they cannot be written, it warns once and keeps trying."""

    def __init__(self, plan: RunPlan, notify: Callable[[str], None]) -> None:
        self._dir, self._notify = plan.dir, notify
        self._lock = FolderLock(plan.dir)
        with explaining_os_errors(plan.dir), contextlib.ExitStack() as undo:
            plan.dir.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            undo.callback(self._lock.release)
            self.writers = plan.open(notify)
            undo.pop_all()
        self._error: Exception | None = None
        self._retrying = threading.Lock()
        self._finishing = threading.Event()
        self._drops_raised = 0

    @property
    def unsaved(self) -> int:
        return sum(writer.unsaved for writer in self.writers)

    def save_soon(self) -> None:
        """Write what is waiting: now, or if that fails, from a thread that tries every second."""
        if self._retrying.locked() or self.save() or not self._retrying.acquire(blocking=False):
            return
        self._notify(
            f"Cannot write to {self._dir} ({self._error}). Training goes on, and up to "
            f"{BACKLOG_BYTES // 2**20} MB of rows wait in memory until it works again. Free some space, or "
            "close the program that holds the file."
        )
        # In an exit hook no thread can start, and `finish` tries again anyway.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._retry, name="jaxlog-retry", daemon=True).start()

    def save(self) -> bool:
        """Write what is waiting, and say whether that worked."""
        worked = True
        for writer in self.writers:
            try:
                writer.save()
            except Exception as error:
                self._error, worked = error, False
        return worked

    def raise_if_lost(self, saved: bool) -> None:
        """Raise for rows that were dropped, and unless the last `save` worked, for those that wait."""
        dropped = sum(writer.dropped for writer in self.writers) - self._drops_raised
        self._drops_raised += dropped
        waiting = 0 if saved else self.unsaved
        facts = [f"{waiting} unsaved rows are waiting: remove the cause, and call this again."] * bool(
            waiting
        )
        facts += [f"{dropped} rows were lost because no more fitted in memory."] * bool(dropped)
        if facts:
            message = f"Writing to {self._dir} failed ({self._error}). {' '.join(facts)}"
            raise JaxLogOSError(message) from self._error

    @contextlib.contextmanager
    def finishing(self, failed: bool, deadline: float) -> Iterator[None]:
        """Save every row and finish the folders. Inside the block, the lines still stand as written.

        The lock is kept while rows remain unsaved, so that this can be tried again.
        """
        self._finishing.set()
        self.save()
        deadline = max(deadline, time.monotonic() + _LEAST_MERGE_SECONDS)
        commits = []
        try:
            with self._reporting_merge_errors():
                for writer in self.writers:
                    if not writer.progress.merged and not writer.unsaved:
                        commits.append(writer.draft_merged(lambda: time.monotonic() < deadline))
            yield
        finally:  # Also after a Ctrl-C that ends the wait for the mirrors.
            with self._reporting_merge_errors():
                for commit in commits:
                    commit()
            for writer in self.writers:
                with writer.editing_manifest() as manifest:
                    manifest.status = "failed" if failed else "finished"
            if not self.save() and not self.unsaved:
                self._notify(
                    f"Every row is saved in {self._dir}, but not that the run ended ({self._error})."
                )
            if not self.unsaved:
                self._lock.release()
        self.raise_if_lost(saved=False)

    def _retry(self) -> None:
        while not self._finishing.wait(_RETRY_SECONDS):
            if self.save():
                self._retrying.release()
                self.save_soon()  # For a row that came in between.
                return

    @contextlib.contextmanager
    def _reporting_merge_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notify(
                f"Every row is saved in {self._dir}, but a step may have several lines in {METRICS_FILE}, "
                f"because merging them failed ({error}). read_run merges them."
            )
