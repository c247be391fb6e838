"""The ways in which a process ends without a call of `close`, and what a tracker does then.

`Endings` closes the tracker when the interpreter exits and, with `flush_on_sigterm=True`, saves it on SIGTERM.
Python does not tell an exit hook the exit status, so `_ExitStatus` works it out.

`_SigtermHook` catches that signal without taking it from the handler that had it. `jax.distributed.initialize`
installs such a handler in C, behind `reached_preemption_sync_point`. The `signal` module neither sees nor keeps a
handler in C, so Python's C API is asked for it.
"""

import atexit
import ctypes
import dis
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from jaxlog_tracking.errors import JaxLogRuntimeError
from jaxlog_tracking.tracing.hooks import has_preemption_notice

_get_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Endings:
    """Watches for the end of the process, on behalf of one tracker.

    Args:
        close: Closes the tracker. It is told whether the program has failed.
        save: Saves the tracker on SIGTERM, or is `None` to leave that signal alone. It is told whether the signal is
            about to kill the process.
        is_busy: Whether the tracker is in the middle of something that `save` must not interrupt.
    """

    def __init__(
        self, close: Callable[[bool], None], save: Callable[[bool], None] | None, is_busy: Callable[[], bool]
    ) -> None:
        self._close = close
        self._status = _ExitStatus()
        self._in_child: multiprocessing.util.Finalize | None = None
        self._sigterm = None if save is None else _SigtermHook(save, is_busy)

    def watch_signals(self) -> None:
        if self._sigterm is not None:
            self._sigterm.install()

    def take_signals_back(self) -> None:
        """`jax.distributed.initialize` may have installed its own handler since the tracker was made."""
        if self._sigterm is not None:
            self._sigterm.take_back()

    def ignore_signals(self) -> None:
        if self._sigterm is not None:
            self._sigterm.remove()

    def watch_exit(self) -> None:
        """This also keeps the tracker alive until then."""
        self._status.watch()
        atexit.register(self.close_at_exit)
        if _runs_no_exit_hooks():
            self._in_child = multiprocessing.util.Finalize(None, self._close_in_child, exitpriority=100)

    def _close_in_child(self) -> None:
        # Threads may still be logging. Python would wait for them only after this, and before an exit hook.
        vars(threading)["_shutdown"]()
        self.close_at_exit()

    def ignore_exit(self) -> None:
        atexit.unregister(self.close_at_exit)
        if self._in_child is not None:
            self._in_child.cancel()

    def close_at_exit(self) -> None:
        self._close(self._status.is_failure())

    @property
    def was_told_to_end(self) -> bool:
        """Whether this process has had SIGTERM, or JAX knows that it or a peer is being preempted."""
        return (self._sigterm is not None and self._sigterm.has_fired) or has_preemption_notice()


def _runs_no_exit_hooks() -> bool:
    """That may be so in a forked child of `multiprocessing`, before Python 3.13."""
    return (
        sys.version_info < (3, 13)
        and multiprocessing.parent_process() is not None
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
    )


def _is_success(status: object) -> bool:
    """Python's rule for the argument of `sys.exit`, which may be anything."""
    return status is None or (isinstance(status, int) and status == 0)


