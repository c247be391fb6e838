"""One Equinox training run, read back from all three backends and compared with a NumPy reference."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from integrations.tensorboard_readers import scalars
from integrations.wandb_server import connected
from jaxlog_tracking import JaxLogTracker, Log

STEPS, EVERY, BATCH, RATE = 47, 10, 32, 0.5
OPTIMIZER = optax.sgd(RATE)


class TrainState(eqx.Module):
    model: eqx.nn.Linear
    opt_state: optax.OptState
    stats: dict


def cross_entropy(model, x, y):
    logits = jax.vmap(model)(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits


@eqx.filter_jit
def train_step(state, x, y):
    (loss, logits), grads = eqx.filter_value_and_grad(cross_entropy, has_aux=True)(state.model, x, y)
    updates, opt_state = OPTIMIZER.update(grads, state.opt_state)
    stats = {
        "loss": Log(loss, ("mean", "max")),
        "threes": Log(y == 3, "sum"),
        "logit_of_3": Log(logits[:, 3], "rms", weight=y == 3),
    }
    return TrainState(eqx.apply_updates(state.model, updates), opt_state, stats)


def reference(weight, bias, batches, x_eval, y_eval):
    """Softmax regression by hand, in float64: `{key: [(step, value)]}`."""

    def forward(x, y):
        logits = x @ weight.T + bias
        probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        return logits, probabilities, -np.log(probabilities[np.arange(len(y)), y]).mean()

    expected, losses, of_threes = {}, [], []
    for step, (x, y) in enumerate(batches, 1):
        logits, probabilities, loss = forward(x, y)
        losses.append(loss)
        of_threes.extend(logits[y == 3, 3])
        error = (probabilities - np.eye(10)[y]) / len(y)
        weight, bias = weight - RATE * error.T @ x, bias - RATE * error.sum(0)
        if step % EVERY == 0 or step == STEPS:
            row = {"loss/mean": np.mean(losses), "loss/max": max(losses), "threes": len(of_threes)}
            row["logit_of_3"] = np.sqrt(np.mean(np.square(of_threes)))
            for key, value in row.items():
                expected.setdefault(f"stats/{key}", []).append((step, value))
            losses, of_threes = [], []
    return expected | {"eval/loss": [(STEPS, forward(x_eval, y_eval)[2])]}


def test_curves_match_numpy_in_pandas_tensorboard_and_wandb(monkeypatch):
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    batches = [(images[i : i + BATCH], labels[i : i + BATCH]) for i in range(0, STEPS * BATCH, BATCH)]
    x_eval, y_eval = images[-200:], labels[-200:]
    model = eqx.nn.Linear(64, 10, key=jax.random.key(0))
    expected = reference(np.float64(model.weight), np.float64(model.bias), batches, x_eval, y_eval)

    state = TrainState(model, OPTIMIZER.init(model), {})
    with (
        connected(monkeypatch) as server,
        jax.default_matmul_precision("highest"),
        JaxLogTracker(["wandb", "tensorboard"], config={"rate": RATE}, every=EVERY) as tracker,
    ):
        for x, y in batches:
            state = train_step(state, jnp.asarray(x), jnp.asarray(y))
            tracker.log(state)
        with tracker.phase("eval"):
            tracker.log({"loss": cross_entropy(state.model, jnp.asarray(x_eval), jnp.asarray(y_eval))[0]})

    frame = pd.read_csv(tracker.dir / "metrics.csv", index_col="step")
    events = scalars(tracker.dir)
    assert set(frame) - {"wall_time", "time/steps_per_sec"} == set(events) == set(expected)
    for key, points in expected.items():
        for found in (list(frame[key].dropna().items()), events[key], server.run.series(key)):
            assert found == [(step, pytest.approx(value, rel=1e-5)) for step, value in points], key
    assert expected["stats/loss/mean"][-1][1] < expected["stats/loss/mean"][0][1] / 2
    assert (server.run.config["rate"], server.run.exit_code) == (RATE, 0)
