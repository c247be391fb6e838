"""No single call to a bucket, and no missing or leftover object, may cost a row in silence."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxlog_tracking import Image, JaxLogError, JaxLogWarning, Text, read_run, read_runs
from jaxlog_tracking.runs import remote, upload
from tests.runs.object_store import Store
from tests.runs.outputs import Driver, files
from tests.tracker.helpers import table

URL = "store://bucket/run"


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(upload, "_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(remote, "_downloads", {})
    return Store()


def session(store, node, steps, monkeypatch, *, killed=False, value=1, **options):
    """Write and flush a row for each step, on a node with a disk of its own. Returns the warnings."""
    monkeypatch.setenv("JAXLOG_DIR", node)
    with Driver(**{"dir": URL, "resume": True} | options) as run:
        for step in steps:
            run.write(step, x=value, **{"picture": Image(np.eye(2) / step)} if step % 4 == 0 else {})
            run.tracker.flush()
        run.tracker.flush()
        objects = dict(store.objects)
        if killed:
            shutil.copytree(node, "as it was")
    if killed:
        store.objects = objects
        shutil.rmtree(node)
        shutil.move("as it was", node)
    return run.notices


def rows(*stretches):
    return {step: {"x": value} for steps, value in stretches for step in steps}


def patches(store):
    return sorted(name for name in store.objects if "/.live/0" in name)


def history_with_fault(store, seed, number, fault, monkeypatch):
    """Runs, kills and rewinds, in which call `number` goes wrong. A start that is refused is tried again."""
    rng, expected, end = random.Random(seed), {}, 0
    store.faults[number] = fault
    for value, killed in enumerate([seed % 2 == 1, seed % 4 < 2, False]):
        start, node = rng.randint(end // 2, end), rng.choice("ab")
        options = {"killed": killed, "value": value, "start_step": start}
        steps, before = range(start + 1, start + 4), store.contents()
        try:
            notices = session(store, node, steps, monkeypatch, **options)
        except JaxLogError:
            assert store.contents() == before
            notices = session(store, node, steps, monkeypatch, **options)
        assert [notice for notice in notices if "Cannot upload" not in notice] == []
        expected, end = (
            {step: row for step, row in expected.items() if step <= start} | rows((steps, value)),
            steps[-1],
        )
        try:
            found = table(URL)
        except JaxLogError:
            found = table(URL)
        assert found == expected
    faults, store.faults = store.faults, {}
    assert end < 4 or [step for step, _ in read_run(URL).media("picture")] == list(range(4, end + 1, 4))
    return not faults


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 27))]
)
@pytest.mark.guarantee
def test_any_history_survives_any_one_call_that_goes_wrong(store, seed, monkeypatch):
    number, fault = random.Random(seed).randrange(300), ["fail", "drop", "fail late"][seed % 3]
    assert history_with_fault(store, seed, number, fault, monkeypatch)


def test_a_download_that_comes_back_empty_is_made_again(store, monkeypatch):
    session(store, "a", [4], monkeypatch)
    session(store, "a", [5], monkeypatch, killed=True)
    store.calls.clear()
    read_run(URL)
    for number in [number for number, name in enumerate(store.calls) if name == "get"]:
        remote._downloads.clear()
        store.calls, store.faults = [], {number: "drop"}
        run = read_run(URL)
        assert (store.faults, run.series("x")[0].tolist()) == ({}, [4, 5])
        assert run.media("picture") == [(4, Image(np.eye(2) / 4))]


@pytest.mark.parametrize("kept", [[0], [0, 1], [0, 2], [2], [0, 1, 2, 3]])
@pytest.mark.guarantee
def test_patches_that_outlive_their_run_hide_no_row(store, kept, monkeypatch):
    session(store, "a", range(1, 5), monkeypatch, killed=True)
    leftovers = {name: store.objects[name] for at, name in enumerate(patches(store)) if at in kept}
    session(store, "a", [5], monkeypatch)
    store.objects |= leftovers
    assert table(URL) == rows((range(1, 6), 1))
    session(store, "b", [6], monkeypatch, killed=True)
    assert table(URL) == rows((range(1, 7), 1))
    session(store, "c", [7], monkeypatch)
    assert (table(URL), patches(store)) == (rows((range(1, 8), 1)), [])


def test_a_user_who_may_not_delete_can_finish_and_resume(store, monkeypatch):
    store.may_delete = False
    for node, steps in ("a", [1, 2, 3]), ("b", [4]), ("a", [5]):
        assert session(store, node, steps, monkeypatch) == []
        assert table(URL) == rows((range(1, steps[-1] + 1), 1))


@pytest.mark.parametrize("damage", ["first patch", "middle patch", "cut patch", "cut table"])
@pytest.mark.guarantee
def test_a_gap_is_told_and_only_the_node_with_all_rows_may_resume(store, damage, monkeypatch):
    session(store, "a", [1, 2], monkeypatch)
    session(store, "a", [3, 4, 5], monkeypatch, killed=True)
    name = {"first patch": patches(store)[0], "cut table": "bucket/run/metrics.csv"}.get(
        damage, patches(store)[-2]
    )
    data, _ = store.objects.pop(name)
    if damage.startswith("cut"):
        store.put(name, data[:-3])
    with pytest.warns(JaxLogWarning, match="read only in part"):
        assert len(table(URL)) < 5
    before = store.contents()
    with pytest.raises(JaxLogError, match="cannot be resumed without losing rows"):
        session(store, "b", [6], monkeypatch)
    assert store.contents() == before
    session(store, "a", [6], monkeypatch, killed=True)
    assert table(URL) == rows((range(1, 7), 1))


@pytest.mark.parametrize("name", ["metrics.csv", "media.jsonl", "run.json"])
def test_a_local_copy_that_a_power_cut_shortened_does_not_shorten_the_run(store, name, monkeypatch):
    session(store, "a", range(1, 5), monkeypatch, killed=True, config={"lr": 1})
    (path,) = Path("a").glob(f"*/{name}")
    path.write_bytes(path.read_bytes()[:-30])
    session(store, "a", [5], monkeypatch)
    run = read_run(URL)
    assert (table(URL), len(run.media("picture")), run.config) == (rows((range(1, 6), 1)), 1, {"lr": 1})


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.guarantee
def test_of_two_writers_that_start_together_one_is_refused(store, resume, monkeypatch):
    if resume:
        session(store, "a", [1], monkeypatch, killed=True)
    winner = []

    def overtake(path):
        store.before_write = lambda path: None
        monkeypatch.setenv("JAXLOG_DIR", "winner")
        winner.append(Driver(dir=URL, resume=resume))

    store.before_write = overtake
    with pytest.raises(FileExistsError, match="has just begun"):
        session(store, "loser", [2], monkeypatch, value=2, resume=resume)
    with winner[0] as run:
        run.write(2, x=1)
    assert (run.notices, table(URL)) == ([], rows(([1, 2] if resume else [2], 1)))


def test_a_claim_without_a_run_holds_up_a_new_run_only_for_a_moment(store, monkeypatch):
    monkeypatch.setattr(upload, "_FIRST_PATCH_SECONDS", 0.01)
    store.put("bucket/run/.live/claims/000000", b"000000-ab")
    store.put(f"bucket/run/media/{'0' * 32}.png", b"")
    session(store, "a", [1], monkeypatch, resume=False)
    assert (table(URL), [name for name in store.objects if ".live" in name]) == (rows(([1], 1)), [])


@pytest.mark.parametrize("permission", ["objects", "prefix"])
def test_an_empty_bucket_needs_no_more_permission_than_the_run(store, permission, monkeypatch):
    store.permission = permission
    session(store, "a", [1], monkeypatch)
    assert table(URL) == rows(([1], 1))
    with pytest.raises(JaxLogError, match="Cannot reach"):
        session(store, "a", [1], monkeypatch, dir="store://absent/run")


@pytest.mark.parametrize("replicas", [None, 2])
def test_a_killed_run_on_a_mounted_bucket_is_read_whole_and_not_resumed_in_place(replicas):
    with Driver(dir=Path("live").absolute().as_uri(), replicas=replicas) as run:
        run.tracker.write({"x": 1, "note": Text("a")}, 1)
        run.tracker.flush()
        shutil.copytree("live", "mounted")
    folder = "mounted/replica_1" if replicas else "mounted"

    assert table(folder) == table(f"{folder}/metrics.csv") == {1: {"x": 1, "time/count": 0}}
    before = files("mounted")
    with pytest.raises(FileExistsError, match="file://"):
        Driver(dir="mounted", resume=True, replicas=replicas)
    assert files("mounted") == before
    assert len(read_runs("mounted")) == (replicas or 1)
    with Driver(dir="mounted", overwrite=True) as run:
        run.write(5, x=2)
    assert table("mounted") == rows(([5], 2))
