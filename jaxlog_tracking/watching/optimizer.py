"""`watch_optimizer`: an Optax transformation whose state carries logs of what passes through it.

The logs are packed into a few arrays, however many layers there are. Users' checkpoints hold them, so the
fields and shapes of `WatchedState` and `OptimizerLogs` are a stored format.
"""

import functools
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, check_count, import_extra
from jaxlog_tracking.reducers.base import Partial, Reducer
from jaxlog_tracking.reducers.numerics import is_float, with_automatic_sharding
from jaxlog_tracking.tracing.hooks import is_inside_multi_steps
from jaxlog_tracking.tracing.primitives import is_collecting
from jaxlog_tracking.tracing.record import line_of, record_logs
from jaxlog_tracking.tree.keys import entry_name, join
from jaxlog_tracking.tree.log import PackedLog, PackedStates, PyTree, ReduceArgument, reducers_in
from jaxlog_tracking.watching.arrays import Split, arrays_in, check_splits, check_stats, split_axes, state_of
from jaxlog_tracking.watching.tables import Measured, Stats, Tables, norms_of_groups, pad, take
from jaxlog_tracking.watching.update_health import HEALTH_KEYS, health_readings


class Watched(NamedTuple):
    """Which arrays and statistics are logged. `init` fixes it, so that the state keeps its structure."""

    keys: tuple[str, ...]
    stats: Stats
    dtype: np.dtype
    # The key, axis and length of each array that is split. The axis counts from the end, as per-example
    # gradients have one more in front.
    splits: tuple[tuple[str, int, int], ...] = ()
    health: bool = False

    def split_of(self, key: str) -> tuple[int, int] | None:
        return next(((axis, size) for own, axis, size in self.splits if own == key), None)

    def indices(self, key: str) -> list[str]:
        """What each of an array's keys ends with."""
        split = self.split_of(key)
        return [""] if split is None else list(map(str, range(split[1])))


class OptimizerLogs(eqx.Module):
    """The logs of one update, in a field for each reducer."""

    _adds_no_key: ClassVar[bool] = True

    plan: Watched = eqx.field(static=True)
    mean: PackedLog
    max: PackedLog | None = None
    last: PackedLog | None = None
    histogram: PackedLog | None = None


class WiderOptimizerLogs(OptimizerLogs):
    """With a further field, which the checkpoints of the other class do not have."""

    log_histogram: PackedLog | None = None


@jax.tree_util.register_pytree_node_class
class UnnamedLogs(tuple[PackedStates, ...]):
    """A tuple whose indices are no part of the keys."""

    _adds_no_key: ClassVar[bool] = True

    def tree_flatten(self) -> tuple[tuple[PackedStates, ...], None]:
        return tuple(self), None

    @classmethod
    def tree_unflatten(cls, _: None, logs: Sequence[PackedStates]) -> "UnnamedLogs":
        return cls(logs)


class OptimizerLogsWithStates(WiderOptimizerLogs):
    """With the states of the statistics that are of all the elements in a window, such as quantiles."""

    states: UnnamedLogs | None = None


class WatchedState(eqx.Module):
    """The state of `watch_optimizer(tx)`. That of `tx` is `inner_state`, and its `Log`s keep their keys."""

    _adds_no_key: ClassVar[bool] = True
    # A wrapper that skips an update puts the old state back. The tracker sees that by the last field.
    _ends_with_stamp: ClassVar[bool] = True

    inner_state: PyTree
    logs: OptimizerLogs | jax.Array
    since_watched: jax.Array  # counts the updates


