"""One naming of blocks for both models, so that it does no harm when one has lost its names."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from onnxlab.alignment.nameless_graph import DOWN, UP, Vertex
from onnxlab.alignment.regions import Region
from onnxlab.graph import Model, Node, blocks
from onnxlab.graph.analysis import traits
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
    own = _OwnBlocks(named, partner)
    changed = {block for old, _ in regions for node in _nodes(old) for block in blocks.lineage(named[node])}
    for old, new in regions:
        unpaired = _nodes([vertex for vertex in new if not vertex.pair])
        stated = {node: block for node in unpaired if (block := own.of(node)) is not None}
        if not old and not stated and (block := _inserted(new, known, changed)) is not None:
            known.update(dict.fromkeys(_nodes(new), block))
        for node, block in stated.items():
            # A fused node is named after just one of the nodes that it replaces.
            if not known.get(node) or known[node] not in blocks.lineage(block):
                known[node] = block
    return named | blocks.inherit(follower, known)


class _OwnBlocks:
    """The blocks that the follower's nodes state, as the leader names them.

    The pairs show how the two namings relate: one model may be wrapped in a module, or have lost a layer.
    """

    def __init__(self, named: Blocks, partner: Mapping[Node, Node]) -> None:
        self._named, self._partner = named, partner

    def of(self, node: Node) -> str | None:
        """None if the node states no block, or if that has nothing to do with the leader's."""
        if _is_named_after_tensor(node) or not (path := blocks.from_exporter(node)):
            return None
        for holder in reversed(blocks.lineage(path)):
            if holder in self._translations:
                return f"{self._translations[holder]}/{path.removeprefix(holder).lstrip('/')}".strip("/")
        return None

    @cached_property
    def _translations(self) -> dict[str, str]:
        votes: dict[str, Counter[str]] = {}
        pairs = Counter((self._named[x], blocks.from_exporter(y)) for x, y in self._partner.items())
        for (our_path, their_path), count in pairs.items():
            if not their_path:
                continue
            # Going up, two holders correspond for as long as what lies below them has the same name.
            for ours, theirs in zip(*(blocks.lineage(p)[::-1] for p in (our_path, their_path)), strict=False):
                votes.setdefault(theirs, Counter())[ours] += count
                if ours.rpartition("/")[2] != theirs.rpartition("/")[2]:
                    break
        same = {block: block for path in set(self._named.values()) for block in blocks.lineage(path)[1:]}
        return {theirs: each.most_common(1)[0][0] for theirs, each in votes.items()} or same


def _is_named_after_tensor(node: Node) -> bool:
    """Converters name what they insert after the tensor that it converts, which another block has made."""
    if node.op not in traits.ADAPTERS:
        return False
    tensors = (node.input(0), node.id)
    return (
        node.op not in ("Cast", "Identity")
        or "/" not in node.name
        or any(name in node.name for name in tensors)
    )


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
    """The block of nodes that replace nothing and state none, such as a Q/DQ pair between two layers.

    They serve the neighbour that was changed too. So quantizing one layer does not mark the one before it.
    """
    neighbours = (other for way in (UP, DOWN) for vertex in new for _, other in vertex.edges[way])
    options = [known[other.node] for other in neighbours if other.pair and other.node]
    return max(options, key=lambda block: len(changed.intersection(blocks.lineage(block))), default=None)


def _nodes(vertices: list[Vertex]) -> list[Node]:
    return [vertex.node for vertex in vertices if vertex.node]


def _weights(vertex: Vertex) -> list[int]:
    return [tensor.root.value for tensor in vertex.operands if tensor.root.size > 1]
