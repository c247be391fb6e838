"""SIGTERM in a job of two real processes, each in a folder that the other does not see."""

import socket
import subprocess
import sys

import pytest

from integrations.wandb_server import connected
from jaxlog_tracking import read_run
from tests.tracker.helpers import table

JOB = """
import os, signal, sys, time, jax
from jax.experimental import multihost_utils
from jaxlog_tracking import JaxLogTracker, Log, read_run
index, address, order = int(sys.argv[1]), *sys.argv[2:]
options = dict(dir="run", every=10**6, flush_on_sigterm=True)
early = JaxLogTracker("wandb", **options) if order == "before" else None
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate")
if order == "after":
    JaxLogTracker("none", **options).close()  # It must hand the signal back.
    jax.devices()
    jax.distributed.is_initialized = lambda: False  # as on a pod
with early or JaxLogTracker(**options) as tracker:
    for step in range(3000):
        tracker.log({"n": Log(1, "sum")})
        time.sleep(0.01)
        if step == 4 and index == (order == "before"):
            os.kill(os.getpid(), signal.SIGTERM)
        if multihost_utils.reached_preemption_sync_point(step):
            print("checkpoint", tracker.step, tracker.latest.get("n"))
            break
"""


def run_job(order, root):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    children = []
    try:
        for index in "01":
            (root / index).mkdir()
            command = [sys.executable, "-c", JOB, index, address, order]
            children.append(subprocess.Popen(command, cwd=root / index, stdout=subprocess.PIPE, text=True))
        outputs = [child.communicate(timeout=150)[0].partition("checkpoint")[2].split() for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0]
    assert not list((root / "1").iterdir())
    assert outputs[0][0] == outputs[1][0]
    assert read_run(root / "0/run").series("n")[1].sum() == int(outputs[0][0])
    return outputs


@pytest.mark.slow(every_jax=True)
def test_a_peers_sigterm_reaches_jax_through_an_early_tracker_and_marks_the_wandb_run(tmp_path, monkeypatch):
    with connected(monkeypatch) as server:
        outputs = run_job("before", tmp_path)
    assert float(outputs[1][1]) == 5
    assert (server.run.preempting, server.run.exit_code) == (True, 1)


@pytest.mark.slow(every_jax=True)
def test_a_late_tracker_on_a_pod_has_one_writer_and_saves_its_window_at_the_signal(tmp_path):
    run_job("after", tmp_path)
    assert table(tmp_path / "0/run")[5] == {"n": 5}
