import contextlib
from pathlib import Path

import pytest

from jaxlog_tracking import JaxLogError, Text
from jaxlog_tracking.runs import plan
from jaxlog_tracking.runs.format import read_manifest
from jaxlog_tracking.runs.stored import merged_rows
from tests.runs.outputs import Driver, Recorder, cells, run_python, wait_until


@contextlib.contextmanager
def table_out_of_reach():
    """Opening the table fails, as when a spreadsheet locks it on Windows. Unlike chmod, this binds root."""
    table = Path("run/metrics.csv")
    table.rename("aside")
    table.mkdir()
    yield
    table.rmdir()
    Path("aside").rename(table)


def test_rows_wait_and_are_saved_with_no_further_call():
    mirror = Recorder()
    with Driver(mirror) as run:
        run.write(1, x=1)
        with table_out_of_reach():
            run.write(2, x=2, note=Text("once"))
            run.write(3, y=3)
            with pytest.raises(OSError, match="2 unsaved rows"):
                run.output.flush()
            wait_until(lambda: len(mirror.rows) == 3)
        wait_until(lambda: len(cells()) == 4)
    assert list(merged_rows(run.dir)) == mirror.rows
    assert Path("run/media.jsonl").read_text().count("once") == 1
    (notice,) = run.notices
    assert "Training goes on" in notice


def test_close_raises_and_can_be_tried_again():
    run = Driver()
    with table_out_of_reach():
        run.write(1, x=1)
        run.write(1, y=2)
        with pytest.raises(JaxLogError, match="2 unsaved rows"):
            run.output.close(False)
    run.output.close(True)
    assert (cells(), read_manifest(run.dir).status) == ([["step", "x", "y"], ["1", "1", "2"]], "finished")


def test_backlog_is_bounded_and_the_loss_is_told(monkeypatch):
    monkeypatch.setattr(plan, "BACKLOG_BYTES", 5000)
    with Driver() as run:
        with table_out_of_reach():
            for step in range(100):
                run.write(step, x=step)
        with pytest.raises(OSError, match="90 rows were lost"):
            run.output.flush()
        run.write(100, x=100)
    assert [row.step for row in merged_rows(run.dir)] == [*range(10), 100]


def test_full_disk_leaves_no_part_of_a_line():
    run_python("""
        import resource
        from pathlib import Path
        from tests.runs.outputs import Driver
        with Driver() as run:
            unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, unlimited[1]))
            for step in range(100):
                run.write(step, {"x": step / 7, **({"y": 1} if step == 60 else {})})
            try:
                run.output.flush()
                sys.exit("flush did not raise")
            except OSError:
                assert Path("run/metrics.csv").read_text().endswith("\\n")
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    """)
    assert [(row.step, row.values["x"]) for row in merged_rows(Path("run"))] == [
        (n, n / 7) for n in range(100)
    ]
