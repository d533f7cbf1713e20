"""The whole diff in a few dozen boxes: one for each region, and one for each unchanged stretch."""

from bisect import bisect_left
from collections import Counter
from typing import TYPE_CHECKING

from onnxlab.alignment.alignment import Alignment
from onnxlab.alignment.nameless_graph import UP, Vertex
from onnxlab.diffing.pictures import Picture
from onnxlab.wording import count

if TYPE_CHECKING:
    import networkx as nx

_MOST_REGIONS = 12  # past this, neighbouring regions share a box
_MOST_PORTS = 5


def overview(alignment: Alignment) -> "nx.DiGraph":
    picture, depths = Picture(alignment), _depths(alignment)
    regions = alignment.regions
    ends = [max(depths[vertex] for vertex in region.vertices) for region in regions]
    order = sorted(range(len(regions)), key=ends.__getitem__)
    boxes = min(len(order), _MOST_REGIONS)
    groups = [order[len(order) * n // boxes : len(order) * (n + 1) // boxes] for n in range(boxes)]
    # Depths alternate between unchanged stretches and groups. A stretch within a group is part of it.
    bounds = [ends[number] for group in groups for number in (group[0], group[-1])]
    box_of = {v: f"changes {n}" for n, group in enumerate(groups) for r in group for v in regions[r].vertices}
    for vertex, depth in depths.items():
        if vertex.node and vertex not in box_of:
            place, inside = divmod(bisect_left(bounds, depth), 2)
            box_of[vertex] = f"changes {place}" if inside else f"stretch {place}"
    box_of |= _ports(alignment, picture)

    members: dict[str, dict[str, Vertex]] = {}
    for vertex, box in box_of.items():
        members.setdefault(box, {}).setdefault(picture.key(vertex), vertex)
    graph = picture.graph
    for number, group in enumerate(groups):
        unchanged = sum(
            vertex.node not in alignment.region for vertex in members[f"changes {number}"].values()
        )
        graph.add_node(f"changes {number}", **_changes(alignment, group, unchanged))
    for box, inner in members.items():
        if box not in graph:
            graph.add_node(box, **_stretch(picture, list(inner.values())))
    _connect(graph, box_of, {box: max(depths[v] for v in inner.values()) for box, inner in members.items()})
    return graph


def _depths(alignment: Alignment) -> dict[Vertex, float]:
    """Steps from the inputs in A. A node that only B has lies just past what it reads."""
    flow_a, flow_b = alignment.flows
    depths: dict[Vertex, float] = {}
    for vertex in flow_a.vertices:
        depths[vertex] = 1 + max((depths.get(other, 0) for _, other in vertex.edges[UP]), default=0)
    for vertex in flow_b.vertices:
        before = max((depths.get(other, 0) for _, other in vertex.edges[UP]), default=1)
        depths[vertex] = depths[vertex.partner] if vertex.partner else before + 1e-6
    return depths


def _ports(alignment: Alignment, picture: Picture) -> dict[Vertex, str]:
    vertices = (vertex for flow in alignment.flows for vertex in flow.vertices)
    ports = [vertex for vertex in vertices if vertex.is_port]
    counts = Counter(kind for kind, _ in {(vertex.role.kind, picture.key(vertex)) for vertex in ports})
    return {v: picture.key(v) if counts[v.role.kind] <= _MOST_PORTS else f"{v.role.kind}s" for v in ports}


def _changes(alignment: Alignment, numbers: list[int], unchanged: int) -> dict[str, object]:
    """A box is named after its commonest kind of region."""
    regions = {number: alignment.regions[number] for number in numbers}
    kind, times = Counter(region.kind for region in regions.values()).most_common(1)[0]
    first = next(number for number in numbers if regions[number].kind == kind)
    statuses = {region.status for region in regions.values()}
    rest = {"other region": len(numbers) - times, "unchanged node": unchanged}
    also = ", ".join(count(total, what) for what, total in rest.items() if total)
    return {
        "op": kind + f" ×{times:,}" * (times > 1),
        "note": f"and {also}" if also else f"region {first}" * (times == 1),
        "status": statuses.pop() if len(statuses) == 1 else "changed",
        "region": first,
    } | {"name": "", "kind": "node", "side": "both"}


def _stretch(picture: Picture, vertices: list[Vertex]) -> dict[str, object]:
    if len(vertices) == 1:
        found: dict[str, object] = {**picture.describe(vertices[0])}
        return found | {"status": "same"} if found["status"] == "renamed" else found
    what = "unchanged nodes" if vertices[0].node else f"{vertices[0].role.kind}s"
    common = Counter(vertex.op for vertex in vertices).most_common()
    note = ", ".join(op for op, _ in common[:3]) + ", …" * (len(common) > 3)
    label = f"{len(vertices):,} {what}"
    return {"op": label, "name": "", "kind": "collapsed", "side": "both", "status": "same", "note": note}


def _connect(graph: "nx.DiGraph", box_of: dict[Vertex, str], depths: dict[str, float]) -> None:
    """Only edges that lead downward, and that no longer path implies."""
    import networkx as nx

    rank = {box: (_tier(graph.nodes[box]["kind"], box), depth, box) for box, depth in depths.items()}
    found: nx.DiGraph = nx.DiGraph()
    for vertex, box in box_of.items():
        sources = (box_of.get(other, box) for _, other in vertex.edges[UP])
        found.add_edges_from((source, box) for source in sources if rank[source] < rank[box])
    graph.add_edges_from(sorted(nx.transitive_reduction(found).edges), side="both", status="same", tensor="")


def _tier(kind: str, box: str) -> int:
    return 0 if kind == "input" or box == "inputs" else 2 if kind == "output" or box == "outputs" else 1
