"""`jaxlog compare`: whether a run matches the one that was expected, and where the two part."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from jaxlog_tracking.analysis.compare import ATOL, RTOL, compare
from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.cli.flags import JSON_NUMBERS_HELP, RUN_HELP, add_globs
from jaxlog_tracking.runs.reader import StoredRun, has_fixed_steps, load_replicas, run_paths
from jaxlog_tracking.views.compare import comparison_json, comparison_text


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("actual", metavar="ACTUAL", help=RUN_HELP)
    parser.add_argument("expected", metavar="EXPECTED", help="the run that it should match")
    parser.add_argument("--rtol", type=float, default=RTOL, help="relative tolerance (default: %(default)g)")
    parser.add_argument("--atol", type=float, default=ATOL, help="absolute tolerance (default: %(default)g)")
    add_globs(parser, "--ignore", help="keys to leave out, beside timing columns and rates")
    parser.add_argument("--overlap", action="store_true", help="compare only the steps that both runs have")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _run(args: Namespace) -> int:
    runs = _load_each([args.actual, args.expected], args.step)
    comparison = compare(
        runs[args.actual], runs[args.expected], args.rtol, args.atol, args.ignore, args.overlap
    )
    print((comparison_json if args.json else comparison_text)(comparison))
    return 0 if comparison.is_match else 1


def _load_each(paths: Sequence[str], step_names: Sequence[str]) -> dict[str, list[StoredRun]]:
    """The runs at each path. Among CSV files, a tracker's run keeps its own steps."""
    files = [path for path in paths if not has_fixed_steps(run_paths(path)[0])] if step_names else []
    return {path: load_replicas(path, step_names if path in (files or paths) else ()) for path in paths}


COMMAND = Command(
    name="compare",
    summary="Say where two runs part. Exit with 0 if they match, and with 1 if they differ.",
    examples=[
        "jaxlog compare runs/ci expected.csv",
        "jaxlog compare runs/ci expected.csv --rtol 1e-3 --atol 1e-6 --ignore 'grads/*'",
        "jaxlog compare runs/rerun runs/first --overlap --json",
    ],
    add_arguments=_add_arguments,
    run=_run,
    details=(
        "Gaps that start below 1e-5 in all keys are called rounding, and one of 2% in the loss within a\n"
        "step is called more than rounding. Anything else gets no verdict.\n"
        "\n"
        "The JSON has match, first (with step and key, or null), window, windows_differ, key_is_guess,\n"
        "replica, first_unequal, setup, growth, replicas and differences.\n"
        f"{JSON_NUMBERS_HELP}"
    ),
)
