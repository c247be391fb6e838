"""With any file of a run cut at any byte, reading changes nothing, and resuming changes no row without a backup."""

import contextlib
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxlog_tracking import Image, JaxLogError, Log, Text, read_run
from jaxlog_tracking.runs import writer
from tests.runs.outputs import Driver, files, new_tracker, step
from tests.tracker.helpers import table

pytestmark = pytest.mark.filterwarnings("ignore::jaxlog_tracking.JaxLogWarning")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A killed and a finished run, which between them have every kind of file."""
    root = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_REWRITE_ALLOWANCE", 2**15)  # Some cells then wait for their column.
        with new_tracker(dir=root / "finished", config={"lr": 0.1}) as tracker:
            for n in range(1, 7):
                step(tracker, {"loss": n / 7 if n != 3 else np.nan, f'k,"{n}': n * 1001}, note=Text(str(n)))
                tracker.write({"late": n, "n": Log(1000, "total"), "picture": Image(np.eye(2) / n)}, 2)
                tracker.flush()
            shutil.copytree(root / "finished", root / "killed")
    assert (root / "killed/new_cells.jsonl").exists()
    assert (root / "finished/backup/unmerged.csv").exists()
    return root


def cells_of(path):
    """What can be read, or nothing if reading is refused."""
    with contextlib.suppress(JaxLogError):
        return {(at, key, repr(x)) for at, row in table(path).items() for key, x in row.items()}
    return set()


def check_cut(whole, name, size, start_step):
    shutil.copytree(whole, "run")
    path = Path("run", name)
    path.write_bytes(kept := path.read_bytes()[:size])
    before, cells = files("run"), cells_of("run")
    assert files("run") == before
    try:
        with Driver(resume=True, start_step=start_step) as run:
            run.write(9, x=1)
    except JaxLogError:
        assert files("run") == before
        return
    now = cells_of("run")
    assert (9, "x", "1.0") in now
    backed_up = {cell for backup in Path("run/backup").glob("rewind*.csv") for cell in cells_of(backup)}
    assert cells <= now | backed_up
    # No value is made up: each is one that the whole run had in some line.
    real = {(at, key, repr(float(x))) for x in range(7) for at, key in [(2, "late"), (2, "time/count")]}
    real |= {(2, "n", repr(1000.0 * n)) for n in range(7)} | {(9, "x", "1.0")} | cells_of(whole)
    assert now <= real
    if name.endswith(".jsonl") and (torn := kept.rpartition(b"\n")[2]):
        assert torn in files("run/backup").values()
    assert read_run("run").status == "finished"


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 40))]
)
@pytest.mark.guarantee
def test_a_file_that_is_cut_costs_no_other_row(runs, seed):
    rng, whole = random.Random(seed), runs / ["killed", "finished"][seed % 2]
    names = sorted(str(path.relative_to(whole)) for path, data in files(whole).items() if data)
    name = rng.choice([each for each in names if not each.startswith("media/")] + ["metrics.csv"] * 3)
    check_cut(whole, name, rng.randrange((whole / name).stat().st_size), rng.choice([None, None, 4]))


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("")])
def test_a_resume_says_that_an_ended_run_has_lost_its_table(lose):
    with Driver() as run:
        run.write(1, x=1)
    lose(Path("run/metrics.csv"))
    with Driver(resume=True) as run:
        assert "without its earlier rows" in run.notices[0]


def test_a_claim_that_a_kill_left_empty_does_not_bar_a_resume():
    with Driver(dir=Path("live").absolute().as_uri()) as run:
        run.write(1, x=1)
        run.tracker.flush()
        killed = Path(shutil.copytree("live", "killed")).absolute()
    next((killed / ".live/claims").iterdir()).write_text("")
    with Driver(dir=killed.as_uri(), resume=True) as run:
        run.write(2, x=2)
    assert (table(killed), (killed / ".live").exists()) == ({1: {"x": 1}, 2: {"x": 2}}, False)


def test_a_torn_total_does_not_become_real():
    with new_tracker() as tracker:
        for _ in range(3):
            tracker.log({"tokens": Log(1_000_000, "total")})
    Path("run/metrics.csv").write_bytes(Path("run/metrics.csv").read_bytes()[:-5])
    with new_tracker(resume=True) as tracker:
        tracker.log({"tokens": Log(1_000_000, "total")})
    assert read_run("run").series("tokens")[1].tolist() == [1e6, 2e6, 3e6]


@pytest.mark.parametrize("name", ["media.jsonl", "labels.jsonl", "totals.jsonl"])
def test_a_resume_that_a_later_replica_makes_impossible_changes_no_earlier_one(name):
    with new_tracker(replicas=2) as tracker:
        step(tracker, x=1, steps=3)
    Path("run/replica_1", name).write_text("not JSON\n")
    before = files()
    with pytest.raises(JaxLogError, match=name):
        Driver(resume=True, start_step=1, replicas=2)
    assert files() == before


@pytest.mark.parametrize("header", ['step,wall_time,"a\n', 'step,wall_time,"a\nb",c'])
def test_a_header_that_is_cut_after_a_line_break_in_a_key_is_refused(header):
    new_tracker().close()
    Path("run/metrics.csv").write_text(header)
    before = files()
    with pytest.raises(JaxLogError, match="header is cut short"):
        new_tracker(resume=True)
    assert files() == before
