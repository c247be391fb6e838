"""An answer as bytes, for `script/packets.js`. Floats travel apart from the JSON, which has no NaN or infinity."""

import json
import struct

import numpy as np
from numpy.typing import NDArray


def pack(answer: object) -> bytes:
    """The length of the JSON, the JSON, and the values of all NumPy arrays in it as float64.

    The first bytes of all floats come first, then the second ones, and so on, which compresses far better.
    """
    arrays, length = [np.empty(0)], 0

    def refer(array: NDArray[np.float64]) -> object:
        nonlocal length
        arrays.append(array.ravel())
        length += array.size
        return {"$floats": [length - array.size, length]}

    text = json.dumps(answer, default=refer, allow_nan=False, separators=(",", ":")).encode()
    planes = np.concatenate(arrays, dtype="<f8").view(np.uint8).reshape(-1, 8).T
    return struct.pack("<I", len(text)) + text + planes.tobytes()
