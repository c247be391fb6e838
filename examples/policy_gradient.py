"""Teach agents to balance a pole, with all rates and seeds in one compiled loop, and make a paper's table and figure.

python examples/policy_gradient.py
"""

import argparse
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

from jaxlog_tracking import JaxLogTracker, read_runs, record

ENVIRONMENTS, ROLLOUT, LONGEST_EPISODE, DISCOUNT = 32, 64, 200, 0.97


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
    record("env_steps", 1, "total")  # once for each environment and step, since the run began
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


def train(tracker, steps, rate, seed):
    policy_key, reset_key, train_key = jax.random.split(jax.random.key(seed), 3)
    policy = eqx.nn.MLP(4, 2, 32, depth=1, activation=jnp.tanh, key=policy_key)
    episodes = jax.vmap(new_episode)(jax.random.split(reset_key, ENVIRONMENTS))
    tx = optax.adam(rate)

    def train_step(carry, key):
        policy, opt_state, episodes = carry
        keys = jax.random.split(key, ENVIRONMENTS)
        episodes, rollouts = jax.vmap(lambda episode, key: play(policy, episode, key))(episodes, keys)
        updates, opt_state = tx.update(eqx.filter_grad(loss)(policy, *rollouts), opt_state)
        return (eqx.apply_updates(policy, updates), opt_state, episodes), None

    carry = policy, tx.init(eqx.filter(policy, eqx.is_array)), episodes
    tracker.scan(train_step, carry, jax.random.split(train_key, steps))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", nargs="+", default=["console"])
    parser.add_argument(
        "--dir", default="runs/policy_gradient", help="the folder of the runs, which are replaced"
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2])
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args(argv)

    with JaxLogTracker(
        args.backend,
        dir=args.dir,
        overwrite=True,
        replicas=(len(args.rates), args.seeds),
        config=[{"rate": rate, "seed": seed} for rate in args.rates for seed in range(args.seeds)],
        every=10,  # 640 steps of each environment, so that even the longest episodes end in every window
        total_steps=args.steps,
    ) as tracker:
        over_seeds = jax.vmap(lambda rate, seed: train(tracker, args.steps, rate, seed), (None, 0))
        jax.jit(jax.vmap(over_seeds, (0, None)))(jnp.array(args.rates), jnp.arange(args.seeds))

    runs = read_runs(tracker.dir)
    table = runs.table("return/mean", by="rate", tail=0.1, center="iqm", band="bootstrap")
    print(f"The last tenth of training, where the best possible return is {LONGEST_EPISODE}:")
    print(table.to_markdown(index=False, floatfmt=".4g"))
    table.to_latex(tracker.dir / "returns.tex", index=False, float_format="%.4g")

    axes = runs.plot("return/mean", by="rate", x="env_steps", center="iqm", band="bootstrap", each=True)
    axes.set(xlabel="Environment steps", ylabel="Episode return", title="")
    axes.figure.savefig(tracker.dir / "returns.png")
    plt.close(axes.figure)
    print(f"The runs, returns.tex and returns.png are in {tracker.dir}.")


if __name__ == "__main__":
    main()
