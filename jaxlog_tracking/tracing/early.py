"""Takes the markers out of a loop or a branch when it is bound, before any transform has seen it.

JAX's transforms do not keep count of effects. Under `vmap` a batched predicate runs all branches, and runs
finished lanes of a loop again. Under `grad`, a scan moves equations that are the same in every iteration out
of the loop, and drops a `cond` whose results are unused. None of that can be undone afterwards, but all of it
is right for ordinary values. So a loop with markers becomes a loop that carries partials, followed by markers
for its totals. Loops and branches without markers are bound as ever.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.extend.core.primitives import cond_p, scan_p, while_p

from jaxlog_tracking.tracing.compat import Params
from jaxlog_tracking.tracing.interpreter import RULES
from jaxlog_tracking.tracing.marker import emit, record_effect


@functools.cache
def install() -> None:
    for primitive in (scan_p, while_p, cond_p):
        primitive.def_bind_with_trace(functools.partial(_bind, primitive, primitive.bind_with_trace))


def _bind(
    primitive: core.Primitive,
    plain_bind: Any,
    trace: Any,
    operands: Sequence[Any],
    avals: Any,
    params: Params,
) -> Any:
    if not any(record_effect() in jaxpr.effects for jaxpr in core.jaxprs_in_params(params)):
        return plain_bind(trace, operands, avals, params)
    with core.set_current_trace(trace):
        outputs, records = RULES[primitive.name](primitive, params, list(operands))
        for record in records:
            emit(record, operands)
    return outputs
