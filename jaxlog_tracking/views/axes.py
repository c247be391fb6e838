"""`Runs.plot`: curves on the user's own axes, or on a new pyplot figure.

It sets only labels and a legend. Sizes, fonts and ticks stay those of the user's style, and all can be changed after.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlog_tracking.analysis.curves import curves_of_groups, x_title
from jaxlog_tracking.analysis.groups import configs_of
from jaxlog_tracking.errors import JaxLogTypeError, JaxLogValueError, import_extra, listed
from jaxlog_tracking.plain_text import printable, shortened
from jaxlog_tracking.runs.reader import StoredRun
from jaxlog_tracking.views.curves import Look, add_legend, draw_curves
from jaxlog_tracking.views.plot import MAX_PANELS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_on_axes(
    ax: "Axes | Iterable[Axes] | None",
    groups: Mapping[str, Sequence[StoredRun]],
    keys: Sequence[str],
    x: str | None,
    look: Look,
) -> Any:
    """Returns the `Axes` of one key, or an array of those of several."""
    import_extra("matplotlib", "plot")
    if not 0 < len(keys) <= MAX_PANELS:
        raise JaxLogValueError(
            f"A plot takes from 1 to {MAX_PANELS} keys, and these runs have {len(keys)} that match."
        )
    members = list(groups.values())
    look.estimator.check_groups(list(map(configs_of, members)))
    title = x_title([run for runs in members for run in runs], x)
    curves = [curves_of_groups(members, key, x) for key in keys]
    panels, names = _new_axes(len(keys)) if ax is None else _given_axes(ax, keys), list(groups)
    named: set[str] = set()
    for key, panel, own in zip(keys, panels, curves, strict=True):
        earlier = panel.get_legend_handles_labels()[0]
        drawn = draw_curves(panel, own, look, first_style=len(earlier))
        for index, line in drawn.centers.items():
            size = len(members[index])
            line.set_label(shortened(printable(names[index]), 72) + f" ({size} runs)" * (size > 1))
        panel.set_xlabel(printable(title), parse_math=False)
        panel.set_ylabel(printable(key), parse_math=False)
        # A panel that would only repeat the legends before it gets none.
        handles = [*earlier, *drawn.centers.values(), *drawn.notes]
        if earlier or not named.issuperset(str(handle.get_label()) for handle in handles):
            heading = str(look.estimator) if max(map(len, members)) > 1 else None
            add_legend(panel, handles, title=heading, fontsize="small", title_fontsize="small")
        named.update(str(handle.get_label()) for handle in handles)
    return panels[0] if len(keys) == 1 else np.array(panels, object)


def _new_axes(count: int) -> list["Axes"]:
    from matplotlib import pyplot, rcParams

    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows, (width, height) = math.ceil(count / columns), rcParams["figure.figsize"]
    scale = 1 if count == 1 else 0.8
    figure = pyplot.figure(figsize=(scale * columns * width, scale * rows * height), layout="constrained")
    return [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _given_axes(ax: object, keys: Sequence[str]) -> list["Axes"]:
    from matplotlib.axes import Axes

    panels = np.ravel(np.array(ax, object)).tolist()
    if not all(isinstance(panel, Axes) for panel in panels):
        raise JaxLogTypeError(f"ax takes a Matplotlib Axes, or one for each key, and got {ax!r:.80}.")
    if len(panels) != len(keys):
        raise JaxLogValueError(
            f"ax takes one Axes for each of the keys {listed(keys)}, and got {len(panels)}."
        )
    return list(panels)
