"""From the tracker's `dir` and `name`, and the environment, to the place where a run is written."""

import hashlib
import os
import re
import secrets
import time
from pathlib import Path

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.format import is_url
from jaxlog_tracking.runs.origin import without_login


def choose_place(dir: str | os.PathLike[str] | None, name: str | None) -> Path | str:
    """Where the run goes: a URL, or a path that is absolute, so that a later `chdir` does not move it."""
    if dir is not None:
        dir = os.fspath(dir) if isinstance(dir, os.PathLike) else dir
        if is_url(dir) and not dir.rpartition("://")[2].strip("/"):
            raise JaxLogValueError(f"dir must name a folder, as in s3://bucket/run, and is {dir!r}.")
        return dir.rstrip("/") if is_url(dir) else _local_path(dir, "dir")
    leaf = folder_name(name) if name else f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    root = os.environ.get("JAXLOG_DIR") or "runs"
    return f"{root.rstrip('/')}/{leaf}" if is_url(root) else _local_path(root, "JAXLOG_DIR") / leaf


def local_copy_of(url: str, is_offline: bool) -> Path:
    """The local folder in which a run at a URL is written before it is uploaded.

    The same URL gives the same folder, so that a restart on this machine finds rows that were not uploaded.
    """
    root, safe_url = os.environ.get("JAXLOG_DIR"), without_login(url)
    leaf = (
        f"{folder_name(safe_url.rpartition('/')[2])}-{hashlib.sha256(fmt.encode(safe_url)).hexdigest()[:8]}"
    )
    return _local_path(root if root and not is_url(root) else "runs", "JAXLOG_DIR") / (
        leaf + "-offline" * is_offline
    )


def folder_name(name: str) -> str:
    """One path element for any name. Different names give different elements.

    >>> folder_name("lr=0.1 warm"), folder_name("../up")
    ('lr=0.1 warm', '%2E.%2Fup')
    """
    return fmt.shorten(re.sub(r'^\.|[. ]\Z|[%/\\:*?"<>|\x00-\x1f]', lambda c: f"%{ord(c[0]):02X}", name), 200)


def _local_path(path: str | os.PathLike[str], what: str) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str):
        raise JaxLogTypeError(f"{what} takes a str or a Path, and got {path!r}.")
    # Path("gs://a") keeps only one slash. The scheme needs two letters here, so that a drive such as C:/ passes.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise JaxLogValueError(
            f"{what} is {without_login(text)!r}, which is a URL that has lost a slash. Pass a str, not a Path."
        )
    if not text or "\0" in text:
        raise JaxLogValueError(f"{what} must name a folder, and is {text!r}. Leave it out for a new one.")
    return Path(os.path.abspath(os.path.expanduser(text)))
