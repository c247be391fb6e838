"""`where` and `table`, and that `jaxlog ls` gives the same numbers."""

import json
import math
import pickle
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jaxlog_tracking import JaxLogError, JaxLogWarning, read_run, read_runs
from jaxlog_tracking.analysis import outlines
from jaxlog_tracking.cli import main
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.summary import write_summary
from tests.runs.made import make_file, write_run

NAN, INF = math.nan, math.inf


def add(name, loss, status="finished", more=None, **config):
    return write_run(f"runs/{name}", {"loss": loss, **(more or {})}, config=config, status=status)


@pytest.fixture
def ls(capsys):
    def run(*flags):
        assert main(["ls", "runs", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ({"opt.lr": 0.003}, "ab"),
        ({"opt": {"lr": np.float32(0.003)}, "seed": np.int64(1)}, "b"),
        ({"seed": range(1, 3)}, "bc"),
        ({"sizes": (8, 4)}, "a"),
        ({"sizes[0]": 8}, "ab"),
        ({"sizes.1": [2, 3]}, "b"),
        ({"name": "[ac]", "status": "finished"}, "a"),
        ({"config/name": "own"}, "c"),
        ({"tag": "base*"}, "bc"),
        ({"seed": True}, ""),
    ],
)
def test_where(wanted, names):
    add("a", [1], opt={"lr": 0.003}, seed=0, sizes=[8, 4])
    tagged = add("b", [1], opt={"lr": float(np.float32(0.003))}, seed=1, sizes=[8, 2])
    fmt.write_manifest(tagged, fmt.Manifest(**vars(fmt.read_manifest(tagged)) | {"tags": ["x", "baseline"]}))
    write_run("runs/c", {}, config={"seed": 2, "name": "own", "tag": "base"}, status="failed")
    assert "".join(run.name for run in read_runs("runs").where(wanted)) == names


def test_a_float32_joins_its_group_and_numbers_that_differ_do_not():
    rates = [0.003, 10**-2.5, 1.0, 1 - 1e-9, 1 - 2**-30, 2**-20, 1700000000.123456, 1700000001.123456]
    for index, lr in enumerate(
        [*map(float, np.float32(rates[:2])), float(str(np.float32(rates[1]))), *rates]
    ):
        add(index, [1], lr=lr, betas=[lr])
    for by in ("lr", "betas", "betas.0"):
        assert sorted(read_runs("runs").table("loss", by=by)["runs"]) == [1] * 6 + [2, 3]
    assert read_runs("runs").table("loss", by="lr")["lr"].tolist()[:3] == [2**-20, 0.003, 0.0031622776]


def test_grouping_by_all_but_seeds_passes_over_a_field_that_names_the_run(ls):
    for opt in ("adam", "sgd"):
        for seed in range(2):
            add(f"{opt}{seed}", [seed], opt=opt, SEED=seed, out=f"/out/{opt}-{seed}", env="pong")
    table = read_runs("runs").table("loss", by="*")
    assert table.to_dict("list") == {
        "opt": ["adam", "sgd"],
        "runs": [2, 2],
        "loss": [0.5, 0.5],
        "loss/low": [0, 0],
        "loss/high": [1, 1],
    }
    assert [group["name"] for group in ls("--group-by", "*")] == ["opt=adam", "opt=sgd"]
    # With one run each, `opt` also has a value for each run, and is a setting all the same.
    assert len(read_runs("runs/adam0", "runs/sgd1").table("loss", by="*")) == 2


@pytest.mark.parametrize(
    ("steps", "options", "wanted"),
    [
        (range(1, 101), {"tail": 0.1}, 95.5),
        (range(101), {"tail": 0.1}, 95.5),
        (range(101), {"tail": 0.29}, 86),
        (range(10, 1001, 10), {"tail": 0.1}, 955),
        (range(1, 101), {"tail": 0.1, "stat": "min"}, 91),
        (range(1, 101), {"tail": 1}, 50.5),
        ([7], {"tail": 0.1}, 7),
    ],
)
def test_the_tail_is_a_share_of_the_steps(steps, options, wanted):
    write_run("run", {"x": list(steps), "once": [3, *[None] * (len(steps) - 1)]}, steps)
    assert read_runs("run").table(["x", "once"], **options).loc[0, ["x", "once"]].tolist() == [wanted, 3]


