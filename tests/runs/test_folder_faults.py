"""Folders that vanish, file systems that fail late or slowly, power cuts, and keys that keep coming."""

import errno
import math
import os
import shutil
import threading
import time
from pathlib import Path

import ml_collections
import pytest

from jaxlog_tracking import JaxLogError, JaxLogWarning, Text, read_run
from jaxlog_tracking.buffers import select
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import writer
from jaxlog_tracking.runs.reader import merged_rows
from tests.runs.outputs import Driver, cells, files, new_tracker, run_python, step, wait_until
from tests.tracker.helpers import table

REPLACES_A_VALUE = pytest.mark.filterwarnings("ignore:At step 1, both a window and tracker.write")

NEW_JOB = """
    from tests.runs.outputs import new_tracker, step
    with new_tracker("tensorboard") as tracker:
        step(tracker, loss=1, steps=3)
"""


@pytest.mark.parametrize("logs_again", [True, False])
@pytest.mark.guarantee
@REPLACES_A_VALUE
def test_a_writer_whose_folder_was_replaced_leaves_the_new_run_alone(logs_again):
    old = new_tracker("tensorboard", config={"old": True})
    step(old, norm=1)
    old.write({"norm": 2})
    old.flush()
    wait_until(lambda: any(b"norm" in (data or b"") for data in files("run/tensorboard").values()))
    shutil.rmtree("run")
    run_python(NEW_JOB)
    before = files("run")
    with pytest.warns(JaxLogWarning) as caught, old:
        step(old, norm=3, note=Text("kept"), steps=1) if logs_again else None
    assert sum("deleted, replaced or changed" in str(each.message) for each in caught) == 1
    assert files("run") == before
    if logs_again:
        assert [(row.step, row.values) for row in merged_rows(old.dir)] == [
            (2, {"norm": 3, "note": Text("kept")})
        ]
        assert read_run(old.dir).config == {"old": True}


def test_a_table_that_another_program_rewrote_gets_no_further_line():
    def train():
        with new_tracker() as tracker:
            step(tracker, a=1)
            tracker.flush()
            Path("run/metrics.csv").write_text("step,wall_time,b\n")
            step(tracker, a=2)
        return tracker

    with pytest.warns(JaxLogWarning, match="further rows go to"):
        tracker = train()
    assert (cells(), table(tracker.dir)) == ([["step", "b"]], {2: {"a": 2}})


@pytest.mark.filterwarnings("ignore:Cannot write to")
@pytest.mark.parametrize("can_truncate", [True, False])
@pytest.mark.parametrize("name", ["metrics.csv", "media.jsonl"])
@pytest.mark.guarantee
def test_an_error_at_close_leaves_no_torn_or_repeated_line(monkeypatch, name, can_truncate):
    close, truncate, path = os.close, os.truncate, Path("run", name)

    def close_late(descriptor):
        is_it = os.path.samestat(os.fstat(descriptor), path.stat())
        close(descriptor)
        if is_it:
            truncate(path, path.stat().st_size - 3)
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    def refuse(*_):
        raise OSError(errno.EIO, "Input/output error")

    with new_tracker() as tracker:
        tracker.write({"x": 1.25, "note": Text("one")}, 1)
        tracker.flush()
        with monkeypatch.context() as patch:
            patch.setattr(os, "close", close_late)
            patch.setattr(os, "truncate", truncate if can_truncate else refuse)
            tracker.write({"x": 2.25, "note": Text("two")}, 2)
            with pytest.raises(OSError, match="1 unsaved rows"):
                tracker.flush()
    assert len(cells()) == 3
    assert [row.values["x"] for row in merged_rows(tracker.dir)] == [1.25, 2.25]
    assert [line["text"] for line in fmt.json_lines(Path("run/media.jsonl"))] == ["one", "two"]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: bytes(len(data)), lambda data: data[:60]])
def test_a_manifest_that_a_power_cut_spoilt_is_recovered(damage):
    with new_tracker(config={"lr": 1}) as tracker:
        step(tracker, a=1)
    Path("run/run.json").write_bytes(damage(Path("run/run.json").read_bytes()))
    with pytest.warns(JaxLogWarning, match="power cut"):
        assert table("run") == {1: {"a": 1}}
    with (
        pytest.warns(JaxLogWarning, match="power cut") as caught,
        new_tracker(resume=True, config={"lr": 1}) as tracker,
    ):
        step(tracker, a=2)
    assert (len(caught), table("run"), read_run("run").config) == (1, {1: {"a": 1}, 2: {"a": 2}}, {"lr": 1})


