"""`Log`, `record`, `watch`, `watch_optimizer` and `probe` take the same reducers, and give the same values."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlog_tracking import (
    JaxLogError,
    JaxLogTracker,
    Log,
    collect,
    named_logs,
    probe,
    record,
    watch,
    watch_optimizer,
)
from tests.buffers.test_checksum import on_host
from tests.buffers.test_custom_reducers import Above
from tests.tracker.helpers import row_of

XS = np.random.default_rng(0).normal(size=(4, 2, 50)).astype(np.float32).clip(min=0)
STATS = "norm", "max_abs", "zero_fraction", "min", "sum", "p90", "checksum", Above(0.5)


def check(row, key_of, xs):
    want = {
        "norm": np.mean([np.linalg.norm(x) for x in xs]),
        "max_abs": xs.max(),
        "zero_fraction": np.mean(xs == 0),
        "min": xs.min(),
        "sum": xs.sum(),
        "above": np.mean(xs > 0.5),
    }
    assert {name: row[key_of(name)] for name in want} == pytest.approx(want, rel=1e-5)
    assert row[key_of("p90")] == pytest.approx(np.quantile(xs, 0.9), rel=0.008)
    assert row[key_of("checksum")] == on_host(xs)


@pytest.mark.slow
def test_log_record_watch_and_probe_agree():
    def step(x):
        jax.lax.map(lambda row: record("loop", row, STATS), x)
        probe(eqx.nn.Identity(), STATS)(x)
        return {"log": Log(x, STATS), "watch": watch(x, STATS)}

    with JaxLogTracker() as tracker:
        list(map(tracker.jit(step), XS))
    for prefix in ("log", "loop", "watch", "act"):
        check(tracker.latest, f"{prefix}/{{}}".format, XS)


def test_a_norm_of_numbers_of_numpy_arrays_and_of_collected_logs():
    collected = jax.jit(collect(lambda x: record("c", x, ("norm", "max_abs"), split=0)))
    trees = [
        {
            "n": Log(-k, "norm"),
            "a": Log(k * np.array([3, 4]), "norm"),
            **collected(k * jnp.array([[3.0, 4]]))[1],
        }
        for k in (1.0, 3.0)
    ]
    assert (trees[0]["c/0/norm"].data, trees[0]["c/0/max_abs"].data) == (5, 4)
    assert row_of(*trees) == {"n": 2, "a": 10, "c/0/norm": 10, "c/0/max_abs": 12}


@pytest.mark.slow
@pytest.mark.parametrize("stateless", [False, True])
def test_an_optimiser_that_is_watched_every_other_step(stateless):
    tx = watch_optimizer(optax.sgd(lambda _: 1.0), stats=STATS, every=2, split=0, stateless=stateless)
    state = tx.init({"w": XS[0]})
    with JaxLogTracker() as tracker:
        tracker.scan(lambda state, x: (tx.update({"w": x}, state)[1], None), state, XS)
    for index in range(2):
        check(tracker.latest, f"grads/w/{{}}/{index}".format, XS[1::2, index])
    assert not [key for key in tracker.latest if key.startswith("params/")]


def test_an_optimisers_state_counts_once_however_often_it_is_logged():
    tx, params = watch_optimizer(optax.sgd(1.0), stats="sum"), {"w": jnp.ones(3, jnp.bfloat16)}
    fresh = tx.init(params)
    state = jax.jit(tx.update)({"w": jnp.arange(3.0)}, fresh, params)[1]
    row = row_of(fresh, state, state)
    assert [row[f"{tree}/w/sum"] for tree in ("grads", "updates", "params")] == [3, -3, 3]
    assert named_logs(state)["grads/w/sum"] == 3


def test_watch_takes_globs_for_its_split():
    row = row_of(watch({"blocks": jnp.eye(2) * 3, "head": jnp.arange(3)}, "max", split={"b*": 0}))
    assert row == pytest.approx({"blocks/max/0": 3, "blocks/max/1": 3, "head/max": 2, "global_norm": 23**0.5})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stats": "merge"}, "no statistic"),
        ({"stats": (Above(0), Above(1))}, "same name"),
        ({"split": {"v": 0}}, "matches no array"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(JaxLogError, match=message):
        watch({"w": jnp.ones(2)}, **options)
