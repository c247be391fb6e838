"""The format of a run folder, which `docs/reference/run-folder.md` describes for users.

Writers and readers both go through this module. In order, it has the names of the files and folders, the ways to write
a file that survive a kill, `Manifest` for `run.json`, `MetricsFile` and the line functions for `metrics.csv`, and the
functions for `media.jsonl`.

Rows are appended while a run is live, so a step may have several lines, in any order. A last line without a line break
was torn by a kill, and readers must skip it.
"""

import contextlib
import csv
import hashlib
import io
import itertools
import json
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias, TypeGuard

import orjson

from jaxlog_tracking.errors import JaxLogValueError, RunNotFoundError, warn
from jaxlog_tracking.media import Media, media_types
from jaxlog_tracking.rows import COUNT_KEY, Row, sort_keys

FORMAT_VERSION = 3

MANIFEST_FILE = "run.json"
METRICS_FILE = "metrics.csv"
MEDIA_FILE = "media.jsonl"
NEW_CELLS_FILE = "new_cells.jsonl"
LABELS_FILE = "labels.jsonl"
TOTALS_FILE = "totals.jsonl"
INCIDENTS_FILE = "incidents.jsonl"
JSON_LINES_FILES = NEW_CELLS_FILE, LABELS_FILE, TOTALS_FILE, INCIDENTS_FILE, MEDIA_FILE
# It is not called `summary.json`, because many training scripts put a file of that name into the run folder.
SUMMARY_FILE = ".jaxlog-summary.json"
LOCK_FILE = ".lock"
# While this is in a tracker's `dir`, a fork is being copied into it, and the files there are not yet a run.
FORKING_FILE = ".jaxlog-forking"
MEDIA_DIR = "media"
BACKUP_DIR = "backup"
TENSORBOARD_DIR = "tensorboard"
WANDB_DIR = "wandb"
UNMERGED_FILE = f"{BACKUP_DIR}/unmerged.csv"
EVENTS_SUFFIX = ".jaxlog"

FIXED_COLUMNS = ("step", "wall_time")
# In `run.json`, this stands for the reducer of every key whose value depends on the clock.
PER_SECOND = "rate"

MediaLine: TypeAlias = dict[str, Any]
"""A line of `media.jsonl`: `step`, `wall_time`, `key`, `type`, perhaps `count`, and the fields of that type."""
_MEDIA_LINE_FIELDS = ("step", "wall_time", "key", "type", "count")

REPLICA_DIR = re.compile("replica_[0-9]+")
# These match paths relative to a tracker's `dir`, with forward slashes.
OWN_FOLDER = re.compile(rf"{REPLICA_DIR.pattern}|({REPLICA_DIR.pattern}/)?(media|backup|tensorboard)")
_OWN_FILE = re.compile(
    rf"({REPLICA_DIR.pattern}/)?"
    r"(run\.json|metrics\.csv|media\.jsonl|(labels|totals|incidents)\.jsonl|media/[0-9a-f]{32}[\w.-]*"
    r"|backup/(unmerged\.csv|rewind-[0-9]+-after-[0-9]+(-incidents)?\.\w+|damaged-[0-9]+-[\w.]+)"
    r"|tensorboard/events\.out\.tfevents\.[0-9]+\.jaxlog)"
)


def is_own_file(name: str) -> bool:
    """Whether a relative path names a file that makes up a run, and not a user's file or one outside the folder."""
    return _OWN_FILE.fullmatch(name) is not None


def is_url(path: object) -> TypeGuard[str]:
    return isinstance(path, str) and re.match(r"[A-Za-z][A-Za-z0-9+.:-]+://", path) is not None


def split_url(url: str) -> tuple[str, str]:
    """The URL of the tracker's `dir`, and the rest, which may name a replica's folder, a `metrics.csv` or both.

    >>> split_url("s3://bucket/run/replica_2/metrics.csv")
    ('s3://bucket/run', 'replica_2/metrics.csv')
    """
    match = re.fullmatch(rf"(.*?://.+?)((?:/{REPLICA_DIR.pattern})?(?:/metrics\.csv)?)/*", url, re.DOTALL)
    return (match[1], match[2].lstrip("/")) if match else (url, "")


