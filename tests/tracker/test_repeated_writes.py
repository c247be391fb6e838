"""A compiled write with `step=` makes a row each time that a loop runs it, and rows never merge in silence."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxlog_tracking import JaxLogTracker, JaxLogWarning, Log, read_run
from jaxlog_tracking.tracker import repeated_writes
from tests.tracing.nestings import on_three_shards
from tests.tracker.helpers import table


def while_loop(body, count):
    lax.while_loop(lambda i: i < count, lambda i: (body(i), i + 1)[1], 0)


def scan(body, count):
    lax.scan(lambda _, i: (body(i), None), None, jnp.arange(count))


def nested(body, count):
    lax.fori_loop(0, count // 2, lambda i, _: while_loop(lambda j: body(2 * i + j), 2), None)


def differentiated(body, count):
    @jax.checkpoint
    def loss(x):
        return lax.scan(lambda x, i: (jnp.sin(x), body(i)), x, jnp.arange(count))[0]

    jax.grad(loss)(1.0)


def run_twice(way, tracker, step):
    """`step(0)`, then `step(1)`."""
    if way == "tracker.scan":
        tracker.scan(lambda _, n: (None, step(n)), None, jnp.arange(2))
    else:
        compiled = (jax.jit if way == "jax.jit" else tracker.jit)(step)
        compiled(0), compiled(1)


def series(folder, key):
    return dict(zip(*(array.tolist() for array in read_run(folder).series(key)), strict=True))


@pytest.mark.parametrize(
    ("way", "loop"),
    [
        ("jax.jit", nested),
        ("tracker.jit", while_loop),
        ("tracker.jit", differentiated),
        ("tracker.scan", scan),
        ("tracker.scan", nested),
    ],
)
def test_each_run_with_its_own_step_is_a_row(way, loop):
    def step(n):
        def write(i):
            tracker.write({"x": i / 2, "top": Log(i + jnp.arange(3), "max")}, step=100 + 10 * n + i)

        loop(lambda i: lax.cond(i != 1, write, lambda i: None, i), 4)

    with JaxLogTracker() as tracker:
        run_twice(way, tracker, step)
    counts = [0, 0] if way == "jax.jit" else [1, 2]
    assert {at: row for at, row in table(tracker.dir).items() if row} == {
        100 + 10 * n + i: {"x": i / 2, "top": i + 2, "time/count": counts[n]}
        for n in (0, 1)
        for i in (0, 2, 3)
    }


@pytest.mark.parametrize("way", ["around the loop", "in the loop", "around tracker.scan"])
@pytest.mark.slow(every_jax=True)
def test_replicas_get_the_rows_of_their_own_iterations(way):
    def write(count, i):
        lax.cond(i < count, lambda: tracker.write({"x": 10 * count + i}, step=100 * count + i), lambda: None)

    def own_loop(count):
        while_loop(lambda i: write(count, i), count)

    counts = jnp.array([1, 3])
    with JaxLogTracker(replicas=2) as tracker:
        if way == "around the loop":
            tracker.jit(jax.vmap(own_loop))(counts)
        elif way == "in the loop":
            tracker.jit(lambda counts: scan(lambda i: jax.vmap(write, (0, None))(counts, i), 3))(counts)
        else:
            jax.vmap(lambda count: tracker.scan(lambda c, _: (c, own_loop(c)), count, length=1))(counts)
    assert series(tracker.dir / "replica_0", "x") == {100: 10}
    assert series(tracker.dir / "replica_1", "x") == {300: 30, 301: 31, 302: 32}


@pytest.mark.slow(every_jax=True)
def test_runs_with_the_same_step_are_reduced_together():
    def step(counts):
        jax.vmap(lambda n: while_loop(lambda i: tracker.write({"x": Log(i, "sum")}, step=10 + i // 2), n))(
            counts
        )

    with JaxLogTracker() as tracker:
        tracker.jit(step)(jnp.array([2, 4]))
    assert series(tracker.dir, "x") == {10: 2, 11: 5}


@pytest.mark.parametrize(
    ("way", "around", "label", "message"),
    [
        ("jax.jit", while_loop, lambda i: None, "wrote 'x' more than once at step 0"),
        ("tracker.jit", scan, lambda i: 10 + i, "wrote 'x' more than once at step 1[012]"),
        (
            "tracker.jit",
            lambda body, n: scan(lambda i: jax.vmap(body)(i + jnp.arange(2)), 1),
            lambda i: 10 + i,
            "'x' .* share one row",
        ),
        (
            "tracker.jit",
            lambda body, n: on_three_shards(lambda _: scan(body, n))(jnp.zeros(3)),
            lambda i: 10 + i,
            "'x' .* share one row",
        ),
    ],
)
def test_rows_that_replace_or_average_each_other_give_a_warning(way, around, label, message):
    def run():
        with tracker:
            run_twice(
                way, tracker, lambda n: around(lambda i: tracker.write({"x": Log(i)}, step=label(i)), 3)
            )

    tracker = JaxLogTracker()
    with pytest.warns(JaxLogWarning) as told:
        run()
    assert re.search(message, str(told[0].message))


def test_only_a_write_with_a_step_in_a_loop_has_a_callback():
    def has_callback(step):
        return "callback" in tracker.jit(step).lower(1).as_text()

    with JaxLogTracker() as tracker:
        assert not has_callback(
            lambda n: lax.cond(n > 0, lambda: tracker.write({"x": n}, step=n), lambda: None)
        )
        assert not has_callback(lambda n: while_loop(lambda i: tracker.write({"x": Log(i)}), n))
        assert has_callback(lambda n: while_loop(lambda i: tracker.write({"x": i}, step=i), n))


def test_scan_takes_a_float_as_its_length_as_lax_scan_does():
    with JaxLogTracker() as tracker:
        tracker.scan(lambda x, _: (x, Log(x)), 0.0, length=1e1)
    assert tracker.step == 10


def test_runs_that_no_step_claims_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(repeated_writes, "_MOST_UNCLAIMED_RUNS", 2)
    kept = repeated_writes.KeptRuns()
    for _ in range(9):
        kept.keep(None, [0], 1, 0, False)
    assert list(kept.take(8, 9)) == [8, 9]
    assert list(kept.take(1, 7)) == [6, 7]
