"""Getting a tracker's run folders ready before its first row.

`FolderSetup` turns the tracker's arguments into a place on disk. Its `inspect` checks them against what is there, and
its `take_up` then creates the folders, clears them for `overwrite=True`, or continues them for `resume=True`. Both
report a `Progress`, which says where the existing rows end.

To *rewind* a run is to move its rows after `start_step` into `backup/`. A run that restarts from a checkpoint makes
those steps again, and would otherwise have them twice.
"""

import contextlib
import copy
import glob
import hashlib
import itertools
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jaxlog_tracking.errors import JaxLogError, JaxLogTypeError, JaxLogValueError, RunExistsError, check_count
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.rows import SPEED_KEY
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.config import Config, describe_changes, merge_config, snapshot_config
from jaxlog_tracking.runs.incidents import rewind_incidents
from jaxlog_tracking.runs.origin import describe_start, without_login

_APPENDED_FILES = fmt.LABELS_FILE, fmt.INCIDENTS_FILE, fmt.MEDIA_FILE, fmt.METRICS_FILE


@dataclass
class Progress:
    """Where the rows of a run end.

    Attributes:
        count: The greatest count of steps that has a row.
        label: The label that the run had at that count, if any.
        last_step: The greatest value in the `step` column, which holds labels if the run has them.
        lines: How many lines `metrics.csv` has below its header.
        merged: Whether that file has one line per step, in order.
    """

    count: int = 0
    label: int | None = None
    last_step: int | None = None
    lines: int = 0
    merged: bool = True

    def add_step(self, step: int) -> None:
        self.lines += 1
        if self.last_step is None or step > self.last_step:
            self.last_step = step
        else:
            self.merged = False


