"""`jaxlog ls`: many runs as a table."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from rich.console import Console

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.choosing import chosen_by, group_outlines
from jaxlog_tracking.analysis.keys import headline_keys, select_keys
from jaxlog_tracking.analysis.listing import lines_of, sort_lines
from jaxlog_tracking.analysis.outlines import Outline, keys_of, read_outlines
from jaxlog_tracking.analysis.reading import Reading
from jaxlog_tracking.analysis.wording import options_as_flags
from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.cli.flags import JSON_NUMBERS_HELP, add_reading, add_runs, estimator_of, reading_of
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.views.listing import listing_json, listing_text

_LISTED_KEYS = 4


def _add_arguments(parser: ArgumentParser) -> None:
    add_runs(parser, "the keys to show (default: a few, losses and scores first; with --json, all)")
    add_reading(parser)
    parser.add_argument(
        "--sort", metavar="KEY", help="a key, a config field, name, status or step; least first"
    )
    parser.add_argument("-r", "--reverse", action="store_true", help="greatest first")
    parser.add_argument("--json", action="store_true", help="print JSON")


@options_as_flags()
def _run(args: Namespace) -> int:
    reading, estimator, outlines = reading_of(args), estimator_of(args), read_outlines(args.runs, args.step)
    chosen = [outlines[index] for index in chosen_by(outlines, args.where)]
    print_listing(chosen, args.keys, args.json, reading, estimator, args.group_by, args.sort, args.reverse)
    return 0


def print_listing(
    outlines: Sequence[Outline],
    patterns: Sequence[str],
    is_json: bool,
    reading: Reading = Reading(),  # noqa: B008
    estimator: Estimator = Estimator(),  # noqa: B008
    by: Sequence[str] = (),
    sort: str | None = None,
    reverse: bool = False,
) -> None:
    known = keys_of(outlines)
    keys = select_keys(known, patterns) if patterns or is_json else headline_keys(known, _LISTED_KEYS)
    if sort in known and sort not in keys:
        keys.insert(0, sort)
    groups = group_outlines(outlines, by or None, estimator.strata)
    lines = sort_lines(lines_of(outlines, groups, keys, reading, estimator), sort, reverse)
    if is_json:
        print(listing_json(lines, bool(by)))
        return
    header, *body = listing_text(lines, keys, reading, bool(by))
    Console(markup=False, emoji=False, highlight=False).print(header, style="bold", soft_wrap=True)
    print("\n".join(body), flush=True)
    if by or reading.tail or reading.at:
        over_runs = f", then the {estimator} over each group" if by else ""
        print(printable(f"Values: {reading}{over_runs}."), file=sys.stderr)
    if not patterns and len(keys) < len(known):
        print(f"Showing {len(keys)} of {len(known)} keys. Choose others with --keys.", file=sys.stderr)


COMMAND = Command(
    name="ls",
    summary="Print a line for each run or group, with the config fields that differ.",
    examples=[
        "jaxlog ls runs",
        "jaxlog ls runs --keys 'eval/*' --stat max --sort eval/accuracy --reverse",
        "jaxlog ls runs --where optimizer=adam --group-by lr --sort loss",
        "jaxlog ls runs --group-by '*' --tail 0.1 --center iqm --band bootstrap --strata env",
        "jaxlog ls runs --keys 'test/*' --at min eval/loss",
    ],
    add_arguments=_add_arguments,
    run=_run,
    details=(
        "The JSON is a list of name, status, step, config and keys, with any tags, parent and diverged\n"
        "keys. With --group-by, it is a list of name, runs, config, and keys with each one's mean, std,\n"
        "count, and any diverged and unfinished runs. Another centre or band adds center, low and high.\n"
        f"{JSON_NUMBERS_HELP}"
    ),
)
