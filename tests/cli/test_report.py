"""The report as a file. `integrations/views/test_report_page.py` opens it in a browser."""

import base64
import json
import re
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from jaxlog_tracking import Image, Text
from jaxlog_tracking.views import report
from jaxlog_tracking.views.report import gallery
from tests.runs.made import make_run, write_run


@pytest.fixture(autouse=True)
def without_plotly_itself(monkeypatch):
    monkeypatch.setattr("plotly.offline.get_plotlyjs", str)


def numbers():
    found = re.findall(
        r'data-key="([^"]*)".*?data-numbers="([^"]*)"', Path("a.html").read_text("utf-8"), re.DOTALL
    )
    return {key: json.loads(zlib.decompress(base64.b64decode(data))) for key, data in found}


def test_curves_are_thinned_to_fit_and_keep_their_spikes(jaxlog, monkeypatch):
    values = np.random.default_rng(0).normal(size=(3, 10, 3000))
    values[1, 4, 1776] = 99
    for run, own in enumerate(values):
        write_run(f"runs/{run}", {f"k/{key}": x.tolist() for key, x in enumerate(own)})
    monkeypatch.setattr(report, "MAX_BYTES", 100_000)
    jaxlog("report runs -o a.html --center median --band range")
    assert 99 in numbers()["k/4"][1][0]["high"]
    assert 80_000 < Path("a.html").stat().st_size <= 100_000
    curve, heatmap = numbers()["k/4"][0][1], numbers()["k/*"]["runs"][1]
    assert curve["x"][curve["y"].index(99)] == 1777
    np.testing.assert_allclose(curve["y"], values[1, 4, np.array(curve["x"]) - 1], rtol=5e-5)
    column = heatmap["values"][4].index(99)
    assert heatmap["edges"][column] < 1777 < heatmap["edges"][column + 1]
    monkeypatch.setattr(report, "MAX_BYTES", 30_000)
    assert "do not fit" in jaxlog("report runs -o b.html", 2).err
    assert not Path("b.html").exists()


def test_values_keep_the_digits_in_which_they_differ(jaxlog):
    columns = {"near": [1.0000001, 1.0000002], "far": [1e100, 5e-324], "count": [123456789, 123456790]}
    jaxlog(f"report {write_run('run', columns)} -o a.html")
    for key, values in columns.items():
        np.testing.assert_allclose(numbers()[key][0][0]["y"], values, rtol=1e-14)


def test_media_get_bounded_room_latest_first_and_a_lost_file_is_a_warning(jaxlog, monkeypatch):
    rows = {step: {"a": Text(f"a{step}" * 400), "b": Text(f"b{step}" * 400)} for step in range(3)}
    (file,) = make_run(rows | {3: {"c": Image(np.zeros((2, 2)))}}).glob("media/*")
    file.unlink()
    monkeypatch.setattr(gallery, "MAX_MEDIA_BYTES", 2700)
    assert file.name in jaxlog("report run -o a.html").err
    assert re.findall("<pre>\n(..)", page := Path("a.html").read_text("utf-8")) == ["a1", "a2", "b2"]
    assert "1 more did not fit or cannot be read" in page


def test_a_missing_library_names_the_extra(jaxlog, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "jaxlog-tracking[report]" in jaxlog(f"report {write_run('run', {})} -o a.html", 2).err
