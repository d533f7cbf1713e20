"""A chart of points that can be clicked. It is a scene, so it is painted as SVG or as a figure."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onnxlab.views.cells import number
from onnxlab.views.drawing.boxes import Rect, Text
from onnxlab.views.drawing.scene import Node, Scene
from onnxlab.views.palette import GREY, INK, MUTED, look

_WIDTH, _HEIGHT = 760, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 30, 30, 38
_DOT, _LEGEND_ENTRY = 9, 120
_ROUND = [1, 2, 5, 10]  # the steps between ticks


class Dot(NamedTuple):
    """One point. Its status gives its colour, and `key` is what a click reports."""

    key: str
    x: float
    y: float
    status: str
    tooltip: str


def chart(
    dots: Sequence[Dot],
    title: str,
    x_label: str,
    legend: Mapping[str, str],
    spell_x: Callable[[float], str] = lambda x: f"{x:,.0f}",
    focus: str | None = None,
) -> Scene:
    """`legend` has a word for each status.

    Of points that would cover each other, the highest is kept. What is not finite lies at the top.
    """
    from matplotlib.ticker import MaxNLocator  # It is slow to import, and many reports have no chart.

    heights = [dot.y for dot in dots if math.isfinite(dot.y)]
    levels = MaxNLocator(4, steps=_ROUND).tick_values(min([0, *heights]), max(heights, default=0) or 1)
    low, high = levels[0], levels[-1]
    first, last = min((dot.x for dot in dots), default=0), max((dot.x for dot in dots), default=0)
    width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM

    def across(x: float) -> float:
        return _LEFT + 10 + (width - 20) * ((x - first) / (last - first) if last > first else 0.5)

    def down(y: float) -> float:
        return _TOP + height * (high - y) / (high - low) if math.isfinite(y) else _TOP - 10

    scene = Scene(_WIDTH, _HEIGHT, [Text(_LEFT, 11, title, 12, INK, bold=True, align="left")])
    for y in levels:
        scene.decor.append(Rect(_LEFT + width / 2, down(y), width, 1, 0, GREY, 0.3))
        scene.decor.append(Text(_LEFT - 8, down(y), number(y), 11, MUTED, align="right"))
    ticks = MaxNLocator(7, steps=_ROUND, integer=True).tick_values(first, last) if last > first else [first]
    for x in (x for x in ticks if first <= x <= last):
        scene.decor.append(Text(across(x), _HEIGHT - _BOTTOM + 15, spell_x(x), 11, MUTED))
    scene.decor.append(Text(_LEFT + width / 2, _HEIGHT - 9, x_label, 11, MUTED))

    for place, (status, word) in enumerate(legend.items()):
        x = _WIDTH - _RIGHT - _LEGEND_ENTRY * (len(legend) - place)
        scene.decor += [_mark(x, 11, status), Text(x + _DOT, 11, word, 11, MUTED, align="left")]

    by_height = sorted(dots, key=lambda dot: (dot.key == focus, -down(dot.y)))
    visible = {(across(dot.x) // _DOT, down(dot.y) // _DOT): dot for dot in by_height}
    for dot in visible.values():
        shape = _mark(across(dot.x), down(dot.y), dot.status)
        scene.nodes.append(Node(dot.key, "both", dot.status, dot.tooltip, [shape]))
    return scene


def _mark(x: float, y: float, status: str) -> Rect:
    """Round for a match and else square, so that the colour is not the only sign."""
    return Rect(x, y, _DOT, _DOT, _DOT / 2 if status == "match" else 1, look(status).colour, 0.7, 1)
