"""A file's text, in blocks of whole lines, so that it is never in memory all at once."""

import codecs
import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from jaxlog_tracking.errors import JaxLogValueError

BLOCK_CHARS = 1 << 18  # Small enough to stay in the processor's cache through the passes over it.

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
}


class LineError(Exception):
    """What is wrong with one line. `read_table` adds the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class Block:
    """Lines that end in a line feed; or, as a file's last block, one line that has no end."""

    first_line: int
    text: str

    @property
    def ended(self) -> bool:
        return self.text.endswith("\n")

    def records(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Each record's cells, with the number of the line on which it starts."""
        reader = csv.reader(io.StringIO(self.text), delimiter=delimiter, skipinitialspace=True)
        line = self.first_line
        try:
            for cells in reader:
                yield line, cells
                line = self.first_line + reader.line_num
        except csv.Error as error:
            raise LineError(line, f"{error}. Look for a quote that is never closed.") from None

    def from_line(self, line: int) -> "Block":
        lines = self.text.split("\n", line - self.first_line)
        return Block(line, lines[-1] if len(lines) > line - self.first_line else "")


def encodings_of(path: Path) -> tuple[str, ...]:
    """The encodings to try, in order."""
    with path.open("rb") as file:
        start = file.read(4096)
    for signature, what in _NOT_TEXT.items():
        if start.startswith(signature):
            raise JaxLogValueError(f"{path} is {what}.")
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ("utf-32",)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ("utf-16",)
    # Without a mark, UTF-16 shows in the zero byte beside each ASCII character.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) // 4:
        return ("utf-16-le",) if odd > even else ("utf-16-be",)
    return ("utf-8-sig", "cp1252")


def read_blocks(file: TextIO) -> Iterator[Block]:
    file.seek(0)
    line = 1
    while text := file.read(BLOCK_CHARS) + file.readline():
        whole = text[: text.rfind("\n") + 1]
        if whole:
            yield Block(line, whole)
            # str.count would take a tenth of the whole reading time.
            line += int(np.count_nonzero(np.frombuffer(whole.encode(), np.uint8) == ord("\n")))
        if len(whole) < len(text):
            # Stop here: what a live writer adds next is the rest of this line, not a new one.
            yield Block(line, text[len(whole) :])
            return
