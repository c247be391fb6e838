"""Telling the user of NaN and infinity, by a warning or by an error.

The worker thread sees them when it makes a row. Only the training thread can raise, so an error waits here for it.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from jaxlog_tracking.buffers.fold import Moment
from jaxlog_tracking.errors import NonFiniteError, listed
from jaxlog_tracking.order import Stage, stage_of
from jaxlog_tracking.tracker.options import Options

# When each key went bad, by key and replica.
FirstMoments: TypeAlias = Mapping[tuple[str, int], Moment]


class NonFiniteAlarm:
    """Warns once per key and replica, or keeps an error for the training thread to raise at a fixed point.

    Attributes:
        raises: Whether the tracker has `on_nonfinite="raise"`.
        distributed: Whether several processes run this program.
    """

    def __init__(self, options: Options, notify: Callable[[str], None]) -> None:
        self.raises = options.on_nonfinite == "raise"
        self.distributed = False
        self._options, self._notify = options, notify
        self._warned: set[tuple[str, int]] = set()
        self._relapses: dict[tuple[str, int], str] = {}  # Each waits until its key has had its first warning.
        self._found: deque[tuple[int, NonFiniteError]] = deque()
        self._answered = 0  # rows up to this number were under way when the last error was raised
        self._lock = threading.Lock()

    def see(self, row_number: int, moments: FirstMoments, local_keys: Collection[str]) -> None:
        """Note the non-finite keys of a row that has been handed to the run folder.

        `local_keys` are those whose values other processes do not see. They only warn, since one process that
        raised alone would leave the others hanging.
        """
        if self._options.on_nonfinite == "ignore" or not moments:
            return
        only_warn = local_keys if self.distributed else ()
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
        message = f"The first NaN or infinity came at step {step}, in {listed(keys)}"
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


def _replicas(numbers: Sequence[int]) -> str:
    return f"{'replica' if len(numbers) == 1 else 'replicas'} {listed(numbers)}"