class FolderSetup:
    """The tracker's arguments that concern its run folders, checked. Only `take_up` changes anything on disk.

    Attributes:
        dir: The run folder, or the folder that holds one for each replica.
        url: The URL of which `dir` is the local copy, if any.
        skipped_url: A URL that offline CSV mode leaves alone, without its credentials.
    """

    def __init__(
        self,
        *,
        dir: str | os.PathLike[str] | None,
        project: str | None,
        name: str | None,
        config: object,
        resume: bool,
        start_step: int | None,
        overwrite: bool,
        replicas: Replicas,
        step_key: str | None = None,
        fork_from: object = None,
        tags: Iterable[str] | None = None,
        notes: str | None = None,
    ) -> None:
        for what, text in (("name", name), ("project", project), ("notes", notes)):
            if text is not None and not isinstance(text, str):
                raise JaxLogTypeError(f"{what} takes a str, and got {text!r}.")
        if resume and overwrite:
            raise JaxLogValueError("resume=True keeps a run and overwrite=True removes it. Pass only one.")
        if resume and dir is None and not name:
            raise JaxLogValueError("resume=True needs to know which run to continue. Pass dir or name.")
        place = _choose_place(dir, name)
        # JAXLOG_BACKEND=csv promises to need no credentials or connection, so the run at a URL is not touched.
        is_offline = os.environ.get("JAXLOG_BACKEND", "").strip() == "csv"
        self.url = place if isinstance(place, str) and not is_offline else None
        self.skipped_url = without_login(place) if isinstance(place, str) and is_offline else None
        self.dir = _local_copy_of(place, is_offline) if isinstance(place, str) else place
        self._default_name = without_login(place).rpartition("/")[2] if isinstance(place, str) else place.name
        self.start_step = None if start_step is None else check_count("start_step", start_step, 0)
        self.replicas = replicas
        self.name, self.project, self.resume, self.overwrite = name, project, resume, overwrite
        self.fork_from, self._tags, self._notes = fork_from, _check_tags(tags), notes
        self._folders = self.folders_in(self.dir)
        self._configs, self._step_key = self.snapshot_configs(config), step_key

    def folders_in(self, dir: Path) -> list[Path]:
        """The run folders that this tracker would write if its `dir` were the given one."""
        return [fmt.replica_dir(dir, i) for i in range(self.replicas.size)] if self.replicas else [dir]

    def at(self, dir: Path) -> Self:
        """A copy of this setup with another `dir`."""
        moved = copy.copy(self)
        moved.dir, moved._folders = dir, self.folders_in(dir)
        return moved

    def inspect(self) -> list[Progress]:
        """Where each run would go on from. Raises if the arguments do not fit what is in the folder."""
        found = fmt.run_folders(self.dir)
        if not found or self.overwrite:
            return [Progress()]
        if not self.resume:
            raise RunExistsError(
                f"{self.dir} already holds a run. Pass resume=True to continue it, overwrite=True to replace "
                "it, or another dir or name."
            )
        for folder in found:
            fmt.read_manifest(folder, notify=lambda _: None)  # `take_up` gives the warning.
        progress = [_find_progress(folder, self.start_step) for folder in found]
        # A kill while the folders were being made leaves too few of them, all without rows.
        half_made = set(found) < set(self._folders) and not any(run.lines for run in progress)
        if found != self._folders and not half_made:
            had = NO_REPLICAS if self.dir in found else Replicas.of(len(found))
            raise JaxLogValueError(
                f"The run in {self.dir} has replicas={had}, and cannot be resumed with "
                f"replicas={self.replicas}. Pass replicas={had}, or start a new run."
            )
        return progress

    def take_up(self, notify: Callable[[str], None]) -> list[tuple[Path, fmt.Manifest, Progress]]:
        """Create, clear or rewind the folders, and return what each `RunFolder` needs. The caller holds the lock."""
        self.inspect()
        if self.resume and self.start_step and not fmt.run_folders(self.dir):
            notify(
                f"There is no run to resume in {self.dir}, so a new one begins at step {self.start_step}. If the "
                "earlier rows are elsewhere, pass that folder as dir."
            )
        for folder in fmt.run_folders(self.dir) if self.overwrite else ():
            _remove_run(folder)
            if folder not in (self.dir, *self._folders) and not any(folder.iterdir()):
                folder.rmdir()
        changes: list[str] = []
        start: dict[str, object] = describe_start() | {"devices": {}, "processes": None}
        runs = [self._take_up_one(index, start, changes, notify) for index in range(len(self._folders))]
        if changes:
            notify(
                f"The run in {self.dir} goes on with a changed config: {changes[0]}. "
                f"{fmt.MANIFEST_FILE} keeps the old one under earlier_configs."
            )
        return runs

    def _take_up_one(
        self, index: int, start: dict[str, object], changes: list[str], notify: Callable[[str], None]
    ) -> tuple[Path, fmt.Manifest, Progress]:
        """Get one folder ready, and record this start in its `run.json`.

        `start` describes this process. If the config differs from the stored one, a description is added to `changes`.
        """
        folder, config = self._folders[index], self._configs[index]
        folder.mkdir(exist_ok=True)
        if is_resumed := fmt.holds_run(folder):
            manifest = fmt.read_manifest(folder, notify)
        if not fmt.holds_run(folder) or fmt.is_manifest_lost(folder):
            manifest = self._new_manifest(index)
            fmt.write_manifest(folder, manifest)
        _rewind(folder, self.start_step, killed=manifest.status == "running")
        progress = _find_progress(folder, None)
        config = None if config is None else merge_config(config, manifest.added_config)
        if config is not None and (changed := describe_changes(manifest.config, config)):
            changes.append(changed)
            manifest.earlier_configs.append(manifest.config)
            manifest.config = config
        last_step = progress.last_step
        manifest.delivered = (
            {}
            if last_step is None
            else {name: min(step, last_step) for name, step in manifest.delivered.items()}
        )
        start = start | {"step": progress.count if self.start_step is None else self.start_step}
        if is_resumed:
            manifest.resumes.append(start)
        else:
            manifest.origin = start
        manifest.status, manifest.step_key = "running", self._step_key or manifest.step_key
        manifest.tags = list(dict.fromkeys([*manifest.tags, *self._tags]))
        manifest.notes = self._notes or manifest.notes
        fmt.write_manifest(folder, manifest)
        return folder, manifest, progress

    def _new_manifest(self, index: int) -> fmt.Manifest:
        name = self.name or self._default_name
        manifest = fmt.Manifest(name=name, project=self.project, config=self._configs[index] or {})
        if self.replicas:
            manifest.name, manifest.group, manifest.replica = f"{name}-{index}", name, index
        return manifest

    def snapshot_configs(self, config: object) -> list[Config | None]:
        """A JSON copy of the config for each run folder. With replicas, `config` may be a list with one for each."""
        if not self.replicas or type(config) not in (list, tuple):
            return [None if config is None else snapshot_config(config)] * len(self._folders)
        assert isinstance(config, list | tuple)
        if len(config) != self.replicas.size:
            raise JaxLogValueError(
                f"config is a list of {len(config)}, and replicas={self.replicas}. Pass one config for each "
                "replica, or a single one for all."
            )
        return [snapshot_config(one) for one in config]


is_url = fmt.is_url


def _check_tags(tags: Iterable[str] | None) -> list[str]:
    """The tags without repeats. One str is one tag."""
    found = [tags] if isinstance(tags, str) or not isinstance(tags, Iterable) else list(tags)
    if tags is not None and not all(isinstance(tag, str) for tag in found):
        raise JaxLogTypeError(f"tags takes a list of str, and got {tags!r}.")
    return [] if tags is None else list(dict.fromkeys(map(str, found)))


