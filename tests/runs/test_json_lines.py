import json
import math

import numpy as np
import pandas as pd
import pytest

from jaxlog_tracking import JaxLogError, JaxLogWarning, read_run, read_runs
from jaxlog_tracking.runs.reader import load_replicas
from tests.runs.made import contents, make_file, make_run


def log(*records, name="log.jsonl"):
    return make_file("".join(json.dumps(record) + "\n" for record in records), name)


def test_numbers_are_exact_and_nested_keys_are_joined():
    file = log(
        {"step": 2, "loss": math.nan, "eval": {"acc": 0.1 + 0.2, "done": True}},
        {"step": 1, "loss": -math.inf, "eval": {"acc": None}},
        {"step": 3, "loss": "NaN"},
        {"step": 3.0, "lr": "1e-3"},
    )
    assert contents(file) == {
        "loss": {1: -math.inf, 2: "nan", 3: "nan"},
        "eval/acc": {2: 0.1 + 0.2},
        "eval/done": {2: 1},
        "lr": {3: 0.001},
    }


def test_what_pandas_wrote_reads_as_pandas_reads_it():
    values = np.random.default_rng(0).normal(size=(30, 2))
    values[::3, 1] = np.nan
    pd.DataFrame(values, columns=["a", "é"]).assign(_step=range(30)).to_json(
        "log.txt", orient="records", lines=True
    )
    wanted = pd.read_json("log.txt", lines=True, precise_float=True)
    np.testing.assert_array_equal(read_run("log.txt").to_pandas(), wanted[["_step", "a", "é"]])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editor_may_have_saved_it(encoding):
    text = '{"step": 1, "a\u2028é": 2}\r\n\r\n  {"step": 2, "a\u2028é": 3}'
    assert contents(make_file(text.encode(encoding), "log.jsonl")) == {"a\u2028é": {1: 2, 2: 3}}


def test_a_csv_file_under_a_title_in_braces_is_still_csv():
    assert contents(make_file('{"lr": 1}\nstep,x\n1,2\n')) == {"x": {1: 2}}


def test_another_key_may_hold_the_steps():
    run = read_run(log({"step": 1, "time": {"frames": 64}, "x": 5}), step="time/frames")
    assert run.to_pandas().to_dict("records") == [{"step": 64, "time/count": 1, "x": 5}]
    with pytest.raises(ValueError, match=r"log.jsonl has no key 'frames'. Did you mean 'time/frames'\?"):
        read_run("log.jsonl", step="frames")


@pytest.mark.parametrize(
    ("rest", "warning", "wanted"),
    [
        ('{"step": 3, "x": 0.', "line 3: the last line is cut short", {1: 1, 2: 2}),
        ('{"x": 9}\n', "lines without 'step' are left out: 3", {1: 1, 2: 2}),
        (
            '{"step": 2, "note": "hi", "sizes": [1]}\n',
            "no numbers are left out: 'note' and 'sizes'",
            {1: 1, 2: 2},
        ),
        ('{"step": 1, "x": 7}\n{"step": 2, "x": 8}\n', "line 3: the steps start again", {1: 7, 2: 8}),
    ],
)
def test_what_is_left_out_is_a_warning(rest, warning, wanted):
    make_file('{"step": 1, "x": 1}\n{"step": 2, "x": 2}\n' + rest, "log.jsonl")
    with pytest.warns(JaxLogWarning, match=f"log.jsonl, .*{warning}"):
        assert contents("log.jsonl") == {"x": wanted}


def test_a_file_that_is_followed_may_end_in_half_a_line():
    (run,) = load_replicas(make_file('{"step": 1, "x": 1}\n{"step": 2, "x', "log.jsonl"), live=True)
    assert run.columns.steps.tolist() == [1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", " is empty"),
        ('{"step": 1, "x"\n{"step": 2}\n', ", line 1: .* is not JSON"),
        ('[{"step": 1}]\n', ", line 1: .* is not an object"),
        ('{"step": 1}\n{"step": 1.5}\n', ", line 2: the step 1.5 is not a whole number"),
        ('{"step": 1, "x": 1}\n\n{"step": 2, "x": "oops"}\n', ", line 3: 'x' is 'oops'"),
        ('{"iter": 1, "x": 1}\n', " has no key 'step'.*It has 'iter' and 'x'"),
    ],
)
def test_a_bad_file_is_named(text, cause):
    with pytest.raises(JaxLogError, match=f"log.jsonl{cause}"):
        read_run(make_file(text, "log.jsonl"))


def test_a_glob_finds_them_but_not_a_runs_own_files():
    (make_run({1: {"x": 1}}) / "labels.jsonl").touch()
    log({"step": 1, "x": 2})
    assert [run.name for run in read_runs("**/*.jsonl")] == ["log"]
