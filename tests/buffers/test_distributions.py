"""Quantiles, logarithmic histograms and running totals, against NumPy."""

import gzip
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlog_tracking import (
    JaxLogError,
    JaxLogTracker,
    JaxLogWarning,
    Log,
    collect,
    read_run,
    record,
    watch,
    watch_optimizer,
)
from jaxlog_tracking.reducers.base import measure_on_host, merge
from jaxlog_tracking.reducers.quantiles import quantile_named
from tests.tracker.helpers import row_of, rows, table

RNG = np.random.default_rng(0)
PERCENTS = {"p0": 0, "p1": 1, "median": 50, "p90": 90, "p99.9": 99.9, "p100": 100}
SHAPE = 4, 2, 400
SAMPLES = {
    "heavy tails of both signs": RNG.standard_cauchy(SHAPE) + 2,
    "near 1e-8": 1e-8 * RNG.lognormal(size=SHAPE),
    "six decades, growing": -(10 ** RNG.uniform(-3, 0, SHAPE)) * 10.0 ** np.arange(4)[:, None, None],
    "mostly zeros": RNG.normal(size=SHAPE) * (RNG.random(SHAPE) < 0.3),
    "huge": 1e37 * RNG.uniform(1, 30, SHAPE),
}
REPEATS = RNG.integers(0, 3, SHAPE).astype(np.int32)


def check_quantiles(row, key, x, repeats=None):
    values = np.repeat(x.astype(np.float64).ravel(), 1 if repeats is None else repeats.ravel())
    for name, percent in PERCENTS.items():
        assert row[f"{key}/{name}"] == pytest.approx(np.percentile(values, percent), rel=0.01, abs=0), name


def check_log_histogram(found, x, repeats=None):
    values = np.abs(np.repeat(x.astype(np.float64).ravel(), 1 if repeats is None else repeats.ravel()))
    assert (np.frexp(found.edges)[0] == 0.5).all()
    assert (found.zeros, found.nonfinite) == ((values == 0).sum(), (~np.isfinite(values)).sum())
    assert (
        found.counts.tolist()
        == np.histogram(values[np.isfinite(values) & (values > 0)], found.edges)[0].tolist()
    )
    assert found.counts.sum() + found.zeros + found.nonfinite == values.size


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_all_kinds_of_values(name, place):
    xs = SAMPLES[name].astype(np.float32)
    row = row_of(*({"x": Log(place(x), (*PERCENTS, "log_histogram"))} for x in xs))
    check_quantiles(row, "x", xs)
    check_log_histogram(row["x/log_histogram"], xs)


def marked(x, w):
    record("x", x, (*PERCENTS, "log_histogram", "total"), weight=w, split=0)


def by_jit_on_devices(tracker, xs):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    step = tracker.jit(marked)
    for pair in zip(xs, REPEATS, strict=True):
        step(*jax.device_put(pair, NamedSharding(mesh, PartitionSpec(None, "data"))))


def by_scan(tracker, xs):
    tracker.scan(lambda _, pair: (None, marked(*pair)), None, (xs, REPEATS))


def by_collect_in_a_phase(tracker, xs):
    with tracker.phase("eval"):
        tracker.log(
            jax.jit(collect(lambda pairs: jax.lax.map(lambda pair: marked(*pair), pairs)))((xs, REPEATS))[1]
        )


@pytest.mark.parametrize("way", [by_jit_on_devices, by_scan, by_collect_in_a_phase])
def test_every_way_with_weights_and_a_split(way):
    xs = SAMPLES["six decades, growing"].astype(np.float32)
    with JaxLogTracker(rename={"eval/x": "x"}) as tracker:
        way(tracker, xs)
    for index in range(2):
        x, w = xs[:, index], REPEATS[:, index]
        check_quantiles(tracker.latest, f"x/{index}", x, w)
        check_log_histogram(tracker.latest[f"x/{index}/log_histogram"], x, w)
        assert tracker.latest[f"x/{index}/total"] == pytest.approx((x.astype(float) * w).sum(), rel=1e-6)


def test_replicas_with_fractional_weights():
    xs, ws = SAMPLES["near 1e-8"].astype(np.float32), RNG.random(SHAPE).astype(np.float32) / 1000
    row = row_of(
        *({"x": Log(jnp.asarray(x), "p90", weight=w)} for x, w in zip(xs, ws, strict=True)), replicas=2
    )
    want = [
        np.percentile(xs[:, i].ravel(), 90, weights=ws[:, i].ravel(), method="inverted_cdf") for i in range(2)
    ]
    assert row["x"] == pytest.approx(np.array(want), rel=0.01, abs=0)