def replica_dir(folder: Path, replica: int) -> Path:
    return folder / f"replica_{replica}"


def replica_dirs(folder: Path) -> list[Path]:
    """The replicas' run folders inside `folder`, in order."""
    found = [path for path in folder.glob("replica_*") if REPLICA_DIR.fullmatch(path.name)]
    return sorted(filter(holds_run, found), key=lambda path: int(path.name.removeprefix("replica_")))


def run_folders(folder: Path) -> list[Path]:
    """The run folders that a tracker's `dir` holds: itself if it is one, and those of its replicas."""
    return [folder] * holds_run(folder) + replica_dirs(folder)


def overlapping_folders(folder: Path) -> list[Path]:
    """The other folders whose writer would write the same files: a replica's parent, and replicas with a lock file."""
    inside = [lock.parent for lock in folder.glob(f"replica_*/{LOCK_FILE}")]
    return [folder.parent] * folder.name.startswith("replica_") + inside


def holds_run(folder: Path) -> bool:
    """Whether the folder has any of a run's own files."""
    has_files = any((folder / name).exists() for name in (MANIFEST_FILE, METRICS_FILE, MEDIA_FILE))
    return has_files and not is_unfinished_fork(folder)


def is_unfinished_fork(path: Path) -> bool:
    return os.path.exists(tracker_dir(path) / FORKING_FILE)


def tracker_dir(path: Path) -> Path:
    """The tracker's `dir` for a run folder, a replica's folder, or the `metrics.csv` in either."""
    folder = path.parent if path.name == METRICS_FILE else path
    return folder.parent if REPLICA_DIR.fullmatch(folder.name) else folder


def encode(text: str) -> bytes:
    """The text as UTF-8. Lone surrogates, which come from undecodable file names, are written as escapes."""
    return text.encode("utf-8", "backslashreplace")


def shorten(text: str, limit: int) -> str:
    """`text`, or if it has over `limit` bytes, its start and a hash of it all."""
    data = encode(text)
    if len(data) <= limit:
        return data.decode()
    return f"{data[: limit - 13].decode(errors='ignore')}-{hashlib.sha256(data).hexdigest()[:12]}"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends. If the block raises, `path` is unchanged."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with open(draft, "wb") as file:
            yield file
            # Without the sync, a power cut can leave an empty file in place of the old one.
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def append(path: Path, data: bytes, *, create: bool = False) -> None:
    """Add all of `data` to a file, or none of it.

    The file is opened for each call. Hundreds of run folders then stay within the limit on open files, and a forked
    child inherits no buffer that it could write a second time.
    """
    flags = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0) | (os.O_CREAT if create else 0)
    descriptor, size = os.open(path, flags, 0o666), None
    try:
        try:
            size, written = os.fstat(descriptor).st_size, 0
            while written < len(data):
                written += os.write(descriptor, data[written:])
        finally:
            os.close(descriptor)  # NFS reports a full disk here, with a part of the data written.
    except OSError:
        if size is not None:
            os.truncate(path, size)
        raise


def json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def json_lines(path: Path) -> list[Any]:
    """The values on a file's whole lines, or none if there is no such file."""
    try:
        return [json.loads(line) for _, line in whole_lines(path)]
    except ValueError as error:
        raise JaxLogValueError(
            f"{path} has a line that is not JSON ({error}). Correct or remove it."
        ) from error


@dataclass(frozen=True)
class Parent:
    """The run from which another was forked.

    Attributes:
        name: The parent's name at the time of the fork.
        path: Its run folder: an absolute path, or a str for a URL, without credentials.
        step: The count of steps up to which the fork has the parent's rows.
    """

    name: str
    path: Path | str
    step: int


