"""A `tracker.write` inside a compiled step stays apart from the step's own values, whatever lies around it."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxlog_tracking import JaxLogTracker, Log, collect, record, scope
from tests.tracker.helpers import table


def in_collects(fn, depth):
    return in_collects(lambda x: collect(fn)(x)[0], depth - 1) if depth else fn


@pytest.mark.parametrize("depth", [0, 2])
def test_a_write_keeps_its_keys_label_and_condition_in_scopes_and_collects(depth):
    def write(x):
        values = {"x": x, "pair": Log(jnp.stack([x, 2 * x]), split=0), "hidden": x}
        tracker.write(values, step=10 * x.astype(int))

    def step(x):
        with scope("inner"):
            lax.cond(x > 1, write, lambda x: None, x)

    with JaxLogTracker(exclude="hidden") as tracker:
        compiled = tracker.jit(in_collects(step, depth))
        for x in (1.0, 2.0):
            compiled(jnp.float32(x))
    assert table(tracker.dir) == {2: {}, 20: {"x": 2, "pair/0": 2, "pair/1": 4, "time/count": 2}}


@pytest.mark.parametrize("depth", [0, 1])
def test_a_write_and_a_record_of_each_replica_stay_apart(depth):
    def write(x):
        tracker.write({"written": 2 * x})
        return x

    with JaxLogTracker(every=1, replicas=2) as tracker:
        tracker.jit(jax.vmap(lambda x: record("own", in_collects(write, depth)(x))))(jnp.array([1.0, 2.0]))
    for replica, x in enumerate((1, 2)):
        assert table(tracker.dir / f"replica_{replica}") == {1: {"own": x, "written": 2 * x}}


@pytest.mark.parametrize("depth", [0, 1])
def test_a_log_at_the_root_gets_the_keys_that_it_gets_from_python(depth):
    def write(x):
        tracker.write(Log(x, ("min", "max")))

    with JaxLogTracker(every=1) as tracker:
        write(1.0)
        tracker.jit(in_collects(write, depth))(2.0)
    assert table(tracker.dir) == {step: {"value/min": step + 1, "value/max": step + 1} for step in (0, 1)}


def test_no_recorded_name_is_taken_for_a_write():
    name = "<write 0  1 values>/x"
    assert list(collect(lambda x: record(name, x))(1.0)[1]) == [name]
