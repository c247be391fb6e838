"""Reading the scalars and hparams in a folder of TensorBoard's event files, whichever library wrote them.

A scalar has two forms. PyTorch and tensorboardX write a `simple_value`. TensorFlow 2, and CLU and Flax through it,
write a tensor without axes, as does PyTorch with `new_style=True`.

A writer starts a new file each time that its program starts, and the earlier files may hold steps that the restart took
back. A START event, which `purge_step=` writes, says from which step on. Without one, a key loses its earlier values
from the first step that the new file has for it, as in TensorBoard's default server.

tensorboardX's protos parse the events. TensorBoard's own reader is not used: without TensorFlow it computes checksums
in Python, and it takes a damaged record for the end of the file.
"""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogImportError, JaxLogValueError, RunNotFoundError, import_extra, listed
from jaxlog_tracking.rows import COUNT_KEY
from jaxlog_tracking.runs.columns import EMPTY, Columns, Lines
from jaxlog_tracking.runs.config import Config
from jaxlog_tracking.runs.sources.table import Table, sparse_columns

_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that.
_CHECKSUM = struct.Struct("<I")
_POINT = np.dtype([("step", np.int64), ("wall_time", np.float64), ("value", np.float64)])
_pack_point = struct.Struct("=qdd").pack  # Packed, a point takes a sixth of the memory that a tuple would.
_BFLOAT16 = 14
# For each of TensorFlow's numbers for a type, the field that holds such values, and their layout as raw bytes.
_TENSOR_TYPES = {
    1: ("float_val", "<f"),
    2: ("double_val", "<d"),
    3: ("int_val", "<i"),
    4: ("int_val", "<B"),
    5: ("int_val", "<h"),
    6: ("int_val", "<b"),
    9: ("int64_val", "<q"),
    10: ("bool_val", "<?"),
    _BFLOAT16: ("half_val", "<f"),
    19: ("half_val", "<e"),
}

_Points: TypeAlias = NDArray[np.void]


def is_event_file(name: str) -> bool:
    # TensorFlow's profiler leaves an empty file, only so that TensorBoard lists the folder. macOS adds hidden ones.
    return ".tfevents." in name and not name.endswith(".profile-empty") and not name.startswith(".")


def event_files(path: Path) -> list[Path]:
    """The event files directly in a folder, oldest first, or `path` itself if it is one."""
    files = [file for file in (path.iterdir() if path.is_dir() else [path]) if is_event_file(file.name)]

    def age(file: Path) -> list[int]:
        # The name has the second of the start, and then the host, the process and a count of its writers.
        return [*map(int, re.findall("[0-9]+", file.name.partition(".tfevents.")[2]))]

    return sorted(sorted(filter(Path.is_file, files)), key=age)


def accepts(path: Path) -> bool:
    return bool(event_files(path))


def read(path: Path, step_names: Sequence[str], live: bool, notify: Callable[[str], None]) -> Table:
    """The scalars, with a line for each step. Every event has a step, so `step_names` is not used."""
    scalars: dict[str, _Points] = {}
    config: Config = {}
    for file in event_files(path):
        try:
            new, purge_step = _read_file(file, config, live, notify)
        except JaxLogImportError as error:
            raise JaxLogImportError(f"{path} holds TensorBoard events. {error}") from error
        if purge_step is not None:
            scalars = {tag: points[points["step"] < purge_step] for tag, points in scalars.items()}
        _join(scalars, new, file, notify)
    scalars = {tag: points for tag, points in scalars.items() if len(points)}
    if not scalars and not live:
        raise RunNotFoundError(f"{path} has TensorBoard events, but no scalars among them.")
    columns = _as_columns(path, scalars, notify) if scalars else EMPTY
    return Table(Lines(columns, lambda index: index), config=config)


def records(file: Path, on_torn_end: Callable[[], None] = lambda: None) -> Iterator[tuple[int, bytes]]:
    """The offset and the bytes of each whole event. A wrong checksum is an error, unless nothing was written after."""
    checksum = import_extra("tensorboardX.record_writer", "tensorboard").masked_crc32c
    with open(file, "rb") as stream:
        offset, size = 0, os.fstat(stream.fileno()).st_size
        while offset + _HEADER.size <= size:
            length, expected = _HEADER.unpack(header := stream.read(_HEADER.size))
            if is_sound := checksum(header[:8]) == expected:
                if (end := offset + _HEADER.size + length + _CHECKSUM.size) > size:
                    break
                data = stream.read(length)
                is_sound = _CHECKSUM.pack(checksum(data)) == stream.read(_CHECKSUM.size)
            if not is_sound:
                # After a power cut, a file may end in zeros.
                if any(block.strip(b"\0") for block in iter(lambda: stream.read(1 << 20), b"")):
                    advice = f"To read the events before that, cut a copy of it to {offset} bytes."
                    raise JaxLogValueError(
                        f"{file} is damaged: the checksum of the event at byte {offset} is wrong. "
                        + (advice if offset else "It may not be an event file at all.")
                    )
                break
            yield offset, data
            offset = end
    if offset < size:
        on_torn_end()


