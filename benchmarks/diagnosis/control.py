"""The families that balance a pole on a cart: PPO and DQN. Their losses are noisy, and rise as they improve."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.diagnosis.knobs import logits_of, sound_knobs
from benchmarks.diagnosis.layers import EquinoxMLP, dense, linen_torso
from benchmarks.diagnosis.training import Family
from jaxlog_tracking import probe, record

_CARTS, _LONGEST_EPISODE, _DISCOUNT = 8, 200, 0.99
_FORCES = np.array([-10.0, 10.0, 0.0], np.float32)


class Carts(NamedTuple):
    """Each cart's position, speed, angle and angular speed, and the steps of its episode so far."""

    observation: Any
    age: Any

    @classmethod
    def fresh(cls, key):
        return cls(jax.random.uniform(key, (_CARTS, 4), minval=-0.05, maxval=0.05), jnp.zeros(_CARTS))

    def pushed(self, action, fresh):
        """The carts 20 ms later, and whether each episode has ended. Those that have are replaced from `fresh`."""
        _, speed, angle, spin = self.observation.T
        push = (jnp.asarray(_FORCES)[action] + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        turn = (9.8 * jnp.sin(angle) - push * jnp.cos(angle)) / (2 / 3 - 0.05 * jnp.cos(angle) ** 2 / 1.1)
        change = jnp.stack([speed, push - 0.05 * turn * jnp.cos(angle) / 1.1, spin, turn], 1)
        observation, age = self.observation + 0.02 * change, self.age + 1
        ended = (abs(observation[:, 0]) > 2.4) | (abs(observation[:, 2]) > 0.21) | (age >= _LONGEST_EPISODE)
        record("episode_return", age, weight=ended)
        return Carts(jnp.where(ended[:, None], fresh.observation, observation), age * ~ended), ended


class Control(Family):
    """A subclass adds `preferences(params, observations, knobs)`, with a number for each action."""

    def evaluate(self, params, knobs):
        start = Carts.fresh(jax.random.key(0))

        def act(carts, noise):
            return carts.pushed(
                (self.preferences(params, carts.observation, knobs) + noise).argmax(-1), start
            )

        noise = self.temperature * np.random.default_rng(0).gumbel(
            size=(_LONGEST_EPISODE, _CARTS, self.actions)
        )
        _, ended = jax.lax.scan(act, start, noise)
        return {"return": (ended.argmax(0) + 1.0).mean()}


def _rewards(shape, key, knobs):
    """1 for each step, on average also with heavy tails. Wrong ones are noise."""
    rare, wrong, noise = jax.random.split(key, 3)
    rewards = jax.random.uniform(rare, shape, minval=1e-6) ** (-knobs.heavy_tails) * (1 - knobs.heavy_tails)
    return jnp.where(
        jax.random.uniform(wrong, shape) < knobs.wrong_targets, 100 * jax.random.normal(noise, shape), rewards
    )


class Actor(nn.Module):
    @nn.compact
    def __call__(self, observations, knobs):
        logits = dense(3, "head", variance=1e-2)(linen_torso(observations, 32, knobs))
        return logits_of(logits, np.arange(3) < 2, knobs)


class Critic(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name in "hidden_0", "hidden_1":
            x = nn.tanh(dense(32, name, variance=2.0)(x))
        return dense(1, "head")(x)[..., 0]


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, observations, knobs):
        return {
            "logits": Actor(name="actor")(observations, knobs),
            "value": Critic(name="critic")(observations),
        }


class PPO(Control):
    """PPO in Flax Linen, with Adam and clipping. A step is a rollout and then an update on each half of it."""

    name = "ppo"
    steps = 300
    learning_rate = 3e-3
    epsilon, clip = 1e-5, 0.5
    layers = "actor/hidden_0", "actor/hidden_1", "actor/head"
    traits = frozenset({"adam", "real inputs", "logits"})
    loss_keys = ("loss", "total_loss", "losses/total_loss")
    actions, temperature, rollout = 3, 1.0, 24

    def init(self, key):
        return ActorCritic().init(key, jnp.zeros((1, 4)), sound_knobs())["params"]

    def world(self, params, key):
        return Carts.fresh(key)

    def preferences(self, params, observations, knobs):
        return Actor().apply({"params": params["actor"]}, observations, knobs)

    def step(self, learner, carts, key, knobs):
        choosing, starting, rewarding = jax.random.split(key, 3)

        def act(carts, draws):
            noise, start = draws
            seen = carts.observation * knobs.input_scale
            logits = jax.nn.log_softmax(self.preferences(learner.params, seen, knobs))
            action = (logits + noise).argmax(-1)
            carts, ended = carts.pushed(action, Carts(start, 0))
            return carts, (seen, action, logits[np.arange(_CARTS), action], ended)

        noise = jax.random.gumbel(choosing, (self.rollout, _CARTS, self.actions))
        starts = jax.random.uniform(starting, (self.rollout, _CARTS, 4), minval=-0.05, maxval=0.05)
        carts, (seen, actions, chances, ended) = jax.lax.scan(act, carts, (noise, starts))
        values = Critic().apply(
            {"params": learner.params["critic"]}, jnp.concatenate([seen, carts.observation[None]])
        )
        errors = _rewards(ended.shape, rewarding, knobs) + _DISCOUNT * values[1:] * ~ended - values[:-1]

        def look_back(later, now):
            advantage = now[0] + _DISCOUNT * 0.95 * ~now[1] * later
            return advantage, advantage

        _, advantages = jax.lax.scan(look_back, jnp.zeros(_CARTS), (errors, ended), reverse=True)
        batch = seen, actions, chances, advantages, advantages + values[:-1]
        halves = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(2, -1, *x.shape[2:]), batch)

        def update(learner, half):
            return self.learn(lambda params: self.loss(params, *half, knobs), learner, knobs), None

        return jax.lax.scan(update, learner, halves)[0], carts

    def loss(self, params, seen, actions, chances, advantages, returns, knobs):
        output = probe(ActorCritic()).apply({"params": params}, seen, knobs)
        logits = jax.nn.log_softmax(output["logits"])
        ratio = jnp.exp(logits[np.arange(len(actions)), actions] - chances)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        actor = record(
            "actor_loss", -jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).mean()
        )
        value = record("value_loss", 0.5 * jnp.mean((output["value"] - returns) ** 2))
        entropy = record("entropy", -(jnp.exp(logits) * jnp.maximum(logits, -1e4)).sum(-1).mean())
        record("approx_kl", ratio - 1 - jnp.log(ratio))
        return record("loss", actor + 0.5 * value - 0.01 * entropy)


