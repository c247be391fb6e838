"""`log_steps` makes the rows of `log` on each step in turn."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import (
    JaxLogError,
    JaxLogTracker,
    Log,
    NonFiniteError,
    collect,
    pack_logs,
    read_run,
    record,
)
from tests.tracker.helpers import rows

XS = np.random.default_rng(0).normal(size=(11, 3)).astype(np.float32)


def logs(x):
    recorded = collect(lambda x: record("inner", x, "std"))(x)[1]
    own = {
        "a": Log(x, ("mean", "max", "last")),
        "b": Log(x, "sum", split=0, weight=x > 0),
        "n": Log(2, "total"),
    }
    return own | recorded | {"packed": pack_logs({"rms": Log(x, "rms")})}


def assert_same_rows(stacked, steps, axis=0, **options):
    with JaxLogTracker(every=4, **options) as at_once, JaxLogTracker(every=4, **options) as in_turn:
        for part in (slice(0, 5), slice(5, 5), slice(5, steps)):
            at_once.log_steps(jax.tree.map(lambda x, part=part: x[(slice(None),) * axis + (part,)], stacked))
        for step in range(steps):
            in_turn.log(jax.tree.map(lambda x, step=step: x[(slice(None),) * axis + (step,)], stacked))
    assert at_once.step == steps
    for a, b in zip(*(sorted(t.dir.rglob("metrics.csv")) for t in (at_once, in_turn)), strict=True):
        found, expected = read_run(a.parent), read_run(b.parent)
        assert found.keys == expected.keys
        for key in set(expected.keys) - {"time/steps_per_sec"}:
            np.testing.assert_allclose(found.series(key), expected.series(key), rtol=1e-6, err_msg=key)
    return at_once


def test_what_a_scan_returned():
    assert_same_rows(jax.lax.scan(lambda _, x: (None, logs(x)), None, XS)[1], 11)


def test_replicas_come_before_steps_and_step_key_labels_rows():
    tree = {"x": Log(jnp.asarray(XS.T)), "tokens": jnp.outer(jnp.arange(1, 4), jnp.arange(1, 12))}
    tracker = assert_same_rows(tree, 11, axis=1, replicas=3, step_key="tokens")
    assert read_run(tracker.dir / "replica_2").series("x")[0].tolist() == [12, 24, 33]


def test_numpy_arrays_keep_their_64_bits():
    with JaxLogTracker(every=1) as tracker:
        tracker.log_steps({"x": Log(np.array([0.1, 1e300])), "n": Log(np.array([2**40, 1]), "total")})
    assert rows(tracker) == {1: {"x": 0.1, "n": 2**40}, 2: {"x": 1e300, "n": 2**40 + 1}}


def test_steps_count_whatever_is_kept():
    for options in ({"backend": "none"}, {"exclude": "x"}):
        with JaxLogTracker(**options) as tracker:
            tracker.log_steps({"x": jnp.ones(7)})
        assert tracker.step == 7


def test_in_a_phase_they_are_its_calls():
    with JaxLogTracker() as tracker, tracker.phase("eval") as phase:
        tracker.log_steps({"x": Log(jnp.arange(5.0), ("mean", "last"), weight=2.0)})
    assert (tracker.step, phase.result) == (0, {"x/mean": 2, "x/last": 4})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_time_is_shared_among_the_windows(dtype):
    with JaxLogTracker(every=10) as tracker:
        time.sleep(0.05)
        tracker.log_steps({"x": np.full(40, 0.1, dtype)})
    speeds = read_run(tracker.dir).series("time/steps_per_sec")[1]
    assert speeds[1:] == pytest.approx([speeds[1]] * 3, rel=1e-3)
    assert speeds.max() < 40 / 0.05


def test_a_nan_is_raised_with_its_step_after_the_rows_are_saved():
    with JaxLogTracker(every=2, on_nonfinite="raise") as tracker, pytest.raises(NonFiniteError) as caught:
        tracker.log_steps({"x": jnp.array([1, 1, np.nan, 1, 1, 1])})
    assert (caught.value.step, list(rows(tracker))) == (3, [2, 4, 6])


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"x": np.ones(3), "y": 1.0}, r"axis of steps in front, and 'y' has shape \(\)"),
        ({"x": np.ones(3), "y": np.ones(4)}, "3 of 'x' and 4 of 'y'"),
        ({"x": np.ones((3, 2))}, "outside a Log only scalars"),
    ],
)
def test_bad_input_logs_nothing(tree, message):
    with JaxLogTracker() as tracker, pytest.raises(JaxLogError, match=message):
        tracker.log_steps(tree)
    assert tracker.step == 0
