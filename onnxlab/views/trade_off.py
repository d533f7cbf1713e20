"""The plot of a repair: how the target's figure improves with the bytes that are added."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from onnxlab.views.figure import drawable, new_figure
from onnxlab.views.palette import GREEN, GREY, INK, ORANGE
from onnxlab.views.plots import labelled_axes, text_style

_MOST_LABELS = 12


def is_about_bytes(steps: pd.DataFrame) -> bool:
    """Where the pieces cost next to nothing, their count makes the better axis."""
    return bool(steps["bytes"].abs().max() > 1 << 14)


def trade_off_plot(steps: pd.DataFrame, figure_name: str) -> Figure:
    """A numbered point for each step."""
    figure = new_figure(7.5, 3.2)
    by_bytes = is_about_bytes(steps)
    x = steps["bytes" if by_bytes else "restored"].to_numpy(float)
    y = steps["figure"].to_numpy(float)
    label = "bytes added" if by_bytes else "pieces changed"
    axes = labelled_axes(
        figure, (0.8, 0.55, 6.4, 2.3), "What each step costs and gives", label, drawable(figure_name)
    )
    finite = np.isfinite(y)
    # A step with an infinite error is drawn above the others, and says so.
    shown = np.where(finite, y, 1.15 * np.abs(y[finite]).max(initial=0) or 1)
    axes.plot(x, shown, color=GREY, linewidth=1, zorder=1)
    passes = steps["passes"].to_numpy(bool)
    for chosen, colour, marker, name in (
        (~passes, ORANGE, "o", "misses the target"),
        (passes, GREEN, "D", "meets it"),
    ):
        if chosen.any():
            axes.scatter(x[chosen], shown[chosen], s=32, color=colour, marker=marker, label=name, zorder=2)
    for step in {*range(0, len(x), -(-len(x) // _MOST_LABELS)), len(x) - 1}:
        text = str(step) if finite[step] else f"{step}: not finite"
        axes.annotate(text, (x[step], shown[step]), (4, 5), textcoords="offset points", **text_style(8, INK))
    axes.xaxis.set_major_formatter(EngFormatter("B") if by_bytes else "{x:,.0f}")
    axes.locator_params("x", integer=True)
    axes.margins(0.05, 0.15)
    axes.legend(frameon=False, fontsize=8, labelcolor=INK)
    return figure
