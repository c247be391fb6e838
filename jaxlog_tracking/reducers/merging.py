"""`reduce="merge"`: metrics from CLU, metrax and the like, which bring their own `merge` and `compute`.

A metric's leaves travel as a partial state. Its two methods use `jax.numpy`, and the worker thread must give the
device no work. So they are traced on the training thread, and the worker evaluates their jaxprs in NumPy, which
also merges long windows in 64 bits.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, warn
from jaxlog_tracking.reducers.base import Elements, Fields, Partial, Reducer, Stack
from jaxlog_tracking.reducers.numerics import Array, as_rounded, is_float, widened, with_automatic_sharding


def is_metric(node: object) -> bool:
    return all(callable(getattr(node, method, None)) for method in ("merge", "compute"))


@dataclass(frozen=True, repr=False)
class Merge(Reducer):
    """Merges metrics of one class, whose leaves have these shapes and dtypes. Without them, it is only the name.

    Attributes:
        size: If `compute` needs a concrete integer, as a number of thresholds: what its integer scalars are.
    """

    leaves: tuple[tuple[tuple[int, ...], str], ...] = ()
    treedef: PyTreeDef | None = None
    size: int | None = None
    name = "merge"
    ordered = True

    def measure_batch(self, elements: Elements) -> Fields:
        raise JaxLogTypeError("reduce='merge' takes an object with merge and compute, such as a CLU metric.")

    def merge_batch(self, stack: Stack) -> Fields:
        names = [f"[{number}]" for number in range(len(self.leaves))]
        parts, counted = [stack.fields[name] for name in names], stack.counted
        if stack.xp is not np:
            return dict(zip(names, self._over_keys(parts, counted), strict=True))
        merged, jaxpr = [part[0].copy() for part in parts], _jaxprs(self)[0]
        for key in np.ndindex(counted.shape[1:]):
            own = [
                [part[(at, *key)] for part in parts] for at in np.flatnonzero(counted[(slice(None), *key)])
            ]
            if own:
                total = functools.reduce(lambda a, b: _evaluate(jaxpr, *a, *b), own)
                for array, leaf in zip(merged, total, strict=True):
                    array[key] = leaf
        return dict(zip(names, merged, strict=True))

    def finish(self, fields: Fields) -> Any:
        _, jaxpr, names = _jaxprs(self)
        leaves = [fields[str(number)] for number in range(len(self.leaves))]
        if any(leaves[at] != self.size for at in self._sizes()):
            raise JaxLogValueError(
                "its compute needs a concrete integer, which is not the length of one of its axes"
            )
        results = _evaluate(jaxpr, *leaves)
        return {
            "/".join(filter(None, (name, *map(str, index)))): x
            for name, result in zip(names, results, strict=True)
            for index, x in np.ndenumerate(result)
        }

    def prepare(self) -> None:
        _jaxprs(self)

    def metric(self, leaves: Sequence[Array]) -> Any:
        assert self.treedef is not None
        return self.treedef.unflatten(
            [x.astype(dtype) for x, (_, dtype) in zip(leaves, self.leaves, strict=True)]
        )

    def computed(self, *leaves: Array) -> Any:
        assert self.treedef is not None
        metric, sizes = jax.tree.leaves(self.metric(leaves)), self._sizes()
        return self.treedef.unflatten(
            [self.size if at in sizes else x for at, x in enumerate(metric)]
        ).compute()

    def _sizes(self) -> list[int]:
        scalars = [
            at for at, (shape, dtype) in enumerate(self.leaves) if not shape and dtype.startswith("int")
        ]
        return [] if self.size is None else scalars

    def merged(self, *leaves: Array) -> list[jax.Array]:
        """The leaves of two metrics, merged by their own method."""
        half = len(self.leaves)
        result, treedef = jax.tree.flatten(self.metric(leaves[:half]).merge(self.metric(leaves[half:])))
        if treedef != self.treedef or [np.shape(x) for x in result] != [shape for shape, _ in self.leaves]:
            raise JaxLogValueError(
                "its merge changes its structure or shapes, and a window needs fixed memory"
            )
        return [jnp.asarray(x).astype(old.dtype) for x, old in zip(result, leaves, strict=False)]

    def _over_keys(self, parts: Sequence[jax.Array], counted: jax.Array) -> list[jax.Array]:
        if counted.ndim > 1:
            return list(jax.vmap(self._over_keys, in_axes=1)(parts, counted))

        def add(total: tuple[list[jax.Array], jax.Array], part: tuple[list[jax.Array], jax.Array]) -> Any:
            (old, had), (new, has) = total, part
            chosen = [
                jnp.where(had & has, both, jnp.where(has, b, a))
                for a, b, both in zip(old, new, self.merged(*old, *new), strict=True)
            ]
            return (chosen, had | has), None

        both = list(parts), counted
        return list(
            jax.lax.scan(add, *(jax.tree.map(operator.itemgetter(at), both) for at in (0, slice(1, None))))[
                0
            ][0]
        )

    def __repr__(self) -> str:
        node = self.treedef and self.treedef.node_data()
        return f"'merge' of {node[0].__name__}" if node else "'merge'"


def partial_of_metric(key: str, metric: Any, weight: Any, split: int | None, kept_axes: int) -> Partial:
    """The state of a metric. Its key axes are the leading axes that `vmap` or `scan` gave it, with `split` last."""
    return with_automatic_sharding(
        lambda metric, weight: _partial_of(key, metric, weight, split, kept_axes), metric, weight
    )


def _partial_of(key: str, metric: Any, weight: Any, split: int | None, kept_axes: int) -> Partial:
    leaves, treedef = jax.tree.flatten(metric)
    try:
        # Widened, since a sum of many bfloat16 metrics would stop growing.
        leaves = [jax.lax.stop_gradient(widened(as_rounded(jnp.asarray(leaf)))) for leaf in leaves]
        at_least = min(kept_axes + (split is not None), *(leaf.ndim for leaf in leaves))
        reducer, shape, is_certain = _unstacked(treedef, leaves, at_least, _empty_shapes(metric))
        reducer.prepare()
    except Exception as error:
        raise JaxLogTypeError(
            f"{key!r} is a {type(metric).__name__}, which cannot be merged: {error!r}"
        ) from error
    if not is_certain:
        warn(
            f"{key!r} is taken for {f'a stack of {shape} metrics' if shape else 'one metric'} with leaves of shapes "
            f"{[own for own, _ in reducer.leaves]}, but its shapes leave that open. To settle it, give "
            f"{type(metric).__name__} a class method empty() that returns a single metric."
        )
    if split is not None and not -len(shape) <= split < len(shape):
        raise JaxLogValueError(
            f"{key!r} has split={split}, but its metrics are stacked in the shape {shape}."
        )
    if np.shape(weight) not in ((), shape):
        raise JaxLogValueError(
            f"The weight of {key!r} must be a scalar, or have the shape of its metrics, {shape}."
        )
    weights = jnp.broadcast_to(1 if weight is None else weight, shape) != 0
    peak = jnp.ones(shape, np.float32)
    for leaf in filter(is_float, leaves):
        peak = jnp.where(jnp.isnan(leaf).any(range(len(shape), leaf.ndim)), np.nan, peak)
    fields = {"peak": peak, "weight": jnp.ones_like(peak)} | {f"[{at}]": x for at, x in enumerate(leaves)}
    partial = Partial(fields, reducer).only(weights)
    return (
        partial
        if split is None
        else partial.map(lambda x: jnp.moveaxis(x, split % len(shape), len(shape) - 1))
    )


def _empty_shapes(metric: Any) -> list[tuple[int, ...]] | None:
    """The shapes of a single metric's leaves, if its class can make one as those of CLU and metrax do."""
    try:
        return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(type(metric).empty))]
    except (AttributeError, NotImplementedError, TypeError):
        return None


