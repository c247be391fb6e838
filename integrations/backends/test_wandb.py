"""The real wandb client against a server on loopback."""

import io
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import wandb

from integrations.wandb_server import ENTITY, connected
from jaxlog_tracking import Histogram, Image, JaxLogError, JaxLogTracker, Text, WandbBackend, cli, read_run
from jaxlog_tracking.backends import delivery
from jaxlog_tracking.runs.format import read_manifest
from tests.runs.outputs import Driver, cells, files, run_python, wait_until


@pytest.fixture
def server(monkeypatch):
    with connected(monkeypatch) as server:
        yield server


def write(run, steps):
    for step in steps:
        run.write(step, x=step / 2)


def halves(steps):
    return [(step, step / 2) for step in steps]


def run_suggested_command(notices):
    (notice,) = notices
    program, *arguments = shlex.split(notice.partition("send them with: ")[2])
    assert program == "jaxlog"
    wandb.teardown()  # As in a new process.
    assert not cli.main(arguments)


def test_rows_in_any_order_arrive_under_a_step_metric_with_the_config(server):
    with Driver(WandbBackend(tags=["a"]), project="p", name="first", config={"opt": {"lr": 0.1}}) as run:
        write(run, [10, 20, 10])
        run.tracker.update_config({"size": 9})
        last = run.write(20, {"_step": 7, "nan": float("nan")})
    stored = server.run
    assert (stored.series("x"), stored.series("_step_")) == (halves([10, 20, 10]), [(20, 7)])
    assert stored.history[-1]["_timestamp"] == last.wall_time
    assert [stored.fields[key] for key in ("project", "displayName", "tags")] == ["p", "first", ["a"]]
    assert (stored.config["opt"], stored.exit_code, wandb.run, run.notices) == ({"lr": 0.1}, 0, None, [])
    # Field 1 of a metric is its name, 2 its pattern, and 5 the number of its step metric.
    assert stored.config["size"] == 9
    metrics = stored.config["_wandb"]["m"]
    assert [metrics[metric["5"] - 1]["1"] for metric in metrics if metric.get("2") == "*"] == ["step"]
    assert read_manifest(run.dir).backends["wandb"] == {
        "id": stored.fields["name"],
        "entity": ENTITY,
        "project": "p",
    }


def test_media_are_native_and_no_key_steers_a_path(server):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    with JaxLogTracker("wandb", dir="run") as tracker:
        tracker.write(
            {"picture": Image(pixels), "note": Text("<b>ü"), "spread": Histogram([0, 1, 3], [2, 5])}
        )
        tracker.write(
            {"../" * 6 + "up": Image(pixels), "é" * 300: Text(""), "many": Histogram(range(1001), [1] * 1000)}
        )
    first, second = server.run.history
    assert first["spread"] == {"_type": "histogram", "bins": [0, 1, 3], "values": [2, 5]}
    np.testing.assert_array_equal(
        PIL.Image.open(io.BytesIO(server.run.files[first["picture"]["path"]])), pixels
    )
    assert "&lt;b&gt;ü" in server.run.files[first["note"]["path"]].decode()
    assert (second["many"]["values"], second["many"]["bins"]) == ([2] * 500, list(range(0, 1001, 2)))
    assert sum(name.startswith("media/") for name in server.run.files) == 4
    assert {path.parts[0] for path in files()} <= {"run", ".wandb-home"}


def test_active_run_is_used_and_left_open(server):
    with wandb.init(config={"swept": 1}) as mine:
        with Driver(WandbBackend(), config={"lr": 0.1}) as run:
            write(run, [5])
        mine.log({"mine": 1})
    assert (server.run.series("x"), server.run.history[-1]["mine"]) == (halves([5]), 1)
    assert server.run.config.items() >= {"swept": 1, "lr": 0.1}.items()
    assert not any("2" in metric for metric in server.run.config["_wandb"]["m"])


def test_rows_that_an_active_run_lost_are_reported_and_sent_later_without_duplicates(server):
    with wandb.init() as mine, Driver(WandbBackend()) as run:
        write(run, [1])
        wait_until(lambda: server.run.history)
        server.stream_faults.append(400)
        write(run, [2])
        wait_until(lambda: "filestream: fatal" in Path(mine.settings.log_internal).read_text())
    run_suggested_command(run.notices)
    assert server.run.series("x") == halves([1, 2])


def test_rows_that_an_active_run_loses_after_the_tracker_has_closed_can_be_sent(server):
    with wandb.init(name="mine"), Driver(WandbBackend()) as run:
        server.stream_faults.append(400)
        write(run, [1])
    assert not server.run.history
    assert not cli.main(["sync", "run", "--to", "wandb"])
    assert (server.run.series("x"), server.run.fields["displayName"]) == (halves([1]), "mine")


