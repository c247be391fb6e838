"""Finding and reading all the runs below folders, globs and URLs.

`read_all` turns each argument into places with `_search`, and reads each with the caller's function. A run that cannot
be read is a warning, and does not stop the rest. Disks and buckets share one `_walk`, and differ only in how they list
a folder. `run_names` then gives the runs names that tell them apart.
"""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from jaxlog_tracking.errors import (
    JaxLogError,
    JaxLogTypeError,
    JaxLogValueError,
    RunNotFoundError,
    warn,
)
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import sources
from jaxlog_tracking.runs.format import is_url
from jaxlog_tracking.runs.live import LIVE_DIR, patches_among, url_of_folder
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.runs.reader import explaining_os_errors, no_such_path, run_paths
from jaxlog_tracking.runs.remote import Bucket
from jaxlog_tracking.runs.sources import events, json_lines, wandb_folder

_RUN_FILES = {fmt.MANIFEST_FILE, fmt.METRICS_FILE, fmt.MEDIA_FILE}
_RUN_FOLDERS = {fmt.MEDIA_DIR, fmt.BACKUP_DIR, fmt.TENSORBOARD_DIR, fmt.WANDB_DIR}
_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")

T = TypeVar("T")
U = TypeVar("U")


class _Listing(NamedTuple):
    """What a folder holds. `is_run` is also true for a folder of replicas."""

    is_run: bool
    has_events: bool
    folders: list[str]


@dataclass(frozen=True)
class Found(Generic[T]):
    """What was read at one place.

    Attributes:
        place: The path or URL, without credentials.
        replicas: The result for each replica, or the only result of a run that has none. The seeds in one file count
            as replicas.
    """

    place: str
    replicas: list[T]


def read_all(paths: Sequence[str | os.PathLike[str]], read: Callable[[Path], T]) -> list[Found[T]]:
    """Call `read` once on each run below the paths. A run that fails gives a warning, or an error if all do."""
    if not paths:
        raise JaxLogValueError("Name at least one folder, glob or URL, as in read_runs('runs').")
    errors: list[JaxLogError] = []
    seen: set[object] = set()

    def attempt(action: Callable[[], list[U]], place: object) -> list[U]:
        try:
            with explaining_os_errors(place):
                return action()
        except JaxLogError as error:
            errors.append(error)
        except Exception as error:  # A damaged file can fail in any way.
            errors.append(JaxLogValueError(f"Cannot read {place} ({type(error).__name__}: {error})."))
        return []

    def read_new(path: Path) -> list[tuple[Path, T]]:
        try:
            return [(path, read(path))] if _is_new(path, seen) else []
        except sources.SeveralRunsError as error:
            return [run for part in error.paths for run in read_new(part)]

    def read_place(place: str) -> list[Found[T]]:
        safe_place = without_login(place) if is_url(place) else place
        groups: dict[str, list[T]] = {}
        for top in attempt(lambda: run_paths(place), safe_place):
            for path, run in attempt(functools.partial(read_new, top), top):
                inside = () if path is top else sources.without_seed(path).relative_to(top).parts
                groups.setdefault("/".join([safe_place, *inside]), []).append(run)
        return [Found(*group) for group in groups.items()]

    places = _without_mirrors([place for path in paths for place in _search(path, errors.append)])
    found = [each for place in places for each in read_place(place)]
    for error in errors if found else errors[:-1]:
        warn(f"{error} It is left out.")
    if not found:
        raise errors[-1]
    return found


def _without_mirrors(places: Sequence[str]) -> list[str]:
    """The places, but for the TensorBoard folder of a run that is among them. A glob may have matched both."""
    runs = {os.path.normpath(place).removesuffix(os.sep + fmt.METRICS_FILE) for place in places}

    def is_mirror(place: str) -> bool:
        folder, name = os.path.split(os.path.normpath(place))
        return name == fmt.TENSORBOARD_DIR and (folder or ".") in runs and fmt.holds_run(Path(folder))

    return [place for place in places if not is_mirror(place)]


def _is_new(path: str | Path, seen: set[object]) -> bool:
    """Add the path to `seen`, and say whether it is new. A link or a second glob may lead to one place twice."""
    # A run inside a file has no inode of its own.
    stat, before = os.stat(path) if os.path.exists(path) else None, len(seen)
    seen.add((stat.st_dev, stat.st_ino) if stat and stat.st_ino else os.path.realpath(path))
    return len(seen) > before


def _search(path: str | os.PathLike[str], fail: Callable[[JaxLogError], None]) -> list[str]:
    """The runs, folders of replicas and files that one argument stands for."""
    if not isinstance(path, str | os.PathLike):
        hint = " For a list of them, write read_runs(*paths)." if isinstance(path, Iterable) else ""
        raise JaxLogTypeError(f"Expected a folder, a glob or a URL, and got {path!r:.80}.{hint}")
    places = _search_bucket(path) if is_url(path) else _search_disk(os.path.expanduser(path), fail)
    if not places:
        safe_place = without_login(path) if is_url(path) else path
        try:
            wandb_folder.refuse(Path(os.path.expanduser(safe_place)))
        except RunNotFoundError as error:
            fail(error)
        else:
            fail(RunNotFoundError(f"There is no run in or below {safe_place}."))
    return places


