"""`jaxlog report`: the page with its answers inside, so that it needs no server and no network.

Media and incidents each have a budget, and the rows of the keys share what is left of `MAX_BYTES`. Whatever has no room
is named in the page, at the place where it would have been.
"""

import base64
import functools
import json
import math
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from jaxlog_tracking.analysis.curves import x_title
from jaxlog_tracking.errors import JaxLogError, warn
from jaxlog_tracking.views.page import incidents
from jaxlog_tracking.views.page.answers import Answers
from jaxlog_tracking.views.page.catalog import Cataloguer, Options
from jaxlog_tracking.views.page.document import document
from jaxlog_tracking.views.page.packets import pack
from jaxlog_tracking.views.page.report_rows import ReportRows
from jaxlog_tracking.views.page.watch import Watch
from jaxlog_tracking.views.thinning import evenly

MAX_BYTES = 25_000_000
MEDIA_BYTES = 10_000_000
HISTOGRAM_BYTES = 3_000_000
INCIDENT_BYTES = 2_000_000
# A curve keeps about this many points even if the file then grows beyond MAX_BYTES.
LEAST_POINTS = 200
# Of all runs of one key. A browser takes too long to draw more.
_MOST_POINTS = 400_000
_MEDIA_STEPS, _HISTOGRAM_STEPS = 64, 100
_BYTES_PER_POINT = 4.4
# A key that has no heatmap gets this many times the room of one that has. The first few are sure to get it.
_PREFERENCE, _LEADING_KEYS = 10, 8