def test_the_manifest_is_on_the_disk_before_it_replaces_the_old_one(monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_size) or fsync(fd))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("replace") or replace(*paths))
    fmt.write_manifest(Path(), fmt.Manifest())
    assert events == [Path("run.json").stat().st_size, "replace"]


def test_keys_that_keep_appearing_cost_a_bounded_multiple_of_the_file(monkeypatch):
    rewritten, replace = [], os.replace
    monkeypatch.setattr(
        os, "replace", lambda old, new: rewritten.append(os.path.getsize(old)) or replace(old, new)
    )
    monkeypatch.setattr(writer, "_REWRITE_ALLOWANCE", 0)
    want = {n: {"loss": n / 7, f"task/{n}": math.inf if n == 598 else n} for n in range(1, 600)}
    with new_tracker(on_nonfinite="ignore") as tracker:
        for values in want.values():
            step(tracker, values)
            tracker.flush()
        assert Path("run/new_cells.jsonl").exists()
        assert table("run") == {row.step: row.values for row in merged_rows(tracker.dir)} == want
        shutil.copytree("run", "killed")
    assert sum(rewritten) < 8 * Path("run/metrics.csv").stat().st_size
    assert cells()[0] == ["step", "loss", *(f"task/{n}" for n in want)]
    assert not Path("run/new_cells.jsonl").exists()
    with new_tracker(dir="killed", resume=True, start_step=598, on_nonfinite="ignore") as tracker:
        step(tracker, want[599])
    assert cells("killed/metrics.csv") == cells()


@pytest.mark.guarantee
def test_rows_that_wait_for_a_slow_disk_hold_up_nothing_and_share_an_append(monkeypatch):
    append, gate, sizes = fmt.append, threading.Event(), []

    def slow_append(path, data, **options):
        assert threading.current_thread().name != "jaxlog-save" or gate.wait(60)
        sizes.append(data.count(b"\n"))
        append(path, data, **options)

    monkeypatch.setattr(fmt, "append", slow_append)
    monkeypatch.setattr(writer, "_SLOW_SECONDS", 0)
    with new_tracker() as tracker:
        step(tracker, x=1, steps=1000)
        with tracker.phase("wait") as phase:  # Its result comes once the rows before it are made.
            pass
        assert phase.result == {}
        gate.set()
    assert (sum(sizes), len(cells())) == (1000, 1001)
    assert len(sizes) < 10


@REPLACES_A_VALUE
def test_write_and_phases_obey_the_limit_on_keys(monkeypatch):
    monkeypatch.setattr(select, "MAX_KEYS", 3)
    with new_tracker() as tracker:
        step(tracker, a=1)
        tracker.write({"b": 1, "c": Text("")})
        tracker.write({"a": 2, "b": 2})
        for more in ({"d": 1}, {"d": Text("")}):
            with pytest.raises(JaxLogError, match="the limit is 3"):
                tracker.write(more)
        with pytest.raises(JaxLogError, match="'eval/a'"), tracker.phase("eval"):
            tracker.log({"a": 1})
    assert table("run") == {1: {"a": 2, "b": 2}}


def test_options_that_are_unset_on_purpose_are_null():
    class Missing(dict):
        def __getitem__(self, key):
            return super().__getitem__(key) if key != "path" else 1 / 0

    inner = ml_collections.ConfigDict(
        {"seed": ml_collections.config_dict.required_placeholder(int), "lr": 0.1}
    )
    with new_tracker(config=Missing(path="???", train=inner)):
        pass
    assert read_run("run").config == {"path": None, "train": {"seed": None, "lr": 0.1}}


def test_a_slow_file_system_gets_a_pause_after_each_append(monkeypatch):
    append, sizes = fmt.append, []
    monkeypatch.setattr(
        fmt,
        "append",
        lambda path, data, **more: sizes.append(data.count(b"\n")) or append(path, data, **more),
    )
    monkeypatch.setattr(writer, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(writer, "_PAUSE_SECONDS", 3600)
    with Driver() as run:
        for count in range(1, 21):
            run.write(count, x=1)
            time.sleep(0.005)  # Without the pause, the saving thread would now append this row.
    assert (sum(sizes), len(sizes) <= 3) == (20, True)
