"""Histograms built on the device arrive in W&B and TensorBoard as native ones."""

import jax.numpy as jnp
import numpy as np

from integrations.tensorboard_readers import accumulated
from integrations.wandb_server import connected
from jaxlog_tracking import JaxLogTracker, Log, record

X = np.random.default_rng(0).normal(1, 0.01, (2, 500)).astype(np.float32)


def test_from_log_record_and_scan(monkeypatch):
    with connected(monkeypatch) as server:
        with JaxLogTracker(["wandb", "tensorboard"], dir="run", every=2) as tracker:
            step = tracker.jit(lambda x: record("x", x, "histogram"))
            for x in X:
                tracker.log({"x": Log(jnp.asarray(x), "histogram")})
            for x in X:
                step(x)
            tracker.scan(lambda _, x: (None, {"x": Log(x, "histogram")}), None, X)
        in_wandb = [row["x"] for row in server.run.history]

    counts, edges = tracker.latest["x"].counts.tolist(), tracker.latest["x"].edges.tolist()
    assert counts == np.histogram(X.astype(np.float64), edges)[0].tolist()
    assert in_wandb == [{"_type": "histogram", "bins": edges, "values": counts}] * 3
    events = accumulated(tracker.dir).Histograms("x")
    assert [event.step for event in events] == [2, 4, 6]
    for found in (event.histogram_value for event in events):
        assert (found.num, found.min, found.max) == (X.size, X.min(), X.max())
        assert (found.bucket, found.bucket_limit) == (counts, edges[1:])
