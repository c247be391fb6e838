"""Reading a run from Python."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.errors import JaxLogKeyError, import_extra, suggest
from jaxlog_tracking.rows import Histogram
from jaxlog_tracking.runs.media import load_media
from jaxlog_tracking.runs.source import Source, load

if TYPE_CHECKING:
    import pandas


class Run:
    """A run's config and values, as `read_run` found them.

    Attributes:
        path: The folder or file that was read.
        config: The run's config; empty for a CSV file on its own.
        keys: Every column but `step` and `wall_time`.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.path: Path = source.path
        self.config: dict[str, Any] = source.manifest.config
        self.keys: list[str] = source.keys

    def series(self, key: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The steps at which `key` was logged, in order, and its values. A logged NaN is among them."""
        if key not in self._source.table.columns:
            is_histogram = key in self._histogram_keys()
            hint = (
                f" It is a histogram: use histograms({key!r})." if is_histogram else suggest(key, self.keys)
            )
            raise JaxLogKeyError(f"{self.path} has no column {key!r}.{hint}")
        return self._source.table.series(key)

    def histograms(self, key: str) -> list[tuple[int, Histogram]]:
        """Each step at which `key` was logged as a histogram, in order, with that histogram."""
        latest = {entry["step"]: entry for entry in self._source.media() if entry["key"] == key}
        loaded = (
            (step, load_media(self._source.folder or self.path, latest[step])) for step in sorted(latest)
        )
        found = [(step, value) for step, value in loaded if isinstance(value, Histogram)]
        if not found:
            hint = f" Use series({key!r})." if key in self.keys else suggest(key, self._histogram_keys())
            raise JaxLogKeyError(f"{self.path} has no histogram {key!r}.{hint}")
        return found

    def to_pandas(self) -> "pandas.DataFrame":
        """A row per step, with the columns `step`, `wall_time` and `keys`. What was not logged is NaN."""
        table = self._source.table
        names = sorted(table.columns, key=lambda name: name != "wall_time")
        indices = [table.columns[name] for name in names]
        values = np.where(table.present, table.values, np.nan)[:, indices]
        frame: pandas.DataFrame = import_extra("pandas", "pandas").DataFrame(
            values, columns=names, copy=False
        )
        frame.insert(0, "step", table.steps)
        return frame

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r}: {len(self._source.table.steps)} rows, {len(self.keys)} keys>"

    def _histogram_keys(self) -> set[str]:
        return {entry["key"] for entry in self._source.media() if entry["type"] == "histogram"}


def read_run(path: str | os.PathLike[str]) -> Run:
    r"""Read a run folder or a CSV file, also one that is still being written or that a spreadsheet saved.

    >>> _ = Path("metrics.csv").write_text("Step;loss\n100;0,25\n50;0,5\n")
    >>> read_run("metrics.csv").series("loss")
    (array([ 50, 100]), array([0.5 , 0.25]))
    """
    return Run(load(path))
