"""`make demo`, and the regression gate of the first example.

After a change that is meant to move the numbers:

    python examples/digits.py --steps 200 --dir runs/demo
    cp runs/demo/metrics.csv integrations/demo/expected.csv
"""

import re
import runpy
from pathlib import Path

import jax
import optax
import pytest

from jaxlog_tracking import JaxLogWarning
from jaxlog_tracking.cli import main
from jaxlog_tracking.testing import assert_runs_close
from tests.runs.outputs import ROOT

EXPECTED = str(Path(__file__).with_name("expected.csv"))
# Rounding moves the values by about 1e-7. atol lets one of the 300 test images change sides.
RTOL, ATOL = 1e-3, 4e-3


def train():
    with jax.default_matmul_precision("highest"):
        runpy.run_path(str(ROOT / "examples/digits.py"))["main"](["--steps", "200", "--dir", "demo"])


def test_the_demo_ranks_its_runs_and_explains_the_one_that_breaks(capsys):
    with pytest.warns(JaxLogWarning, match="The first NaN"):
        runpy.run_path(str(ROOT / "examples/demo.py"))["main"](["--steps", "150", "--dir", "demo"])
    table, diagnosis, report = capsys.readouterr().out.split("$ jaxlog")[1:]
    assert [line.split()[0] for line in table.strip().splitlines()[2:]] == [
        "lr-0.02",
        "lr-0.005",
        "lr-0.001",
        "lr-1.0",
    ]
    assert re.search("the learning rate (is|became) too high", diagnosis.splitlines()[1])
    assert "NaN or infinity began in" in diagnosis
    assert "Saved demo/report.html" in report
    assert report.endswith("jaxlog serve demo\n")


def test_the_first_example_shows_progress_matches_the_expected_run_and_can_be_plotted(capsys):
    train()
    assert "step 200/200 (100%)" in capsys.readouterr().err
    assert main(["compare", "demo", EXPECTED, "--rtol", str(RTOL), "--atol", str(ATOL)]) == 0
    assert main(["plot", "demo", "-o", "demo/curves.png"]) == 0


def test_the_gate_notices_a_learning_rate_that_is_off_by_a_twentieth(monkeypatch):
    adamw = optax.adamw
    monkeypatch.setattr(optax, "adamw", lambda learning_rate: adamw(1.05 * learning_rate))
    train()
    with pytest.raises(AssertionError, match="eval/loss: first at step 100"):
        assert_runs_close("demo", EXPECTED, rtol=RTOL, atol=ATOL)