def watch_optimizer(
    tx: Any,
    *,
    stats: ReduceArgument = ("norm",),
    every: int = 1,
    split: Split = None,
    stateless: bool = False,
    health: bool = False,
) -> Any:
    """Wrap an Optax transformation, so that its state carries logs of each update.

    They hold statistics of the gradients as they come in, of the updates and of the parameters, the ratio of the
    last two, and what `optax.inject_hyperparams` applied. Only floating-point and complex arrays are watched.

    Args:
        tx: The transformation.
        stats: As for `watch`.
        every: With k, only updates k, 2k, ... are logged. A CPU or a TPU skips the work for the others. A GPU
            does it and discards the result, as a branch would make it wait for the host in every step.
        split: As for `watch`.
        stateless: Whether the values go through `record`, so that the state is exactly that of `tx`. They
            are then logged only inside `collect`, `tracker.jit` or `tracker.scan`, and `every` needs a count
            of the updates in that state, as Adam and schedules have.
        health: Whether to add the keys under `updates/` that `diagnose` tells causes apart by. `cosine_to_grads`
            is positive if the updates climb the loss, and `cosine_to_params` nears -1 if they are all decay.
            `global_rms` is the step of a typical element, and `count` starts again if the state is reset. With
            Adam, `adam_step_size` is the update over `mu / sqrt(nu)`, `adam_epsilon_share` goes from 0 to 1 as
            epsilon swamps the gradients, and `adam_decay` is the share of the weights that an update removes.

    Examples:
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
    for name, flag in (("stateless", stateless), ("health", health)):
        if not isinstance(flag, bool):
            raise JaxLogTypeError(f"{name} takes True or False; got {flag!r}.")
    stats, every, axes = check_stats(stats), check_count("every", every, 1), check_splits(split)
    site = f"watch_optimizer at {line_of(sys._getframe(1))}"

    def init(params: Any) -> WatchedState:
        inner_state = tx.init(params)
        arrays = _trainable(params)
        seen = _Update(arrays, arrays, arrays, _hyperparameters(inner_state, inner_state), jnp.array(False))
        seen = seen._replace(updates_so_far=jnp.zeros((), np.int32))
        # `optax.tree_map_params` needs the state of no parameters to be a tree prefix of any other.
        logs = _empty_logs(_watched(arrays, stats, axes, health), seen) if arrays else jnp.zeros(())
        return WatchedState(inner_state, logs, jnp.zeros((), np.int32))

    def update(
        grads: PyTree, state: WatchedState, params: Any = None, **extra: Any
    ) -> tuple[Any, WatchedState]:
        if not isinstance(state, WatchedState):
            raise JaxLogTypeError(
                f"A watched optimiser needs the state from its own init, and got a {type(state).__name__}. "
                "Call watch_optimizer(tx) before tx.init(params), or keep this state and pass stateless=True."
            )
        updates, inner_state = tx.update(grads, state.inner_state, params, **extra)
        since_watched, logs = (
            (jnp.asarray(state.since_watched) + 1) % (every * (2**30 // every or 1)),
            state.logs,
        )
        if isinstance(logs, OptimizerLogs):
            seen = _seen(logs.plan, grads, updates, params, state.inner_state, inner_state)
            if logs.plan.health and seen.updates_so_far is None:
                seen = seen._replace(updates_so_far=since_watched)
            logs = _logs_if_due(logs.plan, seen, None if every == 1 else since_watched % every == 0)
        return updates, WatchedState(inner_state, logs, since_watched)

    def update_and_record(grads: PyTree, state: PyTree, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, new_state = tx.update(grads, state, params, **extra)
        if is_collecting() and (arrays := _trainable(updates)):
            if is_inside_multi_steps():
                raise JaxLogValueError(
                    f"{site} is stateless, and inside MultiSteps, which computes an update for each micro-batch "
                    "and then discards most of them. Write watch_optimizer(MultiSteps(tx, k), stateless=True)."
                )
            plan, due = (
                _watched(arrays, stats, axes, health),
                None if every == 1 else (_needed_count(state) + 1) % every == 0,
            )
            record_logs(_logs_if_due(plan, _seen(plan, grads, updates, params, state, new_state), due), site)
        return updates, new_state

    # The class tells `optax.chain` whether to pass extra arguments on, and it should do as it would for `tx`.
    takes_extra = isinstance(tx, optax.GradientTransformationExtraArgs)
    kind = optax.GradientTransformationExtraArgs if takes_extra else optax.GradientTransformation
    return kind(tx.init, update_and_record) if stateless else kind(init, update)


def _count(state: PyTree) -> Any:
    """The number of updates so far, from the first of the state's own counters, or `None` if it has none."""
    for path, leaf in jax.tree.leaves_with_path(state):
        if (
            path
            and path[-1] in map(jax.tree_util.GetAttrKey, ("count", "gradient_step"))
            and not jnp.ndim(leaf)
        ):
            return leaf
    return None


