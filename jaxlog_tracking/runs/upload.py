"""Writing a run to an fsspec URL, such as `s3://bucket/run`.

`BucketWriter` writes a local run folder like any `RunWriter`, so training never waits for the network. A background
thread has an `Upload` send what has changed: patches (`journal.py`) while the run is live, and the ordinary files at
the end. `remote.py` describes what is stored at the URL.
"""

import contextlib
import math
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxlog_tracking.errors import JaxLogValueError, RunExistsError
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import journal, live
from jaxlog_tracking.runs.edits import Edit
from jaxlog_tracking.runs.folder import RunFolder
from jaxlog_tracking.runs.reader import step_times
from jaxlog_tracking.runs.remote import Bucket, Download, copy_files, describe_error
from jaxlog_tracking.runs.resume import FolderSetup
from jaxlog_tracking.runs.rewind import Progress, remove_unfinished_fork
from jaxlog_tracking.runs.writer import RunWriter

UPLOAD_SECONDS = 10.0
# To keep the patches few, the wait between uploads grows by `UPLOAD_SECONDS` with every hundred patches, up to this
# many times its first length.
_MOST_SLOWDOWN = 6
_PATCHES_PER_SLOWDOWN = 100
_RETRY_SECONDS = 1.0
# Failures that are closer together than this are one outage, as under throttling.
_QUIET_SECONDS = 600.0
# The last upload gets at least this long, even if the mirrors have used up `close_timeout`.
_LEAST_CLOSE_SECONDS = 1.0
# This file is in the local copy until everything is uploaded. It holds the ids of the writers that have used it.
_PENDING_FILE = ".uploading"
# How long a writer that has claimed a URL may take to send its first patch, before it counts as killed.
_FIRST_PATCH_SECONDS = 5.0


class Upload:
    """The uploads of one writer to one URL.

    A bucket has no locks, and a killed writer looks like a live one. So each writer makes a claim that outranks the
    earlier ones, and checks before each upload that its own is still the greatest. An earlier writer thereby notices
    that it has been replaced.
    """

    def __init__(self, bucket: Bucket, generation: int = 0) -> None:
        self.bucket, self.id, self._generation = bucket, live.new_writer(generation), generation
        self.patches, self.is_claimed = 0, False
        self._differ, self._unsent = journal.Differ(), b""
        self._files: set[str] = set()
        self._has_final_files = False

    @property
    def has_ordinary_files(self) -> bool:
        return not all(map(journal.is_media, self._files))

    def claim(self) -> bool:
        """Take the run over from any earlier writer. Of two that try together, one gets false."""
        self.is_claimed = self.bucket.create(live.claim_name(self.id), self.id.encode())
        return self.is_claimed

    def withdraw(self) -> None:
        """Leave the run to the earlier writer after all, if the bucket allows. Call it only before `send`."""
        with contextlib.suppress(Exception):
            if self.bucket.read(name := live.claim_name(self.id)) == self.id.encode():
                self.bucket.remove([name])
                self.bucket.remove_empty_folders()

    def go_on_from(self, found: Download) -> None:
        """Continue from what the URL already holds, so that only later changes are sent. A broken chain begins anew."""
        self._differ.start_from(found.folder, is_whole=not found.damage)
        self.patches, self._files = 0 if found.damage else len(found.patches), set(found.files)

    def send(self, folder: Path, is_ours: Callable[[], bool]) -> bool:
        """Upload new media and a patch. Returns false if the URL no longer has this writer's id.

        `is_ours` says whether the local folder is still the one that the tracker writes.
        """
        if not self.is_claimed and not self.claim():
            return False
        # A patch whose upload failed may have arrived, so it is sent again unchanged, and newer changes follow in a
        # second patch.
        for _ in range(1 + bool(self._unsent)):
            self._unsent = self._unsent or self._differ.patch(folder)
            if not is_ours():
                raise OSError(f"{folder} was deleted or replaced")
            if self._unsent:
                if self.bucket.writer() != self.id:
                    return False
                for name in filter(journal.is_media, journal.own_files(folder)):
                    if name not in self._files:
                        self.bucket.put(name, folder / name)
                        self._files.add(name)
                self.bucket.put(live.patch_name(self.patches, self.id), self._unsent)
                self.patches, self._unsent, self._has_final_files = self.patches + 1, b"", False
        return True

    def finish(self, folder: Path, is_ours: Callable[[], bool], unchanged: Callable[[str], bool]) -> bool:
        """In place of the last `send`: upload the ordinary files too, and remove `.live/`. Returns what `send` does.

        `unchanged` says whether a file is as it was downloaded, and so can be skipped.
        """
        bucket = self.bucket
        edits = live.edits_among(bucket.entries(live.LIVE_DIR)) if is_ours() else []
        for name in edits:
            Edit.from_bytes(bucket.read(name)).apply(folder)
        if not self.send(folder, is_ours):
            return False
        if not self._has_final_files:
            names = journal.own_files(folder)
            if bucket.writer() != self.id:
                return False
            bucket.remove(bucket.own_files().keys() - names)
            # `run.json` goes last, because it tells readers that the other files are final.
            for name in sorted(names, key=lambda name: name.endswith(fmt.MANIFEST_FILE)):
                if not journal.is_media(name) and not (name in self._files and unchanged(name)):
                    if bucket.writer() != self.id:
                        return False
                    (bucket.put_again if name in self._files else bucket.put)(name, folder / name)
            self._has_final_files = True
        for _ in range(2):
            # The run is whole by now, also for a user who may not delete.
            with contextlib.suppress(Exception):
                self._remove_live_files(edits)
                break
        return True

    def _remove_live_files(self, edits: Sequence[str]) -> None:
        bucket = self.bucket
        if bucket.writer() == self.id:
            bucket.remove_patches(self._generation)
            claims = live.claims_among(bucket.entries(live.CLAIMS_DIR))
            earlier = [name for name in claims if live.generation_of(name) < self._generation]
            bucket.remove([*edits, *earlier, live.FORMAT_2_CLAIM])
            bucket.remove([live.claim_name(self.id)])
            bucket.remove_empty_folders()


