"""`RunningTotals`, the sums since a run began of the keys whose reducer is cumulative, such as `"total"`.

A resumed run goes on from each key's last cell. That cell does not say what made it, which matters at the count from
which a run is resumed. A write or a phase there may have come after the checkpoint, and then runs again. A window
that was flushed in mid-step holds only a part of its last step. So these rows get a line in `totals.jsonl`, and so does
whatever follows them at the same count. Where even that leaves a doubt, the user is warned.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from jaxlog_tracking.errors import Once, listed
from jaxlog_tracking.rows import SPEED_KEY
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.reader import latest_values
from jaxlog_tracking.runs.writer import RunWriter

RowKind: TypeAlias = Literal["window", "mid-step", "single"]
"""A window, a window that was ended in mid-step, or a write or a phase."""

# This many of a window's keys are enough to find the rows of other windows, in a run that excludes their speed.
_KEYS_TO_FIND_WINDOWS = 16


class _Addition(NamedTuple):
    """What a stored row added to a total at the count `step`, and whether a flush followed at that count."""

    step: int
    kind: RowKind
    before: float
    amount: float
    is_flushed: bool = False


class RunningTotals:
    """Adds up each replica's totals, from where the folders of a resumed run had them.

    Args:
        may_repeat: Whether the run goes on from a checkpoint, and not just from its last row.
        stores_speed: Whether windows keep their speed, by which they are told from other rows.
    """

    def __init__(
        self, writer: RunWriter, may_repeat: bool, stores_speed: bool, notify: Callable[[str], None]
    ) -> None:
        self._writer, self._may_repeat, self._once = writer, may_repeat, Once(notify)
        self._stores_speed = stores_speed
        self._sums: dict[tuple[int, str], float] = {}  # by replica and key
        self._looked_up: set[tuple[str, bool]] = set()  # each key, and whether that was for a window
        self._stored: dict[tuple[int, str], list[_Addition]] = {}  # those at each total's last noted count
        self._ends_at_start: set[tuple[int, str]] = set()  # stored totals that a single row may yet repeat
        self._stored_reducers: dict[str, str] = {}
        self._noted: set[int] = set()  # the replicas that have a line at `_count`
        self._count = -1

    def read_notes(self) -> None:
        """Call this once the folders are open, before the first row."""
        for replica, folder in enumerate(self._writer.folders):
            self._stored_reducers |= folder.manifest.reducers
            notes = fmt.json_lines(folder.path / fmt.TOTALS_FILE)
            for count, group in itertools.groupby(notes, key=lambda note: note[0]):
                found: dict[str, list[_Addition]] = {}
                for _, kind, changes in group:
                    if kind == "flush":
                        found = {
                            key: [one._replace(is_flushed=True) for one in own] for key, own in found.items()
                        }
                    for key, (before, amount) in changes.items():
                        found.setdefault(key, []).append(_Addition(count, kind, before, amount))
                self._stored |= {(replica, key): additions for key, additions in found.items()}

    def add(
        self,
        amounts: Sequence[Mapping[str, float]],
        reducers: Mapping[str, str],
        count: int,
        kind: RowKind,
        row_keys: Iterable[str],
    ) -> list[dict[str, float]]:
        """Take each replica's amounts in one row, and return its totals. Call it or `go_to` for every row, in order.

        Args:
            reducers: The name of the reducer of each cumulative key in the row.
            row_keys: All the keys of the row.
        """
        self.go_to(count)
        if new := {
            key: name for key, name in reducers.items() if (key, kind != "single") not in self._looked_up
        }:
            self._look_up(new, kind != "single", row_keys)
        totals: list[dict[str, float]] = [{} for _ in amounts]
        for replica, own in enumerate(amounts):
            changes = {}
            for key, amount in own.items():
                if (replica, key) in self._ends_at_start:
                    self._ends_at_start.remove((replica, key))
                    if kind == "single" and count == self._writer.start_count:
                        self._take_back_repeat(replica, key, amount)
                changes[key] = (before := self._sums.get((replica, key), 0)), amount
                totals[replica][key] = self._sums[replica, key] = before + amount
            if changes and self._writer.folders and (kind != "window" or replica in self._noted):
                self._noted.add(replica)
                self._writer.folders[replica].note_totals(fmt.json_line([count, kind, changes]))
        return totals

    def go_to(self, count: int) -> None:
        """Note the count of steps at the latest row."""
        if count != self._count:
            self._count, self._noted = count, set()

    def note_flush(self) -> None:
        """A checkpoint may follow, after which the rows so far would not be made again."""
        for replica in list(self._noted):
            self._writer.folders[replica].note_totals(fmt.json_line([self._count, "flush", {}]))

    def _look_up(self, reducers: Mapping[str, str], is_window: bool, row_keys: Iterable[str]) -> None:
        """Start these keys where the stored run had them, and warn of what that total lacks."""
        writer, start = self._writer, self._writer.start_count
        keys = [key for key in reducers if (key, not is_window) not in self._looked_up]
        self._looked_up |= {(key, is_window) for key in reducers}
        others = [SPEED_KEY, *itertools.islice(row_keys, _KEYS_TO_FIND_WINDOWS)] if is_window else []
        for replica, (folder, (last_row, lines)) in enumerate(
            zip(writer.folders, writer.resumed_ends, strict=False)
        ):
            cells = latest_values(folder.path, {*reducers, *others}, lines) if lines else {}
            for key in cells.keys() & keys:
                self._start_from(replica, key, *cells[key])
            end, is_sure = last_row, True
            # A write or a phase may have come later than the last window, and holds no step's amount.
            if is_window:
                has_speed = SPEED_KEY in cells and self._stores_speed
                ends = [cells[SPEED_KEY]] if has_speed else cells.values()
                end = max((count for count, _ in ends), default=0)
                is_sure = has_speed or last_row < start
            # A key may have had all its amounts in the gap, and then only its reducer is left.
            known = cells.keys() | (self._stored_reducers.keys() if is_window else set())
            if end < start and (lacking := [key for key in reducers if key in known or not end]):
                has_past = lines or folder.manifest.resumes or folder.manifest.parent
                self._warn_of_gap(lacking, end if has_past else None, is_sure)
        for key in keys:
            if (earlier := self._stored_reducers.get(key, reducers[key])) != reducers[key]:
                self._once(
                    f"The earlier rows of {key!r} have the reducer {earlier!r}, so its total goes on from a value "
                    "that may be no total. Log it under a new key to start from 0."
                )

    def _start_from(self, replica: int, key: str, count: int, cell: float) -> None:
        additions = [each for each in self._stored.get((replica, key), ()) if each.step == count]
        self._stored[replica, key] = additions
        # Of several lines at one count, the table does not always tell which was made last.
        self._sums[replica, key] = additions[-1].before + additions[-1].amount if additions else cell
        if count == self._writer.start_count:
            if self._may_repeat:
                self._ends_at_start.add((replica, key))
            if [each.kind for each in additions if each.kind != "single"][-1:] == ["mid-step"]:
                self._once(
                    f"The total of {key!r} has only a part of step {count}, because the resumed run was flushed in "
                    "the middle of that step. Flush and save checkpoints between steps."
                )

    def _take_back_repeat(self, replica: int, key: str, amount: float) -> None:
        """A resumed run adds to a total before its first step. If the stored run had done the same, undo that."""
        additions = self._stored[replica, key]
        singles = [each for each in additions if each.kind == "single"]
        unflushed = [each for each in singles if not each.is_flushed]
        if singles and singles == unflushed:
            first: _Addition | None = singles[0]
            is_sure = amount == singles[0].amount or len({each.before for each in singles}) == 1
        else:
            # What came before a flush may be part of the checkpoint, or may be the start of a loop that runs again.
            same = [each for each in (*unflushed, *singles) if each.amount == amount]
            first, is_sure = next(iter(same or unflushed), None), bool(additions) and not singles
        if first is not None:
            later = additions[additions.index(first) :]
            self._sums[replica, key] = first.before + sum(
                each.amount for each in later if each.kind != "single"
            )
        if not is_sure:
            outcome = "replaces that amount" if first else "is added, so it counts twice if it is a repeat"
            self._once(
                f"The total of {key!r} already has an amount from step {self._writer.start_count}, where this run "
                f"was resumed, and it is unclear whether the new one repeats it. The new one {outcome}.",
                topic=(key, "repeat"),
            )

    def _warn_of_gap(self, keys: Collection[str], end: int | None, is_sure: bool) -> None:
        start = self._writer.start_count
        if end is None:
            message = (
                f"The total of {listed(keys)} starts again from 0, because this run has no rows before step {start}. "
                "To begin with the rows and totals of the run that the checkpoint came from, pass it as fork_from."
            )
        else:
            message = (
                f"The total of {listed(keys)} lacks steps {end + 1} to {start}, which no row of the resumed run "
                "holds. Call tracker.flush() before each checkpoint."
            )
            if not is_sure:
                message += (
                    f" If you did, nothing is missing: without {SPEED_KEY!r}, a window with other keys looks like a "
                    "write."
                )
        self._once(message, topic=tuple(keys))
