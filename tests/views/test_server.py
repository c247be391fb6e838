"""The server of `jaxlog serve`, asked as a browser would ask it."""

import io
import json
import socket
import sys
import tracemalloc
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from integrations.views.reader import serving
from jaxlog_tracking import Image, cli, read_runs
from jaxlog_tracking.errors import JaxLogWarning
from jaxlog_tracking.views.page import server
from jaxlog_tracking.views.page.catalog import Options
from jaxlog_tracking.views.page.watch import Watch
from tests.runs.made import make_run, write_run
from tests.runs.outputs import new_tracker, step
from tests.views.packets import unpack


class Client:
    def __init__(self, *paths, host="127.0.0.1", room=1e9):
        self.application = server.Application(Watch(paths, room=room), Options("runs"), host)
        self.application.start()

    def request(self, path="/", method="GET", host="localhost:8000", token=None, body=b""):
        token, statuses = self.application.token if token is None else token, []
        environ = {
            "HTTP_HOST": host,
            "PATH_INFO": path,
            "REQUEST_METHOD": method,
            "QUERY_STRING": f"token={token}",
        }
        (answer,) = self.application(
            environ | {"wsgi.input": io.BytesIO(body)}, lambda line, _: statuses.append(line)
        )
        return int(statuses[0][:3]), answer

    def ask(self, name, **question):
        self.application._next_refresh = 0
        status, answer = self.request(f"/{name}", "POST", body=json.dumps(question).encode())
        return unpack(answer) if status == 200 else answer.decode()

    def line(self, run=0, key="loss", zoom=(), pixels=100):
        return self.ask("curves", groups=[[run]], keys=[key], x="", zoom=zoom, smooth=0, pixels=pixels)[0][
            "lines"
        ][0]


def test_it_needs_its_token_and_refuses_a_foreign_host():
    client = Client(write_run("run", {"loss": [1]}))
    for host in ("localhost:9000", "127.0.0.1:1234", "[::1]:80", "LOCALHOST"):
        assert client.request(host=host)[0] == 200
    for host in (
        "other.example",
        "localhost.other.example:80",
        "127.0.0.1.other.example",
        "192.0.2.1",
        "",
        "[",
    ):
        assert client.request(host=host)[0] == 403
    for token in ("", "x", "%C3%A9", client.application.token[:-1]):
        assert client.request(token=token)[0] == client.request("/catalog", "POST", token=token)[0] == 403
    exposed = Client("run", host="0.0.0.0")
    assert [
        exposed.request(host=host)[0] for host in ("192.0.2.1", socket.gethostname(), "other.example")
    ] == [200, 200, 403]


def test_it_serves_nothing_outside_its_runs_and_writes_nothing():
    (image,) = make_run({1: {"image": Image(np.zeros((2, 2))), "loss": 1}}, dir="runs/a").glob("media/*")
    write_run("other", {"secret": [1]})

    def files():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    before, client = files(), Client("runs")
    assert client.ask("catalog", version="")["keys"] == ["loss"]
    assert client.ask("medium", run=0, key="image", step=1)["type"] == "image"
    assert not client.ask("diagnosis", run=0)["isTroubled"]
    assert (client.line()["y"], files()) == ([1], before)
    for path in ("/runs/a/run.json", "/../other/metrics.csv", "/_folder", "/page.css"):
        assert client.request(path)[0] == client.request(path, "POST")[0] == 404
    assert client.ask("details", run="other") == client.ask("details", run=1) == "This run is not there."
    image.symlink_to(image.rename("outside.png").absolute())
    assert "lies outside the run" in client.ask("medium", run=0, key="image", step=1)


