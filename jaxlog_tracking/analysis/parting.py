"""Where two runs part, what differs in how they were started, and how the gap between them grows.

These explain a difference that `compare` has found. None of them decides whether the runs match.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.analysis.fields import MISSING, differing_fields, fields_of
from jaxlog_tracking.analysis.keys import headline_keys, series_or_empty
from jaxlog_tracking.order import likely_place
from jaxlog_tracking.runs.reader import StoredRun

# Relative gaps. A long float32 sum in another order stays below the first, and bfloat16 rounds by less than the second.
_ROUNDING, _JUMP = 1e-5, 2e-2
_ROWS_FOR_GROWTH = 4


class Shared(NamedTuple):
    """One key at the steps at which both runs have it."""

    steps: NDArray[np.int64]
    actual: NDArray[np.float64]
    expected: NDArray[np.float64]

    def unequal(self) -> NDArray[np.bool_]:
        return np.asarray((self.actual != self.expected) & ~(np.isnan(self.actual) & np.isnan(self.expected)))

    def gaps(self) -> NDArray[np.float64]:
        """Relative to the key's size around each step, so that one that passes through 0 shows no leap there."""
        sizes = np.pad(np.fmax(abs(self.actual), abs(self.expected)), 2)
        sizes[~np.isfinite(sizes)] = 0
        with np.errstate(all="ignore"):
            gaps = abs(self.actual - self.expected) / np.lib.stride_tricks.sliding_window_view(sizes, 5).max(
                axis=1
            )
        return np.where(self.unequal(), np.where(np.isnan(gaps), np.inf, gaps), 0)


def shared_values(actual: StoredRun, expected: StoredRun, key: str) -> Shared:
    (steps, values), (wanted_steps, wanted) = series_or_empty(actual, key), series_or_empty(expected, key)
    shared, here, there = np.intersect1d(steps, wanted_steps, assume_unique=True, return_indices=True)
    return Shared(shared, values[here], wanted[there])


class KeyOrder:
    """The order in which the program computes its keys: as a run stored it, or else as their names suggest."""

    def __init__(self, actual: StoredRun, expected: StoredRun) -> None:
        stored = max(actual.manifest.order, expected.manifest.order, key=len)
        self._places = {key: place for place, key in enumerate(stored)}

    def place(self, key: str) -> tuple[int, tuple[object, ...]]:
        return self._places.get(key, len(self._places)), likely_place(key)

    def is_guess(self, keys: Sequence[str]) -> bool:
        """Whether it takes a guess to say which of these keys comes first."""
        return len(keys) > 1 and not all(key in self._places for key in keys)


@dataclass(frozen=True)
class Parting:
    """The first step at which the runs differ, and the first key that does so there.

    Attributes:
        window: The first and the last count of steps in that row, if it stands for several.
        is_guess: Whether other keys differ at that step too, and only their names say that this one comes first.
        windows_differ: Whether the two rows stand for different steps, as with another `every`.
    """

    step: int
    key: str
    window: tuple[int, int] | None
    is_guess: bool
    windows_differ: bool


def first_parting(actual: StoredRun, expected: StoredRun, steps: Mapping[str, int]) -> Parting:
    """`steps` has the first step at which each key differs."""
    step, order = min(steps.values()), KeyOrder(actual, expected)
    keys = [key for key, own in steps.items() if own == step]
    key = min(keys, key=order.place)
    # A value that was written, and not reduced over a window, belongs to its own step alone.
    run = next((run for run in (actual, expected) if key in run.manifest.reducers), None)
    windows = {_window(own, key, step) for own in (actual, expected) if run}
    if run is None or None in windows:  # Nor is there a window to search if one run has no value.
        return Parting(step, key, None, order.is_guess(keys), windows_differ=False)
    window = _window(run, key, step)
    several = window if window and window[0] < window[1] else None
    return Parting(step, key, several, order.is_guess(keys), windows_differ=len(windows) > 1)


def _window(run: StoredRun, key: str, step: int) -> tuple[int, int] | None:
    """The counts of the steps since the key's row before this one."""
    logged = series_or_empty(run, key)[0]
    if step not in logged:
        return None
    counts = run.counts()[np.searchsorted(run.columns.steps, logged[logged <= step][-2:])].tolist()
    start = 0 if run.manifest.parent else int(run.manifest.origin.get("step") or 0)
    return (counts[0] if len(counts) == 2 else start) + 1, counts[-1]


