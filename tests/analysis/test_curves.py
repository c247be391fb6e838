"""`curves` and `plot`: masked values, forks, and what is drawn."""

import io
import math
import shutil

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxlog_tracking import JaxLogTracker, Log, read_runs
from jaxlog_tracking.cli import main
from tests.runs.made import write_run


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("exclude", [(), "time/*"])
def test_flat_seeds_stay_flat_whatever_is_masked(exclude):
    ended = np.random.default_rng(0).random((20, 5)) < 0.6
    ended[:2], ended[-2:] = np.eye(5)[0], np.eye(5)[0]
    with JaxLogTracker("csv", dir="run", replicas=5, every=1, exclude=exclude) as tracker:
        for step, mask in enumerate(ended):
            frames = {"frames": Log(np.full(5, 8 * step))} if not exclude else {}
            tracker.log({"return": Log(100.0 * np.arange(1, 6), weight=mask), **frames})
    first = ended.argmax(axis=0).max()
    steps = [step + 1 for step in range(first, 20) if ended[step].any()]
    curves = read_runs("run").curves("return", by=[])
    assert list(curves) == ["x", "center", "low", "high", "runs"]
    assert (set(curves["center"]), set(curves["runs"])) == ({300}, {5})
    assert curves["x"].tolist() == steps
    if not exclude:
        assert set(read_runs("run").curves("return", by=[], x="frames")["center"]) == {300}


def test_a_run_that_has_ended_or_gets_the_key_late_does_not_shorten_the_curve():
    write_run("runs/a", {"x": [1] * 6})
    write_run("runs/b", {"x": [3, None], "t": [0, 0]}, status="running")
    write_run("runs/c", {"x": [None] * 5 + [5], "t": [0] * 6})
    curves = read_runs("runs").curves("x", by=[])
    assert curves[["center", "runs", "unfinished"]].values.T.tolist() == [
        [2, 2, 1, 1, 1, 3],
        [2, 2, 1, 1, 1, 2],
        [1] * 6,
    ]
    ax = read_runs("runs").plot("x", by=[], ax=Figure().add_subplot())
    assert (legend(ax), ax.lines[-1].get_xydata().tolist()) == (
        ["all runs (3 runs)", "b is unfinished"],
        [[2, 3]],
    )


def test_plot_draws_the_curves_on_axes_that_take_labels():
    for run, (lr, losses) in enumerate([(1, [4, 2]), (1, [6, 4]), (2, [1, 1]), (2, [1, math.nan])]):
        write_run(f"runs/{run}", {"loss": losses, "$\\bad{$": [0, 1]}, config={"_lr": lr})
    runs = read_runs("runs")
    ax = runs.plot("loss", by="_lr", each=True)
    try:
        assert [line.get_ydata().tolist() for line in ax.lines[:3]] == [[4, 2], [6, 4], [5, 3]]
        assert ax.lines[0].get_color() == ax.lines[2].get_color()
        assert ax.lines[0].get_alpha() < 0.5
        assert runs.curves("loss", by="_lr")["center"].tolist() == [5, 3, 1, 1]
        assert legend(ax) == ["_lr=1 (2 runs)", "_lr=2 (2 runs)", "3 diverged at step 2, not in the mean"]
        assert ax.get_legend().get_title().get_text() == "mean ± population std"
        assert (ax.get_xlabel(), ax.get_ylabel(), ax.figure) == ("step", "loss", plt.gcf())
    finally:
        plt.close(ax.figure)
    given = Figure().subplots(1, 2)
    assert runs.plot("*", ax=given, log=True).tolist() == given.tolist()
    given[0].figure.savefig(io.BytesIO(), dpi=20)
    with pytest.raises(ValueError, match="one Axes for each of the keys"):
        runs.plot("*", ax=given[0])


def test_a_second_plot_on_the_same_axes_gets_other_colours():
    ax = Figure().add_subplot()
    for name in "ab":
        read_runs(write_run(name, {"x": [1, 2]})).plot("x", ax=ax)
    assert (legend(ax), len({line.get_color() for line in ax.lines})) == (["a", "b"], 2)


