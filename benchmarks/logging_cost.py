"""What each way of logging costs a step, and the targets: `make bench`, or `python -m benchmarks.logging_cost`."""

import argparse
import functools
import itertools
import json
import os
import statistics
import time
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import contestants, transformer, workloads
from benchmarks.arrays import large_arrays
from benchmarks.contestants import WINDOW
from benchmarks.harness import added, interleave, machine, spread, verdict
from jaxlog_tracking import Log, watch_optimizer

BASE, RETURNED = "no logging", "returned and ignored"
LIBRARIES = ["clu.metrics", "nnx.MultiMetric"]
BUFFERS = ["buffer per key", "buffer per key, not donated"]
RIVALS = ["float() on each", "list fetched per window", "jax.debug.callback", *BUFFERS, *LIBRARIES]

KEYS = {"tiny": (10, 100, 1000), "transformer": (100,)}
# What a way may add to its baseline, as a share of what its rival adds. `tracker.log` and a buffer per key both need
# a step that returns the values, so that step is their baseline.
SHARES_AT_100_KEYS = [
    ("tracker.log", ["buffer per key"], RETURNED, 1 / 5),
    ("pack_logs and tracker.log", ["clu.metrics"], BASE, 1 / 10),
    ("tracker.jit", ["clu.metrics"], BASE, 1 / 40),
]


def race(title, makers, windows, rounds, steps_per_window=WINDOW):
    """`{name: microseconds per step in each round}`, after checking that all give the same means."""
    runs, means = {}, []
    for name, make in makers.items():
        start = time.perf_counter()
        runs[name] = make()
        if found := runs[name](windows):
            means.append(found)
        if (seconds := time.perf_counter() - start) > 10:
            print(f"({title}: {name} took {seconds:.0f} s to compile and warm up)", flush=True)
    for found in means:
        np.testing.assert_allclose([found[key] for key in means[0]], list(means[0].values()), rtol=1e-3)
    seconds = interleave({name: functools.partial(run, windows) for name, run in runs.items()}, rounds)
    times = {}
    for name, run in runs.items():
        closing = timed(run.close) / rounds if hasattr(run, "close") else 0
        times[name] = [1e6 * (own + closing) / (windows * steps_per_window) for own in seconds[name]]
    first = statistics.median(next(iter(times.values())))
    print(f"\n{title}: µs per step over {rounds} rounds of {windows * steps_per_window} steps")
    for name, own in times.items():
        middle = statistics.median(own)
        print(f"  {name:32}{middle:11.2f}  IQR {spread(own):9.2f}  {middle / first:8.2f} x", flush=True)
    return times


def timed(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def share(times, name, rivals, baseline):
    """The time that `name` adds over the baseline, as a share of the least that a rival adds."""
    return added(times[name], times[baseline]) / min(added(times[rival], times[baseline]) for rival in rivals)


def loops(args, results):
    for name in args.workloads:
        for count in args.keys or (KEYS[name] if not args.all else (10, 100, 1000, 10_000)):
            make_work = {"tiny": workloads.tiny, "transformer": workloads.language_model}[name]
            work = make_work(count, values=workloads.products if count > 1000 else workloads.multiples)
            skip = [*args.skip]
            if count >= 1000:  # It would take minutes to compile.
                skip.append("nnx.MultiMetric")
            if not args.keys and not args.all:  # It would take two minutes of the default run.
                skip.append("jax.debug.callback")
            makers = {key: make for key, make in contestants.everyone(work).items() if key not in skip}
            rounds = args.rounds if count < 1000 else min(args.rounds, 5 if count == 1000 else 3)
            windows = max(1, 1000 // count) if name == "tiny" and not args.quick else 1
            times = race(f"{name} step, {count} keys", makers, windows, rounds)
            results[f"{name} {count}"] = middle = {key: statistics.median(own) for key, own in times.items()}
            best = min(middle[rival] for rival in RIVALS if rival in middle)
            for ours in ("tracker.log", "tracker.jit"):
                print(verdict(f"{ours}, whole loop / the best other way", middle[ours] / best, 1))
            if (name, count) == ("tiny", 10):
                print(
                    verdict(
                        "tracker.log, whole loop / buffer per key",
                        middle["tracker.log"] / middle["buffer per key"],
                        1,
                    )
                )
            if (name, count) == ("tiny", 100) and "clu.metrics" not in skip:
                for ours, rivals, baseline, limit in SHARES_AT_100_KEYS:
                    what = f"{ours} adds / {' or '.join(rivals)} adds"
                    print(verdict(what, share(times, ours, rivals, baseline), limit))
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))


