"""Where a tracker's rows go: its run folder, and the mirrors that follow that folder.

With the backend `"none"`, and on every process but the first, the destinations are never opened. They then take rows
and incidents as ever, and drop them.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import jax

from jaxlog_tracking.backends.base import RunInfo
from jaxlog_tracking.backends.delivery import LiveDelivery
from jaxlog_tracking.backends.registry import BackendArgument, resolve_backends
from jaxlog_tracking.rows import SPEED_KEY, Row
from jaxlog_tracking.runs.config import Config
from jaxlog_tracking.runs.incidents import Incident, read_incidents
from jaxlog_tracking.runs.upload import BucketWriter
from jaxlog_tracking.runs.writer import RunWriter
from jaxlog_tracking.tracing.hooks import has_backend_started
from jaxlog_tracking.tracker.options import Options
from jaxlog_tracking.tracker.totals import RunningTotals


class Destinations:
    """The writer of the run folder, and the delivery to the mirrors.

    Attributes:
        are_wanted: False for the backend `"none"`.
        totals: The sums since the run began, which go on from those in the folder.
    """

    def __init__(
        self,
        backend: BackendArgument,
        options: Options,
        notify: Callable[[str], None],
        is_preempted: Callable[[], bool],
    ) -> None:
        backends, folder = resolve_backends(backend, notify), options.folder
        self.are_wanted, self._backends = backends is not None, backends or ()
        self._options, self._notify, self._is_preempted = options, notify, is_preempted
        if folder.url is None or backends is None:
            self.writer = RunWriter(folder, notify)
        else:
            self.writer = BucketWriter(folder, notify, options.close_timeout, is_preempted)
        if folder.skipped_url:
            notify(
                f"JAXLOG_BACKEND=csv keeps this run offline, so it goes to {folder.dir} and not to "
                f"{folder.skipped_url}."
            )
        stores_speed = not options.selection.excludes(SPEED_KEY)
        self.totals = RunningTotals(self.writer, folder.start_step is not None, stores_speed, notify)
        self._delivery: LiveDelivery | None = None
        self._has_news = self._has_noted_devices = False
        self._failed: bool | None = None  # `None` until the first attempt to finish

    def check(self) -> None:
        """Raise what `open` would, and keep the other trackers of this process away from the folder."""
        self.writer.check()
        for backend in self._backends:
            backend.check_can_start(live=True)
            backend.check_project(self._options.folder.project)
        self.writer.claim()

    def open(self, close_at_exit: Callable[[], None]) -> list[Incident]:
        """Take up the run folder and start the mirrors. Returns the incidents that a resumed run has."""
        writer, options = self.writer, self._options
        try:
            self.check()
            writer.open()
        except BaseException:
            writer.drop_claim()  # The user may well try again with a new tracker.
            raise
        self.totals.read_notes()
        self._note_devices()
        incidents = [each for folder in writer.folders for each in read_incidents(folder.path)]
        if self._backends:
            facts = RunInfo(
                dir=options.folder.dir,
                name="",
                is_named=bool(options.folder.name),
                project=options.folder.project,
                start_count=writer.start_count,
                live=True,
                close_timeout=options.close_timeout,
                total_steps=options.total_steps,
                notify=self._notify,
                _is_preempted=self._is_preempted,
            )
            self._delivery = LiveDelivery(self._backends, writer, facts, close_at_exit)
        return incidents

    def add_rows(
        self, rows: Sequence[Row | None], reducers: Mapping[str, str], labels: Sequence[int | None] = ()
    ) -> None:
        """Take a row for each replica, to be saved by `pass_on`. The arguments are those of `RunWriter.add`."""
        if self.writer.folders:
            self._note_devices()
            self.writer.add(rows, reducers, labels)
            self._has_news = True

    def note_order(self, keys: Sequence[str]) -> None:
        """Take the keys of one call, in the order in which they were computed. Known keys keep their place."""
        for folder in self.writer.folders:
            folder.note_order(keys)

    def add_incident(self, incident: Incident) -> None:
        if self.writer.folders:
            self.writer.folders[incident.replica or 0].add_incident(incident)
            self._has_news = True

    def pass_on(self) -> None:
        """Save the rows and incidents that were added, and wake the mirrors."""
        if self._has_news:
            self._has_news = False
            self.writer.save_soon()
            self._wake_mirrors()

    def update_config(self, configs: Sequence[Config | None]) -> None:
        if self.writer.folders:
            self.writer.update_config(configs)
            self._wake_mirrors()

    def flush(self, timeout: float | None) -> None:
        self._wake_mirrors(flush=True)
        self.totals.note_flush()
        self.writer.flush(timeout)

    def finish(self, failed: bool, seconds: float) -> None:
        """Close the folder, and give the mirrors this long. If rows stay unsaved it raises, and can be called again."""
        deadline, is_first = time.monotonic() + seconds, self._failed is None
        self._failed = failed if self._failed is None else self._failed
        self.writer.drop_claim()
        if not self.writer.folders or not (is_first or self.writer.unsaved):
            return
        delivery, self._delivery = self._delivery, None
        if delivery is not None:
            self.writer.save()  # A mirror that is behind catches up from the folder.
            delivery.begin_close(self._failed, deadline)
        with self.writer.finishing(self._failed, deadline):
            if delivery is not None:
                delivery.end_close()

    def _wake_mirrors(self, flush: bool = False) -> None:
        if self._delivery is not None:
            self._delivery.wake(flush=flush)

    def _note_devices(self) -> None:
        """Add the devices to the run's origin, as soon as the program has set them up."""
        if not self._has_noted_devices and has_backend_started():
            self._has_noted_devices = True
            devices = dict(Counter(device.device_kind for device in jax.devices()))
            for folder in self.writer.folders:
                with folder.editing_manifest() as manifest:
                    (manifest.resumes or [manifest.origin])[-1].update(
                        devices=devices, processes=jax.process_count()
                    )