def _choose_place(dir: str | os.PathLike[str] | None, name: str | None) -> Path | str:
    """Where the run goes: a URL, or a path that is absolute, so that a later `chdir` does not move it."""
    if dir is not None:
        dir = os.fspath(dir) if isinstance(dir, os.PathLike) else dir
        if is_url(dir) and not dir.rpartition("://")[2].strip("/"):
            raise JaxLogValueError(f"dir must name a folder, as in s3://bucket/run, and is {dir!r}.")
        return dir.rstrip("/") if is_url(dir) else _local_path(dir, "dir")
    leaf = folder_name(name) if name else f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    root = os.environ.get("JAXLOG_DIR") or "runs"
    return f"{root.rstrip('/')}/{leaf}" if is_url(root) else _local_path(root, "JAXLOG_DIR") / leaf


def _local_copy_of(url: str, is_offline: bool) -> Path:
    """The local folder in which a run at a URL is written before it is uploaded.

    The same URL gives the same folder, so that a restart on this machine finds rows that were not uploaded.
    """
    root, safe_url = os.environ.get("JAXLOG_DIR"), without_login(url)
    leaf = (
        f"{folder_name(safe_url.rpartition('/')[2])}-{hashlib.sha256(fmt.encode(safe_url)).hexdigest()[:8]}"
    )
    return _local_path(root if root and not is_url(root) else "runs", "JAXLOG_DIR") / (
        leaf + "-offline" * is_offline
    )


def folder_name(name: str) -> str:
    """One path element for any name. Different names give different elements.

    >>> folder_name("lr=0.1 warm"), folder_name("../up")
    ('lr=0.1 warm', '%2E.%2Fup')
    """
    return fmt.shorten(re.sub(r'^\.|[. ]\Z|[%/\\:*?"<>|\x00-\x1f]', lambda c: f"%{ord(c[0]):02X}", name), 200)