def profile(args, results):
    """Where the time of `tracker.jit` and `tracker.log` goes. Each stage does what the one before does, and more."""
    work = workloads.tiny(args.size(100))
    everyone, step = contestants.everyone(work), contestants.returning_step(work)
    stages = {
        "tracker.jit": {
            "JAX's floor": lambda: contestants.one_more_array(work),
            "our compiled code": lambda: contestants.push_in_step(work),
            "our Python in the call": lambda: contestants.jit_without_rows(work),
        },
        "tracker.log": {
            "JAX's floor": everyone["flatten and empty dispatch"],
            "our compiled code": lambda: contestants.push_after_step(work, step),
            "our Python in the call": lambda: contestants.log_without_rows(work, step),
        },
    }
    for ours, [rival], baseline, limit in (row for row in SHARES_AT_100_KEYS if row[0] in stages):
        parts = {baseline: everyone[baseline], **stages[ours], "the worker": everyone[ours]}
        makers = {**parts, rival: everyone[rival]}
        times = race(f"{ours}, stage by stage", makers, args.size(10), 2 * args.rounds)
        for earlier, name in itertools.pairwise(parts):
            print(f"       {name} adds {added(times[name], times[earlier]):.1f} µs a step")
        print(f"       the worker takes {WINDOW * added(times[name], times[earlier]):.0f} µs a window")
        total, theirs = (added(times[name], times[baseline]) for name in ("the worker", rival))
        print(f"       in all {total:.1f} µs, and the target allows {limit * theirs:.1f}")


def arrays(args, results):
    everyone = contestants.everyone(workloads.tiny(args.size(100), arrays=True))
    makers = {name: everyone[name] for name in [BASE, *LIBRARIES, "tracker.jit"]}
    times = race("tiny step, each key the mean of an array", makers, args.size(10), args.rounds)
    print(
        verdict(
            "tracker.jit adds / the best library adds", share(times, "tracker.jit", LIBRARIES, BASE), 1 / 6
        )
    )


def mirrors(args, results):
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_SILENT="true",
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
        WANDB_ERROR_REPORTING="false",
        WANDB_X_DISABLE_STATS="true",
        WANDB_X_DISABLE_META="true",
        WANDB_X_DISABLE_MACHINE_INFO="true",
    )
    work = workloads.language_model(args.size(100))
    makers = {
        BASE: lambda: contestants.no_logging(work),
        f"{BASE} (control)": lambda: contestants.no_logging(work),
        "tracker.jit": lambda: contestants.tracker_jit(work, ["tensorboard", "wandb"]),
    }
    times = race("transformer step, to CSV, TensorBoard and offline W&B", makers, 1, 5 * args.rounds)
    step = statistics.median(times[BASE])
    print(f"       the control adds / the step: {added(times[f'{BASE} (control)'], times[BASE]) / step:.3f}")
    print(verdict("tracker.jit adds / the step", added(times["tracker.jit"], times[BASE]) / step, 0.02))


def incidents(args, results):
    """A healthy run of the fastest step, with two keys watched for spikes."""
    work, unsearched = workloads.tiny(args.size(100)), "without the search"
    # Each round starts anew, which would be a spike unless it starts where the values have settled.
    work = replace(work, init=jax.lax.fori_loop(0, 500, lambda _, state: work.step(state)[0], work.init))
    makers = {
        unsearched: lambda: contestants.tracker_jit(work, finds_incidents=False),
        f"{unsearched} (control)": lambda: contestants.tracker_jit(work, finds_incidents=False),
        "with it": lambda: contestants.tracker_jit(work, spikes=work.keys[:2]),
    }
    times = race("tracker.jit and the search for incidents", makers, args.size(100), 2 * args.rounds)
    for name in list(makers)[1:]:
        print(f"       {name} adds {added(times[name], times[unsearched]):.2f} µs")


class State(eqx.Module):
    layers: list[eqx.nn.Linear]
    logs: list[Log]


def walk(args, results):
    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    values = [jnp.float32(index) for index in range(20)]
    state = State([jax.tree.map(jnp.copy, layer) for _ in range(args.size(1000))], list(map(Log, values)))
    tracker, dispatch = contestants.new_tracker(), jax.jit(lambda *xs: xs[0] + 1, keep_unused=True)

    def repeated(call):
        def run(windows):
            for _ in range(windows * WINDOW):
                call()
            tracker.flush()

        return lambda: run

    makers = {
        "one flatten": repeated(lambda: jax.tree.flatten(state)),
        "one dispatch": repeated(lambda: dispatch(*values)),
        "tracker.log": repeated(lambda: tracker.log(state)),
    }
    times = race("an Equinox state of 2,000 arrays and 20 logs", makers, 1, 5 * args.rounds)
    tracker.close()
    flattens = added(times["tracker.log"], times["one dispatch"]) / statistics.median(times["one flatten"])
    print(verdict("(tracker.log - one dispatch) / one flatten", flattens, 1.2))


def scan(args, results):
    work = workloads.tiny(args.size(100))
    for every in (args.size(1000), WINDOW):
        makers = {
            "a bare scan with a host call": functools.partial(contestants.bare_scan, work, every),
            "tracker.scan": functools.partial(contestants.tracker_scan, work, every),
        }
        floor, ours = race(
            f"one compiled loop, windows of {every}", makers, args.size(50), args.rounds, every
        ).values()
        print(verdict("tracker.scan / the bare scan", statistics.median(ours) / statistics.median(floor), 2))


