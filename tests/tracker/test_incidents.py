import pickle
import warnings
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import Backend, ConsoleBackend, JaxLogError, JaxLogTracker, JaxLogWarning, Log, Reducer
from jaxlog_tracking.buffers import history
from jaxlog_tracking.health.detectors.spikes import SpikeFinder
from jaxlog_tracking.runs.incidents import (
    Incident,
    StepValues,
    format_incident,
    read_incidents,
    rewind_incidents,
)
from jaxlog_tracking.tracker import incidents
from tests.runs.outputs import wait_until
from tests.tracker.helpers import run_script


def falling(steps, seed=0, shape=()):
    """A curve whose noise has a deviation of 0.05. Index `i` is step `i + 1`."""
    noise = np.random.default_rng(seed).normal(size=(*shape, steps)).T
    return ((0.5 + 3 * np.exp(-np.arange(steps) / 3000)) + 0.05 * noise.T).T.astype(np.float32)


def feed(tracker, way, columns, logs=lambda row: {key: Log(x) for key, x in row.items()}):
    if way == "scan":
        tracker.scan(lambda c, row: (c, logs(row)), None, columns)
        return
    call = tracker.jit(logs) if way == "jit" else lambda row: tracker.log(logs(row))
    for row in zip(*columns.values(), strict=True):
        call(dict(zip(columns, row, strict=True)))


