"""Train a small classifier on scikit-learn's digits, with logs in the model, the optimiser and an eval phase.

python examples/digits.py --backend console tensorboard
"""

import argparse
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from jaxlog_tracking import Image, JaxLogTracker, Log, Text, merge_logs, prune_logs, watch_optimizer


class Classifier(eqx.Module):
    hidden: eqx.nn.Linear
    output: eqx.nn.Linear
    active: Log  # the share of hidden units that fire

    def __init__(self, width, key):
        hidden_key, output_key = jax.random.split(key)
        self.hidden = eqx.nn.Linear(64, width, key=hidden_key)
        self.output = eqx.nn.Linear(width, 10, key=output_key)
        self.active = Log(jnp.zeros(()))

    def __call__(self, images):
        """The logits, and this model with its log refreshed."""
        h = jax.nn.relu(jax.vmap(self.hidden)(images))
        return jax.vmap(self.output)(h), eqx.tree_at(lambda m: m.active, self, Log(jnp.mean(h > 0)))


class NormState(NamedTuple):
    grad_norm: Log


def log_gradient_norm():
    """An Optax transformation that changes nothing, and keeps a Log in its state."""

    def update(grads, state, params=None):
        return grads, NormState(Log(optax.tree.norm(grads), reduce=("mean", "max")))

    return optax.GradientTransformation(lambda params: update(params, None)[1], update)


class TrainState(eqx.Module):
    model: Classifier
    opt_state: optax.OptState


def scores(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"loss": Log(losses), "accuracy": Log(logits.argmax(-1) == labels)}


def make_train_step(tx):
    @jax.jit
    def train_step(state, images, labels):
        # The optimiser sees the parameters alone, so that weight decay cannot touch a logged value.
        params, logs = prune_logs(state.model)

        def loss(params):
            logits, model = merge_logs(params, logs)(images)
            metrics = scores(logits, labels) | {"logits": Log(logits, reduce="histogram")}
            return metrics["loss"].data.mean(), (prune_logs(model)[1], metrics)

        grads, (logs, metrics) = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = tx.update(grads, state.opt_state, params)
        return TrainState(merge_logs(optax.apply_updates(params, updates), logs), opt_state), metrics

    return train_step


@jax.jit
def eval_step(model, images, labels):
    return scores(model(images)[0], labels)


def examples(model, images):
    guesses = model(images)[0].argmax(-1)
    return {"digits": Image(images.reshape(-1, 8, 8)), "guesses": Text(str(guesses.reshape(4, 4)))}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", nargs="+", default=["console"])
    parser.add_argument("--dir", help="the run folder, which is replaced (default: a new one under runs/)")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args(argv)
    config = {"width": 64, "batch_size": 64, "learning_rate": 3e-3, "steps": args.steps}

    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    test, train = np.split(rng.permutation(len(labels)), [300])
    model = Classifier(config["width"], jax.random.key(0))
    tx = optax.named_chain(("before", log_gradient_norm()), ("adamw", optax.adamw(config["learning_rate"])))
    tx = watch_optimizer(tx)
    state = TrainState(model, tx.init(prune_logs(model)[0]))
    train_step = make_train_step(tx)

    with JaxLogTracker(
        args.backend, dir=args.dir, overwrite=True, config=config, every=20, total_steps=args.steps
    ) as tracker:
        for _ in range(args.steps):
            batch = rng.choice(train, config["batch_size"])
            state, metrics = train_step(state, images[batch], labels[batch])
            tracker.log((state, metrics))
            if tracker.step % 100 == 0:
                with tracker.phase("eval"):
                    # The last batch is shorter, and counts for less.
                    for batch in np.split(test, [128, 256]):
                        tracker.log(eval_step(state.model, images[batch], labels[batch]))
                tracker.write(examples(state.model, images[test[:16]]))

    print(f"The run is in {tracker.dir}. Its last values:")
    for key, value in sorted(tracker.latest.items()):
        if isinstance(value, int | float):
            print(f"  {key:40} {value:.4g}")


if __name__ == "__main__":
    main()
