"""Places in two aligned models: which one a row or a box stands for, and the picture that shows it.

Names cannot do this job. They repeat between scopes and sides, and a shared weight has many consumers.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from onnxlab.alignment.alignment import Alignment, align
from onnxlab.alignment.nameless_graph import Tensor, Vertex
from onnxlab.diffing import details, pictures
from onnxlab.graph import Model
from onnxlab.graph.storage import weights
from onnxlab.views import naming

if TYPE_CHECKING:
    import networkx as nx

    from onnxlab.views.block_map import BlockMap


@dataclass(frozen=True)
class Place:
    """A node, a weight, an input or an output, on one side."""

    side: str
    scope: str
    name: str  # a node's first output, or a tensor's own name
    box: str  # its key in pictures
    on_map: str | None  # the key under which the map has it: for a weight, its consumer's
    node: int | None = None  # its row in `Diff.nodes`
    weight: int | None = None  # its row in `Diff.weights`


@dataclass(frozen=True)
class Surroundings:
    """A picture of A beside B."""

    graph: "nx.DiGraph"
    caption: str
    region: int | None


class Places:
    """Finds places and draws them."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._keys = alignment, pictures.Picture(alignment)
        self.labels = naming.labels([alignment.a, alignment.b])

    @classmethod
    def between(cls, a: Model, b: Model) -> "Places":
        """It shares its alignment with the `Diff` of the same two models."""
        return cls(align(a, b))

    @cached_property
    def map(self) -> "BlockMap":
        from onnxlab.views.block_map import BlockMap

        return BlockMap(pictures.for_map(self._alignment), "model")

    @property
    def node_count(self) -> int:
        return len(self._nodes)

    def of_node(self, row: int) -> Place:
        return self._place(self._nodes[row])

    def of_weight(self, row: int, side: str | None = None) -> Place:
        both = self._alignment.weights[row]
        side = side or ("a" if both.a else "b")
        tensor = both.a if side == "a" else both.b
        assert tensor
        consumer = self._consumers(row).get(side)
        on_map = self._keys.key(consumer) if consumer and consumer.node else None
        return Place(
            side, tensor.scope.path, tensor.name, self._keys.weight_key(row, side), on_map, weight=row
        )

    def of_tensor(self, scope: str, name_a: str | None, name_b: str | None) -> Place | None:
        """The node that makes a layer's tensor. For an operator that only B has, such as a fusion, B's."""
        a = self._producers.get(("a", scope, name_a))
        b = self._producers.get(("b", scope, name_b)) or self._producer_in_partner_scope(a, name_b)
        vertex = b if b and not b.partner and not b.adapter else a or b
        return self._place(vertex) if vertex else None

    def of_box(self, graph: "nx.DiGraph", key: str, side: str) -> Place | None:
        """None for a box that stands for many."""
        box = graph.nodes[key]
        if box["side"] != "both":
            side = box["side"]
        elif side != "b":
            side = "a"
        if "weight" in box:
            return self.of_weight(box["weight"], side)
        vertex = self._vertices.get(key)
        if vertex is None:
            return None
        return self._place(vertex.partner if side == "b" and vertex.partner else vertex)

    def region(self, number: int) -> Surroundings:
        return Surroundings(pictures.region(self._alignment, number), self._caption(number), number)

    def start_of(self, region: int) -> Place:
        return self._place(self._alignment.regions[region].vertices[0])

    def surroundings(self, place: Place) -> Surroundings:
        """The place with its region, or with its neighbours if it has none."""
        consumers = {} if place.weight is None else self._consumers(place.weight)
        core = [self._vertices[place.box]] if place.weight is None else [*filter(None, consumers.values())]
        number = next((found for vertex in core if (found := self._region_of(vertex)) is not None), None)
        if number is None:
            picture = pictures.with_context(self._alignment, core)
            caption = f"Around {place.name}" if core else f"{place.name}, which no node reads"
            caption += f", in {place.scope}" * bool(place.scope)
        else:
            picture, caption = pictures.region_picture(self._alignment, number, core), self._caption(number)
            if place.weight is None and core[0].node not in self._alignment.region:
                picture.add([*core, *filter(None, [core[0].partner])])
        for side, consumer in consumers.items():
            assert place.weight is not None
            picture.add_weight(place.weight, side, consumer)
        return Surroundings(picture.graph, caption, number)

    def details(self, place: Place) -> pd.DataFrame:
        """A node's fields, as columns `field`, `a` and `b`."""
        vertex = self._vertices[place.box]
        a, b = (vertex, vertex.partner) if self._keys.side(vertex) == "a" else (None, vertex)
        return details.both_sides(self._alignment, a.node if a else None, b.node if b else None)

    def members(self, region: int, side: str) -> list[Place]:
        """The nodes that one side has in a region."""
        found = self._alignment.regions[region]
        return [self._place(vertex) for vertex in (found.a if side == "a" else found.b)]

    @cached_property
    def weight_bytes(self) -> tuple[dict[str, float], dict[str, float]]:
        """For A and for B, the bytes of weights by the map's key of their first consumer."""
        found: tuple[dict[str, float], dict[str, float]] = {}, {}
        for flow, sizes in zip(self._alignment.flows, found, strict=True):
            for tensor in flow.weights:
                if tensor.weight is not None and tensor.consumers:
                    key = self._keys.key(tensor.consumers[0])
                    sizes[key] = sizes.get(key, 0) + (weights.byte_size(tensor.weight) or 0)
        return found

    def _place(self, vertex: Vertex) -> Place:
        key = self._keys.key(vertex)
        name = vertex.node.id if vertex.node else (vertex.results or vertex.operands)[0].name
        on_map = key if vertex.node or vertex.is_port else None
        return Place(self._keys.side(vertex), vertex.scope.path, name, key, on_map, self._rows.get(key))

    def _caption(self, number: int) -> str:
        region = self._alignment.regions[number]
        scope = region.vertices[0].scope.path
        return f"Region {number}: {region.kind}" + f", in {scope}" * bool(scope)

    def _region_of(self, vertex: Vertex) -> int | None:
        """An If or a Loop looks the same on both sides when only its body has changed."""
        regions, node = self._alignment.region, vertex.node
        if node is None:
            return None
        if node in regions:
            return regions[node]
        inner = (each for body in node.bodies.values() for scope in body.walk() for each in scope.nodes)
        return next((regions[each] for each in inner if each in regions), None)

    def _consumers(self, row: int) -> dict[str, Vertex | None]:
        """For each side that has the weight, the consumer through which the two weights were paired."""
        both = self._alignment.weights[row]
        a, b = both.a, both.b
        if not (a and b):
            return {"a": _first_consumer(a)} if a else {"b": _first_consumer(b)}
        if paired := self._pairing_consumers.get((a, b)):
            return {"a": _consumer_towards(a, paired.get("a")), "b": _consumer_towards(b, paired.get("b"))}
        regions = self._alignment.region
        in_b = {regions[each.node]: each for each in reversed(b.consumers) if each.node in regions}
        for consumer in a.consumers:
            if consumer.node in regions and regions[consumer.node] in in_b:
                return {"a": consumer, "b": in_b[regions[consumer.node]]}
        return {"a": _first_consumer(a), "b": _first_consumer(b)}

    @cached_property
    def _pairing_consumers(self) -> dict[tuple[Tensor, Tensor], dict[str, Tensor | Vertex]]:
        found: dict[tuple[Tensor, Tensor], dict[str, Tensor | Vertex]] = {}
        for vertex in self._alignment.flows[0].vertices:
            pair = self._alignment.pairs.get(vertex)
            for operands in pair.operands if pair else ():
                if pair and operands.stored:
                    a = pair.a if operands.a.root is operands.a else operands.a
                    b = pair.b if operands.b.root is operands.b else operands.b
                    found.setdefault((operands.a.root, operands.b.root), {"a": a, "b": b})
        return found

    def _producer_in_partner_scope(self, a: Vertex | None, name_b: str | None) -> Vertex | None:
        """B's scope has another path than A's where their owners' outputs were renamed."""
        owner = a and a.owner and a.owner.partner
        bodies = owner.node.bodies.values() if owner and owner.node else ()
        return next(filter(None, (self._producers.get(("b", body.path, name_b)) for body in bodies)), None)

    @cached_property
    def _nodes(self) -> list[Vertex]:
        """In the order of `Diff.nodes`."""
        flow_a, flow_b = self._alignment.flows
        return [v for v in flow_a.vertices if v.node] + [v for v in flow_b.vertices if v.node and not v.pair]

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {self._keys.key(vertex): row for row, vertex in enumerate(self._nodes)}

    @cached_property
    def _vertices(self) -> dict[str, Vertex]:
        """By key. Of a pair, A's."""
        flow_a, flow_b = self._alignment.flows
        return {self._keys.key(vertex): vertex for vertex in (*flow_b.vertices, *flow_a.vertices)}

    @cached_property
    def _producers(self) -> dict[tuple[str, str, str | None], Vertex]:
        return {
            (side, vertex.scope.path, tensor.name): vertex
            for side, flow in zip("ab", self._alignment.flows, strict=True)
            for vertex in flow.vertices
            for tensor in vertex.results
        }


def _first_consumer(tensor: Tensor | None) -> Vertex | None:
    return tensor.consumers[0] if tensor and tensor.consumers else None


def _consumer_towards(weight: Tensor, user: Tensor | Vertex | None) -> Vertex | None:
    """The node that reads a weight: `user` itself, or the first of the nodes that convert it into `user`."""
    while isinstance(user, Tensor):
        producer = user.producer
        assert producer
        source = next(operand for operand in producer.operands if operand.root is weight)
        user = producer if source is weight else source
    return user