def test_sync_in_offline_mode_does_not_count_as_sent(server, monkeypatch, capsys):
    with Driver() as run:
        write(run, [1, 2])
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        assert cli.main(["sync", "run", "--to", "wandb"]) == 2
        wandb.teardown()
    assert "WANDB_MODE=online" in capsys.readouterr().err
    assert not cli.main(["sync", "run", "--to", "wandb"])
    assert server.run.series("x") == halves([1, 2])


def test_two_trackers_at_once_and_replicas_in_one_group(server):
    config = [{"seed": 0}, {"seed": 1}]
    with (
        JaxLogTracker("wandb", name="one") as one,
        JaxLogTracker("wandb", name="s", replicas=2, config=config) as s,
    ):
        one.log({"x": 1.0})
        s.log({"x": np.array([2.0, 3.0])})
    found = {
        run.fields["displayName"]: (run.fields.get("groupName"), run.config.get("seed"), run.series("x"))
        for run in server.runs.values()
    }
    assert found == {"one": (None, None, [(1, 1)]), "s-0": ("s", 0, [(1, 2)]), "s-1": ("s", 1, [(1, 3)])}


@pytest.mark.guarantee
def test_resume_continues_the_run_and_drops_no_new_row(server):
    with Driver(WandbBackend(), config={"lr": 1}) as run:
        write(run, [1, 2, 3])
    with Driver(WandbBackend(), config={"lr": 2}, resume=True, start_step=1) as run:
        write(run, [2, 3, 4])
    assert (server.run.series("x"), server.run.config["lr"]) == (halves([1, 2, 3, 2, 3, 4]), 2)


def test_resume_after_a_row_for_an_earlier_step_repeats_nothing(server):
    with Driver(WandbBackend()) as run:
        write(run, [1, 2, 3])
        run.write(1, accuracy=0.5)
    Driver(WandbBackend(), resume=True).tracker.close()
    assert server.run.series("x") == halves([1, 2, 3])


