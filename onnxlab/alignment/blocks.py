"""One naming of blocks for both models, so that it does no harm when one has lost its names."""

from collections.abc import Iterator, Mapping, Sequence

from onnxlab.alignment.nameless_graph import DOWN, UP, Vertex
from onnxlab.alignment.regions import Region
from onnxlab.graph import Model, Node, blocks
from onnxlab.graph.blocks import Blocks


def name(a: Model, b: Model, partner: Mapping[Node, Node], regions: Sequence[Region]) -> Blocks:
    """The block of every node of both models. A names them, unless only B states any."""
    if a is b:
        return blocks.assign(a)
    sides = [(region.a, region.b) for region in regions]
    if not blocks.stated(a) and blocks.stated(b):
        return _name(b, a, {y: x for x, y in partner.items()}, [(ys, xs) for xs, ys in sides])
    return _name(a, b, partner, sides)


def _name(
    leader: Model,
    follower: Model,
    partner: Mapping[Node, Node],
    regions: Sequence[tuple[list[Vertex], list[Vertex]]],
) -> Blocks:
    named = blocks.assign(leader)
    known = {theirs: named[ours] for ours, theirs in partner.items()}
    for old, new in regions:
        known.update(_replacing(old, new, named))
    changed = {block for old, _ in regions for node in _nodes(old) for block in blocks.lineage(named[node])}
    for old, new in regions:
        if not old and (block := _inserted(new, known, changed)) is not None:
            known.update(dict.fromkeys(_nodes(new), block))
    return named | blocks.inherit(follower, known)


def _replacing(old: list[Vertex], new: list[Vertex], named: Blocks) -> Iterator[tuple[Node, str]]:
    """The blocks of the unpaired nodes that replace `old`. Those that are left out inherit theirs."""
    theirs = [named[node] for node in _nodes(old)]
    unpaired = [vertex for vertex in new if not vertex.pair]
    if len(set(map(blocks.layer_of, theirs))) == 1:
        shared = blocks.common(theirs)
        yield from ((node, shared) for node in _nodes(unpaired))
        return
    # The region spans several layers, so each new node goes where its weights were.
    by_weight = {value: named[vertex.node] for vertex in old if vertex.node for value in _weights(vertex)}
    for vertex in unpaired:
        found = [by_weight[value] for value in _weights(vertex) if value in by_weight]
        if vertex.node and found:
            yield vertex.node, blocks.common(found)


def _inserted(new: list[Vertex], known: Blocks, changed: set[str]) -> str | None:
    """The block of nodes that replace nothing, such as a Q/DQ pair between two layers.

    They serve the neighbour that was changed too. So quantising one layer does not mark the one before it.
    """
    neighbours = (other for way in (UP, DOWN) for vertex in new for _, other in vertex.edges[way])
    options = [known[other.node] for other in neighbours if other.pair and other.node]
    return max(options, key=lambda block: len(changed.intersection(blocks.lineage(block))), default=None)


def _nodes(vertices: list[Vertex]) -> list[Node]:
    return [vertex.node for vertex in vertices if vertex.node]


def _weights(vertex: Vertex) -> list[int]:
    return [tensor.root.value for tensor in vertex.operands if tensor.root.size > 1]
