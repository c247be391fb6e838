"""Progress and the latest values in a terminal, a notebook or a log file.

Rows only change a `RunView`. A thread draws it when it has changed, and no more often than the screen's pace,
so drawing costs the same however fast rows come, and the last row shows without waiting for another.
"""

import abc
import importlib
import math
import os
import statistics
import sys
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from jaxlog_tracking.backends.base import Backend, RunInfo
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.media import Media
from jaxlog_tracking.plain_text import printable, shortened
from jaxlog_tracking.rows import COUNT_KEY, SPEED_KEY, Row, as_globs, matches
from jaxlog_tracking.runs.incidents import Incident, describe
from jaxlog_tracking.views.terminal import number, sparkline

_TREND_ROWS = 24
_MOST_KEYS = 20
_MOST_INCIDENTS = 3
_MOST_KEYS_IN_A_LINE = 8

# Two panels would draw over each other, so a second tracker prints lines.
_terminal_in_use = threading.Lock()


class ConsoleBackend(Backend):
    """Shows progress, the step rate and the latest values, on standard error or in a notebook's cell.

    The panel has up to 20 keys, and of replicas it shows the first. A trend covers 24 rows, with `!` for NaN or
    infinity.

    Args:
        keys: Globs of the keys to show, in this order. By default, as many as fit, nearest the root first.
        interval: Without a terminal or a notebook, the least number of seconds between two lines.

    >>> backend = ConsoleBackend(keys=["loss", "eval/*"], interval=60)
    """

    accepted_media = (Media,)  # It passes over them all, so none is worth a warning.
    fills_gaps_at_start = True  # It shows how things stand now, and so has no use for earlier rows.

    def __init__(self, *, keys: str | Iterable[str] = (), interval: float = 30) -> None:
        if not isinstance(interval, int | float) or not interval >= 0:
            raise JaxLogValueError(f"interval takes seconds, 0 or more, and got {interval!r}.")
        self._patterns, self._interval = as_globs(keys, "keys"), min(interval, 1e6)
        self._cell: _Screen | None = None
        self._painter: _Painter | None = None
        self._incidents: deque[str] = deque(maxlen=_MOST_INCIDENTS)  # The copies for all replicas share it.

    def prepare_on_user_thread(self) -> None:
        # An output made from another thread would land in whichever cell runs at that moment.
        self._cell = _Cell() if Console().is_jupyter else None
        self._incidents = deque(maxlen=_MOST_INCIDENTS)

    def start(self, run: RunInfo) -> None:
        if not run.replica:
            self._painter = _Painter(
                RunView(run, self._patterns, self._incidents), self._cell or self._stream()
            )

    def write(self, row: Row) -> None:
        if self._painter:
            self._painter.add(row)

    def note_incident(self, incident: Incident) -> None:
        self._incidents.append(printable(describe(incident)))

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


