"""Train a small language model as a large one is trained: sharded, in bfloat16, with checkpoints and branches.

python examples/language_model.py --name base --steps 200      # run it again with more steps, and it resumes
python examples/language_model.py --name fast --steps 300 --fork-from base --at 100 --rate 0.3
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlog_tracking import JaxLogTracker, Log, diagnose, probe, record, watch_optimizer

TEXT = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8)  # Python's own help pages
MICRO_BATCHES, BATCH, LENGTH, WIDTH, LAYERS = 2, 8, 32, 32, 2
CHECKPOINT_EVERY = 50


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadAttention(2, dtype=x.dtype, name="attention")(
            nn.RMSNorm(dtype=x.dtype)(x), mask=mask
        )
        hidden = nn.Dense(4 * WIDTH, dtype=x.dtype, name="up")(nn.RMSNorm(dtype=x.dtype)(x))
        return x + nn.Dense(WIDTH, dtype=x.dtype, name="down")(nn.gelu(hidden))


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(128, WIDTH, dtype=jnp.bfloat16, name="embed")(tokens)
        x += nn.Embed(LENGTH, WIDTH, dtype=jnp.bfloat16, name="position")(jnp.arange(LENGTH))
        for layer in range(LAYERS):
            x = Block(name=f"block_{layer}")(x)
        return nn.Dense(128, name="head")(nn.RMSNorm()(x))


def token_losses(model, params, tokens):
    logits = model.apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def make_steps(tx):
    """The training step and the evaluation step, not yet compiled."""

    def loss(params, tokens):
        # A row has the mean over all tokens of its window.
        losses = record("loss", token_losses(probe(Model()), params, tokens))
        # The host keeps the total, exactly and across resumes. An int32 in the state would wrap at 2.1 billion.
        record("tokens", losses.size, "total")
        return losses.mean()

    def train_step(state, micro_batches):
        def add(total, tokens):
            return optax.tree.add(total, jax.grad(loss)(state["params"], tokens)), None

        total, _ = jax.lax.scan(add, optax.tree.zeros_like(state["params"]), micro_batches)
        updates, opt_state = tx.update(
            optax.tree.scale(1 / MICRO_BATCHES, total), state["opt"], state["params"]
        )
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt_state}

    return train_step, lambda params, tokens: {"loss": Log(token_losses(Model(), params, tokens))}


def offsets_of(step):
    """Where a step's examples begin in the text. The last tenth is kept for evaluation."""
    return np.random.default_rng(step).integers(len(TEXT) * 9 // 10 - LENGTH, size=(MICRO_BATCHES, BATCH))


def examples_at(offsets):
    return TEXT[offsets[..., None] + np.arange(LENGTH + 1)].astype(np.int32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--name", default="base")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--fork-from", help="the name of a run to branch from")
    parser.add_argument(
        "--at", type=int, help="the step of its checkpoint, a multiple of 50 (default: its latest)"
    )
    parser.add_argument("--devices", type=int, default=BATCH, help="the most that share a batch")
    args = parser.parse_args(argv)

    mesh = Mesh(jax.devices()[: args.devices], "data")
    everywhere, by_example = (
        NamedSharding(mesh, spec) for spec in (PartitionSpec(), PartitionSpec(None, "data"))
    )
    schedule = optax.warmup_constant_schedule(0, args.rate, 20)
    tx = watch_optimizer(optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule)), health=True)
    params = jax.jit(Model().init)(jax.random.key(0), jnp.zeros((1, LENGTH), int))
    state = jax.device_put({"params": params, "opt": tx.init(params)}, everywhere)
    held_out = examples_at(np.linspace(len(TEXT) * 9 // 10, len(TEXT) - LENGTH - 1, 64).astype(int))

    # A run goes on from its own latest checkpoint. A fork that has none yet starts from its parent's.
    checkpoints = ocp.CheckpointManager(Path("checkpoints", args.name).absolute())
    source, start = checkpoints, checkpoints.latest_step() or 0
    if args.fork_from and not start:
        source = ocp.CheckpointManager(Path("checkpoints", args.fork_from).absolute())
        start = args.at or source.latest_step()
    if start:
        state = source.restore(start, args=ocp.args.StandardRestore(state))

    tracker = JaxLogTracker(
        dir=Path("runs", args.name),
        config={"rate": args.rate},
        every=10,
        resume=True,
        start_step=start,
        fork_from=args.fork_from and Path("runs", args.fork_from),
    )
    with tracker, checkpoints:
        train_step, eval_step = make_steps(tx)
        train_step, eval_step = tracker.jit(train_step, donate_argnums=0), jax.jit(eval_step)
        for step in range(start + 1, args.steps + 1):
            offsets = offsets_of(step)
            tracker.set_context({"offsets": offsets})  # saved only if something goes wrong nearby
            state = train_step(state, jax.device_put(examples_at(offsets), by_example))
            if step % CHECKPOINT_EVERY == 0:
                with tracker.phase("eval"):
                    tracker.log(eval_step(state["params"], held_out))
                tracker.flush()  # The run then holds every step that the checkpoint does.
                checkpoints.save(step, args=ocp.args.StandardSave(state))

    print(diagnose(tracker.dir))
    print("For the curves: jaxlog plot runs --keys loss --x tokens -o loss.png")


if __name__ == "__main__":
    main()
