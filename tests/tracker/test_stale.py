"""A `Log` in the state that only some compiled steps refresh."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxlog_tracking import JaxLogTracker, JaxLogWarning, Log, collect, record

ONE = jnp.float32(1)


def in_a_branch(old, x):
    return lax.cond(x > 0, lambda: Log(x, old.reduce), lambda: old)


def selected(old, x):
    return jax.tree.map(lambda *both: jnp.where(x > 0, *both), Log(x), old)


def collected(x):
    return collect(lambda: record("x", x))()[1]["x"]


def trace(way, *steps, start=None, **options):
    """Nothing is compiled, as the warning comes while a step is traced."""
    state = {"loss": Log(ONE) if start is None else start}
    with JaxLogTracker(**options) as tracker:
        for step in steps:

            def body(state, x, step=step):
                return {"loss": step(state["loss"], x)}, None

            if way == "jit":
                tracker.jit(body).lower(state, ONE)
            else:
                jax.eval_shape(lambda: tracker.scan(body, state, ONE[None]))


STALE = {
    "a branch": [in_a_branch],
    "a branch in a loop": [jax.jit(lambda old, x: lax.fori_loop(0, 2, lambda _, y: in_a_branch(y, x), old))],
    "where": [selected],
    "one of two steps": [lambda old, x: old, lambda old, x: Log(x), lambda old, x: old],
}


@pytest.mark.parametrize("way", ["jit", "scan"])
@pytest.mark.parametrize("name", STALE)
def test_an_old_value_that_counts_again_gets_one_warning(way, name):
    with pytest.warns(JaxLogWarning, match="hand on the old value of 'loss'") as told:
        trace(way, *STALE[name])
    assert len(told) == 1


def test_so_does_a_collected_log():
    with pytest.warns(JaxLogWarning, match="hand on the old value of 'loss'"):
        trace("jit", lambda old, x: lax.cond(x > 0, lambda: collected(x), lambda: old), start=collected(ONE))


@pytest.mark.filterwarnings("error")
def test_values_that_are_right_to_count_get_none():
    trace("jit", lambda old, x: Log(x))
    trace("jit", lambda old, x: old)
    trace("jit", lambda old, x: Log(jnp.where(x < old.data, x, old.data)))
    trace("jit", lambda old, x: Log(old.data + 1), lambda old, x: old)
    trace(
        "jit", lambda old, x: Log(selected(Log(old.data), x).data, weight=x > 0), start=Log(ONE, weight=True)
    )
    trace("jit", in_a_branch, start=Log(ONE, "last"))
    trace("jit", in_a_branch, exclude="loss")