class DQN(Control):
    """DQN in Equinox, with Adam. Until it starts to learn, it logs a loss of 0."""

    name = "dqn"
    steps = 1500
    learning_rate = 2e-3
    layers = "layers/0", "layers/1", "head"
    traits = frozenset({"adam", "real inputs"})
    loss_keys = ("loss", "td_loss", "losses/td_loss", "q_loss")
    actions, temperature, learning_starts, copy_every = 2, 0.0, 40, 30

    def init(self, key):
        return EquinoxMLP(4, 48, self.actions, key)

    def world(self, params, key):
        """The carts, the target network and the replay buffer."""
        return Carts.fresh(key), params, jnp.zeros((self.steps, _CARTS, 10))

    def preferences(self, model, observations, knobs):
        return model(observations, knobs)

    def step(self, learner, world, key, knobs):
        before, target, buffer = world
        exploring, starting, sampling, rewarding = jax.random.split(key, 4)
        step = knobs.step.astype(int)
        epsilon = record("epsilon", jnp.maximum(1 - 3 * knobs.step / self.steps, 0.05))
        draw = jax.random.uniform(exploring, (_CARTS,))
        action = jnp.where(
            draw < epsilon, draw < epsilon / 2, learner.params(before.observation, knobs).argmax(-1)
        )
        carts, ended = before.pushed(action, Carts.fresh(starting))
        buffer = buffer.at[step].set(jnp.column_stack([before.observation, carts.observation, action, ended]))
        batch = buffer.reshape(-1, 10)[
            (jax.random.uniform(sampling, (64,)) * _CARTS * (step + 1)).astype(int)
        ]
        seen, after = batch[:, :4] * knobs.input_scale, batch[:, 4:8] * knobs.input_scale
        target = optax.tree.where(step % self.copy_every == 0, learner.params, target)
        future = (1 - batch[:, 9]) * target(after, knobs).max(-1)
        wanted = _rewards(future.shape, rewarding, knobs) + _DISCOUNT * future

        def loss(model):
            values = record("q_values", probe(model)(seen, knobs)[np.arange(64), batch[:, 8].astype(int)])
            return record("loss", jnp.mean((values - wanted) ** 2))

        def wait():
            record("loss", 0.0)
            return learner

        learner = jax.lax.cond(step >= self.learning_starts, lambda: self.learn(loss, learner, knobs), wait)
        return learner, (carts, target, buffer)
