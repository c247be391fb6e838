"""One statistic of many arrays, as `probe` and `watch_optimizer` take it in each step.

XLA makes kernels for the arithmetic on each array's few numbers, and those cost more to compile and to run than the
pass over the array. So `measure_apart` makes only that pass, and `finish_together` does the rest for all arrays in
one vector.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.reducers.base import Fields, Partial, Reducer, measure
from jaxlog_tracking.reducers.numerics import Axes, as_rounded, is_float, largest_magnitude, without_mantissa
from jaxlog_tracking.reducers.power_sums import Moments


class Finishing(NamedTuple):
    """The results of `finish_together`, each with a row for each key.

    Attributes:
        values: What the reducer's `finish` gives.
        counted: Whether any element had weight.
        rows: For each state, its rows in these.
    """

    values: Any
    counted: jax.Array
    rows: list[range]


# Jitted so that layers of one shape share a trace.
@functools.partial(jax.jit, static_argnames=("reducer", "keep"))
def measure_apart(value: jax.Array, reducer: Reducer, keep: Axes) -> Fields:
    """Fields for `finish_together`. If they have a `factor`, they are those of the values times that.

    The axes in `keep` become key axes.
    """
    value, axes = jax.lax.stop_gradient(value), tuple(axis for axis in range(value.ndim) if axis not in keep)
    if isinstance(reducer, Moments) and value.dtype == np.float64:
        # Reducers rescale only within float32's range, and the squares of float64 can overflow beyond it.
        tiny = float(np.finfo(value.dtype).tiny)
        factor = 1 / without_mantissa(largest_magnitude(value, axes)).clip(tiny, 1 / tiny)
        scaled = jnp.where(value == 0, 0, value * jnp.expand_dims(factor, axes))
        return measure(scaled, reducer, keep=keep).fields | {"factor": factor}
    if isinstance(reducer, Moments) and is_float(value) and reducer.is_large(value.shape, axes):
        return reducer.sum_powers(as_rounded(value), axes)
    return measure(value, reducer, keep=keep).fields


def finish_together(reducer: Reducer, states: Sequence[Fields], have_rows: Sequence[bool]) -> Finishing:
    """Finish the fields of partial states, or those from `measure_apart`.

    Where `have_rows` is true, a state's first axis runs over its keys. Any other state has one key.
    """
    kinds: dict[Hashable, list[int]] = defaultdict(list)
    for at in sorted(range(len(states)), key=have_rows.__getitem__):
        types = ((name, x.shape[have_rows[at] :], x.dtype) for name, x in sorted(states[at].items()))
        kinds[tuple(types)].append(at)
    finished, rows, count = [], {}, 0
    for kind in kinds.values():
        parts: list[Fields] = []
        for has_rows, group in itertools.groupby(kind, have_rows.__getitem__):
            own = [states[at] for at in group]
            parts += own if has_rows else [jax.tree.map(lambda *xs: jnp.stack(xs), *own)]
        finished.append(_finish(reducer, _concatenate(parts)))
        for at in kind:
            rows[at] = range(count, count + (len(states[at]["weight"]) if have_rows[at] else 1))
            count = rows[at].stop
    values, counted = _concatenate(finished)
    return Finishing(values, counted, [rows[at] for at in range(len(states))])


def _concatenate(trees: Sequence[Any]) -> Any:
    def join(*arrays: jax.Array) -> jax.Array:
        dtype = max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)
        return jax.lax.concatenate([x if x.dtype == dtype else x.astype(dtype) for x in arrays], 0)

    return jax.tree.map(join, *trees)


def _finish(reducer: Reducer, fields: Fields) -> tuple[Any, jax.Array]:
    state = Partial({"peak": jnp.ones_like(fields["weight"])} | fields, reducer)
    values = reducer.finish(state.for_finishing())
    return values / fields["factor"] if "factor" in fields else values, state.counted
