"""The report as a file. `integrations/views/test_page.py` opens it in a browser."""

import base64
import html
import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

from jaxlog_tracking import Image, Text
from jaxlog_tracking.views.page import report
from tests.runs.made import make_run, write_run
from tests.views.packets import unpack


def embedded():
    found = re.findall(r'data-question="([^"]*)">([^<]*)', Path("a.html").read_text("utf-8"))
    return {
        tuple(json.loads(html.unescape(name))): unpack(zlib.decompress(base64.b64decode(data)))
        for name, data in found
    }


def rows_of(answers, key, run):
    series = answers["key", key]["runs"][str(run)]
    return series["gaps"].cumsum().astype(int), series["y"]


def test_curves_are_thinned_to_fit_and_keep_their_spikes(jaxlog, monkeypatch):
    values = np.random.default_rng(0).normal(size=(3, 6, 4000))
    values[1, 4, 1776] = 99
    for run, own in enumerate(values):
        write_run(
            f"runs/{run}", {"loss": own[0].tolist()} | {f"k/{key}": x.tolist() for key, x in enumerate(own)}
        )
    assert "thinned" not in jaxlog("report runs -o a.html").out
    np.testing.assert_array_equal(rows_of(embedded(), "k/4", 1)[1], values[1, 4])

    monkeypatch.setattr(report, "MAX_BYTES", 260_000)
    assert "of 6 keys are thinned" in jaxlog("report runs -o a.html").out
    assert 220_000 < Path("a.html").stat().st_size <= 260_000
    steps, kept = rows_of(answers := embedded(), "k/4", 1)
    assert (steps[kept.argmax()], len(rows_of(answers, "loss", 1)[0])) == (1777, 4000)
    np.testing.assert_allclose(kept, values[1, 4, steps - 1], rtol=1e-4)

    monkeypatch.setattr(report, "MAX_BYTES", 0)
    jaxlog("report runs -o a.html")
    assert len(rows_of(embedded(), "k/4", 1)[0]) == pytest.approx(report.LEAST_POINTS, rel=0.05)


def test_rounded_values_keep_the_digits_in_which_they_differ(jaxlog, monkeypatch):
    columns = {
        "near": 1 + np.arange(999) * 1e-7,
        "far": np.geomspace(1e100, 1e-300, 999),
        "count": 2.0**50 + np.arange(999),
    }
    monkeypatch.setattr(report, "MAX_BYTES", 0)
    jaxlog(f"report {write_run('run', {key: own.tolist() for key, own in columns.items()})} -o a.html")
    for key, tolerance in {"near": 1e-8, "far": 1e-4, "count": 0}.items():
        steps, kept = rows_of(embedded(), key, 0)
        np.testing.assert_allclose(kept, columns[key][steps - 1], rtol=tolerance)


def test_media_get_bounded_room_latest_first_and_a_lost_file_is_a_warning(jaxlog, monkeypatch):
    random = np.random.default_rng(0)
    rows = {step: {key: Text(random.bytes(600).hex()) for key in "ab"} for step in range(3)}
    (file,) = make_run(rows | {3: {"c": Image(np.zeros((2, 2)))}}).glob("media/*")
    file.unlink()
    monkeypatch.setattr(report, "MEDIA_BYTES", 3800)
    assert file.name in jaxlog("report run -o a.html").err
    answers = embedded()
    assert [answers["steps", 0, key]["steps"] for key in "ab"] == [[0, 2], [2]]
    assert file.name in answers["medium", 0, "c", 3]["error"]


def test_a_run_that_cannot_be_read_is_named_in_the_page(jaxlog):
    write_run("runs/a", {"loss": [1]})
    (write_run("runs/b", {"loss": [1]}) / "run.json").write_text("[]")
    assert "runs/b" in jaxlog("report runs -o a.html").err
    assert "runs/b" in embedded()["catalog",]["notices"][0]


@pytest.mark.parametrize("flags", ["--keys los", "--group-by rl", "--x los", "--where lr=2", "--at min los"])
def test_a_wrong_flag_is_an_error(jaxlog, flags):
    write_run("run", {"loss": [1]}, config={"lr": 1})
    assert re.search("No (run has|key matches)", jaxlog(f"report run -o a.html {flags}", 2).err)
    assert not Path("a.html").exists()


def test_each_run_has_the_diagnosis_that_the_command_gives(jaxlog):
    make_run({1: {"loss": 2.0}, 2: {"loss": 1.0}}, {1: {"loss": 2.0}, 2: {"loss": np.nan}})
    jaxlog("report run -o a.html")
    for replica in (0, 1):
        printed, diagnosis = jaxlog(f"diagnose run/replica_{replica}").out, embedded()["diagnosis", replica]
        assert (" ".join(diagnosis["lines"]).split(), diagnosis["isTroubled"]) == (
            printed.split(),
            bool(replica),
        )
