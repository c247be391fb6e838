import numpy as np
import pytest
from scipy import stats

from jaxlog_tracking import JaxLogWarning, read_runs
from jaxlog_tracking.analysis import bands
from jaxlog_tracking.analysis.bands import Estimator
from tests.runs.made import write_run

# Made-up scores, with the axes (seed, environment).
SCORES = np.array([
    [500, 483, 212, 500, 455, 139, 498, 371],
    [91, 140, 118, 77, 163, 102, 129, 85],
    [12, 19, 3, 41, 25, 8, 33, 15],
]).T  # fmt: skip
# What `get_interval_estimates` of rliable 1.2.0 gave for the first so many environments, with 20,000 resamples, for
# `aggregate_mean`, `aggregate_iqm` and `numpy.median`.
RLIABLE = {
    (3, "mean"): (175.79166667, 142.165625, 204.75),
    (3, "iqm"): (110.83333333, 95.25, 155.41875),
    (3, "median"): (110, 85, 139),
    (1, "mean"): (394.75, 294.5, 479.125),
    (1, "iqm"): (451.75, 273.25, 499),
    (1, "median"): (469, 212, 500),
}


def sweep(scores):
    for (seed, env), score in np.ndenumerate(scores):
        write_run(f"runs/{env}-{seed}", {"score": [int(score)]}, config={"env": env, "seed": seed})
    return read_runs("runs")


@pytest.mark.parametrize(("envs", "center"), RLIABLE)
def test_the_stratified_bootstrap_agrees_with_rliable(envs, center):
    table = sweep(SCORES[:, :envs]).table("score", by="*", center=center, band="bootstrap", strata="env")
    ((_, found, *edges),), (wanted, low, high) = table.values.tolist(), RLIABLE[envs, center]
    assert found == pytest.approx(wanted)
    # Both resample at random. Without strata, the interval of the mean would be over twice as wide.
    assert edges == pytest.approx([low, high], abs=0.04 * (high - low))


def test_each_step_agrees_with_scipy_whatever_the_gaps_the_order_and_the_other_steps(monkeypatch):
    random = np.random.default_rng(0)
    values, counted = (
        random.normal(size=(12, 4)) + np.arange(12)[:, None] % 2 * 3,
        random.random((12, 4)) > 0.2,
    )
    configs, estimator = [{"env": run % 2} for run in range(12)], Estimator("mean", "bootstrap", ("env",))
    band = np.array(estimator.estimate(values, counted, configs))
    for step, (_, low, high) in enumerate(band.T):
        strata = [values[env::2, step][counted[env::2, step]] for env in range(2)]
        wanted = stats.bootstrap(
            strata,
            lambda a, b, axis: np.concatenate([a, b], axis).mean(axis),
            method="percentile",
            random_state=0,
        )
        assert (low, high) == pytest.approx(wanted.confidence_interval, abs=0.04 * (high - low))
    monkeypatch.setattr(bands, "_RESAMPLED_VALUES_AT_ONCE", 1)
    again = estimator.estimate(values[::-1, 1:], counted[::-1, 1:], configs[::-1])
    np.testing.assert_allclose(again, band[:, 1:], rtol=1e-12)


def test_the_interval_of_few_bounded_returns_stays_within_them():
    row = sweep(np.array([[500], [500], [20]])).table("score", by=[], center="iqm", band="bootstrap").iloc[0]
    assert 20 <= row["score/low"] < row["score"] < row["score/high"] <= 500


def test_one_run_in_a_stratum_gives_no_band():
    with pytest.warns(JaxLogWarning, match="only one run has some value of 'env'"):
        row = sweep(SCORES[:1]).table("score", by=[], band="bootstrap", strata="env").iloc[0]
    assert (row["score"], np.isnan(row["score/low"])) == (201, True)
