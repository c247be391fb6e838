"""MLflowBackend against a real SQLite store, and against a stand-in for the REST server."""

import json
import math
import random
import re
import shlex
from pathlib import Path

import mlflow
import numpy as np
import PIL.Image
import pytest
import requests
import responses
from mlflow.utils.validation import _validate_metric

from integrations.backends.test_media_mirrors import MEDIA, TEXTS
from jaxlog_tracking import Histogram, Image, MLflowBackend, Row, RunInfo, Table, Text
from jaxlog_tracking.backends import delivery
from jaxlog_tracking.backends.mlflow import artifact_folder, legal_key
from jaxlog_tracking.cli import main
from jaxlog_tracking.runs.format import read_manifest
from jaxlog_tracking.testing import check_backend
from tests.runs.made import make_run
from tests.runs.outputs import Driver, run_python, wait_until

SERVER = "http://127.0.0.1:9"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Making the tables takes seconds, so the tests share them."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
    return f"sqlite:///{folder}/mlflow.db"


@pytest.fixture
def client(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    return mlflow.MlflowClient()


def run_id(folder="run"):
    return read_manifest(Path(folder)).backends["mlflow"]["run_id"]


def history(client, key, run=None):
    metrics = client.get_metric_history(run or run_id(), legal_key(key))
    return [(metric.step, metric.value) for metric in sorted(metrics, key=lambda m: (m.step, m.timestamp))]


def test_it_keeps_the_contract(client):
    check_backend(
        MLflowBackend,
        read=lambda run: {
            key: dict(history(client, key, run.ids["run_id"])) for key in ("loss", "eval/correct")
        },
    )


def test_metrics_params_and_media_arrive(client):
    config = {"optimizer": {"lr": 0.1}, "sizes": [8, 2], "odd [key]": None, "long": "x" * 7000}
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    with Driver(MLflowBackend(tags={"team": "vision"}), project="digits", name="first", config=config) as run:
        row = run.write(1, {"loss": 0.1, "a[0]": 1, "a(0)": 2, "a_0_": 3, "bad": math.nan})
        run.write(2, loss=0.2, weights=Histogram([0, 1], [3]), picture=Image(pixels), sample=Text("größe"))
    assert not run.notices
    stored = client.get_run(run_id())
    assert (stored.info.run_name, stored.info.status, stored.data.tags["team"]) == (
        "first",
        "FINISHED",
        "vision",
    )
    assert client.get_experiment(stored.info.experiment_id).name == "digits"
    assert stored.data.params == {
        "optimizer.lr": "0.1",
        "sizes": "[8, 2]",
        legal_key("odd [key]"): "None",
        "long": "x" * 6000,
    }
    assert history(client, "loss") == [(1, 0.1), (2, 0.2)]
    assert [history(client, key) for key in ("a[0]", "a(0)", "a_0_")] == [[(1, 1)], [(1, 2)], [(1, 3)]]
    (bad,) = client.get_metric_history(run_id(), "bad")
    assert math.isnan(bad.value)
    assert bad.timestamp == int(row.wall_time * 1000)
    files = Path(client.download_artifacts(run_id(), ""))
    assert json.loads((files / "histograms/weights/2.json").read_text())["counts"] == [3]
    assert (files / "text/sample/2.txt").read_text("utf-8") == "größe"
    with PIL.Image.open(files / "images/picture/2.png") as picture:
        np.testing.assert_array_equal(picture, pixels)


def test_videos_sounds_and_tables_become_artifacts(client, monkeypatch):
    monkeypatch.setattr("jaxlog_tracking.backends.mlflow._MAX_TAG_CHARS", 170)
    with Driver(MLflowBackend()) as run:
        run.write(1, table=Table({"n": [math.nan]}))
        for step in (2, 3, 4, 4):
            run.write(step, MEDIA)
    for _ in ("live", "synced"):
        files = Path(client.download_artifacts(run_id(), ""))
        assert (files / "videos/video/4.mp4").read_bytes() == MEDIA["video"].mp4
        assert (files / "audio/audio/4.wav").read_bytes() == MEDIA["audio"].wav
        assert json.loads((files / "tables/table/1.json").read_text())["data"] == [["nan"]]
        stored = client.get_run(run_id())
        assert re.findall(r"\d", stored.data.tags["mlflow.loggedArtifacts"]) == ["2", "3", "4"]
        table = client.load_table(stored.info.experiment_id, "tables/table/4.json", [run_id()])
        assert table["<em>text"].tolist() == TEXTS
        assert main(["sync", "run", "--to", "mlflow", "--again"]) == 0


def test_a_resumed_run_continues_and_a_changed_param_becomes_a_tag(client):
    with Driver(MLflowBackend(), config={"lr": 0.1}) as run:
        for step in (1, 2, 3):
            run.write(step, loss=step / 10)
    first = run_id()
    with Driver(MLflowBackend(), config={"lr": 0.2}, resume=True, start_step=1) as run:
        run.tracker.update_config({"new": 1})
        run.write(2, loss=0.2)
        run.write(3, loss=0.5)
    assert run_id() == first
    assert history(client, "loss") == [(1, 0.1), (2, 0.2), (3, 0.3), (3, 0.5)]
    data = client.get_run(first).data
    assert (data.params, data.tags["config.lr"]) == ({"lr": "0.1", "new": "1"}, "0.2")


def test_a_crash_is_marked_failed(client):
    with pytest.raises(ZeroDivisionError), Driver(MLflowBackend()) as run:
        run.write(1, loss=1 / 0)
    assert client.get_run(run_id()).info.status == "FAILED"


def test_an_active_run_is_adopted_and_left_open(client):
    with mlflow.start_run() as active:
        with Driver(MLflowBackend(), config={"lr": 0.1}) as run:
            run.write(1, loss=0.5)
        stored = client.get_run(active.info.run_id)
    assert (stored.info.status, stored.data.metrics, stored.data.params) == (
        "RUNNING",
        {"loss": 0.5},
        {"lr": "0.1"},
    )


def test_replicas_become_children_of_an_active_run(client):
    with mlflow.start_run() as active, Driver(MLflowBackend(), replicas=2) as run:
        run.write_rows([Row(1, 1.7e9, {"loss": loss}) for loss in (0.25, 0.5)])
    for index, loss in enumerate((0.25, 0.5)):
        data = client.get_run(run_id(f"run/replica_{index}")).data
        assert (data.metrics, data.tags["mlflow.parentRunId"]) == ({"loss": loss}, active.info.run_id)


def test_sync_after_a_kill_duplicates_nothing(client):
    with Driver(MLflowBackend()) as run:
        for step, loss in enumerate([0.5, math.inf, math.nan]):
            run.write(step, loss=loss)
            run.write_rows([Row(step, 2e9, {"acc": 1})])  # The merged row gets this later time.
    with Driver(resume=True) as run:
        run.write(3, loss=0.25)
    manifest = Path("run/run.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "delivered": {}}))
    assert main(["sync", "run", "--to", "mlflow"]) == main(["sync", "run", "--to", "mlflow"]) == 0
    assert [step for step, _ in history(client, "loss")] == [0, 1, 2, 3]


def test_a_deleted_run_is_sent_anew_on_request(client, capsys):
    with Driver(MLflowBackend()) as run:
        run.write(1, loss=0.5)
    client.delete_run(run_id())
    with Driver(resume=True) as run:
        run.write(2, loss=0.25)
    assert main(["sync", "run", "--to", "mlflow"]) == 2
    assert "--again" in capsys.readouterr().err
    assert main(["sync", "run", "--to", "mlflow", "--again"]) == 0
    assert history(client, "loss") == [(1, 0.5), (2, 0.25)]


def test_the_default_experiment_is_mlflows_own_and_one_that_is_gone_is_explained(client, monkeypatch, capsys):
    def sync(*options):
        assert main(["sync", "run", "--to", "mlflow", *options]) == 2
        return " ".join(capsys.readouterr().err.split())

    provided = client.create_experiment("provided")
    default = "mlflow.tracking.default_experiment.registry.DEFAULT_EXPERIMENT_ID"
    monkeypatch.setattr(default, provided)
    with Driver(MLflowBackend()) as run:
        run.write(1, loss=0.5)
    assert client.get_run(run_id()).info.experiment_id == provided
    client.delete_experiment(provided)
    with Driver(MLflowBackend(), resume=True) as run:
        run.write(2, loss=0.5)
    for message in (run.notices[0], sync("--again"), sync("--project", "provided")):
        assert re.search(f"'provided' was deleted.*restore -x {provided}", message)
    monkeypatch.setattr(default, "404")
    assert "no experiment with the id 404" in sync()
    monkeypatch.setattr(default, None)
    assert "no default experiment" in sync()
    for uri in ("some/folder", "unknown://me:secret@nowhere"):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        assert f"no usable store at {uri.replace('secret', 'PASSWORD')}" in (message := sync())
        assert "secret" not in message


def test_names_are_legal_and_distinct():
    rng = random.Random(0)
    keys = {"".join(rng.choices("aA._/ :[損\n\\", k=rng.randint(0, 5))) for _ in range(3000)}
    keys |= {"k" * 250, "k" * 251, "k" * 252, "k" * 237 + "/./" + "k" * 20, "\udc80"}
    keys |= set(map(legal_key, keys))
    for key in keys:
        _validate_metric(legal_key(key), 1.0, 0, 0)
        assert re.fullmatch(r"[a-z0-9_-]{1,100}", artifact_folder(key))
    assert len(set(map(legal_key, keys))) == len(set(map(artifact_folder, keys))) == len(keys)
    assert legal_key("model/layers/0/attn.entropy-max") == "model/layers/0/attn.entropy-max"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", SERVER)
    info = {"run_id": "abc", "run_uuid": "abc", "experiment_id": "7", "status": "RUNNING"}
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        api = f"{SERVER}/api/2.0/mlflow"
        mock.get(f"{api}/experiments/get-by-name", status=404, json={"error_code": "RESOURCE_DOES_NOT_EXIST"})
        mock.post(f"{api}/experiments/create", json={"experiment_id": "7"})
        mock.post(f"{api}/runs/create", json={"run": {"info": info}})
        mock.get(f"{api}/runs/get", json={"run": {"info": info}})
        mock.post(f"{api}/runs/update", json={"run_info": info})
        mock.post(f"{api}/runs/log-batch", json={})
        yield mock


def bodies(server, endpoint):
    return [call.request.body for call in server.calls if call.request.url.endswith(endpoint)]


def test_rest_batches_stay_within_the_limits(server):
    backend = MLflowBackend()
    config = {f"p{i}": i for i in range(250)} | {f"long{i}": "損" * 6000 for i in range(40)}
    backend.start(RunInfo(dir=Path(), name="first", project="digits", config=config))
    backend.write(Row(1, 1.7e9, {f"k{i}": i for i in range(2500)}))
    backend.write(Row(2, 1.7e9, {f"{'損' * 240}{i}": i for i in range(1000)}))
    backend.close(failed=False)
    assert max(map(len, bodies(server, "log-batch"))) <= 1_000_000
    batches = list(map(json.loads, bodies(server, "log-batch")))
    params, metrics = ([len(batch.get(kind, [])) for batch in batches] for kind in ("params", "metrics"))
    assert (max(params), sum(params), max(metrics), sum(metrics)) == (100, 290, 1000, 3500)
    assert json.loads(bodies(server, "runs/create")[0])["experiment_id"] == "7"
    assert json.loads(bodies(server, "runs/update")[-1])["status"] == "FINISHED"


def test_quick_rows_share_a_request(server, monkeypatch):
    monkeypatch.setattr("jaxlog_tracking.backends.mlflow._SEND_SECONDS", 1e6)
    make_run({step: {"loss": 0.5} for step in range(500)})
    assert main(["sync", "run", "--to", "mlflow"]) == 0
    assert [len(json.loads(body)["metrics"]) for body in bodies(server, "log-batch")] == [1, 499]


def test_a_row_that_waits_for_a_batch_goes_when_no_other_comes(server):
    with Driver(MLflowBackend()) as run:
        run.write(1, loss=0.5)
        run.write(2, accuracy=0.9)
        wait_until(lambda: any(b"accuracy" in body for body in bodies(server, "log-batch")))


def test_the_suggested_command_names_the_server_and_experiment_but_no_password(server, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setattr(MLflowBackend, "start", lambda *_: 1 / 0)
    with Driver(MLflowBackend(tracking_uri="http://me:secret@127.0.0.1:9", experiment="a b")) as run:
        run.write(1, loss=0.5)
    assert shlex.split(run.notices[0].partition("send them with: ")[2]) == [
        *("env", "MLFLOW_TRACKING_URI=http://me:PASSWORD@127.0.0.1:9"),
        *("jaxlog", "sync", str(run.dir), "--to", "mlflow", "--project", "a b"),
    ]


def test_a_refused_batch_is_reported_and_sync_sends_it(server):
    url = f"{SERVER}/api/2.0/mlflow/runs/log-batch"
    server.replace("POST", url, status=400, json={"error_code": "BAD_REQUEST"})
    with Driver(MLflowBackend()) as run:
        run.write(1, loss=0.5)
        run.write(2, loss=0.25)  # It is still waiting at close.
    (notice,) = run.notices
    assert json.loads(bodies(server, "runs/update")[-1])["status"] == "FINISHED"
    assert re.search("BAD_REQUEST.*jaxlog sync .*run --to mlflow", notice)
    server.replace("POST", url, json={})
    server.calls.reset()
    assert main(["sync", "run", "--to", "mlflow"]) == 0
    assert json.loads(bodies(server, "log-batch")[0])["metrics"][0]["value"] == 0.5
    assert not bodies(server, "runs/create")


def test_a_server_that_is_down_at_the_start_gets_one_run_with_every_row(server, monkeypatch):
    monkeypatch.setattr(delivery, "_RETRY_SECONDS", 0.01)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    create, batch = (f"{SERVER}/api/2.0/mlflow/runs/{name}" for name in ("create", "log-batch"))
    server.replace("POST", create, body=requests.ConnectionError("refused"))
    server.replace("POST", batch, status=503, body="Service Unavailable")
    with Driver(MLflowBackend(), config={"lr": 0.1}) as run:
        run.write(1, loss=0.5)
        wait_until(lambda: len(bodies(server, "runs/create")) > 1)
        server.replace("POST", create, json={"run": {"info": {"run_id": "abc"}}})
        wait_until(lambda: bodies(server, "log-batch"))
        made = len(bodies(server, "runs/create"))
        server.replace("POST", batch, json={})
        wait_until(lambda: any(b"loss" in body for body in bodies(server, "log-batch")))
    (notice,) = run.notices
    assert "cannot reach its server" in notice
    assert (len(bodies(server, "runs/create")), read_manifest(run.dir).delivered) == (made, {"mlflow": 1})


def test_a_script_that_ends_without_close_finishes_its_run(client):
    run_python("""
        from jaxlog_tracking import JaxLogTracker
        tracker = JaxLogTracker("mlflow", dir="run", every=2)
        for step in range(3):
            tracker.log({"loss": float(step)})
    """)
    assert history(client, "loss") == [(2, 0.5), (3, 2.0)]
    assert client.get_run(run_id()).info.status == "FINISHED"


def test_a_fork_has_the_whole_curve_and_its_tags_notes_and_edits(client):
    make_run({1: {"x": 1}, 2: {"x": 2}}, dir="parent")
    with Driver("mlflow", fork_from="parent", start_step=1, tags=["a", "b"], notes="first") as run:
        run.write(2, x=20)

    def described():
        stored = client.get_run(run_id())
        tags = stored.data.tags
        return (
            stored.info.run_name,
            sorted(key for key in tags if "mlflow" not in key),
            tags["mlflow.note.content"],
        )

    assert described() == ("run", ["a", "b"], "first")
    assert main(["edit", "run", "--untag", "a", "--name", "new", "--notes", ""]) == 0
    assert main(["sync", "run", "--to", "mlflow"]) == 0
    assert (described(), history(client, "x")) == (("new", ["b"], ""), [(1, 1), (2, 20)])
