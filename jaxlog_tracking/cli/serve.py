"""`jaxlog serve`: the report's page, live."""

import sys
from argparse import ArgumentParser, Namespace

from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.cli.flags import add_reading, add_runs, add_x
from jaxlog_tracking.cli.report import options_of
from jaxlog_tracking.errors import warn
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.views.page.server import LOOPBACK, ROWS_BYTES, Server, is_loopback
from jaxlog_tracking.views.page.watch import Watch


def _add_arguments(parser: ArgumentParser) -> None:
    add_runs(parser, "the keys to show (default: all)")
    add_x(parser)
    add_reading(parser)
    parser.add_argument(
        "--port", type=int, default=0, metavar="N", help="the port to listen on (default: a free one)"
    )
    parser.add_argument(
        "--host",
        default=LOOPBACK,
        metavar="H",
        help=f"the address to listen on (default: {LOOPBACK}, this machine only)",
    )


def _run(args: Namespace) -> int:
    title = without_login(args.runs[0]) + f" and {len(args.runs) - 1} more" * (len(args.runs) > 1)
    server = Server(
        Watch(args.runs, args.step, args.where, ROWS_BYTES), options_of(args, title), args.host, args.port
    )
    print(f"Serving on {server.url}", flush=True)
    if is_loopback(args.host):
        tunnel = f"ssh -L {server.port}:localhost:{server.port} THIS_MACHINE"
        print(f"Ctrl-C stops it. To open it from another machine, run there: {tunnel}", file=sys.stderr)
    else:
        warn(
            f"With --host {args.host}, other machines can reach the page, and its token and your runs travel "
            "unencrypted. An SSH tunnel is safer."
        )
    server.run()
    return 0


COMMAND = Command(
    name="serve",
    summary="Watch runs in a browser while they train.",
    examples=["jaxlog serve runs", "jaxlog serve runs s3://bucket/sweep --port 6006 --group-by lr"],
    add_arguments=_add_arguments,
    run=_run,
)
