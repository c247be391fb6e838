"""Train a transformer of 12 layers until its loss turns NaN, and ask where that began.

python examples/broken_run.py
python examples/broken_run.py --fixed
"""

import argparse
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlog_tracking import JaxLogTracker, cli, probe, record, watch_optimizer

TOKENS, LENGTH, WIDTH, LAYERS = 10, 8, 16, 12


def naive_softmax(scores):
    """The bug: this does not subtract the largest score first, and exp(11.1) is too large for float16."""
    weights = jnp.exp(scores.astype(jnp.float16)).astype(jnp.float32)
    return weights / weights.sum(-1, keepdims=True)


class Dense(eqx.Module):
    weight: jax.Array

    def __init__(self, rng, inputs, outputs):
        self.weight = rng.normal(0, 0.5 / np.sqrt(inputs), (inputs, outputs))

    def __call__(self, x):
        return x @ self.weight


class Attention(eqx.Module):
    qkv: Dense
    softmax: Callable = eqx.field(static=True)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(x), 3, axis=-1)
        scores = record("max_score", q @ k.mT / np.sqrt(WIDTH), "max", at=self)
        return self.softmax(scores) @ v


class Block(eqx.Module):
    attention: Attention
    up: Dense
    down: Dense

    def __init__(self, rng, softmax):
        self.attention = Attention(Dense(rng, WIDTH, 3 * WIDTH), softmax)
        self.up, self.down = Dense(rng, WIDTH, 2 * WIDTH), Dense(rng, 2 * WIDTH, WIDTH)

    def __call__(self, x):
        x = x + self.attention(jax.nn.standardize(x))
        return x + self.down(jax.nn.gelu(self.up(jax.nn.standardize(x))))


class Transformer(eqx.Module):
    tokens: jax.Array
    positions: jax.Array
    blocks: Block  # stacked: each array has a leading axis of layers
    head: Dense

    def __init__(self, rng, softmax):
        self.tokens, self.positions = rng.normal(size=(TOKENS, WIDTH)), rng.normal(size=(LENGTH, WIDTH))
        blocks = [Block(rng, softmax) for _ in range(LAYERS)]
        self.blocks = jax.tree.map(lambda *arrays: np.stack(arrays), *blocks)
        self.head = Dense(rng, WIDTH, TOKENS)

    def __call__(self, sequences):
        x = self.tokens[sequences] + self.positions
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, self.blocks)
        return self.head(jax.nn.standardize(x))


def loss(model, sequences):
    """The task is to reverse each sequence."""
    logits = probe(model)(sequences)
    return record("loss", optax.softmax_cross_entropy_with_integer_labels(logits, sequences[:, ::-1])).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", default="runs/broken", help="the run folder, which is replaced")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--fixed", action="store_true", help="use jax.nn.softmax, which does not overflow")
    args = parser.parse_args(argv)

    rng = np.random.default_rng(0)
    model = jax.device_put(Transformer(rng, jax.nn.softmax if args.fixed else naive_softmax))
    tx = watch_optimizer(optax.adam(5e-3), split={"blocks/*": 0}, stateless=True, health=True)
    opt_state = tx.init(model)

    with JaxLogTracker(dir=args.dir, overwrite=True, every=20) as tracker:

        @tracker.jit
        def train_step(model, opt_state, sequences):
            updates, opt_state = tx.update(jax.grad(loss)(model, sequences), opt_state, model)
            return optax.apply_updates(model, updates), opt_state

        for _ in range(args.steps):
            model, opt_state = train_step(model, opt_state, rng.integers(TOKENS, size=(32, LENGTH)))

    print(f"The last loss is {tracker.latest['loss']:.3g}.\n\n$ jaxlog diagnose {args.dir}")
    cli.main(["diagnose", args.dir])


if __name__ == "__main__":
    main()
