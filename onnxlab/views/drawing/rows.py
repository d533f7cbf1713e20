"""Put a graph's nodes in rows, so that edges run downwards, rarely cross, and chains are straight."""

from bisect import bisect, insort
from collections import defaultdict, deque
from collections.abc import Mapping
from graphlib import TopologicalSorter
from itertools import pairwise

import networkx as nx

# A place in a row: a node, or the lane (source, rank) in which that source's long edges pass the row.
Slot = str | tuple[str, int]

_SWEEPS = 3
_LANES_PER_NODE = 25
_BOX_GAP, _LANE_GAP = 18, 12


def rank(graph: nx.DiGraph) -> dict[str, int]:
    """Each node's row: below its producers, and otherwise close to its consumers."""
    ranks: dict[str, int] = {}
    loose = set()  # nodes that can sink together with everything that feeds them
    for node in _topological(graph):
        sources = [source for source in graph.pred[node] if source in ranks]
        ranks[node] = max((ranks[source] + 1 for source in sources), default=0)
        if all(source in loose and len(graph.succ[source]) == 1 for source in sources):
            loose.add(node)
    for node in reversed(ranks):
        if node in loose or len(graph.succ[node]) > len(graph.pred[node]):
            ranks[node] = lowest_rank(graph, ranks, node)
    return ranks


def lowest_rank(graph: nx.DiGraph, ranks: Mapping[str, int], node: str) -> int:
    """The row just above the node's first consumer."""
    return min(
        (ranks[other] - 1 for other in graph.succ[node] if ranks[other] > ranks[node]), default=ranks[node]
    )


def _topological(graph: nx.DiGraph) -> list[str]:
    """Producers before consumers. A cycle is entered at the node that the graph lists first."""
    waiting = {node: len(sources) for node, sources in graph.pred.items()}
    ready = deque(node for node, count in waiting.items() if not count)
    unvisited = iter(graph)
    order = []
    while waiting:
        node = ready.popleft() if ready else next(unvisited)
        if waiting.pop(node, None) is None:
            continue
        order.append(node)
        for consumer in graph.succ[node]:
            if consumer in waiting:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    ready.append(consumer)
    return order


