"""`probe` in each model library: right values under each transform, and a model that does what it did before."""

import functools
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from integrations.transformers import LENGTH, WIDTH, batch, transformer
from jaxlog_tracking import JaxLogError, JaxLogTracker, JaxLogWarning, collect, probe, read_run, record, scope
from jaxlog_tracking.tracing import hooks
from jaxlog_tracking.watching import twins
from tests.peers import needs_nnx, nnx
from tests.tracker.helpers import table

LIBRARIES = ["equinox", "linen", pytest.param("nnx", marks=needs_nnx)]
X = np.float32([[1, -2], [3, 4], [0.5, 6]])
KEY = jax.random.key(0)


def rms(x):
    return pytest.approx(np.sqrt(np.mean(np.square(np.float64(x)))), rel=1e-4)


def run(fn, *args):
    """`fn`'s result, and `{key: value}` of what it recorded."""
    result, logs = jax.jit(collect(fn))(*args)
    return result, {key: np.asarray(log.data) for key, log in logs.items()}


def keys(fn, *args):
    return set(jax.eval_shape(collect(fn), *args)[1])


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), a, b)


class Scale(eqx.Module):
    factor: jax.Array

    def __call__(self, x):
        return x * self.factor


class Square(eqx.Module):
    def __call__(self, x):
        return x * x


class Pair(eqx.Module):
    first: eqx.Module
    second: eqx.Module

    def __call__(self, x):
        return self.second(self.first(x))


class Loop(eqx.Module):
    """Hands its layers to `how(layers, x)`."""

    layers: eqx.Module
    how: object = eqx.field(static=True)

    def __call__(self, x):
        return self.how(self.layers, x)


def scanned(layers, x, **options):
    return jax.lax.scan(lambda x, layer: (layer(x), None), x, layers, **options)[0]


def scale(*factors):
    return Scale(np.float32(factors).squeeze())


@pytest.mark.parametrize(
    "is_scanned",
    [pytest.param(False, marks=pytest.mark.slow(every_jax=True)), True],
    ids=["unrolled", "scanned"],
)
@pytest.mark.parametrize("library", LIBRARIES)
def test_each_layer_of_a_transformer_has_its_own_values(library, is_scanned):
    # The gradient of `slots` is made to hold an output, and the gradient that flows back through it.
    @jax.custom_vjp
    def leak(x, slots):
        return x

    leak.defvjp(
        lambda x, slots: (x, x), lambda x, slope: (slope, jnp.stack([x, slope]).reshape(2, LENGTH, WIDTH))
    )

    def tamper(x, layer, slots):
        return leak(x, slots[layer]) if np.ndim(slots) else x

    make = functools.partial(transformer, library, scanned=is_scanned, depth=2, tamper=tamper)
    plain, model, tokens = make(), make(remat=True), batch(0)
    of_one = jax.grad(lambda p, slots, row: plain.loss(p, row[None], knob=slots) / len(tokens), (0, 1))
    slots = np.zeros((2, 2, LENGTH, WIDTH))
    grads, leaked = jax.jit(jax.vmap(of_one, (None, None, 0)))(plain.params, slots, tokens)

    wrap = functools.partial(probe, stats="norm", modules="*mlp")
    probed_grads, found = run(jax.grad(lambda params: model.loss(params, tokens, wrap)), model.params)
    expected = {}
    for layer in range(2):
        path = model.layer_name.format(layer)
        expected[f"act/{path}/mlp/norm"] = np.linalg.norm(np.ravel(leaked[:, layer, 0]))
        expected[f"act_grads/{path}/mlp/norm"] = np.linalg.norm(np.ravel(leaked[:, layer, 1]))
    # A norm would grow if remat made a module count twice.
    assert found == pytest.approx(expected, rel=1e-4)
    assert jax.tree.structure(probed_grads) == jax.tree.structure(model.params)
    assert_same(jax.tree.leaves(probed_grads), [np.sum(np.asarray(x), 0) for x in jax.tree.leaves(grads)])


