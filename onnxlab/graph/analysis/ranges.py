"""The values that each tensor can hold, by interval arithmetic. A range may be too wide, never too narrow.

That holds, rounding included, for every run in which no NaN arises, no empty tensor is reduced, and no 64-bit
integer without known limits overflows.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import ml_dtypes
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
    **dict.fromkeys(("Softmax", "Hardmax", "HardSigmoid", "Xor", "IsNaN", "IsInf"), _TRUTH),
    **dict.fromkeys(("Sin", "Cos", "Erf", "Softsign", "LpNormalization"), Range(-1, 1)),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin", "NonZero"), Range(0)),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), Range(0)),
    **dict.fromkeys(("Gelu", "QuickGelu", "Mish", "HardSwish"), Range(-0.375)),
    "LogSoftmax": Range(high=0),
}
_MAY_ADD_ZEROS = {"Pad", "Trilu", "AveragePool", "CenterCropPad"}
_CORRECTLY_ROUNDED = {"Add", "Sub", "Mul", "Div", "Cast"}
_KERNEL_ULPS = 8  # Other kernels approximate their function, or sum a few terms.


class Ranges:
    """The ranges of one model's tensors, when its inputs keep to those `given` by name."""

    def __init__(self, model: Model, given: Mapping[str, Range] | None = None) -> None:
        self._model = model
        self._known: dict[Value, Range] = {(model.main, name): each for name, each in (given or {}).items()}
        self._calls: dict[tuple[Scope, tuple[Range, ...]], list[Range]] = {}
        self._running: set[Scope] = set()
        with np.errstate(all="ignore"):
            self._visit(model.main)
        # A function's own tensors differ from call to call, and hold only those of the last one by now.
        self._known = {value: each for value, each in self._known.items() if value[0].top is model.main}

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
            with suppress(LookupError, TypeError, ValueError):  # A malformed node may give anything.
                for name, found in zip(node.outputs, self._results(node), strict=False):
                    self._known[scope, name] = found

    def _results(self, node: Node) -> list[Range]:
        if function := flow.callee(self._model, node):
            return self._call(function, tuple(self.of(name, node.scope) for name in node.inputs))
        if node.domain or not node.inputs or any(entry.ref_attr_name for entry in node.proto.attribute):
            return []
        if node.op == "If":
            branches = ([self.of(name, body) for name in body.outputs] for body in node.bodies.values())
            return list(map(_union, zip(*branches, strict=True)))
        if node.op in ("Loop", "Scan"):  # What it carries is what it was given, or what a trip has made.
            body, is_loop = node.bodies["body"], node.op == "Loop"
            given = node.inputs[2:] if is_loop else node.inputs[: -node.attributes["num_scan_inputs"]]
            carried = zip(given, body.outputs[is_loop:], strict=False)
            return [_union([self.of(first, node.scope), self.of(last, body)]) for first, last in carried]
        return [self._as_stored(node, self._result(node))] * (len(node.outputs) if node.op == "Split" else 1)

    def _call(self, function: Scope, given: tuple[Range, ...]) -> list[Range]:
        if (function, given) not in self._calls and function not in self._running:
            self._running.add(function)
            for scope in function.walk():
                for name in scope.defined:
                    self._known.pop((scope, name), None)
            self._known |= {
                (function, name): each for name, each in zip(function.inputs, given, strict=False)
            }
            self._visit(function)
            self._calls[function, given] = [self.of(name, function) for name in function.outputs]
            self._running.remove(function)
        return self._calls.get((function, given), [])

    def _as_stored(self, node: Node, exact: Range) -> Range:
        """What becomes of a range in the result's type, in which floats round and integers wrap around."""
        if exact == Range() or traits.has(node.op, Trait.MOVES | Trait.COMPARES):
            return exact
        if (dtype := self._dtype(node)) is None:
            return exact if traits.has(node.op, Trait.EXACT) and node.op not in ("Neg", "Abs") else Range()
        if elements.kind(dtype) == "int":
            least, greatest = elements.extremes(dtype)
            ends = [end for end in exact if math.isfinite(end) or dtype != np.int64]
            return exact if all(least <= end <= greatest for end in ends) else Range(least, greatest)
        if elements.kind(dtype) != "float":
            return exact
        if node.op not in _CORRECTLY_ROUNDED and traits.rounds(node):
            exact = _blurred(node, exact, ml_dtypes.finfo(dtype))
        # Rounding keeps the order of numbers, but a runtime may also keep more digits than the type has.
        return Range.around([*exact, *np.array(exact).astype(dtype).astype(float)])

    def _dtype(self, node: Node) -> np.dtype | None:
        element_type = types.element_type(self._model.type_of(node.id, node.scope))
        if not element_type and node.op == "Cast":
            element_type = node.attributes["to"]
        return helper.tensor_dtype_to_np_dtype(element_type) if element_type else None

    def _result(self, node: Node) -> Range:
        op, attributes = node.op, node.attributes
        if (sizes := self._sizes(node)) is not None and not np.isnan(sizes).any():
            return Range.around(sizes.ravel())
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
        if op == "Equal":
            (y,) = rest
            return Range(x.low == x.high == y.low == y.high, x.low <= y.high and y.low <= x.high)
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
        if op in _MAY_ADD_ZEROS:
            filler = rest[1] if node.input(2) else Range(*[attributes.get("value", 0)] * 2)
            return _union([x, filler])
        if traits.has(op, Trait.MOVES) and not (op == "Dropout" and node.input(2)):  # Training scales.
            return _union(each for position, each in enumerate([x, *rest]) if traits.passes(node, position))
        return x if op == "TopK" or traits.has(op, Trait.POOLS) else Range()

    def _sizes(self, node: Node | None) -> np.ndarray | None:
        """What a node reads from a shape, with NaN for the sizes that are not fixed."""
        if node is None or node.op not in ("Shape", "Size", "Gather"):
            return None
        if node.op == "Gather":
            source = node.scope.producer(node.inputs[0])
            sizes = self._sizes(source) if source and source.op == "Shape" else None
            places = None if sizes is None else constants.small_value(self._model, node.inputs[1], node.scope)
            return None if sizes is None or places is None else sizes[places]
        if (shape := self._model.shape_of(node.inputs[0], node.scope)) is None:
            return None
        sizes = np.array([size if isinstance(size, int) else math.nan for size in shape])
        start, end = node.attributes.get("start"), node.attributes.get("end")
        return np.asarray(sizes.prod()) if node.op == "Size" else sizes[start:end]

    def _is_float(self, node: Node) -> bool:
        return "float" in types.dtype_name(types.element_type(self._model.type_of(node.id, node.scope)))

    def _normalized(self, node: Node) -> Range:
        """Of n numbers with a variance of 1, none is further than √n from their mean."""
        scale = math.prod(
            size for size in self._model.shape_of(node.inputs[1], node.scope) or () if isinstance(size, int)
        )
        shape = self._model.shape_of(node.inputs[0], node.scope) or (None,)
        sizes = shape[node.attributes["axis"] :]
        is_static = all(isinstance(size, int) for size in sizes)
        if not (is_static or (node.attributes["axis"] == -1 and scale > 1)):
            return Range()
        reach = math.sqrt(max(scale, math.prod(size for size in sizes if isinstance(size, int))))
        scaled = _binary(np.multiply, Range(-reach, reach), self.of(node.inputs[1], node.scope))
        return _binary(np.add, scaled, self.of(node.inputs[2], node.scope) if node.input(2) else _ZERO)

    def _weighted(self, node: Node) -> Range:
        x, attributes = self.of(node.inputs[0], node.scope), node.attributes
        stored = self._model.constant(node.inputs[1], node.scope)
        if x == Range() or (stored is not None and weights.unread(stored)):
            return Range()
        matrix = (
            constants.small_value(self._model, node.inputs[1], node.scope)
            if stored is None
            else weights.to_array(stored)
        )
        if matrix is None:
            return Range()
        matrix = matrix.astype(np.float32, copy=False)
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
        # Large terms may cancel, and each leaves its own rounding in the sum.
        steps = matrix.size // max(up.size, 1) * float(np.finfo(np.float32).eps)
        slack = float(times(np.array(max(map(abs, x))), steps * np.max(up - down)))
        sums = Range(sums.low - slack * (sums.low != 0), sums.high + slack * (sums.high != 0))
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


def _blurred(node: Node, x: Range, floats: np.finfo) -> Range:
    """With room for a kernel's error. ONNX Runtime's Tanh passes 1, but no kernel makes a square negative."""
    if node.op == "LayerNormalization":
        size = max(map(abs, x))
    else:
        size = float(traits.has(node.op, Trait.ADDS_ONE) or node.op == "Log")
    error, tiny = _KERNEL_ULPS * float(floats.eps), float(floats.tiny)
    low, high = (error * max(abs(end), size) + tiny if math.isfinite(end + size) else 0 for end in x)
    keeps_sign = node.op not in ("Log", "LayerNormalization")
    return Range(
        max(x.low - low, 0) if keeps_sign and x.low >= 0 else x.low - low,
        min(x.high + high, 0) if keeps_sign and x.high <= 0 else x.high + high,
    )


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
