"""What the structure of two models suggests to blame, which then checks it against the values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnx import TensorProto

from onnxlab.alignment.alignment import align
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import operators
from onnxlab.graph.ops.quantization import Quantization, quantization
from onnxlab.graph.storage import weights


@dataclass(frozen=True)
class Proposal:
    """The tensor pairs of two main graphs, and what the diff knows about the nodes of both sides."""

    pairs: list[TensorPair]
    partners: Mapping[Node, Node]  # in both directions
    regions: Mapping[Node, int]
    blocks: Mapping[Node, str]


def propose(a: Model, b: Model, names: Mapping[str, str]) -> Proposal:
    """`names` pairs inputs and outputs of A with B's, where their names and positions would mislead."""
    alignment = align(a, b, names)
    partners = alignment.partner | {node_b: node_a for node_a, node_b in alignment.partner.items()}
    pairs = {name_b: TensorPair(name_a, name_b) for name_a, name_b in alignment.tensors}
    for pair in list(_across_quantization(a, b, partners)):
        if pair.name_b in pairs:
            continue
        consumers = b.main.consumers.get(pair.name_b, [])
        dequantized = [node.id for node in consumers if node.op == "DequantizeLinear" and node.id in pairs]
        # One pair for each tensor is enough: the float one if nothing reads the integers, else the integers.
        if len(dequantized) < len(consumers) or not consumers:
            pairs[pair.name_b] = pair
            for name in set(dequantized) - b.main.returned:
                del pairs[name]
    # The regions are numbered as `diff` numbers them, which knows no `names`.
    return Proposal(list(pairs.values()), partners, align(a, b).region, alignment.blocks)


def _across_quantization(a: Model, b: Model, partners: Mapping[Node, Node]) -> Iterator[TensorPair]:
    """The results of partners of which one computes in integers and the other in floats."""
    integers_a, integers_b = _integer_tensors(a), _integer_tensors(b)
    for node_b in b.main.order if integers_a or integers_b else ():
        node_a = partners.get(node_b)
        if node_a is None or node_a.scope is not a.main or node_b.op in traits.ADAPTERS:
            continue
        for name_a, name_b in zip(node_a.outputs, node_b.outputs, strict=False):
            in_a, in_b = integers_a.get(name_a), integers_b.get(name_b)
            if in_b and not in_a:
                yield TensorPair(_past_clamp(a, name_a, partners), name_b, quantization_b=in_b)
            elif in_a and not in_b:
                yield TensorPair(name_a, _past_clamp(b, name_b, partners), quantization_a=in_a)


def _integer_tensors(model: Model) -> dict[str, Quantization]:
    """The computed tensors that hold quantized values with a constant scale."""
    tables = model.main.weights.items()  # Rows that are looked up in a quantized table keep its scale.
    made = {
        name for name, table in tables if weights.element_type(table) in (TensorProto.INT8, TensorProto.UINT8)
    }
    for node in model.main.order:
        selects = node.op in traits.SELECTING and not made.isdisjoint(node.inputs[:1])
        if selects or operators.result_scale(node) is not None:
            made.update(node.outputs if node.op == "Split" else node.outputs[:1])
    return {name: found for name in made - model.main.weights.keys() if (found := quantization(model, name))}


def _past_clamp(model: Model, name: str, partners: Mapping[Node, Node]) -> str:
    match model.main.consumers.get(name):
        case [consumer] if consumer.op in traits.CLAMPS and consumer not in partners:
            return consumer.id
    return name
