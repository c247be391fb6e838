"""Log the firing rates of a spiking network, and fit its input gain so that it fires at a chosen rate.

python examples/spiking_network.py --target 30
"""

import argparse

import jax
import jax.numpy as jnp

from jaxlog_tracking import JaxLogTracker, Log, stateful
from jaxlog_tracking.stateful import LogState, ParamState, ShortTermState, states

DT = 0.001  # seconds


@jax.custom_jvp
def spike(excess):
    return (excess > 0).astype(excess.dtype)


@spike.defjvp
def surrogate_gradient(primals, tangents):
    """The true derivative is zero wherever it exists, so a smooth bump stands in for it."""
    (excess,), (tangent,) = primals, tangents
    return spike(excess), tangent / (1 + 5 * jnp.abs(excess)) ** 2


class Population:
    """Leaky integrate-and-fire neurons, with a threshold of 1."""

    def __init__(self, size, tau, key):
        self.tau = tau
        self.voltage = ShortTermState(jax.random.uniform(key, (size,)))
        self.spikes = ShortTermState(jnp.zeros(size))
        self.rate = LogState(0.0)  # Hz

    def step(self, current):
        voltage = self.voltage.value + DT / self.tau * (current - self.voltage.value)
        self.spikes.value = spike(voltage - 1)
        self.voltage.value = voltage * (1 - jax.lax.stop_gradient(self.spikes.value))
        self.rate.value = self.spikes.value.mean() / DT


class Network:
    def __init__(self, size, key):
        keys = jax.random.split(key, 3)
        self.excitatory = Population(size, 0.02, keys[0])
        self.inhibitory = Population(size // 4, 0.01, keys[1])
        self.gain = ParamState(1.0)
        self.key = ShortTermState(keys[2])

    def step(self):
        """One millisecond."""
        self.key.value, key = jax.random.split(self.key.value)
        drive = self.gain.value + jax.random.normal(key, self.excitatory.voltage.value.shape)
        self.excitatory.step(drive - 2 * self.inhibitory.spikes.value.mean())
        self.inhibitory.step(0.8 + 15 * self.excitatory.spikes.value.mean())

    def mean_rate(self, steps):
        """Advance by `steps` in one `lax.scan`, with the cells as its carry."""
        _, changing = states(self).split(ParamState)

        def body(values, _):
            changing.assign_values(values)
            self.step()
            return changing.collect_values(), self.excitatory.rate.value

        values, rates = jax.lax.scan(body, changing.collect_values(), length=steps)
        changing.assign_values(values)
        return rates.mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=400, help="excitatory neurons")
    parser.add_argument("--target", type=float, default=30.0, help="their rate in Hz")
    parser.add_argument("--rounds", type=int, default=30, help="of 100 ms and one gradient step each")
    parser.add_argument("--backend", default="csv")
    parser.add_argument("--dir")
    args = parser.parse_args(argv)

    net = Network(args.size, jax.random.key(0))
    params = states(net).subset(ParamState)

    def loss():
        return (net.mean_rate(200) / args.target - 1) ** 2

    @stateful.jit
    def fit():
        gradients, value = stateful.grad(lambda: (loss(),) * 2, params, has_aux=True)()
        for name, cell in params.items():
            cell.value -= 0.1 * gradients[name]
        return value

    step = stateful.jit(net.step)
    with JaxLogTracker(args.backend, dir=args.dir, config=args, every=100) as tracker:
        for _ in range(args.rounds):
            tracker.log({"loss": Log(fit()), "gain": Log(net.gain.value)}, advance=False)
            for _ in range(100):
                step()
                tracker.log(states(net))  # excitatory/rate and inhibitory/rate

    print(f"gain {tracker.latest['gain']:.2f} gives {tracker.latest['excitatory/rate']:.1f} Hz")


if __name__ == "__main__":
    main()
