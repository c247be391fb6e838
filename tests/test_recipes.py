"""The manual's three recipes, run as their guides say."""

import re
from pathlib import Path

import numpy as np
import pytest

from examples import language_model, policy_gradient
from jaxlog_tracking import JaxLogWarning, diagnose, read_run, read_runs
from tests.runs.outputs import files

pytestmark = pytest.mark.slow


def test_the_language_model_resumes_and_forks_and_the_fork_is_diagnosed(monkeypatch):
    def train(flags):
        language_model.main(f"--devices 2 {flags}".split())

    monkeypatch.setattr(language_model, "LAYERS", 1)  # Most of the time goes into compiling.
    real, bad = language_model.examples_at, language_model.offsets_of(45)
    monkeypatch.setattr(
        language_model, "examples_at", lambda at: real(at) % (16 if np.array_equal(at, bad) else 128)
    )
    train("--steps 70")
    train("--steps 120")
    base, stored = read_run("runs/base"), files("runs/base")
    steps, tokens = base.series("tokens")
    assert (steps.tolist(), tokens.tolist()) == (list(range(10, 121, 10)), (512 * steps).tolist())
    assert base.series("eval/loss")[1][-1] < 3.3
    assert not diagnose(base).findings
    assert [each.context[45] for each in base.incidents if each.step == 45] == [{"offsets": bad.tolist()}]

    train("--name fast --steps 150 --fork-from base --at 100 --rate 0.3")
    fork = read_run("runs/fast")
    assert files("runs/base") == stored
    assert (fork.parent.name, fork.parent.step) == ("base", 100)
    assert fork.series("loss")[1][:10].tolist() == base.series("loss")[1][:10].tolist()
    assert fork.series("tokens")[1][-1] == 150 * 512
    assert diagnose(fork).findings[0].cause == "learning_rate_high"


def test_the_agents_learn_to_balance_and_only_finished_episodes_count():
    policy_gradient.main(
        ["--backend", "csv", "--dir", "rl", "--steps", "80", "--rates", "0.001", "0.01", "--seeds", "2"]
    )
    run = read_runs("rl").where(rate=0.01, seed=0)[0]
    returns, episodes, env_steps = (run.series(key)[1] for key in ("return/mean", "episodes", "env_steps"))
    assert returns[0] < 50 < 120 < returns[-1]
    # Each step of each environment belongs to one episode, and one episode in each is unfinished.
    assert 80 * 32 * 64 - 32 * 200 < np.sum(returns * episodes) <= 80 * 32 * 64 == env_steps[-1]
    slow, fast = map(
        float, re.findall(r"^0\.0+1 & 2 & (\S+)", Path("rl/returns.tex").read_text(), re.MULTILINE)
    )
    assert slow < 120 < fast
    assert Path("rl/returns.png").stat().st_size


def test_the_notebooks_cells_can_be_run_again(capsys):
    cells, namespace = (Path(language_model.__file__).parent / "notebook.py").read_text().split("# %%"), {}
    for cell in cells[1:4]:
        exec("#" + cell, namespace)
    with pytest.warns(JaxLogWarning, match="earlier tracker was still open"):
        exec("#" + cells[3], namespace)
    for cell in [cells[4], *cells[4:]]:
        exec("#" + cell, namespace)
    runs = read_runs("runs/notebook")
    assert {run.name: run.series("loss")[0][-1] for run in runs} == {"old": 200, "rate=0.5": 400}
    assert "old" in capsys.readouterr().out
