import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogError, JaxLogTracker, JaxLogWarning, Log, record
from tests.stateful.test_tracker import Network, assert_rows_of_four_steps
from tests.tracker.helpers import compilations, rows, slowly


class Layer(eqx.Module):
    w: jax.Array
    activation: object
    repeats: int

    def __call__(self, x):
        for _ in range(self.repeats):
            x = self.activation(self.w * x)
        return record("act", x, "max", at=self)


def test_records_and_returned_logs_in_one_program():
    tracker, traces = JaxLogTracker(every=2), []

    @tracker.jit
    def step(state, x, *, mode, scale):
        traces.append(mode)
        y = state["layers"][0](x) * scale
        return state, {"loss": Log(y.sum()), "lr": Log(0.1), "mode": mode}

    state = {"layers": [Layer(jnp.full(2, 2.0), jax.nn.relu, 2)]}
    batches = [np.ones(2, np.float32), jnp.full(2, 2.0, "float32"), np.full(2, 3, np.float32)]
    with compilations() as compiled:
        for scale, x in enumerate(batches):
            state, metrics = step(state, x, mode="train", scale=float(scale))
    assert (len(compiled), traces, step.__name__) == (1, ["train"], "step")
    assert (state["layers"][0].activation, state["layers"][0].repeats) == (jax.nn.relu, 2)
    assert (metrics["mode"], float(metrics["loss"].data)) == ("train", 48)
    assert rows(tracker) == {
        2: {"layers/0/act": 8, "loss": 8, "lr": 0.1},
        3: {"layers/0/act": 12, "loss": 48, "lr": 0.1},
    }


def test_no_host_callback_and_no_waiting():
    with JaxLogTracker(every=1) as tracker:
        step = tracker.jit(lambda x, n: record("x", slowly(x, n)))
        assert "callback" not in step.lower(1.0, 1).as_text()
        step(1.0, 1)
        assert not step(1.0, 100_000_000).is_ready()


def test_static_values_select_the_program():
    with JaxLogTracker(every=1) as tracker:
        step = tracker.jit(
            lambda x, flag, n=1: record("x", x * len(range(n)) if flag else -x), static_argnames="n"
        )
        results = [step(1.0, True), step(1.0, False), step(1.0, True, 3), step(1.0, True, n=4)]
    assert results == [row["x"] for row in rows(tracker).values()] == [1, -1, 3, 4]


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnames": "state"}])
def test_donation(options):
    with JaxLogTracker() as tracker:

        @tracker.jit(**options)
        def step(x, state):
            return {"name": state["name"], "w": record("w", state["w"]) + x}

        x, old = jnp.ones(4), {"name": "a", "w": jnp.ones(4)}
        step(x, state=step(x, old))
    assert (old["w"].is_deleted(), x.is_deleted()) == (True, False)
    assert rows(tracker) == {2: {"w": 1.5}}


def test_it_mixes_with_log_write_phase_and_flush_without_compiling_again():
    tracker = JaxLogTracker(every=3)
    critic = tracker.jit(lambda x: record("critic", x, "sum"), advance=False)
    step = tracker.jit(lambda x: record("x", x))
    critic(1.0), step(1.0)
    with compilations() as compiled:
        tracker.flush()
        critic(2.0), critic(3.0), step(2.0)
        for name in ("valid", "test"):
            with tracker.phase(name) as phase:
                step(10.0), step(20.0)
        tracker.write({"note": 1})
        tracker.log({"x": 4.0})
    assert not compiled
    assert phase.result == {"x": 15}
    assert rows(tracker) == {
        1: {"critic": 1, "x": 1},
        2: {"valid/x": 15, "test/x": 15, "note": 1},
        3: {"critic": 5, "x": 3},
    }