def _local_path(path: str | os.PathLike[str], what: str) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str):
        raise JaxLogTypeError(f"{what} takes a str or a Path, and got {path!r}.")
    # Path("gs://a") keeps only one slash. The scheme needs two letters here, so that a drive such as C:/ passes.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise JaxLogValueError(
            f"{what} is {without_login(text)!r}, which is a URL that has lost a slash. Pass a str, not a Path."
        )
    if not text or "\0" in text:
        raise JaxLogValueError(f"{what} must name a folder, and is {text!r}. Leave it out for a new one.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _find_progress(folder: Path, start_step: int | None) -> Progress:
    """Where the run's rows would end after a rewind to `start_step`. Nothing is changed."""
    progress = Progress()
    paths = [path for name in (fmt.UNMERGED_FILE, fmt.METRICS_FILE) if _has_contents(path := folder / name)]
    if not paths:
        return progress
    saved_labels = dict(fmt.json_lines(folder / fmt.LABELS_FILE))
    latest = (-math.inf, False, -math.inf)
    with fmt.open_metrics(paths[0]) as metrics:
        speed = metrics.keys.index(SPEED_KEY) + 2 if SPEED_KEY in metrics.keys else None
        for line in metrics.lines():
            step, count = metrics.step(line), metrics.count(line)
            if start_step is None or count <= start_step:
                progress.add_step(step)
                # The label comes from the last window's line, not from a `write` with a step of its own. Format 1 has
                # no `labels.jsonl` to say which that is, but only a window's line has a speed.
                rank = count, speed is not None and bool(line.split(b",", speed + 1)[speed].strip()), step
                if rank >= latest:
                    latest = rank
                    progress.count, progress.label = (
                        count,
                        None if metrics.stored_count(line) is None else step,
                    )
    progress.label = saved_labels.get(progress.count, progress.label)
    return progress


def _has_contents(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _rewind(folder: Path, start_step: int | None, *, killed: bool) -> None:
    """Repair what a kill left behind, and move the rows after the count `start_step`, if given, to a new backup."""
    _remove_drafts(folder)
    (folder / fmt.SUMMARY_FILE).unlink(missing_ok=True)
    if (folder / fmt.UNMERGED_FILE).exists():
        os.replace(folder / fmt.UNMERGED_FILE, folder / fmt.METRICS_FILE)
    if not _has_contents(folder / fmt.METRICS_FILE):
        fmt.write_whole(folder / fmt.METRICS_FILE, fmt.header_line([]))
    for name in _APPENDED_FILES:
        _end_last_line(folder / name, killed)
    if (folder / fmt.NEW_CELLS_FILE).exists():
        fmt.widen_metrics(folder)
    if start_step is not None:
        backups = folder / fmt.BACKUP_DIR
        number = next(n for n in itertools.count(1) if not any(backups.glob(f"rewind-{n}-*")))
        stem = f"rewind-{number}-after-{start_step}"
        rewind_incidents(folder, start_step, backups / f"{stem}-incidents.jsonl")
        _rewind_media(folder, start_step, backups / f"{stem}.jsonl")
        _rewind_metrics(folder / fmt.METRICS_FILE, start_step, backups / f"{stem}.csv")
        if saved_labels := fmt.json_lines(folder / fmt.LABELS_FILE):
            kept = (fmt.json_line([count, label]) for count, label in saved_labels if count <= start_step)
            fmt.write_whole(folder / fmt.LABELS_FILE, b"".join(kept))


def _remove_run(folder: Path) -> None:
    """Remove the run's own files, and leave whatever else the user keeps in the folder."""
    _remove_drafts(folder)
    with contextlib.suppress(JaxLogError):
        if run_id := fmt.read_manifest(folder, lambda _: None).backends.get("wandb", {}).get("id"):
            for segment in (folder / fmt.WANDB_DIR).glob(f"*run-*-{glob.escape(run_id)}*"):
                shutil.rmtree(segment, ignore_errors=True)
    own = [
        *(path for path in (folder / fmt.MEDIA_DIR).glob("*") if fmt.is_media_file(path.name)),
        *(folder / fmt.TENSORBOARD_DIR).glob(f"events.out.tfevents.*{fmt.EVENTS_SUFFIX}"),
        *(folder / fmt.BACKUP_DIR).glob("rewind-[0-9]*-after-[0-9]*"),
        # run.json goes last, so that a folder which was left half cleared can still be opened.
        *(
            folder / name
            for name in (fmt.SUMMARY_FILE, fmt.UNMERGED_FILE, fmt.NEW_CELLS_FILE, *_APPENDED_FILES)
        ),
        folder / fmt.MANIFEST_FILE,
    ]
    for path in own:
        path.unlink(missing_ok=True)
    for name in (fmt.MEDIA_DIR, fmt.TENSORBOARD_DIR, fmt.BACKUP_DIR):
        with contextlib.suppress(OSError):
            (folder / name).rmdir()


def _remove_drafts(folder: Path) -> None:
    """Remove the temporary files that a kill during `format.replacing` left behind."""
    for name in (*_APPENDED_FILES, fmt.MANIFEST_FILE):
        for draft in folder.glob(f".*{name}*.tmp"):
            draft.unlink()


def _end_last_line(path: Path, killed: bool) -> None:
    """Make the file end with a line break. In a killed run, a line without one is torn, and is cut off."""
    if not path.exists():
        return
    with open(path, "rb") as file:
        whole, size = sum(len(line) for line in file if line.endswith(b"\n")), file.tell()
    if whole < size and killed:
        os.truncate(path, whole)
    elif whole < size:  # An editor dropped the line break of a finished file.
        fmt.append(path, b"\n")


def _rewind_metrics(path: Path, start_step: int, backup: Path) -> None:
    with fmt.open_metrics(path) as metrics:
        if all(metrics.count(line) <= start_step for line in metrics.lines()):
            return
        # Drop the columns that have values only in the rows that are taken back.
        unused = set(range(2, len(metrics.keys) + 2))
        for line in metrics.lines():
            if unused and metrics.count(line) <= start_step:
                cells = fmt.split_line(line)
                unused = {column for column in unused if not cells[column]}
    backup.parent.mkdir(exist_ok=True)
    fmt.copy_metrics(path, backup, metrics.keys, lambda count: count > start_step)
    keys = [key for column, key in enumerate(metrics.keys, 2) if column not in unused]
    fmt.copy_metrics(path, path, keys, lambda count: count <= start_step)


def _rewind_media(folder: Path, start_step: int, backup: Path) -> None:
    def is_abandoned(line: bytes) -> bool:
        fields = fmt.parse_media_line(folder, line)
        return int(fields["count" if "count" in fields else "step"]) > start_step

    if any(is_abandoned(line) for _, line in fmt.media_lines(folder)):
        backup.parent.mkdir(exist_ok=True)
        # The backup is put in place first, so a kill in between loses nothing.
        with fmt.replacing(folder / fmt.MEDIA_FILE) as kept, fmt.replacing(backup) as abandoned:
            for _, line in fmt.media_lines(folder):
                (abandoned if is_abandoned(line) else kept).write(line)
