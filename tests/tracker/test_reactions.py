"""`on_incident` and `set_context`."""

import threading

import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogError, JaxLogTracker, Log, read_run
from tests.runs.outputs import wait_until
from tests.tracker.helpers import rows


def new_tracker(on_incident=None, **options):
    return JaxLogTracker(every=5, on_nonfinite="ignore", on_incident=on_incident, **options)


def test_each_incident_comes_once_on_the_training_thread_which_may_use_the_tracker():
    calls = []

    def checkpoint(incident):
        tracker.flush()
        tracker.write({"saved": incident.step})
        calls.append((incident.step, threading.current_thread()))

    with new_tracker(checkpoint) as tracker:
        for step in range(1, 44):
            tracker.log({"loss": np.nan if step in (3, 22, 43) else 1.0})
    assert calls == [(step, threading.current_thread()) for step in (3, 22, 43)]
    assert read_run(tracker.dir).series("saved")[1][-1] == 43


def stop(incident):
    raise StopIteration(incident.step)


def test_raising_loses_no_value_of_the_call_that_raises():
    with new_tracker(stop) as tracker:
        for loss in (1, np.nan, 1, 1, 1):
            tracker.log({"loss": loss})
        wait_until(lambda: tracker._lifecycle.incident_calls.waiting)
        with pytest.raises(StopIteration, match="2"):
            tracker.log({"loss": 7.0})
    assert rows(tracker)[6] == {"loss": 7}


def test_a_compiled_step_calls_it_before_it_donates_the_state():
    saved = []
    with new_tracker(lambda _: saved.append(float(state))) as tracker:
        step = tracker.jit(lambda x: (x + 1, {"loss": Log(1 / (x - 2))}), donate_argnums=0)
        state = jnp.float32(0)
        for _ in range(5):
            state, _ = step(state)
        wait_until(lambda: tracker._lifecycle.incident_calls.waiting)
        state, _ = step(state)
        assert saved == [5]


def test_raising_from_the_close_still_closes():
    tracker = new_tracker(stop)
    tracker.log({"loss": np.nan})
    with pytest.raises(StopIteration):
        tracker.close()
    assert read_run(tracker.dir).status == "failed"


def test_the_context_of_the_steps_around_an_incident_is_saved_and_no_other():
    ids = np.zeros(200, int)
    with new_tracker() as tracker:
        for step in range(1, 501):
            if step % 2:
                ids[:] = step
                tracker.set_context({"ids": ids, "at": jnp.int32(1)} if step != 403 else None)
            tracker.log({"loss": np.nan if step == 400 else 1.0})
        tracker.flush()
        tracker.set_context("last")
        assert len(tracker._lifecycle._contexts._entries) < 20
    expected = {step: {"ids": [step - 1 + step % 2] * 200, "at": 1} for step in range(368, 409)}
    del expected[403], expected[404]
    assert tracker.incidents[0].context == read_run(tracker.dir).incidents[0].context == expected


@pytest.mark.parametrize(
    ("values", "message"), [({"a": object()}, "JSON values"), (np.zeros(10**5), "65,536 bytes")]
)
def test_a_context_that_cannot_be_saved_is_refused(values, message):
    with new_tracker() as tracker, pytest.raises(JaxLogError, match=message):
        tracker.set_context(values)


def test_on_incident_must_be_a_function():
    with pytest.raises(JaxLogError, match="on_incident takes a function"):
        new_tracker("raise")
