"""`Video`, which is stored as H.264 in an MP4 file, the form that every browser plays."""

import io
import math
import numbers
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, import_extra
from jaxlog_tracking.media.base import Media, bounded_array
from jaxlog_tracking.media.image import CHANNELS, Image, as_uint8, drawn, grid, grid_shape

MAX_VALUES, MAX_FRAMES, MAX_SIDE = 2**30, 100_000, 4096
_LEAST_FPS, _MOST_FPS = 0.01, 1000
# Browsers need one colour for each 2 x 2 pixels. Up to this side, frames are doubled so that each keeps its own.
_DOUBLED_SIDE = 256
_GIF_SIDE, _GIF_PIXELS = 512, 2**26
# A GIF counts in hundredths of a second, and browsers slow down a frame that lasts only one.
_GIF_FPS = 50
# Pillow joins equal frames into one, which cannot last longer.
_GIF_SECONDS = 650
_STILLS = 16
# The code that x264 picks for some processors gives other bytes for the same frames from one call to the next.
_ENCODER_OPTIONS = {"crf": "18", "preset": "veryfast", "x264-params": "cpu-independent=1"}


class Video(Media):
    """A film, copied to the host when it is made and encoded in the background. It needs the extra `video`.

    It is stored as H.264, so frames that are read back are close to the originals and not equal. It may have 100,000
    frames of 4,096 pixels a side, and 2**30 values in all.

    Args:
        frames: A JAX or NumPy array of uint8, or of floats in 0..1, or a list of such frames or Pillow images.
            The shape is `(time, height, width)` or `(time, height, width, channels)`, with 1, 3 or 4 channels.
            A batch, `(batch, time, height, width, channels)`, becomes a grid.
        fps: Frames per second.

    Attributes:
        shape: `(time, height, width, channels)`, with 1 or 3 channels.

    >>> Video(np.zeros((4, 60, 8, 8, 3)), fps=20)
    Video(shape=(60, 16, 16, 3), fps=20)
    """

    media_type = "video"
    file_suffix = ".mp4"
    fps: float
    shape: tuple[int, ...]

    def __init__(self, frames: Any, fps: float = 30) -> None:
        import_extra("av", "video")
        if isinstance(fps, bool) or not isinstance(fps, numbers.Real):
            raise JaxLogTypeError(f"A Video's fps takes a number, and got {fps!r}.")
        self.fps = float(fps)
        if not _LEAST_FPS <= self.fps <= _MOST_FPS:
            raise JaxLogValueError(f"A Video's fps must be from {_LEAST_FPS} to {_MOST_FPS}, and is {fps}.")
        frames = list(map(drawn, frames)) if isinstance(frames, list | tuple) else frames
        batches = _as_batches(bounded_array(frames, "A Video's frames", MAX_VALUES))
        pixels = np.empty((len(batches), *_opaque(grid(np.zeros_like(batches[0], np.uint8))).shape), np.uint8)
        for index, batch in enumerate(as_uint8(batches, "A Video")):
            pixels[index] = _opaque(grid(batch) if len(batch) > 1 else batch[0])
        pixels.flags.writeable = False
        self.frames, self.shape = pixels, pixels.shape

    @cached_property
    def frames(self) -> NDArray[np.uint8]:
        """uint8, of shape `shape`. Those of a stored video are decoded at first use, and are close, not exact."""
        frames = np.empty(self.shape, np.uint8)
        for index, frame in enumerate(self._each_frame()):
            frames[index] = frame
        frames.flags.writeable = False
        return frames

    @cached_property
    def mp4(self) -> bytes:
        """The film as the contents of an MP4 file."""
        av, file = import_extra("av", "video"), io.BytesIO()
        _, height, width, channels = self.shape
        with av.open(file, "w", format="mp4") as container:
            rate = Fraction(self.fps).limit_denominator(1001)
            stream = container.add_stream("libx264", rate, options=dict(_ENCODER_OPTIONS))
            codec = stream.codec_context
            # One thread leaves the other cores to training, and gives the same bytes on every machine.
            codec.pix_fmt, codec.thread_count = "yuv420p", 1
            codec.height, codec.width = (
                side * self._scale + side * self._scale % 2 for side in (height, width)
            )
            for frame in self.frames:
                if self._scale > 1:
                    frame = frame.repeat(self._scale, 1).repeat(self._scale, 0)
                elif height % 2 or width % 2:
                    frame = np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
                colours = frame.repeat(3, 2) if channels == 1 else frame
                container.mux(stream.encode(av.VideoFrame.from_ndarray(colours, "rgb24")))
            container.mux(stream.encode())
        return file.getvalue()

    def to_gif(self) -> bytes:
        """The film as an animated GIF: with fewer frames or pixels if it has many, and faster if it is very long."""
        import PIL.Image

        count, height, width, _ = self.shape
        shrink = math.ceil(max(height, width) / _GIF_SIDE)
        fps = max(self.fps, count / _GIF_SECONDS)
        stride = math.ceil(max(fps / _GIF_FPS, count * height * width / shrink**2 / _GIF_PIXELS))
        first, *rest = (
            PIL.Image.fromarray(frame.repeat(3 // frame.shape[2], 2))
            .reduce(shrink)
            .quantize(method=PIL.Image.Quantize.FASTOCTREE)
            for frame in self._each_frame(stride)
        )
        # Rounding the moments, not the lengths, keeps the errors from adding up.
        moments = np.rint(np.append(np.arange(0, count, stride), count) * 100 / fps)
        lengths = (np.diff(moments).clip(2) * 10).astype(int).tolist()
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=rest, duration=lengths, loop=0, optimize=False)
        return file.getvalue()

    def to_fields(self) -> dict[str, Any]:
        return {"file": self.mp4, "fps": self.fps, "shape": list(self.shape)}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Video":
        # Passing the file on then needs neither a decoder nor a second lossy encoding.
        video = cls.__new__(cls)
        video.mp4, video.fps, video.shape = fields["file"], fields["fps"], tuple(fields["shape"])
        return video

    def fallback_media(self) -> Image:
        """A grid of up to 16 frames, evenly spaced."""
        return Image(np.stack(list(self._each_frame(math.ceil(self.shape[0] / _STILLS)))))

    @property
    def _scale(self) -> int:
        return 2 if max(self.shape[1:3]) <= _DOUBLED_SIDE else 1

    def _each_frame(self, stride: int = 1) -> Iterator[NDArray[np.uint8]]:
        """Every `stride`-th frame. Those of a stored video are decoded one at a time, and not kept."""
        if "frames" in vars(self):
            yield from self.frames[::stride]
            return
        _, height, width, channels = self.shape
        with import_extra("av", "video").open(io.BytesIO(self.mp4), format="mp4") as container:
            for index, frame in enumerate(container.decode(video=0)):
                if not index % stride:
                    pixels = frame.to_ndarray(format="rgb24")[:: self._scale, :: self._scale]
                    yield pixels[:height, :width, :channels]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Video) and self.to_fields() == other.to_fields()

    def __repr__(self) -> str:
        return f"Video(shape={self.shape}, fps={self.fps:g})"


