"""What `watch_optimizer` adds to a step of a transformer, logging included.

python -m benchmarks.watch
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack

import jax
import numpy as np
import optax

from benchmarks.harness import added, interleave, machine, spread, verdict
from benchmarks.transformer import training
from jaxlog_tracking import JaxLogTracker, Log, watch_optimizer

BASELINE, TARGET = "not watched", "default statistics"
WRAPPERS = {
    BASELINE: lambda tx: tx,
    "not watched (control)": lambda tx: tx,
    TARGET: watch_optimizer,
    "default statistics, every=10": lambda tx: watch_optimizer(tx, every=10),
    "histograms, every=10": lambda tx: watch_optimizer(tx, stats=("histogram",), every=10),
}
STEPS = 10


def contestant(tx, tracker, sizes):
    """A function that runs one logged step, and the number of parameters."""
    state, step = training(tx, **sizes)

    def logged_step(state):
        state, losses = step(state)
        return state, {"loss": Log(losses.mean())}

    compiled = jax.jit(logged_step, donate_argnums=0)

    def run():
        nonlocal state
        state, metrics = compiled(state)
        tracker.log((state, metrics))
        jax.block_until_ready(state)
        if tracker.step % STEPS == 0:
            tracker.flush()

    run()
    return run, optax.tree.size(state["params"])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"width": 256, "depth": 4, "batch": 8, "length": 128, "rounds": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args(argv))
    rounds, contestants = sizes.pop("rounds"), {}
    with ExitStack() as stack:
        for name, wrap in WRAPPERS.items():
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            tracker = stack.enter_context(JaxLogTracker(dir=folder, every=STEPS))
            contestants[name], parameters = contestant(wrap(optax.adamw(3e-4)), tracker, sizes)
        # Taking turns at each step evens out more noise. Sums over a window then cover `every=10` too.
        steps = interleave(contestants, rounds * STEPS)

    seconds = {name: np.reshape(own, (rounds, STEPS)).sum(1).tolist() for name, own in steps.items()}
    base = statistics.median(seconds[BASELINE])
    shares = {name: added(times, seconds[BASELINE]) / base for name, times in seconds.items()}
    print(f"{machine()}; {parameters:,} parameters, {sizes['batch'] * sizes['length']} tokens a step")
    print(f"{'':30}{'ms a step':>10}{'spread':>8}{'added':>8}")
    for name, times in seconds.items():
        step, noise = (1e3 * value / STEPS for value in (statistics.median(times), spread(times)))
        print(f"{name:30}{step:10.2f}{noise:8.2f}{shares[name]:8.1%}")
    print(verdict("share of a step that default statistics add", shares[TARGET], 0.05))


if __name__ == "__main__":
    main()
