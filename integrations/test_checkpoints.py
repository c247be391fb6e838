"""A run that crashes after a checkpoint, and resumes from it, equals one that never stopped."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

from jaxlog_tracking import JaxLogTracker, Log, collect, read_run, record, watch_optimizer
from tests.tracker.helpers import table

TX = watch_optimizer(optax.inject_hyperparams(optax.sgd)(lambda count: 0.1 / (1 + count), 0.5), every=3)


class TrainState(eqx.Module):
    step: jax.Array
    params: dict
    opt_state: optax.OptState
    errors: Log
    records: dict


@jax.jit
def train_step(state):
    def loss(params):
        return (record("spread", params["w"] - 3, "std") ** 2).sum()

    grads, records = collect(jax.grad(loss))(state.params)
    updates, opt_state = TX.update(grads, state.opt_state, state.params)
    errors = Log(state.params["w"] - 3, ("histogram", "min"), weight=jnp.array([True, False, True]))
    return TrainState(state.step + 1, optax.apply_updates(state.params, updates), opt_state, errors, records)


def fresh():
    params = {"w": jnp.arange(3.0)}
    state = TrainState(jnp.array(0, jnp.int32), params, TX.init(params), None, None)
    shapes = jax.eval_shape(train_step, state)
    errors, records = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (shapes.errors, shapes.records))
    return TrainState(state.step, params, state.opt_state, errors, records)


def train(state, until, folder, **options):
    states = {}
    with JaxLogTracker(dir=folder, every=2, **options) as tracker:
        while tracker.step < until:
            state = train_step(state)
            tracker.log(state)
            states[tracker.step] = state
    return states


def through_orbax(state, path):
    with ocp.CheckpointManager(path) as manager:
        manager.save(int(state.step), args=ocp.args.StandardSave(state))
    with ocp.CheckpointManager(path) as manager:
        return manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(fresh()))


def through_equinox(state, path):
    eqx.tree_serialise_leaves(path, state)
    return eqx.tree_deserialise_leaves(path, fresh())


@pytest.mark.parametrize("restored", [through_orbax, through_equinox])
def test_a_run_resumes_at_its_checkpoint(restored, tmp_path):
    train(fresh(), 12, "whole")
    saved = train(fresh(), 7, "resumed")[4]
    state = restored(saved, tmp_path / "checkpoint")
    assert eqx.tree_equal(state, saved)

    train(state, 12, "resumed", resume=True, start_step=state.step)
    found = table("resumed")
    assert found == table("whole")
    assert [step for step in found if "opt_state/learning_rate" in found[step]] == [4, 6, 10, 12]
    assert {"spread", "errors/min"} < {key.removeprefix("records/") for key in found[12]}
    histograms = read_run("resumed").histograms("errors/histogram")
    assert histograms == read_run("whole").histograms("errors/histogram")
    assert len(histograms) == 6
