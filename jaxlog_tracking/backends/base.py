"""`Backend`, the interface to one service, and `RunInfo`, which tells a backend about its run."""

import abc
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxlog_tracking.errors import warn
from jaxlog_tracking.media import Audio, Histogram, Image, Media, Table, Text, Video
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.incidents import Incident

BUILT_IN_MEDIA: tuple[type[Media], ...] = (Histogram, Image, Text, Video, Audio, Table)


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What `Backend.start` is told about the run.

    Attributes:
        dir: The run folder. It exists, and a backend may keep files of its own in it.
        name: The run's name.
        is_named: Whether the tracker was given that name. If not, it is the folder's.
        project: The project, if one was given.
        tags: The run's tags.
        notes: Its notes, which may be empty.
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
        read_rows: Gives the rows that the run folder holds, one for each step from a first step on. During
            `start`, it leaves out what this process has added, which comes through `write`.
        notify: Gives the user a `JaxLogWarning`, from any thread.

    >>> RunInfo(dir=Path("runs/first"), name="first").resume_step is None
    True
    """

    dir: Path
    name: str
    is_named: bool = False
    project: str | None = None
    tags: Sequence[str] = ()
    notes: str = ""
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
    read_rows: Callable[[float], Iterable[Row]] = lambda first_step: ()
    notify: Callable[[str], None] = warn
    _is_preempted: Callable[[], bool] = field(default=lambda: False, repr=False)
    # The name, tags and notes that the backend was last given. What differs from them is to be changed in the service,
    # and the rest left alone, since a user may have edited it there.
    _described: Mapping[str, Any] = field(default_factory=dict, repr=False)


class Backend(abc.ABC):
    """Copies a run to one service. Only `write` must be defined.

    The calls come from one background thread and never overlap, so they may block. If one raises, training
    goes on, and the user is told how to send what is missing. With `replicas=N`, each replica gets a
    shallow copy of the backend, so make the state of a run in `start`.

    Attributes:
        accepted_media: The media types that `write` can take. A value of another type comes as its
            `fallback_media()`, or is skipped with a warning. The default, `Histogram`, `Image` and `Text`, also
            holds for a subclass of a built-in backend that has its own `write`.
        fills_gaps_at_start: Whether `start` itself sends the rows that an earlier process left undelivered.
            If not, a fork's inherited rows come through `write`, before the first new one.
        rewinds_at_start: Whether `start` forgets the rows after `resume_step`. Then `jaxlog sync` starts the
            backend even if it has no row to send.
        keeps_rows_local: Whether rows may still be on this machine after `close`, for `jaxlog sync` to send.
        thread_per_replica: Whether each replica's copy gets a thread of its own. They must share nothing.
        idle_flush_seconds: If given, `flush` is also called after this long without a row.

    >>> class Printer(Backend):
    ...     def write(self, row):
    ...         print(row.step, dict(row.values))
    >>> Printer().write(Row(50, 1.7e9, {"loss": 0.25}))
    50 {'loss': 0.25}
    """

    accepted_media: tuple[type[Media], ...] = (Histogram, Image, Text)
    fills_gaps_at_start = False
    rewinds_at_start = False
    keeps_rows_local = False
    thread_per_replica = False
    idle_flush_seconds: float | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A built-in backend may learn new types, which a subclass's own `write` has never heard of.
        if (
            "write" in vars(cls)
            and "accepted_media" not in vars(cls)
            and cls.accepted_media is BUILT_IN_MEDIA
        ):
            cls.accepted_media = Backend.accepted_media

    def start(self, run: RunInfo) -> None:  # noqa: B027
        """Called before the first row."""

    @abc.abstractmethod
    def write(self, row: Row) -> None:
        """Take a row. A step may come more than once, and after a later one."""

    def flush(self) -> None:  # noqa: B027
        """Pass on whatever is buffered."""

    def update_config(self, config: Mapping[str, Any]) -> None:  # noqa: B027
        """Take the whole config again, after `tracker.update_config` has added to it."""

    def note_incident(self, incident: Incident) -> None:  # noqa: B027
        """Take note of a spike or a non-finite value. It comes once, when the steps after it may not have run yet."""

    def close(self, failed: bool) -> None:  # noqa: B027
        """Finish the run, as failed if training raised. Raise if rows may not have arrived."""

    def check_can_start(self, live: bool) -> None:  # noqa: B027
        """Raise if `start` has no chance. It runs on the user's thread, perhaps twice, and changes nothing."""

    def check_project(self, project: str | None) -> None:  # noqa: B027
        """Raise if the service would refuse the tracker's `project`. It is called after `check_can_start`."""

    def backend_for_mean(self) -> "Backend | None":
        """With replicas: an unstarted backend for one more run, which gets the mean of their numbers."""
        return None

    def prepare_on_user_thread(self) -> None:  # noqa: B027
        """The part of starting that cannot be done in the background. It must not wait for a server."""

    def is_worth_retrying(self, error: Exception) -> bool:
        """Whether an error from `start` only means that the server is out of reach, so that a tracker tries again."""
        return False

    def reason_to_skip_in_ci(self) -> str | None:
        """In CI, a warning to give in place of starting, such as that there are no credentials."""
        return None

    def amend_sync_command(self, command: list[str]) -> list[str]:
        """The `jaxlog sync` command for a warning, with what it needs to reach the same place as this object."""
        return command


def without_password(text: str) -> str:
    """A message with `PASSWORD` in place of the password in each of its URLs, as it may end up in a job's log."""
    return re.sub(r"(//[^/:\s]*:)\S*@", r"\1PASSWORD@", text)
