"""Making a curve fit to be drawn: fewer points, chosen so that no spike is lost, and no value that is too large."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def thin(values: NDArray[np.float64], limit: int, places: NDArray[Any] | None = None) -> NDArray[np.intp]:
    """The indices of at most `limit` values, which must be 5 or more.

    They are the two ends and, of each equal stretch, the least, the greatest and the first that is not finite. With
    `places`, which rise, the stretches are equal in those, and the values on both sides of an empty one are kept too.

    >>> thin(np.array([3, 3, 3, 9, 3, 3, 1, 3, 3.0]), 5)
    array([0, 3, 6, 8])
    """
    if len(values) <= limit:
        return np.arange(len(values))
    is_finite = bool((finite := np.isfinite(values)).all())
    places = np.arange(len(values)) if places is None else places
    borders = np.linspace(places[0], places[-1], (limit - 2) // (2 if is_finite else 3), endpoint=False)
    starts, repeats = np.unique(np.searchsorted(places, borders), return_counts=True)
    kept = [np.array([0, len(values) - 1]), starts[repeats > 1], starts[repeats > 1] - 1]
    clean = values if is_finite else np.where(finite, values, np.nan)
    sizes = np.diff(starts, append=len(values))
    wanted = [clean == np.repeat(extreme.reduceat(clean, starts), sizes) for extreme in (np.fmin, np.fmax)]
    for found in map(np.flatnonzero, wanted if is_finite else [*wanted, ~finite]):
        first = np.searchsorted(found, starts)
        kept.append(found[first[first < len(found)]])
    return np.unique(np.concatenate(kept).clip(0))


def evenly(steps: Sequence[int], most: int) -> list[int]:
    """At most so many of the steps, in order, and the last one in any case."""
    return [
        steps[at]
        for at in np.unique(np.linspace(len(steps) - 1, 0, min(most, len(steps))).round().astype(int))
    ]


def spacing_of(places: NDArray[Any]) -> float:
    """The usual distance between rows. Where two lie over twice as far apart, nothing was logged between them."""
    if len(places) < 2:
        return 1.0
    return float(np.partition(np.diff(places), middle := len(places) // 2 - 1)[middle])


def thin_columns(values: NDArray[np.float64], limit: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """At most `limit` columns, each for one stretch of them, with the index at which each stretch starts.

    A cell is the value of its stretch that is farthest from the stretch's mean. NaN stands for no value.

    >>> thin_columns(np.array([[1, 7, 1, 2, np.nan, np.inf]]), 2)
    (array([0, 3]), array([[ 7., inf]]))
    """
    parts = _stretches(values.shape[1], limit)
    cells = values[:, parts]
    finite = np.isfinite(cells)
    with np.errstate(all="ignore"):
        distance = abs(cells - (cells.sum(2, where=finite) / np.maximum(finite.sum(2), 1))[..., None])
    farthest = np.where(np.isnan(cells), -1, distance).argmax(2, keepdims=True)
    return parts[:, 0], np.take_along_axis(cells, farthest, 2)[..., 0]


def _stretches(length: int, most: int) -> NDArray[np.intp]:
    """A row of indices for each stretch. The last repeats its end to be as long as the others."""
    size = math.ceil(length / most)
    return np.minimum(np.arange(math.ceil(length / size) * size), length - 1).reshape(-1, size)


def drawable(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """NaN in place of what is infinite, or so large that a plotting library's own arithmetic overflows."""
    return np.where(abs(values) < 1e150, values, np.nan)
