import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from jaxlog_tracking import JaxLogError, Text
from jaxlog_tracking.backends.output import Output
from jaxlog_tracking.rows import COUNT_KEY
from jaxlog_tracking.runs.format import read_manifest
from jaxlog_tracking.runs.stored import merged_rows
from tests.runs.outputs import Driver, cells, files, python, run_python, wait_until


def test_resume_starts_a_run_if_there_is_none_and_then_continues_it():
    for expected_start in (0, 10, 20):
        with Driver(dir=None, name="job", resume=True) as run:
            assert (run.output.start_count, run.output.start_label) == (expected_start, None)
            assert read_manifest(run.dir).status == "running"
            run.write(expected_start + 10, x=1)
    assert [line[0] for line in cells("runs/job/metrics.csv")] == ["step", "10", "20", "30"]


def test_rows_after_start_step_move_to_a_backup():
    with Driver() as run:
        run.write(10, x=1, note=Text("kept"))
        run.write(20, x=2, late=3, note=Text("abandoned"))
    with Driver(resume=True, start_step=15) as run:
        assert run.output.start_count == 15
        assert cells() == [["step", "x"], ["10", "1"]]
        run.write(20, x=4)
    assert [row.values for row in merged_rows(run.dir)] == [{"x": 1, "note": Text("kept")}, {"x": 4}]
    with Driver(resume=True, start_step=15):
        pass
    assert cells("run/backup/rewind-1-after-15.csv") == [["step", "late", "x"], ["20", "3", "2"]]
    assert json.loads(Path("run/backup/rewind-1-after-15.jsonl").read_text())["text"] == "abandoned"
    assert cells("run/backup/rewind-2-after-15.csv") == [["step", "x"], ["20", "4"]]


@pytest.mark.parametrize(("start_step", "count", "label"), [(None, 3, 3000), (2, 2, 2000), (0, 0, None)])
def test_labelled_rows_are_rewound_by_their_count(start_step, count, label):
    with Driver() as run:
        for n in (1, 2, 3):
            run.write(1000 * n, {COUNT_KEY: n, "note": Text(str(n))})
    output = Output([], dir="run", resume=True, start_step=start_step, notify=print)
    for phase in (output.check, output.open):
        phase()
        assert (output.start_count, output.start_label) == (count, label)
    output.close(False)
    assert [row.values["note"].text for row in merged_rows(run.dir)] == list("123"[:count])
    assert Path("run/media.jsonl").read_text().count("\n") == count


def test_rewinding_takes_a_late_value_out_of_a_merged_row():
    with Driver() as run:
        run.write(10, loss=1)
        run.write(20, loss=2)
        run.write(10, {"score": 5, COUNT_KEY: 20})
    assert len(cells()) == 3
    with Driver(resume=True, start_step=10):
        pass
    assert cells() == [["step", "loss"], ["10", "1"]]


@pytest.mark.parametrize(("status", "kept"), [("running", []), ("finished", [["2", "0.12"]])])
def test_last_line_without_a_break_is_torn_unless_the_run_finished(status, kept):
    with Driver() as run:
        run.write(1, x=0.5)
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace("finished", status))
    with open("run/metrics.csv", "a") as file:
        file.write("2,1.0,0.12")
    with Driver(resume=True) as run:
        run.write(3, x=0.25)
    assert cells() == [["step", "x"], ["1", "0.5"], *kept, ["3", "0.25"]]


def test_changed_config_is_kept_and_reported():
    notices = []
    for config in ({"opt": {"lr": 1}, "n": 2}, {"opt": {"lr": 1}, "n": 2}, None, {"opt": {"lr": 3}, "n": 2}):
        with Driver(resume=True, config=config) as run:
            notices += run.notices
    (notice,) = notices
    assert "changed config: 'opt.lr' from 1 to 3." in notice
    manifest = read_manifest(run.dir)
    assert (manifest.config, manifest.earlier_configs) == (config, [{"opt": {"lr": 1}, "n": 2}])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format_version": 2}', "format version 2.*pip install"),
        ("run.json", "{", "not valid JSON"),
        ("metrics.csv", "step;wall_time;x\n1;2;3\n", "changed by another program"),
        ("metrics.csv", "step,wall_time,x\n1,2\n", "does not fit its header"),
    ],
)
def test_folder_that_cannot_be_continued_is_left_alone(name, content, message):
    with Driver() as run:
        (run.dir / name).write_text(content)
    (run.dir / name).write_text(content)
    before = files()
    with pytest.raises(JaxLogError, match=message):
        Driver(resume=True)
    assert files() == before


def test_second_writer_in_this_process_is_refused_even_before_the_first_opens():
    first = Output([], dir="run", notify=print)
    first.check()
    for next_phase in (first.open, lambda: first.close(False)):
        with pytest.raises(FileExistsError, match="Another tracker"):
            Driver(overwrite=True)
        next_phase()
    with Driver(overwrite=True) as run:
        assert run.output.start_count == 0


def test_live_writer_is_refused_and_a_dead_ones_forked_child_is_no_obstacle():
    source = """
        import os
        from tests.runs.outputs import Driver
        run = Driver()
        run.write(1, x=1)
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen(python(source), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"forked\n"
        for phase in (Output.check, Output.open):
            with pytest.raises(FileExistsError, match="Another tracker"):
                phase(Output([], dir="run", overwrite=True, notify=print))
        os.kill(writer.pid, signal.SIGKILL)
        wait_until(lambda: writer.poll() is not None)
        with Driver(resume=True) as run:
            assert run.output.start_count == 1


def test_forked_child_that_exits_normally_writes_nothing():
    run_python(
        """
        import os
        from tests.runs.outputs import Driver, Recorder, files, wait_until
        recorder = Recorder()
        run = Driver(recorder)
        run.write(1, x=1)
        wait_until(lambda: recorder.rows)
        before = files()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert files() == before
        from jaxlog_tracking.runs.lock import FolderLock
        try:
            FolderLock(run.dir).check()
        except FileExistsError:
            sys.exit(7)
    """,
        exit_code=7,
    )
