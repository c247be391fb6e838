"""From a path, as a user gives it, to what is stored there."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxlog_tracking.errors import (
    JaxLogError,
    JaxLogOSError,
    JaxLogTypeError,
    JaxLogValueError,
    JaxLogWarning,
    RunNotFoundError,
)
from jaxlog_tracking.runs.format import (
    MANIFEST_FILE,
    METRICS_FILE,
    Manifest,
    holds_run,
    read_manifest,
    replica_dirs,
)
from jaxlog_tracking.runs.media import Entry, media_entries
from jaxlog_tracking.runs.parsing.table import EMPTY, Table, read_table


@dataclass(frozen=True)
class Source:
    """A run as it was at the time of reading.

    Attributes:
        folder: `None` for a CSV file that has no `run.json`; its `manifest` then holds only a name.
    """

    path: Path
    folder: Path | None
    manifest: Manifest
    table: Table

    @property
    def keys(self) -> list[str]:
        return [key for key in self.table.columns if key != "wall_time"]

    def media(self) -> Iterator[Entry]:
        return media_entries(self.folder) if self.folder else iter(())


def run_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The run at `path`, or each of its replicas."""
    if not isinstance(path, str | os.PathLike):
        raise JaxLogTypeError(f"Expected the path of a run folder or a CSV file, and got {path!r}.")
    path = Path(os.path.expanduser(path))
    if path.is_file() or holds_run(path):
        return [path]
    if not path.exists():
        raise RunNotFoundError(f"There is no run at {path}: no such file or folder.")
    if not path.is_dir():
        raise RunNotFoundError(f"There is no run at {path}: it is a pipe or a device. Save it to a file.")
    if replicas := replica_dirs(path):
        return replicas
    inside = max(filter(holds_run, path.iterdir()), key=os.path.getmtime, default=None)
    hint = f" Did you mean {inside}?" if inside else ""
    raise RunNotFoundError(f"There is no run in {path}: it has no {METRICS_FILE} or {MANIFEST_FILE}.{hint}")


def csv_of(path: Path) -> Path:
    return path / METRICS_FILE if path.is_dir() else path


def folder_of(path: Path) -> Path | None:
    """The run folder that `path` is, or whose `metrics.csv` it is."""
    file = csv_of(path)
    return file.parent if file.name == METRICS_FILE and (file.parent / MANIFEST_FILE).exists() else None


def load(path: str | os.PathLike[str]) -> Source:
    with _explaining_os_errors(path):
        found, *_ = paths = run_paths(path)
        if found != Path(os.path.expanduser(path)):
            raise JaxLogValueError(f"{path} holds {len(paths)} replicas. Read one of them, such as {found}.")
        return _load(found, live=False)


def load_replicas(path: str | os.PathLike[str], *, live: bool = False) -> list[Source]:
    """The run at `path`, or each of its replicas. With `live`, a CSV file on its own counts as unfinished."""
    with _explaining_os_errors(path):
        return [_load(found, live) for found in run_paths(path)]


@contextlib.contextmanager
def _explaining_os_errors(path: object) -> Iterator[None]:
    try:
        yield
    except JaxLogError:
        raise
    except OSError as error:
        raise JaxLogOSError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _load(path: Path, live: bool) -> Source:
    file = csv_of(path)
    is_ours = folder_of(path) is not None
    name = file.resolve().parent.name if file.name == METRICS_FILE else file.stem
    alone = Manifest(name=name, status="running" if live else "finished")
    manifest = read_manifest(file.parent) if is_ours else alone
    notes: list[str] = []

    def keep_unended(line: int, has_all_cells: bool) -> bool:
        # The tracker ends every line, so in its folder this one is torn. Elsewhere, editors leave these.
        keep = has_all_cells and not is_ours and not live
        if manifest.status != "running":
            outcome = "It is read, but its last value may be cut short" if keep else "It is left out"
            notes.append(f"line {line}: no line break at the end. {outcome}; add one if the line is whole.")
        return keep

    # A tracker makes run.json first, so only a run that is starting may lack its table.
    is_starting = manifest.status == "running" and not file.exists()
    table = EMPTY if is_starting else read_table(file, keep_unended, notes.append)
    if table is EMPTY and not is_ours and not live:
        raise JaxLogValueError(f"{file} is empty.")
    for note in dict.fromkeys(notes):
        warnings.warn(f"{file}, {note}", JaxLogWarning, stacklevel=4)
    return Source(path, file.parent if is_ours else None, manifest, table)
