"""What users stored with a release opens, whole."""

import json
import pickle
import shutil
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from integrations.tensorboard_readers import scalars
from jaxlog_tracking import JaxLogTracker, named_logs, read_run, stateful
from jaxlog_tracking.cli import main
from jaxlog_tracking.testing import assert_runs_close
from tests.released.stored import GRADS, PARAMS, Sink, X, media, optimizer, state_of_version_2, train_state
from tests.tracker.helpers import row_of, table

FOLDER = Path(__file__).with_name("version_1")
SINK = "tests.released.stored:Sink"


def from_pickle(_):
    return pickle.loads((FOLDER / "state.pickle").read_bytes())


def from_equinox(like):
    return eqx.tree_deserialise_leaves(FOLDER / "state.eqx", like)


def from_orbax(like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / "orbax", jax.device_get(like))


def statistics(x):
    rms = np.sqrt(np.mean(x**2))
    return {"mean": x.mean(), "sum": x.sum(), "min": x.min(), "max": x.max(), "std": x.std(), "rms": rms}


@pytest.fixture(scope="module")
def doubled():
    return train_state(scale=2)


@pytest.mark.parametrize("load", [from_pickle, from_equinox, from_orbax])
def test_a_state_loads_logs_and_merges_with_new_values(load, doubled):
    state = load(doubled)
    assert jax.tree.structure(state) == jax.tree.structure(doubled)
    row = row_of(state, doubled)
    both = np.concatenate([X, 2 * X]).astype(np.float64)
    expected = {f"collected/once/{name}": value for name, value in statistics(both).items()}
    expected |= {f"collected/looped/{name}": value for name, value in statistics(both[both > 0]).items()}
    expected |= {"plain/0/mean": 3.75, "plain/1/max": 16, "collected/ints/1/sum": 34}
    expected |= {"watched/x/rms": 1.5 * statistics(X)["rms"], "opt/grads/w/norm": 7.5}
    expected |= {"opt/updates/w/max_abs": 4, "opt/updates/w/ratio": 0.375, "opt/learning_rate": 0.5}
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-6)
    for key, values in [
        ("collected/once/histogram", both),
        ("collected/looped/histogram", both[both > 0]),
        ("watched/x/histogram", both),
        ("opt/grads/w/histogram", [3, 4, 6, 8]),
    ]:
        assert row[key].counts.tolist() == np.histogram(values, row[key].edges)[0].tolist()


@pytest.mark.parametrize("load", [from_pickle, from_equinox, from_orbax])
def test_the_optimizer_goes_on_from_a_loaded_state(load, doubled):
    _, state = optimizer().update(GRADS, load(doubled)["opt"], PARAMS)
    assert (state.inner_state.count, named_logs(state)["grads/global_norm"]) == (2, 5)


def test_pickled_cells_rows_and_errors():
    found = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    assert found["cells"].split_values(stateful.ParamState) == ({"w": 2.0}, {"v": {"a": 1}})
    assert (found["rate"].value, found["rate"].reduce, found["rate"].weight) == (4.0, "max", 2.0)
    assert (found["row"].step, found["row"].values) == (5, media())
    assert (str(found["error"]), found["error"].key, found["error"].step) == ("bad", "loss", 3)


def test_a_pickled_run_has_every_attribute_and_method_of_today():
    shutil.copytree(FOLDER / "resumed", "resumed")
    folder, file = pickle.loads((FOLDER / "runs.pickle").read_bytes())
    for run in (folder, pickle.loads(pickle.dumps(folder))):
        assert vars(run).keys() - {"incidents"} == vars(read_run("resumed")).keys()
        assert (run.name, run.status, run.config) == ("resumed", "finished", {"lr": 0.2})
        assert (run.path, run.keys, run.origin, run.incidents) == (
            Path("resumed"),
            ["loss", "tokens"],
            {},
            [],
        )
        np.testing.assert_allclose(run.series("loss"), [[2, 4, 6], [0.15, 0.7, 1.1]])
        assert run.histograms("spread") == [(6, media()["spread"])]
        assert {key: dict(run.media(key))[6] for key in media()} == media()
        assert run.to_pandas().equals(read_run("resumed").to_pandas())
        assert repr(run) == "<Run 'resumed': 3 rows, 2 keys>"
        assert "resumed: finished, step 6" in run._repr_html_()
        assert_runs_close(run, "resumed")
    assert (file.name, file.status, file.incidents) == ("rewind-1-after-2", None, [])
    np.testing.assert_allclose(file.series("loss"), [[4], [0.35]])


