"""The grid of every histogram.

Bins are a power of two wide and start at a multiple of their width. A wider grid therefore holds each bin of
a narrower one whole, and merging moves counts without splitting any.
"""

from typing import Any

import numpy as np

# The values span about half of these or more, so a bin is under 1% of their range.
BINS = 256


def bin_width(xp: Any, half_range: Any, magnitude: Any) -> Any:
    """The narrowest width for values up to `magnitude`. Half their range is finite; the whole need not be."""
    limits = np.finfo(half_range.dtype)
    # Constant values get narrower bins than two neighbouring floats would, so they never coarsen a merge.
    least = xp.maximum(magnitude * float(limits.eps / (4 * BINS)), float(limits.tiny))
    return 2 * without_mantissa(xp.asarray(xp.maximum(half_range * (2 / (BINS - 2)), least)))


def without_mantissa(x: Any) -> Any:
    """The power of two at or below `abs(x)`. `ldexp` goes through `pow`, which need not be exact."""
    bits = f"i{x.dtype.itemsize}"
    return (x.view(bits) & np.array(np.inf, x.dtype).view(bits)).view(x.dtype)
