"""The ways in which a process ends or forks while a tracker is open."""

import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from jaxlog_tracking.errors import JaxLogRuntimeError


class ExitHook:
    """Calls `close(failed)` at interpreter exit, and until then keeps its owner alive."""

    def __init__(self, close: Callable[[bool], None]) -> None:
        self._close = close
        self._earlier_error = getattr(sys, "last_value", None)

    def __call__(self) -> None:
        # At a prompt or in a notebook, an error does not end the program.
        crashed = getattr(sys, "last_value", None) is not self._earlier_error and not hasattr(sys, "ps1")
        self._close(crashed)

    def register(self) -> None:
        atexit.register(self)

    def unregister(self) -> None:
        atexit.unregister(self)


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))


def after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in each forked child, for as long as its object lives."""
    _in_child.add(weakref.WeakMethod(method, _in_child.discard))


def _call_in_child() -> None:
    for reference in list(_in_child):
        if (method := reference()) is not None:
            method()


_in_child: set[weakref.WeakMethod[Callable[[], None]]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_call_in_child)


class SigtermHook:
    """On SIGTERM calls `save(fatal)`, and then lets the previous handler or the default action go on.

    A handler interrupts the main thread anywhere, also inside the tracker. While `is_busy()`, the signal is
    therefore put off and sent again.
    """

    def __init__(self, save: Callable[[bool], None], is_busy: Callable[[], bool]) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise JaxLogRuntimeError(
                "flush_on_sigterm=True sets a signal handler: make the tracker on the main thread."
            )
        self._save: Callable[[bool], None] | None = save
        self._is_busy = is_busy
        self._previous: Any = None

    def install(self) -> None:
        self._previous = signal.signal(signal.SIGTERM, self) or signal.SIG_DFL

    def remove(self) -> None:
        self._save = None  # A later handler may still call this one.
        is_installed = signal.getsignal(signal.SIGTERM) == self
        if is_installed and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._save is not None and self._is_busy():
            threading.Timer(0.005, os.kill, (os.getpid(), number)).start()
            return
        try:
            if self._save is not None:
                self._save(self._previous == signal.SIG_DFL)
        finally:
            if callable(self._previous):
                self._previous(number, frame)
            elif self._previous == signal.SIG_DFL:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
