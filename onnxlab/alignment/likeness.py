"""Give the vertices of two models their edges, and the keys by which they are alike."""

import math
from collections.abc import Hashable, Sequence

from onnx import AttributeProto

from onnxlab.alignment.nameless_graph import DOWN, UP, Flow, Tensor, Vertex
from onnxlab.alignment.weight_ids import Values
from onnxlab.graph import Node
from onnxlab.graph.ops import attributes, operators

_TELLING_SIZE = 8  # elements; smaller weights recur all over a model
_LARGEST_BLOCK = 16  # channels


def label(flows: Sequence[Flow], values: Values) -> None:
    """Number the weights and settings of all flows together, so that the numbers compare between them."""
    stored = [tensor for flow in flows for tensor in flow.weights]
    numbers = values.numbers([tensor.weight for tensor in stored if tensor.weight is not None])
    for tensor, number in zip(stored, numbers, strict=True):
        tensor.value = number
    settings: dict[Hashable, int] = {}
    is_padded = any(v.node and "nchwc" in v.node.domain for flow in flows for v in flow.vertices)
    for flow in flows:
        for vertex in flow.vertices:
            if vertex.node:
                vertex.setting = _setting(vertex.node, values, settings)
            else:
                vertex.setting = values.number(("role", vertex.role))
            _connect(vertex)
            _set_keys(vertex, is_padded)


def _setting(node: Node, values: Values, known: dict[Hashable, int]) -> int:
    """One number for a node's operator, attributes and set of outputs."""
    proto = node.proto
    kind = node.domain, node.op, proto.overload, tuple(map(bool, node.outputs)), *sorted(node.bodies)
    spelled = map(AttributeProto.SerializeToString, proto.attribute[:])
    spelling = kind, node.version, attributes.kernel(node), *spelled
    if spelling not in known:  # decoding attributes is slow, and most nodes repeat another's
        found = attributes.effective(node)
        known[spelling] = values.number((kind, *((name, values.key(found[name])) for name in sorted(found))))
    return known[spelling]


def _connect(vertex: Vertex) -> None:
    """A node that reads through adapters also gets an edge past them, as it would have without them."""
    for port, tensor in zip(vertex.ports, vertex.operands, strict=True):
        if tensor.producer:
            _add_edge(tensor, port, vertex)
        if tensor.root is not tensor and tensor.root.producer and not vertex.adapter:
            _add_edge(tensor.root, port, vertex)


def _add_edge(source: Tensor, port: Hashable, consumer: Vertex) -> None:
    assert source.producer
    tag = hash((source.slot, port))
    consumer.edges[UP].append((tag, source.producer))
    source.producer.edges[DOWN].append((tag, consumer))


def _set_keys(vertex: Vertex, is_padded: bool) -> None:
    # The weights' hashes are added up, so that the order of swappable operands does not count.
    values = shapes = int(vertex.adapter)
    to_beat = _TELLING_SIZE - 1
    for port, tensor in zip(vertex.ports, vertex.operands, strict=True):
        root = tensor.root
        if not root.fixed:
            continue
        values += hash((port, root.value, root.handle))
        if not operators.is_parameter(port):
            shapes += hash((port, root.shape))
        if root.size > to_beat and not vertex.adapter:
            vertex.main_weight, to_beat = root, root.size
    family = hash((operators.family(vertex.op) or vertex.role, vertex.adapter))
    shape = vertex.main_weight and vertex.main_weight.shape
    if shape and is_padded and operators.family(vertex.op) == "Conv":
        # ONNX Runtime's blocked layout pads a kernel's channels up to whole blocks.
        shape = (*(math.ceil(size / _LARGEST_BLOCK) for size in shape[:2]), *shape[2:])
    form = hash((family, shape))
    vertex.keys = hash((vertex.setting, values)), hash((vertex.setting, shapes)), form, family
