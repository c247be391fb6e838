import contextlib
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp

from jaxlog_tracking import JaxLogTracker, read_run


def table(folder):
    """`{step: {key: value}}` of a run folder, without the step rate."""
    run, found = read_run(folder), {}
    for key in run.keys:
        for step, value in zip(*(array.tolist() for array in run.series(key)), strict=True):
            row = found.setdefault(step, {})
            if key != "time/steps_per_sec":
                row[key] = value
    return dict(sorted(found.items()))


def rows(tracker):
    tracker.close()
    return table(tracker.dir)


def row_of(*trees, **options):
    """The one row that logging these trees makes, with the values as a backend gets them."""
    with JaxLogTracker(**{"every": len(trees), "on_nonfinite": "ignore", **options}) as tracker:
        for tree in trees:
            tracker.log(tree)
    return {key: value for key, value in tracker.latest.items() if key != "time/steps_per_sec"}


@contextlib.contextmanager
def compilations():
    """A list that gains an item for each program that XLA compiles."""
    found = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@jax.jit
def slowly(x, iterations=60_000_000):
    """`x`, after about half a second on the device. The matrix product makes the CPU run it asynchronously."""
    start = (jnp.ones((64, 64)) * x @ jnp.ones((64, 64)))[0, 0]
    return jnp.where(jax.lax.fori_loop(0, iterations, lambda _, y: jnp.sqrt(y * y + 1), start) >= 0, x, 0)


def run_script(code, *args, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)
