"""`Histogram`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError
from jaxlog_tracking.media.base import Media, real_array

_MOST_BINS = 1_000_000


@dataclass(frozen=True, eq=False, init=False)
class Histogram(Media):
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`; `nonfinite` were NaN or infinite.

    A `"log_histogram"` is of magnitudes, and counts the exact zeros apart, in `zeros`.

    >>> Histogram.from_values([0, 1, 4, float("nan")], bins=2) == Histogram([0, 2, 4], [2, 1], nonfinite=1)
    True
    """

    media_type = "histogram"

    edges: NDArray[np.float64]
    counts: NDArray[np.float64]
    nonfinite: float
    zeros: float = 0.0

    def __init__(
        self, edges: ArrayLike, counts: ArrayLike | None = None, nonfinite: float = 0, zeros: float = 0
    ) -> None:
        if counts is None:
            raise JaxLogTypeError(
                "Histogram takes edges and counts. For samples, use Histogram.from_values(x)."
            )
        edges = real_array(edges, "Histogram's edges").astype(np.float64)
        counts = real_array(counts, "Histogram's counts").astype(np.float64)
        if counts.ndim != 1 or edges.shape != (counts.size + 1,):
            raise JaxLogValueError(
                f"Histogram needs n + 1 edges for n counts, and got shapes {edges.shape} and {counts.shape}. "
                "np.histogram returns the two in the other order."
            )
        if not np.isfinite(edges).all() or (edges[1:] < edges[:-1]).any():
            raise JaxLogValueError(f"Histogram's edges must be finite and ascending, and are {edges}.")
        if (
            not np.isfinite(counts).all()
            or (counts < 0).any()
            or not all(0 <= n < math.inf for n in (nonfinite, zeros))
        ):
            raise JaxLogValueError(
                f"Histogram's counts must be finite and not negative, and are {counts} ({nonfinite=}, {zeros=})."
            )
        edges.flags.writeable = counts.flags.writeable = False
        vars(self).update(edges=edges, counts=counts, nonfinite=float(nonfinite), zeros=float(zeros))

    @classmethod
    def from_values(cls, values: ArrayLike, bins: int = 64) -> "Histogram":
        """Count an array's elements, on the host, in equal bins from the least to the greatest."""
        if not 1 <= bins <= _MOST_BINS:
            raise JaxLogValueError(
                f"A histogram needs at least one bin and at most {_MOST_BINS:,}, and got {bins=}."
            )
        samples = real_array(values, "Histogram's values").astype(np.float64).ravel()
        finite = samples[np.isfinite(samples)]
        low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
        # high - low may overflow, and a narrow range may hold fewer floats than there are bins.
        fractions = np.linspace(0, 1, bins + 1)
        edges = np.unique(np.clip(low * (1 - fractions) + high * fractions, low, high))
        if low == high:
            return cls([low, high], [finite.size], samples.size - finite.size)
        return cls(edges, np.histogram(finite, edges)[0], samples.size - finite.size)

    def to_fields(self) -> dict[str, Any]:
        fields = {"edges": self.edges.tolist(), "counts": self.counts.tolist(), "nonfinite": self.nonfinite}
        return fields | {"zeros": self.zeros} if self.zeros else fields

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Histogram":
        return cls(fields["edges"], fields["counts"], fields["nonfinite"], fields.get("zeros", 0))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Histogram)
            and np.array_equal(self.edges, other.edges)
            and np.array_equal(self.counts, other.counts)
            and (self.nonfinite, self.zeros) == (other.nonfinite, other.zeros)
        )
