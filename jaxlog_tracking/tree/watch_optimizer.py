"""`watch_optimizer`: an Optax transformation whose state carries logs of what passes through it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError, check_count, import_extra
from jaxlog_tracking.tree.optax_states import hyperparameters, is_accumulating, trained_part
from jaxlog_tracking.tree.optimizer_logs import OptimizerLogs, Plan, Update, empty_logs, logs_if_due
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
        arrays = _trainable(params)
        seen = Update(arrays, arrays, arrays, hyperparameters(inner_state, inner_state), jnp.array(False))
        # `optax.tree_map_params` needs the state of no parameters to be a tree prefix of any other.
        logs = empty_logs(_plan(arrays, stats), seen) if arrays else jnp.zeros(())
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
            seen = Update(
                _trainable(grads),
                _trainable(updates),
                # An Equinox model may be passed whole, with leaves that `init` was not given.
                {key: x for key, x in _trainable(params).items() if key in logs.plan.keys},
                hyperparameters(state.inner_state, inner_state),
                is_accumulating(state.inner_state, inner_state),
            )
            logs = logs_if_due(logs.plan, seen, None if every == 1 else since_watched == 0)
        return updates, WatchedState(inner_state, logs, since_watched)

    # The class tells `optax.chain` whether to pass extra arguments on, and it should do as it would for `tx`.
    takes_extra = isinstance(tx, optax.GradientTransformationExtraArgs)
    return (optax.GradientTransformationExtraArgs if takes_extra else optax.GradientTransformation)(
        init, update
    )


def _trainable(tree: Any) -> dict[str, Any]:
    tree = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, trained_part(tree))
    return {key: x for key, x in arrays_in(tree).items() if jnp.issubdtype(x.dtype, np.inexact)}


def _plan(params: dict[str, Any], stats: tuple[str, ...]) -> Plan:
    wide = any(jax.dtypes.canonicalize_dtype(x.dtype) in (np.float64, np.complex128) for x in params.values())
    return Plan(tuple(params), stats, np.dtype(np.float64 if wide else np.float32))
