"""One writer to a run folder. The operating system holds the lock, so it ends with its process."""

import errno
import os
import sys
import weakref
from pathlib import Path

from jaxlog_tracking.errors import RunExistsError
from jaxlog_tracking.runs.format import LOCK_FILE

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


_held: weakref.WeakSet["FolderLock"] = weakref.WeakSet()


class FolderLock:
    """The lock of a run folder, or of a folder of replicas, which covers them all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None

    def check(self) -> None:
        """Raise if there is a live writer. Creates nothing."""
        self._check_relatives()
        _probe(self.folder)

    def acquire(self) -> None:
        self._check_relatives()
        self._descriptor = _open_locked(self.folder, os.O_CREAT)
        _held.add(self)

    def release(self) -> None:
        # The file stays: removing it would let two writers lock two different files.
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = release

    def _check_relatives(self) -> None:
        if self.folder.name.startswith("replica_"):
            _probe(self.folder.parent)
        for path in self.folder.glob(f"replica_*/{LOCK_FILE}"):
            _probe(path.parent)


def live_writer_error(folder: Path) -> RunExistsError:
    return RunExistsError(
        f"Another tracker is writing to {folder}. Close it or end its process, or choose another dir or name."
    )


def _probe(folder: Path) -> None:
    if (folder / LOCK_FILE).exists():
        os.close(_open_locked(folder, 0))


def _open_locked(folder: Path, flags: int) -> int:
    descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | flags, 0o666)
    try:
        _lock(descriptor)
    except OSError as error:
        # Other errors come from cluster file systems without locks, where training must still work.
        if error.errno in (errno.EAGAIN, errno.EACCES):
            os.close(descriptor)
            raise live_writer_error(folder) from None
    return descriptor


def _leave_to_parent() -> None:
    # A forked child shares the lock, and would keep it after the parent's death.
    for lock in list(_held):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_to_parent)
