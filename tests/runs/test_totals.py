"""After any kind of resume, a total is that of the uninterrupted run, or there is a warning that names it."""

import random
import shutil
from pathlib import Path

import pytest

from jaxlog_tracking import JaxLogError, JaxLogWarning, Log, read_run
from tests.runs.outputs import new_tracker


def total(amount):
    return {"n": Log(amount, "total")}


def values(key="n", run="run"):
    return read_run(run).series(key)[1].tolist()


@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("phases", [1, 2])
def test_phases_after_the_checkpoint_count_once_however_often_they_are_repeated(phases, replicas):
    for first, last in (0, 15), (10, 12), (10, 30):
        with new_tracker(resume=True, start_step=first, every=10, replicas=replicas) as tracker:
            for step in range(first, last):
                if step % 10 == 0:
                    tracker.flush()
                    for index in range(phases):
                        with tracker.phase("eval"):
                            tracker.log(total(5 + index))
                tracker.log({"loss": 1.0})
    each = [5, 11][phases - 1]
    assert values("eval/n", "run/replica_1" if replicas else "run") == [each, 2 * each, 3 * each]


def test_a_repeated_write_replaces_its_own_amount_and_not_the_windows():
    for start, amount in (0, 4), (1, 7):
        with new_tracker(resume=True, start_step=start) as tracker:
            if not start:
                tracker.log(total(100))
                tracker.flush()
            tracker.write(total(amount))
            tracker.log(total(100))
    assert values() == [107, 207]


@pytest.mark.parametrize(("again", "outcome", "expected"), [(5, "replaces", 5), (3, "is added", 8)])
def test_a_write_before_the_flush_may_or_may_not_be_repeated(again, outcome, expected):
    with new_tracker() as tracker:
        tracker.log({"x": 1})
        tracker.write(total(5))
        tracker.flush()
    with (
        pytest.warns(JaxLogWarning, match=f"'n'.*{outcome}"),
        new_tracker(resume=True, start_step=1) as tracker,
    ):
        tracker.write(total(again))
    assert values() == [expected]


@pytest.mark.parametrize("exclude", [(), "time/*"])
@pytest.mark.parametrize("every", [10, 20])
def test_a_write_at_the_checkpoint_hides_no_gap(every, exclude):
    def train(first, last):
        with new_tracker(resume=True, start_step=first, every=every, exclude=exclude) as tracker:
            for step in range(first + 1, last + 1):
                tracker.log(total(1))
                if step == 15:
                    tracker.write({"acc": 0.5})

    train(0, 20)
    with pytest.warns(JaxLogWarning, match=f"'n' lacks steps {11 if every == 10 else 1} to 15"):
        train(15, 30)


def test_a_total_that_began_in_the_gap_is_told():
    def train(first, last):
        with new_tracker(resume=True, start_step=first, every=10, exclude=()) as tracker:
            for step in range(first + 1, last + 1):
                tracker.log({"loss": Log(1.0)} | (total(1) if step > 12 else {}))

    train(0, 20)
    with pytest.warns(JaxLogWarning, match="'n' lacks steps 11 to 15.*checkpoint.$"):
        train(15, 20)


def test_excluding_the_speed_later_makes_no_gap():
    for start, exclude in enumerate([(), "time/*", "time/*"]):
        with new_tracker(resume=True, start_step=start, exclude=exclude) as tracker:
            tracker.log(total(1))
    assert values() == [1, 2, 3]


def test_a_gap_that_may_be_none_is_told_as_such():
    with new_tracker() as tracker:
        tracker.log(total(1))
        tracker.log({"other": 1})
    with pytest.warns(JaxLogWarning, match="If you did, nothing"), new_tracker(resume=True) as tracker:
        tracker.log(total(1))


def test_a_fork_from_inside_the_first_window_is_not_advised_to_fork():
    with new_tracker(dir="parent", every=10) as tracker:
        for _ in range(10):
            tracker.log(total(1))
    with (
        pytest.warns(JaxLogWarning, match="'n' lacks steps 1 to 5"),
        new_tracker(fork_from="parent", start_step=5) as tracker,
    ):
        tracker.log(total(1))


def test_a_flush_in_the_middle_of_a_step_is_told():
    with new_tracker(every=10) as tracker:
        tracker.log(total(1))
        tracker.log(total(1), advance=False)
        tracker.flush()
    with pytest.warns(JaxLogWarning, match="only a part of step 2"), new_tracker(resume=True) as tracker:
        tracker.log(total(2))


def test_a_key_that_was_no_total_is_told():
    with new_tracker() as tracker:
        tracker.log({"n": Log(1, "sum")})
    with pytest.warns(JaxLogWarning, match="'n' have the reducer 'sum'"), new_tracker(resume=True) as tracker:
        tracker.log(total(1))


def test_a_new_folder_that_starts_late_says_that_its_total_starts_again():
    with (
        pytest.warns(JaxLogWarning, match="'n' starts again.*fork_from"),
        new_tracker(start_step=30) as tracker,
    ):
        tracker.log(total(1))
    with new_tracker(resume=True, start_step=31) as tracker:
        tracker.log(total(1))
    assert values() == [1, 2]


def test_an_absurd_start_step_is_refused_at_once():
    with pytest.raises(JaxLogError, match=r"less than 2\*\*53"):
        new_tracker(start_step=10**30)


def test_windows_alone_need_no_notes():
    with new_tracker() as tracker:
        tracker.log(total(1))
        tracker.flush()
    assert not Path("run/totals.jsonl").exists()


def train_at_random(folder, seed, first, last, killed):
    """Each step has calls before its checkpoint and after it. Returns the latest checkpoint."""
    checkpoint = first
    with new_tracker(dir=folder, resume=True, start_step=first, every=1 + seed % 4) as tracker:

        def maybe_add(rng, key):
            for _ in range(rng.choice([0, 1, 2])):
                tracker.write({key: Log(rng.random(), "total")}, rng.choice([None, None, 1, 900]))

        for count in range(first + 1, last + 1):
            rng = random.Random(f"{seed} {count}")
            maybe_add(rng, "after")
            tracker.log(
                {"x": Log(1)} | (total(rng.random()) if rng.random() < 0.7 else {}),
                10 * count if seed % 2 else None,
            )
            maybe_add(rng, rng.choice(["before", "n"]))
            if rng.random() < 0.3:
                tracker.flush()
                checkpoint = count
        if killed:
            tracker.flush()
            shutil.copytree(folder, "as it was", ignore=shutil.ignore_patterns("*.tmp"))
    if killed:
        shutil.rmtree(folder)
        shutil.move("as it was", folder)
    return checkpoint


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))])
@pytest.mark.guarantee
def test_any_history_has_the_totals_of_the_uninterrupted_run(seed):
    rng, checkpoint = random.Random(seed), 0
    train_at_random("whole", seed, 0, 20, False)
    for stop in sorted(rng.sample(range(1, 20), 3)):
        checkpoint = train_at_random("run", seed, checkpoint, stop, rng.random() < 0.5)
    train_at_random("run", seed, checkpoint, 20, False)
    for key in "n", "before", "after":
        assert values(key) == values(key, "whole")
