import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxlog_tracking import collect, record, record_grad

DATA = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (request.param,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        yield mesh


def sharded(mesh, *spec):
    return jax.device_put(DATA, NamedSharding(mesh, P(*spec)))


def read(logs):
    return {key: (np.asarray(log.data).item(), np.asarray(log.weight).item()) for key, log in logs.items()}


def test_sharded_arrays_through_vmap_loops_and_branches(mesh):
    def row(x):
        def step(x, _):
            record("x", x, "std", weight=x > 0, split=0)
            lax.cond(record_grad("g", x.sum(), "sum") > 0, lambda: record("positive", 1, "sum"), lambda: 0)
            return record_grad("dx", x, "sum"), None

        return lax.scan(step, x, length=2)[0].sum()

    x = sharded(mesh, "data", "model")
    gradient, logs = jax.jit(collect(jax.grad(lambda x: jax.vmap(row)(x).sum())))(x)
    expected = {
        f"x/{i}": (column[column > 0].std(), 2 * (column > 0).sum()) for i, column in enumerate(DATA.T)
    }
    expected |= {"positive": (2 * (DATA.sum(1) > 0).sum(),) * 2, "dx": (64, 64)}
    assert read(logs) == {key: pytest.approx(pair, rel=1e-5) for key, pair in expected.items()}
    np.testing.assert_array_equal(gradient, 1)


def test_values_are_reduced_where_they_lie(mesh):
    fn = jax.jit(
        collect(lambda x: lax.fori_loop(0, 2, lambda _, x: record("x", x, ("mean", "histogram")), x))
    )
    x = sharded(mesh, "data", "model")
    result, logs = fn(x)
    assert result.sharding == x.sharding
    assert logs["x/histogram"].weight == 64
    assert "all-gather" not in fn.lower(x).compile().as_text()


@pytest.mark.parametrize("mesh", [AxisType.Auto], indirect=True)
def test_an_inner_jit_keeps_its_shardings(mesh):
    inner = jax.jit(lambda x: record("x", x) * 2, out_shardings=NamedSharding(mesh, P("data", "model")))
    result, logs = jax.jit(collect(inner))(sharded(mesh, "data"))
    assert result.sharding.spec == P("data", "model")
    assert logs["x"].data == pytest.approx(DATA.mean(), rel=1e-5)


def test_in_shard_map_a_replicated_value_counts_once(mesh):
    @jax.shard_map(in_specs=P("data"), out_specs=P("data"))
    def fn(x):
        def step(x, _):
            record("total", lax.psum(record("x", x, "sum").sum(), "data"), "sum")
            return record_grad("g", x, "sum"), None

        first = lax.axis_index("data") == 0
        lax.cond(first, lambda: record("branch", 1, "sum"), lambda: 0)
        lax.while_loop(lambda i: i > 0, lambda i: i - record("loop", 1, "sum"), lax.axis_index("data"))
        return lax.scan(step, x, length=2)[0]

    _, logs = jax.jit(collect(jax.grad(lambda x: fn(x).sum())))(sharded(mesh, "data"))
    total = pytest.approx(2 * DATA.sum(), rel=1e-5)
    assert read(logs) == {
        "x": (total, 64),
        "total": (total, 2),
        "g": (64, 64),
        "branch": (1, 1),
        "loop": (6, 6),
    }


def test_nested_shard_maps_over_one_axis_each(mesh):
    inner = jax.shard_map(
        lambda x: record("x", x, "max"),
        in_specs=P(None, "model"),
        out_specs=P(None, "model"),
        axis_names={"model"},
    )
    outer = jax.shard_map(inner, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    _, logs = jax.jit(collect(outer))(sharded(mesh, "data", "model"))
    assert read(logs) == {"x": (DATA.max(), 32)}


def test_in_pmap_each_shard_counts_unless_masked():
    def fn(x):
        total = lax.psum(record("x", x).sum(), "devices")
        record("copies", total)
        return record("total", total, "sum", weight=lax.axis_index("devices") == 0)

    found = read(collect(jax.pmap(fn, "devices", devices=jax.devices("cpu")))(jnp.asarray(DATA))[1])
    total = pytest.approx(DATA.sum(), rel=1e-5)
    assert found == {
        "x": (pytest.approx(DATA.mean(), rel=1e-5), 32),
        "copies": (total, 8),
        "total": (total, 1),
    }
