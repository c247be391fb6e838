"""What a tracker's arguments mean for its run folders: which they are, and how each is taken up."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, RunExistsError, check_count
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.config import describe_changes, snapshot_config
from jaxlog_tracking.runs.place import choose_folder
from jaxlog_tracking.runs.restart import Progress, find_progress, remove_run, rewind
from jaxlog_tracking.runs.writer import RunWriter

BACKLOG_BYTES = 128 * 2**20


class RunPlan:
    """Checks the arguments and copies the config. Only `open` changes anything on disk."""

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
        replicas: int | None,
    ) -> None:
        for what, text in (("name", name), ("project", project)):
            if text is not None and not isinstance(text, str):
                raise JaxLogTypeError(f"{what} takes a str, and got {text!r}.")
        if resume and overwrite:
            raise JaxLogValueError("resume=True keeps a run and overwrite=True removes it. Pass only one.")
        if resume and dir is None and not name:
            raise JaxLogValueError("resume=True needs to know which run to continue. Pass dir or name.")
        self.dir = choose_folder(dir, name)
        self.start_step = None if start_step is None else check_count("start_step", start_step, 0)
        self.replicas = None if replicas is None else check_count("replicas", replicas, 1)
        self._name, self._project, self._resume, self._overwrite = name, project, resume, overwrite
        self._folders = [fmt.replica_dir(self.dir, i) for i in range(self.replicas or 0)] or [self.dir]
        self._configs = self._snapshot(config)

    def inspect(self) -> list[Progress]:
        """Where each run would go on. Raises if the folder cannot be taken up as asked."""
        found = self._existing()
        if not found or self._overwrite:
            return [Progress()]
        if not self._resume:
            raise RunExistsError(
                f"{self.dir} already holds a run. Pass resume=True to continue it, overwrite=True to replace "
                "it, or another dir or name."
            )
        for folder in found:
            fmt.read_manifest(folder)
        progress = [find_progress(folder, self.start_step) for folder in found]
        # A kill while the folders were being made leaves too few of them, all without rows.
        half_made = set(found) < set(self._folders) and not any(run.lines for run in progress)
        if found != self._folders and not half_made:
            had = None if self.dir in found else len(found)
            raise JaxLogValueError(
                f"The run in {self.dir} has replicas={had}, and cannot be resumed with "
                f"replicas={self.replicas}. Pass replicas={had}, or start a new run."
            )
        return progress

    def open(self, notify: Callable[[str], None]) -> list[RunWriter]:
        """Create, replace or rewind the folders. The caller holds the lock."""
        self.inspect()
        for folder in self._existing() if self._overwrite else ():
            remove_run(folder)
            if folder not in (self.dir, *self._folders) and not any(folder.iterdir()):
                folder.rmdir()
        changes: list[str] = []
        writers = [self._open_one(index, changes) for index in range(len(self._folders))]
        if changes:
            notify(
                f"The run in {self.dir} goes on with a changed config: {changes[0]}. "
                f"{fmt.MANIFEST_FILE} keeps the old one under earlier_configs."
            )
        return writers

    def _open_one(self, index: int, changes: list[str]) -> RunWriter:
        folder, config = self._folders[index], self._configs[index]
        folder.mkdir(exist_ok=True)
        if fmt.holds_run(folder):
            manifest = fmt.read_manifest(folder)
        else:
            manifest = self._new_manifest(index)
            fmt.write_manifest(folder, manifest)
        rewind(folder, self.start_step, killed=manifest.status == "running")
        progress = find_progress(folder, None)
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
        manifest.status = "running"
        fmt.write_manifest(folder, manifest)
        return RunWriter(folder, manifest, progress, BACKLOG_BYTES // len(self._folders))

    def _new_manifest(self, index: int) -> fmt.Manifest:
        name = self._name or self.dir.name
        manifest = fmt.Manifest(name=name, project=self._project, config=self._configs[index] or {})
        if self.replicas is not None:
            manifest.name, manifest.group, manifest.replica = f"{name}-{index}", name, index
        return manifest

    def _existing(self) -> list[Path]:
        return [self.dir] * fmt.holds_run(self.dir) + fmt.replica_dirs(self.dir)

    def _snapshot(self, config: object) -> list[dict[str, Any] | None]:
        if self.replicas is None or type(config) not in (list, tuple):
            return [None if config is None else snapshot_config(config)] * len(self._folders)
        assert isinstance(config, list | tuple)
        if len(config) != self.replicas:
            raise JaxLogValueError(
                f"config is a list of {len(config)}, and replicas={self.replicas}. Pass one config for each "
                "replica, or a single one for all."
            )
        return [snapshot_config(one) for one in config]