class _ExitStatus:
    """Whether a program that is exiting has failed.

    The status of `raise SystemExit(1)` cannot be seen, nor that of a `sys.exit` which was looked up before the first
    tracker opened, as in `sys.exit(main())`. Those pass for a success, or for the latest `sys.exit` that was caught.
    """

    # The outermost frame of the main thread, if its latest call of `sys.exit` had a status of failure.
    _exiting: FrameType | None = None

    def __init__(self) -> None:
        self._earlier_error = getattr(sys, "last_value", None)
        self._bootstrap: FrameType | None = None  # the frame that runs a child of `multiprocessing`

    def watch(self) -> None:
        self._wrap_exit()
        if multiprocessing.parent_process():
            starts = [
                frame
                for frame in _frames_of_main_thread()
                if frame.f_code.co_qualname == "BaseProcess._bootstrap"
            ]
            self._bootstrap = starts[0] if starts else None

    @staticmethod
    @functools.cache
    def _wrap_exit() -> None:
        plain = sys.exit

        @functools.wraps(plain)
        def exit(status: str | int | None = None, /) -> NoReturn:
            if _is_main_thread():
                _ExitStatus._exiting = None if _is_success(status) else _frames_of_main_thread()[-1]
            plain(status)

        sys.exit = exit

    def is_failure(self) -> bool:
        if self._bootstrap is not None:
            # Before Python 3.13, a child's hooks run while its exception is still on its way.
            error = sys.exception()
            status = error.code if isinstance(error, SystemExit) else error
            return not (_is_success(status) and _is_success(self._bootstrap.f_locals.get("exitcode")))
        if hasattr(sys, "ps1"):  # At a prompt or in a notebook, an error does not end the program.
            return False
        # A program that has caught the `SystemExit` goes on to its last instruction.
        frame = _ExitStatus._exiting
        if frame and not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            return True
        return getattr(sys, "last_value", None) is not self._earlier_error


def _frames_of_main_thread() -> list[FrameType]:
    """From the innermost to the outermost."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)]


class _SigtermHook:
    """On SIGTERM calls `save(fatal)`, and lets the previous handler or the default action go on.

    A handler interrupts the main thread anywhere, also inside the tracker. While `is_busy()`, the signal is
    therefore put off and sent again.

    Attributes:
        has_fired: Whether the signal has come.
    """

    # Two addresses: that of the handler in C that the hooks have displaced, and that of the C function through which
    # Python calls the handlers of the `signal` module.
    _native = _python = 0

    def __init__(self, save: Callable[[bool], None], is_busy: Callable[[], bool]) -> None:
        if not _is_main_thread():
            raise JaxLogRuntimeError(
                "flush_on_sigterm=True sets a signal handler: make the tracker on the main thread."
            )
        self.has_fired = False
        self._save: Callable[[bool], None] | None = save
        self._is_busy = is_busy
        self._previous: Callable[[int, FrameType | None], object] | int = signal.SIG_DFL

    def install(self) -> None:
        found = _get_address(signal.SIGTERM)
        self._previous = signal.signal(signal.SIGTERM, self) or signal.SIG_DFL
        _SigtermHook._python = _get_address(signal.SIGTERM)
        if found != self._python or not isinstance(self._previous, _SigtermHook):
            _SigtermHook._native = found if self._is_native(found) else 0

    def take_back(self) -> None:
        """Get in front of a handler in C that has come since `install`. It works on any thread."""
        if self._is_native(found := _get_address(signal.SIGTERM)):
            _SigtermHook._native = found
            _set_address(signal.SIGTERM, self._python)

    def remove(self) -> None:
        self._save = None  # A later handler may still call this one.
        is_installed = signal.getsignal(signal.SIGTERM) == self
        if is_installed and _is_main_thread():
            self.take_back()
            signal.signal(signal.SIGTERM, self._previous)
            if self._native and not isinstance(self._previous, _SigtermHook):
                _set_address(signal.SIGTERM, self._native)

    def _is_native(self, address: int) -> bool:
        return address not in (signal.SIG_DFL, signal.SIG_IGN, self._python)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_fired = True
        if native := self._native:
            # First, so that the other hosts hear of it while this one is saving.
            ctypes.CFUNCTYPE(None, ctypes.c_int)(native)(number)
        if self._save is not None and self._is_busy():
            threading.Timer(0.005, os.kill, (os.getpid(), number)).start()
            return
        is_fatal = not native and self._previous == signal.SIG_DFL
        try:
            if self._save is not None:
                self._save(is_fatal)
        finally:
            # A handler in C had replaced the script's own, which would not have run without the tracker either.
            if callable(self._previous) and (not native or isinstance(self._previous, _SigtermHook)):
                self._previous(number, frame)
            elif is_fatal:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
