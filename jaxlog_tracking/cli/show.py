"""`jaxlog show`: one run's keys in the terminal, once or while it trains."""

import contextlib
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.live import Live

from jaxlog_tracking.analysis.curves import curves_of
from jaxlog_tracking.analysis.groups import status_of
from jaxlog_tracking.analysis.outlines import read_outlines
from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.cli.flags import JSON_NUMBERS_HELP, RUN_HELP, add_globs
from jaxlog_tracking.cli.ls import print_listing
from jaxlog_tracking.errors import RunNotFoundError
from jaxlog_tracking.runs import sources
from jaxlog_tracking.runs.format import MANIFEST_FILE, is_url
from jaxlog_tracking.runs.reader import StoredRun, csv_of, load_replicas, run_paths
from jaxlog_tracking.views.table import as_json, as_text

POLL_SECONDS = 0.5


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument(
        "globs", nargs="*", default=[], metavar="GLOB", help="the keys to show (default: all)"
    )
    add_globs(parser, "-k", "--keys", help="the same, as an option")
    parser.add_argument("-f", "--follow", action="store_true", help="keep updating until the run ends")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("-c", "--curves", action="store_true", help="draw each key's curve below the table")
    form.add_argument("--json", action="store_true", help="print JSON, one line for each update")


def _run(args: Namespace) -> int:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400  # In a file or a pipe, a key stays whole and on one line.
    patterns = [*args.globs, *args.keys]
    try:
        updates = _updates(args.run, args.step) if args.follow else [_load(args.run, args.step)]
    except RunNotFoundError:
        if args.curves:
            raise
        print_listing(read_outlines([args.run], args.step), patterns, args.json)
        return 0
    in_place = args.follow and console.is_terminal and not args.json
    # Ctrl-C is the ordinary way to stop following.
    with (
        contextlib.suppress(KeyboardInterrupt) if args.follow else contextlib.nullcontext(),
        contextlib.ExitStack() as stack,
    ):
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if in_place else None
        for group in updates:
            curves = curves_of(group, patterns, more_may_come=args.follow and status_of(group) == "running")
            if args.json:
                print(as_json(group, curves), flush=True)
            elif live:
                live.update(as_text(group, curves, console, args.curves), refresh=True)
            else:
                console.print(as_text(group, curves, console, args.curves))
    return 0


def _load(path: str, step_names: Sequence[str], live: bool = False) -> list[StoredRun]:
    group = load_replicas(path, step_names, live=live)
    sources.check_only_seeds_differ([run.path for run in group])
    return group


def _updates(path: str, step_names: Sequence[str]) -> Iterator[list[StoredRun]]:
    """The run each time that it has changed, until it has ended."""
    seen = None
    while True:
        began = time.monotonic()
        files = [file for found in run_paths(path) for file in _files_of(found) if file.exists()]
        state = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]
        if state != seen:
            seen, group = state, _load(path, step_names, live=True)
            yield group
            if status_of(group) != "running":
                return
        # However large the run, most of the machine is left to training.
        time.sleep(max(POLL_SECONDS * (10 if is_url(path) else 1), 4 * (time.monotonic() - began)))


def _files_of(path: Path) -> list[Path]:
    return [*sources.files_of(path), csv_of(path).with_name(MANIFEST_FILE)]


COMMAND = Command(
    name="show",
    summary="Print each key's last, least and greatest value, and its curve.",
    examples=[
        "jaxlog show runs/first",
        "jaxlog show runs/first 'eval/*' loss --curves",
        "jaxlog show runs/first --follow",
        "jaxlog show runs/first --json",
        "jaxlog show progress.csv --step time/total_timesteps",
    ],
    add_arguments=_add_arguments,
    run=_run,
    details=(
        "The JSON has name, status, step, replicas, config, incidents, and keys with each one's last,\n"
        "min, max, min_step, max_step, step, count and nonfinite. per_replica has the same for each\n"
        "replica, with replica and diverged.\n"
        f"{JSON_NUMBERS_HELP}"
    ),
)
