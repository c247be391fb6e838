import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from integrations.tensorboard_readers import scalars
from jaxlog_tracking import Image, JaxLogError, JaxLogWarning, Log, Text, read_run
from jaxlog_tracking.runs import format as fmt
from tests.runs.outputs import Driver, Recorder, files, new_tracker, step
from tests.tracker.helpers import table

TESTS = Path(__file__).parents[1]


def train(tracker, last, loss=1.0):
    for count in range(tracker.step + 1, last + 1):
        tracker.log({"loss": Log(loss), "tokens": Log(10, "total")}, 100 * count)
        tracker.write({"picture": Image(np.eye(2) * loss / count)})


def parent(last=4, **options):
    with new_tracker(**{"dir": "parent", "config": {"lr": 1}, "tags": ["old"]} | options) as tracker:
        train(tracker, last)


def series(key, run="run"):
    return read_run(run).series(key)[1].tolist()


@pytest.mark.parametrize("where", ["folder", "live", "bucket", "live bucket"])
@pytest.mark.guarantee
def test_a_fork_has_its_parents_past_and_changes_no_byte_of_it(where):
    place = Path("parent").absolute().as_uri() if "bucket" in where else Path("parent").absolute()
    with contextlib.ExitStack() as stack:
        older = stack.enter_context(new_tracker(dir=place, name="base", config={"lr": 1}, tags=["old"]))
        train(older, 4)
        older.flush() if "live" in where else older.close()
        before = files("parent")
        with new_tracker(fork_from=read_run(place), start_step=2, config={"lr": 2}) as tracker:
            assert tracker.step == 2
            tracker.write({"first": 1})
            train(tracker, 3, loss=0.5)
        assert files("parent") == before
    run = read_run("run")
    assert (run.parent.name, run.parent.path, run.parent.step) == ("base", place, 2)
    assert (run.name, run.config, run.tags, run.origin["resumes"]) == ("run", {"lr": 2}, [], [])
    assert (series("loss"), series("tokens"), table("run")[200]["first"]) == ([1, 1, 0.5], [10, 20, 30], 1)
    assert [at for at, _ in run.media("picture")] == [100, 200, 300]
    assert (len(os.listdir("run/media")), Path("run/backup").exists()) == (3, False)


def test_a_fork_of_a_fork_onto_a_bucket_starts_where_its_parent_ended_when_it_was_made():
    parent()
    url = Path("bucket").absolute().as_uri()
    with new_tracker(dir="child", fork_from="parent", start_step=2) as child:
        train(child, 3)
        child.flush()
        grandchild = new_tracker(dir=url, fork_from="child/metrics.csv")
        train(child, 5)
    with grandchild:
        train(grandchild, 4, loss=0.5)
    shutil.rmtree("child")
    assert (series("loss", url), series("tokens", url)) == ([1, 1, 1, 0.5], [10, 20, 30, 40])
    assert (read_run(url).parent.name, read_run(url).parent.step) == ("child", 3)


def test_the_same_script_resumes_the_fork_and_needs_no_parent_then():
    parent()
    for start, last, branch in (3, 6, 3), (5, 7, 3), (1, 2, 1):
        with new_tracker(fork_from="parent", start_step=start, resume=True) as tracker:
            train(tracker, last, loss=0.5)
        shutil.rmtree("parent", ignore_errors=True)
        assert series("loss") == [1] * branch + [0.5] * (last - branch)
        assert (series("tokens")[-1], read_run("run").parent.step) == (10 * last, branch)
    with pytest.warns(JaxLogWarning, match="was forked from .*parent and not"):
        new_tracker(fork_from="another", resume=True).close()


def test_incidents_up_to_the_step_are_inherited():
    with new_tracker(dir="parent", on_nonfinite="ignore") as tracker:
        for count in range(1, 60):
            step(tracker, a=np.nan if count == 2 else 1, b=np.nan if count == 55 else 1)
    assert len(read_run("parent").incidents) == 2
    new_tracker(fork_from="parent", start_step=4, replicas=2).close()
    (incident,) = read_run("run/replica_1").incidents
    assert (incident.step, incident.replica, incident.series("a")[0].tolist()) == (2, 1, [1, 2, 3, 4])