def _unstacked(
    treedef: PyTreeDef, leaves: Sequence[jax.Array], at_least: int, empty: list[tuple[int, ...]] | None
) -> tuple[Merge, tuple[int, ...], bool]:
    """The reducer for one metric, the shape in which such metrics are stacked, and whether that is certain.

    An empty metric that has axes shows which are its own. Otherwise the stack is the fewest leading axes without
    which `compute` gives single numbers or, if there are none such, the most.
    """
    found: list[tuple[Merge, tuple[int, ...], bool]] = []
    problem = Exception("its leaves have no leading axis in common")
    for rank in range(at_least, min(leaf.ndim for leaf in leaves) + 1):
        if len({leaf.shape[:rank] for leaf in leaves}) > 1:
            break
        own = tuple((leaf.shape[rank:], leaf.dtype.name) for leaf in leaves)
        for size in (None, *sorted({size for shape, _ in own for size in shape})):
            reducer = Merge(own, treedef, size)
            try:
                results = jax.eval_shape(reducer.computed, *_types(reducer))
            except (TypeError, ValueError, IndexError) as error:
                problem = error
                continue
            if empty == [shape for shape, _ in own] and any(empty):
                return reducer, leaves[0].shape[:rank], True
            found.append(
                (reducer, leaves[0].shape[:rank], not any(x.shape for x in jax.tree.leaves(results)))
            )
            break
    if not found:
        raise problem
    reducer, shape, _ = next((each for each in found if each[2]), found[-1])
    return reducer, shape, len(found) == 1 or empty is not None


