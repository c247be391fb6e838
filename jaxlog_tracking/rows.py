"""What backends receive: a `Row`, and the values in it that are not numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

COUNT_KEY = "time/count"
SPEED_KEY = "time/steps_per_sec"


@dataclass(frozen=True, eq=False)
class Histogram:
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`; `nonfinite` were NaN or infinite."""

    edges: NDArray[np.float64]
    counts: NDArray[np.float64]
    nonfinite: float = 0


class Image:
    """A picture."""


@dataclass(frozen=True)
class Text:
    """A piece of text."""

    text: str


Media: TypeAlias = Histogram | Image | Text
Value: TypeAlias = int | float | Media


@dataclass(frozen=True)
class Row:
    """The values of one step.

    Attributes:
        step: The number that the row shows: the count of steps, or its label.
        wall_time: Seconds since the Unix epoch.
        values: Flat keys to Python numbers, `Histogram`, `Image` or `Text`.
    """

    step: int
    wall_time: float
    values: Mapping[str, Value]
