"""Dense layers and stacks of them, in both libraries, with the places at which knobs act."""

import equinox as eqx
import flax.linen as nn
import jax

from benchmarks.diagnosis.knobs import FIRST, MIDDLE, layer_input, layer_output


class EquinoxLayer(eqx.Module):
    weight: jax.Array
    bias: jax.Array

    def __init__(self, inputs, outputs, key):
        self.weight = jax.random.normal(key, (inputs, outputs)) / inputs**0.5
        self.bias = jax.numpy.zeros(outputs)

    def __call__(self, x, part, knobs):
        return layer_output(jax.nn.relu(x @ self.weight + self.bias), part, knobs)


class EquinoxMLP(eqx.Module):
    """Two hidden layers with ReLU."""

    layers: list[EquinoxLayer]
    head: eqx.nn.Linear

    def __init__(self, inputs, width, outputs, key):
        first, middle, head = jax.random.split(key, 3)
        self.layers = [EquinoxLayer(inputs, width, first), EquinoxLayer(width, width, middle)]
        self.head = eqx.nn.Linear(width, outputs, key=head)

    def __call__(self, x, knobs):
        for part, layer in zip((FIRST, MIDDLE), self.layers, strict=True):
            x = layer_input(layer(x, part, knobs), part, knobs)
        return jax.vmap(self.head)(x) * knobs.output_scale


class LinenLayer(nn.Module):
    width: int
    part: int

    @nn.compact
    def __call__(self, x, knobs):
        kernel = self.param(
            "kernel", nn.initializers.variance_scaling(2, "fan_in", "normal"), (x.shape[-1], self.width)
        )
        bias = self.param("bias", nn.initializers.zeros, self.width)
        return layer_output(nn.tanh(x @ kernel + bias), self.part, knobs)


def linen_torso(x, width, knobs):
    """Two hidden layers with tanh, `hidden_0` and `hidden_1`, in the module that calls this."""
    for part in FIRST, MIDDLE:
        x = layer_input(LinenLayer(width, part, name=f"hidden_{part}")(x, knobs), part, knobs)
    return x


def dense(outputs, name, variance=1.0, **options):
    """`nn.Dense`, drawn from a plain normal distribution, which compiles faster than the truncated one."""
    init = nn.initializers.variance_scaling(variance, "fan_in", "normal")
    return nn.Dense(outputs, kernel_init=init, name=name, **options)
