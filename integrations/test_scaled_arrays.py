"""An interpreter that runs a function on scaled arrays, as in low-precision training, and logs them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxlog_tracking import JaxLogTracker, Log, collect, debug_callback, read_run, record, register_value


class Scaled(NamedTuple):
    """Stands for `data * scale`."""

    data: jax.Array
    scale: jax.Array

    def to_array(self):
        return self.data.astype(jnp.float32) * self.scale


register_value(Scaled, Scaled.to_array)


def add(x, y):
    scale = jnp.maximum(x.scale, y.scale)
    return Scaled(sum(z.data * (z.scale / scale).astype(z.data.dtype) for z in (x, y)), scale)


RULES = {
    "add": add,
    "mul": lambda x, y: Scaled(x.data * y.data, x.scale * y.scale),
    "neg": lambda x: Scaled(-x.data, x.scale),
}


def on_scaled_arrays(fn):
    def interpreted(*args):
        jaxpr = jax.make_jaxpr(fn)(*[arg.data for arg in args]).jaxpr
        values = dict(zip(jaxpr.invars, args, strict=True))

        def read(atom):
            return (
                Scaled(jnp.float16(1), jnp.float32(atom.val)) if isinstance(atom, Literal) else values[atom]
            )

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if eqn.primitive.name == "jaxlog_debug_callback":
                debug_callback(eqn.params["callback"], *operands, ordered=eqn.params["ordered"])
            else:
                values[eqn.outvars[0]] = RULES[eqn.primitive.name](*operands)
        return read(jaxpr.outvars[0])

    return interpreted


# Its square is far beyond the range of float16.
X = Scaled(jnp.array([1.0, 2.0], jnp.float16), jnp.float32(4096))


def test_the_callback_receives_scaled_arrays_whole_and_in_order():
    seen = []

    def fn(x):
        debug_callback(
            lambda tree, note: seen.append((note, tree["x"])), {"x": x}, note="input", ordered=True
        )
        y = x * x * 2
        debug_callback(lambda y: seen.append(("square", y)), y, ordered=True)
        return y + -(x * x)

    result = jax.jit(on_scaled_arrays(fn))(X)
    jax.effects_barrier()
    np.testing.assert_array_equal(result.to_array(), [4096**2, 8192**2])
    assert [(note, type(x), type(x.data)) for note, x in seen] == [
        ("input", Scaled, np.ndarray),
        ("square", Scaled, np.ndarray),
    ]
    assert [(x.data.tolist(), x.scale) for _, x in seen] == [([1, 2], 4096), ([1, 4], 2 * 4096**2)]


def test_a_scaled_array_logs_under_one_key():
    square = on_scaled_arrays(lambda x: x * x)
    result, logs = jax.jit(collect(lambda x: record("recorded", square(x), "max")))(X)
    with JaxLogTracker(dir="run") as tracker:
        tracker.log(({"logged": Log(result)}, logs))
    run = read_run("run")
    assert [key for key in run.keys if not key.startswith("time/")] == ["logged", "recorded"]
    assert run.series("logged")[1].tolist() == [2.5 * 4096**2]
    assert run.series("recorded")[1].tolist() == [4 * 4096**2]
