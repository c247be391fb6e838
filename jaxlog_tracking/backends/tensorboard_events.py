"""TensorBoard's event files, made from tensorboardX's protos.

tensorboardX's `SummaryWriter` is not used: it rewrites tags, so that two keys can merge; its `flush` leaves
rows in a queue; and a write error hangs it.
"""

import contextlib
import html
import itertools
import json
import re
import struct
from collections.abc import Generator, Iterable, Mapping, Set
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tensorboardX.proto.api_pb2 import Status
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.proto.summary_pb2 import HistogramProto
from tensorboardX.record_writer import masked_crc32c

from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.media import Audio, Histogram, Image, Media, Table, Text, Video
from jaxlog_tracking.rows import Row
from jaxlog_tracking.runs.config import flatten_config
from jaxlog_tracking.runs.format import encode
from jaxlog_tracking.runs.sources.events import records

# The server cleans the HTML of every step at each request, which takes seconds for more.
_MAX_CELLS = 2000


class RowEvent(NamedTuple):
    """Where an event file holds a row, and the step and time that the row shows."""

    step: int
    wall_time: float
    path: Path
    offset: int
    goes_back: bool  # whether one of its tags has had this step or a later one before


def version_event(wall_time: float) -> Event:
    return Event(wall_time=wall_time, file_version="brain.Event:2")


def forget_event(first_step: int, wall_time: float) -> Event:
    """Tells readers to forget what they have from `first_step` on."""
    return Event(step=first_step, wall_time=wall_time, session_log=SessionLog(status=SessionLog.START))


def row_event(row: Row) -> Event:
    event = Event(step=row.step, wall_time=row.wall_time)
    event.summary.SetInParent()
    for key, value in row.values.items():
        item = event.summary.value.add(tag=encode(key))
        if isinstance(value, Histogram):
            _set_histogram(item.histo, value)
        elif isinstance(value, Image):
            item.image.height, item.image.width, item.image.colorspace = value.pixels.shape
            item.image.encoded_image_string = value.png
        elif isinstance(value, Video):
            # TensorBoard has no videos, but it plays a GIF among the images.
            item.image.height, item.image.width, item.image.colorspace = value.shape[1:]
            item.image.encoded_image_string = value.to_gif()
        elif isinstance(value, Audio):
            item.audio.length_frames, item.audio.num_channels = value.pcm.shape
            item.audio.sample_rate, item.audio.content_type = value.rate, "audio/wav"
            item.audio.encoded_audio_string = value.wav
        elif isinstance(value, Text | Table):
            item.metadata.plugin_data.plugin_name = "text"
            item.tensor.dtype = "DT_STRING"
            if isinstance(value, Text):  # TensorBoard draws a frame around each element of a vector.
                item.tensor.tensor_shape.dim.add(size=1)
            item.tensor.string_val.append(encode(_as_html(value)))
        elif not isinstance(value, Media):
            item.simple_value = value
    return event


def config_event(config: Mapping[str, object], others: Iterable[Path], step: int, wall_time: float) -> Event:
    """The config as the run's own hparams. With no experiment proto, every scalar shows beside it.

    TensorBoard takes a column of several types for text, and its filter then hides the runs whose value is not
    text. So `None` is left out, and a value gets a column of its own if the event files `others` have another type.
    """
    values = {encode(key).decode(): x for key, x in flatten_config(config).items() if x is not None}
    kinds = _hparam_kinds(others, values.keys())
    data = HParamsPluginData()
    data.session_start_info.start_time_secs = wall_time
    for key, value in values.items():
        if isinstance(value, bool):
            kind = "bool_value"
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
            kind = "number_value"
        else:
            kind, value = "string_value", encode(value if isinstance(value, str) else json.dumps(value))
        name = key if kinds.get(key, kind) == kind else f"{key} ({kind.removesuffix('_value')})"
        setattr(data.session_start_info.hparams[name], kind, value)
    return _hparams_event("session_start_info", data, step, wall_time)


def status_event(failed: bool, step: int, wall_time: float) -> Event:
    data = HParamsPluginData()
    data.session_end_info.status = Status.Value("STATUS_FAILURE" if failed else "STATUS_SUCCESS")
    data.session_end_info.end_time_secs = wall_time
    return _hparams_event("session_end_info", data, step, wall_time)


