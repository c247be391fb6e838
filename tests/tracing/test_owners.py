"""Keys from `at=`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from jaxlog_tracking import JaxLogError, JaxLogWarning, collect, record, record_grad, scope
from tests.tracing.helpers import totals, values
from tests.tracing.nestings import TRANSFORMS, X


class Scale(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        return record_grad("g", x, at=self) * record("w", self.w, at=self)


class Block(eqx.Module):
    attn: Scale
    mlp: Scale
    bias: jax.Array

    def __call__(self, x):
        record("bias", self.bias, at=self)
        return self.mlp(self.attn(x)) + self.bias


def block(number):
    number = jnp.asarray(number, jnp.float32)
    return Block(Scale(number), Scale(number + 0.5), -number)


def expected(prefix, number):
    return {f"{prefix}attn/w": number, f"{prefix}mlp/w": number + 0.5, f"{prefix}bias": -number}


MODEL = {"layers": [block(1), block(2)]}
KEYS = expected("layers/0/", 1) | expected("layers/1/", 2)


def forward(model, x=1.0):
    for layer in model["layers"]:
        x = layer(x)
    return x


def over_stack(stack, x, call=lambda layer, x: layer(x)):
    return lax.scan(lambda x, layer: (call(layer, x), None), x, stack)[0]


def to_half(model):
    return jax.tree.map(lambda array: array.astype(jnp.bfloat16), model)


def keys(fn, *args):
    return set(jax.eval_shape(collect(fn), *args)[1])


def with_gradients(keys):
    return set(keys) | {key[:-1] + "g" for key in keys if key.endswith("/w")}


def test_the_key_is_the_path_within_the_argument():
    assert values(forward, MODEL) == KEYS
    assert values(lambda text, *, model: forward(model), "first", model=MODEL) == KEYS
    assert values(lambda carry: forward(carry[1]), (1.0, MODEL)) == KEYS
    assert values(lambda module: module(1.0), block(3)) == expected("", 3)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_through_a_transform_that_closes_over_the_model(name):
    def fn(model):
        return TRANSFORMS[name].traced(lambda x: forward(model, x), jnp.asarray(X))

    assert keys(fn, MODEL) - with_gradients(KEYS) == set()
    assert keys(fn, MODEL) >= set(KEYS)


@pytest.mark.parametrize("cast", [to_half, jax.jit(to_half), lax.stop_gradient, lax.optimization_barrier])
def test_under_a_mixed_precision_cast(cast):
    assert values(lambda model: eqx.filter_jit(jax.checkpoint(forward))(cast(model)), MODEL) == KEYS


def test_gradients_have_the_same_paths():
    assert keys(
        jax.grad(lambda model: jax.checkpoint(forward)(to_half(model), model["layers"][0].bias)), MODEL
    ) == with_gradients(KEYS)


def test_a_scan_over_training_steps_and_a_call_after_it():
    optimizer = optax.adamw(0.1)

    def step(state, _):
        grads = jax.grad(forward)(state["model"])
        updates, opt_state = optimizer.update(grads, state["opt"], state["model"])
        return {"model": optax.apply_updates(state["model"], updates), "opt": opt_state}, None

    def train(state):
        state, _ = lax.scan(step, state, length=3)
        return forward(step(state, None)[0]["model"])

    found = totals(train, {"model": MODEL, "opt": optimizer.init(MODEL)})
    assert {key: found[f"model/{key}"][1] for key in KEYS} == dict.fromkeys(KEYS, 5)


def test_a_scan_over_stacked_layers_gives_a_key_per_layer():
    model = {"encoder": block(jnp.array([1, 2])), "decoder": block(jnp.array([3, 4]))}

    def fn(model, xs):
        def run(x):
            x = over_stack(to_half(model["encoder"]), x)
            return over_stack(model["decoder"], x, jax.checkpoint(lambda layer, x: to_half(layer)(x)))

        return lax.map(jax.vmap(run), xs).sum()

    layers = {"encoder/0/": 1, "encoder/1/": 2, "decoder/0/": 3, "decoder/1/": 4}
    want = {
        key: value for prefix, number in layers.items() for key, value in expected(prefix, number).items()
    }
    assert totals(fn, model, jnp.ones((2, 3))) == {key: (value, 6) for key, value in want.items()}
    assert keys(jax.grad(fn, (0, 1)), model, jnp.ones((2, 3))) == with_gradients(want)


def test_the_gradient_of_each_stacked_layer():
    found = values(jax.grad(over_stack, (0, 1)), Scale(jnp.array([2.0, 3.0])), jnp.float32(1))
    assert found == {"0/w": 2, "1/w": 3, "0/g": 6, "1/g": 3}


def test_stacks_of_stacks_with_a_split():
    class Heads(eqx.Module):
        w: jax.Array

        def __call__(self, x):
            return x + record("w", self.w, split=0, at=self).sum()

    model = {"groups": Heads(jnp.arange(12.0).reshape(2, 3, 2))}
    found = values(lambda model: over_stack(model["groups"], 0.0, over_stack), model)
    assert found == {f"groups/{n // 6}/{n // 2 % 3}/w/{n % 2}": n for n in range(12)}


def test_an_ensemble_shares_its_keys():
    found = totals(jax.vmap(lambda model: model["members"](1.0)), {"members": Scale(jnp.array([1.0, 3.0]))})
    assert found == {"members/w": (2, 2)}


def test_a_tied_array_does_not_mislead():
    def fn(model):
        return eqx.tree_at(lambda block: block.bias, model["block"], model["shared"].w)(1.0)

    assert set(values(fn, {"block": block(1), "shared": Scale(jnp.float32(7))})) == set(expected("block/", 1))


def test_owners_in_different_arguments_need_a_dict_or_a_scope():
    def scoped(generator, critic):
        with scope("critic"):
            critic(1.0)
        generator(1.0)

    pair = block(1), block(2)
    with pytest.raises(JaxLogError, match=r"args\[0\] and args\[1\] both record the key 'bias'.*dict.*scope"):
        collect(lambda generator, critic: critic(generator(1.0)))(*pair)
    assert values(scoped, *pair) == expected("", 1) | expected("critic/", 2)


class NoArrays(eqx.Module):
    def __call__(self, x):
        return record("a", x, at=self) + record("b", x, at=self)


def swapping(pair):
    return lax.scan(lambda pair, _: (pair[::-1], pair[0](1.0)), pair, length=2)


@pytest.mark.parametrize(
    ("fn", "argument", "want"),
    [
        (lambda model: model(model(1.0)), NoArrays(), {"NoArrays/a": 1.5, "NoArrays/b": 1.5}),
        (lambda x: block(2).attn(x), 1.0, {"Scale/w": 2}),
        (lambda x: over_stack(Scale(jnp.array([1.0, 2.0])), x), 1.0, {"Scale/w": 1.5}),
        (lambda w: Scale(w["w"])(1.0), {"w": jnp.float32(2)}, {"Scale/w": 2}),
        (lambda model: jax.tree.map(jnp.square, model)(1.0), block(2).attn, {"Scale/w": 4}),
        (swapping, [block(1).attn, block(2).attn], {"Scale/w": 1.5}),
    ],
)
def test_an_owner_that_cannot_be_traced_warns_once_and_gives_its_class_name(fn, argument, want):
    with pytest.warns(JaxLogWarning, match="has no array that comes from an argument") as caught:
        assert values(fn, argument) == want
    assert len(caught) == 1