def test_every_key_is_read_at_each_runs_own_best_step(ls):
    add("a", [3, 1, NAN, 1], more={"acc": [10, 20, 30, 40], "rare": [None, None, None, 1]})
    add("b", [3, 2, 1, 2], more={"acc": [10, 20, 30, 40]})
    assert read_runs("runs").table("acc", at=("min", "loss"))["acc"].tolist() == [20, 30]
    assert read_runs("runs").table("loss", at=("max", "acc"), by=[])["loss"].tolist() == [1.5]
    assert [(run["step"], run["keys"]) for run in ls("--at", "min", "loss", "-k", "acc")] == [
        (2, {"acc": 20}),
        (3, {"acc": 30}),
    ]
    with pytest.warns(JaxLogWarning, match="no 'rare' of a: there is no such value at the step"):
        assert read_runs("runs").table("rare", at=("min", "loss"))["rare"].isna().all()


@pytest.mark.parametrize("center", ["mean", "median", "iqm"])
@pytest.mark.parametrize("band", ["std", "ci", "range", "bootstrap"])
def test_the_table_the_end_of_the_curve_and_the_command_agree(center, band, ls):
    for seed, losses in enumerate(np.random.default_rng(0).lognormal(size=(8, 3)).tolist()):
        add(seed, losses, lr=1, env=seed % 2)
    add("nan", [0, 0, NAN], lr=1, env=0)
    add("new", [50], "running", lr=1, env=1)
    strata = ["env"] * (band == "bootstrap")
    options = {"by": "lr", "center": center, "band": band, "strata": strata}
    (row,) = read_runs("runs").table("loss", **options).values.tolist()
    assert (row[:2], row[5:]) == ([1, 10], [1, 1])
    end = read_runs("runs").curves("loss", **options).iloc[-1]
    assert end.tolist() == pytest.approx([1, 3, *row[2:5], 8, 1, 1], rel=1e-12)
    flags = ["--group-by", "lr", "--center", center, "--band", band, *(f"--strata={x}" for x in strata)]
    cell = ls(*flags)[0]["keys"]["loss"]
    default = [cell["mean"], cell["mean"] - cell["std"], cell["mean"] + cell["std"]]
    found = [cell[name] for name in ("center", "low", "high")] if "center" in cell else default
    assert found == pytest.approx(row[2:5], rel=1e-12)
    assert (cell["count"], cell["diverged"], cell["unfinished"]) == (8, ["nan"], ["new"])


