"""Reading one run from a folder, a file or a URL.

`load` gives a `StoredRun`, which the rest of the package works with, and `read_run` wraps that in the public `Run`. A
run folder is parsed by `columns`, and what other programs wrote by `sources`. Both give float arrays.

Mirrors and resumed runs need the values exactly as they were written, with integers and media. The functions from
`merged_rows` on read those from the folder, line by line.
"""

import contextlib
import difflib
import functools
import heapq
import itertools
import json
import math
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import (
    JaxLogError,
    JaxLogKeyError,
    JaxLogOSError,
    JaxLogTypeError,
    JaxLogValueError,
    Once,
    RunNotFoundError,
    import_extra,
    suggest,
    warn,
)
from jaxlog_tracking.media import Histogram, Media
from jaxlog_tracking.rows import COUNT_KEY, Row
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import sources
from jaxlog_tracking.runs.columns import EMPTY, Columns, by_step, read_own
from jaxlog_tracking.runs.config import Config, flatten_config
from jaxlog_tracking.runs.folder import LineNumbers
from jaxlog_tracking.runs.format import is_url
from jaxlog_tracking.runs.incidents import Incident, describe, read_incidents
from jaxlog_tracking.runs.notebook import html_table
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.runs.remote import local_copy, url_of
from jaxlog_tracking.runs.sources import foreign_csv, wandb_folder
from jaxlog_tracking.runs.sources.table import check_size
from jaxlog_tracking.runs.summary import RunSummary, summarise

if TYPE_CHECKING:
    import pandas


class Run:
    """A run's config and values, as `read_run` found them.

    Attributes:
        name: The name that the tracker was given, or else that of the folder or file.
        path: The folder or file that was read; for a URL, a temporary copy. A run that shares its file with others
            has a path such as `all.csv/seed=1`, which `read_run` takes.
        status: `"finished"`, `"failed"`, or `"running"`, which a killed run stays. `None` for a run from elsewhere.
        config: The run's config. For a run from elsewhere, its hparams or the columns that name it.
        keys: Every column but `step` and `wall_time`.
        origin: The `command`, `git_commit`, `git_dirty`, `versions`, `devices`, `processes` and `step` of the first
            start, and under `resumes` those of each later one. It is empty if the run has no record of them.
        parent: For a fork, the `name` and `path` of the run that it came from, and the `step` at which it left it,
            as a count. `None` for any other run.
        tags: The tracker's `tags`, and those from `jaxlog edit`.
        notes: The same for `notes`; empty if there are none.
    """

    def __init__(self, source: "StoredRun") -> None:
        self._stored = source
        self.name: str = source.manifest.name or source.path.name
        self.path: Path = source.path
        self.status: str | None = source.manifest.status if source.folder else None
        self.config: Config = source.manifest.config
        self.keys: list[str] = source.keys
        first, resumes = source.manifest.origin, source.manifest.resumes
        self.origin: dict[str, Any] = first | {"resumes": resumes} if first or resumes else {}
        self.parent: fmt.Parent | None = source.manifest.parent
        self.tags: list[str] = source.manifest.tags
        self.notes: str = source.manifest.notes

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks the attributes added since. The first has a `first_release.Source`.
        Run.__init__(self, state.pop("_source").as_stored_run() if "_source" in state else state["_stored"])
        vars(self).update(state)

    @functools.cached_property
    def incidents(self) -> list[Incident]:
        """The steps in which a value became NaN or infinite, or a watched key spiked, in order."""
        return self._stored.incidents()

    def series(self, key: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps at which `key` was logged, in order, and its values. A logged NaN is among them."""
        if key not in self._stored.columns.positions:
            is_histogram = key in self._histogram_keys()
            hint = (
                f" It is a histogram: use histograms({key!r})." if is_histogram else suggest(key, self.keys)
            )
            raise JaxLogKeyError(f"{self.path} has no column {key!r}.{hint}")
        return self._stored.columns.series(key)

    def histograms(self, key: str) -> list[tuple[int, Histogram]]:
        """Each step at which `key` was logged as a histogram, in order, with that histogram."""
        found = [(step, value) for step, value in self._media(key) if isinstance(value, Histogram)]
        if not found:
            hint = f" Use series({key!r})." if key in self.keys else suggest(key, self._histogram_keys())
            raise JaxLogKeyError(f"{self.path} has no histogram {key!r}.{hint}")
        return found

    def media(self, key: str) -> list[tuple[int, Media]]:
        """Each step at which `key` was written as an image, a video or any other media, in order, with that value."""
        keys = {line["key"] for line in self._stored.media()}
        if key not in keys:
            hint = f" Use series({key!r})." if key in self.keys else suggest(key, keys)
            raise JaxLogKeyError(f"{self.path} has no media {key!r}.{hint}")
        with explaining_os_errors(self.path):
            return self._media(key)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row per step, with the columns `step`, `wall_time` and `keys`. What was not logged is NaN."""
        columns = self._stored.columns
        names = sorted(columns.positions, key=lambda name: name != "wall_time")
        indices = [columns.positions[name] for name in names]
        values = np.where(columns.present, columns.values, np.nan)[:, indices]
        frame: pandas.DataFrame = import_extra("pandas", "pandas").DataFrame(
            values, columns=names, copy=False
        )
        frame.insert(0, "step", columns.steps)
        return frame

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r}: {len(self._stored.columns.steps)} rows, {len(self.keys)} keys>"

    def _repr_html_(self) -> str:
        summary = self._stored.summary
        facts = [self.status, "no rows" if summary.step is None else f"step {summary.step}"]
        stats = ("last", "min", "max")
        values = zip(summary.keys, *(summary.of(stat).values() for stat in stats), strict=True)
        tables = [html_table(f"{self.name}: {', '.join(filter(None, facts))}", ["key", *stats], list(values))]
        if self.config:
            tables.append(html_table("", ["config", "value"], list(flatten_config(self.config).items())))
        if self.incidents:
            tables.append(
                html_table("", ["incidents"], [[self._stored.describe(each)] for each in self.incidents])
            )
        return "".join(tables)

    def _media(self, key: str) -> list[tuple[int, Media]]:
        latest = {line["step"]: line for line in self._stored.media() if line["key"] == key}
        folder = self._stored.folder or self.path
        loaded = ((step, fmt.load_media(folder, latest[step], warn)) for step in sorted(latest))
        return [(step, value) for step, value in loaded if value is not None]

    def _histogram_keys(self) -> set[str]:
        return {line["key"] for line in self._stored.media() if line["type"] == Histogram.media_type}