def train(name, values, config=None, **options):
    with JaxLogTracker("csv", dir=f"runs/{name}", every=1, config=config, **options) as tracker:
        for value in values:
            tracker.log({"loss": Log(value), "tokens": Log(np.full(np.shape(value), 10), "total")})


@pytest.fixture
def forks():
    train("base", [8.0, 6.0, 4.0, 2.0], {"lr": 1})
    for name, value in {"left": 1.0, "right": 3.0}.items():
        train(name, [value] * 2, {"lr": 2}, fork_from="runs/base", start_step=2)


@pytest.mark.usefixtures("forks")
def test_a_group_counts_the_rows_that_forks_share_once():
    train("other", [0.0] * 4)
    assert read_runs("runs").curves("loss", by=[])[["center", "runs"]].values.T.tolist() == [
        [4, 3, 2, 1.5],
        [2, 2, 4, 4],
    ]
    shutil.rmtree("runs/base")
    shutil.move("runs", "moved")
    assert read_runs("moved").curves("loss", by=[], x="tokens")["runs"].tolist() == [2, 2, 3, 3]


@pytest.mark.usefixtures("forks")
def test_a_table_counts_a_value_that_forks_inherited_once():
    train("other", [0.0] * 4)
    train("twin", [1.0] * 2, fork_from="runs/base", start_step=2)
    runs = read_runs("runs")
    for options in ({"stat": "max"}, {"at": ("max", "loss")}):
        assert runs.table("loss", by=[], **options)["loss"].tolist() == [(8 + 0) / 2]
    assert runs.table("loss", by=[])["loss"].tolist() == [(2 + 1 + 3 + 0 + 1) / 5]


def test_a_stale_value_is_not_drawn_on_after_its_run_diverged():
    write_run("runs/a", {"loss": [1, 1, 1], "score": [1, 2, 3]})
    write_run("runs/b", {"loss": [1, math.nan, math.nan], "score": [5, None, None]})
    ax = read_runs("runs").plot("score", by=[], ax=Figure().add_subplot())
    np.testing.assert_array_equal(
        [line.get_ydata() for line in ax.lines], [[1, 2, 3], [5, math.nan, math.nan]]
    )
    assert legend(ax)[1] == "b diverged at step 2, not in the mean"


def test_forks_of_replicas_share_only_with_their_own_parent_and_outlive_one_that_diverged():
    train("base", np.array([[5, 5], [4, 2], [math.nan, 1]]), replicas=2, on_nonfinite="ignore")
    train("fork", np.array([[3.0, 3.0]]), replicas=2, fork_from="runs/base", start_step=2)
    curves = read_runs("runs").curves("loss", by=[])
    assert curves[["center", "runs"]].values.T.tolist() == [[5, 3, 7 / 3], [2, 2, 3]]


@pytest.mark.usefixtures("forks")
def test_a_fork_is_drawn_from_its_branch_point_and_tables_name_its_parent(capsys):
    runs = read_runs("runs")
    ax = runs.plot("loss", by="lr", x="tokens", ax=Figure().add_subplot())
    base, fork, mark = (line.get_xydata().tolist() for line in ax.lines)
    assert (base[0], fork, mark) == ([10, 8], [[20, 6], [30, 2], [40, 2]], [[20, 6]])
    assert legend(ax)[-1] == "forked here"
    alone = runs.where(name="left").plot("loss", ax=Figure().add_subplot())
    assert alone.lines[0].get_ydata().tolist() == [8, 6, 1, 1]
    assert runs.table("loss")["parent"].tolist() == ["", "base at 2", "base at 2"]
    assert "<td>base at 2</td>" in runs._repr_html_()
    for command in (["ls", "runs"], ["show", "runs/left"]):
        main(command)
        assert "base at 2" in capsys.readouterr().out
