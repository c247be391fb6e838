import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlog_tracking import (
    Histogram,
    JaxLogError,
    JaxLogTracker,
    JaxLogWarning,
    Log,
    collect,
    named_logs,
    record,
    register_value,
    watch,
    watch_optimizer,
)
from jaxlog_tracking.reducers import moments, power_sums

REFERENCE = {
    "norm": np.linalg.norm,
    "rms": lambda x: np.sqrt(np.mean(x**2)),
    "mean": np.mean,
    "std": np.std,
    "max_abs": lambda x: np.abs(x).max(),
    "zero_fraction": lambda x: np.mean(x == 0),
    "nonfinite_fraction": lambda x: np.mean(~np.isfinite(x)),
}
SCALARS = tuple(REFERENCE)
NOISE = np.maximum(np.random.default_rng(0).normal(0.5, 1, (8, 96)), -1) * (np.arange(96) % 5 > 0)


def logged(*trees):
    with JaxLogTracker(on_nonfinite="ignore") as tracker:
        for tree in trees:
            tracker.log(tree)
    return {key: value for key, value in tracker.latest.items() if not key.startswith("time/")}


def expected(x, key="w", suffix=""):
    x = np.asarray(x).astype(np.float64).ravel()
    return {f"{key}/{name}{suffix}": fn(x) for name, fn in REFERENCE.items()}


def close(values, rel=1e-5):
    return pytest.approx(values, rel=rel, abs=0, nan_ok=True)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *(("float32", scale) for scale in (1, 1e35, 1e-20, 1e-30, 0)),
        *(("bfloat16", scale) for scale in (1, 1e30, 1e-30)),
        ("float16", 1e4),
        ("int8", 20),
    ],
)
def test_statistics_match_numpy(dtype, scale):
    x = jnp.asarray(NOISE * scale, dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = named_logs(watch({"w": x}, SCALARS))
    assert {value.dtype for value in found.values()} == {np.dtype("float32")}
    assert {key: float(value) for key, value in found.items()} == close(
        expected(x) | {"global_norm": expected(x)["w/norm"]}
    )


@pytest.mark.parametrize("scale", [1, 1e35, 1e-30])
def test_the_norm_that_accelerators_compute(scale, monkeypatch):
    x = jnp.asarray(NOISE * scale, np.float32)
    monkeypatch.setattr(power_sums, "_is_for_one_device", lambda _: False)
    norm = moments.Norm()
    assert float(jax.jit(lambda x: norm.finish(norm.measure_large(x, None, (0, 1))))(x)) == close(
        expected(x)["w/norm"]
    )


@pytest.mark.parametrize("value", [0, 1e30, 1e-30])
def test_arrays_that_the_compiler_knows_to_be_constant(value):
    found = jax.jit(lambda: named_logs(watch({"w": jnp.full(4, value, np.float32)}, ("norm", "rms"))))()
    assert [float(found[key]) for key in ("w/rms", "w/norm", "global_norm")] == close(
        [value, 2 * value, 2 * value]
    )


def test_a_product_of_8_bits_is_seen_as_it_was_rounded():
    x = jnp.full(4, 30, "float8_e4m3fn")
    assert np.isnan(jax.jit(lambda x: watch(x * x, "rms")["rms"].data)(x))


def test_a_narrow_spread_far_from_zero():
    x = jnp.asarray(1e6 + NOISE, np.float32)
    assert float(watch({"w": x}, SCALARS)["w/std"].data) == close(expected(x)["w/std"], 1e-4)


def test_float64_stays_float64():
    with jax.enable_x64():
        found = named_logs(watch({"w": jnp.asarray(NOISE * 1e-100), "b": jnp.zeros(2, np.float32)}, "norm"))
    assert float(found["global_norm"]) == close(np.linalg.norm(NOISE) * 1e-100, 1e-12)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_element_shows(bad):
    x = NOISE.astype(np.float32)
    x[3, 4] = bad
    found = logged(watch({"w": jnp.asarray(x)}, SCALARS))
    assert found["w/nonfinite_fraction"] == close(1 / x.size)
    assert [found[key] for key in ("w/norm", "w/max_abs", "global_norm")] == close([bad] * 3)


def test_keys_follow_the_model_and_skip_what_is_no_parameter():
    tree = {
        "mlp": eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)),
        "skipped": [
            None,
            3.0,
            "relu",
            jax.random.key(0),
            jax.random.PRNGKey(0),
            Log(jnp.ones(2)),
            jnp.ones(0),
        ],
        "float0": np.zeros(2, jax.dtypes.float0),
    }
    found = logged({"params": watch(tree)})
    layers = [f"params/mlp/layers/{i}/{name}/norm" for i in (0, 1) for name in ("weight", "bias")]
    assert set(found) == {*layers, "params/global_norm"}
    assert found["params/global_norm"] == close(np.linalg.norm([found[key] for key in layers]))


def test_roots():
    x = jnp.array([3.0, 4.0j])
    assert logged({"act": watch(x)}) == {"act/norm": 5, "act/global_norm": 5}
    assert set(watch((x, x))) == {"0/norm", "1/norm", "global_norm"}
    assert set(watch({"w": x}, ())) == {"global_norm"}
    with pytest.warns(JaxLogWarning, match="no array"):
        assert named_logs(watch({})) == {}