@dataclass
class Manifest:
    """The contents of `run.json`.

    Attributes:
        status: A run that was killed stays `"running"`.
        replica: This run's index among the tracker's replicas, if it has any.
        group: The name that those replicas share.
        step_key: The key from which rows take their labels, if there is one.
        parent: The run from which this one was forked, if any.
        reducers: The reducer of each key that has one.
        order: The keys, in the order in which the program computes them. Formats 1 and 2 have none.
        backends: For each backend's name, the ids with which it finds this run in its service again.
        delivered: For each backend's name, the step up to which it is known to hold every row.
        described: For each backend's name, the name, tags and notes that it was last given.
        given: The tags and notes that the last tracker was given. A resume applies only what is new in its own, so
            that it does not undo `jaxlog edit`.
        added_config: What `update_config` has put into the config, which a resume keeps.
        earlier_configs: The configs that a resumed run had before, oldest first.
        origin: The command, commit and versions of the first start (`origin.py`). Format 1 has none.
        resumes: The same for each resume.
    """

    name: str = ""
    project: str | None = None
    status: Literal["running", "finished", "failed"] = "running"
    replica: int | None = None
    group: str | None = None
    step_key: str | None = None
    parent: Parent | None = None
    tags: list[str] = field(default_factory=list)
    notes: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    earlier_configs: list[dict[str, Any]] = field(default_factory=list)
    added_config: dict[str, Any] = field(default_factory=dict)
    reducers: dict[str, str] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    backends: dict[str, dict[str, Any]] = field(default_factory=dict)
    delivered: dict[str, int] = field(default_factory=dict)
    described: dict[str, dict[str, Any]] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)
    resumes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def description(self) -> dict[str, Any]:
        """The fields that `jaxlog edit` changes."""
        return {"name": self.name, "tags": list(self.tags), "notes": self.notes}

    def is_described_to(self, backend: str) -> bool:
        """Whether the backend has the run's present name, tags and notes."""
        return self.described.get(backend, Manifest(name=self.name).description) == self.description

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks the fields that were added since.
        vars(self).update(vars(Manifest()) | state)


def is_manifest_lost(folder: Path) -> bool:
    """Whether `run.json` is empty or cut short, as a power cut can leave it."""
    path = folder / MANIFEST_FILE
    start = tuple(b'{\n  "format_version": %d,' % version for version in range(1, FORMAT_VERSION + 1))
    if not path.is_file():
        return False
    data = path.read_bytes().rstrip(b"\0 \r\n")
    return not data or (data.startswith(start) and not data.endswith(b"\n}"))


def read_manifest(folder: Path, notify: Callable[[str], None] = warn) -> Manifest:
    """The folder's `run.json`. If that was lost, there is a warning, and the run counts as killed."""
    path = folder / MANIFEST_FILE
    if is_manifest_lost(folder):
        notify(
            f"{path} is empty or cut short, as after a power cut. The rows are not affected, but the run's "
            "config and its ids in the mirrors are lost."
        )
        return Manifest(name=folder.name)
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise RunNotFoundError(f"There is no run in {folder}: it has no {MANIFEST_FILE}.") from None
    except ValueError as error:
        raise JaxLogValueError(f"{path} is not valid JSON: {error}.") from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise JaxLogValueError(f"{path} has no format_version, so jaxlog-tracking did not write it.")
    if version > FORMAT_VERSION:
        raise JaxLogValueError(
            f"{path} has format version {version}, and this release knows versions up to {FORMAT_VERSION}. "
            "Upgrade with: pip install --upgrade jaxlog-tracking"
        )
    fields = {name: stored.get(name, default) for name, default in vars(Manifest()).items()}
    for name, default in vars(Manifest()).items():
        if default is not None and not isinstance(fields[name], type(default)):
            raise JaxLogValueError(
                f"{path} has {name}={fields[name]!r:.60}, where a {type(default).__name__} belongs. Correct or "
                "remove that field."
            )
    if (parent := fields["parent"]) is not None:
        try:
            place = parent["path"] if is_url(parent["path"]) else Path(parent["path"])
            fields["parent"] = Parent(str(parent["name"]), place, int(parent["step"]))
        except (KeyError, TypeError, ValueError):
            raise JaxLogValueError(
                f"{path} has parent={parent!r:.60}, where a name, a path and a step belong. Correct or remove "
                "that field."
            ) from None
    return Manifest(**fields)


