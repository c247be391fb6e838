import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxlog_tracking import (
    JaxLogTracker,
    JaxLogWarning,
    Log,
    collect,
    named_logs,
    record,
    watch,
    watch_optimizer,
)
from tests.tracker.helpers import row_of, rows

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


class Block(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 3, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        self.peak = nnx.Intermediate(Log(jnp.zeros(()), "max"))

    def __call__(self, x):
        x = record("act", self.linear(x), "rms", at=self)
        self.peak.set_value(Log(x.max(), "max"))
        return x


class Model(nnx.Module):
    def __init__(self):
        self.blocks = nnx.List([Block(), Block()])

    def __call__(self, x):
        return self.blocks[1](self.blocks[0](x))


def loss(model):
    return (model(X) ** 2).mean()


def setup():
    model = Model()
    tx = watch_optimizer(optax.inject_hyperparams(optax.sgd)(learning_rate=2**-7, momentum=0.5))
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def check_two_steps(found):
    """Against the same two steps in NumPy."""
    first = second = np.ones((3, 3))
    for row in found[1], found[2]:
        hidden = X @ first
        y = hidden @ second
        grads = X.T @ (y / 6) @ second.T, hidden.T @ (y / 6)
        expected = {
            "blocks/0/act": np.sqrt((hidden**2).mean()),
            "blocks/1/act": np.sqrt((y**2).mean()),
            "blocks/1/peak": y.max(),
            "opt_state/grads/blocks/0/linear/kernel/norm": np.linalg.norm(grads[0]),
            "opt_state/params/blocks/1/linear/kernel/norm": np.linalg.norm(second),
            "opt_state/learning_rate": 2**-7,
        }
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)
        assert not [key for key in row if "value" in key]
        first, second = first - 2**-7 * grads[0], second - 2**-7 * grads[1]


def test_record_inside_nnx_jit_under_tracker_jit():
    @nnx.jit
    def update(model, optimizer):
        optimizer.update(model, nnx.grad(loss)(model))

    tracker = JaxLogTracker(every=1)

    @tracker.jit
    def step(model, optimizer):
        update(model, optimizer)
        return model, optimizer

    step(*step(*setup()))
    check_two_steps(rows(tracker))


def test_collect_inside_nnx_jit():
    @nnx.jit
    def step(model, optimizer):
        (grads, changed), logs = collect(lambda model: (nnx.grad(loss)(model), nnx.state(model)))(model)
        nnx.update(model, changed)
        optimizer.update(model, grads)
        return logs

    model, optimizer = setup()
    tracker = JaxLogTracker(every=1)
    for _ in range(2):
        logs = step(model, optimizer)
        tracker.log((model, optimizer, logs))
    check_two_steps(rows(tracker))


def test_collect_warns_of_changes_that_it_loses_and_of_no_others():
    def train(model, optimizer):
        optimizer.update(model, nnx.grad(loss)(model))

    with pytest.warns(JaxLogWarning, match="changes NNX variables in place .*OptState"):
        jax.eval_shape(collect(train), *setup())
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    with pytest.warns(JaxLogWarning, match=r"\(BatchStat\)"):
        jax.eval_shape(collect(lambda norm: norm(X)), norm)
    jax.eval_shape(collect(lambda norm: (norm(X), norm)), norm)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: nnx.jit(f),
        lambda f: nnx.remat(f),
        lambda f: nnx.grad(f),
        lambda f: lambda norm: nnx.cond(X.sum() > 0, f, lambda _: 0.0, norm),
        lambda f: lambda norm: nnx.fori_loop(0, 2, lambda _, norm: (f(norm), norm)[1], norm) and None,
        lambda f: lambda norm: nnx.scan(lambda norm, _: (norm, f(norm)))(norm, X)[1],
        lambda f: nnx.vmap(f, in_axes=None, axis_size=2),
    ],
)
def test_collect_sees_through_the_transforms_of_nnx_what_has_changed(transform):
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    norm.rngs, norm.setting = nnx.Rngs(0), nnx.Variable(0.5)

    def run(is_frozen):
        jax.eval_shape(lambda: collect(transform(lambda norm: norm(X, is_frozen).sum()))(norm))

    run(is_frozen=True)
    with pytest.warns(JaxLogWarning, match=r"\(BatchStat\)"):
        run(is_frozen=False)


def test_a_module_and_its_state_have_the_same_keys():
    model = Model()
    assert list(named_logs(model)) == list(named_logs(nnx.state(model))) == ["blocks/0/peak", "blocks/1/peak"]
    kernels = {f"blocks/{i}/linear/kernel/norm" for i in (0, 1)}
    assert set(watch(model)) == set(watch(nnx.state(model, nnx.Param))) == {*kernels, "global_norm"}


def test_sown_intermediates():
    class Sower(nnx.Module):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "act", Log(x, "max"))
            self.sow(nnx.Intermediate, "plain", x)
            return x

    model = nnx.Sequential(Sower())
    _, sown = nnx.capture(model, nnx.Intermediate)(jnp.array([1.0, 3.0]))
    assert row_of(sown) == {"layers/0/act": 3}
    assert row_of(Log(sown)) == {"layers/0/act": 3, "layers/0/plain": 2}


def test_the_counter_of_a_random_stream_is_not_watched():
    model = nnx.Sequential(Block(), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    model(X)
    assert row_of(watch(model)) == {"layers/0/linear/kernel/norm": 3, "global_norm": 3}


class Busy(nnx.Module):
    """Has all that a step can change: tied parameters, batch statistics, a random stream and attributes."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.tied, self.drop = self.first, nnx.Dropout(0.5, rngs=rngs)
        self.frozen = nnx.Variable(jnp.ones(3))

    def __call__(self, x, sows):
        y = self.tied(self.drop(self.norm(self.first(x)))) * self.frozen[...]
        if sows:
            self.norm.seen = nnx.Intermediate(y.sum())
        return record("loss", (y**2).mean())


@pytest.mark.parametrize(
    ("sows", "donate", "backend"), [(0, (), "csv"), (1, (), "csv"), (0, (0, 1), "csv"), (0, (), "none")]
)
def test_tracker_jit_changes_objects_in_place_as_nnx_jit_does(sows, donate, backend):
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x, sows))(model))

    def trained(jit):
        model = Busy()
        optimizer = nnx.Optimizer(model, watch_optimizer(optax.adam(0.1)), wrt=nnx.Param)
        kernel, compiled = model.first.kernel, jit(step)
        for _ in range(3):
            compiled(model, optimizer, X)
        assert model.tied.kernel is model.first.kernel is kernel
        return jax.tree.leaves((nnx.state(model, nnx.Not(nnx.RngKey)), optimizer.step))

    with JaxLogTracker(backend, every=1) as tracker:
        found = trained(lambda step: tracker.jit(step, donate_argnums=donate))
    for ours, theirs in zip(found, trained(nnx.jit), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert backend == "none" or {"loss", "opt_state/grads/global_norm"} <= set(tracker.latest)
