"""One bad value, step or phase must cost nothing but itself, and nothing may go wrong in silence."""

import asyncio
import contextlib
import copy
import pickle
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import PIL.Image
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxlog_tracking import (
    Image,
    JaxLogError,
    JaxLogTracker,
    JaxLogWarning,
    Log,
    Reducer,
    collect,
    record,
    watch,
    watch_optimizer,
)
from jaxlog_tracking.tracing import hooks
from tests.tracker.helpers import compilations, row_of, rows, run_script, slowly


def test_huge_integers_cost_no_other_key_its_exactness():
    exact = Log(2**53 + 1, "last")
    tree = {"flag": Log(True), "exact": exact, "flops": Log(10**19, "sum"), "vast": Log(-(10**400), "last")}
    assert row_of(tree, tree | {"flops": Log(1, "sum")}) == {
        "flag": 1,
        "exact": 2**53 + 1,
        "flops": 1e19,
        "vast": -np.inf,
    }


def test_a_label_too_large_to_read_back_costs_only_the_label():
    with pytest.warns(JaxLogWarning, match="beyond 2"), JaxLogTracker() as tracker:
        tracker.log({"x": 1.0}, step=10**19)
    assert rows(tracker) == {1: {"x": 1}}


def test_a_value_that_cannot_be_folded_costs_its_own_cell():
    class Ragged(Reducer):
        name = "ragged"

        def measure(self, x, weight):
            return {"all": x}

        def finish(self, fields):
            return fields["all"].sum()

    def train():
        with JaxLogTracker(every=2) as tracker:
            for size in (2, 3, 2, 2):
                tracker.log(
                    {"bad": Log(jnp.ones(size), Ragged()), "good": Log(jnp.ones(2), Ragged()), "n": Log(size)}
                )
        return tracker

    with pytest.warns(JaxLogWarning, match=r"'bad' is left out.*Ragged\(\)"):
        tracker = train()
    assert rows(tracker) == {2: {"good": 4, "n": 2.5}, 4: {"bad": 4, "good": 4, "n": 2}}


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_an_empty_array_with_a_weight(shape, place):
    empty = Log(np.ones(shape), ("mean", "max", "histogram"), weight=place(np.ones(shape)))
    assert row_of({"empty": empty, "x": Log(1.0)}) == {"x": 1}


@pytest.mark.parametrize("scale", [1e-37, 1e37])
@pytest.mark.parametrize("way", ["log", "collect", "loop"])
def test_weights_at_the_ends_of_float32(scale, way):
    rng, reduce = np.random.default_rng(0), ("mean", "sum", "std", "rms", "min", "histogram")
    xs = (1 + 0.01 * rng.normal(size=(3, 100))).astype(np.float32)
    ws = (scale * rng.uniform(1, 3, xs.shape) * [[1], [4], [2]]).astype(np.float32)

    def one(pair):
        record("x", pair[0], reduce, weight=pair[1])

    trees = {
        "log": lambda: [
            {"x": Log(jnp.asarray(x), reduce, weight=jnp.asarray(w))} for x, w in zip(xs, ws, strict=True)
        ],
        "collect": lambda: [jax.jit(collect(one))(pair)[1] for pair in zip(xs, ws, strict=True)],
        "loop": lambda: [collect(lambda pairs: jax.lax.map(one, pairs))((xs, ws))[1]],
    }
    row, x, w = row_of(*trees[way]()), xs.astype(np.float64), ws.astype(np.float64)
    mean = np.average(x, weights=w)
    want = [
        mean,
        (x * w).sum(),
        np.average((x - mean) ** 2, weights=w) ** 0.5,
        np.average(x**2, weights=w) ** 0.5,
        x.min(),
        w.sum(),
    ]
    found = [*(row[f"x/{name}"] for name in reduce[:-1]), row["x/histogram"].counts.sum()]
    assert found == pytest.approx(want, rel=1e-5, abs=0)


def test_arrays_that_are_offloaded_to_the_host():
    x = jnp.arange(4.0)
    x = jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))
    with JaxLogTracker(exclude="time/*") as tracker:
        tracker.log({"log": Log(x, weight=x), "watch": watch(x, "max_abs")}, advance=False)
        tracker.jit(lambda x: {"jit": Log(record("record", x, "sum"))})(x)
    want = {"log": 14 / 6, "watch/max_abs": 3, "watch/global_norm": 14**0.5, "jit": 1.5, "record": 6}
    assert tracker.latest == pytest.approx(want)


def test_host_weights_under_a_transfer_guard():
    x = jnp.arange(4.0)
    with jax.transfer_guard("disallow"):
        row = row_of({"a": Log(x, "sum", weight=2), "b": Log(x, weight=np.arange(4) > 1), "c": Log(0.5)})
    assert row == {"a": 12, "b": 2.5, "c": 0.5}


