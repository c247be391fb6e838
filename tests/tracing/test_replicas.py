"""With `replicas`, the lanes of the outermost `vmap` are runs of their own."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxlog_tracking import JaxLogError, JaxLogTracker, read_run, record, record_grad
from tests.tracing.nestings import SHIFTS, Reference, X, body, nest


def rows_of(fn, *args):
    """For each of 3 replicas, the row of one step."""
    with JaxLogTracker(dir="run", replicas=3) as tracker:
        tracker.jit(fn)(*args)
    runs = [read_run(f"run/replica_{index}") for index in range(3)]
    series = [{key: run.series(key)[1] for key in run.keys if not key.startswith("time/")} for run in runs]
    return [{key: values[0] for key, values in row.items() if len(values)} for row in series]


# The inner vmap has 3 lanes too.
@pytest.mark.parametrize(
    "names", ["jit", "while_loop cond", "scan vmap", "vmap scan custom_vjp", "shard_map"]
)
def test_each_replica_equals_its_own_python_loop(names):
    rows = rows_of(jax.vmap(nest(names.split(), body)), X + SHIFTS)
    for x, row in zip(X + SHIFTS, rows, strict=True):
        reference = Reference()
        nest(names.split(), reference, "looped")(x)
        xs, calls = reference.seen["x"], len(reference.seen["calls"])
        expected = {"calls": calls, "x/max": max(xs), "x/mean": np.mean(xs)} if calls else {}
        assert row == pytest.approx(expected, abs=1e-5)


def test_a_loop_around_the_vmap_with_layers_splits_and_gradients():
    class Layer(eqx.Module):
        w: jax.Array

        def __call__(self, x, _=None):
            return record_grad("g", x, "sum") + record("w", self.w, "sum", split=0, at=self)

    def loss(x, stack):
        return lax.scan(lambda x, layer: (layer(x), None), record("x", x, split=0), stack)[0].sum()

    def fn(stacks, xs):
        return lax.fori_loop(0, 2, lambda _, xs: jax.vmap(jax.grad(loss))(xs, stacks), xs)

    ws = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    for w, row in zip(ws, rows_of(fn, Layer(jnp.asarray(ws)), jnp.zeros((3, 2))), strict=True):
        layers = {f"{layer}/w/{index}": 2 * w[layer, index] for layer, index in np.ndindex(2, 2)}
        assert row == {"g": 8, "x/0": 0.5, "x/1": 0.5} | layers


def test_raw_values_under_the_vmap_and_beside_it():
    def fn(xs):
        jax.vmap(lambda x: record("split", x, split=0, weight=x != 1))(xs)
        record("beside", xs, "sum")

    assert rows_of(fn, jnp.arange(6.0).reshape(3, 2)) == [
        {"beside": 1, "split/0": 0},
        {"beside": 5, "split/0": 2, "split/1": 3},
        {"beside": 9, "split/0": 4, "split/1": 5},
    ]


@pytest.mark.parametrize(
    "fn",
    [
        lambda: record("x", 1.0),
        lambda: record("x", jnp.ones((3, 3)), split=1),
        lambda: jax.vmap(lambda x: record("x", x))(jnp.ones((2, 3))),
        lambda: jax.vmap(lambda xs: lax.map(jax.vmap(lambda x: record("x", x)), xs))(jnp.ones((2, 1, 3))),
    ],
)
def test_a_record_without_the_axis_is_an_error(fn):
    with pytest.raises(JaxLogError, match="'x' needs a leading axis of 3"):
        rows_of(fn)
