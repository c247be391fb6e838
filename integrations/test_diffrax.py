"""`record` in a vector field, against a host callback that sees each evaluation."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlog_tracking import JaxLogTracker, record


def solve(rate, see, **options):
    def field(t, y, rate):
        see(y)
        return -rate * y

    term, controller = diffrax.ODETerm(field), diffrax.PIDController(rtol=1e-3, atol=1e-6)
    solution = diffrax.diffeqsolve(
        term, diffrax.Heun(), 0, 1, 0.1, 1.0, rate, stepsize_controller=controller, **options
    )
    return solution.ys[0]


def recorded(rate, **options):
    return solve(rate, lambda y: (record("y", y), record("evaluations", 1, "sum")), **options)


def backsolved(fn):
    return jax.grad(lambda rate: fn(rate, adjoint=diffrax.BacksolveAdjoint()))


@pytest.fixture(scope="module")
def states_seen():
    seen = []
    watched = jax.jit(lambda rate: solve(rate, lambda y: jax.debug.callback(seen.append, y)))

    def run(rates):
        seen.clear()
        for rate in np.ravel(rates):
            watched(rate).block_until_ready()
        jax.effects_barrier()
        return np.array(seen)

    return run


@pytest.mark.slow(every_jax=True)
@pytest.mark.parametrize(
    ("transform", "rates", "sign"),
    [(jax.grad, 2.0, -1), (jax.vmap, [0.5, 4.0], 1), (backsolved, 2.0, -1)],
    ids=[
        "a checkpointed backward pass",
        "solves of different lengths",
        "only the forward solve of an adjoint",
    ],
)
def test_each_evaluation_counts_once(transform, rates, sign, states_seen):
    rates = np.float32(rates)
    with JaxLogTracker() as tracker:
        result = tracker.jit(transform(recorded))(jnp.asarray(rates))
    seen = states_seen(rates)
    np.testing.assert_allclose(result, sign * np.exp(-rates), rtol=0.02)
    assert tracker.latest["evaluations"] == len(seen) > 20
    assert tracker.latest["y"] == pytest.approx(seen.mean(), rel=1e-4)
