"""Training that is killed and started again, with one code path, through the real tracker."""

import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

from jaxlog_tracking import Histogram, JaxLogTracker, read_run
from tests.runs.outputs import python, wait_until

STEPS = 400


def train(name, stop=0):
    """At step `stop`, it waits to be killed."""
    checkpoint = Path(f"{name}.checkpoint")
    start = int(checkpoint.read_text()) if checkpoint.exists() else 0
    with JaxLogTracker("tensorboard", name=name, resume=True, start_step=start, every=5) as tracker:
        for step in range(start + 1, STEPS + 1):
            tracker.log({"loss": jnp.float32(1 / step), **({"late": step} if step > 150 else {})})
            if step % 20 == 0:
                tracker.write({"score": step, "spread": Histogram([0, step], [1])})
            if step % 50 == 0:
                tracker.flush()
                Path("draft").write_text(str(step))
                os.replace("draft", checkpoint)
            if step == stop - 30:
                print("near", flush=True)
            if step == stop:
                sys.stdin.read()


def contents(name):
    from integrations.tensorboard_readers import scalars  # The killed processes need not import it.

    run = read_run(Path("runs", name))
    series = {key: [list(part) for part in run.series(key)] for key in run.keys if "time/" not in key}
    return run.keys, series, run.histograms("spread"), scalars(Path("runs", name))


def last_step():
    return read_run("runs/broken").series("loss")[0][-1]


@pytest.mark.guarantee
@pytest.mark.slow
def test_killed_and_resumed_run_reads_the_same_as_an_uninterrupted_one():
    train("whole")
    for stop in (195, 290):
        command = python(f"from integrations.test_preemption import train; train('broken', {stop})")
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline() == b"near\n"
                if stop == 195:
                    # A completed window reaches the folder with no flush and no further call.
                    wait_until(lambda: last_step() == 195)
            finally:
                process.kill()
        assert last_step() >= int(Path("broken.checkpoint").read_text())
    train("broken")
    assert contents("broken") == contents("whole")
    assert len(contents("whole")[3]["loss"]) == STEPS // 5
    assert Path("runs/broken/backup/rewind-1-after-150.csv").exists()
