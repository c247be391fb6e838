"""Every reducer against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogTracker, Log, collect, record
from jaxlog_tracking.reducers import REDUCERS
from tests.tracker.helpers import row_of, rows

SCALAR_REDUCERS = ("mean", "sum", "min", "max", "std", "rms", "last")
NARROW = ["bool", "int4", "int8", "uint8", "int16", "uint16", "int32", "uint32"]
NARROW += ["float8_e4m3fn", "float16", "bfloat16", "float32"]


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def reference(steps):
    """`{reducer: value}` for a list of `(values, weights)`; empty if nothing has weight."""
    counted = [(x[w != 0], w[w != 0]) for x, w in steps if w.any()]
    if not counted:
        return {}
    x, w = (np.concatenate(part) for part in zip(*counted, strict=True))
    mean = np.average(x, weights=w)
    return {
        "mean": mean,
        "sum": (x * w).sum(),
        "min": x.min(),
        "max": x.max(),
        "std": np.sqrt(np.average((x - mean) ** 2, weights=w)),
        "rms": np.sqrt(np.average(x**2, weights=w)),
        "last": np.average(counted[-1][0], weights=counted[-1][1]),
    }


def assert_matches(row, key, steps):
    expected = reference(steps)
    assert {name for name in SCALAR_REDUCERS if f"{key}/{name}" in row} == set(expected)
    for name, value in expected.items():
        magnitude = max(abs(expected["min"]), abs(expected["max"]))
        magnitude *= sum(w.sum() for _, w in steps) if name == "sum" else 1
        assert abs(row[f"{key}/{name}"] - value) <= 1e-6 * magnitude, (key, name)


def draw(rng, shape, dtype):
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        return np.asarray(rng.integers(max(info.min, -(2**45)), min(info.max, 2**45), shape)).astype(dtype)
    scale = 10.0 ** rng.integers(-30, 30) if dtype.itemsize >= 4 or dtype == jnp.bfloat16 else 10
    return np.asarray(rng.normal(size=shape) * scale).astype(dtype)


def check_random_case(seed, dtype):
    rng = np.random.default_rng(seed)
    shape = [(), (1,), (5,), (3, 4), (2, 1, 3), (2, 1500)][rng.integers(6)]
    split = (
        int(rng.integers(-len(shape), len(shape))) if 0 < np.prod(shape) < 99 and shape and seed % 2 else None
    )
    weight_shape = tuple(size if rng.random() < 0.6 else 1 for size in shape) if rng.random() < 0.7 else ()
    weight_dtype = [None, bool, np.float32, np.int32][rng.integers(4)]
    place = [jnp.asarray, jnp.asarray, np.asarray][rng.integers(3)]
    trees, steps = [], []
    for _ in range(rng.integers(1, 6)):
        x, w = draw(rng, shape, dtype), None
        if weight_dtype is not None:
            w = np.asarray(rng.integers(0, 3, weight_shape) * 1.3).astype(weight_dtype)
        weights = np.broadcast_to(1 if w is None else w, shape).astype(np.float64)
        if jnp.issubdtype(x.dtype, jnp.floating):
            x[weights == 0] = np.nan
        trees.append({"x": Log(place(x), SCALAR_REDUCERS, weight=w if w is None else place(w), split=split)})
        steps.append((x.astype(np.float64), weights))
    row = row_of(*trees)
    if split is None:
        assert_matches(row, "x", steps)
    for index in range(0 if split is None else shape[split]):
        assert_matches(
            row, f"x/{index}", [[np.asarray(a.take(index, split)) for a in step] for step in steps]
        )


@pytest.mark.parametrize("seed", range(36))
def test_random_cases(seed):
    check_random_case(seed, NARROW[seed // 3])


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_cases_with_x64(seed):
    with jax.enable_x64(True):
        check_random_case(seed, ["float64", "int64", "uint64", "float32"][seed // 3 % 4])


def test_each_name_has_a_reducer():
    of_arrays = "norm", "max_abs", "zero_fraction", "nonfinite_fraction", "checksum"
    assert set(REDUCERS) == {
        *SCALAR_REDUCERS,
        *of_arrays,
        "rate",
        "total",
        "histogram",
        "log_histogram",
        "merge",
    }


@pytest.mark.slow
def test_a_window_of_100_000_steps():
    values = (1000 + 0.1 * np.random.default_rng(0).normal(size=(100, 3))).astype(np.float32)
    trees = [
        {"one": Log(jnp.asarray(x[0]), SCALAR_REDUCERS), "all": Log(jnp.asarray(x), "std")} for x in values
    ]
    row = row_of(*trees * 1000)
    x = np.tile(values.astype(np.float64), (1000, 1))
    assert_matches(row, "one", [(x[:-1, 0], np.ones(len(x) - 1)), (x[-1:, 0], np.ones(1))])
    assert row["one/std"] == pytest.approx(x[:, 0].std(), rel=1e-6)
    assert row["all"] == pytest.approx(x.std(), rel=1e-5)


def test_a_loop_of_100_000_records_loses_no_precision():
    x = (1000 + 0.1 * np.random.default_rng(0).normal(size=100_000)).astype(np.float32)

    def loop(xs):
        return jax.lax.scan(lambda c, x: (c, record("x", x, ("mean", "sum", "std", "rms"))), 0, xs)[0]

    row, x64 = row_of(jax.jit(collect(loop))(x)[1]), x.astype(np.float64)
    assert [row["x/mean"], row["x/sum"], row["x/rms"]] == pytest.approx(
        [x64.mean(), x64.sum(), np.sqrt(np.mean(x64**2))], rel=1e-7
    )
    assert row["x/std"] == pytest.approx(x64.std(), rel=1e-4)


@pytest.mark.parametrize("shape", [(2_000_000,), (500_000, 4)])
def test_large_weighted_arrays(shape):
    rng = np.random.default_rng(0)
    x, w = (1000 + 0.1 * rng.normal(size=shape)).astype(np.float32), np.full(shape, 0.1, np.float32)
    split = 1 if len(shape) > 1 else None
    row = row_of({"x": Log(jnp.asarray(x), SCALAR_REDUCERS, weight=jnp.asarray(w), split=split)})
    key, x, w = ("x/0", x[:, 0], w[:, 0]) if split else ("x", x, w)
    assert_matches(row, key, [(x.astype(np.float64), w.astype(np.float64))])
    assert row[f"{key}/std"] == pytest.approx(x.astype(np.float64).std(), rel=1e-3)


def test_bfloat16_ones_sum_exactly():
    assert row_of(*[Log(jnp.ones((), jnp.bfloat16), "sum")] * 10_000) == {"value": 10_000}
    assert row_of(Log(jnp.ones(10_000, jnp.bfloat16), "sum")) == {"value": 10_000}


def test_integer_sums_are_exact():
    big = np.full(2**20, 2**31 - 1, np.int32)
    assert row_of(*[Log(jnp.asarray(big), "sum")] * 3) == {"value": 3 * 2**20 * (2**31 - 1)}
    x, w = np.array([-(2**31), 2**31 - 1, 7], np.int32), np.array([1_000_003, 3_000_001, -5], np.int32)
    assert row_of(Log(jnp.asarray(x), "sum", weight=jnp.asarray(w))) == {
        "value": x.astype(int) @ w.astype(int)
    }
    assert row_of(Log(jnp.int32(2**31 - 1), ("last", "max"))) == {
        "value/last": 2**31 - 1,
        "value/max": 2**31 - 1,
    }


def test_python_numbers_keep_their_precision():
    tree = {"tiny": 1e-300, "third": 1 / 3, "tokens": Log(2**53 - 1, "sum"), "huge": Log(10**30, "max")}
    tree = {"masked": Log(0.1, weight=jnp.array(True)), "logs": Log(tree)}
    assert row_of(tree) == {
        "masked": 0.1,
        "logs/tiny": 1e-300,
        "logs/third": 1 / 3,
        "logs/tokens": 2**53 - 1,
        "logs/huge": 1e30,
    }


def test_values_at_the_ends_of_float32_neither_overflow_nor_vanish():
    top = float(np.finfo(np.float32).max)
    row = row_of({"big": Log(jnp.full(100, -top), SCALAR_REDUCERS), "small": Log(jnp.full(9, 1e-30), "rms")})
    assert [row["big/mean"], row["big/rms"], row["big/sum"]] == pytest.approx(
        [-top, top, -100 * top], rel=1e-6
    )
    assert row["small"] == pytest.approx(1e-30, rel=1e-6, abs=0)


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.guarantee
def test_a_nan_shows_in_its_own_window_and_key_only(shape, bad):
    with JaxLogTracker(every=2, on_nonfinite="ignore") as tracker:
        for value in (1, 1, 1, bad, 1, 1):
            tracker.log(Log({"a": jnp.full(shape, value, "float32"), "b": jnp.ones(shape)}, SCALAR_REDUCERS))
    found = {(step, key) for step, row in rows(tracker).items() for key in row if not np.isfinite(row[key])}
    assert found == {(4, f"a/{name}") for name in SCALAR_REDUCERS if name != "min" or np.isnan(bad)}


def test_a_key_without_weight_is_absent():
    tree = {"masked": Log(jnp.ones(3), weight=False), "empty": Log(jnp.ones(0), "max"), "there": Log(0.0)}
    assert row_of(tree) == {"there": 0}


def test_weights_that_cancel_still_make_a_sum():
    assert row_of(Log(jnp.array([3.0, 1.0]), "sum", weight=jnp.array([1.0, -1.0]))) == {"value": 2}


def test_many_small_arrays_keep_their_own_keys_and_weights():
    tree = [
        Log(jnp.asarray([i, 100.0], "float32"), weight=jnp.asarray([True, i % 2 == 1])) for i in range(70)
    ]
    assert row_of(tree) == {str(i): (i + 100) / 2 if i % 2 else i for i in range(70)}


def test_rate_is_the_sum_per_second():
    with JaxLogTracker(every=4) as tracker:
        for _ in range(8):
            tracker.log({"tokens": Log(jnp.array([10, 20]), "rate")})
    assert tracker.latest["tokens"] == pytest.approx(30 * tracker.latest["time/steps_per_sec"])
