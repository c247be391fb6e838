"""Warns where differentiating a loop makes JAX run the tracker's callbacks in it once, or never.

JAX 0.10 moves out of a differentiated `lax.scan` all that is the same in every iteration, and drops what no result
needs, host callbacks too. JAX 0.12 does neither. So the callbacks in a scan are counted before and after.
"""

import functools
from contextvars import ContextVar
from typing import Any

from jax.extend.core.primitives import scan_p

from jaxlog_tracking.errors import warn
from jaxlog_tracking.tracing.hooks import (
    Params,
    count_callbacks,
    intercept_binds,
    is_linearizing,
    trace_around,
)

# The name scope of a channel's callbacks.
SCOPE = "jaxlog_channel"

# While a scan is differentiated: the trace around it, and the count for each scan that is bound there.
_BOUND: ContextVar[tuple[object, list[int]] | None] = ContextVar("bound_scans", default=None)


@functools.cache
def watch_differentiated_scans() -> None:
    intercept_binds(scan_p, _bind_scan)


def _bind_scan(plain: Any, trace: object, operands: Any, avals: Any, params: Params) -> Any:
    if (outer := _BOUND.get()) is not None and outer[0] is trace:
        outer[1].append(count_callbacks(params, SCOPE))
    if not is_linearizing(trace) or not (count := count_callbacks(params, SCOPE)):
        return plain(trace, operands, avals, params)
    counts: list[int] = []
    token = _BOUND.set((trace_around(trace), counts))
    try:
        results = plain(trace, operands, avals, params)
    finally:
        _BOUND.reset(token)
    # What has been moved out of the loop comes before the loop itself.
    if counts and counts[-1] < count:
        warn(
            "A tracker.scan or tracker.write is inside a loop that is differentiated, and JAX will run it once or "
            "never. Let the scan's init or xs change in each iteration and use its carry, move the write into a step "
            "or out of the gradient, or upgrade to JAX 0.12."
        )
    return results
