"""The tracker's arguments, checked once. Every other part of the tracker reads them from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from jaxlog_tracking.buffers.select import Selection
from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, check_count, suggest
from jaxlog_tracking.runs.incidents import Incident
from jaxlog_tracking.runs.resume import FolderSetup
from jaxlog_tracking.tracker.derived import Derive
from jaxlog_tracking.tree.keys import column_key

_NONFINITE_POLICIES = ("warn", "raise", "ignore")


@dataclass(kw_only=True)
class Options:
    """`JaxLogTracker` documents each of these. `folder` has those that concern the run folder."""

    folder: FolderSetup
    selection: Selection
    every: int
    total_steps: int | None
    step_key: str | None
    derive: Derive
    on_nonfinite: str
    spikes: tuple[str, ...] | None
    on_incident: Callable[[Incident], object] | None
    close_timeout: float
    flush_on_sigterm: bool
    monitor: bool

    def __post_init__(self) -> None:
        self.replicas = self.folder.replicas
        self.every = check_count("every", self.every, 1)
        if self.total_steps is not None:
            self.total_steps = check_count("total_steps", self.total_steps, 0)
        if not isinstance(self.step_key, str | None):
            raise JaxLogTypeError(f"step_key takes a key, such as 'env_steps', and got {self.step_key!r}.")
        if not isinstance(self.derive, Mapping) or not all(
            isinstance(key, str) and key and callable(fn) for key, fn in self.derive.items()
        ):
            raise JaxLogTypeError(
                f"derive takes a dict of functions, such as {{'error': lambda row: 1 - row['accuracy']}}; "
                f"got {self.derive!r}."
            )
        self.derive = {column_key(key): function for key, function in self.derive.items()}
        if (policy := self.on_nonfinite) not in _NONFINITE_POLICIES:
            hint = suggest(policy, _NONFINITE_POLICIES)
            raise JaxLogValueError(f"on_nonfinite must be 'warn', 'raise' or 'ignore'; got {policy!r}.{hint}")
        if self.on_incident is not None and not callable(self.on_incident):
            raise JaxLogTypeError(
                f"on_incident takes a function of an Incident, and got {self.on_incident!r}."
            )
        if not isinstance(self.close_timeout, int | float) or not self.close_timeout >= 0:
            raise JaxLogValueError(f"close_timeout takes seconds, 0 or more, and got {self.close_timeout!r}.")
