"""Files of metrics that the tracker did not write, with a module for each format.

The reader calls `read_source` for any file that is not exactly as the tracker writes it. To add a format, write a
module with the two functions of `Source`, and put it in `_SOURCES`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from jaxlog_tracking.runs.columns import KeepUnended, Lines
from jaxlog_tracking.runs.sources import foreign_csv


class Source(Protocol):
    """What the module for one format defines."""

    def accepts(self, path: Path) -> bool:
        """Whether the file is in this format."""

    def read(
        self, path: Path, step_names: Sequence[str], keep_unended: KeepUnended, notify: Callable[[str], None]
    ) -> Lines:
        """The file's numbers, in the file's own order.

        Args:
            step_names: The columns that the user has named for the steps. The first that the file has is used.
            keep_unended: Decides whether to read a last line that has no line break.
            notify: Takes a warning, to which the reader adds the file's name.
        """


# The first that accepts a file reads it. CSV accepts every file, so it comes last.
_SOURCES: tuple[Source, ...] = (foreign_csv,)


def read_source(
    path: Path, step_names: Sequence[str], keep_unended: KeepUnended, notify: Callable[[str], None]
) -> Lines:
    """Read a file in whichever format it has. `Source.read` describes the arguments."""
    source = next(source for source in _SOURCES if source.accepts(path))
    return source.read(path, step_names, keep_unended, notify)
