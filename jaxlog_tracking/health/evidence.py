"""`Evidence`: a run's rows, incidents and log histograms, read once, in the forms that the rules need.

An incident keeps single steps, and those are merged with the rows. So a rule tells the very step in which a change
began if an incident was near, and a range of steps otherwise.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.health.findings import Finding, Kind, When
from jaxlog_tracking.health.magnitudes import read_histograms
from jaxlog_tracking.health.roles import GRADIENTS, NOUNS, SIZES, Role, Tensor, parse_keys
from jaxlog_tracking.order import region_of
from jaxlog_tracking.runs.incidents import Incident, series_keys
from jaxlog_tracking.runs.reader import StoredRun

# A tensor that stays this far below the largest of its kind may be rounding noise, as a key bias's gradient is.
NEGLIGIBLE = 1e-5
# A level is the median of this many rows, so that one odd row decides nothing.
LEVEL_ROWS = 3

Floats: TypeAlias = NDArray[np.float64]


def final_stretch(holds: NDArray[np.bool_]) -> int:
    """The index from which all are true."""
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1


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


class Evidence:
    """A run's rows, incidents and log histograms, in the forms that the rules need."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self.incidents, self.counts = run, run.incidents(), run.counts()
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

    def finding(self, kind: Kind, when: When, tensor: Tensor, text: str, **evidence: Any) -> Finding:
        """`text` goes on from the step: "Step 41: ..."."""
        name = f"Step {when.last}" if when.first == when.last else f"Steps {when.first} to {when.last}"
        if (label := self.run.label_of(when.last)) is not None:
            name += f" (in the row labelled {label})"
            evidence["label"] = label
        return Finding(kind, when.last, when.first, tensor.layer, tensor.key, f"{name}: {text}", evidence)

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
