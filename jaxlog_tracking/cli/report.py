"""`jaxlog report`: runs as one web page."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jaxlog_tracking.analysis.groups import every_run, load_all
from jaxlog_tracking.cli.command import Command, saving
from jaxlog_tracking.cli.flags import add_drawing, estimator_of
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.views.report import render


def _add_arguments(parser: ArgumentParser) -> None:
    add_drawing(parser, "an .html file")
    parser.add_argument("--title", help="the page's heading (default: the file's name)")


def _run(args: Namespace) -> int:
    output = Path(args.output)
    if output.suffix.lower() not in (".html", ".htm"):
        raise JaxLogValueError(f"A report is an HTML file, and {output} is not. End its name in .html.")
    estimator = estimator_of(args)
    runs = every_run(load_all(args.runs, args.step, args.where))
    page = render(runs, args.title or output.stem, args.keys, args.group_by, estimator, args.x)
    with saving(output) as file:
        file.write(page)
    print(f"Saved {printable(str(output))} ({len(page) / 1e6:.1f} MB)")
    return 0


COMMAND = Command(
    name="report",
    summary="Write runs into one web page, which works offline.",
    examples=[
        "jaxlog report runs -o report.html",
        "jaxlog report runs -o report.html --title 'Learning rates' --group-by lr --keys loss 'eval/*'",
    ],
    add_arguments=_add_arguments,
    run=_run,
)
