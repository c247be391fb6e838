"""The rows that one backend has yet to get from one run folder, in bounded memory."""

import math
import threading
from collections import deque
from collections.abc import Iterator

from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.stored import Place, appended_rows
from jaxlog_tracking.runs.writer import RunWriter


class Feed:
    """A queue that, once full, only notes which lines of the run folder it stands for.

    One thread offers rows and another takes them, in the same order.

    Attributes:
        lost_from: The least step of a row that found room neither here nor in the folder's backlog.
    """

    def __init__(self, writer: RunWriter, queue_bytes: int) -> None:
        self.lost_from = math.inf
        self._writer = writer
        self._room = queue_bytes
        self._queue: deque[tuple[Row, int]] = deque()
        self._skipped_from: Place | None = None
        self._skipped = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._queue) + self._skipped

    def offer(self, row: Row, size: int, place: Place | None) -> None:
        with self._lock:
            if not self._skipped and (size <= self._room or not self._queue):
                self._queue.append((row, size))
                self._room -= size
            elif place is None:
                self.lost_from = min(self.lost_from, row.step)
            else:
                self._skipped_from = self._skipped_from or place
                self._skipped += 1

    def take(self) -> Iterator[Row] | None:
        """The next rows, or `None` if there are none, or if the folder has yet to save them."""
        with self._lock:
            if self._queue:
                row, size = self._queue.popleft()
                self._room += size
                return iter([row])
            start, count = self._skipped_from, self._skipped
            if start is None or start.line + count > self._writer.saved_lines:
                return None
            self._skipped_from, self._skipped = None, 0
        return appended_rows(self._writer.folder, start, count)
