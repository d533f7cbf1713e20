"""The plot of a profile: where each model spends its time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from onnxlab.views.figure import drawable, new_figure
from onnxlab.views.palette import BLUE, INK, ORANGE
from onnxlab.views.plots import labelled_axes, text_style
from onnxlab.wording import shorten


def timing_plot(times: pd.DataFrame, labels: Sequence[str], title: str) -> Figure:
    """A bar for each row's `ms_a`, and one for its `ms_b` where B was timed."""
    height = 0.34 * max(len(times), 2)
    figure = new_figure(7.5, height + 0.9)
    axes = labelled_axes(figure, (2.9, 0.55, 4.4, height), title, "milliseconds a run", "")
    sides = [
        (name, colour) for name, colour in (("a", BLUE), ("b", ORANGE)) if times[f"ms_{name}"].notna().any()
    ]
    rows, width = np.arange(len(times)), 0.8 / max(len(sides), 1)
    for place, (name, colour) in enumerate(sides):
        offsets = rows - 0.4 + width * (place + 0.5)
        axes.barh(offsets, times[f"ms_{name}"], width, color=colour, label=name.upper())
    axes.set_yticks(rows, [drawable(shorten(label, 44)) for label in labels], **text_style(8, INK))
    axes.grid(False, axis="y")
    axes.invert_yaxis()
    if len(sides) > 1:
        axes.legend(frameon=False, fontsize=8, labelcolor=INK)
    return figure
