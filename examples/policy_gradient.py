"""Teach an agent to balance a pole by policy gradients, with all of training in one compiled loop.

python examples/policy_gradient.py --backend console tensorboard
"""

import argparse
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from jaxlog_tracking import JaxLogTracker, record

ENVIRONMENTS, ROLLOUT, LONGEST_EPISODE, DISCOUNT = 32, 64, 200, 0.97
OPTIMIZER = optax.adam(1e-2)


class Episode(NamedTuple):
    state: jax.Array  # the cart's position and speed, and the pole's angle and angular speed
    reward: jax.Array  # so far: one for each step


def new_episode(key):
    return Episode(jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05), jnp.zeros(()))


def push(state, action):
    """0.02 s of a cart of 1 kg, pushed left or right with 10 N, that carries a pole of 0.1 kg and 1 m."""
    _, speed, angle, turn = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    thrust = (20 * action - 10 + 0.05 * turn**2 * sin) / 1.1
    swing = (9.8 * sin - cos * thrust) / (2 / 3 - 0.05 * cos**2 / 1.1)
    return state + 0.02 * jnp.stack([speed, thrust - 0.05 * swing * cos / 1.1, turn, swing])


def act(policy, episode, key):
    action_key, reset_key = jax.random.split(key)
    action = jax.random.categorical(action_key, policy(episode.state))
    after = Episode(push(episode.state, action), episode.reward + 1)
    fell = (jnp.abs(after.state[0]) > 2.4) | (jnp.abs(after.state[2]) > 0.21)
    ended = fell | (after.reward >= LONGEST_EPISODE)
    # Only a finished episode has a return. A window in which none ends leaves the cell empty.
    record("return", after.reward, ("mean", "max"), weight=ended)
    record("episodes", ended, "sum")
    after = jax.tree.map(lambda new, old: jnp.where(ended, new, old), new_episode(reset_key), after)
    return after, (episode.state, action, fell, ended)


def play(policy, episode, key):
    """One environment's rollout, and for each action how soon a fall followed it, from 0 to 1."""
    keys = jax.random.split(key, ROLLOUT)
    episode, (states, actions, fell, ended) = jax.lax.scan(lambda e, k: act(policy, e, k), episode, keys)

    def discount(later, now):
        fell, ended = now
        return (cost := jnp.where(ended, fell, DISCOUNT * later)), cost

    return episode, (states, actions, jax.lax.scan(discount, 0.0, (fell, ended), reverse=True)[1])


def loss(policy, states, actions, costs):
    log_p = jax.nn.log_softmax(jax.vmap(jax.vmap(policy))(states))
    record("entropy", -(jnp.exp(log_p) * log_p).sum(-1))
    chosen = jnp.take_along_axis(log_p, actions[..., None], -1)[..., 0]
    return jnp.mean(chosen * (costs - costs.mean(0)))


def train_step(carry, key):
    policy, opt_state, episodes = carry
    keys = jax.random.split(key, ENVIRONMENTS)
    episodes, rollouts = jax.vmap(lambda episode, key: play(policy, episode, key))(episodes, keys)
    updates, opt_state = OPTIMIZER.update(eqx.filter_grad(loss)(policy, *rollouts), opt_state)
    return (eqx.apply_updates(policy, updates), opt_state, episodes), None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", nargs="+", default=["console"])
    parser.add_argument("--dir", help="the run folder, which is replaced (default: a new one under runs/)")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)

    policy_key, reset_key, train_key = jax.random.split(jax.random.key(0), 3)
    policy = eqx.nn.MLP(4, 2, 32, depth=1, activation=jnp.tanh, key=policy_key)
    episodes = jax.vmap(new_episode)(jax.random.split(reset_key, ENVIRONMENTS))
    carry = policy, OPTIMIZER.init(eqx.filter(policy, eqx.is_array)), episodes

    with JaxLogTracker(
        args.backend, dir=args.dir, overwrite=True, every=10, total_steps=args.steps
    ) as tracker:
        tracker.scan(train_step, carry, jax.random.split(train_key, args.steps))

    print(f"The run is in {tracker.dir}. The best possible return is {LONGEST_EPISODE}.")
    for key, value in sorted(tracker.latest.items()):
        print(f"  {key:30} {value:.4g}")


if __name__ == "__main__":
    main()
