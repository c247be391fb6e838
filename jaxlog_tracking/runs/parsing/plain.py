"""The fast way through a block that is just as a program wrote it.

Such a block is a JSON array but for its line ends, empty cells and non-finite values. orjson reads
floats exactly, and four times as fast as NumPy does.
"""

from typing import TypeAlias

import numpy as np
import orjson
from numpy.typing import NDArray

# The values of a block's cells, and which of the cells are not empty.
Cells: TypeAlias = tuple[NDArray[np.float64], NDArray[np.bool_]]

_WORDS = {b"nan": np.nan, b"inf": np.inf, b"-inf": -np.inf}
_LINE_END, _COMMA, _SPACE, _ZERO = b"\n, 0"


def parse_plain(text: str, width: int, delimiter: str, mark: str) -> Cells | None:
    """`None` unless each line has `width` cells, and each cell is empty or a plain number."""
    if not text.isascii() or mark == delimiter:
        return None
    raw = text.encode()
    if delimiter != ",":
        if (b"," if mark == "." else b".") in raw:
            return None
        raw = raw.translate(bytes.maketrans(f"{delimiter}{mark}".encode(), b",."))
    json = bytearray(b"[" + raw + b"0]")
    chars = np.frombuffer(json, np.uint8)[1:-2]

    is_line_end = chars == _LINE_END
    ends = np.flatnonzero(is_line_end | (chars == _COMMA))
    line_ends = ends[width - 1 :: width]
    if len(ends) != np.count_nonzero(is_line_end) * width or not is_line_end[line_ends].all():
        return None
    chars[line_ends] = _COMMA
    lengths = np.diff(ends, prepend=-1) - 1
    present = lengths > 0
    values = np.zeros(len(ends))

    # Of all JSON values, only a number ends in a digit.
    is_number = chars[ends - 1] - np.uint8(_ZERO) < 10
    others = np.flatnonzero(present & ~is_number)
    if len(others):
        for word, value in _WORDS.items():
            cells = others[lengths[others] == len(word)]
            places = ends[cells, None] + np.arange(-len(word), 0)
            matches = (chars[places] == np.frombuffer(word, np.uint8)).all(axis=1)
            values[cells[matches]] = value
            chars[places[matches]] = _SPACE
        if not values[others].all():
            return None
    chars[ends[~is_number]] = _SPACE
    try:
        numbers = orjson.loads(json)
    except orjson.JSONDecodeError:
        return None
    if len(numbers) != np.count_nonzero(is_number) + 1:
        return None
    values[is_number] = np.fromiter(numbers, np.float64, len(numbers) - 1)
    return values.reshape(-1, width), present.reshape(-1, width)
