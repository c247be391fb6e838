"""Comparing a run with the one that was expected: which keys differ, and from which step on.

`jaxlog compare` and `assert_runs_close` both decide by it. `views/compare.py` puts the result into words.
"""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jaxlog_tracking.analysis.keys import series_or_empty
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.rows import COUNT_KEY, MONITOR_GLOBS, SPEED_KEY, as_globs, matches
from jaxlog_tracking.runs.format import PER_SECOND
from jaxlog_tracking.runs.reader import StoredRun

RTOL = 1e-5
ATOL = 1e-8


@dataclass(frozen=True)
class Difference:
    """How the two runs differ in one key.

    Attributes:
        lacking: The run that has no value of the key at all, if there is one.
        step: The first step at which they differ.
        actual: The value at that step, or `None` if there is none.
        expected: The same for the expected run.
        differing: The number of steps at which they differ.
        total: The number of steps at which either has a value.
    """

    key: str
    lacking: Literal["actual", "expected"] | None
    step: int
    actual: float | None
    expected: float | None
    differing: int
    total: int


@dataclass(frozen=True)
class Pair:
    """One run held against its counterpart. `name` is that of its folder or file, and `keys` were compared."""

    name: str
    keys: list[str]
    differences: list[Difference]

    @property
    def is_empty(self) -> bool:
        """Whether there was nothing to compare, which does not count as a match."""
        return self.keys in ([], [COUNT_KEY])


@dataclass(frozen=True)
class Comparison:
    """Two groups of runs, compared in order. There are no `pairs` if the sizes of the groups differ."""

    actual_size: int
    expected_size: int
    pairs: list[Pair]
    rtol: float
    atol: float

    @property
    def is_match(self) -> bool:
        is_paired = self.actual_size == self.expected_size
        return is_paired and not any(pair.is_empty or pair.differences for pair in self.pairs)


def compare(
    actual: Sequence[StoredRun],
    expected: Sequence[StoredRun],
    rtol: float,
    atol: float,
    ignore: str | Iterable[str],
) -> Comparison:
    """Compare run by run. Values match if `|actual - expected| <= atol + rtol * |expected|`."""
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
            raise JaxLogValueError(f"{name} takes a finite number, 0 or more, and got {tolerance!r}.")
    ignore, pairs = as_globs(ignore, "ignore"), []
    for ours, theirs in zip(actual, expected, strict=True) if len(actual) == len(expected) else ():
        keys = _keys_to_compare(ours, theirs, ignore)
        found = (_difference(ours, theirs, key, rtol, atol) for key in keys)
        pairs.append(Pair(ours.path.name, keys, list(filter(None, found))))
    return Comparison(len(actual), len(expected), pairs, rtol, atol)


def _logged_keys(run: StoredRun) -> dict[str, None]:
    has_values = np.asarray(run.columns.present.any(axis=0))
    return dict.fromkeys(key for key in run.keys if has_values[run.columns.positions[key]])


def _keys_to_compare(actual: StoredRun, expected: StoredRun, ignore: Sequence[str]) -> list[str]:
    rates = {
        key for run in (actual, expected) for key, how in run.manifest.reducers.items() if how == PER_SECOND
    }
    keys = _logged_keys(expected) | _logged_keys(actual)
    # A CSV file on its own has no reducers to tell the monitor's keys by.
    logged = actual.manifest.reducers.keys() | expected.manifest.reducers.keys()
    rates.update(key for key in keys if key not in logged and matches(key, MONITOR_GLOBS))
    return [key for key in keys if key != SPEED_KEY and key not in rates and not matches(key, ignore)]


def _difference(
    actual: StoredRun, expected: StoredRun, key: str, rtol: float, atol: float
) -> Difference | None:
    (steps, values), (wanted_steps, wanted) = series_or_empty(actual, key), series_or_empty(expected, key)
    shared, here, there = np.intersect1d(steps, wanted_steps, assume_unique=True, return_indices=True)
    with np.errstate(all="ignore"):
        close = np.isclose(values[here], wanted[there], rtol, atol, equal_nan=True)
    differing = np.concatenate([shared[~close], np.setxor1d(steps, wanted_steps, assume_unique=True)])
    if not len(differing):
        return None
    step = int(differing.min())
    return Difference(
        key,
        lacking="actual" if not len(steps) else "expected" if not len(wanted_steps) else None,
        step=step,
        actual=next(iter(values[steps == step].tolist()), None),
        expected=next(iter(wanted[wanted_steps == step].tolist()), None),
        differing=len(differing),
        total=len(steps) + len(wanted_steps) - len(shared),
    )
