"""Transforms that can be nested in any order, each beside what it means as a plain Python loop.

Every function here maps a vector of 4 floats to another.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxlog_tracking import record, record_grad

X = np.array([0.3, -0.7, 1.1, 0.45], np.float32)
SHIFTS = np.array([[0.0], [-0.83], [0.57]], np.float32)


def body(x):
    record("x", x, ("mean", "max"), weight=x > -0.5)
    record("calls", 1, "sum")  # depends on nothing, so JAX feels free to move it
    return jnp.sin(x + 0.4)


def body_with_gradient(x):
    return jnp.sin(record_grad("dx", x, "sum") + 0.4)


class Reference:
    """`body` in NumPy."""

    def __init__(self):
        self.seen = defaultdict(list)

    def __call__(self, x):
        self.seen["x"] += list(x[x > -0.5])
        self.seen["calls"].append(1)
        return np.sin(x + 0.4)

    def assert_matches(self, logs, context=""):
        xs, calls = self.seen["x"], len(self.seen["calls"])
        expected = {
            "calls": (calls or np.nan, calls),
            "x/max": (max(xs, default=np.nan), len(xs)),
            "x/mean": (np.mean(xs) if xs else np.nan, len(xs)),
        }
        assert sorted(logs) == sorted(expected), context
        for key, (value, weight) in expected.items():
            assert logs[key].weight == weight, f"{context}: {key} has weight {logs[key].weight}, not {weight}"
            np.testing.assert_allclose(logs[key].data, value, atol=1e-5, err_msg=f"{context}: {key}")


@dataclass(frozen=True)
class Transform:
    traced: Callable  # (f, x)
    looped: Callable = lambda f, x: f(x)
    not_inside: tuple[str, ...] = ()  # transforms under which JAX itself does not support this one


def _value_and_grad(value_and_grad):
    def traced(f, x):
        (_, y), gradient = value_and_grad(lambda x: ((y := f(x)).sum(), y), has_aux=True)(x)
        return y + 0 * gradient

    return traced


def _jvp(f, x):
    y, tangent = jax.jvp(f, (x,), (x,))
    return y + 0 * tangent


def _repeat(f, x, times):
    for _ in range(times):
        x = f(x)
    return x


def _trips(x):
    return 1 + (x[0] > 0) * 2


def _index(x):
    return (x[0] > 0) * 1 + (x[0] > 0.8) * 1


def _custom_jvp(f, x):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (g(*primals), 3 * tangents[0]))
    return g(x)


def _custom_vjp(f, x):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), x), lambda x, cotangent: (cotangent * x,))
    return g(x)


def on_three_shards(f):
    """As `jax.vmap(f)`. Unchecked, so that each shard counts a constant, as the loop does."""
    mesh = jax.make_mesh((3,), ("shards",), (AxisType.Auto,), devices=jax.devices()[:3])
    return jax.shard_map(
        lambda rows: jax.tree.map(lambda y: y[None], f(rows[0])),
        mesh=mesh,
        in_specs=P("shards"),
        out_specs=P("shards"),
        check_vma=False,
    )


def _equinox_loop(kind):
    def traced(f, x):
        def step(state):
            return state[0] + 1, f(state[1])

        trips = _trips(x)
        return eqx.internal.while_loop(lambda s: s[0] < trips, step, (0, x), max_steps=4, kind=kind, base=2)[
            1
        ]

    return traced


def _each_row(f, x):
    return sum(f(row) for row in x + SHIFTS) / len(SHIFTS)


def _as_often_as_needed(f, x):
    return _repeat(f, x, int(_trips(x)))


REVERSE = ("grad", "eqx.filter_grad")
TRANSFORMS = {
    "jit": Transform(lambda f, x: jax.jit(f)(x)),
    "eqx.filter_jit": Transform(lambda f, x: eqx.filter_jit(f)(x)),
    "grad": Transform(_value_and_grad(jax.value_and_grad)),
    "eqx.filter_grad": Transform(_value_and_grad(eqx.filter_value_and_grad)),
    "jvp": Transform(_jvp),
    "vmap": Transform(lambda f, x: jax.vmap(f)(x + SHIFTS).mean(0), _each_row),
    "eqx.filter_vmap": Transform(lambda f, x: eqx.filter_vmap(f)(x + SHIFTS).mean(0), _each_row),
    "scan": Transform(
        lambda f, x: lax.scan(lambda x, shift: (f(x + shift), None), x, SHIFTS[1:])[0],
        lambda f, x: f(f(x + SHIFTS[1]) + SHIFTS[2]),
    ),
    "fori_loop": Transform(lambda f, x: lax.fori_loop(0, 2, lambda _, x: f(x), x), lambda f, x: f(f(x))),
    "while_loop": Transform(
        lambda f, x: lax.while_loop(lambda s: s[0] < _trips(x), lambda s: (s[0] + 1, f(s[1])), (0, x))[1],
        _as_often_as_needed,
        not_inside=REVERSE,
    ),
    "cond": Transform(
        lambda f, x: lax.cond(x[0] > 0, f, jnp.cos, x), lambda f, x: f(x) if x[0] > 0 else np.cos(x)
    ),
    "switch": Transform(
        lambda f, x: lax.switch(_index(x), [jnp.cos, f, lambda x: f(-x)], x),
        lambda f, x: [np.cos, f, lambda x: f(-x)][int(_index(x))](x),
    ),
    "checkpoint": Transform(lambda f, x: jax.checkpoint(f)(x)),
    "eqx.filter_checkpoint": Transform(lambda f, x: eqx.filter_checkpoint(f)(x)),
    "custom_jvp": Transform(_custom_jvp),
    "custom_vjp": Transform(_custom_vjp, not_inside=("jvp",)),
    "shard_map": Transform(
        lambda f, x: on_three_shards(f)(x + SHIFTS).mean(0), _each_row, not_inside=("shard_map",)
    ),
    "checkpointed": Transform(_equinox_loop("checkpointed"), _as_often_as_needed, not_inside=("jvp",)),
    "bounded": Transform(_equinox_loop("bounded"), _as_often_as_needed),
}


def nest(names, innermost, how="traced"):
    """`innermost` under the transforms, of which the first is the outermost."""
    if not names:
        return innermost
    inner, apply = nest(names[1:], innermost, how), getattr(TRANSFORMS[names[0]], how)
    return lambda x: apply(inner, x)


def is_supported(names):
    return not any(set(TRANSFORMS[name].not_inside) & set(names[:depth]) for depth, name in enumerate(names))


def random_nesting(seed, depth):
    rng = np.random.default_rng(seed)
    while not is_supported(names := [str(name) for name in rng.choice(list(TRANSFORMS), depth)]):
        pass
    return names