def read_run(path: str | os.PathLike[str], *, step: str | None = None) -> Run:
    r"""Read a run folder, a CSV or JSON Lines file, or a folder of TensorBoard events, even while it is written.

    Args:
        path: The folder or the file, or its fsspec URL.
        step: The column of such a file that holds the steps, such as `"time/total_timesteps"`. By default it
            is `step`, `global_step`, `_step` or else `epoch`.

    >>> _ = Path("metrics.csv").write_text("Step;loss\n100;0,25\n50;0,5\n")
    >>> read_run("metrics.csv").series("loss")
    (array([ 50, 100]), array([0.5 , 0.25]))
    """
    if not isinstance(step, str | None):
        raise JaxLogTypeError(f"step takes the name of a column, and got {step!r}.")
    return Run(load(path, () if step is None else [step]))


@dataclass(frozen=True)
class StoredRun:
    """A run as it was at the time of reading. Its media and incidents are read from disk when asked for.

    Attributes:
        path: The folder or file that was read.
        folder: The run folder, or `None` for a run from elsewhere, which has no `run.json`. The `manifest` of such a
            run holds only a name, a status and a config.
        is_foreign: Whether another program saved the numbers.
    """

    path: Path
    folder: Path | None
    manifest: fmt.Manifest
    columns: Columns
    is_foreign: bool

    @property
    def keys(self) -> list[str]:
        return [key for key in self.columns.positions if key != "wall_time"]

    @functools.cached_property
    def summary(self) -> RunSummary:
        return summarise(self.columns)

    def media(self) -> Iterator[fmt.MediaLine]:
        """The lines of `media.jsonl`, as written. Of several for one step and key, the last one holds."""
        if self.folder:
            yield from (fmt.parse_media_line(self.folder, line) for _, line in fmt.media_lines(self.folder))

    def incidents(self) -> list[Incident]:
        with explaining_os_errors(self.path):
            return read_incidents(self.folder) if self.folder else []

    def counts(self) -> NDArray[np.int64]:
        """The count of steps at each row, whether or not the row has a label."""
        columns, counts = self.columns, self.columns.steps.copy()
        if (at := columns.positions.get(COUNT_KEY)) is not None:
            labelled = columns.present[:, at] & (abs(columns.values[:, at]) < 2**53)
            counts[labelled] = columns.values[labelled, at]
        return counts

    def label_of(self, count: int) -> int | None:
        """The label of the first row at or after this count, or `None` if that row shows its count."""
        counts, steps = self.counts(), self.columns.steps
        return next(
            (int(steps[at]) for at in np.flatnonzero(counts >= count)[:1] if steps[at] != counts[at]), None
        )

    def describe(self, incident: Incident) -> str:
        return describe(incident, self.label_of(incident.step))

    def rows(self, first_step: float) -> Iterator[Row]:
        """A row for each step from `first_step` on, in order, with its media."""
        rows = (
            self._foreign_rows(first_step) if self.is_foreign else _number_rows(csv_of(self.path), first_step)
        )
        return _with_media(self.folder, rows, first_step, warn) if self.folder else rows

    def _foreign_rows(self, first_step: float) -> Iterator[Row]:
        """The rows of another program's file. All values are floats, as spreadsheets do not keep integers apart."""
        columns = self.columns
        for step, numbers, present in zip(
            columns.steps.tolist(), columns.values, columns.present, strict=True
        ):
            if step >= first_step:
                values = {key: float(numbers[at]) for key, at in columns.positions.items() if present[at]}
                if not math.isfinite(wall_time := values.pop("wall_time", math.nan)):
                    wall_time = os.path.getmtime(sources.files_of(self.path)[-1])
                yield Row(step, wall_time, values)


