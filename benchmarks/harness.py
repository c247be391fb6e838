"""Timing contestants in interleaved rounds, so that a noisy machine slows all of them alike."""

import gc
import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import jax


def interleave(contestants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each round of each contestant. A contestant waits for its own work before it returns."""
    order, shuffler = list(contestants), random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    # Collections then cover what the contestants make, not the compiled programs of all their rivals.
    gc.collect()
    gc.freeze()
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            start = time.perf_counter()
            contestants[name]()
            seconds[name].append(time.perf_counter() - start)
    gc.unfreeze()
    return seconds


def added(times: Sequence[float], baseline: Sequence[float]) -> float:
    """The median, over the rounds, of the time beyond the baseline's in the same round."""
    return statistics.median(own - base for own, base in zip(times, baseline, strict=True))


def spread(times: Sequence[float]) -> float:
    """The interquartile range."""
    first, _, third = statistics.quantiles(times, n=4) if len(times) > 1 else (0, 0, 0)
    return third - first


def verdict(name: str, measured: float, limit: float) -> str:
    return f"{'met   ' if measured <= limit else 'MISSED'} {name}: {measured:.3f} (at most {limit:.3f})"


def machine() -> str:
    device = jax.devices()[0].device_kind
    return f"{device}, {os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}"
