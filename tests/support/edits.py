"""Models of identical repeated blocks, and seeded edits to them whose right report is known."""

import random
from collections import Counter

import numpy as np
from onnx import TensorProto, helper, numpy_helper

EDITS = ("operator", "attribute", "weight", "insert", "remove", "swap")


def blocks(count):
    """Ten nodes a block. All blocks share their weights, and read one mask."""
    nodes, x = [], "x"
    for n in range(count):
        steps = [
            ("q", "MatMul", [x, "wq"], {}),
            ("k", "MatMul", [x, "wk"], {}),
            ("d", "Sub", [f"q{n}", f"k{n}"], {}),
            ("m", "Add", [f"d{n}", "mask"], {}),
            ("s", "Softmax", [f"m{n}"], {"axis": -1}),
            ("p", "Mul", [f"s{n}", "gain"], {}),
            ("r", "Relu", [f"p{n}"], {}),
            ("o", "MatMul", [f"r{n}", "wo"], {}),
            ("a", "Add", [f"o{n}", x], {}),
            ("t", "Tanh", [f"a{n}"], {}),
        ]
        nodes += [
            helper.make_node(op, reads, [f"{name}{n}"], **options) for name, op, reads, options in steps
        ]
        x = f"t{n}"
    values = np.random.default_rng(0).normal(size=(4, 4, 4)).astype(np.float32)
    weights = map(numpy_helper.from_array, values, ("wq", "wk", "wo", "gain"))
    data, mask, result = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [4, 4]) for n in ("x", "mask", x)
    )
    graph = helper.make_graph(nodes, "blocks", [data, mask], [result], list(weights))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def edit(model, count, seed=0, kinds=EDITS):
    """Make edits in place, no two on neighbouring nodes. Returns the rows that a diff must report.

    A row is `(status, output_a)`, and `("added", None)` for an inserted node.
    """
    choose, graph = random.Random(seed), model.graph
    weights = {t.name: t for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    ports = {value.name for value in graph.output}
    touched, expected = set(), Counter()
    while expected.total() < count:
        node, kind = choose.choice(graph.node), choose.choice(kinds)
        tensors, name = {*node.input, *node.output} - weights.keys(), node.output[0]
        if touched.isdisjoint(tensors) and name not in ports and (row := _apply(graph, node, kind, weights)):
            touched |= tensors | {f"{name}_inserted"}
            expected[row, None if row == "added" else name] += 1
    return expected


def reported(result):
    rows = result.nodes[~result.nodes.status.isin(["same", "renamed"])]
    names = [name if isinstance(name, str) else None for name in rows.output_a]
    return Counter(zip(rows.status, names, strict=True))


def _apply(graph, node, kind, weights):
    name = node.output[0]
    stored = [index for index, operand in enumerate(node.input) if operand in weights]
    others = {"Relu": "Abs", "Sigmoid": "Softsign", "Erf": "Atan", "Tanh": "Sin", "Sub": "Div"}
    if kind == "operator" and node.op_type in others:
        node.op_type = others[node.op_type]
    elif kind == "attribute" and node.op_type in ("Softmax", "Concat") and node.attribute:
        node.attribute[0].i += 1
    elif kind == "swap" and node.op_type in ("Sub", "Div", "MatMul") and not stored:
        node.input.reverse()
    elif kind == "weight" and stored:
        values = numpy_helper.to_array(weights[node.input[stored[0]]]) * np.float32(1.5)
        node.input[stored[0]] = f"{name}_weight"
        weights[f"{name}_weight"] = numpy_helper.from_array(values, f"{name}_weight")
        graph.initializer.append(weights[f"{name}_weight"])
        return "reweighted"
    elif kind == "insert" and node.op_type != "Constant":
        _redirect(graph, name, f"{name}_inserted")
        graph.node.append(helper.make_node("Neg", [name], [f"{name}_inserted"]))
        return "added"
    elif kind == "remove" and node.op_type in ("Relu", "Tanh", "Erf", "Softmax", "Sqrt"):
        _redirect(graph, name, node.input[0])
        graph.node.remove(node)
        return "removed"
    else:
        return None
    return "changed"


def _redirect(graph, old, new):
    for node in graph.node:
        if old in node.input:
            node.input[:] = [new if name == old else name for name in node.input]
