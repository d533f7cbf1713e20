"""Which tensors stand for other values than they hold, and so compare only with their like."""

from enum import Enum, auto

from onnxlab.alignment.nameless_graph import Flow, Tensor, Vertex
from onnxlab.graph import Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import operators


class Encoding(Enum):
    """How a tensor's elements stand for the real values."""

    QUANTIZED = auto()
    ACCUMULATED = auto()  # the result of an integer MatMul or Conv, before it is rescaled
    REORDERED = auto()  # in one of ONNX Runtime's own layouts


def find(flow: Flow) -> dict[Tensor, Encoding]:
    """From the operators alone, since shape inference does not know ONNX Runtime's."""
    found: dict[Tensor, Encoding] = {}
    nodes = [(vertex, vertex.node) for vertex in flow.vertices if vertex.node and vertex.operands]
    for vertex, node in nodes:
        if encoding := _of_results(vertex, node, found):
            # A quantizer's further results are its scale and zero point, which are plain numbers.
            found |= dict.fromkeys(vertex.results[:1] if vertex.adapter else vertex.results, encoding)
    # Some tensors, such as the rows of a stored table, are known to be quantized only by what reads them.
    for vertex, node in reversed(nodes):
        names = {node.input(slots.data) for slots in operators.quantized_operands(node) if slots.is_coded}
        if vertex.op in traits.SELECTING and Encoding.QUANTIZED in map(found.get, vertex.results):
            names.add(vertex.operands[0].name)
        if not names:
            continue
        for tensor in vertex.operands:
            if tensor.name in names:
                found.setdefault(tensor, Encoding.QUANTIZED)
    return found


def _of_results(vertex: Vertex, node: Node, found: dict[Tensor, Encoding]) -> Encoding | None:
    given = list(map(found.get, vertex.operands))
    if vertex.op != "ReorderOutput" and not operators.is_nchw(node):
        return Encoding.REORDERED
    if Encoding.REORDERED in given:
        return None if vertex.op in traits.LAYOUT else Encoding.REORDERED
    if vertex.op in traits.ACCUMULATORS:
        return Encoding.ACCUMULATED
    if vertex.op == "DynamicQuantizeLinear" or operators.result_scale(node) is not None:
        return Encoding.QUANTIZED
    if vertex.op in ("Cast", "Add") and Encoding.ACCUMULATED in given:
        return Encoding.ACCUMULATED
    return given[0] if vertex.op in traits.SELECTING else None
