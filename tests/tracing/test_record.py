from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxlog_tracking import (
    JaxLogError,
    JaxLogTracker,
    JaxLogWarning,
    Log,
    collect,
    read_run,
    record,
    record_grad,
    register_value,
    scope,
)
from jaxlog_tracking.tracing.hooks import stable_scans
from jaxlog_tracking.tracing.primitives import no_collector
from jaxlog_tracking.tracing.record import collect_marked
from tests.tracing.helpers import compiled_text, totals, values

XS = np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)


def each(fn, xs):
    lax.scan(lambda _, x: (None, fn(x)), None, xs)


def model_with(record, record_grad, scope):
    @jax.jit
    def layer(x):
        return jnp.tanh(record_grad("dx", record("x", x)))

    def model(x):
        for name in "ab":
            with scope(name):
                x = layer(x)
        return lax.scan(lambda total, row: (total + jax.checkpoint(layer)(row).sum(), None), 0.0, x)[0]

    return model


def unrecorded_model():
    return model_with(lambda name, x: x, lambda name, x: x, jax.named_scope)


@pytest.mark.parametrize("collect_first", [False, True])
@stable_scans()
def test_outside_a_collector_the_program_is_that_of_a_model_without_records(collect_first):
    step = jax.jit(jax.grad(model_with(record, record_grad, scope)))
    if collect_first:
        collect(step)(XS)
    assert step.lower(XS).as_text() == jax.jit(jax.grad(unrecorded_model())).lower(XS).as_text()
    # An effect, even one that compiles to nothing, would make each dispatch slower.
    assert not step.trace(XS).jaxpr.effects
    assert sorted(jax.eval_shape(collect(step), XS)[1]) == ["a/dx", "a/x", "b/dx", "b/x", "dx", "x"]


def test_a_collector_leaves_no_effect_behind():
    assert not jax.make_jaxpr(collect(jax.grad(model_with(record, record_grad, scope))))(XS).effects


@stable_scans()
def test_collecting_nothing_leaves_the_program_as_it_is():
    step = jax.grad(unrecorded_model())
    assert compiled_text(lambda x: collect(step)(x)[0], XS) == compiled_text(step, XS)


@stable_scans()
def test_what_is_not_wanted_costs_nothing_and_raises_nothing():
    def step(x):
        record("text", "no number")
        record("clash", x, "min")
        record("clash", x, "max")
        return jax.grad(model_with(record, record_grad, scope))(x)

    def filtered(x):
        result, entries = collect_marked(step, (x,), {}, wanted=lambda key: False)
        assert entries == []
        return result

    assert compiled_text(filtered, XS) == compiled_text(jax.grad(unrecorded_model()), XS)


def test_a_value_recorded_once_comes_back_raw():
    _, (entry,) = collect_marked(jax.jit(lambda x: record("x", x, "max", split=-1)), (XS,), {})
    assert (entry.key, entry.reduce, entry.split) == ("x", "max", 2)
    np.testing.assert_array_equal(entry.value, XS)


def test_record_returns_the_very_value():
    tree = {"a": 1.0}
    assert record("x", tree) is tree
    assert record_grad("x", tree) is tree
    assert collect(lambda: record("x", tree) is tree)()[0] is True


def test_python_runs_once_and_other_leaves_pass_through():
    calls = []

    def fn(x, mode, *, times, activation):
        calls.append(None)
        return {"y": activation(record("x", x)) * len(range(times)), "mode": mode, "f": activation}

    result, logs = collect(fn)(jnp.ones(2), "train", times=3, activation=jnp.negative)
    assert (result["mode"], result["f"], result["y"].tolist()) == ("train", jnp.negative, [-3, -3])
    assert len(calls) == 1
    assert isinstance(logs["x"], Log)


def test_a_collected_function_may_close_over_tracers():
    def outer(w):
        return collect(lambda x: record("y", w * x))(jnp.float32(3))

    gradient, logs = jax.jit(jax.grad(outer, has_aux=True))(2.0)
    assert (gradient, logs["y"].data) == (3, 6)


def test_the_innermost_collector_consumes_a_value():
    def outer(x):
        with scope("outer"):
            _, logs = collect(lambda x: record("inner", x))(x)
        assert list(logs) == ["inner"]
        with no_collector():
            record("muted", x)
        record("own", x)

    assert values(outer, 2.0) == {"own": 2}


