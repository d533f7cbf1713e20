"""Find the scale and zero point of a quantized tensor, from the nodes around it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import operators
from onnxlab.graph.storage import weights

_FURTHEST = 64  # tensors to look at


class Quantization(NamedTuple):
    """`real = (stored - zero_point) * scale`, with one scale in all, along `axis`, or per block along it."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None
    block_size: int

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether the scales are as many as a tensor of this shape needs."""
        if self.axis is None:
            return True
        if not -len(shape) <= self.axis < len(shape):
            return False
        if not self.block_size:
            return self.scale.size == shape[self.axis]
        blocks = list(shape)
        blocks[self.axis] = math.ceil(shape[self.axis] / self.block_size)
        return list(self.scale.shape) == blocks

    def parameters(self, shape: tuple[int, ...], dtype: type = np.float32) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point, shaped to broadcast against a tensor of a `shape` that fits."""

        def spread(parameter: np.ndarray) -> np.ndarray:
            parameter = parameter.astype(dtype)
            if self.axis is None:
                return parameter.reshape(())
            if self.block_size:
                return parameter.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
            return parameter.reshape([parameter.size, *[1] * len(shape[self.axis :][1:])])

        return spread(self.scale), spread(self.zero_point)

    def dequantize(self, stored: np.ndarray, dtype: type = np.float32) -> np.ndarray:
        """What DequantizeLinear makes of a tensor whose shape fits."""
        scale, zero_point = self.parameters(stored.shape, dtype)
        return np.asarray((stored.astype(dtype) - zero_point) * scale)

    def of_chunk(self, shape: tuple[int, ...], start: int, count: int) -> "Quantization":
        """That of `count` flattened elements from `start` on, in a tensor of a `shape` that fits."""
        if self.axis is None:
            return self
        inner, size = math.prod(shape[self.axis :][1:]), shape[self.axis]
        rows, offsets = np.divmod(np.arange(start, start + count), inner)
        which = rows % size  # the index of each element's scale
        if self.block_size:
            blocks = rows // size * self.scale.shape[self.axis] + which // self.block_size
            which = blocks * inner + offsets
        return Quantization(self.scale.reshape(-1)[which], self.zero_point.reshape(-1)[which], 0, 0)


def quantization(model: Model, name: str, scope: Scope | None = None) -> Quantization | None:
    """How an integer tensor or weight stands for real numbers; None when no constants say so."""
    scope = scope or model.main
    names = [name]
    for each in names:  # The list grows, since nodes that only select values keep their scale.
        for found in _stated(scope, each):
            if found and (each == name or found.axis is None):
                return found
        producer = scope.producers.get(each)
        nearby = _selected(scope, each)
        if producer and producer.op in traits.SELECTING:
            nearby += producer.inputs[:1]
        names += [other for other in nearby if other not in names][: _FURTHEST - len(names)]
    return None


def _selected(scope: Scope, name: str) -> list[str]:
    consumers = scope.consumers.get(name, ())
    return [node.id for node in consumers if node.op in traits.SELECTING and node.inputs[:1] == (name,)]


def _stated(scope: Scope, name: str) -> Iterator[Quantization | None]:
    """What the node that makes a tensor says about it, and then what its consumers say."""
    producer = scope.producers.get(name)
    if producer and (index := operators.result_scale(producer)) is not None:
        yield _read(
            producer, producer.input(index), producer.input(index + 1), producer.attributes.get("axis", 1)
        )
    for node in scope.consumers.get(name, ()):
        for place, (data, scale, zero) in enumerate(operators.quantized_operands(node)):
            if node.input(data) != name:
                continue
            if scale is not None:
                yield _read(node, node.input(scale), node.input(zero), _axis(node, place))
            elif zero is not None and place == 1:
                yield _read(node, _rescaling(node), node.input(zero), _axis(node, place))
            elif node.op in ("QLinearConv", "QGemm"):
                yield _of_bias(node)


def _axis(node: Node, place: int) -> int:
    """The axis along which an operand may have several scales. `place` is 0 for data and 1 for a weight."""
    if node.op == "DequantizeLinear":
        return node.attributes.get("axis", 1)
    if operators.family(node.op) == "Conv" or node.attributes.get("transB"):
        return 0
    return -1 if place else -2


def _rescaling(node: Node) -> str:
    """The weight's scale for MatMulInteger: it is in the factor that the result is multiplied by later."""
    scope, name = node.scope, node.id
    for _ in range(4):  # a Cast, and perhaps a bias, come first
        consumer = next(iter(scope.consumers.get(name, ())), None)
        if consumer is None or consumer.op not in ("Cast", "Add", "Mul"):
            break
        if consumer.op == "Mul":
            factor = scope.producers.get(next((other for other in consumer.inputs if other != name), ""))
            parts = factor.inputs if factor and factor.op == "Mul" else ()
            stored = [part for part in parts if _array(node, part) is not None]
            return stored[0] if len(stored) == 1 else ""
        name = consumer.id
    return ""


def _of_bias(node: Node) -> Quantization | None:
    """An integer bias has the product of the data's and the weight's scale."""
    data, weight = (_read(node, node.input(index), "", 0) for index in (1, 4))
    return weight._replace(scale=weight.scale * data.scale) if data and weight and data.axis is None else None


def _read(node: Node, scale_name: str, zero_name: str, axis: int) -> Quantization | None:
    scale = _array(node, scale_name)
    zero = _array(node, zero_name) if zero_name else np.zeros(())
    block_size = node.attributes.get("block_size", 0)
    if scale is None or zero is None or not scale.size or zero.size not in (1, scale.size):
        return None
    if not (isinstance(axis, int) and isinstance(block_size, int) and block_size >= 0):
        return None
    zero = np.broadcast_to(zero.reshape(-1), scale.size).reshape(scale.shape)
    return Quantization(scale, zero, axis if scale.size > 1 else None, block_size)


def stored_array(node: Node, name: str) -> np.ndarray | None:
    """The stored value of a tensor that a node can see, if it has one that can be read."""
    home = node.scope.home(name)
    weight = home.weights.get(name) if home else None
    return None if weight is None or weights.unread(weight) else weights.to_array(weight)


def _array(node: Node, name: str) -> np.ndarray | None:
    values = stored_array(node, name)
    return None if values is None or values.dtype.kind in "Oc" else values.astype(np.float64)
