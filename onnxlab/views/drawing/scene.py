"""A graph's whole picture as plain shapes, which `draw` and `svg` only have to paint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx as nx

from onnxlab.views.drawing.boxes import Box, Rect, Spell, Text, badge, is_marked, on_side, text_width
from onnxlab.views.drawing.layout import Curve, Layout, Point, layout
from onnxlab.views.drawing.space import Space
from onnxlab.views.palette import GREY, MUTED, STATUSES, look
from onnxlab.wording import plain, shorten

_MARGIN, _PADDING, _PANEL_GAP, _NARROWEST = 10, 16, 12, 240
_HEADING, _LEGEND = 26, 26
_SHAPE_SIZE, _ARROW = 9, 6.5
_IN_SIGHT = 180  # pixels above or below the middle of a live view


class Wire(NamedTuple):
    """An edge, ready to paint."""

    curve: Curve
    colour: str
    arrowhead: list[Point]

    @property
    def width(self) -> float:
        return 1.1 if self.colour == GREY else 1.5


class Node(NamedTuple):
    """The shapes of one thing that can be clicked."""

    key: str
    side: str
    status: str
    tooltip: str
    parts: list[Rect | Text]


@dataclass
class Scene:
    """Painted in this order: decor (frames, headings, shapes and legend), wires, nodes."""

    width: float = 0
    height: float = 0
    decor: list[Rect | Text] = field(default_factory=list)
    wires: list[Wire] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


def compose(
    graph: nx.DiGraph, title: str, sides: Sequence[str] | None, spell: Spell = plain, focus: str | None = None
) -> Scene:
    """One panel, or A beside B if `sides` names the two models; with a title above and a legend below.

    Whoever looks at the node `focus` also sees what the other side has in its place.
    """
    panels = _panels(graph, ["a", "b"] if sides else [None], spell, level=True)
    if sides and focus and abs(_offset(panels, focus)) > _IN_SIGHT:
        panels = _panels(graph, ["a", "b"], spell, level=False)
        panels[1].shift(_offset(panels, focus))
    title = shorten(spell(title), 100)
    statuses = {item.get("status", "same") for item in (*graph.nodes.values(), *graph.edges.values())}
    legend, legend_width = _legend(statuses)
    spare = max(text_width(title, 13, bold=True), legend_width) - sum(panel.width for panel in panels)
    highest = min(panel.top for panel in panels)
    heading = _HEADING if sides else 0
    height = heading + max(panel.bottom for panel in panels) - highest

    scene = Scene(decor=[Text(_MARGIN, _MARGIN + 9, title, 13, bold=True, align="left")] if title else [])
    left, top = float(_MARGIN), _MARGIN + (_HEADING if title else 0)
    for index, panel in enumerate(panels):
        width = panel.width + max(spare, 0) / len(panels)
        if sides:
            scene.decor += _frame("AB"[index], spell(sides[index]), left, top, width, height)
        panel.paint(scene, left + width / 2 - panel.middle, top + heading - highest)
        left += width + _PANEL_GAP
    scene.decor += [part._replace(x=part.x + _MARGIN, y=top + height + _LEGEND * 0.65) for part in legend]
    scene.width, scene.height = (
        left - _PANEL_GAP + _MARGIN,
        top + height + (_LEGEND if legend else 0) + _MARGIN,
    )
    scene.wires.sort(key=lambda wire: wire.colour != GREY)  # where edges share a lane, the changed one shows
    return scene


def _offset(panels: list["_Panel"], focus: str) -> float:
    """How far A's side of a one-sided `focus` lies below B's; the other side's is its nearest marked node."""
    a, b = (panel.heights.get(focus) for panel in panels)
    if a is not None and b is None:
        return a - panels[1].nearest_marked(a)
    if b is not None and a is None:
        return panels[0].nearest_marked(b) - b
    return 0


def _panels(graph: nx.DiGraph, sides: list[str | None], spell: Spell, level: bool) -> list["_Panel"]:
    graphs = [_one_side(graph, side) if side else graph for side in sides]
    boxes = [
        {key: Box.of(node, side, spell) for key, node in part.nodes.items()}
        for part, side in zip(graphs, sides, strict=True)
    ]
    layouts = layout(graphs, [{key: box.size for key, box in panel.items()} for panel in boxes], level)
    return [_Panel(*parts, spell) for parts in zip(graphs, sides, boxes, layouts, strict=True)]


def _one_side(graph: nx.DiGraph, side: str) -> nx.DiGraph:
    shown = (side, "both")
    part: nx.DiGraph = nx.DiGraph()
    part.add_nodes_from((key, node) for key, node in graph.nodes.items() if node.get("side", "both") in shown)
    part.add_edges_from(
        (source, target, edge)
        for (source, target), edge in graph.edges.items()
        if edge.get("side", "both") in shown and source in part and target in part
    )
    return part


