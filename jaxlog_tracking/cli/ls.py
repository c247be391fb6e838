"""`jaxlog ls`: many runs as a table."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from rich.console import Console

from jaxlog_tracking.analysis.keys import headline_keys, select_keys
from jaxlog_tracking.analysis.listing import lines_of, sort_lines, where
from jaxlog_tracking.analysis.outlines import Outline, keys_of, read_outlines
from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.cli.flags import add_runs
from jaxlog_tracking.errors import RunNotFoundError, listed
from jaxlog_tracking.runs.summary import STATS
from jaxlog_tracking.views.listing import listing_json, listing_text

_LISTED_KEYS = 4


def _add_arguments(parser: ArgumentParser) -> None:
    add_runs(parser, "the keys to show (default: a few, losses and scores first; with --json, all)")
    parser.add_argument("--stat", choices=STATS, default="last", help="of each key (default: %(default)s)")
    parser.add_argument(
        "--sort", metavar="KEY", help="a key, a config field, name, status or step; least first"
    )
    parser.add_argument("-r", "--reverse", action="store_true", help="greatest first")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="only the runs with this config value, name or status; repeat it for several",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _run(args: Namespace) -> int:
    outlines = read_outlines(args.runs, args.step)
    if not (chosen := where(outlines, args.where)):
        raise RunNotFoundError(f"No run has {listed(args.where, len(args.where), str)}.")
    print_listing(chosen, args.keys, args.json, args.stat, args.group_by, args.sort, args.reverse)
    return 0


def print_listing(
    outlines: Sequence[Outline],
    patterns: Sequence[str],
    is_json: bool,
    stat: str = "last",
    by: Sequence[str] = (),
    sort: str | None = None,
    reverse: bool = False,
) -> None:
    known = keys_of(outlines)
    keys = select_keys(known, patterns) if patterns or is_json else headline_keys(known, _LISTED_KEYS)
    if sort in known and sort not in keys:
        keys.insert(0, sort)
    lines = sort_lines(lines_of(outlines, keys, stat, by), sort, reverse)
    if is_json:
        print(listing_json(lines, bool(by)))
        return
    header, *body = listing_text(lines, keys, stat, bool(by))
    Console(markup=False, emoji=False, highlight=False).print(header, style="bold", soft_wrap=True)
    print("\n".join(body), flush=True)
    if not patterns and len(keys) < len(known):
        print(f"Showing {len(keys)} of {len(known)} keys. Choose others with --keys.", file=sys.stderr)


COMMAND = Command(
    name="ls",
    summary="Print a line for each run or group, with the config fields that differ.",
    examples=[
        "jaxlog ls runs",
        "jaxlog ls runs --keys 'eval/*' --stat max --sort eval/accuracy --reverse",
        "jaxlog ls runs --where optimizer=adam --group-by lr --sort loss",
    ],
    add_arguments=_add_arguments,
    run=_run,
)