@pytest.mark.parametrize("reduce", ["mean", "sum", "min", "max", "std", "rms", "last"])
def test_reducers_with_weight_and_split_through_a_loop_and_a_vmap(reduce):
    weights = np.random.default_rng(1).integers(0, 3, (5, 3, 1)).astype(np.float32)
    xs = np.where(weights == 0, np.nan, XS)

    def fn(xs, weights):
        each(
            lambda pair: jax.vmap(lambda x, w: record("x", x, reduce, weight=w, split=-1))(*pair),
            (xs, weights),
        )

    found = values(fn, xs, weights)
    for index in range(2):
        sample = np.repeat(XS[..., index].ravel(), weights.ravel().astype(int))
        rms = np.sqrt(np.mean(sample**2))
        expected = {"rms": rms, "last": sample.mean()}.get(reduce) or getattr(sample, reduce)()
        assert found[f"x/{index}"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, 0)])
def test_vmap_over_the_value_or_the_weight(in_axes):
    x = np.arange(9, dtype=np.float32).reshape(3, 3) if in_axes[0] is not None else np.arange(3.0)
    w = np.arange(3.0) if in_axes[1] is not None else np.float32(2)
    lanes = [
        [a if axis is None else np.take(a, i, axis) for a, axis in zip((x, w), in_axes, strict=True)]
        for i in range(3)
    ]
    found = totals(jax.vmap(lambda x, w: record("x", x, "sum", weight=w), in_axes), x, w)
    assert found["x"] == (sum((x * w).sum() for x, w in lanes), sum(3 * w for _, w in lanes))


def test_logging_collected_logs_equals_logging_the_raw_values(tmp_path):
    reduce = ("mean", "std", "max", "histogram")
    collected = jax.jit(collect(lambda xs: each(lambda x: record("x", x, reduce, weight=x > 0), xs)))
    with JaxLogTracker(dir="collected") as one, JaxLogTracker(dir="raw") as other:
        for xs in (XS, XS + 1):
            one.log(collected(xs)[1])
            other.log({"x": Log(jnp.asarray(xs), reduce, weight=xs > 0)})
    one, other = read_run("collected"), read_run("raw")
    for key in ("x/mean", "x/std", "x/max"):
        np.testing.assert_allclose(one.series(key)[1], other.series(key)[1], rtol=1e-6)
    ((_, histogram),) = one.histograms("x/histogram")
    assert sum(histogram.counts) == (XS > 0).sum() + (XS > -1).sum()


def test_one_name_recorded_twice_aggregates_across_shapes_and_dtypes():
    def fn():
        record("x", jnp.array([1, 2]))
        record("x", jnp.bfloat16(4.5))
        each(lambda x: record("x", x), jnp.array([True, False]))

    assert totals(fn) == {"x": (pytest.approx(8.5 / 5), 5)}


def test_a_pytree_gives_a_key_per_leaf_and_a_registered_type_one_key():
    class Scaled(NamedTuple):
        data: jax.Array
        scale: float

    register_value(Scaled, lambda x: x.data * x.scale)
    tree = {"a": [1.0, None], "b": Scaled(jnp.ones(2), 4.0), "c": Log(jnp.arange(3), "max"), "flops": 10**12}
    found = values(lambda: record("t", tree))
    assert found == {"t/a/0": 1, "t/b": 4, "t/c": 2, "t/flops": pytest.approx(1e12)}


def test_what_never_runs_has_no_weight():
    def fn(x):
        lax.cond(x > 0, lambda: record("branch", jnp.nan), lambda: 0.0)
        lax.while_loop(lambda x: x > 0, lambda x: record("loop", x), x)
        each(lambda x: record("scan", x), jnp.zeros(0))

    found = totals(fn, jnp.float32(-1))
    assert sorted(found) == ["branch", "loop", "scan"]
    assert all(np.isnan(value) and weight == 0 for value, weight in found.values())


def test_the_test_of_a_while_loop_runs_once_more_than_its_body():
    def count_to(n):
        return lax.while_loop(
            lambda i: record("tested", i, "sum") < n, lambda i: record("run", i, "sum") + 1, 0
        )

    assert totals(jax.vmap(count_to), jnp.array([3, 0])) == {"tested": (6, 5), "run": (3, 3)}


def test_a_long_loop_is_precise_and_takes_no_more_memory_than_a_short_one():
    def loop(steps):
        fn = collect(lambda x: lax.fori_loop(0, steps, lambda _, x: record("x", x), x))
        return jax.jit(fn).lower(jnp.float32(0.1)).compile()

    short, long = loop(10), loop(1_000_000)
    assert long.memory_analysis().temp_size_in_bytes == short.memory_analysis().temp_size_in_bytes
    log = long(jnp.float32(0.1))[1]["x"]
    assert (log.data, log.weight) == (pytest.approx(0.1, rel=1e-6), 1_000_000)


