import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import stateful
from jaxlog_tracking.stateful import ParamState, State, StateTrace, states


class Model:
    def __init__(self):
        self.w = ParamState(3.0)
        self.unused = ParamState(jnp.ones(2))
        self.v = State(1.0)
        self.runs = 0

    def loss(self, x):
        self.runs += 1
        self.v.value = self.v.value + self.w.value * x
        return self.v.value**2


def same(f):
    return f


@pytest.mark.parametrize("outer", [same, stateful.jit])
@pytest.mark.parametrize("inner", [same, stateful.jit])
def test_gradients_and_writes(outer, inner):
    model = Model()
    gradient = outer(stateful.grad(inner(model.loss), states(model).subset(ParamState)))
    v = 1.0
    for w, x in [(3.0, 2.0), (0.5, 4.0), (1.0, 1.0)]:
        model.w.value = w
        gradients = gradient(x)
        v += w * x
        assert type(gradients) is dict
        assert (gradients["w"], gradients["unused"].tolist(), model.v.value) == (2 * v * x, [0, 0], v)
        assert not isinstance(model.v.value, jax.core.Tracer)


def test_an_inner_jit_is_not_traced_for_each_gradient():
    w, runs = ParamState(2.0), []

    @stateful.jit
    def power():
        runs.append(1)
        return jax.lax.scan(lambda c, _: (c * w.value, None), 1.0, length=3)[0]

    assert stateful.grad(power, {"w": w})()["w"] == 12
    traced, w.value = len(runs), 3.0
    assert stateful.grad(power, {"w": w})()["w"] == 27
    assert len(runs) == traced


def test_a_cached_inner_trace_does_not_hide_the_cell():
    w = ParamState(2.0)
    square = jax.jit(lambda: w.value**2)
    square()
    for value in (3.0, 4.0):
        w.value = value
        assert stateful.grad(square, {"w": w})()["w"] == 2 * value


def test_second_derivative():
    w = ParamState(2.0)
    first = stateful.grad(lambda: w.value**3, {"w": w})
    assert stateful.grad(lambda: first()["w"], {"w": w})()["w"] == 12


def test_the_gradient_is_for_the_value_before_the_call():
    model = Model()
    gradients, loss = stateful.grad(lambda: (model.loss(1.0),) * 2, {0: model.v, 1: model.v}, has_aux=True)()
    assert (gradients, loss, model.v.value) == ({0: 8, 1: 8}, 16, 4)


def test_a_module_in_a_cell():
    mlp = eqx.nn.MLP(2, "scalar", 2, 1, key=jax.random.key(0))
    cell, x = ParamState(mlp), jnp.ones(2)
    actual = stateful.grad(lambda: cell.value(x), {"mlp": cell})()["mlp"]
    jax.tree.map(np.testing.assert_allclose, actual, eqx.filter_grad(lambda mlp: mlp(x))(mlp))


def test_a_trace_sees_the_cells():
    model, offset = Model(), State(1.0)
    with StateTrace() as trace:
        stateful.grad(lambda: model.loss(offset.value), {"w": model.w})()
    assert dict(zip(trace.states, trace.types, strict=True)) == {
        model.w: "read",
        offset: "read",
        model.v: "write",
    }


def test_an_exception_changes_no_cell():
    model = Model()
    with pytest.raises(TypeError, match="scalar-output"):
        stateful.grad(model.loss, {"w": model.w})(jnp.ones(2))
    assert (model.w.value, model.v.value) == (3.0, 1.0)


def test_a_replaced_cell_is_an_error_and_not_a_zero():
    model = Model()
    gradient = stateful.grad(model.loss, states(model).subset(ParamState))
    model.w = ParamState(1.0)
    with pytest.raises(ValueError, match=r"wrt\['w'\] is not the cell"):
        gradient(1.0)


def test_bad_input():
    model = Model()
    with pytest.raises(TypeError, match="dict of cells"):
        stateful.grad(model.loss, model.w)
    with pytest.raises(TypeError, match="only cells"):
        stateful.grad(model.loss, {"w": 3.0})
    with pytest.raises(TypeError, match=r"'n' is State\(int\[\]\), which has no gradient"):
        stateful.grad(model.loss, {"n": State(1)})(1.0)
    with pytest.raises(TypeError, match="must return a pair"):
        stateful.grad(model.loss, {"w": model.w}, has_aux=True)(1.0)
    with pytest.raises(RuntimeError, match="Create the cell beforehand"):
        stateful.grad(lambda: setattr(model, "v", State(model.w.value)) or 0.0, {"w": model.w})()
