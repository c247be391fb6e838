"""The tracker's one background thread, which waits for the device so that training does not have to."""

import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxlog_tracking.buffers.tape import Tape, Window
from jaxlog_tracking.reducers.numerics import Array
from jaxlog_tracking.tracing.hooks import has_backend_started
from jaxlog_tracking.tree.boundary import is_traced

# If the thread falls this far behind, callers wait for it: memory stays bounded, and no row is dropped.
_MOST_WORDS = 2**26
_MOST_JOBS = 256

# Two threads that compete for Python's lock slow each other down far beyond their work. So when rows come
# faster than this, the worker lets them gather and makes them in one go.
_GATHER_SECONDS = 0.03

_is_forked = False


class _Job(NamedTuple):
    """A function to run, or an event to set. A job that has neither stops the thread.

    Attributes:
        words: How much device memory it keeps alive.
        arrays: Those that it will wait for.
    """

    run: Callable[[], object] | None
    words: int
    done: threading.Event | None
    arrays: Sequence[Array] = ()


class Worker:
    """Runs jobs in order on a thread of its own. One that fails does not stop the rest.

    Args:
        when_idle: Called whenever the thread is about to wait, and before anyone who waits for it is told. It returns
            the seconds after which it wants to be called again if no job comes, or `None`.
    """

    def __init__(self, notify: Callable[[str], None], when_idle: Callable[[], float | None]) -> None:
        self._notify, self._when_idle = notify, when_idle
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="jaxlog-rows", daemon=True)
        self._words_given = self._words_done = 0  # each is changed by one side only
        # A queue, since an `Event` is not safe to set in a signal handler.
        self._hurry: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopped = self._has_ended = False

    @property
    def is_current(self) -> bool:
        """Whether the caller is one of its jobs, such as a function from `derive` that uses the tracker."""
        return threading.get_ident() == self._thread.ident and not self._has_ended

    def start(self) -> None:
        self._thread.start()

    def submit(
        self, run: Callable[[list[Tape]], object], window: Window, after: jax.Array | None = None
    ) -> None:
        """Take the window's tapes from it, and queue `run(tapes)`."""
        words, arrays = (
            sum(tape.words_held() for tape in window.tapes),
            [after, *(tape.array for tape in window.tapes)],
        )
        window.hand_over(self._jobs.put, _Job(functools.partial(run, window.tapes), words, None, arrays))
        self._words_given += words

    def call(self, run: Callable[[], object], after: jax.Array | None = None) -> None:
        """Queue `run()`. `after` is an array that it will wait for."""
        self._jobs.put(_Job(run, 0, None, [after]))

    def mark(self) -> threading.Event:
        """An event that is set once all jobs so far are done. A job that asks for one cannot wait for itself."""
        done = threading.Event()
        self._jobs.put(_Job(None, 0, done))
        self.hurry()
        if self._stopped or self.is_current:
            done.set()
        return done

    def hurry(self) -> None:
        """Stop letting jobs gather, since someone is about to wait for them."""
        self._hurry.put(None)

    def keep_up(self) -> None:
        """Wait for the thread if it has fallen far behind."""
        if self._jobs.qsize() > _MOST_JOBS or self._words_given - self._words_done > _MOST_WORDS:
            self.mark().wait()

    def stop(self, wait: bool) -> None:
        """End the thread. Wait if you can: a thread that is inside JAX when Python exits aborts the process."""
        self._stopped = True
        self._jobs.put(_Job(None, 0, None))
        self.hurry()
        if wait:
            self._thread.join()

    def _serve(self) -> None:
        with jax.transfer_guard("allow"):
            while (pause := self._do_all(self._next_job())) is not None:
                with contextlib.suppress(queue.Empty):
                    self._hurry.get(timeout=pause)
        self._has_ended = True  # A later thread may get the same identifier.

    def _next_job(self) -> _Job:
        with contextlib.suppress(queue.Empty):
            return self._jobs.get_nowait()
        while True:
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=self._when_idle())

    def _do_all(self, first: _Job) -> float | None:
        """Do all the jobs that wait. Returns how long to let more gather, or `None` at the end."""
        for _ in range(self._hurry.qsize()):
            self._hurry.get()
        jobs = deque([first, *(self._jobs.get() for _ in range(self._jobs.qsize()))])
        until = time.perf_counter() + _GATHER_SECONDS
        while jobs:
            job = jobs.popleft()
            waits = not all(map(is_ready, job.arrays))
            if waits or job.run is None:  # Earlier rows should not wait with it to be saved.
                self._when_idle()
            began = time.perf_counter()
            if not self._do(job):
                return None
            if waits and time.perf_counter() - began > _GATHER_SECONDS / 10:
                until = 0  # The device sets the pace, and the clock has to see when each window ends there.
        self._when_idle()
        return max(0, until - time.perf_counter())

    def _do(self, job: _Job) -> bool:
        if job.done is not None:
            job.done.set()
        elif job.run is None:
            return False
        else:
            try:
                job.run()
            except BaseException as error:  # Code of the user's may have called sys.exit.
                self._notify(f"A row could not be made, and is lost: {error!r}")
            self._words_done += job.words
        return True


def is_ready(array: Array | None) -> bool:
    return array is None or isinstance(array, np.ndarray) or bool(array.is_ready())


def fence() -> jax.Array | None:
    """An array that is ready once the device has finished what it has been given, if JAX is in use."""
    if _is_forked or is_traced() or not has_backend_started():
        return None
    program, operand = _fence_program()
    return program(operand)


@functools.cache
def _fence_program() -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
    # A device runs programs in order. Compiled ahead of time, this one ignores the caller's mesh.
    with jax.set_mesh(None), jax.disable_jit(False):
        operand = jax.device_put(np.int32(0), jax.local_devices()[0])
        return jax.jit(jax.lax.neg).lower(operand).compile(), operand


def _note_fork() -> None:
    global _is_forked
    # JAX can hang in the child of a process that has used it.
    _is_forked = has_backend_started()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
