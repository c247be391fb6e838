"""Causes in single layers, told by the sizes of tensors: those that begin out of scale, run away, vanish or die.

A fault in one layer soon shows in many keys. So each rule gathers all that changed, and names the one that changed
first, or, among those that changed together, the one that a step computes first.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import listed
from jaxlog_tracking.health.causes.base import ANYTHING, Cause
from jaxlog_tracking.health.causes.nonfinite import lasting_incidents
from jaxlog_tracking.health.causes.optimizer import HIGH_RATIO, LOW_RATIO, ORDINARY_STEP
from jaxlog_tracking.health.detectors.levels import Floats, final_stretch, stalls
from jaxlog_tracking.health.evidence import LASTING_STEPS, LEVEL_ROWS, Evidence, Family
from jaxlog_tracking.health.findings import Finding, Kind, When, as_remark, more, quoted
from jaxlog_tracking.health.roles import GRADIENTS, NOUNS, Tensor

ACTIVATION_GROWTH = 100
OTHER_GROWTH = 1000
SHRINKAGE = 10_000
DEPTH_FACTOR = 1000
LEAST_DEPTH = 4
ATTENTION_GROWTH = 5

_QUERY_OR_KEY = re.compile(r"(?i)(^|[/_.])(query|queries|keys?|w?[qk]|w?qkv?|c_attn)([/_.]|$)")
# A `q` with no `k` beside it is a Q-function.
_KEY = re.compile(r"(?i)(^|[/_.])(keys?|w?kv?|w?qkv?|c_attn)([/_.]|$)")
_ATTENTION_LOGITS = re.compile(r"(?i)^(?!.*grad)(?=.*(attn|attention|qk)).*(logit|score)")


class _Change(NamedTuple):
    """A tensor that went from one level to another. It began in `when`, and was beyond doubt at `plain_by`."""

    tensor: Tensor
    when: When
    plain_by: int
    before: float
    after: float


def _knee(positions: NDArray[Any], values: Floats) -> int:
    """The index at which a curve that ends high has begun to rise: after its farthest point below its chord."""
    logs = np.log(values)
    below = np.interp(positions, positions[[0, -1]], logs[[0, -1]]) - logs
    return 1 + (int(below.argmax()) if below.max() > math.log(2) else 0)


def _change(family: Family, column: int, course: Floats, limit: float) -> Iterator[_Change]:
    """Nothing, unless `course`, which rises as the tensor changes, passes `limit` after its first row."""
    rows = np.flatnonzero((course > 0) & np.isfinite(course))
    beyond = np.flatnonzero(course[rows] > limit)
    if beyond.size and beyond[-1]:
        crossing = max(1, final_stretch(course[rows[: beyond[-1] + 1]] > limit))
        rows = rows[: crossing + 1]
        start = _knee(family.steps[rows], course[rows])
        before, after = family.values[rows[start - 1], column], family.last[column]
        when = family.onset(int(rows[start]))
        yield _Change(family.tensors[column], when, int(family.steps[rows[-1]]), before, after)


def _origin(evidence: Evidence, changes: Sequence[_Change]) -> tuple[_Change, list[str]]:
    """Of those under way when the first was beyond doubt, the one that a step computes first; and all keys."""
    plain_by = min(change.plain_by for change in changes)
    ordered = sorted(changes, key=lambda each: (each.when.last > plain_by, evidence.position(each.tensor)))
    return ordered[0], [change.tensor.key for change in ordered]


def _change_finding(evidence: Evidence, kind: Kind, verb: str, changes: Sequence[_Change]) -> list[Finding]:
    if not changes:
        return []
    (tensor, when, plain_by, before, after), keys = _origin(evidence, changes)
    shown = quoted(tensor.key) if tensor.layer else "it"
    text = f"{tensor.subject} began to {verb}: {shown} went from {before:.3g} to {after:.3g}."
    if len(keys) > 1:
        text += f" {more(len(keys) - 1, 'key')} followed."
    return [
        evidence.finding(
            "unknown",
            kind,
            when,
            tensor,
            text,
            before=before,
            after=after,
            keys=keys,
            plain_by=max([plain_by, *(each.step for each in lasting_incidents(evidence)[:1])]),
        )
    ]


def growth(evidence: Evidence) -> list[Finding]:
    """Tensors that end far larger than they began."""
    changes: list[_Change] = []
    for family in evidence.sizes:
        statistic = family.tensors[0].statistic
        if family.role == "loss":  # It has detectors of its own.
            continue
        # What starts at or near 0 may grow by any factor, so it is held against a level that is surely sound.
        if family.role == "act" and statistic != "norm":
            limits = ACTIVATION_GROWTH * np.maximum(family.early, 100 if statistic == "max_abs" else 1)
        else:
            sound = max(np.nanmax(family.early), 0 if family.role in GRADIENTS else 1)
            factor = ACTIVATION_GROWTH if family.role == "act" else OTHER_GROWTH
            limits = np.full(len(family.tensors), factor * sound)
        # A run is often stopped as soon as it diverges, so the last value counts if those before it were on the way.
        is_beyond = np.maximum(family.late, np.minimum(family.last, 10 * family.late)) > limits
        for column in np.flatnonzero(is_beyond).tolist():
            changes += _change(family, column, family.values[:, column], limits[column])
    return _change_finding(evidence, "growth", "run away", changes)


def vanishing(evidence: Evidence) -> list[Finding]:
    """Layers that end far smaller than they began.

    All gradients shrink as a model converges, so a layer's gradient is held against the largest of its stack.
    """
    changes: list[_Change] = []
    for family in evidence.sizes:
        for columns in family.stacks() if family.role != "params" else ():
            values = family.values[:, columns]
            largest = 1 if family.role == "act" else np.nanmax(values, 1, keepdims=True)
            shortfall = replace(family, values=np.where(values > 0, largest / values, np.nan))
            limits = SHRINKAGE * shortfall.early
            shrank = family.late[columns] < family.early[columns] / SHRINKAGE
            for at in np.flatnonzero((shortfall.late > limits) & shrank & family.matters[columns]).tolist():
                changes += _change(family, columns[at], shortfall.values[:, at], limits[at])
    return _change_finding(evidence, "vanishing", "vanish", changes)


def depth(evidence: Evidence) -> list[Finding]:
    """Outputs or gradients that are of quite another size at one end of a stack than at the other."""
    found = []
    for family in evidence.sizes:
        for columns in family.stacks() if family.role != "params" else ():
            late = family.late[columns]
            if len(columns) < LEAST_DEPTH or not (late > 0).all() or not family.matters[columns].any():
                continue
            values, quarter = family.values[:, columns], max(2, len(columns) // 4)
            logs = np.log(values)
            rise = np.nanmedian(logs[:, -quarter:], 1) - np.nanmedian(logs[:, :quarter], 1)
            if abs(late_rise := np.nanmedian(rise[np.isfinite(rise)][-LEVEL_ROWS:])) > math.log(DEPTH_FACTOR):
                sign = np.sign(late_rise)
                steep = sign * rise > math.log(DEPTH_FACTOR)
                row = final_stretch(steep[: np.flatnonzero(steep)[-1] + 1])
                tensors = [family.tensors[at] for at in columns]
                start = tensors[_knee(np.arange(len(late)), late**sign)]
                text = (
                    f"the {NOUNS[family.role]} {'grows' if sign > 0 else 'vanishes'} with depth, from "
                    f"{quoted(start.layer or start.key)} {'back' if family.role in GRADIENTS else 'on'}: "
                    f"{quoted(tensors[0].key)} is {late[0]:.3g}, and {quoted(tensors[-1].key)} is {late[-1]:.3g}."
                )
                sizes = {tensor.key: size for tensor, size in zip(tensors, late, strict=True)}
                finding = evidence.finding("unknown", "depth", family.onset(row), start, text, sizes=sizes)
                found.append((evidence.position(start), finding))
    return [min(found, key=lambda each: each[0])[1]] if found else []


def _stopped(family: Family) -> Iterator[tuple[int, _Change]]:
    """The columns that have been exactly 0 for long."""
    for column in np.flatnonzero((family.late == 0) & (family.last == 0)).tolist():
        values = family.values[:, column]
        row, zeros = final_stretch(~(values > 0)), np.flatnonzero(values == 0)
        # What has paused before, as an expert or the head of a rare task does, has to stay away for longer.
        pauses = np.diff(family.steps[values > 0]).max(initial=0) if zeros[0] < row else 0
        if zeros[-1] >= row:
            first = family.window(row).first
            if family.steps[zeros[-1]] - first + 1 >= max(LASTING_STEPS, 2 * pauses):
                # A window's mean is 0 only if all its steps are, so they had begun by its first.
                when = When(family.onset(row).first, first)
                yield column, _Change(family.tensors[column], when, first, values[row - 1] if row else 0, 0)


def dead_layers(evidence: Evidence) -> tuple[list[Finding], list[Finding]]:
    """Outputs or gradients that stay exactly 0. If they always were, the layer may be frozen, which is a remark."""
    dead: list[_Change] = []
    frozen: list[_Change] = []
    has_no_loss = any(family.role == "loss" and family.late[0] == 0 for family in evidence.sizes)
    for family in evidence.sizes:
        is_alive = (family.late > 0) & family.matters
        # All gradients are 0 once the loss is, and all updates once the learning rate is.
        may_rest = family.role == "unknown" or (family.role in GRADIENTS and has_no_loss)
        if family.role in ("params", "loss") or (may_rest and not is_alive.any()):
            continue
        for column, change in _stopped(family):
            tensor = change.tensor
            if change.when.last + evidence.window >= evidence.first_nonfinite_step:
                continue
            if family.matters[column]:
                dead.append(change)
            elif not change.before and tensor.role != "unknown" and not tensor.is_bias:
                frozen.append(change)
    remarks = []
    if frozen:
        (tensor, when, *_), keys = _origin(evidence, frozen)
        text = f"Only zeros ever showed in {listed(keys, 1, quoted)}, which is right for a frozen or unused layer."
        remarks.append(
            replace(evidence.finding("no_gradient", "dead", when, tensor, "", keys=keys), text=text)
        )
    return [_dead_finding(evidence, dead)] if dead else [], remarks


def _dead_finding(evidence: Evidence, dead: Sequence[_Change]) -> Finding:
    def module_of(tensor: Tensor) -> tuple[object, ...]:
        return tensor.role, tensor.path.rpartition("/")[0], tensor.index

    # A dead layer also takes the gradient from the next one's weights, but not from its bias.
    keys = dict.fromkeys(each.tensor.key for each in dead)
    gradients = (tensor for family in evidence.sizes if family.role == "grads" for tensor in family.tensors)
    partly_alive = {module_of(tensor) for tensor in gradients if tensor.key not in keys}
    whole = [each for each in dead if module_of(each.tensor) not in partly_alive]
    (tensor, when, _, before, _), _ = _origin(evidence, whole or dead)
    text = f"{quoted(tensor.key)} has shown nothing but zeros since."
    if tensor.layer:
        text = f"{quoted(tensor.layer)} {'went' if before else 'was'} dead: {text}"
    if others := [each.tensor.layer for each in dead if each.tensor.layer not in (None, tensor.layer)]:
        text += f" So have keys of {listed(map(str, others), 3, quoted)}."
    text += " Look for a stop_gradient, or for units that never fire."
    return evidence.finding("no_gradient", "dead", when, tensor, text, before=before, keys=list(keys))


class UnexplainedLayer(Cause):
    """A layer that runs away or fades. That says where the trouble is, and not why."""

    name = "unknown"
    leads_to = frozenset({"unknown", "nonfinite", "no_gradient", "data"})

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        # Growth and dead layers make a stack uneven, so what the other rules would say of it is a consequence.
        for finding in growth(evidence) or (
            [] if dead_layers(evidence)[0] else vanishing(evidence) or depth(evidence)
        ):
            if finding.kind != "depth" or finding.first_step > 1:
                advice = " Check its normalisation, its weight decay and the learning rate."
                finding = replace(finding, text=finding.text + advice * bool(finding.layer))
                yield as_remark(finding) if self._found_its_scale(finding) else finding

    def _found_its_scale(self, finding: Finding) -> bool:
        """An output may have to grow as large as its targets or returns are. It then levels off, and all goes well."""
        evidence = self.evidence
        if finding.kind != "growth" or not evidence.went_well:
            return False
        curves = filter(None, map(evidence.curve, finding.evidence["keys"]))
        return evidence.tensors[finding.key].role == "act" and all(
            curve.values[-1] < 2 * curve.between(curve.steps[-1] / 2).median() for curve in curves
        )


class NoGradient(Cause):
    name = "no_gradient"
    leads_to = frozenset({"frozen", "learning_rate_low", "unknown"})

    def find(self) -> Iterator[Finding]:
        dead, unused = dead_layers(self.evidence)
        yield from dead
        grads = self.evidence.gauge("grads")
        if grads and not grads.values.any() and grads.steps[-1] >= LASTING_STEPS:
            text = (
                f"no gradient reaches any weight: {quoted(grads.key)} is 0 throughout. Look for a stop_gradient, "
                "weights that all start at 0, or gradients that underflow."
            )
            yield self.finding("dead", grads.window(0), grads.key, text)
        else:
            yield from map(as_remark, unused)


class Frozen(Cause):
    name = "frozen"

    def find(self) -> Iterator[Finding]:
        evidence = self.evidence
        pairs = evidence.weights_with_updates("grads")
        with_gradients = [evidence.tensors[updates.key] for grads, updates in pairs if grads.last > 0]
        for family in evidence.families(each for each in with_gradients if each.path):
            if not (family.late > 0).any():  # Then the learning rate is 0.
                continue
            stopped = [change for _, change in _stopped(family)]
            for is_late in (True, False):
                if changes := [change for change in stopped if bool(change.before) == is_late]:
                    (tensor, when, *_), keys = _origin(evidence, changes)
                    names = listed((each.tensor.layer or each.tensor.key for each in changes), 3, quoted)
                    text = f"{names} {'stopped getting' if is_late else 'never got'} updates, though gradients arrive: "
                    text += f"{quoted(tensor.key)} is 0. Unless that is meant, check the optimiser's mask or labels."
                    finding = self.finding("dead", when, tensor, text, keys=keys)
                    yield finding if is_late else as_remark(finding)


class Initialization(Cause):
    name = "initialization"
    leads_to = ANYTHING

    def find(self) -> Iterator[Finding]:
        evidence, advice = self.evidence, " Check the scale of the initial weights and of the inputs."
        for finding in depth(evidence):
            if finding.first_step <= 1:
                yield replace(finding, cause=self.name, text=finding.text + advice)
        outputs, loss, ratio = evidence.first_outputs, evidence.loss, evidence.ratio
        yield from self._odd_weights(advice)
        if not outputs or not loss:
            return
        first, late = loss.values[0], loss.last
        course = f"{quoted(loss.key)} went from {first:.3g} to {late:.3g}."
        if evidence.began_tiny:
            tensor = min(outputs, key=outputs.__getitem__)
            text = f"the outputs were next to nothing at first: {quoted(tensor.key)} was {outputs[tensor]:.2g}, and "
            finding = self.finding(
                "scale", loss.window(0), replace(tensor, layer=None), text + course + advice
            )
            yield finding if np.median(list(outputs.values())) < 2e-3 else as_remark(finding)
            return
        # The first row is a mean, so large updates may have done this within it.
        if ratio and ratio.values[0] * ratio.widths[0] > 1 and ratio.values[0] > 0.02:
            return
        curves = {tensor: curve for tensor in outputs if (curve := evidence.curve(tensor.key))}
        large = [
            each for each, size in outputs.items() if size > 20 and curves[each].values[:3].max() < 2 * size
        ]
        if evidence.has_moving_target:  # A value is as large as the returns are.
            large = [each for each in large if outputs[each] > min(1000, 2 * curves[each].last)]
        # A model that learns makes its outputs larger. One whose loss collapses as they shrink is undoing its start.
        last = next((each for each in outputs if not each.path), list(outputs)[-1])
        has_shrunk = first > 3 * abs(late) and curves[last].last < outputs[last] / 2.5
        # Outputs that stay large while the loss falls are as large as their targets, which the first layers are not.
        is_undone = any(curves[each].last < 0.8 * outputs[each] for each in (*large, last))
        is_unneeded = is_undone or len(large) == len(outputs) > 2
        is_hurt = (first > 2 * abs(late) and is_unneeded) or stalls(loss) or evidence.has_moving_target
        if (large and is_hurt) or (has_shrunk and not evidence.has_moving_target):
            tensor = large[0] if large else last
            text = (
                f"the outputs were far too large from the start: {quoted(tensor.key)} went from {outputs[tensor]:.3g} "
                f"to {curves[tensor].last:.3g}, and "
            )
            finding = self.finding(
                "scale", loss.window(0), tensor, text + course + advice, value=outputs[tensor]
            )
            # Actions are often masked with a huge logit, which stays as it is.
            may_be_masked = evidence.has_moving_target and evidence.went_well and not is_unneeded
            yield as_remark(finding) if may_be_masked else finding

    def _odd_weights(self, advice: str) -> Iterator[Finding]:
        """An element's step over the update ratio is the size of a typical weight, also where outputs hide it."""
        ratio, step, weights = (
            self.evidence.ratio,
            self.evidence.health("global_rms"),
            self.evidence.gauge("params"),
        )
        if not (ratio and step and weights):
            return
        if 0 < ratio.values.max() < LOW_RATIO and (size := step.values[0] / ratio.values[0]) > 3:
            text = f"the weights began far too large: a typical one is {size:.2g}, so that updates hardly move it."
            yield self.finding("scale", ratio.window(0), ratio.key, text + advice, value=size)
        # Tiny weights grow within a long first row, but steps of an ordinary size were large beside them.
        if ratio.steps[0] < LASTING_STEPS / 2:
            return
        if (
            ratio.values[0] > HIGH_RATIO
            and step.values.max() < ORDINARY_STEP
            and weights.last > 2 * weights.values[0]
        ):
            text = f"the weights began far too small: steps of {step.values[0]:.1g} changed them by "
            text += f"{ratio.values[0]:.0%} each.{advice}"
            yield self.finding("scale", ratio.window(0), ratio.key, text, ratio=ratio.values[0])


