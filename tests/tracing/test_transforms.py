"""Each cell of the table in docs/reference/record.md, and random nestings, against a plain Python loop."""

import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxlog_tracking import JaxLogError, collect, record
from jaxlog_tracking.tracing.hooks import stable_scans
from tests.tracing.helpers import is_on
from tests.tracing.nestings import (
    REVERSE,
    SHIFTS,
    TRANSFORMS,
    Reference,
    X,
    body,
    body_with_gradient,
    nest,
    on_three_shards,
    random_nesting,
)

MANUAL = (Path(__file__).parents[2] / "docs/reference/record.md").read_text(encoding="utf-8")
TABLE = {
    name: [cell.strip() for cell in cells.split("|")]
    for name, cells in re.findall(r"^\| `([\w.]+)` \|(.*\|.*\|.*)\|$", MANUAL, re.MULTILINE)
}


def cells(column):
    return [(name, row[column]) for name, row in TABLE.items() if row[column] != "n/a"]


def assert_equals_the_loop(names):
    reference = Reference()
    expected = nest(names, reference, "looped")(X)
    result, logs = jax.jit(collect(nest(names, body)))(X)
    np.testing.assert_allclose(result, expected, atol=1e-5)
    reference.assert_matches(logs, str(names))


def test_the_table_has_every_transform():
    assert list(TABLE) == list(TRANSFORMS)


@pytest.mark.parametrize(("name", "cell"), cells(0))
def test_record_in_a_transform(name, cell):
    assert cell.startswith("yes")
    assert_equals_the_loop([name])


@pytest.mark.parametrize(("name", "cell"), cells(1))
def test_record_grad_in_a_transform(name, cell):
    assert cell.startswith("yes")
    calls = []

    def looped(x):
        calls.append(None)
        return jnp.sin(x + nudges[len(calls) - 1] + 0.4)

    def loop_loss(given):
        nudges[:] = given
        return nest([name], looped, "looped")(jnp.asarray(X)).sum()

    # The gradient of a zero that is added to a value is the gradient that flows back through the value.
    nudges = []
    expected = jax.grad(loop_loss)([0.0] * 3)

    def loss(x):
        return nest([] if name in REVERSE else [name], body_with_gradient)(x).sum()

    grad = eqx.filter_grad if name == "eqx.filter_grad" else jax.grad
    (gradient, logs), plain = jax.jit(lambda x: (collect(grad(loss))(x), stable_scans()(grad(loss))(x)))(X)
    np.testing.assert_allclose(gradient, plain, atol=1e-6)
    np.testing.assert_allclose(logs["dx"].data, sum(expected), atol=1e-5)
    assert logs["dx"].weight == 4 * len(calls)


def once(transform):
    return lambda f: transform(f)(X)[1], [X]


def per_row(transform):
    return lambda f: transform(f)(X + SHIFTS)[1], X + SHIFTS


def with_aux(grad):
    return once(lambda f: grad(lambda x: ((out := f(x))[0].sum(), out[1]), has_aux=True))


def carried(loop):
    """The logs of the second of two iterations."""
    return lambda f: loop(lambda state: f(state[0]), (jnp.asarray(X), f(-X)[1]))[1], [np.sin(X + 0.4)]


def counted(while_loop):
    def loop(step, state):
        return while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, step(s[1])), (0, state))[1]

    return carried(loop)


def with_custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return lambda x: jax.jvp(g, (x,), (x,))[0]


def with_custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, cotangents: (cotangents[0],))
    return lambda x: jax.vjp(g, x)[0]


# For each: how to get the logs out of a collected function, and the inputs that it was called with.
AROUND = {
    "jit": once(jax.jit),
    "eqx.filter_jit": once(eqx.filter_jit),
    "grad": with_aux(jax.grad),
    "eqx.filter_grad": with_aux(eqx.filter_grad),
    "jvp": once(lambda f: lambda x: jax.jvp(f, (x,), (x,))[0]),
    "vmap": per_row(jax.vmap),
    "eqx.filter_vmap": per_row(eqx.filter_vmap),
    "scan": per_row(lambda f: lambda rows: lax.scan(lambda _, row: f(row), X, rows)),
    "fori_loop": carried(lambda step, state: lax.fori_loop(0, 2, lambda _, state: step(state), state)),
    "while_loop": counted(lax.while_loop),
    "cond": once(lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: f(-x), x)),
    "switch": once(lambda f: lambda x: lax.switch(1, [lambda x: f(-x), f], x)),
    "checkpoint": once(jax.checkpoint),
    "eqx.filter_checkpoint": once(eqx.filter_checkpoint),
    "custom_jvp": once(with_custom_jvp),
    "custom_vjp": once(with_custom_vjp),
    "shard_map": per_row(on_three_shards),
    "checkpointed": counted(lambda *args: eqx.internal.while_loop(*args, max_steps=2, kind="checkpointed")),
    "bounded": counted(lambda *args: eqx.internal.while_loop(*args, max_steps=2, kind="bounded", base=2)),
}


