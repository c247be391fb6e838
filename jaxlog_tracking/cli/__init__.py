"""The `jaxlog` command. It exits with 0 on success, 1 when compared runs differ, and 2 on any error."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from jaxlog_tracking.cli.arguments import parse
from jaxlog_tracking.errors import JaxLogError, JaxLogWarning
from jaxlog_tracking.plain_text import printable

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    r"""Run the command and return its exit code.

    >>> from pathlib import Path
    >>> _ = Path("a.csv").write_text("step,loss\n1,0.5\n")
    >>> main(["compare", "a.csv", "a.csv"])
    The runs match in 1 key (rtol=1e-05, atol=1e-08).
    0
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", JaxLogWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            args = parse(argv)
            code: int = args.command.run(args)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        _say("error", error if isinstance(error, JaxLogError) else f"{type(error).__name__}: {error}")
        return 2


def _say(kind: str, message: object) -> None:
    print(f"jaxlog: {kind}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)
