"""Finding the steps in which a run broke, and telling the user of NaN and infinity. It is the worker's job."""

import math
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jaxlog_tracking.buffers.fold import FetchedCalls, Moment
from jaxlog_tracking.buffers.history import FINITE, NONFINITE, History, ScalarKeys, Series
from jaxlog_tracking.errors import NonFiniteError
from jaxlog_tracking.order import Stage, stage_of
from jaxlog_tracking.rows import matches
from jaxlog_tracking.runs.incidents import STEPS_AFTER, STEPS_BEFORE, Incident, StepValues
from jaxlog_tracking.tracker.options import Options
from jaxlog_tracking.tracker.spikes import SpikeFinder, leaves_its_range

_NAMES_SHOWN = 5

# Each of these has room for this many incidents in a replica, and for this many values in all replicas together:
# spikes, those that are high or huge, non-finite values, and those of them that last. The lesser ones of a noisy
# run then never crowd out the one that breaks it.
MOST_INCIDENTS = 50
MOST_VALUES = 2**22

# A look costs about the same for ten steps as for a thousand, and takes Python's lock from training many times.
SECONDS_BETWEEN_LOOKS = 1.0

# When each key went bad, by key and replica.
FirstMoments: TypeAlias = Mapping[tuple[str, int], Moment]
_Room: TypeAlias = Literal["spike", "high", "huge", "nonfinite", "lasting"]
_LEAST_SCORES: dict[_Room, float] = {"spike": 0, "high": 25, "huge": 250}


class NonFiniteAlarm:
    """Warns once per key and replica, or keeps an error for the training thread to raise at a fixed point."""

    def __init__(self, options: Options, notify: Callable[[str], None]) -> None:
        self.raises = options.on_nonfinite == "raise"
        self._options, self._notify = options, notify
        self._warned: set[tuple[str, int]] = set()
        self._relapses: dict[tuple[str, int], str] = {}  # that wait for their key's first warning
        self._found: deque[tuple[int, NonFiniteError]] = deque()
        self._answered = 0  # rows up to this number were under way when the last error was raised
        self._lock = threading.Lock()

    def see(self, row_number: int, moments: FirstMoments, only_warn: Collection[str] = ()) -> None:
        """Note the non-finite keys of a row that has been handed to the run folder."""
        if self._options.on_nonfinite == "ignore" or not moments:
            return
        fatal = {where: at for where, at in moments.items() if self.raises and where[0] not in only_warn}
        if fatal:
            self._found.append((row_number, self._error(fatal)))
        if new := {
            where: at for where, at in moments.items() if not (where in fatal or where in self._warned)
        }:
            self._warned.update(new)
            self._notify(str(self._error(new)))
            self._tell_of_relapses()

    def see_relapse(self, key: str, replica: int, step: int, last_step: int) -> None:
        """A key that had been bad before and recovered has gone bad for longer."""
        if self._options.on_nonfinite == "warn":
            whose = "" if not self._options.replicas else f" of replica {replica}"
            self._relapses[key, replica] = (
                f"NaN or infinity came back at step {step}, first in {key!r}{whose}, and this time it has "
                f"stayed, at least until step {last_step}."
            )
            self._tell_of_relapses()

    def _tell_of_relapses(self) -> None:
        for where in [where for where in self._relapses if where in self._warned]:
            self._notify(self._relapses.pop(where))

    @property
    def has_error(self) -> bool:
        """Whether an error waits to be raised."""
        with self._lock:
            return bool(self._found) and self._found[-1][0] > self._answered

    def take(self, up_to_row: int, rows_so_far: int) -> NonFiniteError | None:
        """The first error in the rows up to that number. Later rows that are under way raise nothing more."""
        with self._lock:
            while self._found and self._found[0][0] <= up_to_row:
                row_number, error = self._found.popleft()
                if row_number > self._answered:
                    self._answered = rows_so_far
                    return error
        return None

    def _error(self, moments: FirstMoments) -> NonFiniteError:
        step = min(moments.values()).step
        first = sorted((where for where, at in moments.items() if at.step == step), key=moments.__getitem__)
        keys, replicas = (
            list(dict.fromkeys(key for key, _ in first)),
            sorted({replica for _, replica in first}),
        )
        message = f"The first NaN or infinity came at step {step}, in {_listed(keys, 'keys')}"
        has_replicas = bool(self._options.replicas)
        if has_replicas:
            message += f" of {_replicas(replicas)}"
        if later := len({key for key, _ in moments}) - len(keys):
            message += f"; {later} other {'key' if later == 1 else 'keys'} followed"
        if has_replicas and (others := sorted({replica for _, replica in moments}.difference(replicas))):
            message += f"; later it came in {_replicas(others)}"
        if stage_of(keys[0]) is Stage.GRADIENTS_OF_OUTPUTS:
            message += ". The first is a gradient that arrived at a module, so look at the module that comes after it"
        return NonFiniteError(message + ".", keys[0], step)