def test_each_pixel_keeps_its_least_and_greatest_value_and_a_zoom_gets_every_row():
    random = np.random.default_rng(0)
    steps, values = np.cumsum(random.integers(1, 9, 20_000)), random.standard_cauchy(20_000)
    values[12_345] = np.nan
    client = Client(write_run("run", {"loss": values.tolist()}, steps.tolist()))
    line = client.line()
    assert len(line["x"]) < 310
    np.testing.assert_array_equal(line["y"], values[np.searchsorted(steps, line["x"])])
    assert steps[12_345] in line["x"]
    pixels = np.minimum((steps - steps[0]) * 100 // np.ptp(steps), 99)
    for pixel in range(100):
        assert {np.nanmin(values[pixels == pixel]), np.nanmax(values[pixels == pixel])} <= set(line["y"])
    np.testing.assert_array_equal(client.line(zoom=steps[[500, 700]].tolist())["x"], steps[499:702])


def test_the_catalog_is_sent_only_when_it_changes():
    Path("runs").mkdir()
    client = Client("runs")
    first = client.ask("catalog", version="")
    assert (first["runs"], client.ask("catalog", version=first["version"])) == ([], None)
    write_run("runs/b", {"loss": [1]})
    second = client.ask("catalog", version=first["version"])
    write_run("runs/a", {"loss": [2]})
    third = client.ask("catalog", version=second["version"])
    assert [(run["name"], run["id"]) for run in third["runs"]] == [("a", 1), ("b", 0)]
    assert third["notices"] == []


def test_it_follows_a_run_in_a_bucket(tmp_path):
    url = f"memory://bucket/{tmp_path.name}"
    with new_tracker(dir=f"{url}/run") as tracker:
        step(tracker, loss=2)
        tracker.flush()
        client = Client(url)
        assert client.line()["y"].tolist() == [2]
        step(tracker, loss=1, more=3)
    assert client.ask("catalog", version="")["runs"][0]["status"] == "finished"
    assert (client.line()["y"].tolist(), client.line(key="more")["y"].tolist()) == ([2, 1], [3])
    assert ["path", f"{url}/run"] in client.ask("details", run=0)["Run"]


@pytest.mark.slow
def test_a_notebook_says_that_it_does_not_follow_a_bucket(tmp_path):
    with new_tracker(dir=(url := f"memory://bucket/{tmp_path.name}/run")) as tracker:
        step(tracker, loss=2)
    with pytest.warns(JaxLogWarning, match=f"shows {url} as last downloaded"):
        assert read_runs(url).show().url.startswith("http://127.0.0.1:")


def test_an_incident_opens_with_the_loss_and_offers_no_key_without_values():
    series = {"norm": [9], "aux_loss": [None], "loss_scale": [8], "train/loss": [2]}
    incident = {"kind": "spike", "step": 1, "replica": None, "key": "norm", "keys": ["norm"], "steps": [1]}
    run = write_run("run", {"train/loss": [2]})
    (run / "incidents.jsonl").write_text(json.dumps(incident | {"series": series}) + "\n")
    client = Client(run)
    assert client.ask("diagnosis", run=0)["incidents"][0]["firstKeys"] == ["norm", "train/loss"]
    assert client.ask("incident", run=0, index=0)["keys"] == ["norm", "loss_scale", "train/loss"]


def test_a_chart_counts_the_notes_that_it_has_no_room_for():
    for run in range(5):
        write_run(f"runs/{run}", {"loss": [1, 2], "tokens": [2, 1]})
    question = {"groups": [[run] for run in range(5)], "keys": ["loss"], "zoom": [], "smooth": 0, "pixels": 9}
    (curves,) = Client("runs").ask("curves", x="tokens", **question)
    assert curves["notes"][3:] == ["And 2 more such notes."]


def test_only_so_many_rows_stay_in_memory():
    for run in range(30):
        write_run(f"runs/{run}", {f"key_{name}": [run] * 500 for name in "abcdefghijklmnopqrst"})
    tracemalloc.start()
    client = Client("runs", room=300_000)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1_000_000  # All rows take three times that.
    assert [client.line(run, "key_a")["y"][0] for run in range(30)] == list(range(30))


def test_wrong_arguments_are_errors_and_another_host_is_a_warning(capsys, monkeypatch):
    write_run("run", {"loss": [1]})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, reason in [
            ("nowhere", "no such file"),
            ("run --keys los", "No key matches"),
            (f"run --port {taken.getsockname()[1]}", "Try another --port"),
        ]:
            assert cli.main(["serve", *arguments.split()]) == 2
            assert reason in capsys.readouterr().err

        # The test itself listens only on loopback.
        monkeypatch.setattr(socket, "create_server", lambda *_, **__: taken)
        monkeypatch.setattr(server.Server, "run", lambda self: self._server.close())
        assert cli.main(["serve", "run", "--host", "0.0.0.0"]) == 0
        assert "warning: With --host 0.0.0.0, other machines" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "waitress", None)
    assert cli.main(["serve", "run"]) == 2
    assert "jaxlog-tracking[serve]" in capsys.readouterr().err


def test_the_command_listens_on_loopback_and_ends_on_ctrl_c():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(write_run("run", {"loss": [1]})) as (url, process):
        assert url.startswith("http://127.0.0.1:")
        with opener.open(url) as response:
            assert b"<title>run</title>" in response.read()
        with pytest.raises(urllib.error.HTTPError, match="403") as refusal:
            opener.open(url.partition("?")[0])
        refusal.value.close()
    assert process.returncode == 0
