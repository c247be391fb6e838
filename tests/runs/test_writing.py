import argparse
import dataclasses
import enum
import json
import math
import os
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxlog_tracking import Histogram, Image, JaxLogError, JaxLogTracker, Text, read_run
from jaxlog_tracking.runs.format import escape_key, read_manifest, unescape_key
from jaxlog_tracking.runs.reader import merged_rows
from tests.runs.outputs import Driver, cells, files, new_tracker, step

AWKWARD_KEYS = [
    "=1+1",
    "+a",
    "-a",
    "@a",
    "\t=a",
    " =a",
    "'=a",
    "'a",
    "a ",
    "",
    'a,"b"',
    "a\nb",
    "a;=b",
    "损失",
]


def test_new_keys_widen_the_file_in_an_order_of_their_own():
    with new_tracker() as tracker:
        step(tracker, {"loss": 0.5, "act/10": 1})
        step(tracker, {"act/2": True})
        tracker.flush()
        assert cells() == [["step", "act/2", "act/10", "loss"], ["1", "", "1", "0.5"], ["2", "1", "", ""]]


def test_numbers_round_trip():
    floats = np.random.default_rng(0).integers(0, 2**64, 500, np.uint64).view(np.float64).tolist()
    floats += [math.inf, -math.inf, math.nan, -0.0, 5e-324, 0.1, np.float64(0.3)]
    with Driver() as run:
        for n, value in enumerate(floats):
            run.write(n, x=value, n=2**53 + n)
    frame = pd.read_csv("run/metrics.csv")
    assert list(frame.columns) == ["step", "wall_time", "n", "x"]
    assert frame["n"].tolist() == [2**53 + n for n in range(len(floats))]
    # Older versions of pandas parse floats a little inexactly.
    np.testing.assert_allclose(frame["x"], floats, rtol=1e-12)
    np.testing.assert_array_equal([row.values["x"] for row in merged_rows(run.dir)], floats)


def test_keys_stay_text_and_read_back_as_they_were():
    values = {key: float(index) for index, key in enumerate(AWKWARD_KEYS)}
    with Driver() as run:
        run.write(1, values)
    with Driver(resume=True) as run:
        run.write(2, values, added=1.0)
    assert not any(cell.strip().startswith(("=", "+", "-", "@")) for cell in cells()[0])
    assert pd.read_csv("run/metrics.csv").shape == (2, len(values) + 3)
    stored = read_run("run")
    assert {key: list(stored.series(key)[1]) for key in values} == {key: [x, x] for key, x in values.items()}


def test_key_that_utf8_cannot_hold_keeps_its_column():
    for n in (1, 2):
        with Driver(resume=True) as run:
            run.write(n, {"a\udc80": n, f"k{n}": 0})
    assert [line[:2] for line in cells()] == [["step", "a\\udc80"], ["1", "1"], ["2", "2"]]


def test_escaping_is_reversible():
    rng = random.Random(0)
    keys = {"".join(rng.choices("'= a-\t", k=rng.randrange(5))) for _ in range(3000)}
    assert all(unescape_key(escape_key(key)) == key for key in keys)


@pytest.mark.parametrize("seed", range(5))
def test_finished_file_has_one_row_per_step_and_the_last_write_wins(seed):
    rng, expected = random.Random(seed), {}
    with Driver() as run:
        for _ in range(60):
            n = rng.randrange(-3, 20)
            values = {key: rng.random() for key in rng.sample("abcdef", rng.randrange(3))}
            expected.setdefault(n, {}).update(values)
            run.write(n, values)
    header, *lines = cells()
    found = [(int(n), {k: float(x) for k, x in zip(header[1:], xs, strict=True) if x}) for n, *xs in lines]
    assert found == sorted(expected.items())
    assert {path.name for path in run.dir.iterdir()} == {"metrics.csv", "run.json", ".lock"}


def test_media_read_back_and_no_key_steers_a_path():
    media = {
        "../../escape": Image(np.eye(4)),
        "/tmp/" + "long" * 200: Image(np.ones((2, 2, 4)) / 2),
        "nul\0": Text("line\nbreak \u2028 损失"),
        "h": Histogram([0, 0.1, 3], [1.5, 2], nonfinite=4),
    }
    with Driver() as run:
        run.write(1, {"h": Histogram([0, 1], [1])})
        run.write(1, media)
    assert [row.values for row in merged_rows(run.dir)] == [media]
    assert cells() == [["step"], ["1"]]
    assert all(path.parts[0] == "run" and len(path.name) < 50 for path in files())


def test_run_json_follows_the_run():
    with pytest.raises(KeyError), new_tracker(name="first", project="p", config={"lr": 0.1}) as tracker:  # noqa: PT012
        tracker.log({"loss": 1.0})
        tracker.flush()
        stored = json.loads(Path("run/run.json").read_text())
        raise KeyError
    expected = {"format_version": 3, "name": "first", "project": "p", "status": "running"}
    assert stored.items() >= {**expected, "config": {"lr": 0.1}, "reducers": {"loss": "mean"}}.items()
    assert read_manifest(tracker.dir).status == "failed"


def test_config_is_copied_into_strict_json():
    @dataclasses.dataclass
    class Settings:
        mode: object = enum.Enum("Mode", "FAST").FAST
        clip: float = math.inf
        path: Path = Path("data")

    loop = [1]
    loop.append(loop)
    config = {"nested": Settings(), 3: argparse.Namespace(seed=np.int64(1)), "loop": loop, "set": {2, 1}}
    config |= {"small": np.ones(2), "big": np.zeros((20, 20)), "dtype": np.float32, "thing": object()}
    tracker = new_tracker(config=config)
    config.clear()
    tracker.close()
    assert json.loads(Path("run/run.json").read_text(), parse_constant=pytest.fail)["config"] == {
        "nested": {"mode": "FAST", "clip": "inf", "path": "data"},
        "3": {"seed": 1},
        "loop": [1, "..."],
        "set": [1, 2],
        "small": [1.0, 1.0],
        "big": "float64[20, 20]",
        "dtype": "float32",
        "thing": "<object object>",
    }


