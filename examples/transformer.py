"""Train a small transformer to reverse sequences, and watch each layer's attention sharpen.

python examples/transformer.py --backend console tensorboard
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlog_tracking import JaxLogTracker, record, record_grad

TOKENS, LENGTH, WIDTH, HEADS, LAYERS = 10, 8, 32, 2, 2


class Attention(eqx.Module):
    inputs: eqx.nn.Linear
    output: eqx.nn.Linear

    def __init__(self, key):
        inputs_key, output_key = jax.random.split(key)
        self.inputs = eqx.nn.Linear(WIDTH, 3 * WIDTH, key=inputs_key)
        self.output = eqx.nn.Linear(WIDTH, WIDTH, key=output_key)

    def __call__(self, x):
        q, k, v = jnp.unstack(jax.vmap(self.inputs)(x).reshape(LENGTH, 3, HEADS, -1), axis=1)
        log_p = jax.nn.log_softmax(jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]))
        p = jnp.exp(log_p)
        record("entropy", -(p * log_p).sum(-1), at=self)  # blocks/0/attention/entropy, and so on
        return jax.vmap(self.output)(jnp.einsum("hqk,khd->qhd", p, v).reshape(LENGTH, WIDTH))


class Block(eqx.Module):
    attention: Attention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        attention_key, mlp_key = jax.random.split(key)
        self.attention = Attention(attention_key)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, depth=1, key=mlp_key)

    def __call__(self, x):
        x = x + self.attention(jax.nn.standardize(x))
        x = x + jax.vmap(self.mlp)(jax.nn.standardize(x))
        return record_grad("gradient", x, "rms", at=self)


class Transformer(eqx.Module):
    tokens: jax.Array
    positions: jax.Array
    blocks: Block  # stacked: each array has a leading axis of layers
    head: eqx.nn.Linear

    def __init__(self, key):
        tokens_key, positions_key, blocks_key, head_key = jax.random.split(key, 4)
        self.tokens = jax.random.normal(tokens_key, (TOKENS, WIDTH))
        self.positions = jax.random.normal(positions_key, (LENGTH, WIDTH))
        self.blocks = eqx.filter_vmap(Block)(jax.random.split(blocks_key, LAYERS))
        self.head = eqx.nn.Linear(WIDTH, TOKENS, key=head_key)

    def __call__(self, sequence):
        arrays, others = eqx.partition(self.blocks, eqx.is_array)
        x = self.tokens[sequence] + self.positions
        x, _ = jax.lax.scan(lambda x, block: (eqx.combine(block, others)(x), None), x, arrays)
        return jax.vmap(self.head)(x)


def loss(model, sequences):
    logits, targets = jax.vmap(model)(sequences), sequences[:, ::-1]
    record("accuracy", logits.argmax(-1) == targets)
    return record("loss", optax.softmax_cross_entropy_with_integer_labels(logits, targets)).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", nargs="+", default=["console"])
    parser.add_argument("--dir", help="the run folder, which is replaced (default: a new one under runs/)")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args(argv)

    rng = np.random.default_rng(0)
    model = Transformer(jax.random.key(0))
    tx = optax.adam(3e-3)
    opt_state = tx.init(eqx.filter(model, eqx.is_array))

    with JaxLogTracker(
        args.backend, dir=args.dir, overwrite=True, every=20, total_steps=args.steps
    ) as tracker:

        @tracker.jit
        def train_step(model, opt_state, sequences):
            updates, opt_state = tx.update(eqx.filter_grad(loss)(model, sequences), opt_state)
            return eqx.apply_updates(model, updates), opt_state

        for _ in range(args.steps):
            model, opt_state = train_step(model, opt_state, rng.integers(TOKENS, size=(32, LENGTH)))

    print(f"The run is in {tracker.dir}. Even attention has an entropy of {np.log(LENGTH):.3g}.")
    for key, value in sorted(tracker.latest.items()):
        print(f"  {key:30} {value:.4g}")


if __name__ == "__main__":
    main()
