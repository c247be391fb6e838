"""Faults planted in a 12-layer transformer of each library. `diagnose` has to name the step and the layer.

The faults are inputs of the training step, so each model is compiled once for all of them, and their runs are the
replicas of one tracker. Only `probe` and `watch_optimizer` look into the model.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from integrations.transformers import LENGTH, LIBRARIES, VOCABULARY, transformer
from jaxlog_tracking import JaxLogTracker, collect, pack_logs, probe, record, watch_optimizer
from jaxlog_tracking.health.diagnosis import diagnose
from jaxlog_tracking.runs.reader import load_replicas
from tests.peers import needs_nnx

LAYER, STEP, STEPS, WINDOW = 7, 43, 65, 5
# A spike is hard to tell while the loss falls fast, so the run starts from a model that has had some training.
EARLIER_STEPS = 30
# Each further module would add to the time that compiling takes.
MODULES = ("*/mlp", "*/down")


class Fault(NamedTuple):
    """What is done to the MLP of one layer, as factors for its output and its gradient, and to the batch."""

    forward: float = 1.0
    backward: float = 1.0
    in_float16: bool = False
    noise: float = 0.1


# Each is given the number of steps since `STEP`.
FAULTS = {
    "none": lambda steps: Fault(),
    "forward NaN": lambda steps: Fault() if steps else Fault(forward=np.nan),
    "backward NaN": lambda steps: Fault() if steps else Fault(backward=np.nan),
    "bad batch": lambda steps: Fault() if steps else Fault(noise=1),
    "runaway": lambda steps: Fault(forward=2.0 ** (steps + 1)),
    "dead": lambda steps: Fault(forward=0),
    "underflow": lambda steps: Fault(backward=2.0**-14, in_float16=True),
}


@jax.custom_vjp
def with_gradient(x, factor, in_float16):
    return x


def changed_gradient(saved, gradient):
    factor, in_float16 = saved
    gradient *= factor
    return jnp.where(in_float16, gradient.astype(jnp.float16).astype(gradient.dtype), gradient), None, None


with_gradient.defvjp(lambda x, *saved: (x, saved), changed_gradient)


def tamper(x, layer, fault):
    forward, backward, in_float16, _ = jnp.where(layer == LAYER, fault, np.float32(Fault()))
    return with_gradient(x, backward, in_float16 > 0) * forward


def tokens(step, noise):
    """Sequences that count upwards, but for a share of random tokens."""
    rng = np.random.default_rng(EARLIER_STEPS + step)
    counting = (rng.integers(VOCABULARY, size=(8, 1)) + np.arange(LENGTH + 1)) % VOCABULARY
    return np.where(
        rng.random(counting.shape) < noise, rng.integers(VOCABULARY, size=counting.shape), counting
    )


def train_and_diagnose(library, stack, folder):
    """The name of the faulty layer, and the diagnosis of each fault's run."""
    model = transformer(library, scanned=stack == "scanned", tamper=tamper)
    if stack == "scanned":
        tx = watch_optimizer(optax.flatten(optax.adam(1e-2)), split={"blocks/*": 0})
    else:
        # The 150 arrays of an unrolled model are watched as one, which takes less compiling.
        tx = optax.flatten(watch_optimizer(optax.adam(1e-2)))

    def update(params, state, batch, fault):
        probed = functools.partial(probe, stats=("rms", "log_histogram"), modules=MODULES)
        loss, grads = jax.value_and_grad(model.loss)(params, batch, probed, fault)
        record("loss", loss)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def train_step(carry, batch, fault):
        (params, state), logs = collect(update)(*carry, batch, fault)
        return (params, state), pack_logs({**logs, "opt": state})

    def train(carry, steps, fault_after):
        logs = []
        for step in steps:
            fault = fault_after(step - STEP)
            carry, own = train_step(carry, tokens(step, fault.noise), np.float32(fault))
            logs.append(own)
        return carry, logs

    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(tx.init, model.params))
    start = jax.device_put((model.params, state))
    carry, sound = train(start, range(1 - EARLIER_STEPS, STEP), FAULTS["none"])
    runs = [sound[EARLIER_STEPS:] + train(carry, range(STEP, STEPS + 1), each)[1] for each in FAULTS.values()]
    with JaxLogTracker(dir=folder, every=WINDOW, replicas=len(runs), on_nonfinite="ignore") as tracker:
        for logs in zip(*runs, strict=True):
            tracker.log(jax.tree.map(lambda *words: jax.device_put(np.stack(words)), *logs))
    return model.layer_name.format(LAYER), dict(
        zip(FAULTS, map(diagnose, load_replicas(folder)), strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "stack", ["unrolled", pytest.param("scanned", marks=pytest.mark.slow(every_jax=True))]
)
@pytest.mark.parametrize(
    "library", [pytest.param(name, marks=[needs_nnx] * (name == "nnx")) for name in LIBRARIES]
)
def test_diagnose_names_the_step_and_the_layer(library, stack, tmp_path):
    """One test for all faults, since each test process would compile the model anew."""
    layer, by_fault = train_and_diagnose(library, stack, tmp_path)
    assert by_fault.pop("none").findings == ()
    # One bad batch does no lasting harm, so it is only a remark.
    bad_batch = by_fault.pop("bad batch")
    first = {fault: diagnosis.findings[0] for fault, diagnosis in by_fault.items()}
    first["bad batch"] = (bad_batch.findings + bad_batch.remarks)[0]
    assert {fault: (each.cause, each.kind, each.layer) for fault, each in first.items()} == {
        "forward NaN": ("nonfinite", "nonfinite", layer),
        "backward NaN": ("nonfinite", "nonfinite", layer),
        "bad batch": ("data", "spike", None),
        "runaway": ("unknown", "growth", layer),
        "dead": ("no_gradient", "dead", layer),
        "underflow": ("precision", "underflow", layer),
    }
    assert f"forward pass of '{layer}'" in first["forward NaN"].text
    assert f"backward pass of '{layer}'" in first["backward NaN"].text
    for fault, finding in first.items():
        # An incident tells the very step. Rows tell it to within two windows.
        slack = 0 if finding.kind in ("nonfinite", "spike") else 2 * WINDOW - 1
        assert finding.first_step <= STEP <= finding.step <= finding.first_step + slack, (fault, finding.text)
