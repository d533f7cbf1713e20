"""Seeded faults for blame to find."""

import copy
import random

import numpy as np
from onnx import helper, numpy_helper

from onnxlab.graph.storage import weights

LOOKALIKES = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Sigmoid": "Tanh",
    "Erf": "Tanh",
    "Sqrt": "Abs",
}


def inject(model, seed):
    """A copy with one wrong weight, operator, attribute or operand order, and that node's output."""
    model, draw = copy.deepcopy(model), random.Random(seed)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = _on_floats(model.graph, stored)
    kind = seed % 4
    if kind == 0:
        node = draw.choice([n for n in nodes if n.op_type in ("MatMul", "Conv") and n.input[1] in stored])
        tensor = stored[node.input[1]]
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.02), tensor.name)
        )
    elif kind == 1:
        guards = {n.input[0] for n in nodes if n.op_type == "Sqrt"}  # subtracting 1e-12 is no fault
        node = draw.choice([n for n in nodes if n.op_type in LOOKALIKES and n.output[0] not in guards])
        node.op_type = LOOKALIKES[node.op_type]
    elif kind == 2:
        choices = [(n, a) for n in nodes for a in n.attribute if n.op_type == "Softmax" or a.ints == [1] * 4]
        node, attribute = draw.choice(choices)
        attribute.CopyFrom(helper.make_attribute(attribute.name, [2, 2, 0, 0] if attribute.ints else 2))
    else:
        node = draw.choice([n for n in nodes if n.op_type in ("Sub", "Div")])
        node.input[:] = node.input[::-1]
    return model, node.output[0]


def _on_floats(graph, stored):
    """The nodes that work on activations, rather than on shapes or masks."""
    active, nodes = set(), []
    for node in graph.node:
        reads_table = node.op_type in ("Gather", "Conv") and any(name in stored for name in node.input[:2])
        if node.op_type != "Shape" and (
            active.intersection(node.input) or (reads_table and _is_large(node, stored))
        ):
            active.update(node.output)
            nodes.append(node)
    return nodes


def _is_large(node, stored):
    return any(len(stored[name].dims) > 1 for name in node.input if name in stored)


def plant(model, seed):
    """A `Model` of any form with one fault in a node that works on activations, and that node's name.

    The fault is a wrong weight, a transposed one, a wrong operator, or operands in the wrong order.
    """
    draw, proto = random.Random(seed), model.copy_proto()
    nodes = _on_activations(model)
    kinds = [
        (_spoil_weight, [node for node in nodes if _matrix(node) is not None]),
        (_transpose_weight, [node for node in nodes if _is_square(_matrix(node))]),
        (_change_operator, [node for node in nodes if node.op in _CHANGED]),
        (_swap_operands, [node for node in nodes if node.op in ("Sub", "Div")]),
    ]
    kinds = [(change, candidates) for change, candidates in kinds if candidates]
    change, candidates = kinds[seed % len(kinds)]
    node = draw.choice(candidates)
    change(proto, node)
    proto.graph.node[node.index].name = "planted"
    return model.derive(proto), "planted"


_CHANGED = LOOKALIKES | {"Gelu": "Relu", "Relu": "Abs", "Softmax": "Hardmax", "QLinearAdd": "QLinearMul"}
_WEIGHTED = {"MatMul", "Gemm", "Conv", "Attention", "MatMulNBits", "QLinearConv", "QLinearMatMul", "QGemm"}


def _on_activations(model):
    """The nodes that depend on the values that a layer with weights makes."""
    active, nodes = set(), []
    for node in model.main.order:
        if node.op != "Shape" and (active.intersection(node.inputs) or _matrix(node) is not None):
            active.update(node.outputs)
            is_epsilon = any(reader.op == "Sqrt" for reader in model.main.consumers.get(node.id, ()))
            nodes += [] if is_epsilon else [node]
    return nodes


def _matrix(node):
    """A node's large weight, which it may read through DequantizeLinear."""
    for name in node.inputs if node.op in _WEIGHTED else ():
        maker = node.scope.producers.get(name)
        name = maker.inputs[0] if maker and maker.op == "DequantizeLinear" else name
        tensor = node.scope.initializers.get(name)
        if tensor is not None and len(tensor.dims) > 1:
            return tensor
    return None


def _is_square(tensor):
    return tensor is not None and tensor.dims[0] == tensor.dims[1]


def _set_weight(proto, node, change):
    old = _matrix(node)
    new = numpy_helper.from_array(np.ascontiguousarray(change(weights.to_array(old))), old.name)
    next(tensor for tensor in proto.graph.initializer if tensor.name == old.name).CopyFrom(new)


def _spoil_weight(proto, node):
    """Floats grow by 2%. Integers have an error of that size already, so half of their rows change places."""

    def change(values):
        if values.dtype.kind == "f":
            return values * np.float32(1.02)
        half = len(values) // 2
        return np.concatenate([values[:half][::-1], values[half:]])

    _set_weight(proto, node, change)


def _transpose_weight(proto, node):
    _set_weight(proto, node, lambda values: values.swapaxes(0, 1))


def _change_operator(proto, node):
    changed = proto.graph.node[node.index]
    changed.op_type = _CHANGED[node.op]
    if node.op == "Gelu":
        del changed.attribute[:]


def _swap_operands(proto, node):
    proto.graph.node[node.index].input[:] = node.inputs[::-1]
