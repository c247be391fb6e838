"""What `probe` and `watch_optimizer` add to a transformer's step and to its first call, logging included.

python -m benchmarks.watch [--sections by_hand health growth options]
"""

import argparse
import functools
import gc
import itertools
import re
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple

import jax
import numpy as np
import optax

from benchmarks import by_hand, transformer
from benchmarks.harness import interleave, machine, spread, verdict
from jaxlog_tracking import JaxLogTracker, Log, probe, watch_optimizer

SMALL = {"width": 48, "depth": 4, "batch": 8, "length": 64}
LARGE = {"width": 256, "depth": 4, "batch": 8, "length": 128}
TINY = {"width": 4, "depth": 2, "batch": 1, "length": 2}
BARE, HAND, OURS = "bare", "by hand", "tracker.jit"


class FirstCall(NamedTuple):
    """The seconds of each stage. The interpreter's include measuring and packing what it finds."""

    tracing: float
    interpreter: float
    lowering: float
    xla: float


class Contestant:
    """A training step. It is the tracker's if it has a `watch` for the optimiser and a `wrap` for the model."""

    def __init__(self, sizes, *, is_by_hand=False, watch=None, wrap=None):
        tx, self.tracker, self.first_calls = optax.adamw(3e-4), None, []
        self.is_tracked, self.wrap = watch is not None, wrap or unchanged
        make = by_hand.training if is_by_hand else transformer.training
        self.state, self.step = make(watch(tx) if self.is_tracked else tx, **sizes)

    def compile(self, stack, window):
        seconds = {}

        def step(state):
            start = time.perf_counter()
            state, numbers = self.step(state, self.wrap) if self.is_tracked else self.step(state)
            seconds["tracing"] = time.perf_counter() - start
            return state, {"loss": Log(numbers.mean())} if self.is_tracked else numbers

        def note(event, duration, **_):
            seconds[event.rpartition("/")[2]] = duration

        if self.is_tracked:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            self.tracker, self.window = stack.enter_context(JaxLogTracker(dir=folder, every=window)), window
        # Otherwise each contestant would gain from the traces of those before it, and pay for their garbage.
        jax.clear_caches()
        gc.collect()
        gc.freeze()
        jax.monitoring.register_event_duration_secs_listener(note)
        start = time.perf_counter()
        lowered = (self.tracker or jax).jit(step, donate_argnums=0).lower(self.state)
        middle = time.perf_counter()
        self.compiled = lowered.compile()
        end = time.perf_counter()
        jax.monitoring.unregister_event_duration_listener(note)
        gc.unfreeze()
        tracing, lowering = seconds["tracing"], seconds["jaxpr_to_mlir_module_duration"]
        self.first_calls.append(
            FirstCall(tracing, middle - start - tracing - lowering, lowering, end - middle)
        )

    def __call__(self):
        self.state, numbers = jax.block_until_ready(self.compiled(self.state))
        if self.tracker is not None and self.tracker.step % self.window == 0:
            self.tracker.flush()
        return numbers

    @property
    def kernels(self):
        """The fusions in its program, and how many of them are in branches, which a healthy step does not take."""
        blocks = self.compiled.as_text().split("\n\n")
        branches = set(
            re.findall(r"%[\w.]+", " ".join(re.findall(r"branch_computations=\{.*?\}", "".join(blocks))))
        )
        counts = {block.split()[0]: block.count(" fusion(") for block in blocks if block.strip()}
        return sum(counts.values()), sum(counts.get(name, 0) for name in branches)


def unchanged(model):
    return model


def watching(sizes, **options):
    split = {"blocks/*": 0} if sizes.get("scanned") else None
    return Contestant(sizes, watch=functools.partial(watch_optimizer, split=split, **options), wrap=probe)


def check_agreement(hand, ours):
    """The first step of both must give the same numbers. Only the tracker leaves out the ratio of zeros."""
    expected = np.asarray(hand())
    ours()
    ours.tracker.flush()
    found = [x for key, x in ours.tracker.latest.items() if key != "step" and not key.startswith("time/")]
    np.testing.assert_allclose(np.sort(found), np.sort(expected[np.isfinite(expected)]), rtol=1e-3, atol=1e-5)


def seconds_per_step(contestants, rounds, window):
    """A row for each window. The contestants take turns at each step, which evens out most noise."""
    steps = interleave(contestants, rounds * window)
    return {name: np.reshape(own, (rounds, window)) for name, own in steps.items()}


def step_time(seconds):
    """The mean over a window of each step's median. That keeps what every window pays once, and drops chance."""
    return float(np.median(seconds, 0).mean())


def step_ratio(own, baseline):
    return 1 + step_time(own - baseline) / step_time(baseline)


def first_call_ratio(own, baseline):
    return float(np.median(np.sum(own.first_calls, 1) / np.sum(baseline.first_calls, 1)))


def compile_in_turns(contestants, stack, args):
    for round in range(args.first_calls):
        for each in list(contestants)[:: -1 if round % 2 else 1]:
            each.compile(stack, args.window)


def print_table(title, contestants, steps):
    stages = "".join(f"{stage:>12}" for stage in FirstCall._fields)
    print(f"\n{title:24}{'step, ms':>9}{'spread':>7}{'first call, s':>14}{stages}  kernels")
    for name, each in contestants.items():
        stages = "".join(f"{seconds:12.2f}" for seconds in np.median(each.first_calls, 0))
        kernels, in_branches = each.kernels
        print(
            f"{name:24}{1e3 * step_time(steps[name]):9.2f}{1e3 * spread(steps[name].ravel()):7.2f}"
            f"{np.median(np.sum(each.first_calls, 1)):14.2f}{stages}  {kernels} ({in_branches} in branches)"
        )


