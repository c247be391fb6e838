"""The console backend on a pseudo-terminal, and in a notebook's kernel."""

import os
import pty
import re
import select
import subprocess

import pytest
from jupyter_client import KernelManager

from tests.runs.outputs import python

# The loop cannot go past its first window until the test has seen that window drawn.
SCAN = """
    import jax, jax.numpy as jnp
    from jax.experimental import io_callback
    from jaxlog_tracking import JaxLogTracker, Log

    def pause(step):
        if step == 15:
            sys.stdin.readline()
            print("saved [/checkpoint]", flush=True)

    def body(step, _):
        io_callback(pause, None, step, ordered=True)
        return step + 1, {"loss": Log(step * 1.0)}

    with JaxLogTracker("console", name="first", every=10, total_steps=20) as tracker:
        tracker.scan(body, jnp.int32(0), length=20)
"""


@pytest.fixture
def terminal(monkeypatch):
    """The end to read from, and the end to give a process."""
    for name, value in {"TERM": "xterm", "COLUMNS": "90", "LINES": "24", "PYTHONUTF8": "1"}.items():
        monkeypatch.setenv(name, value)
    ends = pty.openpty()
    yield ends
    for end in ends:
        os.close(end)


def read_until(terminal, text, seen=b""):
    while text.encode() not in seen:
        assert select.select([terminal], [], [], 120)[0], seen
        seen += os.read(terminal, 4096)
    return seen


def test_a_terminal_is_redrawn_while_a_scan_runs(terminal):
    ours, theirs = terminal
    with subprocess.Popen(
        python(SCAN), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=theirs
    ) as process:
        try:
            seen = read_until(ours, "step 10/20 (50%)")
        finally:
            process.stdin.close()
        seen = read_until(ours, "14.5", read_until(ours, "finished", seen)).decode(errors="replace")
        assert process.stdout.read() == b"saved [/checkpoint]\n"
    assert process.returncode == 0
    assert re.search(r"first.*━.*steps/s, 0:\d\d:\d\d left", seen)
    assert "\x1b[1A\x1b[2K" in seen  # Up a line, and erase it.


def test_prints_pass_through_the_panel_unchanged_but_a_forked_worker_bypasses_it(terminal):
    source = """
        import os
        from jaxlog_tracking import ConsoleBackend, RunInfo
        backend = ConsoleBackend()
        backend.start(RunInfo(dir=None, name="first"))
        print("[/saved] :smile:", end="", flush=True)
        if os.fork() == 0:
            os._exit(sys.stdout is not sys.__stdout__)
        assert os.wait()[1] == 0 and sys.stdout is not sys.__stdout__
        backend.close(failed=False)
        assert sys.stdout is sys.__stdout__
    """
    ours, theirs = terminal
    subprocess.run(python(source), stdout=theirs, stderr=theirs, check=True, timeout=120)
    assert b"[/saved] :smile:" in read_until(ours, "finished")


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """A function that runs a cell, and returns the messages that came meanwhile."""
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, timeout=120, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [(message["msg_type"], message["content"]) for message in messages]

    try:
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook_gets_one_output_that_is_updated_in_place(notebook):
    messages = notebook("""
from jaxlog_tracking import JaxLogTracker
with JaxLogTracker("console", name="first", every=10, total_steps=20) as tracker:
    for step in range(20):
        tracker.log({"<b>loss": float(step)})
""")
    (created,) = [content for kind, content in messages if kind == "display_data"]
    updates = [content for kind, content in messages if kind == "update_display_data"]
    assert {update["transient"]["display_id"] for update in updates} == {created["transient"]["display_id"]}
    assert re.search(r"(?s)step 20/20.*finished.*&lt;b&gt;loss.*14\.5", updates[-1]["data"]["text/html"])
    assert not [content for kind, content in messages if kind == "stream" and "first" in content["text"]]