@pytest.mark.parametrize("library", LIBRARIES)
def test_all_modules_of_twelve_scanned_layers_have_keys(library):
    model = transformer(library, scanned=True)
    parts = ["", "/norm1", "/attn", "/attn/qkv", "/norm2", "/mlp", "/mlp/up", "/mlp/down"]
    paths = ["", "/embed", "/head", *(f"/blocks/{i}{part}" for i in range(12) for part in parts)]
    found = keys(jax.grad(lambda params: model.loss(params, batch(0), probe)), model.params)
    assert found == {f"{kind}{path}/rms" for kind in ("act", "act_grads") for path in paths}


def test_statistics_are_of_a_whole_step_and_then_of_the_window():
    stats = "norm", "rms", "mean", "std", "max_abs", "zero_fraction", "nonfinite_fraction", "histogram"
    with JaxLogTracker(every=2, exclude="act/first/*") as tracker:
        step = tracker.jit(lambda model, x: jax.vmap(probe(model, stats, modules=["first", "second"]))(x))
        for x in (X, X - 1):
            step(Pair(scale(1), scale(2)), x)
    steps = np.stack([2 * X, 2 * (X - 1)]).reshape(2, -1)
    expected = {
        "norm": np.linalg.norm(steps, axis=1).mean(),
        "rms": np.sqrt((steps**2).mean(1)).mean(),
        "mean": steps.mean(),
        "std": steps.std(1).mean(),
        "max_abs": 12,
        "zero_fraction": 1 / 12,
        "nonfinite_fraction": 0,
    }
    row = {key: value for key, value in tracker.latest.items() if key.startswith("act") and "hist" not in key}
    assert row == pytest.approx({f"act/second/{name}": value for name, value in expected.items()})
    [(_, histogram)] = read_run(tracker.dir).histograms("act/second/histogram")
    assert (histogram.counts.sum(), histogram.edges[0], histogram.edges[-1]) == (12, -6, 12)


@pytest.mark.parametrize("through", ["jit", "scan", "log"])
def test_replicas_of_a_stack_stay_apart(through):
    models = Loop(Scale(np.float32([[2, 3, 5], [7, 1, 2]])), scanned)

    def step(model):
        return jax.grad(lambda model: jax.vmap(probe(model, "mean"))(X).sum())(model)

    with JaxLogTracker(replicas=2) as tracker:
        if through == "jit":
            tracker.jit(jax.vmap(step))(models)
        elif through == "scan":
            jax.jit(jax.vmap(lambda model: tracker.scan(lambda m, _: (m, step(m)), model, length=1)))(models)
        else:
            tracker.log(jax.jit(jax.vmap(collect(step)))(models)[1])
    assert tracker.latest["act/layers/1/mean"] == pytest.approx(X.mean() * np.array([6, 7]))
    assert tracker.latest["act_grads/layers/0/mean"] == pytest.approx([15, 2])


def test_large_outputs_of_any_scale_and_only_the_chosen_keys():
    x = np.random.default_rng(0).normal(size=(3, 4096)).astype(np.float32)
    model = Pair(scale(1e30), Loop(scale(1e-30, 1e-30, 0), scanned))
    with JaxLogTracker(exclude="act/second/layers/0/rms") as tracker:
        tracker.jit(lambda model: jax.vmap(probe(model))(x))(model)
    found = {key: value for key, value in tracker.latest.items() if key.startswith("act/")}
    factors = {"first/": 1e30, "second/layers/1/": 1e-30, "second/layers/2/": 0, "second/": 0, "": 0}
    size = np.sqrt(np.mean(np.float64(x) ** 2))
    assert found == pytest.approx({f"act/{at}rms": size * by for at, by in factors.items()}, rel=1e-6, abs=0)


def test_an_output_that_is_only_passed_on_is_measured_once():
    model = Pair(scale(2), Pair(scale(3), scale(4)))
    step = collect(jax.grad(lambda model: probe(model)(jnp.ones(4096)).var()))
    assert len(jax.eval_shape(step, model)[1]) == 10
    assert str(jax.make_jaxpr(step)(model)).count("name=_column_of") == 6


