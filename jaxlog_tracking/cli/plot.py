"""`jaxlog plot`: curves and heatmaps in a picture file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jaxlog_tracking.analysis.groups import group_runs, load_all, pooled_fields
from jaxlog_tracking.analysis.wording import options_as_flags
from jaxlog_tracking.cli.command import Command, saving
from jaxlog_tracking.cli.flags import add_drawing, estimator_of
from jaxlog_tracking.errors import JaxLogValueError, listed, warn
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.views.plot import draw


def _add_arguments(parser: ArgumentParser) -> None:
    add_drawing(parser, "a .png, .svg or .pdf file")
    parser.add_argument(
        "--layers", action="store_true", help="one heatmap for keys that differ only in an index"
    )
    parser.add_argument(
        "--smooth", type=float, default=0, metavar="WEIGHT", help="a moving average, from 0 (none) to below 1"
    )
    parser.add_argument("--each", action="store_true", help="also draw each run, faintly, under its group")
    parser.add_argument("--log", action="store_true", help="a log scale, for keys with no negative value")


@options_as_flags()
def _run(args: Namespace) -> int:
    output = Path(args.output)
    kind = output.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg", "pdf"):
        raise JaxLogValueError(f"Cannot tell the format of {output}. End its name in .png, .svg or .pdf.")
    estimator = estimator_of(args)
    groups = group_runs(load_all(args.runs, args.step, args.where), args.group_by, estimator.strata)
    figure = draw(
        groups,
        args.keys,
        args.smooth,
        args.log,
        estimator=estimator,
        x=args.x,
        layers=args.layers,
        each=args.each,
    )
    if not args.group_by and (pooled := pooled_fields(groups.values(), estimator.strata)):
        flags = " ".join(f"--group-by {field}" for field in pooled)
        warn(
            f"Replicas that differ in {listed(pooled, show=str)} share one curve. To part them, add: {flags}"
        )
    with saving(output) as file:
        figure.savefig(file, format=kind)
    print(f"Saved {printable(str(output))}")
    return 0


COMMAND = Command(
    name="plot",
    summary="Draw runs into a file, with a panel for each key.",
    examples=[
        "jaxlog plot runs/first -o curves.png",
        "jaxlog plot runs/adam runs/sgd -o loss.pdf --keys '*loss' --smooth 0.9 --log",
        "jaxlog plot runs -o sweep.png --group-by lr --center iqm --band bootstrap --each --x wall_time",
        "jaxlog plot runs/first -o layers.png --layers",
    ],
    add_arguments=_add_arguments,
    run=_run,
)
