"""Pair the vertices of two flows: start at the interface, and grow outward, surest move first.

Each new pair enters the queue of the first move. While it has unpaired neighbours, it is handed on from
queue to queue. A later move runs only when all earlier queues are empty, so a guess is made only where
nothing better is left, and each pair is looked at a bounded number of times.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product, zip_longest
from operator import attrgetter, itemgetter

from onnxlab.alignment.nameless_graph import BUILD, DOWN, EXACT, FAMILY, FORM, UP, Flow, Vertex
from onnxlab.alignment.nodes.grouping import alike
from onnxlab.alignment.nodes.neighbour_hashes import CROWD, Surroundings, held_by, paired_neighbours
from onnxlab.alignment.nodes.similar_weights import resembling

Key = Callable[[Vertex], Hashable]
Side = dict[Vertex, int]  # unpaired neighbours, each with the tag of the edges that lead to it

_FAR, _NEAR = (8, 4, 2), (1, 0)  # radii
_SURE_MOVES = 2  # the first moves, which compare no surroundings
_SHORT, _LONG = (
    6,
    16,
)  # steps on both sides together; a longer jump may land in the wrong one of two equal layers


def pair(a: Flow, b: Flow) -> None:
    """Set `partner` and `pair` on the vertices. Swapping the flows gives the same pairs."""
    _Pairing(*((a, b) if _sorts_first(a, b) else (b, a))).run()


def _sorts_first(a: Flow, b: Flow) -> bool:
    """By content, so that the order of the arguments decides nothing."""
    left, right = ((v.node.proto.SerializeToString() for v in flow.vertices if v.node) for flow in (a, b))
    return next((x < y for x, y in zip_longest(left, right, fillvalue=b"") if x != y), True)


class _Pairing:
    def __init__(self, a: Flow, b: Flow) -> None:
        self._a, self._b, self._look = a, b, Surroundings((a, b))
        self._count, self._anchored = 0, False
        # A step pairs direct neighbours, and a jump crosses a gap of unpaired vertices.
        self._moves: list[Callable[[Vertex, int, Side, Side], None]] = [
            self._follow,
            self._trace_back,
            partial(self._step, [EXACT], _FAR),
            self._anchor,
            partial(self._step, [BUILD], _FAR),
            partial(self._step, [EXACT], _NEAR),
            self._substitute,
            self._jump_to_layer,
            partial(self._jump, _SHORT, [(EXACT, 2), (EXACT, 1), (EXACT, 0), (BUILD, 2), (BUILD, 1)]),
            partial(self._step, [BUILD, FORM, FAMILY], _FAR + _NEAR),
            partial(self._jump, math.inf, list(product((EXACT, BUILD, FORM), (2, 1)))),
            partial(self._jump, math.inf, [(EXACT, 0), (BUILD, 0), (FORM, 0)]),
        ]
        self._queues: list[deque[Vertex]] = [deque() for _ in self._moves]
        self._stage: dict[Vertex, int] = {}  # the queue that each pair is waiting in
        self._tied: dict[Vertex, None] = {}

    def run(self) -> None:
        self._join_by_role(*([v for v in flow.vertices if not v.owner] for flow in (self._a, self._b)))
        self._grow()
        self._anchor()
        self._settle()
        # What is left is cut off from every pair, or far from the nearest.
        for key in (
            partial(self._look.whole, level=EXACT),
            partial(self._look.around, level=EXACT, radius=1),
        ):
            self._break_ties(*self._unpaired(), key)
            self._settle()

    def _unpaired(self) -> tuple[list[Vertex], list[Vertex]]:
        return [v for v in self._a.vertices if not v.pair], [v for v in self._b.vertices if not v.pair]

    def _grow(self) -> None:
        stage = 0
        while stage < len(self._moves):
            if not self._queues[stage]:
                stage += 1
                continue
            vertex, before = self._queues[stage].popleft(), self._count
            if self._stage[vertex] != stage:
                continue
            self._stage[vertex] = -1  # in no queue
            waiting = False
            for way, left, right in _frontier(vertex):
                self._moves[stage](vertex, way, left, right)
                waiting = waiting or not (all(v.pair for v in left) or all(v.pair for v in right))
            if waiting and self._stage[vertex] < 0:
                self._enqueue(vertex, stage + 1)
            if self._count > before:
                stage = 0

    def _enqueue(self, vertex: Vertex, stage: int) -> None:
        self._stage[vertex] = stage
        if stage < len(self._moves):
            self._queues[stage].append(vertex)
        else:
            self._tied[vertex] = None

    def _join(self, a: Vertex, b: Vertex) -> bool:
        if a.pair or b.pair or not _same_body(a, b):
            return False
        self._count += 1
        a.partner, b.partner, a.pair, b.pair = b, a, self._count, self._count
        self._enqueue(a, 0)
        for edges in a.edges:  # with one candidate fewer, a waiting neighbour may be sure of the rest
            for _, other in edges:
                if self._stage.get(other, 0) > _SURE_MOVES and _degree(other) <= CROWD:
                    self._enqueue(other, 0)
        if a.node and a.node.bodies:
            self._join_by_role(*([v for _, v in each.edges[UP] if v.owner is each] for each in (a, b)))
        return True

    def _join_by_role(self, left: list[Vertex], right: list[Vertex]) -> None:
        for xs, ys in alike(left, right, lambda vertex: vertex.role):
            for x, y in zip(xs, ys, strict=False):
                self._join(x, y)

    def _join_unique(self, left: Iterable[Vertex], right: Iterable[Vertex], keys: Iterable[Key]) -> None:
        for key in keys:
            left, right = [v for v in left if not v.pair], [v for v in right if not v.pair]
            if not (left and right):
                return
            for xs, ys in alike(left, right, key):
                if len(xs) == len(ys) == 1:
                    self._join(xs[0], ys[0])

    def _follow(self, _: Vertex, way: int, left: Side, right: Side) -> None:
        """Equal nodes that read the same tensors compute the same."""
        if way == DOWN:
            self._join_unique(left, right, [_computation])

    def _trace_back(self, _: Vertex, way: int, left: Side, right: Side) -> None:
        """Equal nodes that are read by the same nodes, and have no rival."""
        for xs, ys in alike(left, right, _at(EXACT)) if way == UP else ():
            if len(xs) == len(ys) == 1 and _equal(held_by(xs[0], DOWN), held_by(ys[0], DOWN)):
                self._join(xs[0], ys[0])

    def _step(
        self, levels: list[int], radii: Sequence[int], _: Vertex, way: int, left: Side, right: Side
    ) -> None:
        """Neighbours that are alike, and alike in what lies beyond them."""
        tags = left | right
        for level in levels:
            for xs, ys in alike(left, right, _at(level)):
                rivals = len(xs) + len(ys) > 2
                if rivals and way == DOWN and (self._in_series(xs) or self._in_series(ys)):
                    continue
                self._join_unique(xs, ys, self._ladder(level, way, radii if rivals else radii[-1:], tags))

    def _in_series(self, readers: list[Vertex]) -> bool:
        """Equal layers that read one mask are told apart by their order, not by what an edit left of them."""
        return len({self._look.depth(vertex, DOWN) for vertex in readers}) > 1

    def _ladder(self, level: int, way: int, radii: Sequence[int], tags: Side) -> Iterator[Key]:
        for radius in radii:
            ahead = partial(self._look.ahead, level=level, way=way, radius=radius)
            yield from (ahead, _both(ahead, tags.__getitem__), _both(ahead, paired_neighbours))

    def _anchor(self, *_: object) -> None:
        """Once, over both models: vertices whose surroundings occur just once in each."""
        if self._anchored:
            return
        self._anchored, look = True, self._look
        keys: list[Key] = [
            partial(look.whole, level=EXACT),
            lambda vertex: look.around(vertex, EXACT, 2) if vertex.main_weight else None,
            partial(look.whole, level=BUILD),
            _exact_layer,
        ]
        self._join_unique(*self._unpaired(), keys)
        for layers in alike(*self._unpaired(), _layer):
            for x, y in resembling(*layers):
                self._join(x, y)

    def _jump(self, reach: float, views: list[tuple[int, int]], start: Vertex, way: int, *_: Side) -> None:
        """To vertices that are alike at some level and radius."""
        keys = [partial(self._look.ahead, level=level, way=way, radius=radius) for level, radius in views]
        self._cross(start, way, reach, keys)

    def _jump_to_layer(self, start: Vertex, way: int, *_: Side) -> None:
        """Layers that share a weight anchor nothing, but the nearest is surer than an Add like any other."""
        self._cross(start, way, _LONG, [_exact_layer])

    def _cross(self, start: Vertex, way: int, reach: float, keys: Sequence[Key]) -> None:
        """Cross a gap, to the nearest vertices that share a key."""
        assert start.partner
        left, right = self._look.gap(start, way), self._look.gap(start.partner, way)
        found = []
        for rank, key in enumerate(keys):
            for xs, ys in alike(left, right, key):
                i, j = left[x := xs[0]], right[y := ys[0]]
                rivals = any(left[v] == i for v in xs[1:]) or any(right[v] == j for v in ys[1:])
                if i + j <= reach and not rivals and _same_body(x, y):
                    found.append(((i + j, max(i, j), rank), x, y))
        if found and self._join(*min(found, key=itemgetter(0))[1:]):
            self._enqueue(start, 0)

    def _substitute(self, _: Vertex, way: int, left: Side, right: Side) -> None:
        """Different operators between the same pairs."""
        self._join_unique(left, right, [_place])

    def _settle(self) -> None:
        """Choose among neighbours that nothing tells apart, where there are fewest first."""
        self._grow()
        while self._tied:
            tied, self._tied = sorted(self._tied, key=_degree), {}
            for vertex in tied:
                for _, left, right in _frontier(vertex):
                    for key in self._tie_keys():
                        self._break_ties(left, right, key)

    def _tie_keys(self) -> Iterator[Key]:
        for level in (EXACT, BUILD):
            yield _both(partial(self._look.whole, level=level), paired_neighbours)
        for level in (EXACT, BUILD, FORM):
            yield from (_both(_at(level), paired_neighbours), _at(level))

    def _break_ties(self, left: Iterable[Vertex], right: Iterable[Vertex], key: Key) -> None:
        """By name, then in the files' order. Each choice is followed up before the next is made."""
        for group in alike(_still_free(left), _still_free(right), key):
            for hint in (_name, _first_result, _body):
                for xs, ys in alike(*group, hint):
                    for x, y in zip(_still_free(xs), _still_free(ys), strict=False):
                        self._join(x, y)
                        self._grow()


