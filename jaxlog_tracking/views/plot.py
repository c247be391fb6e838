"""Drawing runs: a panel for each key, a colour for each run or group, and a band over a group's runs."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.curves import Curve, curve_of, x_title
from jaxlog_tracking.analysis.groups import listed_members
from jaxlog_tracking.analysis.keys import select_keys
from jaxlog_tracking.errors import JaxLogValueError, import_extra, listed, warn
from jaxlog_tracking.health.layers import find_layers
from jaxlog_tracking.plain_text import printable, shortened
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.heatmaps import Heatmap, colour_range, heatmap_of
from jaxlog_tracking.views.thinning import drawable, thin

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 200
# So few are marked one by one, and smoothing would only make them lag.
_FEW_POINTS = 20
_MAX_POINTS = 5000
_HEATMAP_COLUMNS = 200

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_DASHES = ("-", "--", ":", "-.")
# In inches. A fixed layout takes a fraction of the time that matplotlib's layout engines do.
_PANEL_WIDTH, _PANEL_HEIGHT = 4.2, 2.9
_LEFT, _RIGHT, _BELOW, _ABOVE = 0.75, 0.2, 0.55, 0.4
_LEGEND_LINE = 0.25
_COLOUR_BAR = 0.6
_TITLE: dict[str, Any] = {"loc": "left", "size": 10, "weight": "bold", "parse_math": False}


def draw(
    runs: Mapping[str, Sequence[StoredRun]],
    patterns: Sequence[str] = (),
    smooth: float = 0,
    log: bool = False,
    *,
    estimator: Estimator = Estimator(),  # noqa: B008
    x: str | None = None,
    layers: bool = False,
) -> "Figure":
    """A figure of the runs. `runs` maps each name in the legend to a group."""
    if not 0 <= smooth < 1:
        raise JaxLogValueError(f"--smooth takes a weight from 0 to below 1, such as 0.9, and got {smooth:g}.")
    every_run = [run for group in runs.values() for run in group]
    keys = select_keys((key for run in every_run for key in run.keys if key != x), patterns)
    title, stacks = x_title(every_run, x), find_layers(keys) if layers else {}
    stacked = {key for stack in stacks.values() for key in stack.values()}
    keys = [key for key in keys if key not in stacked]
    if (count := len(keys) + len(stacks) * len(runs)) > MAX_PANELS:
        hint = "" if layers else ", or try --layers"
        raise JaxLogValueError(
            f"{count} panels are too many to draw. Choose up to {MAX_PANELS} with --keys{hint}."
        )
    panels = {key: [curve_of(group, key, x) for group in runs.values()] for key in keys}
    panels = {key: curves for key, curves in panels.items() if any(curves)}
    heatmaps = {name: _heatmaps(runs, stack, estimator, x) for name, stack in stacks.items()}
    if not (count := len(panels) + sum(map(len, heatmaps.values()))):
        raise JaxLogValueError("There are no values to plot yet.")
    estimator.check_sizes(map(len, runs.values()))

    names = [
        shortened(printable(name), 72) + (f" ({estimator} of {len(group)})" if len(group) > 1 else "")
        for name, group in runs.items()
    ]
    figure, axes = _lay_out(count, names if panels else [])
    ends = [
        float(curve.steps[end]) for curves in panels.values() for curve in curves if curve for end in (0, -1)
    ]
    ends += [float(each.edges[end]) for own in heatmaps.values() for each in own.values() for end in (0, -1)]
    first, last = min(ends), max(ends)
    margin = max(0.03 * (last - first), 0.5 if x is None or first == last else 0, 4 * math.ulp(last))
    unused = iter(axes)
    for (key, curves), panel in zip(panels.items(), unused, strict=False):
        centers = np.concatenate([drawable(curve.band(estimator).center) for curve in curves if curve])
        logarithmic = log and bool((centers > 0).any() and not (centers < 0).any())
        has_marks = [
            _draw_curve(panel, curve, _style(index), estimator, smooth, logarithmic)
            for index, curve in enumerate(curves)
            if curve
        ]
        panel.set_xlim(first - margin, last + margin)
        _dress(panel, key, title, "\N{MULTIPLICATION SIGN} not finite" * any(has_marks), is_whole=x is None)
        if not logarithmic:
            _limit_bands(panel, [curve for curve in curves if curve])
        _dress_values(panel, logarithmic)
        _draw_faults(panel, curves, estimator)
    for name, own in heatmaps.items():
        for (group, heatmap), panel in zip(own.items(), unused, strict=False):
            _draw_heatmap(figure, panel, heatmap, *colour_range(list(own.values()), log))
            panel.set_xlim(first, last)
            _dress(
                panel,
                name,
                title,
                "red: not finite" * bool(np.isinf(heatmap.values).any()),
                is_whole=x is None,
            )
            if len(runs) > 1 or len(runs[group]) > 1:
                label = shortened(printable(group), 44) + (
                    f" ({estimator.center})" if len(runs[group]) > 1 else ""
                )
                panel.set_title(panel.get_title("left"), y=1.07, **_TITLE)
                panel.text(
                    0, 1.025, label, transform=panel.transAxes, size=8, color="#444444", parse_math=False
                )
    return figure


def _heatmaps(
    runs: Mapping[str, Sequence[StoredRun]], stack: Mapping[int, str], estimator: Estimator, x: str | None
) -> dict[str, Heatmap]:
    found = {}
    for name, group in runs.items():
        curves = {layer: curve_of(group, key, x) for layer, key in stack.items()}
        if heatmap := heatmap_of(curves, estimator, _HEATMAP_COLUMNS):
            found[name] = heatmap
        if left_out := {fault.name for curve in curves.values() if curve for fault in curve.left_out_faults}:
            warn(f"The heatmaps of {name} leave out what diverged: {listed(sorted(left_out), show=str)}.")
    return found


def _style(index: int) -> dict[str, Any]:
    lap, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[lap % len(_DASHES)], "linewidth": 1.5}


def _lay_out(count: int, names: list[str]) -> tuple["Figure", list["Axes"]]:
    import_extra("matplotlib", "plot")
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    scale = 1.5 if count == 1 else 1
    panel_width, panel_height = scale * _PANEL_WIDTH, scale * _PANEL_HEIGHT
    width = columns * panel_width
    per_line = max(1, int((width - _LEFT) / (0.7 + 0.08 * max(map(len, names), default=0))))
    height = rows * panel_height + _LEGEND_LINE * math.ceil(len(names) / per_line) + 0.1
    figure = Figure(figsize=(width, height), dpi=min(150, 6000 / width))

    handles = [Line2D([], [], **_style(index)) for index in range(len(names))]
    corner = (_LEFT / width, 1 - 0.1 / height)
    legend = figure.legend(
        handles,
        [" "] * len(names),
        loc="upper left",
        bbox_to_anchor=corner,
        ncols=per_line,
        frameon=False,
        fontsize=10,
        borderaxespad=0,
        borderpad=0,
    )
    # Set afterwards, since matplotlib hides a name that starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)

    size = ((panel_width - _LEFT - _RIGHT) / width, (panel_height - _BELOW - _ABOVE) / height)
    axes = []
    for row, column in (divmod(index, columns) for index in range(count)):
        left, bottom = column * panel_width + _LEFT, (rows - 1 - row) * panel_height + _BELOW
        axes.append(figure.add_axes((left / width, bottom / height, *size)))
    return figure, axes


def _draw_curve(
    panel: "Axes", curve: Curve, style: dict[str, Any], estimator: Estimator, smooth: float, logarithmic: bool
) -> bool:
    """Returns whether it has marked values that are not finite."""
    colour, is_sparse = style["color"], len(curve.steps) <= _FEW_POINTS
    if smooth and not is_sparse:
        kept = thin(raw := drawable(curve.band(estimator).center), _MAX_POINTS)
        panel.plot(curve.steps[kept], raw[kept], color=colour, linewidth=0.8, alpha=0.22)
        curve = curve.smoothed(smooth)
    elif len(curve.steps) > 200:
        style = style | {"linewidth": 1.0, "alpha": 0.85}
    center, low, high = map(drawable, curve.band(estimator))
    if not np.isnan(low).all():
        if logarithmic:  # A band that reaches 0 would have no lower edge.
            least = np.min(curve.values, axis=0, where=curve.counted() & (curve.values > 0), initial=np.inf)
            low = np.where(low <= 0, least, low)
        kept = np.union1d(thin(low, _MAX_POINTS), thin(high, _MAX_POINTS))
        panel.fill_between(curve.steps[kept], low[kept], high[kept], color=colour, alpha=0.18, linewidth=0)

    # A line does not show a point that has no neighbour, nor how few points there are.
    kept = thin(center, _MAX_POINTS)
    drawn = np.pad(center[kept] > 0 if logarithmic else ~np.isnan(center[kept]), 1)
    dotted = drawn[1:-1] & (is_sparse | ~(drawn[:-2] | drawn[2:]))
    panel.plot(
        curve.steps[kept], center[kept], marker="o", markersize=3.5, markevery=dotted.tolist(), **style
    )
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
        panel.set_ylim(max(low, values.min() - room), min(high, values.max() + room))


def _draw_heatmap(
    figure: "Figure", panel: "Axes", heatmap: Heatmap, low: float, high: float, log: bool
) -> None:
    from matplotlib.colors import ListedColormap, LogNorm, Normalize

    rows, is_bad = np.arange(len(heatmap.layers) + 1) - 0.5, np.isinf(heatmap.values)
    values = np.ma.array(np.clip(heatmap.values, low, high), mask=~np.isfinite(heatmap.values))
    # As vectors, the cells would make a PDF file large and slow.
    norm = (LogNorm if log else Normalize)(low, high)
    mesh = panel.pcolormesh(heatmap.edges, rows, values, norm=norm, cmap="viridis", rasterized=True)
    if is_bad.any():
        bad = np.ma.array(np.ones(is_bad.shape), mask=~is_bad)
        panel.pcolormesh(heatmap.edges, rows, bad, cmap=ListedColormap(["#f08a8d"]), rasterized=True)
    ticks = range(0, len(heatmap.layers), math.ceil(len(heatmap.layers) / 12))
    panel.set_yticks(ticks, [str(heatmap.layers[tick]) for tick in ticks])
    panel.set_ylabel("layer", size=8, color="#444444")

    left, bottom, width, height = panel.get_position().bounds
    inch = 1 / figure.get_figwidth()
    width -= (_COLOUR_BAR - 0.25) * inch
    panel.set_position((left - 0.25 * inch, bottom, width, height))
    bar = figure.colorbar(
        mesh, extend="both", cax=figure.add_axes((left + width - 0.18 * inch, bottom, 0.09 * inch, height))
    )
    bar.ax.spines[:].set_visible(False)
    bar.ax.tick_params(which="both", labelsize=7, color="#999999", labelcolor="#444444")
    _dress_ticks(bar.ax, log)


def _draw_faults(panel: "Axes", curves: Sequence[Curve | None], estimator: Estimator) -> None:
    """Draw each run that the centre leaves out, and name those that went bad."""
    from matplotlib.lines import Line2D

    handles = []
    for index, curve in enumerate(curves):
        if curve is None or not curve.faults:
            continue
        style: dict[str, Any] = _style(index) | {"linestyle": ":", "linewidth": 1.0}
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
                is_drawn = diverged and curve.left_out
                label = printable(label) + (f", not in the {estimator.center}" if is_drawn else "")
                label = textwrap.fill(label, 48, max_lines=4)
                look = style if is_drawn else style | {"linestyle": "", "marker": "x", "markersize": 4}
                handles.append(Line2D([], [], label=label, **look))
    if handles:
        legend = panel.legend(handles, [" "] * len(handles), loc="best", fontsize=7, edgecolor="none")
        for text, handle in zip(legend.get_texts(), handles, strict=True):
            text.set(text=handle.get_label(), parse_math=False)


def _dress(panel: "Axes", title: str, x_title: str, note: str, *, is_whole: bool) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    panel.set_title(shortened(printable(title), 42), y=1.02, **_TITLE)
    panel.spines[["top", "right"]].set_visible(False)
    panel.spines[["left", "bottom"]].set_color("#999999")
    panel.tick_params(which="both", labelsize=8, color="#999999", labelcolor="#444444")
    label = shortened(printable(x_title), 42) + (f"  ({note})" if note else "")
    panel.set_xlabel(label, size=8, color="#444444", parse_math=False)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=is_whole, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    first, last = panel.get_xlim()
    if last >= 10_000 and last - first > last / 100:
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def _dress_values(panel: "Axes", logarithmic: bool) -> None:
    panel.grid(color="#e8e8e8", linewidth=0.7)
    panel.set_axisbelow(True)
    if logarithmic:
        panel.set_yscale("log", nonpositive="mask")
    _dress_ticks(panel, logarithmic)


def _dress_ticks(panel: "Axes", logarithmic: bool) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

    panel.yaxis.set_minor_formatter(NullFormatter())
    low, high = panel.get_ylim()
    if not logarithmic or high < 5 * low:
        panel.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    elif high < 300 * low:
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    # matplotlib's own tick marks put a factor or an offset where the title is.
    digits = max(5, 3 + math.ceil(math.log10(max(-low, high) / (high - low))))
    panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value + 0:.{digits}g}"))
