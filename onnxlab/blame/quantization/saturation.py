"""uint8 × int8 saturation, computed in NumPy, so that the result is the same on every processor.

Without VNNI, x86 multiplies such integers with an instruction that adds each two neighbouring products in
16 bits, and clamps the sum. It works on the stored integers; zero points are taken off later.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto

from onnxlab.graph import Model, Node
from onnxlab.graph.ops import operators
from onnxlab.graph.ops.quantization import quantization, stored_array
from onnxlab.graph.storage import weights

REMEDY = (
    "That depends on the processor: x86 without VNNI does it. Quantize with reduce_range=True or with uint8 "
    "weights, or set the session entry session.x64quantprecision=1"
)

_LEAST, _MOST = -(1 << 15), (1 << 15) - 1
_PRODUCTS_AT_ONCE = 1 << 20


def saturation_error(data: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """What saturation adds to the integer product of uint8 `data` [M, K] and an int8 `weight` [K, N]."""
    error = np.zeros((len(data), weight.shape[1]), np.int64)
    paired = len(weight) // 2 * 2  # A last product has no neighbour, and fits alone.
    first, second = weight[0:paired:2], weight[1:paired:2]
    # 255 × 128 fits, so only two weights whose sum is beyond that can saturate. They are few.
    pairs, columns = np.divmod(
        np.flatnonzero(np.abs(np.add(first, second, dtype=np.int16)) > 128), weight.shape[1]
    )
    step = max(_PRODUCTS_AT_ONCE // max(len(data), 1), 1)
    for start in range(0, len(pairs), step):
        pair, column = pairs[start : start + step], columns[start : start + step]
        sums = data[:, 2 * pair] * first[pair, column].astype(np.int32)
        sums += data[:, 2 * pair + 1] * second[pair, column].astype(np.int32)
        rows, which = np.nonzero((sums < _LEAST) | (sums > _MOST))
        beyond = sums[rows, which]
        np.add.at(error, (rows, column[which]), beyond.clip(_LEAST, _MOST) - beyond)
    return error


class Product(NamedTuple):
    """A quantized MatMul, Gemm or Conv with stored int8 weights. It saturates only if its data is uint8."""

    op: str
    attributes: Mapping[str, Any]
    data: str  # the tensor that the weight is applied to
    data_scale: str | float  # its scale, or the tensor that holds it
    data_zero: int  # with which a Conv pads
    weight: weights.Weight
    weight_scale: np.ndarray

    @property
    def taps(self) -> list[str]:
        """The tensors whose values it takes to compute the saturation."""
        return [name for name in (self.data, self.data_scale) if isinstance(name, str)]

    @property
    def is_conv(self) -> bool:
        return self.op == "QLinearConv"

    @property
    def channels(self) -> int:
        """Of the result."""
        return self.weight.dims[0 if self.is_conv or self.attributes.get("transB") else 1]


def product_of(model: Model, node: Node) -> Product | None:
    """None for a node of the main graph that cannot saturate, or whose scales are not known."""
    slots = operators.quantized_operands(node)
    if len(slots) < 2 or not (operators.family(node.op) == "MatMul" or node.op == "QLinearConv"):
        return None
    data, name = node.input(slots[0].data), node.input(slots[1].data)
    weight = node.scope.weights.get(name)
    if weight is None or weights.unread(weight) or weights.element_type(weight) != TensorProto.INT8:
        return None
    if (len(weight.dims) != 2 and node.op != "QLinearConv") or not (coding := quantization(model, name)):
        return None
    producer = node.scope.producers.get(data)
    scale: str | float
    if node.op == "DynamicQuantizeMatMul":
        scale = math.nan  # It takes the range of its float data.
    elif slots[0].scale is not None:
        scale = node.input(slots[0].scale)
    elif producer and producer.op == "DynamicQuantizeLinear":
        scale = producer.outputs[1]
    elif stated := quantization(model, data):
        scale = float(stated.scale.flat[0])
    else:
        return None
    zero = stored_array(node, node.input(slots[0].zero_point))
    data_zero = 0 if zero is None else int(zero.flat[0])
    return Product(node.op, dict(node.attributes), data, scale, data_zero, weight, coding.scale.reshape(-1))


def real_error(
    product: Product, values: Mapping[str, np.ndarray], rows: np.ndarray, among: int
) -> np.ndarray | None:
    """What saturation adds to some `rows` of the result, in real numbers, with a column for each channel.

    `values` holds the product's `taps`. None if the data is not uint8, or the result has not `among` rows.
    """
    data, scale = values[product.data], np.ravel(values.get(str(product.data_scale), product.data_scale))
    if product.op == "DynamicQuantizeMatMul":
        data, scale = _quantized_by_range(data)
    if data.dtype != np.uint8 or scale.size != 1:
        return None
    weight, attributes = weights.to_array(product.weight), product.attributes
    if product.is_conv:
        if weight.shape[1] == 1 and attributes.get("group", 1) > 1:
            return None  # A depthwise kernel widens its products first.
        patches = windows(data, product.weight.dims[2:], attributes, product.data_zero)
        places = patches.shape[: data.ndim - 1]
        if math.prod(places) != among:
            return None
        matrices = _as_matrices(patches[np.unravel_index(rows, places)], weight)
    else:
        data = data.T if attributes.get("transA") else data
        weight = weight.T if attributes.get("transB") else weight
        if data.size != among * len(weight):
            return None
        matrices = [(data.reshape(-1, len(weight))[rows], weight)]
    error = np.hstack([saturation_error(*each) for each in matrices])
    return error * (scale * product.weight_scale * attributes.get("alpha", 1))


def _quantized_by_range(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What DynamicQuantizeLinear makes of a tensor, and the scale."""
    low, high = data.min(initial=0), data.max(initial=0)
    scale = (high - low) / 255 or 1
    return (np.rint(data / scale) + np.rint(-low / scale)).clip(0, 255).astype(np.uint8), np.ravel(scale)


def windows(
    data: np.ndarray, sizes: Sequence[int], attributes: Mapping[str, Any], padding: int
) -> np.ndarray:
    """A view of what each element of a convolution's result reads, as [N, *places, C, *kernel]."""
    kernel = np.array(sizes)
    data = data if attributes.get("channels_last") else np.moveaxis(data, 1, -1)
    strides, dilations = (attributes.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    spans = (kernel - 1) * dilations + 1
    before, after = np.reshape(attributes.get("pads") or [0] * 2 * len(kernel), (2, -1))
    if (mode := attributes.get("auto_pad")) in ("SAME_UPPER", "SAME_LOWER"):
        lengths = np.array(data.shape[1:-1])
        total = np.maximum((lengths - 1) // strides * strides + spans - lengths, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = total - before
    padded = np.pad(data, [(0, 0), *zip(before, after, strict=True), (0, 0)], constant_values=padding)
    view = sliding_window_view(padded, tuple(spans), tuple(range(1, len(kernel) + 1)))
    return view[:, *(slice(None, None, each) for each in (*strides, 1, *dilations))]


def _as_matrices(patches: np.ndarray, weight: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """A convolution of some windows as a matrix product for each group, with the channels innermost."""
    groups = patches.shape[1] // weight.shape[1]

    def flat(part: np.ndarray) -> np.ndarray:
        return np.moveaxis(part, 1, -1).reshape(len(part), -1)

    parts = zip(np.split(patches, groups, 1), np.split(weight, groups), strict=True)
    return [(flat(data), flat(filters).T) for data, filters in parts]
