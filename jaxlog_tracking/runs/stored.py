"""`Row`s read back from a run folder, one at a time, for mirrors that missed them."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxlog_tracking.rows import Row, Value
from jaxlog_tracking.runs.format import MEDIA_FILE, METRICS_FILE
from jaxlog_tracking.runs.media import Entry, load_media, media_lines, parse_entry
from jaxlog_tracking.runs.table import merge_lines, open_table, split_line


class Place(NamedTuple):
    """How many lines stand before a row in `metrics.csv`, below the header, and in `media.jsonl`."""

    line: int
    media_line: int


def merged_rows(folder: Path, first_step: float = float("-inf")) -> Iterator[Row]:
    """A row for each step from `first_step` on, in order, with its media."""
    offsets = defaultdict(list)
    for offset, line in media_lines(folder):
        offsets[parse_entry(folder, line)["step"]].append(offset)
    with contextlib.ExitStack() as stack:
        table = stack.enter_context(open_table(folder / METRICS_FILE))
        media = stack.enter_context(open(folder / MEDIA_FILE, "rb")) if offsets else None
        for lines in table.lines_by_step():
            if (step := table.step(lines[0])) >= first_step:
                entries = []
                for offset in offsets.get(step, ()):
                    assert media is not None
                    media.seek(offset)
                    entries.append(json.loads(media.readline()))
                yield _row(folder, table.keys, merge_lines(lines), entries)


def step_times(folder: Path) -> dict[int, float]:
    """The wall time of each step's last line."""
    with open_table(folder / METRICS_FILE) as table:
        return {table.step(line): float(line.split(b",", 2)[1]) for line in table.lines()}


def appended_rows(folder: Path, start: Place, count: int) -> Iterator[Row]:
    """`count` rows of a live run, from `start` on, as they were written."""
    entries = (json.loads(line) for _, line in itertools.islice(media_lines(folder), start.media_line, None))
    entry = next(entries, None)
    with open_table(folder / METRICS_FILE) as table:
        for line in itertools.islice(table.lines(), start.line, start.line + count):
            step, wall_time = map(_number, split_line(line)[:2])
            own = []
            while entry is not None and (entry["step"], entry["wall_time"]) == (step, wall_time):
                own.append(entry)
                entry = next(entries, None)
            yield _row(folder, table.keys, line, own)


def _row(folder: Path, keys: Sequence[str], line: bytes, entries: Sequence[Entry]) -> Row:
    step, wall_time, *cells = split_line(line)
    values: dict[str, Value] = {key: _number(cell) for key, cell in zip(keys, cells, strict=True) if cell}
    values.update((entry["key"], load_media(folder, entry)) for entry in entries)
    return Row(int(step), float(wall_time), values)


def _number(cell: bytes) -> int | float:
    return int(cell) if cell.lstrip(b"-").isdigit() else float(cell)
