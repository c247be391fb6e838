"""What `log` must not do: wait, compile again, keep the state alive, or grow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogTracker, Log, record
from jaxlog_tracking.buffers import dispatch, fold, pack
from tests.tracker.helpers import compilations, rows, run_script, slowly


def test_nothing_waits_for_the_device():
    tracker = JaxLogTracker(every=2)

    def every_kind_of_call(x, step):
        for _ in range(2):
            tracker.log({"x": Log(x)}, step=step)
        tracker.write({"y": x})
        with tracker.phase("eval"):
            tracker.log({"x": Log(x)})
        return tracker.step, tracker.latest

    first, second = jnp.int32(7), jnp.int32(8)
    every_kind_of_call(slowly(jnp.float32(1), 1), first)
    pending = slowly(jnp.float32(2), 200_000_000)
    every_kind_of_call(pending, second)
    assert not pending.is_ready()
    assert rows(tracker)[8] == {"x": 2, "y": 2, "eval/x": 2, "time/count": 4}


def test_the_state_may_be_donated_straight_after():
    step = jax.jit(functools.partial(jax.tree.map, lambda x: x + 1), donate_argnums=0)
    state = {"array": Log(jnp.zeros(5000)), "count": Log(jnp.int32(0), "last")}
    with JaxLogTracker(every=4) as tracker:
        for _ in range(4):
            old, state = state, step(state)
            tracker.log(state, step=state["count"].data)
    assert old["array"].data.is_deleted()
    assert rows(tracker) == {4: {"array": 2.5, "count": 4, "time/count": 4}}


@pytest.mark.parametrize("device", [None, 1], ids=["uncommitted", "committed"])
def test_one_compilation_one_tree_walk_and_one_transfer_per_window(monkeypatch, device):
    put = functools.partial(jax.device_put, device=device and jax.devices()[-1])
    rng = np.random.default_rng(0)
    trees = [
        {
            "scalars": Log([put(np.float32(i + k)) for k in range(100)]),
            "masked": Log(put(rng.random(4, np.float32)), weight=rng.random(4) < 0.5),
            "weighted": Log(put(np.float32(i)), weight=i),
            "lr": Log(0.1 * i),
        }
        for i in range(12)
    ]
    calls = {"add": [], "_learn": []}
    for owner, name in ((fold.Totals, "add"), (dispatch.TreePacker, "_learn")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=original, n=name: calls[n].append(1) or f(*args))
    with compilations() as compiled, JaxLogTracker(every=4) as tracker:
        for i, tree in enumerate(trees):
            tracker.log(tree, step=i)
    assert (len(compiled), len(calls["_learn"]), len(calls["add"])) == (1, 1, 3)


def test_old_versions_of_the_tape_are_dropped_while_the_device_keeps_up():
    with JaxLogTracker(every=100) as tracker:
        step, x = tracker.jit(lambda x: record("x", x) + 1), jnp.float32(0)
        for _ in range(40):
            x = step(x).block_until_ready()
        [tape] = tracker._lifecycle.steps.window.tapes
        assert len(tape.fallbacks) < 3
    assert rows(tracker) == {40: {"x": 19.5}}


@pytest.mark.parametrize("count", [1, 8, 9, 100])
def test_stacking_computed_scalars_keeps_their_bits_and_does_no_arithmetic(count):
    bits = np.random.default_rng(0).integers(0, 2**32, count, np.uint32)
    bits[-1] = 0x7FC00123  # a NaN with a payload
    scalars = list(bits.view(np.float32))
    stack = jax.jit(lambda scalars: pack.stack_arrays(scalars, True)).lower(scalars).compile()
    np.testing.assert_array_equal(np.asarray(stack(scalars)).view(np.uint32), bits)
    assert not stack.cost_analysis().get("flops")


@pytest.mark.parametrize("tapes", [1, 2])
def test_means_of_float32_scalars_are_taken_in_float64(tapes):
    values = np.array([[2.0**24, 3e38], [1, 3e38], [1, 3e38], [-(2.0**24), 1e38]], np.float32)
    with JaxLogTracker(every=4) as tracker:
        for at, (a, b) in enumerate(values):
            # A further key makes another program, which has a tape of its own.
            more = {"c": jnp.float32(at)} if at % tapes else {}
            tracker.log({"a": jnp.asarray(a), "b": jnp.asarray(b), **more})
    assert [tracker.latest[key] for key in "ab"] == values.mean(0, np.float64).tolist()


@pytest.mark.guarantee
@pytest.mark.slow(every_jax=True)
def test_memory_does_not_grow_within_a_window_or_across_windows():
    # In a process of its own, since threads that other tests leave behind would be counted too.
    done = run_script("""
        import gc, jax, numpy as np
        from jaxlog_tracking import JaxLogTracker, Log

        tree = {"x": Log(jax.numpy.ones(3))}

        def census_after(steps, tracker):
            for _ in range(steps):
                tracker.log(tree)
            # Steps gather for the search for incidents, and a clock decides how many are waiting now.
            worker = tracker._lifecycle._worker
            worker.mark().wait()
            worker.call(tracker._lifecycle.incidents.search)
            worker.mark().wait()
            gc.collect()
            return np.array([len(gc.get_objects()), len(jax.live_arrays())])

        for every in (8, 10**9):
            with JaxLogTracker(every=every) as tracker:
                before = census_after(1024, tracker)
                growth = census_after(8192, tracker) - before
                assert (growth < [200, 5]).all(), growth
    """)
    assert done.returncode == 0, done.stderr


def test_importing_and_making_a_tracker_start_nothing():
    done = run_script("""
        import sys
        from jaxlog_tracking import read_run, Backend
        assert "jax" not in sys.modules
        from jaxlog_tracking import JaxLogTracker, Log, record, watch
        tracker = JaxLogTracker("csv")
        tracker.dir, tracker.step, tracker.latest
        assert not {"wandb", "tensorboardX", "mlflow", "optax", "pandas", "matplotlib"} & set(sys.modules)
        import jax
        jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
        assert len(jax.devices("cpu")) == 3
    """)
    assert done.returncode == 0, done.stderr