def test_an_output_that_is_only_passed_on_is_measured_once_in_a_scan():
    def step(model):
        return jax.grad(lambda model: probe(model)(jnp.arange(4096.0)).mean())(model)

    model = Loop(Pair(scale(2, 3), Pair(scale(4, 5), scale(6, 7))), scanned)
    assert len(re.findall(r"f32\[\] = jit\[\s*name=_over", str(jax.make_jaxpr(collect(step))(model)))) == 6
    found = run(step, model)[1]
    for path in ("layers/0", "layers/0/second", "layers/0/second/second"):
        assert found[f"act/{path}/rms"] == rms(48 * np.arange(4096))
        assert found[f"act_grads/{path}/rms"] == rms(105 / 4096)


def in_some_lanes(layers, x):
    return jax.lax.cond(x.sum() > 0, lambda: scanned(layers, x), lambda: x)


def twice_in_each_iteration(layers, x):
    return jax.lax.scan(lambda x, layer: (layer(x) + 0 * layer(3 * x), None), x, layers)[0]


def with_lanes_in_the_body(layers, x):
    return jax.lax.scan(lambda x, layer: (jax.vmap(layer)(x), None), x, layers)[0]


@pytest.mark.parametrize(
    ("how", "inputs"),
    [
        (scanned, X),
        (lambda layers, x: scanned(layers, -x[0]), X[:, 0]),
        (in_some_lanes, X[1:]),
        (twice_in_each_iteration, [X, 3 * X]),
        (with_lanes_in_the_body, X),
        (lambda layers, x: scanned(layers, x) + scanned(layers, 5 * x[:1]), [*X.ravel(), *5 * X[:, 0]]),
    ],
    ids=["lanes", "scalars", "some lanes", "twice", "lanes in the body", "two scans of other sizes"],
)
def test_the_rms_of_a_scanned_layer_is_of_all_its_elements(how, inputs):
    model = Loop(scale(-1e30, 1e-30, 1e-30), how)
    _, found = run(lambda model: jax.vmap(probe(model, ("rms", "max_abs"), modules="layers/*"))(X), model)
    size, largest = np.sqrt(np.mean(np.square(inputs))), np.abs(inputs).max()
    for name, value in (("rms", size), ("max_abs", largest)):
        own = [found[f"act/layers/{layer}/{name}"] for layer in range(3)]
        np.testing.assert_allclose(own, value * np.array([1e30, 1, 1e-30]), 1e-6)


def test_a_vmap_without_lanes_gives_no_values():
    model = Pair(scale(2), Loop(scale(1, 2), scanned))
    logs = jax.jit(collect(lambda model: jax.vmap(probe(model))(X[:0])))(model)[1]
    assert len(logs) == 5
    assert all(np.isnan(log.data) and not log.weight for log in logs.values())


def test_no_kernel_adds_up_a_residual_stream_from_its_start():
    class Residual(eqx.Module):
        layer: Scale

        def __call__(self, x):
            return x + self.layer(x.mean(0))

    def in_turn(layers, x):
        return functools.reduce(lambda x, layer: layer(x), layers, x)

    def loss(model, x, wrap):
        return jnp.sin(wrap(model)(x)).sum()

    def longest_kernel(depth):
        model, x = Loop([Residual(scale(0.1))] * depth, in_turn), np.ones((8, 1024), np.float32)
        compiled = jax.jit(collect(jax.grad(functools.partial(loss, wrap=probe)))).lower(model, x).compile()
        assert_same(compiled(model, x)[0], jax.jit(jax.grad(loss), static_argnums=2)(model, x, lambda x: x))
        kernels = re.findall(
            r"^%fused[^\n]* -> f32\[8,1024\] {.*?^}", compiled.as_text(), re.DOTALL | re.MULTILINE
        )
        return max(kernel.count(" add(") for kernel in kernels)

    assert longest_kernel(8) == longest_kernel(4)


