"""A run's media for the page: one value as it is shown, and all histograms of a key as one picture."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.media import Audio, Histogram, Image, Media, Table, Text, Video
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.following import MediaIndex
from jaxlog_tracking.views.thinning import evenly, spacing_of

_BINS = 64


def loaded(folder: Path, index: MediaIndex, key: str, steps: Sequence[int]) -> list[Media]:
    values = []
    for line in index.lines(folder, key, steps):
        media = (folder / fmt.MEDIA_DIR).resolve()
        if "file" in line and (media / line["file"]).resolve().parent != media:
            raise JaxLogValueError(
                f"The file of {key!r} at step {line['step']} lies outside the run, and is not shown."
            )
        reasons: list[str] = []
        if (value := fmt.load_media(folder, line, reasons.append)) is None:
            raise JaxLogValueError(reasons[0])
        values.append(value)
    return values


def medium(value: Media | None) -> dict[str, Any]:
    """A `Medium` of `script/types.d.ts`. Nothing of it is cut."""
    match value:
        case Image():
            return _file("image", "png", value.png)
        case Video():
            return _file("video", "mp4", value.mp4)
        case Audio():
            return _file("audio", "wav", value.wav)
        case Text():
            return {"type": "text", "text": value.text}
        case Table():
            rows = [["" if cell is None else str(cell) for cell in row] for row in value.rows]
            return {"type": "table", "columns": list(value.columns), "rows": rows}
        case None | Histogram():
            return {"type": "absent", "note": "The page cannot show this type of value here."}
    return medium(value.fallback_media())


def _file(kind: str, subtype: str, data: bytes) -> dict[str, Any]:
    return {"type": kind, "source": f"data:{kind}/{subtype};base64,{base64.b64encode(data).decode()}"}


def histograms(folder: Path, index: MediaIndex, key: str, zoom: Sequence[float], most: int) -> dict[str, Any]:
    """`Histograms` of `script/types.d.ts`, for at most so many steps. They share their bins."""
    every = sorted(index.keys[key].offsets)
    inside = [step for step in every if not zoom or zoom[0] <= step <= zoom[1]]
    steps = evenly(inside or every, most if inside else 1)
    found = {
        step: own
        for step, own in zip(steps, loaded(folder, index, key, steps), strict=True)
        if isinstance(own, Histogram)
    }
    values = list(found.values())
    is_log = all(
        len(own.edges) > 3 and own.edges[0] > 0 and np.allclose(own.edges[1:] / 2, own.edges[:-1], atol=0)
        for own in values
    )
    filled = [
        (own.edges[:-1][own.counts > 0], own.edges[1:][own.counts > 0]) for own in values if own.counts.any()
    ]
    low = min((float(starts[0]) for starts, _ in filled), default=1.0)
    high = max((float(ends[-1]) for _, ends in filled), default=2.0)
    if low == high:
        low, high = low - (abs(low) or 1) / 2, high + (abs(low) or 1) / 2
    if is_log:
        edges = np.ldexp(low, np.arange(round(np.log2(high) - np.log2(low)) + 1))
    elif (
        all(np.array_equal(own.edges, values[0].edges) for own in values)
        and 1 < len(values[0].counts) <= 4 * _BINS
    ):
        edges = values[0].edges
    else:
        edges = low * (1 - (shares := np.linspace(0, 1, _BINS + 1))) + high * shares
    notes = [f"{len(steps)} of {len(inside):,} steps are shown."] * (len(steps) < len(inside))
    return {
        "x": np.array(list(found)),
        "spacing": spacing_of(np.array(every)) * max(1, -(-len(inside) // len(steps))),
        "edges": edges,
        "shares": np.array([_shares(own, edges) for own in values], np.float32),
        "zeros": np.array([own.zeros for own in values]),
        "nonfinite": np.array([own.nonfinite for own in values]),
        "isLog": bool(is_log),
        "notes": notes,
    }


def _shares(histogram: Histogram, edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """The share of all values in each of other bins, as if they were spread evenly within their own."""
    below = np.interp(edges, histogram.edges, np.concatenate([[0], histogram.counts.cumsum()]), left=0)
    below[0] = 0  # Values that are all equal may lie just on the first edge.
    shares: NDArray[np.float64] = np.diff(below) / (
        histogram.counts.sum() + histogram.zeros + histogram.nonfinite or 1
    )
    return shares
