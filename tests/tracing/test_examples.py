"""The examples learn, and their logs show it."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from jaxlog_tracking import read_run


def run_example(name, steps):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"]
    main(["--backend", "csv", "--dir", "run", "--steps", str(steps)])
    run = read_run("run")
    return {key: run.series(key)[1] for key in run.keys}


@pytest.mark.slow
def test_the_transformer_learns_to_reverse_and_its_attention_sharpens():
    series = run_example("transformer.py", steps=120)
    assert series["accuracy"][0] < 0.5 < 0.95 < series["accuracy"][-1]
    entropies = np.array([series[f"blocks/{layer}/attention/entropy"] for layer in range(2)])
    assert entropies[:, 0] == pytest.approx(np.log(8), abs=0.25)
    assert entropies[:, -1].min() < 1
    assert all(series[f"blocks/{layer}/gradient"].min() > 0 for layer in range(2))
