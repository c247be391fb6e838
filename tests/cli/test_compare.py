"""Where two runs part. `tests/test_testing.py` has what counts as a difference."""

import json
import math
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

from jaxlog_tracking import JaxLogTracker, Log, collect, probe
from jaxlog_tracking.runs import format as fmt
from tests.runs.made import make_file, make_run, write_run


def run_with(name, columns, steps=None, **manifest):
    folder = write_run(name, columns, steps)
    fmt.write_manifest(folder, replace(fmt.read_manifest(folder), **manifest))


def lines(jaxlog, flags=""):
    return [line.strip() for line in jaxlog(f"compare a b {flags}", 1).out.splitlines()]


def report(jaxlog, flags="", code=1):
    return json.loads(jaxlog(f"compare a b --json {flags}", code).out, parse_constant=pytest.fail)


def test_one_flipped_bit_is_traced_to_its_step_or_window_and_its_layer(jaxlog):
    model = eqx.nn.MLP(4, "scalar", 8, depth=3, activation=jax.nn.tanh, key=jax.random.key(0))
    weight, x = np.array(model.layers[2].weight), jax.random.normal(jax.random.key(1), (64, 4))
    weight.view(np.int32)[3, 4] ^= 1
    flipped = eqx.tree_at(lambda model: model.layers[2].weight, model, weight)

    def loss(model):
        return jax.vmap(probe(model, ("checksum",), modules="layers/*"))(x).mean()

    step = eqx.filter_jit(lambda model: collect(eqx.filter_value_and_grad(loss))(model))
    for every, when in [(1, "step 7"), (4, "the window of steps 5 to 8")]:
        for name, later in {"a": flipped, "b": model}.items():
            with JaxLogTracker("csv", dir=name, every=every, overwrite=True) as tracker:
                for count in range(1, 13):
                    (value, _), logs = step(later if count >= 7 else model)
                    tracker.log({"loss": Log(value), **logs})
        assert lines(jaxlog, "--rtol 10")[0].startswith(
            f"The runs differ from {when}, first in act/layers/2/checksum (rtol"
        )
    found = report(jaxlog)
    assert (found["first"], found["window"]) == ({"step": 8, "key": "act/layers/2/checksum"}, [5, 8])


def test_the_first_key_is_that_of_the_stored_order_and_else_an_admitted_guess(jaxlog):
    keys = [f"grads/{layer}" for layer in range(50)] + ["loss", "zeta"]
    run_with("a", {key: [1, 2] for key in keys})
    run_with("b", {key: [1, 3] for key in keys})
    assert "from step 2, first in loss (a guess" in lines(jaxlog)[0]
    assert report(jaxlog)["key_is_guess"]
    fmt.write_manifest(b := Path("b"), replace(fmt.read_manifest(b), order=keys[::-1]))
    printed = lines(jaxlog)
    assert printed[0] == "The runs differ from step 2, first in zeta (rtol=1e-05, atol=1e-08):"
    assert (len(printed), printed[-1]) == (8, "and 47 more keys, which jaxlog compare --json lists")
    assert [each["key"] for each in report(jaxlog)["differences"]] == keys[::-1]


def test_a_new_key_does_not_hide_where_the_numbers_part_nor_the_tolerances_where_they_begin_to(jaxlog):
    run_with("a", {"new": [0, 0, 0], "x": [1, 1 + 1e-7, math.nan]})
    run_with("b", {"x": [1, 1, 1]})
    found = report(jaxlog)
    assert (found["first"], found["first_unequal"]) == ({"step": 3, "key": "x"}, {"step": 2, "key": "x"})
    assert lines(jaxlog)[1] == "Within the tolerances, they differ from step 2, first in x."
    assert report(jaxlog, "--ignore x")["first"] == {"step": 1, "key": "new"}


def test_a_window_is_named_in_counts_and_a_written_value_has_none(jaxlog):
    for name, x in {"a": 1, "b": 2}.items():
        columns = {"x": [0, x], "eval": [0, x], "time/count": [10, 20]}
        run_with(name, columns, [500, 1000], reducers={"x": "mean"})
    assert (
        "from the window of steps 11 to 20 (labelled 1000), first in x" in lines(jaxlog, "--ignore eval")[0]
    )
    assert "from step 1000, first in eval" in lines(jaxlog, "--ignore x")[0]


def test_a_checksum_is_exact_whatever_its_key_is_called_and_also_in_a_file(jaxlog):
    run_with("a", {"bits": [4_000_000_001]}, reducers={"bits": "checksum"})
    run_with("b", {"bits": [4_000_000_000]})
    assert "bits: first at step 1: 4000000001, expected 4000000000 " in lines(jaxlog)[-1]
    files = [make_file(f"step,x/checksum\n1,400000000{end}\n", f"{end}.csv") for end in (0, 1)]
    jaxlog(f"compare {files[0]} {files[1]}", 1)


