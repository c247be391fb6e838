"""The last rows are saved however the process ends."""

import inspect
import itertools
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

from jaxlog_tracking import JaxLogTracker, JaxLogWarning, Log
from tests.tracker.helpers import rows, run_script, slowly, table

START = """
import os, signal, sys, threading, time
import jax.numpy as jnp
from jaxlog_tracking import JaxLogTracker, Log
one = {{"n": Log(jnp.int32(1), "sum")}}
{before}
tracker = JaxLogTracker(dir="run", every=1000, flush_on_sigterm=True)
for _ in range(3):
    tracker.log(one)
"""


def status(folder):
    return json.loads((folder / "run" / "run.json").read_text())["status"]


@pytest.mark.parametrize(
    ("ending", "code", "expected"),
    [
        ("del tracker\ntry: sys.exit(2)\nexcept SystemExit: pass", 0, "finished"),
        ("try: (lambda: sys.exit(jnp.zeros(2)))()\nfinally: print()", 1, "failed"),
        ("1 / 0", 1, "failed"),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM, "failed"),
    ],
)
@pytest.mark.guarantee
def test_the_open_window_is_saved_without_close(tmp_path, ending, code, expected):
    done = run_script(START.format(before="") + ending)
    assert done.returncode == code, done.stderr
    assert (table(tmp_path / "run"), status(tmp_path)) == ({3: {"n": 3}}, expected)


@pytest.mark.guarantee
def test_a_child_of_multiprocessing_saves_its_own_tracker_and_says_how_it_ended(tmp_path):
    done = run_script("""
        import multiprocessing, sys, threading
        from jaxlog_tracking import JaxLogTracker

        def train(name, ending):
            tracker = JaxLogTracker(dir=f"{name}/run")
            tracker.log({"x": 1})
            exec(ending)

        in_a_thread = "threading.Timer(0.2, tracker.log, [{'x': 3}]).start()"
        for each in enumerate([in_a_thread, "sys.exit(0)", "raise SystemExit(1)", "1 / 0"]):
            child = multiprocessing.get_context("fork").Process(target=train, args=each)
            child.start()
            child.join()
        train(4, "sys.exit(0)")
    """)
    assert done.returncode == 0, done.stderr
    assert [table(f"{name}/run") for name in range(5)] == [{2: {"x": 2}}] + [{1: {"x": 1}}] * 4
    assert [name for name in range(5) if status(tmp_path / str(name)) != "finished"] == [2, 3]


def test_an_exception_in_a_with_block(tmp_path):
    def train():
        with JaxLogTracker(dir="run") as tracker:
            tracker.log({"x": 1})
            raise KeyError

    with pytest.raises(KeyError):
        train()
    assert (table(tmp_path / "run"), status(tmp_path)) == ({1: {"x": 1}}, "failed")


def interrupted(call, at):
    """Whether `call` lasted until its `at`-th point where Python looks for signals, and so was interrupted."""
    points = itertools.count()

    def profile(frame, event, _):
        ours = "jaxlog_tracking" in frame.f_globals.get("__name__", "")
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if ours and event in ("call", "c_return") and not is_generator and next(points) == at:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.guarantee
def test_ctrl_c_anywhere_in_a_call_loses_and_repeats_nothing():
    tracker = JaxLogTracker(every=2)
    first, second = ({"n": Log(jnp.int32(n), "sum")} for n in (1, 10))
    sums = []
    for at in itertools.count():
        while tracker.step % 2 or not tracker.step:
            tracker.log(first)
        tracker.log({})
        tracker.log({})
        tracker.flush()
        start = tracker.step
        tracker.log(first)
        if not interrupted(lambda: tracker.log(second), at):
            break
        tracker.flush()
        sums.append(sum(row.get("n", 0) for step, row in table(tracker.dir).items() if step > start))
    tracker.close()
    assert set(sums) == {1, 11}


@pytest.mark.guarantee
def test_sigterm_saves_and_goes_on_to_the_scripts_handler_and_ctrl_c_ends_it(tmp_path):
    ending = """
for i in range(20):
    threading.Timer(0.002, os.kill, (os.getpid(), signal.SIGTERM)).start()
    while len(saved) <= i:
        tracker.log(one)
assert len(set(saved)) > 10, saved
print(tracker.step)
tracker.log(one)
signal.default_int_handler(signal.SIGINT, None)
"""
    before = "saved = []; signal.signal(signal.SIGTERM, lambda *_: saved.append(os.stat('run/metrics.csv').st_size))"
    done = run_script(START.format(before=before) + ending)
    assert done.returncode == -signal.SIGINT, done.stderr
    found = table(tmp_path / "run")
    assert sum(row.get("n", 0) for row in found.values()) == max(found) == int(done.stdout) + 1


@pytest.mark.guarantee
def test_a_forked_child_writes_and_closes_nothing(tmp_path):
    ending = """
if os.fork() == 0:
    tracker.log({"child": 1})
    tracker.write({"child": 1})
    tracker.flush()
    tracker.close()
    sys.stdout.flush()
    import atexit; atexit._run_exitfuncs(); os._exit(0)
assert os.wait()[1] == 0
assert '"running"' in open("run/run.json").read()
tracker.log(one)
"""
    done = run_script(START.format(before="") + ending)
    assert done.returncode == 0, done.stderr
    assert table(tmp_path / "run") == {4: {"n": 4}}


@pytest.mark.guarantee
@pytest.mark.parametrize("lag", [1, 10_000_000], ids=["the device keeps up", "the device is behind"])
def test_steps_before_a_failure_on_the_device_are_kept(lag):
    tracker = JaxLogTracker(every=100)
    pair = jax.jit(lambda x: eqx.error_if(x, x < 0, "negative"))
    tracker.log({"x": slowly(jnp.float32(1), 1)})
    tracker.log({"x": slowly(jnp.float32(2), 1)})
    tracker.log({"x": slowly(jnp.float32(3), lag)})
    tracker.log({"x": slowly(jnp.float32(6), 1)})
    # JAX remembers a failed callback for its thread, which later tests would inherit.
    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(lambda: pair(slowly(jnp.float32(-1), 30_000_000)))
    if failing.exception():
        tracker.close()
        pytest.skip("This JAX waits for a program with a callback, so the failure never reaches the tracker.")
    with pytest.warns(JaxLogWarning, match="The device failed, so values of step 5 are"):  # noqa: PT031
        tracker.log({"x": failing.result()})
        tracker.flush()
    tracker.log({"x": slowly(jnp.float32(5), 1)})
    assert rows(tracker) == {5: {"x": 3}, 6: {"x": 5}}
