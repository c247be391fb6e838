"""Where NaN or infinity began."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxlog_tracking.errors import listed
from jaxlog_tracking.health.causes.base import ANYTHING, Cause
from jaxlog_tracking.health.detectors.levels import final_stretch
from jaxlog_tracking.health.evidence import Evidence
from jaxlog_tracking.health.findings import Finding, When, as_remark, more, quoted
from jaxlog_tracking.health.roles import GRADIENTS, Tensor, gauges_among
from jaxlog_tracking.runs.incidents import Incident, series_keys


class NonFinite(Cause):
    """The first NaN or infinity that stayed, and the first that went away.

    One that never reached the loss or the weights is a remark: logits are masked with infinity, a mean of no episodes
    is NaN, and loss scaling skips the steps whose gradients overflow.
    """

    name = "nonfinite"
    leads_to = ANYTHING

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        incidents = [each for each in evidence.incidents if each.kind == "nonfinite"]
        lasting = [
            each for each in lasting_incidents(evidence) if self._does_harm(each.keys, each.step, True)
        ]
        end = lasting[0].step if lasting else math.inf
        earlier = [each for each in incidents if each.step < end]
        harmful = [each for each in earlier if self._does_harm(each.keys, each.step, False)]
        if lasting:
            yield _outbreak(evidence, lasting[0], "It stayed to the end.", True)
        if passing := harmful or earlier:
            has_stayed = passing[0] in lasting_incidents(evidence)
            outcome = f"It came and went {len(passing)} times" if len(passing) > 1 else "It did not stay"
            outcome = "It stayed" if has_stayed else outcome
            if not harmful:
                outcome += (
                    ", as is usual with loss scaling" if self._is_scaled else ", and the loss was not touched"
                )
            finding = _outbreak(evidence, passing[0], outcome + ".", has_stayed)
            yield (
                replace(finding, evidence=finding.evidence | {"back_at": finding.step})
                if harmful
                else as_remark(finding)
            )
        for finding in _nonfinite_rows(evidence, incidents, end):
            does_harm = self._does_harm(finding.evidence["keys"], finding.step, finding.evidence["lasted"])
            if (
                lasting and finding.evidence["lasted"]
            ):  # An evaluation may meet the same fault a little sooner.
                finding.evidence["plain_by"] = end
            yield finding if does_harm else as_remark(finding)

    @property
    def _is_scaled(self) -> bool:
        return any("loss_scal" in key for key in self.evidence.run.keys)

    def _does_harm(self, keys: Sequence[str], step: int, has_lasted: bool) -> bool:
        evidence = self.evidence
        roles, gauges = {evidence.tensors[key].role for key in keys}, set(gauges_among(keys).values())
        if roles & {"loss", "params"} or gauges & {"loss", "eval_loss", "params"}:
            return True
        is_in_the_optimizer = roles & {*GRADIENTS, "updates"} or gauges & {"grads", "updates"}
        if is_in_the_optimizer and (has_lasted or self._is_scaled):
            return has_lasted
        # Without a loss that went on, nothing shows that it was harmless.
        loss = evidence.loss
        return not (loss and loss.steps[-1] > step)


def lasting_incidents(evidence: Evidence) -> list[Incident]:
    """Those of NaN or infinity that were still there at the end."""
    incidents = [each for each in evidence.incidents if each.kind == "nonfinite"]
    latest = {key: each for each in incidents for key in each.keys}
    return [
        each
        for each in incidents
        if any(latest[key] is each and evidence.is_bad_at_the_end(key, each) for key in each.keys)
    ]


def _outbreak(evidence: Evidence, incident: Incident, outcome: str, lasted: bool) -> Finding:
    tensor, where = _birthplace(evidence, incident)
    text = f"NaN or infinity began in {where}. "
    if len(incident.keys) > 1:
        text += f"It reached {more(len(incident.keys) - 1, 'key')} in that step. "
    when = When(incident.step, incident.step)
    return evidence.finding(
        "nonfinite", "nonfinite", when, tensor, text + outcome, keys=incident.keys, lasted=lasted
    )


def _birthplace(evidence: Evidence, incident: Incident) -> tuple[Tensor, str]:
    """The first bad tensor, with the layer that is to blame for it, and that place in words."""
    bad = [evidence.tensors[key] for key in incident.keys]
    first = bad[0]
    if first.role == "act" and first.layer:
        return first, f"the forward pass of {quoted(first.layer)}, in {quoted(first.key)}"
    if first.role == "act_grads":
        # The gradient of a module's output is made by what comes after the module, so the fault lies there.
        sound = _last_sound_gradient(evidence, incident)
        if sound is None or not sound.layer:
            return replace(first, layer=None), f"the backward pass, before it reached {quoted(first.key)}"
        between = f"between {quoted(sound.key)} and {quoted(first.key)}"
        return replace(first, layer=sound.layer), f"the backward pass of {quoted(sound.layer)}, {between}"
    if first.role == "grads":
        # The optimiser gets all gradients at once, so the first of them is not where the backward pass broke.
        first = min((each for each in bad if each.role in ("loss", "grads")), key=evidence.position)
        if {each for each in evidence.tensors.values() if each.role == "grads"} <= set(bad):
            return replace(first, layer=None), quoted(first.key)
        if first.layer:
            return first, f"the backward pass of {quoted(first.layer)}, in {quoted(first.key)}"
    return first, quoted(first.key)


def _last_sound_gradient(evidence: Evidence, incident: Incident) -> Tensor | None:
    """Of the gradients of outputs, the last that the step computed before the first bad one."""
    bad_paths = {each.path for key in incident.keys if (each := evidence.tensors[key]).role == "act_grads"}
    sound = None
    for tensor in (evidence.tensors[key] for key in series_keys(incident)):
        if tensor.role == "act_grads" and incident.step in incident.series(tensor.key)[0]:
            if tensor.path in bad_paths:
                return sound
            sound = tensor
    return None


def _nonfinite_rows(evidence: Evidence, incidents: Sequence[Incident], end: float) -> list[Finding]:
    """Those that no incident accounts for: of writes and phases, of a version 1 folder, or of a CSV file."""
    columns, counts = evidence.run.columns, evidence.counts
    bad = columns.present & ~np.isfinite(columns.values)
    followed = {key for each in incidents for key in (*each.keys, *series_keys(each))}
    began: dict[bool, dict[str, When]] = {True: {}, False: {}}
    for key in evidence.run.keys:
        if not bad[:, (at := columns.positions[key])].any():
            continue
        steps, own = counts[columns.present[:, at]], bad[columns.present[:, at], at]
        row = final_stretch(own) if own[-1] else int(own.argmax())
        when = When(min(int(steps[row - 1]) + 1 if row else 1, int(steps[row])), int(steps[row]))
        if key in followed:
            is_new = when.last < incidents[0].step or (
                own[-1] and when.first > incidents[-1].step + 8 and end == math.inf
            )
        else:
            is_new = when.last < end and not any(when.first <= each.step <= when.last for each in incidents)
        if is_new:
            began[bool(own[-1])][key] = when
    findings = []
    for lasted, whens in began.items():
        if whens:
            step = min(when.last for when in whens.values())
            first_bad = (evidence.tensors[key] for key, when in whens.items() if when.last == step)
            tensors = sorted(first_bad, key=evidence.position)
            keys = [tensor.key for tensor in tensors]
            outcome = "stayed to the end" if lasted else "did not stay"
            text = f"NaN or infinity showed in {listed(keys, 3, quoted)}, and {outcome}."
            if len(keys) > 1:
                text += " Rows do not tell which came first."
            tensor = tensors[0] if len(keys) == 1 else replace(tensors[0], layer=None)
            findings.append(
                evidence.finding(
                    "nonfinite", "nonfinite", whens[tensor.key], tensor, text, keys=keys, lasted=lasted
                )
            )
    return findings