def test_overlap_takes_the_steps_that_both_have(jaxlog):
    run_with("a", {"x": [1, 2, 9], "test": [None, 7, None]}, [10, 20, 25])
    run_with("b", {"x": [1, 2, 3], "test": [None, None, 8], "late": [None, None, 1]}, [10, 20, 30])
    assert not report(jaxlog)["match"]
    found = report(jaxlog, "--overlap", code=0)
    assert (found["match"], found["first"]) == (True, None)
    run_with("later", {"x": [1]}, [40])
    assert "no step in common" in jaxlog("compare a later --overlap", 1).out
    run_with("other", {"x": [1], "y": [1]}, [10])
    assert "y: missing" in jaxlog("compare a other --overlap", 1).out


def test_what_differs_in_the_setup_is_named_and_what_is_unknown_is_not_called_the_same(jaxlog):
    origin = {"git_commit": "abc", "git_dirty": True, "versions": {"jax": "1"}, "devices": {"cpu": 1}}
    resume = origin | {"versions": {"jax": "2"}}
    run_with(
        "a",
        {"x": [1]},
        config={"lr": float(np.float32(0.003)), "opt": {"b1": "\x1b"}},
        origin=origin,
        resumes=[resume],
    )
    run_with("b", {"x": [2]}, config={"lr": 0.003}, origin=origin)
    assert lines(jaxlog)[1:-1] == [
        r"Differs in config: opt.b1 \x1b, expected none.",
        "Differs in code: uncommitted changes in both.",
        'Differs in libraries: jax ["1", "2"], expected 1.',
        "The same in both: devices.",
    ]
    assert report(jaxlog)["setup"]["config"] == {"opt.b1": {"actual": "\x1b"}}
    assert "same" not in jaxlog("compare a " + str(make_file("step,x\n1,2\n")), 1).out


GROWING = [0, 0, 1e-7, 1e-6, 2e-5, 1e-3, 0.1]


@pytest.mark.parametrize(
    ("loss", "other", "every", "onset"),
    [
        (GROWING, [0] * 7, 1, "rounding"),
        ([0, 0] + [0.3] * 5, [0] * 7, 1, "jump"),
        ([0, 0] + [0.3] * 5, [0] * 7, 100, None),  # Rounding had a hundred steps to grow.
        ([0, 0] + [4e-3] * 5, [0] * 7, 1, None),  # bfloat16 rounds by that much.
        (GROWING, [0, 0] + [0.5] * 5, 1, None),  # Another learning rate moves the updates first.
        ([0, 0, 0] + [0.3] * 4, [1e-7] * 7, 1, None),  # They had parted well before.
    ],
)
def test_the_growth_of_the_gap_is_read_only_as_far_as_it_goes(loss, other, every, onset, jaxlog):
    steps = range(every, 8 * every, every)
    run_with("a", {"loss": [1 - gap for gap in loss], "updates": [1 - gap for gap in other]}, steps)
    run_with("b", {"loss": [1] * 7, "updates": [1] * 7}, steps)
    growth = report(jaxlog)["growth"]
    assert (growth["key"], growth["onset"]) == ("loss", onset)
    assert {"rounding": "as small as", "jump": "opens at once", None: "does not show"}[onset] in str(
        lines(jaxlog)
    )
    if loss is GROWING:
        assert (
            "The relative gap in loss is 1.0e-07 at step 3, 2.0e-05 at step 5, 1.0e-01 at step 7."
            in lines(jaxlog)
        )


def test_the_replica_that_parts_first_leads(jaxlog):
    def rows(*values):
        return {step: {"x": x, "y": x, "z": x} for step, x in enumerate(values, 1)}

    make_run(rows(1, 1, 2), rows(1, 2, 2), dir="a")
    make_run(rows(1, 1, 1), rows(1, 1, 1), dir="b")
    assert lines(jaxlog)[0].startswith("The runs differ in replica_1 from step 2, first in x ")
    assert len([line for line in lines(jaxlog) if line.startswith("replica_0")]) == 2  # One key, and a count.
    assert report(jaxlog)["replica"] == "replica_1"


def test_equal_runs_with_other_windows_get_no_verdict(jaxlog):
    for name, every in {"a": 1, "b": 2}.items():
        with JaxLogTracker("csv", dir=name, every=every) as tracker:
            for step in range(1, 11):
                tracker.log({"loss": 1 / step})
    assert lines(jaxlog)[1].startswith("There the two rows stand for different steps")
    found = report(jaxlog)
    assert found["windows_differ"]
    assert found["growth"] is None


def test_a_key_that_one_run_lacks_has_no_window(jaxlog):
    run_with("a", {"x": [1, 1, 1], "y": [None, None, 2]}, reducers={"y": "mean"})
    run_with("b", {"x": [1, 1, 1]})
    assert lines(jaxlog)[0].startswith("The runs differ from step 3, first in y")