BROKEN = {
    "nan": ({"loss": [1, NAN], "score": [0.1, NAN]}, "finished"),
    "minus infinity": ({"loss": [1, -INF], "score": [0.1, -INF]}, "finished"),
    "stale": ({"loss": [1, NAN], "score": [0.1, None]}, "finished"),
    "stale beside a sound loss": (
        {"loss": [1, INF], "eval/loss": [1, None], "score": [0.1, None]},
        "running",
    ),
    "stale without a loss": ({"nll": [1, NAN], "score": [0.1, None]}, "finished"),
    "stopped at a gradient": ({"loss": [1, 1], "grad": [1, NAN], "score": [0.1, None]}, "failed"),
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", BROKEN)
def test_what_diverged_ranks_after_the_sound_and_is_marked(kind, sign, ls):
    columns, status = BROKEN[kind]
    scores = [x and sign * x for x in columns["score"]]
    write_run("runs/broken", columns | {"score": scores}, config={"lr": 1}, status=status)
    add("lucky", [1, 1], more={"score": [0, sign * 0.2]}, lr=1)
    add("sound", [1, 1], more={"score": [0, sign * 0.3]}, lr=2)
    order = ["--sort", "score", *["--reverse"] * (sign < 0)]
    runs = ls(*order)
    assert [(run["name"], "score" in run.get("diverged", [])) for run in runs] == [
        ("lucky", False),
        ("sound", False),
        ("broken", True),
    ]
    assert [group["name"] for group in ls(*order, "--group-by", "lr")] == ["lr=2", "lr=1"]
    with pytest.warns(
        JaxLogWarning, match="'score' in the table is that of lr=1, which has a run that diverged"
    ):
        table = read_runs("runs").table("score", by="lr")
    assert table[["lr", "score", "diverged"]].values.tolist() == [[2, sign * 0.3, 0], [1, sign * 0.2, 1]]
    assert read_runs("runs").curves("score", by="lr").query("lr == 1")["center"].tolist() == [0, sign * 0.2]


@pytest.mark.parametrize("losses", [[1, NAN], [NAN, NAN], [1, 1e30]])
def test_a_run_that_diverged_before_its_first_value_still_counts_against_its_group(losses, ls):
    add("a", losses, lr=1)
    add("b", [1, 1], more={"score": [None, 1]}, lr=1)
    add("c", [1, 1], more={"score": [None, 2]}, lr=2)
    first, second = ls("--group-by", "lr", "--sort", "score")
    assert (first["name"], second["keys"]["score"]["diverged"]) == ("lr=2", ["a"])


def test_a_nan_in_a_side_key_or_one_that_passed_does_not_condemn_a_run(ls):
    add("a", [NAN, 1], more={"ratio": [1, NAN], "aux_loss": [NAN, NAN]})
    add("b", [1, 2])
    add("c", [1, 0], "failed")
    assert [run["name"] for run in ls("--sort", "loss")] == ["a", "b", "c"]
    assert "diverged" not in read_runs("runs/[ab]").table("loss")


@pytest.mark.parametrize(
    ("statuses", "third", "wanted"),
    [
        (["finished", "finished", "running"], [9], 2),
        (["finished", "finished", "failed"], [9], 2),
        (["running", "running", "running"], [9], 2),
        (["finished", "finished", "running"], [9, 9, 9], 2),
        (["finished", "finished", "running"], [9, 5], 3),
        (["finished", "finished", "finished"], [5], 3),
    ],
)
@pytest.mark.parametrize("options", [{}, {"tail": 0.1}, {"stat": "min"}])
def test_an_unfinished_run_counts_only_where_the_others_ended(statuses, third, wanted, options):
    for seed, (losses, status) in enumerate(zip([[9, 1], [9, 3], third], statuses, strict=True)):
        add(seed, losses, status)
    (row,) = read_runs("runs").table("loss", by=[], **options).to_dict("records")
    assert (row["loss"], row.get("unfinished", 0)) == (wanted, 3 - statuses.count("finished"))


def test_a_table_of_last_values_reads_no_rows(monkeypatch):
    for name, losses in {"a": [2, 1], "b": [2, 3], "c": [2, NAN]}.items():
        write_summary(add(name, losses))
    monkeypatch.setattr(outlines, "load", pytest.fail)
    assert read_runs("runs").table("loss", by=[]).values.tolist() == [[3, 2, 1, 3, 1]]


def test_columns_of_one_name_are_told_apart():
    write_run("run", {"lr": [1], "runs": [2], "x": [3], "x/low": [4]}, config={"lr": 5, "x": 6})
    row = read_runs("run").table("*", by="lr").iloc[0].dropna().to_dict()
    assert row == {"config/lr": 5, "runs": 1, "lr": 1, "key/runs": 2, "key/x": 3, "x/low": 4}
    assert read_runs("run").curves("lr", by="x").loc[0, ["config/x", "x"]].tolist() == [6, 1]


def test_runs_of_a_file_are_read_again_by_their_own_step_column():
    make_file("frames,seed,x\n1,0,1\n2,0,2\n1,1,3\n2,1,6\n")
    assert read_runs("file.csv", step="frames").table("x", tail=1)["x"].tolist() == [1.5, 4.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runs: runs.table("los"), "No key matches 'los'. Did you mean 'loss'?"),
        (lambda runs: runs.curves("los"), "No run has the key 'los'. Did you mean 'loss'?"),
        (lambda runs: runs.curves(["loss"]), "curves takes one key"),
        (lambda runs: runs.curves("loss", x="los"), "'los' for the x axis. Did you mean 'loss'?"),
        (lambda runs: runs.table("loss", by="sede"), "config field 'sede'. Did you mean 'seed'?"),
        (lambda runs: runs.table("loss", by="sizes.2"), "config field 'sizes.2'. Did you mean 'sizes'?"),
        (lambda runs: runs.table("loss", by=3), "by takes a name or a list of names"),
        (lambda runs: runs.table("loss", at=("min", "los")), "best step by. Did you mean 'loss'?"),
        (lambda runs: runs.table("loss", at="loss"), "at takes 'min' or 'max' and then a key"),
        (lambda runs: runs.table("loss", at=("min", "loss"), tail=0.1), "neither tail nor stat"),
        (lambda runs: runs.table("loss", tail=10), "tail takes a share"),
        (lambda runs: runs.table("loss", center="IQM"), "Did you mean 'iqm'?"),
        (lambda runs: runs.table("loss", center="median", band="sem"), "Use band='ci'"),
        (lambda runs: runs.table("loss", strata="seed"), "Add band='bootstrap'"),
        (lambda runs: runs.curves("loss", band="bootstrap", strata="sede"), "Did you mean 'seed'?"),
        (lambda runs: runs.where(tags="a"), "Did you mean 'tag'?"),
        (lambda runs: runs.where("seed=0"), "where takes a dict or keywords"),
        (lambda runs: runs.where(seed=lambda seed: True), "got a function for 'seed'"),
        (lambda runs: runs.where(seed=9).table("loss"), "There are no runs"),
        (lambda runs: runs.plot("loss", smooth=1), "smooth takes a weight"),
        (lambda runs: runs.plot("loss", ax=3), "ax takes a Matplotlib Axes"),
    ],
)
def test_bad_input_is_named_in_the_words_of_python(call, message):
    add("a", [1], seed=0, sizes=[1, 2])
    with pytest.raises(JaxLogError, match=re.escape(message)) as caught:
        call(read_runs(Path("runs")))
    assert "--" not in str(caught.value)


