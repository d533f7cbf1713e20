"""What converters do to a model's main graph: quantize it, halve its precision, or get it slightly wrong."""

import random
from collections.abc import Iterator
from copy import deepcopy

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxlab.errors import ModelError

_LOOKALIKES = {"Sigmoid": "HardSigmoid", "Erf": "Tanh", "Relu": "Softplus"}


def quantized(model: ModelProto) -> ModelProto:
    """A copy with int8 weights: MatMuls are quantized dynamically, and Convs dequantize theirs.

    Example:
        >>> diff(model, quantized(model)).changes
    """
    result = deepcopy(model)
    graph = result.graph
    weights = _float_weights(model.graph)
    nodes: dict[tuple[str, ...], NodeProto] = {}  # by outputs, so that layers share their helper nodes
    converted = {}
    for node in deepcopy(model.graph).node:
        steps = [node]
        if node.op_type in ("MatMul", "Conv") and node.input[1] in weights:
            converted[node.input[1]] = weights[node.input[1]]
            steps = _integer_matmul(node) if node.op_type == "MatMul" else _dequantizing_conv(node)
        nodes.update((tuple(step.output), step) for step in steps)
    del graph.node[:], graph.initializer[:]
    graph.node.extend(nodes.values())
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(t for t in model.graph.initializer if t.name in used or t.name not in converted)
    graph.initializer.extend(part for weight in converted.values() for part in _int8(weight))
    return result


def float16(model: ModelProto) -> ModelProto:
    """A copy that computes in float16, with Casts that keep its inputs and outputs float32.

    Example:
        >>> compare(model, float16(model)).verdict
    """
    result = deepcopy(model)
    graph = result.graph
    scales = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    for name, tensor in _stored_tensors(graph):
        if tensor.data_type == TensorProto.FLOAT and name not in scales:  # Resize takes only float32 scales
            limit = np.finfo(np.float16).max
            _store(tensor, numpy_helper.to_array(tensor).clip(-limit, limit).astype(np.float16))
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT):
                attribute.i = TensorProto.FLOAT16
    del graph.value_info[:]
    _cast_interface(graph)
    return result


def faulty(model: ModelProto, seed: int = 0) -> ModelProto:
    """A copy with one subtle bug: a layer's weights are 10% too large, or an activation is its lookalike.

    `seed` chooses the node.

    Raises:
        ModelError: The model has no Conv, Gemm, MatMul, Sigmoid, Erf or Relu to spoil.

    Example:
        >>> compare(model, faulty(model)).culprits
    """
    result = deepcopy(model)
    weights = _float_weights(result.graph)
    sites = [
        node
        for node in result.graph.node
        if node.op_type in _LOOKALIKES
        or (node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights)
    ]
    if not sites:
        raise ModelError(
            "faulty() needs a Conv, Gemm or MatMul with float32 weights, or a Sigmoid, Erf or Relu"
        )
    node = random.Random(seed).choice(sites)
    if node.op_type in _LOOKALIKES:
        node.op_type = _LOOKALIKES[node.op_type]
    else:
        weight = weights[node.input[1]]
        _store(weight, numpy_helper.to_array(weight) * np.float32(1.1))
    return result


def _float_weights(graph: GraphProto) -> dict[str, TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}


def _stored_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        yield from ((node.output[0], a.t) for a in node.attribute if a.HasField("t"))


def _store(tensor: TensorProto, values: np.ndarray) -> None:
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), tensor.name))


def _quantized_names(name: str) -> list[str]:
    return [f"{name}_quantized", f"{name}_scale", f"{name}_zero_point"]


def _int8(weight: TensorProto) -> Iterator[TensorProto]:
    values = numpy_helper.to_array(weight)
    scale = np.array(np.abs(values).max(initial=0) / 127 or 1, np.float32)
    parts = [np.round(values / scale).astype(np.int8), scale, np.array(0, np.int8)]
    return map(numpy_helper.from_array, parts, _quantized_names(weight.name))


def _integer_matmul(node: NodeProto) -> list[NodeProto]:
    source, result = node.input[0], node.output[0]
    x, x_scale, x_zero = _quantized_names(source)
    w, w_scale, w_zero = _quantized_names(node.input[1])
    name = f"{node.name or result}_quant"
    scale, product = f"{name}_scales_mul:0", f"{result}_output_quantized"
    return [
        helper.make_node("DynamicQuantizeLinear", [source], [x, x_scale, x_zero], f"{source}_QuantizeLinear"),
        helper.make_node("Mul", [x_scale, w_scale], [scale], f"{name}_scales_mul"),
        helper.make_node("MatMulInteger", [x, w, x_zero, w_zero], [product], name),
        helper.make_node(
            "Cast", [product], [f"{product}_cast_output"], f"{product}_cast", to=TensorProto.FLOAT
        ),
        helper.make_node("Mul", [f"{product}_cast_output", scale], [result], f"{name}_output_scale_mul"),
    ]


def _dequantizing_conv(node: NodeProto) -> list[NodeProto]:
    name = f"{node.input[1]}_DequantizeLinear"
    dequantize = helper.make_node(
        "DequantizeLinear", _quantized_names(node.input[1]), [f"{name}_Output"], name
    )
    node.input[1] = dequantize.output[0]
    return [dequantize, node]


def _cast_interface(graph: GraphProto) -> None:
    inputs, outputs = (
        [value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT]
        for values in (graph.input, graph.output)
    )
    inner = {name: f"{name}_float16" for name in inputs + outputs}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inner.get(name, name) for name in names]
    for name in reversed(inputs):
        graph.node.insert(
            0, helper.make_node("Cast", [name], [inner[name]], f"{name}_cast", to=TensorProto.FLOAT16)
        )
    for name in outputs:
        graph.node.append(
            helper.make_node("Cast", [inner[name]], [name], f"{name}_cast", to=TensorProto.FLOAT)
        )