class Report:
    """The report on the runs of a `Watch` that has been refreshed.

    Attributes:
        thinned: The keys whose rows did not all fit, once `render` has been called.
    """

    def __init__(self, watch: Watch, options: Options) -> None:
        self._watch, self._options, self._answers = watch, options, Answers(watch, options)
        self._runs = {run: watch.rows(run) for run in watch.runs}
        options.check(list(watch.runs.values()))
        x_title(list(self._runs.values()), options.x)
        self._catalog = Cataloguer(options).catalog(list(watch.runs.values()))
        self._embedded: dict[str, str] = {}
        self.thinned: list[str] = []

    def render(self, notices: Sequence[str] = ()) -> bytes:
        written = time.strftime("%Y-%m-%d %H:%M %Z")
        self._put(["catalog"], self._catalog | {"version": "", "written": written, "notices": list(notices)})
        for run in self._runs:
            self._put(["details", run], self._answers.details(run))
        self._put_incidents()
        self._put_histograms()
        self._put_media()
        self._put_keys(MAX_BYTES - len(document(self._options.title, self._embedded)))
        return document(self._options.title, self._embedded)

    def _put(self, question: Sequence[object], answer: object, room: float = math.inf) -> int:
        """Embed the answer if it fits the room. Returns the bytes that it takes, or would take."""
        name = json.dumps(question, ensure_ascii=True, separators=(",", ":"))
        text = base64.b64encode(zlib.compress(pack(answer), 4)).decode()
        if (size := len(text) + 2 * len(name) + 70) <= room:
            self._embedded[name] = text
        return size

    def _put_incidents(self) -> None:
        wanted = []
        for run, stored in self._runs.items():
            diagnosis = _or_error(functools.partial(self._answers.diagnosis, run))
            self._put(["diagnosis", run], diagnosis)
            for at, incident in enumerate(stored.incidents() if "error" not in diagnosis else ()):
                wanted.append(
                    (at != diagnosis["rootCause"], at, run, incident, diagnosis["incidents"][at]["firstKeys"])
                )
        # First a few keys of each incident, and then all keys of as many as fit; both from the root causes on.
        wanted.sort(key=lambda each: each[:3])
        room, sizes = INCIDENT_BYTES, dict[tuple[int, int], int]()
        for is_whole in (False, True):
            for _, at, run, incident, first in wanted:
                answer = incidents.around(
                    self._runs[run], incident, None if is_whole else [*first, *incident.keys[:4]]
                )
                own_room = room + sizes.get((run, at), 0)
                if (size := self._put(["incident", run, at], answer, own_room)) > own_room:
                    break
                room, sizes[run, at] = own_room - size, size

    def _put_histograms(self) -> None:
        wanted = [
            (run, each["key"])
            for each in self._catalog["media"]
            if each["type"] == "histogram"
            for run in each["runs"]
        ]
        room = HISTOGRAM_BYTES
        for done, (run, key) in enumerate(wanted):
            most = min(max(room // (len(wanted) - done) // 200, 10), _HISTOGRAM_STEPS)
            answer = _or_error(functools.partial(self._answers.histograms, run, key, (), most))
            if (room := room - self._put(["histograms", run, key], answer, room)) < 0:
                return

    def _put_media(self) -> None:
        """The latest value of every key and run, and then earlier ones, ever closer together, while there is room."""
        every = {
            (run, each["key"]): self._answers.steps(run, each["key"])["steps"]
            for each in self._catalog["media"]
            if each["type"] != "histogram"
            for run in each["runs"]
        }
        kept, room, growing = {name: set[int]() for name in every}, MEDIA_BYTES, dict(every)
        for power in range(_MEDIA_STEPS.bit_length() + 1):
            for (run, key), steps in list(growing.items()):
                for step in reversed(evenly(steps, 2**power // 2 + 1)):
                    if step in kept[run, key]:
                        continue
                    question, answer = (
                        ["medium", run, key, step],
                        _or_error(functools.partial(self._answers.medium, run, key, step)),
                    )
                    if (size := self._put(question, answer, room)) > room:
                        if not kept[run, key]:
                            self._put(question, _absent(answer, size))
                            kept[run, key].add(step)
                        del growing[run, key]
                        break
                    room -= size
                    kept[run, key].add(step)
        for (run, key), own in kept.items():
            self._put(["steps", run, key], {"steps": sorted(own), "marks": [], "total": len(every[run, key])})

    def _put_keys(self, room: float) -> None:
        """Share the room among the keys. Those with few rows come first, so that others can use what they leave."""
        stacked = {key for stack in self._catalog["stacks"] for key in stack["keys"]}
        shown = dict.fromkeys(self._catalog["keys"])
        axes = [*self._catalog["axes"], *filter(None, [self._options.x])]
        rows = ReportRows(self._runs, [*shown, *axes], self._options, self._answers)
        room -= self._put(["runs"], rows.of_runs())
        counts, runs = rows.counts, len(self._runs)
        weights = {key: 1 if key in stacked else _PREFERENCE for key in counts}
        # Each key is owed its least, and what lies beyond that is shared by weight.
        leading = [key for key in shown if key not in stacked][:_LEADING_KEYS]
        points = dict.fromkeys(counts, LEAST_POINTS) | dict.fromkeys(leading, _PREFERENCE * LEAST_POINTS)
        least = {
            key: min(count, points[key] * runs) * _BYTES_PER_POINT + 500 for key, count in counts.items()
        }
        spare, claims = room - sum(least.values()), sum(weights.values())
        for key in sorted(counts, key=lambda key: counts[key] / weights[key]):
            size, is_thinned = self._put_key(rows, key, least[key] + max(spare, 0) * weights[key] / claims)
            spare, claims = spare + least[key] - size, claims - weights[key]
            self.thinned += [key] * (is_thinned and key in shown)

    def _put_key(self, rows: ReportRows, key: str, room: float) -> tuple[int, bool]:
        """Returns the bytes that the key takes, and whether it is thinned."""
        answer, count, runs = rows.of_key(key), rows.counts[key], len(self._runs)
        if (
            count <= min(room / 2, _MOST_POINTS)
            and (size := self._put(["key", key], answer(None), room)) <= room
        ):
            return size, False
        points = int(min(room / _BYTES_PER_POINT, _MOST_POINTS) / runs)
        while True:
            points, limit = (points, room) if points > LEAST_POINTS else (LEAST_POINTS, math.inf)
            if (size := self._put(["key", key], found := answer(points), limit)) <= limit:
                return size, found["sample"] is not None
            points = int(0.95 * points * room / size)


def _or_error(answer: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A damaged part of one run should not cost the whole report."""
    try:
        return answer()
    except (JaxLogError, OSError, ValueError, KeyError, TypeError) as error:
        warn(f"A part of a run cannot be read, and is left out of the report: {error}")
        return {"error": f"This cannot be read: {error}"}


def _absent(medium: dict[str, Any], size: int) -> dict[str, str]:
    what = f"This {medium.get('type', 'value')} of {size / 1e6:.2g} MB"
    return {"type": "absent", "note": f"{what} has no room in the report. See it with jaxlog serve."}
