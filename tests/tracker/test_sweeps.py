"""Trackers in compiled code: as arguments, under nested vmaps, writing rows, and stopping loops."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxlog_tracking import (
    JaxLogError,
    JaxLogTracker,
    JaxLogWarning,
    Log,
    NonFiniteError,
    collect,
    record,
    scope,
)
from jaxlog_tracking.tracker import loops
from tests.tracker.helpers import compilations, rows, table


def count_up(tracker, rate, steps=4):
    return tracker.scan(lambda x, _: (x + rate, {"x": Log(x + rate, "last")}), 0.0, length=steps)[0]


def test_trackers_with_the_same_options_share_a_program_and_keep_their_rows():
    train, trackers = jax.jit(count_up), [JaxLogTracker(every=2) for _ in range(20)]
    train(trackers[0], 0.0)
    trackers[0].flush()
    with compilations() as compiled:
        for rate, tracker in enumerate(trackers[1:], 1):
            train(tracker, float(rate))
    assert not compiled
    for rate, tracker in enumerate(trackers):
        assert (tracker.step, rows(tracker)) == (4, {2: {"x": 2 * rate}, 4: {"x": 4 * rate}})
    other = JaxLogTracker(every=4, rename={"x": "y"})
    train(other, 1.0)
    assert rows(other) == {4: {"y": 4}}
    with pytest.warns(JaxLogWarning, match="after close"):
        train(other, 1.0).block_until_ready()


def test_a_tracker_goes_through_carries_and_comes_back_as_itself():
    @jax.jit
    def train(tracker):
        return lax.scan(
            lambda tracker, rate: (tracker, count_up(tracker, rate, 2)), tracker, jnp.arange(2.0)
        )[0]

    tracker = JaxLogTracker(every=2)
    assert train(tracker) is tracker
    with pytest.raises(JaxLogError, match="only scan and write"):
        jax.jit(lambda tracker: tracker.flush())(tracker)
    jax.jit(count_up, static_argnums=0)(tracker, 3.0)
    assert rows(tracker) == {2: {"x": 0}, 4: {"x": 2}, 6: {"x": 6}, 8: {"x": 12}}


def evaluating(tracker, count):
    """A step that writes at every third count."""

    def evaluate():
        with scope("ignored"):
            tracker.write({"eval": count * 10, "spread": Log(count + jnp.arange(3.0), "max")})

    lax.cond(count % 3 == 0, evaluate, lambda: None)
    return count + 1, {"x": Log(count)}


EVALUATED = {3: {"eval": 30, "spread": 5}, 4: {"x": 2.5}, 6: {"eval": 60, "spread": 8}, 7: {"x": 6}}


@pytest.mark.parametrize("way", ["jit", "scan", "argument"])
def test_a_write_in_a_step_stands_at_the_step_at_which_it_ran(way):
    def train(tracker):
        tracker.scan(lambda count, _: evaluating(tracker, count), 1, length=7)

    tracker = JaxLogTracker(every=4)
    if way == "jit":
        step = tracker.jit(lambda count: evaluating(tracker, count))
        for count in range(1, 8):
            step(count)
    else:
        (jax.jit(train) if way == "argument" else train)(tracker)
    assert rows(tracker) == EVALUATED
    assert json.loads((tracker.dir / "run.json").read_text())["reducers"]["spread"] == "max"


def test_a_write_in_a_step_takes_that_steps_label_or_its_own_and_obeys_exclude():
    def body(count, _):
        lax.cond(count == 2, lambda: tracker.write({"a": count, "hidden": 1}), lambda: None)
        lax.cond(count == 3, lambda: tracker.write({"b": count}, step=count + 1000), lambda: None)
        return count + 1, {"frames": Log(count * 100, "last")}

    tracker = JaxLogTracker(step_key="frames", exclude="hidden")
    tracker.scan(body, 1, length=4)
    assert rows(tracker) == {
        200: {"a": 2, "time/count": 2},
        400: {"frames": 400, "time/count": 4},
        1003: {"b": 3, "time/count": 3},
    }


def test_a_write_in_a_phase_is_no_part_of_it():
    tracker = JaxLogTracker()
    tracker.log({"x": 1})
    with tracker.phase("eval"):
        tracker.jit(lambda x: tracker.write({"note": record("y", x) + 1}))(2.0)
    assert rows(tracker) == {1: {"x": 1, "note": 3, "eval/y": 2}}


def test_writes_between_scans_stand_between_their_steps():
    @jax.jit
    def train(tracker):
        def epoch(_, rate):
            x = count_up(tracker, rate, 3)
            lax.cond(rate != 2, lambda: tracker.write({"eval": -x}), lambda: None)
            return None, None

        lax.scan(epoch, None, jnp.arange(1.0, 4))

    tracker = JaxLogTracker(every=9)
    train(tracker)
    assert rows(tracker) == {3: {"eval": -3}, 9: {"eval": -9, "x": 9}}


def test_a_write_that_cannot_be_right_is_loud():
    tracker, other = JaxLogTracker(), JaxLogTracker()
    with pytest.raises(JaxLogError, match="outside a Log only scalars"):
        tracker.jit(lambda x: tracker.write({"x": x}))(jnp.ones(2))
    with pytest.raises(JaxLogError, match="running under vmap"):
        jax.vmap(lambda x: tracker.write({"x": x}))(jnp.ones(2))
    tracker.jit(jax.vmap(lambda x: tracker.write({"x": x})))(jnp.arange(2.0))
    with pytest.warns(JaxLogWarning, match="several times in one step"):
        tracker.flush()
    tracker.jit(lambda x: other.write({"y": x}))(1.0)
    with pytest.warns(JaxLogWarning, match="another tracker"):
        assert rows(tracker) == {1: {"x": 0.5}, 2: {}}
    assert rows(other) == {}


@pytest.mark.parametrize("way", ["jit", "scan"])
def test_each_replica_writes_when_its_own_condition_holds(way):
    def step(count, when):
        lax.cond(count == when, lambda: tracker.write({"hit": when * 10}), lambda: None)

    def train(when):
        tracker.scan(lambda _, count: (None, step(count, when)), None, jnp.arange(1, 4))
        tracker.write({"end": when})
        tracker.write({"own": when}, replica=1)

    tracker, whens = JaxLogTracker(replicas=2), jnp.array([1, 2])
    if way == "scan":
        jax.vmap(train)(whens)
    else:

        @tracker.jit
        def steps(count):
            jax.vmap(step, (None, 0))(count, whens)
            lax.cond(
                count == 3,
                lambda: (tracker.write({"end": whens}), tracker.write({"own": 2}, replica=1)),
                lambda: (None, None),
            )

        for count in range(1, 4):
            steps(count)
    tracker.close()
    assert table(tracker.dir / "replica_0") == {1: {"hit": 10}, 3: {"end": 1}}
    assert table(tracker.dir / "replica_1") == {2: {"hit": 20}, 3: {"end": 2, "own": 2}}


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("way", ["log", "jit", "scan"])
def test_nested_replicas_are_in_row_major_order(way, axis_type):
    def step(rate):
        per_example = rate + jnp.arange(4.0)
        # The innermost vmap has the size of the replicas' inner axis, and is none of theirs.
        if way != "log":
            lax.scan(
                lambda _, x: (None, jax.vmap(lambda x: record("inner", x, "sum"))(per_example)),
                None,
                length=2,
            )
        return {
            "rate": Log(rate),
            "split": Log(per_example[:2], split=0),
            "late": Log(per_example, weight=per_example > rate),
        }

    def train(tracker, rate):
        tracker.scan(lambda *_: (None, step(rate)), None, length=2)
        tracker.write({"end": -rate})

    rates = jnp.arange(8.0).reshape(2, 4)
    if axis_type is not None:
        mesh = jax.make_mesh((2, 4), ("a", "b"), (axis_type,) * 2)
        rates = jax.device_put(rates, NamedSharding(mesh, P("a", "b")))
    tracker = JaxLogTracker(replicas=(2, 4), config=[{"index": index} for index in range(8)])
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        if way == "scan":
            jax.jit(jax.vmap(jax.vmap(train, (None, 0)), (None, 0)))(tracker, rates)
        else:
            steps = jax.vmap(jax.vmap(step))
            call = tracker.jit(steps) if way == "jit" else lambda rates: tracker.log(steps(rates))
            call(rates), call(rates)
            tracker.write({"end": -rates})
    tracker.close()
    np.testing.assert_array_equal(tracker.latest["rate"], rates)
    for i in range(8):
        expected = {"rate": i, "split/0": i, "split/1": i + 1, "late": i + 2, "end": -i}
        assert table(tracker.dir / f"replica_{i}") == {
            2: expected | ({} if way == "log" else {"inner": 4 * (4 * i + 6)})
        }
        assert json.loads((tracker.dir / f"replica_{i}/run.json").read_text())["config"] == {"index": i}


def test_a_write_passes_through_a_collect_inside_the_step():
    def evaluate(tracker, x):
        tracker.write({"eval": 2 * x, "spread": Log(jnp.stack([x, 3 * x]), ("mean", "max"))})
        return record("own", x)

    def step(tracker, x):
        _, logs = collect(lambda x: evaluate(tracker, x))(x)
        assert list(logs) == ["own"]
        return logs

    with JaxLogTracker(every=1) as tracker:
        tracker.jit(lambda x: step(tracker, x))(3.0)
    assert table(tracker.dir) == {1: {"own": 3, "eval": 6, "spread/mean": 6, "spread/max": 9}}


def test_nested_replicas_need_all_their_axes():
    with JaxLogTracker(replicas=(2, 3)) as tracker:
        with pytest.raises(JaxLogError, match=r"leading axes of \(2, 3\), and has shape \(3, 2\)"):
            tracker.log({"x": Log(jnp.ones((3, 2)))})
        with pytest.raises(JaxLogError, match=r"'x' needs leading axes of \(2, 3\)"):
            tracker.jit(jax.vmap(lambda x: record("x", x)))(jnp.ones(3))
        with pytest.raises(JaxLogError, match="a vmap around it for each axis"):
            jax.vmap(lambda rate: count_up(tracker, rate))(jnp.ones(3))
    with pytest.raises(JaxLogError, match="replicas must be at least 1"):
        JaxLogTracker(replicas=(2, 0))


def diverging(tracker, at=25):
    def body(count, _):
        return count + 1, (count * 1.0, {"loss": Log(jnp.where(count + 1 >= at, jnp.nan, 1.0))})

    return tracker.scan(body, 0, length=100_003)


def test_a_loop_that_is_to_raise_stops_within_two_windows():
    tracker = JaxLogTracker(every=10, on_nonfinite="raise")
    with pytest.raises(NonFiniteError, match="step 25"):
        diverging(tracker)
    assert list(rows(tracker)) == [10, 20, 30]


@pytest.mark.parametrize("replicas", [None, 2])
def test_inside_jit_it_stops_with_all_later_loops_and_the_next_call_raises(replicas):
    def train(tracker, at):
        first = diverging(tracker, at)
        tracker.write({"eval": at})
        return first, diverging(tracker, at)[0]

    tracker = JaxLogTracker(every=10, on_nonfinite="raise", replicas=replicas)
    at = jnp.array([25, 10**6]) if replicas else 25
    (count, (ys, _)), second = jax.jit(jax.vmap(train, (None, 0)) if replicas else train)(tracker, at)
    assert (np.max(count), np.max(second)) == (30, 0)
    np.testing.assert_array_equal(ys.reshape(-1)[28:32], [28, 29, np.nan, np.nan])
    with pytest.raises(NonFiniteError, match="step 25"):
        tracker.flush()
    assert (tracker.step, "eval" in tracker.latest) == (30, False)
    tracker.close()


def test_a_while_loop_that_waits_for_a_stopped_loop_ends_and_the_run_has_failed(monkeypatch):
    monkeypatch.setattr(loops, "MOST_STOPPED_LOOPS", 5)
    tracker = JaxLogTracker(every=10, on_nonfinite="raise")

    def stretch(count):
        return tracker.scan(lambda n, _: (n + 1, Log(jnp.where(n == 25, jnp.nan, 1))), count, length=50)[0]

    assert lax.while_loop(lambda count: count < 100, stretch, 0) == 130
    with pytest.raises(NonFiniteError, match="step 26"):
        tracker.close()
    assert json.loads((tracker.dir / "run.json").read_text())["status"] == "failed"


def test_a_loop_that_may_raise_is_still_differentiable():
    with JaxLogTracker(every=2, on_nonfinite="raise") as tracker:
        assert jax.grad(lambda rate: count_up(tracker, rate, 5))(2.0) == 5
    assert tracker.step == 5
