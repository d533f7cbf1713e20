"""Two aligned models as one networkx graph, whole or around a change, in the form that the views draw."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from onnxlab.alignment import attributes
from onnxlab.alignment.alignment import Alignment
from onnxlab.alignment.nameless_graph import UP, Tensor, Vertex
from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.diffing import details
from onnxlab.errors import OptionError
from onnxlab.graph.analysis.shapes import named_shape
from onnxlab.graph.ops import operators, types
from onnxlab.views.picture_data import EdgeData, NodeData

if TYPE_CHECKING:
    import networkx as nx

_MOST_NODES = 100  # of a region, on each side; more cannot be read
_MOST_CONSUMERS = 4  # shown as context for one tensor
_ONE_SIDED = {"a": "removed", "b": "added"}
_HAIR = 1e-6  # between the places of nodes that only B has


def merged(alignment: Alignment) -> "nx.DiGraph":
    """Every node, input, output and weight of both models; a pair is one node."""
    picture = Picture(alignment)
    picture.add(vertices := [vertex for flow in alignment.flows for vertex in flow.vertices])
    picture.add_weights(vertices, every=True)
    return picture.graph


def for_map(alignment: Alignment) -> "nx.DiGraph":
    """Every node with its block, and the main graph's inputs and outputs, with producers first."""
    places = _places(alignment)
    vertices = sorted((each for each in places if each.node or each.is_port), key=places.__getitem__)
    picture = Picture(alignment)
    picture.add(vertices)
    for vertex in vertices:
        if vertex.node:
            picture.graph.nodes[picture.key(vertex)].setdefault("block", alignment.blocks[vertex.node])
            picture.graph.nodes[picture.key(vertex)].pop("note", None)
            if vertex.owner and not any(consumer.node for t in vertex.results for consumer in t.consumers):
                ends = picture.key(vertex), picture.key(vertex.owner)  # a body's result is its owner's
                picture.graph.add_edge(*ends, **EdgeData(side="both", status="same", tensor=""))
    return picture.graph


def _places(alignment: Alignment) -> dict[Vertex, float]:
    """A's order. A node that only B has lies just past what it reads, or else at its consumer."""
    flow_a, flow_b = alignment.flows
    places: dict[Vertex, float] = {vertex: vertex.index for vertex in flow_a.vertices}
    for vertex in flow_b.vertices:
        if vertex.partner:
            places[vertex] = vertex.partner.index
        elif before := [places[other] for _, other in vertex.edges[UP] if other in places]:
            places[vertex] = max(before) + _HAIR
    for vertex in reversed(flow_b.vertices):
        if vertex not in places:
            after = (places.get(consumer, 0) for tensor in vertex.results for consumer in tensor.consumers)
            places[vertex] = min(after, default=0) - _HAIR
    return places


def region(alignment: Alignment, number: int, focus: Sequence[Vertex] = ()) -> "nx.DiGraph":
    """A region, and the nodes next to it. Of a very large one, the part that holds the `focus`."""
    return region_picture(alignment, number, focus).graph


def region_picture(alignment: Alignment, number: int, focus: Sequence[Vertex]) -> "Picture":
    members = alignment.regions[number]
    wanted = set(_with_partners(focus))
    picture = with_context(alignment, [*_window(members.a, wanted), *_window(members.b, wanted), *focus])
    for side, vertices in (("a", members.a), ("b", members.b)):
        if (hidden := len(vertices) - _MOST_NODES) > 0:
            label = f"{hidden:,} more nodes"
            more = NodeData(op=label, name="", kind="collapsed", side=side, status="context", region=number)
            picture.graph.add_node(f"more of {side}", **more)
    return picture


