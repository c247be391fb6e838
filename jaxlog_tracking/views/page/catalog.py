"""The catalog: all that the page knows before it asks for numbers, such as the runs, their fields and their keys."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.choosing import ALL_BUT_SEEDS, group_outlines
from jaxlog_tracking.analysis.fields import MISSING, differing_fields, find_fields, value_of
from jaxlog_tracking.analysis.forks import parent_text
from jaxlog_tracking.analysis.keys import headline_keys, select_keys
from jaxlog_tracking.analysis.outlines import Outline, keys_of
from jaxlog_tracking.analysis.reading import Reading
from jaxlog_tracking.rows import matches, sort_keys
from jaxlog_tracking.runs.config import field_text
from jaxlog_tracking.runs.summary import STATS
from jaxlog_tracking.views.curves import COLOURS
from jaxlog_tracking.views.heatmaps import layer_stacks
from jaxlog_tracking.views.page.watch import WatchedRun

_COLUMNS = 8
_MOST_AXES = 30
_SILENT_AFTER_MINUTES = 2


@dataclass(frozen=True)
class Options:
    """What the command's flags say of the page. The reader can change the grouping, the reading and the x axis."""

    title: str
    keys: Sequence[str] = ()
    group_by: Sequence[str] = ()
    estimator: Estimator = field(default_factory=Estimator)
    reading: Reading = field(default_factory=Reading)
    x: str | None = None

    @property
    def readings(self) -> dict[str, Reading]:
        return {str(reading): reading for reading in (self.reading, *map(Reading, STATS))}

    def check(self, runs: Sequence[WatchedRun]) -> None:
        """Raise if an option names a key or a field that no run has."""
        outlines = [run.outline for run in runs]
        select_keys([*keys_of(outlines), *(key for run in runs for key in run.media.keys)], self.keys)
        self.reading.check_runs(outlines)
        groups = group_outlines(outlines, self.group_by or None, self.estimator.strata)
        self.estimator.check_groups([[outlines[at].config for at in group.members] for group in groups])