def frame(event: Event) -> bytes:
    """An event as a record of the file: its length and its bytes, each followed by a checksum."""
    data = event.SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


def find_row_events(paths: Iterable[Path]) -> list[RowEvent]:
    """Where the files hold rows, in order. A record that a kill tore is left out."""
    found = []
    last_steps: dict[str, int] = {}
    for path in paths:
        for offset, event in _read_events(path):
            if event.HasField("summary") and not _is_hparams(event):
                tags = [value.tag for value in event.summary.value]
                goes_back = any(last_steps.get(tag, event.step - 1) >= event.step for tag in tags)
                last_steps |= dict.fromkeys(tags, event.step)
                found.append(RowEvent(event.step, event.wall_time, path, offset, goes_back))
    return found


def _read_events(path: Path) -> Generator[tuple[int, Event], None, None]:
    with contextlib.suppress(JaxLogValueError):  # TensorBoard too stops reading at a damaged event.
        for offset, data in records(path):
            yield offset, Event.FromString(data)


def _hparam_kinds(paths: Iterable[Path], keys: Set[str]) -> dict[str, str]:
    """The type of each key in the first of the files that has it."""
    kinds: dict[str, str] = {}
    for path in paths:
        if kinds.keys() >= keys:
            break
        # Another run's file may be unreadable, damaged or gone, which must not stop this one.
        with contextlib.suppress(Exception), contextlib.closing(_read_events(path)) as events:
            _, event = next(itertools.islice(events, 2, None))  # It follows the version and the START.
            data = HParamsPluginData.FromString(event.summary.value[0].metadata.plugin_data.content)
            for key, cell in data.session_start_info.hparams.items():
                kinds.setdefault(key, cell.WhichOneof("kind"))
    return kinds


def _is_hparams(event: Event) -> bool:
    return any(value.metadata.plugin_data.plugin_name == "hparams" for value in event.summary.value[:1])


def _hparams_event(kind: str, data: HParamsPluginData, step: int, wall_time: float) -> Event:
    event = Event(step=step, wall_time=wall_time)
    plugin = event.summary.value.add(tag=f"_hparams_/{kind}").metadata.plugin_data
    plugin.plugin_name, plugin.content = "hparams", data.SerializeToString()
    return event


def _as_html(value: Text | Table) -> str:
    """TensorBoard would read bare text as Markdown, but it leaves a block of HTML alone."""
    if isinstance(value, Text):
        return f"<pre>{_escaped(value.text)}</pre>"
    rows = value.rows
    shown = rows[: max(_MAX_CELLS // len(value.columns), 1)]
    head, lines = _table_row("th", value.columns), "".join(_table_row("td", row) for row in shown)
    rest = (
        f"<p>The run folder has {len(rows) - len(shown):,} more rows.</p>" if len(shown) < len(rows) else ""
    )
    return f"<table><thead>{head}</thead><tbody>{lines}</tbody></table>{rest}"


def _table_row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_cell(cell)}</{tag}>' for cell in cells)}</tr>"


def _cell(cell: object) -> str:
    """A long text must wrap, or it pushes the other columns off the page. A number must not, hence <pre>."""
    if not isinstance(cell, str):
        return "" if cell is None else f"<pre>{cell}</pre>"
    return re.sub("(?<![^ \n]) ", "&nbsp;", _escaped(cell)).replace("\n", "<br>")


def _escaped(text: str) -> str:
    # Markdown finds its code fences even inside HTML.
    return html.escape(text, quote=False).replace("```", "&#96;``").replace("~~~", "&#126;~~")


def _set_histogram(proto: HistogramProto, histogram: Histogram) -> None:
    proto.SetInParent()
    filled = np.flatnonzero(histogram.counts)
    if not filled.size:
        return
    # Empty outer buckets confuse TensorBoard's fast server.
    counts = histogram.counts[filled[0] : filled[-1] + 1]
    edges = histogram.edges[filled[0] : filled[-1] + 2]
    proto.min, proto.max, proto.num = edges[0], edges[-1], counts.sum()
    with np.errstate(over="ignore", invalid="ignore"):
        middles = edges[:-1] / 2 + edges[1:] / 2
        proto.sum, proto.sum_squares = counts @ middles, counts @ middles**2
    proto.bucket_limit.extend(edges[1:].tolist())
    proto.bucket.extend(counts.tolist())
