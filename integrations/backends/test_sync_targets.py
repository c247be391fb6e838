"""`jaxlog sync` and the backend contract against the real W&B client and TensorBoard's reader."""

import signal
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from integrations.wandb_server import connected
from jaxlog_tracking import Histogram, Image, Text
from jaxlog_tracking.cli import main
from jaxlog_tracking.testing import check_backend
from tests.runs.made import make_file, make_run
from tests.runs.outputs import run_python

ROWS = {step: {"loss": step / 4} for step in (1, 2, 3, 4)}
ROWS[2] |= {"weights": Histogram([0, 1], [3]), "picture": Image(np.eye(4)), "sample": Text("hello")}
LOSS = [(step, step / 4) for step in ROWS]


def events(folder):
    return EventAccumulator(str(Path(folder, "tensorboard")), {"scalars": 0, "histograms": 0}).Reload()


def scalars(folder, key):
    return [(event.step, event.value) for event in events(folder).Scalars(key)]


def sync_until_killed(name, step):
    source = """
        import os, signal
        from jaxlog_tracking.backends.registry import make_backend
        from jaxlog_tracking.cli import main
        kind = type(make_backend(sys.argv[1]))
        write = kind.write
        kind.write = lambda self, row: (
            os.kill(os.getpid(), signal.SIGKILL) if row.step == int(sys.argv[2]) else write(self, row)
        )
        main(["sync", "run", "--to", sys.argv[1]])
    """
    run_python(source, name, step, exit_code=-signal.SIGKILL)


def test_tensorboard_keeps_the_contract():
    check_backend(
        "tensorboard", lambda run: {key: dict(scalars(run.dir, key)) for key in ("loss", "eval/correct")}
    )


def test_a_killed_sync_to_tensorboard_can_be_repeated():
    make_run(ROWS, config={"lr": 0.1})
    sync_until_killed("tensorboard", 3)
    assert scalars("run", "loss") == LOSS[:2]
    for options in ([], [], ["--again"]):
        assert main(["sync", "run", "--to", "tensorboard", *options]) == 0
        assert scalars("run", "loss") == LOSS
    stored = events("run")
    assert [len(stored.Histograms("weights")), len(stored.Images("picture"))] == [1, 1]


@pytest.mark.parametrize(("path", "notes"), [("file.csv", "file.csv.sync"), ("run/metrics.csv", "run")])
def test_a_file_from_a_spreadsheet_goes_to_tensorboard(path, notes):
    make_run({})
    for lines in ("1;0,25\r\n", "2;0,5\r\n1;0,25\r\n"):
        make_file(("Results\r\nStep;loss\r\n" + lines).encode("utf-16"), path)
        assert main(["sync", path, "--to", "tensorboard"]) == 0
    assert scalars(notes, "loss") == LOSS[:2]


@pytest.fixture
def wandb_server(monkeypatch):
    with connected(monkeypatch) as server:
        yield server


def test_wandb_keeps_the_contract(wandb_server):
    run_python("from jaxlog_tracking.testing import check_backend; check_backend('wandb')")
    assert [(50, 0.02), (100, 0.01), (150, 1 / 150)] in [
        run.series("loss") for run in wandb_server.runs.values()
    ]


def test_a_sync_to_wandb_that_was_interrupted_can_be_repeated(wandb_server):
    make_run(ROWS, config={"lr": 0.1})
    run_python("""
        from jaxlog_tracking import WandbBackend
        from jaxlog_tracking.cli import main
        write = WandbBackend.write

        def interrupted(self, row):
            write(self, row)
            if row.step == 3:
                raise KeyboardInterrupt

        WandbBackend.write = interrupted
        assert main(["sync", "run", "--to", "wandb"]) == 130
        WandbBackend.write = write
        assert main(["sync", "run", "--to", "wandb"]) == main(["sync", "run", "--to", "wandb"]) == 0
    """)
    run = wandb_server.run
    assert (run.series("loss"), run.config["lr"], run.exit_code) == (LOSS, 0.1, 0)
    assert [len(run.series(key)) for key in ("weights", "picture", "sample")] == [1, 1, 1]


def test_a_run_that_wandb_took_offline_reaches_the_server(wandb_server):
    run_python("""
        from jaxlog_tracking import WandbBackend
        from jaxlog_tracking.cli import main
        from tests.runs.outputs import Driver
        with Driver(WandbBackend(mode="offline")) as run:
            run.write(1, loss=0.25)
        assert main(["sync", "run", "--to", "wandb"]) == 0
    """)
    assert wandb_server.run.series("loss") == LOSS[:1]
