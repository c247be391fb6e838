"""The logs of one optimiser update, packed into a few arrays however many layers there are."""

import functools
from collections import defaultdict
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.tree.keys import join
from jaxlog_tracking.tree.packed_log import PackedLog
from jaxlog_tracking.tree.sharding import with_automatic_sharding
from jaxlog_tracking.tree.statistics import STATISTICS, Measured, measure, norm_of_norms


class Plan(NamedTuple):
    """Fixed by `init`, so that the state keeps its structure whatever `update` is given."""

    keys: tuple[str, ...]
    stats: tuple[str, ...]
    dtype: np.dtype


class Update(NamedTuple):
    grads: dict[str, Any]
    updates: dict[str, Any]
    params: dict[str, Any]
    hyperparameters: dict[str, Measured]
    accumulating: jax.Array


class OptimizerLogs(eqx.Module):
    """A field for each reducer."""

    _adds_no_key: ClassVar[bool] = True

    plan: Plan = eqx.field(static=True)
    mean: PackedLog
    max: PackedLog | None = None
    last: PackedLog | None = None
    histogram: PackedLog | None = None


def empty_logs(plan: Plan, update: Update) -> OptimizerLogs:
    """Logs of weight 0."""
    shapes = logs_if_due.eval_shape(plan, update, None)
    empty: OptimizerLogs = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return empty


@functools.partial(jax.jit, static_argnames="plan")
def logs_if_due(plan: Plan, update: Update, due: jax.Array | None) -> OptimizerLogs:
    """The update's logs, or logs of weight 0 if `due` is given and false."""

    def choose(update: Update, due: jax.Array | None) -> Any:
        if due is None:
            return _logs(plan, update)
        # Under `shard_map`, `zeros_like` makes both branches vary over the same axes.
        empty = jax.tree.map(jnp.zeros_like, _logs.eval_shape(plan, update))
        return jax.lax.cond(due, lambda: _logs(plan, update), lambda: empty)

    logs: OptimizerLogs = with_automatic_sharding(choose, update, due)
    return logs


class _Tree:
    """The statistics of the gradients, the updates or the parameters."""

    def __init__(self, plan: Plan, arrays: dict[str, Any]) -> None:
        self._plan = plan
        self._found = {key: measure(array, plan.stats) for key, array in arrays.items()}
        norms = [found["norm"].data for found in self._found.values()]
        self.norm = norm_of_norms(norms).astype(plan.dtype) if norms else jnp.zeros((), plan.dtype)

    def __bool__(self) -> bool:
        return bool(self._found)

    def __contains__(self, key: str) -> bool:
        return key in self._found

    def get(self, key: str, name: str) -> Measured:
        """Zeros stand in for an array that is missing, such as a frozen layer's gradient."""
        data, weight = (self._found.get(key) or measure(np.float32(0), self._plan.stats))[name]
        return Measured(data.astype(self._plan.dtype), weight)


@functools.partial(jax.jit, static_argnames="plan")
def _logs(plan: Plan, update: Update) -> OptimizerLogs:
    grads, updates, params = (_Tree(plan, arrays) for arrays in update[:3])
    # The zeros that MultiSteps returns are no update, unless another part of a partition has moved.
    applied = ~update.accumulating | (updates.norm != 0)
    columns: dict[str, dict[str, Measured]] = defaultdict(dict)

    def add(reducer: str, key: str, measured: Measured, counts: Any) -> None:
        weight = jnp.asarray(counts, np.float32)
        if measured.weight is not None:
            weight = measured.weight * weight.astype(measured.weight.dtype)
        columns[reducer][key] = Measured(measured.data.astype(plan.dtype), weight)

    def add_ratio(key: str, change: jax.Array, size: jax.Array, known: bool) -> None:
        # A bias that starts at zero has no ratio yet.
        add("mean", key, Measured(change / jnp.where(size == 0, 1, size)), applied & (size != 0) & known)

    for prefix, tree, counts in (
        ("grads", grads, True),
        ("updates", updates, applied),
        ("params", params, True),
    ):
        add("mean", join(prefix, "global_norm"), Measured(tree.norm), counts & bool(tree))
        for key in plan.keys:
            for name in plan.stats:
                add(
                    STATISTICS[name].reduce,
                    join(prefix, key, name),
                    tree.get(key, name),
                    counts & (key in tree),
                )
    add_ratio("updates/global_ratio", updates.norm, params.norm, bool(updates))
    for key in plan.keys:
        change, size = updates.get(key, "norm").data, params.get(key, "norm").data
        add_ratio(join("updates", key, "ratio"), change, size, key in updates)
    for key, (value, was_applied) in update.hyperparameters.items():
        add("last", key, Measured(value), was_applied)
    return OptimizerLogs(plan, **{reducer: _packed(reducer, named) for reducer, named in columns.items()})


def _packed(reducer: str, named: dict[str, Measured]) -> PackedLog:
    data, weight = (jnp.stack(arrays, axis=-1) for arrays in zip(*named.values(), strict=True))
    return PackedLog(jax.lax.stop_gradient(data), reducer, weight, tuple(named))
