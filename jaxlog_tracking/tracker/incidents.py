"""Searching the single steps for incidents, and saving each with the steps around it.

The worker thread adds every call that it has folded to a `History`. About once a second, the `IncidentFinder` shows
the new steps to the detectors in `health/`. An incident is saved at once, and again when its later steps have come.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxlog_tracking.buffers.fold import FetchedCalls
from jaxlog_tracking.buffers.history import History, ScalarKeys, Series
from jaxlog_tracking.errors import Once, suggest
from jaxlog_tracking.health.detectors.levels import DriftFinder
from jaxlog_tracking.health.detectors.nonfinite import NonFiniteStretch, NonFiniteStretches
from jaxlog_tracking.health.detectors.spikes import Bursts, SpikeFinder, leaves_its_range
from jaxlog_tracking.health.roles import gauges_among, has_moving_target, watched_among
from jaxlog_tracking.rows import matches
from jaxlog_tracking.runs.incidents import STEPS_AFTER, STEPS_BEFORE, Incident, StepValues
from jaxlog_tracking.tracker.alarm import NonFiniteAlarm
from jaxlog_tracking.tracker.options import Options

# The size of each quota: so many incidents in a replica, and so many values in all replicas together.
MOST_INCIDENTS = 50
MOST_VALUES = 2**22

# A search costs about the same for ten steps as for a thousand, and takes Python's lock from training many times.
_SECONDS_BETWEEN_SEARCHES = 1.0
_MOST_STEPS_WAITING = 4096

_Grade: TypeAlias = Literal["drift", "spike", "high", "huge", "nonfinite", "lasting"]
_LEAST_SCORES: dict[_Grade, float] = {"spike": 0, "high": 25, "huge": 250}


@dataclass
class _Unfinished:
    """An incident whose later steps have not all come. `saved` is the form in which it was last handed on."""

    step: int
    replica: int
    cause: (
        NonFiniteStretch | dict[str, float] | str
    )  # or the score of each key that spiked, or the key that drifted
    saved: Incident | None = None

    def grades(self, is_finished: bool) -> list[_Grade]:
        """The quotas that it may draw on, the mildest first."""
        if isinstance(self.cause, str):
            return ["drift"]
        if not isinstance(self.cause, NonFiniteStretch):
            return [grade for grade, least in _LEAST_SCORES.items() if max(self.cause.values()) >= least]
        lasts = is_finished and (self.cause.bad or self.cause.last_bad_step >= self.step + STEPS_AFTER)
        return ["nonfinite", "lasting"] if lasts else ["nonfinite"]


class _Quotas:
    """Bounds what is stored. Each grade has its own quota, so mild incidents never crowd out a grave one."""

    def __init__(self) -> None:
        self._incidents: Counter[tuple[_Grade, int]] = Counter()
        self._values: Counter[_Grade] = Counter()

    def first_free(self, grades: Iterable[_Grade], replica: int) -> _Grade | None:
        for grade in grades:
            if self._incidents[grade, replica] < MOST_INCIDENTS and self._values[grade] < MOST_VALUES:
                return grade
        return None

    def charge(self, grade: _Grade, incident: Incident) -> None:
        self._incidents[grade, incident.replica or 0] += 1
        self._values[grade] += (STEPS_BEFORE + 1 + STEPS_AFTER) * len(incident._around.keys)


class _Schedule:
    """Says which steps to search, and when. In a healthy run, steps gather for a second first.

    Attributes:
        searched: The last step that has been searched.
    """

    def __init__(self) -> None:
        self.searched = self._ended = self._begun = 0
        self._due = 0.0  # by `time.monotonic`

    def note_begun(self, step: int, is_urgent: bool) -> None:
        self._begun = max(self._begun, step)
        self.note_ended(self._begun - 1)
        if is_urgent:
            self._due = 0.0

    def note_ended(self, step: int) -> None:
        self._ended = max(self._ended, step)

    @property
    def steps_waiting(self) -> int:
        return min(self._begun, self._ended) - self.searched

    def seconds_left(self) -> float | None:
        """Until the next search, or `None` if no step waits for one."""
        return max(0, self._due - time.monotonic()) if self.steps_waiting > 0 else None

    def take(self, earliest: float, closing: bool) -> range:
        """The steps to search now, from the `earliest` that is known. At the close, a step in progress is one."""
        last = self._begun if closing else min(self._begun, self._ended)
        steps = range(int(min(max(self.searched + 1, earliest), last + 1)), last + 1)
        self.searched = max(self.searched, last)
        if steps:
            self._due = time.monotonic() + _SECONDS_BETWEEN_SEARCHES
        return steps


class IncidentFinder:
    """Finds a tracker's incidents. All its methods are for the worker thread.

    Attributes:
        found: The incidents that are kept, by step. It is replaced whole, so other threads can read it without a lock.
        earliest_needed_step: No incident that is yet to be saved will hold an earlier step. Other threads read it, so
            it only moves once a search has noted all that it found.
    """

    def __init__(
        self,
        options: Options,
        alarm: NonFiniteAlarm,
        save: Callable[[Incident], None],
        once: Once,
        context_in: Callable[[range], dict[int, Any]] = lambda steps: {},
    ) -> None:
        self._context_in = context_in
        self.found: list[Incident] = []
        self.earliest_needed_step = 0
        self._replicas, self._alarm, self._save, self._once = options.replicas, alarm, save, once
        self._history, self._schedule, self._quotas = History(options.replicas), _Schedule(), _Quotas()
        self._globs = options.spikes
        self._keys_seen: set[str] = set()
        self._watched, self._all = ScalarKeys(self._pick_watched), ScalarKeys(lambda keys: keys)
        self._spike_finders: dict[str, SpikeFinder] = defaultdict(lambda: SpikeFinder(options.replicas.size))
        self._drift_finders: dict[str, DriftFinder] = defaultdict(lambda: DriftFinder(options.replicas.size))
        self._must_fall: Collection[str] = ()
        self._bursts: dict[int, Bursts] = defaultdict(Bursts)
        self._stretches: dict[int, NonFiniteStretches] = defaultdict(NonFiniteStretches)
        self._unfinished: list[_Unfinished] = []

    def start_with(self, incidents: Iterable[Incident]) -> None:
        """Take those of a resumed run. They are charged to the mildest quotas, so that grave ones can still be kept."""
        for incident in incidents:
            self._quotas.charge(incident.kind, incident)
            self._note(incident)

    def add(self, fetched: Sequence[FetchedCalls]) -> None:
        """Take the calls of training steps."""
        self._history.add(fetched)
        for calls in fetched:
            self._schedule.note_begun(calls.steps[-1], is_urgent=calls.has_nonfinite)
        if self._schedule.steps_waiting > _MOST_STEPS_WAITING or self._history.is_large:
            self.search()

    def end_steps(self, last: int) -> None:
        """No more calls will come for the steps up to this one."""
        self._schedule.note_ended(last)

    def search_if_due(self) -> float | None:
        """Returns the seconds until the next search is due, or `None` if no step waits for one."""
        if self._schedule.seconds_left() == 0:
            self.search()
        return self._schedule.seconds_left()

    def search(self, *, save_all: bool = False, closing: bool = False) -> None:
        """Go through the steps that have ended. With `save_all`, unfinished incidents are saved as they stand."""
        try:
            if steps := self._schedule.take(self._history.first_step, closing):
                self._find_nonfinite(steps)
                self._find_rises(steps)
            for replica, stretches in self._stretches.items():
                for each in stretches.lasting_relapses(closing):
                    self._alarm.see_relapse(each.keys[0], replica, each.step, each.last_bad_step)
            if self._unfinished:
                self._save_unfinished(save_all, closing)
        except Exception as error:
            self._once(f"Some steps could not be searched for incidents ({error!r}). No row is affected.")
        earliest = min([self._schedule.searched + 1, *(each.step for each in self._unfinished)])
        self.earliest_needed_step = earliest - STEPS_BEFORE
        self._history.forget_before(self.earliest_needed_step)
        if closing:
            self._tell_of_idle_globs()

    def _pick_watched(self, keys: Sequence[str]) -> list[str]:
        self._keys_seen.update(keys)
        losses = [key for key, gauge in gauges_among(self._keys_seen).items() if gauge == "loss"]
        # Of several losses, one may be traded against another, so only the plainest has to fall.
        self._must_fall = () if has_moving_target(self._keys_seen) else sorted(sorted(losses), key=len)[:1]
        return (
            watched_among(keys) if self._globs is None else [key for key in keys if matches(key, self._globs)]
        )

    def _tell_of_idle_globs(self) -> None:
        """Only the close tells that a glob matches nothing, since a key may first come in any step."""
        for glob in self._globs or ():
            if self._keys_seen and not any(matches(key, [glob]) for key in self._keys_seen):
                self._once(
                    f"spikes names {glob!r}, which matched no key that the steps logged, so nothing was watched "
                    f"for it.{suggest(glob, self._keys_seen)}"
                )

    def _find_nonfinite(self, steps: range) -> None:
        troubled = {replica for replica, stretches in self._stretches.items() if stretches.open}
        if not troubled and not self._history.has_nonfinite(steps):
            return
        keys, is_bad, is_finite = self._history.soundness(steps)
        for replica in sorted(troubled.union(np.flatnonzero(is_bad.any((0, 2))).tolist())):

            def in_order(step: int, replica: int = replica) -> list[str]:
                moments = self._history.totals(step).first_nonfinite
                return [key for key, own in sorted(moments, key=moments.__getitem__) if own == replica]

            began = self._stretches[replica].follow(
                steps, keys, is_bad[:, replica], is_finite[:, replica], in_order
            )
            self._unfinished += [_Unfinished(stretch.step, replica, stretch) for stretch in began]

    def _find_rises(self, steps: range) -> None:
        spiked: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
        for key, (values, present) in self._history.series(steps, self._watched).items():
            curves = np.where(present & np.isfinite(values), values, np.nan)
            for index, replica, score in self._spike_finders[key].spikes_in(curves):
                spiked[steps[index], replica][key] = score
            if key in self._must_fall:
                drifts = self._drift_finders[key].drifts_in(curves)
                self._unfinished += [_Unfinished(steps[index], replica, key) for index, replica in drifts]
        for (step, replica), keys in sorted(spiked.items()):
            if self._bursts[replica].begins_one(step, max(keys.values())):
                self._unfinished.append(_Unfinished(step, replica, keys))

    def _save_unfinished(self, save_all: bool, closing: bool) -> None:
        waiting, self._unfinished = sorted(self._unfinished, key=lambda each: each.step), []
        series: dict[range, dict[str, Series]] = {}  # Replicas often break in the same step.
        for each in waiting:
            steps = range(
                max(1, each.step - STEPS_BEFORE), min(each.step + STEPS_AFTER, self._schedule.searched) + 1
            )
            is_finished = closing or steps[-1] == each.step + STEPS_AFTER
            grade = None if each.saved else self._quotas.first_free(each.grades(is_finished), each.replica)
            has_grown = each.saved is not None and each.saved._around.steps[-1] < steps[-1]
            if grade or (has_grown and (is_finished or save_all)):
                if steps not in series:
                    series = {steps: self._history.series(steps, self._all)}
                each.saved = replace(
                    self._incident(each, steps, series[steps]), context=self._context_in(steps)
                )
                if grade:
                    self._quotas.charge(grade, each.saved)
                self._note(each.saved)
                self._save(each.saved)
            if not is_finished:
                self._unfinished.append(each)

    def _note(self, incident: Incident) -> None:
        others = [each for each in self.found if each != incident]
        self.found = sorted([*others, incident], key=lambda each: (each.step, each.replica or 0, each.kind))

    def _incident(self, found: _Unfinished, steps: range, series: Mapping[str, Series]) -> Incident:
        ranks = {
            key: rank for rank, key in enumerate(self._history.order_in(range(found.step, found.step + 1)))
        }
        # The keys from a reducer's dict take the place of the key that they were logged under.
        keys = sorted(series, key=lambda key: ranks.get(key, ranks.get(key.rpartition("/")[0], len(ranks))))
        values = np.array([series[key].values[:, found.replica] for key in keys]).reshape(-1, len(steps)).T
        present = (
            np.array([series[key].present[:, found.replica] for key in keys], bool).reshape(-1, len(steps)).T
        )
        around = StepValues(np.array(steps, np.int64), tuple(keys), values, present)
        if found.saved is not None:
            return replace(found.saved, _around=around)
        replica = None if not self._replicas else found.replica
        if isinstance(found.cause, NonFiniteStretch):
            return Incident("nonfinite", found.step, replica, found.cause.keys[0], found.cause.keys, around)
        if isinstance(found.cause, str):
            return Incident("drift", found.step, replica, found.cause, (found.cause,), around)
        so_far = around.up_to(found.step)
        unusual = tuple(
            key
            for key, curve, logged in zip(keys, so_far.values.T, so_far.present.T, strict=True)
            if key in found.cause or (logged[-1] and leaves_its_range(curve[logged]))
        )
        return Incident("spike", found.step, replica, min(found.cause, key=keys.index), unusual, around)
