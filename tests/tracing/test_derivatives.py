"""`record_grad`, and `record` in custom derivative rules."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxlog_tracking import JaxLogError, JaxLogWarning, collect, record, record_grad, scope
from tests.tracing.helpers import is_on, totals, values
from tests.tracing.nestings import TRANSFORMS

ONE = jnp.float32(1)
XS = jnp.array([-1.0, 2.0, 3.0])


def square(x):
    return record_grad("g", x, "sum") ** 2


def three_times(f):
    return lambda x: lax.scan(lambda total, _: (total + f(x), None), 0.0, length=3)[0]


def if_positive(f):
    return lambda x: lax.cond(x > 0, f, jnp.zeros_like, x)


def summed_over_lanes(f):
    return lambda xs: jax.vmap(f)(xs).sum()


def test_weight_and_split_apply_to_the_gradient():
    def loss(x):
        return (record_grad("g", x, weight=x > 1, split=-1) ** 2).sum()

    found = totals(jax.grad(summed_over_lanes(loss)), jnp.array([[1.0, 2.0], [3.0, 4.0]]))
    assert found == {"g/0": (6, 1), "g/1": (6, 2)}


def test_a_model_gives_a_gradient_key_per_array_of_floats():
    def loss(model):
        return record_grad("g", model, "sum")(jnp.ones(2))

    model = eqx.nn.MLP(2, "scalar", 2, 0, key=jax.random.key(0))
    assert values(eqx.filter_grad(loss), model) == {"g/layers/0/weight": 2, "g/layers/0/bias": 1}


def test_without_a_backward_pass_there_is_no_key():
    assert totals(square, ONE) == {}
    assert collect(lambda x: jax.jvp(square, (x,), (x,)))(ONE) == ((1, 2), {})


def test_a_gradient_outside_the_collector_is_an_error():
    with pytest.raises(JaxLogError, match=r"collect\(jax.grad\(f\)\)"):
        jax.grad(collect(three_times(square)), has_aux=True)(ONE)


def test_a_further_gradient_may_be_outside_the_collector():
    second, logs = jax.grad(collect(jax.grad(square)), has_aux=True)(ONE)
    assert (second, logs["g"].data) == (2, 2)


def test_each_backward_pass_records():
    assert totals(jax.grad(jax.grad(square)), jnp.float32(3)) == {"g": (6 + 2, 2)}


def test_an_integer_has_no_gradient():
    with pytest.raises(JaxLogError, match="has no gradient"):
        collect(lambda: record_grad("g", jnp.arange(2)))()


def test_a_parameter_under_vmap_records_its_total_gradient_and_stays_unmapped():
    def loss(w):
        ys, _ = jax.vmap(lambda x: ((v := record_grad("g", w, "max")) * x, v), out_axes=(0, None))(XS)
        return ys.sum()

    assert totals(jax.grad(loss), ONE) == {"g": (4, 1)}
    assert totals(jax.vmap(jax.grad(lambda w, x: record_grad("g", w, "max") * x), (None, 0)), ONE, XS) == {
        "g": (3, 3)
    }


def test_jacfwd_runs_the_function_once_per_column():
    def fn(x):
        return record("x", x, "sum") ** 2

    assert totals(jax.jacfwd(fn), XS) == {"x": (12, 9)}
    assert totals(jax.jacrev(fn), XS) == {"x": (4, 3)}


@pytest.mark.parametrize(
    "fn", [jax.grad(summed_over_lanes(jax.jit(if_positive(square)))), jax.vmap(jax.grad(if_positive(square)))]
)
def test_lanes_that_skip_a_branch_record_no_gradient(fn):
    gradient, logs = jax.jit(collect(fn))(XS)
    assert (gradient.tolist(), logs["g"].data, logs["g"].weight) == ([0, 4, 6], 10, 2)


def test_forward_mode_around_such_a_branch_is_refused_and_a_weight_serves():
    def masked(x):
        return jnp.where(x > 0, record_grad("g", x, "sum", weight=x > 0) ** 2, 0)

    with pytest.raises(TypeError, match="forward-mode"):
        collect(jax.jacfwd(summed_over_lanes(if_positive(square))))(XS)
    assert collect(jax.jacfwd(summed_over_lanes(masked)))(XS)[0].tolist() == [0, 4, 6]
    assert totals(jax.grad(summed_over_lanes(masked)), XS) == {"g": (10, 2)}


def test_finished_lanes_of_an_equinox_loop():
    def loss(kind):
        return lambda xs: jax.vmap(lambda x: TRANSFORMS[kind].traced(square, x))(xs).sum()

    xs = jnp.array([[-1.0], [1.0]])  # one trip, and three
    assert totals(jax.grad(loss("checkpointed")), xs) == {"g": (-2 + 2 + 4 + 8, 4)}
    with pytest.warns(JaxLogWarning, match="kind='checkpointed'"):
        jax.eval_shape(collect(jax.grad(loss("bounded"))), xs)


def with_rule(*, in_function=False, in_forward=False, in_backward=False):
    """Doubles, with a derivative of 5."""

    def double(x, is_recorded):
        return 2 * (record("x", x, "sum") if is_recorded else x)

    f = jax.custom_vjp(lambda x: double(x, in_function))
    f.defvjp(
        lambda x: (double(x, in_forward), None),
        lambda _, g: (5 * (record("g", g, "sum") if in_backward else g),),
    )
    return f


def test_records_in_the_rules_count_with_their_scope():
    def fn(x):
        with scope("a"):
            return with_rule(in_forward=True, in_backward=True)(x)

    def loss(xs):
        with scope("b"):
            return lax.map(jax.jit(fn), xs).sum()

    assert totals(jax.grad(loss), XS) == {"b/a/x": (4, 3), "b/a/g": (3, 3)}


@pytest.mark.parametrize("name", ["jit", "scan", "checkpoint", "cond", "checkpointed", "shard_map"])
def test_scopes_reach_the_backward_pass_once(name):
    def inner(x):
        with scope("inner"):
            return square(record("x", x))

    def fn(x):
        with scope("outer"):
            y, pullback = jax.vjp(lambda x: TRANSFORMS[name].traced(inner, x), x)
        return pullback(y)

    def loss(x):
        with scope("outer"):
            return TRANSFORMS[name].traced(inner, x).sum()

    for differentiated in (jax.grad(loss), fn):
        assert sorted(jax.eval_shape(collect(differentiated), jnp.ones(4))[1]) == [
            "outer/inner/g",
            "outer/inner/x",
        ]


def test_a_record_in_the_function_alone():
    f = with_rule(in_function=True)
    assert totals(jax.grad(f), ONE) == {}
    assert totals(jax.grad(three_times(f)), ONE) == {"x": (3, 3)}
    gradient, logs = jax.grad(collect(f), has_aux=True)(ONE)
    assert (gradient, logs["x"].data) == (5, 1)


def test_a_record_in_the_rule_alone_under_a_scan():
    # Whether JAX moves the marker out of the loop depends on its version. If it does, the user must be told.
    with warnings.catch_warnings(record=True, action="always", category=JaxLogWarning) as caught:
        found = totals(jax.grad(three_times(with_rule(in_forward=True))), ONE)
    warned = ["counts once for a whole scan" in str(warning.message) for warning in caught]
    assert (found, warned) in [({"x": (1, 1)}, [True]), ({"x": (3, 3)}, [])]
    assert totals(jax.grad(three_times(with_rule(in_function=True, in_forward=True))), ONE) == {"x": (3, 3)}


def test_a_record_in_the_rule_alone_under_a_batched_predicate():
    def count(**where):
        return totals(jax.grad(summed_over_lanes(if_positive(with_rule(**where)))), XS)["x"][1]

    assert count(in_forward=True) == 3
    assert count(in_function=True, in_forward=True) == 2


def test_a_backward_rule_that_recomputes_the_function_counts_nothing_again():
    def plain(x):
        return jnp.sin(record("x", x, "sum"))

    f = jax.custom_vjp(plain)
    f.defvjp(lambda x: (plain(x), x), lambda x, g: jax.vjp(plain, x)[1](g))
    assert totals(jax.grad(f), ONE) == {"x": (1, 1)}


def test_a_scope_tells_a_backward_rules_call_from_a_recomputation():
    def rounded(x):
        return jnp.round(record("raw", x, "sum"))

    def gradient(on_cotangent):
        f = jax.custom_vjp(rounded)
        f.defvjp(lambda x: (f(x), None), lambda _, cotangent: (on_cotangent(cotangent),))
        return jax.grad(lambda x: 3 * f(x))

    assert values(gradient(rounded), ONE) == {"raw": 1}
    assert values(gradient(scope("backward")(rounded)), ONE) == {"raw": 1, "backward/raw": 3}


def test_custom_derivatives_keep_integer_and_key_operands_and_second_order():
    @jax.custom_jvp
    def f(x, n, key):
        return record("x", x, "sum") ** 2, n + 1, key

    @f.defjvp
    def _(primals, tangents):
        no_tangent = np.zeros((), jax.dtypes.float0)
        return f(*primals), (primals[0] ** 3 * tangents[0], no_tangent, no_tangent)

    @jax.custom_vjp
    def g(x, n, key):
        return f(x, n, key)

    g.defvjp(lambda x, n, key: (g(x, n, key), x), lambda x, cts: (x**3 * cts[0], None, None))
    for fn in (f, g):
        loss = three_times(lambda x, fn=fn: fn(x, 1, jax.random.key(0))[0])
        second, logs = jax.jit(collect(jax.grad(jax.grad(loss))))(jnp.float32(2))
        assert (second, logs["x"].data, logs["x"].weight) == (36, 6, 3)


def test_a_tangent_cannot_be_recorded_in_reverse_mode():
    f = jax.custom_jvp(jnp.sin)
    f.defjvp(lambda primals, tangents: (f(*primals), record("tangent", tangents[0])))
    assert values(lambda x: jax.jvp(f, (x,), (2 * x,)), ONE) == {"tangent": 2}
    with pytest.raises(JaxLogError, match="records a tangent"):
        collect(jax.grad(f))(ONE)


def test_checkpoint_still_recomputes():
    def layer(x):
        return jnp.sin(record_grad("g", record("x", jnp.sin(x))))

    def text(fn):
        return str(jax.make_jaxpr(fn)(ONE))

    loss = jax.grad(jax.checkpoint(layer))
    keeps_apart = "optimization_barrier" if is_on("jax_remat3") else "differentiated=True"
    assert text(collect(loss)).count(keeps_apart) == text(loss).count(keeps_apart) == 1
    assert text(collect(loss)).count("= sin ") == text(loss).count("= sin ")
