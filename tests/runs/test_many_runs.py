import math
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxlog_tracking import JaxLogWarning, Row, read_run, read_runs
from jaxlog_tracking.runs import reader, writer
from jaxlog_tracking.runs.format import SUMMARY_FILE
from jaxlog_tracking.runs.summary import STATS, read_summary, write_summary
from tests.runs.made import add_incident, make_file, make_run, write_run
from tests.runs.outputs import ROOT, Driver


def test_a_run_has_a_name_a_status_and_incidents():
    add_incident(make_run({1: {"x": 1}}, name="a/b"), "nonfinite", 7, {"x": [1, math.nan]})
    run, file = read_run("run"), read_run(make_file("step,x\n1,2\n"))
    assert (run.name, run.status, [(each.step, each.key) for each in run.incidents]) == (
        "a/b",
        "finished",
        [(7, "x")],
    )
    assert (file.name, file.status, file.incidents) == ("file", None, [])
    with Driver(dir="live"):
        assert read_run("live").status == "running"


def names(*paths):
    return [run.name for run in read_runs(*paths)]


def test_runs_are_found_below_folders_and_globs_once_each():
    for place in ("lr0.01", "lr0.003", "deep/er/b", "lr0.01/eval", "lr0.01/checkpoints/5/x", ".trash/c"):
        write_run(f"runs/{place}", {"x": [1]})
    make_run({1: {"x": 1}}, {1: {"x": 2}}, dir="runs/seeds")
    make_file("step,x\n1,2\n", "runs/loose.csv")
    make_file("no run", "runs/curves.png")
    os.symlink("lr0.003", "runs/newest")
    os.symlink("..", "runs/deep/loop")
    everything = ["b", "lr0.003", "lr0.01", "eval", "seeds-0", "seeds-1"]
    assert names("runs") == names(Path("runs"), "runs/seeds/replica_1", "runs/lr*") == everything
    assert sorted(names("runs/*")) == sorted([*everything, "loose"])
    assert names("runs/**/b", "runs/loose.csv") == ["b", "loose"]


def test_runs_of_one_name_are_named_by_their_paths():
    for place in ("out/a[1]/run", "out/b/run"):
        make_run({1: {"x": 1}}, {1: {"x": 2}}, dir=place)
    assert names("out") == [f"{top}/run/replica_{i}" for top in ("a[1]", "b") for i in range(2)]
    assert names("out/a[1]") == ["run-0", "run-1"]


def test_an_unreadable_run_is_a_warning_and_a_wrong_path_an_error():
    make_run({1: {"x": 1}}, {1: {"x": 2}}, dir="runs/seeds")
    Path("runs/seeds/replica_0/run.json").write_text("{")
    (write_run("runs/cut", {"x": [1]}) / "metrics.csv").unlink()
    (write_run("runs/garbled", {"x": [1]}) / "new_cells.jsonl").write_text("[\n")
    with pytest.warns(JaxLogWarning, match="It is left out") as caught:
        assert names("runs") == ["seeds-1"]
    for place, warning in zip(("cut", "garbled", "seeds/replica_0"), caught, strict=True):
        assert f"runs/{place}" in str(warning.message)
    Path("empty").mkdir()
    for paths, cause in [(["runs/seeds", "rnus"], "no run at rnus"), (["empty"], "no run in or below empty")]:
        with pytest.raises(FileNotFoundError, match=cause):
            read_runs(*paths)
    with pytest.raises(TypeError, match=r"read_runs\(\*paths\)"):
        read_runs(["runs"])


@pytest.fixture
def mixed():
    """Runs with different keys, steps, lengths and configs: finished, killed, without rows, and of version 1."""
    write_run("runs/a", {"x": [3, 1, 2], "name": [None, 7, None]}, config={"opt": {"lr": 0.1}, "sizes": [1]})
    killed = write_run(
        "runs/b", {"x": [5, math.nan, 4], "y": [1, 2, 3]}, [20, 10, 20], {"opt": {"lr": 1}}, "running"
    )
    with open(killed / "metrics.csv", "a") as file:
        file.write("30,1.7e9,0.0")
    write_run("runs/c", {}, status="failed")
    shutil.copytree(ROOT / "tests/runs/version_1", "runs/d")
    return read_runs("runs")


def test_the_summary_has_a_row_for_each_run(mixed):
    frame = mixed[:3].summary()
    assert list(frame) == ["name", "status", "step", "config/opt.lr", "config/sizes", "key/name", "x", "y"]
    assert frame.astype(object).where(frame.notna(), None).values.tolist() == [
        ["a", "finished", 3, 0.1, [1], 7, 2, None],
        ["b", "running", 20, 1, None, None, 4, 3],
        ["c", "failed", None, None, None, None, None, None],
    ]
    for stat, wanted in [("min", [1, 4]), ("max", [3, 4]), ("mean", [2, math.nan])]:
        np.testing.assert_array_equal(mixed.summary(stat)["x"][:2], wanted)
    for key in mixed[-1].keys:
        np.testing.assert_equal(mixed.summary()[key][3], read_run("runs/d").series(key)[1][-1])
    with pytest.raises(ValueError, match=r"'last', 'min', 'max' and 'mean', and got 'best'"):
        mixed.summary("best")


