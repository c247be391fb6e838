import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from jaxlog_tracking import Backend, JaxLogError, JaxLogTracker, JaxLogWarning, Log, collect, record
from jaxlog_tracking.tracker.steps import Steps
from tests.tracker.helpers import compilations, rows, run_script


def body(carry, x):
    total = carry["total"].data + x.sum()
    record("x", x, ("mean", "std", "last"), weight=x > 0)
    return {"total": Log(total, "max")}, {"n": Log(x > 0, "sum", split=0), "y": 2 * x}


INIT = {"total": Log(jnp.float32(0), "max")}
XS = np.random.default_rng(0).normal(size=(3, 7, 2)).astype(np.float32)


@pytest.fixture(scope="module")
def rows_of_a_python_loop(tmp_path_factory):
    carry, step = INIT, jax.jit(collect(body))
    with JaxLogTracker(dir=tmp_path_factory.mktemp("loop"), every=5, exclude="y") as tracker:
        for x in XS.reshape(-1, 2):
            (carry, y), logs = step(carry, x)
            tracker.log((carry, y, logs))
    return {step: pytest.approx(row, abs=1e-6) for step, row in rows(tracker).items()}


@pytest.mark.parametrize(("transform", "unroll"), [(lambda f: f, 1), (jax.jit, 1), (jax.jit, 3)])
def test_rows_equal_the_python_loops_over_repeated_calls(rows_of_a_python_loop, transform, unroll):
    tracker, carry = JaxLogTracker(every=5), INIT
    loop = transform(lambda carry, xs: tracker.scan(body, carry, xs, unroll=unroll))
    with compilations() as compiled:
        for xs in XS:
            carry, ys = loop(carry, xs)
    assert (len(compiled), tracker.step, ys["n"]) == (1, 21, None)
    np.testing.assert_array_equal(ys["y"], 2 * XS[-1])
    assert rows(tracker) == rows_of_a_python_loop


def count(n, _):
    return n + 1, {"n": Log(n + 1, ("min", "max"))}


def test_it_shares_windows_with_log_and_with_other_loops_in_one_program():
    def two_loops_twice(n):
        return jax.lax.fori_loop(
            0, 2, lambda _, n: tracker.scan(count, tracker.scan(count, n, length=2)[0], length=1)[0], n
        )

    with JaxLogTracker(every=4) as tracker:
        tracker.log(count(0, None)[1])
        jax.jit(two_loops_twice)(1)
        tracker.log(count(7, None)[1])
        tracker.scan(count, 0, length=0)
    assert rows(tracker) == {4: {"n/min": 1, "n/max": 4}, 8: {"n/min": 5, "n/max": 8}}


def test_rows_arrive_while_it_runs_by_one_host_call_per_window(monkeypatch):
    arrived, seen, calls = threading.Event(), [], []
    add_fetched = Steps.add_fetched
    monkeypatch.setattr(Steps, "add_fetched", lambda *args: calls.append(1) or add_fetched(*args))

    class Listener(Backend):
        def write(self, row):
            arrived.set()

    def waits_at_step_15(n, _):
        def wait():
            io_callback(lambda: seen.append(arrived.wait(60)), None, ordered=True)

        jax.lax.cond(n == 15, wait, lambda: None)
        return count(n, None)

    with JaxLogTracker(Listener(), every=10) as tracker:
        tracker.scan(waits_at_step_15, 0, length=30)
    assert (seen, len(calls)) == ([True], 3)


def test_a_million_iterations_need_no_more_memory_than_twenty_thousand():
    def memory(length):
        loop = jax.jit(lambda: tracker.scan(count, 0, length=length)[0]).lower().compile()
        return loop, loop.memory_analysis().temp_size_in_bytes

    with JaxLogTracker(every=500_000) as tracker:
        loop, size = memory(10**6)
        assert size == memory(2 * 10**4)[1]
        loop()
    assert rows(tracker) == {
        500_000: {"n/min": 1, "n/max": 500_000},
        10**6: {"n/min": 500_001, "n/max": 10**6},
    }


def test_a_wide_row_over_a_long_window():
    with JaxLogTracker(every=1000) as tracker:
        tracker.scan(lambda c, x: (c, Log(x * jnp.arange(2000), "sum", split=0)), None, jnp.ones(2000, int))
    assert [row["value/1999"] for row in rows(tracker).values()] == [1_999_000] * 2


