"""Finding where a stored run ends, and getting its files ready to go on from there.

To *rewind* a run is to move its rows after `start_step` into `backup/`. A run that restarts from a checkpoint makes
those steps again, and would otherwise have them twice. To *repair* it is to undo what a kill or a cut file left behind.

Neither takes anything out of a run before it is in `backup/`. Only `remove_run` does.
"""

import contextlib
import glob
import itertools
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jaxlog_tracking.errors import JaxLogError, JaxLogValueError
from jaxlog_tracking.rows import SPEED_KEY
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.incidents import rewind_incidents

_APPENDED_FILES = *fmt.JSON_LINES_FILES, fmt.METRICS_FILE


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


def find_progress(folder: Path, start_step: int | None) -> Progress:
    """Where the run's rows would end after a rewind to `start_step`. Nothing is changed."""
    progress = Progress()
    if not _has_contents(table := table_as_written(folder)):
        return progress
    saved_labels = dict(fmt.json_lines(folder / fmt.LABELS_FILE))
    latest = (-math.inf, False, -math.inf)
    with fmt.open_metrics(table) as metrics:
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


def table_as_written(folder: Path) -> Path:
    """`backup/unmerged.csv` if `metrics.csv` is that file with its lines merged, and otherwise `metrics.csv`."""
    table, unmerged = folder / fmt.METRICS_FILE, folder / fmt.UNMERGED_FILE
    if not unmerged.exists() or not _has_contents(table):
        return unmerged if unmerged.exists() else table
    with (
        contextlib.suppress(JaxLogValueError),
        fmt.open_metrics(table) as merged,
        fmt.open_metrics(unmerged) as written,
    ):
        tables = (map(fmt.merge_lines, each.lines_by_step()) for each in (merged, written))
        if merged.keys == written.keys and all(a == b for a, b in itertools.zip_longest(*tables)):
            return unmerged
    return table


def check_can_rewind(folder: Path) -> None:
    """Raise for a file that `rewind` would find unreadable only after it has changed others."""
    fmt.json_lines(folder / fmt.TOTALS_FILE)
    for _, line in fmt.media_lines(folder):
        count_of_media(folder, line)


def repair(folder: Path, notify: Callable[[str], None]) -> None:
    """Leave a table with the lines as they were written, and only whole lines in each file.

    `notify` is told of what is moved to `backup/`, and of a table that is lost.
    """

    def set_aside(path: Path, data: bytes, what: str) -> None:
        notify(f"{path} {what}. It is left out of the run, and kept in {keep_damaged(folder, path, data)}.")

    _remove_drafts(folder)
    (folder / fmt.SUMMARY_FILE).unlink(missing_ok=True)
    table, unmerged = folder / fmt.METRICS_FILE, folder / fmt.UNMERGED_FILE
    if table_as_written(folder) == unmerged:
        os.replace(unmerged, table)
    elif unmerged.exists():
        set_aside(unmerged, unmerged.read_bytes(), f"does not agree with {fmt.METRICS_FILE}")
        unmerged.unlink()
    for path in filter(Path.exists, (folder / name for name in _APPENDED_FILES)):
        with open(path, "rb") as file:
            torn, size = b"".join(line for line in file if not line.endswith(b"\n")), file.tell()
        if torn:
            set_aside(path, torn, "ends in a line without a line break, which may be cut short")
            os.truncate(path, size - len(torn))
    if not _has_contents(table):
        notify(f"{table} is missing or has no whole line, so the run goes on without its earlier rows.")
        fmt.write_whole(table, fmt.header_line([]))
    if (folder / fmt.NEW_CELLS_FILE).exists():
        fmt.widen_metrics(folder)


def keep_damaged(folder: Path, path: Path, data: bytes) -> Path:
    """Put what a resume cannot use of the file at `path` in a new backup, and return that."""
    backups = folder / fmt.BACKUP_DIR
    backups.mkdir(exist_ok=True)
    fmt.write_whole(backup := backups / f"{_next_backup(backups, 'damaged')}-{path.name}.txt", data)
    return backup


def _next_backup(backups: Path, kind: str) -> str:
    return next(f"{kind}-{n}" for n in itertools.count(1) if not any(backups.glob(f"{kind}-{n}-*")))


