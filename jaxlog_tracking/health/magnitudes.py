"""Log histograms, and how much of each would be lost in a small number format."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from jaxlog_tracking.health.findings import When
from jaxlog_tracking.media import Histogram
from jaxlog_tracking.runs.reader import StoredRun


class _Format(NamedTuple):
    smallest: float
    largest: float


_FORMATS = {
    "float16": _Format(2.0**-24, 65504.0),
    "float8_e4m3fn": _Format(2.0**-9, 448.0),
    "float8_e5m2": _Format(2.0**-16, 57344.0),
}
FLOAT16 = _FORMATS["float16"]
Trouble: TypeAlias = Literal["underflows", "would underflow", "would overflow"]


@dataclass
class Magnitudes:
    """A key's latest log histogram, and since when each trouble with float16 has lasted."""

    window: When = field(default_factory=lambda: When(0, 0))
    edges: Sequence[float] = ()
    counts: Sequence[float] = ()
    zeros: float = 0
    since: dict[Trouble, When] = field(default_factory=dict)

    def advance(self, step: int, edges: Sequence[float], counts: Sequence[float], zeros: float) -> None:
        window = When(min(self.window.last + 1, step), step)
        when = window.or_in(self.window)
        self.window, self.edges, self.counts, self.zeros = window, edges, counts, zeros
        total = sum(counts)
        troubles: dict[Trouble, bool] = {
            # Only values that were rounded to float16 pile up at its smallest number, with none below.
            "underflows": (edges[0] == FLOAT16.smallest and zeros > 0 and counts[0] >= max(8, total / 10))
            or (not total and "underflows" in self.since),
            "would underflow": self.underflow(FLOAT16) > 0.5,
            "would overflow": self.overflow(FLOAT16) > 0,
        }
        self.since = {name: self.since.get(name, when) for name, holds in troubles.items() if holds}

    @property
    def top(self) -> float:
        """No value is as large as this."""
        return self.edges[-1] if any(self.counts) else 0

    def underflow(self, form: _Format, scale: float = 1) -> float:
        """The share of the values other than 0 that would round to 0."""
        bins = max(0, bisect.bisect_right(self.edges, form.smallest / 2 / scale) - 1)
        return sum(self.counts[:bins]) / (sum(self.counts) or 1)

    def overflow(self, form: _Format) -> float:
        """The share in the bins that lie wholly above the format's largest number."""
        return sum(self.counts[bisect.bisect_right(self.edges, form.largest) :]) / (sum(self.counts) or 1)

    def shares(self) -> dict[str, dict[str, float]]:
        return {
            name: {"underflow": self.underflow(form), "overflow": self.overflow(form)}
            for name, form in _FORMATS.items()
        }


def read_histograms(run: StoredRun) -> tuple[dict[str, Magnitudes], set[str]]:
    """The log histograms, and the keys of all histograms whose last one holds a NaN or an infinity."""
    found: dict[str, Magnitudes] = defaultdict(Magnitudes)
    linear, nonfinite = set(), {}
    for line in run.media():
        if line["type"] != Histogram.media_type:
            continue
        key, edges, step = line["key"], line["edges"], line["count" if "count" in line else "step"]
        nonfinite[key] = line["nonfinite"]
        if edges[0] == edges[-1] or any(math.frexp(edge)[0] != 0.5 for edge in edges):
            linear.add(key)
        # A histogram of NaNs alone says nothing of magnitudes.
        elif step >= found[key].window.last and (any(line["counts"]) or not nonfinite[key]):
            found[key].advance(step, edges, line["counts"], line.get("zeros", 0))
    logarithmic = {key: each for key, each in found.items() if key not in linear and each.edges}
    return logarithmic, {key for key, count in nonfinite.items() if count}