def _as_batches(array: NDArray[Any]) -> NDArray[Any]:
    """The array with the axes (time, batch, height, width, channels)."""
    shape = array.shape
    if array.size and array.ndim == 3 and shape[-1] in CHANNELS:
        raise JaxLogValueError(
            f"A Video of shape {shape} is ambiguous. For a single frame, pass x[None]; for grey frames that "
            f"are {shape[-1]} pixels wide, pass x[..., None]."
        )
    if array.ndim == 3:
        array = array[..., None]
    if not array.size or array.ndim not in (4, 5) or array.shape[-1] not in CHANNELS:
        raise JaxLogValueError(
            f"A Video cannot have shape {shape}. Pass (time, height, width), (time, height, width, channels) or "
            "(batch, time, height, width, channels), with 1, 3 or 4 channels on the last axis and no empty "
            "axis. For channels first, pass np.moveaxis(x, -3, -1)."
        )
    batches = array[:, None] if array.ndim == 4 else array.swapaxes(0, 1)
    count, batch, height, width, _ = batches.shape
    rows, columns = grid_shape(batch)
    if count > MAX_FRAMES or max(rows * height, columns * width) > MAX_SIDE:
        raise JaxLogValueError(
            f"A Video may have {MAX_FRAMES:,} frames of {MAX_SIDE} x {MAX_SIDE} pixels, and shape {shape} gives "
            f"{count:,} of {rows * height} x {columns * width}. Pass a part of them, such as x[::2]."
        )
    return batches


def _opaque(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The frame in front of white, as a film has no transparency."""
    if frame.shape[2] < 4 or frame[..., 3].min() == 255:
        return frame[..., :3]
    return np.asarray(255 - (255 - frame[..., :3]) * frame[..., 3:].astype(np.uint16) // 255, np.uint8)