def _needed_count(state: PyTree) -> Any:
    if (count := _count(state)) is not None:
        return count
    raise JaxLogValueError(
        "With stateless=True, every needs a count of the updates in the optimiser's own state, as Adam and "
        "schedules have. This one has none: leave out every, or stateless."
    )


def _trainable(tree: PyTree) -> dict[str, Any]:
    tree = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, _trained_part(tree))
    return {key: x for key, x in arrays_in(tree).items() if jnp.issubdtype(x.dtype, np.inexact)}


def _watched(params: dict[str, Any], stats: Stats, axes: Split, health: bool) -> Watched:
    splits = [
        (key, at - params[key].ndim, params[key].shape[at]) for key, at in split_axes(params, axes).items()
    ]
    wide = any(jax.dtypes.canonicalize_dtype(x.dtype) in (np.float64, np.complex128) for x in params.values())
    return Watched(tuple(params), stats, np.dtype(np.float64 if wide else np.float32), tuple(splits), health)


class _Update(NamedTuple):
    """What one call of the optimiser was given, and what it made. Arrays are by key."""

    grads: dict[str, Any]
    updates: dict[str, Any]
    params: dict[str, Any]
    hyperparameters: dict[str, Measured]
    accumulating: jax.Array
    # Only with `health=True`: Adam's two moments, and the number of updates so far.
    moments: dict[str, tuple[jax.Array, jax.Array]] | None = None
    updates_so_far: jax.Array | None = None


def _seen(
    watched: Watched, grads: PyTree, updates: PyTree, params: Any, before: PyTree, after: PyTree
) -> _Update:
    return _Update(
        _trainable(grads),
        _trainable(updates),
        # An Equinox model may be passed whole, with leaves that `init` was not given.
        {key: x for key, x in _trainable(params).items() if key in watched.keys},
        _hyperparameters(before, after),
        _is_accumulating(before, after),
        *((_moments(after), _count(after)) if watched.health else ()),
    )


class _Columns(NamedTuple):
    """Some keys, with their data and weights on the first axis."""

    keys: Sequence[str]
    data: jax.Array
    weight: jax.Array


def _empty_logs(watched: Watched, update: _Update) -> OptimizerLogs:
    """Logs of weight 0."""
    shapes = _logs_if_due.eval_shape(watched, update, None)
    empty: OptimizerLogs = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return empty


@functools.partial(jax.jit, static_argnames="watched")
def _logs_if_due(watched: Watched, update: _Update, due: jax.Array | None) -> OptimizerLogs:
    """The update's logs, or logs of weight 0 if `due` is given and false."""

    def choose(update: _Update, due: jax.Array | None) -> Any:
        if due is None:
            return _logs(watched, update)
        # Under `shard_map`, `zeros_like` makes both branches vary over the same axes.
        empty = jax.tree.map(jnp.zeros_like, _logs.eval_shape(watched, update))

        def skipping() -> Any:
            return jax.lax.cond(due, lambda: _logs(watched, update), lambda: empty)

        def discarding() -> Any:
            return jax.tree.map(functools.partial(jnp.where, due), _logs(watched, update), empty)

        return jax.lax.platform_dependent(cuda=discarding, rocm=discarding, default=skipping)

    logs: OptimizerLogs = with_automatic_sharding(choose, update, due)
    return logs


def _tables(watched: Watched, trees: Mapping[str, Mapping[str, jax.Array]]) -> Tables:
    with_splits: list[tuple[jax.Array, int | None]] = []
    for key, array in (pair for tree in trees.values() for pair in tree.items()):
        axis, size = watched.split_of(key) or (None, 1)
        if axis is not None and array.shape[axis:][:1] != (size,):
            raise JaxLogValueError(
                f"{key!r} was split in {size} on axis {axis} when the state was made, and has shape {array.shape}."
            )
        with_splits.append((array, None if axis is None else axis % array.ndim))
    return Tables(with_splits or [(jnp.zeros((), watched.dtype), None)], watched.stats)