def test_none_adds_nothing_to_the_program_and_still_serves_phases():
    def step(x):
        return record("x", jnp.sin(x), "std") * 2

    tracker, x = JaxLogTracker("none"), jnp.ones(3)
    tracked = tracker.jit(step)
    plain = jax.jit(step).lower(x).compile()
    assert tracked.lower(x).compile().cost_analysis() == plain.cost_analysis()
    assert tracked.lower(x).as_text().count("stablehlo.") == jax.jit(step).lower(x).as_text().count(
        "stablehlo."
    )
    tracked(x)
    with tracker.phase("eval") as phase:
        tracked(x)
    assert (tracker.step, phase.result) == (1, {"x": 0})
    tracker.close()


def test_an_excluded_record_costs_nothing_and_raises_nothing():
    def step(x):
        record("debug/sines", jnp.sin(x))
        record("debug/complex", x * 1j)
        return record("x", x)

    with JaxLogTracker(exclude="debug/*") as tracker:
        assert "sine" not in tracker.jit(step).lower(jnp.ones(3)).compile().as_text()
        tracker.jit(step)(jnp.ones(3))
    assert rows(tracker) == {1: {"x": 1}}


@pytest.mark.parametrize(
    "step",
    [
        lambda n: record("env_steps", n, "max"),
        lambda n: {"env_steps": n, "x": Log(1.0)},
        lambda n: jax.lax.scan(lambda c, i: (c, record("env_steps", n - i, "max")), 0, jnp.arange(3)),
    ],
    ids=["record", "result", "loop"],
)
def test_step_key(step):
    with JaxLogTracker(step_key="env_steps") as tracker:
        tracker.jit(step)(2**30 + 1)
    assert list(rows(tracker)) == [2**30 + 1]


def test_mistakes():
    with JaxLogTracker() as tracker:
        with pytest.warns(JaxLogWarning, match="found nothing to log in sin"):
            tracker.jit(jnp.sin)(1.0)
        step = tracker.jit(lambda x: record("x", x))
        with pytest.raises(JaxLogError, match="under a JAX transformation"):
            jax.vmap(step)(jnp.ones(2))
        with pytest.raises(TypeError, match="donate"):
            tracker.jit(jnp.sin, donate=0)
        step(1.0)
        x = jnp.ones(2)
        with pytest.raises(JaxLogError, match="was logged with reduce='mean'"):
            tracker.jit(lambda x: record("x", x, "max") + 1, donate_argnums=0)(x)
        assert not x.is_deleted()
        with pytest.raises(JaxLogError, match="both give the key 'x'"):
            tracker.jit(lambda x: {"x": Log(record("x", x))})(x)
    assert rows(tracker) == {2: {"x": 1}}


def test_methods_and_partials():
    with JaxLogTracker() as tracker:

        class Trainer:
            factor = 2

            @tracker.jit
            def step(self, x):
                return record("x", x * self.factor)

        assert Trainer().step(1.0) == 2
        assert tracker.jit(functools.partial(record, "x"))(4.0) == 4
    assert rows(tracker) == {2: {"x": 3}}


def test_a_mutating_method_logs_its_cells(tmp_path):
    net = Network()
    with compilations() as compiled, JaxLogTracker(dir=tmp_path / "run", every=2) as tracker:
        step = tracker.jit(net.step)
        for _ in range(4):
            step(np.array([1, 10], np.float32))
    assert len(compiled) == 1
    assert net.pop.v.value.tolist() == [4, 40]
    assert_rows_of_four_steps(tmp_path / "run")


def test_an_argument_in_host_memory():
    offloaded = jax.device_put(jnp.ones(2), jnp.ones(2).sharding.with_memory_kind("pinned_host"))
    with JaxLogTracker() as tracker:
        tracker.jit(lambda _, x: Log(x))(offloaded, jnp.float32(2))
    assert rows(tracker) == {1: {"value": 2}}


def test_a_leaked_tracer_gets_the_error_of_jax():
    leaked = []
    jax.jit(leaked.append)(1.0)
    with JaxLogTracker() as tracker:
        step = tracker.jit(lambda x: Log(x + 1))
        step(1.0)
        with pytest.raises(jax.errors.UnexpectedTracerError):
            step(leaked[0])
