"""A GAN, whose two losses push each other up and down. It has healthy runs only."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.diagnosis.knobs import sound_knobs
from benchmarks.diagnosis.layers import dense, linen_torso
from benchmarks.diagnosis.training import Family
from jaxlog_tracking import probe, record, scope, watch_optimizer


class Player(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, knobs):
        return dense(self.outputs, "head")(linen_torso(x, 32, knobs))


class GAN(Family):
    """Two MLPs in Flax Linen, with an Adam each. The generator learns to draw points on a ring of radius 2."""

    name = "gan"
    steps = 1000
    learning_rate = 5e-4
    layers = "hidden_0", "hidden_1", "head"
    traits = frozenset({"adam", "healthy only"})
    loss_keys = ("g_loss", "generator/loss", "gen_loss")

    def __init__(self):
        self.generator, self.discriminator = Player(2), Player(1)
        self.tx = watch_optimizer(optax.adam(2e-3, b1=0.5), stateless=True)

    def init(self, key):
        return self.generator.init(key, jnp.zeros((1, 4)), sound_knobs())["params"]

    def world(self, params, key):
        """The discriminator's weights, and its optimiser's state."""
        weights = self.discriminator.init(key, jnp.zeros((1, 2)), sound_knobs())["params"]
        return weights, self.tx.init(weights)

    def step(self, learner, world, key, knobs):
        weights, optimizer = world
        noise, direction, blur = jnp.split(jax.random.normal(key, (64, 8)), (4, 6), 1)
        real = 2 * direction / jnp.linalg.norm(direction, axis=1, keepdims=True) + 0.1 * blur

        def realness(weights, points):
            return self.discriminator.apply({"params": weights}, points, knobs)

        def discriminator_loss(weights):
            fake = self.generator.apply({"params": learner.params}, noise, knobs)
            return record(
                "loss",
                nn.softplus(-realness(weights, real)).mean() + nn.softplus(realness(weights, fake)).mean(),
            )

        with scope("discriminator"):
            updates, optimizer = self.tx.update(jax.grad(discriminator_loss)(weights), optimizer, weights)
        weights = optax.apply_updates(weights, updates)

        def generator_loss(params):
            fake = probe(self.generator).apply({"params": params}, noise, knobs)
            return record("loss", nn.softplus(-realness(weights, fake)).mean())

        return self.learn(generator_loss, learner, knobs), (weights, optimizer)

    def evaluate(self, params, knobs):
        points = self.generator.apply(
            {"params": params}, np.random.default_rng(0).normal(size=(256, 4)), knobs
        )
        return {"distance": abs(jnp.linalg.norm(points, axis=1) - 2).mean()}