def _types(reducer: Merge) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in reducer.leaves]


@functools.cache
def _jaxprs(reducer: Merge) -> tuple[Any, Any, list[str]]:
    """Those of `merge` and `compute`, and the name of each result of the latter."""
    types = _types(reducer)
    with jax.core.eval_context():
        merge = jax.make_jaxpr(reducer.merged)(*types, *types)
        compute, results = jax.make_jaxpr(reducer.computed, return_shape=True)(*types)
    for jaxpr in (
        merge,
        compute,
    ):  # A dry run finds an operation that NumPy is not taught, while that can be raised.
        with np.errstate(all="ignore"):
            _evaluate(jaxpr, *(np.zeros(aval.shape, aval.dtype) for aval in jaxpr.in_avals))
    paths = [path for path, _ in jax.tree.leaves_with_path(results)]
    return merge, compute, [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]


def _wide(x: Any, dtype: Any) -> np.ndarray:
    return np.asarray(
        x, bool if dtype == np.bool_ else np.int64 if jnp.issubdtype(dtype, np.integer) else np.float64
    )


def _broadcast(
    x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object
) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(a: np.ndarray, b: np.ndarray, dimension_numbers: Any, **_: object) -> np.ndarray:
    if any(dimension_numbers[1]):
        raise JaxLogTypeError("a batched matrix product cannot be evaluated on the host")
    return np.tensordot(a, b, dimension_numbers[0])


_SAME_NAMES = "abs", "add", "ceil", "exp", "expm1", "floor", "log", "log1p", "sign", "sqrt", "square", "tanh"
_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _SAME_NAMES},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "rem": np.fmod,
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient", "device_put"), lambda x: x),
    "rsqrt": lambda x: x**-0.5,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "clamp": lambda low, x, high: np.clip(x, low, high),
}
_WITH_PARAMETERS: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "integer_pow": lambda x, y: x.astype(np.float64) ** y,
    "reshape": lambda x, new_sizes, **_: x.reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "cumsum": lambda x, axis, reverse: (
        np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    ),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "dynamic_slice": lambda x, *starts, slice_sizes: x[
        tuple(slice(at, at + size) for at, size in zip(starts, slice_sizes, strict=True))
    ],
    "argmax": lambda x, axes, **_: x.argmax(*axes),
    **{
        f"reduce_{name}": lambda x, axes, way=way, **_: way(x, tuple(axes))
        for name, way in {
            "sum": np.sum,
            "prod": np.prod,
            "max": np.max,
            "min": np.min,
            "and": np.all,
            "or": np.any,
        }.items()
    },
}


def _evaluate(closed: Any, *args: Array) -> list[np.ndarray]:
    """A jaxpr's results, computed by NumPy in 64 bits."""
    jaxpr = getattr(closed, "jaxpr", closed)
    given = zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *args), strict=True)
    values = {var: _wide(x, var.aval.dtype) for var, x in given}

    def read(atom: Any) -> np.ndarray:
        return _wide(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if name in ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call"):
            results = _evaluate(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], *operands)
        elif name in _ELEMENTWISE:
            results = [_ELEMENTWISE[name](*operands)]
        elif name in _WITH_PARAMETERS:
            results = [_WITH_PARAMETERS[name](*operands, **eqn.params)]
        else:
            raise JaxLogTypeError(
                f"it uses the operation {name}, which the tracker cannot evaluate on the host"
            )
        values |= {var: _wide(x, var.aval.dtype) for var, x in zip(eqn.outvars, results, strict=True)}
    return list(map(read, jaxpr.outvars))
