import math
import signal

import pytest

from jaxlog_tracking import Backend, read_run
from jaxlog_tracking.testing import assert_runs_close, check_backend
from tests.runs.made import make_file, make_run

EXPECTED = "step,loss,acc\n1,1.0,\n2,0.5,0.9\n3,0.25,\n"


def report(actual, expected=EXPECTED, **options):
    try:
        assert_runs_close(make_file(actual, "a.csv"), make_file(expected, "e.csv"), **options)
    except AssertionError as error:
        return [line.strip() for line in str(error).splitlines()[1:]]
    return []


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("0.5,", "0.6,", "loss: first at step 2: 0.6, expected 0.5 (1 of 3 steps differ)"),
        ("0.5,", "nan,", "loss: first at step 2: nan, expected 0.5 (1 of 3 steps differ)"),
        ("0.5,", "inf,", "loss: first at step 2: inf, expected 0.5 (1 of 3 steps differ)"),
        ("3,0.25,\n", "", "loss: first at step 3: no value, expected 0.25 (1 of 3 steps differ)"),
        ("3,0.25,", "3,0.3,\n4,0.1,", "loss: first at step 3: 0.3, expected 0.25 (2 of 4 steps differ)"),
        ("1.0,", "1.0,0.1", "acc: first at step 1: 0.1, expected no value (1 of 2 steps differ)"),
        ("0.9", "", "acc: missing, expected from step 2"),
    ],
)
def test_a_difference_names_its_key_and_first_step(old, new, difference):
    assert report(EXPECTED.replace(old, new)) == [difference]


def test_each_key_that_differs_is_named():
    assert report(EXPECTED.replace("acc", "top1")) == [
        "acc: missing, expected from step 2",
        "top1: not expected, but logged from step 2",
    ]


def test_tolerances_are_relative_to_the_expected_value():
    high, low = "step,x\n1,2\n", "step,x\n1,1\n"
    assert not report(low, high, rtol=0.5, atol=0)
    assert report(high, low, rtol=0.5, atol=0)
    assert not report(high, low, rtol=0.5, atol=0.5)


def test_a_value_that_is_not_finite_matches_only_itself():
    odd = "step,x\n1,nan\n2,inf\n"
    assert not report(odd, odd, rtol=0, atol=0)
    assert report("step,x\n1,0\n2,-inf\n", odd, rtol=1e9)[0].endswith("(2 of 2 steps differ)")


def test_ignore_takes_a_glob_or_several():
    changed = EXPECTED.replace("acc", "top[1]")
    assert not report(changed, ignore=["a*", "top[1]"])
    assert not report(EXPECTED.replace("0.9", "0.1"), ignore="a?c")


def test_timing_and_rate_keys_are_ignored():
    make_run({1: {"loss": 0.5, "tokens": 9.0, "time/steps_per_sec": 3.0}}, reducers={"tokens": "rate"})
    expected = make_file("step,wall_time,loss,tokens,time/steps_per_sec\n1,5,0.5,1,1\n")
    assert_runs_close("run", expected)
    assert_runs_close(read_run(expected), read_run("run"))


@pytest.mark.parametrize(
    ("text", "ignore"),
    [("step,loss\n", ()), ("step,time/steps_per_sec,time/count\n1,2,1\n", ()), (EXPECTED, "*")],
)
def test_nothing_to_compare_is_a_failure(text, ignore):
    assert report(text, text, ignore=ignore)[0].startswith("nothing to compare")


def test_replicas_are_compared_one_by_one():
    one, two = {1: {"x": 1}}, {1: {"x": 2}}
    assert_runs_close(make_run(one, two, dir="a"), make_run(one, two, dir="b"))
    with pytest.raises(AssertionError, match="replica_1: x: first at step 1"):
        assert_runs_close("a", make_run(one, one, dir="c"))
    with pytest.raises(AssertionError, match="replicas: 2, expected 1"):
        assert_runs_close("a", "a/replica_0")


@pytest.mark.parametrize("options", [{"rtol": -1}, {"atol": math.nan}, {"rtol": math.inf}, {"ignore": 3}])
def test_bad_options_are_errors_and_not_verdicts(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        report(EXPECTED, **options)


class Keeper(Backend):
    """Passes the check, unless it is given a fault to run in `start`, `write` or `close`."""

    def __init__(self, **faults):
        self.stored, self.faults = {}, faults

    def start(self, run):
        self.run = run
        self.faults.get("start", slice)(self, run)

    def write(self, row):
        self.faults.get("write", slice)(self, row)
        for key, value in row.values.items():
            self.stored.setdefault(key, {})[row.step] = value

    def close(self, failed):
        self.faults.get("close", slice)(self, failed)


def test_a_sound_backend_passes():
    backend = Keeper()
    check_backend(backend, read=lambda run: backend.stored)
    assert {"loss", "nan", "weights", "late"} <= backend.stored.keys()


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (
            {"write": lambda self, row: list(map(float, row.values.values()))},
            "TypeError.*write of step 100.*weights",
        ),
        ({"write": lambda self, row: int(row.values.get("nan", 0))}, "NaN.*in write"),
        ({"write": lambda self, row: row.values.pop("loss")}, "in write of step 50"),
        ({"write": lambda self, row: 1 / row.step}, "in write of step 0"),
        ({"write": lambda self, row: "../up" in row.values and (self.run.dir / "../up").touch()}, "outside"),
        ({"start": lambda self, run: run.save_ids({"id": object()})}, "JSON.*in start"),
        ({"start": lambda self, run: signal.signal(signal.SIGINT, signal.SIG_DFL)}, "main thread"),
        ({"start": lambda self, run: self.stored.clear()}, "After a resumed run, 'loss' at step 50 is None"),
        ({"close": lambda self, failed: 1 / (not failed)}, "in close of a resumed, failing run"),
    ],
)
def test_a_faulty_backend_fails_with_the_call_that_showed_it(faults, message):
    backend = Keeper(**faults)
    with pytest.raises(AssertionError, match=message):
        check_backend(backend, read=lambda run: backend.stored)


def test_what_is_no_backend_is_refused():
    with pytest.raises(TypeError, match="takes a Backend"):
        check_backend(dict)
