"""The fast way through a block that is just as a program wrote it.

Such a block is a JSON array but for its line ends, empty cells and non-finite values. orjson reads
floats exactly, and four times as fast as NumPy does.
"""

import struct
from itertools import starmap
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
    # Without these characters, a JSON value can only be a number.
    if not text.isascii() or mark == delimiter or any(char in text for char in '[]{"ul'):
        return None
    raw = bytearray(text, "ascii")
    if delimiter != ",":
        if ("," if mark == "." else ".") in text:
            return None
        chars = np.frombuffer(raw, np.uint8)
        for old, new in [(ord(mark), ord(".")), (ord(delimiter), _COMMA)]:
            chars ^= (chars == old).view(np.uint8) * np.uint8(old ^ new)
    try:
        return _parse_full(raw, width)
    except (orjson.JSONDecodeError, struct.error):
        return _parse_with_gaps(raw, width)


def _parse_full(raw: bytearray, width: int) -> Cells:
    rows = orjson.loads(b"".join([b"[[", raw.replace(b"\n", b"],["), b"]]"]))[:-1]
    # struct is twice as fast as any of NumPy's ways from a list.
    values = np.frombuffer(b"".join(starmap(struct.Struct(f"{width}d").pack, rows))).reshape(-1, width)
    return values, np.ones(values.shape, np.bool_)


def _parse_with_gaps(raw: bytearray, width: int) -> Cells | None:
    json = bytearray().join([b"[", raw, b"0]"])
    chars = np.frombuffer(json, np.uint8)[1:-2]
    line_ends = np.flatnonzero(chars == _LINE_END)
    chars[line_ends] = _COMMA
    ends = np.flatnonzero(chars == _COMMA)
    if not np.array_equal(ends[width - 1 :: width], line_ends):
        return None

    values = np.zeros(len(ends))
    last_chars = chars[ends - 1]
    present = last_chars != _COMMA
    is_number = last_chars - np.uint8(_ZERO) < 10
    if len(others := np.flatnonzero(present & ~is_number)):
        lengths = np.diff(ends, prepend=-1)[others] - 1
        for word, value in _WORDS.items():
            cells = others[lengths == len(word)]
            places = ends[cells, None] + np.arange(-len(word), 0)
            matches = (chars[places] == np.frombuffer(word, np.uint8)).all(axis=1)
            values[cells[matches]] = value
            chars[places[matches]] = _SPACE
        if not values[others].all():
            return None

    chars[ends[np.flatnonzero(~is_number)]] = _SPACE
    try:
        numbers = orjson.loads(json)
    except orjson.JSONDecodeError:
        return None
    values[is_number] = np.frombuffer(struct.Struct(f"{len(numbers)}d").pack(*numbers))[:-1]
    return values.reshape(-1, width), present.reshape(-1, width)
