"""Patches, which carry a live run folder to storage that cannot append, such as S3.

`Differ.patch` encodes what has changed in the run's files since its last call, and `apply` replays patches on a
folder. `upload.py` sends them and `remote.py` fetches them. `metrics.csv` is compared by lines, whatever columns they
have, so adding a column does not send the table again. Files in `media/` never change, and are in no patch.

Applying all patches gives the same result whether a file starts as it was before the first or as it is after the last.
So the finished files can be uploaded one by one while readers still apply the patches.
"""

import itertools
import json
import os
import zlib
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.rows import sort_keys
from jaxlog_tracking.runs import format as fmt

_BLOCK = 4096

_Change: TypeAlias = tuple[int, Any, bytes]
"""One file's change, as `(keep, extra, data)`: keep the first `keep` bytes, and put `data` after them.

For `run.json`, `extra` is the number of bytes to keep at the end too. For `metrics.csv`, `keep` is in lines, and
`extra` lists the keys that came or went. A negative `keep` deletes the file.
"""


def is_media(name: str) -> bool:
    return name.split("/")[-2:-1] == [fmt.MEDIA_DIR]


def own_files(folder: Path) -> list[str]:
    """The relative paths of the run's files, with `metrics.csv` first and the media last.

    A caller that goes through them in this order sees the media of every row that it has seen.
    """
    names = []
    for parent, folders, files in os.walk(folder):
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        folders[:] = [name for name in folders if fmt.OWN_FOLDER.fullmatch(prefix + name)]
        names += [prefix + name for name in files if fmt.is_own_file(prefix + name)]
    return sorted(names, key=lambda name: (is_media(name), not name.endswith(fmt.METRICS_FILE), name))


class _FileDiffer(Protocol):
    """Remembers enough of one file to tell what has changed in it."""

    def change(self, path: Path, is_new_folder: bool) -> _Change | None:
        """The change since the last call, if any. With `is_new_folder`, it may be another file altogether."""


class _BytesDiffer:
    """For a file that grows, and is rarely cut short or replaced. It remembers a checksum of each block."""

    def __init__(self) -> None:
        self._checksums = array("I")  # one for each whole block of the file
        self._rest = b""  # the bytes after the last whole block
        self._inode = -1

    def change(self, path: Path, is_new_folder: bool) -> _Change | None:
        size, is_first = len(self._checksums) * _BLOCK + len(self._rest), self._inode < 0
        with open(path, "rb") as file:
            found = os.fstat(file.fileno())
            same = (
                0
                if is_new_folder or found.st_ino != self._inode or found.st_size < size
                else len(self._checksums)
            )
            file.seek(same * _BLOCK)
            while same < len(self._checksums) and zlib.crc32(file.read(_BLOCK)) == self._checksums[same]:
                same += 1
            file.seek(same * _BLOCK)
            data = file.read()
        known = _common_prefix_length(data[:_BLOCK], self._rest) if same == len(self._checksums) else 0
        whole = len(data) - len(data) % _BLOCK
        self._checksums[same:] = array(
            "I", (zlib.crc32(data[at : at + _BLOCK]) for at in range(0, whole, _BLOCK))
        )
        self._rest, self._inode, keep = data[whole:], found.st_ino, same * _BLOCK + known
        return (keep, 0, data[known:]) if is_first or keep < size or known < len(data) else None


class _ManifestDiffer:
    """For `run.json`, which is small and changes in the middle. It remembers the whole text."""

    def __init__(self) -> None:
        self._text = b""

    def change(self, path: Path, is_new_folder: bool) -> _Change | None:
        old, self._text = b"" if is_new_folder else self._text, (new := path.read_bytes())
        start = _common_prefix_length(old, new)
        end = _common_prefix_length(old[start:][::-1], new[start:][::-1])
        return None if new == old else (start, end, new[start : len(new) - end])


class _TableDiffer:
    """For `metrics.csv`. It remembers a hash of each line's filled cells, which a new column does not change."""

    def __init__(self) -> None:
        self._hashes = array("q")
        self._keys: list[str] | None = None
        self._layout: object = None
        self._offset = 0

    def change(self, path: Path, is_new_folder: bool) -> _Change | None:
        with open(path, "rb") as file:
            # Take the size first. The writer saves a line's new cells before the line, so those of all lines up to
            # this size are read next, unless the table was replaced in between.
            found = os.fstat(file.fileno())
            metrics = fmt.MetricsFile(file, fmt.new_cells_of(path))
            if not os.path.samestat(found, path.stat()):
                return self.change(path, is_new_folder)
            keys, layout = sort_keys(metrics.keys), (found.st_ino, metrics.keys)
            has_grown = not is_new_folder and layout == self._layout and found.st_size >= self._offset
            keep, offset = (len(self._hashes), self._offset) if has_grown else (0, file.tell())
            if has_grown and not metrics.new_keys:
                file.seek(offset)
                lines: Iterable[bytes] = itertools.takewhile(lambda line: line.endswith(b"\n"), file)
            else:
                lines = itertools.islice(metrics.lines(), keep, None)
            added: list[bytes] = []
            for line in fmt.with_columns(lines, metrics.keys, keys):
                if file.tell() > found.st_size:
                    break
                offset = file.tell()
                if not added and keep < len(self._hashes) and _hash(line) == self._hashes[keep]:
                    keep += 1
                else:
                    added.append(line)
        # Only the keys that came or went are sent. The first patch of a writer has them all, after a `None`.
        toggled = [None, *keys] if is_new_folder or self._keys is None else sorted({*keys} ^ {*self._keys})
        is_changed = added or toggled or keep < len(self._hashes)
        self._hashes[keep:] = array("q", map(_hash, added))
        self._keys, self._layout, self._offset = keys, layout, offset
        return (keep, toggled, b"".join(added)) if is_changed else None


