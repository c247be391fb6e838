import json
import os
import signal
import subprocess
import warnings
from pathlib import Path

import pytest

from jaxlog_tracking import JaxLogError, JaxLogWarning, Text
from jaxlog_tracking.runs.format import read_manifest
from jaxlog_tracking.runs.reader import merged_rows
from tests.runs.outputs import cells, files, new_tracker, python, run_python, step, wait_until


def test_resume_starts_a_run_if_there_is_none_and_then_continues_it():
    for expected_start in (0, 10, 20):
        with new_tracker(dir=None, name="job", resume=True, every=10) as tracker:
            assert tracker.step == expected_start
            step(tracker, x=1, steps=10)
            assert read_manifest(tracker.dir).status == "running"
    assert cells("runs/job/metrics.csv") == [["step", "x"], ["10", "1"], ["20", "1"], ["30", "1"]]


@pytest.mark.guarantee
def test_rows_after_start_step_move_to_a_backup():
    with new_tracker(every=10) as tracker:
        step(tracker, x=1, note=Text("kept"), steps=10)
        step(tracker, x=2, late=3, note=Text("abandoned"), steps=10)
    with new_tracker(resume=True, start_step=15, every=10) as tracker:
        tracker.flush()
        assert tracker.step == 15
        assert cells() == [["step", "x"], ["10", "1"]]
        step(tracker, x=4, steps=5)
    assert [row.values for row in merged_rows(tracker.dir)] == [{"x": 1, "note": Text("kept")}, {"x": 4}]
    new_tracker(resume=True, start_step=15).close()
    assert cells("run/backup/rewind-1-after-15.csv") == [["step", "late", "x"], ["20", "3", "2"]]
    assert json.loads(Path("run/backup/rewind-1-after-15.jsonl").read_text())["text"] == "abandoned"
    assert cells("run/backup/rewind-2-after-15.csv") == [["step", "x"], ["20", "4"]]


@pytest.mark.parametrize(("start_step", "count", "label"), [(None, 3, 3000), (2, 2, 2000), (0, 0, 0)])
def test_labelled_rows_are_rewound_by_their_count(start_step, count, label):
    with new_tracker() as tracker:
        for n in (1, 2, 3):
            step(tracker, note=Text(str(n)), label=1000 * n)
    with new_tracker(resume=True, start_step=start_step) as tracker:
        assert tracker.step == count
        tracker.flush()
        assert tracker.step == count
        assert [row.values["note"].text for row in merged_rows(tracker.dir)] == list("123"[:count])
        tracker.write({"resumed": 1})
    assert [row.step for row in merged_rows(tracker.dir) if "resumed" in row.values] == [label]
    assert Path("run/media.jsonl").read_text().count("\n") == count


def test_rewinding_takes_a_late_value_out_of_a_merged_row():
    with new_tracker(every=10) as tracker:
        step(tracker, loss=1, steps=10)
        step(tracker, loss=2, steps=10)
        tracker.write({"score": 5}, step=10)
    assert len(cells()) == 3
    new_tracker(resume=True, start_step=10).close()
    assert cells() == [["step", "loss"], ["10", "1"]]


@pytest.mark.parametrize("status", ["running", "finished"])
def test_last_line_without_a_break_moves_to_a_backup_with_a_warning_unless_a_kill_tore_it(status, recwarn):
    with new_tracker() as tracker:
        step(tracker, x=0.5)
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace("finished", status))
    with open("run/metrics.csv", "a") as file:
        file.write("2,1.0,0.12")
    with new_tracker(resume=True) as tracker:
        step(tracker, x=0.25)
    assert cells() == [["step", "x"], ["1", "0.5"], ["2", "0.25"]]
    assert Path("run/backup/damaged-1-metrics.csv.txt").read_text() == "2,1.0,0.12"
    assert ["damaged-1" in str(each.message) for each in recwarn] == [True] * (status == "finished")


@pytest.mark.guarantee
def test_changed_config_is_kept_and_reported():
    with warnings.catch_warnings(record=True, action="always", category=JaxLogWarning) as caught:
        for config in (
            {"opt": {"lr": 1}, "n": 2},
            {"opt": {"lr": 1}, "n": 2},
            None,
            {"opt": {"lr": 3}, "n": 2},
        ):
            new_tracker(resume=True, config=config).close()
    (warning,) = caught
    assert "changed config: 'opt.lr' from 1 to 3." in str(warning.message)
    manifest = read_manifest(Path("run"))
    assert (manifest.config, manifest.earlier_configs) == (config, [{"opt": {"lr": 1}, "n": 2}])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format_version": 4}', "format version 4.*pip install"),
        ("run.json", "{", "not valid JSON"),
        ("metrics.csv", "step;wall_time;x\n1;2;3\n", "changed by another program"),
        ("metrics.csv", "step,wall_time,x\n1,2\n", "does not fit its header"),
    ],
)
def test_folder_that_cannot_be_continued_is_left_alone(name, content, message):
    new_tracker().close()
    Path("run", name).write_text(content)
    before = files()
    with pytest.raises(JaxLogError, match=message):
        new_tracker(resume=True)
    assert files() == before


def test_second_writer_in_this_process_is_refused_even_before_the_first_opens():
    first = new_tracker()
    for next_stage in (first.flush, first.close):
        with pytest.raises(FileExistsError, match="Another tracker"):
            new_tracker(resume=True)
        next_stage()
    with new_tracker(overwrite=True) as tracker:
        assert tracker.step == 0


@pytest.mark.guarantee
def test_live_writer_is_refused_and_a_dead_ones_forked_child_is_no_obstacle():
    source = """
        import os
        from tests.runs.outputs import new_tracker, step
        tracker = new_tracker()
        step(tracker, x=1)
        tracker.flush()
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    # Another spelling of the same folder, which comes to exist after this tracker has been made.
    made_earlier = new_tracker(dir="link", overwrite=True)
    os.symlink("run", "link")
    with subprocess.Popen(python(source), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"forked\n"
        for begin in (lambda: new_tracker(resume=True), made_earlier.flush):
            with pytest.raises(FileExistsError, match="Another tracker"):
                begin()
        os.kill(writer.pid, signal.SIGKILL)
        wait_until(lambda: writer.poll() is not None)
        with new_tracker(resume=True) as tracker:
            assert tracker.step == 1


@pytest.mark.guarantee
def test_forked_child_that_exits_normally_writes_nothing():
    run_python(
        """
        import os
        from tests.runs.outputs import Recorder, files, new_tracker, step, wait_until
        recorder = Recorder()
        tracker = new_tracker(recorder)
        step(tracker, x=1)
        tracker.flush()
        wait_until(lambda: recorder.rows)
        before = files()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert files() == before
        from jaxlog_tracking.runs.lock import FolderLock
        try:
            FolderLock(tracker.dir).check()
        except FileExistsError:
            sys.exit(7)
    """,
        exit_code=7,
    )
