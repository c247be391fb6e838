"""`version_3/` is a killed fork on a bucket. Never regenerate it: every later release has to open it."""

import shutil
from pathlib import Path

from jaxlog_tracking import Log, read_run
from jaxlog_tracking.runs.format import Parent, read_manifest
from tests.runs.outputs import new_tracker
from tests.tracker.helpers import table

FOLDER = Path(__file__).with_name("version_3")


def test_folder_opens_whole():
    run = read_run(FOLDER)
    assert (run.parent, run.tags, run.notes) == (
        Parent("base", "memory://bucket/base", 1),
        ["a", "edited"],
        "größe",
    )
    assert table(FOLDER) == {1: {"tokens": 3}, 2: {"tokens": 7}, 3: {"tokens": 12, "eval/n": 2}}
    assert read_manifest(run.path).order == ["tokens", "eval/n"]


def test_folder_resumes_with_its_totals_and_edits():
    url = Path(shutil.copytree(FOLDER, "bucket")).absolute().as_uri()
    with new_tracker(dir=url, resume=True, start_step=3) as tracker:
        with tracker.phase("eval"):
            tracker.log({"n": Log(2, "total")})
        tracker.log({"tokens": Log(1, "total")})
    assert (table("bucket")[3]["eval/n"], table("bucket")[4]) == (2, {"tokens": 13})
    assert (read_run("bucket").tags, Path("bucket/.live").exists()) == (["a", "edited"], False)
