"""Numbers and curves as text for a terminal."""

import json
import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-=+*#@"
# The bit of each dot of a braille character, by row and column.
_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


def number(value: float) -> str:
    """Five significant digits, or all of a count.

    >>> number(0.123456789), number(1234567.0), number(1e-9)
    ('0.12346', '1234567', '1e-09')
    """
    return f"{value:.0f}" if math.isfinite(value) and 1e5 <= abs(value) < 1e12 else f"{value:.5g}"


def json_number(value: float) -> float | str:
    """JSON has no NaN or infinity. These spellings are what Python's float() and JavaScript's Number() both read."""
    return value if math.isfinite(value) else json.dumps(value)


def sparkline(values: ArrayLike, width: int, *, ascii_only: bool = False) -> str:
    """At most `width` bars, each the mean of its share of the values; `!` where one is not finite.

    >>> sparkline([8, 4, 2, float("nan"), 1], width=10)
    '█▄▂!▁'
    """
    values = np.asarray(values, np.float64)
    if not len(values):
        return ""
    with np.errstate(all="ignore"):
        means = np.array([part.mean() for part in np.array_split(values, min(width, len(values)))])
    bars = _ASCII_BARS if ascii_only else _BARS
    return "".join("!" if level < 0 else bars[level] for level in _levels(means, len(bars)))


def chart(
    steps: NDArray[np.int64],
    values: NDArray[np.float64],
    width: int,
    height: int,
    *,
    ascii_only: bool = False,
) -> list[str]:
    """The lines of a curve with its axes, `width` characters wide."""
    finite = np.isfinite(values)
    if not finite.any():
        return ["no finite values"]
    steps, values = steps[finite], values[finite]
    low, high = number(values.min()), number(values.max())
    margin = max(len(low), len(high), 10)
    columns = max(width - margin - 2, 10)
    xs, ys = _levels(steps.astype(np.float64), 2 * columns), _levels(-values, 4 * height)
    # Walk along the curve one dot at a time, so that it is a line and keeps its spikes.
    distance = np.cumsum(np.maximum(abs(np.diff(xs, prepend=xs[0])), abs(np.diff(ys, prepend=ys[0]))))
    x, y = (np.rint(np.interp(np.arange(distance[-1] + 1), distance, at)).astype(int) for at in (xs, ys))
    cells = np.zeros((height, columns), int)
    np.bitwise_or.at(cells, (y // 4, x // 2), _DOTS[y % 4, x % 2])

    side, corner, floor = "|+-" if ascii_only else "│└─"
    ticks = [high, *[""] * (height - 2), low]
    lines = [
        f"{tick:>{margin}} {side}"
        + "".join(" " if not dots else "*" if ascii_only else chr(0x2800 + dots) for dots in line).rstrip()
        for tick, line in zip(ticks, cells.tolist(), strict=True)
    ]
    first, last = str(steps[0]), str(steps[-1])
    return [
        *lines,
        f"{'':{margin}} {corner}{floor * columns}",
        f"{'':{margin}}  {first}{last.rjust(columns - len(first))}",
    ]


def _levels(values: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    """Each value's place among `count` levels from the least to the greatest; -1 if it is not finite."""
    finite = np.isfinite(values)
    levels = np.full(len(values), -1)
    if finite.any():
        halves = values[finite] / 2  # Their range cannot overflow.
        span = np.ptp(halves)
        # Averaging a constant leaves rounding noise, which is not a trend.
        flat = span <= 1e-12 * abs(halves).max()
        levels[finite] = (count - 1) // 2 if flat else np.rint((halves - halves.min()) / span * (count - 1))
    return levels
