"""The rows of the tables about nodes: one by one, by region, and by kind of change."""

from collections.abc import Iterator
from typing import Any

from onnxlab.alignment import Alignment
from onnxlab.alignment.nameless_graph import Vertex
from onnxlab.diffing import details
from onnxlab.graph import blocks

NODE_COLUMNS = {
    **dict.fromkeys(("status", "op_a", "op_b", "name_a", "name_b", "output_a", "output_b"), "string"),
    "scope": "string",
    "region": "Int64",
    "detail": "string",
    "block": "string",
}
_SIZES = {"nodes_a": "int64", "nodes_b": "int64"}
REGION_COLUMNS = {"region": "int64", "kind": "string", **_SIZES, "block": "string"}
CHANGE_COLUMNS = {"kind": "string", "count": "int64", **_SIZES, "regions": "object"}


def nodes(alignment: Alignment) -> Iterator[dict[str, Any]]:
    """A's nodes in order, each with its partner, and then the nodes that only B has."""
    flow_a, flow_b = alignment.flows
    yield from (_node(alignment, vertex, vertex.partner) for vertex in flow_a.vertices if vertex.node)
    yield from (
        _node(alignment, None, vertex) for vertex in flow_b.vertices if vertex.node and not vertex.pair
    )


def _node(alignment: Alignment, a: Vertex | None, b: Vertex | None) -> dict[str, Any]:
    x, y = a.node if a else None, b.node if b else None
    node, pair = x or y, alignment.pairs.get(a) if a else None
    assert node
    row = {
        "status": pair.status if pair else "removed" if a else "added",
        "scope": node.scope.path,
        "region": alignment.region.get(node),
        "detail": details.difference(pair, alignment.values) if pair else "",
        "block": alignment.blocks[node],
    }
    if x:
        row |= {"op_a": x.op, "name_a": x.name, "output_a": x.id}
    if y:
        row |= {"op_b": y.op, "name_b": y.name, "output_b": y.id}
    return row


def regions(alignment: Alignment) -> Iterator[dict[str, Any]]:
    for number, region in enumerate(alignment.regions):
        yield {
            "region": number,
            "kind": region.kind,
            "nodes_a": len(region.a),
            "nodes_b": len(region.b),
            "block": blocks.common(alignment.blocks[each.node] for each in region.vertices if each.node),
        }


def changes(alignment: Alignment) -> Iterator[dict[str, Any]]:
    """The commonest kind first."""
    by_kind: dict[str, list[int]] = {}
    for number, region in enumerate(alignment.regions):
        by_kind.setdefault(region.kind, []).append(number)
    for kind in sorted(by_kind, key=lambda kind: -len(by_kind[kind])):
        members = [alignment.regions[number] for number in by_kind[kind]]
        yield {
            "kind": kind,
            "count": len(members),
            "nodes_a": sum(len(region.a) for region in members),
            "nodes_b": sum(len(region.b) for region in members),
            "regions": tuple(by_kind[kind]),
        }
