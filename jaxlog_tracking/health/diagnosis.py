"""`diagnose`: what went wrong in a stored run, where, when and why.

`roles` tells what keys mean, and `evidence` reads the run once and has the `detectors` find its events. Each of the
`causes` then looks for its own signs. The one that began first is told, with its consequences folded into it.

Steps are counts throughout, as those of incidents are. A finding also names the label of its row, if that has one.
"""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxlog_tracking.health.against import departure
from jaxlog_tracking.health.causes import data, layers, loop, nonfinite, optimizer, precision, unknown
from jaxlog_tracking.health.causes.base import Cause
from jaxlog_tracking.health.evidence import Evidence
from jaxlog_tracking.health.findings import Finding, Remark, as_remark
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.runs.reader import Run, StoredRun, load

# Of causes that may have begun in the same step, the earlier here is taken: its signs are the harder to come by.
_CAUSES: tuple[type[Cause], ...] = (
    loop.StateReset,
    optimizer.WrongSign,
    layers.AttentionLogits,
    optimizer.LearningRateHigh,
    optimizer.WeightDecay,
    layers.Initialization,
    optimizer.Epsilon,
    precision.Precision,
    optimizer.LearningRateLow,
    data.RepeatedData,
    data.Overfitting,
    layers.NoGradient,
    layers.Frozen,
    data.Data,
    layers.UnexplainedLayer,
    nonfinite.NonFinite,
    unknown.UnexplainedLoss,
    loop.Slowdown,
)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. It prints as `jaxlog diagnose` does.

    Attributes:
        findings: What went wrong, the likeliest root cause first. A healthy run has none.
        remarks: What is good to know, and did no harm or may be meant.
        formats: For each log histogram, the shares that would underflow and overflow in each number format.
        could_log: What would let more causes be told.
        last_step: The last count of steps; `None` for a run with nothing in it.
        status: As in `run.json`; `None` for a CSV file on its own.
    """

    findings: tuple[Finding, ...]
    remarks: tuple[Finding, ...]
    formats: dict[str, dict[str, dict[str, float]]]
    could_log: tuple[str, ...]
    last_step: int | None
    status: str | None

    def lines(self) -> list[str]:
        """A line for each finding and remark, or a single line if nothing went wrong."""
        remarks = [each.text for each in self.remarks if each.kind != "formats" or not self.findings]
        advice = [f"To see more, log {'; '.join(self.could_log)}."] if self.could_log else []
        if self.findings:
            return [finding.text for finding in self.findings] + remarks + advice
        if self.last_step is None:
            return ["The run has no rows, so there is nothing to diagnose."]
        ending = {
            "running": "; the run is still going, or was killed",
            "failed": ", but the run ended with an exception",
        }.get(self.status or "", "")
        verdict = f"No fault shows in the values logged up to step {self.last_step}{ending}."
        return [" ".join([verdict, *remarks, *advice])]

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines()))


def diagnose(
    run: Run | StoredRun | str | os.PathLike[str],
    *,
    against: Run | StoredRun | str | os.PathLike[str] | None = None,
) -> Diagnosis:
    r"""Say what went wrong in a run, where, when and why.

    Args:
        run: A `Run`, or the path of a run folder or a CSV file. It may still be training.
        against: A healthy run of the same program. The keys that leave it first are then named too.

    Returns:
        An object with `findings` and `remarks`, each of which has `cause`, `step`, `layer`, `key` and `text`.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("log.csv").write_text("step,loss\n1,2.0\n2,1.5\n3,nan\n")
        >>> [(finding.cause, finding.step) for finding in diagnose("log.csv").findings]
        [('nonfinite', 3)]
    """
    stored = _stored(run)
    healthy = None if against is None else _stored(against)
    # NaN stands for "no value" in the tables, and NumPy warns of a column that has none.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        evidence = Evidence(stored)
        found = [(cause, finding) for cause in _CAUSES for finding in cause(evidence).find()]
        findings = _folded([pair for pair in found if not isinstance(pair[1], Remark)])
        # After the weights have been wrecked, what would be worth a remark in a sound run is not.
        remarks = [
            each
            for _, each in found
            if isinstance(each, Remark)
            and not any(each.cause == told.cause and each.step == told.step for told in findings)
            and not (findings and each.kind == "stall")
        ]
        remarks.sort(key=lambda each: each.kind == "formats")
        if healthy and (left := departure(evidence, Evidence(healthy))):
            if findings or isinstance(left, Remark):
                remarks.insert(0, as_remark(left))
            else:
                findings.append(left)
        return Diagnosis(
            tuple(findings),
            tuple(remarks),
            {key: each.shares() for key, each in evidence.magnitudes.items()},
            evidence.could_log + precision.could_log(evidence, (each for _, each in found)),
            evidence.last_step,
            stored.manifest.status if stored.folder else None,
        )


def _stored(run: Run | StoredRun | str | os.PathLike[str]) -> StoredRun:
    return run._stored if isinstance(run, Run) else run if isinstance(run, StoredRun) else load(run)


def _folded(found: Sequence[tuple[type[Cause], Finding]]) -> list[Finding]:
    """The root causes in turn, each with what followed from it. `found` is in the order of `_CAUSES`."""
    left, roots = list(found), []
    while left:
        # A slow symptom may be dated before its cause, so it only counts from when it was plain.
        earliest = min(each.evidence.get("plain_by", each.step) for _, each in left)
        cause, root = next(pair for pair in left if pair[1].first_step <= earliest)
        over_at = root.evidence.get("back_at") or np.inf
        followed = [
            each
            for own, each in left
            if each is not root and own.name in cause.leads_to | {cause.name} and each.first_step <= over_at
            if not (cause is nonfinite.NonFinite and own is cause)
        ]
        left = [pair for pair in left if not any(pair[1] is each for each in (root, *followed))]
        roots.append(_with_consequences(root, followed))
    # A slow machine breaks no model.
    return sorted(roots, key=lambda root: root.cause == "slowdown")


def _with_consequences(root: Finding, followed: Sequence[Finding]) -> Finding:
    if not followed:
        return root
    fields = "kind", "step", "layer", "key", "text"
    listed = [
        {name: getattr(each, name) for name in fields} for each in sorted(followed, key=lambda x: x.step)
    ]
    text = root.text
    if ends := [each for each in followed if each.kind == "nonfinite" and root.kind != "nonfinite"]:
        text += f" {ends[0].text.partition('. ')[0].rstrip('.')}."
    return replace(root, text=text, evidence=root.evidence | {"consequences": listed})
