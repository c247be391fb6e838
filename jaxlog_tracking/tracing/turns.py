"""Gives each recorded key its `Turn`, which says when it was computed, so that the first NaN can be told.

`numbered` notes the order of the records. `timing_of` makes a sort key of that for each logged key, and
`with_turns` sorts by it and hands out the turns.

A scan over layers gives one record for all layers. Its keys are put in the order in which they ran: all of the
first layer, then all of the second. A key that is recorded several times takes the place of the last of them.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxlog_tracking.buffers.select import Marked
from jaxlog_tracking.order import Turn, stage_of
from jaxlog_tracking.tracing.primitives import InLoop, Recorded

# All collectors draw from this one sequence, since their logs may end up in one tree.
_ranks = itertools.count()


class Timing(NamedTuple):
    """A sort key for when a value was computed.

    `place` has two numbers for each scan around the record, outermost first: the scan's position, and the
    iteration. The record's own position comes last.
    """

    place: tuple[int, ...]
    is_backward: bool


class Timed(NamedTuple):
    timing: Timing
    marked: Marked


def numbered(records: Iterable[Recorded]) -> Iterator[Recorded]:
    """Each record with its position in the list, and each scan around it with that of the scan's first record.

    Scans have no identity here. Two neighbouring records are taken to be in the same scan if it runs the same way
    for both, and the second has a later position within it.
    """
    previous: Sequence[InLoop] = ()
    starts: list[InLoop] = []
    for position, record in enumerate(records):
        owner = record.spec.owner
        loops = owner.loops if owner else ()
        goes_on = [
            a.reverse == b.reverse and a.position < b.position for a, b in zip(previous, loops, strict=False)
        ]
        shared = [*goes_on, False].index(False)
        previous, starts = (
            loops,
            starts[:shared] + [InLoop(position, loop.reverse) for loop in loops[shared:]],
        )
        yield record.with_spec(position=position, owner=owner and replace(owner, loops=tuple(starts)))


def timing_of(record: Recorded, layer: Sequence[int]) -> Timing:
    """When one layer of a `numbered` record was computed. `layer` has an index for each of its stacks."""
    spec, place = record.spec, []
    for loop, index in zip(spec.owner.loops if spec.owner else (), layer, strict=True):
        place += [loop.position, -index if loop.reverse else index]
    return Timing((*place, spec.position), spec.is_gradient)


def with_turns(values: Iterable[Timed]) -> Iterator[Marked]:
    """The values in the order in which they were computed, each with its `Turn`."""
    is_late = False
    for timing, marked in sorted(values, key=lambda timed: timed.timing):
        is_late = is_late or timing.is_backward or stage_of(marked.key).is_backward
        yield replace(marked, turn=Turn(next(_ranks), is_late))
