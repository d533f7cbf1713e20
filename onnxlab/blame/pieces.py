"""Pieces: the nodes of each model that make one paired tensor from earlier paired tensors."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from onnx import TensorProto

from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame.quantization.saturation import Product, product_of
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.editing import cutting
from onnxlab.graph.ops import operators, types
from onnxlab.metrics.rounding import float_format

_EPS: dict[int, float] = {
    each: float_format(types.dtype_name(each)).eps
    for each in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
}


@dataclass(frozen=True, eq=False)
class Side:
    """One model's nodes in a piece, in graph order, without Constant nodes."""

    model: Model
    result: str
    nodes: list[Node]
    needs: list[str]

    @cached_property
    def inner(self) -> list[str]:
        """The tensors that these nodes make on the way."""
        return [name for node in self.nodes for name in node.outputs if name and name != self.result]

    @cached_property
    def own_nodes(self) -> list[Node]:
        """The nodes without those that are only needed for the size of what they make."""
        return self._reached(lambda node: () if node.op in traits.SHAPE_ONLY else node.reads)

    @cached_property
    def working(self) -> list[Node]:
        """The nodes that the result's values pass through, which leaves out all shape arithmetic."""
        return self._reached(_data_inputs)

    @cached_property
    def principal(self) -> Node | None:
        """The node that does the piece's work, unless several have an equal claim."""
        heaviest = max(map(weight_class, self.working), default=0)
        claimants = [node for node in self.working if weight_class(node) == heaviest]
        if heaviest == 0 and claimants:  # A quantizer and its dequantizer are one step.
            return claimants[0]
        return claimants[0] if len(claimants) == 1 else None

    @cached_property
    def eps(self) -> float:
        """The precision of the narrowest float type in use.

        Types below 16 bits are left out, because their error is quantization, which users want to see.
        """
        names = {name for node in self.nodes for name in (*node.reads, *node.outputs)}
        return max((_EPS.get(types.element_type(self.model.type_of(name)), 0) for name in names), default=0)

    @cached_property
    def product(self) -> Product | None:
        """The principal node, if it multiplies by int8 weights and so may saturate."""
        return product_of(self.model, self.principal) if self.principal else None

    def _reached(self, reads: Callable[[Node], Iterable[str]]) -> list[Node]:
        producers, inside = self.model.main.producers, set(self.nodes)
        reached: set[Node] = set()
        pending = [self.result]
        while pending:
            node = producers.get(pending.pop())
            if node and node in inside and node not in reached:
                reached.add(node)
                pending += reads(node)
        return [node for node in self.nodes if node in reached]


@dataclass(frozen=True, eq=False)
class Piece:
    """The nodes that make a pair's tensor in each model. `sources` are the pairs that B's nodes read."""

    pair: TensorPair
    a: Side
    b: Side
    sources: tuple[TensorPair, ...]

    @property
    def eps(self) -> float:
        return max(self.a.eps, self.b.eps)

    def dropped(self, changed: Container[Node]) -> list[Node]:
        """A's nodes that B lacks, if nothing else sets the two sides apart."""
        if self.quantized or any(node in changed for node in self.b.nodes):
            return []
        return [node for node in self.a.nodes if node in changed]

    @cached_property
    def quantized(self) -> bool:
        """Whether either side rounds to integers here, so that some error is to be expected."""
        return any(map(quantizes, (*self.a.working, *self.b.working)))


def find(
    a: Model,
    b: Model,
    pairs: Iterable[TensorPair],
    cuts: Mapping[str, TensorPair],
    known: Mapping[str, Piece],
) -> dict[str, Piece]:
    """The piece of each pair, by B's name, when both models are cut at `cuts`. Unchanged ones are reused."""
    stops_a = {pair.name_a for pair in cuts.values()}
    found = {}
    for pair in pairs:
        side_b = side(b, pair.name_b, cuts)
        sources = tuple(cuts[name] for name in side_b.needs if name in cuts)
        # Where B only converts a tensor that is already paired, its nodes stand for none of A's.
        inserted = any(source.name_a == pair.name_a for source in sources)
        side_a = Side(a, pair.name_a, [], [pair.name_a]) if inserted else side(a, pair.name_a, stops_a)
        old = known.get(pair.name_b)
        same = old and (old.pair, old.sources, old.a.nodes) == (pair, sources, side_a.nodes)
        found[pair.name_b] = old if old and same else Piece(pair, side_a, side_b, sources)
    return found


def is_before_quantizer(b: Model, pair: TensorPair, pairs: Mapping[str, TensorPair]) -> bool:
    """Whether B only quantizes this tensor, and the dequantized result is paired with the same one of A's.

    B is then not cut in between, so that the operator and its Q/DQ make one layer.
    """
    consumers = [node for node in b.main.consumers.get(pair.name_b, ()) if node.op not in traits.SHAPE_ONLY]
    if not consumers or any(node.op != "QuantizeLinear" for node in consumers):
        return False
    results = [after.id for node in consumers for after in b.main.consumers.get(node.id, ())]
    return all(name in pairs and pairs[name].name_a == pair.name_a for name in results)


def weight_class(node: Node) -> int:
    """How likely a node is what a piece is about: 3 for one with weights or a body, down to 0 for a Cast."""
    if traits.has(node.op, Trait.WEIGHTED) or node.bodies:
        return 3
    return 0 if node.op in traits.ADAPTERS else 1 if node.op in traits.LAYOUT else 2


def is_heavy(node: Node) -> bool:
    return weight_class(node) == 3


def quantizes(node: Node) -> bool:
    return traits.has(node.op, Trait.QUANTIZES) or bool(operators.quantized_operands(node))


def depths(within: Side, names: Collection[str]) -> dict[str, int]:
    """For these inner tensors, how many of the piece's nodes lie on the longest way to them."""
    depth: dict[str, int] = {}
    for node in within.working:
        own = 1 + max((depth.get(name, 0) for name in node.reads), default=0)
        depth.update(dict.fromkeys(node.outputs, own))
    return {name: depth[name] for name in names if name in depth}


def side(model: Model, name: str, stops: Container[str]) -> Side:
    """The nodes that make a tensor from `stops`."""
    part = cutting.upstream(model, [name], stops)
    return Side(model, name, [node for node in part.nodes if node.op != "Constant"], part.needs)


def _data_inputs(node: Node) -> tuple[str, ...]:
    if node.op in traits.SHAPE_ONLY:
        return ()
    return node.inputs[:1] if node.op in traits.STEERED else node.reads
