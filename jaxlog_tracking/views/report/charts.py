"""The numbers of the report's charts, thinned until they fit, and packed so that only those in view are parsed."""

import base64
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from jaxlog_tracking.analysis.bands import Band, Estimator
from jaxlog_tracking.analysis.curves import Curve, curve_of
from jaxlog_tracking.analysis.keys import headline_keys
from jaxlog_tracking.health.layers import find_layers
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.rows import COUNT_KEY
from jaxlog_tracking.runs.incidents import Incident, series_keys
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.heatmaps import colour_range, heatmap_of
from jaxlog_tracking.views.report.tables import RunTable
from jaxlog_tracking.views.thinning import drawable, thin

_MOST_POINTS, _LEAST_POINTS, _MOST_COLUMNS = 1000, 10, 250
_BYTES_PER_NUMBER = 3.3
# A key that has no heatmap gets this many times the room of one that has.
_PREFERENCE = 24
_INCIDENT_KEYS = 4
_DIGITS = 5


@dataclass
class Chart:
    """`data` is JSON, deflated and in base64. A chart of one layer is shown only to a reader who asks for it."""

    title: str
    is_layer: bool = False
    data: str = ""


class _Job(NamedTuple):
    """`prepare(title)` does the slow work once, and returns a function from a number of points to the data."""

    chart: Chart
    prepare: Callable[[str], Callable[[int], object]]
    numbers_per_point: int
    weight: int


