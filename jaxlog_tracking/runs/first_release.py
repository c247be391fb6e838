"""The classes inside a `Run` that the first release pickled. Only unpickling makes them, by way of `moved.py`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.runs.columns import Columns
from jaxlog_tracking.runs.format import Manifest
from jaxlog_tracking.runs.reader import StoredRun


@dataclass
class Table:
    """What is now `Columns`."""

    steps: NDArray[np.int64]
    columns: dict[str, int]
    values: NDArray[np.float64]
    present: NDArray[np.bool_]


@dataclass
class Source:
    """What is now `StoredRun`."""

    path: Path
    folder: Path | None
    manifest: Manifest
    table: Table

    def as_stored_run(self) -> StoredRun:
        table = self.table
        columns = Columns(table.steps, table.columns, table.values, table.present)
        # The pickle does not say who wrote the CSV file, and only the tracker's own may be read line by line.
        return StoredRun(self.path, self.folder, self.manifest, columns, is_foreign=True)
