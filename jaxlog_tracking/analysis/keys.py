"""Choosing the keys to show: those that the user's globs match, or else the few that say most about a run."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogKeyError, suggest
from jaxlog_tracking.rows import COUNT_KEY, SPEED_KEY, matches
from jaxlog_tracking.runs.reader import StoredRun

_HEADLINE_WORDS = ("loss", "acc", "return", "reward", "score", "error", "perplexity")
_SCHEDULES = ("lr", "learning_rate", "epoch")


def series_or_empty(run: StoredRun, key: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    return run.columns.series(key) if key in run.columns.positions else (np.empty(0, np.int64), np.empty(0))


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


def headline_keys(keys: Iterable[str], count: int) -> list[str]:
    """The keys that a table shows when there is no room for all: losses and scores, and those nearest the root.

    >>> headline_keys(["act/0/rms", "eval/accuracy", "kl", "loss", "lr", "time/count"], 3)
    ['loss', 'eval/accuracy', 'kl']
    """

    def order(key: str) -> tuple[bool, bool, int]:
        is_result = key.count("/") < 2 and any(word in key.lower() for word in _HEADLINE_WORDS)
        return not is_result, key.startswith(("time/", "memory/")) or key in _SCHEDULES, key.count("/")

    chosen = sorted(keys, key=order)[:count]
    # One layer's value says little about a run, so it stands here only for lack of a result.
    return [key for key in chosen if key.count("/") < 2 or order(chosen[0])[0]]