def test_quantiles_of_one_scalar_per_step_are_exact_up_to_10_000_steps():
    xs = RNG.standard_cauchy(10_001).astype(np.float32)
    for count, tolerance in ((10_000, 1e-12), (10_001, 0.01)):
        with JaxLogTracker(every=count) as tracker:
            tracker.scan(lambda _, x: (None, {"x": Log(x, ("median", "p99"))}), None, xs[:count])
        want = np.percentile(xs[:count].astype(float), [50, 99])
        assert [tracker.latest["x/median"], tracker.latest["x/p99"]] == pytest.approx(want, rel=tolerance)
    collected = jax.jit(collect(lambda x: record("x", x, "median")))
    row = row_of(*((collected(x)[1], {"y": Log(float(x), "median", weight=bool(x > 0))}) for x in xs[:6]))
    assert row == pytest.approx(
        {"x": np.median(xs[:6].astype(float)), "y": np.median(xs[:6][xs[:6] > 0].astype(float))}, rel=1e-12
    )


def test_integers_infinities_and_values_far_below_the_largest():
    row = row_of(
        {
            "lengths": Log(jnp.array([3, 5, 5, 90, 7]), "median"),
            "inf": Log(jnp.array([1, 2, np.inf]), ("median", "p100")),
            "nan": Log(jnp.array([1, 2, np.nan]), "median"),
            "outlier": Log(jnp.array([3.0, 3.0, 1e30, 2.5]), "median"),
        }
    )
    assert (row["lengths"], row["inf/median"], row["inf/p100"], np.isnan(row["nan"])) == (5, 2, np.inf, True)
    assert 2 <= row["outlier"] < 4


def test_quantiles_of_one_value_share_their_words():
    def width(reduce):
        with JaxLogTracker() as tracker:
            step = tracker.jit(
                lambda x: {"log": Log(x, reduce), "loop": jax.lax.map(lambda x: record("x", x, reduce), x)}
            )
            [description] = step.lower(np.ones((2, 3), np.float32)).out_info[1]
            return description.layout.width

    assert width(("median", "p90", "p99")) == width(("p10",))


@pytest.mark.parametrize("name", ["p101", "p", "p-1", "p9e1", "Median"])
def test_a_name_that_is_no_quantile(name):
    with pytest.raises(JaxLogError, match="p0 to p100"):
        Log(1, name)


def test_a_log_histogram_is_a_statistic_of_watch_and_is_stored_with_its_zeros():
    x = np.array([0, 0, -1e-40, 1e-30, 1, -1.5, 2, 3e38, np.inf], np.float32)
    tx = watch_optimizer(optax.sgd(1), stats="log_histogram")
    with JaxLogTracker(on_nonfinite="ignore") as tracker:
        tracker.log(
            {
                "watch": watch(x, "log_histogram"),
                "opt": tx.update(x, tx.init(x))[1],
                "host": Log(x, "log_histogram"),
            }
        )
    for key in ("watch/log_histogram", "opt/grads/log_histogram", "host"):
        check_log_histogram(read_run(tracker.dir).histograms(key)[0][1], x)


def train(first, last, **options):
    with JaxLogTracker(dir="run", resume=True, start_step=first, every=2, replicas=2, **options) as tracker:
        for step in range(first, last):
            tracker.log(
                {
                    "tokens": Log(np.array([2**53, step]), "total"),
                    "rare": Log(1, "total", weight=step == 0 or step == 5),
                }
            )
            if step % 2:
                with tracker.phase("eval"):
                    tracker.log({"seen": Log(jnp.ones((2, 3), bool), "total")})
    return tracker.latest


def test_a_total_is_exact_after_a_resume_and_a_rewind():
    train(0, 6), train(2, 4)
    train(4, 6)
    last = (
        (tracker_dir := read_run("run/replica_0").path).joinpath("metrics.csv").read_text().splitlines()[-1]
    )
    assert str(6 * 2**53) in last.split(",")
    assert table(tracker_dir.with_name("replica_1")) == {
        2: {"tokens": 1, "rare": 1, "eval/seen": 3},
        4: {"tokens": 6, "eval/seen": 6},
        6: {"tokens": 15, "rare": 2, "eval/seen": 9},
    }


