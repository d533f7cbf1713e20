"""Two aligned models as one networkx graph, whole or around a change, in the form that the views draw."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from onnxlab.alignment import attributes
from onnxlab.alignment.alignment import Alignment
from onnxlab.alignment.nameless_graph import UP, Tensor, Vertex
from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.diffing import details
from onnxlab.errors import OptionError
from onnxlab.graph.ops import operators

if TYPE_CHECKING:
    import networkx as nx

_MOST_NODES = 100  # of a region, on each side; more cannot be read
_MOST_READERS = 4  # shown as context for one tensor
_ONE_SIDED = ("removed", "added")


def merged(alignment: Alignment) -> "nx.DiGraph":
    """Every node, input, output and weight of both models; a pair is one node."""
    picture = Picture(alignment)
    picture.add(vertices := [vertex for flow in alignment.flows for vertex in flow.vertices])
    picture.add_weights(vertices, every=True)
    return picture.graph


def region(alignment: Alignment, number: int) -> "nx.DiGraph":
    """A region, and the nodes next to it."""
    members = alignment.regions[number]
    graph = _with_context(alignment, members.a[:_MOST_NODES] + members.b[:_MOST_NODES])
    for side, vertices in zip("ab", members[:2], strict=True):
        if (hidden := len(vertices) - _MOST_NODES) > 0:
            more = {"op": f"{hidden:,} more nodes", "name": "", "kind": "collapsed", "status": "context"}
            graph.add_node(f"more of {side}", **more, side=side, region=number)
    return graph


def around(alignment: Alignment, name_a: str) -> "nx.DiGraph":
    """The main-graph node of A that makes a tensor, with its region if it has one, and their neighbours."""
    tensor = alignment.flows[0].tensors.get(name_a)
    if tensor is None or tensor.maker is None:
        raise OptionError(f"{alignment.a.name} computes no tensor {name_a!r}. Take a name from `output_a`.")
    number = alignment.region.get(tensor.maker.node) if tensor.maker.node else None
    return _with_context(alignment, [tensor.maker]) if number is None else region(alignment, number)


def _with_context(alignment: Alignment, core: list[Vertex]) -> "nx.DiGraph":
    picture = Picture(alignment)
    core = _with_partners(core)
    inside = set(core)
    nearby = [tensor.maker for vertex in core for tensor in vertex.operands if tensor.maker]
    for tensor in (tensor for vertex in core for tensor in vertex.results):
        nearby += islice((reader for reader in tensor.readers if reader not in inside), _MOST_READERS)
    picture.add(core + (context := [vertex for vertex in _with_partners(nearby) if vertex not in inside]))
    picture.add_weights(core, every=False)
    for vertex in context:  # a neighbour's own change belongs to another picture
        picture.graph.nodes[picture.key(vertex)].update(status="context", note="")
    return picture.graph


def _with_partners(vertices: list[Vertex]) -> list[Vertex]:
    return list(dict.fromkeys([*vertices, *(vertex.partner for vertex in vertices if vertex.partner)]))


class Picture:
    """Builds a graph in which paired vertices share a node."""

    def __init__(self, alignment: Alignment) -> None:
        import networkx as nx  # slow to import, and a printed diff needs none of it

        self.graph: nx.DiGraph = nx.DiGraph()
        self._alignment = alignment

    def side(self, vertex: Vertex) -> int:
        in_a = self._alignment.flows[0].vertices
        return 0 if vertex.index < len(in_a) and in_a[vertex.index] is vertex else 1

    def key(self, vertex: Vertex) -> str:
        if vertex.partner and self.side(vertex):
            vertex = vertex.partner
        return f"{'ab'[self.side(vertex)]}{vertex.index}"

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

    def describe(self, vertex: Vertex) -> dict[str, Any]:
        side, pair = self.side(vertex), self._alignment.pairs.get(vertex)
        first = pair.a if pair else vertex
        found: dict[str, Any] = {
            "op": first.op or _name(first),
            "name": _name(first),
            "kind": "node" if vertex.node else "input" if vertex.results else "output",
            "side": "both" if pair else "ab"[side],
            "status": pair.status if pair else _ONE_SIDED[side],
        }
        if pair:
            found |= {"op_b": pair.b.op or _name(pair.b), "name_b": _name(pair.b)}
        if not first.node:
            return found
        ends = [each.node.id for each in (first, first.partner) if each and each.node]
        outputs = ends if pair else [None, *ends] if side else [*ends, None]
        found |= {"scope": first.scope.path, "output_a": outputs[0], "output_b": outputs[1]}
        if first.node in self._alignment.region:
            found["region"] = self._alignment.region[first.node]
        if pair and pair.changed and pair.a.op == pair.b.op:
            found["note"] = details.difference(pair, self._alignment.values)
        return found

    def add_weights(self, vertices: Iterable[Vertex], every: bool) -> None:
        """Short of `every` one, equal weights are left out, and so are small ones that only one side has."""
        rows = {tensor: (index, row) for index, row in enumerate(self._alignment.weights) for tensor in row}
        for vertex in vertices:
            for port, tensor in zip(vertex.ports, vertex.operands, strict=True):
                if tensor in rows:
                    index, row = rows[tensor]
                    minor = operators.is_parameter(port) or (vertex.adapter and port != 0) or not tensor.shape
                    if every or not (row.status in EQUAL or (minor and row.status in _ONE_SIDED)):
                        self._add_weight(f"w{index}", row.status, tensor, vertex)

    def _add_weight(self, key: str, status: str, tensor: Tensor, reader: Vertex) -> None:
        assert tensor.weight is not None
        side = "both" if status in EQUAL else "ab"[self.side(reader)]
        key += side  # two changed weights are two boxes, since each has its own type and values
        name, note = tensor.name, attributes.weight_text(tensor.weight)
        self.graph.add_node(key, op=name, name=name, note=note, status=status, kind="constant", side=side)
        self._edge(key, reader, tensor)
        if status == "changed":
            self.graph.edges[key, self.key(reader)]["status"] = status

    def _edge(self, source: str, reader: Vertex, tensor: Tensor | None) -> None:
        side, ends = self.side(reader), (source, self.key(reader))
        model = (self._alignment.a, self._alignment.b)[side]
        shape = attributes.shape_text(model.type_of(tensor.name, tensor.scope)) if tensor else ""
        edge = self.graph.get_edge_data(*ends)
        if edge is None:
            name = tensor.name if tensor else ""
            self.graph.add_edge(*ends, side="ab"[side], status=_ONE_SIDED[side], tensor=name, shape=shape)
        elif edge["side"] == "ba"[side]:
            shapes = (edge["shape"], shape) if side else (shape, edge["shape"])
            edge.update(side="both", status="same", shape=shapes[0], shape_b=shapes[1])


def _sources(vertex: Vertex) -> Iterator[tuple[Vertex, Tensor | None]]:
    yield from ((tensor.maker, tensor) for tensor in vertex.operands if tensor.maker)
    yield from ((end, None) for _, end in vertex.edges[UP] if end.owner is vertex and not end.results)


def _name(vertex: Vertex) -> str:
    return vertex.node.name if vertex.node else (vertex.results or vertex.operands)[0].name
