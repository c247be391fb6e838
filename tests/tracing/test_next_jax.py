"""The flags that JAX announces as its future defaults, each alone and all together.

CI also runs this whole folder with all of them on. There, a few tests use `stable_scans` for what they do outside a
collector, since JAX cannot yet differentiate its new scan.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive

from jaxlog_tracking import JaxLogError, JaxLogTracker, JaxLogWarning, collect, probe, record, record_grad
from jaxlog_tracking.tracing.hooks import without_flag
from tests.tracing.helpers import is_on, totals
from tests.tracing.nestings import Reference, X, body, nest

# Each flag, and the transform that it replaces.
FLAGS = {
    "jax_scan3": "scan",
    "jax_remat3": "checkpoint",
    "jax_custom_vjp3": "custom_vjp",
    "jax_custom_jvp3": "custom_jvp",
}
needs_the_flags = pytest.mark.skipif(not hasattr(jax.config, "jax_custom_jvp3"), reason="It needs JAX 0.12.")


@pytest.fixture(params=[*FLAGS, "all"])
def names(request):
    """Turns the flags on and the others off, and gives the transforms that they replace."""
    before = {flag: is_on(flag) for flag in FLAGS}
    for flag in FLAGS:
        jax.config.update(flag, request.param in (flag, "all"))
    yield [name for flag, name in FLAGS.items() if is_on(flag)]
    for flag, value in before.items():
        jax.config.update(flag, value)


@needs_the_flags
def test_records_count_as_in_a_python_loop(names):
    names, reference = ["grad", "vmap", *names], Reference()
    result, logs = jax.jit(collect(nest(names, body)))(X)
    np.testing.assert_allclose(result, nest(names, reference, "looped")(X), atol=1e-5)
    reference.assert_matches(logs)


class Layer(eqx.Module):
    scale: jax.Array

    def __call__(self, x):
        return record("out", jax.nn.relu(self.scale * x), at=self)


@needs_the_flags
def test_a_tracker_gets_layers_gradients_and_probes(names):
    @jax.custom_vjp
    def clipped(layer, x):
        return layer(x)

    clipped.defvjp(lambda layer, x: jax.vjp(Layer.__call__, layer, x), lambda pullback, dy: pullback(dy))

    def loss(model):
        @jax.checkpoint
        def apply(x, layer):
            return record_grad("dy", clipped(checkpoint_name(layer, "weights"), x), "sum"), None

        return probe(model["head"], stats=["mean"])(lax.scan(apply, 1.0, model["stack"])[0][None])[0]

    def step(model, _=None):
        eqx.filter_grad(loss)(model)
        return model, None

    head = eqx.nn.Sequential([eqx.nn.Lambda(jnp.negative)])
    model = {"stack": Layer(jnp.array([2.0, 3.0])), "head": head}
    for run in (lambda t: t.jit(step)(model), lambda t: t.scan(step, model, length=1)):
        with JaxLogTracker(exclude=["time/*", "*/layers/*"]) as tracker:
            run(tracker)
        assert tracker.latest == {
            "stack/0/out": 2,
            "stack/1/out": 6,
            "dy": -4,
            "act/mean": -6,
            "act_grads/mean": 1,
        }


@needs_the_flags
@pytest.mark.parametrize("names", ["jax_scan3"], indirect=True)
def test_a_write_that_the_new_scan_may_drop_is_loud(names):
    def loop():
        lax.fori_loop(0, 2, lambda i, _: tracker.write({"x": i}, step=i), None)

    with pytest.warns(JaxLogWarning, match="rows may be lost"), JaxLogTracker() as tracker:
        jax.jit(loop)()


@needs_the_flags
def test_a_custom_vjp_with_generic_batching_keeps_it():
    @jax.custom_vjp
    def shared(w, x):
        return record("w", 2 * w)

    shared.defvjp(
        lambda w, x: (shared(w, x) + 0 * x, None), lambda _, dy: (2 * dy, None), generic_batching=True
    )

    def loss(w):
        return jax.vmap(lambda x: lax.cond(w > 0, shared, jnp.add, w, x))(X).sum()

    gradient, logs = collect(jax.grad(loss))(jnp.float32(1))
    assert (gradient, logs["w"].data, logs["w"].weight) == (8, 2, 4)


@needs_the_flags
def test_a_record_in_a_users_own_operation_is_loud():
    from jax.experimental.hijax import HiPrim

    class Double(HiPrim):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return 2 * record("x", x)

    with pytest.warns(JaxLogWarning, match=r"record\('x'\) .* is inside Double"):
        assert totals(jax.jit(lambda x: Double(jax.typeof(x))(x)), X) == {}


def test_a_record_in_a_primitive_that_hides_its_jaxpr_is_an_error():
    hiding = Primitive("hiding")
    hiding.def_effectful_abstract_eval(lambda x, get: (x, get().effects))

    def fn(x):
        jaxpr = jax.make_jaxpr(lambda x: record("x", x))(x)
        return hiding.bind(x, get=lambda: jaxpr)

    with pytest.raises(JaxLogError, match="A record is inside hiding"):
        collect(fn)(X)


def test_a_flag_that_cannot_be_turned_off_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(jax.config, "jax_stuck", True, raising=False)
    with pytest.raises(JaxLogError, match="Set JAX_STUCK=0"), without_flag("jax_stuck"):
        pass
