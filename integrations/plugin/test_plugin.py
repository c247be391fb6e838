"""The plugin beside this file, built and installed as a distribution of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from jaxlog_tracking import JaxLogTracker
from jaxlog_tracking.cli import main
from jaxlog_tracking.testing import check_backend
from tests.runs.made import make_run


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    options = ["--offline", "--no-cache", "--no-deps", "--no-build-isolation", "--python", sys.executable]
    install = [sys.executable, "-m", "uv", "pip", "install", *options, "--target", folder]
    subprocess.run([*install, Path(__file__).parent], check=True)
    return folder


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


def stored(folder):
    found = {}
    for row in map(json.loads, Path(folder, "rows.jsonl").read_text().splitlines()):
        for key, value in row["values"].items():
            assert row["step"] not in found.setdefault(key, {})
            found[key][row["step"]] = value
    return found


def test_the_name_is_unknown_until_the_plugin_is_installed():
    with pytest.raises(ValueError, match="Unknown backend 'jsonl'"):
        JaxLogTracker("jsonl")


def test_a_tracker_finds_it_by_name(installed):
    with JaxLogTracker("jsonl", dir="run", every=2) as tracker:
        for step in range(4):
            tracker.log({"loss": float(step)})
    assert stored("run")["loss"] == {2: 0.5, 4: 2.5}


def test_sync_finds_it_by_name(installed):
    make_run({1: {"loss": 0.5}})
    assert main(["sync", "run", "--to", "jsonl"]) == main(["sync", "run", "--to", "jsonl"]) == 0
    assert stored("run") == {"loss": {1: 0.5}}


def test_it_keeps_the_contract(installed):
    check_backend("jsonl", read=lambda run: stored(run.dir))