def test_runs_that_the_last_release_pickled_have_the_new_methods():
    shutil.copytree(Path(__file__).parents[1] / "released/version_2", ".", dirs_exist_ok=True)
    runs = pickle.loads(Path("objects.pickle").read_bytes())["runs"]
    assert len(runs.where(tag="none")) == 0
    assert runs.where(name="plain").table("loss", tail=1)["loss"].tolist() == [0.375]
    assert set(runs.curves("loss")["name"]) == {run.name for run in runs}


def test_the_one_seed_that_finds_a_sparse_reward_has_not_blown_up():
    for seed, (loss, score) in enumerate([(0.5, 60), (1e-9, 0), (1e-9, 0)]):
        write_run(f"runs/{seed}", {"value_loss": [1e-9, loss], "return": [0, score]})
    table = read_runs("runs").table("return", by=[])
    assert table["return"].tolist() == [20]
    assert "diverged" not in table


def test_random_steps_before_training_are_a_setting_and_no_seed():
    for index in range(4):
        add(index, [index], seed=index % 2, seed_steps=index // 2)
    assert read_runs("runs").table("loss", by="*")["loss"].tolist() == [0.5, 2.5]


def test_a_run_that_broke_before_its_first_value_is_marked_and_comes_last():
    add("a", [1, NAN]), add("b", [1], more={"score": [5]}), add("c", [1], "running")
    table = read_runs("runs").table("score")
    assert table[["name", "diverged", "unfinished"]].values.tolist() == [
        ["b", 0, 0],
        ["c", 0, 1],
        ["a", 1, 0],
    ]


def test_a_short_run_that_counts_as_finished_is_a_warning():
    make_file("step,seed,loss\n2,0,9\n2,1,9\n95,1,1\n2,2,9\n100,2,1\n")
    with pytest.warns(JaxLogWarning, match=re.escape("finished: file/seed=0 (step 2 of 100). If")):
        read_runs("file.csv").table("loss", by=[], stat="min")
    parent, fork = add("a", [3]), add("b", [3, 2, 1])
    assert read_runs("runs").table("loss", by=[])["loss"].tolist() == [2]
    fmt.write_manifest(fork, replace(fmt.read_manifest(fork), parent=fmt.Parent("a", parent.absolute(), 1)))
    with pytest.warns(JaxLogWarning, match=re.escape("a (step 1 of 3)")):
        read_runs("runs").table("loss", by=[])


def test_a_mistyped_path_gets_the_nearest_one():
    add("base", [1])
    for read, path in [(read_runs, "runs/bsae"), (read_run, "runs/bas"), (read_run, "rnus/base")]:
        with pytest.raises(JaxLogError, match=re.escape(f"Did you mean {Path('runs/base')}?")):
            read(path)


def test_where_takes_a_long_array():
    add("a", [1], seed=150), add("b", [1], seed=300)
    assert [run.name for run in read_runs("runs").where(seed=np.arange(200))] == ["a"]


@pytest.mark.parametrize(("x", "message"), [(["loss"], "x takes one key"), ("step", "leave x out")])
def test_a_bad_x_axis(x, message):
    add("a", [1])
    with pytest.raises(JaxLogError, match=message):
        read_runs("runs").curves("loss", x=x)


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_setting_whose_every_seed_blew_up_does_not_win_by_its_best_value(ls, seeds):
    large = {"flops": [1e9, 1e12, 1e20], "loss_scale": [1, 2**15, 2**50]}
    for seed in range(seeds):
        add(f"a{seed}", [1, 0.01, 1e30], lr=1), add(f"b{seed}", [1, 0.6, 0.5], more=large, lr=0.1)
    best, worst = ls("--group-by", "lr", "--stat", "min", "--sort", "loss")
    assert (best["name"], len(worst["keys"]["loss"]["diverged"])) == ("lr=0.1", seeds)
    assert not any("diverged" in cell for cell in best["keys"].values())
