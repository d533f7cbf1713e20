"""The values that each tensor can hold, by interval arithmetic. A range may be too wide, never too narrow."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from onnxlab.graph.analysis import flow, traits
from onnxlab.graph.analysis.flow import Value
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.model import Model
from onnxlab.graph.ops import constants, types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights
from onnxlab.metrics import elements


class Range(NamedTuple):
    """Both ends are included."""

    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def around(cls, values: Iterable[float]) -> "Range":
        array = np.fromiter(values, float)
        return (
            cls() if not array.size or np.isnan(array).any() else cls(float(array.min()), float(array.max()))
        )


_ZERO, _TRUTH = Range(0, 0), Range(0, 1)
# Each is monotone on either side of zero.
_UNARY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Relu": lambda x: np.maximum(x, 0),
    "Exp": np.exp,
    "Log": lambda x: np.log(np.maximum(x, 0)),
    "Sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
    "Tanh": np.tanh,
    "Atan": np.arctan,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Sign": np.sign,
    "Not": lambda x: 1 - x,
}
# Each is monotone in one operand while the other stays as it is.
_BINARY: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": lambda x, y: np.where((x == 0) | (y == 0), 0, x * y),
    "Min": np.minimum,
    "Max": np.maximum,
    "And": np.minimum,
    "Or": np.maximum,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
_FIXED = {
    **dict.fromkeys(("Softmax", "Hardmax", "HardSigmoid", "Equal", "Xor", "IsNaN", "IsInf"), _TRUTH),
    **dict.fromkeys(("Sin", "Cos", "Erf", "Softsign", "LpNormalization"), Range(-1, 1)),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin", "NonZero"), Range(0)),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), Range(0)),
    **dict.fromkeys(("Gelu", "QuickGelu", "Mish", "HardSwish"), Range(-0.375)),
    "LogSoftmax": Range(high=0),
}
_WITHIN_OPERAND = {
    "ReduceMax",
    "ReduceMin",
    "ReduceMean",
    "MaxPool",
    "GlobalMaxPool",
    "GlobalAveragePool",
    "TopK",
}
_MAY_ADD_ZEROS = {"Pad", "Trilu", "AveragePool", "CenterCropPad"}


class Ranges:
    """The ranges of one model's tensors, when its inputs keep to those `given` by name."""

    def __init__(self, model: Model, given: Mapping[str, Range] | None = None) -> None:
        self._model = model
        self._known: dict[Value, Range] = {(model.main, name): each for name, each in (given or {}).items()}
        with np.errstate(all="ignore"):
            self._visit(model.main)

    def of(self, name: str, scope: Scope | None = None) -> Range:
        if (home := (scope or self._model.main).home(name)) is None:
            return Range()
        if (home, name) not in self._known:
            weight = self._model.constant(name, home)
            self._known[home, name] = Range() if weight is None else _of_weight(weight)
        return self._known[home, name]

    def _visit(self, scope: Scope) -> None:
        for node in scope.order:
            for body in node.bodies.values():
                self._visit(body)
            if node.op == "If":
                for position, value in enumerate(flow.results([node])):
                    ends = (self.of(body.outputs[position], body) for body in node.bodies.values())
                    self._known[value] = _union(ends)
            elif not node.domain and node.op != "Constant" and node.inputs:
                with suppress(LookupError, TypeError, ValueError):  # A malformed node may give anything.
                    made = node.outputs if node.op == "Split" else node.outputs[:1]
                    self._known |= dict.fromkeys(((scope, name) for name in made), self._result(node))

    def _result(self, node: Node) -> Range:
        op, attributes = node.op, node.attributes
        if op in _FIXED:
            return _FIXED[op]
        if op == "LSTM":
            return Range() if "activations" in attributes else Range(-1, 1)
        if op == "LayerNormalization":
            return self._normalized(node)
        if op in ("MatMul", "Gemm", "Conv"):
            return self._weighted(node)
        x, *rest = (self.of(name, node.scope) if name else Range() for name in node.inputs)
        if (op == "Mul" and len(set(node.inputs)) == 1) or (op == "Pow" and rest == [Range(2, 2)]):
            return _unary(np.square, x)
        if op in _UNARY:
            return _unary(_UNARY[op], x)
        if op in _BINARY:
            for other in rest:
                x = _binary(_BINARY[op], x, other)
            return x
        if op == "Div" and (rest[0].low > 0 or rest[0].high < 0) and self._is_float(node):
            return _binary(np.divide, x, rest[0])
        if op == "Clip":
            low = rest[0] if node.input(1) else Range(*[attributes.get("min", -math.inf)] * 2)
            high = rest[1] if node.input(2) else Range(*[attributes.get("max", math.inf)] * 2)
            return _binary(np.minimum, _binary(np.maximum, x, low), high)
        if op in ("ReduceSum", "CumSum"):
            return Range(0 if x.low >= 0 else -math.inf, 0 if x.high <= 0 else math.inf)
        if op == "Cast":
            return _cast(x, attributes["to"])
        if op in ("Concat", "Where"):
            return _union(rest if op == "Where" else [x, *rest])
        if op in _MAY_ADD_ZEROS:
            filler = rest[1] if node.input(2) else Range(*[attributes.get("value", 0)] * 2)
            return _union([x, filler])
        return x if op in _WITHIN_OPERAND or traits.has(op, Trait.MOVES) else Range()

    def _is_float(self, node: Node) -> bool:
        return "float" in types.dtype_name(types.element_type(self._model.type_of(node.id, node.scope)))

    def _normalized(self, node: Node) -> Range:
        """Of n numbers with a variance of 1, none is further than √n from their mean."""
        scale = self._model.constant(node.inputs[1], node.scope)
        shape = self._model.shape_of(node.inputs[0], node.scope) or (None,)
        sizes = shape[node.attributes["axis"] :]
        if scale is None or not (
            all(isinstance(size, int) for size in sizes) or node.attributes["axis"] == -1
        ):
            return Range()
        reach = math.sqrt(
            max(math.prod(scale.dims), math.prod(size for size in sizes if isinstance(size, int)))
        )
        scaled = _binary(np.multiply, Range(-reach, reach), self.of(node.inputs[1], node.scope))
        return _binary(np.add, scaled, self.of(node.inputs[2], node.scope) if node.input(2) else _ZERO)

    def _weighted(self, node: Node) -> Range:
        x, attributes = self.of(node.inputs[0], node.scope), node.attributes
        stored = self._model.constant(node.inputs[1], node.scope)
        if stored is None or weights.unread(stored) or x == Range():
            return Range()
        matrix = constants.value(self._model, node.inputs[1], node.scope).astype(np.float32, copy=False)
        if node.op == "Conv":
            x, terms = _union([x, _ZERO]), tuple(range(1, matrix.ndim))  # Its padding is zero.
        else:
            terms = (max(matrix.ndim - 2, 0) + attributes.get("transB", 0),)
        up, down = np.maximum(matrix, 0).sum(terms), np.minimum(matrix, 0).sum(terms)
        times, low, high = _BINARY["Mul"], np.array(x.low), np.array(x.high)
        sums = Range(
            float(np.min(times(up, low) + times(down, high))),
            float(np.max(times(up, high) + times(down, low))),
        )
        bias = self.of(node.inputs[2], node.scope) if node.input(2) else _ZERO
        alpha, beta = (Range(*[attributes.get(name, 1.0)] * 2) for name in ("alpha", "beta"))
        return _binary(np.add, _binary(times, sums, alpha), _binary(times, bias, beta))


