"""The line of one key in a run or a group: all of its points, and those to send for a zoom and a width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.curves import curve_of
from jaxlog_tracking.analysis.keys import series_or_empty
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.thinning import spacing_of, thin


@dataclass(frozen=True)
class WholeLine:
    """A `Line` of `script/types.d.ts`, before it is cut and thinned.

    Attributes:
        values: Its arrays that have a value at each `x`.
        facts: Its other fields.
    """

    x: NDArray[np.float64]
    values: dict[str, NDArray[Any]]
    facts: dict[str, Any]

    @property
    def size(self) -> int:
        """About the bytes that it takes."""
        return 1000 + self.x.nbytes * (1 + len(self.values))

    def part(self, zoom: Sequence[float], stretches: int) -> dict[str, Any]:
        """The points in a zoom and the next on each side; of many, the least and greatest of each of the stretches."""
        start, stop = 0, len(self.x)
        if zoom:
            start, stop = (
                int(np.searchsorted(self.x, zoom[0])),
                int(np.searchsorted(self.x, zoom[1], "right")),
            )
        kept: slice | NDArray[np.intp] = slice(max(start - 1, 0), stop + 1)
        stretch = 0.0
        if stop - start > (limit := 3 * stretches + 2):
            x, drawn = self.x[start:stop], (own for name, own in self.values.items() if name != "runs")
            inside = [start + thin(own[start:stop], limit, x) for own in drawn]
            kept = np.unique(np.concatenate([[max(start - 1, 0), min(stop, len(self.x) - 1)], *inside]))
            stretch = float(x[-1] - x[0]) / stretches
        values = {name: own[kept] for name, own in self.values.items()}
        return {"x": self.x[kept], **values, **self.facts, "stretch": stretch}


def whole_line(
    runs: Sequence[StoredRun], key: str, x: str | None, smooth: float, estimator: Estimator
) -> WholeLine | None:
    """`None` if no run has a value."""
    values: dict[str, NDArray[Any]]
    facts: dict[str, Any] = {}
    if len(runs) == 1 and x is None and not smooth and not runs[0].manifest.parent:
        # This is what the curve would hold, and a thousand runs cannot wait for theirs.
        places, own = series_or_empty(runs[0], key)
        values = {"y": own}
    elif curve := curve_of(runs, key, x):
        places, smoothed = curve.steps, curve.smoothed(smooth) if smooth else curve
        facts["branches"] = curve.branches
        if len(runs) == 1:
            values = {"y": smoothed.values[0]} | ({"raw": curve.values[0]} if smooth else {})
        else:
            center, low, high = smoothed.band(estimator)
            values = {"y": center, "low": low, "high": high, "runs": curve.counted().sum(axis=0)}
            is_bad = np.any(curve.covered & ~np.isfinite(curve.values), axis=0)
            starts = places[is_bad & np.diff(is_bad, prepend=False)]
            facts["bad"] = starts[thin(starts.astype(np.float64), 1000)]
            facts["leftOut"] = [fault.name for fault in curve.left_out_faults]
            facts["unfinished"] = list(curve.unfinished)
    else:
        return None
    if not len(places):
        return None
    return WholeLine(places.astype(np.float64), values, facts | {"spacing": spacing_of(places)})