def _still_free(vertices: Iterable[Vertex]) -> Iterator[Vertex]:
    """Lazy, so that it passes over what is paired meanwhile."""
    return (vertex for vertex in sorted(vertices, key=attrgetter("index")) if not vertex.pair)


def _degree(vertex: Vertex) -> int:
    return len(vertex.edges[UP]) + len(vertex.edges[DOWN])


def _at(level: int) -> Key:
    return lambda vertex: vertex.keys[level]


def _both(first: Key, second: Key) -> Key:
    return lambda vertex: (first(vertex), second(vertex))


def _frontier(vertex: Vertex) -> Iterator[tuple[int, Side, Side]]:
    """Each way in which both vertices of a pair have unpaired neighbours."""
    assert vertex.partner
    for way in (DOWN, UP):
        if (left := _free(vertex, way)) and (right := _free(vertex.partner, way)):
            yield way, left, right


def _free(vertex: Vertex, way: int) -> Side:
    found: Side = {}
    for tag, other in vertex.edges[way]:
        if not other.pair and (other.owner is None or other.owner.pair):
            found[other] = found.get(other, 0) + tag
    return found


def _body(vertex: Vertex) -> Hashable:
    """Equal for vertices in corresponding bodies, and None while the body's owner is unpaired."""
    if vertex.owner is None:
        return vertex.scope.path
    return (vertex.owner.pair, vertex.scope.path.rpartition("/")[2]) if vertex.owner.pair else None


