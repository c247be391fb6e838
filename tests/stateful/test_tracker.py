import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxlog_tracking import JaxLogTracker, read_run, stateful
from jaxlog_tracking.stateful import LogState, ParamState, State, states


class Population:
    def __init__(self):
        self.v = State(jnp.zeros(2))
        self.rate = LogState(None, ("mean", "max"), weight=jnp.array([True, False]))
        self.each = LogState(None, "sum", split=0)


class Network:
    def __init__(self):
        self.pop, self.gain, self.name = Population(), ParamState(1.0), State("net")

    def step(self, x):
        self.pop.v.value += self.gain.value * x
        self.pop.rate.value = self.pop.each.value = self.pop.v.value


def assert_rows_of_four_steps(folder):
    run = read_run(folder)
    rows = {key: run.series(key)[1].tolist() for key in run.keys if not key.startswith("time/")}
    assert rows == {
        "pop/rate/mean": [1.5, 3.5],
        "pop/rate/max": [2, 4],
        "pop/each/0": [3, 7],
        "pop/each/1": [30, 70],
    }


def test_log_cells_are_logged_by_path_and_others_are_silent(tmp_path):
    net = Network()
    step = stateful.jit(net.step)
    with JaxLogTracker(dir=tmp_path / "run", every=2) as tracker:
        for _ in range(4):
            step(jnp.array([1.0, 10.0]))
            tracker.log(states(net))
    assert_rows_of_four_steps(tmp_path / "run")


def test_the_spiking_network_reaches_its_target_rate(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "spiking_network.py"))
    example["main"](["--size", "100", "--rounds", "10", "--target", "40", "--dir", str(tmp_path / "run")])
    run = read_run(tmp_path / "run")
    steps, rates = run.series("excitatory/rate")
    assert steps.tolist() == list(range(100, 1001, 100))
    assert rates[0] < 33
    np.testing.assert_allclose(rates[-3:].mean(), 40, rtol=0.1)
    assert run.series("inhibitory/rate")[1][-1] > 0