def test_a_branch_on_a_loop_invariant_flag_survives_the_gradient_of_a_scan():
    def loss(w, verbose):
        def step(h, _):
            lax.cond(verbose, lambda: (record("h", h, "sum"), None)[1], lambda: None)
            return h * record("w", w, "sum"), None

        return lax.scan(step, 1.0, length=3)[0]

    assert totals(jax.grad(loss), jnp.float32(2), jnp.array(True)) == {"h": (7, 3), "w": (6, 3)}


def test_a_reversed_scan_and_a_mutable_reference_work_as_before():
    def fn(xs):
        total = jax.new_ref(jnp.float32(0))

        def step(last, x):
            total[...] += record("x", x, "sum")
            return x, last

        return lax.scan(step, 0.0, xs, reverse=True, unroll=2), total[...]

    ((last, ys), total), logs = jax.jit(collect(fn))(jnp.arange(1.0, 4))
    assert (last, ys.tolist(), total, logs["x"].data) == (1, [2, 3, 0], 6, 6)


def test_an_inner_jit_may_donate_a_recorded_array():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    result, logs = collect(lambda x: step(record("x", 2 * x)))(jnp.ones(3))
    assert (result.tolist(), logs["x"].data) == ([3, 3, 3], 2)


def test_collect_works_with_jit_disabled():
    with jax.disable_jit():
        _, logs = collect(jax.jit(lambda xs: each(lambda x: record("x", x, "sum"), xs)))(jnp.arange(3))
    assert logs["x"].data == 3


def test_the_logs_fit_in_a_train_state_that_is_compiled_once():
    class State(eqx.Module):
        x: jax.Array
        logs: dict

    traces = []

    @jax.jit
    def step(state):
        traces.append(None)
        return State(*collect(lambda x: record("x", x) + 1)(state.x))

    state = step(State(jnp.float32(0), {}))
    state = step(step(step(state)))
    assert (state.logs["x"].data, len(traces)) == (3, 2)


def test_one_cached_function_under_several_scopes():
    inner = jax.jit(lambda x: record("x", x))

    def fn(x):
        inner(x)
        with scope("a"), jax.named_scope("profile"):
            inner(x + 1)
            with scope("a"):
                each(inner, (x + 2)[None])
        with scope("b"):
            inner(x + 3)

    assert values(fn, jnp.float32(0)) == {"x": 0, "a/x": 1, "a/a/x": 2, "b/x": 3}


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda: (record("x", 1.0), record("x", 1.0, "max")), "reduce='mean' by .* and with reduce='max'"),
        (lambda: each(lambda x: (record("x", x), record("x", x, "max")), XS), "reduce='mean'"),
        (lambda: (record("x", XS, split=0), record("x", XS, split=1)), "split in 5 by .* split in 3"),
        (lambda: (record("x", XS, split=0), record("x", XS)), "not split"),
        (lambda: (record("x", XS, split=2), record("x/1", 1.0)), "both give the key 'x/1'"),
        (lambda: record("x", XS, split=3), "no such axis"),
        (lambda: jax.vmap(lambda x: record("x", x, split=2))(XS), "no such axis"),
        (lambda: record("x", XS, weight=jnp.ones(2)), r"test_record.py:\d+: The weight of 'x' has shape"),
        (lambda: each(lambda x: record("x", x * 1j), XS), "complex"),
        (lambda: record("x", jax.random.key(0)), "PRNG key"),
        (lambda: record("x", 1.0, "avg"), "Did you mean 'mean'"),
        (lambda: record(jnp.ones(2), "x"), "The name comes first"),
        (lambda: scope(3), "must be a string"),
        (lambda: collect(3), "takes a function"),
    ],
)
def test_mistakes_are_errors_at_trace_time(fn, message):
    with pytest.raises(JaxLogError, match=message):
        jax.eval_shape(lambda: collect(fn)()[1])


def test_a_value_computed_at_trace_time_is_an_error():
    def fn():
        with jax.ensure_compile_time_eval():
            jax.jit(lambda x: record("x", x))(1.0)

    with pytest.raises(JaxLogError, match="ran at trace time"):
        collect(fn)()


def test_a_jaxpr_that_outlives_its_collector_warns():
    kept = []
    collect(lambda: kept.append(jax.make_jaxpr(lambda x: record("x", x))(1.0)))()
    with pytest.warns(JaxLogWarning, match="cannot be collected"):
        jax.core.eval_jaxpr(kept[0].jaxpr, kept[0].consts, 1.0)


def test_a_split_into_too_many_keys_is_refused_at_once():
    with pytest.raises(JaxLogError, match="keys"):
        collect(lambda x: record("x", x, split=0))(jnp.zeros(100_000))
