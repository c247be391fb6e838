"""`"checksum"` changes with each bit and with the order, and not with how the work is cut up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlog_tracking import JaxLogTracker, Log, collect, record, watch
from jaxlog_tracking.reducers import REDUCERS
from jaxlog_tracking.reducers.base import measure_on_host
from tests.tracker.helpers import row_of

X = np.random.default_rng(0).normal(size=(16, 5, 512)).astype(np.float32)


def on_host(x, weight=None):
    with np.errstate(over="ignore"):
        return int(REDUCERS["checksum"].finish(measure_on_host(x, REDUCERS["checksum"], weight).fields))


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "float64", "int64"]
)
def test_each_bit_counts_also_in_a_zero_or_a_nan(dtype):
    size = np.dtype(dtype).itemsize
    flips = np.array([0, *(1 << bit for bit in range(8 * size))], f"u{size}")
    xs = np.concatenate([flips, ~flips]).view(dtype)
    with jax.enable_x64(size == 8):
        row = row_of(
            {"device": Log(jnp.asarray(xs), "checksum", split=0), "host": Log(xs, "checksum", split=0)}
        )
    found = [row[f"device/{at}"] for at in range(len(xs))]
    assert len(set(found)) == len(xs)
    assert found == [row[f"host/{at}"] for at in range(len(xs))]


@pytest.mark.slow
def test_booleans_nibbles_complex_and_wide_numpy_arrays_and_python_numbers():
    pairs = {
        "bool": jnp.array([[True, False], [False, True]]),
        "int4": jnp.array([[-1, 0], [7, 0]], jnp.int4),
        "complex": jnp.array([[1j, 0], [-1j, 0]]),
        "float64": np.array([[1, 0], [1 + 2**-52, 0]]),
    }
    numbers = {"zero": Log([0.0, -0.0], "checksum"), "int": Log([2**60, 2**60 + 1], "checksum")}
    row = row_of({**watch(pairs, "checksum", split=0), **numbers})
    for key in (*(f"{name}/checksum" for name in pairs), *numbers):
        assert row[f"{key}/0"] != row[f"{key}/1"], key


def test_any_exchange_of_elements_or_of_long_rows_shows():
    x = np.float32([1, 0, 0, 1, 0, 1, 1, 0])
    orders = {tuple(np.random.default_rng(seed).permutation(x)) for seed in range(500)}
    assert len({on_host(np.array(order)) for order in orders}) == len(orders) == 70
    assert len({on_host(np.zeros(size, np.float32)) for size in range(1, 9)}) == 8
    # The polynomial over the rows sees it by itself.
    a, b = (measure_on_host(x, REDUCERS["checksum"]).fields["rows"] for x in (X, X[::-1]))
    assert a != b


def test_a_masked_element_does_not_count():
    mask = X > 0
    assert on_host(X, mask) == on_host(np.where(mask, X, np.nan), mask) != on_host(X)
    row = row_of(
        {"x": Log(jnp.asarray(X), "checksum", weight=mask), "none": Log(X, "checksum", weight=False)}
    )
    assert row == {"x": on_host(X, mask)}


def test_steps_count_in_order_whatever_else_is_logged_and_the_cell_is_an_integer():
    def logged(order):
        with JaxLogTracker(every=3) as tracker:
            for step, at in enumerate(order):
                other = {"other": Log(jnp.ones(()))} if step == 1 else {}
                tracker.log({"x": Log(jnp.asarray(X[at : at + 1]), "checksum"), **other})
        assert str(tracker.latest["x"]) in (tracker.dir / "metrics.csv").read_text().split()[1].split(",")
        return tracker.latest["x"]

    assert logged([0, 1, 2]) == on_host(X[:3]) != logged([0, 2, 1])
    assert row_of(*({"x": Log(float(x), "checksum")} for x in range(600))) == {"x": on_host(np.arange(600.0))}


def marked(x):
    record("x", x, "checksum")


@pytest.mark.slow
@pytest.mark.parametrize("x", [X, X.ravel()], ids=["rows", "vector"])
def test_it_is_the_same_on_one_and_on_eight_devices(x):
    auto, explicit = (jax.make_mesh((8,), ("d",), (kind,)) for kind in (AxisType.Auto, AxisType.Explicit))
    first, last = PartitionSpec("d"), PartitionSpec(*[None] * (x.ndim - 1), "d")
    cases = [
        (marked, x),
        (marked, jax.device_put(x, NamedSharding(auto, last))),
        (marked, jax.device_put(x, NamedSharding(explicit, first))),
        (jax.shard_map(marked, mesh=auto, in_specs=first, out_specs=None), x),
        (lambda x: jax.lax.map(marked, x.reshape(4, -1, *x.shape[1:])), x),
    ]
    assert [int(jax.jit(collect(fn))(x)[1]["x"].data) for fn, x in cases] == [on_host(x)] * len(cases)


def test_replicas_in_a_scan():
    xs = X[:3, :2, :4]
    with JaxLogTracker(replicas=2) as tracker:
        jax.vmap(lambda xs: tracker.scan(lambda _, x: (None, marked(x)), None, xs), in_axes=1)(xs)
    assert tracker.latest["x"].tolist() == [on_host(xs[:, 0]), on_host(xs[:, 1])]


def test_the_value_is_the_one_that_stored_runs_hold():
    assert on_host(np.arange(1024, dtype=np.int32).reshape(2, 512)) == 846580228


@pytest.mark.parametrize("others", [(), ("mean",), ("norm",)])
def test_a_host_value_keeps_its_dtype_whatever_shares_its_tuple(others):
    values = {"array": np.array([1 + 2**-52, 0]), "float": 1 + 2**-52, "narrow": np.float32(3), "flag": True}
    row = row_of(Log(values, (*others, "checksum")))
    assert {key: row[f"{key}/checksum"] for key in values} == {
        key: on_host(np.array([x]).ravel()) for key, x in values.items()
    }
    assert [row[f"narrow/{other}"] for other in others] == [3] * len(others)


def test_a_number_stands_for_all_replicas():
    with JaxLogTracker(replicas=2) as tracker:
        tracker.log({"x": Log(3.0, ("norm", "checksum"))})
    assert tracker.latest["x/checksum"].tolist() == [on_host(np.array([3.0]))] * 2


@pytest.mark.parametrize("xs", [np.arange(6).reshape(2, 3), np.float32([1, 2])], ids=["int64", "scalars"])
def test_log_steps_keeps_the_dtype(xs):
    with JaxLogTracker() as tracker:
        tracker.log_steps({"x": Log(xs, "checksum")})
    assert tracker.latest["x"] == row_of(*({"x": Log(x, "checksum")} for x in xs))["x"] == on_host(xs)
