"""The numbers of `probe` and `watch_optimizer`, computed as a user would without them. Nothing is saved.

Each module gets a *slot*, an array of zeros that the loss is differentiated by. Its gradient carries the sums of
squares of the module's output and of that output's gradient, out of any `vmap`, `scan` or `checkpoint`.
"""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.transformer import language_model


@jax.custom_vjp
def tap(output, slot):
    return output


tap.defvjp(
    lambda output, slot: (output, jnp.sum(output * output)),
    lambda squares, gradient: (gradient, jnp.stack([squares, jnp.sum(gradient * gradient), gradient.size])),
)


class Tapped(eqx.Module):
    module: eqx.Module
    slot: jax.Array

    def __call__(self, *args, **kwargs):
        return tap(self.module(*args, **kwargs), self.slot)


def tapped(node, slot_for, layers=()):
    """An Equinox model with each module in a `Tapped`. `layers` is the shape of the stack that it lies in."""

    def is_module(child):
        return child is not node and isinstance(child, eqx.Module)

    def tap_child(child):
        if not is_module(child):
            return child
        return tapped(child, slot_for, child.up.weight.shape[:-2] if hasattr(child, "up") else layers)

    return Tapped(jax.tree.map(tap_child, node, is_leaf=is_module), slot_for(layers))


def intercept(method, args, kwargs, context):
    output = method(*args, **kwargs)
    if context.method_name != "__call__":
        return output
    slot = context.module.scope.variable("slots", "output", jnp.zeros, 3).value
    return (tap(output[0], slot), *output[1:]) if isinstance(output, tuple) else tap(output, slot)


class Intercepted:
    """Stands for a Linen model. Without slots, it makes them."""

    def __init__(self, slots, model):
        self.slots, self.model = slots, model

    def apply(self, variables, tokens):
        with nn.intercept_methods(intercept):
            if self.slots:
                return self.model.apply({**variables, "slots": self.slots}, tokens)
            logits, made = self.model.apply(variables, tokens, mutable="slots")
        self.slots.update(made["slots"])
        return logits


def with_slots(slots, model):
    """The model with these slots. An empty dict is filled with new ones."""
    if not isinstance(model, eqx.Module):
        return Intercepted(slots, model)
    numbers = iter(range(10**9))
    return tapped(model, lambda layers: slots.setdefault(next(numbers), jnp.zeros((*layers, 3))))


def training(tx, **sizes):
    """`(state, step)`, where `step(state)` gives the next state and one vector of all the numbers."""
    params, loss = language_model(**sizes)

    def new_slots(params):
        loss(params, functools.partial(with_slots, slots := {}))
        return slots

    shapes = jax.eval_shape(new_slots, params)

    def norms(tree):
        def norm(path, x):
            is_stacked = sizes.get("scanned") and "blocks" in jax.tree_util.keystr(path)
            return jnp.sqrt(jnp.sum(x * x, range(1 if is_stacked else 0, x.ndim))).reshape(-1)

        return jnp.concatenate(jax.tree.leaves(jax.tree.map_with_path(norm, tree)))

    def step(state):
        def loss_with(params, slots):
            return loss(params, functools.partial(with_slots, slots))[0]

        slots = jax.tree.map(jnp.zeros_like, shapes)
        value, (grads, sums) = jax.value_and_grad(loss_with, (0, 1))(state["params"], slots)
        updates, opt_state = tx.update(grads, state["opt_state"], state["params"])
        sums = jnp.concatenate([each.reshape(-1, 3) for each in jax.tree.leaves(sums)])
        of_arrays = jnp.stack([norms(tree) for tree in (grads, updates, state["params"])])
        of_trees = jnp.linalg.norm(of_arrays, axis=1)
        numbers = [
            value[None],
            jnp.sqrt(sums[:, :2] / sums[:, 2:]).ravel(),
            of_arrays.ravel(),
            of_arrays[1] / of_arrays[2],
            of_trees,
            of_trees[1:2] / of_trees[2:],
        ]
        state = {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}
        return state, jnp.concatenate(numbers)

    return {"params": params, "opt_state": tx.init(params)}, step
