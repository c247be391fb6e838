"""Number formats as a cause: what overflows or underflows, and what would be lost in float16 or fp8."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from jaxlog_tracking.health.causes.base import ANYTHING, Cause
from jaxlog_tracking.health.causes.nonfinite import lasting_incidents
from jaxlog_tracking.health.detectors.levels import final_stretch
from jaxlog_tracking.health.evidence import Evidence
from jaxlog_tracking.health.findings import Finding, Kind, Remark, When, as_remark, more, quoted
from jaxlog_tracking.health.magnitudes import FLOAT16, Magnitudes, Trouble
from jaxlog_tracking.health.roles import GRADIENTS, Tensor
from jaxlog_tracking.runs.incidents import Incident, series_keys


class Precision(Cause):
    name = "precision"
    leads_to = ANYTHING

    def find(self) -> Iterator[Finding]:
        findings, remarks = _float16(self.evidence)
        yield from (*findings, *map(as_remark, remarks), *self._overflow(), *self._lost_updates())

    def _overflow(self) -> Iterator[Finding]:
        """A value that crept up to the largest float16 and then was infinite, or a loss scale that did that."""
        evidence = self.evidence
        scale = next(
            filter(None, (evidence.curve(key) for key in evidence.run.keys if "loss_scal" in key)), None
        )
        for incident in lasting_incidents(evidence):
            tensor, when = evidence.tensors[incident.key], When(incident.step, incident.step)
            # With several updates in a step, the first bad key need not be the one that overflowed.
            if grown := next(
                filter(None, (self._near_the_limit(incident, key) for key in incident.keys)), None
            ):
                tensor, size = grown
                text = (
                    f"{tensor.subject} overflowed float16, which ends at 65,504: {quoted(tensor.key)} had grown to "
                    f"{size:.3g}. Keep it in float32 or bfloat16, or find out why it grows."
                )
                yield self.finding("overflow", when, tensor, text, before=size, keys=incident.keys)
            elif scale and tensor.role in GRADIENTS and scale.values[-1] >= max(2**15, scale.values.max()):
                text = (
                    f"the gradients overflowed, first {quoted(tensor.key)}, and {quoted(scale.key)} did not come down "
                    f"from {scale.values[-1]:.3g}. Skip such steps and lower the scale."
                )
                yield self.finding("overflow", when, replace(tensor, layer=None), text, keys=incident.keys)

    def _near_the_limit(self, incident: Incident, key: str) -> tuple[Tensor, float] | None:
        """An output or its gradient, with its last size, if that had slowly come near the largest float16."""
        if (tensor := self.evidence.tensors[key]).role not in ("act", "act_grads") or key not in series_keys(
            incident
        ):
            return None
        steps, values = incident.series(key)
        earlier = values[(steps < incident.step) & np.isfinite(values)][-4:]
        # The largest element of an array is up to some tens of times its root mean square.
        is_near = earlier.size > 1 and FLOAT16.largest / 50 < earlier[-1] <= min(
            FLOAT16.largest, 10 * earlier[0]
        )
        return (tensor, earlier[-1]) if is_near else None

    def _lost_updates(self) -> Iterator[Finding]:
        """Weights that never change, by updates that float32 would keep and that bfloat16 rounds away."""
        pairs = [
            pair for pair in self.evidence.weights_with_updates() if pair[1].median() > 0 and len(pair[0]) > 4
        ]
        stuck = []
        for weights, updates in pairs:
            at = final_stretch(np.abs(weights.values - weights.last) <= 1e-7 * weights.last)
            if at <= len(weights) // 2:
                ratio = updates.between(weights.steps[at]).median() / (weights.last or math.inf)
                stuck += [(weights, ratio)] if 5e-5 < ratio < 2**-8 else []
        if stuck:
            weights, ratio = stuck[0]
            text = (
                f"{quoted(weights.key)} has stopped changing, though its updates are {ratio:.1g} of its size. "
                "16 bits round those away: keep the weights in float32, and check that the updates are applied."
            )
            keys = [weights.key for weights, _ in stuck]
            finding = self.finding("underflow", weights.window(0), weights.key, text, ratio=ratio, keys=keys)
            # That shows that the weights have 16 bits. It matters if most updates are as small.
            yield finding if self.evidence.typical_ratio < 2**-9 else as_remark(finding)


def could_log(evidence: Evidence, found: Iterable[Finding]) -> tuple[str, ...]:
    """The advice to log histograms, if the run has none, and has a loss scale or a fault that few bits could cause."""
    is_suspect = any("loss_scal" in key for key in evidence.run.keys) or any(
        each.kind in ("nonfinite", "underflow", "overflow", "vanishing") or each.cause == "no_gradient"
        for each in found
        if not isinstance(each, Remark)
    )
    advice = "the fit to float16 and fp8 with the statistic 'log_histogram'"
    return (advice,) if is_suspect and not evidence.magnitudes else ()


def _float16(evidence: Evidence) -> tuple[list[Finding], list[Finding]]:
    """Gradients that do underflow. What only would, in a format that the run may never use, is a remark."""
    # Updates are applied in float32, and a bias's gradient may be rounding noise.
    tensors = {evidence.tensors[key]: each for key, each in evidence.magnitudes.items()}
    tensors = {
        tensor: each for tensor, each in tensors.items() if tensor.role != "updates" and not tensor.is_bias
    }
    gradients = [tensor for tensor in tensors if tensor.role in (*GRADIENTS, "unknown")]

    def report(kind: Kind, trouble: Trouble, among: Iterable[Tensor]) -> Iterator[Finding]:
        since = {each: tensors[each].since[trouble] for each in among if trouble in tensors[each].since}
        if not since:
            return
        keys = [
            each.key for each in sorted(since, key=lambda each: (since[each].last, evidence.position(each)))
        ]
        tensor, own = evidence.tensors[keys[0]], evidence.magnitudes[keys[0]]
        if trouble == "underflows":
            share = own.zeros / (own.zeros + sum(own.counts) or 1)
            text = (
                f"{tensor.subject} began to underflow float16: {_percent(share)} of {quoted(tensor.key)} is 0"
            )
            text += ", and the rest piles up at the smallest number." if share < 1 else "."
        else:
            share, in_fp8 = (own.shares()[name][kind] for name in ("float16", _fp8_for(tensor)))
            text = (
                f"{quoted(tensor.key)} left the range of float16, which matters only if you use that: "
                f"{_percent(share)} of it would {kind}, and {_percent(in_fp8)} in unscaled fp8."
            )
        if len(keys) > 1:
            text += f" So did {more(len(keys) - 1, 'tensor')}."
        advice, scale = _loss_scale(evidence, tensor, trouble)
        yield evidence.finding(
            "precision", kind, since[tensor], tensor, text + advice, share=share, loss_scale=scale, keys=keys
        )

    findings = list(report("underflow", "underflows", gradients))
    remarks = [] if findings else list(report("underflow", "would underflow", gradients))
    remarks += report("overflow", "would overflow", tensors)
    if tensors and not findings and not remarks:
        remarks.append(_worst_shares(evidence, tensors))
    return findings, remarks


def _fp8_for(tensor: Tensor) -> str:
    return "float8_e5m2" if tensor.role in GRADIENTS else "float8_e4m3fn"


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def _loss_scale(evidence: Evidence, tensor: Tensor, trouble: Trouble) -> tuple[str, float | None]:
    """The largest power of two by which all gradients can be multiplied in float16, if that would help."""
    tops = (each.top for key, each in evidence.magnitudes.items() if evidence.tensors[key].role in GRADIENTS)
    if tensor.role not in GRADIENTS or not 2.0**-126 < (top := max(tops)) <= 2.0**128:
        return "", None
    # The bin that ends at 2**16 holds float16's largest number, so the one before is the last that surely fits.
    scale = 2.0**15 / top
    if scale <= 1 and trouble != "would overflow":
        return " The largest gradients leave no room for a higher loss scale.", None
    text = f" A loss scale of 2**{math.log2(scale):.0f}, times any that you use now, would fit the largest gradients"
    if (left := evidence.magnitudes[tensor.key].underflow(FLOAT16, scale)) >= 0.01:
        text += f", but {_percent(left)} of this one would underflow"
    return text + ".", scale


def _worst_shares(evidence: Evidence, tensors: Mapping[Tensor, Magnitudes]) -> Finding:
    shares = {tensor: each.shares() for tensor, each in tensors.items()}
    in_float16 = {tensor: own["float16"]["underflow"] for tensor, own in shares.items()}
    in_fp8 = max(sum(own[_fp8_for(tensor)].values()) for tensor, own in shares.items())
    worst = max(in_float16, key=in_float16.__getitem__)
    text = (
        f"Without scaling, float16 would lose at most {_percent(in_float16[worst])} of a tensor's values, and fp8 "
        f"{_percent(in_fp8)}."
    )
    advice, scale = (
        _loss_scale(evidence, worst, "would underflow") if in_float16[worst] >= 0.01 else ("", None)
    )
    details = {"float16": in_float16[worst], "fp8": in_fp8, "loss_scale": scale}
    return replace(
        evidence.finding("precision", "formats", tensors[worst].window, worst, "", **details),
        text=text + advice,
    )
