"""Warns of negative weights where a reducer takes its weights for a distribution.

It looks at what the host has anyway, which for an array is the sum of each call's weights. So a negative weight goes
unseen if others outweigh it in every call. Seeing that would take one more reduction on the device.
"""

from jaxlog_tracking.buffers.fold import FetchedCalls
from jaxlog_tracking.errors import Once, listed
from jaxlog_tracking.reducers.histogram import Counting

_OF_DISTRIBUTIONS = {"std", "rms", "zero_fraction", "nonfinite_fraction"}  # beside quantiles and histograms


def warn_of_negative_weights(calls: FetchedCalls, once: Once) -> None:
    for group in calls.layout.groups:
        reducer = group.reducer
        if (reducer.name in _OF_DISTRIBUTIONS or isinstance(reducer, Counting)) and "weight" in group.fields:
            section, at = group.fields["weight"]
            if (is_negative := calls.numbers[section][:, :, at] < 0).any():
                keys = [key for key, own in zip(group.keys, is_negative.any((0, 1)), strict=True) if own]
                once(
                    f"Negative weights make {reducer.name!r} meaningless, and {listed(keys)} had some. Multiply the "
                    "value by a signed factor, and keep weight= for counts and masks.",
                    topic=(warn_of_negative_weights, reducer.name, group.keys),
                )