def _search_disk(path: str, fail: Callable[[JaxLogError], None]) -> list[str]:
    seen: set[object] = set()

    def listing(folder: str) -> _Listing:
        try:
            with explaining_os_errors(folder), os.scandir(folder) as scan:
                entries = {entry.name: entry.is_dir() for entry in scan} if _is_new(folder, seen) else {}
        except JaxLogError as error:
            fail(error)
            entries = {}
        found = _listing(entries)
        # A killed run on a mounted bucket may have nothing but its patches.
        return found._replace(is_run=True) if LIVE_DIR in entries and url_of_folder(Path(folder)) else found

    if not os.path.isdir(path) and (os.path.exists(path) or sources.is_source(Path(path))):
        return [path]
    matches = [path] if os.path.exists(path) else _natural_order(glob.glob(path, recursive=True))
    if not matches:
        raise no_such_path(path)
    folders = [os.path.normpath(match) for match in matches if os.path.isdir(match)]
    return _with_files(matches, [place for folder in folders for place in _walk(folder, listing)])


def _search_bucket(url: str) -> list[str]:
    (bucket := Bucket(url)).check_reachable()

    def listing(folder: str) -> _Listing:
        entries = bucket.entries(folder := folder.strip("/"))
        names = {name.rpartition("/")[2]: info["type"] == "directory" for name, info in entries.items()}
        found = _listing(names)
        live = bucket.entries(f"{folder}/{LIVE_DIR}".lstrip("/")) if LIVE_DIR in names else {}
        is_live = bool(patches_among(name.removeprefix(folder).lstrip("/") for name in live))
        return found._replace(is_run=found.is_run or is_live)

    with bucket.explaining("read"):
        if bucket.fs.isfile(bucket.path("")):
            return [url]
        matches = [""]
        if not bucket.entries(""):
            if not (pattern := re.fullmatch(r"(.*://.+?)/([^/]*[*?[].*)", bucket.url, re.DOTALL)):
                return [url]  # It may be a live replica, which exists only in its parent's patches.
            matches = _natural_order((bucket := Bucket(pattern[1])).glob(pattern[2]))
        places = _with_files(matches, [place for match in matches for place in _walk(match, listing)])
    return [f"{bucket.url}/{place.lstrip('/')}".rstrip("/") for place in places]


def _listing(entries: dict[str, bool]) -> _Listing:
    """The listing of a folder, from a dict that says of each name in it whether that is a folder."""
    folders = [name for name, is_folder in entries.items() if is_folder and not name.startswith(".")]
    others = [name for name in folders if not fmt.REPLICA_DIR.fullmatch(name)]
    is_run = len(others) < len(folders) or not _RUN_FILES.isdisjoint(entries)
    has_events = not is_run and any(events.is_event_file(name) and not entries[name] for name in entries)
    # What `jaxlog sync` keeps beside a source has a run.json, but is no run.
    synced = [name + sources.SYNC_SUFFIX for name, is_folder in entries.items() if not is_folder]
    notes = {*synced, *[sources.EVENTS_SYNC_DIR] * has_events}
    return _Listing(is_run, has_events, [name for name in others if name not in notes])


def _walk(folder: str, listing: Callable[[str], _Listing], is_in_run: bool = False) -> Iterator[str]:
    """The runs, and the folders of replicas, in and below `folder`. Events inside a run are part of that run."""
    is_run, has_events, folders = listing(folder)
    if is_run or (has_events and not is_in_run):
        yield folder
    # Inside a run, look only one level down for further runs: the rest is likely to be a large tree of checkpoints.
    if is_run or not is_in_run:
        for name in _natural_order(set(folders) - _RUN_FOLDERS if is_run else folders):
            yield from _walk(f"{folder.rstrip('/')}/{name}", listing, is_run)


def _natural_order(names: Iterable[str]) -> list[str]:
    """The names sorted, with the numbers in them compared by value.

    >>> _natural_order(["lr0.01-s10", "lr0.003", "lr0.01-s9", "lr1e-4"])
    ['lr1e-4', 'lr0.003', 'lr0.01-s9', 'lr0.01-s10']
    """

    def parts(name: str) -> list[str | float]:
        return [float(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name))]

    return sorted(sorted(names), key=parts)


def _with_files(matches: Sequence[str], folders: list[str]) -> list[str]:
    """The folders, and the CSV and JSON Lines files that a glob has matched outside them."""
    inside = tuple(f"{folder}/" for folder in folders)
    files = [
        match
        for match in matches
        if match.lower().endswith((".csv", ".tsv", *json_lines.SUFFIXES))
        and os.path.basename(match) not in fmt.JSON_LINES_FILES
    ]
    return folders + [file for file in files if file not in folders and not file.startswith(inside)]


def distinct_names(names: Sequence[str], places: Sequence[str]) -> list[str]:
    """The names if no two are alike, and otherwise the places, without the folder that they share.

    >>> distinct_names(["run", "run"], ["/out/a/run", "/out/b/run"])
    ['a/run', 'b/run']
    """
    if len(set(names)) == len(names):
        return list(names)
    shared = os.path.commonprefix(list(places)).rfind("/") + 1  # noqa: RUF071
    return [place[shared:] for place in places]


def run_names(found: Sequence[Found[T]], name_and_path: Callable[[T], tuple[str, Path]]) -> list[str]:
    """A distinct name for each run and replica, in order."""
    names, places = [], []
    for each in found:
        for name, path in map(name_and_path, each.replicas):
            is_replica = fmt.REPLICA_DIR.fullmatch(path.name) or sources.without_seed(path) != path
            is_inside = is_replica and not each.place.rstrip("/").endswith(path.name)
            names.append(name or path.name)
            places.append(f"{each.place}/{path.name}" if is_inside else each.place)
    return distinct_names(names, places)
