"""`Evidence`: a run's rows, incidents and log histograms, read once, in the forms that the causes need.

An incident keeps single steps, and those are merged with the rows. So a cause tells the very step in which a change
began if an incident was near, and a range of steps otherwise.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.health.detectors.levels import Curve, Event, Floats, drop, rises, stalls
from jaxlog_tracking.health.detectors.spikes import WARM_UP_STEPS, SpikeFinder
from jaxlog_tracking.health.findings import CauseName, Finding, Kind, When, quoted
from jaxlog_tracking.health.magnitudes import read_histograms
from jaxlog_tracking.health.roles import (
    GRADIENTS,
    NOUNS,
    SIZES,
    Gauge,
    Role,
    Tensor,
    gauges_among,
    has_moving_target,
    parse_keys,
)
from jaxlog_tracking.order import region_of
from jaxlog_tracking.runs.incidents import STEPS_AFTER, Incident, series_keys
from jaxlog_tracking.runs.reader import StoredRun

# A tensor that stays this far below the largest of its kind may be rounding noise, as a key bias's gradient is.
NEGLIGIBLE = 1e-5
# A level is the median of this many rows, so that one odd row decides nothing.
LEVEL_ROWS = 3

# What holds for fewer steps than this may be a warm-up, or an output that starts at 0.
LASTING_STEPS = 20


def _first_level(values: Floats, count: int = LEVEL_ROWS) -> Floats:
    """For each column, the median of its first few values."""
    present = ~np.isnan(values)
    first = present & (present.cumsum(0) <= count)
    rows = first.any(1)
    return np.asarray(np.nanmedian(np.where(first[rows], values[rows], np.nan), 0))


@dataclass(frozen=True)
class Family:
    """Tensors whose sizes can be compared. `values` has the axes (row, tensor), and NaN where there is no value."""

    tensors: list[Tensor]
    steps: NDArray[np.int64]
    values: Floats

    @property
    def role(self) -> Role:
        return self.tensors[0].role

    @functools.cached_property
    def early(self) -> Floats:
        """The level of each tensor's first values that are not 0."""
        return _first_level(np.where(self.values > 0, self.values, np.nan))

    @functools.cached_property
    def late(self) -> Floats:
        return _first_level(self.values[::-1])

    @functools.cached_property
    def last(self) -> Floats:
        return _first_level(self.values[::-1], 1)

    @functools.cached_property
    def matters(self) -> NDArray[np.bool_]:
        """Which tensors are more than rounding noise."""
        return np.asarray(self.early > NEGLIGIBLE * np.nanmax(self.early))

    def stacks(self) -> Iterator[list[int]]:
        """The columns of each array that is in several layers, in the order in which values flow through them."""
        found = defaultdict(list)
        for column, tensor in enumerate(self.tensors):
            if tensor.stack:
                found[tensor.stack].append(column)
        for columns in found.values():
            yield sorted(columns, key=lambda at: self.tensors[at].index or 0, reverse=self.role in GRADIENTS)

    def window(self, row: int) -> When:
        last = int(self.steps[row])
        return When(int(self.steps[row - 1]) + 1 if row else min(1, last), last)

    def onset(self, row: int) -> When:
        """When a change can have begun that this row is the first to show."""
        return self.window(row).or_in(self.window(row - 1)) if row else self.window(row)


def _quotient(above: Curve | None, below: Curve | None) -> Curve | None:
    if not above or not below:
        return None
    values = above.values / np.interp(above.steps, below.steps, below.values)
    is_finite = np.isfinite(values)
    return Curve(above.key, above.steps[is_finite], values[is_finite]) or None


def _followed(curve: Curve, step: int) -> Event | None:
    """The event that begins with a spike in this step, if the curve rose there."""
    at = int(np.searchsorted(curve.steps, step))
    earlier, later = curve.values[max(0, at - 8) : at], curve.values[at:]
    if not earlier.size or later[0] <= earlier.max():
        return None
    before = float(np.median(earlier))
    is_back = later <= np.maximum(before + (np.maximum.accumulate(later) - before) / 5, earlier.max())
    length = int(is_back.argmax()) if is_back.any() else len(later)
    top, back_at = at + int(later[:length].argmax()), int(curve.steps[at + length]) if is_back.any() else None
    is_brief = back_at is not None and (length == 1 or back_at - step < STEPS_AFTER)
    return Event(
        "spike" if is_brief else "shift" if back_at is None else "excursion",
        curve.key,
        curve.window(at),
        step,
        before,
        float(curve.values[top]),
        int(curve.steps[top]),
        back_at,
        is_abrupt=True,
    )


