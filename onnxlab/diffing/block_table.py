"""A row for each block, with its size in both models and how many of its nodes differ."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from onnxlab.alignment import Alignment
from onnxlab.alignment.nameless_graph import Flow
from onnxlab.graph import blocks
from onnxlab.graph.storage import weights

COLUMNS = {
    "block": "string",
    **dict.fromkeys(("depth", "nodes_a", "nodes_b", "changed", "bytes_a", "bytes_b"), "int64"),
}


@dataclass
class _Sizes:
    """One model's nodes and bytes of weights, by block. A block counts all that lies inside it."""

    nodes: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)


def rows(alignment: Alignment) -> list[dict[str, Any]]:
    """Each block is followed by those inside it, in the order of the graph."""
    a, b = (_sizes(flow, alignment.blocks) for flow in alignment.flows)
    changed = Counter(parent for block in changed_blocks(alignment) for parent in blocks.lineage(block))
    seen = {block: place for place, block in enumerate(dict.fromkeys(["", *a.nodes, *b.nodes]))}
    return [
        {
            "block": block,
            "depth": len(blocks.lineage(block)) - 1,
            "nodes_a": a.nodes[block],
            "nodes_b": b.nodes[block],
            "changed": changed[block],
            "bytes_a": a.bytes[block],
            "bytes_b": b.bytes[block],
        }
        for block in sorted(seen, key=lambda block: [seen[parent] for parent in blocks.lineage(block)])
    ]


def changed_blocks(alignment: Alignment) -> list[str]:
    """The block of each node that differs. A pair of nodes counts once."""
    return [
        alignment.blocks[vertex.node]
        for region in alignment.regions
        for vertex in region.a + [new for new in region.b if not new.pair]
        if vertex.node
    ]


def _sizes(flow: Flow, named: blocks.Blocks) -> _Sizes:
    sizes = _Sizes()
    for block, count in Counter(named[vertex.node] for vertex in flow.vertices if vertex.node).items():
        sizes.nodes.update(dict.fromkeys(blocks.lineage(block), count))
    for tensor in flow.weights:
        assert tensor.weight is not None
        # A weight that two blocks share counts for each of them, and once for their parent.
        users = {named[consumer.node] for consumer in tensor.consumers if consumer.node} or {""}
        holders = {parent for block in users for parent in blocks.lineage(block)}
        sizes.bytes.update(dict.fromkeys(holders, weights.byte_size(tensor.weight) or 0))
    return sizes
