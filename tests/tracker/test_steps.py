"""Windows, labels, single rows, phases and the selection of keys."""

import signal
import threading
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogError, JaxLogTracker, JaxLogWarning, Log, Text, read_run
from jaxlog_tracking.tracker.worker import Worker
from tests.tracker.helpers import row_of, rows, table


def test_rows_stand_at_multiples_of_every_also_after_a_flush():
    tracker = JaxLogTracker(every=4)
    for step in range(1, 11):
        tracker.log({"x": jnp.float32(step)})
        if step == 6:
            tracker.flush()
            tracker.flush()
            assert list(table(tracker.dir)) == [4, 6]
            assert tracker.latest["x"] == 5.5
    assert tracker.step == 10
    assert rows(tracker) == {4: {"x": 2.5}, 6: {"x": 5.5}, 8: {"x": 7.5}, 10: {"x": 9.5}}
    assert (read_run(tracker.dir).series("time/steps_per_sec")[1] > 0).sum() == 4


def test_micro_batches_join_the_step_in_progress():
    tracker = JaxLogTracker(every=2)
    for step in range(2):
        for x in (1.0, 3.0):
            tracker.log({"x": Log(jnp.float32(x + 10 * step), ("mean", "last"))}, advance=False)
        tracker.log({})
    assert rows(tracker) == {2: {"x/mean": 7, "x/last": 12}}


def test_a_flush_in_mid_step_loses_nothing():
    tracker = JaxLogTracker(every=1)
    tracker.log({"x": 1.0})
    tracker.log({"x": 2.0}, advance=False)
    tracker.flush()
    assert table(tracker.dir) == {1: {"x": 1}, 2: {"x": 2}}
    tracker.log({"x": 4.0})
    assert rows(tracker) == {1: {"x": 1}, 2: {"x": 3}}


def test_a_flush_in_mid_step_counts_each_value_once_in_labelled_rows():
    tracker = JaxLogTracker(every=1)
    tracker.log({"n": Log(1, "sum")}, step=100)
    tracker.log({"n": Log(10, "sum")}, advance=False)
    tracker.flush()
    tracker.log({"n": Log(100, "sum")}, step=200)
    assert {step: row["n"] for step, row in rows(tracker).items()} == {100: 11, 200: 100}


def test_the_first_rate_covers_the_step_before_the_first_call():
    tracker = JaxLogTracker(every=1)
    time.sleep(0.05)
    tracker.log({"n": Log(1, "rate")})
    tracker.close()
    assert tracker.latest["n"] <= 1 / 0.05


def test_training_can_go_on_after_an_interrupted_close(monkeypatch):
    tracker = JaxLogTracker()
    tracker.log({"x": 1.0})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Worker, "mark", lambda _: signal.default_int_handler(signal.SIGINT, None))
        tracker.close()
    tracker.log({"x": 2.0})
    assert rows(tracker) == {1: {"x": 1}, 2: {"x": 2}}


def test_a_transfer_guard_does_not_stop_logging():
    x = jnp.float32(2)
    with jax.transfer_guard("disallow"):
        assert row_of({"x": Log(x)}) == {"x": 2}


def test_a_call_that_close_overtakes_is_an_error_and_does_not_hang():
    tracker = JaxLogTracker(every=1, on_nonfinite="raise")

    def closed_meanwhile(x):
        other = threading.Thread(target=tracker.close)
        other.start()
        other.join()
        return Log(x)

    with pytest.raises(JaxLogError, match=r"Another thread called close\(\)"):
        tracker.jit(closed_meanwhile)(1.0)


def test_changing_structures_shapes_and_types_lose_nothing():
    options = ("mean", "last", "max")
    values = [jnp.array([1.0, 2, 3]), jnp.array([4, 5]), 6, np.array([7.0, 8]), jnp.bfloat16(9), np.array(10)]
    trees = [{"x": Log(x, options), "late": Log(None if i < 3 else i, "sum")} for i, x in enumerate(values)]
    assert row_of(*trees) == {"x/mean": 5.5, "x/last": 10, "x/max": 10, "late": 12}


def test_alternating_trees_with_shared_keys():
    a, b = (
        {"both": Log(jnp.float32(i), ("mean", "last")), name: Log(jnp.float32(i))}
        for i, name in enumerate("ab")
    )
    assert row_of(*[a, b] * 600, a) == {"both/mean": 600 / 1201, "both/last": 0, "a": 0, "b": 1}


def test_a_row_that_grows_beyond_its_tape():
    sizes = [1, 1, 300, 1, 300]
    row = row_of(*({"x": Log(jnp.ones(size), "sum", split=0)} for size in sizes))
    assert (row["x/0"], row["x/299"], len(row)) == (5, 2, 300)


