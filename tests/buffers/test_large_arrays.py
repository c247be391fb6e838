"""The shortcuts for large arrays must give what the careful way does, at every scale and on every platform."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlog_tracking import (
    JaxLogError,
    JaxLogTracker,
    Log,
    collect,
    named_logs,
    record,
    watch,
    watch_optimizer,
)
from jaxlog_tracking.reducers import REDUCERS, power_sums
from jaxlog_tracking.reducers.base import LARGE, Partial, measure, merge
from jaxlog_tracking.reducers.one_step import statistic
from jaxlog_tracking.tracker import channel

SHAPE = 2, 181, 191
assert math.prod(SHAPE[1:]) > LARGE
RNG = np.random.default_rng(0)
NOISE, MASK, WEIGHTS = RNG.normal(size=SHAPE), RNG.random(SHAPE) > 0.3, RNG.uniform(0, 2, SHAPE)
REFERENCE = {
    "mean": lambda x, w: (x * w).sum() / w.sum(),
    "sum": lambda x, w: (x * w).sum(),
    "rms": lambda x, w: np.average(x**2, weights=w) ** 0.5,
    "std": lambda x, w: np.average((x - np.average(x, weights=w)) ** 2, weights=w) ** 0.5,
    "min": lambda x, w: x.min(),
    "max": lambda x, w: x.max(),
}


def on_host(partial):
    return partial.map(lambda x: np.asarray(x, np.float64 if x.dtype.kind == "f" else None))


@pytest.mark.parametrize(
    "weights", [None, MASK, WEIGHTS.astype(np.float32)], ids=["plain", "masked", "weighted"]
)
@pytest.mark.parametrize(
    ("dtype", "platform"), [("float32", "cpu"), ("bfloat16", "cpu"), ("float32", "default")]
)
def test_every_scale_agrees_with_numpy(monkeypatch, dtype, platform, weights):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, **ways: ways[platform](*args))
    # Several CPUs sum as an accelerator does.
    monkeypatch.setattr(power_sums, "_is_for_one_device", lambda _: platform == "cpu")

    @jax.jit
    def states(x, w):
        found = {
            name: Partial(
                REDUCERS[name].measure_large(x, w, (1, 2)) or REDUCERS[name].measure_all(x, w, (1, 2)),
                REDUCERS[name],
            )
            for name in REFERENCE
        }
        return {name: merge(each, each.only(np.array([True, False]))) for name, each in found.items()}

    cases = [(NOISE * [[[scale]], [[1]]], 1) for scale in (1, 0, 1e-30, 1e-12, 1e15, 1e37)]
    cases += [(1000 + NOISE / 10, 1), (NOISE, 1e-36), (NOISE * 1e-20, 1e36)]
    for values, factor in cases:
        w = weights * np.float32(factor) if weights is not None and weights.dtype != bool else weights
        x = jnp.asarray(values if w is None else np.where(w == 0, np.nan, values), dtype)
        for name, state in states(x, w).items():
            found = state.reducer.finish(on_host(state).fields)
            for key, repeats in enumerate((2, 1)):
                own = np.ones(SHAPE[1:]) if w is None else w[key].astype(np.float64)
                elements, own = np.asarray(x, np.float64)[key][own != 0], repeats * own[own != 0]
                size = np.abs(elements).max() * (own.sum() if name == "sum" else 1)
                assert abs(found[key] - REFERENCE[name](elements, own)) <= 1e-6 * size, (
                    name,
                    values.max(),
                    factor,
                )
    for bad in (np.nan, np.inf, -np.inf):
        x = NOISE.copy()
        x[1].flat[MASK[1].argmax()] = bad
        for name, state in states(jnp.asarray(x, dtype), weights).items():
            assert np.isfinite(state.fields["peak"]).tolist() == [True, False], name
    if weights is not None:
        assert not any(
            state.counted.any() for state in states(x.astype(dtype), np.zeros_like(weights)).values()
        )


@pytest.mark.parametrize(("of_value", "of_mask"), [(1, None), (1, 2), (None, 0)])
def test_lanes_of_a_vmap_keep_their_own_scales_and_the_branch(of_value, of_mask):
    x = (NOISE[:, :64] * [[[1e30]], [[1e-30]]]).astype(np.float32)
    x, mask = x if of_value else x[:1], MASK[:1, :64] if of_mask is None else MASK[:, :64]

    def std(x, mask):
        state = measure(x, REDUCERS["std"], mask, keep=(1,))
        return state.reducer.finish(state.fields)

    mapped = jax.jit(jax.vmap(std, (of_value, of_mask)))
    given = [
        a[0] if axis is None else np.moveaxis(a, 0, axis) for a, axis in ((x, of_value), (mask, of_mask))
    ]
    x, mask = np.broadcast_arrays(x.astype(np.float64), mask)
    np.testing.assert_allclose(mapped(*given), x.std(1, where=mask), rtol=1e-6)
    assert branches(mapped.lower(*given).as_text()) == 1


@pytest.mark.parametrize(
    ("length", "is_one_cpu", "dtype"),
    [(181, True, "float32"), (181, True, "bfloat16"), (3, True, "float32"), (181, False, "float32")],
    ids=["branch", "bfloat16", "float64", "accelerator"],
)
def test_finished_statistics_agree_with_numpy_at_every_scale(monkeypatch, length, is_one_cpu, dtype):
    monkeypatch.setattr(power_sums, "_is_for_one_device", lambda _: is_one_cpu)
    names = "mean", "rms", "std", "norm"
    finished = jax.jit(lambda x: [statistic(x, REDUCERS[name], (0,)) for name in names])
    noise = NOISE[:, :length]
    assert branches(finished.lower(jnp.asarray(noise, dtype)).as_text()) == 4 * (is_one_cpu and length > 3)
    cases = [noise * [[[scale]], [[1]]] for scale in (1, 0, 1e-33, 1e-21, 1e-12, 1e15, 1e19, 1e35)]
    for values in [*cases, 1000 + noise * 10]:
        x = jnp.asarray(values, dtype)
        for found, own in zip(np.transpose(finished(x)), np.asarray(x, np.float64), strict=True):
            expected = [REFERENCE[name](own, np.ones_like(own)) for name in names[:3]]
            np.testing.assert_allclose(found[:3], expected, rtol=1e-6, atol=1e-7 * expected[1])
            assert found[3] == pytest.approx(np.linalg.norm(own), rel=1e-6, abs=0)
    # Only the norm itself is beyond float32.
    huge = np.transpose(finished(jnp.full(noise.shape, -(2.0**127), dtype)))
    np.testing.assert_allclose(huge, [[-(2.0**127), 2.0**127, 0, np.inf]] * 2, rtol=1e-6, atol=2.0**106)
    for bad in (np.nan, np.inf):
        found = finished(jnp.asarray(noise, dtype).at[1, 2, 3].set(bad))
        assert np.isfinite(found).tolist() == [[True, False]] * 4


@pytest.mark.parametrize("shape", [(), (1, 1), (3, 1), (4096, 1), (4096,)], ids=str)
@pytest.mark.parametrize("is_constant", [False, True])
def test_an_accelerator_does_not_square_its_factors_apart(monkeypatch, shape, is_constant):
    monkeypatch.setattr(power_sums, "_is_for_one_device", lambda _: False)
    sizes = np.float32([1e-30, 1e-10, 1e14, 1e30])

    def rms(given):
        arrays = [jnp.full(shape, size) for size in (sizes if is_constant else given)]
        return [statistic(x, REDUCERS["rms"], (0,) * (x.ndim == 2)).ravel()[0] for x in arrays]

    np.testing.assert_allclose(jax.jit(rms)(sizes), sizes, rtol=1e-6)


def test_watching_can_be_exported():
    x = (NOISE[0] * 1e30).astype(np.float32)
    exported = jax.export.export(jax.jit(lambda x: watch(x)["norm"].data))(x)
    assert exported.call(x) == pytest.approx(np.linalg.norm(np.float64(x)), rel=1e-6)


def test_a_small_array_makes_no_infinity_on_the_way_without_jit():
    with jax.disable_jit(), jax.debug_infs(True):
        assert watch(jnp.float32([3, 4]))["norm"].data == 5


def test_shardings_that_only_jit_knows_of_cost_one_collective():
    arrays = {
        name: NOISE[0, :128, :128].astype(np.float32) * scale for name, scale in (("a", 1), ("b", 1e30))
    }
    rows = NamedSharding(jax.make_mesh((2,), ("rows",), (AxisType.Auto,)), PartitionSpec("rows"))
    norms = jax.jit(
        lambda arrays: watch(arrays)["b/norm"].data + watch(arrays)["a/norm"].data, in_shardings=rows
    )
    compiled = norms.lower(arrays).compile()
    assert re.findall(r" (all-[a-z]+)\(", compiled.as_text()) == ["all-reduce"]
    assert compiled(arrays) == pytest.approx(np.linalg.norm(np.float64(arrays["b"])), rel=1e-6)


def test_a_vmap_may_have_no_lanes():
    norms = jax.vmap(lambda x: watch(x)["norm"].data)
    assert jax.jit(norms)(np.ones((0, LARGE), np.float32)).shape == (0,)


def test_numpy_does_not_warn_of_an_overflow_without_jit():
    with jax.disable_jit():
        rms = REDUCERS["rms"].finished(np.full(LARGE, 2.0**100, np.float32), (0,))
    assert float(rms) == 2.0**100


def test_sums_have_no_gradient():
    def loss(x):
        state = measure(x, REDUCERS["rms"])
        return state.reducer.finish(state.fields) * x[0]

    assert jax.hessian(lambda scale: loss(jnp.full(LARGE, scale)))(3.0) == 0
    assert jax.grad(lambda scale: loss(jnp.full(LARGE, scale)))(3.0) == pytest.approx(3)


def test_extremes_of_infinite_values():
    x, mask = jnp.full(2 * LARGE, -np.inf), np.arange(2 * LARGE) > 0
    highest = measure(x, REDUCERS["max"], mask)
    assert highest.reducer.finish(highest.fields) == -np.inf
    both = measure(x.at[5].set(np.inf), REDUCERS["max"])
    assert both.reducer.finish(both.fields) == np.inf


@pytest.mark.parametrize(("dtype", "weights"), [("float32", None), ("bfloat16", MASK[:, :1, :1])])
def test_a_histogram_in_blocks_equals_one_made_at_once(dtype, weights):
    x, reducer = (
        jnp.asarray(np.tile(NOISE**3, (1, 5, 1)), dtype).at[0, -1, -1].set(np.nan),
        REDUCERS["histogram"],
    )
    states = (
        measure(x, reducer, weights, keep=(0,)),
        Partial(reducer.measure_all(x, weights, (1, 2)), reducer),
    )
    in_blocks, at_once = (reducer.finish(on_host(state).fields) for state in states)
    assert in_blocks == at_once


def test_a_histogram_as_a_tpu_counts_it(monkeypatch):
    x, reducer = jnp.asarray(NOISE[:, :9], np.float32), REDUCERS["histogram"]
    scattered = reducer.measure_all(x, MASK[:, :9], (1, 2))
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, tpu, default: tpu(*args))
    jax.tree.map(np.testing.assert_array_equal, reducer.measure_all(x, MASK[:, :9], (1, 2)), scattered)


def test_integer_sums_stay_exact():
    x = RNG.integers(-(2**31), 2**31, 3 * LARGE).astype(np.int32)
    states = measure(jnp.asarray(x), REDUCERS["sum"], keep=()), measure(jnp.asarray(x > 0), REDUCERS["sum"])
    found = [state.reducer.finish(on_host(state.map(lambda x: x[None])).fields)[0] for state in states]
    assert found == [x.sum(dtype=np.int64), (x > 0).sum()]


@pytest.mark.parametrize("name", REFERENCE)
def test_no_copy_of_the_array_is_made(name):
    x = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    compiled = jax.jit(collect(lambda x: record("x", x, name).size)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size


def test_watched_layers_of_one_shape_get_their_own_statistics():
    params = {
        name: jnp.asarray(NOISE[0] * scale, np.float32)
        for name, scale in zip("abc", (1, 1e-25, 3), strict=True)
    }
    tx = watch_optimizer(optax.sgd(0.5), stats=("norm", "max_abs"))
    with JaxLogTracker() as tracker:
        tracker.log(jax.jit(tx.update)(params, tx.init(params), params)[1])
    for name, array in params.items():
        x = np.asarray(array, np.float64)
        found = [
            tracker.latest[key]
            for key in (f"updates/{name}/norm", f"params/{name}/max_abs", f"updates/{name}/ratio")
        ]
        assert found == pytest.approx([np.linalg.norm(x) / 2, np.abs(x).max(), 0.5], rel=1e-6, abs=0)


def test_arrays_that_share_a_table_keep_their_own_numbers():
    shapes = [(), (3,), (5, 7), (5, 7), (500,), (2, 600), (2, 600), (9, 2, 3), (40, 2, 30), (2, LARGE)]
    grads, params = ({f"w{at}": RNG.normal(size=shape) for at, shape in enumerate(shapes)} for _ in range(2))
    grads["w1"], grads["w5"], grads["w8"] = grads["w1"] * 0, grads["w5"] * 1e-25, grads["w8"] * 3
    grads, params = jax.tree.map(np.float32, (grads, params))
    splits = {"w7": 1, "w8": 1, "w9": 0}
    tx = watch_optimizer(optax.sgd(0.5), split=splits, health=True)
    update = jax.jit(lambda grads: tx.update(grads, tx.init(params), params)[1])

    def norms_of(tree):
        parts = {key: np.moveaxis(tree[key], axis, 0) for key, axis in splits.items()}
        named = {f"{key}/norm/{at}": x for key, own in parts.items() for at, x in enumerate(own)}
        named |= {f"{key}/norm": x for key, x in tree.items() if key not in splits}
        return {key: np.linalg.norm(np.float64(x).ravel()) for key, x in named.items()}

    for changed in ({}, {"w2": grads["w2"] * 1e30, "w6": grads["w6"] * np.nan}):
        found = named_logs(update(grads | changed))
        for prefix, tree in (("params", params), ("grads", grads | changed)):
            expected = norms_of(tree)
            own = {key: float(found[f"{prefix}/{key}"]) for key in expected}
            assert own == pytest.approx(expected, rel=1e-6, abs=0, nan_ok=True)
    found = named_logs(update(grads))
    g, p = (np.concatenate([np.float64(x).ravel() for x in tree.values()]) for tree in (grads, params))
    assert found["updates/cosine_to_grads"] == pytest.approx(-1, abs=1e-6)
    assert found["updates/cosine_to_params"] == pytest.approx(-g @ p / np.sqrt((g @ g) * (p @ p)), abs=1e-7)


@pytest.mark.parametrize(
    "case", ["one dtype", "narrow gradients", "on a mesh", "no parameters", "fewer parameters"]
)
def test_both_cosines_are_of_the_right_pairs_of_arrays(case):
    shapes = [(4,), (6, 100), (100, 6), (6, 100), (2, 7), (2, LARGE // 2), (600,), (4,)]
    grads, params = ({f"w{at}": jnp.float32(RNG.normal(size=x)) for at, x in enumerate(shapes)} for _ in "gp")
    if case == "narrow gradients":
        grads["w1"] = grads["w1"].astype(jnp.bfloat16)
    if case == "on a mesh":
        mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,))
        grads, params = jax.device_put((grads, params), NamedSharding(mesh, PartitionSpec("rows")))
    step = optax.stateless(lambda grads, _: jax.tree.map(lambda g, p: jnp.sin(g) + p / 3, grads, params))
    tx = watch_optimizer(step, health=True, split={"w2": 1})
    given = {"no parameters": None, "fewer parameters": params | {"w3": None}}.get(case, params)
    updates, state = jax.jit(tx.update)(grads, tx.init(params), given)
    if case == "fewer parameters":
        params["w3"] *= 0
    with JaxLogTracker() as tracker:
        tracker.log(state)
    u, g, p = (
        np.concatenate([np.float64(x).ravel() for x in tree.values()]) for tree in (updates, grads, params)
    )
    expected = [u @ x / np.sqrt((u @ u) * (x @ x)) for x in (g, p)]
    found = [tracker.latest.get(f"updates/cosine_to_{name}") for name in ("grads", "params")]
    assert found == pytest.approx([expected[0], None] if case == "no parameters" else expected, abs=1e-6)


def health_logs(grads, params, **options):
    tx = watch_optimizer(optax.identity(), health=True, **options)
    return tx.update(grads, tx.init(params), params)[1].logs


@pytest.mark.parametrize(
    ("count", "value", "dtype", "expected"),
    [(12, 0.1, "float32", 0.5), (1, 0.5, "float8_e4m3fn", 0.5), (1, 1e-20, "float32", None)],
    ids=["many elements", "8 bits", "products that vanish"],
)
def test_a_cosine_is_precise_or_left_out(count, value, dtype, expected):
    grads, params = (
        [np.tile(np.multiply(signs, value), LARGE // 5).astype(jnp.dtype(dtype))] * count
        for signs in ([1, 1, 1, 1], [1, 1, 1, -1])
    )
    with JaxLogTracker() as tracker, jax.numpy_dtype_promotion("strict"):
        tracker.log(jax.jit(health_logs)(grads, params))
    assert tracker.latest.get("updates/cosine_to_params") == pytest.approx(expected, abs=2e-6)


COLLECTIVE = re.compile(r"= (\(.*?\)|\S+) (?:all-reduce|all-gather|all-to-all|collective-permute)\(")


def collectives(fn, shape, dtype=np.float32, **options):
    sharding = NamedSharding(
        jax.make_mesh((8,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")), PartitionSpec("data")
    )
    with JaxLogTracker(every=500, **options) as tracker:
        lowered = tracker.jit(fn).lower(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))
        return COLLECTIVE.findall(lowered.compile().as_text())


def test_collectives_do_not_grow_with_the_keys():
    def step(keys, x):
        for key in range(keys):
            record(f"large{key}", x + key, tuple(REFERENCE))
            record(f"masked{key}", x[:, :64], ("mean", "max", "std"), weight=x[:, :64] > key)
            record(f"count{key}", (x * key).astype(int), "sum")

    few, many = (len(collectives(functools.partial(step, keys), (64, 1024))) for keys in (2, 5))
    assert 0 < many == few <= 10


@pytest.mark.parametrize(
    ("fn", "options"), [(lambda x: record("x", x, split=0), {}), (lambda x: record("x", x), {"replicas": 16})]
)
def test_only_the_steps_own_words_cross_devices(fn, options):
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(collectives(fn, (16, 4096), **options)))
    assert 0 < sum(math.prod(int(size) for size in shape.split(",") if size) for shape in shapes) <= 16 * 8


def test_cosines_gather_no_arrays_that_are_sharded_along_their_split():
    found = collectives(lambda x: health_logs([x, x + 1], [x + 2, x + 3], split=0), (8, 1000))
    assert found
    assert "1000" not in " ".join(found)


def test_collectives_do_not_grow_with_the_arrays_that_are_sharded_along_their_split():
    def step(count, x):
        tx, arrays = watch_optimizer(optax.identity(), split=0), [x + at for at in range(count)]
        return tx.update(arrays, tx.init(arrays))[1]

    few, many = (len(collectives(functools.partial(step, count), (8, LARGE))) for count in (2, 4))
    assert 0 < many == few


NAMES = *(name for name in REDUCERS if name != "merge"), "median"


def everything(x):
    record("large", x, NAMES)
    record("masked", x, NAMES, weight=x > 0)
    record("small", x[:2, :3], NAMES, weight=x[:2, :3], split=0)
    record("count", (x > 0).astype(np.int32), "sum")
    tx = watch_optimizer(optax.sgd(1), stats=NAMES)
    return {
        "watch": watch(x, NAMES),
        "opt": tx.update([x, x], tx.init([x, x]))[1],
        "x": Log(x[0, 0]),
    }


def branches(text):
    """The conditionals whose index is computed. The choice of a platform is made on constants, which XLA folds."""
    known = (
        r'(?:dense<\d> : tensor<i32>|\}\) : \(tensor<i32>\) -> tensor<i32>)\n\s*%[\w:]+ = "stablehlo.case"'
    )
    return len(re.findall(r"stablehlo\.(?:case|if)\b", text)) - len(re.findall(known, text))


@pytest.mark.parametrize("way", ["jit", "scan"])
@pytest.mark.slow(every_jax=True)
def test_programs_for_accelerators_have_nothing_that_is_known_to_hurt_there(way, monkeypatch):
    x = jax.ShapeDtypeStruct((256, 256), np.float32)
    # JAX can lower a callback only for the platform that it runs on, so a marked operation stands in for it.
    monkeypatch.setattr(
        channel,
        "io_callback",
        lambda _, __, after, number, *words, ordered: jax.lax.clz(after + sum(w.max() for w in words)).astype(
            np.int32
        ),
    )
    with JaxLogTracker() as tracker:
        if way == "jit":
            steps = tracker._lifecycle.steps
            program = tracker.jit(everything)._program((x,), {}, steps, steps.window)[0]
            traced = program.compiled.trace(jax.ShapeDtypeStruct((2**20,), np.uint32), None, x)
        else:
            traced = jax.jit(
                lambda x: tracker.scan(lambda x, _: (x + 1, everything(x)), x, length=100)
            ).trace(x)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert branches(text) == 0
        assert text.count("stablehlo.while") == (2 if way == "scan" else 0)
        assert ("stablehlo.scatter" in text) == (platform == "cuda")
        assert not [
            line for line in text.splitlines() if "bitcast" in line and re.search(r"[<x](f|i|ui)64>", line)
        ]
    assert branches(traced.lower(lowering_platforms=("cpu",)).as_text())


def test_a_scan_without_a_cpu_backend_names_the_fix(monkeypatch):
    def no_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    with JaxLogTracker() as tracker, monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", no_cpu)
        with pytest.raises(JaxLogError, match="JAX_PLATFORMS=cuda,cpu"):
            tracker.scan(lambda x, _: (record("x", x), None), 0.0, length=2)
