"""Reading many runs without their rows, which is all that a listing needs and takes little time and memory.

An `Outline` has a run's name, status and config, and each key's last, least, greatest and mean value.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxlog_tracking.rows import sort_keys
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.config import Config, flatten_config
from jaxlog_tracking.runs.reader import StoredRun, check_step_names, folder_of, load
from jaxlog_tracking.runs.search import read_all, run_names
from jaxlog_tracking.runs.summary import RunSummary, read_summary, summarise


@dataclass(frozen=True)
class Outline:
    """A run without its rows. `config` is flat, and `status` is `None` for a CSV file on its own."""

    name: str
    path: Path
    status: str | None
    config: Config
    summary: RunSummary


def outline_of(run: StoredRun) -> Outline:
    manifest = run.manifest
    status = manifest.status if run.folder else None
    return Outline(manifest.name, run.path, status, flatten_config(manifest.config), summarise(run.columns))


def load_among_others(path: Path, step_names: Sequence[str]) -> StoredRun:
    """The names of step columns are meant for the CSV files, and a tracker's run keeps its own steps."""
    return load(path, step_names if step_names and not folder_of(path) else ())


def read_outlines(paths: Sequence[str | os.PathLike[str]], step_names: Sequence[str] = ()) -> list[Outline]:
    """Every run below the paths, each with a name of its own."""

    def read(path: Path) -> Outline:
        if not (path / fmt.MANIFEST_FILE).exists() or (summary := read_summary(path)) is None:
            return outline_of(load_among_others(path, step_names))
        manifest = fmt.read_manifest(path)
        return Outline(manifest.name, path, manifest.status, flatten_config(manifest.config), summary)

    found = read_all(paths, read)
    outlines = [outline for each in found for outline in each.replicas]
    check_step_names([outline.path for outline in outlines], step_names)
    names = run_names(found, lambda outline: (outline.name, outline.path))
    return [replace(outline, name=name) for outline, name in zip(outlines, names, strict=True)]


def keys_of(outlines: Iterable[Outline]) -> list[str]:
    return sort_keys(set().union(*(outline.summary.keys for outline in outlines)))
