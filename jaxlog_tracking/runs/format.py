"""Version 1 of the run folder: its file names, `run.json`, and the header of `metrics.csv`.

`docs/run-folder.md` describes the format. Rows are appended while a run is live, so a step may have several
lines, in any order, and a last line without a line break is torn: readers must skip it.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal

from jaxlog_tracking.errors import JaxLogValueError, RunNotFoundError

FORMAT_VERSION = 1

MANIFEST_FILE = "run.json"
METRICS_FILE = "metrics.csv"
MEDIA_FILE = "media.jsonl"
LOCK_FILE = ".lock"
MEDIA_DIR = "media"
BACKUP_DIR = "backup"
TENSORBOARD_DIR = "tensorboard"
WANDB_DIR = "wandb"
UNMERGED_FILE = f"{BACKUP_DIR}/unmerged.csv"
EVENTS_SUFFIX = ".jaxlog"

FIXED_COLUMNS = ("step", "wall_time")


@dataclass
class Manifest:
    """The contents of `run.json`.

    Attributes:
        status: A run that was killed stays `"running"`.
        reducers: The reducer of each key that has one.
        backends: For each mirror's name, the ids that it keeps to find its run again.
        delivered: For each mirror's name, the step up to which it is known to hold every row.
        earlier_configs: The configs that a resumed run had before, oldest first.
    """

    name: str = ""
    project: str | None = None
    status: Literal["running", "finished", "failed"] = "running"
    replica: int | None = None
    group: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    earlier_configs: list[dict[str, Any]] = field(default_factory=list)
    reducers: dict[str, str] = field(default_factory=dict)
    backends: dict[str, dict[str, Any]] = field(default_factory=dict)
    delivered: dict[str, int] = field(default_factory=dict)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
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
    return Manifest(**fields)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **vars(manifest)}, indent=2, ensure_ascii=False)
    with replacing(folder / MANIFEST_FILE) as file:
        file.write(encode(text + "\n"))


def escape_key(key: str) -> str:
    """The header cell for a key. A leading apostrophe stops a spreadsheet from running it as a formula.

    >>> escape_key("=1+1"), unescape_key("'=1+1"), escape_key("loss")
    ("'=1+1", '=1+1', 'loss')
    """
    return f"'{key}" if _needs_escape(key) else key


def unescape_key(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_escape(cell[1:]) else cell


def _needs_escape(key: str) -> bool:
    # Looking past apostrophes keeps the escaping reversible; spreadsheets and readers strip spaces.
    return re.match(r"'*(?:[-=+@\s]|\Z)", key) is not None or key[-1].isspace()


def replica_dir(folder: Path, replica: int) -> Path:
    return folder / f"replica_{replica}"


def replica_dirs(folder: Path) -> list[Path]:
    """The replicas' run folders inside `folder`, in order."""
    found = [path for path in folder.glob("replica_*") if re.fullmatch("replica_[0-9]+", path.name)]
    return sorted(filter(holds_run, found), key=lambda path: int(path.name.removeprefix("replica_")))


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MANIFEST_FILE, METRICS_FILE, MEDIA_FILE))


def encode(text: str) -> bytes:
    """UTF-8, also for the lone surrogates that undecodable file names bring."""
    return text.encode("utf-8", "backslashreplace")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` at the end of the block, whole or not at all."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with open(draft, "wb") as file:
            yield file
            # A power cut must not swap a long history for an empty file. Small files are not worth a wait.
            if file.tell() > 2**16:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
