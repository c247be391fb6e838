"""Choosing keys with globs."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from jaxlog_tracking.errors import JaxLogKeyError, JaxLogTypeError, suggest
from jaxlog_tracking.rows import COUNT_KEY, SPEED_KEY


def as_patterns(patterns: str | Iterable[str], argument: str) -> list[str]:
    listed = (
        list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    )
    if not all(isinstance(pattern, str) for pattern in listed):
        raise JaxLogTypeError(f"{argument} takes a glob or a list of globs, and got {patterns!r}.")
    return listed


def matches(key: str, patterns: Iterable[str]) -> bool:
    """A key also matches itself, whatever brackets it holds."""
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)


def select_keys(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The keys that match, pattern by pattern, or all. Those at the root come first, and timing last."""
    keys = sorted(dict.fromkeys(keys), key=lambda key: (key in (COUNT_KEY, SPEED_KEY), "/" in key))
    chosen = []
    for pattern in patterns:
        found = [key for key in keys if matches(key, [pattern])]
        if not found:
            raise JaxLogKeyError(f"No key matches {pattern!r}.{suggest(pattern, keys)}")
        chosen += found
    return list(dict.fromkeys(chosen)) if patterns else keys