def test_folder_is_chosen_from_dir_name_and_environment(monkeypatch):
    def folder(**options):
        return JaxLogTracker(**options).dir

    assert folder(dir="here", name="x") == Path.cwd() / "here"
    assert folder(name="x") == Path.cwd() / "runs" / "x"
    assert folder() != folder()
    names = ["..", ".", "../x", "/x", "a/b", "a%2Fb", "é" * 300, "é" * 301, "a\0"]
    monkeypatch.setenv("JAXLOG_DIR", "elsewhere")
    for name in names:
        with new_tracker(dir=None, name=name) as tracker:
            tracker.flush()
            assert read_manifest(tracker.dir).name == name
    assert (os.listdir(), len(os.listdir("elsewhere"))) == (["elsewhere"], len(names))


def test_changing_the_working_directory_does_not_move_the_run(monkeypatch):
    with new_tracker() as tracker:
        tracker.flush()
        monkeypatch.chdir("run")
        step(tracker, x=1)
    assert cells("metrics.csv") == [["step", "x"], ["1", "1"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dir": "nowhere://bucket/run"}, "Cannot open nowhere://bucket/run"),
        ({"dir": Path("s3://bucket/run")}, "is a URL"),
        ({"dir": "file/run"}, "file is a file.*another dir"),
        ({"dir": "x" * 300}, "Cannot write.*too long"),
        ({"dir": ""}, "must name a folder"),
        ({"dir": 3}, "str or a Path"),
        ({"name": 3}, "name takes a str"),
        ({"config": "lr=1"}, "dict, a dataclass"),
        ({"config": [{}], "replicas": 2}, "list of 1, and replicas=2"),
        ({"replicas": 0}, "at least 1"),
        ({"resume": True}, "Pass dir or name"),
        ({"resume": True, "overwrite": True, "dir": "run"}, "only one"),
        ({"start_step": -1}, "at least 0"),
        ({"start_step": 1.5}, "takes an integer"),
        ({"close_timeout": -1}, "close_timeout takes seconds"),
    ],
)
def test_bad_arguments(options, message):
    Path("file").touch()
    with pytest.raises(JaxLogError, match=message):
        JaxLogTracker(**options)
    assert os.listdir() == ["file"]


def test_folder_with_a_run_is_refused():
    with new_tracker() as tracker:
        step(tracker, x=1)
    made_earlier = new_tracker(dir="copy")
    shutil.copytree("run", "copy")
    before = files()
    for begin in (new_tracker, made_earlier.flush):
        with pytest.raises(FileExistsError, match=r"resume=True.*overwrite=True"):
            begin()
    assert files() == before


def test_overwrite_removes_only_the_runs_own_files():
    for options in ({}, {"resume": True, "start_step": 1}):
        with new_tracker("tensorboard", config={"old": 1}, **options) as tracker:
            step(tracker, old=1, picture=Image(np.eye(2)), steps=2)
    mine = ["model.eqx", "media/cat.png", "backup/notes.csv", "tensorboard/events.out.tfevents.1.host"]
    for name in mine:
        (tracker.dir / name).write_text("mine")
    with new_tracker(overwrite=True) as tracker:
        step(tracker, new=1)
    left = {str(path.relative_to("run")) for path, data in files("run").items() if data is not False}
    assert left == {*mine, "metrics.csv", "run.json", ".lock"}
    assert (cells(), read_manifest(tracker.dir).config) == ([["step", "new"], ["1", "1"]], {})


def test_flush_and_close_from_several_threads():
    with new_tracker() as tracker:
        stop = threading.Event()

        def keep_flushing():
            while not stop.wait(0.0001):
                tracker.flush()
            tracker.close()

        threads = [threading.Thread(target=keep_flushing) for _ in range(3)]
        for thread in threads:
            thread.start()
        for n in range(0, 300, 2):
            step(tracker, {f"k{n % 40}": n})
            tracker.write({f"k{n % 40 + 1}": n + 1})
        stop.set()
        for thread in threads:
            thread.join()
    assert [x for row in merged_rows(tracker.dir) for x in sorted(row.values.values())] == list(range(300))
    assert len(cells()) == 151


def test_a_tracker_that_fails_before_its_first_use_changes_nothing():
    with new_tracker() as tracker:
        step(tracker, x=1)
    before = files()
    for options in ({"dir": "new/deep"}, {"overwrite": True}, {"resume": True, "start_step": 0}):
        with pytest.raises(KeyError), new_tracker(**options):
            raise KeyError
    assert files() == before


def test_step_key_and_the_order_of_keys_are_saved_and_outlive_a_resume():
    with new_tracker(step_key="tokens") as tracker:
        tracker.log({"tokens": 512, "loss": 1.0})
    assert read_manifest(Path("run")).step_key == "tokens"
    for calls in (
        [["z", "loss"], ["z", "new", "newer", "loss", "last"]],
        [["last", "z"], ["first", "z"], ["apart"]],
    ):
        with Driver(dir="ordered", resume=True) as run:
            for keys in calls:
                run.tracker._lifecycle.destinations.note_order(keys)
    assert read_manifest(Path("ordered")).order == ["first", "z", "new", "newer", "loss", "last", "apart"]
