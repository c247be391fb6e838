import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state

from jaxlog_tracking import JaxLogTracker, Log, named_logs, record, watch, watch_optimizer
from tests.tracing.helpers import totals
from tests.tracker.helpers import row_of, rows

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        init = nn.with_partitioning(nn.initializers.ones, (None, None))
        x = nn.Dense(3, use_bias=False, kernel_init=init, name="dense")(x)
        self.sow("intermediates", "act", Log(x, "max"))
        return record("/".join((*self.path, "size")), x, "rms")


class Model(nn.Module):
    repeats: int = 1

    @nn.compact
    def __call__(self, x):
        block = Block(name="block")
        for _ in range(self.repeats):
            x = block(x)
        return x


class TrainState(train_state.TrainState):
    loss: Log


@pytest.fixture(scope="module")
def variables():
    return Model().init(jax.random.key(0), X)


def test_a_train_state_with_sown_and_recorded_values(variables):
    def step(state):
        def loss(params):
            y, sown = state.apply_fn({"params": params}, X, mutable="intermediates")
            return (y**2).mean(), sown

        (value, sown), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, loss=Log(value)), sown

    tx = watch_optimizer(optax.sgd(0.1))
    state = TrainState.create(
        apply_fn=Model().apply, params=variables["params"], tx=tx, loss=Log(jnp.zeros(()))
    )
    tracker = JaxLogTracker(step_key="step")
    tracker.jit(step)(state.replace(step=10))
    [(label, row)] = rows(tracker).items()
    y = X @ np.ones((3, 3))
    expected = {
        "loss": (y**2).mean(),
        "intermediates/block/act": y.max(),
        "block/size": np.sqrt((y**2).mean()),
        "opt_state/params/block/dense/kernel/norm": 3,
        "opt_state/grads/block/dense/kernel/norm": np.linalg.norm(X.T @ y / 6),
    }
    assert label == 11
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_value_sown_twice_has_a_key_for_each_call(variables):
    _, sown = Model(repeats=2).apply(variables, X, mutable="intermediates")
    assert list(named_logs(sown)) == ["intermediates/block/act/0", "intermediates/block/act/1"]


def test_captured_outputs_are_named_after_their_modules(variables):
    y, sown = Model().apply(variables, X, capture_intermediates=True)
    modules = ["intermediates", "intermediates/block", "intermediates/block/dense"]
    assert row_of(Log(sown, "max")) == dict.fromkeys([*modules, "intermediates/block/act"], y.max())
    assert set(watch(sown)) == {"global_norm", *(f"{module}/norm" for module in modules)}


def test_a_tuple_of_one_elsewhere_keeps_its_index():
    assert list(named_logs({"layers": (Log(1.0),), "__call__": Log(1.0)})) == ["__call__", "layers/0"]


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.jit, nn.remat], ids=["plain", "jit", "remat"])
def test_each_layer_of_a_scan_counts_once(lift):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            record("layers", 1, "sum")
            return record("act", x * self.param("gain", lambda key: 2.0), "sum"), None

    model = nn.scan(lift(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    gradient = jax.grad(lambda params: model.apply(params, 1.0, None)[0])
    assert totals(gradient, {"params": {"gain": jnp.full(3, 2.0)}}) == {"layers": (3, 3), "act": (14, 3)}