def test_a_total_that_is_resumed_between_two_rows_says_what_it_lacks():
    train(0, 4)
    with pytest.warns(JaxLogWarning, match="lacks steps 3 to 3"):
        train(3, 4)


def test_a_flush_in_mid_step_counts_nothing_twice():
    with JaxLogTracker() as tracker:
        tracker.log({"n": Log(1, "total")}, advance=False)
        tracker.flush()
        tracker.log({"n": Log(2, "total")})
        tracker.flush()
        tracker.log({"n": Log(4, "total")})
    assert rows(tracker) == {1: {"n": 3}, 2: {"n": 7}}


def test_fractional_weights_that_add_up_to_whole_ones_are_not_taken_for_repeats():
    values, weights = np.float32([1, 1, 100, 100]), np.full(4, 0.5, np.float32)
    want = np.quantile(values, 0.4, weights=weights, method="inverted_cdf")
    assert row_of({"x": Log(jnp.asarray(values), "p40", weight=weights)})["x"] == pytest.approx(
        want, rel=0.01
    )


NARROW = {
    "a ratio": (1 + 0.002 * RNG.normal(size=SHAPE)).astype(np.float32),
    "negative, drifting": (-1000 - RNG.random(SHAPE) - np.arange(4)[:, None, None]).astype(np.float32),
    "narrow steps, far apart": (RNG.uniform(1, 1.01, SHAPE) * [[[1]], [[-3]], [[90]], [[91]]]).astype("f4"),
    "a factor of four": RNG.uniform(1.99, 8.2, SHAPE).astype(np.float32),
    "integers that float32 cannot tell apart": 2**30 + RNG.integers(0, 50, SHAPE, np.int32),
    "the least int32": -(2**31) + np.arange(np.prod(SHAPE), dtype=np.int32).reshape(SHAPE) % 50,
}


def check_narrow(row, key, values):
    values = values.astype(np.float64)
    for name, percent in PERCENTS.items():
        want = np.percentile(values, percent)
        assert abs(row[f"{key}/{name}"] - want) <= min(0.008 * abs(want), 0.01 * np.ptp(values)), name


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_quantiles_are_within_a_hundredth_of_the_range(name, place):
    check_narrow(row_of(*({"x": Log(place(x), (*PERCENTS,))} for x in NARROW[name])), "x", NARROW[name])


def test_quantiles_keep_both_bounds_for_any_spread_and_any_order_of_merging():
    rng = np.random.default_rng(1)
    for _ in range(150):
        centre, spread = rng.choice([-1, 1]) * 10 ** rng.uniform(-20, 20), 10 ** rng.uniform(-13, 1)
        xs = centre * (1 + spread * (rng.random((5, 1)) + rng.random((5, 40)) * rng.random((5, 1)) ** 4))
        state, *others = (measure_on_host(x, quantile_named("median")) for x in xs)
        for other in others:
            state = merge(*((state, other) if rng.random() < 0.5 else (other, state)))
        check_narrow({f"x/{name}": quantile_named(name).finish(state.fields) for name in PERCENTS}, "x", xs)


@pytest.mark.slow
def test_a_narrow_spread_merged_on_the_device_across_a_loop_and_shards():
    xs, mesh = NARROW["a ratio"], jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec(None, "data"), out_specs=None)
    def step(xs):
        jax.lax.map(lambda x: record("x", x, (*PERCENTS,), weight=x > 0.999), xs)

    with JaxLogTracker() as tracker:
        tracker.jit(step)(xs)
    check_narrow(tracker.latest, "x", xs[xs > 0.999])


def test_a_quantile_that_the_second_release_collected_keeps_its_shape_and_merges_with_new_ones():
    # It is what e0ae351 made of `collected(ratios)`, with NumPy arrays for leaves.
    old = pickle.loads(
        gzip.decompress(Path(__file__).with_name("quantile_by_e0ae351.pickle.gz").read_bytes())
    )
    ratios = np.linspace(0.95, 1.05, 101, dtype=np.float32)
    collected = jax.jit(lambda x: collect(lambda x: record("x", x, "p25"))(x)[1])
    new = collected(ratios + 0.01)
    assert jax.tree.structure(old) == jax.tree.structure(new)
    assert jax.tree.map(np.shape, jax.tree.leaves(old)) == jax.tree.map(np.shape, jax.tree.leaves(new))
    assert row_of(old) == {"x": old["x"].data}
    assert row_of(old, new)["x"] == pytest.approx(np.quantile([ratios, ratios + 0.01], 0.25), rel=0.008)