def compiling(args, results):
    """Tracing and compiling a step of a 12-layer transformer."""

    def with_norms_by_hand(tx):
        def norms(*trees):
            return jax.tree.map(lambda x: jnp.sqrt(jnp.sum(x * x)), trees)

        def update(grads, state, params):
            updates, inner = tx.update(grads, state[0], params)
            return updates, (inner, norms(grads, updates, params))

        return optax.GradientTransformation(lambda params: (tx.init(params), norms(*[params] * 3)), update)

    def compile_step(state, step):
        jax.clear_caches()
        jax.jit(step).lower(state).compile()

    wrappers = {
        "not watched": lambda tx: tx,
        "norms by hand": with_norms_by_hand,
        "watch_optimizer": watch_optimizer,
        "with histograms": lambda tx: watch_optimizer(tx, stats=("norm", "histogram")),
    }
    sizes = (
        {"width": 256, "depth": 12, "batch": 2, "length": 16}
        if not args.quick
        else {"width": 4, "depth": 1, "batch": 1, "length": 2}
    )
    steps = {name: transformer.training(wrap(optax.adamw(3e-4)), **sizes) for name, wrap in wrappers.items()}
    seconds = interleave(
        {name: functools.partial(compile_step, *pair) for name, pair in steps.items()}, 3 if args.all else 1
    )
    middle = {name: statistics.median(own) for name, own in seconds.items()}
    print(
        "\ntracing and compiling 12 layers, seconds:",
        ", ".join(f"{name} {own:.1f}" for name, own in middle.items()),
    )
    print(
        verdict("watch_optimizer / norms by hand", middle["watch_optimizer"] / middle["norms by hand"], 1.5)
    )
    print(verdict("with histograms / without", middle["with histograms"] / middle["watch_optimizer"], 2))


def first_calls(args, results):
    def first_of_log(count, shape):
        values = jax.device_put({str(index): np.ones(shape, np.float32) for index in range(count)})
        with contestants.new_tracker() as tracker:
            return timed(lambda: tracker.log(Log(values)))

    def first_of_jit(count, shape):
        work = workloads.tiny(count, arrays=bool(shape))
        with contestants.new_tracker() as tracker:
            plain = timed(lambda: jax.jit(lambda state: work.step(state)[0])(work.init))
            return timed(lambda: tracker.jit(contestants.recording(work))(work.init)) - plain

    def first_of_buffers(count, shape):
        values = jax.device_put({str(index): np.float32(1) for index in range(count)})
        buffers = contestants.empty_buffers(values)
        return timed(lambda: contestants.buffer_update()(*buffers, values))

    cases = [("buffer per key", first_of_buffers, 1000, ())]
    for name, first in (("tracker.log", first_of_log), ("tracker.jit", first_of_jit)):
        cases += [
            (name, first, 1000, ()),
            (name, first, 1000, (32,)),
            *[(name, first, 10_000, ())] * args.all,
        ]
    seconds = {(name, count, shape): [] for name, _, count, shape in cases}
    for _ in range(3 if args.all else 1):
        for name, first, count, shape in cases:
            jax.clear_caches()
            seconds[name, count, shape].append(first(args.size(count), shape))
    middle = {case: statistics.median(own) for case, own in seconds.items()}
    print("\nfirst call: seconds")
    for (name, count, shape), own in middle.items():
        print(f"  {name:16}{count:7} {'arrays ' if shape else 'scalars'}{own:8.2f}")
    for name in ("tracker.log", "tracker.jit"):
        scalars = middle[name, 1000, ()]
        print(
            verdict(
                f"{name}, 1,000 scalars / buffer per key", scalars / middle["buffer per key", 1000, ()], 1 / 5
            )
        )
        print(verdict(f"{name}, 1,000 arrays / 1,000 scalars", middle[name, 1000, (32,)] / scalars, 3))
        if args.all:
            print(verdict(f"{name}, 10,000 scalars / 1,000 scalars", middle[name, 10_000, ()] / scalars, 15))


USUAL_SECTIONS = loops, arrays, large_arrays, mirrors, incidents, walk, scan, compiling, first_calls
SECTIONS = {section.__name__: section for section in (*USUAL_SECTIONS, profile)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sections", nargs="+", choices=SECTIONS, default=[each.__name__ for each in USUAL_SECTIONS]
    )
    parser.add_argument("--keys", nargs="+", type=int, help="the numbers of keys for the loops")
    parser.add_argument(
        "--all",
        action="store_true",
        help="add the cases with most keys, and compile three times",
    )
    parser.add_argument(
        "--workloads", nargs="+", choices=["tiny", "transformer"], default=["tiny", "transformer"]
    )
    parser.add_argument("--skip", nargs="+", default=[], help="contestants to leave out of the loops")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--json", type=Path, help="add the loops' medians to this file, for benchmarks.chart")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    args = parser.parse_args(argv)
    args.size = lambda full: max(1, full // 100) if args.quick else full
    print(machine())
    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    for section in args.sections:
        seconds = timed(functools.partial(SECTIONS[section], args, results))
        print(f"({section} took {seconds:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
