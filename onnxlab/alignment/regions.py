"""Group the nodes that differ into connected changes, which end where both models hold the same tensors."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxlab.alignment.nameless_graph import DOWN, Flow, Tensor, Vertex
from onnxlab.alignment.nodes.pair_differences import Pair
from onnxlab.alignment.tensors.counterparts import Link

_QUANTIZER = "DynamicQuantizeLinear"
_MOST_OPERATORS = 8  # in the name of a kind
_MOST_CONSUMERS = 4  # a tensor with more, such as a mask, would tie all layers into one region


class Region(NamedTuple):
    """One connected change: the nodes of A, and those of B that do their work."""

    a: list[Vertex]
    b: list[Vertex]
    status: str  # changed, reweighted, added or removed
    kind: str  # such as "Conv, BatchNormalization → Conv"

    @property
    def vertices(self) -> list[Vertex]:
        return self.a + self.b


def find(flow_a: Flow, flow_b: Flow, pairs: dict[Vertex, Pair], links: list[Link]) -> list[Region]:
    """In the order of the graphs."""
    flows = flow_a, flow_b
    differing = {v for flow in flows for v in flow.vertices if v.node and (not v.pair or pairs[v].differs)}
    leaders = _components(_joints(flows, pairs, links, differing))
    sides: dict[Vertex, tuple[list[Vertex], list[Vertex]]] = {}
    for side, flow in enumerate(flows):
        for vertex in flow.vertices:
            if vertex in differing:
                sides.setdefault(leaders.get(vertex, vertex), ([], []))[side].append(vertex)
    ordered = sorted(sides.values(), key=lambda both: _position(both, flows))
    return [_region(a, b, pairs) for a, b in ordered]


def _joints(
    flows: Iterable[Flow], pairs: dict[Vertex, Pair], links: list[Link], differing: set[Vertex]
) -> Iterable[tuple[Vertex, Vertex]]:
    """Every two vertices that belong in one region."""
    linked = {tensor for link in links for tensor in link}
    # An unchanged node is in no region, but one whose results have no counterpart holds a region together.
    inside = differing | {v for v in pairs if v.node and linked.isdisjoint(v.results)}
    for vertex in inside:
        if vertex.partner in inside:
            yield vertex, vertex.partner
        if vertex.owner and not vertex.owner.pair:
            yield vertex, vertex.owner
        for tensor in vertex.operands:
            if tensor.producer in inside and _ties(tensor, vertex, linked):
                yield vertex, tensor.producer
    for x, y in _replacements(pairs, links):
        # A dynamic quantizer belongs with what reads it, not with what made the tensor in the other model.
        if x in differing and y in differing and (x.op == _QUANTIZER) == (y.op == _QUANTIZER):
            yield x, y


def _replacements(pairs: dict[Vertex, Pair], links: list[Link]) -> Iterator[tuple[Vertex, Vertex]]:
    """Vertices of A and B whose results agree, or at least are read in the same place."""
    for link in links:
        if link.a.producer and link.b.producer:
            yield link.a.producer, link.b.producer
    for vertex, pair in pairs.items():
        if vertex is not pair.a:
            continue
        for operands in pair.operands:
            x, y = operands.a.producer, operands.b.producer
            if x and y and not (x.pair or y.pair):
                yield x, y


def _ties(tensor: Tensor, consumer: Vertex, linked: set[Tensor]) -> bool:
    """Whether a tensor keeps its producer and this consumer in one region."""
    if tensor.producer and _is_new_quantizer(tensor.producer):
        # Several layers may share a quantizer. It goes with the first, so that they stay apart.
        return tensor.slot == 0 and consumer is tensor.consumers[0]
    return tensor not in linked and len(tensor.consumers) <= _MOST_CONSUMERS


def _is_new_quantizer(vertex: Vertex) -> bool:
    return vertex.op == _QUANTIZER and not vertex.pair


def _components(joints: Iterable[tuple[Vertex, Vertex]]) -> dict[Vertex, Vertex]:
    """One vertex that stands for each connected set."""
    neighbours: dict[Vertex, list[Vertex]] = {}
    for x, y in joints:
        neighbours.setdefault(x, []).append(y)
        neighbours.setdefault(y, []).append(x)
    leaders: dict[Vertex, Vertex] = {}
    for leader in neighbours:
        pending = [leader]
        while pending:
            if (vertex := pending.pop()) not in leaders:
                leaders[vertex] = leader
                pending += neighbours[vertex]
    return leaders


def _position(both: tuple[list[Vertex], list[Vertex]], flows: tuple[Flow, Flow]) -> tuple[float, str]:
    """How far into the models a region ends; the same when A and B are swapped."""
    ends = [(side[-1], len(flow.vertices)) for side, flow in zip(both, flows, strict=True) if side]
    return min((vertex.index / size, vertex.node.id if vertex.node else "") for vertex, size in ends)


def _region(a: list[Vertex], b: list[Vertex], pairs: dict[Vertex, Pair]) -> Region:
    status = "changed" if a and b else "removed" if a else "added"
    if all(vertex.pair and not pairs[vertex].changed for vertex in a + b):
        status = "reweighted"
    before, after = _operators(a), _operators(b)
    replaced = a and b and (before != after or len(a) != len(b))
    return Region(a, b, status, f"{before} → {after}" if replaced else f"{before or after} {status}")


def _operators(vertices: list[Vertex]) -> str:
    """Each operator once, by distance from the region's end, so that the files' order splits no kind."""
    producers = (tensor.producer for vertex in vertices for tensor in vertex.operands if tensor.producer)
    # A layer that borrows another's quantizer is the same kind of change.
    vertices = sorted({*vertices, *filter(_is_new_quantizer, producers)}, key=lambda vertex: vertex.index)
    heights: dict[Vertex, int] = {}
    for vertex in reversed(vertices):
        heights[vertex] = 1 + max((heights.get(other, 0) for _, other in vertex.edges[DOWN]), default=0)
    counts = Counter(vertex.op for vertex in vertices)
    if len(counts) > _MOST_OPERATORS:
        common = sorted(counts, key=lambda op: (-counts[op], op))[: _MOST_OPERATORS - 2]
        return f"{', '.join(common)} and {len(counts) - len(common)} more"
    vertices.sort(key=lambda vertex: (-heights[vertex], vertex.op))
    return ", ".join(dict.fromkeys(vertex.op for vertex in vertices))
