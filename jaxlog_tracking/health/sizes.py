"""The rules on the sizes of tensors: those that run away, vanish or die, and updates that are out of range.

A fault in one layer soon shows in many keys. So each rule gathers all that changed, and names the one that changed
first, or, among those that changed together, the one that a step computes first.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import listed
from jaxlog_tracking.health.evidence import LEVEL_ROWS, Evidence, Family, Floats, final_stretch
from jaxlog_tracking.health.findings import Finding, Kind, When, more, quoted
from jaxlog_tracking.health.roles import GRADIENTS, NOUNS, Tensor

ACTIVATION_GROWTH = 100
OTHER_GROWTH = 1000
SHRINKAGE = 10_000
DEPTH_FACTOR = 1000
LEAST_DEPTH = 4
LASTING_STEPS = 20
HIGHEST_RATIO, LOWEST_RATIO, LOWEST_GLOBAL_RATIO = 0.1, 2.0**-24, 1e-6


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
    (tensor, when, _, before, after), keys = _origin(evidence, changes)
    shown = quoted(tensor.key) if tensor.layer else "it"
    text = f"{tensor.subject} began to {verb}: {shown} went from {before:.3g} to {after:.3g}."
    if len(keys) > 1:
        text += f" {more(len(keys) - 1, 'key')} followed."
    return [evidence.finding(kind, when, tensor, text, before=before, after=after, keys=keys)]


def growth(evidence: Evidence) -> list[Finding]:
    """Tensors that end far larger than they began."""
    changes: list[_Change] = []
    for family in evidence.sizes:
        statistic = family.tensors[0].statistic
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
                finding = evidence.finding("depth", family.onset(row), start, text, sizes=sizes)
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
        first_alive: dict[tuple[str, ...], float] = defaultdict(lambda: math.inf)
        for tensor in itertools.compress(family.tensors, is_alive):
            first_alive[tensor.stack] = min(first_alive[tensor.stack], tensor.index or 0)
        for column, change in _stopped(family):
            tensor = change.tensor
            if family.matters[column]:
                dead.append(change)
            elif not change.before and tensor.role != "unknown" and not tensor.is_bias:
                # Layers are frozen from the first one on, so a gap in a stack is no such thing.
                is_gap = first_alive[tensor.stack] < (tensor.index or 0)
                (dead if is_gap or (tensor.role == "act" and tensor.stack) else frozen).append(change)
    remarks = []
    if frozen:
        (tensor, when, *_), keys = _origin(evidence, frozen)
        text = f"Only zeros ever showed in {listed(keys, 1, quoted)}, which is right for a frozen or unused layer."
        remarks.append(replace(evidence.finding("dead", when, tensor, "", keys=keys), text=text))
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
    return evidence.finding("dead", when, tensor, text, before=before, keys=list(keys))


def update_ratios(evidence: Evidence) -> list[Finding]:
    """Updates that are far too large or too small for their weights."""
    # A bias starts at 0 and may stay near it, so its ratio can be anything.
    ratios = [each for each in evidence.tensors.values() if each.statistic == "ratio" and not each.is_bias]
    # Under another name, only `global_ratio` tells them from other ratios, such as those of PPO.
    renamed = {each.prefix for each in ratios if each.key.endswith("/global_ratio")}
    found = []
    for family in evidence.families(
        each for each in ratios if each.role == "updates" or each.prefix in renamed
    ):
        if family.steps[-1] < LASTING_STEPS:
            continue
        middle = int(np.searchsorted(family.steps, family.steps[0] / 2 + family.steps[-1] / 2))
        typical, peaks = np.nanmedian(family.values[middle:], 0), np.nanmax(family.values, 0)
        # After n steps, weights that began at 0 have a ratio of 1 / n, or 2 / n during a warm-up.
        highest = max(HIGHEST_RATIO, 4 / family.steps[middle])
        lowest = np.array([LOWEST_RATIO if each.path else LOWEST_GLOBAL_RATIO for each in family.tensors])
        is_warming_up = peaks > 1.1 * np.nanmax(family.values[: middle + 1], 0)
        if (out := typical > highest).any():
            column = int(np.where(out, typical, 0).argmax())
            values = family.values[:, column]
            row = final_stretch(~(values[: np.flatnonzero(values > highest)[-1] + 1] < highest / 3))
            found.append(_ratio_finding(evidence, family, out, column, row, typical[column]))
        elif (out := (peaks > 0) & (peaks < lowest) & ~is_warming_up).any():
            column = int(np.where(out, peaks, np.inf).argmin())
            found.append(_ratio_finding(evidence, family, out, column, 0, peaks[column]))
    return sorted(found, key=lambda finding: finding.first_step)[:1]


def _ratio_finding(
    evidence: Evidence, family: Family, out: NDArray[np.bool_], column: int, row: int, ratio: float
) -> Finding:
    tensor, tensors = family.tensors[column], list(itertools.compress(family.tensors, out))
    if len({each.layer for each in tensors} - {None}) > 1:
        tensor = replace(tensor, layer=None)
    whose = f" of {quoted(tensor.layer)}" if tensor.layer else ""
    size, bound = ("large", "about") if ratio > HIGHEST_RATIO else ("small", "at most")
    text = (
        f"the updates{whose} became far too {size}: {quoted(tensor.key)} is {bound} {ratio:.2g}, where 0.001 is "
        f"usual. That holds for {len(tensors)} of {len(out)} ratios; check the learning rate."
    )
    keys = [each.key for each in tensors]
    return evidence.finding("update_ratio", family.onset(row), tensor, text, ratio=ratio, keys=keys)
