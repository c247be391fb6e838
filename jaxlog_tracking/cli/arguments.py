"""Parsing the command line: the list of commands, and the help that is made from them."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from jaxlog_tracking.cli import compare, diagnose, edit, ls, plot, report, serve, show, sync
from jaxlog_tracking.cli.flags import add_step
from jaxlog_tracking.errors import JaxLogValueError

_COMMANDS = [module.COMMAND for module in (show, diagnose, ls, plot, report, serve, compare, edit, sync)]


class _Parser(argparse.ArgumentParser):
    """Raises for a wrong argument, so that it is reported in one line like any other error."""

    def error(self, message: str) -> NoReturn:
        raise JaxLogValueError(f"{message}. See: {self.prog} --help")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _make_parser()
    args, extra = parser.parse_known_args(argv)
    # Before Python 3.12, argparse does not take the glob in `show RUN --curves loss`.
    if args.command is show.COMMAND and not any(word.startswith("-") for word in extra):
        args.globs = [*args.globs, *extra]
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return args


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jaxlog",
        description="Look at, compare and send the runs of jaxlog-tracking.",
        epilog="\n  ".join(["examples:", *(command.examples[0] for command in _COMMANDS)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"jaxlog {version('jaxlog-tracking')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    for command in _COMMANDS:
        own = subparsers.add_parser(
            command.name,
            help=command.summary,
            description=f"{command.summary}\n\n{command.details}".rstrip(),
            epilog="\n  ".join(["examples:", *command.examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        own.set_defaults(command=command)
        if command is not edit.COMMAND:
            add_step(own)
        command.add_arguments(own)
    return parser
