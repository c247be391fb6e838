"""Comparing a run with the one that was expected: which keys differ, and from which step on.

`jaxlog compare` and `assert_runs_close` both decide by it. `parting` explains a difference, and `views/compare.py` puts
the result into words.
"""

import functools
import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jaxlog_tracking.analysis.keys import series_or_empty
from jaxlog_tracking.analysis.parting import (
    Changes,
    Growth,
    KeyOrder,
    Parting,
    Shared,
    first_parting,
    growth_of,
    setup_changes,
    shared_values,
)
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.rows import COUNT_KEY, MONITOR_GLOBS, SPEED_KEY, as_globs, matches
from jaxlog_tracking.runs.format import PER_SECOND
from jaxlog_tracking.runs.reader import StoredRun

RTOL = 1e-5
ATOL = 1e-8
_CHECKSUM = "checksum"  # The reducer's name, which cannot be imported without JAX.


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
    """One run held against its counterpart.

    Attributes:
        keys: The keys that were compared.
        differences: In the order of their steps, and within a step in that in which the program computes the keys.
        parts_at: For each key whose values are not close, the first such step that both runs have.
    """

    actual: StoredRun
    expected: StoredRun
    keys: list[str]
    differences: list[Difference]
    parts_at: dict[str, int]

    @property
    def name(self) -> str:
        return self.actual.path.name

    @property
    def is_empty(self) -> bool:
        """Whether there was nothing to compare, which does not count as a match."""
        return self.keys in ([], [COUNT_KEY])

    @property
    def is_apart(self) -> bool:
        """Whether both runs have rows, and none at the same step."""
        ours, theirs = self.actual.columns.steps, self.expected.columns.steps
        return bool(len(ours) and len(theirs) and not np.isin(ours, theirs).any())

    @functools.cached_property
    def first(self) -> Parting | None:
        """Where the numbers part. A key or a step that one run lacks leads only if all other values are close."""
        steps = self.parts_at or {each.key: each.step for each in self.differences}
        return first_parting(self.actual, self.expected, steps) if steps else None

    @functools.cached_property
    def first_unequal(self) -> Parting | None:
        """Where the numbers first differ at all, which the tolerances may hide."""
        steps = {key: int(own.steps[own.unequal()][0]) for key, own in self._unequal.items()}
        return first_parting(self.actual, self.expected, steps) if steps else None

    @functools.cached_property
    def growth(self) -> Growth | None:
        """`None` if rows stand for different steps, since their gap then says nothing of the runs."""
        if not self.first_unequal or self.first_unequal.windows_differ:
            return None
        sizes = {
            key: own
            for key, own in self._unequal.items()
            if not _is_checksum(self.actual, self.expected, key)
        }
        return growth_of(self.actual, sizes, self.first_unequal.step)

    @property
    def setup(self) -> dict[str, Changes]:
        return setup_changes(self.actual, self.expected)

    @functools.cached_property
    def _unequal(self) -> dict[str, Shared]:
        every = ((key, shared_values(self.actual, self.expected, key)) for key in self.keys)
        return {key: own for key, own in every if own.unequal().any()}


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

    @property
    def leading(self) -> Pair | None:
        """The pair that parts first, or if none does, the first one."""

        def place(pair: Pair) -> tuple[bool, float]:
            return not pair.parts_at, pair.first.step if pair.first else math.inf

        return min(self.pairs, key=place, default=None)


def compare(
    actual: Sequence[StoredRun],
    expected: Sequence[StoredRun],
    rtol: float,
    atol: float,
    ignore: str | Iterable[str],
    overlap: bool = False,
) -> Comparison:
    """Compare run by run. Values match if `|actual - expected| <= atol + rtol * |expected|`, and checksums if equal.

    With `overlap`, a key is compared only at the steps at which both runs have it. One that a run lacks altogether
    still differs, if the other has it at a step that both have.
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
            raise JaxLogValueError(f"{name} takes a finite number, 0 or more, and got {tolerance!r}.")
    ignore, pairs = as_globs(ignore, "ignore"), []
    for ours, theirs in zip(actual, expected, strict=True) if len(actual) == len(expected) else ():
        pairs.append(_pair(ours, theirs, _keys_to_compare(ours, theirs, ignore), rtol, atol, overlap))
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


def _is_checksum(actual: StoredRun, expected: StoredRun, key: str) -> bool:
    reducers = {run.manifest.reducers.get(key) for run in (actual, expected)} - {None}
    # A CSV file on its own has only the key's name to tell by.
    return _CHECKSUM in (reducers or key.split("/"))


def _pair(
    actual: StoredRun, expected: StoredRun, keys: list[str], rtol: float, atol: float, overlap: bool
) -> Pair:
    compared, differences, parts_at = [], [], {}
    common = np.intersect1d(actual.columns.steps, expected.columns.steps, assume_unique=True)
    for key in keys:
        (steps, values), (wanted_steps, wanted) = series_or_empty(actual, key), series_or_empty(expected, key)
        shared, is_checksum = shared_values(actual, expected, key), _is_checksum(actual, expected, key)
        with np.errstate(all="ignore"):
            close = (
                ~shared.unequal()
                if is_checksum
                else np.isclose(shared.actual, shared.expected, rtol, atol, equal_nan=True)
            )
        lacking: Literal["actual", "expected"] | None = (
            "actual" if not len(steps) else "expected" if not len(wanted_steps) else None
        )
        unpaired = np.setxor1d(steps, wanted_steps, assume_unique=True)
        if overlap:
            unpaired = unpaired[np.isin(unpaired, common) & bool(lacking)]
        if total := len(shared.steps) + len(unpaired):
            compared.append(key)
        if not close.all():
            parts_at[key] = int(shared.steps[~close][0])
        if len(differing := np.concatenate([shared.steps[~close], unpaired])):
            step = int(differing.min())
            ours, theirs = (
                next(
                    (int(x) if is_checksum and x.is_integer() else x for x in own[at == step].tolist()), None
                )
                for at, own in ((steps, values), (wanted_steps, wanted))
            )
            differences.append(Difference(key, lacking, step, ours, theirs, len(differing), total))
    order = KeyOrder(actual, expected)
    differences.sort(key=lambda each: (each.step, order.place(each.key)))
    return Pair(actual, expected, compared, differences, parts_at)