def _listed(names: Sequence[object], what: str) -> str:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more {what}"


def _replicas(numbers: Sequence[int]) -> str:
    return f"{'replica' if len(numbers) == 1 else 'replicas'} {_listed(numbers, 'replicas')}"


@dataclass(eq=False)
class _Outbreak:
    """Keys of one replica that went bad in one step or in its wake. It ends once all are finite again.

    Attributes:
        keys: Those that began it.
        joined: The step at which each of the others went bad.
        unharmed: Keys that were still finite well after it began. If they go bad, that has another cause.
    """

    step: int
    keys: tuple[str, ...]
    is_relapse: bool
    last_bad_step: int
    bad: set[str] = field(default_factory=set)
    joined: dict[str, int] = field(default_factory=dict)
    unharmed: set[str] = field(default_factory=set)


class _Outbreaks:
    """Groups one replica's non-finite values into outbreaks."""

    def __init__(self) -> None:
        self.open: list[_Outbreak] = []
        self.longest_ended = 0
        self._recovered: set[str] = set()

    def follow(
        self, steps: range, keys: Sequence[str], states: np.ndarray, in_order: Callable[[int], Iterable[str]]
    ) -> list[_Outbreak]:
        """Take the states of the next steps, with the axes (step, key). Returns the outbreaks that began."""
        names, began = np.array(keys, object), list[_Outbreak]()

        def begin(step: int, bad: set[str]) -> _Outbreak:
            ordered = tuple(key for key in in_order(step) if key in bad) or tuple(sorted(bad))
            began.append(_Outbreak(step, ordered, ordered[0] in self._recovered, step, bad))
            self.open.append(began[-1])
            return began[-1]

        # Only a step in which some key's state changes can begin or end an outbreak.
        starts = [0, *(1 + np.flatnonzero((states[1:] != states[:-1]).any(1))).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(steps)], strict=True):
            bad, finite = (set(names[states[start] == state]) for state in (NONFINITE, FINITE))
            new = bad.difference(*(outbreak.bad for outbreak in self.open))
            if self.open:
                latest = self.open[-1]
                latest.bad |= new - latest.unharmed
                latest.joined |= dict.fromkeys(new - latest.unharmed, steps[start])
                new &= latest.unharmed
            if new:
                begin(steps[start], new)
            for outbreak in list(self.open):
                # A key that is NaN now and then, such as a mean of nothing, is not the cause of what outlasts it.
                if outbreak.is_relapse and finite.issuperset(outbreak.keys):
                    others = {
                        key: step for key, step in outbreak.joined.items() if key in outbreak.bad - finite
                    }
                    if others:
                        outbreak.bad -= others.keys()
                        first = min(others.values())
                        begin(first, {key for key, step in others.items() if step == first}).bad.update(
                            others
                        )
            for outbreak in list(self.open):
                self._update(outbreak, steps[stop - 1], bad, finite)
        return began

    def _update(self, outbreak: _Outbreak, step: int, bad: set[str], finite: set[str]) -> None:
        self._recovered |= outbreak.bad & finite
        outbreak.bad -= finite
        if outbreak.bad & bad:
            outbreak.last_bad_step = step
        if step >= outbreak.step + STEPS_AFTER:
            outbreak.unharmed |= finite
        if not outbreak.bad:
            self.open.remove(outbreak)
            self.longest_ended = max(self.longest_ended, outbreak.last_bad_step - outbreak.step)


class _Burst(NamedTuple):
    """Spikes close together: the steps of the first and the latest, and the highest score."""

    first: float
    latest: float
    score: float


@dataclass
class _Unfinished:
    """An incident whose later steps have not all come. `saved` is the form in which it was last handed on."""

    step: int
    replica: int
    cause: _Outbreak | dict[str, float]  # or the score of each key that spiked
    saved: Incident | None = None