def out_of_memory_if_odd(batch):
    size = 2**28 if len(batch) % 2 else 8
    return jnp.sort(jnp.cos(jnp.arange(size)[:, None] * batch[0] + jnp.arange(size)))[1, 1] * 0 + 1


@pytest.mark.parametrize("way", ["jit", "log"])
@pytest.mark.guarantee
def test_a_step_that_fails_on_the_device_spoils_no_other(way):
    def step(batch):
        return {"n": Log(out_of_memory_if_odd(batch), "sum")}

    def train():
        with tracker:
            for i in range(10):
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    logs = compiled(jnp.ones(3 if i in (0, 4) else 2))
                    if way == "log":
                        tracker.log(logs)
                    done.append(logs["n"].data.block_until_ready())
                # The failure reaches the tape a moment later, and a call within that moment would be lost with it.
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    jax.block_until_ready([tape.array for tape in tracker._lifecycle.steps.window.tapes[-1:]])

    tracker, done = JaxLogTracker(every=10), []
    compiled = (tracker.jit if way == "jit" else jax.jit)(step)
    with pytest.warns(JaxLogWarning, match="values of step [15] are missing"):
        train()
    assert len(done) == tracker.latest["n"] == 8


def test_a_scan_that_fails_says_which_steps_are_lost():
    def step(count, _):
        return eqx.error_if(count, count == 25, "diverged") + record("n", 1, "sum"), None

    tracker = JaxLogTracker(every=10)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)):
        tracker.scan(step, jnp.int32(0), length=40)[0].block_until_ready()
    with pytest.warns(JaxLogWarning, match="logged up to step 20"):
        tracker.scan(step, jnp.int32(30), length=10), tracker.close()
    assert rows(tracker) == {count: {"n": 10} for count in (10, 20, 30)}


@pytest.mark.guarantee
def test_ctrl_c_in_a_jitted_scan_is_a_keyboard_interrupt():
    script = """
        import os, signal, sys, threading, time, jax
        from jaxlog_tracking import JaxLogTracker, Log

        def interrupt(rows):
            while tracker.latest.get("x", 0) <= rows:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        with JaxLogTracker() as tracker:
            train = jax.jit(lambda x: tracker.scan(lambda x, _: (x + 1, {"x": Log(x)}), x, length=10**9)[0])
            for start in (0, 10**8):
                threading.Thread(target=interrupt, args=[start]).start()
                try:
                    train(start).block_until_ready()
                except KeyboardInterrupt:
                    print(signal.getsignal(signal.SIGINT) is signal.default_int_handler, sys.gettrace())
    """
    done = run_script(script)
    assert done.stdout == "True None\n" * 2, done.stderr


@pytest.mark.parametrize("outer", ["scan", "jit"])
def test_a_scan_inside_another_step_is_refused(outer):
    with JaxLogTracker() as tracker:
        inner = jax.jit(lambda x: tracker.scan(lambda x, _: (record("x", x), None), x, length=3))
        run = (
            tracker.jit(inner)
            if outer == "jit"
            else lambda x: tracker.scan(lambda x, _: inner(x), x, length=2)
        )
        with pytest.raises(JaxLogError, match=f"inside a step of tracker.{outer}"):
            run(1.0)
        inner(1.0)
        assert tracker.step == 3


def test_phases_of_tasks_and_of_generators_that_end_out_of_order():
    tracker = JaxLogTracker(exclude="time/*")

    def evaluate(name, value, batches):
        with tracker.phase(name):
            for _ in range(batches):
                tracker.log({"x": value})
                yield

    async def task(name, value, batches):
        with tracker.phase(name):
            for _ in range(batches):
                tracker.log({"x": value})
                await asyncio.sleep(0)

    async def tasks():
        await asyncio.gather(task("a", 1.0, 2), task("b", 2.0, 3))

    asyncio.run(tasks())
    first, second = evaluate("c", 3.0, 2), evaluate("d", 4.0, 3)
    for _ in range(4):
        next(first, None), next(second, None)
    tracker.log({"x": 5.0})
    assert rows(tracker) == {0: {"a/x": 1, "b/x": 2, "c/x": 3, "d/x": 4}, 1: {"x": 5}}


def test_a_phase_that_a_context_manager_or_a_loops_generator_holds_open_takes_the_callers_values():
    tracker = JaxLogTracker(exclude="time/*")

    def batches(name):
        with tracker.phase(name):
            yield

    for _ in batches("eval"):
        tracker.log({"x": 1.0})
        with contextlib.contextmanager(batches)("test"):
            tracker.log({"x": 2.0})
    assert rows(tracker) == {0: {"eval/x": 1, "eval/test/x": 2}}


def test_watching_nothing_is_a_warning():
    with pytest.warns(JaxLogWarning, match="no array in this object"):
        watch(object())


def test_an_animated_picture_is_a_warning():
    frames = [PIL.Image.new("L", (2, 2), grey) for grey in (0, 255)]
    frames[0].save("both.gif", save_all=True, append_images=frames[1:])
    with PIL.Image.open("both.gif") as both, pytest.warns(JaxLogWarning, match="one frame"):
        assert Image(both).pixels[..., :3].max() == 0


