"""A row as the dicts that a W&B run logs, with keys and sizes that W&B takes."""

import html
import io
import json
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.media import Audio, Histogram, Image, Media, Table, Text, Video
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.format import encode, shorten

STEP_METRIC = "step"

_MAX_BINS = 512
_MAX_ARTIFACT_NAME = 128
# wandb overwrites these.
_RESERVED_KEYS = ("_step", "_runtime", "_timestamp", "_wandb")
# wandb drops a row whose JSON is longer.
_MAX_ROW_BYTES = 10_383_360
# Upper bounds, in JSON, for a number, the record of a file, and wandb's own keys.
_NUMBER_BYTES, _FILE_BYTES, _OWN_BYTES = 32, 2000, 200


def wandb_values(wandb: ModuleType, run_id: str, row: Row, files: ExitStack) -> dict[str, object]:
    """The row's values as wandb's own types. They must be logged before `files` is closed."""
    values: dict[str, object] = {}
    for key, value in row.values.items():
        if isinstance(value, Histogram):
            values[_plain_key(key)] = wandb.Histogram(np_histogram=_coarsened(value))
        elif isinstance(value, Image):
            import PIL.Image

            values[_file_key(key)] = wandb.Image(PIL.Image.open(io.BytesIO(value.png)))
        elif isinstance(value, Text):
            page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(value.text)}</pre>'
            values[_file_key(key)] = wandb.Html(encode(page).decode(), data_is_not_path=True)
        elif isinstance(value, Video):
            values[_file_key(key)] = wandb.Video(io.BytesIO(value.mp4), format="mp4")
        elif isinstance(value, Audio):
            # For anything but a path, wandb needs soundfile.
            path = Path(files.enter_context(tempfile.TemporaryDirectory()), "audio.wav")
            path.write_bytes(value.wav)
            values[_file_key(key)] = wandb.Audio(str(path), sample_rate=value.rate)
        elif isinstance(value, Table):
            names, rows = _encodable(value.columns), list(map(_encodable, value.rows))
            # wandb refuses a column of several types, unless no column is to have a type.
            is_mixed = any(len(set(map(type, cells)) - {type(None)}) > 1 for cells in value.columns.values())
            values[_table_key(key, run_id)] = wandb.Table(names, rows, allow_mixed_types=is_mixed)
        elif not isinstance(value, Media):
            values[_plain_key(key)] = value
    return values


def in_parts(values: Mapping[str, object], row: Row, limit: int | None) -> Iterator[dict[str, object]]:
    """The values with the row's step and time, in as many parts as keep each within `limit` bytes."""
    room = (limit or _MAX_ROW_BYTES) - _OWN_BYTES
    part: dict[str, object] = {}
    used = 0
    for key, value in values.items():
        size = len(json.dumps(key)) + _json_bytes(value)
        if part and used + size > room:
            # Only the last part has the row's own time, which a resume takes to mean that all of it arrived.
            yield part | {STEP_METRIC: row.step, "_timestamp": math.nextafter(row.wall_time, -math.inf)}
            part, used = {}, 0
        part[key] = value
        used += size
    yield part | {STEP_METRIC: row.step, "_timestamp": row.wall_time}


def nameable_key(key: str) -> str:
    """A key that `define_metric` can name. It has no way to escape a star, or a backslash before a dot."""
    return re.sub(r"\*|\\(?=\.)", _percent_encoded, key)


def _encodable(cells: Iterable[object]) -> list[object]:
    return [encode(cell).decode() if isinstance(cell, str) else cell for cell in cells]


def _json_bytes(value: Any) -> int:
    if isinstance(value, int | float):
        return _NUMBER_BYTES
    return _NUMBER_BYTES * (2 * len(value.bins) + 2) if hasattr(value, "bins") else _FILE_BYTES


def _percent_encoded(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"


def _plain_key(key: str) -> str:
    return f"{key}_" if key in _RESERVED_KEYS or not key else encode(key).decode()


def _file_key(key: str) -> str:
    """wandb makes a path of the key of every value that has a file."""
    safe = re.sub(r'[%\\:*?"<>|\[\]\x00-\x1f]|^/|(?<![^/])\.', _percent_encoded, _plain_key(key))
    return shorten(safe, 160)


def _table_key(key: str, run_id: str) -> str:
    """A table is also stored as the artifact `run-<id>-<key>`, whose name has a limit."""
    name = f"run-{run_id}-{(key := _file_key(key))}"
    # wandb takes other characters out of the name, and then adds a checksum of 7.
    legal = re.sub(r"[^a-zA-Z0-9_.-]", "", name)
    if len(legal) + 7 * (legal != name) <= _MAX_ARTIFACT_NAME:
        return key
    return shorten(key, max(_MAX_ARTIFACT_NAME - len(f"run-{run_id}-") - 7, 14))


def _coarsened(histogram: Histogram) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    counts, edges = histogram.counts, histogram.edges
    if counts.size <= _MAX_BINS:
        return counts, edges
    starts = np.arange(0, counts.size, math.ceil(counts.size / _MAX_BINS))
    return np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
