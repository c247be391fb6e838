"""`collect`, and the step from records to one entry per key."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxlog_tracking.buffers.entries import Entry
from jaxlog_tracking.buffers.summary import as_logs
from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.tracing import calls, control_flow, derivatives, early, linen_scan  # noqa: F401 (rules)
from jaxlog_tracking.tracing.context import no_collector as no_collector
from jaxlog_tracking.tracing.keying import entries_of
from jaxlog_tracking.tracing.staging import run_collecting
from jaxlog_tracking.tree.log import Log

P = ParamSpec("P")
T = TypeVar("T")


def collect(fn: Callable[P, T]) -> Callable[P, tuple[T, dict[str, Log[Any]]]]:
    """Make a pure function that returns `fn`'s result and a flat `{key: Log}` of what it recorded.

    The logs can be returned from `jax.jit`, kept in a train state or passed to `tracker.log`, and merge
    there as the raw values would. Their `.data` is the reduced value, or NaN if nothing had weight.
    Arrays among the arguments are traced, as by `jax.jit`; other leaves reach `fn` as they are.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jaxlog_tracking import collect, record
        >>> def total(xs):
        ...     return jax.lax.scan(lambda acc, x: (acc + record("x", x), None), 0.0, xs)[0]
        >>> result, logs = jax.jit(collect(total))(jnp.arange(4.0))
        >>> float(result), float(logs["x"].data), float(logs["x"].weight)
        (6.0, 1.5, 4.0)
    """
    if not callable(fn):
        raise JaxLogTypeError(f"collect takes a function, as in collect(fn)(x); got a {type(fn).__name__}.")

    # Not `updated`: the attributes of a jitted function, or the fields of a module, are not this one's.
    @functools.wraps(fn, updated=())
    def collected(*args: P.args, **kwargs: P.kwargs) -> tuple[T, dict[str, Log[Any]]]:
        result, entries = collect_entries(fn, args, kwargs)
        return result, as_logs(entries)

    return collected


def collect_entries(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    wanted: Callable[[str], bool] | None = None,
    replicas: int | None = None,
) -> tuple[Any, list[Entry]]:
    """`fn`'s result, and an entry for each key that it recorded and that is `wanted`.

    With `replicas`, the lanes of the outermost `vmap` stay apart, as the leading axis of each entry.
    """
    early.install()
    linen_scan.install()
    result, records = run_collecting(
        lambda args, kwargs: fn(*args, **kwargs), args, kwargs, replicas=replicas
    )
    return result, entries_of(records, args, kwargs, wanted or (lambda key: True))
