"""The keys by which vertices are grouped. Vertices with equal keys may pair; a key of None pairs nothing."""

from collections.abc import Callable, Hashable

from onnxlab.alignment.nameless_graph import EXACT, FORM, UP, Vertex
from onnxlab.alignment.nodes.neighbour_hashes import CROWD, held_by

Key = Callable[[Vertex], Hashable]


def at(level: int) -> Key:
    """The vertex itself, seen at one level of likeness."""
    return lambda vertex: vertex.keys[level]


def both(first: Key, second: Key) -> Key:
    return lambda vertex: (first(vertex), second(vertex))


def equal(x: Hashable, y: Hashable) -> bool:
    return x is not None and x == y


def body(vertex: Vertex) -> Hashable:
    """Equal for vertices in corresponding bodies, and None while the body's owner is unpaired."""
    if vertex.owner is None:
        return vertex.scope.path
    return (vertex.owner.pair, vertex.scope.path.rpartition("/")[2]) if vertex.owner.pair else None


def same_body(a: Vertex, b: Vertex) -> bool:
    # A tensor that nothing defines has a vertex in whichever body reads it first, so its role alone counts.
    if a.role is not None and not (a.owner or b.owner):
        return True
    return equal(body(a), body(b))


def layer(vertex: Vertex) -> Hashable:
    """For a node with a large weight: the operator's family and the weight's shape."""
    return vertex.keys[FORM] if vertex.main_weight else None


def exact_layer(vertex: Vertex) -> Hashable:
    """For a node with a large weight: its operator, attributes and weights."""
    return vertex.keys[EXACT] if vertex.main_weight else None


def computation(vertex: Vertex) -> Hashable:
    """The node and the pairs that it reads, once all that it reads is paired."""
    operands = held_by(vertex, UP)
    return None if operands is None else (vertex.keys[EXACT], operands, body(vertex))


def place(vertex: Vertex) -> Hashable:
    """The pairs before and after a node, when it has no other neighbours but adapters."""
    if vertex.role:
        return None
    sides = []
    for edges in vertex.edges:
        if len(edges) > CROWD or any(not (other.pair or other.adapter) for _, other in edges):
            return None
        sides.append(frozenset(other.pair for _, other in edges if other.pair))
    before, after = sides
    return None if vertex.adapter and not after else (before, after)


def name(vertex: Vertex) -> Hashable:
    return (vertex.node and vertex.node.name) or None


def first_result(vertex: Vertex) -> Hashable:
    return vertex.node and vertex.node.id
