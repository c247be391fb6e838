"""What the console shows of a run: as a panel, and as a plain line."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from datetime import timedelta

from rich.console import ConsoleOptions, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from jaxlog_tracking.backends.base import RunInfo
from jaxlog_tracking.rows import COUNT_KEY, SPEED_KEY, Row
from jaxlog_tracking.runs.patterns import matches
from jaxlog_tracking.runs.terminal import number, printable, shortened, sparkline

_TREND_ROWS = 24
_MOST_KEYS = 20
_MOST_KEYS_IN_A_LINE = 8


class RunView:
    """The latest rows of a run, in memory that does not grow with its length."""

    def __init__(self, run: RunInfo, patterns: Sequence[str]) -> None:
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
        return "  ".join(
            [f"{self._title}: {self._progress()}", *values, *([f"(+{more} more)"] if more else [])]
        )

    def panel(self, options: ConsoleOptions) -> Group:
        width = min(options.max_width, 100)
        title, progress = shortened(self._title, max(width // 4, 8)), self._progress()
        bar = ProgressBar(self._total, self._count, width=max(min(40, width - len(title + progress) - 3), 4))
        heading = Table.grid(padding=(0, 1))
        heading.add_row(Text(title, "bold"), *([bar] if self._total else []), Text(progress, no_wrap=True))

        # What is taller than the terminal cannot be redrawn in place.
        keys, more = self._keys(max(1, min(_MOST_KEYS, options.size.height - 4)))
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
        return Group(*parts)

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
