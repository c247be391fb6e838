"""`debug_callback`: like `jax.debug.callback`, but with a primitive that users' own jaxpr interpreters can handle.

The function flattens its arguments and binds the primitive. The rest of the file gives that primitive its rules: it
runs as a `jax.debug.callback`, once for each lane of a `vmap`, and differentiation passes it by.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlog_tracking.errors import JaxLogTypeError
from jaxlog_tracking.tracing.hooks import debug_effect
from jaxlog_tracking.tree.boundary import is_array

# The name and the parameters, `callback` and `ordered`, are public.
callback_p = Primitive("jaxlog_debug_callback")
callback_p.multiple_results = True


def debug_callback(callback: Callable[..., Any], *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """Call `callback(*args, **kwargs)` on the host, with the pytrees rebuilt around NumPy arrays.

    With `ordered=True` calls arrive in program order, which JAX supports on one device only. It slows every
    call, and does not count as `record` does: it also runs in a branch that a lane does not take, once for a constant
    in a differentiated `scan`, and again in a recomputation under `jax_remat3`.

    It is for jaxpr interpreters that run on richer values, as in `integrations/test_scaled_arrays.py`. In a
    jaxpr this is an equation of the primitive named `"jaxlog_debug_callback"`. An interpreter may replace each
    operand by any pytree, which then reaches `callback` in that operand's place:
    `debug_callback(eqn.params["callback"], *operands, ordered=eqn.params["ordered"])`.

    Examples:
        >>> import jax
        >>> from jaxlog_tracking import debug_callback
        >>> seen = []
        >>> jax.jit(lambda x: debug_callback(seen.append, {"x": x + 1, "note": "warm-up"}))(1.0)
        >>> jax.effects_barrier()
        >>> seen
        [{'note': 'warm-up', 'x': array(2., dtype=float32)}]
    """
    if not callable(callback):
        raise JaxLogTypeError(
            f"The function comes first, as in debug_callback(print, x); got a {type(callback).__name__}."
        )
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = [_without_key_type(leaf) for leaf in leaves if is_array(leaf)]
    others = [None if is_array(leaf) else leaf for leaf in leaves]

    def rebuild_and_call(*operands: jax.Array) -> None:
        arrived = iter(operands)
        given = [next(arrived) if leaf is None else _numeric(leaf) for leaf in others]
        args, kwargs = jax.tree.unflatten(structure, given)
        callback(*args, **kwargs)

    callback_p.bind(*arrays, callback=rebuild_and_call, ordered=bool(ordered))


def _without_key_type(array: jax.Array) -> Any:
    return jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _numeric(leaf: object) -> Any:
    return np.asarray(leaf) if type(leaf) in (bool, int, float, complex) else leaf


def _call_host(*operands: jax.Array, callback: Callable[..., None], ordered: bool) -> list[Any]:
    # JAX operations inside a callback can hang, and copies stay valid after the buffers are reused.
    jax.debug.callback(lambda *arrays: callback(*map(np.array, arrays)), *operands, ordered=ordered)
    return []


def _batch(axis_data: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any) -> Any:
    for lane in range(axis_data.size if any(dim is not None for dim in dims) else 1):
        take = functools.partial(jax.lax.index_in_dim, index=lane, keepdims=False)
        lanes = [x if dim is None else take(x, axis=dim) for x, dim in zip(operands, dims, strict=True)]
        callback_p.bind(*lanes, **params)
    return [], []


callback_p.def_effectful_abstract_eval(lambda *avals, callback, ordered: ([], {debug_effect(ordered)}))
callback_p.def_impl(_call_host)
mlir.register_lowering(callback_p, mlir.lower_fun(_call_host, multiple_results=True), cacheable=False)
batching.fancy_primitive_batchers[callback_p] = _batch
ad.primitive_jvps[callback_p] = lambda primals, tangents, **params: (callback_p.bind(*primals, **params), [])
ad.primitive_transposes[callback_p] = lambda cotangents, *operands, **params: [None] * len(operands)
