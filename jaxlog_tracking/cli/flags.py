"""The arguments that several commands share."""

from argparse import ArgumentParser

from jaxlog_tracking.analysis.bands import BANDS, CENTERS

RUN_HELP = "a run folder, a folder of replicas, or a CSV file; also as a URL"
_RUNS_HELP = "runs, CSV files, folders to search for runs, or globs; also as URLs"


def add_step(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        action="append",
        default=[],
        metavar="COLUMN",
        help="the column of a CSV file that holds the steps; repeat it for files that differ",
    )


def add_globs(parser: ArgumentParser, *flags: str, help: str) -> None:
    parser.add_argument(*flags, nargs="+", action="extend", default=[], metavar="GLOB", help=help)


def add_runs(parser: ArgumentParser, keys_help: str) -> None:
    parser.add_argument("runs", nargs="+", metavar="PATH", help=_RUNS_HELP)
    add_globs(parser, "-k", "--keys", help=keys_help)
    parser.add_argument(
        "--group-by",
        action="append",
        default=[],
        metavar="FIELD",
        help="join the runs that agree in this config field; repeat it for several",
    )


def add_drawing(parser: ArgumentParser, output_help: str) -> None:
    add_runs(parser, "the keys to draw (default: all)")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=output_help)
    parser.add_argument(
        "--center",
        choices=CENTERS,
        default="mean",
        help="of a group; iqm is the interquartile mean (default: mean)",
    )
    parser.add_argument(
        "--band",
        choices=BANDS,
        default="std",
        help="around it; ci is a 95%% confidence interval (default: std)",
    )
    parser.add_argument(
        "--x", metavar="KEY", help="a key that never falls, or wall_time, in place of the step"
    )
