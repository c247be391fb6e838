"""Groups, bands, other x axes, layers and thinning, which `plot` and `report` share."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from jaxlog_tracking import JaxLogTracker, JaxLogWarning
from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.curves import curve_of
from jaxlog_tracking.analysis.groups import group_runs, load_all
from jaxlog_tracking.health.layers import find_layers
from jaxlog_tracking.runs.reader import load_replicas
from jaxlog_tracking.views.plot import draw
from jaxlog_tracking.views.thinning import thin
from tests.runs.made import make_file, make_run, write_run


def around(center, error):
    return center, center - error, center + error


def iqm(x):
    return stats.trim_mean(x, 0.25)


SCIPY = {
    ("mean", "std"): lambda x: around(x.mean(), stats.tstd(x, ddof=0)),
    ("mean", "sem"): lambda x: around(x.mean(), stats.sem(x)),
    ("mean", "ci"): lambda x: (x.mean(), *stats.ttest_1samp(x, 0).confidence_interval()),
    ("median", "range"): lambda x: (np.median(x), x.min(), x.max()),
    ("median", "ci"): lambda x: (np.median(x), *stats.quantile_test(x).confidence_interval()),
    ("iqm", "sem"): lambda x: around(iqm(x), stats.mstats.trimmed_stde(x, (0.25, 0.25))),
    ("iqm", "ci"): lambda x: (iqm(x), *stats.mstats.trimmed_mean_ci(x, (0.25, 0.25))),
}


@pytest.mark.parametrize("choice", SCIPY, ids="-".join)
def test_centres_and_bands_agree_with_scipy(choice):
    values = np.random.default_rng(0).lognormal(size=(20, 21))
    counted = np.arange(20)[:, None] < np.arange(21)  # So many runs at each step.
    found = np.transpose(Estimator(*choice).estimate(values, counted))
    np.testing.assert_array_equal(found[:2], [[math.nan] * 3, [values[0, 1], math.nan, math.nan]])
    np.testing.assert_allclose(
        found[2:], [SCIPY[choice](values[:n, n].copy()) for n in range(2, 21)], rtol=1e-9
    )


def test_the_flags_reach_the_figure(jaxlog, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    configs = [{"lr": lr, "seed": seed} for lr in (1, 0.5) for seed in range(3)]
    make_run(*({1: {"x": x, "t": 8}, 2: {"x": x, "t": 9}} for x in (1, 2, 9, 4, 5, 7)), config=configs)
    assert "differ in lr share one curve. To part them, add: --group-by lr" in jaxlog("plot run -o a.png").err
    assert not jaxlog("plot run -o a.png --group-by lr --center median --band range --x t").err
    (panel,) = figures[1].axes
    assert [text.get_text() for text in figures[1].legends[0].get_texts()] == [
        "lr=0.5 (median and range of 3)",
        "lr=1 (median and range of 3)",
    ]
    assert [line.get_xydata().tolist() for line in panel.lines] == [[[8, 5], [9, 5]], [[8, 2], [9, 2]]]
    assert [set(band.get_paths()[0].vertices[:, 1]) for band in panel.collections] == [{4, 7}, {1, 9}]
    assert panel.get_xlabel() == "t"
    assert "takes 6 runs" in jaxlog("plot run -o a.png --group-by lr --center median --band ci").err


def test_names_show_the_fields_that_differ_and_groups_tell_values_apart():
    for name, value in zip("abcde", [1, 1.0, "1", True, None], strict=True):
        write_run(
            name, {"x": [1]}, config={"same": 0, "out": f"runs/{name}"} | ({"v": value} if value else {})
        )
    assert list(group_runs(load_all(["a", "c", "e"]), [])) == ["a: v=1", 'c: v="1"', "e"]
    sizes = {name: len(runs) for name, runs in group_runs(load_all(["."]), ["v"]).items()}
    assert sizes == {"v=1": 2, 'v="1"': 1, "v=true": 1, "no v": 1}


def test_runs_are_aligned_to_the_furthest_and_never_extended():
    write_run("early", {"x": [0, 20, 40]}, [0, 20, 40])
    write_run("late", {"x": [100, 100, math.nan, 100]}, [30, 50, 60, 70])
    curve = curve_of([*load_replicas("early"), *load_replicas("late")], "x")
    assert curve.steps.tolist() == [0, 20, 30, 50, 60, 70]
    np.testing.assert_array_equal(curve.mean(), [0, 20, 65, 100, math.nan, 100])
    assert str(curve.faults[0]) == "late was not finite at step 60"


def test_another_key_as_x():
    columns = {"tokens": [None, 10, None, 30, 30], "loss": [9, 8, 7, 5, 3], "acc": [1, 2, 1, 2, 3]}
    run, other = load_replicas(write_run("run", columns)), load_replicas(write_run("other", {"loss": [1]}))
    with pytest.warns(JaxLogWarning, match="not drawn: other"):
        (line,) = draw({"run": run, "other": other}, ["loss"], x="tokens").axes[0].lines
    assert line.get_xydata().tolist() == [[10, 8], [20, 7], [30, 4]]
    assert curve_of(run, "loss", "wall_time").steps.tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(ValueError, match="'acc' falls at step 3 of run"):
        curve_of(run, "loss", "acc")


def test_the_x_axis_has_the_name_of_the_step_column():
    run = load_replicas(make_file("frames,x\n1,2\n"), ["frames"])
    assert draw({"run": run}).axes[0].get_xlabel() == "frames"
    for name in "tokens", "step":
        with JaxLogTracker(dir=name, step_key="tokens") as tracker:
            # A write before the first step has no label.
            tracker.write({"x": 1.0}) if name == "step" else tracker.log({"x": 1.0, "tokens": 512})
        assert draw({"run": load_replicas(name)}).axes[0].get_xlabel() == name


def test_layers_are_found_by_the_index_that_varies_most():
    keys = [f"act/stage_{s}/blocks/{b}/rms" for s in range(2) for b in (10, 2, 0)]
    keys += ["grads/w/norm/0", "grads/w/norm/1", "x/p99.5", "x/p99.9", "lr_0.1", "lr_1.1", "only/3"]
    assert {title: list(stack) for title, stack in find_layers(keys).items()} == {
        "act/stage_0/blocks/*/rms": [0, 2, 10],
        "act/stage_1/blocks/*/rms": [0, 2, 10],
        "grads/w/norm/*": [0, 1],
    }


def test_layers_make_one_heatmap_that_keeps_a_spike_and_a_nan(jaxlog):
    columns = {f"act/{layer}/rms": [layer + 1.0] * 1000 for layer in range(3)}
    columns["act/0/rms"][501], columns["act/2/rms"][900] = 2.5, math.nan
    figure = draw({"run": load_replicas(write_run("run", {"loss": [1] * 1000, **columns}))}, layers=True)
    assert [panel.get_title("left") for panel in figure.axes[:2]] == ["loss", "act/*/rms"]
    values, bad = (mesh.get_array() for mesh in figure.axes[1].collections)
    wanted = np.repeat([[1.0], [2], [3]], 200, axis=1)
    wanted[0, 100], wanted[2, 180] = 2.5, -1
    np.testing.assert_array_equal(values.filled(-1), wanted)
    assert np.argwhere(~bad.mask).tolist() == [[2, 180]]
    assert figure.axes[1].collections[0].get_coordinates()[0, 100:102, 0].tolist() == [500.5, 505.5]

    write_run("wide", {f"act/{layer}/{part}": [0] for layer in range(101) for part in "ab"})
    assert "try --layers" in jaxlog("plot wide -o a.svg", 2).err
    jaxlog("plot wide -o a.svg --layers --log")
    assert "<!-- act/*/b -->" in Path("a.svg").read_text()


@pytest.mark.parametrize("limit", [8, 51, 1000])
def test_thinning_keeps_the_ends_spikes_and_gaps(limit):
    values = np.random.default_rng(0).normal(size=10_007)
    values[[1234, 1235, 10_001]] = 9, -9, math.nan
    kept = thin(values, limit)
    assert {0, 1234, 1235, 10_001, 10_006} <= set(kept)
    assert len(kept) <= limit
    assert (np.diff(kept) > 0).all()


def test_a_wide_interval_does_not_flatten_the_curves():
    for name, losses in {"a": [1, 2], "b": [3, 5]}.items():
        write_run(f"two/{name}", {"loss": losses}, config={"lr": 1})
    figure = draw(group_runs(load_all(["two"]), ["lr"]), estimator=Estimator("mean", "ci"))
    assert figure.axes[0].get_ylim() == (-1, 7)


def test_the_commands_choose_read_and_draw_without_pandas(jaxlog, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    monkeypatch.setitem(sys.modules, "pandas", None)
    configs = [{"sizes": [width, 1], "seed": seed} for width in (8, 16) for seed in range(2)]
    make_run(*({1: {"x": 0}, 2: {"x": x}} for x in (2, 4, 6, 10)), config=configs)
    jaxlog("plot run -o a.png --where sizes.0=16 --group-by '*' --each --band bootstrap")
    assert [line.get_ydata().tolist() for line in figures[0].axes[0].lines] == [[0, 6], [0, 10], [0, 8]]
    printed = jaxlog("ls run --group-by sizes.0 --tail 1 --band range")
    assert [line.rpartition("  ")[2] for line in printed.out.splitlines()[1:]] == ["1.5 [1, 2]", "4 [3, 5]"]
    assert printed.err == "Values: mean of the last 100%, then the mean and range over each group.\n"
    assert "Add --band bootstrap" in jaxlog("ls run --strata seed", 2).err
