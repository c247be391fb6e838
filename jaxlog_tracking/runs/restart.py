"""Taking up a folder that holds a run: finding where it stands, rewinding it, or removing it."""

import contextlib
import glob
import itertools
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from jaxlog_tracking.errors import JaxLogError
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.media import IMAGE_NAME, media_lines, parse_entry
from jaxlog_tracking.runs.table import append, copy_table, create_table, open_table, split_line


@dataclass
class Progress:
    """Where the rows of a run end.

    Attributes:
        count: The greatest count of steps.
        label: The step that the row of that count shows, if it was labelled.
        last_step: The greatest step.
        lines: How many lines `metrics.csv` has below its header.
        merged: Whether it has one line per step, in order.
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


def find_progress(folder: Path, start_step: int | None) -> Progress:
    """Where the run would stand after `rewind`. Changes nothing."""
    progress = Progress()
    paths = [path for name in (fmt.UNMERGED_FILE, fmt.METRICS_FILE) if (path := folder / name).exists()]
    if not paths:
        return progress
    latest = (-math.inf, -math.inf)
    with open_table(paths[0]) as table:
        for line in table.lines():
            step, count = table.step(line), table.position(line)
            if start_step is None or count <= start_step:
                progress.add_step(step)
                if (count, step) >= latest:
                    latest = (count, step)
                    progress.count, progress.label = count, None if table.count(line) is None else step
    return progress


def rewind(folder: Path, start_step: int | None, *, killed: bool) -> None:
    """Cut off torn lines, and move the rows after the count `start_step` to a new backup."""
    _remove_drafts(folder)
    if (folder / fmt.UNMERGED_FILE).exists():
        os.replace(folder / fmt.UNMERGED_FILE, folder / fmt.METRICS_FILE)
    if not (folder / fmt.METRICS_FILE).exists():
        create_table(folder / fmt.METRICS_FILE)
    for name in (fmt.METRICS_FILE, fmt.MEDIA_FILE):
        _end_last_line(folder / name, killed)
    if start_step is not None:
        backups = folder / fmt.BACKUP_DIR
        number = next(n for n in itertools.count(1) if not any(backups.glob(f"rewind-{n}-*")))
        stem = f"rewind-{number}-after-{start_step}"
        _rewind_media(folder, start_step, backups / f"{stem}.jsonl")
        _rewind_table(folder / fmt.METRICS_FILE, start_step, backups / f"{stem}.csv")


def remove_run(folder: Path) -> None:
    """Remove the run's own files, and leave whatever else the user keeps in the folder."""
    _remove_drafts(folder)
    with contextlib.suppress(JaxLogError):
        if run_id := fmt.read_manifest(folder).backends.get("wandb", {}).get("id"):
            for segment in (folder / fmt.WANDB_DIR).glob(f"*run-*-{glob.escape(run_id)}*"):
                shutil.rmtree(segment, ignore_errors=True)
    own = [
        *(path for path in (folder / fmt.MEDIA_DIR).glob("*") if IMAGE_NAME.fullmatch(path.name)),
        *(folder / fmt.TENSORBOARD_DIR).glob(f"events.out.tfevents.*{fmt.EVENTS_SUFFIX}"),
        *(folder / fmt.BACKUP_DIR).glob("rewind-[0-9]*-after-[0-9]*"),
        # run.json goes last, so that a folder which was left half cleared can still be opened.
        *(folder / name for name in (fmt.UNMERGED_FILE, fmt.MEDIA_FILE, fmt.METRICS_FILE)),
        folder / fmt.MANIFEST_FILE,
    ]
    for path in own:
        path.unlink(missing_ok=True)
    for name in (fmt.MEDIA_DIR, fmt.TENSORBOARD_DIR, fmt.BACKUP_DIR):
        with contextlib.suppress(OSError):
            (folder / name).rmdir()


def _remove_drafts(folder: Path) -> None:
    """A kill leaves behind the file that was about to replace another."""
    for name in (fmt.METRICS_FILE, fmt.MEDIA_FILE, fmt.MANIFEST_FILE):
        for draft in folder.glob(f".*{name}*.tmp"):
            draft.unlink()


def _end_last_line(path: Path, killed: bool) -> None:
    if not path.exists():
        return
    with open(path, "rb") as file:
        whole, size = sum(len(line) for line in file if line.endswith(b"\n")), file.tell()
    if whole < size and killed:
        os.truncate(path, whole)
    elif whole < size:  # An editor dropped the line break of a finished file.
        append(path, b"\n")


def _rewind_table(path: Path, start_step: int, backup: Path) -> None:
    with open_table(path) as table:
        if all(table.position(line) <= start_step for line in table.lines()):
            return
        # A column that only abandoned rows filled goes with them.
        unused = set(range(2, len(table.keys) + 2))
        for line in table.lines():
            if unused and table.position(line) <= start_step:
                cells = split_line(line)
                unused = {column for column in unused if not cells[column]}
    backup.parent.mkdir(exist_ok=True)
    copy_table(path, backup, table.keys, lambda count: count > start_step)
    keys = [key for column, key in enumerate(table.keys, 2) if column not in unused]
    copy_table(path, path, keys, lambda count: count <= start_step)


def _rewind_media(folder: Path, start_step: int, backup: Path) -> None:
    def is_abandoned(line: bytes) -> bool:
        entry = parse_entry(folder, line)
        return int(entry["count" if "count" in entry else "step"]) > start_step

    if any(is_abandoned(line) for _, line in media_lines(folder)):
        backup.parent.mkdir(exist_ok=True)
        # The inner file is in place first, so a kill in between loses nothing.
        with fmt.replacing(folder / fmt.MEDIA_FILE) as kept, fmt.replacing(backup) as abandoned:
            for _, line in media_lines(folder):
                (abandoned if is_abandoned(line) else kept).write(line)