class BucketWriter(RunWriter):
    """A `RunWriter` whose folder is the local copy of the run at `setup.url`.

    Args:
        timeout: The most seconds that `flush` waits for the upload.
        is_preempted: Whether the run is ending only to go on elsewhere.
    """

    def __init__(
        self,
        setup: FolderSetup,
        notify: Callable[[str], None],
        timeout: float,
        is_preempted: Callable[[], bool],
    ) -> None:
        super().__init__(setup, notify)
        self._is_preempted = is_preempted
        assert setup.url is not None
        self._bucket, self._timeout = Bucket(setup.url), timeout
        self._found = Download(self._bucket)
        self._upload = Upload(self._bucket)
        self._uploaded_dir = self._dir
        # The version of each local file that was downloaded as it is. While it keeps that, it needs no upload.
        self._restored: dict[str, tuple[int, int]] = {}
        self._changed = threading.Condition()
        # Requests for an upload are numbered. These are the latest that was made, attempted and uploaded.
        self._requested = self._attempted = self._uploaded = 0
        # The request that a `flush` is waiting for, and the latest for which one stopped waiting.
        self._awaited = self._given_up = 0
        self._is_last_requested = self._is_over = False
        self._last_failure = -math.inf
        self._upload_error = "it took too long"

    def _inspect(self) -> list[Progress]:
        self._bucket.check_reachable()
        with self._bucket.explaining("read"):
            if not self._setup.resume:
                self._check_is_free()
                return self._setup.at(self._found.folder).inspect()
            self._found.refresh()
            is_ahead = self._is_local_copy_ahead(self._bucket.writer())
        self._check_is_whole(is_ahead)
        try:
            return self._setup.at(self._dir if is_ahead else self._found.folder).inspect()
        except (JaxLogValueError, RunExistsError) as error:
            raise type(error)(str(error).replace(str(self._found.folder), str(self._bucket))) from None

    def _check_is_free(self) -> None:
        if not self._setup.overwrite and self._bucket.holds_run():
            raise RunExistsError(
                f"{self._bucket} already holds a run. Pass resume=True to continue it, overwrite=True to "
                "replace it, or another dir or name."
            )

    def _check_is_whole(self, is_ahead: bool) -> None:
        if self._found.damage and not is_ahead:
            raise JaxLogValueError(
                f"The run at {self._bucket} cannot be resumed without losing rows, because {self._found.damage}. "
                "Restore that, or resume on the machine that wrote it last, or go on from the rows that can be read "
                "with fork_from and another dir."
            )

    def _is_local_copy_ahead(self, writer: str | None) -> bool:
        """Whether the URL's last writer wrote the local copy, and that has all the URL's rows and perhaps more."""
        pending, found = self._dir / _PENDING_FILE, self._found.folder
        if (
            not fmt.run_folders(self._dir)
            or not pending.exists()
            or writer not in pending.read_text().split()
        ):
            return False
        # A power cut can take from the local files what had been uploaded.
        try:
            return all(
                _has_all_of(self._dir / each.relative_to(found), each) for each in fmt.run_folders(found)
            )
        except (OSError, ValueError):
            return False

    def _prepare(self) -> None:
        """Take over the URL, and fill the local folder from it unless the local copy is ahead."""
        bucket, found, setup, pending = self._bucket, self._found, self._setup, self._dir / _PENDING_FILE
        with bucket.explaining("write to"):
            generation, earlier = bucket.next_generation(), bucket.writer()
            if earlier is not None and not setup.resume and not setup.overwrite:
                patience = time.monotonic() + _FIRST_PATCH_SECONDS
                while time.monotonic() < patience:
                    self._check_is_free()
                    time.sleep(0.2)
            # Claims go when a run ends, but a copy of the folder may keep earlier patches. So the count goes on.
            manifests = (fmt.read_manifest(each, lambda _: None) for each in fmt.run_folders(found.folder))
            self._upload = Upload(bucket, max([generation, *(len(each.resumes) + 1 for each in manifests)]))
            if pending.exists() and earlier in pending.read_text().split():
                fmt.write_whole(pending, f"{earlier} {self._upload.id}".encode())
            if not self._upload.claim():
                raise RunExistsError(
                    f"Another tracker has just begun to write to {bucket}. Close it, or choose another dir or name."
                )
            if setup.overwrite:
                bucket.remove_patches(generation)
                bucket.remove([*bucket.own_files(), *live.edits_among(bucket.entries(live.LIVE_DIR))])
            elif not setup.resume:
                self._check_is_free()
            found.refresh()
            is_ahead = setup.resume and self._is_local_copy_ahead(earlier)
            self._check_is_whole(is_ahead)
            self._upload.go_on_from(found)
        if not is_ahead:
            self._clear_local_copy(keep=pending.exists())
            names = journal.own_files(found.folder)
            copy_files(names, found.folder, self._dir, shutil.move)
            self._restored = {} if found.patches else {name: self._version(name) for name in names}
            fmt.write_whole(pending, self._upload.id.encode())

    def _clear_local_copy(self, keep: bool) -> None:
        """Remove the run's local files. With `keep`, move them aside, as they may hold rows never uploaded."""
        (self._dir / _PENDING_FILE).unlink(missing_ok=True)
        remove_unfinished_fork(self._dir)
        folders = {self._dir, *fmt.run_folders(self._dir)}
        new_cells = [str(folder.relative_to(self._dir) / fmt.NEW_CELLS_FILE) for folder in folders]
        names = [*journal.own_files(self._dir), *new_cells]
        names = [name for name in names if (self._dir / name).exists()]
        if keep:
            aside = self._dir.with_name(f"{self._dir.name}-earlier-{secrets.token_hex(3)}")
            copy_files(names, self._dir, aside, os.replace)
        else:
            for name in names:
                (self._dir / name).unlink()

    def _version(self, name: str) -> tuple[int, int]:
        found = (self._dir / name).stat()
        return found.st_mtime_ns, found.st_size

    def open(self) -> None:
        try:
            super().open()
        except BaseException:
            self._upload.withdraw()
            raise
        finally:
            self._found = Download(self._bucket)  # Dropping the old download deletes its temporary copy.
        with contextlib.suppress(Exception):  # A writer of format 2 watches only this.
            self._bucket.remove([live.FORMAT_2_CLAIM])
        self._request_upload()
        # In an exit hook no thread can start, and `finishing` then does its work.
        self._thread = threading.Thread(target=self._keep_uploading, name="jaxlog-upload", daemon=True)
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    def save_soon(self, folders: Sequence[RunFolder] = ()) -> None:
        super().save_soon(folders)
        if folders:  # A backend has saved its ids. Without them, a resume elsewhere would start a second run.
            self.save(folders)
            self._request_upload()

    def flush(self, timeout: float | None = None) -> None:
        super().flush()
        if not self.folders:  # Another process is the writer.
            return
        with self._changed:  # An attempt that fails at once must already see that it is awaited.
            request = self._awaited = self._request_upload()
        seconds = self._timeout if timeout is None else min(timeout, self._timeout)
        # After one flush has timed out in an outage, later ones wait for one attempt only, so that training goes on.
        is_down = self._uploaded < self._given_up
        self._wait(lambda: (self._attempted if is_down else self._uploaded) >= request, seconds)
        self._awaited = 0
        if self._uploaded < request:
            self._given_up = request
            self._warn_of_outage()

    @contextlib.contextmanager
    def finishing(self, failed: bool, deadline: float) -> Iterator[None]:
        if not threading.main_thread().is_alive() and self._bucket.is_object_store:
            self._bucket.fs.loop.set_default_executor(_InlineExecutor())
        self._request_upload()  # The rows go first, as a slow mirror may use up the time.
        try:
            with super().finishing(failed, deadline):
                yield
        finally:
            with self._changed:
                self._is_last_requested = not self.unsaved
                request = self._request_upload()
            if self._thread.ident is None:
                self._attempt()
            seconds = max(deadline - time.monotonic(), _LEAST_CLOSE_SECONDS)
            if not self._wait(lambda: self._uploaded >= request, seconds):
                self._notify(
                    f"The upload to {self._upload.bucket} did not finish within close_timeout ({self._upload_error}). "
                    f"The whole run is in {self._dir}. To upload the rest, make a tracker with the same dir and "
                    "resume=True on this machine, and close it."
                )
            self._is_over = self._is_last_requested

    def _request_upload(self) -> int:
        """Wake the upload thread, and return the number of this request."""
        with self._changed:
            self._requested += 1
            self._changed.notify_all()
            return self._requested

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(is_done, min(seconds, threading.TIMEOUT_MAX / 2))

    def _keep_uploading(self) -> None:
        while not self._is_over:
            self._attempt()
            slowdown = min(1 + self._upload.patches // _PATCHES_PER_SLOWDOWN, _MOST_SLOWDOWN)
            is_awaited = self._is_last_requested or self._uploaded < self._awaited
            seconds = _RETRY_SECONDS if is_awaited else UPLOAD_SECONDS * slowdown
            self._wait(lambda: self._requested > self._attempted or self._is_over, seconds)

    def _attempt(self) -> None:
        with self._changed:
            request, is_last = self._requested, self._is_last_requested
        try:
            self._send(is_last)
        except Exception as error:  # Each client has errors of its own.
            self._upload_error = describe_error(error)
            self._upload.bucket.disconnect()
            if not is_last:
                self._warn_of_outage()
        else:
            self._uploaded, self._is_over = request, self._is_over or is_last
        with self._changed:
            self._attempted = request
            self._changed.notify_all()

    def _send(self, is_last: bool) -> None:
        folder = self._dir
        if folder != self._uploaded_dir:
            self._uploaded_dir = folder
            self._move_aside(f"The local copy of {self._upload.bucket} was lost")

        def is_ours() -> bool:
            return folder == self._dir and not self._is_displaced and not self._lock.is_displaced()

        # A preempted run stays as patches. Uploading the whole files at every preemption would cost time quadratic in
        # the length of the run.
        stays_live = is_last and self._upload.has_ordinary_files and self._is_preempted()
        while not (
            self._upload.finish(folder, is_ours, lambda name: self._restored.get(name) == self._version(name))
            if is_last and not stays_live
            else self._upload.send(folder, is_ours)
        ):
            bucket = self._upload.bucket
            if bucket.writer() is None and not bucket.holds_run():
                self._upload = Upload(bucket)
                self._notify(f"{bucket} was deleted while this run was writing to it, and is uploaded again.")
            else:
                self._move_aside(f"Another writer has taken over {bucket}")
        if is_last:
            (folder / _PENDING_FILE).unlink(missing_ok=True)

    def _move_aside(self, cause: str) -> None:
        """Upload to a new URL beside the given one from now on, and tell the user why."""
        self._setup.url = f"{self._bucket.url}-rescued-{secrets.token_hex(3)}"
        self._upload = Upload(Bucket(self._setup.url))
        self._notify(f"{cause}. The run there is left alone, and this one goes to {self._upload.bucket}.")

    def _warn_of_outage(self) -> None:
        before, self._last_failure = self._last_failure, time.monotonic()
        if self._last_failure > before + _QUIET_SECONDS:
            self._notify(
                f"Cannot upload to {self._upload.bucket} ({self._upload_error}). Training goes on, the rows are in "
                f"{self._dir}, and the upload will catch up."
            )


def _has_all_of(local: Path, uploaded: Path) -> bool:
    """Whether a run folder has everything that is in an earlier upload of it."""
    if fmt.is_manifest_lost(local):
        return False
    if len(fmt.read_manifest(local).resumes) > len(fmt.read_manifest(uploaded, lambda _: None).resumes):
        return True  # It was checked at a later start, which may have rewound it.
    times = step_times(local)
    others = set(journal.own_files(uploaded)) - {fmt.METRICS_FILE, fmt.MANIFEST_FILE}
    return all(times.get(step, -math.inf) >= when for step, when in step_times(uploaded).items()) and all(
        (local / name).stat().st_size >= (uploaded / name).stat().st_size for name in others
    )


class _InlineExecutor(ThreadPoolExecutor):
    """An executor that runs each call at once, on the calling thread.

    Once Python has begun to exit, a real thread pool takes no more work, but asyncio needs one to look up a host.
    """

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        result: Future[Any] = Future()
        try:
            result.set_result(fn(*args, **kwargs))
        except Exception as error:
            result.set_exception(error)
        return result
