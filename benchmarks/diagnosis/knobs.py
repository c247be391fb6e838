"""All that differs between the runs of a family. Knobs are traced, with a value per step, so it compiles once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# A knob that chooses layers has a value for each of these parts of a model.
FIRST, MIDDLE, HEAD, OTHER = range(4)
_NO_PART, _EACH_PART = (0.0,) * 4, (1.0,) * 4


class Knobs(NamedTuple):
    """The defaults are those of a sound training."""

    step: Any = 0.0  # counts from 0

    # The data
    batch: Any = 0.0  # Equal numbers give equal batches.
    examples: Any = np.inf  # how many of the training set are used
    batch_share: Any = 1.0  # how much of each batch is used
    difficulty: Any = 1.0  # the share of the task that a curriculum has reached
    other_task: Any = 0.0
    heavy_tails: Any = 0.0
    wrong_targets: Any = 0.0  # the share of examples that have one
    input_scale: Any = 1.0

    # The model
    init_scale: Any = _EACH_PART
    output_scale: Any = 1.0
    masks_logits: Any = 0.0
    detached: Any = _NO_PART  # stop_gradient on the weights
    cut: Any = _NO_PART  # stop_gradient on the output
    takes_log: Any = _NO_PART  # of values that can be negative
    takes_root: Any = _NO_PART  # for the distance of a point to itself, where the gradient is infinite

    # Number formats
    float16: Any = 0.0  # for the outputs of layers and their gradients
    gain: Any = _EACH_PART  # on a layer's output, which the next layer takes out again
    loss_scale: Any = 1.0
    adapts_loss_scale: Any = 0.0
    bfloat16_weights: Any = 0.0

    # The optimiser
    learning_rate: Any = 0.0
    epsilon: Any = 1e-8
    weight_decay: Any = 0.0
    clip: Any = 1e30
    update_scale: Any = _EACH_PART
    attention_growth: Any = 0.0  # Each update adds this share of the query and key weights to them.

    # Checkpoints
    saves: Any = 0.0
    restores: Any = _NO_PART  # from the last save, or else from the start
    resets_optimizer: Any = 0.0


def default_knobs(steps):
    """NumPy arrays with the steps on their first axis, for a case to change in place."""
    knobs = Knobs(*(np.full((steps, *np.shape(value)), value, np.float32) for value in Knobs()))
    knobs.step[:] = knobs.batch[:] = np.arange(steps)
    return knobs


def sound_knobs():
    """The knobs of one step, all at their defaults."""
    return Knobs(*map(jnp.asarray, Knobs()))


def layer_output(x, part, knobs):
    """What a layer returns in the place of `x`, which is `x` itself in a sound training."""
    unit = x[..., 0]
    log = jnp.log(jnp.where(knobs.takes_log[part], unit - 1, 1))
    root = jnp.sqrt(jnp.where(knobs.takes_root[part], (unit - jax.lax.stop_gradient(unit)) ** 2, 1))
    x = x.at[..., 0].add((log + knobs.takes_root[part] * root).astype(x.dtype))
    x = x * knobs.gain[part].astype(x.dtype)
    return jnp.where(knobs.float16, x.astype(jnp.float16).astype(x.dtype), x)


def layer_input(x, part, knobs):
    """What the next layer makes of the output of `part`."""
    return jnp.where(knobs.cut[part], jax.lax.stop_gradient(x), x) / knobs.gain[part].astype(x.dtype)


def logits_of(x, valid, knobs):
    """The model's output. Classes that are not `valid` never occur, and may be masked."""
    return jnp.where((knobs.masks_logits > 0) & ~valid, -jnp.inf, x.astype(jnp.float32) * knobs.output_scale)
