"""The user's code runs on the worker thread, where it may do anything. None of it hangs or loses a row."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from jaxlog_tracking import JaxLogError, JaxLogTracker, JaxLogWarning, Log, Reducer
from tests.tracker.helpers import rows


@dataclass(frozen=True)
class Calls(Reducer):
    function: object
    name = "calls"

    def measure(self, x, weight):
        return {"sum": x.sum()}

    def finish(self, fields):
        self.function()
        return fields["sum"]


def interrupt(_):
    raise KeyboardInterrupt


def read_a_phase(tracker):
    with tracker.phase("inner") as phase:
        pass
    return phase.result


@pytest.mark.parametrize("place", ["derive", "finish"])
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda _: sys.exit("diverged"), "SystemExit"),
        (interrupt, "KeyboardInterrupt"),
        (JaxLogTracker.flush, "tracker.flush was called by code that is making a row"),
        (JaxLogTracker.close, "tracker.close was called by code"),
        (read_a_phase, "tracker.phase was called by code"),
        (
            lambda tracker: tracker.scan(lambda c, _: (c, Log(c)), 0, length=2),
            "tracker.scan was called by code",
        ),
    ],
)
def test_what_cannot_work_is_a_warning(place, action, message):
    derive = {"d": lambda row: action(tracker)} if place == "derive" else None
    more = {"f": Log(jnp.float32(1), Calls(lambda: action(tracker)))} if place == "finish" else {}
    with pytest.warns(JaxLogWarning, match=message), JaxLogTracker(every=1, derive=derive) as tracker:  # noqa: PT031
        for x in (1.0, 2.0):
            tracker.log({"x": Log(x)} | more)
    assert [row["x"] for row in rows(tracker).values()] == [1, 2]


def test_derive_can_read_the_tracker_and_write_a_row_even_as_it_closes():
    def echo(row):
        tracker.write({"echo": row.get("x", -1)}, step=100 + int(row.get("x", -1)))
        return tracker.step > 0

    with JaxLogTracker(every=2, derive={"d": echo}, on_nonfinite="raise") as tracker:
        tracker.scan(lambda c, _: (c + 2, {"x": Log(c, "last")}), 0, length=3)
    found = rows(tracker)
    assert [found[2], found[3]] == [{"x": 2, "d": 1}, {"x": 4, "d": 1}]
    assert [found[102]["echo"], found[104]["echo"]] == [2, 4]


@jax.tree_util.register_dataclass
@dataclass
class Digits:
    """A metric whose value spells out the order in which it was merged."""

    value: jax.Array
    scale: jax.Array

    def merge(self, other):
        return Digits(self.value * other.scale + other.value, self.scale * other.scale)

    def compute(self):
        return self.value


def test_merge_sees_the_calls_in_order_whatever_else_they_log():
    def digit(n):
        return Log(Digits(jnp.int32(n), jnp.int32(10)), "merge")

    with JaxLogTracker() as tracker:
        compiled = tracker.jit(lambda n: {"m": digit(n)})
        tracker.log({"m": digit(1)})
        tracker.log({"m": digit(2), "other": digit(9)})
        compiled(3)
        tracker.log({"m": digit(4)}, advance=False)
        tracker.flush()
        tracker.log({"m": digit(5), "other": digit(8)})
    assert rows(tracker) == {4: {"m": 12345, "other": 98}}


def test_a_cell_that_is_run_again_takes_over_from_its_own_thread_only():
    first = JaxLogTracker(dir="run", overwrite=True)
    first.log({"x": 1.0})
    with pytest.warns(JaxLogWarning, match="earlier tracker was still open"):
        second = JaxLogTracker(dir="./run", overwrite=True)
    second.log({"x": 2.0})
    with pytest.raises(JaxLogError, match="after close"):
        first.log({"x": 1.0})
    with ThreadPoolExecutor() as other_thread, pytest.raises(JaxLogError):
        other_thread.submit(JaxLogTracker, dir="run", overwrite=True).result()
    assert rows(second) == {1: {"x": 2}}


@pytest.mark.parametrize("replicas", [10**9, (10**5, 10**5)])
def test_an_absurd_number_of_replicas_is_refused(replicas):
    with pytest.raises(JaxLogError, match="the limit is 65,536"):
        JaxLogTracker(replicas=replicas)


def test_reading_the_result_of_the_phase_whose_row_is_being_made():
    has_ended = threading.Event()
    derive = {"d": lambda row: has_ended.wait() and phase.result["x"]}
    with pytest.warns(JaxLogWarning, match="A phase's result"), JaxLogTracker(derive=derive) as tracker:  # noqa: PT031
        with tracker.phase("eval") as phase:
            tracker.log({"x": 1.0})
        has_ended.set()
    assert phase.result == {"x": 1}