class _Panel:
    """One model's part of a graph, or all of it if `side` is None, laid out and measured with its padding."""

    def __init__(
        self, graph: nx.DiGraph, side: str | None, boxes: dict[str, Box], placed: Layout, spell: Spell
    ) -> None:
        self._graph, self._side, self._placed, self._boxes = graph, side, placed, boxes
        self._space = Space()
        for key, (x, y) in placed.centres.items():
            width, height = boxes[key].size
            self._space.take((x - width / 2, y - height / 2), (x + width / 2, y + height / 2))
        for curve in placed.curves.values():
            self._space.take_curve(curve)
        self._labels = list(self._shape_labels(spell)) if graph else [Text(0, 0, "no nodes", 11, MUTED)]
        left, top, right, bottom = self._space.bounds()
        self.width, self.middle = max(right - left + 2 * _PADDING, _NARROWEST), (left + right) / 2
        self.top, self.bottom = top - _PADDING, bottom + _PADDING
        self._shift = 0.0

    @property
    def heights(self) -> dict[str, float]:
        return {key: y for key, (_, y) in self._placed.centres.items()}

    def nearest_marked(self, height: float) -> float:
        boxes = self._boxes
        marked = [
            y for key, y in self.heights.items() if is_marked(boxes[key].status) and boxes[key].kind == "node"
        ]
        return min(marked, key=lambda y: abs(y - height), default=height)

    def shift(self, down: float) -> None:
        self._shift, self.top, self.bottom = down, self.top + down, self.bottom + down

    def paint(self, scene: Scene, dx: float, dy: float) -> None:
        dy += self._shift
        for key, (x, y) in self._placed.centres.items():
            side = self._side or self._graph.nodes[key].get("side", "both")
            box = self._boxes[key]
            scene.nodes.append(Node(key, side, box.status, box.tooltip, box.parts(x + dx, y + dy)))
        for (source, target), curve in self._placed.curves.items():
            status = self._graph.succ[source][target].get("status", "same")
            scene.wires.append(_wire([(x + dx, y + dy) for x, y in curve], status))
        scene.decor += [label._replace(x=label.x + dx, y=label.y + dy) for label in self._labels]

    def _shape_labels(self, spell: Spell) -> Iterator[Text]:
        """Each tensor's shape once, if there is room. Among unchanged nodes, only where the shape is new."""
        known = set()
        for (source, target), curve in sorted(self._placed.curves.items(), key=lambda item: item[1][0][1]):
            shape = on_side(self._graph.succ[source][target], "shape", self._side)
            node = self._graph.nodes[source]
            described = node.get("kind") == "constant" and node.get("note")
            if not shape or described or (source, shape) in known:
                continue
            quiet = not any(is_marked(self._boxes[key].status) for key in (source, target))
            if quiet and any((producer, shape) in known for producer in self._graph.pred[source]):
                known.add((source, shape))
            elif label := self._shape_label(curve, spell(shape)):
                known.add((source, shape))
                yield label

    def _shape_label(self, curve: Curve, shape: str) -> Text | None:
        """Shortening hides a dimension, so a long shape is whole where there is room."""
        return self._beside(curve, shorten(shape, 48)) or self._beside(curve, shorten(shape, 30))

    def _beside(self, curve: Curve, text: str) -> Text | None:
        width = text_width(text, _SHAPE_SIZE)
        for index, shift in ((0, 11), (-1, -12), (len(curve) // 6 * 3, 0)):  # the start, the end, the middle
            x, y = curve[index][0], curve[index][1] + shift
            if self._space.claim(x + 4, y - 5, x + 12 + width, y + 5):
                return Text(x + 6, y, text, _SHAPE_SIZE, MUTED, align="left")
            if self._space.claim(x - 12 - width, y - 5, x - 4, y + 5):
                return Text(x - 6, y, text, _SHAPE_SIZE, MUTED, align="right")
        return None


def _wire(curve: Curve, status: str) -> Wire:
    """The line stops at the arrowhead's base, which keeps the tip sharp."""
    x, y = curve[-1]
    base = y - _ARROW
    line = [*curve[:-2], (x, min(curve[-2][1] - _ARROW / 2, base)), (x, base + 1)]
    return Wire(line, look(status).colour, [(x, y), (x - _ARROW / 2, base), (x + _ARROW / 2, base)])


def _frame(letter: str, name: str, left: float, top: float, width: float, height: float) -> list[Rect | Text]:
    room = (width - 44) / max(text_width(name, 12), 1)
    return [
        Rect(left + width / 2, top + height / 2, width, height, 8, GREY, 0.06),
        Text(left + 12, top + 17, letter, 13, bold=True, align="left"),
        Text(left + 30, top + 17, shorten(name, int(len(name) * room)), 12, MUTED, align="left"),
    ]


def _legend(statuses: set[str]) -> tuple[list[Rect | Text], float]:
    """The marks in use, in a row that starts at the origin, and the row's width."""
    parts: list[Rect | Text] = []
    x = 0.0
    for status in STATUSES:
        if status in statuses and is_marked(status):
            parts += [*badge(x + 9, 0, status), Text(x + 21, 0, status, 11, MUTED, align="left")]
            x += 36 + text_width(status, 11)
    return parts, x
