"""`watch`: statistics of each array in a tree, keyed by the tree's structure."""

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlog_tracking.buffers.select import check_key_count
from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, suggest, warn
from jaxlog_tracking.reducers import advice_on, reducer_named
from jaxlog_tracking.reducers.base import Partial, Reducer, check_reducer, measure, measure_on_host
from jaxlog_tracking.reducers.numerics import in_device_memory, with_automatic_sharding
from jaxlog_tracking.rows import matches
from jaxlog_tracking.tree.keys import KeyClaims, join, split_axis
from jaxlog_tracking.tree.libraries import is_random_state
from jaxlog_tracking.tree.log import Log, PyTree, ReduceArgument, as_collected_log, check_split, reducers_in
from jaxlog_tracking.tree.walk import flatten, survey
from jaxlog_tracking.watching.tables import Stats, norm_of_norms, statistics_of

# One axis for all arrays, or globs on the arrays' keys with an axis each.
Split: TypeAlias = int | Mapping[str, int] | None


def watch(tree: PyTree, stats: ReduceArgument = ("norm",), *, split: Split = None) -> dict[str, Log[Any]]:
    """A flat `{key: Log}` with each statistic of each array in `tree`, and the `global_norm` of them all.

    `None`, `Log` nodes, PRNG keys, empty arrays and leaves that are not arrays are skipped. A `uint32`
    array whose last axis is 2 is taken for a key. Complex numbers count by their magnitude. The arithmetic is
    scaled, so that the norm of values near 1e30 does not overflow. Under `shard_map`, each device measures its
    own block.

    Args:
        tree: Parameters, gradients, activations or any other pytree.
        stats: Any of the reducers that `Log` takes, but `"merge"`. A row has the mean over its steps of `"norm"`,
            `"rms"`, `"mean"`, `"std"`, `"zero_fraction"` and `"nonfinite_fraction"`. The others are of all the
            elements of all its steps.
        split: The axis on which layers are stacked, or globs on the arrays' keys with an axis each, as in
            `{"blocks/*": 0}`. Each index gets keys of its own. Scalars stay whole.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxlog_tracking import named_logs, watch
        >>> logs = watch({"encoder": {"w": jnp.array([3.0, -4.0])}}, ("norm", "max_abs"))
        >>> {key: float(value) for key, value in named_logs({"params": logs}).items()}
        {'params/encoder/w/max_abs': 4.0, 'params/encoder/w/norm': 5.0, 'params/global_norm': 5.0}
    """
    stats, split, arrays = check_stats(stats), check_splits(split), arrays_in(tree)
    axes, logs, norms = split_axes(arrays, split), dict[str, Log[Any]](), []
    for key, array in arrays.items():
        axis = axes.get(key)
        measured = functools.partial(statistics_of, stats=stats, split=axis)
        found = with_automatic_sharding(measured, _without_wide_integers(array))
        norms.append(found["norm"].data)
        for stat in reducers_in(stats):
            if stat.over_steps is None:
                logs |= _summaries(join(key, stat.name), array, stat, axis)
                continue
            data, weight = found[stat.name]
            # Counted from the end, it is still the layers' axis once `scan` or `vmap` has stacked the logs.
            layers = None if axis is None else -data.ndim
            logs[join(key, stat.name)] = Log(data, stat.over_steps, weight=weight, split=layers)
    if not norms:
        warn(
            f"watch found no array in this {type(tree).__name__}, so it logs nothing. Pass a pytree of arrays, "
            "such as a model's parameters; an object that is no pytree is not looked into."
        )
    logs["global_norm"] = Log(with_automatic_sharding(norm_of_norms, norms) if norms else None)
    return logs


def _summaries(key: str, array: Any, stat: Reducer, split: int | None) -> dict[str, Log[Any]]:
    """Logs like those of `collect`, which hold the reducer's state and not the array."""
    if split is None:
        return {key: with_automatic_sharding(as_collected_log, state_of(array, stat, None), None)}
    check_key_count(array.shape[split], key)
    state = state_of(array, stat, split)
    return {
        join(key, str(index)): with_automatic_sharding(as_collected_log, state, index)
        for index in range(array.shape[split])
    }