def _window(vertices: list[Vertex], wanted: set[Vertex]) -> list[Vertex]:
    middle = next((place for place, vertex in enumerate(vertices) if vertex in wanted), 0)
    start = max(0, min(middle - _MOST_NODES // 2, len(vertices) - _MOST_NODES))
    return vertices[start : start + _MOST_NODES]


def around(alignment: Alignment, name_a: str) -> "nx.DiGraph":
    """The main-graph node of A that makes a tensor, with its region if it has one, and their neighbours."""
    tensor = alignment.flows[0].tensors.get(name_a)
    if tensor is None or tensor.producer is None:
        raise OptionError(f"{alignment.a.name} computes no tensor {name_a!r}. Take a name from `output_a`.")
    number = alignment.region.get(tensor.producer.node) if tensor.producer.node else None
    if number is None:
        return with_context(alignment, [tensor.producer]).graph
    return region(alignment, number, [tensor.producer])


def with_context(alignment: Alignment, core: Sequence[Vertex]) -> "Picture":
    """The vertices with their partners and the weights that matter, and their neighbours in grey."""
    picture = Picture(alignment)
    core = _with_partners(core)
    inside = set(core)
    nearby = [tensor.producer for vertex in core for tensor in vertex.operands if tensor.producer]
    for tensor in (tensor for vertex in core for tensor in vertex.results):
        nearby += islice(
            (consumer for consumer in tensor.consumers if consumer not in inside), _MOST_CONSUMERS
        )
    context = [vertex for vertex in _with_partners(nearby) if vertex not in inside]
    picture.add(core + context)
    picture.add_weights(core, every=False)
    for vertex in context:  # a neighbour's own change belongs to another picture
        picture.graph.nodes[picture.key(vertex)].update(status="context", note="")
    return picture


def _with_partners(vertices: Sequence[Vertex]) -> list[Vertex]:
    return list(dict.fromkeys([*vertices, *(vertex.partner for vertex in vertices if vertex.partner)]))


class Picture:
    """Builds a graph in which paired vertices share a node."""

    def __init__(self, alignment: Alignment) -> None:
        import networkx as nx  # slow to import, and a printed diff needs none of it

        self.graph: nx.DiGraph = nx.DiGraph()
        self._alignment = alignment

    def side(self, vertex: Vertex) -> str:
        in_a = self._alignment.flows[0].vertices
        return "a" if vertex.index < len(in_a) and in_a[vertex.index] is vertex else "b"

    def key(self, vertex: Vertex) -> str:
        if vertex.partner and self.side(vertex) == "b":
            vertex = vertex.partner
        return f"{self.side(vertex)}{vertex.index}"

    def weight_key(self, row: int, side: str) -> str:
        """Two changed weights are two boxes, since each has its own type and values."""
        return f"w{row}{'both' if self._alignment.weights[row].status in EQUAL else side}"

    def add(self, vertices: list[Vertex]) -> None:
        """The vertices, and the edges among them."""
        for vertex in vertices:
            if (key := self.key(vertex)) not in self.graph:
                self.graph.add_node(key, **self.describe(vertex))
        shown = set(vertices)
        for vertex in vertices:
            for source, tensor in _sources(vertex):
                if source in shown:
                    self._edge(self.key(source), vertex, tensor)

    def describe(self, vertex: Vertex) -> NodeData:
        side, pair = self.side(vertex), self._alignment.pairs.get(vertex)
        first = pair.a if pair else vertex
        found = NodeData(
            op=first.op or _name(first),
            name=_name(first),
            kind="node" if vertex.node else "input" if vertex.results else "output",
            side="both" if pair else side,
            status=pair.status if pair else _ONE_SIDED[side],
        )
        if pair:
            found["op_b"], found["name_b"] = pair.b.op or _name(pair.b), _name(pair.b)
        if not first.node:
            return found
        found["scope"] = first.scope.path
        if pair and pair.b.node:
            found["output_a"], found["output_b"] = first.node.id, pair.b.node.id
        else:
            found["output_a"] = first.node.id if side == "a" else None
            found["output_b"] = first.node.id if side == "b" else None
        if first.node in self._alignment.region:
            found["region"] = self._alignment.region[first.node]
        if pair and pair.changed and pair.a.op == pair.b.op:
            found["note"] = details.difference(pair, self._alignment.values)
        return found

    def add_weights(self, vertices: Iterable[Vertex], every: bool) -> None:
        """Short of `every` one, equal weights are left out, and so are small ones that only one side has."""
        for vertex in vertices:
            for port, tensor in zip(vertex.ports, vertex.operands, strict=True):
                if tensor not in self._weight_rows:
                    continue
                row = self._weight_row(tensor, vertex)
                status = self._alignment.weights[row].status
                minor = operators.is_parameter(port) or (vertex.adapter and port != 0) or not tensor.shape
                if every or not (status in EQUAL or (minor and status in _ONE_SIDED.values())):
                    self.add_weight(row, self.side(vertex), vertex)

    def add_weight(self, row: int, side: str, consumer: Vertex | None) -> None:
        """One side's weight in a row of `Diff.weights`, with an edge to its consumer."""
        both = self._alignment.weights[row]
        tensor = both.a if side == "a" else both.b
        assert tensor and tensor.weight is not None
        key, note = self.weight_key(row, side), attributes.weight_text(tensor.weight)
        box = NodeData(op=tensor.name, name=tensor.name, kind="constant", side=side, status=both.status)
        box["note"], box["weight"] = note, row
        if both.a and both.b and both.status in EQUAL:
            box["op"] = box["name"] = both.a.name
            box["op_b"] = box["name_b"] = both.b.name
            box["side"] = "both"
        self.graph.add_node(key, **box)
        if consumer:
            self._edge(key, consumer, tensor)
            if both.status == "changed":
                self.graph.edges[key, self.key(consumer)]["status"] = "changed"

    @cached_property
    def _weight_rows(self) -> dict[Tensor, list[int]]:
        rows: dict[Tensor, list[int]] = {}
        for row, both in enumerate(self._alignment.weights):
            for tensor in filter(None, (both.a, both.b)):
                rows.setdefault(tensor, []).append(row)
        return rows

    def _weight_row(self, tensor: Tensor, consumer: Vertex) -> int:
        """A weight that one model shares and the other repeats has a row for each repeat."""
        rows, pairs = self._weight_rows[tensor], self._alignment.weights
        if len(rows) == 1 or not consumer.partner:
            return rows[0]
        opposite = {operand.root for operand in consumer.partner.operands}
        return next((row for row in rows if pairs[row].a in opposite or pairs[row].b in opposite), rows[0])

    def _edge(self, source: str, consumer: Vertex, tensor: Tensor | None) -> None:
        side, ends = self.side(consumer), (source, self.key(consumer))
        model = self._alignment.a if side == "a" else self._alignment.b
        name = tensor.name if tensor else ""
        shape = types.shape_text(named_shape(model, tensor.name, tensor.scope)) if tensor else ""
        known = self.graph.get_edge_data(*ends)
        if known is None:
            edge = EdgeData(side=side, status=_ONE_SIDED[side], tensor=name, shape=shape)
            self.graph.add_edge(*ends, **edge)
        elif known["side"] == "a" and side == "b":
            known.update(side="both", status="same", tensor_b=name, shape_b=shape)
        elif known["side"] == "b" and side == "a":
            known.update(side="both", status="same", tensor_b=known["tensor"], shape_b=known["shape"])
            known.update(tensor=name, shape=shape)


def _sources(vertex: Vertex) -> Iterator[tuple[Vertex, Tensor | None]]:
    yield from ((tensor.producer, tensor) for tensor in vertex.operands if tensor.producer)
    yield from ((end, None) for _, end in vertex.edges[UP] if end.owner is vertex and not end.results)


def _name(vertex: Vertex) -> str:
    return vertex.node.name if vertex.node else (vertex.results or vertex.operands)[0].name
