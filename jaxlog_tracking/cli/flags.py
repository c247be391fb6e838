"""The arguments that several commands share."""

from argparse import ArgumentParser, Namespace

from jaxlog_tracking.analysis.bands import BANDS, CENTERS, Estimator
from jaxlog_tracking.analysis.reading import Reading
from jaxlog_tracking.analysis.wording import options_as_flags
from jaxlog_tracking.runs.summary import STATS

JSON_NUMBERS_HELP = 'NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity".'
RUN_HELP = (
    "a run folder, a folder of replicas or TensorBoard events, or a CSV or JSON Lines file; also as a URL"
)
_RUNS_HELP = (
    "runs, CSV or JSON Lines files, folders to search for runs and TensorBoard events, or globs; also as URLs"
)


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
    """The runs and keys, and how runs are chosen, grouped and averaged."""
    parser.add_argument("runs", nargs="+", metavar="PATH", help=_RUNS_HELP)
    add_globs(parser, "-k", "--keys", help=keys_help)
    for flag, metavar, help in [
        ("--where", "FIELD=VALUE", "only the runs with this config value, name, status or tag"),
        (
            "--group-by",
            "FIELD",
            "join the runs that agree in this config field; sizes.0 is an item of a list, and '*' is all but seeds",
        ),
        ("--strata", "FIELD", "resample among the runs that agree in this field, such as the environment"),
    ]:
        parser.add_argument(
            flag, action="append", default=[], metavar=metavar, help=f"{help}; repeat it for several"
        )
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
        help="around it; std is the population's, and ci and bootstrap are 95%% intervals (default: std)",
    )


@options_as_flags()
def estimator_of(args: Namespace) -> Estimator:
    return Estimator(args.center, args.band, tuple(args.strata))


def add_reading(parser: ArgumentParser) -> None:
    parser.add_argument("--stat", choices=STATS, default="last", help="of each key (default: %(default)s)")
    parser.add_argument(
        "--tail",
        type=float,
        metavar="SHARE",
        help="the mean over the end of each run, such as 0.1 of its steps",
    )
    parser.add_argument(
        "--at", nargs=2, metavar=("min|max", "KEY"), help="read every key at the step where this one is best"
    )


@options_as_flags()
def reading_of(args: Namespace) -> Reading:
    return Reading(args.stat, args.tail, args.at and tuple(args.at))


def add_x(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--x", metavar="KEY", help="a key that never falls, or wall_time, in place of the step"
    )


def add_drawing(parser: ArgumentParser, output_help: str) -> None:
    add_runs(parser, "the keys to draw (default: all)")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=output_help)
    add_x(parser)