def _same_body(a: Vertex, b: Vertex) -> bool:
    """A tensor that nothing defines belongs to no body."""
    return (a.role is not None and not (a.owner or b.owner)) or _equal(_body(a), _body(b))


def _equal(x: Hashable, y: Hashable) -> bool:
    return x is not None and x == y


def _layer(vertex: Vertex) -> Hashable:
    return vertex.keys[FORM] if vertex.main_weight else None


def _exact_layer(vertex: Vertex) -> Hashable:
    return vertex.keys[EXACT] if vertex.main_weight else None


def _computation(vertex: Vertex) -> Hashable:
    operands = held_by(vertex, UP)
    return None if operands is None else (vertex.keys[EXACT], operands, _body(vertex))


def _place(vertex: Vertex) -> Hashable:
    """The pairs before and after a node, when it has no other neighbours but adapters."""
    if vertex.role or any(len(edges) > CROWD for edges in vertex.edges):
        return None
    before, after = (frozenset(v.pair for _, v in edges if v.pair or not v.adapter) for edges in vertex.edges)
    return None if 0 in before | after or (vertex.adapter and not after) else (before, after)


def _name(vertex: Vertex) -> Hashable:
    return (vertex.node and vertex.node.name) or None


def _first_result(vertex: Vertex) -> Hashable:
    return vertex.node and vertex.node.id
