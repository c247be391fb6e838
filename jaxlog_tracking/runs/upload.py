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
from jaxlog_tracking.runs import journal
from jaxlog_tracking.runs.folder import RunFolder
from jaxlog_tracking.runs.remote import (
    LIVE_DIR,
    WRITER_FILE,
    Bucket,
    Download,
    copy_files,
    describe_error,
    patch_name,
)
from jaxlog_tracking.runs.resume import FolderSetup, Progress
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
# This file is in the local copy until everything is uploaded. It holds the writer's id.
_PENDING_FILE = ".uploading"


class Upload:
    """The uploads of one writer to one URL.

    A bucket has no locks. Instead, each writer stores its id there and checks it before each upload. So the latest
    writer wins, and an earlier one notices that it has been replaced.

    Args:
        earlier: The id of the writer before this one. The new id sorts after it.
    """

    def __init__(self, bucket: Bucket, earlier: str | None = None) -> None:
        generation = (earlier or "").partition("-")[0]
        self.bucket, self.id = (
            bucket,
            f"{int(generation) + 1 if generation.isdecimal() else 0:06}-{secrets.token_hex(4)}",
        )
        self.patches, self.is_claimed = 0, False
        self._differ, self._unsent = journal.Differ(), b""
        self._files: set[str] = set()
        self._has_final_files = False

    @property
    def has_ordinary_files(self) -> bool:
        return not all(map(journal.is_media, self._files))

    def claim(self) -> None:
        """Store this writer's id at the URL, which takes the run over from any earlier writer."""
        self.bucket.put(WRITER_FILE, self.id.encode())
        self.is_claimed = True

    def go_on_from(self, found: Download) -> None:
        """Continue from what the URL already holds, so that only later changes are sent."""
        if not found.patches:
            self.bucket.remove_patches()  # A kill while they were being removed can leave later ones.
        self._differ.start_from(found.folder)
        self.patches, self._files = len(found.patches), set(found.files)

    def send(self, folder: Path, is_ours: Callable[[], bool]) -> bool:
        """Upload new media and a patch. Returns false if the URL no longer has this writer's id.

        `is_ours` says whether the local folder is still the one that the tracker writes.
        """
        if not self.is_claimed:
            self.claim()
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
                self.bucket.put(patch_name(self.patches, self.id), self._unsent)
                self.patches, self._unsent, self._has_final_files = self.patches + 1, b"", False
        return True

    def finish(self, folder: Path, unchanged: Callable[[str], bool]) -> bool:
        """After the last `send`, upload the ordinary files and remove the patches. Returns false as `send` does.

        `unchanged` says whether a file is as it was downloaded, and so can be skipped.
        """
        if not self._has_final_files:
            names = journal.own_files(folder)
            # `run.json` goes last, so that it says "finished" only of files that are all there.
            for name in sorted(names, key=lambda name: name.endswith(fmt.MANIFEST_FILE)):
                if not journal.is_media(name) and not (name in self._files and unchanged(name)):
                    if self.bucket.writer() != self.id:
                        return False
                    self.bucket.put(name, folder / name)
            self.bucket.remove(self.bucket.own_files().keys() - names)
            self._has_final_files = True
        if self.bucket.writer() == self.id:
            self.bucket.remove_patches()
            self.bucket.remove([WRITER_FILE])
            if not self.bucket.is_object_store:
                with contextlib.suppress(OSError):
                    self.bucket.fs.rmdir(self.bucket.path(LIVE_DIR))
        return True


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
                if not self._setup.overwrite and self._bucket.holds_run():
                    raise RunExistsError(
                        f"{self._bucket} already holds a run. Pass resume=True to continue it, overwrite=True to "
                        "replace it, or another dir or name."
                    )
                return [Progress()]
            self._found.refresh()
            folder = self._dir if self._is_local_copy_ahead(self._bucket.writer()) else self._found.folder
        try:
            return self._setup.at(folder).inspect()
        except JaxLogValueError as error:
            raise JaxLogValueError(str(error).replace(str(self._found.folder), str(self._bucket))) from None

    def _is_local_copy_ahead(self, writer: str | None) -> bool:
        """Whether the URL's last writer wrote this local copy, which then has all the rows, and perhaps more."""
        pending = self._dir / _PENDING_FILE
        is_copy = bool(fmt.run_folders(self._dir))
        return is_copy and pending.exists() and pending.read_text() == writer

    def _prepare(self) -> None:
        """Take over the URL, and fill the local folder from it unless the local copy is ahead."""
        bucket, found, pending = self._bucket, self._found, self._dir / _PENDING_FILE
        with bucket.explaining("write to"):
            earlier = bucket.writer()
            is_ahead = self._setup.resume and self._is_local_copy_ahead(earlier)
            self._upload = Upload(bucket, earlier)
            self._upload.claim()
            if is_ahead:
                fmt.write_whole(pending, self._upload.id.encode())
            if self._setup.overwrite:
                bucket.remove_patches()
                bucket.remove(bucket.own_files())
            found.refresh()
            self._upload.go_on_from(found)
        if not is_ahead:
            self._clear_local_copy(keep=pending.exists())
            names = journal.own_files(found.folder)
            copy_files(names, found.folder, self._dir, shutil.move)
            self._restored = {} if found.patches else {name: self._version(name) for name in names}
            fmt.write_whole(pending, self._upload.id.encode())
        self._found = Download(bucket)  # Dropping the old download deletes its temporary copy.

    def _clear_local_copy(self, keep: bool) -> None:
        """Remove the run's local files. With `keep`, move them aside, as they may hold rows never uploaded."""
        (self._dir / _PENDING_FILE).unlink(missing_ok=True)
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
        super().open()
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
        while not self._upload.send(folder, is_ours) or (
            is_last
            and not stays_live
            and not self._upload.finish(folder, lambda name: self._restored.get(name) == self._version(name))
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