def format_manifest(manifest: Manifest) -> bytes:
    fields = {"format_version": FORMAT_VERSION, **vars(manifest)}
    if parent := manifest.parent:
        fields["parent"] = vars(parent) | {"path": str(parent.path)}
    return manifest_text(fields)


def manifest_text(fields: Mapping[str, Any]) -> bytes:
    return encode(json.dumps(fields, indent=2, ensure_ascii=False) + "\n")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / MANIFEST_FILE, format_manifest(manifest))


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


class MetricsFile:
    """An open `metrics.csv`, read line by line. Cells stay bytes, so rewriting the file changes no digit.

    A live writer may keep the cells of new keys in `new_cells.jsonl` until it adds their columns. This class presents
    the file as if those columns were already there.

    Attributes:
        keys: The columns after `step` and `wall_time`.
        new_keys: The keys at the end of `keys` that the header does not have yet.
        has_own_header: Whether the header is, byte for byte, one that the tracker writes.
    """

    def __init__(self, file: BinaryIO, new_cells: Sequence[tuple[int, Mapping[str, float]]] = ()) -> None:
        self._file = file
        header = file.readline()
        while header.count(b'"') % 2 and (more := file.readline()):
            header += more
        columns = next(csv.reader(io.StringIO(header.decode("utf-8-sig", "replace"), newline="")), [])
        if tuple(columns[:2]) != FIXED_COLUMNS:
            raise self._changed("its header does not start with step,wall_time")
        if header.count(b'"') % 2 or (b"\n" in header and not header.endswith(b"\n")):
            raise self._changed("its header is cut short")
        self.keys = [unescape_key(cell) for cell in columns[2:]]
        self.has_own_header = header == header_line(list(dict.fromkeys([*FIXED_COLUMNS, *self.keys]))[2:])
        self._start = file.tell()
        # If the header has a key of `new_cells`, the writer has moved its cells into the table since they were read.
        self.new_keys = sort_keys({key for _, cells in new_cells for key in cells}.difference(self.keys))
        self.keys += self.new_keys
        self._new_cells = dict(new_cells)
        self._new_columns = {key: column for column, key in enumerate(self.new_keys)}
        self._count_column = self.keys.index(COUNT_KEY) + 2 if COUNT_KEY in self.keys else None

    def lines(self) -> Iterator[bytes]:
        """The whole lines below the header."""
        self._file.seek(self._start)
        whole = itertools.takewhile(lambda line: line.endswith(b"\n"), self._file)
        return itertools.starmap(self._widened, enumerate(line for line in whole if not line.isspace()))

    def lines_by_step(self, line_limit: int | None = None) -> Iterator[list[bytes]]:
        """For each step in ascending order, its lines as written. Only the first `line_limit` lines are read."""
        starts, offset = [], self._start
        for number, line in enumerate(itertools.islice(self.lines(), line_limit)):
            starts.append((self.step(line), number, offset))
            offset = self._file.tell()
        for _, group in itertools.groupby(sorted(starts), key=operator.itemgetter(0)):
            yield [self._widened(number, self._line_at(offset)) for _, number, offset in group]

    def step(self, line: bytes) -> int:
        """The line's `step` cell, which is its label or else its count. Raises if the line does not fit the header."""
        cell = line.partition(b",")[0]
        if line.count(b",") != len(self.keys) + 1 or not cell.lstrip(b"-").isdigit():
            raise self._changed(f"the line that starts with {line[:40]!r} does not fit its header")
        return int(cell)

    def stored_count(self, line: bytes) -> int | None:
        """The count that a labelled line keeps in a column of its own, or `None` if the line has no label."""
        if self._count_column is None:
            return None
        cell = line.split(b",", self._count_column + 1)[self._count_column].strip()
        return int(float(cell)) if cell else None

    def count(self, line: bytes) -> int:
        """The count of steps at which the line was written, whether or not it has a label."""
        step, count = self.step(line), self.stored_count(line)
        return step if count is None else count

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return next(line for line in self._file if not line.isspace())

    def _widened(self, number: int, line: bytes) -> bytes:
        """The line with its cells for `new_keys` added. `number` is its index among the lines."""
        if not self.new_keys:
            return line
        cells = [""] * len(self.new_keys)
        for key, value in self._new_cells.get(number, {}).items():
            if key in self._new_columns:
                cells[self._new_columns[key]] = str(value)
        return b"%s,%s\n" % (line.rstrip(), ",".join(cells).encode())

    def _changed(self, cause: str) -> JaxLogValueError:
        return JaxLogValueError(
            f"{self._file.name} was changed by another program: {cause}. Restore it, or start a new run."
        )


