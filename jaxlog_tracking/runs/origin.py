"""A run's origin: the command, the git commit and the versions of packages that it was started with.

`describe_start` gathers these for `run.json`. That file gets shared, so `without_secrets` hides credentials in the
command. Messages use `without_login` to do the same for a URL.
"""

import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = [
    "jaxlog-tracking",
    "jax",
    "jaxlib",
    "libtpu",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "numpy",
    "equinox",
    "flax",
    "optax",
    "orbax-checkpoint",
]
_HIDDEN = "***"
# `max_tokens`, `tokenizer` and `step_key` are no secrets.
_SECRET_NAME = (
    r"(?:secret|passw|credential|token(?![a-z])|auth(?![a-z])|authoriz|(?<![a-z])(?:pwd|pass)(?![a-z])"
    r"|(?:api|access|account|private|license|wandb|aws|(?<![\w.]-)(?<![\w.]))[-_.]?key(?![a-z]))[\w.-]*"
)


def describe_start() -> dict[str, Any]:
    """The origin of this process. The tracker adds the devices later, since that needs JAX."""
    words = list(sys.orig_argv)
    if sys.argv[:1] == ["-c"]:  # The text of a `python -c` program may hold secrets in any form.
        words[len(words) - len(sys.argv)] = _HIDDEN
    script = Path(sys.argv[0] if sys.argv else "")
    is_own_script = os.path.isfile(script) and "-m" not in words[: len(words) - len(sys.argv) + 1]
    commit, dirty = (is_own_script and _git_state(script.parent)) or _git_state(Path()) or (None, None)
    return {
        "command": without_secrets(words),
        "git_commit": commit,
        "git_dirty": dirty,
        "versions": dict(_versions()),
    }


def without_secrets(words: Sequence[str]) -> list[str]:
    """A command without what looks like a credential, by its option's name, its place in a URL, or its value.

    >>> without_secrets(["--api-key", "a", "hf.token=b", "s3://me:c@host/run?sig=d", "--max-tokens", "8"])
    ['--api-key', '***', 'hf.token=***', 's3://***@host/run?***', '--max-tokens', '8']
    """
    values = [
        value
        for name, value in os.environ.items()
        if len(value) >= 8 and re.search(rf"{_SECRET_NAME}|_key\b", name, re.IGNORECASE)
    ]
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        for value in values:
            word = word.replace(value, _HIDDEN)
        word = re.sub(rf"""(?is)({_SECRET_NAME}["']?\s*[=:]).+""", rf"\1{_HIDDEN}", without_login(word))
        is_value = re.fullmatch(rf"(?i)-[\w.-]*{_SECRET_NAME}", before) and not word.startswith("--")
        kept.append(_HIDDEN if is_value else word)
    return kept


def without_login(text: str) -> str:
    """The text without the login and the query of its URLs, since either may be a credential."""
    text = re.sub(r"://(?:[^/:\s]*:\S*|[^/\s]*)@", f"://{_HIDDEN}@", text)
    return re.sub(r"(://[^\s?]*\?)\S+", rf"\1{_HIDDEN}", text)


def _git_state(folder: Path) -> tuple[str, bool] | None:
    """The commit, and whether a tracked file differs from it. Run folders are untracked, and must not count."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=5
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    commit = re.search(rb"(?m)^# branch\.oid ([0-9a-f]+)$", status)
    return (commit[1].decode(), re.search(rb"(?m)^[12u] ", status) is not None) if commit else None


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