def by_hand(tx):
    def update(grads, state, params):
        updates, new = tx.update(grads, state, params)
        return updates, jax.tree.map(lambda *both: jnp.where(jnp.isfinite(grads).all(), *both), new, state)

    return optax.GradientTransformation(tx.init, update)


@pytest.mark.parametrize("wrap", [lambda tx: optax.apply_if_finite(tx, 100), by_hand])
@pytest.mark.parametrize("way", ["log", "scan"])
def test_statistics_of_an_update_that_was_skipped_do_not_count_again(wrap, way):
    tx, params = wrap(watch_optimizer(optax.sgd(0.1), stats=("norm", "histogram"))), jnp.ones(1)
    grads = jnp.array([2, 2, 5, np.nan, np.nan, np.nan, np.nan, np.nan, 7.0, 7, np.nan, 1])[:, None]

    def step(state, grad):
        return tx.update(grad, state, params)[1], None

    with JaxLogTracker(every=4) as tracker:
        state = tx.init(params)
        if way == "scan":
            tracker.scan(step, state, grads)
        for grad in grads if way == "log" else ():
            tracker.log(state := jax.jit(step)(state, grad)[0])
    norms = {
        count: [x for key, x in row.items() if key.endswith("grads/norm")]
        for count, row in rows(tracker).items()
    }
    assert norms == {4: [3], 8: [], 12: [5]}


def test_rates_leave_out_the_time_in_phases():
    with JaxLogTracker(every=2) as tracker:
        for _ in range(2):
            began = time.perf_counter()
            tracker.flush(), tracker.log({"n": Log(1, "rate")})
            with contextlib.suppress(KeyError), tracker.phase("eval"), tracker.phase("inner"):
                time.sleep(0.3)
                raise KeyError
            tracker.log({"n": Log(1, "rate")}), tracker.flush()
            outside = time.perf_counter() - began - 0.3
    # The window also has the moment before `began`.
    assert 2 / tracker.latest["n"] < outside + 0.15


@pytest.mark.parametrize("way", ["log", "jit"])
def test_rates_wait_for_the_device_although_no_value_depends_on_it(way):
    with JaxLogTracker(every=1) as tracker:
        step = tracker.jit(lambda x: (slowly(x, 20_000_000), {"n": Log(1, "rate")})) if way == "jit" else None
        x = jnp.float32(1)
        for _ in range(2):
            tracker.flush()
            began = time.perf_counter()
            x = step(x)[0] if step else (slowly(x, 20_000_000), tracker.log({"n": Log(1, "rate")}))[0]
            x.block_until_ready()
            seconds = time.perf_counter() - began
    assert 1 / tracker.latest["n"] > seconds / 2


def test_logging_python_numbers_does_not_start_jax():
    script = """
        import jax
        from jaxlog_tracking import JaxLogTracker
        with JaxLogTracker(every=1) as tracker:
            tracker.log({"x": 1.0})
        jax.config.update("jax_num_cpu_devices", 3)
        print(jax.device_count("cpu"))
    """
    assert run_script(script).stdout == "3\n"
    assert jax.devices()
    assert hooks.has_backend_started()


def test_the_nan_message_names_the_replica():
    with pytest.warns(JaxLogWarning) as caught, JaxLogTracker(every=1, replicas=3) as tracker:  # noqa: PT031
        tracker.log({"x": np.array([1, np.nan, 1])})
        tracker.log({"x": np.array([np.inf, np.nan, np.nan])})
    assert [str(each.message).partition("at ")[2] for each in caught] == [
        "step 1, in 'x' of replica 1.",
        "step 2, in 'x' of replicas 0 and 2.",
    ]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_step_that_is_compiled_ahead_of_time_logs_and_compiles_no_more(is_sharded):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharding = NamedSharding(mesh, PartitionSpec("data")) if is_sharded else None
    xs = [jax.device_put(np.full(4, i, np.float32), sharding) for i in range(4)]
    with JaxLogTracker(every=2) as tracker:
        step = tracker.jit(lambda power, x, scale: record("y", x**power * scale), static_argnums=0)
        compiled = step.lower(2, jax.ShapeDtypeStruct((4,), np.float32, sharding=sharding), 1.0).compile()
        assert compiled.memory_analysis().output_size_in_bytes
        with compilations() as found:
            ys = [compiled(x, 3.0) for x in xs]
        assert (found, np.asarray(ys[3])[0]) == ([], 27)
    assert rows(tracker) == {2: {"y": 1.5}, 4: {"y": 19.5}}


def test_pickling_a_tracker_says_what_to_do():
    with JaxLogTracker() as tracker:
        for clone in (pickle.dumps, copy.deepcopy):
            with pytest.raises(JaxLogError, match="resume=True"):
                clone({"state": 1, "tracker": tracker})
