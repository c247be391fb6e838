"""One data-parallel training script, run as several processes on this machine and as one.

    python examples/many_hosts.py --processes 4

Only `join` knows how many processes there are. On a cluster it is just `jax.distributed.initialize()`.
"""

import argparse
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlog_tracking import JaxLogTracker, record
from jaxlog_tracking.testing import assert_runs_close


def join(port, processes, index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, processes, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )


def loss(w, x):
    errors = record("error", x @ w - x.sum(1), ("rms", "max"))
    return record("loss", jnp.mean(errors**2))


def train(folder):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    rng = np.random.default_rng(0)

    def batch():
        x = rng.normal(size=(48, 8)).astype(np.float32)
        return jax.make_array_from_callback(
            x.shape, NamedSharding(mesh, PartitionSpec("data")), x.__getitem__
        )

    with JaxLogTracker(dir=folder, overwrite=True, every=10) as tracker:
        step = tracker.jit(lambda w, x: w - 0.02 * jax.grad(loss)(w, x))
        w = np.zeros(8, np.float32)
        for _ in range(50):
            w = step(w, batch())
        with tracker.phase("eval") as evaluation:
            tracker.jit(loss)(w, batch())
    print(
        f"process {jax.process_index()} of {jax.process_count()}: eval loss {evaluation.result['loss']:.5f}"
    )


def launch(processes, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, __file__, f"--processes={processes}", f"--dir={folder}", f"--port={port}"]
    children = [subprocess.Popen([*command, f"--index={index}"]) for index in range(processes)]
    codes = [child.wait() for child in children]
    if any(codes):
        sys.exit(f"The processes ended with the codes {codes}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=4, choices=[2, 3, 4])  # each divides the batch
    parser.add_argument("--dir", default="runs/many_hosts")
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--index", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.index is not None:
        join(args.port, args.processes, args.index)
        train(args.dir)
        return
    launch(args.processes, f"{args.dir}/several")
    join(None, 1, 0)
    train(f"{args.dir}/one")
    assert_runs_close(f"{args.dir}/several", f"{args.dir}/one", rtol=1e-4, atol=1e-6)
    print(f"The run of {args.processes} processes matches the run of one.")


if __name__ == "__main__":
    main()
