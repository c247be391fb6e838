"""The reducers, which turn many numbers into one value, and the names by which users ask for them.

`base` defines the interface, `Reducer`, and `numerics` has the arithmetic that reducers share. The reducers
themselves are in `moments`, `histogram`, `quantiles`, `checksum` and `merging`. Listing one here gives it a name, in
`reduce=` and in `stats=` alike. Add that name to the docstring of `Log`, and to the manual.

`power_sums` has the one pass over an array that most of `moments` share, and `one_step` the statistics of watching.
"""

from jaxlog_tracking.errors import suggest
from jaxlog_tracking.reducers import moments
from jaxlog_tracking.reducers.base import Reducer
from jaxlog_tracking.reducers.checksum import Checksum
from jaxlog_tracking.reducers.histogram import Binning, LogBinning
from jaxlog_tracking.reducers.merging import Merge
from jaxlog_tracking.reducers.quantiles import quantile_named

# All names but those of quantiles.
REDUCERS: dict[str, Reducer] = {
    reducer.name: reducer
    for reducer in (
        moments.Mean(),
        moments.Sum(),
        moments.Extreme("min"),
        moments.Extreme("max"),
        moments.Std(),
        moments.Rms(),
        moments.Norm(),
        moments.MaxAbs(),
        moments.ZeroFraction(),
        moments.NonFiniteFraction(),
        moments.Last(),
        moments.Rate(),
        moments.Total(),
        Binning(),
        LogBinning(),
        Checksum(),
        Merge(),
    )
}

_OTHER_SPELLINGS = {"avg": "mean", "average": "mean", "count": "sum", "var": "std", "hash": "checksum"}


def reducer_named(name: str) -> Reducer | None:
    return REDUCERS.get(name) or quantile_named(name)


def advice_on(unknown: object) -> str:
    """The sentences that follow an error about a name that no reducer has."""
    hint = suggest(_OTHER_SPELLINGS.get(str(unknown), unknown), [*REDUCERS, "median"])
    return f"{hint} Use one of: {', '.join(REDUCERS)}, median, or p0 to p100."
