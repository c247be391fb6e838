"""Four short runs of a deep classifier, one of which breaks; then their table, the diagnosis and a report.

python examples/demo.py
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from jaxlog_tracking import JaxLogTracker, cli, probe, record, watch_optimizer

LEARNING_RATES = 0.001, 0.005, 0.02, 1.0
WIDTH, DEPTH, BATCH = 32, 8, 64


class Block(eqx.nn.Linear):
    def __call__(self, x):
        return x + super().__call__(jax.nn.gelu(x))


class Classifier(eqx.Module):
    """Residual layers with no normalisation, so that too high a learning rate breaks them."""

    embed: eqx.nn.Linear
    blocks: Block
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, DEPTH + 2)
        self.embed = eqx.nn.Linear(64, WIDTH, key=keys[0])
        self.blocks = jax.vmap(lambda key: Block(WIDTH, WIDTH, key=key))(keys[2:])
        self.head = eqx.nn.Linear(WIDTH, 10, key=keys[1])

    def __call__(self, image):
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), self.embed(image), self.blocks)
        return self.head(x)


def loss_of(model, images, labels):
    logits = jax.vmap(probe(model))(images)  # every layer's output and gradient
    record("accuracy", logits.argmax(-1) == labels)
    return record("loss", optax.softmax_cross_entropy_with_integer_labels(logits, labels)).mean()


@jax.jit  # The tracker is an argument, so all runs share one compiled program.
def train(tracker, model, lr, images, labels):
    schedule = optax.linear_schedule(0, lr, 300)
    tx = watch_optimizer(
        optax.sgd(schedule, momentum=0.9), split={"blocks/*": 0}, stateless=True, health=True
    )

    def step(carry, batch):
        model, opt_state = carry
        updates, opt_state = tx.update(jax.grad(loss_of)(model, *batch), opt_state, model)
        return (optax.apply_updates(model, updates), opt_state), None

    return tracker.scan(step, (model, tx.init(model)), (images, labels))[0]


def jaxlog(*arguments):
    print("\n$ jaxlog", *arguments, flush=True)
    if status := cli.main(list(map(str, arguments))):
        raise SystemExit(status)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--dir", type=Path, default="runs/demo", help="the folder for the runs and the report"
    )
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args(argv)

    images, labels = load_digits(return_X_y=True)
    batches = np.random.default_rng(0).integers(len(labels), size=(args.steps, BATCH))
    data = jnp.float32(images[batches] / 16), jnp.int32(labels[batches])
    model = Classifier(jax.random.key(0))
    for lr in LEARNING_RATES:
        print(f"Training with lr={lr}", flush=True)
        with JaxLogTracker(dir=args.dir / f"lr-{lr}", config={"lr": lr}, every=10, overwrite=True) as tracker:
            train(tracker, model, lr, *data)

    jaxlog("ls", args.dir, "--sort", "loss", "--keys", "loss", "accuracy")
    jaxlog("diagnose", tracker.dir)
    jaxlog("report", args.dir, "-o", args.dir / "report.html")
    print(f"\nTo watch these runs in a browser: jaxlog serve {args.dir}")


if __name__ == "__main__":
    main()