def test_a_model_in_the_carry_and_a_weakly_typed_start():
    class Scale(eqx.Module):
        w: jax.Array
        activation: object

    def step(carry, x):
        model, total = carry
        return (model, record("total", total, "sum", at=model) + model.activation(model.w * x)), None

    with JaxLogTracker() as tracker:
        (model, total), _ = tracker.scan(step, (Scale(jnp.float32(0.5), jnp.abs), 0), jnp.ones(3))
    assert (model.activation, total) == (jnp.abs, 1.5)
    assert rows(tracker) == {3: {"total": 1.5}}


def test_under_grad_each_step_counts_once():
    def final(x):
        return tracker.scan(lambda x, _: (record("x", x, "sum") * 2, None), x, length=3)[0]

    with JaxLogTracker(every=2) as tracker:
        assert jax.grad(final)(1.0) == 8
    assert rows(tracker) == {2: {"x": 3}, 3: {"x": 4}}


def test_none_counts_the_steps():
    with JaxLogTracker("none") as tracker:
        loop = jax.jit(lambda: tracker.scan(count, 0, length=7))
        assert loop() == loop() == (7, {"n": None})
        assert tracker.step == 14


def test_mistakes():
    with JaxLogTracker() as tracker:
        with pytest.warns(JaxLogWarning, match="tracker.scan found nothing to log"):
            tracker.scan(lambda c, x: (c, x), 0, length=2)
        with pytest.raises(JaxLogError, match=r"must return \(carry, y\)"):
            tracker.scan(lambda c, x: c, 0, length=2)
        with pytest.raises(JaxLogError, match="cannot run in a phase"), tracker.phase("eval"):
            tracker.scan(count, 0, length=2)
        for transform in (jax.vmap, lambda f: jax.vmap(jax.jit(f))):
            with pytest.raises(JaxLogError, match="replicas=N"):
                transform(lambda n: tracker.scan(count, n, length=2))(jnp.arange(3))
    assert rows(tracker) == {2: {}}


class Dropping(eqx.Module):
    dropout: eqx.nn.Dropout
    calls: int = 0


def test_a_modules_settings_stay_python_values_unless_the_body_changes_them():
    def step(model, key):
        kept = model.dropout(jnp.ones(100), key=key)
        return Dropping(model.dropout, model.calls + 1), {"calls": Log(model.calls), "peak": Log(kept, "max")}

    with JaxLogTracker() as tracker:
        model, _ = tracker.scan(step, Dropping(eqx.nn.Dropout(0.5)), jax.random.split(jax.random.key(0), 3))
    assert (model.calls, type(model.dropout.p)) == (3, float)
    assert rows(tracker) == {3: {"calls": 1, "peak": 2}}


def test_a_carry_that_a_loop_cannot_hold():
    with JaxLogTracker() as tracker:
        with pytest.raises(JaxLogError, match=r"replaces carry\['mode'\], a str"):
            tracker.scan(lambda c, _: ({"mode": "b"}, {"n": Log(1)}), {"mode": "a"}, length=2)
        with pytest.raises(JaxLogError, match="carry of the structure that it was given"):
            tracker.scan(lambda c, _: (Log(1.0, "max"), None), Log(0.0), length=2)


def test_each_device_may_not_run_its_own_loop():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    with JaxLogTracker() as tracker:
        for transform in (jax.pmap, sharded, lambda f: sharded(jax.jit(f))):
            with pytest.raises(JaxLogError, match="under shard_map or pmap"):
                transform(lambda n: tracker.scan(count, n, length=2)[0])(np.arange(2))
    assert rows(tracker) == {}


@pytest.mark.parametrize(("backend", "every"), [("csv", 2), ("csv", 100), ("none", 2)])
def test_under_grad_of_an_outer_loop_each_step_counts_once(backend, every):
    def inner(x):
        return tracker.scan(lambda x, _: (x * 2, {"n": Log(1, "sum")}), x, length=3)[0]

    def outer(x):
        return jax.lax.scan(lambda x, _: (inner(x), None), x, length=3)[0]

    with JaxLogTracker(backend, every=every) as tracker:
        assert (jax.grad(outer)(1.0), tracker.step) == (512, 9)
    if backend == "csv":
        assert rows(tracker) == {min(n + every, 9): {"n": min(every, 9 - n)} for n in range(0, 9, every)}


