"""Which W&B run a folder gets, and that each value reaches it once. The real client talks to a loopback server."""

import collections
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import wandb

from integrations.wandb_server import connected
from jaxlog_tracking import (
    Histogram,
    Image,
    JaxLogError,
    JaxLogTracker,
    Row,
    Table,
    WandbBackend,
    cli,
    read_run,
)
from jaxlog_tracking.backends import wandb_history
from jaxlog_tracking.runs.format import read_manifest, write_manifest
from tests.runs.outputs import Driver, Recorder, wait_until


@pytest.fixture
def server(monkeypatch):
    with connected(monkeypatch) as server:
        yield server


def sync(*options, folder="run"):
    return cli.main(["sync", folder, "--to", "wandb", *options])


def train(x, backend=None, **options):
    with Driver(backend or WandbBackend(), **options) as run:
        run.write(run.tracker.step + 1, x=x)
    return run.notices


def values(run, key="x"):
    return [value for _, value in run.series(key)]


def forget_delivery(folder):
    """A kill leaves no note of what arrived."""
    manifest = read_manifest(Path(folder))
    manifest.delivered.clear()
    write_manifest(Path(folder), manifest)


def test_no_history_sends_a_value_twice_or_loses_one(server, monkeypatch):
    monkeypatch.setattr(wandb_history, "_PAGE_ROWS", 6)
    for seed in range(6):
        rng, numbers, folder = random.Random(seed), itertools.count(), f"run{seed}"
        scale = rng.choice([None, 10])
        for backend in ["wandb", *rng.choices(["wandb", "csv"], k=2), "wandb"]:
            with JaxLogTracker(backend, dir=folder, resume=True, every=2, exclude="time/*") as tracker:
                for call in ["write", *rng.choices(["log", "log", "write", "late", "phase"], k=6)]:
                    value = {rng.choice("abc"): float(next(numbers))}
                    if call == "log":
                        tracker.log({"loss": float(next(numbers))}, scale and scale * (tracker.step + 1))
                    elif call == "phase":
                        with tracker.phase("eval"):
                            tracker.log(value)
                    else:
                        tracker.write(value, rng.randint(0, tracker.step) if call == "late" else None)
            if backend == "wandb" and rng.random() < 0.5:
                forget_delivery(folder)
        assert not sync(folder=folder)
        stored, kept = server.runs[read_manifest(Path(folder)).backends["wandb"]["id"]], read_run(folder)
        for key in set(kept.keys) - {"time/count"}:
            sent = collections.Counter(stored.series(key))
            assert set(sent.values()) == {1}, (seed, key, sent)
            assert set(sent) >= set(zip(*kept.series(key), strict=True)), (seed, key)


def test_a_step_that_was_added_to_elsewhere_sends_only_what_is_new(server):
    old = {"nan": float("nan"), "spread": Histogram([0, 1], [2]), "picture": Image(np.eye(2)), "x": 1}
    with Driver(WandbBackend()) as run:
        run.write(1, old)
        run.write(2, x=2)
    with Driver(resume=True) as run:
        run.write(1, score=0.5)
    assert not sync()
    assert [sorted(key for key in row if key[0] != "_") for row in server.run.history[2:]] == [
        ["score", "step"]
    ]


def test_a_backend_that_is_slow_to_start_reads_only_the_kept_rows():
    class Slow(Recorder):
        def start(self, run):
            wait_until(lambda: "new" in Path("run/metrics.csv").read_text())
            self.rows += run.read_rows(0)

    train(1, Recorder())
    with Driver(backend := Slow(), resume=True) as run:
        run.write(1, new=2, picture=Image(np.eye(2)))
    assert [list(row.values) for row in backend.rows] == [["x"], ["new", "picture"]]


def test_a_refused_entity_or_project_can_be_corrected(server, monkeypatch):
    for options in ({"backend": "wandb", "project": "a/b"}, {"backend": WandbBackend(project="p" * 129)}):
        with pytest.raises(JaxLogError, match="W&B would refuse this project"):
            JaxLogTracker(**options)
    assert "entity typo not found" in train(1, WandbBackend(entity="typo"))[0]
    assert not train(2, WandbBackend(entity="mine"), resume=True)
    assert not train(3, WandbBackend(entity="user"), resume=True, project="moved")
    assert (values(server.run), server.run.fields["entity"]) == ([1, 2, 3], "mine")
    assert server.run.fields["project"] != "moved"

    train(4, Recorder(), dir="local", project="a/b")
    assert not train(5, dir="local", project="b", resume=True)
    train(6, WandbBackend(entity="typo", mode="offline"), dir="offline")
    monkeypatch.setenv("WANDB_ENTITY", "user")
    wandb.teardown()
    assert not sync(folder="offline")
    _, local, offline = server.runs.values()
    assert (values(local), local.fields["project"]) == ([4, 5], "b")
    assert (values(offline), offline.fields["entity"]) == ([6], "user")