def _of_weight(weight: weights.Weight) -> Range:
    if weights.unread(weight) or weights.element_type(weight) in (
        TensorProto.STRING,
        TensorProto.COMPLEX64,
        TensorProto.COMPLEX128,
    ):
        return Range()
    return Range.around(
        float(end) for chunk in weights.chunks(weight) if chunk.size for end in (chunk.min(), chunk.max())
    )


def _unary(function: Callable[[np.ndarray], np.ndarray], x: Range) -> Range:
    return Range.around(function(np.array([x.low, x.high, min(max(0, x.low), x.high)], float)))


def _binary(function: Callable[[np.ndarray, np.ndarray], np.ndarray], x: Range, y: Range) -> Range:
    corners = function(np.array(x, float)[:, None], np.array(y, float)).astype(float).reshape(-1)
    return Range.around(corners[~np.isnan(corners)])  # Such as ∞ − ∞, which the other corners enclose.


def _union(ranges: Iterable[Range]) -> Range:
    return Range.around(end for each in ranges for end in each)


def _cast(x: Range, element_type: int) -> Range:
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    if elements.kind(dtype) == "bool":
        return Range(x.low > 0 or x.high < 0, x != _ZERO)
    if elements.kind(dtype) != "int":
        return x
    least, greatest = elements.extremes(dtype)
    return _unary(np.trunc, x) if least <= x.low and x.high <= greatest else Range(least, greatest)
