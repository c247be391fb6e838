"""Finding runs on a bucket."""

import pytest

from integrations.runs.test_buckets import s3  # noqa: F401
from jaxlog_tracking import JaxLogTracker, JaxLogWarning, read_runs


@pytest.mark.parametrize("root", ["s3://bucket/listed", "memory://listed"])
def test_finished_and_live_runs_are_found_below_a_url(root, s3):  # noqa: F811
    def listed(path):
        return read_runs(f"{root}{path}").summary()[["name", "status", "x"]].values.tolist()

    with JaxLogTracker("csv", dir=f"{root}/old/done") as tracker:
        tracker.write({"x": 1})
    with JaxLogTracker("csv", dir=f"{root}/live", replicas=2) as tracker:
        for replica in range(2):
            tracker.write({"x": 2 + replica}, replica=replica)
        tracker.flush()
        live, done = [["live-0", "running", 2], ["live-1", "running", 3]], [["done", "finished", 1]]
        assert listed("") == live + done
        assert listed("/li*") == listed("/live") == live
        assert listed("/*/d?ne") == done
        assert listed("/live/replica_1") == live[1:]
        with pytest.warns(JaxLogWarning, match="no run in or below"):
            assert len(read_runs(f"{root}/none*", f"{root}/old")) == 1
