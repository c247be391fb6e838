"""The tracker's one background thread. Jobs run in order, and one that fails does not stop the rest."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxlog_tracking.buffers.window import Lane, Window

# If the thread falls this far behind, callers wait for it: memory stays bounded, and no row is dropped.
_MOST_WORDS = 2**26
_MOST_JOBS = 256


class _Job(NamedTuple):
    run: Callable[[], object] | None
    words: int
    done: threading.Event | None


class Worker:
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="jaxlog-rows", daemon=True)
        self._words_given = self._words_done = 0  # each is changed by one side only
        self._stopped = False

    def start(self) -> None:
        self._thread.start()

    def submit(self, run: Callable[[list[Lane]], object], window: Window) -> None:
        """Take the window's lanes from it, and queue `run(lanes)`."""
        words = sum(lane.words_held() for lane in window.lanes)
        window.hand_over(self._jobs.put, _Job(functools.partial(run, window.lanes), words, None))
        self._words_given += words

    def mark(self) -> threading.Event:
        """An event that is set once all jobs so far are done."""
        done = threading.Event()
        self._jobs.put(_Job(None, 0, done))
        if self._stopped:
            done.set()
        return done

    def keep_up(self) -> None:
        if self._jobs.qsize() > _MOST_JOBS or self._words_given - self._words_done > _MOST_WORDS:
            self.mark().wait()

    def stop(self) -> None:
        self._stopped = True
        self._jobs.put(_Job(None, 0, None))

    def _serve(self) -> None:
        with jax.transfer_guard("allow"):
            while self._do(self._jobs.get()):
                pass

    def _do(self, job: _Job) -> bool:
        if job.done is not None:
            job.done.set()
        elif job.run is None:
            return False
        else:
            try:
                job.run()
            except Exception as error:
                self._notify(f"A row could not be made, and is lost: {error!r}")
            self._words_done += job.words
        return True
