"""Where the time goes: `timer` blocks, compilations and memory. Nothing here waits for the device.

Seconds and compilations are running totals. A reading is taken on the calling thread when a window ends, and the
worker puts the difference between two readings into the row.
"""

import functools
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, Once
from jaxlog_tracking.rows import (
    COMPILE_SECONDS_KEY,
    COMPILES_KEY,
    COUNT_KEY,
    DEVICE_MEMORY_KEY,
    HOST_MEMORY_KEY,
    PHASE_SECONDS_KEY,
    SPEED_KEY,
)
from jaxlog_tracking.tracing.hooks import COMPILE_EVENTS, compiled_function, has_backend_started
from jaxlog_tracking.tree.keys import storable

# The running total of each timer, and of compilations, by key.
Reading: TypeAlias = Mapping[str, float]

_TAKEN = (COUNT_KEY, SPEED_KEY, COMPILES_KEY, COMPILE_SECONDS_KEY, PHASE_SECONDS_KEY)
# The parts of this package that compile the user's code. What the others compile is the tracker's own.
_FOR_USERS = ("jaxlog_tracking.tracker.jit", "jaxlog_tracking.tracker.scan", "jaxlog_tracking.stateful")
# In any program, an operation such as `jnp.mean` meets a few new shapes, so it gets a warning only after this many.
_WINDOWS_FOR_OPERATIONS = 3

# The functions that were compiled since the last tracker closed, as in a warm-up before the next is made.
_compiled_lately: set[str] = set()


def _note_function(event: str, start_time: float, end_time: float, **details: str | int) -> None:
    if event == COMPILE_EVENTS[-1]:
        _compiled_lately.add(compiled_function(details)[0])


jax.monitoring.register_event_time_span_listener(_note_function)


class Timer:
    """The time during which any block of one name was open. Blocks may nest, or overlap on several threads."""

    def __init__(self) -> None:
        # The number of open blocks, and the seconds so far. While a block is open, the time at which it began has been
        # subtracted from those. The pair is replaced whole, so that a signal handler can read it without the lock.
        self._state = 0, 0.0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            blocks, seconds = self._state
            self._state = blocks + 1, seconds if blocks else seconds - time.perf_counter()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            blocks, seconds = self._state
            self._state = blocks - 1, seconds if blocks > 1 else seconds + time.perf_counter()

    def seconds(self) -> float:
        blocks, seconds = self._state
        return seconds + time.perf_counter() if blocks else seconds


class Timers(defaultdict[str, Timer]):
    """The timers of a run's steps, or of one phase, by name."""

    def __init__(self) -> None:
        super().__init__(Timer)

    def named(self, name: str) -> Timer:
        if not isinstance(name, str) or not name.strip("/"):
            raise JaxLogTypeError(f"timer takes a name, such as 'data', and got {name!r}.")
        if (key := f"time/{name.strip('/')}") in _TAKEN:
            raise JaxLogValueError(f"The key {key!r} is the tracker's own. Give this timer another name.")
        return self[key]

    def read(self) -> dict[str, float]:
        return {storable(key): timer.seconds() for key, timer in list(self.items())}


class Monitor:
    """Keeps the run's timers and, with `monitor=True`, counts compilations."""

    def __init__(self, is_on: bool, once: Once) -> None:
        self.timers = Timers()
        self.is_on, self._once = is_on, once
        self._compiles, self._compile_seconds, self._windows = 0, 0.0, 0
        self._windows_by_function: dict[str, set[int]] = {name: set() for name in _compiled_lately.copy()}
        self._spans: dict[int, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=4096))
        self._is_listening = False

    def start(self) -> None:
        if self.is_on:
            jax.monitoring.register_event_time_span_listener(self._on_span)
            self._is_listening = True

    def stop(self) -> None:
        _compiled_lately.clear()
        if self._is_listening:
            self._is_listening = False
            jax.monitoring.unregister_event_time_span_listener(self._on_span)

    def read(self) -> dict[str, float]:
        """The totals, at the end of a window."""
        self._windows += 1
        compiled = {COMPILES_KEY: self._compiles, COMPILE_SECONDS_KEY: self._compile_seconds}
        return self.timers.read() | (compiled if self.is_on else {})

    def _on_span(self, event: str, start_time: float, end_time: float, **details: str | int) -> None:
        if event not in COMPILE_EVENTS:
            return
        name, caller = compiled_function(details)
        if caller.startswith("jaxlog_tracking.") and not caller.startswith(_FOR_USERS):
            return
        # An inner function's tracing ends first, and is part of the outer one's.
        spans, seconds = self._spans[threading.get_ident()], end_time - start_time
        while spans and spans[-1][0] >= start_time:
            seconds -= spans.pop()[1]
        spans.append((start_time, end_time - start_time))
        self._compile_seconds += max(seconds, 0)
        if event == COMPILE_EVENTS[-1]:
            self._compiles += 1
            self._note_compilation(name)

    def _note_compilation(self, name: str) -> None:
        is_again = name in self._windows_by_function
        windows = self._windows_by_function.setdefault(name, set())
        if len(windows) < _WINDOWS_FOR_OPERATIONS:
            windows.add(self._windows)
        is_operation = any(hasattr(module, name.lstrip("_")) for module in (jax.numpy, jax.lax, jax.random))
        if is_again and self._windows and (not is_operation or len(windows) == _WINDOWS_FOR_OPERATIONS):
            self._once(
                f"{name!r} was compiled again after the first window, and time/compiles counts each time. The usual "
                "cause is a new shape, dtype or static argument: jax.config.update('jax_explain_cache_misses', "
                "True) shows which."
            )


def timings_of_window(began: Reading, ended: Reading, steps: int, monitor: bool) -> dict[str, float]:
    """The keys of a window's row, from the readings at its two ends."""
    values = {key: total - began.get(key, 0) for key, total in ended.items()}
    per_step = {key: seconds / max(steps, 1) for key, seconds in values.items() if key not in _TAKEN}
    return values | per_step | (_memory() if monitor else {})


def timings_of_phase(reading: Reading, calls: int, seconds: float, monitor: bool) -> dict[str, float]:
    per_call = {key: total / max(calls, 1) for key, total in reading.items()}
    return per_call | ({PHASE_SECONDS_KEY: seconds} if monitor else {})


@functools.cache
def _process(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)


def _memory() -> dict[str, int]:
    devices = jax.local_devices() if has_backend_started() else []
    peaks = [peak for device in devices if (peak := (device.memory_stats() or {}).get("peak_bytes_in_use"))]
    host = {HOST_MEMORY_KEY: int(_process(os.getpid()).memory_info().rss)}
    return host | ({DEVICE_MEMORY_KEY: max(peaks)} if peaks else {})