class Charts:
    """A chart of curves for each key, and a heatmap for each stack of layers. They have no data until `fill`."""

    def __init__(
        self,
        runs: Sequence[StoredRun],
        tables: Sequence[RunTable],
        keys: Sequence[str],
        estimator: Estimator,
        x: str | None,
    ) -> None:
        self._runs, self._tables, self._estimator, self._x = runs, tables, estimator, x
        self._stacks = find_layers(keys)
        stacked = {key for stack in self._stacks.values() for key in stack.values()}
        self.curves = [Chart(key, key in stacked) for key in sorted(keys, key=stacked.__contains__)]
        self.heatmaps = [Chart(title) for title in self._stacks]

    def fill(self, room: int) -> None:
        """Give the charts at most `room` bytes, if they can be thinned so far. What one leaves, the next may use."""
        per_point = sum(2 if len(row.runs) == 1 else 4 for table in self._tables for row in table.rows)
        jobs = [
            _Job(chart, self._curves, per_point, 1 if chart.is_layer else _PREFERENCE)
            for chart in self.curves
        ]
        jobs += [
            _Job(chart, self._heatmaps, len(self._runs) * len(self._stacks[chart.title]), 2)
            for chart in self.heatmaps
        ]
        claims = sum(job.numbers_per_point * job.weight for job in jobs)
        for chart, prepare, numbers, weight in sorted(jobs, key=lambda job: -job.weight):
            share, data_with = max(room, 0) * numbers * weight / claims, prepare(chart.title)
            points = min(int(share / numbers / _BYTES_PER_NUMBER), _MOST_POINTS)
            while (
                len(data := _pack(data_with(max(points, _LEAST_POINTS)))) > share and points > _LEAST_POINTS
            ):
                points = int(0.9 * points * share / len(data))
            chart.data, room, claims = data, room - len(data), claims - numbers * weight
            if room < 0:  # The page is too large already.
                return

    def _curves(self, key: str) -> Callable[[int], object]:
        tables = [
            [curve_of([self._runs[run] for run in row.runs], key, self._x) for row in table.rows]
            for table in self._tables
        ]
        bands = [[curve.band(self._estimator) if curve else None for curve in curves] for curves in tables]
        every = curve_of(self._runs, key, self._x) if len(self._runs) > 1 else None
        logged = [run for run, curve in enumerate(tables[0]) if curve]
        diverged = {logged[row] for row in every.left_out} if every else set()

        def data_with(points: int) -> object:
            return [
                [
                    self._trace(curve, band, points) | {"diverged": diverged.issuperset(row.runs)}
                    if curve and band
                    else None
                    for row, curve, band in zip(table.rows, curves, own, strict=True)
                ]
                for table, curves, own in zip(self._tables, tables, bands, strict=True)
            ]

        return data_with

    def _trace(self, curve: Curve, band: Band, points: int) -> dict[str, object]:
        kept = thin(band.center, points)
        if len(curve.values) > 1 and len(kept) < len(curve.steps) and self._estimator.center != "mean":
            # One run's spike does not move such a centre, and shows only in the band.
            kept = np.union1d(thin(band.center, points // 2), thin(band.high - band.low, points // 2))
        trace = _line(curve.steps[kept], band.center[kept])
        bad = np.asarray((curve.covered & np.isnan(drawable(curve.values))).any(axis=0))
        trace |= {"bad": _starts(curve.steps, bad), "thinned": len(kept) < len(curve.steps)}
        if len(curve.values) > 1:
            has_band = ~np.isnan(band.low[kept])
            low, high = (np.where(has_band, edge[kept], band.center[kept]) for edge in (band.low, band.high))
            trace |= {"low": _rounded(low), "high": _rounded(high), "runs": curve.counted().sum(axis=0)[kept]}
            trace["leftOut"] = [
                printable(f"{fault.name} at step {fault.step}") for fault in curve.left_out_faults
            ]
        return trace

    def _heatmaps(self, title: str) -> Callable[[int], object]:
        stack = self._stacks[title]
        runs = [{layer: curve_of([run], key, self._x) for layer, key in stack.items()} for run in self._runs]

        def data_with(points: int) -> object:
            heatmaps = [heatmap_of(curves, self._estimator, min(points, _MOST_COLUMNS)) for curves in runs]
            return {
                "keys": {str(layer): printable(key) for layer, key in stack.items()},
                "runs": [
                    heatmap
                    and {
                        "layers": heatmap.layers,
                        "edges": _rounded(heatmap.edges, 9),
                        "values": _rounded(heatmap.values),
                        "bad": np.ascontiguousarray(np.isinf(heatmap.values), np.int8),
                        "range": colour_range([heatmap]),
                        "logRange": colour_range([heatmap], log=True),
                    }
                    for heatmap in heatmaps
                ],
            }

        return data_with


def incident_charts(run: StoredRun, incident: Incident) -> list[Chart]:
    """The key to blame, the run's main key, and the next that went bad with it, each step by step."""
    known = series_keys(incident)
    keys = dict.fromkeys([incident.key, *headline_keys(known, 1), *incident.keys])
    charts = []
    for key in [key for key in keys if key in known][:_INCIDENT_KEYS]:
        steps, values = incident.series(key)
        axis = "count of steps" if COUNT_KEY in run.columns.positions else "step"
        data = _line(steps, values) | {
            "bad": steps[np.isnan(drawable(values))],
            "step": incident.step,
            "axis": axis,
        }
        charts.append(Chart(key, data=_pack(data)))
    return charts


def _line(steps: NDArray[Any], values: NDArray[np.float64]) -> dict[str, object]:
    return {"x": steps if steps.dtype.kind == "i" else _rounded(steps, 7), "y": _rounded(values)}


def _starts(steps: NDArray[Any], is_bad: NDArray[np.bool_]) -> NDArray[Any]:
    """The steps at which stretches of bad values begin; of many, an even choice."""
    starts = steps[is_bad & ~np.concatenate([[False], is_bad[:-1]])]
    return np.ascontiguousarray(starts[:: max(1, math.ceil(len(starts) / 20))])


def _rounded(values: NDArray[np.float64], digits: int = _DIGITS) -> NDArray[np.float64]:
    """So many significant digits, and more for values that differ only in their later ones."""
    values = drawable(values)
    finite = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        if len(finite) and (span := np.ptp(finite)) > 0:
            digits += int(np.clip(np.log10(abs(finite).max() / span), 0, 12))
        shift = digits - 1 - np.floor(np.log10(abs(values)))
        # Positive powers of ten are exact, so this leaves numbers that have short decimal forms.
        up, down = 10 ** np.maximum(shift, 0), 10 ** np.maximum(-shift, 0)
        rounded = np.rint(values * up / down) / up * down
    return np.ascontiguousarray(np.where(np.isfinite(rounded), rounded, values))


def _pack(data: object) -> str:
    """What is not finite becomes `null`, at which Plotly breaks a line."""
    return base64.b64encode(zlib.compress(orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY), 4)).decode()
