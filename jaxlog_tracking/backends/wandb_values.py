"""A `Row` as the dict that a W&B run logs."""

import html
import io
import math
import re
from typing import Any

import numpy as np

from jaxlog_tracking.rows import Histogram, Image, Row, Text
from jaxlog_tracking.runs.format import encode
from jaxlog_tracking.runs.place import shorten

STEP_METRIC = "step"

_MAX_BINS = 512
# wandb overwrites these.
_RESERVED_KEYS = ("_step", "_runtime", "_timestamp", "_wandb")


def wandb_values(wandb: Any, row: Row) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in row.values.items():
        if isinstance(value, Histogram):
            values[_plain_key(key)] = wandb.Histogram(np_histogram=_coarsened(value))
        elif isinstance(value, Image):
            import PIL.Image

            values[_file_key(key)] = wandb.Image(PIL.Image.open(io.BytesIO(value.png)))
        elif isinstance(value, Text):
            page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(value.text)}</pre>'
            values[_file_key(key)] = wandb.Html(encode(page).decode(), data_is_not_path=True)
        else:
            values[_plain_key(key)] = value
    return values | {STEP_METRIC: row.step, "_timestamp": row.wall_time}


def _plain_key(key: str) -> str:
    return f"{key}_" if key in _RESERVED_KEYS or not key else encode(key).decode()


def _file_key(key: str) -> str:
    """wandb makes a path of a picture's or a text's key."""
    safe = re.sub(r'[%\\:*?"<>|\[\]\x00-\x1f]|^/|(?<![^/])\.', lambda c: f"%{ord(c[0]):02X}", _plain_key(key))
    return shorten(safe, 160)


def _coarsened(histogram: Histogram) -> tuple[Any, Any]:
    counts, edges = histogram.counts, histogram.edges
    if counts.size <= _MAX_BINS:
        return counts, edges
    starts = np.arange(0, counts.size, math.ceil(counts.size / _MAX_BINS))
    return np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
