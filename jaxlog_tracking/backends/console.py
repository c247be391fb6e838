"""Progress and the latest values in a terminal, a notebook or a log file.

Rows only change a `RunView`. A thread draws it when it has changed, and no more often than the screen's pace,
so drawing costs the same however fast rows come, and the last row shows without waiting for another.
"""

import abc
import importlib
import os
import sys
import threading
from collections.abc import Iterable

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.segment import Segments

from jaxlog_tracking.backends.base import Backend, RunInfo
from jaxlog_tracking.backends.console_view import RunView
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.patterns import as_patterns

# Two panels would draw over each other, so a second tracker prints lines.
_terminal_in_use = threading.Lock()


class ConsoleBackend(Backend):
    """Shows progress, the step rate and the latest values, on standard error or in a notebook's cell.

    Args:
        keys: Globs of the keys to show, in this order. By default, as many as fit, nearest the root first.
        interval: Without a terminal or a notebook, the least number of seconds between two lines.

    >>> backend = ConsoleBackend(keys=["loss", "eval/*"], interval=60)
    """

    def __init__(self, *, keys: str | Iterable[str] = (), interval: float = 30) -> None:
        if not isinstance(interval, int | float) or not interval >= 0:
            raise JaxLogValueError(f"interval takes seconds, 0 or more, and got {interval!r}.")
        self._patterns, self._interval = as_patterns(keys, "keys"), min(interval, 1e6)
        self._cell: _Screen | None = None
        self._painter: _Painter | None = None

    def _prepare(self) -> None:
        # An output made from another thread would land in whichever cell runs at that moment.
        self._cell = _Cell() if Console().is_jupyter else None

    def start(self, run: RunInfo) -> None:
        if not run.replica:
            self._painter = _Painter(RunView(run, self._patterns), self._cell or self._stream())

    def write(self, row: Row) -> None:
        if self._painter:
            self._painter.add(row)

    def close(self, failed: bool) -> None:
        painter, self._painter = self._painter, None
        if painter:
            painter.finish("failed" if failed else "finished")

    def _stream(self) -> "_Screen":
        # The user's own prints pass through this console, and must come out as they went in.
        console = Console(
            file=sys.stderr, force_jupyter=False, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        # CI services force colour into logs that cannot be redrawn.
        if sys.stderr.isatty() and console.is_interactive and _terminal_in_use.acquire(blocking=False):
            return _Terminal(console)
        return _Lines(self._interval)


class _Screen(abc.ABC):
    pace = 0.5
    shows_start = True

    @abc.abstractmethod
    def draw(self, view: RunView) -> None: ...

    def release(self) -> None:  # noqa: B027
        pass


class _Lines(_Screen):
    shows_start = False

    def __init__(self, pace: float) -> None:
        self.pace = pace

    def draw(self, view: RunView) -> None:
        # One write, so that a print from the training thread cannot split the line.
        print(view.line() + "\n", end="", file=sys.stderr, flush=True)


class _Terminal(_Screen):
    def __init__(self, console: Console) -> None:
        self._console = console
        # Redirected prints appear above the panel. Those that go to a file must stay there.
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
        self._live.start()
        console.show_cursor()  # A killed job could not bring it back.

    def draw(self, view: RunView) -> None:
        # Laid out once, because each of the user's prints draws it again.
        segments = self._console.render(view.panel(self._console.options))
        self._live.update(Segments(segments), refresh=True)

    def release(self) -> None:
        try:
            self._live.stop()
        finally:
            _terminal_in_use.release()


class _Cell(_Screen):
    """An output that is updated in place. Unlike rich's `Live`, it needs no widgets and stays when saved."""

    pace = 1.0

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display")
        self._console = Console(width=100, height=40)
        self._handle = display.display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, view: RunView) -> None:
        # Unlike a Group, a Padding knows how to show itself as HTML.
        self._handle.update(Padding(view.panel(self._console.options), 0, expand=False))


class _Painter:
    def __init__(self, view: RunView, screen: _Screen) -> None:
        self._view, self._screen = view, screen
        self._lock = threading.Lock()
        self._changed, self._finished = threading.Event(), threading.Event()
        self._error: Exception | None = None
        if screen.shows_start:
            self._changed.set()
        threading.Thread(target=self._paint, name="jaxlog-console", daemon=True).start()

    def add(self, row: Row) -> None:
        with self._lock:
            self._view.add(row)
            self._changed.set()

    def finish(self, outcome: str) -> None:
        with self._lock:
            self._finished.set()
            self._changed.set()
            self._view.outcome = outcome
            try:
                self._screen.draw(self._view)
            finally:
                self._screen.release()
        if self._error:
            raise self._error

    def _paint(self) -> None:
        while self._changed.wait():
            with self._lock:
                if self._finished.is_set():
                    return
                self._changed.clear()
                try:
                    self._screen.draw(self._view)
                except Exception as error:  # Such as a closed pipe. `finish` reports it.
                    self._error = error
                    return
            self._finished.wait(self._screen.pace)


def _restore_streams() -> None:
    """A forked worker's prints must not go through the panel, whose lock may have been held at the fork."""
    if _terminal_in_use.locked():
        sys.stdout = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
        sys.stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_restore_streams)
