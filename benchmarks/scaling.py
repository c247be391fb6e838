"""How the cost per step grows with devices and replicas: `python -m benchmarks.scaling`"""

import argparse
import functools
import statistics
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks import contestants, workloads
from benchmarks.harness import added, interleave, machine

STEPS = 200


def on_devices(work, count):
    """The state's 32 numbers are sharded, and so each key is the mean of a sharded array."""
    mesh = jax.make_mesh((count,), ("data",), (AxisType.Auto,), devices=jax.devices()[:count])
    return replace(work, init=jax.device_put(work.init, NamedSharding(mesh, PartitionSpec("data")))), None


def for_replicas(work, count):
    return replace(work, init=jnp.tile(work.init, (count, 1))), count


def pair(work, replicas):
    """A loop without logging, the same through `tracker.jit`, and the tracker."""
    tracker, step = contestants.new_tracker(replicas=replicas), contestants.recording(work)
    step = jax.vmap(step) if replicas else step

    def run(compiled):
        state = work.init
        for _ in range(STEPS):
            # On CPU devices, a long queue of collectives can starve its own threads.
            state = compiled(state).block_until_ready()
        tracker.flush()

    return functools.partial(run, jax.jit(step)), functools.partial(run, tracker.jit(step)), tracker


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--replicas", nargs="+", type=int, default=[1, 4, 16, 64, 256])
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args(argv)
    work = workloads.tiny(10, arrays=True)
    cases = {f"{n} devices": pair(*on_devices(work, n)) for n in args.devices if n <= jax.device_count()}
    cases |= {f"{n} replicas": pair(*for_replicas(work, n)) for n in args.replicas}
    runs = {(name, side): case[side] for name, case in cases.items() for side in (0, 1)}
    interleave(runs, 1)
    seconds = interleave(runs, args.rounds)
    print(f"{machine()}\n10 keys, each the mean of 32 numbers: µs per step")
    extras = {name: added(seconds[name, 1], seconds[name, 0]) * 1e6 / STEPS for name in cases}
    for name, case in cases.items():
        case[2].close()
        step, first = statistics.median(seconds[name, 0]) * 1e6 / STEPS, next(iter(extras.values()))
        print(
            f"  {name:14} step {step:8.1f}   tracker.jit adds {extras[name]:8.1f}  {extras[name] / first:6.1f} x"
        )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
