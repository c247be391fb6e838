"""`FolderLock`, which keeps two processes from writing to the same run folder.

A tracker holds the lock while it is open, and so does `jaxlog sync` while it sends a run.
"""

import errno
import os
import sys
import weakref
from pathlib import Path

import filelock

from jaxlog_tracking.errors import RunExistsError
from jaxlog_tracking.runs import format as fmt

_held_locks: weakref.WeakSet["FolderLock"] = weakref.WeakSet()


class FolderLock:
    """An exclusive lock on a tracker's `dir` and the run folders in it.

    It is the operating system's lock on the file `.lock`, so it is released when its process dies.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None

    def check(self) -> None:
        """Raise if another writer holds the lock. This creates no file."""
        self._check_overlapping()
        _check_unlocked(self.folder)

    def acquire(self) -> None:
        """Take the lock, or raise at once if another writer holds it."""
        self._check_overlapping()
        self._descriptor = _open_locked(self.folder, os.O_CREAT)
        _held_locks.add(self)

    def is_displaced(self) -> bool:
        """Whether the folder that was locked has since been deleted, moved or replaced."""
        try:
            held = self._descriptor
            return held is not None and not os.path.samestat(
                os.fstat(held), os.stat(self.folder / fmt.LOCK_FILE)
            )
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError as error:  # NFS gives ESTALE for a file that another machine has deleted.
            return error.errno == errno.ESTALE

    def release(self) -> None:
        # The file is not removed, because two writers could then each lock a different file of the same name.
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = release

    def _check_overlapping(self) -> None:
        for folder in fmt.overlapping_folders(self.folder):
            _check_unlocked(folder)


def live_writer_error(folder: Path) -> RunExistsError:
    return RunExistsError(
        f"Another tracker is writing to {folder}. Close it or end its process, or choose another dir or name."
    )


def _check_unlocked(folder: Path) -> None:
    if (folder / fmt.LOCK_FILE).exists():
        os.close(_open_locked(folder, 0))


def _open_locked(folder: Path, flags: int) -> int:
    descriptor = os.open(folder / fmt.LOCK_FILE, os.O_RDWR | flags, 0o666)
    try:
        is_ours = filelock.lock_descriptor(descriptor, blocking=False)
    except OSError:  # Some cluster file systems have no locks, and training must work there too.
        is_ours = True
    if not is_ours:
        os.close(descriptor)
        raise live_writer_error(folder)
    return descriptor


def _release_in_forked_child() -> None:
    # A forked child shares the lock, and would keep it after the parent's death.
    for lock in list(_held_locks):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_in_forked_child)
