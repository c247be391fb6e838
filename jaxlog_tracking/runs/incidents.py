"""`Incident`, a step in which something went wrong, and `incidents.jsonl`, which keeps a run's incidents.

The tracker finds incidents, and this module only stores and reads them. A row covers a whole window of steps, which
hides what happened in any one. So each incident carries `StepValues`, the values of the single steps around it.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogKeyError, suggest, warn
from jaxlog_tracking.runs import format as fmt

STEPS_BEFORE = 32
STEPS_AFTER = 8


@dataclass(frozen=True)
class StepValues:
    """The values of scalar keys in single steps.

    `values` and `present` have the axes (step, key), and `present` says whether the step logged the key.
    """

    steps: NDArray[np.int64]
    keys: tuple[str, ...]
    values: NDArray[np.float64]
    present: NDArray[np.bool_]

    def up_to(self, last_step: int) -> Self:
        kept = self.steps <= last_step
        return replace(self, steps=self.steps[kept], values=self.values[kept], present=self.present[kept])


@dataclass(frozen=True)
class Incident:
    """A step in which a value became NaN or infinite, a watched key spiked, or the loss had climbed.

    Attributes:
        kind: `"nonfinite"`, `"spike"`, or `"drift"` for the step by which the loss had risen and stayed up.
        step: The count of the step itself, also in a run whose rows show labels.
        replica: The replica, or `None` in a run without them.
        key: The first key that went bad, or the watched key that spiked.
        keys: Every key that went bad or left its usual range in that step, in the order in which the program
            computed them.
        context: What `tracker.set_context` said of the steps around it, as `{step: values}`.
    """

    kind: Literal["nonfinite", "spike", "drift"]
    step: int
    replica: int | None
    key: str
    keys: tuple[str, ...]
    _around: StepValues = field(repr=False, compare=False)
    context: dict[int, Any] = field(default_factory=dict, repr=False, compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Older pickles have no context.
        vars(self).update({"context": {}} | state)

    def series(self, key: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps from 32 before the incident to 8 after it that logged `key`, and its value in each of them."""
        around = self._around
        if key not in around.keys:
            raise JaxLogKeyError(
                f"No scalar key {key!r} was logged around step {self.step}.{suggest(key, around.keys)}"
            )
        column = around.keys.index(key)
        present = around.present[:, column]
        return around.steps[present], around.values[present, column]


def series_keys(incident: Incident) -> tuple[str, ...]:
    """The keys that `incident.series` takes, in the order in which the program computed them."""
    return incident._around.keys


def describe(incident: Incident, label: int | None = None) -> str:
    """One line for people, without a full stop."""
    what = {"spike": "a spike in", "drift": "a lasting rise in"}.get(
        incident.kind, "NaN or infinity, first in"
    )
    replica = "" if incident.replica is None else f" of replica {incident.replica}"
    row = "" if label is None else f" (in the row labelled {label})"
    return f"step {incident.step}{replica}{row}: {what} {incident.key!r}"


def format_incident(incident: Incident) -> bytes:
    """The incident's line. JSON has no NaN or infinity, so those are strings, and `null` is a value not logged."""
    around = incident._around
    series = {
        key: [None if not has else x if math.isfinite(x) else str(x) for x, has in zip(*column, strict=True)]
        for key, *column in zip(around.keys, around.values.T.tolist(), around.present.T.tolist(), strict=True)
    }
    head = {name: getattr(incident, name) for name in ("kind", "step", "replica", "key", "keys")}
    if incident.context:
        head["context"] = {str(step): values for step, values in incident.context.items()}
    return fmt.json_line(head | {"steps": around.steps.tolist(), "series": series})


def read_incidents(folder: Path) -> list[Incident]:
    """A run's incidents, in order of step.

    An incident is written when it is found, and again once the steps after it are known. Its last line is used.
    """
    found = []
    for _, line in fmt.whole_lines(folder / fmt.INCIDENTS_FILE):
        try:
            found.append(_parse(json.loads(line)))
        except (AttributeError, KeyError, TypeError, ValueError):
            warn(
                f"{folder / fmt.INCIDENTS_FILE} has a line that is no incident, which is skipped: {line[:60]!r}."
            )
    latest = {(incident.step, incident.kind): incident for incident in found}
    return [latest[name] for name in sorted(latest)]


def _parse(line: dict[str, Any]) -> Incident:
    steps, series = np.array(line["steps"], np.int64), line["series"]
    values = np.array(list(series.values()), object).reshape(len(series), len(steps)).T
    around = StepValues(steps, tuple(series), values.astype(np.float64), np.not_equal(values, np.array(None)))
    context = {int(step): values for step, values in line.get("context", {}).items()}
    return Incident(
        line["kind"], int(line["step"]), line["replica"], line["key"], tuple(line["keys"]), around, context
    )


def rewind_incidents(folder: Path, start_step: int, backup: Path) -> None:
    """Move the incidents after the count `start_step` to `backup`, and drop later steps from those that stay."""
    incidents = read_incidents(folder)
    if not any(step > start_step for each in incidents for step in (each.step, *each._around.steps[-1:])):
        return
    if abandoned := [each for each in incidents if each.step > start_step]:
        backup.parent.mkdir(exist_ok=True)
        _write(backup, abandoned)
    kept = [
        replace(
            each,
            _around=each._around.up_to(start_step),
            context={step: values for step, values in each.context.items() if step <= start_step},
        )
        for each in incidents
        if each.step <= start_step
    ]
    _write(folder / fmt.INCIDENTS_FILE, kept)


def _write(path: Path, incidents: Sequence[Incident]) -> None:
    fmt.write_whole(path, b"".join(map(format_incident, incidents)))
