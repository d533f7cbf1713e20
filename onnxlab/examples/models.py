"""A detector and a text encoder, spelled and named as PyTorch's exporter writes them."""

from collections import Counter
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

_IMAGE, _ANCHORS, _CLASSES = 64, 3, 3
_VOCABULARY, _POSITIONS, _HIDDEN, _HEADS = 100, 512, 32, 4


def yolo(seed: int = 0) -> ModelProto:
    """A YOLOv5-like detector: `images` (batch×3×64×64) to `output0` (batch×240×8).

    `seed` decides its random weights.

    Example:
        >>> diff(yolo(), yolo(seed=1)).weights
    """
    net = _Exporter(seed)
    x = _conv_silu(net, "/model.0", "images", 3, 8, kernel=3, stride=2)
    x = _conv_silu(net, "/model.1", x, 8, 16, kernel=3, stride=2)
    x = _csp_block(net, "/model.2", x, 16)
    fine = _conv_silu(net, "/model.3", x, 16, 24, kernel=3, stride=2)
    x = _conv_silu(net, "/model.4", fine, 24, 32, kernel=3, stride=2)
    coarse = _pooling_pyramid(net, "/model.5", x, 32)
    scales = net.constant("/model.6", [1.0, 1.0, 2.0, 2.0])
    x = net.op("/model.6", "Resize", coarse, "", scales, mode="nearest", nearest_mode="floor")
    x = net.op("/model.7", "Concat", x, fine, axis=1)
    x = _conv_silu(net, "/model.8", x, 56, 24)
    boxes = [
        _detect(net, "/model.9/m.0", x, 24, stride=8),
        _detect(net, "/model.9/m.1", coarse, 32, stride=16),
    ]
    net.op("/model.9", "Concat", *boxes, axis=1)
    return net.finish(
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, _IMAGE, _IMAGE])],
        helper.make_tensor_value_info("output0", TensorProto.FLOAT, ["batch", 240, 5 + _CLASSES]),
    )


def transformer(seed: int = 0, layers: int = 2) -> ModelProto:
    """A BERT-like encoder: `input_ids` (below 100) and `attention_mask` to `last_hidden_state`.

    It has that many `layers`, and `seed` decides its random weights.

    Example:
        >>> Graph(transformer(layers=6)).op_counts
    """
    net = _Exporter(seed)
    mask = net.op("", "Unsqueeze", "attention_mask", net.constant("", [1, 2]))
    mask = net.op("", "Cast", mask, to=TensorProto.FLOAT)
    mask = net.op("", "Sub", net.constant("", 1.0), mask)
    mask = net.op("", "Mul", mask, net.constant("", -10000.0))
    x = _embeddings(net, "/embeddings")
    for layer in range(layers):
        scope = f"/encoder/layer.{layer}"
        attended = _attention(net, f"{scope}/attention/self", x, mask)
        x = _residual(net, f"{scope}/attention/output", attended, x, _HIDDEN)
        wide = _linear(net, f"{scope}/intermediate/dense", x, _HIDDEN, 4 * _HIDDEN)
        x = _residual(net, f"{scope}/output", _gelu(net, f"{scope}/intermediate/gelu", wide), x, 4 * _HIDDEN)
    tokens = ["batch", "sequence"]
    return net.finish(
        [
            helper.make_tensor_value_info(n, TensorProto.INT64, tokens)
            for n in ("input_ids", "attention_mask")
        ],
        helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["batch", "sequence", _HIDDEN]),
    )


