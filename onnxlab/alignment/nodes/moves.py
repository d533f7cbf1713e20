"""The twelve ways in which a pair leads to further pairs.

A step pairs direct neighbours, and a jump crosses a gap of unpaired vertices. A wrong pair misleads all that
grows from it, so the moves are tried from the surest to the boldest, and each says why it stands there.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from operator import attrgetter
from typing import NamedTuple

from onnxlab.alignment.nameless_graph import BUILD, DOWN, EXACT, FAMILY, FORM, UP, Flow, Vertex
from onnxlab.alignment.nodes import keys
from onnxlab.alignment.nodes.grouping import alike
from onnxlab.alignment.nodes.joining import Joiner
from onnxlab.alignment.nodes.keys import Key
from onnxlab.alignment.nodes.neighbour_hashes import (
    NeighbourHashes,
    held_by,
    paired_neighbours,
    unpaired_behind,
)
from onnxlab.alignment.nodes.similar_weights import resembling
from onnxlab.alignment.weight_ids import Values

Neighbours = dict[Vertex, int]  # each with the tag of the edges that lead to it

# How many steps beyond a neighbour must be alike too.
_FAR, _NEAR = (8, 4, 2), (1, 0)
# The steps of a jump, on both sides together. A longer one may land in the wrong one of two equal layers.
_SHORT, _LONG = 6, 16
_SURE_MOVES = 2

_is_paired = attrgetter("pair")


class Frontier(NamedTuple):
    """The unpaired neighbours of a pair, going one way. `start` is the pair's vertex on the left."""

    start: Vertex
    way: int
    left: Neighbours
    right: Neighbours


class _Gap(NamedTuple):
    """The unpaired vertices behind a frontier. Those that a jump may land on come with their distance."""

    explored: list[Vertex]
    left: dict[Vertex, int]
    right: dict[Vertex, int]


class _Landing(NamedTuple):
    """Where a jump may end. The one of the lowest cost is taken."""

    cost: tuple[int, int, int]
    left: Vertex
    right: Vertex