def test_a_layer_without_arrays_has_a_key_for_each_index_and_a_reversed_scan_keeps_the_indices():
    model = Loop(Pair(scale(2, 3), Square()), functools.partial(scanned, reverse=True))
    _, found = run(jax.grad(lambda model: probe(model, "mean", modules="*/second")(1.0)), model)
    expected = {"act/layers/1": 9, "act/layers/0": 18**2, "act_grads/layers/0": 1, "act_grads/layers/1": 72}
    assert found == {f"{key}/second/mean": value for key, value in expected.items()}


def test_a_jitted_layer_without_arrays_can_run_in_two_scans():
    call = eqx.filter_jit(lambda layer, x: layer(x))

    class Jitting(Pair):
        def __call__(self, x):
            return call(self.second, self.first(x))

    model = Loop(
        Jitting(scale(1, 2), Square()), lambda layers, x: scanned(layers, x) + scanned(layers, 3 * x)
    )
    _, found = run(lambda model: probe(model, "mean", modules="*0/second")(jnp.ones(())), model)
    assert found == {"act/layers/0/second/mean": 5}


def test_no_activation_is_kept_that_remat_would_free():
    x, depth = np.ones(2**16, np.float32), 16

    def how(layers, x):
        return jax.lax.scan(jax.checkpoint(lambda x, layer: (layer(x), None)), x, layers)[0]

    def memory(wrap):
        step = collect(jax.grad(lambda model, x: wrap(model)(x).sum()))
        model = Loop(Pair(scale(*[1] * depth), Square()), how)
        return jax.jit(step).lower(model, x).compile().memory_analysis().temp_size_in_bytes

    assert memory(probe) - memory(lambda model: model) < depth / 2 * x.nbytes


def test_a_scan_over_time_merges_and_one_over_groups_of_layers_does_not():
    def in_groups(layers, x):
        groups = jax.tree.map(lambda a: a.reshape(2, 2), layers)
        return jax.lax.scan(lambda x, group: (scanned(group, x), None), x, groups)[0]

    def over_time(stack, x):
        return jax.lax.scan(lambda x, _: (stack(x), None), x, length=4)[0]

    model = Loop(Loop(scale(1, 2, 0.5, 2), in_groups), over_time)
    _, found = run(lambda model: probe(model, "mean", modules="layers/layers/[13]")(1.0), model)
    assert found == {"act/layers/layers/1/mean": 7.5, "act/layers/layers/3/mean": 7.5}


def test_the_index_follows_the_module_that_is_stacked():
    def by_parts(layers, x):
        return jax.lax.scan(lambda x, layer: (layer.second(layer.first(x)), None), x, layers)[0]

    def in_stages(stages, x):
        return by_parts(stages[1], by_parts(stages[0], x))

    model = Loop([Pair(scale(1, 2), scale(3, 4))] * 2, in_stages)
    found = keys(lambda model: probe(model, modules="*first")(X), model)
    assert found == {f"act/layers/{stage}/{layer}/first/rms" for stage in "01" for layer in "01"}
    inside = keys(lambda stack: scanned(probe(stack), X), scale(1, 2))
    around = keys(lambda stack: jax.lax.scan(lambda x, one: (probe(one)(x), None), X, stack)[0], scale(1, 2))
    assert inside == around == {"act/0/rms", "act/1/rms"}


def test_an_ensemble_under_vmap_shares_its_keys_without_a_warning():
    model = Loop(scale(1, 3), lambda layers, x: jax.vmap(lambda layer: layer(x))(layers))
    assert run(lambda model: probe(model, "mean")(1.0), model)[1] == {"act/layers/mean": 2, "act/mean": 2}