class AttentionLogits(Cause):
    """Queries and keys grow in most transformers, so they are held against how much the other layers have grown."""

    name = "attention_logits"
    leads_to = ANYTHING

    def find(self) -> Iterator[Finding]:
        evidence, changes = self.evidence, list[_Change]()
        for family in evidence.sizes:
            is_matrix = np.array([bool(each.path) and not each.is_bias for each in family.tensors])
            is_own = is_matrix & [bool(_QUERY_OR_KEY.search(each.path)) for each in family.tensors]
            has_keys = any(_KEY.search(each.path) for each in family.tensors)
            if family.role not in ("act", "params") or not has_keys or not (is_matrix & ~is_own).any():
                continue
            grown = family.values / family.early
            lead = grown / np.maximum(np.nanmedian(grown[:, is_matrix & ~is_own], 1, keepdims=True), 1)
            # Outputs that began small may grow a lot, and logits still be small.
            is_large = family.last > 5 if family.role == "act" else True
            limit = ATTENTION_GROWTH * (2 if family.role == "act" else 1)
            for column in np.flatnonzero(is_own & is_large & (np.nanmedian(lead[-2:], 0) > limit)).tolist():
                changes += _change(family, column, lead[:, column], limit)
        for tensor in evidence.tensors.values():
            curve = evidence.curve(tensor.key) if _ATTENTION_LOGITS.search(tensor.key) else None
            if curve and curve.last > (most := max(100, ATTENTION_GROWTH**2 * curve.first)):
                changes += _change(
                    Family([tensor], curve.steps, curve.values[:, None]), 0, curve.values, most
                )
        if changes:
            (tensor, when, _, before, after), keys = _origin(evidence, changes)
            text = (
                f"the attention logits{f' of {quoted(tensor.layer)}' if tensor.layer else ''} keep growing: "
                f"{quoted(tensor.key)} went from {before:.3g} to {after:.3g}. Normalise the queries and keys, or lower "
                "the learning rate."
            )
            yield self.finding("growth", when, tensor, text, before=before, after=after, keys=keys)