def found(columns, way="scan", **options):
    """The kind, step and key of each incident, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JaxLogWarning)
        with JaxLogTracker(**options) as tracker:
            feed(tracker, way, columns)
    return [(each.kind, each.step, each.key) for each in tracker.incidents], [str(w.message) for w in caught]


@pytest.mark.parametrize(
    ("way", "every"), [("log", 1), ("log", 7), ("jit", 50), ("scan", 50), ("scan", 1000)]
)
def test_a_spike_keeps_each_single_step_around_it(way, every):
    loss, other, calm = falling(200), falling(200, 1), falling(200, 2)
    loss[148] += 1
    other[148] -= 1

    def logs(row):
        spread = row["calm"] + jnp.array([-1.0, 1.0])
        return {
            "loss": Log(row["loss"]),
            "other": Log(row["other"], "max"),
            "calm": Log(spread, ("rms", "histogram", "p100")),
        }

    with JaxLogTracker(every=every) as tracker:
        feed(tracker, way, {"loss": loss, "other": other, "calm": calm}, logs)
    for (spike,) in (tracker.incidents, read_incidents(tracker.dir)):
        assert (spike.kind, spike.step, spike.replica, spike.key) == ("spike", 149, None, "loss")
        assert spike.keys == ("loss", "other")
        np.testing.assert_array_equal(spike.series("loss"), (np.arange(117, 158), loss[116:157]))
        np.testing.assert_allclose(spike.series("calm/rms")[1], np.sqrt(calm[116:157] ** 2 + 1), 1e-6)
        np.testing.assert_allclose(spike.series("calm/p100")[1], calm[116:157] + 1, 1e-6)
        with pytest.raises(JaxLogError, match="No scalar key 'calm/histogram'"):
            spike.series("calm/histogram")


def test_the_rule_finds_ten_deviations_and_gives_no_false_alarm_in_noise():
    curves = falling(100_000, shape=(10,))
    planted = np.arange(500, 100_000, 500)
    curves[planted, 0] = 0.5 + 3 * np.exp(-planted / 3000) + 10 * 0.05
    curves[1::3, 1] = np.nan  # a key that some steps do not log
    curves[300, 1] += 1
    finder = SpikeFinder(10)
    spikes = [
        (start + at, replica)
        for start in range(0, len(curves), 777)
        for at, replica, _ in finder.spikes_in(curves[start : start + 777].astype(float))
    ]
    assert sorted(spikes) == sorted([(300, 1), *((at, 0) for at in planted)])


def test_a_vast_spike_does_not_hide_the_next_and_a_flat_curve_has_one():
    loss = falling(300)
    loss[[99, 139]] = 1e30, loss[139] + 1
    assert found({"loss": loss}) == ([("spike", 100, "loss"), ("spike", 140, "loss")], [])
    assert found({"loss": np.where(np.arange(99) == 59, 2.0, 1.0)})[0] == [("spike", 60, "loss")]


def test_a_vast_first_value_hides_nothing_later():
    loss = falling(700)
    loss[[0, 600]] = 1e20, 9
    assert found({"loss": loss}, every=1000)[0] == [("spike", 601, "loss")]


def test_rounding_to_bfloat16_is_no_spike():
    noise = np.random.default_rng(0).normal(0, 0.002, 5000)
    loss = (3 - np.arange(5000) / 5e4 + noise).astype(jnp.bfloat16).astype(np.float32)
    loss[4000] = 3.5
    assert found({"loss": loss}, every=1000)[0] == [("spike", 4001, "loss")]


def test_small_spikes_neither_hide_a_huge_one_nor_take_its_room(monkeypatch):
    monkeypatch.setattr(incidents, "MOST_INCIDENTS", 2)
    loss = falling(2000)
    loss[[500, 1000, 1500, 1506, 1513]] += 0.7
    loss[1520] = 500
    assert [step for _, step, _ in found({"loss": loss})[0]] == [501, 1001, 1521]


def test_spikes_chooses_the_keys():
    x = falling(100)
    x[79] += 1
    assert found({"x": x, "loss": x}, spikes=())[0] == found({"x": x})[0] == []
    assert found({"x": x}, spikes="x")[0] == [("spike", 80, "x")]
    with pytest.raises(JaxLogError, match="spikes takes glob"):
        JaxLogTracker(spikes=3)


def test_micro_batches_make_one_value_by_their_weights():
    losses, weights = falling(60, shape=(2,)), np.array([1.0, 3.0], np.float32)
    losses[49] += 1
    with JaxLogTracker(every=8) as tracker:
        for pair in losses:
            for at in (0, 1):
                tracker.log({"loss": Log(jnp.asarray(pair[at]), weight=weights[at])}, advance=bool(at))
    (spike,) = tracker.incidents
    assert spike.step == 50
    np.testing.assert_allclose(spike.series("loss")[1], losses[17:58] @ weights / 4, 1e-6)


def bad_at(steps, *bad):
    values = np.ones(steps, np.float32)
    for where in bad:
        values[np.array(where) - 1] = np.nan
    return values


@pytest.mark.parametrize("way", ["log", "jit", "scan"])
def test_a_nan_that_persists_and_spreads_is_one_incident(way):
    columns = {"a": bad_at(200, range(43, 201)), "b": bad_at(200, range(42, 201))}
    assert found(columns, way) == (
        [("nonfinite", 42, "b")],
        ["The first NaN or infinity came at step 42, in 'b'; 1 other key followed."],
    )


@pytest.mark.parametrize("end", [103, 400])
@pytest.mark.parametrize("every", [10, 1000])
def test_overflows_that_come_and_go_leave_a_warning_for_the_one_that_stays(end, every):
    kept, messages = found({"grads": bad_at(end, [10, 11, 30, 50], range(100, end + 1))}, every=every)
    assert [step for _, step, _ in kept] == [10, 30, 50, 100]
    assert len(messages) == 2
    assert "at step 10," in messages[0]
    assert "came back at step 100, first in 'grads'" in messages[1]


def test_a_key_that_is_always_nan_hides_no_divergence():
    columns = {"empty_mean": bad_at(99, range(1, 100)), "loss": bad_at(99, range(60, 100))}
    assert found(columns)[0] == [("nonfinite", 1, "empty_mean"), ("nonfinite", 60, "loss")]


@pytest.mark.parametrize("every", [1, 1000])
def test_a_key_that_is_often_nan_hides_no_divergence(every):
    often = bad_at(99, range(1, 100, 3), range(2, 100, 3))
    kept, messages = found({"empty_mean": often, "loss": bad_at(99, range(62, 100))}, every=every)
    assert [each for each in kept if each[2] == "loss"] == [("nonfinite", 62, "loss")]
    assert not any("came back" in message for message in messages)


def test_a_damaged_line_costs_only_its_own_incident():
    with JaxLogTracker(on_nonfinite="ignore") as tracker:
        tracker.log({"loss": np.nan})
    file = tracker.dir / "incidents.jsonl"
    file.write_bytes(b"{oops\n[1]\n" + file.read_bytes())
    with pytest.warns(JaxLogWarning, match="no incident"):
        assert read_incidents(tracker.dir) == tracker.incidents


def test_the_number_kept_is_bounded_and_leaves_room_for_a_nan_that_lasts(monkeypatch):
    monkeypatch.setattr(incidents, "MOST_INCIDENTS", 3)
    kept, messages = found({"grads": bad_at(600, range(10, 500, 10), range(500, 601))})
    assert [step for _, step, _ in kept] == [10, 20, 30, 500]
    assert len(messages) == 2


def test_the_history_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "MOST_BYTES", 4000)
    with JaxLogTracker(every=10) as tracker:
        for call in range(3000):
            tracker.log({"loss": jnp.float32(1)}, advance=call % 100 == 0)
        tracker.flush()
        assert 0 < tracker._lifecycle.incidents._history._bytes <= 2000


def test_each_replica_has_its_own():
    loss = falling(120, shape=(3,))
    loss[59, 0] += 1
    loss[79:, 2] = np.inf
    with pytest.warns(JaxLogWarning, match="replica 2"), JaxLogTracker(replicas=3) as tracker:
        jax.vmap(lambda loss: feed(tracker, "scan", {"loss": loss}), 1)(loss)
    assert [(each.kind, each.step, each.replica) for each in tracker.incidents] == [
        ("spike", 60, 0),
        ("nonfinite", 80, 2),
    ]
    stored = [read_incidents(tracker.dir / f"replica_{replica}") for replica in range(3)]
    assert stored == [tracker.incidents[:1], [], tracker.incidents[1:]]
    np.testing.assert_array_equal(stored[2][0].series("loss")[1], loss[47:88, 2])


def test_a_spike_is_saved_although_training_stalls_after_it():
    with JaxLogTracker(dir="run", every=50) as tracker:
        for step in range(1, 101):
            tracker.log({"loss": 9.0 if step == 60 else 1.0})
            if step == 50:
                tracker.flush()  # The next look is then not due when the spike's row is made.
        wait_until(lambda: read_incidents(tracker.dir))
        assert [each.step for each in read_incidents(tracker.dir)] == [60]


def test_incidents_survive_a_kill_and_follow_a_rewind(tmp_path):
    code = """
        import os
        from jaxlog_tracking import JaxLogTracker
        tracker = JaxLogTracker(dir="run", every=10)
        for step in range(1, 124):
            tracker.log({"loss": 9.0 if step in (60, 120) else 1.0})
        tracker.flush()
        os._exit(9)
    """
    assert run_script(code).returncode == 9
    first, second = read_incidents(tmp_path / "run")
    assert (first.step, second.series("loss")[0][-1]) == (60, 123)
    with JaxLogTracker(dir="run", resume=True, start_step=62) as tracker:
        tracker.log({"loss": 1.0})
    for (kept,) in (tracker.incidents, read_incidents(tracker.dir)):
        assert (kept.step, kept.series("loss")[0][-1]) == (60, 62)
    assert '"step": 120' in next(tracker.dir.glob("backup/*incidents*")).read_text()
    JaxLogTracker(dir="run", overwrite=True).close()
    assert read_incidents(tracker.dir) == []


def test_the_console_shows_a_spike_and_an_older_backend_gets_only_its_rows(capsys):
    class Older(Backend):
        def write(self, row):
            keys.append(set(row.values))

    keys, loss = [], falling(100)
    loss[69] += 1
    assert found({"loss": loss}, backend=[Older(), ConsoleBackend()]) == ([("spike", 70, "loss")], [])
    assert keys == [{"loss", "time/steps_per_sec"}] * 2
    assert "step 70: a spike in 'loss'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "logs",
    [
        lambda x: {"loss": Log(x, ("max", "mean"))},
        lambda x: {"Loss/train": Log(x)},
        lambda x: {"train/grad_norm": Log(x)},
        lambda x: {"opt/updates/global_norm": Log(x, "median")},
    ],
)
def test_losses_and_norms_are_watched_under_their_usual_names(logs):
    values = falling(100)
    values[79] += 2
    with JaxLogTracker() as tracker:
        for x in values.tolist():
            tracker.log(logs(x) | {"loss_scale": Log(x), "grads/w/norm": Log(x)})
    [spike] = tracker.incidents
    assert (spike.step, spike.key.partition("/")[0]) == (80, next(iter(logs(0.0))).partition("/")[0])


def test_no_context_may_be_forgotten_while_its_steps_are_being_searched(monkeypatch):
    needed, search = [], incidents.IncidentFinder._find_rises

    def noting(finder, steps):
        needed.append(finder.earliest_needed_step <= max(0, steps.start - 32))
        search(finder, steps)

    monkeypatch.setattr(incidents.IncidentFinder, "_find_rises", noting)
    found({"loss": falling(200)})
    assert set(needed) == {True}


def test_a_glob_that_matches_no_key_warns():
    _, [message] = found({"loss": falling(5)}, spikes=["loss", "los"])
    assert "'los', which matched no key" in message
    assert "Did you mean 'loss'?" in message


@dataclass(frozen=True)
class Ends(Reducer):
    name = "ends"
    merge: ClassVar = {"low": "min", "high": "max"}

    def measure(self, x, weight):
        return {"low": x.min(), "high": x.max()}

    def finish(self, fields):
        return {"low": fields["low"], "high": fields["high"]}


@pytest.mark.parametrize("calls", [1, 3])
def test_single_steps_are_reduced_as_windows_are_and_without_folding_each(calls, monkeypatch):
    values = falling(60, shape=(5, calls)).astype(float)
    values[49] += 2
    monkeypatch.delattr(history.History, "totals")
    with JaxLogTracker(every=30) as tracker:
        for step in values:
            for at, x in enumerate(map(jnp.asarray, step)):
                logs = {"loss": Log(x, "p75"), "one": Log(x[0], "median"), "x": Log(x, (Ends(), "rms"))}
                tracker.log(logs, advance=at == calls - 1)
    [spike], around = tracker.incidents, values[17:58]
    np.testing.assert_allclose(spike.series("loss")[1], np.quantile(around, 0.75, (1, 2)), 0.01)
    np.testing.assert_allclose(spike.series("one")[1], np.median(around[..., 0], 1), 1e-6)
    np.testing.assert_allclose(spike.series("x/ends/low")[1], around.min((1, 2)), 1e-6)
    np.testing.assert_allclose(spike.series("x/rms")[1], np.sqrt(np.mean(around**2, (1, 2))), 1e-6)


def test_an_incident_keeps_its_context_through_a_rewind_and_an_older_pickle_has_none(tmp_path):
    around = StepValues(np.arange(1, 4), ("loss",), np.ones((3, 1)), np.ones((3, 1), bool))
    incident = Incident("spike", 2, None, "loss", ("loss",), around, {2: {"shard": 7}, 3: {"shard": 8}})
    (tmp_path / "incidents.jsonl").write_bytes(format_incident(incident))
    assert read_incidents(tmp_path)[0].context == incident.context
    rewind_incidents(tmp_path, 2, tmp_path / "backup")
    assert read_incidents(tmp_path)[0].context == {2: {"shard": 7}}
    del vars(incident)["context"]
    assert pickle.loads(pickle.dumps(incident)).context == {}


def test_a_curve_that_spikes_by_nature_makes_few_incidents_and_a_far_higher_spike_still_counts():
    loss = falling(3000)
    loss[200::150] += 1
    loss[2525] += 5
    assert [step for _, step, _ in found({"loss": loss})[0]] == [201, 351, 501, 2526]


@pytest.mark.parametrize("every", [7, 1000])
def test_a_loss_that_climbs_slowly_is_one_incident_unless_its_target_moves(every):
    loss = falling(1000)
    loss[500:] += np.linspace(0, 5, 500)
    # It is a quarter above its lowest from about step 590, and three blocks of 32 steps have to show that.
    assert found({"loss": loss}, every=every)[0] == [("drift", 672, "loss")]
    assert found({"loss": loss, "episode_return": loss}, every=every)[0] == []
