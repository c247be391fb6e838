"""Steps to log from. Each gives `(state, {key: value})`, and has the same values in every round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax

from benchmarks import transformer


@dataclass(frozen=True)
class Workload:
    init: Any
    step: Callable[[Any], tuple[Any, dict[str, Any]]]
    keys: list[str]


def _names(count):
    return [f"k{index:05}" for index in range(count)]


def tiny(count, arrays=False):
    """A step of a few microseconds, with a scalar or an array of 32 for each key."""
    keys = _names(count)

    def step(x):
        x = jnp.cos(x) + 0.5
        sources = [x] if arrays else list(x)
        return x, {key: sources[i % len(sources)] * (1.0 + i) for i, key in enumerate(keys)}

    return Workload(jnp.linspace(0, 1, 32), step, keys)


def language_model(count):
    """Adam on a small transformer. The values come from its token losses."""
    keys = _names(count)
    init, train = transformer.training(optax.adam(1e-3), width=64, depth=2, batch=8, length=32)

    def step(state):
        state, losses = train(state)
        sources = list(losses.mean(0))
        return state, {key: sources[i % len(sources)] * (1.0 + i) for i, key in enumerate(keys)}

    return Workload(init, step, keys)
