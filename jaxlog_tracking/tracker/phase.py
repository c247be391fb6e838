"""Phases: blocks of calls, such as an evaluation, that each make one row of their own.

While a thread or task is inside the block, its calls go to an `OpenPhase` in place of the tracker's `Steps`. The user
holds a `Phase`, which gives the row's values once the worker thread has made it.
"""

import contextlib
import inspect
import pickle
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from jax.experimental import multihost_utils

from jaxlog_tracking.buffers.pack import Layout
from jaxlog_tracking.buffers.tape import MAX_CALLS, Push, Tape, Window
from jaxlog_tracking.errors import JaxLogRuntimeError, warn
from jaxlog_tracking.rows import Value
from jaxlog_tracking.tracker.monitor import Timers
from jaxlog_tracking.tracker.rows import RowRequest, by_key
from jaxlog_tracking.tracker.steps import Steps
from jaxlog_tracking.tracker.windows import PhaseRow
from jaxlog_tracking.tracker.worker import Worker


class Phase:
    """What `with tracker.phase(name)` gives."""

    def __init__(self) -> None:
        self._result: Future[dict[str, Any]] | None = None
        self._worker: Worker | None = None  # that makes the result

    @property
    def result(self) -> dict[str, Any]:
        """After the block: `{key without the prefix: float}`. Reading it waits for the device."""
        if self._result is None:
            raise JaxLogRuntimeError(
                "A phase has a result only after its with block has ended without an error."
            )
        if not self._result.done() and self._worker is not None and self._worker.is_current:
            raise JaxLogRuntimeError(
                "A phase's result was read by code that is making this or an earlier row, such as a function in "
                "derive, and would wait for that row for ever. Read tracker.latest there."
            )
        return self._result.result()


class OpenPhase:
    """Takes the place of the tracker's `Steps` for the calls of one thread or task.

    Args:
        opener: The frame that holds the `with` statement.
    """

    aggregates = True

    def __init__(self, name: str, steps: Steps, opener: FrameType) -> None:
        # A generator that is suspended inside its phase must not take the calls of another that is running.
        is_generator = opener.f_code.co_flags & inspect.CO_GENERATOR
        is_context_manager = opener.f_back is not None and opener.f_back.f_globals is vars(contextlib)
        self.generator = opener if is_generator and not is_context_manager else None
        outer = current_phase(steps, self.generator)
        self.prefix: str = f"{outer.prefix if outer else ''}{name}/"
        self.window = Window(replace(steps.window.selection, prefix=self.prefix), steps.window.book.run_keys)
        self.row = PhaseRow(steps.windows, self.window.selection)
        self.handle, self.timers, self.run_steps = Phase(), Timers(), steps
        self.thread: int | None = threading.get_ident()  # `None` once the block has ended
        self._loops_before = loops_begun(steps)[self.thread]

    def enter(self) -> None:
        _open_phases.set((*(phase for phase in _open_phases.get() if phase.thread is not None), self))

    def leave(self) -> None:
        """Blocks may end in any order, and in another context than they began in."""
        self.thread = self.generator = None
        _open_phases.set(tuple(phase for phase in _open_phases.get() if phase.thread is not None))

    def tape_capacity(self, advance: bool) -> int:
        return MAX_CALLS

    def add(self, pushes: Sequence[Push], advance: bool) -> None:
        # The calls are numbered like steps, so that the reducer "last" knows the latest.
        self.window.add(pushes, self.row.calls + 1)
        self.row.calls += advance
        if self.window.crowded:
            self.run_steps.hand_over(self.window, self.row)

    def add_fetched(self, words: np.ndarray, layout: Layout) -> None:
        """Add a call for each of many steps. `words` has the axes (replica, step, word)."""
        calls = range(self.row.calls + 1, self.row.calls + 1 + words.shape[1])
        self.window.add_fetched(words.reshape(len(words), words[0].size), layout, calls)
        self.row.calls = calls[-1]
        self.run_steps.hand_over(self.window, self.row)

    def finish(self, distributed: bool) -> None:
        """Ask for the row. With several processes, this waits for it, so that all can have the same result."""
        result: Future[dict[str, Any]] = Future()
        self.row.reading, replicas = self.timers.read(), self.run_steps.windows.options.replicas

        def make_row(tapes: Sequence[Tape], request: RowRequest) -> None:
            try:
                result.set_result(by_key([_as_floats(own) for own in self.row.end(tapes, request)], replicas))
            except BaseException as error:
                result.set_exception(error)
                raise

        self.run_steps.request_single_row(self.window, make_row)
        self.handle._worker, self.handle._result = self.run_steps.worker, result
        if distributed:
            self.handle._result = Future()
            self.handle._result.set_result(_from_process_0(result.result()))
        if loops_begun(self.run_steps)[threading.get_ident()] > self._loops_before:
            warn(
                f"A compiled tracker.scan ran in the phase {self.prefix[:-1]!r}, and its iterations have counted as "
                f"training steps. {LOOPS_IN_PHASES}"
            )


LOOPS_IN_PHASES = (
    "In a phase, put lax.scan inside a function from tracker.jit: its records join the phase's row."
)
_LOOPS_BEGUN: WeakKeyDictionary[Steps, Counter[int]] = WeakKeyDictionary()


def loops_begun(steps: Steps) -> Counter[int]:
    """How many loops of a tracker have begun, by the thread that traced them.

    A compiled loop runs no Python on the thread that calls it, so a phase learns of one only from this.
    """
    return _LOOPS_BEGUN.setdefault(steps, Counter())


# Each thread and each asyncio task has its own open phases, outermost first.
_open_phases: ContextVar[tuple[OpenPhase, ...]] = ContextVar("open_phases", default=())


def current_phase(steps: Steps, generator: FrameType | None = None) -> OpenPhase | None:
    """The innermost of a tracker's phases that the caller is in. `generator` is one that is opening a phase."""
    if not (phases := _open_phases.get()):
        return None
    own = [phase for phase in phases if phase.run_steps is steps and phase.thread == threading.get_ident()]
    if generators := {phase.generator for phase in own if phase.generator}:
        running = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        if generator or generators & running:
            own = [phase for phase in own if phase.generator is None or phase.generator in running]
    return own[-1] if own else None


def _as_floats(values: dict[str, Value]) -> dict[str, Value]:
    return {key: float(value) if isinstance(value, int) else value for key, value in values.items()}


T = TypeVar("T")


def _from_process_0(value: T) -> T:
    """Process 0's value, on every process. All must call this, in the same order."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(data.size)))
    # A power of two, so that results of a similar size share a compilation.
    padded = np.resize(data, 1 << size.bit_length())
    shared: T = pickle.loads(
        np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)[:size].tobytes()
    )
    return shared