def run_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The local path of the run at `path`, or of each of its replicas. A URL is downloaded first."""
    if not isinstance(path, str | os.PathLike):
        raise JaxLogTypeError(f"Expected the path of a run folder or a file, and got {path!r}.")
    path = local_copy(url) if (url := url_of(path)) else Path(os.path.expanduser(path))
    if fmt.is_unfinished_fork(path):
        raise RunNotFoundError(f"There is no run in {path} yet: a fork is being copied there, or was killed.")
    if path.is_file() or fmt.holds_run(path):
        return [path]
    if sources.is_source(path) and not fmt.replica_dirs(path):
        return [path]
    if not path.exists():
        raise no_such_path(path)
    if not path.is_dir():
        raise RunNotFoundError(f"There is no run at {path}: it is a pipe or a device. Save it to a file.")
    if replicas := fmt.replica_dirs(path):
        return replicas
    folders = [each for each in path.iterdir() if each.is_dir()]
    runs = [each for each in folders if fmt.holds_run(each) or sources.is_source(each)]
    if (inside := max(runs, key=os.path.getmtime, default=None)) is None:
        wandb_folder.refuse(path)
    hint = f" Did you mean {inside}? For all of them, use read_runs or jaxlog ls." if inside else ""
    raise RunNotFoundError(
        f"There is no run in {path}: it has no {fmt.METRICS_FILE} or {fmt.MANIFEST_FILE}.{hint}"
    )


def no_such_path(path: str | Path) -> RunNotFoundError:
    """The error for a path that is not there, with the nearest name in place of its first part that is missing."""
    missing = next((part for part in reversed(Path(path).parents) if not os.path.exists(part)), Path(path))
    hint = ""
    with contextlib.suppress(OSError):
        for name in difflib.get_close_matches(missing.name, os.listdir(missing.parent), n=1):
            hint = f" Did you mean {missing.with_name(name) / Path(path).relative_to(missing)}?"
    return RunNotFoundError(f"There is no run at {path}: no such file or folder.{hint}")


def csv_of(path: Path) -> Path:
    """The CSV file of a run folder, or `path` itself if it is a file."""
    return path / fmt.METRICS_FILE if path.is_dir() else path


def folder_of(path: Path) -> Path | None:
    """The run folder that `path` is, or whose `metrics.csv` it is."""
    file = csv_of(path)
    return (
        file.parent if file.name == fmt.METRICS_FILE and (file.parent / fmt.MANIFEST_FILE).exists() else None
    )


def load(path: str | os.PathLike[str], step_names: Sequence[str] = ()) -> StoredRun:
    """The one run at `path`. A CSV file's steps are in the first column of `step_names` that it has."""
    with explaining_os_errors(path):
        found, *_ = paths = run_paths(path)
        if url_of(path):
            safe_path = without_login(os.fspath(path)).rstrip("/")
            is_inside = found.name.startswith("replica_") and not safe_path.endswith(f"/{found.name}")
            example = f"{safe_path}/{found.name}"
        else:
            safe_path, is_inside, example = str(path), found != Path(os.path.expanduser(path)), str(found)
        if is_inside:
            raise JaxLogValueError(
                f"{safe_path} holds {len(paths)} replicas. Read one of them, such as {example}."
            )
        run, *others = runs = _load(found, step_names, live=False)
        if others:
            example = "" if is_url(path) else f", or one of them, such as {run.path}"
            error = sources.SeveralRunsError(
                f"{safe_path} holds {len(runs)} runs. Read them all with read_runs{example}."
            )
            error.paths = [each.path for each in runs]
            raise error
        return run


