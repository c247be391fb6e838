"""Reading a run at an fsspec URL, such as `s3://bucket/run`.

`Bucket` wraps the storage client, and `upload.py` writes through it too. `Download` keeps a temporary copy of the run,
and `local_copy` gives readers its path, so that they only ever read local files.

A finished run is stored as an ordinary folder. A live or killed one also has `.live/`, with numbered patches
(`journal.py`) to apply to the ordinary files, and the id of the one writer that may add patches.
"""

import contextlib
import functools
import os
import re
import secrets
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from jaxlog_tracking.errors import (
    JaxLogError,
    JaxLogImportError,
    JaxLogOSError,
    JaxLogValueError,
    RunNotFoundError,
    import_extra,
    warn,
)
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import journal
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.runs.resume import folder_name, is_url

LIVE_DIR = ".live"
WRITER_FILE = f"{LIVE_DIR}/writer"
# A client may retry for minutes before it admits that nobody answers.
REACH_SECONDS = 20.0
_PATCH = re.compile(rf"{re.escape(LIVE_DIR)}/([0-9]+)-([0-9]+-[0-9a-f]+)")
_ATTEMPTS = 5

T = TypeVar("T")


def patch_name(number: int, writer: str) -> str:
    return f"{LIVE_DIR}/{number:08}-{writer}"


def patches_among(names: Iterable[str]) -> list[str]:
    """The names of the patches to apply: those numbered from 0 without a gap, in order.

    A writer that another has taken over from may still have added a patch. Its id is the older one, so it is left out.
    """
    found = {int(match[1]): match for name in sorted(names) if (match := _PATCH.fullmatch(name))}
    chain: list[str] = []
    while (match := found.get(len(chain))) and (not chain or match[2] >= chain[-1].partition("-")[2]):
        chain.append(match[0])
    return chain


