"""Naming an option in a message the way that the user gave it: as an argument in Python, or as a flag."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_ARE_FLAGS = ContextVar("are_flags", default=False)


def option(name: str, value: str | None = None) -> str:
    """The option's name, or with `value` the whole option.

    >>> with options_as_flags():
    ...     flag = option("band", "ci")
    >>> flag, option("band", "ci")
    ('--band ci', "band='ci'")
    """
    if _ARE_FLAGS.get():
        return f"--{name}" if value is None else f"--{name} {value}"
    return name if value is None else f"{name}={value!r}"


@contextlib.contextmanager
def options_as_flags() -> Iterator[None]:
    token = _ARE_FLAGS.set(True)
    try:
        yield
    finally:
        _ARE_FLAGS.reset(token)