def test_to_pandas_has_a_row_for_each_run_and_step(mixed, monkeypatch):
    monkeypatch.chdir("runs")
    frame = mixed[:3].to_pandas()
    assert list(frame) == ["name", "config/opt.lr", "config/sizes", "step", "wall_time", "x", "key/name", "y"]
    assert frame[["name", "config/opt.lr", "step", "x", "y"]].fillna(-1).values.tolist() == [
        ["a", 0.1, 1, 3, -1],
        ["a", 0.1, 2, 1, -1],
        ["a", 0.1, 3, 2, -1],
        ["b", 1, 10, -1, 2],
        ["b", 1, 20, 4, 3],
    ]
    assert mixed[:0].to_pandas().empty
    assert mixed[:0].summary().empty


def test_notebook_tables_keep_text_as_text():
    write_run("runs/a", {"<b>": [0.123456789]}, config={"<i>": "<u>", "same": 1})
    add_incident(write_run("runs/b", {"<b>": [2, 1]}, config={"same": 1}), "spike", 2, {"<b>": [1]})
    runs = read_runs("runs")
    many, one = runs._repr_html_(), runs[1]._repr_html_()
    assert "<th>step</th><th>&lt;i&gt;</th><th>&lt;b&gt;</th></tr>" in many
    assert "<td>a</td><td>finished</td><td>1</td><td>&lt;u&gt;</td><td>0.12346</td>" in many
    assert "<td>&lt;b&gt;</td><td>1</td><td>1</td><td>2</td>" in one
    assert "a spike in &#x27;&lt;b&gt;" in one


def test_a_stored_summary_equals_pandas_and_spares_reading_the_table(monkeypatch):
    values = np.random.default_rng(0).normal(size=(3, 50)).astype(object)
    values[1, 1::2], values[2, 7] = None, math.inf
    write_summary(write_run("run", dict(zip("abc", values.tolist(), strict=True))))
    table = pd.read_csv("run/metrics.csv")[list("abc")]
    monkeypatch.setattr(reader, "read_own", pytest.fail)
    for stat in STATS:
        wanted = table.ffill().iloc[-1] if stat == "last" else table.agg(stat)
        np.testing.assert_allclose(read_runs("run").summary(stat)[list("abc")].iloc[0], wanted, rtol=1e-13)


@pytest.mark.parametrize(
    ("name", "old", "new", "last"),
    [
        ("metrics.csv", b",0.25", b",0.75", 0.75),
        (SUMMARY_FILE, b"0.25", b"0.75", 0.25),
        (SUMMARY_FILE, b"}", b"", 0.25),
    ],
)
def test_a_summary_is_not_trusted_after_an_edit_that_keeps_the_time(name, old, new, last):
    write_summary(folder := write_run("run", {"x": [1, 0.25]}))
    assert read_summary(folder)
    before = (path := folder / name).stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_runs("run").summary()["x"][0] == last


def test_closing_leaves_a_summary_and_taking_the_run_up_again_removes_it(monkeypatch):
    monkeypatch.setattr(writer, "_LEAST_SUMMARY_CELLS", 6)
    with Driver() as run:
        for step, x in [(2, 9), (1, 5), (2, 3)]:
            run.write(step, x=x)
    assert read_summary(run.dir).values.tolist() == [[3], [3], [5], [4]]
    with Driver(resume=True, start_step=1) as run:
        assert not (run.dir / SUMMARY_FILE).exists()
        run.write(2, x=7)
    assert read_summary(run.dir).of("last") == {"x": 7}
    assert not (make_run({1: {"x": 1}}, overwrite=True) / SUMMARY_FILE).exists()


def test_summaries_take_bounded_work_and_cannot_fail_a_close(monkeypatch):
    monkeypatch.setattr(writer, "_LEAST_SUMMARY_CELLS", 0)
    monkeypatch.setattr(writer, "_MOST_SUMMARY_CELLS", 6)
    with Driver(replicas=3) as run:
        run.write_rows([Row(1, 0.0, {"x": x}) for x in range(3)])
        (run.dir / "replica_0" / SUMMARY_FILE).mkdir()
    assert [bool(read_summary(run.dir / f"replica_{i}")) for i in range(3)] == [False, True, False]
    assert (read_runs("run").summary()["x"].tolist(), run.notices) == ([0, 1, 2], [])
