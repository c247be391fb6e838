"""The rules on number formats: what underflows float16, and what would be lost in float16 or fp8."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from jaxlog_tracking.health.evidence import Evidence
from jaxlog_tracking.health.findings import Finding, Kind, more, quoted
from jaxlog_tracking.health.magnitudes import FLOAT16, Magnitudes, Trouble
from jaxlog_tracking.health.roles import GRADIENTS, Tensor


def float16(evidence: Evidence) -> tuple[list[Finding], list[Finding]]:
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
            kind, since[tensor], tensor, text + advice, share=share, loss_scale=scale, keys=keys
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
        evidence.finding("formats", tensors[worst].window, worst, "", **details), text=text + advice
    )
