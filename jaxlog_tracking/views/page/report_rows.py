"""The rows that a report holds, from which its script works out the lines and cells of any choice of runs."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.choosing import group_outlines
from jaxlog_tracking.analysis.curves import x_title
from jaxlog_tracking.analysis.forks import branch_step, shared_until
from jaxlog_tracking.analysis.keys import series_or_empty
from jaxlog_tracking.analysis.outlines import outline_of
from jaxlog_tracking.analysis.standing import telling_keys as telling_keys
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.page.answers import Answers
from jaxlog_tracking.views.page.catalog import Options
from jaxlog_tracking.views.page.lines import WholeLine, whole_line
from jaxlog_tracking.views.thinning import evenly, spacing_of, thin

_DIGITS, _BITS = 4, 14


class ReportRows:
    """The rows of some keys, and of those that tell whether a run diverged. `runs` are by their ids.

    Attributes:
        counts: For each of these keys, its number of values in all runs.
    """

    def __init__(
        self, runs: dict[int, StoredRun], keys: Sequence[str], options: Options, answers: Answers
    ) -> None:
        self._runs, self._options, self._answers = runs, options, answers
        self._outlines = {number: outline_of(run) for number, run in runs.items()}
        self._has_forks = any(run.manifest.parent for run in runs.values())
        self._telling = {number: telling_keys(tuple(run.summary.keys)) for number, run in runs.items()}
        self.counts = dict.fromkeys(itertools.chain(keys, *self._telling.values()), 0)
        for run in runs.values():
            filled = run.columns.present.sum(axis=0).tolist()
            for key in self.counts.keys() & run.columns.positions.keys():
                self.counts[key] += filled[run.columns.positions[key]]
        self._readings = {
            name: {number: reading.read(own, list(self.counts))[1] for number, own in self._outlines.items()}
            for name, reading in options.readings.items()
        }
        ids, outlines = list(runs), list(self._outlines.values())
        groups = group_outlines(outlines, options.group_by or None, options.estimator.strata)
        members = [sorted(ids[at] for at in group.members) for group in groups if len(group.members) > 1]
        self._groups = {",".join(map(str, own)): own for own in members}

    def of_runs(self) -> dict[str, object]:
        """`ReportRuns` of `script/types.d.ts`."""
        runs = self._runs
        shared: dict[int, dict[int, float]] = {number: {} for number in runs}
        if self._has_forks:
            for one, other in itertools.combinations(runs, 2):
                pair, keys = [runs[one], runs[other]], {*self._telling[one]} & {*self._telling[other]}
                if math.isfinite(until := min(max(shared_until(pair, key)) for key in keys or ["wall_time"])):
                    shared[one][other] = shared[other][one] = until

        def facts(number: int, run: StoredRun) -> dict[str, object]:
            last, least, greatest = np.isfinite(run.summary.values[:3])
            return {
                "config": {
                    field: json.dumps(value) for field, value in self._outlines[number].config.items()
                },
                "gaps": np.diff(run.columns.steps, prepend=0),
                "stepTitle": x_title([run], None),
                "telling": self._telling[number],
                "hasFailedAtNaN": run.manifest.status == "failed"
                and bool((~last & (least | greatest)).any()),
                "branch": branch_step(run),
                "shared": shared[number],
            }

        return {
            "runs": {number: facts(number, run) for number, run in runs.items()},
            "quantiles": _quantiles(self._options.estimator, len(runs)),
        }

    def of_key(self, key: str) -> Callable[[int | None], dict[str, Any]]:
        """Makes a `ReportKey` of `script/types.d.ts`: rounded and with about so many points a run, or else exact."""
        options, is_bootstrap = self._options, self._options.estimator.band == "bootstrap"
        every = {number: series_or_empty(run, key) for number, run in self._runs.items()}
        series = {number: own for number, own in every.items() if len(own[0])}

        def value_of(stat: str, number: int) -> NDArray[np.float64]:
            settled = [options.readings[stat].settled_at(self._runs[number], key)] if self._has_forks else []
            return np.array([self._readings[stat][number][key], *settled], np.float64)

        facts: dict[str, object] = {
            "values": {
                stat: {number: value_of(stat, number) for number, own in read.items() if key in own}
                for stat, read in self._readings.items()
            }
        }
        if is_bootstrap:
            cells = {
                stat: self._answers.cells([*self._groups.values()], [key], stat) for stat in options.readings
            }
            facts["cells"] = {
                stat: dict(zip(self._groups, own, strict=True)) for stat, (own,) in cells.items()
            }

        @functools.cache
        def line_of(group: str) -> WholeLine | None:
            runs = [self._runs[number] for number in self._groups[group]]
            return whole_line(runs, key, options.x, 0, options.estimator)

        def answer(points: int | None) -> dict[str, Any]:
            sample = _sample([steps for steps, _ in series.values()], points)
            # The groups that the report opens with come from all rows, so that they lose no spike.
            lines = {group: line_of(group) for group in self._groups if sample is not None or is_bootstrap}
            groups = {group: _group_line(line, points) for group, line in lines.items() if line}
            runs = {number: _series(*own, points, sample) for number, own in series.items()}
            return facts | {"runs": runs, "groups": groups, "sample": sample, "digits": points and _DIGITS}

        return answer


def _sample(steps: Sequence[NDArray[np.int64]], points: int | None) -> NDArray[np.int64] | None:
    """If runs must be thinned, steps around which all keep their rows: a mean of their extremes would be wrong."""
    if not points or all(len(own) <= points for own in steps):
        return None
    every: NDArray[np.int64] = np.unique(np.concatenate(steps))
    return np.array(evenly(every.tolist(), points // 4))


def _series(
    steps: NDArray[np.int64],
    values: NDArray[np.float64],
    points: int | None,
    sample: NDArray[np.int64] | None,
) -> dict[str, object]:
    """A `ReportSeries` of `script/types.d.ts`."""
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    extremes = [values[-1], np.fmin.reduce(values), np.fmax.reduce(values), sizes[0] if len(sizes) else 0]
    facts = {"rows": len(steps), "spacing": spacing_of(steps), "stretch": 0.0, "extremes": np.array(extremes)}
    if points and sample is not None and len(steps) > points:
        limit, around = (
            points * 4 // 5,
            [np.searchsorted(steps, sample), np.searchsorted(steps, sample, "right") - 1],
        )
        kept = np.unique(np.concatenate([thin(values, limit, steps), *around]).clip(0, len(steps) - 1))
        facts["stretch"] = 3 * float(steps[-1] - steps[0]) / (limit - 2)
        steps, values = steps[kept], values[kept]
    return facts | {"gaps": np.diff(steps, prepend=0), "y": _rounded(values) if points else values}


def _group_line(line: WholeLine, points: int | None) -> dict[str, Any]:
    if not points:
        return line.part((), len(line.x))
    part = line.part((), points // 6)
    return part | {name: _rounded(part[name]) for name in ("y", "low", "high")}


def _rounded(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """`_BITS` significant bits, and more for values that differ only in their later ones. Whole numbers stay."""
    finite = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        if (finite == np.rint(finite)).all() or not (span := np.ptp(finite)):
            return values
        bits = _BITS + int(np.clip(np.log2(abs(finite).max() / span), 0, 39))
        fractions, exponents = np.frexp(values)
        rounded = np.ldexp(np.rint(np.ldexp(fractions, bits)), exponents - bits)
    return np.where(np.isfinite(rounded), rounded, values)


def _quantiles(estimator: Estimator, most: int) -> NDArray[np.float64]:
    """What a 95% interval of up to so many runs needs from SciPy."""
    if estimator.band != "ci":
        return np.empty(0)
    from scipy import special  # It takes longer to import than most reports take to write.

    if estimator.center == "median":
        return np.array(
            [np.count_nonzero(special.bdtr(np.arange(n), n, 0.5) <= 0.025) for n in range(most + 1)], float
        )
    return np.asarray(special.stdtrit(np.arange(most), 0.975))
