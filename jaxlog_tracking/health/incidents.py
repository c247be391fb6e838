"""The rules on incidents: where NaN or infinity began, and what moved in a spike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlog_tracking.errors import listed
from jaxlog_tracking.health.evidence import Evidence, final_stretch
from jaxlog_tracking.health.findings import Finding, When, more, quoted
from jaxlog_tracking.health.roles import GRADIENTS, Tensor
from jaxlog_tracking.runs.incidents import Incident, series_keys


def nonfinite(evidence: Evidence) -> tuple[list[Finding], list[Finding]]:
    """The first NaN or infinity that stayed, and the first that went away. Also, as a remark, skipped steps."""
    incidents = [each for each in evidence.incidents if each.kind == "nonfinite"]
    latest = {key: each for each in incidents for key in each.keys}
    lasting = [
        each
        for each in incidents
        if any(latest[key] is each and evidence.is_bad_at_the_end(key, each) for key in each.keys)
    ]
    end = lasting[0].step if lasting else math.inf
    passing = [each for each in incidents if each.step < end]
    findings = [_outbreak(evidence, lasting[0], "It stayed to the end.", True)] if lasting else []
    remarks: list[Finding] = []
    if passing:
        roles = {evidence.tensors[each.key].role for each in passing}
        is_meant = roles <= set(GRADIENTS) and any("loss_scal" in key for key in evidence.run.keys)
        outcome = f"It came and went {len(passing)} times" if len(passing) > 1 else "It did not stay"
        outcome += ", as is usual with loss scaling." if is_meant else "."
        (remarks if is_meant else findings).append(_outbreak(evidence, passing[0], outcome, False))
    return [*findings, *_nonfinite_rows(evidence, incidents, end)], remarks


def _outbreak(evidence: Evidence, incident: Incident, outcome: str, lasted: bool) -> Finding:
    tensor, where = _birthplace(evidence, incident)
    text = f"NaN or infinity began in {where}. "
    if len(incident.keys) > 1:
        text += f"It reached {more(len(incident.keys) - 1, 'key')} in that step. "
    when = When(incident.step, incident.step)
    return evidence.finding("nonfinite", when, tensor, text + outcome, keys=incident.keys, lasted=lasted)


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
            is_new = when.last < incidents[0].step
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
                evidence.finding("nonfinite", whens[tensor.key], tensor, text, keys=keys, lasted=lasted)
            )
    return findings


class _Jump(NamedTuple):
    """A key's value in the step of an incident, and the range of nine in ten of its values before."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, incident: Incident, key: str) -> "_Jump":
        steps, values = incident.series(key)
        before = values[(steps < incident.step) & np.isfinite(values)]
        low, high = np.quantile(before, [0.05, 0.95]) if before.size else (math.nan, math.nan)
        return cls(next(iter(values[steps == incident.step]), math.nan), low, high)

    @property
    def height(self) -> float:
        """How far the value lies above the range, as a multiple of the usual magnitude."""
        return float(np.nan_to_num(np.divide(self.value - self.high, max(abs(self.low), abs(self.high)))))


def spikes(evidence: Evidence) -> list[Finding]:
    """The highest spike, and the steps of the others."""
    spikes = [each for each in evidence.incidents if each.kind == "spike"]
    if not spikes:
        return []
    spike = max(spikes, key=lambda each: _Jump.of(each, each.key).height)
    value, low, high = _Jump.of(spike, spike.key)
    text = f"{quoted(spike.key)} spiked to {value:.3g}"
    if not math.isnan(low):
        text += f" (usually {low:.3g} to {high:.3g})"
        steps, values = spike.series(spike.key)
        if (back := steps[(steps > spike.step) & (values <= high + (high - low))]).size:
            text += f", and was back at step {back[0]}"
        elif steps[-1] > spike.step:
            text += f", and was not back by step {steps[-1]}"
    if len(spike.keys) > 1:
        text += f". {more(len(spike.keys) - 1, 'key')} moved with it"
    # A bad batch moves all layers a little, and the first to show it is not at fault. A share of zeros or a maximum
    # jumps about by nature, so only norms count.
    in_step = (evidence.tensors[key] for key in series_keys(spike))
    outputs = [each for each in in_step if each.role == "act" and each.statistic in ("rms", "norm")]
    jumped = (each for each in outputs if each.key in spike.keys and _Jump.of(spike, each.key).height > 1)
    if layer := next((each.layer for each in jumped if each.layer), None):
        text += f". The first output that more than doubled was in {quoted(layer)}"
    elif outputs:
        text += ". No layer's output doubled, so look at that step's batch first"
    if others := [each.step for each in spikes if each is not spike]:
        text += f". It is the highest of {len(spikes)} spikes; see also step {listed(others, 3)}"
    details = {"value": value, "usual": (low, high), "keys": spike.keys, "other_steps": others}
    blamed = replace(evidence.tensors[spike.key], layer=layer)
    return [evidence.finding("spike", When(spike.step, spike.step), blamed, text + ".", **details)]