class RunView:
    """The latest rows of a run, in memory that does not grow with its length."""

    def __init__(self, run: RunInfo, patterns: Sequence[str], incidents: Iterable[str] = ()) -> None:
        self._incidents, self._in_earlier_line = incidents, set[str]()
        self._title = printable(run.name if run.replica is None else f"{run.group} (replica {run.replica})")
        self._count, self._total = run.start_count, run.total_steps
        self._patterns = patterns
        self._speeds: deque[float] = deque(maxlen=9)
        self._trends: dict[str, deque[float]] = {}
        self._steps: dict[str, int] = {}
        self._ranks: dict[str, tuple[int, ...]] = {}
        self.outcome = ""

    def add(self, row: Row) -> None:
        numbers = {key: value for key, value in row.values.items() if isinstance(value, int | float)}
        self._count = max(self._count, int(numbers.pop(COUNT_KEY, row.step)))
        if 0 < (speed := numbers.pop(SPEED_KEY, 0)) < math.inf:
            self._speeds.append(speed)
        for key, value in numbers.items():
            if key not in self._trends:
                self._trends[key], self._steps[key] = deque(maxlen=_TREND_ROWS), row.step
                if (rank := self._rank(key)) is not None:
                    self._ranks[key] = rank
            if row.step >= self._steps[key]:
                self._trends[key].append(value)
                self._steps[key] = row.step

    def line(self) -> str:
        keys, more = self._keys(_MOST_KEYS_IN_A_LINE)
        values = [f"{shortened(printable(key), 60)}={number(self._trends[key][-1])}" for key in keys]
        incidents = tuple(self._incidents)
        new = [f"[{text}]" for text in incidents if text not in self._in_earlier_line]
        self._in_earlier_line = set(incidents)
        return "  ".join(
            [f"{self._title}: {self._progress()}", *values, *([f"(+{more} more)"] if more else []), *new]
        )

    def panel(self, options: ConsoleOptions) -> Group:
        width = min(options.max_width, 100)
        title, progress = shortened(self._title, max(width // 4, 8)), self._progress()
        bar = ProgressBar(self._total, self._count, width=max(min(40, width - len(title + progress) - 3), 4))
        heading = Table.grid(padding=(0, 1))
        heading.add_row(Text(title, "bold"), *([bar] if self._total else []), Text(progress, no_wrap=True))

        # What is taller than the terminal cannot be redrawn in place.
        incidents = [Text(f"  {text}", "yellow", no_wrap=True) for text in tuple(self._incidents)]
        keys, more = self._keys(max(1, min(_MOST_KEYS, options.size.height - 4 - len(incidents))))
        trend_width = min(_TREND_ROWS, width // 4)
        table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        table.add_column(no_wrap=True)
        table.add_column(justify="right", min_width=10, no_wrap=True)
        table.add_column(style="cyan", no_wrap=True)
        for key in keys:
            trend = self._trends[key]
            table.add_row(
                Text(shortened(printable(key), max(width - trend_width - 18, 8))),
                Text(number(trend[-1]), "bold" if math.isfinite(trend[-1]) else "bold red"),
                Text(sparkline(trend, trend_width, ascii_only=options.ascii_only)),
            )
        parts: list[RenderableType] = [heading, table]
        if more:
            parts.append(
                Text(f"  and {more} more; choose with ConsoleBackend(keys=...)", "dim", no_wrap=True)
            )
        return Group(*parts, *incidents)

    def _rank(self, key: str) -> tuple[int, ...] | None:
        """Keys near the root, such as `loss`, come before a model's hundreds of layers."""
        if not self._patterns:
            return (key.count("/"), any(map(str.isdigit, key)))
        return next(((at,) for at, pattern in enumerate(self._patterns) if matches(key, [pattern])), None)

    def _keys(self, room: int) -> tuple[list[str], int]:
        """The keys to show, and how many are left out. NaN and infinity get up to half the room."""
        ranked = sorted(self._ranks, key=self._ranks.__getitem__)
        bad = [key for key in ranked if not math.isfinite(self._trends[key][-1])][: room // 2]
        shown = set(list(dict.fromkeys(bad + ranked))[:room])
        return [key for key in ranked if key in shown], len(ranked) - len(shown)

    def _progress(self) -> str:
        facts = [f"step {self._count}"]
        if self._total:
            facts = [f"step {self._count}/{self._total} ({100 * self._count // self._total}%)"]
        if self._speeds:
            # The median is not thrown off by the window that compiled.
            speed = statistics.median_high(self._speeds)
            facts.append(f"{speed:,.0f} steps/s" if speed >= 100 else f"{speed:.3g} steps/s")
            if self._total and self._count < self._total and not self.outcome:
                facts.append(
                    f"{timedelta(seconds=round(min((self._total - self._count) / speed, 1e9)))} left"
                )
        return ", ".join([*facts, self.outcome] if self.outcome else facts)


class _Screen(abc.ABC):
    """A place to draw on, at most once in `pace` seconds. `shows_start` says whether it does before any row."""

    pace = 0.5
    shows_start = True

    @abc.abstractmethod
    def draw(self, view: RunView) -> None: ...

    def release(self) -> None:  # noqa: B027
        pass


class _Lines(_Screen):
    """A log file or a pipe, which gets one plain line each time."""

    shows_start = False

    def __init__(self, pace: float) -> None:
        self.pace = pace

    def draw(self, view: RunView) -> None:
        # One write, so that a print from the training thread cannot split the line.
        print(view.line() + "\n", end="", file=sys.stderr, flush=True)


class _Terminal(_Screen):
    """A panel that is redrawn in place, below the user's own prints."""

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
    """The thread that draws a view on a screen whenever the view has changed."""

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