def _wanders(loss: Curve, rise: Event) -> bool:
    """Whether the loss had gone up and down before, and this rise is of the same order."""
    earlier = loss.thinned().between(0, max(rise.when.first - 1, loss.thinned().steps[0])).values
    span = np.ptp(earlier)
    # A loss that is being minimised spends half of its time in the lower half of its range, or nearly.
    has_fallen = earlier[0] - np.median(earlier) > 0.4 * span or rise.before < earlier[0] / 2
    # A few rows do not show how far it goes by itself.
    usual = 3 * span if len(earlier) > LEVEL_ROWS else abs(rise.before)
    return bool(not has_fallen and rise.extreme - rise.before < usual)


class Evidence:
    """A run's rows, incidents and log histograms, and the events in its loss."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self.incidents, self.counts = run, run.incidents(), run.counts()
        # A run of `write` calls alone counts no steps, so its labels are its steps.
        self._has_counts = bool(self.counts.any())
        self.counts = self.counts if self._has_counts else run.columns.steps
        self.magnitudes, self._bad_histograms = read_histograms(run)
        in_incidents = (key for each in self.incidents for key in (*each.keys, *series_keys(each)))
        self.tensors = parse_keys(
            dict.fromkeys([*run.keys, *self.magnitudes, *in_incidents]), run.manifest.reducers
        )
        self.last_step = max(
            [
                *np.sort(self.counts)[-1:].tolist(),
                *(each.step for each in self.incidents),
                *(each.window.last for each in self.magnitudes.values()),
            ],
            default=None,
        )
        self._ranks = {key: at for each in self.incidents[:1] for at, key in enumerate(series_keys(each))}
        self.sizes = self._sizes()
        self.has_moving_target = has_moving_target(run.keys)
        # The first step of each part of the run but the first.
        self.resumes = [each["step"] + 1 for each in run.manifest.resumes if each.get("step")]
        self.resumes += [run.manifest.parent.step + 1] if run.manifest.parent else []
        self._gauges = gauges_among(run.keys)
        self._curves: dict[str, Curve | None] = {}

    # Curves

    def curve(self, key: str) -> Curve | None:
        """The key's finite values in the rows, if it has any."""
        if key not in self._curves:
            self._curves[key] = None
            if (at := self.run.columns.positions.get(key)) is not None:
                values = self.run.columns.values[:, at]
                rows = np.flatnonzero(self.run.columns.present[:, at] & np.isfinite(values))
                steps, first = np.unique(self.counts[rows], return_index=True)
                self._curves[key] = Curve(key, steps, values[rows[first]]) if rows.size else None
        return self._curves[key]

    def with_single_steps(self, curve: Curve) -> Curve:
        """The curve with the steps that incidents have kept, in the place of the rows that cover them."""
        parts = [each.series(curve.key) for each in self.incidents if curve.key in each._around.keys]
        singles = np.concatenate([curve.steps[:0], *(steps for steps, _ in parts)])
        kept = ~np.isin(np.arange(len(curve)), np.searchsorted(curve.steps, singles))
        steps, values = map(np.concatenate, zip(*parts, (curve.steps[kept], curve.values[kept]), strict=True))
        steps, first = np.unique(steps, return_index=True)
        is_finite = np.isfinite(values[first])
        return Curve(curve.key, steps[is_finite], values[first][is_finite])

    def gauge(self, gauge: Gauge) -> Curve | None:
        """Of several keys with this meaning, a total comes first, and then the one with the plainest name."""
        keys = [key for key, own in self._gauges.items() if own == gauge]
        keys.sort(key=lambda key: ("total" not in key, not key.lower().count("loss"), len(key)))
        return next(filter(None, map(self.curve, keys)), None)

    def health(self, name: str) -> Curve | None:
        """A key of `watch_optimizer` for the whole model. Of several optimisers, the one of the gauges is taken."""
        keys = (key for key in self.run.keys if f"/{key}".endswith(f"/updates/{name}"))
        return next(filter(None, map(self.curve, sorted(keys, key=len))), None)

    @functools.cached_property
    def window(self) -> int:
        """The usual number of steps in a row."""
        return int(np.median(self.loss.widths)) if self.loss else 1

    @functools.cached_property
    def loss(self) -> Curve | None:
        return self.gauge("loss") or self.gauge("eval_loss")

    @functools.cached_property
    def objective(self) -> Curve | None:
        """What falls if the run goes well: the loss or, if its target moves, the negated return."""
        if not self.has_moving_target:
            return self.loss
        return replace(gains, values=-gains.values) if (gains := self.gauge("return")) else None

    # The optimiser

    @functools.cached_property
    def ratio(self) -> Curve | None:
        """The norm of the updates over that of the weights."""
        keys = sorted((key for key in self.run.keys if key.endswith("/global_ratio")), key=len)
        if logged := next(filter(None, map(self.curve, keys)), None):
            return logged
        return _quotient(self.gauge("updates"), self.gauge("params"))

    @functools.cached_property
    def typical_ratio(self) -> float:
        """The same for the median matrix that trains, at its usual level. Large frozen parts do not dilute it."""
        ratios = (
            each for each in self.tensors.values() if each.role == "updates" and each.statistic == "ratio"
        )
        curves = (self.curve(each.key) for each in ratios if each.path and not each.is_bias)
        levels = [level for curve in curves if curve and (level := curve.median()) > 0]
        return float(np.median(levels)) if levels else 0

    def weights_with_updates(self, role: Role = "params") -> Iterator[tuple[Curve, Curve]]:
        """The norm of each array of weights, or of its gradients, with that of its updates."""
        norms = {
            (each.role, each.prefix, each.path, each.index): curve
            for each in self.tensors.values()
            if each.statistic == "norm" and each.role in (role, "updates") and (curve := self.curve(each.key))
        }
        for (own, *place), curve in norms.items():
            if own == role and (updates := norms.get(("updates", *place))):  # type: ignore[arg-type]
                yield curve, updates

    @functools.cached_property
    def is_adaptive(self) -> bool | None:
        """Whether the optimiser normalises its updates, as Adam does. SGD's are one multiple of all gradients."""
        if self.health("adam_step_size"):
            return True
        gains = [
            np.log(updates.first / grads.first)
            for grads, updates in self.weights_with_updates("grads")
            if grads.first > 0 and updates.first > 0
        ]
        if len(gains) < 4:
            return None
        # Momentum adds up the gradients that agree, so that its multiples differ somewhat too.
        spread = np.exp(np.diff(np.quantile(gains, [0.15, 0.85]))[0])
        return False if spread < 1.6 or self.is_all_decay else True if spread > 3.5 else None

    @functools.cached_property
    def is_all_decay(self) -> bool:
        """Whether the updates of most arrays are one multiple of their weights, to which gradients add nothing."""
        pairs = [pair for pair in self.weights_with_updates() if not self.tensors[pair[0].key].is_bias]
        ratios = [updates.median() / (weights.median() or math.inf) for weights, updates in pairs]
        return len(ratios) > 2 and bool(0 < np.quantile(ratios, 0.8) < 1.1 * np.quantile(ratios, 0.2))

    @functools.cached_property
    def step_size(self) -> Curve | None:
        """The learning rate, or else what best follows it."""
        updates, grads = self.gauge("updates"), self.gauge("grads")
        follower = _quotient(updates, grads) if self.is_adaptive is False else updates
        return self.gauge("learning_rate") or self.health("adam_step_size") or follower

    @property
    def step_size_name(self) -> str:
        size = self.step_size
        assert size
        return quoted(size.key) + ("" if size is self.curve(size.key) else " over the norm of the gradients")

    # Events

    @functools.cached_property
    def loss_rises(self) -> list[Event]:
        """The times at which the loss rose, from its rows and from single steps, in order."""
        if not (loss := self.loss):
            return []
        fine, slow = self.with_single_steps(loss), list(rises(loss))
        steps = {each.step for each in self.incidents if each.kind == "spike" and loss.key in each.keys}
        if len(loss) > len(loss.thinned()) or self.window == 1:
            steps |= {int(loss.steps[at]) for at, *_ in SpikeFinder(1).spikes_in(loss.values[:, None].copy())}
        events: list[Event] = []
        for step in sorted(steps.intersection(fine.steps.tolist())):
            if events and step < (events[-1].back_at or 0):
                continue
            if (event := _followed(fine, step)) is None:
                continue
            same = next((each for each in slow if each.when.first <= step <= each.plain_by), None)
            if same and event.kind != "spike":
                # The rows know how it went on, and the single steps when it began.
                top = max(same, event, key=lambda each: each.extreme)
                kind: Literal["shift", "excursion"] = "shift" if same.back_at is None else "excursion"
                event = replace(
                    event, kind=kind, back_at=same.back_at, extreme=top.extreme, extreme_at=top.extreme_at
                )
            if same and (event.kind != "spike" or same.kind in ("spike", "excursion")):
                slow.remove(same)
            events.append(event)
        return sorted([*slow, *events], key=lambda event: event.when.last)

    @functools.cached_property
    def harmful_rises(self) -> list[Event]:
        """Those that undid a good part of what the run had gained, or that stand out from all else in it."""
        return [rise for rise in self.loss_rises if self._is_harmful(rise) and rise not in self.wanderings]

    @functools.cached_property
    def wanderings(self) -> list[Event]:
        """Rises of a loss that had not been falling, as in reinforcement learning whose keys do not give it away."""
        if self.has_moving_target or self.gauge("eval_loss") or not (loss := self.loss):
            return []
        return [rise for rise in self.loss_rises if self._is_harmful(rise) and _wanders(loss, rise)]

    def _is_harmful(self, rise: Event) -> bool:
        assert self.loss
        loss, height = self.loss, rise.extreme - rise.before
        others = [each.extreme - each.before for each in self.loss_rises if each is not rise and each.back_at]
        # A run with heavy tails, or one that trains in cycles, does this all the time.
        stands_out = height > 3 * sorted([0, 0, 0, *others])[-3]
        earlier = np.abs(loss.between(0, rise.when.first - 1).values).max(initial=abs(rise.before))
        if self.has_moving_target:
            # Such a loss begins near 0, and takes a while to find its scale.
            has_settled = earlier > 0 and rise.when.first > loss.steps[-1] / 8
            is_vast = height > (30 if rise.is_abrupt else 1e4) * earlier
            return has_settled and is_vast and stands_out and rise.kind != "spike"
        # The first steps often overshoot, and no single ones are kept that would show for how long.
        if rise.kind == "spike" or (rise.back_at or math.inf) <= WARM_UP_STEPS:
            return (
                height > 5 * abs(rise.before)
                and rise.extreme > 3 * loss.first
                and height > 5 * max([0, *others])
            )
        # One high value does not make a long rise high.
        span = self.with_single_steps(loss).between(rise.plain_by, (rise.back_at or math.inf) - 1)
        height = min(height, 3 * (span.median() - rise.before))
        if rise.back_at and (held_out := self.gauge("eval_loss")) and held_out is not loss:
            # Harder data, as in a curriculum, raises the training loss and leaves the model better than it was.
            earlier_evals, later = (
                held_out.between(0, rise.when.first).values,
                held_out.between(rise.plain_by).values,
            )
            if (
                earlier_evals.size
                and later.size
                and later[:3].max() < 1.1 * earlier_evals[-1] > 1.5 * later[:3].min()
            ):
                return False
        gained = max(loss.first - rise.before, 0)
        is_large = height > 0.25 * gained or (height > 4 * abs(rise.before) and height > 0.05 * gained)
        return is_large and height > 0.1 * abs(rise.before) and (rise.back_at is None or stands_out)

    @functools.cached_property
    def drop(self) -> Event | None:
        loss = self.gauge("loss")
        if not loss or self.has_moving_target or not (found := drop(loss)):
            return None
        # What comes down after a rise has not dropped.
        return None if any(rise.when.last < found.when.last for rise in self.harmful_rises) else found

    @functools.cached_property
    def loss_broke_at(self) -> int | None:
        """The step from which the loss was NaN or infinite to the end."""
        if not self.loss:
            return None
        present = self.run.columns.present[:, self.run.columns.positions[self.loss.key]]
        if not (later := self.counts[present & (self.counts > self.loss.steps[-1])]).size:
            return None
        steps = (each.step for each in self.incidents if each.kind == "nonfinite")
        return min([int(later.min()), *(step for step in steps if step > self.loss.steps[-1])])

    @functools.cached_property
    def first_nonfinite_step(self) -> float:
        """Where the NaN or infinity began that the loss ended in. What layers do after that means nothing."""
        if (broke_at := self.loss_broke_at) is None:
            return math.inf
        steps = (each.step for each in self.incidents if each.kind == "nonfinite")
        return min([broke_at, *(step for step in steps if broke_at - STEPS_AFTER <= step)])

    @functools.cached_property
    def went_well(self) -> bool:
        """Whether the run clearly got better, and nothing set it back."""
        score = self.objective
        return bool(score and not stalls(score) and not self.harmful_rises and not self.loss_broke_at)

    def weights_shrink(self, when: When) -> bool:
        """Whether the weights lost a third of their norm from then on, as they do if decay drives the updates."""
        if not (weights := self.gauge("params")):
            return False
        before = weights.between(0, max(when.first - 1, weights.steps[0])).values[-1]
        return bool(weights.between(when.last).values[:10].min(initial=before) < before / 1.5)

    def spike_at(self, when: When) -> Incident | None:
        spikes = (each for each in self.incidents if each.kind == "spike")
        return next((each for each in spikes if when.first <= each.step <= when.last), None)

    def usual_range(self, event: Event) -> tuple[float, float]:
        """That of nine in ten of the values just before."""
        curve = self.curve(event.key)
        earlier = self.with_single_steps(curve).between(0, event.when.first - 1).values[-32:] if curve else ()
        low, high = np.quantile(earlier, [0.05, 0.95]) if len(earlier) else (math.nan, math.nan)
        return float(low), float(high)

    def layer_that_jumped(self, event: Event) -> str | None:
        """The first layer whose output more than doubled in that very step."""
        if not (spike := self.spike_at(event.when)):
            return None
        # A share of zeros or a maximum jumps about by nature, so only norms count.
        for tensor in (self.tensors[key] for key in series_keys(spike) if key in spike.keys):
            if tensor.role == "act" and tensor.statistic in ("rms", "norm") and tensor.layer:
                steps, values = spike.series(tensor.key)
                if values[steps == spike.step].sum() > 2 * values[steps < spike.step].max(initial=0) > 0:
                    return tensor.layer
        return None

    @functools.cached_property
    def could_log(self) -> tuple[str, ...]:
        """What would let more causes be told, the most useful first."""
        has_outputs = any(tensor.role == "act" and tensor.path for tensor in self.tensors.values())
        advice = {
            "gradients and updates with watch_optimizer(tx, health=True)": self.health("global_rms"),
            "activations with probe(model)": has_outputs,
        }
        return tuple(text for text, is_there in advice.items() if not is_there)

    # Layers

    @functools.cached_property
    def first_outputs(self) -> dict[Tensor, float]:
        """The root mean square of each output in the first row, unless it is 0 or masked with infinity."""
        outputs = (each for each in self.tensors.values() if each.role == "act" and each.statistic == "rms")
        curves = {
            each: curve for each in sorted(outputs, key=self.position) if (curve := self.curve(each.key))
        }
        start = min((curve.steps[0] for curve in curves.values()), default=0)
        return {
            each: curve.values[0]
            for each, curve in curves.items()
            if curve.steps[0] == start and curve.values[0]
        }

    @functools.cached_property
    def began_tiny(self) -> bool:
        """Whether most layers' outputs were next to nothing at first. A few may be, if they start at 0 on purpose."""
        sizes = list(self.first_outputs.values())
        return len(sizes) > 2 and bool(np.quantile(sizes, 0.6) < 0.02)

    def _sizes(self) -> list[Family]:
        best: dict[tuple[object, ...], Tensor] = {}
        sized = (tensor for tensor in self.tensors.values() if tensor.statistic in SIZES)
        for tensor in sorted(sized, key=lambda tensor: SIZES.index(tensor.statistic)):
            # Outside a stack of layers, a key of unknown meaning may well be meant to grow or to reach 0.
            if tensor.role != "updates" and (tensor.role != "unknown" or tensor.stack):
                best.setdefault((tensor.prefix, tensor.role, tensor.path, tensor.index), tensor)
        return self.families(best.values())

    def families(self, tensors: Iterable[Tensor]) -> list[Family]:
        groups = defaultdict(list)
        for tensor in tensors:
            groups[tensor.prefix, tensor.role, tensor.statistic].append(tensor)
        families = (self._family(group) for group in groups.values())
        return [family for family in families if len(family.steps)]

    def _family(self, tensors: list[Tensor]) -> Family:
        """The finite values of the rows, and of the single steps that incidents have kept."""
        columns = self.run.columns
        tables = [(self.counts, columns.positions, columns.values, columns.present)]
        for around in (incident._around for incident in self.incidents):
            positions = {key: at for at, key in enumerate(around.keys)}
            tables.append((around.steps, positions, around.values, around.present))
        all_steps, all_values = [np.empty(0, np.int64)], [np.empty((0, len(tensors)))]
        for steps, positions, values, present in reversed(tables):
            at = np.array([positions.get(tensor.key, -1) for tensor in tensors])
            if (at >= 0).any():
                own = values[:, at]
                has = present[:, at] & (at >= 0) & np.isfinite(own)
                all_steps.append(steps[has.any(1)])
                all_values.append(np.where(has, own, np.nan)[has.any(1)])
        steps, rows = np.unique(np.concatenate(all_steps), return_index=True)
        values = np.concatenate(all_values)[rows]
        return Family(tensors, steps, 1 - values if tensors[0].statistic == "zero_fraction" else values)

    def position(self, tensor: Tensor) -> tuple[float, ...]:
        """Sorts tensors as a step computes them. Only incidents record that order; without one, names must do."""
        is_backward = tensor.role in GRADIENTS
        place = region_of(tensor.path, bool(tensor.stack), is_backward)
        # A module returns after those inside it, and its gradient comes before theirs.
        forward = tensor.index or 0, -tensor.path.count("/")
        guess = place, *(-part if is_backward else part for part in forward)
        # The optimiser gets all gradients at once, so their recorded order says nothing.
        rank = self._ranks.get(tensor.key, math.inf) if tensor.role in ("act", "act_grads") else 0
        return list(NOUNS).index(tensor.role), not tensor.path, rank, *guess

    def finding(
        self, cause: CauseName, kind: Kind, when: When, where: Tensor | str, text: str, /, **evidence: Any
    ) -> Finding:
        """`text` goes on from the step: "Step 41: ..."."""
        tensor = self.tensors[where] if isinstance(where, str) else where
        name = f"Step {when.last}" if when.first == when.last else f"Steps {when.first} to {when.last}"
        if self._has_counts and (label := self.run.label_of(when.last)) is not None:
            name += f" (in the row labelled {label})"
            evidence["label"] = label
        return Finding(
            cause, kind, when.last, when.first, tensor.layer, tensor.key, f"{name}: {text}", evidence
        )

    def is_bad_at_the_end(self, key: str, incident: Incident) -> bool:
        """Whether the key's last value is NaN or infinite. After a kill, that may be in the incident alone."""
        latest: list[tuple[int, float]] = []
        if (at := self.run.columns.positions.get(key)) is not None:
            rows = np.flatnonzero(self.run.columns.present[:, at])[-1:]
            latest += zip(self.counts[rows], self.run.columns.values[rows, at], strict=True)
        if key in series_keys(incident):
            steps, values = incident.series(key)
            # The last row is the mean of a window, and the single steps tell whether the key recovered within it.
            if len(steps) and (not latest or steps[-1] >= latest[0][0] or math.isfinite(values[-1])):
                latest = [(steps[-1], values[-1])]
        return key in self._bad_histograms or any(not math.isfinite(value) for _, value in latest)
