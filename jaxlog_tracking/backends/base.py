"""The interface of a mirror."""

import abc
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxlog_tracking.errors import JaxLogError, JaxLogWarning
from jaxlog_tracking.rows import Row


def _warn(message: str) -> None:
    warnings.warn(message, JaxLogWarning, stacklevel=2)


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What `Backend.start` is told about the run.

    Attributes:
        dir: The run folder. It exists, and a backend may keep files of its own in it.
        name: The run's name.
        project: The project, if one was given.
        config: The config, as plain JSON values.
        resume_step: The greatest step of the rows that a resumed run keeps; `None` if there are none.
            A backend that can forget rows should forget those after it.
        start_count: The count of steps at which this process takes up the run.
        live: Whether a tracker is making the rows now. `jaxlog sync` sends rows that may have come before.
        close_timeout: The seconds that the tracker will wait for the backend at the end.
        total_steps: The count at which training will end, if it was given.
        replica: With `replicas=N`, this run's index.
        group: With `replicas=N`, the name that the N runs share.
        ids: What this backend last passed to `save_ids` for this run; empty at first.
        save_ids: Keeps a dict of JSON values in `run.json`, such as the id to resume with.
        notify: Gives the user a `JaxLogWarning`, from any thread.

    >>> RunInfo(dir=Path("runs/first"), name="first").resume_step is None
    True
    """

    dir: Path
    name: str
    project: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    resume_step: int | None = None
    start_count: int = 0
    live: bool = False
    close_timeout: float = 60
    total_steps: int | None = None
    replica: int | None = None
    group: str | None = None
    ids: Mapping[str, Any] = field(default_factory=dict)
    save_ids: Callable[[Mapping[str, Any]], None] = lambda ids: None
    notify: Callable[[str], None] = _warn


class UnreachableError(JaxLogError, ConnectionError):
    """`start` could not reach its server, and is worth trying again."""


class Backend(abc.ABC):
    """A mirror of the run folder. Only `write` must be defined.

    The calls come from one background thread and never overlap, so they may block. If one raises, training
    goes on, and the user is told how to send what is missing. With `replicas=N`, each replica gets a
    shallow copy of the backend, so make the state of a run in `start`.

    >>> class Printer(Backend):
    ...     def write(self, row):
    ...         print(row.step, dict(row.values))
    >>> Printer().write(Row(50, 1.7e9, {"loss": 0.25}))
    50 {'loss': 0.25}
    """

    # Whether `start` itself sends the rows that an earlier, killed process left undelivered.
    _fills_gaps = False
    # Whether its rows have yet to leave this machine when it closes, so that `jaxlog sync` should send them.
    _stays_local = False
    # Whether the replicas' copies share nothing, and are too slow to finish one after another.
    _thread_per_replica = False
    # For a backend that gathers rows into batches: the seconds without a row after which it is flushed.
    _flush_when_idle_for: float | None = None

    def start(self, run: RunInfo) -> None:  # noqa: B027
        """Called before the first row."""

    @abc.abstractmethod
    def write(self, row: Row) -> None:
        """Take a row. A step may come more than once, and after a later one."""

    def flush(self) -> None:  # noqa: B027
        """Pass on whatever is buffered."""

    def close(self, failed: bool) -> None:  # noqa: B027
        """Finish the run, as failed if training raised. Raise if rows may not have arrived."""

    def _check_setup(self) -> None:  # noqa: B027
        """Raise, on the user's thread and without side effects, if `start` has no chance."""

    def _check_sync(self) -> None:
        """`_check_setup` for `jaxlog sync`."""
        self._check_setup()

    def _sync_command(self, command: list[str]) -> list[str]:
        """The `jaxlog sync` command, with what it needs to reach the same place as this object."""
        return command

    def _prepare(self) -> None:  # noqa: B027
        """The part of starting that belongs on the user's thread. It must not wait for a server."""
