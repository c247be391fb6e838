"""`jaxlog sync`: sending a stored run to a backend."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from jaxlog_tracking.backends import delivery
from jaxlog_tracking.backends.registry import make_backend
from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.cli.flags import RUN_HELP
from jaxlog_tracking.errors import JaxLogError, JaxLogRuntimeError, JaxLogValueError
from jaxlog_tracking.plain_text import printable


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument(
        "--to", required=True, metavar="BACKEND", help="wandb, tensorboard, mlflow, a plugin or module:Class"
    )
    parser.add_argument("--project", help="the project to send a new run to (default: the run's own)")
    parser.add_argument(
        "--again", action="store_true", help="send everything as a new run, as to a new server"
    )


def _run(args: Namespace) -> int:
    if args.to in ("csv", "none"):
        raise JaxLogValueError(
            f"{args.to!r} is not a mirror. Send to wandb, tensorboard, mlflow or a plugin."
        )
    if ":" in args.to:
        # The training script found its modules there, and an installed command does not look.
        sys.path.append(str(Path.cwd()))
    backend = make_backend(args.to)
    console = Console(stderr=True)
    quiet = not console.is_terminal or args.to == "console"
    with Progress(console=console, transient=True, disable=quiet, redirect_stdout=False) as progress:
        task = progress.add_task("Sending", total=None)
        try:
            sent = delivery.sync(
                args.run,
                backend,
                project=args.project,
                again=args.again,
                step_names=args.step,
                on_progress=lambda sent, total: progress.update(task, completed=sent, total=total),
            )
        except JaxLogError:
            raise
        except Exception as error:
            raise JaxLogRuntimeError(
                f"Sending to {args.to} failed ({type(error).__name__}: {error}). It is safe to try again."
            ) from error
    name = printable(args.to)
    print(f"Sent {sent} row{'s' * (sent > 1)} to {name}." if sent else f"{name} is up to date.")
    return 0


COMMAND = Command(
    name="sync",
    summary="Send a backend the rows of a run that it does not have yet.",
    examples=[
        "jaxlog sync runs/first --to wandb",
        "jaxlog sync lightning_logs/version_0 --to mlflow --project digits",
    ],
    add_arguments=_add_arguments,
    run=_run,
    details=(
        "After an error or a kill, run it again. The run must not be in use, and its folder must be\n"
        "writable, to note what was sent. For a single file, those notes go into FILE.sync/.\n"
    ),
)
