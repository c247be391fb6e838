"""Recognising the folder of a W&B run. It is not read: its format is private, and wandb ships no reader for it."""

import shlex
from pathlib import Path

from jaxlog_tracking.errors import RunNotFoundError


def refuse(path: Path) -> None:
    """Raise, and say what to do, if `path` is a W&B run's file or folder, or a folder of such folders."""
    patterns = ("run-*.wandb", "*run-*/run-*.wandb", "wandb/*run-*/run-*.wandb")
    files = [path] if path.suffix == ".wandb" else [file for each in patterns for file in path.glob(each)]
    if files:
        raise RunNotFoundError(
            f"{path} holds a W&B run, in a format that only wandb reads. If it is offline, upload it with "
            f"`wandb sync {shlex.quote(str(max(files).parent))}`. Then save the rows of "
            "wandb.Api().run('ENTITY/PROJECT/ID').scan_history() as JSON Lines, and read that file."
        )
