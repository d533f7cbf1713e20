"""A layered top-down layout: where each box goes and how each edge runs, in pixels, with y downwards."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import dist
from typing import NamedTuple

import networkx as nx

from onnxlab.views.drawing.rows import Rows, Slot, lowest_rank, rank

Point = tuple[float, float]
Sizes = Mapping[str, tuple[float, float]]
Curve = list[Point]  # a cubic Bézier path: its start, then three points for each segment

_ROW_GAP = 28
_TALL, _COLUMN_HEIGHT, _PAGE_WIDTH, _MOST_COLUMNS = 1300, 750, 1100, 8
_GUTTER, _LANE, _TURN, _RADIUS = 24, 6, 18, 9
_BOTTOM, _TOP = 1, -1


class Layout(NamedTuple):
    """Where the boxes and edges of one graph are."""

    centres: dict[str, Point]
    curves: dict[tuple[str, str], Curve]


def layout(graphs: Sequence[nx.DiGraph], sizes: Sequence[Sizes], level: bool = True) -> list[Layout]:
    """Lay out graphs that will stand side by side, given the width and height of their boxes.

    With `level`, nodes of the same key are level with each other where possible. A lone tall graph wraps
    into columns.
    """
    ranks = _shared_ranks(graphs) if level else [rank(graph) for graph in graphs]
    panels = [Rows(*each) for each in zip(graphs, ranks, sizes, strict=True)]
    bands = _bands(panels)
    pages = [_Page(rows, bands if level else _bands([rows]), wrap=len(graphs) == 1) for rows in panels]
    return [
        Layout({node: page.centre(node) for node in graph}, {edge: page.curve(*edge) for edge in graph.edges})
        for graph, page in zip(graphs, pages, strict=True)
    ]


def _shared_ranks(graphs: Sequence[nx.DiGraph]) -> list[dict[str, int]]:
    union = nx.compose_all(graphs) if len(graphs) > 1 else graphs[0]
    shared = rank(union)
    if any(shared[source] >= shared[target] for source, target in union.edges):
        return [rank(graph) for graph in graphs]  # the sides disagree on what comes first
    return [
        {
            key: lowest_rank(graph, shared, key) if node.get("kind") == "constant" else shared[key]
            for key, node in graph.nodes.items()
        }
        for graph in graphs
    ]


class _Band(NamedTuple):
    """The vertical extent of a row."""

    top: float
    bottom: float


def _bands(panels: Sequence[Rows]) -> list[_Band]:
    """The vertical extent of each row. Edges that run far sideways get more room to turn."""
    count = max(len(rows.slots) for rows in panels)
    heights, reaches = [0.0] * count, [0.0] * count
    for rows in panels:
        for index, row in enumerate(rows.slots):
            heights[index] = max([heights[index], *(rows.size(slot)[1] for slot in row)])
            reaches[index] = max(
                [reaches[index], *(abs(rows.x[a] - rows.x[b]) for a, b in rows.links(index))]
            )
    pitches = [
        height + _ROW_GAP + min(reach / 16, 40) for height, reach in zip(heights, reaches, strict=True)
    ]
    tops = accumulate(pitches, initial=0.0)
    return [_Band(top, top + height) for top, height in zip(tops, heights, strict=False)]


class _Column(NamedTuple):
    """A run of rows, moved by (dx, dy). Edges from its `exits` climb to the next column beyond `right`."""

    rows: range
    dx: float
    dy: float
    right: float
    exits: list[Slot]


class _Page:
    """Turns rows into coordinates, in one column or several."""

    def __init__(self, rows: Rows, bands: list[_Band], wrap: bool) -> None:
        self._rows, self._bands = rows, bands
        height = bands[-1].bottom if bands else 0
        most = min(round(height / _COLUMN_HEIGHT), _MOST_COLUMNS) if wrap and height > _TALL else 1
        for count in range(most, 0, -1):
            columns = self._columns(count) if rows.slots else []
            if all(column.right <= _PAGE_WIDTH for column in columns):
                break
        self._column_of_row = [column for column in columns for _ in column.rows]

    def centre(self, slot: Slot) -> Point:
        column, band = self._column(slot), self._bands[self._rows.rank(slot)]
        return self._rows.x[slot] + column.dx, (band.top + band.bottom) / 2 + column.dy

    def curve(self, source: str, target: str) -> Curve:
        if path := self._rows.paths.get((source, target)):
            return _joined([self._leg(upper, lower) for upper, lower in pairwise(path)])
        return self._detour(
            source, target, self._column(target).right + _GUTTER / 2, _ROW_GAP / 3, _ROW_GAP / 2
        )

    def _columns(self, count: int) -> list[_Column]:
        """Cut the rows into `count` columns, each time near the even cut, where the fewest edges pass."""
        rows, total = self._rows, len(self._rows.slots)
        slack = total // count // 7
        cuts = [
            min(range(even - slack, even + slack + 1), key=lambda c: (len(rows.links(c - 1)), abs(c - even)))
            for even in (total * index // count for index in range(1, count))
        ]
        columns, left = [], 0.0
        for first, end in pairwise([0, *cuts, total]):
            slots = [slot for row in rows.slots[first:end] for slot in row]
            dx = left - min(rows.x[slot] - rows.size(slot)[0] / 2 for slot in slots)
            right = dx + max(rows.x[slot] + rows.size(slot)[0] / 2 for slot in slots)
            exits = list(dict.fromkeys(upper for upper, _ in rows.links(end - 1)))[::-1]
            columns.append(_Column(range(first, end), dx, -self._bands[first].top, right, exits))
            left = right + 2 * _GUTTER + _LANE * len(exits)
        return columns

    def _column(self, slot: Slot) -> _Column:
        return self._column_of_row[self._rows.rank(slot)]

    def _port(self, slot: Slot, towards: float, face: int) -> tuple[Point, Point]:
        """Where an edge that leans `towards` some x meets the slot's top or bottom, and its row's."""
        x, y = self.centre(slot)
        width, height = self._rows.size(slot)
        band, room = self._bands[self._rows.rank(slot)], max(width / 2 - 10, 0)
        x += max(-room, min(room, (towards - x) / 5))
        return (x, y + face * height / 2), (x, y + face * (band.bottom - band.top) / 2)

    def _leg(self, upper: Slot, lower: Slot) -> Curve:
        """An edge's way from one row to the next."""
        column = self._column(upper)
        if column is not self._column(lower):
            lane = _LANE * column.exits.index(upper)
            # The inner lane at the foot is the outer at the top.
            crown = _LANE * (len(column.exits) - 1) - lane
            return self._detour(upper, lower, column.right + _GUTTER + lane, _TURN + lane, _TURN + crown)
        start, (x0, y0) = self._port(upper, self.centre(lower)[0], _BOTTOM)
        end, (x1, y1) = self._port(lower, self.centre(upper)[0], _TOP)
        if x0 == x1:
            return _line(start, end)
        middle = (y0 + y1) / 2
        return _joined(
            [_line(start, (x0, y0)), [(x0, y0), (x0, middle), (x1, middle), (x1, y1)], _line((x1, y1), end)]
        )

    def _detour(self, source: Slot, target: Slot, x: float, below: float, above: float) -> Curve:
        """Go round the boxes: under the source's row, along the vertical at `x`, over the target's row."""
        start, (x0, y0) = self._port(source, self.centre(source)[0], _BOTTOM)
        end, (x1, y1) = self._port(target, self.centre(target)[0], _TOP)
        foot, top = y0 + below, y1 - above
        return _rounded([start, (x0, foot), (x, foot), (x, top), (x1, top), end])


def _line(start: Point, end: Point) -> Curve:
    return [start] if start == end else [start, start, end, end]


def _joined(curves: list[Curve]) -> Curve:
    return curves[0][:1] + [point for curve in curves for point in curve[1:]]


def _rounded(corners: list[Point]) -> Curve:
    """A path through `corners`, with each one rounded off."""

    def near(corner: Point, other: Point) -> Point:
        share = _RADIUS / max(dist(corner, other), 2 * _RADIUS)
        return corner[0] + (other[0] - corner[0]) * share, corner[1] + (other[1] - corner[1]) * share

    curve = corners[:1]
    for before, corner, after in zip(corners, corners[1:], corners[2:], strict=False):
        curve += [*_line(curve[-1], near(corner, before))[1:], corner, corner, near(corner, after)]
    return curve + _line(curve[-1], corners[-1])[1:]