def load_replicas(
    path: str | os.PathLike[str], step_names: Sequence[str] = (), *, live: bool = False
) -> list[StoredRun]:
    """The run at `path`, each of its replicas, or each run in a file. With `live`, a file may still be growing."""
    with explaining_os_errors(path):
        return [run for found in run_paths(path) for run in _load(found, step_names, live)]


@contextlib.contextmanager
def explaining_os_errors(path: object) -> Iterator[None]:
    try:
        yield
    except JaxLogError:
        raise
    except OSError as error:
        raise JaxLogOSError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def has_fixed_steps(path: Path) -> bool:
    """Whether the run has no choice of step columns, as a tracker's run and TensorBoard's events have not."""
    return folder_of(path) is not None or sources.is_events(path)


def check_step_names(paths: Sequence[Path], step_names: Sequence[str]) -> None:
    """Raise if the user named a step column and the steps of every run are fixed."""
    if step_names and "step" not in step_names and all(map(has_fixed_steps, paths)):
        what = "is a tracker's run" if folder_of(paths[0]) else "holds TensorBoard events"
        raise JaxLogValueError(
            f"{paths[0]} {what}, whose steps cannot be replaced by {step_names[0]!r}. "
            "Name a step column only for a CSV or JSON Lines file on its own."
        )


def _load(path: Path, step_names: Sequence[str], live: bool) -> list[StoredRun]:
    if not all(map(str.strip, step_names)):
        raise JaxLogValueError("The name of the step column is empty.")
    check_step_names([path], step_names)
    if (folder := folder_of(path)) is not None:
        return [_load_folder(path, folder)]
    status: Literal["running", "finished"] = "running" if live else "finished"
    return [
        StoredRun(
            run.path,
            None,
            fmt.Manifest(name=run.name, status=status, config=run.config),
            run.columns,
            run.is_foreign,
        )
        for run in sources.read_source(path, step_names, live)
    ]


def _load_folder(path: Path, folder: Path) -> StoredRun:
    file, manifest = folder / fmt.METRICS_FILE, fmt.read_manifest(folder)
    # Warnings are held back until the file has been read, so that an error comes alone.
    notes: list[str] = []
    note_once = Once(notes.append)

    def keep_unended(line: int, has_all_cells: bool) -> bool:
        # The tracker ends every line, so this one is torn.
        if manifest.status != "running":
            note_once(foreign_csv.unended_note(line, is_kept=False))
        return False

    # A tracker makes run.json first, so only a run that is starting may lack its CSV file.
    if manifest.status == "running" and not file.exists():
        return StoredRun(path, folder, manifest, EMPTY, is_foreign=True)
    check_size(file)
    lines, unended = read_own(file) or (None, None)
    is_foreign = lines is None
    if lines is None:
        lines = foreign_csv.parse(file, (), keep_unended, note_once).lines
    elif unended:
        keep_unended(unended, False)
    for note in notes:
        warn(f"{file}, {note}")
    # Steps that go back need no warning here: a resume removes the rows that it repeats, so an earlier step is meant.
    return StoredRun(path, folder, manifest, by_step(lines.columns), is_foreign)


def merged_rows(
    folder: Path,
    first_step: float = -math.inf,
    notify: Callable[[str], None] = warn,
    end: LineNumbers | None = None,
) -> Iterator[Row]:
    """A row for each step from `first_step` on, in order, with its media. Lines from `end` on are left out."""
    lines, media_lines = end or (None, None)
    rows = _number_rows(folder / fmt.METRICS_FILE, first_step, lines)
    return _with_media(folder, rows, first_step, notify, media_lines)