def test_replicas_fork_together_or_alone():
    with new_tracker(dir="parent", replicas=2) as tracker:
        for _ in range(3):
            tracker.log({"n": Log(np.array([1, 5]), "total")})
    with new_tracker(fork_from="parent", start_step=2, replicas=2) as tracker:
        tracker.log({"n": Log(np.array([100, 100]), "total")})
    new_tracker(dir="one", fork_from="parent/replica_1").close()
    assert (series("n", "run/replica_1"), series("n", "one")) == ([5, 10, 110], [5, 10, 15])
    assert (
        read_run("run/replica_1").parent.path
        == read_run("one").parent.path
        == Path("parent/replica_1").absolute()
    )
    with pytest.raises(JaxLogError, match="Pass replicas=2, or fork from one of them"):
        new_tracker(dir="other", fork_from="parent")


@pytest.mark.parametrize(
    "name", ["runs/version_1", "runs/version_2", "released/version_1/resumed", "released/version_2/killed"]
)
def test_a_parent_may_have_any_format(name):
    before = files(TESTS / name)
    new_tracker(fork_from=TESTS / name).close()
    assert (repr(table("run")), files(TESTS / name)) == (repr(table(TESTS / name)), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_step": 5}, "beyond the end of .*parent, whose last row is at step 4"),
        ({"dir": "parent", "resume": True}, "folder of its own"),
        ({"dir": "link", "overwrite": True}, "folder of its own"),
        ({"dir": "other", "resume": True, "start_step": 1}, "not a fork of"),
        ({"dir": "other"}, "already holds a run"),
        ({"dir": "other", "overwrite": True, "fork_from": "absent"}, "no run at"),
        ({"fork_from": "table.csv"}, "takes a tracker's run"),
        ({"fork_from": 3}, "takes a run's folder"),
    ],
)
def test_a_fork_that_cannot_work_is_refused_and_changes_nothing(options, message):
    for name in "parent", "other":
        with Driver(dir=name) as run:
            run.write(4, x=1)
    os.symlink("parent", "link")
    Path("table.csv").write_text("step,x\n1,2\n")
    before = files()
    with pytest.raises(JaxLogError, match=message):
        new_tracker(**{"fork_from": "parent"} | options)
    assert files() == before


@pytest.mark.parametrize("replicas", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.guarantee
def test_a_kill_at_any_file_leaves_no_half_run(replicas, monkeypatch):
    parent(last=2)
    moments, replace = [], os.replace

    def replace_and_copy(*paths):
        replace(*paths)
        moments.append(Path(shutil.copytree("run", f"killed{len(moments)}")))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_copy)
        tracker = Driver(fork_from="parent", replicas=replicas).tracker
    tracker.close()
    inside, absent = "replica_1" if replicas else "", 0
    for folder in moments:
        try:
            assert table(folder / inside) == table("parent")
            options = {"resume": True}
        except FileNotFoundError:
            absent, options = absent + 1, {}
        new_tracker(dir=folder, fork_from="parent", replicas=replicas, **options).close()
        assert table(folder / inside) == table("parent")
        assert len(read_run(folder / inside).media("picture")) == 2
    assert 4 < absent < len(moments)


@pytest.mark.guarantee
def test_mirrors_get_the_whole_curve_once():
    with new_tracker(dir="parent") as tracker:
        step(tracker, x=1, steps=3, note=Text("old"))
    mirror = Recorder()
    for _ in range(2):
        with new_tracker(mirror, "tensorboard", fork_from="parent", resume=True) as tracker:
            step(tracker, x=2)
    assert [(row.step, row.values["x"]) for row in mirror.rows] == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2)]
    assert mirror.rows[2].values["note"] == Text("old")
    assert len(scalars(Path("run"))["x"]) == 5
    assert set(fmt.read_manifest(Path("run")).delivered.values()) == {5}


def test_a_parent_whose_table_is_cut_gets_a_warning_if_the_fork_reaches_the_cut():
    with new_tracker(dir="parent") as tracker:
        for loss in (1.0, 2.0, 3.0):
            tracker.log({"loss": loss})
    os.truncate("parent/metrics.csv", os.path.getsize("parent/metrics.csv") - 3)
    new_tracker(dir="early", fork_from="parent", start_step=1).close()
    with pytest.warns(
        JaxLogWarning, match="cut short. The fork leaves it out, and has the rows up to step 2"
    ):
        new_tracker(fork_from="parent").close()
    assert series("loss") == [1, 2]
