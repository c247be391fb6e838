"""Reading many runs without their rows, which is all that a listing needs and takes little time and memory.

An `Outline` has a run's name, status and config, and each key's last, least, greatest and mean value.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxlog_tracking.analysis.fields import fields_of
from jaxlog_tracking.rows import sort_keys
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.config import Config
from jaxlog_tracking.runs.reader import StoredRun, check_step_names, has_fixed_steps, load
from jaxlog_tracking.runs.search import read_all, run_names
from jaxlog_tracking.runs.summary import RunSummary, read_summary


@dataclass(frozen=True)
class Outline:
    """A run without its rows. `config` is flat, and `status` is `None` for a CSV file on its own.

    The attributes after `summary` need defaults, because an earlier release's pickles lack them.

    Attributes:
        step_names: The names of step columns with which the run was read.
        stored: The whole run, if the caller holds it anyway.
    """

    name: str
    path: Path
    status: str | None
    config: Config
    summary: RunSummary
    tags: Sequence[str] = ()
    parent: fmt.Parent | None = None
    step_names: Sequence[str] = ()
    stored: StoredRun | None = field(default=None, compare=False, repr=False)

    def rows(self) -> StoredRun:
        """The whole run. Rows that have to be read for it are not kept."""
        return self.stored or load_among_others(self.path, self.step_names)


def outline_of(run: StoredRun) -> Outline:
    status = run.manifest.status if run.folder else None
    return replace(_outline(run.path, run.manifest, run.summary), status=status, stored=run)


def _outline(path: Path, manifest: fmt.Manifest, summary: RunSummary) -> Outline:
    config = fields_of(manifest.config)
    return Outline(manifest.name, path, manifest.status, config, summary, manifest.tags, manifest.parent)


def load_among_others(path: Path, step_names: Sequence[str]) -> StoredRun:
    """The names of step columns are meant for the CSV files, and a tracker's run keeps its own steps."""
    return load(path, step_names if step_names and not has_fixed_steps(path) else ())


def read_outlines(paths: Sequence[str | os.PathLike[str]], step_names: Sequence[str] = ()) -> list[Outline]:
    """Every run below the paths, each with a name of its own."""

    def read(path: Path) -> Outline:
        if not (path / fmt.MANIFEST_FILE).exists() or (summary := read_summary(path)) is None:
            return replace(
                outline_of(load_among_others(path, step_names)), stored=None, step_names=step_names
            )
        return _outline(path, fmt.read_manifest(path), summary)

    found = read_all(paths, read)
    outlines = [outline for each in found for outline in each.replicas]
    check_step_names([outline.path for outline in outlines], step_names)
    names = run_names(found, lambda outline: (outline.name, outline.path))
    return [replace(outline, name=name) for outline, name in zip(outlines, names, strict=True)]


def keys_of(outlines: Iterable[Outline]) -> list[str]:
    return sort_keys(set().union(*(outline.summary.keys for outline in outlines)))