def _read_file(
    file: Path, config: Config, live: bool, notify: Callable[[str], None]
) -> tuple[dict[str, _Points], int | None]:
    """Each tag's scalars, and the least step from which the file takes earlier ones back. Hparams go into `config`."""
    protos = import_extra("tensorboardX.proto.event_pb2", "tensorboard")
    decode_error = import_extra("google.protobuf.message", "tensorboard").DecodeError
    found: dict[str, bytearray] = defaultdict(bytearray)
    plugins: dict[str, str] = {}  # Only the first value of a tag has to name its plugin.
    purge_steps = []

    def on_torn_end() -> None:
        if not live:
            notify(f"the last event of {file.name} is cut short, and is left out.")

    def add(event: Any) -> None:
        step, wall_time = event.step, event.wall_time
        if event.HasField("session_log") and event.session_log.status == protos.SessionLog.START:
            purge_steps.append(step)
            for tag, packed in found.items():
                points = np.frombuffer(packed, _POINT)
                found[tag] = bytearray(points[points["step"] < step].tobytes())
        for value in event.summary.value:
            if value.HasField("simple_value"):
                found[value.tag] += _pack_point(step, wall_time, value.simple_value)
                continue
            tag, plugin = value.tag or value.node_name, value.metadata.plugin_data
            if (kind := plugins.setdefault(tag, plugin.plugin_name)) == "hparams":
                config.update(_hparams(plugin.content))
            elif kind in ("scalars", "") and (number := _scalar(value.tensor)) is not None:
                found[tag] += _pack_point(step, wall_time, number)

    for offset, data in records(file, on_torn_end):
        try:
            add(protos.Event.FromString(data))
        except (decode_error, struct.error) as error:
            raise JaxLogValueError(f"{file}: the record at byte {offset} is no event ({error}).") from None
    arrays = {tag: np.frombuffer(packed, _POINT) for tag, packed in found.items() if packed}
    return arrays, min(purge_steps, default=None)


def _scalar(tensor: Any) -> float | None:
    """The number in a tensor, or `None` unless it holds exactly one."""
    if tensor.dtype not in _TENSOR_TYPES or any(axis.size != 1 for axis in tensor.tensor_shape.dim):
        return None
    field, layout = _TENSOR_TYPES[tensor.dtype]
    if not (raw := tensor.tensor_content):
        # TensorFlow may leave out a value that is zero.
        number = next(iter(getattr(tensor, field)), 0)
        if field != "half_val":
            return float(number)
        raw = struct.pack("<H", number)
    # A bfloat16 is the upper half of a float32.
    return float(struct.unpack(layout, b"\0\0" + raw if tensor.dtype == _BFLOAT16 else raw)[0])


def _hparams(content: bytes) -> Config:
    data = import_extra("tensorboardX.proto.plugin_hparams_pb2", "tensorboard").HParamsPluginData
    config = {}
    for name, cell in sorted(data.FromString(content).session_start_info.hparams.items()):
        if (kind := cell.WhichOneof("kind")) in ("number_value", "string_value", "bool_value"):
            value = getattr(cell, kind)
            # The format has only floats, and a seed should read as 1 and not as 1.0.
            is_whole = kind == "number_value" and value.is_integer() and abs(value) <= 2**53
            config[name] = int(value) if is_whole else value
    return config


def _join(
    scalars: dict[str, _Points], new: dict[str, _Points], file: Path, notify: Callable[[str], None]
) -> None:
    """Add a later file's scalars, which replace those of the same tag from their first step on."""
    lost: dict[str, int] = {}
    for tag, points in new.items():
        earlier = scalars.get(tag, points[:0])
        is_kept = earlier["step"] < points["step"][0]
        # Writing the same again, such as the number of parameters at each start, loses nothing.
        dropped = earlier[~is_kept][["step", "value"]]
        if not np.array_equal(dropped, points[: len(dropped)][["step", "value"]]):
            lost[tag] = int(points["step"][0])
        scalars[tag] = np.concatenate([earlier[is_kept], points])
    if lost:
        tag, step = next(iter(lost.items()))
        notify(
            f"{file.name} goes back to step {step} of {tag!r}, as when a run is restarted. The earlier values of "
            f"{listed(lost)} are left out from where each goes back. If it is another run, give it its own folder."
        )


def _as_columns(path: Path, scalars: dict[str, _Points], notify: Callable[[str], None]) -> Columns:
    """A row for each step, with the time of its latest event. Of a tag's values at one step, the last wins."""
    steps = np.unique(np.concatenate([points["step"] for points in scalars.values()]))
    times = np.full(len(steps), -np.inf)
    cells = {"wall_time": (np.arange(len(steps)), times)}
    repeated = []
    for tag, points in scalars.items():
        points = points[np.argsort(points["step"], kind="stable")]
        is_last = np.append(np.diff(points["step"]) != 0, True)
        values = np.nan_to_num(points["value"], nan=np.inf)
        if (~is_last[:-1] & (values[1:] != values[:-1])).any():
            repeated.append(tag)
        rows = np.searchsorted(steps, points["step"][is_last])
        times[rows] = np.maximum(times[rows], points["wall_time"][is_last])
        cells[COUNT_KEY if tag == "step" else tag] = rows, points["value"][is_last]
    if repeated:
        notify(f"some steps have several values of {listed(repeated)}. The last one is read.")
    return sparse_columns(path, steps, cells)
