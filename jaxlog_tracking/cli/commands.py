"""`jaxlog plot`, `jaxlog compare` and `jaxlog sync`."""

import sys
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from jaxlog_tracking.backends import sync as syncing
from jaxlog_tracking.backends.registry import make_backend
from jaxlog_tracking.errors import JaxLogError, JaxLogOSError, JaxLogRuntimeError, JaxLogValueError
from jaxlog_tracking.runs import compare as comparing
from jaxlog_tracking.runs.curves import name_of
from jaxlog_tracking.runs.format import replacing
from jaxlog_tracking.runs.plot import draw
from jaxlog_tracking.runs.source import load_replicas
from jaxlog_tracking.runs.terminal import printable


def plot(args: Namespace) -> int:
    output = Path(args.output)
    kind = output.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg", "pdf"):
        raise JaxLogValueError(f"Cannot tell the format of {output}. End its name in .png, .svg or .pdf.")
    runs = {path: load_replicas(path) for path in args.runs}
    named = {name_of(replicas): replicas for replicas in runs.values()}
    figure = draw(named if len(named) == len(runs) else runs, args.keys, args.smooth, args.log)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as file:
            figure.savefig(file, format=kind)
    except OSError as error:
        raise JaxLogOSError(f"Cannot write {output}: {error.strerror}.") from error
    print(f"Saved {printable(str(output))}")
    return 0


def compare(args: Namespace) -> int:
    actual, expected = load_replicas(args.actual), load_replicas(args.expected)
    comparison = comparing.compare(actual, expected, args.rtol, args.atol, args.ignore)
    print(comparison.report)
    return 1 if comparison.differences else 0


def sync(args: Namespace) -> int:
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
            sent = syncing.sync(
                args.run,
                backend,
                project=args.project,
                again=args.again,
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
