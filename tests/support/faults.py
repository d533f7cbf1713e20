"""Seeded faults for blame to find."""

import copy
import random

import numpy as np
from onnx import helper, numpy_helper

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
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = _on_floats(model.graph, weights)
    kind = seed % 4
    if kind == 0:
        node = draw.choice([n for n in nodes if n.op_type in ("MatMul", "Conv") and n.input[1] in weights])
        tensor = weights[node.input[1]]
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


def _on_floats(graph, weights):
    """The nodes that work on activations, rather than on shapes or masks."""
    active, nodes = set(), []
    for node in graph.node:
        reads_table = node.op_type in ("Gather", "Conv") and any(name in weights for name in node.input[:2])
        if node.op_type != "Shape" and (
            active.intersection(node.input) or (reads_table and _is_large(node, weights))
        ):
            active.update(node.output)
            nodes.append(node)
    return nodes


def _is_large(node, weights):
    return any(len(weights[name].dims) > 1 for name in node.input if name in weights)
