"""What a command is made of, and how one saves its output.

Each command has a file that defines one `Command`, and `arguments.py` lists them all.
"""

import contextlib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from jaxlog_tracking.errors import JaxLogOSError
from jaxlog_tracking.runs.format import replacing


@dataclass(frozen=True)
class Command:
    """One word after `jaxlog`.

    Attributes:
        summary: One sentence for the help.
        examples: Whole command lines. The first also stands in the help of `jaxlog` itself.
        add_arguments: Declares the command's arguments.
        run: Does the work, and returns the exit code.
        details: What the command's own help says below the summary, with its line breaks kept.
    """

    name: str
    summary: str
    examples: list[str]
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], int]
    details: str = ""


@contextlib.contextmanager
def saving(output: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `output` once it is whole."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as file:
            yield file
    except OSError as error:
        raise JaxLogOSError(f"Cannot write {output}: {error.strerror}.") from error