class Bucket:
    """The objects below one URL, by their relative names. `str` gives the URL without credentials."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        fsspec = import_extra("fsspec", "buckets")
        try:
            # An instance of our own, since we empty its cache of listings.
            self.fs, self.root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        except ImportError as error:
            raise JaxLogImportError(
                f"{self} needs a package that is missing ({error}). For s3:// that is s3fs, and for gs:// gcsfs."
            ) from error
        except Exception as error:
            raise JaxLogValueError(f"Cannot open {self}: {without_login(str(error))}") from error
        # Only the clients of object stores are asynchronous. In such a store an object appears whole, so it needs no
        # temporary name, and `makedirs` must be avoided because it could create a bucket.
        self.is_object_store = bool(self.fs.async_impl)

    def __str__(self) -> str:
        return without_login(self.url)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else str(self.root)

    def entries(self, folder: str) -> dict[str, Any]:
        """The client's details of each file and folder directly in `folder`, from a fresh listing."""
        self.fs.invalidate_cache()
        try:
            listing = self.fs.ls(self.path(folder), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        own = (info for info in listing if info["name"].strip("/") != self.path(folder).strip("/"))
        return {f"{folder}/{info['name'].rstrip('/').rpartition('/')[2]}".lstrip("/"): info for info in own}

    def own_files(self, folder: str = "") -> dict[str, str]:
        """The run's ordinary files, each with a version: a text that changes when the file does.

        Only the run's own folders are listed, so a large tree of checkpoints costs nothing.
        """
        found: dict[str, str] = {}
        for name, info in self.entries(folder).items():
            if info["type"] == "directory" and fmt.OWN_FOLDER.fullmatch(name):
                found |= self.own_files(name)
            elif fmt.is_own_file(name):
                found[name] = str(info)
        return found

    def writer(self) -> str | None:
        """The id of the writer that may add patches, if there is one."""
        self.fs.invalidate_cache()
        try:
            return str(self.fs.cat_file(self.path(WRITER_FILE)).decode())
        except FileNotFoundError:
            return None

    def holds_run(self) -> bool:
        return bool(patches_among(self.entries(LIVE_DIR)) or self.own_files())

    def glob(self, pattern: str) -> list[str]:
        self.fs.invalidate_cache()
        root = str(self.root).strip("/")
        return [name.strip("/").removeprefix(root).lstrip("/") for name in self.fs.glob(self.path(pattern))]

    def put(self, name: str, source: bytes | Path) -> None:
        """Upload bytes or a local file, so that readers see all of it or none."""
        send = (
            self.fs.pipe_file
            if isinstance(source, bytes)
            else lambda to, _: self.fs.put_file(str(source), to)
        )
        path = self.path(name)
        if self.is_object_store:
            send(path, source)
        else:
            self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            send(draft := f"{path}.{secrets.token_hex(3)}.tmp", source)
            self.fs.mv(draft, path)

    def get(self, targets: Mapping[str, Path]) -> None:
        """Download these objects, many at a time where the client can."""
        for start in range(0, len(names := list(targets)), 16):
            batch = names[start : start + 16]
            # Unlike `get` and `cat`, `cat_ranges` does not treat `*`, `?` or `[` in a path as a glob.
            nothing = [None] * len(batch)
            for name, data in zip(
                batch, self.fs.cat_ranges([*map(self.path, batch)], nothing, nothing), strict=True
            ):
                if isinstance(data, BaseException):
                    raise data
                targets[name].parent.mkdir(parents=True, exist_ok=True)
                targets[name].write_bytes(data)

    def remove(self, names: Iterable[str]) -> None:
        paths = [self.path(name) for name in names]
        if paths and self.is_object_store and not re.search(r"[*?[]", self.root):
            self.fs.rm(paths)
        else:
            for path in paths:
                self.fs.rm_file(path)

    def remove_patches(self) -> None:
        """Remove patch 0 first. Readers then ignore the rest, so to them all patches go at once."""
        names = sorted(filter(_PATCH.fullmatch, self.entries(LIVE_DIR)))
        first = [name for name in names if name.startswith(patch_name(0, ""))]
        self.remove(first)
        self.remove(names[len(first) :])

    def check_reachable(self) -> None:
        def reach() -> None:
            if not self.entries("") and self.is_object_store and "://" not in self.root:
                # Permission to use one prefix may not include permission to ask about its bucket.
                with contextlib.suppress(PermissionError):
                    self.fs.info(self.root.partition("/")[0])

        with self.explaining("reach"):
            _within(REACH_SECONDS, reach)

    @contextlib.contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Turn any error of the client into one that names the URL and what was being done."""
        try:
            yield
        except JaxLogError:
            raise
        except Exception as error:  # Each client has errors of its own.
            raise JaxLogOSError(
                f"Cannot {verb} {self} ({describe_error(error)}). Check that the bucket exists, the network, and your "
                "credentials."
            ) from error


def describe_error(error: BaseException) -> str:
    return without_login(f"{type(error).__name__}: {error}")


def _within(seconds: float, call: Callable[[], T]) -> T:
    """The result of `call`, or a `TimeoutError` after `seconds`. The call is then left running on its thread."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run, name="jaxlog-reach", daemon=True).start()
    except RuntimeError:  # In an exit hook no thread can start.
        run()
    try:
        result.exception(seconds)
    except TimeoutError:
        raise TimeoutError(f"no answer within {seconds:g} s") from None
    return result.result()


class Download:
    """A temporary copy of the run at a URL. Each `refresh` fetches only the objects that are new.

    Attributes:
        folder: The copy, an ordinary run folder.
        files: The ordinary files that it was made from, as `Bucket.own_files` gives them.
        patches: The patches that were applied to those.
    """

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self._temporary = bucket, tempfile.mkdtemp(prefix="jaxlog-")
        weakref.finalize(self, _remove_folder, self._temporary, os.getpid())
        self._objects = Path(self._temporary, "objects")
        self.folder = Path(self._temporary, "copy", folder_name(str(bucket).rpartition("/")[2]))
        self.files: dict[str, str] = {}
        self.patches: list[str] = []
        self._fetched: dict[str, str] = {}

    def refresh(self) -> None:
        with self.bucket.explaining("read"):
            for _ in range(_ATTEMPTS):
                with contextlib.suppress(FileNotFoundError):  # A writer that finishes removes its patches.
                    if self._try_refresh():
                        return
            raise OSError("it kept changing while it was read")

    def _try_refresh(self) -> bool:
        """Bring the copy up to date. Returns false if the ordinary files changed while they were being read."""
        before = {
            name: version for name, version in self.bucket.own_files().items() if not journal.is_media(name)
        }
        self._fetch(before)
        # List the patches after reading the files. If one of those was already the finished file, the writer had sent
        # its last patch, so this list is complete.
        patches = patches_among(self.bucket.entries(LIVE_DIR))
        self._fetch(dict.fromkeys(patches, ""))
        files = self.bucket.own_files()
        if before != {name: version for name, version in files.items() if not journal.is_media(name)}:
            return False
        if (files, patches) != (self.files, self.patches):
            media = files.keys() - before
            self.bucket.get({name: self.folder / name for name in media - self.files.keys()})
            self._assemble(before, patches, media)
            self.files, self.patches = files, patches
        return True

    def _fetch(self, versions: Mapping[str, str]) -> None:
        new = {name: version for name, version in versions.items() if self._fetched.get(name) != version}
        self.bucket.get({name: self._objects / name for name in new})
        self._fetched |= new

    def _assemble(self, files: Iterable[str], patches: Iterable[str], media: set[str]) -> None:
        with tempfile.TemporaryDirectory(dir=self._temporary) as draft:
            copy_files(files, self._objects, Path(draft))
            journal.apply(((self._objects / name).read_bytes() for name in patches), Path(draft))
            names = journal.own_files(Path(draft))
            for name in set(journal.own_files(self.folder)).difference(names, media):
                (self.folder / name).unlink()
            copy_files(names, Path(draft), self.folder, os.replace)


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child runs its parent's exit hooks.
        shutil.rmtree(folder, ignore_errors=True)


def copy_files(
    names: Iterable[str], source: Path, target: Path, copy: Callable[[Path, Path], object] = shutil.copyfile
) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        copy(source / name, target / name)


@functools.cache
def _download_of(url: str) -> Download:
    """The one download of a URL. It lasts as long as the process, since a `Run` reads its media only when asked."""
    return Download(Bucket(url))


def local_copy(url: str) -> Path:
    """The path of an up-to-date copy of the tracker's `dir`, the run or the CSV file at a URL."""
    top, inner = fmt.split_url(url)
    download = _download_of(top)
    bucket, path = download.bucket, download.folder / inner
    bucket.check_reachable()
    download.refresh()
    if (path.is_file() and inner) or fmt.run_folders(path):
        return path
    with bucket.explaining("read"):
        if not bucket.fs.isfile(bucket.path(inner)):
            raise RunNotFoundError(f"There is no run at {without_login(url)}.")
        bucket.get({inner: path})
    return path


@contextlib.contextmanager
def uploading_changes(path: str | os.PathLike[str]) -> Iterator[None]:
    """If `path` is a URL that has been read, upload the files of its copy that the block changes."""
    if not is_url(path):
        yield
        return
    download = _download_of(fmt.split_url(str(path))[0])

    def versions() -> set[tuple[str, int, int]]:
        found = {name: (download.folder / name).stat() for name in journal.own_files(download.folder)}
        return {(name, stat.st_mtime_ns, stat.st_size) for name, stat in found.items()}

    before = versions()
    try:
        yield
    finally:
        changed = sorted(name for name, _, _ in versions() - before)
        if not download.files or download.patches:
            warn(
                f"{download.bucket} is an unfinished run or a CSV file on its own, so nothing is written to it. "
                "Another sync will not know what this one has sent."
            )
        else:
            with download.bucket.explaining("write to"):
                for name in changed:
                    download.bucket.put(name, download.folder / name)
        download.files = {}  # The copy has changed, so the next `refresh` must rebuild it.