def rewind(folder: Path, start_step: int) -> None:
    """Move the rows, media and incidents after the count `start_step` to new backups. Call `repair` first."""
    backups = folder / fmt.BACKUP_DIR
    stem = f"{_next_backup(backups, 'rewind')}-after-{start_step}"
    rewind_incidents(folder, start_step, backups / f"{stem}-incidents.jsonl")
    _rewind_media(folder, start_step, backups / f"{stem}.jsonl")
    _rewind_metrics(folder / fmt.METRICS_FILE, start_step, backups / f"{stem}.csv")


def forget_notes_after(folder: Path, count: int) -> None:
    """Drop the labels and totals that were noted for rows after this count, which the run no longer has."""
    for path in folder / fmt.LABELS_FILE, folder / fmt.TOTALS_FILE:
        notes = fmt.json_lines(path)
        if len(kept := [note for note in notes if note[0] <= count]) < len(notes):
            fmt.write_whole(path, b"".join(map(fmt.json_line, kept)))


def _rewind_metrics(path: Path, start_step: int, backup: Path) -> None:
    with fmt.open_metrics(path) as metrics:
        if all(metrics.count(line) <= start_step for line in metrics.lines()):
            return
    backup.parent.mkdir(exist_ok=True)
    fmt.copy_metrics(path, backup, metrics.keys, lambda count: count > start_step)
    copy_rows_up_to(start_step, path, path)


def copy_rows_up_to(last_count: int, source: Path, target: Path) -> None:
    """Copy a table, also onto itself, without its later rows and the columns that have values only in those."""
    with fmt.open_metrics(source) as metrics:
        unused = set(range(2, len(metrics.keys) + 2))
        for line in metrics.lines():
            if unused and metrics.count(line) <= last_count:
                cells = fmt.split_line(line)
                unused = {column for column in unused if not cells[column]}
    keys = [key for column, key in enumerate(metrics.keys, 2) if column not in unused]
    fmt.copy_metrics(source, target, keys, lambda count: count <= last_count)


def _rewind_media(folder: Path, start_step: int, backup: Path) -> None:
    def is_abandoned(line: bytes) -> bool:
        return count_of_media(folder, line) > start_step

    if any(is_abandoned(line) for _, line in fmt.media_lines(folder)):
        backup.parent.mkdir(exist_ok=True)
        # The backup is put in place first, so a kill in between loses nothing.
        with fmt.replacing(folder / fmt.MEDIA_FILE) as kept, fmt.replacing(backup) as abandoned:
            for _, line in fmt.media_lines(folder):
                (abandoned if is_abandoned(line) else kept).write(line)


def count_of_media(folder: Path, line: bytes) -> int:
    fields = fmt.parse_media_line(folder, line)
    return int(fields["count" if "count" in fields else "step"])


def remove_run(folder: Path) -> None:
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
        *(folder / fmt.BACKUP_DIR).glob("damaged-[0-9]*-*"),
        # run.json goes last, so that a folder which was left half cleared can still be opened.
        *(folder / name for name in (fmt.SUMMARY_FILE, fmt.UNMERGED_FILE, *_APPENDED_FILES)),
        folder / fmt.MANIFEST_FILE,
    ]
    for path in own:
        path.unlink(missing_ok=True)
    for name in (fmt.MEDIA_DIR, fmt.TENSORBOARD_DIR, fmt.BACKUP_DIR):
        with contextlib.suppress(OSError):
            (folder / name).rmdir()


def remove_unfinished_fork(dir: Path) -> None:
    """Clear a tracker's `dir` of what a fork had copied when it was killed."""
    if (dir / fmt.FORKING_FILE).exists():
        remove_run(dir)
        for folder in dir.glob("replica_*"):
            if fmt.REPLICA_DIR.fullmatch(folder.name):
                remove_run(folder)
                with contextlib.suppress(OSError):
                    folder.rmdir()
        (dir / fmt.FORKING_FILE).unlink()


def _remove_drafts(folder: Path) -> None:
    """Remove the temporary files that a kill during `format.replacing` left behind."""
    for name in (*_APPENDED_FILES, fmt.MANIFEST_FILE):
        for draft in folder.glob(f".*{name}*.tmp"):
            draft.unlink()
