"""Runs on a bucket: s3fs against moto's server on loopback, and fsspec's own file systems where any will do."""

import io
import json
import logging
import os
import random
import signal
import threading
import warnings
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server

from integrations.wandb_server import connected
from jaxlog_tracking import Histogram, Image, JaxLogError, JaxLogTracker, JaxLogWarning, cli, read_run
from jaxlog_tracking.runs import journal, remote, upload, writer
from jaxlog_tracking.runs.format import read_manifest
from tests.runs.outputs import cells, run_python, wait_until
from tests.tracker.helpers import run_script, table


class S3:
    """Moto's server, which notes each upload, and refuses every request or holds it back on demand."""

    def __init__(self):
        self.puts, self.is_refusing, self.answering = [], False, threading.Event()
        self.expired_key, self.keeps = None, None
        self.answering.set()
        self._moto = create_backend_app("s3")

    def __call__(self, request, respond):
        self.answering.wait()
        if self.keeps and request["QUERY_STRING"].startswith("delete"):
            body = request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
            if self.keeps in body:
                self.keeps = None
                respond("200 OK", [])
                return [b"<DeleteResult><Error><Code>InternalError</Code></Error></DeleteResult>"]
            request["wsgi.input"] = io.BytesIO(body)
        if f"Credential={self.expired_key}/" in request.get("HTTP_AUTHORIZATION", ""):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("400 Bad Request", [])
            return [b"<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"]
        if self.is_refusing:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        if request["REQUEST_METHOD"] == "PUT":
            self.puts.append((request["PATH_INFO"], int(request.get("CONTENT_LENGTH") or 0)))
        return self._moto(request, respond)


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, s3 := S3(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        # By name, since looking one up is what a client cannot do by itself while Python exits.
        patch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{server.port}")
        s3.fs = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        s3.fs.makedirs("bucket", exist_ok=True)  # Moto's buckets outlive its servers.
        yield s3
    server.shutdown()
    server.server_close()


def on_node(name, monkeypatch):
    monkeypatch.setenv("JAXLOG_DIR", name)


def contents(folder):
    return {name: (folder / name).read_bytes() for name in journal.own_files(folder)}


TRAIN = """
import os, signal, sys
from jaxlog_tracking import Histogram, JaxLogTracker
def train(backend, dir, start, stop=None):
    tracker = JaxLogTracker(backend, dir=dir, resume=True, start_step=start, every=5)
    for step in range(start + 1, 61):
        tracker.log({"loss": 1 / step, **({"late": step} if step > 25 else {})})
        if step % 10 == 0:
            tracker.write({"spread": Histogram([0, step], [1])})
            tracker.flush()
        if step == stop:
            while '"id"' not in (tracker.dir / "run.json").read_text():
                pass
            tracker.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    return tracker
"""


@pytest.mark.slow
def test_a_killed_run_goes_on_from_an_empty_node_in_the_same_wandb_run(s3, monkeypatch):
    url = "s3://bucket/killed"
    with connected(monkeypatch) as server:
        on_node("first", monkeypatch)
        assert run_script(TRAIN + f"train('wandb', {url!r}, 0, 42)").returncode == -signal.SIGKILL
        assert max(table(url)) == 42
        on_node("second", monkeypatch)
        done = run_script(TRAIN + f"train('wandb', {url!r}, 20)")  # It closes as Python exits.
        assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    exec(TRAIN + "train('csv', 'whole', 0).close()", {})
    s3.fs.get("bucket/killed", "plain", recursive=True)
    assert sorted(os.listdir("plain")) == ["backup", "media.jsonl", "metrics.csv", "run.json"]
    assert table("plain") == table("whole")
    assert read_run("plain").histograms("spread") == read_run("whole").histograms("spread")
    assert server.run.series("loss")[-1][0] == 60


def test_outages_and_the_bytes_uploaded(s3, monkeypatch):
    monkeypatch.setattr(upload, "UPLOAD_SECONDS", 0.2)
    monkeypatch.setattr(upload, "_RETRY_SECONDS", 0.02)
    url, rng, s3.puts = "s3://bucket/outage", np.random.default_rng(0), []
    with warnings.catch_warnings(record=True) as caught, JaxLogTracker(dir=url, every=1) as tracker:
        warnings.simplefilter("always")
        for step in range(1, 15):
            s3.is_refusing = 10 <= step < 12
            monkeypatch.setattr(
                tracker._lifecycle.destinations.writer, "_timeout", 0.05 if step == 10 else 60
            )
            tracker.log({str(key): rng.random() for key in range(20 * step)})
            tracker.flush()
        tracker.log({"0": 1.0})
        wait_until(lambda: read_run(url).series("0")[0][-1] == 15)
    (warning,) = caught
    assert "Cannot upload to s3://bucket/outage" in str(warning.message)
    assert contents(read_run(url).path) == contents(tracker.dir)
    assert sum(size for _, size in s3.puts) < 2 * s3.fs.du("bucket/outage")
    assert set(Counter(name for name, _ in s3.puts).values()) == {1}


def test_a_silent_bucket_holds_nothing_up_and_this_node_uploads_the_rest_later(s3, monkeypatch):
    monkeypatch.setattr(upload, "_LEAST_CLOSE_SECONDS", 0)
    tracker = JaxLogTracker(dir="s3://bucket/silent", close_timeout=0.05)
    tracker.log({"x": 1})
    s3.answering.clear()
    try:
        with pytest.warns(JaxLogWarning, match="Cannot upload"):
            tracker.flush()
        tracker.log({"x": 2})
        with pytest.warns(JaxLogWarning, match="did not finish within close_timeout"):
            tracker.close()
        with monkeypatch.context() as patch:
            patch.setattr(remote, "REACH_SECONDS", 0.05)
            with pytest.raises(JaxLogError, match=r"Cannot reach s3://bucket/other .*no answer"):
                JaxLogTracker(dir="s3://bucket/other")
    finally:
        s3.is_refusing = True
        s3.answering.set()
        tracker._lifecycle.destinations.writer._thread.join()
        s3.is_refusing = False
    assert not s3.fs.exists("bucket/silent/metrics.csv")
    JaxLogTracker(dir=tracker.url, resume=True).close()
    assert table(tracker.url) == {1: {"x": 1}, 2: {"x": 2}}


def test_a_second_writer_is_noticed_and_neither_loses_a_row(s3, monkeypatch):
    url = "s3://bucket/twice"
    first = JaxLogTracker(dir=url)
    first.log({"x": 1})
    first.flush()
    on_node("other", monkeypatch)
    with pytest.raises(JaxLogError, match="s3://bucket/twice already holds a run"):
        JaxLogTracker(dir=url)
    with JaxLogTracker(dir=url, resume=True) as second:
        assert second.step == 1
        second.log({"x": 20})
        first.log({"x": 2})
        with pytest.warns(JaxLogWarning, match="Another writer has taken over s3://bucket/twice"):
            first.close()
    assert table(url) == {1: {"x": 1}, 2: {"x": 20}}
    assert table(first.url) == {1: {"x": 1}, 2: {"x": 2}}


def test_errors_at_the_start_and_offline_mode(s3, monkeypatch):
    fsspec.register_implementation("absent", "not_installed.FileSystem", clobber=True, errtxt="Install it")
    for url, words in [("s3://no-such-bucket/run", "Cannot reach"), ("absent://me:hush@a/b", "missing")]:
        with pytest.raises(JaxLogError, match=words) as error:
            JaxLogTracker(dir=url)
        assert "hush" not in str(error.value)
    with pytest.raises(FileNotFoundError, match="no run at s3://bucket/nothing"):
        read_run("s3://bucket/nothing")
    assert not os.listdir()
    monkeypatch.setenv("JAXLOG_BACKEND", "csv")
    with pytest.warns(JaxLogWarning, match="offline"):
        tracker = JaxLogTracker("wandb", dir="absent://bucket/run")
    tracker.close()
    assert (tracker.url, read_manifest(tracker.dir).name) == (None, "run")


def test_commands_replicas_and_overwrite(s3, monkeypatch, capsys):
    on_node("s3://bucket/all", monkeypatch)
    s3.fs.pipe_file("bucket/all/a[1]/checkpoint", b"mine")
    s3.fs.pipe_file("bucket/lone.csv", b"step,x\n1,2\n")
    with JaxLogTracker(name="a[1]", replicas=2) as tracker:
        tracker.log({"x": np.array([1, 2])})
        tracker.flush()
        assert table(f"{tracker.url}/replica_1") == table("s3://bucket/lone.csv") == {1: {"x": 2}}
        with pytest.raises(JaxLogError, match=r"such as s3://bucket/all/a\[1\]/replica_0"):
            read_run(tracker.url)
    with JaxLogTracker(name="a[1]", overwrite=True) as tracker:
        tracker.log({"x": 2})
    url = tracker.url
    assert [Path(name).name for name in s3.fs.find("bucket/all")] == ["checkpoint", "metrics.csv", "run.json"]
    assert cli.main(["compare", f"{url}/metrics.csv", "s3://bucket/lone.csv"]) == 0
    assert (
        cli.main(["sync", url, "--to", "tensorboard"]) == cli.main(["show", url, "--follow", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["status"] == "finished"
    assert json.loads(s3.fs.cat_file("bucket/all/a[1]/run.json"))["delivered"] == {"tensorboard": 1}


def test_preemptions_do_not_upload_the_table_again_and_again(tmp_path):
    url, handler = f"file://{tmp_path}/bucket", signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        for step, plain_rows in enumerate([1, 1, 1, 4], 1):
            with JaxLogTracker(dir=url, resume=True, flush_on_sigterm=True, total_steps=4) as tracker:
                tracker.log({"x": 1})
                signal.raise_signal(signal.SIGTERM)
            assert (len(table(url)), len(cells("bucket/metrics.csv")) - 1) == (step, plain_rows)
    finally:
        signal.signal(signal.SIGTERM, handler)


def test_a_reader_sees_a_flushed_run_after_every_single_upload_of_any_history(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_REWRITE_ALLOWANCE", 2**15)  # Some cells then wait for their column.
    url, rng, put = f"file://{tmp_path}/bucket", random.Random(0), remote.Bucket.put
    seen, step = [], 0

    def put_and_read(bucket, name, source):
        put(bucket, name, source)
        if not name.startswith(".live") and not journal.is_media(name):
            seen.append(table(url))

    monkeypatch.setattr(remote.Bucket, "put", put_and_read)
    for _ in range(5):
        on_node(rng.choice("ab"), monkeypatch)
        step, scale = rng.randint(step // 2, step), rng.choice([None, 10])
        with JaxLogTracker("tensorboard", dir=url, resume=True, start_step=step, every=2) as tracker:
            for _ in range(9):
                tracker.log({f"k{rng.randrange(40)}": rng.random()}, scale and scale * tracker.step)
                if rng.random() < 0.4:
                    media = {"h": Histogram([0, 1], [tracker.step]), "i": Image(np.eye(2) * rng.random())}
                    tracker.write({"w": rng.random(), **media}, rng.choice([None, 1]))
                    tracker.flush()
                    assert table(url) == table(tracker.dir)
                    assert read_run(url).media("i") == read_run(tracker.dir).media("i")
        step = tracker.step
        assert contents(tmp_path / "bucket") == contents(tracker.dir)
        assert seen
        assert all(each == table(tracker.dir) for each in seen)
        seen.clear()


def test_a_delete_that_fails_inside_an_answer_of_200_leaves_no_patch(s3):
    s3.keeps = b".live/00000000"
    with JaxLogTracker(dir="s3://bucket/careless", every=1) as tracker:
        for _ in range(2):
            tracker.log({"x": 1})
            tracker.flush()
    assert (s3.keeps, len(table(tracker.url))) == (None, 2)
    assert [Path(name).name for name in s3.fs.find("bucket/careless")] == ["metrics.csv", "run.json"]


def test_s3_lets_only_one_writer_create_a_claim(s3):
    bucket = remote.Bucket("s3://bucket/claimed")
    assert [bucket.create(".live/claims/0", writer) for writer in (b"a", b"b", b"a")] == [True, False, True]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Cannot upload.*expired")
@pytest.mark.guarantee
def test_renewed_credentials_are_picked_up_by_the_writer_and_by_readers(s3, monkeypatch):
    monkeypatch.setattr(upload, "_RETRY_SECONDS", 0.02)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "first")
    with JaxLogTracker(dir="s3://bucket/renewed", every=1) as tracker:
        for step in 1, 2:
            tracker.log({"x": step})
            tracker.flush()
            assert len(table(tracker.url)) == step
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "second")
            monkeypatch.setattr(s3, "expired_key", "first")


@pytest.mark.slow
def test_a_forked_child_reads_a_url_that_its_parent_has_read(s3):
    s3.fs.pipe_file("bucket/shared.csv", b"step,x\n1,2\n")
    source = """
        import multiprocessing
        from jaxlog_tracking import read_run
        def last(url):
            return float(read_run(url).series("x")[1][-1])
        url = "s3://bucket/shared.csv"
        last(url)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(last, [url]), last(url))
    """
    assert run_python(source).stdout == "2.0 2.0\n"