@functools.partial(jax.jit, static_argnames="watched")
def _logs(watched: Watched, update: _Update) -> OptimizerLogs:
    """All keys of one kind are computed as one vector, so that compiling takes no longer for more layers."""
    trees = dict(zip(("grads", "updates", "params"), update[:3], strict=True))
    places = [
        (prefix, key, i) for prefix, tree in trees.items() for key in tree for i in watched.indices(key)
    ]
    rows = {place: row for row, place in enumerate(places)}
    parts = [(key, index) for key in watched.keys for index in watched.indices(key)]
    tables = _tables(watched, trees)
    # A last row of zeros stands for what is missing.
    found = jax.tree.map(lambda x: pad(x, 0, 1), tables.statistics())
    norms = found["norm"].data.astype(watched.dtype)
    totals = norms_of_groups(norms, [[rows[at] for at in places if at[0] == prefix] for prefix in trees])
    of_updates, of_params = 1, 2  # their rows, wherever there is one for each tree
    # The zeros that MultiSteps returns are no update, unless another part of a partition has moved.
    applied = ~update.accumulating | (totals[of_updates] != 0)
    columns: dict[str, list[_Columns]] = defaultdict(list)

    def add(reducer: str, keys: Sequence[str], measured: Measured, counts: Any) -> None:
        weight = jnp.broadcast_to(counts, len(keys)).astype(np.float32)
        if measured.weight is not None:
            weight = measured.weight * weight.astype(measured.weight.dtype)[:, None]
        columns[reducer].append(_Columns(keys, measured.data.astype(watched.dtype), weight))

    def counts(is_there: np.ndarray) -> jax.Array:
        """Whether each key counts. `is_there` has a row for each tree."""
        is_update = np.repeat([prefix == "updates" for prefix in trees], is_there.shape[1])
        return (applied | ~is_update) & is_there.ravel()

    at = np.array([[rows.get((prefix, *part), -1) for part in parts] for prefix in trees])
    has_arrays = np.array([[bool(tree)] for tree in trees.values()])
    add("mean", [join(prefix, "global_norm") for prefix in trees], Measured(totals), counts(has_arrays))
    finished = {stat.name: stat.over_steps for stat in reducers_in(watched.stats) if stat.over_steps}
    for name, over_steps in finished.items():
        keys = [join(prefix, key, name, index) for prefix in trees for key, index in parts]
        add(
            over_steps,
            keys,
            jax.tree.map(functools.partial(take, rows=at.ravel()), found[name]),
            counts(at >= 0),
        )
    change, size = (
        jnp.concatenate([totals[tree : tree + 1], take(norms, at[tree])]) for tree in (of_updates, of_params)
    )
    add(
        "mean",
        ["updates/global_ratio", *(join("updates", key, "ratio", index) for key, index in parts)],
        Measured(change / jnp.where(size == 0, 1, size)),
        # A bias that starts at zero has no ratio yet.
        applied & (size != 0) & np.append(has_arrays[of_updates], at[of_updates] >= 0),
    )
    for key, (value, was_applied) in update.hyperparameters.items():
        add("last", [key], Measured(value[None]), was_applied)
    if watched.health:
        values, known = health_readings(trees, update.moments or {}, tables, totals)
        add("mean", [join("updates", name) for name in HEALTH_KEYS], Measured(values), applied & known)
        if update.updates_so_far is not None:
            add("last", ["updates/count"], Measured(jnp.asarray(update.updates_so_far)[None]), True)
    order = [
        join(prefix, *own)
        for prefix in trees
        for own in [("global_norm",), *((key, name, index) for key, index in parts for name in finished)]
    ]
    ranks = {key: rank for rank, key in enumerate(order)}
    packed: dict[str, Any] = {reducer: _packed(reducer, own, ranks) for reducer, own in columns.items()}
    if others := [stat for stat in reducers_in(watched.stats) if not stat.over_steps]:
        states = UnnamedLogs(_packed_states(watched, stat, trees, applied) for stat in others)
        return OptimizerLogsWithStates(watched, states=states, **packed)
    return (WiderOptimizerLogs if "log_histogram" in columns else OptimizerLogs)(watched, **packed)