def test_the_environments_id_names_one_run_and_its_name_is_a_default(server, monkeypatch):
    for name, value in {"RUN_ID": "job", "NAME": "from-env", "RESUME": "allow"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert not train(1) + train(2, resume=True) + train(3, dir="other", name="given")
    for again in (lambda: train(4, overwrite=True), lambda: sync("--again")):
        monkeypatch.setattr("jaxlog_tracking.backends.wandb_start._claims", {})  # As in a new process.
        assert not again()
    found = [(run.fields["displayName"], values(run)) for run in server.runs.values()]
    assert found == [("from-env", [1, 2]), ("given", [3]), ("from-env", [4]), ("from-env", [4])]
    monkeypatch.setattr("jaxlog_tracking.backends.wandb_start._claims", {})
    assert not train(5, dir="elsewhere", start_step=2)
    assert server.runs["job"].series("x") == [(1, 1), (2, 2), (3, 5)]
    for folder in ("offline/a", "offline/b"):
        monkeypatch.setattr("jaxlog_tracking.backends.wandb_start._claims", {})
        train(6, WandbBackend(mode="offline"), dir=folder)
    assert [read_manifest(Path("offline", name)).backends["wandb"]["id"] == "job" for name in "ab"] == [
        True,
        False,
    ]


# wandb leaves a sweep's config file open.
@pytest.mark.filterwarnings("ignore:unclosed file.*yaml:ResourceWarning")
@pytest.mark.parametrize("is_active", [False, True])
def test_a_sweeps_run_gets_the_mean_and_each_replica_a_run(server, monkeypatch, capsys, is_active):
    Path("sweep.yaml").write_text(json.dumps({"lr": {"value": 0.1}, "seed": {"value": 7}}))
    for name, value in {"SWEEP_ID": "s", "RUN_ID": "trial", "SWEEP_PARAM_PATH": "sweep.yaml"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("WANDB_SILENT", "false")
    monkeypatch.setattr(
        "jaxlog_tracking.backends.delivery.QUEUE_BYTES", 0
    )  # All but one row come from the folders.
    if is_active:
        wandb.init()
    config = [{"lr": 0.1, "seed": seed, "depth": 2} for seed in (7, 8)]
    with Driver(WandbBackend(), replicas=2, config=config, project="p") as run:
        for step in (1, 2, 3):
            run.write_rows([Row(step, 1.7e9, {"x": step}), Row(step, 1.7e9, {"x": 2 * step, "y": 1})])
    wandb.finish()
    found = {
        name: (values(one), one.config["seed"], one.config["depth"], one.fields.get("sweep"))
        for name, one in server.runs.items()
    }
    assert found == {
        "trial": ([1.5, 3, 4.5], 7, 2, "s"),
        "trial-0": ([1, 2, 3], 7, 2, None),
        "trial-1": ([2, 4, 6], 8, 2, None),
    }
    assert (values(server.runs["trial"], "y"), run.notices) == ([1, 1, 1], [])
    assert "ignor" not in capsys.readouterr().err.lower()


def test_a_row_over_the_size_limit_arrives_in_parts_and_a_lost_part_is_sent_alone(server):
    backend = WandbBackend(settings={"x_file_stream_max_line_bytes": 20_000})
    wide = {f"h{i}": Histogram.from_values(np.arange(99) / 7) for i in range(20)}
    wide |= {f"{'損' * 50}{i}": i for i in range(200)}
    with Driver(backend) as run:
        run.write(1, wide)
    lines = server.run.lines["wandb-history.jsonl"]
    del lines[max(lines)]
    forget_delivery("run")
    assert not sync()
    assert [len(server.run.series(key)) for key in wide] == [1] * len(wide)
    with Driver(backend, dir="other") as run:
        run.write(1, {"k" * 30_000: 1})
    assert "too long" in run.notices[0]


def test_a_deleted_run_is_no_outage(server):
    train(1)
    server.delete(*server.runs)
    (notice,) = train(2, WandbBackend(settings={"init_timeout": 1}), resume=True)
    assert "was deleted in W&B" in notice
    assert notice.endswith("--to wandb --again")
    assert not sync("--again")
    assert values(server.run) == [1, 2]


def test_keys_with_special_characters_keep_the_step_axis(server):
    keys = ["a.b", "a*b", "*", "a\\.b", "_hidden", "a[0]"]
    with wandb.init() as mine:
        with Driver(WandbBackend()) as run:
            run.write(5, dict.fromkeys(keys, 1))
        mine.log({"all mine": 1})
    sent = [key for key, value in server.run.history[0].items() if value == 1]
    assert sorted(sent) == sorted(["a.b", "a%2Ab", "%2A", "a%5C.b", "_hidden", "a[0]"])
    assert [server.run.axis(key) for key in [*sent, "all mine"]] == ["step"] * 6 + ["_step"]


def test_tags_notes_and_edits_arrive_and_leave_other_tags_alone(server, capsys):
    train(1, WandbBackend(tags=["option"]), tags=["a", "b", "x" * 100], notes="first")
    fields = server.run.fields
    assert (fields["tags"][:3], len(fields["tags"][3]), fields["notes"]) == (
        ["option", "a", "b"],
        64,
        "first",
    )
    fields["tags"] = ["from the page", *fields["tags"][:3]]
    cli.main(
        ["edit", "run", "--untag", "a", "--untag", "x" * 100, "--tag", "c", "--name", "new", "--notes", "two"]
    )
    assert "jaxlog sync run --to wandb" in capsys.readouterr().out
    assert sync() == 0
    assert fields["tags"] == ["from the page", "option", "b", "c"]
    assert (fields["notes"], fields["displayName"], values(server.run)) == ("two", "new", [1])


def test_a_fork_is_a_run_of_its_own_with_the_whole_curve(server):
    train(1, dir="parent")
    train(2, fork_from="parent")
    assert [values(run) for run in server.runs.values()] == [[1], [1, 2]]


def test_a_long_key_of_a_table_fits_the_name_of_its_artifact(server):
    keys = ["a" * 150, "a" * 149 + "b", "deep/" * 30 + "c"]
    with Driver(WandbBackend(id="i" * 40)) as run:
        run.write(1, dict.fromkeys(keys, Table({"x": [1]})))
    (row,) = server.run.history
    assert run.notices == []
    assert [value["_type"] for value in row.values() if isinstance(value, dict)] == ["table-file"] * 3