def state_of(array: Any, stat: Reducer, split: int | None) -> Partial:
    """The reducer's state for an array, with a key axis if it is split."""
    x, keep = in_device_memory(array), () if split is None else (split,)
    xp = jnp if isinstance(x, jax.Array) else np
    if jnp.iscomplexobj(x):
        x = xp.stack([x.real, x.imag], -1) if stat.reads_bits else abs(x)
    if stat.reads_bits and xp is np:  # Unless x64 is on, the device would get only half of 64 bits.
        return measure_on_host(np.asarray(x), stat, keep=keep).map(jnp.asarray)
    return measure(_without_wide_integers(x), stat.state, keep=keep).finished_by(stat)


def arrays_in(tree: PyTree) -> dict[str, Any]:
    """The arrays of numbers in `tree` by key. An array at the root has the empty key."""
    # Unlike the things handed to `tracker.log` together, parameters in a tuple need their indices.
    tree, leaves, _ = flatten(list(tree) if type(tree) is tuple else tree)
    is_random = [
        is_random_state(node)
        for node in jax.tree.leaves(tree, is_random_state)
        for _ in jax.tree.leaves(node)
    ]
    claims, arrays = KeyClaims(), {}
    for site in survey(tree).bare:
        value = site.value(leaves)
        if _holds_numbers(value) and not any(is_random[position] for position in site.positions):
            claims.claim(site.key, site.path)
            arrays[site.key if site.depth else ""] = value
    return arrays


def _without_wide_integers(array: Any) -> Any:
    """Unless x64 is on, JAX would keep only the low 32 bits of NumPy's 64-bit integers."""
    is_wide = isinstance(array, np.ndarray | np.generic) and array.dtype in (np.int64, np.uint64)
    return array.astype(np.float64) if is_wide else array


def _holds_numbers(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct) or not leaf.size:
        return False
    if leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,):  # from `jax.random.PRNGKey`
        return False
    return any(
        jnp.issubdtype(leaf.dtype, kind) for kind in (np.floating, np.complexfloating, np.integer, np.bool_)
    )


def check_stats(stats: ReduceArgument) -> Stats:
    parts = (stats,) if isinstance(stats, str | Reducer) else stats
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str | Reducer) for part in parts):
        raise JaxLogTypeError(
            f"stats takes a tuple of names, such as ('norm', 'max_abs'), or of Reducer instances; got {stats!r}."
        )
    for part in parts:
        if isinstance(part, Reducer):
            check_reducer(part)
        elif part == "merge":
            raise JaxLogValueError("'merge' is for metric objects in a Log, and is no statistic of an array.")
        elif reducer_named(part) is None:
            raise JaxLogValueError(f"Unknown statistic {part!r}.{advice_on(part)}")
    unique = tuple(dict.fromkeys(parts))
    if len({stat.name for stat in reducers_in(unique)}) < len(unique):
        raise JaxLogValueError(f"Two of stats={stats!r} have the same name, and so would give the same keys.")
    return unique


def check_splits(split: Split) -> Split:
    if not isinstance(split, Mapping) and (split is None or hasattr(split, "__index__")):
        return check_split(split)
    if not isinstance(split, Mapping) or not all(
        isinstance(a, str) and b is not None for a, b in split.items()
    ):
        raise JaxLogTypeError(
            f"split must be an axis, or globs with an axis each, such as {{'blocks/*': 0}}; got {split!r}."
        )
    return {glob: cast(int, check_split(axis)) for glob, axis in split.items()}


def split_axes(arrays: Mapping[str, Any], split: Split) -> dict[str, int]:
    """The axis of each array that is split, counted from the front."""
    globs = split if isinstance(split, Mapping) else {}
    for glob in globs if arrays else ():
        if not any(matches(key, [glob]) for key in arrays):
            raise JaxLogValueError(
                f"split names {glob!r}, which matches no array.{suggest(glob, arrays)} A glob has to cover an "
                f"array's whole key, such as {next(iter(arrays))!r}."
            )
    axes = {}
    for key, x in arrays.items():
        matched = (axis for glob, axis in globs.items() if matches(key, [glob]))
        axis = split if isinstance(split, int) else next(matched, None)
        if axis is not None and x.ndim:
            axes[key] = split_axis(key, axis, x.shape)
    return axes
