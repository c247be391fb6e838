"""What users stored with the second release opens whole, and can be resumed."""

import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxlog_tracking import JaxLogTracker, Run, Runs, read_run
from jaxlog_tracking.testing import assert_runs_close
from tests.released.stored_by_e0ae351 import OPTIONS, log_steps, media
from tests.tracker.helpers import table


def row(count, loss, **more):
    return {"loss": loss, "time/count": count, "tokens": 10 * count, **more}


RICH = {
    200: row(2, 1.5),
    400: row(4, 3.5),
    600: row(6, math.inf),
    800: row(8, -7.5) | {"eval/accuracy": 0.75},
}
KILLED = {200: row(2, 1.5), 400: row(4, 3.5), 600: row(6, math.inf, late=1.5)}


@pytest.fixture(autouse=True)
def stored_here(in_scratch_folder):
    shutil.copytree(Path(__file__).with_name("version_2"), ".", dirs_exist_ok=True)


@pytest.fixture
def pickled(stored_here):
    return pickle.loads(Path("objects.pickle").read_bytes())


def check_incident(incident):
    assert (incident.kind, incident.step, incident.replica, incident.keys) == (
        "nonfinite",
        5,
        None,
        ("loss",),
    )
    np.testing.assert_array_equal(incident.series("loss"), [[5, 6, 7, 8], [np.inf, -6, -7, -8]])


def check_media(found):
    expected = media()
    # The bytes of a video depend on the version of its encoder.
    assert found.pop("film").fps == expected.pop("film").fps
    assert found == expected


def check_rich_run(run):
    assert (type(run), run.name, run.status) == (Run, "rich", "finished")
    assert run.config == {"opt": {"lr": 0.2}, "size": 3}
    assert [start["step"] for start in (run.origin, *run.origin["resumes"])] == [0, 4]
    np.testing.assert_array_equal(run.series("tokens"), [list(RICH), [20, 40, 60, 80]])
    assert run.to_pandas()["loss"].tolist() == [each["loss"] for each in RICH.values()]
    assert run.histograms("spread") == [(800, media()["spread"])]
    check_media({key: dict(run.media(key))[800] for key in media()})
    check_incident(*run.incidents)
    assert "step 5 (in the row labelled 600)" in run._repr_html_()
    assert_runs_close(run, "rich")


def test_a_rich_folder_opens():
    assert table("rich") == RICH
    check_rich_run(read_run("rich"))


@pytest.mark.parametrize(("start", "incidents"), [(8, [5]), (4, [])])
def test_a_rich_folder_resumes_with_its_totals_and_config(start, incidents):
    with JaxLogTracker(dir="rich", config={"opt": {"lr": 0.2}}, start_step=start, **OPTIONS) as tracker:
        log_steps(tracker, [start + 1, start + 2])
    kept = {label: each for label, each in RICH.items() if label <= 100 * start}
    assert table("rich") == kept | {100 * (start + 2): row(start + 2, start + 1.5)}
    run = read_run("rich")
    assert ([each.step for each in run.incidents], run.config["size"]) == (incidents, 3)
    assert json.loads(Path("rich/run.json").read_text())["earlier_configs"] == [{"opt": {"lr": 0.1}}]


def test_a_killed_run_on_a_bucket_opens_and_resumes():
    url = Path("killed").absolute().as_uri()
    assert list(table("killed")) == [200, 400, 600]  # The later rows are only in the patches.
    assert (table(url), read_run(url).status) == (KILLED, "running")
    with JaxLogTracker(dir=url, config={"lr": 0.1}, **OPTIONS) as tracker:
        log_steps(tracker, [7, 8])
    assert not Path("killed/.live").exists()
    assert table("killed") == KILLED | {800: row(8, 7.5)}
    run = read_run("killed")
    assert (run.status, [each.step for each in run.incidents]) == ("finished", [6])
    assert run.media("picture") == [(600, media()["picture"])]


def test_a_pickled_run_incident_and_media(pickled):
    check_rich_run(pickled["run"])
    check_incident(pickled["incident"])
    check_media(pickled["row"].values)
    assert pickled["read_media"]["film"].mp4 == next(Path("rich/media").glob("*.mp4")).read_bytes()
    check_media(pickled["read_media"])


def test_pickled_runs(pickled):
    runs = pickled["runs"]
    assert (type(runs), [run.name for run in runs[1:]]) == (Runs, ["plain"])
    check_rich_run(runs[0])
    least = runs.summary("min")[["name", "step", "loss"]]
    assert least.to_numpy().tolist() == [["rich", 800, -7.5], ["plain", 2, 0.25]]
    assert runs.to_pandas()["step"].tolist() == [*RICH, 1, 2]
    assert "2 runs" in runs._repr_html_()
