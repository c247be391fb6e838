"""Real processes under `jax.distributed`, on loopback, each in a folder that the others do not see."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxlog_tracking import read_run
from jaxlog_tracking.testing import assert_runs_close
from tests.tracker.helpers import table


def run_job(scenario, folders):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("process.py"), scenario, str(port), str(len(folders))]
    children = []
    try:
        for index, folder in enumerate(folders):
            folder.mkdir()
            children.append(
                subprocess.Popen([*command, str(index)], cwd=folder, stdout=subprocess.PIPE, text=True)
            )
        outputs = [child.communicate(timeout=150)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    return [
        json.loads(output.partition("REPORT")[2].splitlines()[0]) for output in outputs if "REPORT" in output
    ]


@pytest.mark.slow(every_jax=True)
def test_two_processes_give_the_run_of_one(tmp_path):
    first, second = run_job("train", [tmp_path / "0", tmp_path / "1"])
    run_job("train", [tmp_path / "alone"])
    assert not list((tmp_path / "1").iterdir())
    assert_runs_close(tmp_path / "0/run", tmp_path / "alone/run", rtol=1e-6)
    x = np.concatenate([np.arange(8) + i for i in (0, 0, 1, 1)])
    found = table(tmp_path / "0/run")
    assert list(found) == [4, 8, 12, 13]
    assert found[4] == pytest.approx({"x/sum": x.sum(), "x/max": 8, "x/std": x.std(), "own/0": 0, "own/1": 0})
    assert [h.counts.sum() for _, h in read_run(tmp_path / "0/run").histograms("histogram")] == [16, 24, 32]

    assert (first.pop("warnings"), second.pop("warnings")) == (
        [],
        ["The first NaN or infinity came at step 1, in 'own'."],
    )
    assert (first.pop("incidents"), second.pop("incidents")) == ([[5, "x"]], [[1, "own"]])
    assert first == second
    assert first.pop("cut") == [5, 6, 6, 8]
    assert "needs start_step" in first.pop("without start_step")
    assert first == {"step": 13, "result": {"x": 7, "own": 0}, "resumed": 13, "stopped": ["x", 5, 8]}


@pytest.mark.slow(every_jax=True)
def test_process_0_keeps_its_rows_and_ends_when_a_peer_dies(tmp_path):
    run_job("peer dies", [tmp_path / "0", tmp_path / "1"])
    assert list(table(tmp_path / "0/run").items())[:2] == [(4, {"x": 3.5}), (6, {"x": 3.5})]