class _Exporter:
    """Collects nodes and weights, and names them after the module (`scope`) that they belong to."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []
        self._seen: Counter[str] = Counter()

    def ops(self, scope: str, op_type: str, *inputs: str, outputs: int, **attributes: Any) -> list[str]:
        stem = f"{scope}/{op_type}"
        name = f"{stem}_{self._seen[stem]}" if self._seen[stem] else stem
        self._seen[stem] += 1
        results = [f"{name}_output_{i}" for i in range(outputs)]
        self._nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results

    def op(self, scope: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(scope, op_type, *inputs, outputs=1, **attributes)[0]

    def constant(self, scope: str, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.op(scope, "Constant", value=numpy_helper.from_array(array))

    def weight(self, scope: str, role: str, shape: list[int], spread: float, centre: float = 0.0) -> str:
        name = f"{scope[1:].replace('/', '.')}.{role}"
        values = self._random.normal(centre, spread, shape).astype(np.float32)
        self._weights.append(numpy_helper.from_array(values, name))
        return name

    def finish(self, inputs: list[ValueInfoProto], output: ValueInfoProto) -> ModelProto:
        """The model, whose last node gives `output`."""
        self._nodes[-1].output[0] = output.name
        graph = helper.make_graph(self._nodes, "main_graph", inputs, [output], self._weights)
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets, producer_name="onnxlab.examples")


def _conv(
    net: _Exporter, scope: str, x: str, fan_in: int, fan_out: int, kernel: int = 1, stride: int = 1
) -> str:
    weight = net.weight(scope, "weight", [fan_out, fan_in, kernel, kernel], (2.4 / fan_in) ** 0.5 / kernel)
    bias = net.weight(scope, "bias", [fan_out], 0.1)
    window = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
    return net.op(scope, "Conv", x, weight, bias, dilations=[1, 1], group=1, **window)


def _conv_silu(net: _Exporter, scope: str, x: str, fan_in: int, fan_out: int, **window: int) -> str:
    x = _conv(net, f"{scope}/conv", x, fan_in, fan_out, **window)
    return net.op(f"{scope}/act", "Mul", x, net.op(f"{scope}/act", "Sigmoid", x))


def _csp_block(net: _Exporter, scope: str, x: str, channels: int) -> str:
    half = channels // 2
    main = _conv_silu(net, f"{scope}/cv1", x, channels, half)
    main = net.op(f"{scope}/m", "Add", main, _conv_silu(net, f"{scope}/m/cv1", main, half, half, kernel=3))
    both = net.op(scope, "Concat", main, _conv_silu(net, f"{scope}/cv2", x, channels, half), axis=1)
    return _conv_silu(net, f"{scope}/cv3", both, channels, channels)


def _pooling_pyramid(net: _Exporter, scope: str, x: str, channels: int) -> str:
    levels = [_conv_silu(net, f"{scope}/cv1", x, channels, channels // 2)]
    for _ in range(2):
        levels.append(net.op(f"{scope}/m", "MaxPool", levels[-1], kernel_shape=[3, 3], pads=[1] * 4))
    stacked = net.op(scope, "Concat", *levels, axis=1)
    return _conv_silu(net, f"{scope}/cv2", stacked, 3 * channels // 2, channels)


def _detect(net: _Exporter, scope: str, x: str, channels: int, stride: int) -> str:
    """Boxes in pixels, then objectness and class scores, for each anchor of each cell."""
    cells, fields = _IMAGE // stride, 5 + _CLASSES
    grid = np.stack(np.meshgrid(np.arange(cells), np.arange(cells)), axis=-1).astype(float)
    anchors = stride * np.array([[1.25, 1.625], [2.0, 3.75], [4.125, 2.875]]).reshape(_ANCHORS, 1, 1, 2)
    x = _conv(net, scope, x, channels, _ANCHORS * fields)
    x = net.op(scope, "Reshape", x, net.constant(scope, [0, _ANCHORS, fields, cells, cells]))
    x = net.op(scope, "Sigmoid", net.op(scope, "Transpose", x, perm=[0, 1, 3, 4, 2]))
    centre, size, scores = net.ops(
        scope, "Split", x, net.constant(scope, [2, 2, fields - 4]), outputs=3, axis=4
    )
    for op_type, operand in [("Mul", 2.0), ("Sub", 0.5), ("Add", grid), ("Mul", float(stride))]:
        centre = net.op(scope, op_type, centre, net.constant(scope, operand))
    for op_type, operand in [("Mul", 2.0), ("Pow", 2.0), ("Mul", anchors)]:
        size = net.op(scope, op_type, size, net.constant(scope, operand))
    x = net.op(scope, "Concat", centre, size, scores, axis=4)
    return net.op(scope, "Reshape", x, net.constant(scope, [0, _ANCHORS * cells * cells, fields]))


def _embeddings(net: _Exporter, scope: str) -> str:
    def look_up(table: str, rows: int, index: str) -> str:
        weight = net.weight(f"{scope}/{table}", "weight", [rows, _HIDDEN], 0.5)
        return net.op(f"{scope}/{table}", "Gather", weight, index)

    length = net.op(scope, "Gather", net.op(scope, "Shape", "input_ids"), net.constant(scope, 1), axis=0)
    positions = net.op(scope, "Range", net.constant(scope, 0), length, net.constant(scope, 1))
    words = look_up("word_embeddings", _VOCABULARY, "input_ids")
    x = net.op(scope, "Add", words, look_up("position_embeddings", _POSITIONS, positions))
    return _layer_norm(net, f"{scope}/LayerNorm", x)


def _linear(net: _Exporter, scope: str, x: str, fan_in: int, fan_out: int) -> str:
    x = net.op(scope, "MatMul", x, net.weight(scope, "weight", [fan_in, fan_out], fan_in**-0.5))
    return net.op(scope, "Add", net.weight(scope, "bias", [fan_out], 0.1), x)


def _attention(net: _Exporter, scope: str, x: str, mask: str) -> str:
    width = _HIDDEN // _HEADS

    def heads(role: str, perm: list[int]) -> str:
        projected = _linear(net, f"{scope}/{role}", x, _HIDDEN, _HIDDEN)
        split = net.op(scope, "Reshape", projected, net.constant(scope, [0, 0, _HEADS, width]))
        return net.op(scope, "Transpose", split, perm=perm)

    scores = net.op(scope, "MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
    scores = net.op(scope, "Div", scores, net.constant(scope, width**0.5))
    weights = net.op(scope, "Softmax", net.op(scope, "Add", scores, mask), axis=-1)
    context = net.op(scope, "MatMul", weights, heads("value", [0, 2, 1, 3]))
    context = net.op(scope, "Transpose", context, perm=[0, 2, 1, 3])
    return net.op(scope, "Reshape", context, net.constant(scope, [0, 0, _HIDDEN]))


def _residual(net: _Exporter, scope: str, x: str, shortcut: str, fan_in: int) -> str:
    x = net.op(scope, "Add", _linear(net, f"{scope}/dense", x, fan_in, _HIDDEN), shortcut)
    return _layer_norm(net, f"{scope}/LayerNorm", x)


def _layer_norm(net: _Exporter, scope: str, x: str) -> str:
    centred = net.op(scope, "Sub", x, net.op(scope, "ReduceMean", x, net.constant(scope, [-1])))
    squares = net.op(scope, "Pow", centred, net.constant(scope, 2.0))
    variance = net.op(scope, "ReduceMean", squares, net.constant(scope, [-1]))
    deviation = net.op(scope, "Sqrt", net.op(scope, "Add", variance, net.constant(scope, 1e-5)))
    x = net.op(scope, "Div", centred, deviation)
    x = net.op(scope, "Mul", x, net.weight(scope, "weight", [_HIDDEN], 0.1, centre=1.0))
    return net.op(scope, "Add", x, net.weight(scope, "bias", [_HIDDEN], 0.1))


def _gelu(net: _Exporter, scope: str, x: str) -> str:
    erf = net.op(scope, "Erf", net.op(scope, "Div", x, net.constant(scope, 2**0.5)))
    x = net.op(scope, "Mul", x, net.op(scope, "Add", erf, net.constant(scope, 1.0)))
    return net.op(scope, "Mul", x, net.constant(scope, 0.5))
