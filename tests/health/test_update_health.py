"""The keys of `watch_optimizer(health=True)`, against NumPy and the settings that the optimiser was given."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlog_tracking import named_logs, watch_optimizer

STEPS = 5


def after_some_updates(tx, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = {"w": (24, 20), "conv": (8, 4, 3, 3), "b": (20,)}

    def draw(scale):
        return {key: jnp.asarray(scale * rng.normal(size=shape), dtype) for key, shape in shapes.items()}

    tx, params = watch_optimizer(tx, health=True), draw(0.1)
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(STEPS):
        grads = draw(0.01)
        updates, state = update(grads, state, params)
    flat = [
        np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(t)])
        for t in (updates, grads, params)
    ]
    return {key.removeprefix("updates/"): float(x) for key, x in named_logs(state).items()}, *flat


@pytest.mark.parametrize(
    ("eps", "decay", "dtype"), [(1e-8, 30, np.float32), (100, 0.1, np.float32), (1e-8, 0.1, jnp.bfloat16)]
)
def test_adams_settings_are_recovered(eps, decay, dtype):
    logs, updates, grads, params = after_some_updates(optax.adamw(1e-3, eps=eps, weight_decay=decay), dtype)
    for key, other in (("cosine_to_grads", grads), ("cosine_to_params", params)):
        expected = updates @ other / np.linalg.norm(updates) / np.linalg.norm(other)
        assert logs[key] == pytest.approx(expected, abs=1e-4)
    assert logs["global_rms"] == pytest.approx(np.sqrt(np.mean(updates**2)), rel=1e-4)
    assert logs["count"] == STEPS
    assert logs["adam_epsilon_share"] == pytest.approx(float(eps > 1), abs=0.02)
    assert logs["adam_decay"] == pytest.approx(1e-3 * decay, rel=0.1)
    if eps < 1:
        correction = np.sqrt(1 - 0.999**STEPS) / (1 - 0.9**STEPS)
        assert logs["adam_step_size"] == pytest.approx(1e-3 * correction, rel=0.02)


def test_updates_that_climb_have_a_positive_cosine_and_a_count_without_a_counter():
    logs, *_ = after_some_updates(optax.scale(0.1))
    assert logs["cosine_to_grads"] == pytest.approx(1)
    assert logs["count"] == STEPS