def new_cells_of(path: Path) -> list[tuple[int, Mapping[str, float]]]:
    """The cells that wait for a column in the table at `path`, as pairs of a line's index and its values.

    Call this before opening the table. The writer deletes these cells only after it has put them in the table, so in
    this order a reader finds each in one place or the other.
    """
    return json_lines(path.with_name(NEW_CELLS_FILE)) if path.name == METRICS_FILE else []


@contextlib.contextmanager
def open_metrics(path: Path) -> Iterator[MetricsFile]:
    new_cells = new_cells_of(path)
    with open(path, "rb") as file:
        yield MetricsFile(file, new_cells)


def widen_metrics(folder: Path, keys: Iterable[str] = ()) -> list[str]:
    """Rewrite `metrics.csv` with columns for `keys` and for the keys in `new_cells.jsonl`. Returns all its keys."""
    with open_metrics(folder / METRICS_FILE) as metrics:
        ordered = sort_keys({*metrics.keys, *keys})
    copy_metrics(folder / METRICS_FILE, folder / METRICS_FILE, ordered)
    with contextlib.suppress(OSError):  # If it stays, readers ignore it, as its keys are in the header now.
        (folder / NEW_CELLS_FILE).unlink()
    return ordered


def escape_key(key: str) -> str:
    """The header cell for a key. A leading apostrophe stops a spreadsheet from running it as a formula.

    >>> escape_key("=1+1"), unescape_key("'=1+1"), escape_key("loss")
    ("'=1+1", '=1+1', 'loss')
    """
    return f"'{key}" if _needs_escape(key) else key


