"""`Audio`, which is stored as a 16-bit WAV file."""

import io
import wave
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError, check_count
from jaxlog_tracking.media.base import RANGE_TOLERANCE, Media, bounded_array
from jaxlog_tracking.media.image import Image

MAX_SAMPLES, MAX_RATE = 2**26, 384_000
_FULL_SCALE = 2**15
_WAVEFORM_HEIGHT, _WAVEFORM_WIDTH = 128, 512


class Audio(Media):
    """A sound of up to 2**26 values, copied to the host when it is made.

    Args:
        samples: A JAX or NumPy array of floats in -1..1, or of int16. The shape is `(time,)`, or
            `(time, channels)` with 1 or 2 channels.
        rate: Samples per second.

    Attributes:
        pcm: The samples as int16, of shape `(time, channels)`.

    >>> Audio(np.zeros(8000), rate=16_000)
    Audio(seconds=0.5, channels=1, rate=16000)
    """

    media_type = "audio"
    file_suffix = ".wav"

    def __init__(self, samples: Any, rate: int) -> None:
        self.rate = check_count("An Audio's rate", rate, 1)
        if self.rate > MAX_RATE:
            raise JaxLogValueError(f"An Audio's rate may be up to {MAX_RATE:,}, and is {self.rate:,}.")
        array = bounded_array(samples, "An Audio's samples", MAX_SAMPLES)
        if not array.size or not array.ndim or array.shape[1:] not in ((), (1,), (2,)):
            raise JaxLogValueError(
                f"An Audio cannot have shape {array.shape}. Pass (time,) or (time, channels), with 1 or 2 "
                "channels and no empty axis. For channels first, pass x.T; for a batch, make an Audio of each."
            )
        self.pcm = _as_int16(array).reshape(len(array), -1)
        self.pcm.flags.writeable = False

    @property
    def samples(self) -> NDArray[np.float32]:
        """Floats in -1..1, of shape `(time,)`, or `(time, 2)` for stereo."""
        return np.divide(
            self.pcm if self.pcm.shape[1] == 2 else self.pcm[:, 0], _FULL_SCALE, dtype=np.float32
        )

    @property
    def wav(self) -> bytes:
        """The sound as the contents of a WAV file."""
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((self.pcm.shape[1], 2, self.rate, len(self.pcm), "NONE", ""))
            writer.writeframes(self.pcm.tobytes())
        return file.getvalue()

    def to_fields(self) -> dict[str, Any]:
        return {"file": self.wav}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Audio":
        with wave.open(io.BytesIO(fields["file"])) as reader:
            pcm = np.frombuffer(reader.readframes(reader.getnframes()), np.int16)
            return cls(pcm.reshape(-1, reader.getnchannels()), reader.getframerate())

    def fallback_media(self) -> Image:
        """The waveform, black on white."""
        starts = np.arange(_WAVEFORM_WIDTH) * len(self.pcm) // _WAVEFORM_WIDTH
        level = 2 * _FULL_SCALE // _WAVEFORM_HEIGHT
        low, high = (
            one.reduce(one.reduceat(self.pcm, starts), 1) // level for one in (np.minimum, np.maximum)
        )
        levels = _WAVEFORM_HEIGHT // 2 - 1 - np.arange(_WAVEFORM_HEIGHT)[:, None]
        return Image((levels < low) | (levels > high))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Audio) and self.rate == other.rate and np.array_equal(self.pcm, other.pcm)

    def __repr__(self) -> str:
        return f"Audio(seconds={len(self.pcm) / self.rate:g}, channels={self.pcm.shape[1]}, rate={self.rate})"


def _as_int16(array: NDArray[Any]) -> NDArray[np.int16]:
    if array.dtype == np.int16:
        return array.copy()
    with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN.
        low, high = float(array.min()), float(array.max())
    if array.dtype.kind in "iub" or not -1 - RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
        raise JaxLogValueError(
            f"An Audio of {array.dtype} with values from {low:g} to {high:g} has an ambiguous range. Pass finite "
            "floats in -1..1, such as x / abs(x).max(), or x.astype('int16') for -32768..32767."
        )
    scaled = np.rint(array.astype(np.float32) * _FULL_SCALE)
    return np.asarray(scaled.clip(-_FULL_SCALE, _FULL_SCALE - 1), np.int16)
