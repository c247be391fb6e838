"""A run's summary: each key's last, least, greatest and mean value.

`summarise` computes it. The writer stores it with `write_summary` when a large run ends, so that a listing of many
runs can call `read_summary` and need not parse each `metrics.csv`.

The stored file starts with a hash of `metrics.csv` and of the rest of itself, which shows whether it is still valid. A
size and a time would not do: an edit may keep the size, and a copy changes the time.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogValueError, listed
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.columns import Columns, by_step, read_own

STATS = ("last", "min", "max", "mean")
_BLOCK_BYTES = 1 << 17


@dataclass(frozen=True)
class RunSummary:
    """The summary of one run.

    Attributes:
        step: The last step, or `None` if there are no rows.
        keys: The keys that have at least one value.
        values: A row for each of `STATS`, and a column for each key. The least and the greatest value ignore NaN, and
            the mean does not.
    """

    step: int | None
    keys: list[str]
    values: NDArray[np.float64]

    def of(self, stat: str) -> dict[str, float]:
        return dict(zip(self.keys, self.values[STATS.index(check_stat(stat))].tolist(), strict=True))


def check_stat(stat: str) -> str:
    if stat not in STATS:
        raise JaxLogValueError(f"stat takes one of {listed(STATS)}, and got {stat!r}.")
    return stat


def summarise(columns: Columns) -> RunSummary:
    values, present = columns.values, columns.present
    if not len(values):
        return RunSummary(None, [], np.empty((len(STATS), 0)))
    filled = present.sum(axis=0)
    logged = {key: at for key, at in columns.positions.items() if filled[at] and key != "wall_time"}
    with np.errstate(all="ignore"):
        stats = [
            values[len(values) - 1 - present[::-1].argmax(axis=0), np.arange(values.shape[1])],
            np.fmin.reduce(values, axis=0, where=present, initial=np.nan),
            np.fmax.reduce(values, axis=0, where=present, initial=np.nan),
            values.sum(axis=0, where=present) / filled,
        ]
    return RunSummary(int(columns.steps[-1]), list(logged), np.array(stats)[:, list(logged.values())])


def write_summary(folder: Path) -> None:
    """Store the folder's summary. The caller holds the lock, and will not change `metrics.csv` again."""
    lines, unended = read_own(folder / fmt.METRICS_FILE) or (None, None)
    if lines is None or unended:
        return
    summary = summarise(by_step(lines.columns))
    stats = {
        stat: [x if math.isfinite(x) else str(x) for x in values]
        for stat, values in zip(STATS, summary.values.tolist(), strict=True)
    }
    rest = orjson.dumps({"step": summary.step, "keys": summary.keys, **stats})[1:] + b"\n"
    # A file that a kill or a power cut has torn fails the hash, so no safe write is needed.
    (folder / fmt.SUMMARY_FILE).write_bytes(_first_line(folder, rest) + b"\n" + rest)


def read_summary(folder: Path) -> RunSummary | None:
    """The stored summary, or `None` if there is none or `metrics.csv` has changed since it was written."""
    try:
        text = (folder / fmt.SUMMARY_FILE).read_bytes()
        first, _, rest = text.partition(b"\n")
        if (folder / fmt.NEW_CELLS_FILE).exists() or first != _first_line(folder, rest):
            return None
    except OSError:
        return None
    stored = orjson.loads(text)
    return RunSummary(stored["step"], stored["keys"], np.array([stored[stat] for stat in STATS], np.float64))


def _first_line(folder: Path, rest: bytes) -> bytes:
    """The summary file's first line, with the hash of `metrics.csv` and of the `rest` of the file."""
    digest, block = xxhash.xxh3_128(), memoryview(bytearray(_BLOCK_BYTES))
    with open(folder / fmt.METRICS_FILE, "rb", buffering=0) as table:
        while size := table.readinto(block):
            digest.update(block[:size])
    digest.update(rest)
    return b'{"xxh3_128":"%s",' % digest.hexdigest().encode()
