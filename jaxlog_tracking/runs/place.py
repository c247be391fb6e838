"""Choosing a run's folder, and finding out whether it can be used, without touching it."""

import contextlib
import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from jaxlog_tracking.errors import JaxLogError, JaxLogOSError, JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.runs.format import encode


def choose_folder(dir: str | os.PathLike[str] | None, name: str | None) -> Path:
    """An absolute path, so that a later change of the working directory does not matter."""
    if dir is not None:
        return _local_path(dir, "dir")
    leaf = folder_name(name) if name else f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    return _local_path(os.environ.get("JAXLOG_DIR") or "runs", "JAXLOG_DIR") / leaf


def folder_name(name: str) -> str:
    """One path element for any name. Different names give different elements.

    >>> folder_name("lr=0.1 warm"), folder_name("../up")
    ('lr=0.1 warm', '%2E.%2Fup')
    """
    return shorten(re.sub(r'^\.|[. ]\Z|[%/\\:*?"<>|\x00-\x1f]', lambda c: f"%{ord(c[0]):02X}", name), 200)


def shorten(text: str, limit: int) -> str:
    """`text`, or if it has over `limit` bytes, its start and a hash of it all."""
    data = encode(text)
    if len(data) <= limit:
        return data.decode()
    return f"{data[: limit - 13].decode(errors='ignore')}-{hashlib.sha256(data).hexdigest()[:12]}"


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file")
    # Permissions do not bind the superuser, but nobody can make a folder in these two.
    if not os.access(nearest, os.W_OK | os.X_OK) or nearest.parts[1:2] in (("proc",), ("sys",)):
        raise PermissionError(f"there is no permission to write in {nearest}")


@contextlib.contextmanager
def explaining_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except JaxLogError:
        raise
    except OSError as error:
        raise JaxLogOSError(
            f"Cannot write the run to {folder}: {error}. Pass another dir, or set JAXLOG_DIR."
        ) from error


def _local_path(path: str | os.PathLike[str], what: str) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str):
        raise JaxLogTypeError(f"{what} takes a str or a Path, and got {path!r}.")
    # Path("gs://a") has one slash left; a drive's name has one letter.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise JaxLogValueError(
            f"{what} must be a local folder, and {text!r} is a URL. Write to a local or mounted folder, and "
            "copy the run from there."
        )
    if not text or "\0" in text:
        raise JaxLogValueError(f"{what} must name a folder, and is {text!r}. Leave it out for a new one.")
    return Path(os.path.abspath(os.path.expanduser(text)))
