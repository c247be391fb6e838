"""The benchmarks and the remaining examples, at sizes that only show that they run."""

import re

import numpy as np
import pytest

from benchmarks import chart, logging_cost, scaling, soak, watch
from examples import broken_run, many_seeds
from jaxlog_tracking import JaxLogWarning, read_run
from tests.peers import nnx


@pytest.mark.slow
def test_all_contestants_give_the_same_means(capsys, tmp_path):
    logging_cost.main(
        [
            "--quick",
            "--json=results.json",
            "--rounds",
            "1",
            "--keys",
            "2",
            "--workloads",
            "tiny",
            "--sections",
            "loops",
            "walk",
            "incidents",
            "large_arrays",
            "scan",
            "profile",
            *(() if nnx else ("--skip", "nnx.MultiMetric")),
        ]
    )
    assert "tracker.scan / the bare scan" in capsys.readouterr().out
    chart.main(["results.json", "chart.svg"])
    assert "tracker.jit" in (tmp_path / "chart.svg").read_text()


@pytest.mark.slow
def test_watching_gives_the_same_numbers_as_by_hand(capsys):
    watch.main(["--quick", "--sections", "by_hand", "--rounds", "1", "--window", "2", "--first-calls", "1"])
    assert capsys.readouterr().out.count("first call / by hand") == 4


@pytest.mark.slow
def test_the_other_sections_of_watching_give_their_ratios(capsys):
    sizes = ["--quick", "--rounds", "1", "--window", "2", "--first-calls", "1", "--layouts", "scanned"]
    watch.main([*sizes, "--sections", "health", "growth", "--libraries", "equinox"])
    ratios = re.findall(r"(with it / theirs|2 layers / 1): (\S+)", capsys.readouterr().out)
    assert [name for name, ratio in ratios if float(ratio) > 0] == ["with it / theirs", "2 layers / 1"]


@pytest.mark.slow
def test_scaling_and_soak(capsys):
    scaling.main(["--devices", "1", "--replicas", "2", "--rounds", "1"])
    soak.main(["--steps", "200", "--keys", "2"])
    output = capsys.readouterr().out
    assert "2 replicas" in output
    assert "after the first tenth" in output


def test_each_seed_learns_in_its_own_way():
    many_seeds.main(["--seeds", "2", "--steps", "300", "--dir", "seeds"])
    losses = np.array([read_run(f"seeds/replica_{i}").series("loss")[1] for i in range(2)])
    assert (losses[:, -1] < losses[:, 0]).all()
    assert (losses[0] != losses[1]).all()


@pytest.mark.slow
def test_the_broken_run_is_blamed_on_the_layer_whose_scores_overflowed(capsys):
    with pytest.warns(JaxLogWarning, match="NaN or infinity"):
        broken_run.main(["--steps", "120", "--dir", "broken"])
    [incident] = read_run("broken").incidents
    scores = [incident.series(f"blocks/{layer}/attention/max_score") for layer in range(broken_run.LAYERS)]
    with np.errstate(over="ignore"):
        overflows = [steps[np.isinf(np.exp(np.float16(values)))] for steps, values in scores]
    step, layer = min((own[0], layer) for layer, own in enumerate(overflows) if own.size)
    assert (
        f"Step {step}: NaN or infinity began in the forward pass of 'blocks/{layer}'"
        in capsys.readouterr().out
    )