@pytest.mark.parametrize(
    "how",
    [
        lambda layers, x: jax.tree.map(lambda a: a[1], layers)(x),
        lambda layers, x: scanned(jax.tree.map(lambda a: a[1:], layers), x),
        lambda layers, x: scanned(jax.tree.map(lambda a: a[::-1].astype(float), layers), x),
        lambda layers, x: scanned(jax.tree.map(lambda a: jnp.roll(a, 1), layers), x),
        lambda layers, x: jax.jit(scanned)(jax.tree.map(lambda a: a[np.array([0, 2, 1, 3])], layers), x),
        lambda layers, x: scanned(jax.tree.map(lambda a: a.reshape(2, 2).T.ravel(), layers), x),
    ],
    ids=["indexed", "sliced", "flipped", "rolled", "permuted", "interleaved"],
)
def test_layers_that_cannot_be_told_apart_give_a_warning(how):
    with pytest.warns(JaxLogWarning, match="cannot tell the layers of the stack 'layers' apart"):
        assert keys(lambda model: probe(model)(X), Loop(scale(1, 2, 3, 4), how)) == {
            "act/rms",
            "act/layers/rms",
        }


def test_a_stack_that_is_put_together_before_the_probe_keeps_its_indices():
    def forward(factors):
        return probe(Loop(Scale(jnp.stack(factors)[::-1]), scanned), "mean", modules="layers/*")(1.0)

    assert run(forward, [2.0, 3.0])[1] == {"act/layers/0/mean": 3, "act/layers/1/mean": 6}


def test_a_module_that_runs_twice_counts_both_calls_and_one_that_does_not_run_is_absent():
    def how(layers, x):
        return jax.lax.cond(x > 9, lambda x: layers[1](x), lambda x: layers[0](layers[0](x)), x)

    with JaxLogTracker() as tracker:
        tracker.jit(lambda model, x: probe(model, "mean")(x))(Loop([scale(2), scale(3)], how), 1.0)
    assert {key: x for key, x in tracker.latest.items() if "layers" in key} == {"act/layers/0/mean": 3}


def test_equinox_shared_jit_and_checkpoint():
    def how(shared, x):
        first, second = shared()
        return eqx.filter_checkpoint(second)(eqx.filter_jit(first)(x))

    shared = eqx.nn.Shared((scale(2), scale(0)), lambda pair: pair[1].factor, lambda pair: pair[0].factor)
    _, found = run(lambda: probe(Loop(shared, how), "mean", modules="layers*")(jnp.ones(())))
    assert found == {"act/layers/pytree/0/mean": 2, "act/layers/pytree/1/mean": 4}


def test_outputs_of_several_arrays_states_and_models():
    class Heads(eqx.Module):
        value: Scale
        norm: eqx.nn.BatchNorm

        def __call__(self, x, state):
            x, state = self.norm(x, state)
            return {"value": 2 * self.value(x), "count": jnp.int32(1), "logits": x}, state, self

    model = Heads(scale(3), eqx.nn.BatchNorm(2, "batch", mode="batch"))
    orders = []

    def forward(wrap):
        def one(x):
            outputs, new_state, returned = wrap(model)(x, eqx.nn.State(model))
            orders.append(list(outputs))
            assert jax.tree.structure(returned) == jax.tree.structure(model)
            return outputs, new_state

        return jax.vmap(one, axis_name="batch")(X)

    result, found = run(lambda: forward(probe))
    assert_same(result, jax.jit(lambda: forward(lambda model: model))())
    assert orders[0] == orders[1]
    assert found.keys() == {"act/norm/rms", "act/value/rms", "act/0/value/rms", "act/0/logits/rms"}


def test_an_output_named_like_a_submodule_keeps_a_key_of_its_own():
    model = Loop(scale(3), lambda layers, x: {"layers": 2 * layers(x), "input": x})
    _, found = run(lambda: probe(model, "mean")(jnp.ones(())))
    assert found == {"act/layers/mean": 3, "act/output/layers/mean": 6, "act/input/mean": 1}


def test_record_at_self_and_other_methods():
    class Recording(Scale):
        def __call__(self, x):
            return super().__call__(record("input", x, at=self)) + 1

    class Model(eqx.Module):
        layers: Recording

        def encode(self, x):
            return scanned(self.layers, x)

    _, found = run(lambda model: probe(model.encode, "mean")(1.0), Model(Recording(np.float32([2, 3]))))
    assert found == {
        "layers/0/input": 1,
        "layers/1/input": 3,
        "act/layers/0/mean": 3,
        "act/layers/1/mean": 10,
    }


