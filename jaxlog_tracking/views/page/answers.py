"""The answers to the page's questions. `script/types.d.ts` has the fields of each question and of its answer."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxlog_tracking.analysis.choosing import matching, parse_conditions
from jaxlog_tracking.analysis.curves import x_title
from jaxlog_tracking.analysis.listing import Cell, line_of
from jaxlog_tracking.errors import JaxLogKeyError, JaxLogValueError
from jaxlog_tracking.runs.config import field_text, flatten_config
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.runs.remote import downloaded_from
from jaxlog_tracking.views.page import incidents, media
from jaxlog_tracking.views.page.catalog import Options
from jaxlog_tracking.views.page.lines import WholeLine, whole_line
from jaxlog_tracking.views.page.watch import Recent, Watch

_LINES_BYTES = 256 << 20
_MOST_PIXELS = 8000


class Answers:
    """A method for each question. Runs are named by their ids, so no question can name a file."""

    def __init__(self, watch: Watch, options: Options) -> None:
        self._watch, self._options = watch, options
        self._lines = Recent[tuple[list[int], WholeLine | None, str]](_LINES_BYTES)
        self.questions: dict[str, Callable[..., object]] = {
            method.__name__: method
            for method in (
                *(self.matching, self.cells, self.curves, self.details),
                *(self.diagnosis, self.incident, self.steps, self.medium, self.histograms),
            )
        }

    def matching(self, conditions: Sequence[str]) -> list[int]:
        runs = list(self._watch.runs.values())
        return [runs[at].id for at in matching([run.outline for run in runs], parse_conditions(conditions))]

    def cells(self, groups: Sequence[Sequence[int]], keys: Sequence[str], stat: str) -> list[list[object]]:
        reading = self._options.readings.get(stat, self._options.reading)
        columns: list[list[object]] = [[] for _ in keys]
        for group in groups:
            runs = [self._watch.run(run).outline for run in group]
            if reading.at or reading.tail:
                runs = [
                    replace(own, stored=self._watch.rows(run)) for run, own in zip(group, runs, strict=True)
                ]
            line = line_of("", runs, keys, reading, self._options.estimator)
            for column, key in zip(columns, keys, strict=True):
                column.append((cell := line.cell(key)) and _cell(cell))
        return columns

    def curves(
        self,
        groups: Sequence[Sequence[int]],
        keys: Sequence[str],
        x: str,
        zoom: Sequence[float],
        smooth: float,
        pixels: int,
    ) -> list[dict[str, Any]]:
        if not 0 <= smooth < 1:
            raise JaxLogValueError(f"Smoothing takes a weight from 0 to below 1, and got {smooth:g}.")
        lines: list[list[object]] = [[] for _ in keys]
        titles, notes, stretches = dict[str, None](), dict[str, None](), min(max(pixels, 1), _MOST_PIXELS)
        # Group by group, so that the rows of only one have to be in memory.
        for group in groups:
            try:
                found = [self._line(group, key, x or None, smooth) for key in keys]
            except (JaxLogKeyError, JaxLogValueError) as error:
                found, notes[str(error)] = [(None, "")] * len(keys), None
            for own, (line, title) in zip(lines, found, strict=True):
                own.append(line and line.part(zoom, stretches))
                titles[title] = None
        outlines = [self._watch.run(run).outline for group in groups for run in group]
        if x not in ("", "wall_time") and (lacking := sum(x not in own.summary.keys for own in outlines)):
            notes[f"Runs without this x axis, which are left out: {lacking}."] = None
        facts = {"xTitle": " / ".join(filter(None, titles)) or x or "step", "hasWholeSteps": not x}
        said = list(notes)[-3:] + [f"And {len(notes) - 3} more such notes."] * (len(notes) > 3)
        return [{"lines": own, "notes": said, **facts} for own in lines]

    def _line(
        self, group: Sequence[int], key: str, x: str | None, smooth: float
    ) -> tuple[WholeLine | None, str]:
        """The line and the title of its x axis. They are kept, so that a zoom only has to cut."""
        name, versions = (tuple(group), key, x, smooth), [self._watch.run(run).version for run in group]
        if not (known := self._lines.get(name)) or known[0] != versions:
            runs = list(map(self._watch.rows, group))
            line = whole_line(runs, key, x, smooth, self._options.estimator)
            known = versions, line, x_title(runs, x) if line else ""
            self._lines.put(name, known, line.size if line else 1000)
        return known[1:]

    def details(self, run: int) -> dict[str, list[tuple[str, str]]]:
        outline, manifest = self._watch.run(run).outline, self._watch.rows(run).manifest
        path = without_login(url) if (url := downloaded_from(outline.path)) else str(outline.path)
        facts = {"path": path, "project": manifest.project, "notes": manifest.notes}
        starts = {"Origin": manifest.origin} | {
            f"Resume {at}": own for at, own in enumerate(manifest.resumes, 1)
        }
        parts = {"Run": {name: text for name, text in facts.items() if text}, "Config": outline.config}
        for title, start in starts.items():
            command = {"command": shlex.join(map(str, start["command"]))} if "command" in start else {}
            parts[title] = flatten_config(start | command)
        return {
            title: [(name, field_text(value)) for name, value in own.items()] for title, own in parts.items()
        }

    def diagnosis(self, run: int) -> dict[str, Any]:
        return incidents.diagnosis_of(self._watch.rows(run))

    def incident(self, run: int, index: int) -> dict[str, Any]:
        return incidents.around(stored := self._watch.rows(run), stored.incidents()[index])

    def steps(self, run: int, key: str) -> dict[str, Any]:
        index = self._watch.run(run).media
        steps = sorted(offsets := index.keys[key].offsets)
        return {
            "steps": steps,
            "marks": [[index.rewrites, offsets[step]] for step in steps],
            "total": len(steps),
        }

    def medium(self, run: int, key: str, step: int) -> dict[str, Any]:
        return media.medium(*media.loaded(self._folder(run), self._watch.run(run).media, key, [step]))

    def histograms(self, run: int, key: str, zoom: Sequence[float], most: int = 300) -> dict[str, Any]:
        return media.histograms(self._folder(run), self._watch.run(run).media, key, zoom, most)

    def _folder(self, run: int) -> Path:
        path = self._watch.run(run).outline.path
        return path if path.is_dir() else path.parent


def _cell(cell: Cell) -> dict[str, object]:
    return {
        "values": np.array([cell.center, cell.low, cell.high]),
        "count": cell.count,
        "diverged": cell.diverged,
        "unfinished": cell.unfinished,
        "isSound": cell.is_sound,
    }