def _packed_states(
    watched: Watched, stat: Reducer, trees: Mapping[str, Mapping[str, Any]], applied: jax.Array
) -> PackedStates:
    """One statistic's state for each key of the plan. That of a missing array is empty."""
    names: list[str] = []
    states: list[Partial] = []
    for (prefix, tree), key in itertools.product(trees.items(), watched.keys):
        names += [join(prefix, key, stat.name, index) for index in watched.indices(key)]
        axis, size = watched.split_of(key) or (None, 1)
        if key not in tree:
            state = state_of(jnp.zeros(size, watched.dtype), stat, 0).only(False)
        elif axis is None:
            state = state_of(tree[key], stat, None).map(lambda x: x[None])
        else:
            state = state_of(tree[key], stat, axis % tree[key].ndim)
        state = state.map(lambda x: x.astype(watched.dtype) if is_float(x) else x)
        states.append(state.only(applied) if prefix == "updates" else state)
    return PackedStates(jax.tree.map(lambda *fields: jnp.concatenate(fields), *states), tuple(names))


def _packed(reducer: str, columns: Sequence[_Columns], ranks: Mapping[str, int]) -> PackedLog:
    """One log, with the keys in the order of the stored format: by their ranks, and then as they come."""
    keys = [key for own in columns for key in own.keys]
    order = np.argsort([ranks.get(key, len(ranks)) for key in keys], kind="stable")
    data = take(jnp.concatenate([own.data for own in columns]), order).T
    weight = take(jnp.concatenate([own.weight for own in columns]), order).T
    return PackedLog(jax.lax.stop_gradient(data), reducer, weight, tuple(keys[at] for at in order))


def _states_in(tree: PyTree, kinds: tuple[type, ...], branch: str = "") -> Iterator[tuple[str, Any]]:
    """Each state of these kinds below `tree`, with the names that `partition` or `named_chain` gave it."""

    def is_wanted(node: object) -> bool:
        return node is not tree and isinstance(node, kinds)

    for path, node in jax.tree.leaves_with_path(tree, is_wanted):
        if is_wanted(node):
            branches = join(
                branch, *(entry_name(entry) for entry in path if isinstance(entry, jax.tree_util.DictKey))
            )
            yield branches, node
            yield from _states_in(node, kinds, branches)


def _changes(before: PyTree, after: PyTree, *kinds: type) -> Iterator[tuple[str, Any, Any]]:
    for (branch, old), (_, new) in zip(_states_in([before], kinds), _states_in([after], kinds), strict=True):
        yield branch, old, new


def _hyperparameters(before: PyTree, after: PyTree) -> dict[str, Measured]:
    """The injected hyperparameters, weighted by whether the update applied them."""
    optax = import_extra("optax", "optax")
    kinds = optax.InjectStatefulHyperparamsState, optax.InjectHyperparamsState
    found = [
        # Wrappers such as MultiSteps put the old state back when they do not apply an update.
        (join(branch, name), Measured(jnp.mean(value), jnp.asarray(new.count != old.count)))
        for branch, old, new in _changes(before, after, *kinds)
        for name, value in sorted(new.hyperparams.items())
    ]
    totals, seen = Counter(key for key, _ in found), Counter[str]()
    named = {}
    for key, measured in found:
        named[key if totals[key] == 1 else join(key, str(seen[key]))] = measured
        seen[key] += 1
    return named


def _moments(state: PyTree) -> dict[str, tuple[jax.Array, jax.Array]]:
    """Adam's two moments of each array that it trains."""
    found: dict[str, tuple[jax.Array, jax.Array]] = {}
    for _, adam in _states_in([state], (import_extra("optax", "optax").ScaleByAdamState,)):
        first, second = _trainable(adam.mu), _trainable(adam.nu)
        found |= {key: (mu, second[key]) for key, mu in first.items() if key in second}
    return found


def _is_accumulating(before: PyTree, after: PyTree) -> jax.Array:
    """Whether a `MultiSteps` has only added the gradients to its sum."""
    states = _changes(before, after, import_extra("optax", "optax").MultiStepsState)
    return jnp.array([new.gradient_step == old.gradient_step for _, old, new in states], bool).any()


def _trained_part(params: Any) -> Any:
    """Lookahead keeps two models, and takes the gradients of one."""
    return params.fast if isinstance(params, import_extra("optax", "optax").LookaheadParams) else params