def test_a_numpy_array_may_be_changed_after_the_call():
    x, mask = np.ones(3), np.ones(3, bool)
    with JaxLogTracker() as tracker:
        tracker.log({"host": Log(x, split=0), "device": Log(jnp.arange(3.0), weight=mask)})
        x[:], mask[1:] = 9, False
    assert rows(tracker) == {1: {"host/0": 1, "host/1": 1, "host/2": 1, "device": 1}}


@pytest.mark.parametrize("make", [int, jnp.int32, np.int64, np.asarray])
def test_step_changes_only_the_number_shown(make):
    tracker = JaxLogTracker(every=2)
    for step in range(1, 4):
        tracker.log({"x": jnp.float32(step)}, step=make(100 * step))
    tracker.write({"note": 1})
    with tracker.phase("eval"):
        tracker.log({"y": 2})
    tracker.write({"earlier": 3}, step=make(150))
    assert tracker.step == 3
    assert rows(tracker) == {
        150: {"earlier": 3, "time/count": 3},
        200: {"x": 1.5, "time/count": 2},
        300: {"x": 3, "note": 1, "eval/y": 2, "time/count": 3},
    }


def test_windows_that_a_flush_or_a_close_gives_one_label_share_their_row():
    tracker = JaxLogTracker(every=4)
    for count in range(1, 10):
        tracker.log({"n": Log(count, ("sum", "total"))}, step=(count + 1) // 3 if count < 7 else 3)
        if count == 2:
            tracker.flush()
    assert rows(tracker) == {
        1: {"n/sum": 10, "n/total": 10, "time/count": 4},
        3: {"n/sum": 35, "n/total": 45, "time/count": 9},
    }


@pytest.mark.parametrize("labels", [[5, 5], [5, 3]])
@pytest.mark.parametrize("segments", [[[0, 1]], [[0], [1]]], ids=["one tracker", "resumed"])
def test_a_label_that_does_not_grow_gets_a_warning(labels, segments):
    def train():
        for segment in segments:
            with JaxLogTracker(dir="run", every=1, resume=True) as tracker:
                for at in segment:
                    tracker.log({"x": at}, step=labels[at])

    with pytest.warns(JaxLogWarning, match=f"on the label 5, and the next on {labels[1]}"):
        train()


@pytest.mark.parametrize("written_after", [1, 2, 6])
def test_a_write_and_a_window_that_replace_each_other_get_a_warning(written_after):
    def train(key, step, value=2.0):
        with JaxLogTracker(every=2, derive={"clock": lambda row: time.time()}) as tracker:
            for count in range(1, 7):
                tracker.log({"loss": 1.0})
                if count == written_after:
                    tracker.write({key: value}, step=step)

    train("loss", 0)
    train("other", 2)
    train("loss", written_after + written_after % 2, value=1.0)
    with pytest.warns(JaxLogWarning, match="At step 2, both a window and tracker.write have 'loss', and"):
        train("loss", 2)


def test_a_write_may_repeat_the_step_key_and_the_epoch():
    with JaxLogTracker(every=3, step_key="tokens") as tracker:
        for tokens in (10, 20, 30):
            tracker.log({"tokens": tokens, "epoch": jnp.float32(0.1)})
        tracker.write({"tokens": 30, "epoch": 0.1, "score": 1})
    assert rows(tracker) == {30: {"tokens": 30, "epoch": 0.1, "score": 1, "time/count": 3}}


def test_labels_are_exact_up_to_2_to_the_53():
    with JaxLogTracker(every=1) as tracker, jax.enable_x64(True):
        tracker.log({"x": 1}, step=2**53 - 3)
        tracker.log({"x": 2}, step=jnp.int64(2**53 - 1))
    assert list(rows(tracker)) == [2**53 - 3, 2**53 - 1]


class State(eqx.Module):
    step: object
    loss: Log


@pytest.mark.parametrize(("wrap", "logged"), [(lambda x: x, {}), (Log, {"step_": 15})])
def test_step_key(wrap, logged):
    with JaxLogTracker(every=2, step_key="step") as tracker:
        for step in (10, 20):
            tracker.log(State(wrap(jnp.int32(step)), Log(1.0)))
    assert rows(tracker) == {20: {"loss": 1, "time/count": 2, **logged}}


def test_a_step_key_that_never_comes_gets_a_warning():
    with pytest.warns(JaxLogWarning, match="step_key='env_step' is not among"):
        assert row_of({"env_steps": 5}, step_key="env_step") == {"env_steps": 5}


def test_write_is_outside_the_window():
    tracker = JaxLogTracker(every=2)
    tracker.write({"parameters": 2**40 + 1})
    tracker.log({"x": 1.0})
    tracker.write({"a": [jnp.int32(2**31 - 1)], "b": Log(jnp.arange(3.0), "max"), "note": Text("hello")})
    tracker.log({"x": 3.0})
    assert rows(tracker) == {0: {"parameters": 2**40 + 1}, 1: {"a/0": 2**31 - 1, "b": 2}, 2: {"x": 2}}
    assert tracker.latest["note"] == Text("hello")


def test_a_phase_makes_one_row_and_does_not_advance():
    tracker = JaxLogTracker(every=2)
    tracker.log({"loss": jnp.float32(1)})
    with tracker.phase("eval") as phase:
        for _ in range(600):
            tracker.log({"loss": jnp.float32(4)})
        tracker.log({"loss": Log(jnp.zeros(200)), "n": Log(1, "sum")})
        with pytest.raises(RuntimeError, match="only after"):
            _ = phase.result
        other = threading.Thread(target=tracker.log, args=[{"loss": jnp.float32(3)}])
        other.start()
        other.join()
    assert phase.result == {"loss": 3, "n": 1}
    assert type(phase.result["n"]) is float
    assert rows(tracker) == {2: {"loss": 2, "eval/loss": 3, "eval/n": 1}}


def test_a_phase_that_raises_writes_nothing_and_phases_nest():
    tracker = JaxLogTracker()

    def evaluate():
        with tracker.phase("bad"):
            tracker.log({"x": 1})
            raise KeyError

    with pytest.raises(KeyError):
        evaluate()
    with tracker.phase("eval"), tracker.phase("test"):
        tracker.log({"x": 2})
    tracker.log({"x": 3})
    assert rows(tracker) == {0: {"eval/test/x": 2}, 1: {"x": 3}}


def test_none_counts_steps_and_creates_nothing(tmp_path):
    with JaxLogTracker("none", start_step=5) as tracker:
        tracker.log(object())
        tracker.write({"x": 1})
        with tracker.phase("eval") as phase:
            tracker.log({"x": jnp.float32(2)})
    assert (tracker.step, phase.result) == (6, {"x": 2})
    assert not list(tmp_path.iterdir())


TREE = {"loss": Log(1.0, ("mean", "max")), "act": Log(np.ones(2), split=0), "debug": {"text": Log("oops")}}


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"exclude": "debug/*"}, {"loss/mean", "loss/max", "act/0", "act/1"}),
        ({"exclude": ["debug*", "loss", "act/0"]}, {"act/1"}),
        ({"include": ["*/max", "act/1"]}, {"loss/max", "act/1"}),
        ({"include": "loss", "exclude": "*/max"}, {"loss/mean"}),
    ],
)
def test_what_is_left_out_raises_nothing(options, keys):
    assert set(row_of(TREE, **options)) == keys