def test_two_models_need_scopes_and_one_model_does_not():
    def both(a, b):
        return probe(a)(probe(b)(X))

    def scoped(a, b):
        with scope("target"):
            x = probe(b)(X)
        return probe(a)(x)

    with pytest.raises(JaxLogError, match=r"two models that both give the key 'act/rms'.*scope"):
        keys(both, scale(2), scale(3))
    assert keys(scoped, scale(2), scale(3)) == {"act/rms", "target/act/rms"}
    assert keys(lambda a: both(a, a), scale(2)) == {"act/rms"}


def test_without_a_collector_or_without_grads():
    model = scale(2)
    assert probe(model) is model
    assert keys(jax.grad(lambda model: probe(model, grads=False)(1.0)), model) == {"act/rms"}


def test_what_cannot_be_seen_gives_a_warning():
    inner = scale(2)
    cases = {
        "cannot look into 'first'": lambda: probe(Pair(lambda x: inner(x), inner))(X),
        "cannot look into 'second'": lambda: probe(Pair(inner, eqx.filter_jit(inner)))(X),
        "cannot look into 'how'": lambda: probe(Loop(inner, functools.partial(lambda m, _, x: m(x), inner)))(
            X
        ),
        "saw no module": lambda: probe(lambda x: inner(x))(X),
        "logs nothing": lambda: (probe(inner), inner(X))[1],
        "matches 'frist'. Did you mean 'first'": lambda: probe(Pair(inner, inner), modules="frist")(X),
    }
    for message, fn in cases.items():
        with pytest.warns(JaxLogWarning, match=message):
            keys(fn)


def test_bad_arguments():
    cases = {
        "Unknown statistic 'rsm'": lambda: probe(scale(2), "rsm"),
        "log nothing with stats": lambda: probe(scale(2), ()),
        "modules takes glob": lambda: probe(scale(2), modules=3),
        "grads takes True or False": lambda: probe(scale(2), grads="no"),
        "got the class Scale": lambda: probe(Scale),
        "not its variables": lambda: probe({"params": {"w": X}}),
    }
    for message, fn in cases.items():
        with pytest.raises(JaxLogError, match=message):
            keys(fn)
    stack = Loop([scale(2), scale(3)], lambda layers, x: jax.tree.map(lambda *a: jnp.stack(a), *layers))
    with pytest.raises(ValueError, match="Stack or combine modules before probing them"):
        keys(lambda: probe(stack)(X))


def test_a_probe_is_unseen_by_other_threads_and_leaves_nothing_after_an_exception():
    inside, checked = threading.Event(), threading.Event()

    def stuck(layers, x):
        inside.set()
        assert checked.wait(60)
        raise KeyError("in the model")

    model, call = Loop(scale(2), stuck), Scale.__call__
    with ThreadPoolExecutor(1) as thread:
        failed = thread.submit(keys, lambda: probe(model)(X))
        assert inside.wait(60)
        unprobed, probed = keys(lambda: model.layers(X)), keys(lambda: probe(model.layers)(X))
        checked.set()
        assert isinstance(failed.exception(), KeyError)
        assert thread.submit(keys, lambda: probe(model.layers)(X)).result() == probed == {"act/rms"}
    assert (unprobed, type(model.layers), Scale.__call__) == (set(), Scale, call)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(2)(x))
        return nn.Dropout(0.5, deterministic=False)(x)


class LinenModel(nn.Module):
    def setup(self):
        jitted = nn.jit(LinenBlock)
        self.blocks = [jitted(), jitted()]
        self.shared = nn.Dense(2)

    def __call__(self, x):
        return self.shared(self.blocks[1](self.blocks[0](self.shared(x))))


