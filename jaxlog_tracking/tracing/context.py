"""Whether a collector is listening, and the scope in which a value is recorded."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax.extend.source_info_util import NameStack

from jaxlog_tracking.errors import JaxLogTypeError


class Collector(NamedTuple):
    replicas: int | None = None
    # For `record_grad`, whose backward pass may be started after the `with` blocks have ended.
    scopes: tuple[str, ...] = ()


# Part of the key of JAX's caches, so a trace with markers never serves a call that wants none.
_COLLECTOR = jax.make_user_context(default_value=None)


def is_collecting() -> bool:
    return _COLLECTOR.value is not None


def current_collector() -> Collector:
    return _COLLECTOR.value  # type: ignore[no-any-return]


def collecting(collector: Collector | None) -> AbstractContextManager[Any]:
    return _COLLECTOR(collector)  # type: ignore[no-any-return]


def no_collector() -> AbstractContextManager[Any]:
    """In this block `record` binds nothing, even inside a collector."""
    return collecting(None)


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
    return _scoped(name)


@contextlib.contextmanager
def _scoped(name: str) -> Iterator[None]:
    if not is_collecting():
        yield
        return
    replicas, scopes = current_collector()
    with jax.named_scope(_Scope(name)), collecting(Collector(replicas, (*scopes, name))):
        yield


def scopes_in(stack: NameStack) -> tuple[str, ...]:
    """For `record`, which may stand in a derivative rule that JAX traces after the blocks have ended."""
    return tuple(part.name for part in stack.stack if isinstance(part.name, _Scope))


def nested(outer: tuple[str, ...], inner: tuple[str, ...]) -> tuple[str, ...]:
    """Each `with` block once, though a backward pass repeats parts of the name stack."""
    last_first = {id(name): name for name in reversed(outer + inner)}
    return tuple(reversed(last_first.values()))


def is_backward(stack: NameStack) -> bool:
    return any(type(part).__name__ == "Transform" and part.name == "transpose" for part in stack.stack)