@pytest.mark.guarantee
def test_offline_segments_share_an_id_and_upload_as_one_run(server):
    for steps, start_step in (([1, 2, 3], 0), ([3, 4], 2)):
        with Driver(WandbBackend(mode="offline"), resume=True, start_step=start_step) as run:
            write(run, steps)
    assert (server.requests, run.notices) == (0, [])
    command = [sys.executable, "-m", "wandb", "sync", "--yes", *Path("run/wandb").glob("offline-run-*")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert server.run.series("x") == halves([1, 2, 3, 3, 4])
    with Driver(overwrite=True):
        assert not list(Path("run/wandb").glob("offline-run-*"))


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_sync_uploads_a_run_that_stayed_on_this_machine(server, mode):
    with Driver(WandbBackend(mode=mode, entity="mine"), project="p") as run:
        write(run, [1, 2])
    assert not cli.main(["sync", "run", "--to", "wandb"])
    assert (server.run.fields["entity"], server.run.fields["project"]) == ("mine", "p")
    assert server.run.series("x") == halves([1, 2])


@pytest.mark.guarantee
def test_429_500_and_an_outage_lose_nothing(server):
    server.stream_faults.extend([429, 500])
    with Driver(WandbBackend()) as run:
        write(run, [1])
        wait_until(lambda: server.runs and server.run.history)
        server.down, before = True, server.requests
        write(run, [2, 3])
        wait_until(lambda: server.requests > before)
        server.down = False
    assert (server.run.series("x"), list(server.stream_faults), run.notices) == (halves([1, 2, 3]), [], [])


@pytest.mark.parametrize("cure", ["sync", "resume"])
@pytest.mark.guarantee
def test_rows_refused_with_400_are_reported_and_sent_later_without_duplicates(server, cure):
    with Driver(WandbBackend()) as run:
        write(run, [1, 2])
        wait_until(lambda: server.runs and len(server.run.history) == 2)
        server.stream_faults.append(400)
        write(run, [3, 4])
    assert server.run.series("x") == halves([1, 2])
    assert "400" in run.notices[0]
    if cure == "sync":
        run_suggested_command(run.notices)
        run_suggested_command(run.notices)
    else:
        Driver(WandbBackend(), resume=True).tracker.close()
    assert server.run.series("x") == halves([1, 2, 3, 4])


def test_a_summary_that_arrived_without_its_rows_is_not_taken_for_them(server):
    with Driver(WandbBackend()) as run:
        write(run, [1, 2, 3])
        wait_until(lambda: server.runs and len(server.run.history) == 3)
        shutil.copytree("run", "killed", ignore=shutil.ignore_patterns("wandb"))
    del server.run.lines["wandb-history.jsonl"][2]
    Driver(WandbBackend(), dir="killed", resume=True).tracker.close()
    assert server.run.series("x") == halves([1, 2, 3])


def test_outage_at_the_end_is_reported(server):
    with Driver(WandbBackend(settings={"finish_timeout": 1})) as run:
        write(run, [1])
        wait_until(lambda: server.runs and server.run.history)
        server.down = True
        write(run, [2])
    server.down = False
    run_suggested_command(run.notices)
    assert server.run.series("x") == halves([1, 2])


@pytest.mark.guarantee
def test_server_down_from_the_start_is_caught_up_with_when_it_returns(server, monkeypatch):
    monkeypatch.setattr(delivery, "_RETRY_SECONDS", 0.01)
    server.down = True
    with Driver(WandbBackend(settings={"init_timeout": 1})) as run:
        write(run, [1, 2])
        wait_until(lambda: len(cells()) == 3)
        # wandb makes a folder for each attempt.
        wait_until(lambda: len(list(Path("run/wandb").glob("run-*"))) > 1)
        assert "cannot reach its server" in run.notices[0]
        server.down = False
        wait_until(lambda: server.runs and server.run.history)
    assert (server.run.series("x"), run.notices[1:]) == (halves([1, 2]), [])
    assert {path.name.split("-")[2] for path in Path("run/wandb").glob("run-*")} == set(server.runs)


def test_server_down_throughout_is_reported(server):
    server.down = True
    with Driver(WandbBackend(settings={"init_timeout": 1})) as run:
        write(run, [1, 2])
    server.down = False
    assert "did not answer" in run.notices[-1]
    run_suggested_command(run.notices[-1:])
    assert server.run.series("x") == halves([1, 2])


@pytest.mark.guarantee
def test_missing_or_bad_credentials_and_options_are_errors_at_once(server, monkeypatch):
    with pytest.raises(JaxLogError, match="Did you mean 'entity'"):
        JaxLogTracker(WandbBackend(entty="team"))
    monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
    with pytest.raises(JaxLogError, match="refused the credentials"):
        JaxLogTracker("wandb")
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(JaxLogError, match=r"wandb login.*WANDB_MODE=offline.*JAXLOG_BACKEND=csv"):
        JaxLogTracker("wandb")
    assert not Path("runs").exists()


SCRIPT = """
    from jaxlog_tracking import JaxLogTracker
    tracker = JaxLogTracker("wandb", dir="run", every=2)
    for x in (1.0, 3.0, 5.0):
        tracker.log({"x": x})
    exec(sys.argv[1])
"""


@pytest.mark.parametrize(("ending", "exit_code"), [("pass", 0), ("1 / 0", 1)])
@pytest.mark.guarantee
def test_script_that_never_closes_sends_its_last_row_and_whether_it_crashed(server, ending, exit_code):
    done = run_python(SCRIPT, ending, exit_code=exit_code)
    assert (server.run.series("x"), server.run.exit_code) == ([(2, 2), (3, 5)], exit_code)
    assert done.stderr.count("Traceback") == exit_code
    assert "JaxLogWarning" not in done.stderr


@pytest.mark.parametrize("variable", ["JAXLOG_BACKEND=csv", "CI=true"])
def test_offline_csv_mode_imports_no_wandb_and_opens_no_connection(server, monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    if variable == "CI=true":
        monkeypatch.delenv("WANDB_API_KEY")
    source = SCRIPT.replace('"wandb"', '["wandb", WandbBackend()]').replace(
        "import J", "import WandbBackend, J"
    )
    done = run_python(source, "tracker.close(); assert 'wandb' not in sys.modules")
    assert (list(read_run("run").series("x")[1]), server.requests) == ([2, 5], 0)
    assert done.stderr.count("JaxLogWarning") == (variable == "CI=true")


@pytest.mark.parametrize("live", [True, False])
def test_a_spike_is_noted_in_the_summary_and_alerts_while_the_run_goes_on(server, live):
    with JaxLogTracker("wandb" if live else "csv", dir="run") as tracker:
        for step in range(1, 61):
            tracker.log({"loss": 9.0 if step == 55 else 1.0})
    if not live:
        assert not cli.main(["sync", "run", "--to", "wandb"])
    note, summaries = "step 55: a spike in 'loss'", server.run.lines["wandb-summary.json"]
    assert (note in summaries[max(summaries)], server.run.alerts) == (True, [note] * live)
    assert server.run.series("loss") == [(50, 1), (60, 1.8)]
