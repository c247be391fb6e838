"""One key's curves on Matplotlib axes: a colour for each run or group, a band, and marks for what went wrong."""

import math
import numbers
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.curves import Curve
from jaxlog_tracking.analysis.groups import listed_members
from jaxlog_tracking.analysis.wording import option
from jaxlog_tracking.errors import JaxLogValueError
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.views.thinning import drawable, thin

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_DASHES = ("-", "--", ":", "-.")
# So few are marked one by one, and smoothing would only make them lag.
_FEW_POINTS = 20
_MAX_POINTS = 5000
_BRANCH: dict[str, Any] = {"linestyle": "", "marker": "D", "markersize": 5.5, "markerfacecolor": "white"}


@dataclass(frozen=True)
class Look:
    """The options of `Runs.plot` and `jaxlog plot` that say how a curve is drawn."""

    estimator: Estimator
    smooth: float = 0
    log: bool = False
    each: bool = False

    def __post_init__(self) -> None:
        smooth: object = self.smooth
        if not (isinstance(smooth, numbers.Real) and 0 <= float(smooth) < 1):
            raise JaxLogValueError(
                f"{option('smooth')} takes a weight from 0 to below 1, such as 0.9, and got {smooth!r}."
            )


class Drawn(NamedTuple):
    """What `draw_curves` drew.

    Attributes:
        centers: The line of each curve, by its index.
        notes: Entries for a legend, which name the runs that diverged or are unfinished, and explain branch points.
        has_crosses: Whether crosses above the axes mark values that are not finite.
    """

    centers: dict[int, "Line2D"]
    notes: list["Line2D"]
    has_crosses: bool
    is_logarithmic: bool


def style_of(index: int) -> dict[str, Any]:
    lap, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[lap % len(_DASHES)], "linewidth": 1.5}


def draw_curves(panel: "Axes", curves: Sequence[Curve | None], look: Look, first_style: int = 0) -> Drawn:
    from matplotlib.lines import Line2D

    present = {index: curve for index, curve in enumerate(curves) if curve}
    plain = Estimator(look.estimator.center)  # A centre does not depend on the band, which may be slow.
    levels = np.concatenate(
        [drawable(curve.band(plain).center) for curve in present.values()] or [np.empty(0)]
    )
    logarithmic = look.log and bool((levels > 0).any() and not (levels < 0).any())
    centers, notes, has_crosses = {}, [], False
    for index, curve in present.items():
        style = style_of(first_style + index)
        centers[index] = _draw_curve(panel, curve, style, look, logarithmic)
        has_crosses |= _draw_crosses(panel, curve, style["color"])
    if logarithmic:
        panel.set_yscale("log", nonpositive="mask")
    elif present and not first_style:
        _limit_bands(panel, list(present.values()))
    for index, curve in present.items():
        notes += _draw_faults(panel, curve, style_of(first_style + index), look.estimator)
    if any(curve.branches for curve in present.values()):
        notes.append(Line2D([], [], color="#333333", label="forked here", **_BRANCH))
    return Drawn(centers, notes, has_crosses, logarithmic)


def add_legend(owner: "Axes | Figure", handles: Sequence["Artist"], **options: Any) -> None:
    """A legend in which users' text stays text."""
    legend = owner.legend(handles, [" "] * len(handles), **options)
    # Set afterwards, since matplotlib hides a name that starts with an underscore.
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False)


