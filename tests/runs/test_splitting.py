import itertools
import json

import numpy as np
import pandas as pd
import pytest

from jaxlog_tracking import JaxLogWarning, read_run, read_runs
from jaxlog_tracking.cli import main
from jaxlog_tracking.runs.sources import foreign_csv
from tests.runs.made import contents, make_file


def configs_and_values(path):
    return [(run.config, run.series("x")[1].tolist()) for run in read_runs(path)]


@pytest.mark.parametrize("name", ["all.csv", "all.jsonl"])
@pytest.mark.parametrize("order", [["algo", "env", "seed", "step"], ["step"]])
def test_each_run_has_the_rows_of_its_group_in_pandas(name, order):
    fields = ["algo", "env", "seed"]
    rows = itertools.product(["ppo", "a/b"], ["Pong", ".."], [3, 10], range(0, 50, 10))
    frame = pd.DataFrame(rows, columns=[*fields, "step"])
    frame = frame.assign(x=np.random.default_rng(0).integers(999, size=40) / 8, lab="ours").sort_values(order)
    if name == "all.csv":
        frame.to_csv(name)
    else:
        frame.to_json(name, orient="records", lines=True)
    runs = read_runs(name)
    assert len({run.name for run in runs}) == 8
    runs = sorted(runs, key=lambda run: [run.config[field] for field in fields])
    for run, (values, own) in zip(runs, frame.groupby(fields), strict=True):
        assert (run.config, run.keys) == (dict(zip(fields, values, strict=True), lab="ours"), ["x"])
        np.testing.assert_array_equal(run.to_pandas(), own[["step", "x"]])
        assert read_run(run.path).config == run.config


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("step,wall_time,seed,x\n1,5,0,1\n1,5,1,2\n", [({"seed": 0}, [1]), ({"seed": 1}, [2])]),
        ("step;Run;x\n1;1e5;0,5\n1;abc;2\n", [({"Run": "1e5"}, [0.5]), ({"Run": "abc"}, [2])]),
        # Each seed has its own steps, as when episodes end.
        ("step,seed,x\n1,0,1\n7,0,2\n3,1,3\n9,1,4\n", [({"seed": 0}, [1, 2]), ({"seed": 1}, [3, 4])]),
        (
            f"step,seed,x\n1,{2**60},1\n1,{2**60 + 1},2\n",
            [({"seed": str(2**60)}, [1]), ({"seed": str(2**60 + 1)}, [2])],
        ),
    ],
)
def test_forms_of_the_column(text, wanted):
    assert configs_and_values(make_file(text)) == wanted


@pytest.mark.parametrize(
    ("seeds", "config"),
    [([7, 7, 7], {"seed": 7}), ([7, "", ""], {"seed": 7}), ([52, 11, 30], {}), ([1, 1, 2], {})],
)
def test_a_seed_that_one_run_logged_stays_a_key(seeds, config):
    file = make_file("step,seed,x\n" + "".join(f"{i},{seed},{i}\n" for i, seed in enumerate(seeds)))
    assert contents(file)["seed"] == {i: seed for i, seed in enumerate(seeds) if seed}
    assert configs_and_values(file) == [(config, [0, 1, 2])]


@pytest.mark.parametrize(
    ("text", "warning", "count"),
    [
        (
            "step,seed,x\n1,0,1\n2,1,2\n3,0,3\n",
            "'seed' has several values, but the steps never start again",
            1,
        ),
        ("step,seed,x\n4,0,1\n3,1,2\n2,0,3\n1,1,4\n", ".* never start again", 1),
        ("step,seed,x,y\n1,0,1,\n2,1,2,\n3,0,3,\n2,,,9\n", ".* never start again", 1),
        ("step,run,x,y\n1,0,1,\n2,0,2,\n2,1,,5\n3,1,3,\n", ".* never start again", 1),
        ("step,run,x\n1,job-a,1\n2,job-b,2\n", "the text in 'run' changes within a run", 1),
        ("step,seed,phase,x,y,t\n1,0,a,1,,1\n1,0,b,,2,2\n2,0,a,3,,3\n2,0,b,,4,4\n", "the text in 'phase'", 1),
        ("step,seed,date,x\n1,0,Mon,1\n2,0,Tue,2\n1,1,Wed,3\n2,1,Thu,4\n", "the text in 'date'", 2),
        (
            "step,seed,lr,x\n1,0,1,1\n1,0,2,2\n1,1,1,3\n",
            "line 3: seed=0 has a second value of 'lr' at step 1",
            2,
        ),
    ],
)
def test_doubt_is_one_warning(text, warning, count):
    with pytest.warns(JaxLogWarning, match=f"file.csv, {warning}") as caught:
        assert len(read_runs(make_file(text))) == count
    assert len(caught) == 1


def test_one_run_is_read_by_its_path_and_never_mixed_with_the_others():
    file = make_file("step,run,seed,x\n1,a,0,1\n1,a,1,2\n1,b,0,3\n")
    with pytest.raises(ValueError, match=r"file.csv holds 3 runs.*read_runs.*file.csv.run=a.seed=0"):
        read_run(file)
    assert contents("file.csv/run=a/seed=1") == {"x": {1: 2}}
    assert [run.name for run in read_runs("file.csv/run=a", file)] == [
        "file/run=a/seed=0",
        "file/run=a/seed=1",
        "file/run=b/seed=0",
    ]
    with pytest.raises(ValueError, match=r"no run 'run=b/seed=1'.*Did you mean 'run=b/seed=0'"):
        read_run("file.csv/run=b/seed=1")
    with pytest.raises(ValueError, match=r"file.csv, line 4: 'seed' is empty"):
        read_runs(make_file("step,seed,x\n1,0,1\n1,1,2\n1,,3\n"))


def test_the_file_is_parsed_once_for_all_its_runs_and_again_when_it_changes(monkeypatch):
    calls, parse = [], foreign_csv.parse
    monkeypatch.setattr(foreign_csv, "parse", lambda *a, **k: calls.append(a) or parse(*a, **k))
    assert len(list(read_runs(make_file("step,seed,x\n1,0,1\n1,1,2\n1,2,3\n")))) == 3
    assert len(calls) == 1
    make_file("step,seed,x\n1,0,1\n1,1,22\n1,2,3\n")
    assert contents("file.csv/seed=1") == {"x": {1: 22}}


def test_a_trackers_own_seed_key_splits_nothing():
    make_file('{"format_version": 2, "status": "finished"}', "run.json")
    make_file("step,wall_time,seed\n1,5,0\n1,6,1\n", "metrics.csv")
    assert contents(".") == {"seed": {1: 1}}


def test_show_averages_seeds_and_lists_runs_that_differ_in_more(capsys):
    make_file("step,run,seed,x\n1,a,0,1\n1,a,1,2\n1,b,0,9\n")
    assert main(["show", "file.csv/run=a", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["keys"]["x"]["last"] == 1.5
    assert main(["show", "file.csv", "--json"]) == 0
    assert [run["keys"]["x"] for run in json.loads(capsys.readouterr().out)] == [1, 2, 9]