def unescape_key(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_escape(cell[1:]) else cell


def _needs_escape(key: str) -> bool:
    # A key that only starts with apostrophes before such a character is escaped too, which keeps escaping reversible.
    # Outer spaces need it because spreadsheets and readers strip them.
    return re.match(r"'*(?:[-=+@\s]|\Z)", key) is not None or key[-1].isspace()


def header_line(keys: Sequence[str]) -> bytes:
    cells = [*FIXED_COLUMNS, *map(escape_key, keys)]
    # Spreadsheets in other locales also split at semicolons and tabs.
    quoted = (
        '"' + cell.replace('"', '""') + '"' if re.search(r'[,;"\t\r\n]', cell) else cell for cell in cells
    )
    return encode(",".join(quoted) + "\n")


def format_line(step: int, wall_time: float, numbers: Mapping[str, float], keys: Sequence[str]) -> bytes:
    """A row's line for `metrics.csv`, with a cell for each of `keys`."""
    cells = [step, wall_time, *map(numbers.get, keys)]
    # orjson is twenty times faster, but refuses huge integers, and spells NaN and infinity as null too.
    with contextlib.suppress(orjson.JSONEncodeError):
        line = orjson.dumps(cells)[1:-1]
        if b"n" not in line or line.count(b"null") == cells.count(None):
            return line.replace(b"null", b"") + b"\n"
    return (",".join("" if cell is None else str(cell) for cell in cells) + "\n").encode()


def split_line(line: bytes) -> list[bytes]:
    return line.rstrip().split(b",")


def merge_lines(lines: Sequence[bytes]) -> bytes:
    """Merge the lines of one step into one. In each column, the last cell that is not empty wins."""
    if len(lines) == 1:
        return lines[0]
    columns = zip(*map(split_line, reversed(lines)), strict=True)
    return b",".join(next(filter(None, column), b"") for column in columns) + b"\n"


def copy_metrics(
    source: Path, target: Path, keys: Sequence[str], keep: Callable[[int], bool] | None = None
) -> None:
    """Copy a `metrics.csv`, also onto itself, with the columns `keys` and the lines whose count `keep` accepts."""
    with replacing(target) as file, open_metrics(source) as metrics:
        file.write(header_line(keys))
        kept = (line for line in metrics.lines() if keep is None or keep(metrics.count(line)))
        file.writelines(with_columns(kept, metrics.keys, keys))


def with_columns(lines: Iterable[bytes], old_keys: Sequence[str], keys: Sequence[str]) -> Iterator[bytes]:
    """Rearrange lines from the columns `old_keys` to the columns `keys`. A new column gets empty cells."""
    old_columns = {key: column for column, key in enumerate(old_keys, 2)}
    pick = operator.itemgetter(0, 1, *(old_columns.get(key, -1) for key in keys))
    return (b",".join(pick([*split_line(line), b""])) + b"\n" for line in lines)


def format_media(row: Row, key: str, value: Media) -> tuple[bytes, dict[str, bytes]]:
    """The value's line for `media.jsonl`, and its file for `media/` by name, if it has one."""
    fields, files = dict(value.to_fields()), {}
    if taken := [name for name in _MEDIA_LINE_FIELDS if name in fields]:
        raise JaxLogValueError(f"to_fields gave the field {taken[0]!r}, which {MEDIA_FILE} needs for itself")
    if "file" in fields:
        # The file is named by its contents, so a user's key never becomes part of a path.
        name = hashlib.sha256(fields["file"]).hexdigest()[:32] + value.file_suffix
        files[name], fields["file"] = fields["file"], name
    line: MediaLine = {"step": row.step, "wall_time": row.wall_time, "key": key}
    if COUNT_KEY in row.values:
        line["count"] = row.values[COUNT_KEY]
    return json_line({**line, "type": value.media_type, **fields}), files


def is_media_file(name: str) -> bool:
    """Whether `format_media` could have given a file this name."""
    suffixes = {kind.file_suffix for kind in media_types().values()}
    return re.match("[0-9a-f]{32}", name) is not None and name[32:] in suffixes


def media_lines(folder: Path) -> Iterator[tuple[int, bytes]]:
    """The whole lines of `media.jsonl`, each with its offset."""
    return whole_lines(folder / MEDIA_FILE)


def whole_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is neither torn nor blank, with its offset in bytes. A missing file has none."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            if not line.endswith(b"\n"):
                return
            if not line.isspace():
                yield file.tell() - len(line), line


def parse_media_line(folder: Path, line: bytes) -> MediaLine:
    try:
        return dict(json.loads(line))
    except (TypeError, ValueError) as error:
        raise JaxLogValueError(
            f"{folder / MEDIA_FILE} has a line that is not a JSON object, starting with {line[:60]!r}."
        ) from error


def load_media(folder: Path, line: MediaLine, notify: Callable[[str], None]) -> Media | None:
    """The value that a line stands for, or `None` and a warning if no class for its type is defined."""
    if (kind := media_types().get(line["type"])) is None:
        notify(
            f"{folder / MEDIA_FILE} has media of the unknown type {line['type']!r}, which are skipped. Import "
            "the module that defines it, or upgrade jaxlog-tracking."
        )
        return None
    fields = {name: value for name, value in line.items() if name not in _MEDIA_LINE_FIELDS}
    if "file" in fields:
        if not is_media_file(fields["file"]):
            raise JaxLogValueError(
                f"{folder / MEDIA_FILE} has an entry that this release cannot read: {line}"
            )
        fields["file"] = (folder / MEDIA_DIR / fields["file"]).read_bytes()
    return kind.from_fields(fields)
