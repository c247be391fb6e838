"""`watch_optimizer`: an Optax transformation whose state carries logs of what passes through it."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError, check_count, import_extra
from jaxlog_tracking.tree.optax_states import hyperparameters, is_accumulating, trained_part
from jaxlog_tracking.tree.optimizer_logs import OptimizerLogs, Plan, Update, empty_logs, logs_if_due
from jaxlog_tracking.tree.sharding import with_automatic_sharding
from jaxlog_tracking.tree.statistics import check_stats
from jaxlog_tracking.tree.watch import arrays_in


class WatchedState(eqx.Module):
    """The state of `watch_optimizer(tx)`. That of `tx` is `inner_state`, and its `Log`s keep their keys."""

    _adds_no_key: ClassVar[bool] = True

    inner_state: Any
    logs: OptimizerLogs | jax.Array
    since_watched: jax.Array


def watch_optimizer(tx: Any, *, stats: str | Sequence[str] = ("norm",), every: int = 1) -> Any:
    """Wrap an Optax transformation, so that its state carries logs of each update.

    They hold `stats` (as for `watch`) of the gradients as they come in, of the updates and of the parameters,
    the ratio of the last two, and what `optax.inject_hyperparams` applied. With `every=k`, only updates
    k, 2k, ... are measured and logged.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxlog_tracking import named_logs, watch_optimizer
        >>> tx = watch_optimizer(optax.inject_hyperparams(optax.sgd)(learning_rate=0.5))
        >>> params, grads = {"w": jnp.array([6.0, 8.0])}, {"w": jnp.array([3.0, 4.0])}
        >>> updates, opt_state = tx.update(grads, tx.init(params), params)
        >>> logs = named_logs(opt_state)
        >>> [float(logs[key]) for key in ("grads/w/norm", "updates/w/ratio", "learning_rate")]
        [5.0, 0.25, 0.5]
    """
    optax = import_extra("optax", "optax")
    if not all(callable(getattr(tx, method, None)) for method in ("init", "update")):
        raise JaxLogTypeError(
            f"watch_optimizer takes a transformation, such as optax.adam(1e-3); got {tx!r}."
        )
    stats, every = check_stats(stats), check_count("every", every, 1)

    def init(params: Any) -> WatchedState:
        inner_state = tx.init(params)
        seen = _seen(params, params, params, inner_state, inner_state)
        # `optax.tree_map_params` needs the state of no parameters to be a tree prefix of any other.
        logs = empty_logs(_plan(seen.params, stats), seen) if seen.params else jnp.zeros(())
        return WatchedState(inner_state, logs, jnp.zeros((), np.int32))

    def update(grads: Any, state: WatchedState, params: Any = None, **extra: Any) -> tuple[Any, WatchedState]:
        if not isinstance(state, WatchedState):
            raise JaxLogTypeError(
                f"A watched optimiser needs the state from its own init, and got a {type(state).__name__}. "
                "Call watch_optimizer(tx) before tx.init(params)."
            )
        updates, inner_state = tx.update(grads, state.inner_state, params, **extra)
        since_watched, logs = (jnp.asarray(state.since_watched) + 1) % every, state.logs
        if isinstance(logs, OptimizerLogs):
            seen = _seen(grads, updates, params, state.inner_state, inner_state)
            due = None if every == 1 else since_watched == 0
            logs = with_automatic_sharding(functools.partial(logs_if_due, logs.plan), seen, due)
        return updates, WatchedState(inner_state, logs, since_watched)

    # The class tells `optax.chain` whether to pass extra arguments on, and it should do as it would for `tx`.
    takes_extra = isinstance(tx, optax.GradientTransformationExtraArgs)
    return (optax.GradientTransformationExtraArgs if takes_extra else optax.GradientTransformation)(
        init, update
    )


def _seen(grads: Any, updates: Any, params: Any, before: Any, after: Any) -> Update:
    grads, updates, params = (
        {key: x for key, x in arrays_in(trained_part(tree)).items() if jnp.issubdtype(x.dtype, np.inexact)}
        for tree in (grads, updates, params)
    )
    return Update(grads, updates, params, hyperparameters(before, after), is_accumulating(before, after))


def _plan(params: dict[str, Any], stats: tuple[str, ...]) -> Plan:
    wide = any(jnp.finfo(jax.dtypes.canonicalize_dtype(x.dtype)).bits == 64 for x in params.values())
    return Plan(tuple(params), stats, np.dtype(np.float64 if wide else np.float32))
