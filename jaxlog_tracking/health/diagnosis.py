"""`diagnose`: what went wrong in a stored run, where and when.

`tensors` tells what keys mean, and `evidence` reads the run once. The rules in `incidents`, `sizes` and `formats` then
look through all keys, and each gives at most a finding or two, about the place where the trouble began.
`docs/reference/diagnosis.md` states the rules, and where their thresholds come from.

Steps are counts throughout, as those of incidents are. A finding also names the label of its row, if that has one.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxlog_tracking.health import formats, incidents, sizes
from jaxlog_tracking.health.evidence import Evidence
from jaxlog_tracking.health.findings import Finding
from jaxlog_tracking.runs.reader import StoredRun


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found.

    Attributes:
        findings: What went wrong, causes before their consequences. A healthy run has none.
        remarks: What is good to know, and no fault.
        formats: For each log histogram, the shares that would underflow and overflow in each number format.
        could_log: What would let more rules apply.
        last_step: The last count of steps; `None` for a run with nothing in it.
        status: As in `run.json`; `None` for a CSV file on its own.
    """

    findings: tuple[Finding, ...]
    remarks: tuple[Finding, ...]
    formats: dict[str, dict[str, dict[str, float]]]
    could_log: tuple[str, ...]
    last_step: int | None
    status: str | None


def diagnose(run: StoredRun) -> Diagnosis:
    """Apply every rule to one run."""
    # NaN stands for "no value" in the tables, and NumPy warns of a column that has none.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        evidence = Evidence(run)
        nonfinite, skipped_steps = incidents.nonfinite(evidence)
        dead, frozen = sizes.dead_layers(evidence)
        underflow, fit = formats.float16(evidence)
        growth = sizes.growth(evidence)
        # Gradients that underflow end as zeros, which is no second fault.
        dead = [each for each in dead if not underflow or evidence.tensors[each.key].role == "act"]
        # Each of these makes the layers uneven, so what the later rules would say of them is a consequence.
        uneven = [*growth, *dead, *underflow] or sizes.vanishing(evidence) or sizes.depth(evidence)
        findings = [*uneven, *sizes.update_ratios(evidence), *incidents.spikes(evidence), *nonfinite]
    return Diagnosis(
        tuple(sorted(findings, key=lambda finding: finding.first_step)),
        (*skipped_steps, *frozen, *fit),
        {key: each.shares() for key, each in evidence.magnitudes.items()},
        tuple(_could_log(evidence)),
        evidence.last_step,
        run.manifest.status if run.folder else None,
    )


def _could_log(evidence: Evidence) -> Iterator[str]:
    roles = {tensor.role for tensor in evidence.tensors.values() if tensor.path}
    if "act" not in roles:
        yield "activations with probe(model)"
    if not any(tensor.statistic == "ratio" for tensor in evidence.tensors.values()):
        yield "gradients and updates with watch_optimizer(tx)"
    if not evidence.magnitudes:
        yield "the fit to float16 and fp8 with the statistic 'log_histogram'"
