"""Train many seeds at once under `vmap`, each into a run of its own.

python examples/many_seeds.py && jaxlog plot runs/many_seeds -o seeds.png
"""

import argparse

import jax
import jax.numpy as jnp

from jaxlog_tracking import JaxLogTracker, record


def loss(layers, x):
    hidden = jnp.tanh(x @ layers[0])
    record("saturated", jnp.abs(hidden) > 0.9)
    return record("loss", jnp.mean((hidden @ layers[1] - jnp.sin(x).sum(1)) ** 2))


def step(layers, key):
    grads = jax.grad(loss)(layers, jax.random.normal(key, (32, 2)))
    return jax.tree.map(lambda w, grad: w - 0.05 * grad, layers, grads), None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--dir", default="runs/many_seeds")
    args = parser.parse_args(argv)
    configs = [{"seed": seed} for seed in range(args.seeds)]

    with JaxLogTracker(dir=args.dir, overwrite=True, replicas=args.seeds, config=configs) as tracker:

        def train(seed):
            first, second, data = jax.random.split(jax.random.key(seed), 3)
            layers = jax.random.normal(first, (2, 16)), 0.1 * jax.random.normal(second, (16,))
            return tracker.scan(step, layers, jax.random.split(data, args.steps))[0]

        jax.jit(jax.vmap(train))(jnp.arange(args.seeds))

    losses = tracker.latest["loss"]
    print(f"The last loss is {losses.mean():.4f} ± {losses.std():.4f}. The runs are in {tracker.dir}.")


if __name__ == "__main__":
    main()
