"""What reducing a large array costs, in time and in temporary memory, against the same line by hand."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import interleave, verdict
from jaxlog_tracking import collect, record, watch

# For each statistic: the line by hand on float32 values, with a mask or `None`, and the target for the ratio.
BY_HAND = {
    "mean": (lambda x, mask: jnp.mean(x, where=mask), 1.5),
    "sum": (lambda x, mask: jnp.sum(x, where=mask), 1.5),
    "rms": (lambda x, mask: jnp.sqrt(jnp.mean(x * x, where=mask)), 1.5),
    "norm": (lambda x, mask: jnp.sqrt(jnp.sum(x * x)), 1.5),
    "min": (lambda x, mask: jnp.min(x, where=mask, initial=np.inf), 2.5),
    "max": (lambda x, mask: jnp.max(x, where=mask, initial=-np.inf), 2.5),
    "std": (lambda x, mask: jnp.std(x, where=mask), 2.5),
    "histogram": (lambda x, mask: jnp.histogram(x, 256)[0], 1),
    "checksum": (lambda x, mask: jnp.sum(x, where=mask), 2),  # held against a sum
}


def by_hand(name, x, mask):
    # An extreme needs no wider dtype.
    return BY_HAND[name][0](x if name in ("min", "max") else x.astype(np.float32), mask)


def recorded(name, x, mask):
    if name == "norm":
        return watch(x)["norm"]
    return collect(lambda x, mask: record("x", x, name, weight=mask).size)(x, mask)[1]["x"]


def call(program, repeats, *operands):
    for _ in range(repeats):
        jax.block_until_ready(program(*operands))


def large_arrays(args, results):
    rng, side = np.random.default_rng(0), 2048 if not args.quick else 16
    values, is_counted = rng.normal(size=(side, side)), jnp.asarray(rng.random((side, side)) > 0.3)
    print(f"\n{values.size:,} elements: ours / by hand in time; then ms, and MB of temporaries, for each")
    for name, (_, limit) in BY_HAND.items():
        for dtype in ("float32", "bfloat16")[: 1 if args.quick else 2]:
            for mask in (None,) if name in ("norm", "histogram") or args.quick else (None, is_counted):
                x, repeats = jnp.asarray(values, dtype), 1 if name == "histogram" else 5
                ours, theirs = programs = [
                    jax.jit(functools.partial(way, name)).lower(x, mask).compile()
                    for way in (recorded, by_hand)
                ]
                if name not in ("histogram", "checksum"):
                    np.testing.assert_allclose(ours(x, mask).data, np.float32(theirs(x, mask)), rtol=1e-3)
                seconds = interleave(
                    {at: functools.partial(call, each, repeats, x, mask) for at, each in enumerate(programs)},
                    args.rounds,
                )
                ratio = statistics.median(np.divide(seconds[0], seconds[1]))
                times = [f"{1e3 * statistics.median(own) / repeats:.2f}" for own in seconds.values()]
                memory = [each.memory_analysis().temp_size_in_bytes for each in programs]
                allowed = x.nbytes if name == "histogram" else memory[1] + x.nbytes - 1
                case = f"{name}, {dtype}{'' if mask is None else ', masked'}"
                print(
                    verdict(f"{case:28}", ratio, limit),
                    " / ".join(times),
                    "ms,",
                    " / ".join(f"{size / 2**20:.1f}" for size in memory),
                    "MB" if memory[0] <= allowed else "MB MISSED",
                    flush=True,
                )