def test_linen_agrees_with_its_own_capture_and_updates_the_same_variables():
    variables = jax.jit(LinenModel().init)(KEY, X)
    state = TrainState.create(apply_fn=LinenModel().apply, params=variables["params"], tx=optax.identity())

    def forward(apply, **options):
        return apply(variables, X, rngs={"dropout": KEY}, **{"mutable": ["batch_stats"], **options})

    options = {"capture_intermediates": True, "mutable": ["batch_stats", "intermediates"]}
    output, changed = jax.jit(lambda: forward(state.apply_fn, **options))()
    captured = jax.tree.leaves_with_path(changed.pop("intermediates"), lambda node: type(node) is tuple)
    result, found = run(lambda: forward(probe(state.apply_fn)))
    assert_same(result, (output, changed))
    assert len(found) == 10
    assert found == {"/".join(["act", *(at.key for at in path[:-1]), "rms"]): rms(x) for path, x in captured}


def test_linen_scans_over_a_function_and_over_time():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            def layer(_, x):
                return nn.Dense(2, name="dense")(x), None

            x, _ = nn.scan(layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=3)(self, x)
            return x

    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.RNN(nn.SimpleCell(2, name="cell"))(Model(name="stack")(x)[None])

    variables = jax.eval_shape(Recurrent().init, KEY, X)
    found = keys(lambda v: probe(Recurrent(), modules=["*dense*", "cell/h"]).apply(v, X), variables)
    assert found == {"act/cell/h/rms", *(f"act/stack/{i}/dense/rms" for i in range(3))}


def test_a_change_in_linen_that_would_mix_up_layers_is_an_error(monkeypatch):
    keys(lambda: probe(nn.Dropout(0.0, deterministic=True)).apply({}, X))
    monkeypatch.setattr(hooks, "_checked", hooks._checked - {"flax.linen"})
    monkeypatch.setattr(nn.transforms, "_module_fingerprint", lambda module: type(module))
    with pytest.raises(JaxLogError, match="probe cannot tell layers apart with flax"):
        keys(lambda: probe(nn.Dropout(0.0, deterministic=True)).apply({}, X))


@functools.cache
def nnx_model_class():
    class Block(nnx.Module):
        def __init__(self):
            self.factor, self.calls = nnx.Param(jnp.float32(2)), nnx.BatchStat(jnp.int32(0))

        def __call__(self, x):
            self.calls[...] += 1
            self.seen = nnx.Intermediate(record("input", x, at=self))
            return x * self.factor

    class Model(nnx.Module):
        def __init__(self):
            self.blocks = nnx.List([Block(), Block()])
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.dropout(nnx.remat(lambda block, x: block(x))(self.blocks[1], self.blocks[0](x)))

    return Model


def as_numbers(model):
    state = jax.tree.map(lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x, nnx.state(model))
    return nnx.graphdef(model), state


@needs_nnx
@pytest.mark.parametrize("outer", [lambda fn: fn, lambda fn: nnx.jit(fn)], ids=["called", "transformed"])
def test_nnx_changes_its_model_in_place_as_it_does_without_a_probe(outer):
    nnx_model = nnx_model_class()
    plain, probed = nnx_model(), nnx_model()
    call = outer(lambda model, x: model(x))
    with JaxLogTracker() as tracker:
        result = tracker.jit(lambda model, x: call(probe(model), x))(probed, X)
    assert_same(result, jax.jit(lambda: nnx_model()(X))())
    plain(X)
    assert_same(as_numbers(probed), as_numbers(plain))
    assert [type(node).__mro__[1] for node in (probed, probed.blocks[1])] == [nnx.Module] * 2
    assert (tracker.latest["act/blocks/1/rms"], tracker.latest["act/dropout/rms"]) == (
        rms(4 * X),
        rms(result),
    )
    assert tracker.latest["blocks/1/input"] == pytest.approx(2 * X.mean())


@needs_nnx
def test_an_nnx_module_at_two_paths_is_one_module_and_no_twin_outlives_the_trace():
    def forward(x):
        layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        return probe(nnx.Sequential(layer, layer))(x)

    assert keys(forward, X) == {"act/layers/0/rms", "act/rms"}
    gc.collect()
    assert not twins._TIES


