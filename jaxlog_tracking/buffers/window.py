"""The training thread's side of a window: which calls' rows lie on which tapes. Nothing here waits."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import jax

from jaxlog_tracking.buffers.arrays import Array
from jaxlog_tracking.buffers.layout import Layout
from jaxlog_tracking.buffers.selection import Selection, check_key_count
from jaxlog_tracking.buffers.tape import MAX_ROWS, Tape
from jaxlog_tracking.errors import JaxLogValueError

# A step that fails on the device takes every later tape with it. Earlier tapes are kept to fall back on,
# as densely as this many words allow.
_FALLBACK_WORDS = 2**21

Parcel = TypeVar("Parcel")


# Layout, step, a serial number that orders the calls within one step, host values, and perhaps the tape as
# this call left it. Making a named tuple would be a good part of what a call costs.
Call: TypeAlias = tuple[Layout, int, int, tuple[Any, ...], Array | None]
# One dispatch: the tape, its array before and after, the row's layout, and the values left on the host.
Packed: TypeAlias = tuple[Tape | None, Array | None, Array | None, Layout, tuple[Any, ...]]


@dataclass(slots=True)
class Lane:
    """Calls whose rows are, in order, the last words of `array`."""

    tape: Tape | None
    array: Array | None
    room: int = 0
    stride: int = 1
    calls: list[Call] = field(default_factory=list)

    def words_held(self) -> int:
        copies = 1 if self.tape is None else 1 + len(self.calls) // self.stride
        return 0 if self.array is None else int(self.array.size) * copies


class KeyBook:
    """The reducer of each key so far. A window could not merge a mean with a maximum."""

    def __init__(self) -> None:
        self._reducers: dict[str, str] = {}

    def admit(self, layout: Layout) -> None:
        """Callers can skip this where `layout.admitted_by` is this book."""
        count = len(self._reducers)
        for key, reducer in layout.reducers.items():
            known = self._reducers.get(key)
            if known is None:
                count += 1
                check_key_count(count, key)
            elif known != reducer:
                raise JaxLogValueError(
                    f"{key!r} was logged with reduce={known!r}, and now with reduce={reducer!r}. A key keeps "
                    f"its reducer: use another name, or reduce=({known!r}, {reducer!r}) for a key each."
                )
        self._reducers.update(layout.reducers)
        layout.admitted_by = self


class Window:
    """The calls that have not been handed over for folding yet. Its user does the locking."""

    def __init__(self, selection: Selection, book: KeyBook) -> None:
        self.selection = selection
        self.book = book
        self.lanes: list[Lane] = []
        self.crowded = False  # whether to hand the lanes over before the window ends
        self._open: dict[Tape | None, Lane] = {}
        self._serial = 0

    def array_of(self, tape: Tape) -> jax.Array | None:
        """What the next row for this tape is to be pushed onto."""
        lane = self._open.get(tape)
        array: jax.Array | None = tape.spare if lane is None else lane.array
        return array

    def add(self, packed: Sequence[Packed], step: int) -> None:
        """Note a call's dispatches."""
        for tape, before, after, layout, host_values in packed:
            lane, width = self._open.get(tape), layout.width
            if lane is None or lane.array is not before or lane.room < width:
                lane = self._open_lane(tape, after, width)
            self._serial = serial = self._serial + 1
            count = len(lane.calls) + 1
            # Python handles signals only around calls and loops, so a Ctrl-C cannot come between these.
            lane.array = after
            lane.room = room = lane.room - width
            lane.calls.append((layout, step, serial, host_values, None if count % lane.stride else after))
            if room < width or count >= MAX_ROWS:
                self.crowded = True

    def _open_lane(self, tape: Tape | None, array: Array | None, width: int) -> Lane:
        lane = Lane(tape, array)
        if array is not None:
            lane.room = array.shape[-1]
            lane.stride = 1 + array.size * (lane.room // max(1, width)) // _FALLBACK_WORDS
        if tape is not None:
            tape.spare = array
        self.crowded |= tape in self._open or len(self.lanes) >= 64
        self.lanes.append(lane)
        self._open[tape] = lane
        return lane

    def hand_over(self, put: Callable[[Parcel], object], parcel: Parcel) -> None:
        """Forget the lanes and `put(parcel)`. If `put` is built in, a Ctrl-C cannot come between the two."""
        self.lanes, self._open, self.crowded = [], {}, False
        put(parcel)

    def add_fetched(self, words: Array, layout: Layout, steps: range) -> None:
        """Note rows that are on the host already, one for each step, with the axes (replica, word)."""
        first, self._serial = self._serial + 1, self._serial + len(steps)
        same = itertools.repeat
        calls: list[Call] = list(zip(same(layout), steps, itertools.count(first), same(()), same(None)))
        self.lanes.append(Lane(None, words, calls=calls))
        self.crowded = True
