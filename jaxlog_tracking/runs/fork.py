"""`Fork`, which begins a new run with a copy of another's rows, for `JaxLogTracker(fork_from=...)`.

The parent is only read, and is not locked, so it may be live. The copy is complete in itself: it outlives the parent,
and everything that works on a run folder works on it.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from jaxlog_tracking.errors import JaxLogOSError, JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.replicas import Replicas
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs import rewind
from jaxlog_tracking.runs.incidents import format_incident, read_incidents, rewind_incidents
from jaxlog_tracking.runs.origin import without_login
from jaxlog_tracking.runs.reader import Run, explaining_os_errors, folder_of, run_paths
from jaxlog_tracking.runs.remote import downloaded_from


class Fork:
    """The parent of a new run, and the step at which the new run leaves it. Nothing is read before `inspect`.

    Args:
        start_step: That step, as a count. By default it is where the parent ends at the first `inspect`.
    """

    def __init__(self, parent: object, start_step: int | None, replicas: Replicas) -> None:
        path = parent.path if isinstance(parent, Run) else parent
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise JaxLogTypeError(f"fork_from takes a run's folder, its URL or a Run, and got {parent!r}.")
        url = path if fmt.is_url(path) else downloaded_from(Path(path))
        place = url.rstrip("/") if url else os.path.abspath(os.path.expanduser(path))
        self._place = place.removesuffix(f"{'/' if url else os.sep}{fmt.METRICS_FILE}")
        self._step, self._replicas = start_step, replicas
        self._ends: list[rewind.Progress] = []

    def __str__(self) -> str:
        return without_login(self._place)

    def overlaps(self, dir: Path | str) -> bool:
        """Whether a tracker with this `dir`, a path or a URL, would write into the parent."""

        def normalised(place: str) -> Path:
            place = without_login(place).removeprefix("file://")
            return Path(place if fmt.is_url(place) else os.path.realpath(place))

        own, parent = normalised(str(dir)), normalised(self._place)
        return own in (parent, fmt.tracker_dir(parent)) or fmt.tracker_dir(own) == parent

    def inspect(self) -> list[rewind.Progress]:
        """Where each of the new runs goes on from. Raises if the parent does not reach the step."""
        if not self._ends:
            with explaining_os_errors(self):
                sources = self._sources()
                end = max(rewind.find_progress(source, None).count for source in set(sources))
                if self._step is not None and self._step > end:
                    raise JaxLogValueError(
                        f"start_step={self._step} is beyond the end of {self}, whose last row is at step {end}. "
                        "start_step counts steps, also where rows show a label. If the parent is still training, "
                        "have it call tracker.flush() before each checkpoint."
                    )
                self._step = end if self._step is None else self._step
                self._ends = [rewind.find_progress(source, self._step) for source in sources]
        return self._ends

    def _sources(self) -> list[Path]:
        """The local folder from which each new run is copied. A parent without replicas serves them all."""
        sources = run_paths(self._place)
        if not all(source.is_dir() and folder_of(source) for source in sources):
            raise JaxLogValueError(f"fork_from takes a tracker's run, and {self} has no {fmt.MANIFEST_FILE}.")
        if len(sources) not in (1, self._replicas.size):
            raise JaxLogValueError(
                f"{self} has {len(sources)} replicas, and its fork has replicas={self._replicas}. Pass "
                f"replicas={len(sources)}, or fork from one of them, such as {self}/{sources[0].name}."
            )
        return sources * (self._replicas.size // len(sources))

    def copy_to(
        self,
        dir: Path,
        folders: Sequence[Path],
        manifests: Sequence[fmt.Manifest],
        notify: Callable[[str], None],
    ) -> None:
        """Fill the empty run folders of a tracker's `dir`. If it is killed or raises, `dir` holds no run."""
        ends = self.inspect()
        assert self._step is not None
        for source in dict.fromkeys(self._sources()):
            if _is_torn(source) and self._step >= (last := rewind.find_progress(source, None).count):
                notify(
                    f"The table of {self._path_of(source)} ends in a line without a line break, which may be cut "
                    f"short. The fork leaves it out, and has the rows up to step {last}."
                )
        fmt.write_whole(dir / fmt.FORKING_FILE, b"")
        try:
            for source, folder, manifest, end in zip(self._sources(), folders, manifests, ends, strict=True):
                folder.mkdir(exist_ok=True)
                theirs = fmt.read_manifest(source)
                _copy_up_to(self._step, source, folder, manifest.replica)
                if rewind.find_progress(folder, None).count < end.count:
                    raise JaxLogOSError(f"{self} was rewound or replaced while it was being forked.")
                manifest.parent = fmt.Parent(theirs.name, self._path_of(source), self._step)
                manifest.step_key, manifest.reducers, manifest.order = (
                    theirs.step_key,
                    theirs.reducers,
                    theirs.order,
                )
                manifest.origin = manifest.origin | {"step": self._step}
                fmt.write_manifest(folder, manifest)
        except BaseException:
            rewind.remove_unfinished_fork(dir)
            raise
        (dir / fmt.FORKING_FILE).unlink()

    def _path_of(self, source: Path) -> Path | str:
        is_inside = fmt.REPLICA_DIR.fullmatch(source.name) and not self._place.endswith(source.name)
        place = f"{self}/{source.name}" if is_inside else str(self)
        return place if fmt.is_url(place) else Path(place)


def _is_torn(source: Path) -> bool:
    """Whether the table has been cut. A live or killed run has a torn line as a matter of course."""
    table = rewind.table_as_written(source)
    if fmt.read_manifest(source, lambda _: None).status == "running" or not table.exists():
        return False
    with open(table, "rb") as file:
        file.seek(max(table.stat().st_size - 1, 0))
        return file.read(1) != b"\n"


def _copy_up_to(step: int, source: Path, target: Path, replica: int | None) -> None:
    """Copy the table first. A live writer saves it last, so the other files then have all that its rows need."""

    def write(name: str, lines: Sequence[bytes]) -> None:
        if lines:
            fmt.write_whole(target / name, b"".join(lines))

    if (table := rewind.table_as_written(source)).exists():
        rewind.copy_rows_up_to(step, table, target / fmt.METRICS_FILE)
    for name in fmt.LABELS_FILE, fmt.TOTALS_FILE:
        write(name, [fmt.json_line(note) for note in fmt.json_lines(source / name) if note[0] <= step])

    media = [line for _, line in fmt.media_lines(source) if rewind.count_of_media(source, line) <= step]
    write(fmt.MEDIA_FILE, media)
    for file in {fmt.parse_media_line(source, line).get("file", "") for line in media}:
        if fmt.is_own_file(path := f"{fmt.MEDIA_DIR}/{file}"):
            (target / fmt.MEDIA_DIR).mkdir(exist_ok=True)
            fmt.write_whole(target / path, (source / path).read_bytes())

    incidents = [each for each in read_incidents(source) if each.step <= step]
    write(fmt.INCIDENTS_FILE, [format_incident(replace(each, replica=replica)) for each in incidents])
    with tempfile.TemporaryDirectory() as unused:  # An incident also has the values of the steps after it.
        rewind_incidents(target, step, Path(unused, fmt.INCIDENTS_FILE))