class Rows:
    """`slots[rank]` is a row from left to right, `x` has each slot's centre, and `paths` each edge's slots.

    An edge has no path if it runs upwards, or if there are too many long edges to give it lanes.
    """

    def __init__(
        self, graph: nx.DiGraph, ranks: Mapping[str, int], sizes: Mapping[str, tuple[float, float]]
    ) -> None:
        self._ranks, self._sizes = ranks, sizes
        self._above: dict[Slot, list[Slot]] = defaultdict(list)
        self._below: dict[Slot, list[Slot]] = defaultdict(list)
        self.paths = _paths(graph, ranks)
        for upper, lower in dict.fromkeys(link for path in self.paths.values() for link in pairwise(path)):
            self._below[upper].append(lower)
            self._above[lower].append(upper)
        self.slots = self._untangled(self._depth_first(graph))
        self.x = self._placed(self._runs())

    def rank(self, slot: Slot) -> int:
        return self._ranks[slot] if isinstance(slot, str) else slot[1]

    def size(self, slot: Slot) -> tuple[float, float]:
        return self._sizes[slot] if isinstance(slot, str) else (0, 0)

    def links(self, rank: int) -> list[tuple[Slot, Slot]]:
        """The pieces of edges between this row and the next, from left to right."""
        return [(upper, lower) for upper in self.slots[rank] for lower in self._below[upper]]

    def _depth_first(self, graph: nx.DiGraph) -> list[list[Slot]]:
        rows: list[list[Slot]] = [[] for _ in range(max(self._ranks.values(), default=-1) + 1)]
        stack: list[Slot] = [*sorted(graph, key=self.rank)[::-1]]
        seen = set()
        while stack:
            if (slot := stack.pop()) not in seen:
                seen.add(slot)
                rows[self.rank(slot)].append(slot)
                stack += sorted(self._below[slot], key=lambda lower: isinstance(lower, tuple))[::-1]
        return rows

    def _untangled(self, rows: list[list[Slot]]) -> list[list[Slot]]:
        """Sweep up and down, moving slots towards their neighbours, and keep the order that crosses least."""
        best, fewest = list(rows), self._crossings(rows)
        upwards = [(index, index + 1, self._below) for index in reversed(range(len(rows) - 1))]
        downwards = [(index, index - 1, self._above) for index in range(1, len(rows))]
        for sweep in [upwards, downwards] * _SWEEPS:
            if not fewest:
                break
            for moving, fixed, neighbours in sweep:
                if len(rows[moving]) > 1:
                    rows[moving] = _by_barycentre(rows[moving], _places(rows[fixed]), neighbours)
            if (crossings := self._crossings(rows)) < fewest:
                best, fewest = list(rows), crossings
        return best

    def _crossings(self, rows: list[list[Slot]]) -> int:
        count = 0
        for row, next_row in pairwise(rows):
            if len(row) < 2 or len(next_row) < 2:
                continue
            places = _places(next_row)
            ends: list[int] = []
            for slot in row:
                for end in sorted(places[lower] for lower in self._below[slot]):
                    count += len(ends) - bisect(ends, end)
                    insort(ends, end)
        return count

    def _runs(self) -> dict[Slot, Slot]:
        """Stack slots into vertical runs that do not cross, and map each slot to the top of its run."""
        top = {slot: slot for row in self.slots for slot in row}
        for upper_rank, (row, next_row) in enumerate(pairwise(self.slots)):
            places = _places(row) | _places(next_row)
            links = self.links(upper_rank)
            straight = [(-1, -1), (len(row), len(next_row))]
            if len(links) > 1:
                links.sort(key=lambda link: self._bendiness(link, places))
            for upper, lower in links:
                start, end = places[upper], places[lower]
                index = bisect(straight, (start, end))
                left, right = straight[index - 1], straight[index]
                if left[0] < start < right[0] and left[1] < end < right[1]:
                    straight.insert(index, (start, end))
                    top[lower] = top[upper]
        return top

    def _bendiness(
        self, link: tuple[Slot, Slot], places: Mapping[Slot, int]
    ) -> tuple[bool, bool, bool, float]:
        """Lanes stay straight first, then the main path, then the middle branch of a fork or a join."""
        upper, lower = link
        lanes = isinstance(upper, tuple) + isinstance(lower, tuple)
        off_centre = sum(
            abs(places[slot] - (places[siblings[0]] + places[siblings[-1]]) / 2)
            for slot, siblings in ((lower, self._below[upper]), (upper, self._above[lower]))
        )
        return lanes != 2, not self._above[upper], lanes == 1, off_centre

    def _placed(self, top: Mapping[Slot, Slot]) -> dict[Slot, float]:
        """Start between the left and right packings, then let edges pull each run where there is room."""
        lefts: dict[Slot, dict[Slot, float]] = {run: {} for run in top.values()}
        rights: dict[Slot, dict[Slot, float]] = {run: {} for run in lefts}
        for a, b in (pair for row in self.slots for pair in pairwise(row)):
            gap = _BOX_GAP if isinstance(a, str) or isinstance(b, str) else _LANE_GAP
            distance = max((self.size(a)[0] + self.size(b)[0]) / 2 + gap, lefts[top[b]].get(top[a], 0))
            lefts[top[b]][top[a]] = rights[top[a]][top[b]] = distance
        pulls: dict[Slot, list[Slot]] = defaultdict(list)
        for slot, run in top.items():
            pulls[run] += [top[other] for other in self._above[slot] + self._below[slot] if top[other] != run]
        order = list(TopologicalSorter(lefts).static_order())
        from_left, from_right = _packed(order, lefts), _packed(order[::-1], rights)
        x = {run: (from_left[run] - from_right[run]) / 2 for run in order}
        for run in (order + order[::-1]) * 2 * _SWEEPS:
            if pulls[run]:
                wanted = sum(x[other] for other in pulls[run]) / len(pulls[run])
                wanted = max([wanted, *(x[other] + distance for other, distance in lefts[run].items())])
                x[run] = min([wanted, *(x[other] - distance for other, distance in rights[run].items())])
        return {slot: x[run] for slot, run in top.items()}


def _paths(graph: nx.DiGraph, ranks: Mapping[str, int]) -> dict[tuple[str, str], list[Slot]]:
    """Short edges get their lanes first, while a budget lasts that keeps the work linear."""
    budget = _LANES_PER_NODE * len(graph)
    paths: dict[tuple[str, str], list[Slot]] = {}
    for source, target in sorted(graph.edges, key=lambda edge: ranks[edge[1]] - ranks[edge[0]]):
        passed = range(ranks[source] + 1, ranks[target])
        if ranks[source] < ranks[target] and len(passed) <= budget:
            budget -= len(passed)
            paths[source, target] = [source, *((source, row) for row in passed), target]
    return paths


def _places(row: list[Slot]) -> dict[Slot, int]:
    return {slot: place for place, slot in enumerate(row)}


def _by_barycentre(
    row: list[Slot], places: Mapping[Slot, int], neighbours: Mapping[Slot, list[Slot]]
) -> list[Slot]:
    """The row sorted by where its neighbours are. A slot with none keeps its place."""
    linked = [slot for slot in row if neighbours[slot]]
    linked.sort(key=lambda slot: sum(places[other] for other in neighbours[slot]) / len(neighbours[slot]))
    moved = iter(linked)
    return [next(moved) if neighbours[slot] else slot for slot in row]


def _packed(order: list[Slot], before: Mapping[Slot, Mapping[Slot, float]]) -> dict[Slot, float]:
    x: dict[Slot, float] = {}
    for run in order:
        x[run] = max((x[other] + distance for other, distance in before[run].items()), default=0)
    return x