def test_what_is_left_out_is_not_touched():
    deleted = jnp.ones(3)
    deleted.delete()
    tree = {"gone": Log(deleted), "split": Log(deleted, split=0), "x": Log(1.0)}
    assert row_of(tree, include="x") == row_of(tree, exclude=["gone", "split/*"]) == {"x": 1}


def test_patterns_see_a_phases_prefix_and_may_drop_the_step_rate():
    with JaxLogTracker(exclude=["eval/b", "time/*"]) as tracker:
        tracker.log({"a": 1, "b": 2})
        with tracker.phase("eval"):
            tracker.log({"a": 3, "b": 4})
    assert tracker.latest == {"a": 1, "b": 2, "eval/a": 3}


def test_bare_scalars_beside_a_log_get_one_warning():
    tree = {"loss": Log(1.0), "lr": 0.1, "weights": jnp.ones(3), "key": jax.random.key(0)}
    with pytest.warns(JaxLogWarning, match="Not logged: 'lr'\\.") as caught:
        assert row_of(tree, {**tree, "more": Log(2.0)}) == {"loss": 1, "more": 2}
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["helpers.py"]
    assert row_of(tree, exclude="lr") == {"loss": 1}


@pytest.mark.guarantee
def test_calls_from_several_threads():
    tracker = JaxLogTracker(every=7)
    tree = {"n": Log(jnp.int32(1), "sum")}

    def work():
        for i in range(300):
            tracker.log(tree)
            if i % 50 == 0:
                tracker.flush()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    found = rows(tracker)
    assert [row["n"] for row in found.values()] == np.diff([0, *found]).tolist()
    assert max(found) == 1200
