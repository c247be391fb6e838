"""`jaxlog report`: runs as one web page."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jaxlog_tracking.analysis.choosing import chosen_by
from jaxlog_tracking.cli.command import Command, saving
from jaxlog_tracking.cli.flags import add_drawing, add_reading, estimator_of, reading_of
from jaxlog_tracking.errors import JaxLogValueError, warn
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.views.page.catalog import Options
from jaxlog_tracking.views.page.report import Report
from jaxlog_tracking.views.page.watch import Watch, noting


def _add_arguments(parser: ArgumentParser) -> None:
    add_drawing(parser, "an .html file")
    add_reading(parser)
    parser.add_argument("--title", help="the page's heading (default: the file's name)")


def options_of(args: Namespace, title: str) -> Options:
    return Options(title, args.keys, args.group_by, estimator_of(args), reading_of(args), args.x)


def _run(args: Namespace) -> int:
    output = Path(args.output)
    if output.suffix.lower() not in (".html", ".htm"):
        raise JaxLogValueError(f"A report is an HTML file, and {output} is not. End its name in .html.")
    options, watch = options_of(args, args.title or output.stem), Watch(args.runs, args.step, args.where)
    # The report's reader has to know of a run that is left out, too.
    with noting(notices := dict[str, None]()):
        watch.refresh()
    for notice in notices:
        warn(notice)
    if not watch.runs:
        chosen_by([], args.where)
    report = Report(watch, options)
    page = report.render(list(notices))
    with saving(output) as file:
        file.write(page)
    print(f"Saved {printable(str(output))} ({len(page) / 1e6:.1f} MB)")
    if count := len(report.thinned):
        print(
            f"The curves of {count} key{'s' * (count > 1)} are thinned. For all rows, use --keys or jaxlog serve."
        )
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
