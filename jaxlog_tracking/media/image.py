"""`Image`, and the handling of pixels that `Video` shares."""

import io
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError, warn
from jaxlog_tracking.media.base import RANGE_TOLERANCE, Media, real_array

CHANNELS = (1, 3, 4)


class Image(Media):
    """A picture, copied to the host when it is made.

    Args:
        data: A matplotlib figure, a Pillow image, or a JAX or NumPy array of uint8, booleans or floats in 0..1.
            The shape is `(height, width)` or `(height, width, channels)`, with 1, 3 or 4 channels.
            A batch of either, on the first axis, becomes a grid. A last axis of 1, 3 or 4 is always channels.

    Attributes:
        pixels: uint8, of shape `(height, width, channels)`.

    >>> Image(np.zeros((6, 8, 8, 3))).pixels.shape
    (16, 24, 3)
    """

    media_type = "image"
    file_suffix = ".png"

    def __init__(self, data: Any) -> None:
        self.pixels = grid(as_uint8(_as_batch(real_array(drawn(data), "Image's data")), "An Image"))
        self.pixels.flags.writeable = False

    @cached_property
    def png(self) -> bytes:
        """The picture as the contents of a PNG file."""
        import PIL.Image

        file = io.BytesIO()
        grey = self.pixels.shape[2] == 1
        PIL.Image.fromarray(self.pixels[..., 0] if grey else self.pixels).save(file, "PNG")
        return file.getvalue()

    def to_fields(self) -> dict[str, Any]:
        return {"file": self.png}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Image":
        import PIL.Image

        return cls(PIL.Image.open(io.BytesIO(fields["file"])))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and np.array_equal(self.pixels, other.pixels)

    def __repr__(self) -> str:
        return f"Image(shape={self.pixels.shape})"


def drawn(data: Any) -> Any:
    """A figure or a Pillow image as something whose array is its colours. Anything else is left as it is."""
    if hasattr(data, "savefig"):
        import PIL.Image

        file = io.BytesIO()
        data.savefig(file, format="png")
        data = PIL.Image.open(file)
    if getattr(data, "is_animated", False):
        warn(
            "Only one frame of an animated picture is kept. For all of them, pass a list of its frames to Video."
        )
    return (
        data.convert("RGBA") if hasattr(data, "getbands") and data.mode not in ("L", "RGB", "RGBA") else data
    )


def _as_batch(array: NDArray[Any]) -> NDArray[Any]:
    """The array with the axes (batch, height, width, channels)."""
    shape = array.shape
    if array.size and array.ndim == 2:
        return array[None, :, :, None]
    if array.size and array.ndim in (3, 4) and shape[-1] in CHANNELS:
        return array.reshape(-1, *shape[-3:])
    if array.size and array.ndim == 3:
        if shape[0] in (3, 4):
            raise JaxLogValueError(
                f"An Image of shape {shape} is ambiguous. For one picture with its channels first, pass "
                f"x.transpose(1, 2, 0); for {shape[0]} grey pictures, pass x[..., None]."
            )
        if shape[-1] == 2:
            raise JaxLogValueError(
                f"An Image of shape {shape} is ambiguous. For one picture with two channels, pass one of "
                "them, such as x[..., 0]; for grey pictures that are two pixels wide, pass x[..., None]."
            )
        return array[..., None]
    raise JaxLogValueError(
        f"An Image cannot have shape {shape}. Pass (height, width), (height, width, channels) or "
        "(batch, height, width, channels), with 1, 3 or 4 channels on the last axis and no empty axis."
    )


def as_uint8(array: NDArray[Any], what: str) -> NDArray[np.uint8]:
    """Pixels in 0..255. It converts one index of the first axis at a time, so a video needs little memory."""
    if array.dtype == np.uint8:
        return array
    with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN.
        low, high = float(array.min()), float(array.max())
    if array.dtype.kind in "iu" or not -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
        raise JaxLogValueError(
            f"{what} of {array.dtype} with values from {low:g} to {high:g} has an ambiguous range. Pass "
            "finite floats in 0..1, such as (x + 1) / 2 or x.clip(0, 1), or x.astype('uint8') for 0..255."
        )
    pixels = np.empty(array.shape, np.uint8)
    for index, part in enumerate(array):
        pixels[index] = np.rint(part.astype(np.float64).clip(0, 1) * 255)
    return pixels


def grid_shape(count: int) -> tuple[int, int]:
    """The rows and columns of a grid that is as near to square as it can be."""
    columns = math.ceil(math.sqrt(count))
    return math.ceil(count / columns), columns


def grid(batch: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A new picture that shows those of the first axis in reading order."""
    count, height, width, channels = batch.shape
    rows, columns = grid_shape(count)
    cells = np.zeros((rows * columns, height, width, channels), np.uint8)
    cells[:count] = batch
    return (
        cells.reshape(rows, columns, height, width, channels)
        .swapaxes(1, 2)
        .reshape(rows * height, -1, channels)
    )