@pytest.mark.parametrize(
    "inner",
    [
        lambda tracker, x: x * tracker.scan(count, 0, length=1)[0],
        lambda tracker, x: (tracker.scan(count, x, length=1), x * x)[1],
        lambda tracker, x: (tracker.write({"x": x}, step=x.astype(int)), x * x)[1],
    ],
    ids=["a constant scan", "an unused scan", "a write"],
)
def test_under_grad_of_an_outer_loop_it_runs_each_time_or_there_is_a_warning(inner):
    def outer(x):
        return jax.lax.scan(lambda x, _: (inner(tracker, x), None), x, length=3)[0]

    with warnings.catch_warnings(record=True, action="always") as told, JaxLogTracker(every=1) as tracker:
        jax.grad(outer)(2.0)
    # It depends on JAX's version which of the two it is.
    assert ["once or never" in str(each.message) for each in told] == [True] * (len(rows(tracker)) != 3)


@pytest.mark.parametrize("backend", ["csv", "none"])
def test_a_loop_that_is_compiled_already_gets_a_warning_in_a_phase_of_its_own_thread(backend):
    def evaluate(run):
        with tracker.phase("eval"):
            run()

    with JaxLogTracker(backend) as tracker, ThreadPoolExecutor(1) as other:
        loop = jax.jit(lambda: tracker.scan(count, 0, length=2))
        loop()
        evaluate(lambda: None)
        with pytest.warns(JaxLogWarning, match="ran in the phase 'eval'"):
            evaluate(loop)
        phase = tracker.phase("eval")
        other.submit(phase.__enter__).result()
        jax.block_until_ready(loop())
        other.submit(phase.__exit__, None, None, None).result()


def test_a_loop_that_jax_debug_nans_runs_again_gets_a_warning():
    def train():
        with JaxLogTracker() as tracker, jax.debug_nans(True), pytest.raises(FloatingPointError):
            tracker.scan(lambda x, _: (jnp.log(x), Log(1)), -1.0, length=2)

    with pytest.warns(JaxLogWarning, match="jax_debug_nans runs tracker.scan again"):
        train()


def test_an_unused_output_stays_out_of_the_gradient():
    def total(w):
        return tracker.scan(lambda w, _: (record("w", w) + 1, jnp.linalg.norm(w)), w, length=3)[0].sum()

    with JaxLogTracker() as tracker:
        assert jax.grad(total)(jnp.zeros(3)).tolist() == [1, 1, 1]


def test_a_ctrl_c_in_the_callback_is_a_keyboard_interrupt():
    script = """
        import signal
        from jaxlog_tracking import JaxLogTracker, Log
        from jaxlog_tracking.tracker.steps import Steps
        Steps.add_fetched = lambda *_: signal.raise_signal(signal.SIGINT)
        try:
            JaxLogTracker().scan(lambda c, _: (c, Log(1)), 0, length=2)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_script(script).stdout == "interrupted\n"


def test_disable_jit_loses_nothing():
    with JaxLogTracker() as tracker, jax.disable_jit():
        with pytest.warns(JaxLogWarning, match="even under jax.disable_jit"):
            tracker.scan(count, 0, length=2)
        with pytest.warns(JaxLogWarning, match="even under jax.disable_jit"):
            tracker.jit(count)(2, None)
        tracker.log(count(jnp.int32(3), None)[1])
    assert rows(tracker) == {4: {"n/min": 1, "n/max": 4}}


@pytest.mark.parametrize("length", [60, 53])
def test_a_step_has_no_branch_and_no_callback_whatever_the_length(length):
    def innermost(jaxpr):
        inner = [each for eqn in jaxpr.eqns for each in jax.extend.core.jaxprs_in_params(eqn.params)]
        scans = [
            eqn
            for eqn in jaxpr.eqns
            if eqn.primitive.name == "scan" and "scan[" not in str(eqn.params["jaxpr"])
        ]
        return [str(eqn.params["jaxpr"]) for eqn in scans] + [
            body for each in inner for body in innermost(each)
        ]

    with JaxLogTracker(every=20) as tracker:
        loop = jax.jit(
            lambda xs: tracker.scan(lambda total, x: (total + record("x", x, "sum"), x * 2), 0, xs)
        )
        bodies = innermost(loop.trace(np.arange(length)).jaxpr.jaxpr)
        total, ys = loop(np.arange(length))
    assert len(bodies) == (1 if length == 60 else 2)
    assert not [body for body in bodies if "cond" in body or "callback" in body]
    assert (total, ys.tolist()) == (sum(range(length)), list(range(0, 2 * length, 2)))
    assert rows(tracker) == {
        min(end, length): {"x": sum(range(end - 20, min(end, length)))} for end in (20, 40, 60)
    }
