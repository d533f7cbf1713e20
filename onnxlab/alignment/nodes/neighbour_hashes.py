"""Hashes of what lies around a vertex. They suggest pairs; nothing is concluded from them.

The hashes of neighbours are added up, so that their order does not count.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from onnxlab.alignment.nameless_graph import BUILD, DOWN, EXACT, UP, Flow, Vertex

CROWD = 32  # a vertex with more neighbours than this is a hub, which must not be scanned again and again
_LONGEST_GAP = 12  # nodes


class _Ahead(dict[Vertex, int]):
    """The hash of each vertex with all that lies within some steps of it, computed when it is looked up."""

    def __init__(self, level: int, way: int, nearer: Callable[[Vertex], int]) -> None:
        self._level, self._way, self._nearer = level, way, nearer

    def __missing__(self, vertex: Vertex) -> int:
        level, around = self._level, 0
        # Below EXACT a node is the same with or without adapters. Below BUILD its inputs may have moved.
        sees_adapters, sees_tags = level == EXACT or vertex.adapter, level <= BUILD
        for tag, other in vertex.edges[self._way]:
            if sees_adapters or not other.adapter:
                around += hash((tag if sees_tags else 0, self._nearer(other)))
        found = self[vertex] = hash((vertex.keys[level], around))
        return found


class NeighbourHashes:
    """Each hash is computed when it is first asked for: most vertices pair without any."""

    def __init__(self, flows: Sequence[Flow]) -> None:
        self._flows = flows
        self._wholes: dict[int, dict[Vertex, int]] = {}
        self._depths: dict[int, dict[Vertex, int]] = {}
        self._ahead: dict[tuple[int, int, int], _Ahead] = {}

    def ahead(self, level: int, way: int, radius: int) -> Callable[[Vertex], int]:
        """What hashes a vertex and all that is within `radius` steps, going only up or only down."""
        if not radius:
            return lambda vertex: vertex.keys[level]
        if (view := (level, way, radius)) not in self._ahead:
            self._ahead[view] = _Ahead(level, way, self.ahead(level, way, radius - 1))
        return self._ahead[view].__getitem__

    def around(self, vertex: Vertex, level: int, radius: int) -> tuple[int, int]:
        return self.ahead(level, UP, radius)(vertex), self.ahead(level, DOWN, radius)(vertex)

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

    def depths(self, way: int) -> dict[Vertex, int]:
        """The longest path to each vertex, going one way. Unlike the shortest, it skips no layer."""
        if way not in self._depths:
            depths = self._depths[way] = {}
            back = UP if way == DOWN else DOWN
            for flow in self._flows:
                for vertex in flow.vertices if way == DOWN else reversed(flow.vertices):
                    before = [depths.get(other, 0) for _, other in vertex.edges[back]]
                    depths[vertex] = max(before, default=0) + (not vertex.adapter)
        return self._depths[way]

    def distances(self, start: Vertex, way: int, behind: Iterable[Vertex]) -> dict[Vertex, int]:
        """Those of the vertices `behind` a pair that a jump may land on, nearest first."""
        depths = self.depths(way)
        free = [vertex for vertex in behind if not vertex.adapter]
        # A skip connection leads round a paired layer, to what is better reached from that layer.
        layers = [v for each in free for _, v in each.edges[way][:CROWD] if v.pair and v.main_weight]
        end = min(map(depths.__getitem__, layers), default=math.inf)
        free.sort(key=depths.__getitem__)
        return {vertex: depths[vertex] - depths[start] for vertex in free if depths[vertex] <= end}


def unpaired_behind(start: Vertex, way: int) -> dict[Vertex, None]:
    """The vertices that a short path of unpaired ones leads to, ring by ring."""
    seen: dict[Vertex, None] = {}
    ring = [start]
    for _ in range(_LONGEST_GAP):
        inner, ring = ring, []
        for vertex in inner:
            edges = vertex.edges[way]
            if len(edges) > CROWD:
                continue
            for _, other in edges:
                if not other.pair and other not in seen:
                    seen[other] = None
                    ring.append(other)
        if not ring or len(seen) >= 2 * CROWD:
            break
    return seen


def _sweep(hashes: dict[Vertex, int], vertices: list[Vertex], way: int) -> None:
    """Fold into each vertex's hash those of its neighbours one way, which must come earlier in the list."""
    for vertex in vertices:
        if not vertex.cyclic:
            around = 0
            for tag, other in vertex.edges[way]:
                around += hash((tag, hashes[other]))
            hashes[vertex] = hash((hashes[vertex], around))


def held_by(vertex: Vertex, way: int) -> int | None:
    """A hash of the pairs next to a vertex one way. None if anything that way is unpaired but adapters."""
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
    """A hash of the pairs next to a vertex, both ways."""
    nearby = (edges for edges in vertex.edges if len(edges) <= CROWD)
    return sum(hash((tag, other.pair)) for edges in nearby for tag, other in edges if other.pair)
