"""Histograms, images and text in a run folder: a line of `media.jsonl` each, and a file for each image."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.rows import COUNT_KEY, Histogram, Image, Media, Row, Text
from jaxlog_tracking.runs.format import MEDIA_DIR, MEDIA_FILE, replacing

Entry: TypeAlias = dict[str, Any]
"""A line of `media.jsonl`: `step`, `wall_time`, `key`, `type`, and the fields of that type."""

IMAGE_NAME = re.compile(r"[0-9a-f]{32}\.png")


def store_media(folder: Path, row: Row, key: str, value: Media) -> bytes:
    """Write the value's file, if it has one, and return its line for `media.jsonl`."""
    entry: Entry = {"step": row.step, "wall_time": row.wall_time, "key": key}
    if COUNT_KEY in row.values:
        entry["count"] = row.values[COUNT_KEY]
    if isinstance(value, Histogram):
        edges, counts = value.edges.tolist(), value.counts.tolist()
        entry.update(type="histogram", edges=edges, counts=counts, nonfinite=value.nonfinite)
    elif isinstance(value, Text):
        entry.update(type="text", text=value.text)
    else:
        # Named by content, so no key can steer the path.
        name = f"{hashlib.sha256(value.png).hexdigest()[:32]}.png"
        (folder / MEDIA_DIR).mkdir(exist_ok=True)
        with replacing(folder / MEDIA_DIR / name) as file:
            file.write(value.png)
        entry.update(type="image", file=name)
    return json.dumps(entry).encode() + b"\n"


def media_entries(folder: Path) -> Iterator[Entry]:
    """The entries of `media.jsonl`, as written. For one step and key, the last one counts."""
    return (parse_entry(folder, line) for _, line in media_lines(folder))


def media_lines(folder: Path) -> Iterator[tuple[int, bytes]]:
    """The whole lines of `media.jsonl`, each with its offset."""
    with contextlib.suppress(FileNotFoundError), open(folder / MEDIA_FILE, "rb") as file:
        for line in file:
            if not line.endswith(b"\n"):
                return
            if not line.isspace():
                yield file.tell() - len(line), line


def parse_entry(folder: Path, line: bytes) -> Entry:
    try:
        return dict(json.loads(line))
    except (TypeError, ValueError) as error:
        raise JaxLogValueError(
            f"{folder / MEDIA_FILE} has a line that is not a JSON object, starting with {line[:60]!r}."
        ) from error


def load_media(folder: Path, entry: Entry) -> Media:
    if entry["type"] == "histogram":
        return Histogram(entry["edges"], entry["counts"], entry["nonfinite"])
    if entry["type"] == "text":
        return Text(entry["text"])
    if entry["type"] != "image" or not IMAGE_NAME.fullmatch(entry["file"]):
        raise JaxLogValueError(f"{folder / MEDIA_FILE} has an entry that this release cannot read: {entry}")
    import PIL.Image

    with PIL.Image.open(folder / MEDIA_DIR / entry["file"]) as picture:
        return Image(picture)
