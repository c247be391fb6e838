"""The runs below some paths, kept up to date, with the rows of only so many of them in memory."""

import contextlib
import itertools
import math
import os
import warnings
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

from jaxlog_tracking.analysis.choosing import matching, parse_conditions
from jaxlog_tracking.analysis.outlines import Outline, outline_of
from jaxlog_tracking.errors import JaxLogKeyError, JaxLogWarning, warn
from jaxlog_tracking.runs.following import GrowingRun, MediaIndex, stamp_of
from jaxlog_tracking.runs.reader import StoredRun, check_step_names
from jaxlog_tracking.runs.search import read_all, run_names

_MOST_NOTICES = 100

T = TypeVar("T")


@contextlib.contextmanager
def noting(notices: dict[str, None]) -> Iterator[None]:
    """Keep warnings for the page, where the reader is."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JaxLogWarning)
        yield
    for each in caught:
        if each.category is JaxLogWarning and len(notices) < _MOST_NOTICES:
            notices[str(each.message)] = None


class Recent(Generic[T]):
    """The values that were used last, up to a total of `room` bytes. The very last one always stays."""

    def __init__(self, room: float) -> None:
        self._room, self._entries = room, OrderedDict[Hashable, tuple[T, int]]()

    def get(self, name: Hashable) -> T | None:
        if name not in self._entries:
            return None
        self._entries.move_to_end(name)
        return self._entries[name][0]

    def put(self, name: Hashable, value: T, size: int) -> None:
        _, before = self._entries.pop(name, (None, 0))
        self._entries[name], self._room = (value, size), self._room + before - size
        while self._room < 0 and len(self._entries) > 1:
            self._room += self._entries.popitem(last=False)[1][1]


@dataclass
class WatchedRun:
    """What is always at hand of a run.

    Attributes:
        id: Its number, in the order in which the runs were found.
        version: A number that rises when it changes, beyond that of any other run.
        stamp: As `stamp_of` gave it before the run was last read.
        own_name: The name in its manifest. That in `outline` is told apart from those of the other runs.
        incidents: How many it has.
    """

    id: int
    version: int
    stamp: list[tuple[int, int] | None]
    own_name: str
    outline: Outline
    incidents: int
    media: MediaIndex = field(repr=False)


class Watch:
    """The runs below `paths` that meet the conditions `where`. About `room` bytes of their rows stay in memory.

    Attributes:
        runs: By their ids, as the last `refresh` found them.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        step_names: Sequence[str] = (),
        where: Sequence[str] = (),
        room: float = math.inf,
    ) -> None:
        self.paths, self._step_names, self._wanted = paths, step_names, parse_conditions(where)
        self.runs: dict[int, WatchedRun] = {}
        self._known: dict[Path, WatchedRun] = {}
        self._rows = Recent[tuple[GrowingRun, StoredRun]](room)
        self._ids, self._versions = itertools.count(), itertools.count(1)

    def refresh(self) -> None:
        """Look for new runs, and read what has changed. If no run can be read, that is an error and there are none."""
        self.runs = {}
        found = read_all(self.paths, self._update)
        runs = [run for each in found for run in each.replicas]
        check_step_names([run.outline.path for run in runs], self._step_names)
        for run, name in zip(
            runs, run_names(found, lambda run: (run.own_name, run.outline.path)), strict=True
        ):
            if name != run.outline.name:
                run.outline, run.version = replace(run.outline, name=name), next(self._versions)
        self.runs = {runs[at].id: runs[at] for at in matching([run.outline for run in runs], self._wanted)}

    def run(self, number: int) -> WatchedRun:
        if number not in self.runs:
            raise JaxLogKeyError("This run is not there.")
        return self.runs[number]

    def rows(self, number: int) -> StoredRun:
        """The whole run, under the name that the page shows."""
        outline = self.run(number).outline
        growing, stored = self._rows.get(outline.path) or self._read(outline.path)
        if stored.manifest.name != outline.name:
            stored = replace(stored, manifest=replace(stored.manifest, name=outline.name))
            self._keep(outline.path, growing, stored)
        return stored

    def _update(self, path: Path) -> WatchedRun:
        stamp, before = stamp_of(path), self._known.get(path)
        if before and before.stamp == stamp:
            return before
        _, stored = self._read(path)
        media, incidents = before.media if before else MediaIndex(), 0
        try:
            # The last file of a run folder's stamp is that of its incidents.
            is_same = before and before.stamp[-1] == stamp[-1]
            incidents = before.incidents if before and is_same else len(stored.incidents())
            if stored.folder:
                media.update(stored.folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            warn(f"A part of {path} cannot be read, and is left out: {error}")
        outline = replace(outline_of(stored), stored=None, step_names=self._step_names)
        number = before.id if before else next(self._ids)
        run = WatchedRun(number, next(self._versions), stamp, outline.name, outline, incidents, media)
        self._known[path] = run
        return run

    def _read(self, path: Path) -> tuple[GrowingRun, StoredRun]:
        growing, _ = self._rows.get(path) or (GrowingRun(path, self._step_names), None)
        self._keep(path, growing, stored := growing.read())
        return growing, stored

    def _keep(self, path: Path, growing: GrowingRun, stored: StoredRun) -> None:
        columns = stored.columns
        size = (
            columns.steps.nbytes
            + columns.values.nbytes
            + columns.present.nbytes
            + 100 * len(columns.positions)
        )
        self._rows.put(path, (growing, stored), size)
