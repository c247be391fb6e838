"""The layer-by-step heatmap, which shows one key of all layers at once, and its colour scale."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.curves import Curve
from jaxlog_tracking.health.layers import find_layers
from jaxlog_tracking.views.thinning import drawable, spacing_of, thin_columns

_RANKED = re.compile(
    r"(?<![a-z])(top|at|k|pass|acc|accuracy|recall|precision|hits?|ndcg|bleu|rouge)[_/.]\*", re.I
)


@dataclass(frozen=True)
class Heatmap:
    """`values[i, j]` is of `layers[i]`, from `edges[j]` to `edges[j + 1]`. NaN is no value, and infinity a bad one."""

    layers: list[int]
    edges: NDArray[np.float64]
    values: NDArray[np.float64]


def layer_stacks(keys: Sequence[str]) -> dict[str, dict[int, str]]:
    """Those of `find_layers` whose index is a layer's, and not the k of a metric.

    >>> list(layer_stacks(["top_1", "top_5", "eval/recall_at_1", "eval/recall_at_2", "act/1/rms", "act/5/rms"]))
    ['act/*/rms']
    """
    return {
        title: stack for title, stack in find_layers(keys).items() if 0 in stack or not _RANKED.search(title)
    }


def heatmap_of(curves: Mapping[int, Curve | None], estimator: Estimator, columns: int) -> Heatmap | None:
    """The centre of each layer's curve, in about so many columns. `None` if no layer has a curve."""
    logged = {layer: curve for layer, curve in curves.items() if curve}
    if not logged:
        return None
    steps = np.unique(np.concatenate([curve.steps for curve in logged.values()]))
    values = np.full((len(logged), len(steps)), np.nan)
    for row, curve in zip(values, logged.values(), strict=True):
        center, at = drawable(curve.band(estimator).center), np.searchsorted(steps, curve.steps)
        row[at] = np.where(np.isfinite(center), center, np.inf)
    spacing = spacing_of(steps)
    # Each stretch of steps that were logged is thinned alone, and an empty column stands between two of them.
    parts = np.split(np.arange(len(steps)), np.flatnonzero(np.diff(steps) > 2 * spacing) + 1)
    edges, cells = [], []
    for part in parts:
        own = steps[part]
        starts, thinned = thin_columns(values[:, part], math.ceil(columns * len(part) / len(steps)))
        around = np.concatenate([[own[0] - spacing], own, [own[-1] + spacing]])
        edges.append((around[:-1] / 2 + around[1:] / 2)[[*starts, len(own)]])
        cells += [thinned, np.full((len(logged), 1), np.nan)]
    return Heatmap(list(logged), np.concatenate(edges), np.hstack(cells[:-1]))


def colour_range(heatmaps: Sequence[Heatmap], log: bool = False) -> tuple[float, float, bool]:
    """The values at the ends of a colour scale for all the heatmaps, and whether that is logarithmic.

    It is if asked, or if the values span two decades, and none is negative. One cell in a hundred at each end may
    lie beyond it, since a blow-up would leave one colour for all the rest.
    """
    values = np.concatenate([heatmap.values.ravel() for heatmap in heatmaps])
    values = values[np.isfinite(values)]
    if not len(values):
        return 0, 1, False
    if (values >= 0).all() and values.any():
        low, high = np.quantile(values[values > 0], [0.01, 0.99], method="nearest").tolist()
        if (log and low < high) or high > 100 * low:
            return low, high, True
    low, high = np.quantile(values, [0.01, 0.99], method="nearest").tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    return (low, high, False) if low < high else (low - (abs(low) or 1), high + (abs(low) or 1), False)
