"""Making a curve fit to be drawn: fewer points, chosen so that no spike is lost, and no value that is too large."""

import math

import numpy as np
from numpy.typing import NDArray


def thin(values: NDArray[np.float64], limit: int) -> NDArray[np.intp]:
    """The indices of at most `limit` values, which must be 5 or more.

    They are the two ends and, of each equal stretch, the least, the greatest and the first that is not finite.

    >>> thin(np.array([3, 3, 3, 9, 3, 3, 1, 3, 3.0]), 5)
    array([0, 3, 6, 8])
    """
    if len(values) <= limit:
        return np.arange(len(values))
    finite = np.isfinite(values)
    parts = _stretches(len(values), (limit - 2) // (2 if finite.all() else 3))
    choices = [
        np.where(finite, values, np.inf)[parts].argmin(1),
        np.where(finite, values, -np.inf)[parts].argmax(1),
    ]
    chosen = parts[np.arange(len(parts)), choices].ravel()
    gaps = parts[np.arange(len(parts)), finite[parts].argmin(1)]
    return np.unique(np.concatenate([[0, len(values) - 1], chosen, gaps[~finite[gaps]]]))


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
