"""What is known to go wrong on a GPU or a TPU, looked for in the programs that are lowered for them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlog_tracking import Log, collect, pack_logs, record, watch, watch_optimizer
from jaxlog_tracking.reducers.numerics import computed_bits, computed_float
from tests.buffers.test_large_arrays import branches
from tests.tracker.helpers import row_of


def lowered(fn, platform, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


WAYS = {
    "scalar": lambda x: pack_logs(Log(x[0])),
    "small arrays": lambda x: pack_logs(Log([x[:3], x[3:6]], "max")),
    "weight": lambda x: pack_logs(Log(jnp.ones(4), weight=x[:4])),
    "large array": collect(lambda x: record("x", x, "rms").size),
    "watch": lambda x: watch(x[:9], "nonfinite_fraction"),
}


@pytest.mark.parametrize(
    ("way", "dtype"), [*((way, "float16") for way in WAYS), ("watch", "float8_e4m3fn"), ("watch", "bfloat16")]
)
def test_a_cast_to_a_narrow_float_is_kept_apart_from_the_cast_back(way, dtype):
    traced = jax.jit(lambda x: WAYS[way](x.astype(dtype))).trace(jax.ShapeDtypeStruct((2**15,), np.float32))
    guard = r"(optimization_barrier|reduce_precision).*[<x](f16|bf16|f8E4M3FN)>"
    for platform in ("cuda", "tpu", "cpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert bool(re.search(guard, text)) == (platform != "cpu" or dtype.startswith("float8"))


def test_watching_every_kth_update_has_no_branch_on_a_gpu():
    tx, params = watch_optimizer(optax.sgd(1), every=10), jnp.ones(3)
    traced = jax.jit(tx.update).trace(params, tx.init(params), params)
    found = [branches(traced.lower(lowering_platforms=(each,)).as_text()) for each in ("cuda", "tpu", "cpu")]
    assert found == [0, 1, 1]


def test_what_a_gpu_runs_in_place_of_that_branch_logs_only_every_kth_update(monkeypatch):
    choose = jax.lax.platform_dependent
    monkeypatch.setattr(
        jax.lax,
        "platform_dependent",
        lambda *args, **ways: ways["cuda"]() if "cuda" in ways else choose(*args, **ways),
    )
    tx = watch_optimizer(optax.sgd(1), every=2)
    states = [tx.init({"only_here": jnp.ones(())})]
    for gradient in (np.nan, 3.0, 5.0):
        states.append(tx.update({"only_here": jnp.float32(gradient)}, states[-1])[1])
    assert row_of(*states)["grads/only_here/norm"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_tpu_meets_no_bitcast_of_64_bits(dtype):
    def step(x):
        logs = collect(lambda x: record("x", x, ("sum", "max", "histogram", "log_histogram")))(x)[1]
        return pack_logs((logs, {"scalar": Log(x[0]), "p": Log(x, "p90"), "watch": watch(x)}))

    with jax.enable_x64():
        text = lowered(step, "tpu", np.ones(5, dtype))
    assert not re.findall(r"bitcast.*[<x](?:f|i|ui)64>", text)


def test_the_arithmetic_that_stands_in_for_a_bitcast_gives_the_same_bits():
    xs = np.random.default_rng(0).integers(0, 2**64, 5000, np.uint64).view(np.float64)
    xs = np.append(xs[np.isfinite(xs) & (abs(xs) > 1e-307)], [0, -0.0, 1, 2, 0.5, np.inf, -np.inf, np.nan])
    with jax.enable_x64():
        np.testing.assert_array_equal(jax.jit(computed_bits)(xs), xs.view(np.int64))
        assert np.asarray(jax.jit(computed_float)(xs.view(np.int64))).tobytes() == xs.tobytes()
