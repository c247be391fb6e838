import json
import shutil
from pathlib import Path

import pytest

from jaxlog_tracking import JaxLogError, read_run
from jaxlog_tracking.cli import main
from jaxlog_tracking.runs.edits import Edit
from jaxlog_tracking.runs.format import read_manifest
from tests.runs.made import write_run
from tests.runs.outputs import Driver, files, new_tracker


def described(path="run"):
    run = read_run(path)
    return run.name, run.tags, run.notes


def test_an_edit_changes_these_and_nothing_else(capsys):
    shutil.copytree(Path(__file__).parents[1] / "runs/version_2", "run")
    Path("run/.lock").touch()
    manifest = Path("run/run.json")
    fields, before = json.loads(manifest.read_text()) | {"unknown": 1}, files()
    manifest.write_text(json.dumps(fields))
    assert main(["edit", "run", "--tag", "a", "--tag", "b", "--name", "new", "--notes", "größe\n\x1b"]) == 0
    assert main(["edit", "run/metrics.csv", "--untag", "a", "--untag", "absent"]) == 0
    assert json.loads(manifest.read_text()) == fields | {"name": "new", "tags": ["b"], "notes": "größe\n\x1b"}
    assert files() | {manifest: None} == before | {manifest: None}
    assert (described(), read_run("run").status) == (("new", ["b"], "größe\n\x1b"), "running")
    assert capsys.readouterr().out.splitlines()[-1].endswith(r"name 'new', tags ['b'], notes 'größe\n\x1b'")


def test_a_resume_of_the_same_script_does_not_undo_an_edit():
    new_tracker(tags=["a", "b", "a"], notes="first").close()
    assert described() == ("run", ["a", "b"], "first")
    main(["edit", "run", "--untag", "a", "--tag", "c", "--notes", "edited"])
    new_tracker(resume=True, tags=["a", "b"], notes="first").close()
    assert described() == ("run", ["b", "c"], "edited")
    new_tracker(resume=True, tags="long", notes="second").close()
    assert described() == ("run", ["b", "c", "long"], "second")


@pytest.mark.parametrize("options", [{"tags": [1]}, {"tags": {"a": "b"}}, {"tags": [" "]}, {"notes": ["a"]}])
def test_tags_and_notes_are_text(options):
    with pytest.raises(JaxLogError, match=r"tag|notes"):
        new_tracker(**options)


@pytest.mark.parametrize("on_bucket", [False, True])
def test_replicas_are_edited_together_or_alone(on_bucket):
    place = Path("run").absolute().as_uri() if on_bucket else "run"
    new_tracker(dir=place, replicas=2).close()
    main(["edit", place, "--name", "all", "--tag", "a"])
    main(["edit", f"{place}/replica_1", "--name", "best", "--notes", "!"])
    assert [described(f"run/replica_{i}") for i in (0, 1)] == [("all-0", ["a"], ""), ("best", ["a"], "!")]
    assert (read_manifest(Path("run/replica_1")).group, Path("run/.live").exists()) == ("all", False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a"], "Say what to change"),
        (["a", "--tag", "x", "--untag", "x"], "both added and removed"),
        (["a", "b", "--name", "x"], "one run at a time"),
        (["a", "absent", "--tag", "x"], "no run at absent"),
        (["a", "table.csv", "--tag", "x"], "no readable run.json"),
        (["a", "run", "--tag", "x"], "is using run. Edit it once that has ended"),
    ],
)
def test_an_edit_that_is_refused_changes_no_run(words, message, capsys):
    write_run("a", {"x": [1]})
    Path("table.csv").write_text("step,x\n1,2\n")
    with Driver():
        before = files()
        assert (main(["edit", *words]), files()) == (2, before)
    assert message in capsys.readouterr().err


def test_an_edit_that_could_not_see_the_lock_is_kept():
    with Driver():
        Edit(tag=["a"], notes="kept").apply(Path("run"))
    assert described() == ("run", ["a"], "kept")


def test_an_edit_of_a_live_or_killed_run_on_a_bucket_is_kept():
    url, killed = (Path(name).absolute().as_uri() for name in ("live", "killed"))
    with Driver(dir=url, name="job", tags=["a"]) as run:
        run.tracker.flush()
        assert main(["edit", url, "--tag", "b", "--untag", "a"]) == 0
        run.write(1, x=1)
        run.tracker.flush()
        shutil.copytree("live", "killed")
    assert (run.notices, read_manifest(Path("live")).tags, Path("live/.live").exists()) == ([], ["b"], False)
    assert main(["edit", "killed", "--notes", "crashed"]) == 0
    assert (described(killed), read_run(killed).status) == (("job", ["b"], "crashed"), "running")
    new_tracker(dir=killed, resume=True, tags=["a"]).close()
    assert read_manifest(Path("killed")).description == {"name": "job", "tags": ["b"], "notes": "crashed"}
