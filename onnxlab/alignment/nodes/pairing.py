"""Pair the vertices of two flows: start at the interface, and grow outward, surest move first.

Each new pair enters the queue of the first move. While it has unpaired neighbours, it is handed on from
queue to queue. A later move runs only when all earlier queues are empty, so a guess is made only where
nothing better is left, and each pair is looked at a bounded number of times. `moves` has the moves.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import zip_longest
from operator import attrgetter

from onnxlab.alignment.nameless_graph import BUILD, EXACT, FORM, Flow, Vertex
from onnxlab.alignment.nodes import keys
from onnxlab.alignment.nodes.grouping import alike
from onnxlab.alignment.nodes.keys import Key
from onnxlab.alignment.nodes.moves import Moves, frontiers
from onnxlab.alignment.nodes.neighbour_hashes import paired_neighbours
from onnxlab.alignment.weight_ids import Values


def pair(a: Flow, b: Flow, values: Values) -> None:
    """Set `partner` and `pair` on the vertices. Swapping the flows gives the same pairs."""
    left, right = (a, b) if _sorts_first(a, b) else (b, a)
    moves = Moves(left, right, values)
    moves.joiner.join_by_role(_outside_bodies(left), _outside_bodies(right))
    _grow(moves)
    moves.anchor_unique_places()
    _settle(moves)
    # What is left is cut off from every pair, or far from the nearest.
    hashes = moves.hashes
    for key in (partial(hashes.whole, level=EXACT), partial(hashes.around, level=EXACT, radius=1)):
        _break_ties(moves, *moves.unpaired(), key)
        _settle(moves)


def _sorts_first(a: Flow, b: Flow) -> bool:
    """By content, so that the order of the arguments decides nothing."""
    left, right = ((v.node.proto.SerializeToString() for v in flow.vertices if v.node) for flow in (a, b))
    return next((x < y for x, y in zip_longest(left, right, fillvalue=b"") if x != y), True)


def _outside_bodies(flow: Flow) -> list[Vertex]:
    return [vertex for vertex in flow.vertices if not vertex.owner]


def _grow(moves: Moves) -> None:
    """Run the moves until no pair waits for one."""
    while waiting := moves.joiner.take():
        stage, vertex = waiting
        unfinished = False
        for frontier in frontiers(vertex):
            before = moves.joiner.count
            moves.in_order[stage](frontier)
            if moves.joiner.count == before or (_any_free(frontier.left) and _any_free(frontier.right)):
                unfinished = True
        if unfinished:
            moves.joiner.hand_on(vertex, stage)


def _any_free(vertices: Iterable[Vertex]) -> bool:
    return not all(map(attrgetter("pair"), vertices))


def _settle(moves: Moves) -> None:
    """Choose among neighbours that nothing tells apart, where there are fewest first."""
    _grow(moves)
    while tied := moves.joiner.take_tied():
        for vertex in tied:
            for frontier in frontiers(vertex):
                for key in _tie_keys(moves):
                    _break_ties(moves, frontier.left, frontier.right, key)


def _tie_keys(moves: Moves) -> Iterator[Key]:
    """From the strictest to the loosest."""
    for level in (EXACT, BUILD):
        yield keys.both(partial(moves.hashes.whole, level=level), paired_neighbours)
    for level in (EXACT, BUILD, FORM):
        yield from (keys.both(keys.at(level), paired_neighbours), keys.at(level))


def _break_ties(moves: Moves, left: Iterable[Vertex], right: Iterable[Vertex], key: Key) -> None:
    """By name, then in the files' order. Each choice is followed up before the next is made."""
    for group in alike(_still_free(left), _still_free(right), key):
        for hint in (keys.name, keys.first_result, keys.body):
            for xs, ys in alike(*group, hint):
                for x, y in zip(_still_free(xs), _still_free(ys), strict=False):
                    moves.joiner.join(x, y)
                    _grow(moves)


def _still_free(vertices: Iterable[Vertex]) -> Iterator[Vertex]:
    """Lazy, so that it passes over what is paired meanwhile."""
    return (vertex for vertex in sorted(vertices, key=attrgetter("index")) if not vertex.pair)