def appended_rows(
    folder: Path, start: LineNumbers, length: int, notify: Callable[[str], None]
) -> Iterator[Row]:
    """`length` rows of a live run from `start` on, one for each line, for a mirror that has fallen behind."""
    media = (json.loads(line) for _, line in itertools.islice(fmt.media_lines(folder), start.media, None))
    upcoming = next(media, None)
    with fmt.open_metrics(folder / fmt.METRICS_FILE) as metrics:
        for line in itertools.islice(metrics.lines(), start.metrics, start.metrics + length):
            row, own = _parse_row(metrics.keys, line), []
            while upcoming is not None and (upcoming["step"], upcoming["wall_time"]) == (
                row.step,
                row.wall_time,
            ):
                own.append(upcoming)
                upcoming = next(media, None)
            yield _adding_media(folder, row, own, notify)


def step_times(folder: Path) -> dict[int, float]:
    """The wall time of each step's last line."""
    with fmt.open_metrics(folder / fmt.METRICS_FILE) as metrics:
        return {metrics.step(line): float(line.split(b",", 2)[1]) for line in metrics.lines()}


def latest_values(folder: Path, keys: Collection[str], lines: int) -> dict[str, tuple[int, float]]:
    """For each key, the greatest count of steps that has a value among the table's first `lines`, and that value."""
    found: dict[str, tuple[tuple[int, float], float]] = {}
    with fmt.open_metrics(folder / fmt.METRICS_FILE) as metrics:
        columns = {key: column for column, key in enumerate(metrics.keys, 2) if key in keys}
        for line in itertools.islice(metrics.lines(), lines if columns else 0):
            cells = fmt.split_line(line)
            when = metrics.count(line), float(cells[1])
            for key, column in columns.items():
                if cells[column] and when >= found.get(key, (when,))[0]:
                    found[key] = when, _number(cells[column])
    return {key: (count, value) for key, ((count, _), value) in found.items()}


def _number(cell: bytes) -> float:
    return int(cell) if cell.lstrip(b"-").isdigit() else float(cell)


def _number_rows(file: Path, first_step: float, line_limit: int | None = None) -> Iterator[Row]:
    with fmt.open_metrics(file) as metrics:
        for lines in metrics.lines_by_step(line_limit):
            if metrics.step(lines[0]) >= first_step:
                yield _parse_row(metrics.keys, fmt.merge_lines(lines))


def _parse_row(keys: Sequence[str], line: bytes) -> Row:
    step, wall_time, *cells = fmt.split_line(line)
    numbers = {key: _number(cell) for key, cell in zip(keys, cells, strict=True) if cell}
    return Row(int(step), float(wall_time), numbers)


def _with_media(
    folder: Path,
    rows: Iterator[Row],
    first_step: float,
    notify: Callable[[str], None],
    line_limit: int | None = None,
) -> Iterator[Row]:
    # Only offsets are kept, so that a long run's histograms are never in memory all at once.
    offsets: dict[int, list[int]] = defaultdict(list)
    wall_times = {}
    for offset, text in itertools.islice(fmt.media_lines(folder), line_limit):
        if (line := fmt.parse_media_line(folder, text))["step"] >= first_step:
            offsets[line["step"]].append(offset)
            wall_times[line["step"]] = line["wall_time"]
    if not offsets:
        yield from rows
        return
    # A kill can come between saving a row's media and its line in `metrics.csv`. Such media get an empty row.
    empty = (Row(step, wall_times[step], {}) for step in sorted(offsets))
    step_of = operator.attrgetter("step")
    with open(folder / fmt.MEDIA_FILE, "rb") as file:
        for step, candidates in itertools.groupby(heapq.merge(rows, empty, key=step_of), step_of):
            own = []
            for offset in offsets.get(step, ()):
                file.seek(offset)
                own.append(json.loads(file.readline()))
            yield _adding_media(folder, next(candidates), own, notify)


def _adding_media(
    folder: Path, row: Row, lines: Sequence[fmt.MediaLine], notify: Callable[[str], None]
) -> Row:
    loaded = {line["key"]: fmt.load_media(folder, line, notify) for line in lines}
    media = {key: value for key, value in loaded.items() if value is not None}
    return Row(row.step, row.wall_time, {**row.values, **media}) if media else row
