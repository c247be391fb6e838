"""The diagnosis benchmark runs, and counts as it says."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.diagnosis import scoring
from benchmarks.diagnosis.__main__ import FAMILIES, KEPT_OUT, main
from benchmarks.diagnosis.cases import Case, cases_of
from benchmarks.diagnosis.training import Trained
from jaxlog_tracking import read_run


@pytest.mark.slow
def test_a_mistake_is_trained_logged_and_scored(capsys):
    main(
        ["--families", "regression", "--cases", "log_of_negative*", "--views", "loss_only", "--dir", "bench"]
    )
    [case] = [case for case in cases_of(FAMILIES["regression"]) if case.name.startswith("log_of_negative")]
    assert read_run(f"bench/loss_only/{case.title}").incidents[-1].step == case.onset
    total = [cell.strip() for cell in capsys.readouterr().out.splitlines()[-1].split("|")]
    assert total[1:4] == ["all", "1", "1 (100%)"]


def test_each_case_has_its_own_folder_and_the_kept_out_family_has_every_cause():
    cases = [case for family in FAMILIES.values() for case in cases_of(family)]
    assert len({case.title for case in cases}) == len(cases)
    causes = {case.causes[0] for case in cases if case.causes}
    assert len(causes) == 16
    assert {case.causes[0] for case in cases if case.causes and case.family == KEPT_OUT} == causes


@pytest.mark.parametrize(
    ("factor", "is_harmful"), [(1.0, False), (1.1, False), (3.0, True), (np.nan, True), (np.inf, True)]
)
def test_harm_is_a_clearly_worse_evaluation(factor, is_harmful):
    sound = np.geomspace(2, 0.2, 21)
    own = sound * np.where(np.arange(21) > 10, factor, 1)
    case = Case("family", "name", 0, ("data",), onset=251)
    assert (
        scoring.did_harm(case, Trained(None, {"loss": own}), [Trained(None, {"loss": sound})]) == is_harmful
    )


@pytest.mark.parametrize(
    ("findings", "remarks", "onset", "outcome"),
    [
        (["frozen", "data"], [], 50, "right"),
        (["data", "frozen"], [], 50, "wrong"),
        (["unknown"], [], 50, "unknown"),
        ([], ["frozen"], 50, "missed"),
        ([], ["frozen"], 1, "right"),
    ],
)
def test_the_first_finding_decides(monkeypatch, findings, remarks, onset, outcome):
    findings, remarks = (
        [SimpleNamespace(cause=cause, evidence={}) for cause in own] for own in (findings, remarks)
    )
    monkeypatch.setattr(scoring, "load", str)
    monkeypatch.setattr(scoring, "diagnose", lambda _: SimpleNamespace(findings=findings, remarks=remarks))
    case = Case("family", "name", 0, ("frozen",), onset)
    assert scoring.judge("folder", case, True, "everything", 10, 100).outcome == outcome
