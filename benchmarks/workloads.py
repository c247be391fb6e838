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


def multiples(keys, sources):
    return {key: sources[i % len(sources)] * (1.0 + i) for i, key in enumerate(keys)}


def products(keys, sources):
    """Values that share one kernel, as XLA does not copy an expensive operation into its users.

    `multiples` makes a kernel per key, and XLA overflows its stack on a step that returns 10,000 of them.
    """
    factors = [jnp.log1p(value) for value in multiples(range(101 + len(keys) // 100), sources).values()]
    return {key: factors[i % 100] * factors[100 + i // 100] for i, key in enumerate(keys)}


def tiny(count, arrays=False, values=multiples):
    """A step of a few microseconds, with a scalar or an array of 32 for each key."""
    keys = _names(count)

    def step(x):
        x = jnp.cos(x) + 0.5
        return x, values(keys, [x] if arrays else list(x))

    return Workload(jnp.linspace(0, 1, 32), step, keys)


def language_model(count, values=multiples):
    """Adam on a small transformer. The values come from its token losses."""
    keys = _names(count)
    init, train = transformer.training(optax.adam(1e-3), width=64, depth=2, batch=8, length=32)

    def step(state):
        state, losses = train(state)
        return state, values(keys, list(losses.mean(0)))

    return Workload(init, step, keys)
