"""Hashes of what lies around a vertex. They suggest pairs; nothing is concluded from them."""

import math
from collections.abc import Sequence

from onnxlab.alignment.nameless_graph import DOWN, EXACT, UP, Flow, Vertex

CROWD = 32  # a vertex with more neighbours than this is a hub, which must not be scanned again and again
_LONGEST_GAP = 12  # nodes


class Surroundings:
    """Each hash is computed when it is first asked for: most vertices pair without any."""

    def __init__(self, flows: Sequence[Flow]) -> None:
        self._flows = flows
        self._wholes: dict[int, dict[Vertex, int]] = {}
        self._depths: dict[int, dict[Vertex, int]] = {}
        self._ahead: dict[tuple[int, int, int], dict[Vertex, int]] = {}

    def ahead(self, vertex: Vertex, level: int, way: int, radius: int) -> int:
        """The vertex and all that is within `radius` steps, going only up or only down."""
        if not radius:
            return vertex.keys[level]
        known = self._ahead.setdefault((level, way, radius), {})
        if (found := known.get(vertex)) is None:
            around = 0
            for tag, other in vertex.edges[way]:
                if level == EXACT or vertex.adapter or not other.adapter:
                    around += hash((tag if level < 2 else 0, self.ahead(other, level, way, radius - 1)))
            found = known[vertex] = hash((vertex.keys[level], around))
        return found

    def around(self, vertex: Vertex, level: int, radius: int) -> tuple[int, int]:
        return self.ahead(vertex, level, UP, radius), self.ahead(vertex, level, DOWN, radius)

    def whole(self, vertex: Vertex, level: int) -> int:
        """All that the vertex depends on, all that depends on it, and all that those depend on."""
        if level not in self._wholes:
            self._wholes[level] = {}
            for flow in self._flows:
                hashes = {each: each.keys[level] for each in flow.vertices}
                _sweep(hashes, flow.vertices, UP)
                _sweep(hashes, flow.vertices[::-1], DOWN)
                self._wholes[level] |= hashes
        return self._wholes[level][vertex]

    def depth(self, vertex: Vertex, way: int) -> int:
        """The longest path to a vertex, going one way. Unlike the shortest, it takes no skip connection."""
        if way not in self._depths:
            depths = self._depths[way] = {}
            for flow in self._flows:
                for each in flow.vertices if way == DOWN else reversed(flow.vertices):
                    before = [depths.get(other, 0) for _, other in each.edges[1 - way]]
                    depths[each] = max(before, default=0) + (not each.adapter)
        return self._depths[way][vertex]

    def gap(self, start: Vertex, way: int) -> dict[Vertex, int]:
        """The unpaired vertices behind a few unpaired ones, with their distance, nearest first."""
        seen, ring = dict.fromkeys([start]), [start]
        for _ in range(_LONGEST_GAP):
            nearby = (each.edges[way] for each in ring if len(each.edges[way]) <= CROWD)
            ring = list({v: None for edges in nearby for _, v in edges if not (v.pair or v in seen)})
            seen |= dict.fromkeys(ring)
            if not ring or len(seen) > 2 * CROWD:
                break
        free = {vertex: self.depth(vertex, way) for vertex in seen if not (vertex.pair or vertex.adapter)}
        # A skip connection leads round a paired layer, to what is better reached from that layer.
        border = (v for each in free for _, v in each.edges[way][:CROWD] if v.pair and v.main_weight)
        end = min((self.depth(vertex, way) for vertex in border), default=math.inf)
        found = sorted((vertex for vertex in free if free[vertex] <= end), key=free.__getitem__)
        return {vertex: free[vertex] - self.depth(start, way) for vertex in found}


def _sweep(hashes: dict[Vertex, int], vertices: list[Vertex], way: int) -> None:
    for vertex in vertices:
        if not vertex.cyclic:
            around = 0
            for tag, other in vertex.edges[way]:
                around += hash((tag, hashes[other]))
            hashes[vertex] = hash((hashes[vertex], around))


def held_by(vertex: Vertex, way: int) -> int | None:
    """The pairs next to a vertex one way, when nothing that way is unpaired but adapters."""
    edges = vertex.edges[way]
    if len(edges) > CROWD:
        return None
    total = 0
    for tag, other in edges:
        if vertex.adapter or not other.adapter:
            if not other.pair:
                return None
            total += hash((tag, other.pair))
    return total


def paired_neighbours(vertex: Vertex) -> int:
    nearby = (edges for edges in vertex.edges if len(edges) <= CROWD)
    return sum(hash((tag, other.pair)) for edges in nearby for tag, other in edges if other.pair)
