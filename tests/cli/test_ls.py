import json
import math
import re

import pytest

from tests.runs.made import make_file, write_run


@pytest.fixture(autouse=True)
def sweep(in_scratch_folder):
    for name, lr, seed, losses in [
        ("a", 0.1, 0, [5, 1, 3]),
        ("b", 0.1, 1, [5, 4, 7]),
        ("c", 1e-3, 0, [5, 0.5, math.nan]),
        ("d", 1e-3, 1, [5, 2]),
    ]:
        config = {"opt": {"lr": lr, "name": "sgd"}, "seed": seed, "warm": bool(seed)}
        write_run(
            f"runs/{name}", {"loss": losses}, config=config, status="running" if name == "d" else "finished"
        )


def cells(out):
    return [re.split("  +", line) for line in out.splitlines()]


def test_where_finds_a_rate_that_came_from_a_float32_array(jaxlog):
    write_run("more/e", {"loss": [1]}, config={"lr": 0.0010000000474974513})
    write_run("more/f", {"loss": [1]}, config={"lr": 0.001001})
    assert [run["name"] for run in json.loads(jaxlog("ls more --where lr=0.001 --json").out)] == ["e"]


def test_a_line_for_each_run_with_the_fields_that_differ(jaxlog):
    assert cells(jaxlog("ls runs").out) == [
        ["name", "status", "opt.lr", "seed", "warm", "step", "loss"],
        ["a", "finished", "0.1", "0", "false", "3", "3"],
        ["b", "finished", "0.1", "1", "true", "3", "7"],
        ["c", "finished", "0.001", "0", "false", "3", "nan"],
        ["d", "running", "0.001", "1", "true", "2", "2"],
    ]
    assert jaxlog("show runs").out == jaxlog("ls runs").out


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--sort loss", "dabc"),
        ("--sort loss --reverse", "badc"),
        ("--sort loss --stat min", "adbc"),
        ("--sort opt.lr", "cdab"),
        ("--sort step", "dabc"),
        ("--where opt.lr=1e-3", "cd"),
        ("--where config/opt.lr=.1 --where seed=1", "b"),
        ("--where warm=True --where status=finished", "b"),
        ("--where name=a --where 'name=[cd]' --where opt.name=sgd", "acd"),
    ],
)
def test_sorting_and_choosing(flags, names, jaxlog):
    assert "".join(line[0] for line in cells(jaxlog(f"ls runs {flags}").out)[1:]) == names


def test_a_group_says_what_its_mean_leaves_out(jaxlog):
    assert cells(jaxlog("ls runs --group-by opt.lr").out) == [
        ["group", "runs", "status", "step", "loss"],
        ["opt.lr=0.001", "2", "1 finished, 1 running", "2 to 3", "2 (1 of 2, 1 diverged, 1 unfinished)"],
        ["opt.lr=0.1", "2", "finished", "3", "5 ± 2"],
    ]
    assert json.loads(jaxlog("ls runs --group-by opt.lr --stat min --json").out)[1] == {
        "name": "opt.lr=0.1",
        "runs": ["a", "b"],
        "config": {"opt.lr": 0.1, "opt.name": "sgd"},
        "keys": {"loss": {"mean": 2.5, "std": 1.5, "count": 2}},
    }


def test_json_is_strict_and_has_every_key(jaxlog):
    write_run("runs/e", {f"k{i}": [i] for i in range(9)})
    listed = json.loads(jaxlog("ls runs --json").out, parse_constant=pytest.fail)
    assert listed[2]["keys"] == {"loss": "NaN"}
    keys = {f"k{i}": i for i in range(9)}
    assert listed[4] == {"name": "e", "status": "finished", "step": 1, "config": {}, "keys": keys}
    printed = jaxlog("ls runs --sort k8")
    assert cells(printed.out)[0][-5:] == ["k8", "loss", "k0", "k1", "k2"]
    assert "Showing 5 of 10 keys" in printed.err


def test_text_stays_text_and_a_broken_run_is_a_warning(jaxlog):
    write_run("runs/e", {"[red]\x1b": [1]}, config={"seed": "\x1b[2J\n"})
    printed = jaxlog(f"ls runs {make_file('no table', 'notes.csv')} --keys '*red*'")
    assert [cells(printed.out)[0][-1], cells(printed.out)[-1][2]] == [r"[red]\x1b", r"\x1b[2J\n"]
    assert re.fullmatch(r"jaxlog: warning: notes.csv.* It is left out.\n", printed.err)
