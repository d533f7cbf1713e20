"""A graph as SVG, for the interactive view. With no ids and no style sheet, pictures can share a page."""

from collections.abc import Sequence
from html import escape

import networkx as nx

from onnxlab.views.drawing.boxes import Rect, Text
from onnxlab.views.drawing.layout import Point
from onnxlab.views.drawing.scene import Node, Scene, Wire, compose
from onnxlab.views.palette import INK, MUTED, PAPER
from onnxlab.wording import plain

_THEMED = {
    INK: f"var(--jp-ui-font-color0,{INK})",
    MUTED: f"var(--jp-ui-font-color2,{MUTED})",
    PAPER: f"var(--jp-layout-color0,{PAPER})",
}
_ANCHORS = {"left": "start", "center": "middle", "right": "end"}


def svg(graph: nx.DiGraph, sides: Sequence[str] | None = None) -> str:
    """The picture that `draw` makes. Each node is a `<g class="node">` with `data-key` and `data-side`.

    `data-key` is `plain(key)`. With `sides`, a paired node appears twice, as side a and as side b.
    """
    return as_svg(compose(graph, "", sides))


def as_svg(scene: Scene) -> str:
    width, height = round(scene.width), round(scene.height)
    style = f"background:{_THEMED[PAPER]};font-family:var(--jp-ui-font-family,system-ui,sans-serif)"
    return "".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" class="tex2jax_ignore mathjax_ignore" width="{width}"',
            f' height="{height}" viewBox="0 0 {width} {height}" style="{style}">',
            *map(_part, scene.decor),
            *map(_wire, scene.wires),
            *map(_node, scene.nodes),
            "</svg>",
        ]
    )


def _node(node: Node) -> str:
    data = {"key": node.key, "side": node.side, "status": node.status}
    attributes = "".join(f' data-{name}="{escape(plain(value))}"' for name, value in data.items())
    title = f"<title>{escape(node.tooltip)}</title>"
    return f'<g class="node"{attributes}>{title}{"".join(map(_part, node.parts))}</g>'


def _wire(wire: Wire) -> str:
    path = f"M{_points(wire.curve[:1])}C{_points(wire.curve[1:])}"
    return (
        f'<path class="edge" d="{path}" fill="none" stroke="{wire.colour}" stroke-width="{wire.width}"/>'
        f'<polygon points="{_points(wire.arrowhead)}" fill="{wire.colour}"/>'
    )


def _points(points: list[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _part(part: Rect | Text) -> str:
    return _rect(part) if isinstance(part, Rect) else _text(part)


def _rect(rect: Rect) -> str:
    dashes = ' stroke-dasharray="4 3"' if rect.dashed else ""
    return (
        f'<rect x="{rect.x - rect.width / 2:.1f}" y="{rect.y - rect.height / 2:.1f}" width="{rect.width:.1f}"'
        f' height="{rect.height:.1f}" rx="{rect.radius}" fill="{rect.colour}" fill-opacity="{rect.opacity}"'
        f' stroke="{rect.colour}" stroke-width="{rect.outline}"{dashes}/>'
    )


def _text(text: Text) -> str:
    style = f"fill:{_THEMED.get(text.colour, text.colour)};font-size:{text.size}px"
    if text.bold:
        style += ";font-weight:600"
    return (
        f'<text x="{text.x:.1f}" y="{text.baseline:.1f}" text-anchor="{_ANCHORS[text.align]}"'
        f' style="{style}">{escape(text.text)}</text>'
    )
