"""Whether a collector is listening, and the scope in which a value is recorded."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.source_info_util import NameStack

from jaxlog_tracking.errors import JaxLogTypeError

# Part of the key of JAX's caches, so a trace with markers never serves a call that wants none.
_COLLECTING = jax.make_user_context(default_value=False)


def is_collecting() -> bool:
    return bool(_COLLECTING.value)


def collecting() -> AbstractContextManager[Any]:
    return _COLLECTING(True)  # type: ignore[no-any-return]


def no_collector() -> AbstractContextManager[Any]:
    """In this block `record` binds nothing, even inside a collector."""
    return _COLLECTING(False)  # type: ignore[no-any-return]


class _Scope(str):
    """A name on JAX's name stack that is ours, not one from `jax.named_scope`."""


def scope(name: str) -> AbstractContextManager[Any]:
    """Prefix the keys recorded in the `with` block. Outside a collector it does nothing.

    Example:
        >>> from jaxlog_tracking import collect, record, scope
        >>> def forward(x):
        ...     with scope("encoder"):
        ...         return record("act", x)
        >>> list(collect(forward)(1.0)[1])
        ['encoder/act']
    """
    if not isinstance(name, str):
        raise JaxLogTypeError(f"A scope's name must be a string; got {name!r}. Use scope(str(name)).")
    # JAX keeps the name stack for each call of a cached function, and for rules that it traces late.
    return jax.named_scope(_Scope(name)) if is_collecting() else contextlib.nullcontext()


def scopes_in(stack: NameStack) -> tuple[str, ...]:
    return tuple(part.name for part in stack.stack if isinstance(part.name, _Scope))


def nested(outer: tuple[str, ...], inner: tuple[str, ...]) -> tuple[str, ...]:
    """A backward pass repeats parts of the name stack, and each `with` block must show once."""
    return tuple({id(name): name for name in outer + inner}.values())


def is_backward(stack: NameStack) -> bool:
    return any(type(part).__name__ == "Transform" and part.name == "transpose" for part in stack.stack)
