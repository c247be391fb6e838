"""What users stored with the second release, e0ae351: a rich run folder, a killed run on a bucket, and pickles.

`python -m tests.released.stored_by_e0ae351` writes them into the current folder, with the installed package. Never
write them again: every later release has to open them.
"""

import multiprocessing
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np

import jaxlog_tracking as jl

OPTIONS = {"every": 2, "resume": True, "exclude": "time/*", "on_nonfinite": "ignore"}


def media():
    return {
        "picture": jl.Image(np.uint8([[0, 255], [128, 7]])),
        "note": jl.Text("größe"),
        "spread": jl.Histogram([1, 2, 4], [3, 1], nonfinite=1, zeros=2),
        "sound": jl.Audio(np.float32([0, 0.5, -0.5, 0]), 8000),
        "samples": jl.Table({"prompt": ["=1+1", "b"], "score": [0.5, None]}),
        "film": jl.Video(np.zeros((2, 16, 16, 3), np.uint8), fps=4),
    }


def log_steps(tracker, counts, loss=float):
    """Each step has 10 tokens, and a label that is 100 times its count."""
    for count in counts:
        tracker.log({"loss": jl.Log(loss(count)), "tokens": jl.Log(10, "total")}, step=100 * count)


def write_rich_run():
    """Six steps, and then a resume from the fourth, after which step 5 has an infinite loss."""
    with jl.JaxLogTracker(dir="rich", config={"opt": {"lr": 0.1}}, **OPTIONS) as tracker:
        log_steps(tracker, range(1, 7))
    with jl.JaxLogTracker(dir="rich", config={"opt": {"lr": 0.2}}, start_step=4, **OPTIONS) as tracker:
        log_steps(tracker, range(5, 9), lambda count: np.inf if count == 5 else -1.0 * count)
        tracker.update_config({"size": 3})
        tracker.write(media())
        with tracker.phase("eval"):
            tracker.log({"accuracy": 0.75})


def write_until_killed():
    """A finished start leaves plain files, and a killed one adds patches to them, with a new column and media."""
    url = Path("killed").absolute().as_uri()
    with jl.JaxLogTracker(dir=url, config={"lr": 0.1}, **OPTIONS) as tracker:
        log_steps(tracker, [1, 2])
    tracker = jl.JaxLogTracker(dir=url, config={"lr": 0.1}, **OPTIONS)
    log_steps(tracker, [3, 4])
    tracker.flush()
    log_steps(tracker, [5, 6], lambda count: np.inf if count == 6 else 1.0 * count)
    tracker.write({"late": 1.5, "picture": media()["picture"]})
    tracker.flush()
    os.kill(os.getpid(), signal.SIGKILL)


class RelativePickler(pickle.Pickler):
    """`Runs` keeps absolute paths, which would hold only where the pickle was made."""

    def reducer_override(self, value):
        return (type(value), (os.path.relpath(value),)) if isinstance(value, Path) else NotImplemented


def write_pickles():
    Path("plain.csv").write_text("step,loss\n1,0.5\n2,0.25\n")
    run, runs = jl.read_run("rich"), jl.read_runs("rich", "plain.csv")
    assert runs[1].keys  # One of the two is loaded, and the other is not.
    objects = {
        "run": run,
        "runs": runs,
        "incident": run.incidents[0],
        "row": jl.Row(5, 1.5, media()),
        "read_media": {key: run.media(key)[0][1] for key in media()},
    }
    with open("objects.pickle", "wb") as file:
        RelativePickler(file).dump(objects)


if __name__ == "__main__":
    child = multiprocessing.get_context("fork").Process(target=write_until_killed)
    child.start()
    child.join()
    shutil.rmtree("runs")  # The local copy is lost with the machine.
    write_rich_run()
    write_pickles()