class IncidentFinder:
    """Looks through the steps that the worker has folded, whenever that has nothing else to do.

    Attributes:
        found: The incidents that are kept, by step.
    """

    def __init__(self, options: Options, alarm: NonFiniteAlarm, save: Callable[[Incident], None]) -> None:
        self.found: list[Incident] = []
        self._replicas, self._alarm, self._save = options.replicas, alarm, save
        self._history = History(options.replicas)
        self._watched = ScalarKeys(lambda key: matches(key, options.spikes))
        self._all = ScalarKeys(lambda key: True)
        self._spike_finders: dict[str, SpikeFinder] = defaultdict(lambda: SpikeFinder(options.replicas.size))
        self._last_spikes: dict[int, _Burst] = defaultdict(lambda: _Burst(-math.inf, -math.inf, 0))
        self._outbreaks: dict[int, _Outbreaks] = defaultdict(_Outbreaks)
        self._unfinished: list[_Unfinished] = []
        self._counts: Counter[tuple[_Room, int]] = Counter()
        self._values: Counter[_Room] = Counter()
        # The last step that was looked at, has ended, or has begun.
        self._seen = self._ended = self._begun = 0
        self._next_look = 0.0  # by `time.monotonic`

    def start_with(self, incidents: Iterable[Incident]) -> None:
        """Those of a resumed run. They leave the room for high and lasting ones free."""
        for incident in incidents:
            self._take_room(incident.kind, incident)
            self._note(incident)

    def add(self, fetched: Sequence[FetchedCalls]) -> None:
        self._history.add(fetched)
        self._begun = max([self._begun, *(calls.steps[-1] for calls in fetched)])
        self.end_steps(self._begun - 1)
        if any(calls.has_nonfinite for calls in fetched):
            self._next_look = 0.0

    def end_steps(self, last: int) -> None:
        """No more calls will come for the steps up to this one."""
        self._ended = max(self._ended, last)

    @property
    def is_behind(self) -> bool:
        return self._ended - self._seen > 4096 or self._history.is_large

    @property
    def is_due(self) -> bool:
        """Whether it is time for a look. In a healthy run, steps gather first."""
        return time.monotonic() >= self._next_look

    def look(self, *, save_all: bool = False, closing: bool = False) -> None:
        """Go through the steps that have ended. With `save_all`, unfinished incidents are saved as they stand."""
        last = min(self._begun, self._begun if closing else self._ended)
        first = int(min(max(self._seen + 1, self._history.first_step), last + 1))
        steps, self._seen = range(first, last + 1), max(self._seen, last)
        try:
            if steps:
                self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
                self._find_outbreaks(steps)
                self._find_spikes(steps)
            if self._outbreaks:
                self._report_relapses(closing)
            if self._unfinished:
                self._save_unfinished(save_all, closing)
        finally:
            earliest = min([self._seen + 1, *(each.step for each in self._unfinished)])
            self._history.forget_before(earliest - STEPS_BEFORE)

    def _find_outbreaks(self, steps: range) -> None:
        troubled = {replica for replica, outbreaks in self._outbreaks.items() if outbreaks.open}
        if not troubled and not self._history.has_nonfinite(steps):
            return
        keys, states = self._history.soundness(steps)
        for replica in sorted(troubled.union(np.flatnonzero((states == NONFINITE).any((0, 2))).tolist())):

            def in_order(step: int, replica: int = replica) -> list[str]:
                moments = self._history.totals(step).first_nonfinite
                return [key for key, own in sorted(moments, key=moments.__getitem__) if own == replica]

            began = self._outbreaks[replica].follow(steps, keys, states[:, replica], in_order)
            self._unfinished += [_Unfinished(outbreak.step, replica, outbreak) for outbreak in began]

    def _find_spikes(self, steps: range) -> None:
        spiked: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
        for key, (values, present) in self._history.series(steps, self._watched).items():
            curves = np.where(present & np.isfinite(values), values, np.nan)
            for index, replica, score in self._spike_finders[key].spikes_in(curves):
                spiked[steps[index], replica][key] = score
        for (step, replica), keys in sorted(spiked.items()):
            # Spikes that follow closely are one incident, but for one that its series lacks and that dwarfs the rest.
            burst, score = self._last_spikes[replica], max(keys.values())
            is_new = step - burst.latest > STEPS_AFTER or (
                step - burst.first > STEPS_AFTER and score > 4 * burst.score
            )
            if is_new:
                self._unfinished.append(_Unfinished(step, replica, keys))
            self._last_spikes[replica] = (
                _Burst(step, step, score) if is_new else _Burst(burst.first, step, max(score, burst.score))
            )

    def _report_relapses(self, closing: bool) -> None:
        """To count, a relapse has to last twice as long as any that ended, so there are only ever a few warnings."""
        for replica, outbreaks in self._outbreaks.items():
            enough = 1 + outbreaks.longest_ended if closing else max(STEPS_AFTER, 2 * outbreaks.longest_ended)
            for each in outbreaks.open:
                if each.is_relapse and each.last_bad_step - each.step >= enough:
                    each.is_relapse = False
                    self._alarm.see_relapse(each.keys[0], replica, each.step, each.last_bad_step)

    def _save_unfinished(self, save_all: bool, closing: bool) -> None:
        waiting, self._unfinished = sorted(self._unfinished, key=lambda each: each.step), []
        series: dict[range, dict[str, Series]] = {}  # Replicas often break in the same step.
        for each in waiting:
            steps = range(max(1, each.step - STEPS_BEFORE), min(each.step + STEPS_AFTER, self._seen) + 1)
            is_finished = closing or steps[-1] == each.step + STEPS_AFTER
            room = None if each.saved else self._room_for(each, is_finished)
            has_grown = each.saved is not None and each.saved._around.steps[-1] < steps[-1]
            if room or (has_grown and (is_finished or save_all)):
                if steps not in series:
                    series = {steps: self._history.series(steps, self._all)}
                each.saved = self._incident(each, steps, series[steps])
                if room:
                    self._take_room(room, each.saved)
                self._note(each.saved)
                self._save(each.saved)
            if not is_finished:
                self._unfinished.append(each)

    def _room_for(self, new: _Unfinished, is_finished: bool) -> _Room | None:
        rooms: list[_Room]
        if isinstance(new.cause, _Outbreak):
            lasts = is_finished and (new.cause.bad or new.cause.last_bad_step >= new.step + STEPS_AFTER)
            rooms = ["nonfinite", "lasting"] if lasts else ["nonfinite"]
        else:
            rooms = [room for room, least in _LEAST_SCORES.items() if max(new.cause.values()) >= least]
        return next(
            (
                r
                for r in rooms
                if self._counts[r, new.replica] < MOST_INCIDENTS and self._values[r] < MOST_VALUES
            ),
            None,
        )

    def _take_room(self, room: _Room, incident: Incident) -> None:
        self._counts[room, incident.replica or 0] += 1
        self._values[room] += (STEPS_BEFORE + 1 + STEPS_AFTER) * len(incident._around.keys)

    def _note(self, incident: Incident) -> None:
        # A new list each time, so that the training thread can read it without a lock.
        others = [each for each in self.found if each != incident]
        self.found = sorted([*others, incident], key=lambda each: (each.step, each.replica or 0, each.kind))

    def _incident(self, found: _Unfinished, steps: range, series: Mapping[str, Series]) -> Incident:
        ranks = {
            key: rank for rank, key in enumerate(self._history.order_in(range(found.step, found.step + 1)))
        }
        # A reducer that gives several keys has their common start in the order.
        keys = sorted(series, key=lambda key: ranks.get(key, ranks.get(key.rpartition("/")[0], len(ranks))))
        values = np.array([series[key].values[:, found.replica] for key in keys]).reshape(-1, len(steps)).T
        present = (
            np.array([series[key].present[:, found.replica] for key in keys], bool).reshape(-1, len(steps)).T
        )
        around = StepValues(np.array(steps, np.int64), tuple(keys), values, present)
        if found.saved is not None:
            return replace(found.saved, _around=around)
        replica = None if not self._replicas else found.replica
        if isinstance(found.cause, _Outbreak):
            return Incident("nonfinite", found.step, replica, found.cause.keys[0], found.cause.keys, around)
        so_far = around.up_to(found.step)
        unusual = tuple(
            key
            for key, curve, logged in zip(keys, so_far.values.T, so_far.present.T, strict=True)
            if key in found.cause or (logged[-1] and leaves_its_range(curve[logged]))
        )
        return Incident("spike", found.step, replica, min(found.cause, key=keys.index), unusual, around)
