"""Runs that the tracker did not write, with a module for each format.

The reader calls `read_source` for any path that is not a run folder. The format's module gives a `Table`, and
`splitting` cuts that into runs. To add a format, write a module with the two functions of `Source`, and put it in
`_SOURCES`.

A run that shares its file with others has a path below that file, such as `all.csv/seed=1`. Nothing is there on disk,
but it lets every part of the package name and load such a run as it does any other.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from jaxlog_tracking.errors import JaxLogValueError, Once, RunNotFoundError, listed, suggest, warn
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.columns import EMPTY, Columns, by_step
from jaxlog_tracking.runs.config import Config
from jaxlog_tracking.runs.sources import events, foreign_csv, json_lines, wandb_folder
from jaxlog_tracking.runs.sources.splitting import Part, split
from jaxlog_tracking.runs.sources.table import Table

SYNC_SUFFIX = ".sync"
EVENTS_SYNC_DIR = f"events{SYNC_SUFFIX}"


class Source(Protocol):
    """What the module for one format defines."""

    def accepts(self, path: Path) -> bool:
        """Whether the file or folder is in this format."""

    def read(self, path: Path, step_names: Sequence[str], live: bool, notify: Callable[[str], None]) -> Table:
        """What it holds.

        Args:
            step_names: The columns that the user has named for the steps. The first that the file has is used.
            live: Whether it may still be growing, so that an unfinished end is no cause for a warning.
            notify: Takes a warning, to which the path is added.
        """


# The first that accepts a path reads it. CSV accepts every file, so it comes last.
_SOURCES: tuple[Source, ...] = (events, json_lines, foreign_csv)


@dataclass(frozen=True)
class SourceRun:
    """One run from elsewhere. `is_foreign` is false for a CSV file that is exactly as the tracker writes it."""

    path: Path
    name: str
    config: Config
    columns: Columns
    is_foreign: bool


class SeveralRunsError(JaxLogValueError):
    """One run was asked for, and the file holds several. `paths` has the path of each."""

    paths: Sequence[Path] = ()


# The runs of the last file that held several. They are loaded one at a time, and each would otherwise parse the file.
_last_split: dict[tuple[object, ...], list[SourceRun]] = {}


def source_of(path: Path) -> tuple[Path, tuple[str, ...]]:
    """The file or the folder of events behind a run's path, and the rest of the path, which picks among its runs."""
    for file in itertools.takewhile(lambda parent: not parent.is_dir(), path.parents):
        if file.is_file():
            return file, path.relative_to(file).parts
    has_table = path.is_dir() and (fmt.holds_run(path) or not events.accepts(path))
    return path / fmt.METRICS_FILE if has_table else path, ()


def is_source(path: Path) -> bool:
    """Whether `read_source` is the one to read this path, or to say what is wrong with it."""
    source, _ = source_of(path)
    return source.is_file() or events.accepts(source)


def is_events(path: Path) -> bool:
    return events.accepts(source_of(path)[0])


def files_of(path: Path) -> list[Path]:
    """The files that hold the numbers of the run at `path`."""
    source, _ = source_of(path)
    return events.event_files(source) or [source]


def sync_folder(path: Path) -> Path:
    """Where `jaxlog sync` keeps its notes on a run that has no folder of ours."""
    source, address = source_of(path)
    folder = source / EVENTS_SYNC_DIR if source.is_dir() else source.with_name(source.name + SYNC_SUFFIX)
    return folder.joinpath(*address)


def without_seed(path: Path) -> Path:
    """The path that the seeds of one setting in a file share, such as `all.csv/algo=ppo`. Any other is unchanged."""
    return path.parent if path.name.lower().startswith("seed=") and not path.exists() else path


def check_only_seeds_differ(paths: Sequence[Path]) -> None:
    """Raise if these runs of one file are of several settings, whose mean would say nothing."""
    source, address = source_of(paths[0])
    if address and len(set(map(without_seed, paths))) > 1:
        raise RunNotFoundError(
            f"{source} holds runs that differ in more than their seed. Name one setting, such as "
            f"{without_seed(paths[0])}, or use jaxlog ls."
        )


def read_source(path: Path, step_names: Sequence[str], live: bool) -> list[SourceRun]:
    """The runs at `path`, in whichever format they are. `Source.read` describes the arguments."""
    source, address = source_of(path)
    stat = source.stat()
    version = (source.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns, tuple(step_names), live)
    if not address or (runs := _last_split.get(version)) is None:
        _last_split.clear()
        runs = _read(source, step_names, live)
        if len(runs) > 1:
            _last_split[version] = runs
    if len(runs) == 1 and not address:
        return [replace(runs[0], path=path)]
    if chosen := [run for run in runs if run.path.parts[: len(address)] == address]:
        return [replace(run, path=source / run.path) for run in chosen]
    names = ["/".join(run.path.parts[: len(address)]) for run in runs]
    offer = f"It holds {listed(names)}.{suggest('/'.join(address), names)}" if runs[1:] else "It is one run."
    raise JaxLogValueError(f"{source} has no run {'/'.join(address)!r}. {offer}")


def _read(source: Path, step_names: Sequence[str], live: bool) -> list[SourceRun]:
    """Every run of a source, with paths that are relative to it."""
    if source.is_file():
        wandb_folder.refuse(source)
    # Warnings are held back until the file has been read, so that an error comes alone.
    notes: list[str] = []
    notify = Once(notes.append)
    module = next(module for module in _SOURCES if module.accepts(source))
    table = module.read(source, step_names, live, notify)
    if table.lines.columns is EMPTY and not live:
        raise JaxLogValueError(f"{source} is empty.")
    # A folder of events is one run, whatever its tags are called.
    parts = [Part((), table.config, table.lines)] if module is events else split(source, table, notify)
    for note in notes:
        warn(f"{source}, {note}")

    if source.is_dir():
        name = source.resolve().name
    elif source.name == fmt.METRICS_FILE or module is events:
        name = source.resolve().parent.name
    else:
        name = source.stem
    return [
        SourceRun(
            Path(*part.address),
            "/".join([name, *part.address]),
            part.config,
            by_step(part.lines.columns),
            table.is_foreign or bool(part.address),
        )
        for part in parts
    ]