def models(args):
    for library, layout in itertools.product(args.libraries, args.layouts):
        sizes = (TINY if args.quick else SMALL) | {"library": library, "scanned": layout == "scanned"}
        yield f"{library}, {layout}", sizes


def against_hand(args):
    for title, sizes in models(args):
        ways = {BARE: Contestant(sizes), HAND: Contestant(sizes, is_by_hand=True), OURS: watching(sizes)}
        with ExitStack() as stack:
            compile_in_turns(ways.values(), stack, args)
            check_agreement(ways[HAND], ways[OURS])
            steps = seconds_per_step(ways, args.rounds, args.window)
        print_table(title, ways, steps)
        print(verdict("step / by hand", step_ratio(steps[OURS], steps[HAND]), 1.1))
        print(verdict("first call / by hand", first_call_ratio(ways[OURS], ways[HAND]), 1.1), flush=True)


def health(args):
    """Two compilations of one step can differ by 1% for good, so this takes the mean of several on each side."""
    for title, sizes in models(args):
        copies = itertools.product((False, True), range(args.first_calls))
        ways = {(is_on, copy): watching(sizes, health=is_on) for is_on, copy in copies}
        with ExitStack() as stack:
            for each in ways.values():
                each.compile(stack, args.window)
            steps = seconds_per_step(ways, args.rounds, args.window)
        usual = np.mean([steps[way] for way in ways if not way[0]], 0)
        off, on = np.reshape([step_ratio(steps[way], usual) for way in ways], (2, -1))
        print(f"\n{title}: a step of {1e3 * step_time(usual):.1f} ms, times {off.round(3)} without health")
        print(verdict(f"mean of {on.round(3)} with it / theirs", on.mean() / off.mean(), 1.01), flush=True)


def growth(args):
    depths = (1, 2) if args.quick else (4, 48)
    for title, sizes in models(args):
        shallow, deep = (watching(sizes | {"depth": depth}) for depth in depths)
        with ExitStack() as stack:
            compile_in_turns([shallow, deep], stack, args)
        seconds = [np.median(np.sum(each.first_calls, 1)) for each in (shallow, deep)]
        print(f"\n{title}: the first call takes {seconds[0]:.1f} s and {seconds[1]:.1f} s")
        grown = first_call_ratio(deep, shallow)
        print(verdict(f"{depths[1]} layers / {depths[0]}", grown, depths[1] / depths[0]), flush=True)


WATCHING = {
    "not watched": {},
    "not watched (control)": {},
    "watch_optimizer": {"watch": watch_optimizer},
    "health=True": {"watch": functools.partial(watch_optimizer, health=True)},
    "every=10": {"watch": functools.partial(watch_optimizer, every=10)},
    "histograms, every=10": {"watch": functools.partial(watch_optimizer, stats=("histogram",), every=10)},
    "probe": {"wrap": probe},
    "probe, grads=False": {"wrap": functools.partial(probe, grads=False)},
    "probe of only the blocks": {"wrap": functools.partial(probe, modules=["blocks/?"])},
}


def options(args):
    """Each option by itself, on a larger Equinox model."""
    for layout, names in (
        ({}, list(WATCHING)),
        ({"remat": True}, ["not watched", "probe"]),
        ({"scanned": True, "remat": True}, ["not watched", "probe"]),
    ):
        sizes = (TINY if args.quick else LARGE) | layout
        ways = {name: Contestant(sizes, **{"watch": unchanged} | WATCHING[name]) for name in names}
        with ExitStack() as stack:
            for each in ways.values():
                each.compile(stack, 10)
            steps = seconds_per_step(ways, args.rounds, 10)
        title = ", ".join(layout) or f"{optax.tree.size(ways['probe'].state['params']):,} parameters"
        print(
            f"\n{title:26}{'step, ms':>9}{'spread':>7}{'added':>8}{'first call, s':>15}{'temporary MB':>14}"
        )
        memory = {name: each.compiled.memory_analysis().temp_size_in_bytes for name, each in ways.items()}
        for name, each in ways.items():
            print(
                f"{name:26}{1e3 * step_time(steps[name]):9.2f}{1e3 * spread(steps[name].ravel()):7.2f}"
                f"{step_ratio(steps[name], steps['not watched']) - 1:8.1%}{sum(each.first_calls[0]):15.2f}"
                f"{memory[name] / 1e6:14.1f}",
                flush=True,
            )
        if layout:
            # A block's modules return 11 arrays in float32: 9 of its width, one of 4 times that, and 4 heads' weights.
            of_block = 4 * sizes["batch"] * sizes["length"] * (13 * sizes["width"] + 4 * sizes["length"])
            added = memory["probe"] - memory["not watched"]
            print(verdict("added memory / one block's outputs", added / of_block, 1))


SECTIONS = {"by_hand": against_hand, "health": health, "growth": growth, "options": options}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = {
        "sections": list(SECTIONS),
        "libraries": ["linen", "equinox"],
        "layouts": ["unrolled", "scanned"],
    }
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    parser.add_argument("--rounds", type=int, default=8, help="windows that each contestant runs")
    parser.add_argument(
        "--window", type=int, default=50, help="steps to a row, beside the same numbers by hand"
    )
    parser.add_argument("--first-calls", type=int, default=5, help="how often to compile each of those")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that the benchmark works")
    args = parser.parse_args(argv)
    print(machine())
    for name in args.sections:
        SECTIONS[name](args)


if __name__ == "__main__":
    main()
