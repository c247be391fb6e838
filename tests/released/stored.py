"""What users store: train states and run folders.

`python -m tests.released.stored FOLDER` writes them with the installed package, for a FOLDER named `version_1` or
`version_2`. The second has only what that format added. Never write them again: every later release has to open them.
"""

import contextlib
import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlog_tracking as jl
from jaxlog_tracking import stateful

REDUCERS = ("mean", "sum", "min", "max", "std", "rms", "last", "rate", "histogram")
X = np.float32([[1, -2, 4], [8, 0.5, 3]])
PARAMS = {"w": np.float32([6, 8]), "b": np.float32([1])}
GRADS = {"w": np.float32([3, 4]), "b": np.float32([0])}


def optimizer():
    sgd = optax.inject_hyperparams(optax.sgd)(learning_rate=0.5)
    return jl.watch_optimizer(sgd, stats=("norm", "max_abs", "histogram"))


def train_state(scale=1):
    """Each kind of node that a checkpoint may hold. Another `scale` gives other numbers in the same structure."""

    def forward(x):
        jl.record("once", x, REDUCERS)
        jl.record("ints", x.astype(int), ("sum", "max", "last"), split=0)
        jax.lax.scan(lambda _, row: (None, jl.record("looped", row, REDUCERS, weight=row > 0)), None, x)

    tx, x = optimizer(), jnp.asarray(X * scale)
    grads = jax.tree.map(lambda g: g * scale, GRADS)
    return {
        "plain": jl.Log(x, ("mean", "max"), weight=x > 0, split=0),
        "collected": jax.jit(jl.collect(forward))(x)[1],
        "watched": jl.watch({"x": x}, ("rms", "histogram")),
        "opt": tx.update(grads, tx.init(PARAMS), PARAMS)[1],
    }


def state_of_version_2(scale=1):
    def forward(layer, x):
        return jl.record("x", jl.probe(layer, "mean")(x), ("median", "log_histogram", "total"))

    tx = jl.watch_optimizer(optax.sgd(0.5), stats=("norm", "log_histogram"), split={"w": 0})
    logs = jax.jit(jl.collect(forward))(eqx.nn.Identity(), X * scale)[1]
    return {
        "collected": logs,
        "packed": jax.jit(jl.pack_logs)(logs),
        "opt": tx.update(jax.tree.map(lambda g: g * scale, GRADS), tx.init(PARAMS), PARAMS)[1],
    }


def write_version_2(folder):
    state = jax.device_get(state_of_version_2())
    (folder / "state.pickle").write_bytes(pickle.dumps(state))
    eqx.tree_serialise_leaves(folder / "state.eqx", state)
    with jl.JaxLogTracker(dir=folder / "broken", every=2, on_nonfinite="ignore", exclude="time/*") as tracker:
        for loss in (2.0, 1.0, np.inf, np.nan):
            tracker.log({"loss": loss, "size": 3})


def other_objects():
    """What only pickle can store."""
    cells = stateful.StateDictManager(w=stateful.ParamState(2.0), v=stateful.ShortTermState({"a": 1}))
    return {
        "cells": cells,
        "rate": stateful.LogState(4.0, "max", weight=2.0),
        "row": jl.Row(5, 1.5, media()),
        "error": jl.NonFiniteError("bad", "loss", 3),
    }


def media():
    picture = jl.Image(np.uint8([[0, 255], [128, 7]]))
    return {"picture": picture, "note": jl.Text("größe"), "spread": jl.Histogram([0, 2], [3], nonfinite=1)}


class Sink(jl.Backend):
    """A backend without a short name, which `run.json` knows by its module and class."""

    def start(self, run):
        Sink.run, Sink.rows = run, []
        run.save_ids({"id": "first"})

    def write(self, row):
        Sink.rows.append(row)


def write_states(folder):
    import orbax.checkpoint as ocp

    state = jax.device_get(train_state())
    (folder / "state.pickle").write_bytes(pickle.dumps(state))
    (folder / "objects.pickle").write_bytes(pickle.dumps(other_objects()))
    eqx.tree_serialise_leaves(folder / "state.eqx", state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", state)


def write_runs(folder):
    options = {"every": 2, "resume": True, "exclude": "time/*"}
    for start, lr in ((0, 0.1), (2, 0.2)):
        backends = ["tensorboard", "tests.released.stored:Sink"]
        with jl.JaxLogTracker(
            backends, dir=folder / "resumed", start_step=start, config={"lr": lr}, **options
        ) as t:
            for step in range(start + 1, start + 5):
                t.log({"loss": jl.Log(lr * step), "tokens": jl.Log(2**53 + 1, "last")})
            t.write(media())
    with jl.JaxLogTracker(
        dir=folder / "replicas", replicas=2, config=[{"seed": 5}, {"seed": 6}], **options
    ) as t:
        for step in range(1, 5):
            t.log({"x": np.float32([step, -step])}, step=100 * step)


def pickle_runs(folder):
    """Their paths are relative to the folder."""
    with contextlib.chdir(folder):
        runs = [jl.read_run("resumed"), jl.read_run("resumed/backup/rewind-1-after-2.csv")]
    (folder / "runs.pickle").write_bytes(pickle.dumps(runs))


if __name__ == "__main__":
    from tests.released import stored

    target = Path(sys.argv[1]).resolve()
    target.mkdir()
    if target.name == "version_2":
        stored.write_version_2(target)
    else:
        stored.write_states(target)
        stored.write_runs(target)
        stored.pickle_runs(target)
