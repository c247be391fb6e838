"""Holding a run against a healthy one: which keys leave it first."""

import math
from dataclasses import replace

import numpy as np

from jaxlog_tracking.errors import JaxLogValueError, listed
from jaxlog_tracking.health.detectors.levels import Curve, final_stretch
from jaxlog_tracking.health.evidence import Evidence
from jaxlog_tracking.health.findings import CauseName, Finding, as_remark, quoted

# Seeds alone move most keys by less than this factor. A loss is held to a tighter one.
_FACTOR, _LOSS_FACTOR = 2, 1.1


def departure(evidence: Evidence, healthy: Evidence) -> Finding | None:
    """The keys that first leave the healthy run and stay away. It is a remark unless the run also did worse."""
    keys = [
        key for key in evidence.run.keys if not key.startswith(("time/", "memory/")) and "checksum" not in key
    ]
    pairs = [(own, other) for key in keys if (own := evidence.curve(key)) and (other := healthy.curve(key))]
    if not pairs:
        raise JaxLogValueError(
            f"{evidence.run.path} and {healthy.run.path} have no key in common to compare."
        )
    score = evidence.objective
    left = {
        own.key: found
        for own, other in pairs
        if (found := _leaves(own, other, _LOSS_FACTOR if score and own.key == score.key else _FACTOR))
    }
    if not left:
        return None
    rate = evidence.gauge("learning_rate")

    def rank(key: str) -> tuple[float, ...]:
        curve, at, value, usual = left[key]
        distance = abs(math.log(value / usual)) if value * usual > 0 else math.inf
        return curve.steps[at], not (rate and key == rate.key), evidence.tensors[key].is_bias, -distance

    first, *later = ordered = sorted(left, key=rank)
    curve, at, value, usual = left[first]
    text = f"{quoted(first)} was the first to leave the healthy run, with {value:.3g} against {usual:.3g}."
    if later:
        text += f" Then came {listed(later, 3, quoted)}."
    cause: CauseName = "unknown"
    if rate and first == rate.key:
        cause = "learning_rate_high" if value > usual else "learning_rate_low"
    finding = evidence.finding(
        cause, "departure", curve.onset(at), first, text, keys=ordered, value=value, usual=usual
    )
    if score and score.key in left:
        *_, value, usual = left[score.key]
        if (value > usual) == (score is evidence.loss):
            return replace(finding, text=f"{finding.text} {quoted(score.key)} ended worse.")
    return as_remark(finding)


def _leaves(own: Curve, other: Curve, factor: float) -> tuple[Curve, int, float, float] | None:
    """The curve, the index from which it stays away from the other, and both values there."""
    # Means of the same stretches of steps are compared, also if the runs have windows of different lengths.
    last = min(own.steps[-1], other.steps[-1])
    own, other = own.between(0, last), other.between(0, last)
    if min(len(own), len(other)) < 3:
        return None
    own = own.thinned(min(64, len(other)))
    area = np.concatenate([[0], np.cumsum(other.values * other.widths)])
    edges = np.concatenate([[own.steps[0] - own.widths[0]], own.steps])
    usual = np.diff(np.interp(edges, [other.steps[0] - other.widths[0], *other.steps], area)) / own.widths
    noise = np.median(np.abs(np.diff(usual, 2))) if len(usual) > 2 else 0
    gap = np.abs(own.values - usual)
    is_away = gap > np.maximum((1 - 1 / factor) * np.maximum(np.abs(own.values), np.abs(usual)), 3 * noise)
    at = final_stretch(is_away | (np.roll(is_away, 1) & np.append(is_away[1:], False)))
    return (own, at, float(own.values[at]), float(usual[at])) if len(own) - at >= 2 else None
