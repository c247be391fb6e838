"""The reducers, which turn many numbers into one value, and the names by which users ask for them.

`base` defines the interface, `Reducer`, and `numerics` has the arithmetic that reducers share. The reducers
themselves are in `moments`, `histogram`, `quantiles` and `merging`. Listing one here gives it a name.
"""

from typing import NamedTuple

from jaxlog_tracking.reducers import moments
from jaxlog_tracking.reducers.base import Reducer
from jaxlog_tracking.reducers.histogram import Binning, BinningAsValues, LogBinning, LogBinningAsValues
from jaxlog_tracking.reducers.merging import Merge

# What `reduce=` accepts, beside the names of quantiles.
REDUCERS: dict[str, Reducer] = {
    reducer.name: reducer
    for reducer in (
        moments.Mean(),
        moments.Sum(),
        moments.Extreme("min"),
        moments.Extreme("max"),
        moments.Std(),
        moments.Rms(),
        moments.Last(),
        moments.Rate(),
        moments.Total(),
        Binning(),
        LogBinning(),
        Merge(),
    )
}


class Statistic(NamedTuple):
    """What a name in `stats=` stands for: a reducer for one array in one step, and one for the steps of a window."""

    of_array: Reducer
    of_window: str = "mean"
    scales: bool = False  # whether doubling the array doubles the statistic


# What `stats=` accepts.
STATISTICS: dict[str, Statistic] = {
    "norm": Statistic(moments.Norm(), scales=True),
    "rms": Statistic(moments.Rms(), scales=True),
    "mean": Statistic(moments.Mean(), scales=True),
    "std": Statistic(moments.Std(), scales=True),
    "max_abs": Statistic(moments.MaxAbs(), "max"),
    "zero_fraction": Statistic(moments.ZeroFraction()),
    "nonfinite_fraction": Statistic(moments.NonFiniteFraction()),
    "histogram": Statistic(BinningAsValues(), "histogram"),
    "log_histogram": Statistic(LogBinningAsValues(), "log_histogram"),
}
