"""`jaxlog show`."""

import contextlib
import json
import math
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from jaxlog_tracking.errors import JaxLogKeyError
from jaxlog_tracking.runs.curves import Curve, curve_of, name_of
from jaxlog_tracking.runs.format import MANIFEST_FILE
from jaxlog_tracking.runs.patterns import matches, select_keys
from jaxlog_tracking.runs.source import Source, csv_of, load_replicas, run_paths
from jaxlog_tracking.runs.terminal import chart, number, printable, sparkline

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Summary:
    """Over replicas, `last` is the mean and the others take in all. `min` and `max` pass over NaN."""

    last: float
    min: float
    max: float
    step: int
    count: int
    nonfinite: int


def show(args: Namespace) -> int:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400  # In a file or a pipe, a key stays whole and on one line.
    patterns = [*args.globs, *args.keys]
    updates = _updates(args.run) if args.follow else [load_replicas(args.run)]
    in_place = args.follow and console.is_terminal and not args.json
    # Ctrl-C is the ordinary way to stop following.
    with (
        contextlib.suppress(KeyboardInterrupt) if args.follow else contextlib.nullcontext(),
        contextlib.ExitStack() as stack,
    ):
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if in_place else None
        for replicas in updates:
            curves = _curves(replicas, patterns, more_may_come=args.follow and _status(replicas) == "running")
            if args.json:
                print(_as_json(replicas, curves), flush=True)
            elif live:
                live.update(_as_text(replicas, curves, console, args.curves), refresh=True)
            else:
                console.print(_as_text(replicas, curves, console, args.curves))
    return 0


def _updates(path: str) -> Iterator[list[Source]]:
    """The run each time that it has changed, until it has ended."""
    seen = None
    while True:
        began = time.monotonic()
        files = [file for found in run_paths(path) for file in _files_of(found) if file.exists()]
        state = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
        if state != seen:
            seen, replicas = state, load_replicas(path, live=True)
            yield replicas
            if _status(replicas) != "running":
                return
        # However large the run, most of the machine is left to training.
        time.sleep(max(POLL_SECONDS, 4 * (time.monotonic() - began)))


def _files_of(path: Path) -> tuple[Path, Path]:
    return csv_of(path), csv_of(path).with_name(MANIFEST_FILE)


def _status(replicas: Sequence[Source]) -> str:
    statuses = {replica.manifest.status for replica in replicas}
    return next((status for status in ("running", "failed") if status in statuses), "finished")


def _last_step(replicas: Sequence[Source]) -> int | None:
    return max((int(run.table.steps[-1]) for run in replicas if len(run.table.steps)), default=None)


def _curves(replicas: Sequence[Source], patterns: list[str], more_may_come: bool) -> dict[str, Curve]:
    keys = [key for replica in replicas for key in replica.keys]
    try:
        keys = select_keys(keys, patterns)
    except JaxLogKeyError:
        if not more_may_come:
            raise
        keys = [key for key in keys if matches(key, patterns)]
    return {key: curve for key in keys if (curve := curve_of(replicas, key))}


def _summarise(replicas: Sequence[Source], key: str) -> Summary:
    series = [replica.table.series(key) for replica in replicas if key in replica.table.columns]
    lasts = [float(values[-1]) for _, values in series if len(values)]
    steps, values = map(np.concatenate, zip(*series, strict=True))
    return Summary(
        last=sum(lasts) / len(lasts),
        min=float(np.fmin.reduce(values)),
        max=float(np.fmax.reduce(values)),
        step=int(steps.max()),
        count=len(values),
        nonfinite=int(np.count_nonzero(~np.isfinite(values))),
    )


def _as_json(replicas: Sequence[Source], curves: dict[str, Curve]) -> str:
    first = replicas[0]
    keys = {
        # JSON has no NaN. These spellings are what Python's float() and JavaScript's Number() both read.
        key: {
            name: x if math.isfinite(x) else json.dumps(x)
            for name, x in asdict(_summarise(replicas, key)).items()
        }
        for key in curves
    }
    return json.dumps(
        {
            "name": name_of(replicas),
            "status": _status(replicas) if first.folder else None,
            "step": _last_step(replicas),
            "replicas": len(replicas),
            "config": first.manifest.config,
            "keys": keys,
        }
    )


def _as_text(replicas: Sequence[Source], curves: dict[str, Curve], console: Console, charts: bool) -> Group:
    step, ascii_only = _last_step(replicas), console.options.ascii_only
    facts = [_status(replicas)] if replicas[0].folder else []
    facts.append("no rows yet" if step is None else f"step {step}")
    if len(replicas) > 1:
        facts.append(f"{len(replicas)} replicas (last and trend are their mean)")
    parts: list[RenderableType] = [
        Text.assemble((printable(name_of(replicas)), "bold"), ": ", ", ".join(facts))
    ]

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("key", overflow="fold")
    for title in ("last", "min", "max"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("trend", style="cyan", no_wrap=True)
    for key, curve in curves.items():
        summary = _summarise(replicas, key)
        values = [
            Text(number(x), "" if math.isfinite(x) else "bold red")
            for x in (summary.last, summary.min, summary.max)
        ]
        trend = sparkline(curve.mean(), min(24, console.width // 5), ascii_only=ascii_only)
        table.add_row(Text(printable(key)), *values, Text(trend))
    if curves:
        parts.append(table)
    for key, curve in curves.items() if charts else ():
        lines = chart(curve.steps, curve.mean(), min(console.width, 100), 8, ascii_only=ascii_only)
        parts += [Text(f"\n{printable(key)}", "bold"), Text("\n".join(lines), no_wrap=True)]
    return Group(*parts)
