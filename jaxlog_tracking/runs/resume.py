"""Getting a tracker's run folders ready before its first row.

`FolderSetup` turns the tracker's arguments into a place on disk. Its `inspect` checks them against what is there, and
its `take_up` then creates the folders, clears them for `overwrite=True`, fills them for `fork_from`, or continues them
for `resume=True`. Both report a `Progress`, which says where the existing rows end.
"""

import copy
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Self

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, RunExistsError, check_count
from jaxlog_tracking.replicas import NO_REPLICAS, Replicas
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import live
from jaxlog_tracking.runs.config import Config, describe_changes, merge_config, snapshot_config
from jaxlog_tracking.runs.edits import check_tags
from jaxlog_tracking.runs.fork import Fork
from jaxlog_tracking.runs.origin import describe_start, without_login
from jaxlog_tracking.runs.places import choose_place, local_copy_of
from jaxlog_tracking.runs.rewind import (
    Progress,
    check_can_rewind,
    find_progress,
    forget_notes_after,
    keep_damaged,
    remove_run,
    remove_unfinished_fork,
    repair,
    rewind,
)

# A labelled row keeps its count in a column that is read as floats.
_MOST_STEPS = 2**53


class FolderSetup:
    """The tracker's arguments that concern its run folders, checked. Only `take_up` changes anything on disk.

    Attributes:
        dir: The run folder, or the folder that holds one for each replica.
        url: The URL of which `dir` is the local copy, if any.
        fork: With `fork_from`, the parent.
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
        place = choose_place(dir, name)
        # JAXLOG_BACKEND=csv promises to need no credentials or connection, so the run at a URL is not touched.
        is_offline = os.environ.get("JAXLOG_BACKEND", "").strip() == "csv"
        self.url = place if isinstance(place, str) and not is_offline else None
        self.skipped_url = without_login(place) if isinstance(place, str) and is_offline else None
        self.dir = local_copy_of(place, is_offline) if isinstance(place, str) else place
        self._default_name = without_login(place).rpartition("/")[2] if isinstance(place, str) else place.name
        self.start_step = None if start_step is None else check_count("start_step", start_step, 0)
        if (self.start_step or 0) >= _MOST_STEPS:
            raise JaxLogValueError(
                f"start_step must be less than 2**53, and is {self.start_step}. It is the count of steps at your "
                "checkpoint, also where rows show a label such as tokens."
            )
        self.replicas = replicas
        self.name, self.project, self.resume, self.overwrite = name, project, resume, overwrite
        self._tags, self._notes = check_tags(tags), notes or ""
        self.fork = None if fork_from is None else Fork(fork_from, self.start_step, replicas)
        if self.fork and (self.fork.overlaps(place) or self.fork.overlaps(self.dir)):
            raise JaxLogValueError(
                f"A fork needs a folder of its own, and this one would be written into its parent, {self.fork}. "
                "Pass another dir or name, or leave fork_from out to resume that run."
            )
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
        if (url := live.url_of_folder(self.dir)) and not self.url and not self.overwrite:
            raise RunExistsError(
                f"{self.dir} holds a run that was written through a URL, and part of it is in {live.LIVE_DIR}/. To "
                f"resume it, pass that URL as dir, or {url!r}."
            )
        if not found or self.overwrite:
            return self.fork.inspect() if self.fork else [Progress()]
        if not self.resume:
            raise RunExistsError(
                f"{self.dir} already holds a run. Pass resume=True to continue it, overwrite=True to replace "
                "it, or another dir or name."
            )
        for folder in found:
            manifest = fmt.read_manifest(folder, notify=lambda _: None)  # `take_up` gives the warning.
            if self.fork and manifest.parent is None and not fmt.is_manifest_lost(folder):
                raise RunExistsError(
                    f"{self.dir} holds a run that is not a fork of {self.fork}. Pass another dir or name for the "
                    "fork, or leave fork_from out to resume that run."
                )
        progress = [find_progress(folder, self.start_step) for folder in found]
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
        for folder in fmt.run_folders(self.dir) if self.resume else ():
            check_can_rewind(folder)
        remove_unfinished_fork(self.dir)
        if self.resume and self.start_step and not self.fork and not fmt.run_folders(self.dir):
            notify(
                f"There is no run to resume in {self.dir}, so a new one begins at step {self.start_step}. If the "
                "earlier rows are elsewhere, pass that folder as fork_from to branch off, or as dir to replace its "
                "later rows."
            )
        if self.overwrite and live.url_of_folder(self.dir):
            shutil.rmtree(self.dir / live.LIVE_DIR, ignore_errors=True)
        for folder in fmt.run_folders(self.dir) if self.overwrite else ():
            remove_run(folder)
            if folder not in (self.dir, *self._folders) and not any(folder.iterdir()):
                folder.rmdir()
        changes: list[str] = []
        start: dict[str, object] = describe_start() | {"devices": {}, "processes": None}
        resumed, indices = fmt.run_folders(self.dir), range(len(self._folders))
        if self.fork and not resumed:
            self.fork.copy_to(
                self.dir,
                self._folders,
                [replace(self._new_manifest(i), origin=start) for i in indices],
                notify,
            )
        elif self.fork:
            parent = fmt.read_manifest(resumed[0], lambda _: None).parent
            if parent and not self.fork.overlaps(parent.path):
                notify(
                    f"The run in {self.dir} is resumed, but was forked from {parent.path} and not {self.fork}."
                )
        runs = [self._take_up_one(i, self._folders[i] in resumed, start, changes, notify) for i in indices]
        if changes:
            notify(
                f"The run in {self.dir} goes on with a changed config: {changes[0]}. "
                f"{fmt.MANIFEST_FILE} keeps the old one under earlier_configs."
            )
        return runs

    def _take_up_one(
        self,
        index: int,
        is_resumed: bool,
        start: dict[str, object],
        changes: list[str],
        notify: Callable[[str], None],
    ) -> tuple[Path, fmt.Manifest, Progress]:
        """Get one folder ready, and record this start in its `run.json`.

        `start` describes this process. If the config differs from the stored one, a description is added to `changes`.
        """
        folder, config = self._folders[index], self._configs[index]
        folder.mkdir(exist_ok=True)
        if exists := fmt.holds_run(folder):
            manifest = fmt.read_manifest(folder, notify)
        if is_lost := fmt.is_manifest_lost(folder):
            keep_damaged(folder, folder / fmt.MANIFEST_FILE, (folder / fmt.MANIFEST_FILE).read_bytes())
        if is_lost or not exists:
            manifest = self._new_manifest(index)
            fmt.write_manifest(folder, manifest)
        # A kill tears a last line as a matter of course, and that row was never reported as saved.
        repair(folder, (lambda _: None) if manifest.status == "running" else notify)
        if self.start_step is not None:
            rewind(folder, self.start_step)
            if manifest.parent and manifest.parent.step > self.start_step:
                manifest.parent = replace(manifest.parent, step=self.start_step)
        progress = find_progress(folder, None)
        forget_notes_after(folder, progress.count)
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
        self._add_tags_and_notes(manifest)
        fmt.write_manifest(folder, manifest)
        return folder, manifest, progress

    def _add_tags_and_notes(self, manifest: fmt.Manifest) -> None:
        given = manifest.given
        if self._tags:
            new = [tag for tag in self._tags if tag not in given.get("tags", ())]
            manifest.tags, given["tags"] = list(dict.fromkeys([*manifest.tags, *new])), self._tags
        if self._notes and self._notes != given.get("notes"):
            manifest.notes = given["notes"] = self._notes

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