_FILE_DIFFERS: dict[str, type[_FileDiffer]] = {
    fmt.METRICS_FILE: _TableDiffer,
    fmt.MANIFEST_FILE: _ManifestDiffer,
}


def _hash(line: bytes) -> int:
    return hash(tuple(filter(None, fmt.split_line(line))))


def _common_prefix_length(one: bytes, other: bytes) -> int:
    """How many bytes the two begin with in common."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


class Differ:
    """Makes the patches of one folder, each with the changes since the one before."""

    def __init__(self) -> None:
        self._file_differs: dict[str, _FileDiffer] = {}
        self._changes: list[tuple[str, _Change]] = []
        self._folder: Path | None = None

    def start_from(self, folder: Path, *, is_whole: bool) -> None:
        """Treat the folder's present files as already uploaded, so that the next patch has only later changes.

        If the folder is not whole, the next patch replaces each of its files.
        """
        self.patch(folder)
        if not is_whole:
            self._file_differs = {name: type(differ)() for name, differ in self._file_differs.items()}

    def patch(self, folder: Path) -> bytes:
        """The next patch, which is empty if nothing has changed. If this raises, the next call loses no change."""
        names, is_new_folder = (
            [name for name in own_files(folder) if not is_media(name)],
            folder != self._folder,
        )
        for name in names:
            kind = _FILE_DIFFERS.get(name.split("/")[-1], _BytesDiffer)
            if change := self._file_differs.setdefault(name, kind()).change(folder / name, is_new_folder):
                self._changes.append((name, change))
        # Files are removed only when a tracker takes up a folder, so only a new folder can lack some.
        for name in self._file_differs.keys() - names if is_new_folder else ():
            del self._file_differs[name]
            self._changes.append((name, (-1, 0, b"")))
        changes, self._changes, self._folder = self._changes, [], folder
        index = [(name, keep, extra, len(data)) for name, (keep, extra, data) in changes]
        parts = [json.dumps(index, separators=(",", ":")).encode(), b"\n", *(each[2] for _, each in changes)]
        return zlib.compress(b"".join(parts)) if changes else b""


def is_intact(patch: bytes) -> bool:
    """Whether the patch has all its bytes, by the checksum at its end."""
    try:
        return bool(zlib.decompress(patch))
    except zlib.error:
        return False


def apply(patches: Iterable[bytes], folder: Path) -> bool:
    """Apply patches in order to a folder that nobody else is using.

    Returns false if a file of the folder was shorter than the patches take it to be, so that some lines are missing.
    """
    ends: dict[
        Path, int
    ] = {}  # where each file ended that was too short, until a later change covers the hole
    tables: dict[Path, list[tuple[Sequence[str], list[bytes]]]] = {}  # stretches of lines, with their keys
    for patch in patches:
        index, _, rest = zlib.decompress(patch).partition(b"\n")
        at = 0
        for name, keep, extra, size in json.loads(index):
            if not fmt.is_own_file(name):
                raise JaxLogValueError(f"A patch names {name!r}, which is no file of a run.")
            path, data, at = folder / name, rest[at : at + size], at + size
            path.parent.mkdir(parents=True, exist_ok=True)
            if path in ends and keep <= ends[path]:
                del ends[path]
            if keep < 0:
                path.unlink(missing_ok=True)
            elif path.name == fmt.METRICS_FILE:
                if path not in tables:
                    tables[path] = [_read_table(path)]
                if keep > (length := sum(len(lines) for _, lines in tables[path])):
                    ends.setdefault(path, length)
                    tables[path][-1][1].extend([b""] * (keep - length))
                _patch_table(tables[path], keep, extra, data)
            else:
                with open(path, "a+b") as file:
                    if keep > file.tell():
                        ends.setdefault(path, file.tell())
                    file.seek(max(file.tell() - extra, 0))
                    end = file.read()
                    file.truncate(keep)
                    file.write(data + end)
    for path in ends.keys() - tables:
        os.truncate(path, ends[path])
    for path, parts in tables.items():
        with open(path, "wb") as file:
            file.write(fmt.header_line(keys := parts[-1][0]))
            for own_keys, lines in parts:
                file.writelines(fmt.with_columns(filter(None, lines), own_keys, keys))
    return not ends


def _read_table(path: Path) -> tuple[Sequence[str], list[bytes]]:
    if not path.exists() or not path.stat().st_size:
        return [], []
    with fmt.open_metrics(path) as metrics:
        return metrics.keys, list(metrics.lines())


def _patch_table(
    parts: list[tuple[Sequence[str], list[bytes]]], keep: int, toggled: list[Any], data: bytes
) -> None:
    for _, lines in parts:
        del lines[keep:]
        keep -= len(lines)
    if toggled:
        keys = toggled[1:] if toggled[0] is None else sort_keys({*parts[-1][0]} ^ {*toggled})
        parts.append((keys, []))
    parts[-1][1].extend(data.splitlines(keepends=True))