def test_a_resumed_run_opens_and_resumes_with_its_mirrors():
    shutil.copytree(FOLDER / "resumed", "run")
    assert read_run("run").config == {"lr": 0.2}
    assert read_run("run").histograms("spread") == [(6, media()["spread"])]
    with JaxLogTracker(["tensorboard", Sink()], dir="run", resume=True, every=2) as tracker:
        tracker.log({"loss": 9.0})
    losses = {2: 0.15, 4: 0.7, 6: 1.1, 7: 9}
    assert {step: row["loss"] for step, row in table("run").items()} == pytest.approx(losses)
    assert dict(scalars(tracker.dir)["loss"]) == pytest.approx(losses)
    assert (Sink.run.ids, Sink.run.resume_step, [row.step for row in Sink.rows]) == ({"id": "first"}, 6, [7])
    manifest = json.loads(Path("run/run.json").read_text())
    assert manifest["delivered"] == {"tensorboard": 7, SINK: 7}
    assert manifest["earlier_configs"] == [{"lr": 0.1}]


def test_sync_knows_what_a_backend_has_and_can_send_it_all_again(capsys):
    shutil.copytree(FOLDER / "resumed", "run")
    assert main(["sync", "run", "--to", SINK]) == 0
    assert "up to date" in capsys.readouterr().out
    assert main(["sync", "run", "--to", SINK, "--again"]) == 0
    assert [row.step for row in Sink.rows] == [2, 4, 6]
    assert {key: Sink.rows[-1].values[key] for key in media()} == media()


def test_labelled_replicas_open_and_rewind():
    shutil.copytree(FOLDER / "replicas", "run")
    assert [read_run(f"run/replica_{i}").config for i in (0, 1)] == [{"seed": 5}, {"seed": 6}]
    assert table("run/replica_1") == {200: {"x": -1.5, "time/count": 2}, 400: {"x": -3.5, "time/count": 4}}
    with JaxLogTracker(dir="run", replicas=2, resume=True, start_step=2) as tracker:
        tracker.log({"x": np.float32([7, -7])}, step=300)
    assert table("run/replica_0") == {200: {"x": 1.5, "time/count": 2}, 300: {"x": 7, "time/count": 3}}


def test_the_nodes_of_version_2_load_and_merge_with_new_values():
    folder, doubled = FOLDER.with_name("version_2"), state_of_version_2(scale=2)
    pickled = pickle.loads((folder / "state.pickle").read_bytes())
    for state in (pickled, eqx.tree_deserialise_leaves(folder / "state.eqx", doubled)):
        assert jax.tree.structure(state) == jax.tree.structure(doubled)
        row = row_of(state, doubled)
        for name in ("collected", "packed"):
            assert (row[f"{name}/act/mean"], row[f"{name}/x/total"]) == pytest.approx(
                (1.5 * X.mean(), 3 * X.sum())
            )
            assert 2 <= row[f"{name}/x/median"] <= 3.03
            assert row[f"{name}/x/log_histogram"].counts.sum() == 2 * X.size
        assert row["opt/grads/w/norm/1"] == 6


def test_the_incidents_of_version_2_open():
    (incident,) = read_run(FOLDER.with_name("version_2") / "broken").incidents
    assert (incident.kind, incident.step, incident.keys) == ("nonfinite", 3, ("loss",))
    np.testing.assert_array_equal(incident.series("loss"), [[1, 2, 3, 4], [2, 1, np.inf, np.nan]])
