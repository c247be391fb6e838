import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxlog_tracking.analysis.curves import curve_of
from jaxlog_tracking.runs.reader import load_replicas
from jaxlog_tracking.views.plot import MAX_PANELS, draw
from tests.runs.made import make_file, make_run


def run_of(*replicas, dir="run"):
    """Each replica is a list of the key x's values."""
    return load_replicas(make_run(*({i: {"x": x} for i, x in enumerate(xs)} for xs in replicas), dir=dir))


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("new/a.SVG", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_each_format(name, start, jaxlog):
    jaxlog(f"plot {make_run({1: {'x': 1}, 2: {'x': 2}})} -o {name} --log --smooth 0.5")
    assert Path(name).read_bytes().startswith(start)


def test_runs_of_one_name_are_told_apart_by_path(jaxlog):
    for folder in ("a/run", "b/run"):
        run_of([1], dir=folder)
    jaxlog("plot a/run b/run -o a.svg")
    assert "<!-- a/run -->" in Path("a.svg").read_text()
    assert "<!-- b/run -->" in Path("a.svg").read_text()


def test_a_panel_per_key_with_runs_overlaid_in_their_own_colours():
    first = load_replicas(make_file("step,eval/acc,loss\n1,,3\n2,,2\n", "a.csv"))
    second = load_replicas(make_file("step,eval/acc,loss\n1,0.5,5\n", "b.csv"))
    figure = draw({"_first": first, "second": second})
    loss, accuracy = figure.axes
    assert [panel.get_title("left") for panel in figure.axes] == ["loss", "eval/acc"]
    assert [line.get_xydata().tolist() for line in loss.lines] == [[[1, 3], [2, 2]], [[1, 5]]]
    assert loss.lines[0].get_color() != loss.lines[1].get_color() == accuracy.lines[0].get_color()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_first", "second"]
    assert len(draw({"second": second}, ["eval/*"]).axes) == 1


def test_replicas_give_a_mean_and_a_band():
    values = np.random.default_rng(0).normal(size=(3, 4))
    (panel,) = draw({"run": run_of(*values.tolist())}).axes
    np.testing.assert_allclose(panel.lines[0].get_ydata(), values.mean(0))
    band = pd.DataFrame(panel.collections[0].get_paths()[0].vertices).groupby(0)[1]
    np.testing.assert_allclose(band.min(), values.mean(0) - values.std(0))
    np.testing.assert_allclose(band.max(), values.mean(0) + values.std(0))


def test_replicas_with_different_steps_are_interpolated_within_their_range():
    replicas = load_replicas(make_file("step,x\n0,0\n10,0\n20,0\n", "a.csv"))
    replicas += load_replicas(make_file("step,x\n5,2\n15,6\n", "b.csv"))
    assert curve_of(replicas, "x").mean().tolist() == [0, 2, 0]


def test_smoothing_equals_pandas_and_keeps_the_raw_curve():
    values = np.random.default_rng(0).normal(5, 1, 50)
    values[7] = math.nan
    raw, smooth, marks = draw({"run": run_of(values.tolist())}, smooth=0.8).axes[0].lines
    expected = pd.Series(values).ewm(alpha=0.2, ignore_na=True).mean().where(~np.isnan(values))
    np.testing.assert_array_equal(raw.get_ydata(), values)
    np.testing.assert_allclose(smooth.get_ydata(), expected)
    assert marks.get_xdata().tolist() == [7]


@pytest.mark.parametrize(
    ("values", "scale"), [([1, 0, 0.01], "log"), ([1, -1], "linear"), ([0, 0], "linear")]
)
def test_log_scale_hides_no_negative_value(values, scale):
    assert draw({"run": run_of(values)}, log=True).axes[0].get_yscale() == scale


@pytest.mark.parametrize("log", [False, True])
def test_awkward_keys_and_values_are_drawn_without_a_warning(log):
    columns = {
        r"$\bad{$": [1, 1],
        "k" * 500: [1e308, -1e308],
        "nan": [math.nan] * 2,
        "tiny": [5e-324, 1e-310],
    }
    rows = {2**53 - i: {key: values[i] for key, values in columns.items()} for i in range(2)}
    figure = draw({"$$": load_replicas(make_run(rows, rows))}, log=log)
    figure.savefig(io.BytesIO(), dpi=30)
    assert len(figure.axes) == 4


def test_too_many_keys_ask_for_a_choice():
    run = load_replicas(make_run({1: {f"k{i}": 1 for i in range(MAX_PANELS + 1)}}))
    with pytest.raises(ValueError, match="--keys"):
        draw({"run": run})


def test_a_diverged_replica_is_drawn_apart_and_named():
    (panel,) = draw({"run": run_of([4, 3, 2], [4, 1e4, math.nan], [6, 5, 4])}).axes
    mean, marks, diverged = panel.lines
    assert (mean.get_ydata().tolist(), marks.get_xdata().tolist()) == ([5, 4, 3], [2])
    np.testing.assert_array_equal(diverged.get_ydata(), [4, 1e4, math.nan])
    assert panel.get_ylim()[1] < 7
    assert "replica 1 diverged at step 2" in panel.get_legend().get_texts()[0].get_text()


def test_replicas_that_all_diverge_are_drawn_while_any_is_finite():
    (panel,) = draw({"run": run_of([1, math.inf, math.nan], [3, 5, math.nan])}).axes
    np.testing.assert_array_equal(panel.lines[0].get_ydata(), [2, 5, math.nan])
    assert panel.get_legend().get_texts()[0].get_text() == "replicas 0 and 1 diverged"
