import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxlog_tracking import JaxLogError, collect, debug_callback, record
from jaxlog_tracking.tracing.hooks import stable_scans
from tests.tracing.helpers import is_on
from tests.tracing.nestings import X, nest


class Pair(eqx.Module):
    array: jax.Array
    note: str


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit])
def test_pytrees_arrive_whole_around_numpy_leaves(compile):
    calls = []

    def fn(x):
        debug_callback(
            lambda *args, **kwargs: calls.append((args, kwargs)), Pair(x, "text"), 3, key=jax.random.key(7)
        )

    compile(fn)(jnp.ones(2, jnp.bfloat16))
    jax.effects_barrier()
    (((pair, number), kwargs),) = calls
    assert (type(pair), pair.note, pair.array.dtype) == (Pair, "text", jnp.bfloat16)
    assert {type(pair.array), type(number), type(kwargs["key"])} == {np.ndarray}
    assert (pair.array.tolist(), number, kwargs["key"].tolist()) == ([1, 1], 3, [0, 7])


@stable_scans()
def test_ordered_calls_keep_their_order_also_inside_a_collector():
    seen = []

    def fn(xs):
        def step(_, x):
            debug_callback(seen.append, record("x", x), ordered=True)
            debug_callback(seen.append, -1, ordered=True)
            return None, None

        lax.scan(step, None, xs)

    jax.jit(collect(fn))(jnp.arange(20))
    jax.effects_barrier()
    assert seen == [value for i in range(20) for value in (i, -1)]
    assert "Ordered" in str(set(map(str, jax.make_jaxpr(fn)(jnp.arange(2)).effects)))


@pytest.mark.parametrize("names", ["grad checkpoint", "vmap", "jvp cond", "grad scan", "shard_map"])
@stable_scans()
def test_it_is_called_as_in_a_python_loop(names):
    def called_with(callback):
        return lambda x: (callback(x), x + 1)[1]

    seen, expected = [], []
    jax.jit(nest(names.split(), called_with(lambda x: debug_callback(seen.append, x))))(X)
    jax.effects_barrier()
    nest(names.split(), called_with(expected.append), "looped")(X)
    if "checkpoint" in names and is_on("jax_remat3"):  # The recomputation calls it again.
        expected *= 2
    np.testing.assert_allclose(np.sort(seen, 0), np.sort(expected, 0), atol=1e-6)


def test_the_function_comes_first():
    with pytest.raises(JaxLogError, match="comes first"):
        debug_callback(jnp.ones(2), print)