@pytest.mark.parametrize(("name", "cell"), cells(2))
def test_collect_in_a_transform(name, cell):
    assert cell.startswith("yes")
    logs_of, inputs = AROUND[name]
    reference = Reference()
    for x in inputs:
        reference(x)

    def merged():
        # Recording logs merges them over any axes that the transform gave them.
        for key, log in logs_of(collect(body)).items():
            record(key, log)

    reference.assert_matches(jax.jit(collect(merged))()[1])


@pytest.mark.parametrize(
    "names",
    [
        "vmap cond",
        "vmap switch",
        "vmap while_loop",
        "grad vmap cond jit",
        "grad scan",
        "grad scan cond",
        "grad checkpoint scan",
        "grad vmap scan custom_vjp",
        "grad scan custom_jvp",
        "grad shard_map checkpoint",
        "grad vmap checkpointed",
        "vmap bounded",
    ],
)
def test_nestings_in_which_jax_loses_count_of_effects(names):
    assert_equals_the_loop(names.split())


@pytest.mark.parametrize("seed", range(6))
def test_random_nestings(seed):
    assert_equals_the_loop(random_nesting(seed, depth=3))


@pytest.mark.parametrize(
    "name", ["scan", "checkpoint", "custom_jvp", "custom_vjp", "shard_map", "checkpointed"]
)
def test_a_gradient_around_collect_is_unchanged_and_so_are_the_logs(name):
    if name == "checkpointed" and is_on("jax_custom_jvp3"):
        pytest.skip(
            "With this flag, Equinox cannot differentiate a jaxpr of its loop, even one from jax.jit."
        )

    def loss(x):
        return nest([name], body)(x).sum()

    (gradient, logs), plain = jax.jit(
        lambda x: (jax.grad(collect(loss), has_aux=True)(x), stable_scans()(jax.grad(loss))(x))
    )(X)
    np.testing.assert_allclose(gradient, plain, atol=1e-6)
    reference = Reference()
    nest([name], reference, "looped")(X)
    reference.assert_matches(logs)


def test_a_vmap_around_collect_keeps_the_lanes_apart():
    names = ["while_loop", "cond", "checkpointed"]
    _, logs = jax.jit(jax.vmap(collect(nest(names, body))))(X + SHIFTS)
    for lane, x in enumerate(X + SHIFTS):
        reference = Reference()
        nest(names, reference, "looped")(x)
        reference.assert_matches(jax.tree.map(lambda array, lane=lane: np.asarray(array)[lane], logs))


def test_a_primitive_without_a_rule_is_an_error():
    def solve(b):
        return lax.custom_linear_solve(lambda x: 2 * record("x", x), b, lambda _, b: b / 2)

    with pytest.raises(
        JaxLogError, match=r"record\('x'\) at test_transforms.py:\d+ is inside custom_linear_solve"
    ):
        collect(solve)(X)


def test_custom_root_is_collected_or_refused_but_never_dropped():
    def root(a):
        return lax.custom_root(lambda y: y - a, a, lambda _, y: record("y", y), lambda g, y: y / g(1.0))

    try:
        outcome = collect(root)(jnp.float32(2))[1]["y"].data
    except JaxLogError as error:  # From JAX 0.12 it is a primitive of its own.
        outcome = "cannot be collected" in str(error) and 2
    assert outcome == 2


def test_jax_s_own_checks_pass():
    with jax.checking_leaks(), jax.enable_checks(True):
        assert_equals_the_loop(["grad", "vmap", "scan", "cond", "custom_vjp", "checkpoint"])
