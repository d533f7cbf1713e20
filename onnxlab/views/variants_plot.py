"""The plot of several variants: quality against time, and against size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from onnxlab.views.figure import FONT, drawable, new_figure
from onnxlab.views.palette import GREY, INK, MUTED, look
from onnxlab.views.plots import labelled_axes, text_style
from onnxlab.wording import shorten

_MARKERS = {"match": "o", "match with a warning": "^", "mismatch": "X", "inconclusive": "s"}
_PANEL = 3.25, 2.5  # inches
_POINTS_PER_INCH, _LETTER, _LINE = 72, 4.9, 10  # the last two in points


class Point(NamedTuple):
    """One model. A figure that is not known is NaN."""

    name: str
    verdict: str  # empty for the reference
    quality: float
    milliseconds: float
    file_bytes: float


def frontier(costs: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """Which points no other beats in one respect without losing in the other. Higher quality is better."""
    known = np.isfinite(costs) & np.isfinite(quality)
    as_good = (costs[:, None] >= costs) & (quality[:, None] <= quality)
    better = (costs[:, None] > costs) | (quality[:, None] < quality)
    return known & ~(as_good & better & known).any(axis=1)


def variants_plot(points: Sequence[Point], metric: str, wants_high: bool, limit: float | None) -> Figure:
    figure = new_figure(8, 3.6)
    quality = np.array([each.quality for each in points], float)
    quality_label = f"{drawable(metric)} ({'higher' if wants_high else 'lower'} is better)"
    panels = (
        ("Quality against time", "median ms a run", [each.milliseconds for each in points]),
        ("Quality against size", "file size", [each.file_bytes for each in points]),
    )
    for place, (title, label, values) in enumerate(panels):
        costs = np.array(values, float)
        place_in_inches = (0.8 + 3.8 * place, 0.8, *_PANEL)
        axes = labelled_axes(figure, place_in_inches, title, label, "" if place else quality_label)
        best = np.flatnonzero(frontier(costs, quality if wants_high else -quality))
        best = best[costs[best].argsort()]
        axes.step(costs[best], quality[best], where="post", color=GREY, linewidth=1.2, zorder=1)
        axes.scatter(costs[best], quality[best], s=150, facecolors="none", edgecolors=GREY, zorder=1)
        if limit is not None:
            axes.axhline(limit, color=MUTED, linewidth=0.9, linestyle="--", zorder=0)
        for point, cost in zip(points, costs, strict=True):
            axes.plot(cost, point.quality, **_mark(point.verdict), zorder=2)
        axes.margins(y=0.15)
        axes.set_xlim(0, 1.15 * costs[np.isfinite(costs)].max(initial=0) or 1)
        axes.ticklabel_format(axis="y", useOffset=False)
        if place:
            axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.locator_params("x", nbins=5)
        _name(axes, [each.name for each in points], costs, quality)
    verdicts = [verdict for verdict in ("", *_MARKERS) if any(each.verdict == verdict for each in points)]
    handles = [Line2D([], [], **_mark(verdict), label=verdict or "reference") for verdict in verdicts]
    handles.append(Line2D([], [], color=GREY, marker="o", markersize=10, fillstyle="none", label="frontier"))
    handles += [] if limit is None else [Line2D([], [], color=MUTED, linestyle="--", label="required")]
    style = {"frameon": False, "prop": {"family": FONT, "size": 8.5}, "labelcolor": INK}
    figure.legend(handles=handles, loc="lower center", ncols=len(handles), **style)
    return figure


def _mark(verdict: str) -> dict:
    colour = look(verdict).colour if verdict else INK
    return {"marker": _MARKERS.get(verdict, "D"), "color": colour, "linestyle": "", "markersize": 6}


def _name(axes: Axes, names: Sequence[str], x: np.ndarray, y: np.ndarray) -> None:
    """Variants often lie on one spot, so each name takes the nearest free place, with a line to its point."""
    known = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    limits, room = np.array([axes.get_xlim(), axes.get_ylim()]), np.array(_PANEL) * _POINTS_PER_INCH
    spots = (np.column_stack([x, y]) - limits[:, 0]) / (limits[:, 1] - limits[:, 0]) * room
    taken = [(spots[each, 0] - 6, spots[each, 0] + 6, spots[each, 1]) for each in known]
    for each in known[np.argsort(-spots[known, 1], kind="stable")]:
        text = drawable(shorten(names[each], 24))
        (across, up), width = spots[each], _LETTER * len(text)
        shifts = sorted(range(-16, 17), key=abs)
        places = [(left, shift * _LINE) for shift in shifts for left in (9, -9 - width)]
        free = (
            (left, rise)
            for left, rise in places
            if 0 < across + left < room[0] + 15 - width and 4 < up + rise < room[1]
            if not any(
                start < across + left + width and across + left < end and abs(up + rise - level) < _LINE
                for start, end, level in taken
            )
        )
        left, rise = next(free, places[0])
        taken.append((across + left, across + left + width, up + rise))
        line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "shrinkA": 0, "relpos": (left < 0, 0.5)}
        axes.annotate(
            text,
            (x[each], y[each]),
            (9 if left > 0 else -9, rise),
            textcoords="offset points",
            ha="left" if left > 0 else "right",
            va="bottom",  # The frontier and the limit run level through many points.
            arrowprops=line if rise else None,
            **text_style(8, INK),
        )