class Cataloguer:
    """Makes catalogs. The parts on fields and keys take long for many runs, and seldom change, so they are kept."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._fields: tuple[object, tuple[list[dict[str, Any]], list[list[int]], list[str]]] = (
            None,
            ([], [], []),
        )
        self._keys: tuple[object, dict[str, Any]] = (None, {})

    def catalog(self, runs: Sequence[WatchedRun]) -> dict[str, Any]:
        options, outlines = self._options, [run.outline for run in runs]
        if (facts := [(each.name, each.status, each.config) for each in outlines]) != self._fields[0]:
            self._fields = facts, _fields(outlines, options)
        if (logged := [each.summary.keys for each in outlines]) != self._keys[0]:
            self._keys = logged, _keys(outlines, options.keys)
        (fields, values, group), keys = self._fields[1], self._keys[1]
        media: dict[tuple[str, str], list[int]] = {}
        for run in runs:
            for key, own in run.media.keys.items():
                if not options.keys or matches(key, options.keys):
                    media.setdefault((key, own.type), []).append(run.id)
        order = {key: at for at, key in enumerate(sort_keys({key for key, _ in media}))}
        return {
            "runs": list(map(_run, runs, values, keys["setOfRun"])),
            "fields": fields,
            "keys": keys["all"],
            "keySets": keys["sets"],
            "stacks": keys["stacks"],
            # A watched model may have hundreds of histograms, which must not crowd out the samples.
            "media": [
                {"key": key, "type": kind, "runs": media[key, kind]}
                for key, kind in sorted(media, key=lambda pair: (pair[1] == "histogram", order[pair[0]]))
            ],
            "axes": _axes(outlines, keys["plain"]),
            "stats": list(options.readings),
            "estimator": {**vars(options.estimator), "text": str(options.estimator)},
            "colours": COLOURS,
            "start": {
                "group": group,
                "x": options.x or "",
                "stat": str(options.reading),
                "columns": keys["columns"],
            },
        }


def silent_minutes(run: WatchedRun) -> int:
    """For how long a run that is said to be running has written nothing, as after a kill. A short pause is 0."""
    if run.outline.status != "running":
        return 0
    minutes = int((time.time_ns() - max((each[0] for each in run.stamp if each), default=0)) / 60e9)
    return minutes if minutes >= _SILENT_AFTER_MINUTES else 0


def _run(run: WatchedRun, values: list[int], key_set: int) -> dict[str, object]:
    outline = run.outline
    return {
        "id": run.id,
        "version": run.version,
        "name": outline.name,
        "status": outline.status,
        "silentMinutes": silent_minutes(run),
        "step": outline.summary.step,
        "incidents": run.incidents,
        "tags": list(outline.tags),
        "parent": parent_text([outline.parent]),
        "folder": outline.path.name,
        "parentFolder": outline.parent and Path(outline.parent.path).name,
        "values": values,
        "keySet": key_set,
    }


def _fields(
    outlines: Sequence[Outline], options: Options
) -> tuple[list[dict[str, Any]], list[list[int]], list[str]]:
    """The fields to group by, for each run the number of its value in each, and those that the flags group by."""
    if not outlines:
        return [], [], []
    configs = [outline.config for outline in outlines]
    start = [name.removeprefix("config/") for name in options.group_by]
    asked = [
        name for name in start if name == "name" or any(value_of(own, name) is not MISSING for own in configs)
    ]
    strata = options.estimator.strata
    settings = group_outlines(outlines, [ALL_BUT_SEEDS], find_fields(strata, configs))[0].values
    fields, values = [], [list[int]() for _ in outlines]
    for index, name in enumerate(dict.fromkeys([*differing_fields(configs), *asked, "status"])):
        groups = group_outlines(outlines, [name])
        for number, group in enumerate(groups):
            for member in group.members:
                values[member].append(number)
        own = [value_of(configs[group.members[0]], name) for group in groups]
        fields.append(
            {
                "index": index,
                "name": name,
                "isConfig": any(value is not MISSING for value in own),
                "isSetting": name in settings,
                "labels": [group.name for group in groups],
                "texts": [None if value is MISSING else field_text(value) for value in own],
            }
        )
    return fields, values, start


def _keys(outlines: Sequence[Outline], patterns: Sequence[str]) -> dict[str, Any]:
    logged = keys_of(outlines)
    # A live run may yet log the key that a pattern waits for.
    usable = [pattern for pattern in patterns if any(matches(key, [pattern]) for key in logged)]
    keys = select_keys(logged, usable) if usable or not patterns else []
    stacks = layer_stacks(keys)
    stacked = {key for stack in stacks.values() for key in stack.values()}
    plain = [key for key in keys if key not in stacked] or keys
    columns = plain[:_COLUMNS] if patterns else headline_keys(losses_first(plain), _COLUMNS)
    places = {key: at for at, key in enumerate(dict.fromkeys([*columns, *keys]))}
    sets: dict[tuple[str, ...], int] = {}
    set_of_run = [sets.setdefault(tuple(outline.summary.keys), len(sets)) for outline in outlines]
    return {
        "all": list(places),
        "sets": [[places[key] for key in own if key in places] for own in sets],
        "setOfRun": set_of_run,
        "plain": [key for key in logged if key not in stacked],
        "columns": columns,
        "stacks": [
            {"title": title, "layers": list(own), "keys": list(own.values())} for title, own in stacks.items()
        ],
    }


def losses_first(keys: Sequence[str]) -> list[str]:
    """Where not all results have room, the loss of every split should."""
    return sorted(keys, key=lambda key: "loss" not in key.lower())


def _axes(outlines: Sequence[Outline], keys: Sequence[str]) -> list[str]:
    """The keys that may serve as an x axis: those that rise in some run, and end at their greatest in all."""
    rising, falling = set[str](), set[str]()
    for outline in outlines:
        last, least, greatest = outline.summary.values[:3]
        own = outline.summary.keys
        rising.update(own[at] for at in (least < greatest).nonzero()[0])
        falling.update(own[at] for at in (last != greatest).nonzero()[0])
    return ["wall_time", *[key for key in keys if key in rising and key not in falling][:_MOST_AXES]]
