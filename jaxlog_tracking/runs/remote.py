"""Reading a run at an fsspec URL, such as `s3://bucket/run`.

`Bucket` wraps the storage client, and `upload.py` writes through it too. `Download` keeps a temporary copy of the run,
and `local_copy` gives readers its path, so that they only ever read local files.

A finished run is stored as an ordinary folder. A live or killed one also has `.live/` (`live.py`), with patches to
apply to the ordinary files.

No row depends on a call having done what it reported. Uploads and deletes are checked, an empty listing is asked for
again, and patches that outlive their run's end are recognised by its `run.json`.
"""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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
from jaxlog_tracking.runs import journal, live
from jaxlog_tracking.runs.edits import Edit
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.runs.places import folder_name
from jaxlog_tracking.runs.sources.events import is_event_file

# A client may retry for minutes before it admits that nobody answers.
REACH_SECONDS = 20.0
_ATTEMPTS = 5

T = TypeVar("T")


class Version(NamedTuple):
    """An object's size, and a text that changes when the object does."""

    size: int | None
    text: str


class Bucket:
    """The objects below one URL, by their relative names. `str` gives the URL without credentials."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._fs: Any = None
        # Only the clients of object stores are asynchronous. In such a store an object appears whole, so it needs no
        # temporary name, and `makedirs` must be avoided because it could create a bucket.
        self.is_object_store = bool(self.fs.async_impl)

    @property
    def fs(self) -> Any:
        """The client, which is made anew after `disconnect`."""
        if (fs := self._fs) is not None:
            return fs
        fsspec = import_extra("fsspec", "buckets")
        try:
            # An instance of our own, since we empty its cache of listings.
            fs, self.root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        except ImportError as error:
            raise JaxLogImportError(
                f"{self} needs a package that is missing ({error}). For s3:// that is s3fs, and for gs:// gcsfs."
            ) from error
        except Exception as error:
            raise JaxLogValueError(f"Cannot open {self}: {without_login(str(error))}") from error
        self._fs = fs
        return fs

    def disconnect(self) -> None:
        """Call this after any error. A client keeps the credentials that it first found, even once expired."""
        self._fs = None

    def __str__(self) -> str:
        return without_login(self.url)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else str(self.root)

    def entries(self, folder: str) -> dict[str, Any]:
        """The client's details of each file and folder directly in `folder`, from a fresh listing."""
        # A listing that is wrongly empty would have a new run written over an old one.
        listing = self._list(folder) or self._list(folder)
        own = (info for info in listing if info["name"].strip("/") != self.path(folder).strip("/"))
        return {f"{folder}/{info['name'].rstrip('/').rpartition('/')[2]}".lstrip("/"): info for info in own}

    def _list(self, folder: str) -> Any:
        self.fs.invalidate_cache()
        try:
            return self.fs.ls(self.path(folder), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def own_files(self, folder: str = "") -> dict[str, Version]:
        """The run's ordinary files.

        Only the run's own folders are listed, so a large tree of checkpoints costs nothing.
        """
        found: dict[str, Version] = {}
        for name, info in self.entries(folder).items():
            if info["type"] == "directory" and fmt.OWN_FOLDER.fullmatch(name):
                found |= self.own_files(name)
            elif fmt.is_own_file(name):
                found[name] = Version(info.get("size"), str(info))
        return found

    def writer(self) -> str | None:
        """The id of the writer that may add patches, if there is one."""
        claims = live.claims_among(listing := self.entries(live.CLAIMS_DIR))
        # Outside an object store, a kill can leave a claim empty. It still outranks the earlier ones.
        if claims and not self.is_object_store and listing[claims[-1]].get("size") == 0:
            return ""
        claims = claims or [name for name in self.entries(live.LIVE_DIR) if name == live.FORMAT_2_CLAIM]
        return self.read(claims[-1]).decode() if claims else None

    def next_generation(self) -> int:
        """One more than that of any writer who has left a claim or a patch."""
        names = live.claims_among(self.entries(live.CLAIMS_DIR)) + live.patches_among(
            self.entries(live.LIVE_DIR)
        )
        return 1 + max(map(live.generation_of, names), default=-1)

    def holds_run(self) -> bool:
        # Media go up before the patch that names them, so on their own they are no run.
        has_patches = bool(live.patches_among(self.entries(live.LIVE_DIR)))
        return has_patches or not all(map(journal.is_media, self.own_files()))

    def read(self, name: str) -> bytes:
        """The bytes of an object that is known to have some."""
        self.fs.invalidate_cache()
        if not (data := self.fs.cat_file(self.path(name))):
            raise OSError(f"{name} came back empty")
        return bytes(data)

    def glob(self, pattern: str) -> list[str]:
        self.fs.invalidate_cache()
        root = str(self.root).strip("/")
        return [name.strip("/").removeprefix(root).lstrip("/") for name in self.fs.glob(self.path(pattern))]

    def put(self, name: str, source: bytes | Path) -> None:
        """Upload bytes or a local file, so that readers see all of it or none, and check that it has arrived."""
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
        self.fs.invalidate_cache()
        if self.fs.size(path) != (len(source) if isinstance(source, bytes) else source.stat().st_size):
            raise OSError(f"{name} did not arrive whole")

    def put_again(self, name: str, source: Path) -> None:
        """`put` for an object that may exist. The old one may have the same size, so the new one is read back."""
        self.put(name, source)
        if self.fs.cat_file(self.path(name)) != source.read_bytes():
            raise OSError(f"{name} was not replaced")

    def create(self, name: str, data: bytes) -> bool:
        """Store an object unless there is one of that name. Returns whether it now holds `data`."""
        path = self.path(name)
        # What counts is the object that is there afterwards: a retry may collide with its own first attempt.
        with contextlib.suppress(Exception):
            if self.is_object_store:
                self.fs.pipe_file(path, data, mode="create")
            else:
                self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                with self.fs.open(path, "xb") as file:
                    file.write(data)
        if name not in self.entries(name.rpartition("/")[0]):  # Not every store takes a condition.
            self.put(name, data)
        return self.read(name) == data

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

    def remove(self, names: Collection[str]) -> None:
        """Delete objects, and raise if any is left. s3fs's `rm` ignores the errors for single objects."""

        def left() -> list[str]:
            folders = {name.rpartition("/")[0] for name in names}
            return sorted(set(names) & {name for folder in folders for name in self.entries(folder)})

        if names and self.is_object_store and not re.search(r"[*?[]", self.root):
            with contextlib.suppress(Exception):
                self.fs.rm([*map(self.path, names)])
        for name in left():
            self.fs.rm_file(self.path(name))
        if stayed := left():
            raise OSError(f"{stayed[0]} could not be deleted")

    def remove_patches(self, last_generation: int) -> None:
        """Patch 0 goes last. While any other is left, readers need it to tell that they are all leftovers."""
        names = live.patches_among(self.entries(live.LIVE_DIR))
        names = [name for name in names if live.generation_of(name) <= last_generation]
        first = [name for name in names if name.startswith(live.patch_name(0, ""))]
        self.remove(names[len(first) :])
        self.remove(first)

    def remove_empty_folders(self) -> None:
        """Remove what is left of `.live/` in a store that has real folders."""
        for name in () if self.is_object_store else (live.CLAIMS_DIR, live.LIVE_DIR):
            with contextlib.suppress(OSError):
                self.fs.rmdir(self.path(name))

    def check_reachable(self) -> None:
        def reach() -> None:
            if not self.entries("") and self.is_object_store and "://" not in self.root:
                try:
                    self.fs.info(name := self.root.partition("/")[0])
                except FileNotFoundError:
                    # So gcsfs also answers for an empty bucket, unless it may read the bucket's settings.
                    self.fs.ls(name)
                except OSError:
                    pass  # Permission to use one prefix may not include permission to ask about its bucket.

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
            self.disconnect()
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
        damage: If the copy lacks rows that the run had, the reason.
    """

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self._temporary = bucket, tempfile.mkdtemp(prefix="jaxlog-")
        weakref.finalize(self, _remove_folder, self._temporary, os.getpid())
        self._objects = Path(self._temporary, "objects")
        self.folder = Path(self._temporary, "copy", folder_name(str(bucket).rpartition("/")[2]))
        self.files: dict[str, Version] = {}
        self.patches: list[str] = []
        self.damage: str | None = None
        self._live: set[str] = set()  # the names in `.live/` at the last refresh
        self._fetched: dict[str, Version] = {}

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
        listing = self.bucket.entries(live.LIVE_DIR)
        wanted = [*live.chain_among(listing)[0], *live.edits_among(listing)]
        self._fetch({name: Version(listing[name].get("size"), "") for name in wanted})
        files = self.bucket.own_files()
        if before != {name: version for name, version in files.items() if not journal.is_media(name)}:
            return False
        if (files, set(listing)) != (self.files, self._live):
            media = files.keys() - before
            self._get({name: files[name] for name in media - self.files.keys()}, self.folder)
            self._assemble(before, listing, media)
            self.files, self._live = files, set(listing)
        return True

    def _fetch(self, versions: Mapping[str, Version]) -> None:
        new = {name: version for name, version in versions.items() if self._fetched.get(name) != version}
        self._fetched = {name: version for name, version in self._fetched.items() if name not in new}
        self._get(new, self._objects)
        self._fetched |= new

    def _get(self, versions: Mapping[str, Version], folder: Path) -> None:
        self.bucket.get({name: folder / name for name in versions})
        for name, version in versions.items():
            if version.size not in (None, (folder / name).stat().st_size):
                raise FileNotFoundError(f"{name} is no longer as it was listed")

    def _assemble(self, files: Collection[str], listing: Collection[str], media: set[str]) -> None:
        def read(name: str) -> bytes:
            return (self._objects / name).read_bytes()

        chain, has_gap = live.chain_among(listing)
        patches = list(itertools.takewhile(lambda name: journal.is_intact(read(name)), chain))
        damage = f"patch {len(patches)} is missing or cut short" if has_gap or patches != chain else None
        with tempfile.TemporaryDirectory(dir=self._temporary) as scratch:
            copy_files(files, self._objects, draft := Path(scratch, "patched"))
            if not journal.apply(map(read, patches), draft):
                damage = damage or "a file that its patches build on is cut short"
            if (patches or damage) and self._are_leftovers(patches, listing, files, draft):
                copy_files(files, self._objects, draft := Path(scratch, "plain"))
                patches, damage = [], None
            for name in live.edits_among(listing):
                Edit.from_bytes(read(name)).apply(draft)
            names = journal.own_files(draft)
            for name in set(journal.own_files(self.folder)).difference(names, media):
                (self.folder / name).unlink()
            copy_files(names, draft, self.folder, os.replace)
        self.patches, self.damage = patches, damage

    def _are_leftovers(
        self, patches: Collection[str], listing: Collection[str], files: Collection[str], patched: Path
    ) -> bool:
        """Whether the ordinary files already have all that the patches lead to, so that those could only cut them.

        A writer uploads `run.json` last. So the files are final for every start of the run that it records.
        """
        manifests = [name for name in journal.own_files(patched) if name.endswith(fmt.MANIFEST_FILE)]
        if not manifests or not set(manifests) <= set(files):
            return False
        if (
            not patches
        ):  # Without patch 0, only the claims tell. A writer that has finished has removed its own.
            last = max(map(live.generation_of, live.patches_among(listing)))
            claims = live.claims_among(self.bucket.entries(live.CLAIMS_DIR))
            return live.FORMAT_2_CLAIM not in listing and all(
                live.generation_of(name) > last for name in claims
            )
        starts = ((_starts(patched / name), _starts(self._objects / name)) for name in manifests)
        return all(own and own == final[: len(own)] for own, final in starts)


def _starts(manifest: Path) -> list[dict[str, Any]]:
    """The starts that a `run.json` records, without what a tracker adds to them later. A damaged file has none."""
    try:
        fields = json.loads(manifest.read_bytes())
    except ValueError:
        return []
    starts = [fields.get("origin", {}), *fields.get("resumes", ())]
    return [start | {"devices": None, "processes": None} for start in starts]


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child runs its parent's exit hooks.
        shutil.rmtree(folder, ignore_errors=True)


def copy_files(
    names: Iterable[str], source: Path, target: Path, copy: Callable[[Path, Path], object] = shutil.copyfile
) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        copy(source / name, target / name)


# By process, since a client cannot be used in a forked child, and by URL.
_downloads: dict[tuple[int, str], Download] = {}


def download_of(url: str) -> Download:
    """The one download of a tracker's `dir`. It lasts as long as the process, since a `Run` reads media when asked."""
    key = os.getpid(), url
    return _downloads.get(key) or _downloads.setdefault(key, Download(Bucket(url)))


def downloaded_from(path: Path) -> str | None:
    """If `path` is in a download, as the `path` of a `Run` may be, the URL that it stands for."""
    for download in list(_downloads.values()):
        if path.is_relative_to(download.folder):
            return "/".join([download.bucket.url, *path.relative_to(download.folder).parts])
    return None


def url_of(path: str | os.PathLike[str]) -> str | None:
    """The URL through which `path` has to be read, if it is one or is an unfinished run on a mounted bucket."""
    return path if fmt.is_url(path) else live.url_of_folder(Path(os.path.expanduser(path)))


def local_copy(url: str) -> Path:
    """The path of an up-to-date copy of the tracker's `dir`, the run or the CSV file at a URL."""
    top, inner = fmt.split_url(url)
    download = download_of(top)
    bucket, path = download.bucket, download.folder / inner
    # After an earlier read, the client's credentials may have expired. The second attempt has a new client.
    for may_retry in (download.folder.exists(), False):
        with contextlib.suppress(*[JaxLogOSError] * may_retry):
            bucket.check_reachable()
            download.refresh()
            break
    if download.damage:
        warn(f"The run at {bucket} is read only in part, because {download.damage}.")
    if (path.is_file() and inner) or fmt.run_folders(path):
        return path
    with bucket.explaining("read"):
        if bucket.fs.isfile(bucket.path(inner)):
            bucket.get({inner: path})
        elif names := [name for name in bucket.entries(inner) if is_event_file(name.rpartition("/")[2])]:
            bucket.get({name: download.folder / name for name in names})
        else:
            raise RunNotFoundError(f"There is no run at {without_login(url)}.")
    return path


def send_edit(url: str, edit: Edit) -> None:
    """Edit the run at a URL, which may be live.

    The edit is stored as an object of its own, which readers apply and the run's writer takes in as it finishes. If
    there is no writer, that is done here.
    """
    top, inner = fmt.split_url(url)
    download = download_of(top)
    bucket, edit = download.bucket, replace(edit, replica=inner.removesuffix(fmt.METRICS_FILE).rstrip("/"))
    with bucket.explaining("write to"):
        bucket.put(live.new_edit_name(), edit.to_bytes())
        edits = live.edits_among(bucket.entries(live.LIVE_DIR))
        download.refresh()
        if download.patches or download.damage or bucket.writer() is not None:
            return
        for name in download.files:
            if name.endswith(fmt.MANIFEST_FILE):
                bucket.put_again(name, download.folder / name)
        if bucket.writer() is None:  # One that has begun meanwhile may have read the old file.
            bucket.remove(edits)
            bucket.remove_empty_folders()


@contextlib.contextmanager
def uploading_changes(path: str | os.PathLike[str]) -> Iterator[None]:
    """If `path` is a URL that has been read, upload the files of its copy that the block changes."""
    if (url := url_of(path)) is None:
        yield
        return
    download = download_of(fmt.split_url(url)[0])

    def versions() -> set[tuple[str, int, int]]:
        found = {name: (download.folder / name).stat() for name in journal.own_files(download.folder)}
        return {(name, stat.st_mtime_ns, stat.st_size) for name, stat in found.items()}

    before = versions()
    try:
        yield
    finally:
        changed = sorted(name for name, _, _ in versions() - before)
        if not download.files or download.patches or download.damage:
            warn(
                f"{download.bucket} is an unfinished run or a CSV file on its own, so nothing is written to it. "
                "Another sync will not know what this one has sent."
            )
        else:
            with download.bucket.explaining("write to"):
                for name in changed:
                    download.bucket.put_again(name, download.folder / name)
        download.files = {}  # The copy has changed, so the next `refresh` must rebuild it.
