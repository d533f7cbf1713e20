"""A graph as a matplotlib figure."""

from collections import defaultdict
from collections.abc import Sequence

import networkx as nx
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection, PathCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch
from matplotlib.path import Path

from onnxlab.views.drawing.boxes import Rect, Text
from onnxlab.views.drawing.scene import Scene, Wire, compose
from onnxlab.views.figure import DPI, LITERAL, drawable, new_figure
from onnxlab.views.palette import INK

_POINTS = 72 / DPI  # in a pixel
_LONGEST_SIDE = 12_000  # pixels; a larger picture is scaled down, so that it can still be rendered


def draw(
    graph: nx.DiGraph, title: str = "", sides: Sequence[str] | None = None, focus: str | None = None
) -> Figure:
    """The graph from top to bottom, sized to its content. With two models' names, A stands beside B.

    The node whose key is `focus` gets a frame.
    """
    return as_figure(compose(graph, title, sides, drawable, focus), focus)


def as_figure(scene: Scene, focus: str | None = None) -> Figure:
    scale = min(1, _LONGEST_SIDE / max(scene.width, scene.height))
    figure = new_figure(scene.width * scale / DPI, scene.height * scale / DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, scene.width), ylim=(scene.height, 0))
    axes.set_axis_off()
    parts = [*scene.decor, *(part for node in scene.nodes for part in node.parts)]
    frames = (node.parts[0] for node in scene.nodes if node.key == focus)
    parts += [each._replace(colour=INK, opacity=0, outline=2.5) for each in frames if isinstance(each, Rect)]
    _draw_rects(axes, [part for part in parts if isinstance(part, Rect)], scale * _POINTS)
    _draw_wires(axes, scene.wires, scale * _POINTS)
    _draw_texts(axes, [part for part in parts if isinstance(part, Text)], scale * _POINTS)
    return figure


def _draw_rects(axes: Axes, rects: list[Rect], points: float) -> None:
    patches = [
        FancyBboxPatch(
            (rect.x - rect.width / 2, rect.y - rect.height / 2),
            rect.width,
            rect.height,
            boxstyle=f"round,pad=0,rounding_size={rect.radius}",
            facecolor=(rect.colour, rect.opacity),
            edgecolor=rect.colour,
            linewidth=rect.outline * points,
            linestyle=(0, (4, 3)) if rect.dashed else "solid",
        )
        for rect in rects
    ]
    axes.add_collection(PatchCollection(patches, match_original=True), autolim=False)


def _draw_wires(axes: Axes, wires: list[Wire], points: float) -> None:
    paths = [Path(wire.curve, [Path.MOVETO, *[Path.CURVE4] * (len(wire.curve) - 1)]) for wire in wires]
    colours = [wire.colour for wire in wires]
    widths = [wire.width * points for wire in wires]
    lines = PathCollection(paths, facecolors="none", edgecolors=colours, linewidths=widths, snap=False)
    heads = PolyCollection([wire.arrowhead for wire in wires], facecolors=colours, linewidths=0)
    axes.add_collection(lines, autolim=False)
    axes.add_collection(heads, autolim=False)


def _draw_texts(axes: Axes, texts: list[Text], points: float) -> None:
    by_style = defaultdict(list)
    for text in texts:
        by_style[text._replace(x=0, y=0, text="")].append(text)
    for style, alike in by_style.items():
        artists = nx.draw_networkx_labels(
            nx.empty_graph(len(alike)),
            pos={index: (text.x, text.baseline) for index, text in enumerate(alike)},
            labels={index: text.text for index, text in enumerate(alike)},
            font_color=style.colour,
            font_weight="bold" if style.bold else "normal",
            horizontalalignment=style.align,
            verticalalignment="baseline",
            ax=axes,
        )
        for artist in artists.values():
            artist.set(fontsize=max(style.size * points, 1), **LITERAL)
