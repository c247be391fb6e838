"""The figure of `jaxlog plot`: a panel for each key or heatmap, in a fixed layout and style."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlog_tracking.analysis.bands import Estimator
from jaxlog_tracking.analysis.curves import curve_of, curves_of_groups, x_title
from jaxlog_tracking.analysis.groups import configs_of
from jaxlog_tracking.analysis.keys import select_keys
from jaxlog_tracking.errors import JaxLogValueError, import_extra, listed, warn
from jaxlog_tracking.plain_text import printable, shortened
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.curves import Look, add_legend, draw_curves, style_of
from jaxlog_tracking.views.heatmaps import Heatmap, colour_range, heatmap_of, layer_stacks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 200
_HEATMAP_COLUMNS = 200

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
    each: bool = False,
) -> "Figure":
    """A figure of the runs. `runs` maps each name in the legend to a group.

    With `layers`, keys that differ only in an index make one heatmap for each group, on a shared scale.
    """
    look = Look(estimator, smooth, log, each)
    every_run = [run for group in runs.values() for run in group]
    keys = select_keys((key for run in every_run for key in run.keys if key != x), patterns)
    title, stacks = x_title(every_run, x), layer_stacks(keys) if layers else {}
    stacked = {key for stack in stacks.values() for key in stack.values()}
    keys = [key for key in keys if key not in stacked]
    if (count := len(keys) + len(stacks) * len(runs)) > MAX_PANELS:
        hint = "" if layers else ", or try --layers"
        raise JaxLogValueError(
            f"{count} panels are too many to draw. Choose up to {MAX_PANELS} with --keys{hint}."
        )
    panels = {key: curves_of_groups(list(runs.values()), key, x) for key in keys}
    panels = {key: curves for key, curves in panels.items() if any(curves)}
    heatmaps = {name: _heatmaps(runs, stack, estimator, x) for name, stack in stacks.items()}
    if not (count := len(panels) + sum(map(len, heatmaps.values()))):
        raise JaxLogValueError("There are no values to plot yet.")
    estimator.check_groups(list(map(configs_of, runs.values())))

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
        drawn = draw_curves(panel, curves, look)
        panel.set_xlim(first - margin, last + margin)
        _dress(
            panel, key, title, "\N{MULTIPLICATION SIGN} not finite" * drawn.has_crosses, is_whole=x is None
        )
        _dress_values(panel, drawn.is_logarithmic)
        if drawn.notes:
            add_legend(panel, drawn.notes, loc="best", fontsize=7, edgecolor="none")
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

    handles = [Line2D([], [], label=name, **style_of(index)) for index, name in enumerate(names)]
    corner = (_LEFT / width, 1 - 0.1 / height)
    add_legend(
        figure,
        handles,
        loc="upper left",
        bbox_to_anchor=corner,
        ncols=per_line,
        frameon=False,
        fontsize=10,
        borderaxespad=0,
        borderpad=0,
    )

    size = ((panel_width - _LEFT - _RIGHT) / width, (panel_height - _BELOW - _ABOVE) / height)
    axes = []
    for row, column in (divmod(index, columns) for index in range(count)):
        left, bottom = column * panel_width + _LEFT, (rows - 1 - row) * panel_height + _BELOW
        axes.append(figure.add_axes((left / width, bottom / height, *size)))
    return figure, axes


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
