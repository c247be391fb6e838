"""The keys of `watch_optimizer(health=True)`, against NumPy and the settings that the optimiser was given."""

import functools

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


def drawn(seed, shapes, dtype=np.float32):
    rng = np.random.default_rng(seed)

    def draw(shape):
        real = rng.normal(size=shape) + 0.5
        return jnp.asarray(real + 1j * rng.normal(size=shape) if dtype == np.complex64 else real, dtype)

    return {key: draw(shape) for key, shape in shapes.items()}


def cosine(ours, others):
    """The norms are of the whole trees, and the product is over the arrays that both have."""
    ours, others = jax.tree.map(lambda x: np.asarray(x).astype(complex), (ours, others))
    norms = [np.sqrt(sum(np.vdot(x, x).real for x in tree.values())) for tree in (ours, others)]
    return sum(np.vdot(ours[key], others[key]).real for key in ours.keys() & others.keys()) / np.prod(norms)


SHAPES = {
    "a": (3, 20),
    "b": (3, 20),
    "c": (3, 20),
    "d": (20, 3),
    "e": (7,),
    "f": (7,),
    "g": (),
    "h": (3, 2**14),
}


@pytest.mark.parametrize(
    ("dtypes", "split", "without"),
    [
        ((np.float32,) * 3, None, ""),
        ((np.float32,) * 3, {"[abh]": 0, "[cd]": 1}, ""),
        ((np.float32,) * 3, {"[abc]": 1}, "b"),
        ((np.float32,) * 3, None, "ae"),
        ((jnp.bfloat16, np.float32, jnp.bfloat16), None, ""),
        ((np.complex64,) * 3, 0, ""),
    ],
)
@pytest.mark.parametrize("large", [1, 1e-4])
def test_the_cosines_pair_each_element_with_its_own(dtypes, split, without, large):
    grads, updates, params = (drawn(seed, SHAPES, dtype) for seed, dtype in enumerate(dtypes))
    for tree in (grads, updates, params):
        tree["h"] *= large
    given = optax.GradientTransformation(lambda _: (), lambda *_: (updates, ()))
    tx = watch_optimizer(given, health=True, split=split)
    passed = {key: x for key, x in params.items() if key not in without}
    logs = named_logs(jax.jit(tx.update)(grads, tx.init(params), passed)[1])
    assert logs["updates/cosine_to_grads"] == pytest.approx(cosine(updates, grads), abs=1e-6)
    assert logs["updates/cosine_to_params"] == pytest.approx(cosine(updates, passed), abs=1e-6)


def test_health_works_under_vmap_and_the_gradient_of_an_update():
    shapes = {"a": (2, 16, 16), "b": (2, 16, 16), "c": (2, 5)}
    grads, params = drawn(0, shapes), drawn(1, shapes)

    def step(tx, grads, params):
        def size(grads):
            updates, state = tx.update(grads, tx.init(params), params)
            return optax.tree.norm(updates), (updates, state)

        return jax.grad(size, has_aux=True)(grads)

    plain = optax.adamw(0.1, eps=1.0)
    (found, (updates, state)), (expected, _) = (
        jax.jit(jax.vmap(functools.partial(step, tx)))(grads, params)
        for tx in (watch_optimizer(plain, health=True), plain)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-8), found, expected)
    own_state, own_updates, own_params = jax.tree.map(lambda x: x[1], (state, updates, params))
    found = named_logs(own_state)["updates/cosine_to_params"]
    assert found == pytest.approx(cosine(own_updates, own_params), abs=1e-6)