def coded(library):
    """A function that probes a model whose child `coder` is used only through `encode`, with these options."""
    if library == "linen":

        class Coder(nn.Module):
            def encode(self, x):
                return 2 * x

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return Coder(name="coder").encode(x) + 1

        return lambda **options: probe(Model(), "mean", **options).apply({}, jnp.ones(2))

    class Coder(eqx.Module if library == "equinox" else nnx.Module):
        def encode(self, x):
            return 2 * x

    class Model(eqx.Module if library == "equinox" else nnx.Module):
        coder: Coder

        def __init__(self):
            self.coder = Coder()

        def __call__(self, x):
            return self.coder.encode(x) + 1

    return lambda **options: probe(Model(), "mean", **options)(jnp.ones(2))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_module_that_is_used_only_through_another_method_is_told_of_and_can_be_named(library):
    forward = coded(library)
    with pytest.warns(JaxLogWarning, match=r"'coder/encode'.*modules=\('\*', '\*/encode'\)"):
        assert keys(forward) == {"act/mean"}
    assert run(lambda: forward(modules=("*", "*/encode")))[1] == {"act/coder/encode/mean": 2, "act/mean": 3}


@needs_nnx
def test_a_tied_embedding_has_keys_and_its_second_use_can_be_named():
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(3, 2, rngs=nnx.Rngs(0))

        def __call__(self, tokens):
            return self.embed.attend(self.embed(tokens))

    assert keys(lambda: probe(Tied())(jnp.arange(2))) == {"act/embed/rms", "act/rms"}
    assert keys(lambda: probe(Tied(), modules="embed/attend")(jnp.arange(2))) == {"act/embed/attend/rms"}


@pytest.mark.parametrize("library", ["equinox", "linen"])
def test_one_flipped_bit_in_a_layers_weights_is_traced_to_its_step_and_its_layer(library):
    x = jax.random.normal(KEY, (32, 4))
    if library == "equinox":
        params = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(KEY, 3)])
        weights, layer = (lambda params: params.layers[1].weight), "layers/{}"

        def forward(params):
            return jax.vmap(probe(params, "checksum"))(x)
    else:
        model = nn.Sequential([nn.Dense(4) for _ in range(3)])
        params, layer = model.init(KEY, x), "layers_{}"

        def weights(params):
            return params["params"]["layers_1"]["kernel"]

        def forward(params):
            return probe(model, "checksum").apply(params, x)

    def update(params):
        grads = jax.grad(lambda params: (forward(params) ** 2).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)

    def train(params, flip_at):
        with JaxLogTracker(every=1, exclude="time/*") as tracker:
            step = tracker.jit(update)
            for count in range(1, 5):
                if count == flip_at:
                    bits = weights(params).view(np.uint32)
                    params = eqx.tree_at(weights, params, bits.at[0, 0].set(bits[0, 0] ^ 1).view(np.float32))
                params = step(params)
        return table(tracker.dir)

    good, bad = train(params, None), train(params, 3)
    assert (good[1], good[2]) == (bad[1], bad[2])
    changed = [good[3][key] != bad[3][key] for key in (f"act/{layer.format(at)}/checksum" for at in range(2))]
    assert changed == [False, True]


class Offload(eqx.Module):
    def __call__(self, x):
        return jax.device_put(x, jax.memory.Space.Host)


class Fetch(eqx.Module):
    def __call__(self, x):
        return jax.device_put(x, jax.memory.Space.Device)


@pytest.mark.parametrize("in_a_scan", [False, True])
def test_an_output_that_is_offloaded_to_the_host(in_a_scan):
    def forward(model):
        return jax.lax.map(probe(model), jnp.asarray(X)) if in_a_scan else probe(model)(jnp.asarray(X))

    found = run(forward, Pair(scale(2), Pair(Offload(), Fetch())))[1]
    assert found["act/second/first/rms"] == rms(2 * X)
