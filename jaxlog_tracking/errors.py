"""Errors, warnings, and the helpers that word them. Each error is a `JaxLogError` and also the built-in that fits."""

import difflib
import importlib
import operator
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any


class JaxLogError(Exception):
    """The base of every error that this package raises."""


class JaxLogWarning(UserWarning):
    """The category of every warning that this package gives."""


class JaxLogValueError(JaxLogError, ValueError):
    """An argument has the right type and a value that cannot work."""


class JaxLogTypeError(JaxLogError, TypeError):
    """An argument or a logged value has the wrong type."""


class JaxLogRuntimeError(JaxLogError, RuntimeError):
    """A call came at a time when it cannot work."""


class JaxLogKeyError(JaxLogError, KeyError):
    """A key is not there."""

    def __str__(self) -> str:
        # KeyError would print the message in quotes.
        return str(self.args[0])


class JaxLogImportError(JaxLogError, ImportError):
    """An optional library is not installed."""


class JaxLogOSError(JaxLogError, OSError):
    """A folder or file cannot be read or written."""


class RunExistsError(JaxLogError, FileExistsError):
    """The folder already holds a run."""


class RunNotFoundError(JaxLogError, FileNotFoundError):
    """There is no run at the path."""


class NonFiniteError(JaxLogError, FloatingPointError):
    """A logged value was NaN or infinite, and the tracker has `on_nonfinite="raise"`.

    Attributes:
        key: The first key that went bad.
        step: The count of the step in which it did.
    """

    def __init__(self, message: str, key: str, step: int) -> None:
        # All three are `args` so that the error survives pickling.
        super().__init__(message, key, step)
        self.key = key
        self.step = step

    def __str__(self) -> str:
        return str(self.args[0])


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence with a leading space that offers the nearest choice, or nothing if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=0.5)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def listed(names: Iterable[object], most: int = 5, show: Callable[[Any], str] = repr) -> str:
    """Names for a sentence, without repeats. Those after the first `most` are only counted.

    >>> listed("ab"), listed(range(9), most=2)
    ("'a' and 'b'", '0, 1 and 7 more')
    """
    unique = list(dict.fromkeys(names))
    shown = [*map(show, unique[:most]), *([f"{len(unique) - most} more"] if len(unique) > most else [])]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


class Once:
    """Tells the user of a thing only the first time that it happens. It is safe on any thread.

    >>> once = Once(print)
    >>> once("The disk is full."), once("The disk is still full.", topic="The disk is full.")
    The disk is full.
    (None, None)
    """

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._topics: dict[Hashable, object] = {}

    def __call__(self, message: str, topic: Hashable = None) -> None:
        """Pass the message on, unless one on its topic came before. By default the topic is the message itself."""
        # `setdefault` is atomic, so of two threads only one finds its own token there.
        if self._topics.setdefault(message if topic is None else topic, token := object()) is token:
            self._notify(message)


def check_count(what: str, value: Any, least: int) -> int:
    """An argument as an `int`. A checkpoint often gives its step as an array."""
    try:
        number = operator.index(value)
    except TypeError:
        raise JaxLogTypeError(f"{what} takes an integer, and got {value!r}.") from None
    if number < least:
        raise JaxLogValueError(f"{what} must be at least {least}, and is {number}.")
    return number


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JaxLogImportError(
            f'Cannot import {module} ({error}). Install it with: pip install "jaxlog-tracking[{extra}]"'
        ) from error


def warn(message: str) -> None:
    """Give a `JaxLogWarning` that points at the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("jaxlog_tracking.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, JaxLogWarning, stacklevel=level)
