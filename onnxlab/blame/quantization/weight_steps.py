"""The weights of a quantized piece: how coarse their steps are, and what finer ones would give."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxlab.blame.pieces import Piece, Side
from onnxlab.blame.quantization.squared_error import mean_square
from onnxlab.graph import Node
from onnxlab.graph.ops import operators
from onnxlab.graph.ops.quantization import quantization
from onnxlab.graph.storage import weights

_PACKED = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "QEmbedLayerNormalization")
OPAQUE = ("QAttention", "DynamicQuantizeLSTM")  # These also quantize activations, out of sight.
_LARGEST_WEIGHT = 1 << 24  # elements that are read to see what a scale for each channel would give


class Weight(NamedTuple):
    """A's weight, and the mean square step of B's quantized form of it."""

    stored: weights.Weight
    channel_axis: int
    terms: int  # in the sum that makes each element of the result
    step_square: float
    has_one_scale: bool


def steps_of_stored(side: Side) -> Iterator[float]:
    """The mean square step of each quantized weight that a piece reads: a matrix, a table or a bias."""
    for node in side.working:
        if node.op in (*_PACKED, *OPAQUE):
            yield math.inf
        slots = [each.data for each in operators.quantized_operands(node)] or (
            [0] if node.op == "Gather" else []
        )
        for name in map(node.input, slots):
            if name in node.scope.weights and (found := quantization(side.model, name)):
                yield mean_square(found.scale)


def weight_of(piece: Piece) -> Weight | None:
    """The weight of a Conv, MatMul or Gemm that B has quantized and A has not."""
    node_a, node_b = piece.a.principal, piece.b.principal
    if not (node_a and node_b and node_a.op in ("Conv", "MatMul", "Gemm")):
        return None
    stored = node_a.scope.weights.get(node_a.inputs[1])
    if stored is None or len(stored.dims) < 2 or weights.unread(stored) or not math.prod(stored.dims):
        return None
    if (scales := _weight_scales(piece.b, node_b)) is None:
        return None
    axis = 0 if node_a.op == "Conv" or node_a.attributes.get("transB") else len(stored.dims) - 1
    terms = stored.dims[-2] if node_a.op == "MatMul" else math.prod(stored.dims) // stored.dims[axis]
    return Weight(stored, axis, terms, mean_square(scales), scales.size == 1)


def _weight_scales(side: Side, node: Node) -> np.ndarray | None:
    if node.op == "MatMulNBits":
        stored = node.scope.weights.get(node.inputs[2])
        return None if stored is None or weights.unread(stored) else next(weights.chunks(stored))
    slots = operators.quantized_operands(node)
    name = node.inputs[slots[1].data if len(slots) > 1 else 1] if len(node.inputs) > 1 else ""
    producer = node.scope.producers.get(name)
    if producer and producer.op == "DequantizeLinear":
        name = producer.inputs[0]
    found = quantization(side.model, name)
    return found.scale if found else None


def per_channel_gain(weight: Weight) -> float:
    """The share of the weight's squared rounding error that is gone when each channel has its own scale."""
    if math.prod(weight.stored.dims) > _LARGEST_WEIGHT:
        return 0.0
    values = weights.to_array(weight.stored)
    others = tuple(axis for axis in range(values.ndim) if axis != weight.channel_axis)
    peaks = np.maximum(values.max(others), -values.min(others)).astype(np.float64)
    return 1 - mean_square(peaks) / peaks.max() ** 2 if peaks.max() > 0 else 0.0