def test_a_registered_value_is_one_array():
    class Scaled(eqx.Module):
        data: jax.Array
        scale: jax.Array

    register_value(Scaled, lambda x: x.data * x.scale)
    assert watch({"w": Scaled(jnp.array([6.0, 8.0]), jnp.array(0.5))})["w/norm"].data == 5


@pytest.mark.parametrize("split", [0, -1])
def test_split_gives_each_stacked_layer_its_keys(split):
    x = (NOISE[:3] * np.array([[1], [1e30], [1e-30]])).astype(np.float32)
    found = logged(watch({"w": jnp.moveaxis(x, 0, split), "gain": jnp.array(2.0)}, SCALARS, split=split))
    layers = {k: v for i in range(3) for k, v in expected(x[i], suffix=f"/{i}").items()}
    assert found == close(layers | expected(2.0, "gain") | {"global_norm": expected(x)["w/norm"]})


def test_split_still_names_the_layers_in_stacked_logs():
    steps = jnp.arange(6.0).reshape(2, 3, 1)
    found = logged(jax.vmap(lambda x: watch(x, ("mean", "histogram"), split=0))(steps))
    for layer in range(3):
        assert found[f"mean/{layer}"] == layer + 1.5
        assert list(found[f"histogram/{layer}"].edges[[0, -1]]) == [layer, layer + 3]


def test_numpy_integers_beyond_32_bits():
    assert logged(watch(np.array([3, 4], np.int64) * 2**33))["norm"] == 5 * 2**33


def test_a_window_has_the_mean_norm_and_the_largest_max_abs():
    found = logged(*(watch(jnp.array([x]), ("norm", "max_abs")) for x in (1.0, -5.0)))
    assert found == {"norm": 3, "global_norm": 3, "max_abs": 5}


@pytest.mark.parametrize("split", [None, 0])
def test_histograms_equal_those_of_the_raw_values(split):
    def array(seed):
        x = np.random.default_rng(seed).normal(seed, 1 + seed, (4, 3000)).astype(np.float32)
        x[0, :3], x[1], x[2] = (np.nan, np.inf, -np.inf), 7, np.nan
        return jnp.asarray(x)

    arrays = [array(seed) for seed in range(3)]
    watched = [watch(x, "histogram", split=split)["histogram"] for x in arrays]
    assert all(log.data.size < x.size / 10 for log, x in zip(watched, arrays, strict=True))
    assert logged(*watched) == logged(*(Log(x, "histogram", split=split) for x in arrays))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_are_reduced_where_they_lie(axis_type):
    mesh = jax.make_mesh((2, 4), ("layers", "model"), (axis_type,) * 2)
    x = NOISE[:2].astype(np.float32)
    x[1, -1] = np.nan
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("layers", "model")))

    def logs(x):
        return watch({"w": x}, (*SCALARS, "histogram"), split=0)

    compiled = jax.jit(logs).lower(sharded).compile()
    assert not [line for line in compiled.as_text().splitlines() if " all-gather(" in line and "96]" in line]
    for found in (logged(compiled(sharded)), logged(logs(sharded))):
        assert [found.pop(f"w/histogram/{i}").counts.sum() for i in (0, 1)] == [96, 95]
        layers = expected(x[0], suffix="/0") | expected(x[1], suffix="/1")
        assert found == close(layers | {"global_norm": np.nan})


def test_watching_inside_a_loss_leaves_its_gradient_alone():
    gradient = jax.grad(lambda x: x.sum() + 0 * watch(x)["norm"].data)(jnp.zeros(3))
    np.testing.assert_array_equal(gradient, np.ones(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stats": ("nrom",)}, "Did you mean 'norm'"),
        ({"stats": [jnp.max]}, "tuple of names"),
        ({"split": 2}, "'w' has split=2"),
        ({"split": True}, "must be an axis"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(JaxLogError, match=message):
        watch({"w": jnp.ones(2)}, **options)


def test_two_arrays_with_one_key():
    with pytest.raises(JaxLogError, match="both give the key 'a/b'"):
        watch({"a/b": jnp.ones(2), "a": {"b": jnp.ones(2)}})


@pytest.mark.parametrize(
    "call",
    [
        lambda x: watch(x, "histogram", split=0),
        lambda x: watch_optimizer(optax.sgd(1), split={"*": 0}).init({"w": x}),
        lambda x: named_logs(Log(x, split=0)),
        collect(lambda x: record("x", x, "median", split=0)),
    ],
)
def test_an_absurd_split_is_refused_before_it_takes_memory(call):
    with pytest.raises(JaxLogError, match="1,000,000,000 keys"):
        jax.eval_shape(call, jax.ShapeDtypeStruct((10**9,), np.float32))


def test_an_absurd_number_of_bins_is_refused():
    with pytest.raises(JaxLogError, match="at most 1,000,000"):
        Histogram.from_values([0, 1], bins=10**12)
