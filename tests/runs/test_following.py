"""A run that is read again and again gives what a fresh read gives, and parses only what is new."""

import os

import numpy as np
import pytest

from jaxlog_tracking import Text
from jaxlog_tracking.runs import following
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.reader import load
from tests.runs.made import write_run
from tests.runs.outputs import new_tracker, step


@pytest.fixture
def parsed(monkeypatch):
    """The texts that were parsed."""
    texts, parse = [], following.parse_plain
    monkeypatch.setattr(
        following, "parse_plain", lambda text, *rest: texts.append(text) or parse(text, *rest)
    )
    return texts


def check(growing, path="run"):
    found, expected = growing.read(), load(path)
    assert (found.manifest, sorted(found.keys)) == (expected.manifest, sorted(expected.keys))
    for key in expected.keys:
        np.testing.assert_array_equal(found.columns.series(key), expected.columns.series(key))
    return found


def test_only_what_was_appended_is_parsed(parsed):
    folder = write_run("run", {"loss": [3, 2]}, status="running")
    first = check(growing := following.GrowingRun(folder))
    parsed.clear()
    for data in (b"3,1.5,1\n4,1.5,0.", b"25\n", b"", b"2,1.5,nan\n"):
        fmt.append(folder / fmt.METRICS_FILE, data)
        check(growing)
    fmt.append(folder / fmt.NEW_CELLS_FILE, b'[2, {"new": 7}]\n[5, {"new": 8}]\n', create=True)
    assert check(growing).columns.series("new")[1].tolist() == [7]
    assert parsed == ["3,1.5,1\n", "4,1.5,0.25\n", "2,1.5,nan\n"]
    assert first.columns.series("loss")[1].tolist() == [3, 2]


def test_a_widened_rewound_or_edited_table_is_read_again():
    with new_tracker() as tracker:
        growing, index = following.GrowingRun(tracker.dir), following.MediaIndex()
        for values in ({"loss": 3}, {"loss": 2, "text": Text("a")}, {"loss": 1, "acc": 5, "text": Text("b")}):
            step(tracker, values)
            tracker.flush()
            check(growing)
            index.update(tracker.dir)
    check(growing)
    with new_tracker(resume=True, start_step=1) as tracker:
        step(tracker, loss=7, acc=1, steps=4, text=Text("c" * 500))
    assert check(growing).columns.series("loss")[1].tolist() == [3, 7, 7, 7, 7]
    index.update(tracker.dir)
    assert [
        line["text"][0] for line in index.lines(tracker.dir, "text", list(index.keys["text"].offsets))
    ] == ["c"]

    file = tracker.dir / fmt.METRICS_FILE
    file.write_bytes(file.read_bytes().replace(b",3.0\n", b",4.0\n").replace(b",3\n", b",4\n"))
    os.utime(file, (1, 1))
    assert check(growing).columns.series("loss")[1][0] == 4
    file.write_bytes(file.read_bytes().replace(b",", b";"))
    assert check(growing).is_foreign
