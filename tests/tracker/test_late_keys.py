"""Keys that get their names on the worker thread are selected and checked like all others."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogTracker, JaxLogWarning, Log, Reducer
from jaxlog_tracking.buffers import select
from tests.tracker.helpers import rows


@dataclass(frozen=True)
class Parts(Reducer):
    names: tuple = ("a", "b")
    name = "parts"

    def measure(self, x, weight):
        return {"sum": (x * weight).sum()}

    def finish(self, fields):
        return dict.fromkeys(self.names, fields["sum"]) if self.names else fields["sum"]


SEVEN = jnp.float32(7)


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"exclude": "x/a"}, {"x/b", "y/max", "y/parts/a", "y/parts/b", "z"}),
        ({"exclude": ["*/b", "y"]}, {"x/a", "z"}),
        ({"include": "x/a"}, {"x/a"}),
        ({"include": "*/b"}, {"x/b", "y/parts/b"}),
        ({"include": "y"}, {"y/max", "y/parts/a", "y/parts/b"}),
        ({"include": "w*", "rename": {"x/a": "w", "y": "x"}}, {"w"}),
    ],
)
def test_the_parts_of_a_dict_are_selected_and_renamed(options, keys):
    with JaxLogTracker(**options) as tracker:
        tracker.log({"x": Log(SEVEN, Parts()), "y": Log(SEVEN, ("max", Parts())), "z": Log(SEVEN, Parts(()))})
    assert rows(tracker) == {1: dict.fromkeys(keys, 7)}


def test_a_part_whose_key_is_taken_is_kept_apart_from_then_on():
    with (  # noqa: PT031
        pytest.warns(JaxLogWarning, match="gives the key 'x/a'.* logged as 'x/a_'"),
        JaxLogTracker(every=1) as tracker,
    ):
        tracker.log({"x": Log(SEVEN, Parts(("a",))), "x/a": Log(1.0)})
        tracker.log({"x": Log(SEVEN, Parts(("a",)))})
    assert rows(tracker) == {1: {"x/a": 1, "x/a_": 7}, 2: {"x/a_": 7}}


def test_no_late_key_is_a_reserved_one():
    with JaxLogTracker(dir="run", derive={"steps_per_sec": lambda row: row["count"]}) as tracker:
        tracker.log({"time": Log(SEVEN, Parts(("count",)))})
        tracker.flush()
        assert tracker.latest["time/count_"] == 7
        with tracker.phase("time"):
            tracker.log({"count": 7})
    assert tracker.latest["time/steps_per_sec_"] == 7
    assert "time/count" not in tracker.latest
    with JaxLogTracker(dir="run", resume=True) as tracker:
        assert tracker.step == 1


def test_a_phase_that_replaces_a_windows_value_is_told():
    with (  # noqa: PT031
        pytest.warns(JaxLogWarning, match="'eval/x' is logged in the phase"),
        JaxLogTracker(every=1) as tracker,
    ):
        tracker.log({"eval/x": 1.0}, step=5)
        with tracker.phase("eval"):
            tracker.log({"x": 2.0})


def test_late_keys_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(select, "MAX_KEYS", 4)
    derive = {"d": lambda row: 1}
    with pytest.warns(JaxLogWarning, match="limit of 4 keys"), JaxLogTracker(derive=derive) as tracker:
        tracker.log({"x": Log(SEVEN, Parts(tuple("abcdef"))), "y": Log(1)})
    assert rows(tracker) == {1: {"d": 1, "x/a": 7, "y": 1}}


def test_globs_see_a_derived_key_as_its_row_shows_it():
    options = {"rename": {"eval": "val"}, "include": "val/*", "derive": {"twice": lambda row: 2 * row["x"]}}
    with JaxLogTracker(**options) as tracker, tracker.phase("eval"):
        tracker.log({"x": 1.0})
    assert rows(tracker) == {0: {"val/x": 1, "val/twice": 2}}


def test_latest_keeps_the_value_of_a_replica_that_has_no_new_one():
    with JaxLogTracker(replicas=(1, 3), every=1) as tracker:
        for done in ([1, 1, 0], [1, 0, 0]):
            tracker.log({"x": Log(np.array([[1.0, 2.0, 3.0]]) * (tracker.step + 1), weight=np.array([done]))})
    np.testing.assert_array_equal(tracker.latest["x"], [[2, 2, np.nan]])
