"""A diagnosis as `jaxlog diagnose` and the report show it: as sentences, or as JSON."""

from typing import Any

import numpy as np

from jaxlog_tracking.health.diagnosis import Diagnosis
from jaxlog_tracking.views.terminal import json_number


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    """A line for each finding and remark, or a single line if nothing went wrong."""
    return diagnosis.lines()


def diagnosis_json(diagnosis: Diagnosis) -> dict[str, Any]:
    """Plain dicts and lists. As in the JSON of the other commands, NaN and infinity are strings."""
    own = vars(diagnosis) | {
        name: list(map(vars, getattr(diagnosis, name))) for name in ("findings", "remarks")
    }
    return {name: _plain(value) for name, value in own.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    value = value.item() if isinstance(value, np.generic) else value
    return json_number(value) if isinstance(value, float) else value