def _draw_curve(
    panel: "Axes", curve: Curve, style: dict[str, Any], look: Look, logarithmic: bool
) -> "Line2D":
    colour, is_sparse, own = style["color"], len(curve.steps) <= _FEW_POINTS, slice(curve.own_from, None)
    steps, has_members = curve.steps[own], look.each and len(curve.values) > 1

    def draw_faintly(values: np.ndarray, width: float, alpha: float) -> None:
        kept = thin(values := drawable(values[own]), _MAX_POINTS)
        panel.plot(steps[kept], values[kept], color=colour, linewidth=width, alpha=alpha, zorder=1.5)

    if look.smooth and not is_sparse:
        if not has_members:
            draw_faintly(curve.band(Estimator(look.estimator.center)).center, 0.8, 0.22)
        curve = curve.smoothed(look.smooth)
    elif len(curve.steps) > 200 and not has_members:
        style = style | {"linewidth": 1.0, "alpha": 0.85}
    counted = curve.counted()
    for values, counts in zip(curve.values, counted, strict=True) if has_members else ():
        if counts.any():
            draw_faintly(np.where(counts, values, np.nan), 0.6, 0.3)
    center, low, high = (drawable(part[own]) for part in curve.band(look.estimator))
    if not np.isnan(low).all():
        if logarithmic:  # A band that reaches 0 would have no lower edge.
            least = np.min(curve.values, axis=0, where=counted & (curve.values > 0), initial=np.inf)
            low = np.where(low <= 0, least[own], low)
        kept = np.union1d(thin(low, _MAX_POINTS), thin(high, _MAX_POINTS))
        panel.fill_between(steps[kept], low[kept], high[kept], color=colour, alpha=0.18, linewidth=0)

    # A line does not show a point that has no neighbour, nor how few points there are.
    kept = thin(center, _MAX_POINTS)
    drawn = np.pad(center[kept] > 0 if logarithmic else ~np.isnan(center[kept]), 1)
    dotted = drawn[1:-1] & (is_sparse | ~(drawn[:-2] | drawn[2:]))
    (line,) = panel.plot(
        steps[kept],
        center[kept],
        marker="o" if dotted.any() else "",
        markersize=3.5,
        markevery=dotted.tolist(),
        **style,
    )
    if curve.branches:
        panel.plot(
            curve.branches, np.interp(curve.branches, steps, center), color=colour, zorder=3, **_BRANCH
        )
    return line


def _draw_crosses(panel: "Axes", curve: Curve, colour: str) -> bool:
    """Mark the steps at which a value is not finite, and return whether there are any."""
    if len(bad := curve.steps[(curve.covered & np.isnan(drawable(curve.values))).any(axis=0)]):
        # Above the panel, where they cannot be taken for values.
        bad = bad[:: math.ceil(len(bad) / _FEW_POINTS)]
        above = panel.get_xaxis_transform()
        panel.plot(bad, np.full(len(bad), 1.02), "x", color=colour, ms=4, transform=above, clip_on=False)
    return bool(len(bad))


def _limit_bands(panel: "Axes", curves: Sequence[Curve]) -> None:
    """An interval from two runs can be ten times as wide as all values, and would flatten every curve."""
    values = np.concatenate([drawable(curve.values[curve.counted()]) for curve in curves])
    if (values := values[~np.isnan(values)]).size and (room := np.ptp(values) / 2):
        low, high = panel.get_ylim()
        if (
            low < values.min() - room or high > values.max() + room
        ):  # Otherwise the axis goes on scaling itself.
            panel.set_ylim(max(low, values.min() - room), min(high, values.max() + room))


def _draw_faults(panel: "Axes", curve: Curve, style: dict[str, Any], estimator: Estimator) -> list["Line2D"]:
    """Draw each run that the centre leaves out, and mark where unfinished ones stop. Returns entries for a legend."""
    from matplotlib.lines import Line2D

    style, notes = style | {"linestyle": ":", "linewidth": 1.0}, []

    def note(label: str, marker: str | None = None) -> None:
        look = style | {"linestyle": "", "marker": marker, "markersize": 4} if marker else style
        notes.append(Line2D([], [], label=textwrap.fill(printable(label), 48, max_lines=4), **look))

    for row in curve.left_out:
        values = np.where(curve.covered[row], drawable(curve.values[row]), np.nan)
        # Unlike `plot`, this leaves the axis to the other runs.
        panel.add_artist(Line2D(curve.steps, values, **style))
    for diverged in (True, False):
        if faults := [fault for fault in curve.faults if fault.diverged == diverged]:
            label = str(faults[0])
            if len(faults) > 1:
                names = listed_members([fault.name for fault in faults])
                label = f"{names} {'diverged' if diverged else 'were not always finite'}"
            if diverged and curve.left_out:
                note(f"{label}, not in the {estimator.center.replace('iqm', 'IQM')}")
            else:
                note(label, "x")
    for row in (row for row in curve.unfinished.values() if row is not None):
        end = np.flatnonzero(curve.covered[row])[-1:]
        panel.plot(
            curve.steps[end], drawable(curve.values[row, end]), ">", color=style["color"], markersize=4
        )
    if short := list(curve.unfinished):
        note(f"{short[0] + ' is' if len(short) == 1 else listed_members(short) + ' are'} unfinished", ">")
    return notes
