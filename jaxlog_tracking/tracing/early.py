"""Takes the markers out of a loop or a branch when it is bound, before any transform has seen it.

JAX's transforms do not keep count of effects. Under `vmap` a batched predicate runs all branches, and runs
finished lanes of a loop again. Under `grad`, a scan moves equations that are the same in every iteration out
of the loop, and drops a `cond` whose results are unused. None of that can be undone afterwards, but all of it
is right for ordinary values. So a loop with markers becomes a loop that carries partials, followed by markers
for its totals. Loops and branches without markers are bound as ever.
"""

import functools
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import cond_p, scan_p, while_p

from jaxlog_tracking.tracing import late
from jaxlog_tracking.tracing.compat import Params, trace_around
from jaxlog_tracking.tracing.interpreter import RULES
from jaxlog_tracking.tracing.marker import emit, record_effect, record_p


@functools.cache
def install() -> None:
    for primitive in (scan_p, while_p, cond_p):
        primitive.def_bind_with_trace(functools.partial(_bind, primitive, primitive.bind_with_trace))
    record_p.def_bind_with_trace(functools.partial(late.bind_marker, record_p.bind_with_trace))


def _bind(primitive: core.Primitive, plain: Any, trace: Any, args: Any, avals: Any, params: Params) -> Any:
    def bind_plainly(*operands: Any) -> list[Any]:
        with core.take_current_trace() as current:
            return list(plain(current, operands, tuple(map(jax.typeof, operands)), params))

    if primitive is scan_p:
        late.check_lanes_of_scan(args, params)
    if any(record_effect() in jaxpr.effects for jaxpr in core.jaxprs_in_params(params)):
        with core.set_current_trace(trace), late.watching(None):
            outputs, records = RULES[primitive.name](primitive, params, list(args))
            for record in records:
                emit(record, args)
        return outputs
    if primitive is cond_p and late.hides_lanes(args[0], params):
        with core.set_current_trace(trace):
            return late.differentiated_per_lane(bind_plainly, args)
    with late.watching(trace_around(trace) if primitive is scan_p else None):
        return plain(trace, args, avals, params)