@dataclass(frozen=True)
class Growth:
    """How the gap in one key grows. Gaps are relative to the size of the values.

    Attributes:
        gaps: Steps with the gap at each: the first, each that is a hundred times the one before, and the greatest.
        onset: `"rounding"` if the gaps of all keys start as small as float32's rounding. `"jump"` if this key's is
            more than any rounding within a step of the first difference. `None` if the numbers show neither.
        widest: The key, step and gap that are the widest in the first rows that differ.
    """

    key: str
    gaps: list[tuple[int, float]]
    onset: Literal["rounding", "jump"] | None
    widest: tuple[str, int, float]


def growth_of(run: StoredRun, values: Mapping[str, Shared], first_step: int) -> Growth | None:
    """Follow the loss, or else the key that says most. `None` if it has too few rows from its first difference on.

    Args:
        run: Either run, for the counts of its steps.
        values: The keys that differ, however little, without checksums.
        first_step: The first step at which anything differs, checksums included.
    """
    if not values:
        return None
    key, *_ = headline_keys(values, 1) or list(values)
    every = {name: own.gaps() for name, own in values.items()}
    start = int(np.flatnonzero(values[key].unequal())[0])
    steps, gaps = values[key].steps[start:], every[key][start:]
    if len(steps) < _ROWS_FOR_GROWTH:
        return None
    marks, peak = [0], int(gaps.argmax())
    while len(wider := np.flatnonzero(gaps[:peak] > 100 * gaps[marks[-1]])):
        marks.append(int(wider[0]))
    marks += [peak] * bool(gaps[peak] > 2 * gaps[marks[-1]])

    # What changes the weights in one step shows in the loss of the next, so the start takes in two rows.
    early = ((name, at) for name, own in values.items() for at in np.flatnonzero(own.steps >= first_step)[:2])
    wide, at = max(
        (pair for pair in early if values[pair[0]].steps[pair[1]] <= steps[1]),
        key=lambda pair: every[pair[0]][pair[1]],
    )
    widest = wide, int(values[wide].steps[at]), float(every[wide][at])
    # Between rows that are far apart, rounding may have grown to any size unseen.
    rows, counts = run.columns.steps, run.counts()
    last_equal = values[key].steps[values[key].steps < first_step][-1:]
    since = counts[np.searchsorted(rows, last_equal)].max(initial=0)
    is_prompt = counts[np.searchsorted(rows, steps[0])] - since <= 2
    onset: Literal["rounding", "jump"] | None = None
    if max(widest[2], gaps[0]) <= _ROUNDING:
        onset = "rounding"
    elif is_prompt and gaps[0] >= _JUMP:
        onset = "jump"
    return Growth(key, [(int(steps[at]), float(gaps[at])) for at in marks], onset, widest)


Changes = dict[str, tuple[Any, Any]]
"""For each name, its value in the actual and in the expected run. `MISSING` stands for none."""


def setup_changes(actual: StoredRun, expected: StoredRun) -> dict[str, Changes]:
    """What differs in `config`, `code`, `libraries` and `devices`. A part that a run has no record of is left out."""
    ours, theirs, changes = _setup(actual), _setup(expected), {}
    for part in (part for part in ours if part in theirs):
        one, other = ours[part], theirs[part]
        names = differing_fields([one, other])
        # With changes that are not committed, one commit does not mean the same code.
        names += ["uncommitted changes"] * (part == "code" and one["uncommitted changes"] is True)
        changes[part] = {name: (one.get(name, MISSING), other.get(name, MISSING)) for name in names}
    return changes


def _setup(run: StoredRun) -> dict[str, dict[str, Any]]:
    parts = {"config": fields_of(run.manifest.config)} if run.folder or run.manifest.config else {}
    starts: dict[str, list[dict[str, Any]]] = {"code": [], "libraries": [], "devices": []}
    for start in (run.manifest.origin, *run.manifest.resumes):
        if start.get("git_commit"):
            starts["code"].append(
                {"commit": start["git_commit"], "uncommitted changes": start.get("git_dirty")}
            )
        if start.get("versions"):
            starts["libraries"].append(start["versions"])
        if start.get("devices"):
            starts["devices"].append(start["devices"] | {"processes": start.get("processes")})
    for part, records in starts.items():
        # A resumed run may have had several values, and any of them may be the cause.
        for name in dict.fromkeys(name for record in records for name in record):
            seen = list(dict.fromkeys(record.get(name) for record in records))
            parts.setdefault(part, {})[name] = seen[0] if len(seen) == 1 else seen
    return parts
