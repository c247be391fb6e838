"""What the user can attach to incidents: a function to call for each, and a context to save with it.

Incidents are found on the worker thread. `IncidentCalls` keeps them until the training thread next calls the tracker,
and `Contexts` remembers what that thread said about its steps for as long as an incident could still include them.
"""

import bisect
import operator
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.runs.incidents import Incident

_MOST_CONTEXT_BYTES = 2**16


class IncidentCalls:
    """Calls the user's `on_incident` once for each incident.

    Attributes:
        waiting: The incidents for which it has not been called yet.
    """

    def __init__(self, function: Callable[[Incident], object] | None) -> None:
        self.function = function
        self.waiting: deque[Incident] = deque()
        self._seen: set[Incident] = set()
        self._calling = threading.Lock()

    def add(self, incident: Incident) -> None:
        """On the worker thread. An incident comes again when its later steps are known."""
        if self.function is not None and incident not in self._seen:
            self._seen.add(incident)
            self.waiting.append(incident)

    def call(self) -> None:
        """The function may use the tracker, as in a flush before a checkpoint, and is not called from within itself."""
        if self.function is not None and self._calling.acquire(blocking=False):
            try:
                while self.waiting:
                    self.function(self.waiting.popleft())
            finally:
                self._calling.release()


class Contexts:
    """The values from `set_context`, each with the first step that it describes."""

    def __init__(self) -> None:
        # As JSON, which is a copy that the user's later changes cannot reach.
        self._entries: list[tuple[int, bytes]] = []
        self._lock = threading.Lock()

    def set(self, first_step: int, values: object, needed_from: int) -> None:
        """Describe the steps from `first_step` on, and forget what only steps before `needed_from` had."""
        try:
            text = orjson.dumps(values, _as_list, orjson.OPT_NON_STR_KEYS)
        except TypeError as error:
            raise JaxLogTypeError(
                f"set_context takes JSON values and arrays, such as {{'shard': 3, 'ids': ids}}: {error}."
            ) from None
        if len(text) > _MOST_CONTEXT_BYTES:
            raise JaxLogValueError(
                f"set_context takes up to {_MOST_CONTEXT_BYTES:,} bytes of JSON, and got {len(text):,}. Pass what "
                "identifies the batch, such as a shard and an offset, and not the batch itself."
            )
        with self._lock:
            if self._entries and self._entries[-1][0] == first_step:
                self._entries.pop()
            self._entries.append((first_step, text))
            del self._entries[: max(0, self._index_of(needed_from))]

    def in_steps(self, steps: range) -> dict[int, Any]:
        with self._lock:
            texts = {step: self._entries[at][1] for step in steps if (at := self._index_of(step)) >= 0}
        return {step: orjson.loads(text) for step, text in texts.items() if text != b"null"}

    def _index_of(self, step: int) -> int:
        return bisect.bisect_right(self._entries, step, key=operator.itemgetter(0)) - 1


def _as_list(value: object) -> Any:
    if isinstance(value, range):
        return list(value[:_MOST_CONTEXT_BYTES])
    if not hasattr(value, "__array__"):
        raise TypeError
    return np.asarray(value).tolist()