class Moves:
    """Each move looks at one frontier, and joins the vertices there that it is convinced of."""

    def __init__(self, left: Flow, right: Flow, values: Values) -> None:
        self._flows, self._values = (left, right), values
        self._gaps: dict[tuple[Vertex, int], _Gap] = {}
        self._anchored = False
        self.hashes = NeighbourHashes(self._flows)
        self.in_order: list[Callable[[Frontier], None]] = [
            self.follow_equal_inputs,
            self.trace_back_equal_consumers,
            self.step_in_equal_surroundings,
            lambda _: self.anchor_unique_places(),
            self.step_in_reweighted_surroundings,
            self.step_to_equal_node,
            self.substitute_operator,
            self.jump_to_equal_layer,
            self.jump_over_small_edit,
            self.step_to_related_node,
            self.jump_to_similar_surroundings,
            self.jump_to_similar_node,
        ]
        self.joiner = Joiner(len(self.in_order), _SURE_MOVES)

    def unpaired(self) -> tuple[list[Vertex], list[Vertex]]:
        left, right = ([vertex for vertex in flow.vertices if not vertex.pair] for flow in self._flows)
        return left, right

    def follow_equal_inputs(self, frontier: Frontier) -> None:
        """1. Equal nodes that read the same tensors compute the same. This is a fact, and no guess."""
        if frontier.way == DOWN:
            self.joiner.join_unique(frontier.left, frontier.right, [keys.computation])

    def trace_back_equal_consumers(self, frontier: Frontier) -> None:
        """2. Equal nodes that are read by the same nodes. It mirrors the first, and works below an edit."""
        if frontier.way != UP:
            return
        for xs, ys in alike(frontier.left, frontier.right, keys.at(EXACT)):
            if len(xs) == len(ys) == 1 and keys.equal(held_by(xs[0], DOWN), held_by(ys[0], DOWN)):
                self.joiner.join(xs[0], ys[0])

    def step_in_equal_surroundings(self, frontier: Frontier) -> None:
        """3. Equal neighbours with equal nodes far beyond. It is the first guess, and seldom a wrong one."""
        self._step(frontier, [EXACT], _FAR)

    def anchor_unique_places(self) -> None:
        """4. Vertices whose surroundings or weights occur just once in each model.

        This scans both models whole, so it runs once, and only when the cheap moves have run dry. It comes
        before the looser moves, because its pairs rest on the weights and theirs do not.
        """
        if self._anchored:
            return
        self._anchored, hashes = True, self.hashes
        unique: list[Key] = [
            partial(hashes.whole, level=EXACT),
            lambda vertex: hashes.around(vertex, EXACT, 2) if vertex.main_weight else None,
            partial(hashes.whole, level=BUILD),
            keys.exact_layer,
        ]
        self.joiner.join_unique(*self.unpaired(), unique)
        for layers in alike(*self.unpaired(), keys.layer):
            for x, y in resembling(*layers, self._values):
                self.joiner.join(x, y)

    def step_in_reweighted_surroundings(self, frontier: Frontier) -> None:
        """5. As the third, with any weights. Much that is alike says more than one equal node does."""
        self._step(frontier, [BUILD], _FAR)

    def step_to_equal_node(self, frontier: Frontier) -> None:
        """6. Equal neighbours, whatever lies beyond. Next to an edit, there is no more to go by."""
        self._step(frontier, [EXACT], _NEAR)

    def substitute_operator(self, frontier: Frontier) -> None:
        """7. Different nodes between the same pairs. It needs both ends, so it waits for the steps."""
        self.joiner.join_unique(frontier.left, frontier.right, [keys.place])

    def jump_to_equal_layer(self, frontier: Frontier) -> None:
        """8. The nearest layer with equal weights. It is the surest jump, since one Add is like any other."""
        self._jump(frontier, _LONG, [keys.exact_layer])

    def jump_over_small_edit(self, frontier: Frontier) -> None:
        """9. Past a few inserted or removed nodes. An equal node there beats a merely related neighbour."""
        views = [(EXACT, 2), (EXACT, 1), (EXACT, 0), (BUILD, 2), (BUILD, 1)]
        self._jump(frontier, _SHORT, self._seen(frontier.way, views))

    def step_to_related_node(self, frontier: Frontier) -> None:
        """10. Neighbours of one family, such as MatMul and Gemm. Being next to a pair beats a long jump."""
        self._step(frontier, [BUILD, FORM, FAMILY], _FAR + _NEAR)

    def jump_to_similar_surroundings(self, frontier: Frontier) -> None:
        """11. Across a whole gap, such as a fused layer, to where a few nodes in a row are alike."""
        views = list(product((EXACT, BUILD, FORM), (2, 1)))
        self._jump(frontier, math.inf, self._seen(frontier.way, views))

    def jump_to_similar_node(self, frontier: Frontier) -> None:
        """12. Across a whole gap, to one similar node. This has the least evidence, so it comes last."""
        self._jump(frontier, math.inf, [keys.at(level) for level in (EXACT, BUILD, FORM)])

    def _step(self, frontier: Frontier, levels: Sequence[int], radii: Sequence[int]) -> None:
        """Join the neighbours that are alike at one of the levels, and alike in what lies beyond them."""
        for level in levels:
            for xs, ys in alike(frontier.left, frontier.right, keys.at(level)):
                rivals = len(xs) + len(ys) > 2
                if rivals and frontier.way == DOWN and (self._in_series(xs) or self._in_series(ys)):
                    continue
                self.joiner.join_unique(
                    xs, ys, self._ladder(frontier, level, radii if rivals else radii[-1:])
                )

    def _in_series(self, consumers: list[Vertex]) -> bool:
        """Equal layers that read one mask are told apart by their order, not by what an edit left of them."""
        depths = self.hashes.depths(DOWN)
        return len({depths[vertex] for vertex in consumers}) > 1

    def _ladder(self, frontier: Frontier, level: int, radii: Sequence[int]) -> Iterator[Key]:
        """At each radius: what lies ahead, then also which input is read, then also the paired neighbours."""
        tags = frontier.left | frontier.right
        for ahead in self._seen(frontier.way, [(level, radius) for radius in radii]):
            yield from (ahead, keys.both(ahead, tags.__getitem__), keys.both(ahead, paired_neighbours))

    def _seen(self, way: int, views: Sequence[tuple[int, int]]) -> list[Key]:
        """A key for what lies ahead of a vertex, for each level and radius."""
        return [self.hashes.ahead(level, way, radius) for level, radius in views]

    def _jump(self, frontier: Frontier, reach: float, by: Sequence[Key]) -> None:
        """Cross a gap, to the nearest vertices that share a key and have no rival as near."""
        gap = self._gap(frontier)
        left, right = gap.left, gap.right
        if not (left and right):
            return
        landings = []
        for rank, key in enumerate(by):
            for (x, *other_xs), (y, *other_ys) in alike(left, right, key):
                steps = left[x] + right[y]
                rivals = any(left[v] == left[x] for v in other_xs) or any(
                    right[v] == right[y] for v in other_ys
                )
                if steps <= reach and not rivals and keys.same_body(x, y):
                    landings.append(_Landing((steps, max(left[x], right[y]), rank), x, y))
        best = min(landings, key=lambda landing: landing.cost, default=None)
        if best and self.joiner.join(best.left, best.right):
            self.joiner.restart(frontier.start)

    def _gap(self, frontier: Frontier) -> _Gap:
        """Four moves cross the same gap. It is explored again only if a vertex in it has paired since."""
        start, way = frontier.start, frontier.way
        gap = self._gaps.get((start, way))
        if gap is None or any(map(_is_paired, gap.explored)):
            assert start.partner
            xs, ys = unpaired_behind(start, way), unpaired_behind(start.partner, way)
            left, right = {}, {}
            # Every key implies the family, so there is nowhere to land unless the sides share one.
            if not _families(xs).isdisjoint(_families(ys)):
                left, right = (
                    self.hashes.distances(start, way, xs),
                    self.hashes.distances(start.partner, way, ys),
                )
            gap = self._gaps[start, way] = _Gap([*xs, *ys], left, right)
        return gap


def _families(vertices: Iterable[Vertex]) -> set[int]:
    return {vertex.keys[FAMILY] for vertex in vertices if not vertex.adapter}


def frontiers(vertex: Vertex) -> Iterator[Frontier]:
    """Each way in which both vertices of a pair have unpaired neighbours."""
    assert vertex.partner
    for way in (DOWN, UP):
        if (left := _free(vertex, way)) and (right := _free(vertex.partner, way)):
            yield Frontier(vertex, way, left, right)


def _free(vertex: Vertex, way: int) -> Neighbours:
    """The unpaired neighbours. Those in a body are left out until the body's owner is paired."""
    found: Neighbours = {}
    for tag, other in vertex.edges[way]:
        if not other.pair and (other.owner is None or other.owner.pair):
            found[other] = found.get(other, 0) + tag
    return found
