"""All the mirrors of a run: starting them, handing them rows, and accounting for what arrived."""

import atexit
import copy
import dataclasses
import functools
import math
import shlex
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlog_tracking.backends.base import Backend, RunInfo
from jaxlog_tracking.backends.feed import Feed
from jaxlog_tracking.backends.mirror import Courier, Mirror
from jaxlog_tracking.backends.registry import backend_name
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.config import snapshot_config
from jaxlog_tracking.runs.store import RunStore
from jaxlog_tracking.runs.stored import Place
from jaxlog_tracking.runs.writer import RunWriter

QUEUE_BYTES = 8 * 2**20


class Fanout:
    """Starts a mirror for each backend and run folder. Only `end_close` waits for one.

    Args:
        shared: The fields of `RunInfo` that are the same for all, with the tracker's own `dir`.
        at_exit: The tracker's exit hook.
    """

    def __init__(
        self,
        backends: Sequence[Backend],
        store: RunStore,
        shared: RunInfo,
        at_exit: Callable[[], object] | None,
    ) -> None:
        self._store, self._writers, self._shared, self._at_exit = store, store.writers, shared, at_exit
        self._mirrors: list[dict[str, Mirror]] = [{} for _ in store.writers]
        self._delivered_before = [dict(writer.manifest.delivered) for writer in store.writers]
        self._couriers: list[Courier] = []
        self._told: dict[tuple[str, str], object] = {}
        self._closing = self._abandoned = False
        self._exit_began = self._deadline = math.inf
        for backend in backends:
            self._add(backend)
        if self._couriers:
            self._put_hook_first()
            threading.Thread(target=self._hold_exit, name="jaxlog-start", daemon=False).start()

    def offer(self, replica: int, row: Row, size: int, place: Place | None) -> None:
        for mirror in self._mirrors[replica].values():
            mirror.offer(row, size, place)

    def wake(self, *, flush: bool = False) -> None:
        for courier in self._couriers:
            courier.wake(flush=flush)

    def begin_close(self, failed: bool, deadline: float) -> None:
        self._closing = True
        # Time spent holding up the interpreter's exit counts towards the timeout.
        self._deadline = min(deadline, self._exit_began + self._shared.close_timeout)
        for courier in self._couriers:
            courier.begin_close(failed, self._deadline)

    def end_close(self) -> None:
        """Wait for the mirrors, and note in each `run.json` how far they got."""
        for courier in self._couriers:
            courier.end_close(self._deadline)
        self._abandoned = True
        for writer, mirrors, before in zip(self._writers, self._mirrors, self._delivered_before, strict=True):
            with writer.editing_manifest() as manifest:
                for name, mirror in mirrors.items():
                    manifest.delivered.pop(name, None)
                    step = _delivered(mirror, before.get(name, -math.inf), writer.progress.last_step)
                    if step > -math.inf:
                        manifest.delivered[name] = int(step)

    def _add(self, backend: Backend) -> None:
        kind = name = backend_name(backend)
        while name in self._mirrors[0]:  # Two backends of one kind must not share their ids.
            name += "+"
        report = functools.partial(self._report, backend, kind)
        try:
            backend._prepare()
        except Exception as error:
            report(f"could not start ({error})")
            return
        mirrors = []
        for writer, by_name in zip(self._writers, self._mirrors, strict=True):
            run = self._run_info(writer, name)
            own = backend if run.replica is None else copy.copy(backend)
            by_name[name] = Mirror(own, run, Feed(writer, QUEUE_BYTES // len(self._writers)), report)
            mirrors.append(by_name[name])
        groups = [[mirror] for mirror in mirrors] if backend._thread_per_replica else [mirrors]
        unreachable = functools.partial(self._report_unreachable, kind)
        self._couriers += [Courier(group, self._put_hook_first, unreachable) for group in groups]

    def _run_info(self, writer: RunWriter, name: str) -> RunInfo:
        def save_ids(ids: Mapping[str, Any]) -> None:
            # By then the folder may have another writer.
            if not self._abandoned:
                with writer.editing_manifest() as manifest:
                    manifest.backends[name] = snapshot_config(ids)
                self._store.save_soon()

        manifest = writer.manifest
        return dataclasses.replace(
            self._shared,
            dir=writer.folder,
            name=manifest.name,
            project=manifest.project,
            config=copy.deepcopy(manifest.config),
            resume_step=writer.progress.last_step,
            replica=manifest.replica,
            group=manifest.group,
            ids=copy.deepcopy(manifest.backends.get(name, {})),
            save_ids=save_ids,
        )

    def _report(self, backend: Backend, name: str, cause: str) -> None:
        command = backend._sync_command(["jaxlog", "sync", str(self._shared.dir), "--to", name])
        self._tell_once(
            (name, "lacks rows"),
            f"The backend {name} {cause}, so it may lack rows. The run folder is not affected. Once the run "
            f"has ended, send them with: {shlex.join(command)}",
        )

    def _report_unreachable(self, name: str, error: Exception) -> None:
        self._tell_once(
            (name, "unreachable"),
            f"The backend {name} cannot reach its server ({error}). Training goes on, and the backend keeps "
            "trying and will catch up from the run folder.",
        )

    def _tell_once(self, topic: tuple[str, str], message: str) -> None:
        # setdefault is atomic, so of several threads only one tells.
        if self._told.setdefault(topic, token := object()) is token:
            self._shared.notify(message)

    def _put_hook_first(self) -> None:
        # Exit hooks run last in, first out, and wandb's own hook ends the service that our last row needs.
        if self._at_exit is not None and not self._closing:
            atexit.register(self._at_exit)

    def _hold_exit(self) -> None:
        """Keep the exit hooks from running while a backend is starting, for it may need new threads."""
        for courier in self._couriers:
            while not courier.has_started.wait(0.05) and not self._closing:
                if not threading.main_thread().is_alive():
                    self._exit_began = min(self._exit_began, time.monotonic())
                    if time.monotonic() > self._exit_began + self._shared.close_timeout / 2:
                        return


def _delivered(mirror: Mirror, before: float, last_step: int | None) -> float:
    """The step up to which a mirror is known to hold every row."""
    resume_step = mirror.run.resume_step
    had_all = resume_step is None or before >= resume_step or mirror.backend._fills_gaps
    if mirror.closed and had_all and not mirror.backend._stays_local and last_step is not None:
        return min(last_step, mirror.missed_from - 1)
    return min(before, mirror.least_step - 1)
