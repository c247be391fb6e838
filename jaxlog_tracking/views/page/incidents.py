"""A run's diagnosis for the page, and the single steps around each of its incidents."""

from collections.abc import Sequence
from typing import Any

from jaxlog_tracking.analysis.keys import headline_keys
from jaxlog_tracking.health.diagnosis import diagnose
from jaxlog_tracking.rows import COUNT_KEY
from jaxlog_tracking.runs.config import field_text
from jaxlog_tracking.runs.incidents import Incident, series_keys
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.diagnose import diagnosis_lines
from jaxlog_tracking.views.page.catalog import losses_first


def diagnosis_of(run: StoredRun) -> dict[str, Any]:
    """A `Diagnosis` of `script/types.d.ts`."""
    diagnosis, incidents = diagnose(run), run.incidents()
    blamed = [finding.key for finding in diagnosis.findings[:1]]

    def distance(at: int) -> tuple[float, bool]:
        """How far an incident is from the root cause. Without one, a NaN comes before a spike."""
        each = incidents[at]
        apart = (
            max(root.first_step - each.step, each.step - root.step, 0) for root in diagnosis.findings[:1]
        )
        return next(apart, 0), each.kind != "nonfinite"

    def entry(incident: Incident) -> dict[str, object]:
        known = series_keys(incident)
        results = headline_keys(losses_first([key for key in known if "scale" not in key.lower()]), 8)
        # An incident also names the keys that the program can log, but did not in those steps.
        logged = [key for key in results if len(incident.series(key)[0])]
        first = dict.fromkeys([*blamed, incident.key, *logged[:1]])
        # `describe` quotes the key for a terminal.
        text = run.describe(incident).replace(repr(incident.key), f"'{incident.key}'")
        others = len(incident.keys) - 1
        return {
            "kind": incident.kind,
            "step": incident.step,
            "text": text + f", with {others} other key{'s' * (others > 1)}" * (others > 0),
            "firstKeys": [key for key in first if key in known],
        }

    return {
        "lines": diagnosis_lines(diagnosis),
        "isTroubled": bool(diagnosis.findings or incidents),
        "incidents": list(map(entry, incidents)),
        "rootCause": min(range(len(incidents)), key=distance, default=0),
    }


def around(run: StoredRun, incident: Incident, only: Sequence[str] | None = None) -> dict[str, Any]:
    """An `Around` of `script/types.d.ts`: of all keys, with those that went bad first, or else of `only` these."""
    known = dict.fromkeys(series_keys(incident))
    keys = [
        key
        for key in dict.fromkeys([*incident.keys, *known])
        if key in known and (only is None or key in only)
    ]
    series = {key: own for key in keys if len((own := incident.series(key))[0])}
    return {
        "keys": list(series),
        "lines": [{"x": x, "y": y, "spacing": 1, "incident": incident.step} for x, y in series.values()],
        "affected": len(set(incident.keys).intersection(series)),
        "xTitle": "count of steps" if COUNT_KEY in run.columns.positions else "step",
        "context": [[f"step {step}", field_text(values)] for step, values in incident.context.items()],
        "notes": [f"This report has {len(series)} of its {len(known):,} keys; jaxlog serve shows all."]
        * (len(keys) < len(known)),
    }
