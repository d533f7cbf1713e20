"""Say where a quantised layer's own error comes from: its weights, its activations, or clipping.

Rounding and clipping of the result are measured. What an input's rounding does to a product is estimated:
rounding errors are independent, so their squares add up over the terms of each sum. The weights get the rest.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxlab.alignment.tensors.pairs import broadcast_parameters, dequantized, quantized
from onnxlab.blame import statistics
from onnxlab.blame.bench import Bench
from onnxlab.blame.capture import Capture
from onnxlab.blame.pieces import Piece, Side, quantises
from onnxlab.blame.statistics import Question
from onnxlab.graph import Node
from onnxlab.graph.ops import operators
from onnxlab.graph.ops.quantization import Quantization, quantization
from onnxlab.graph.storage import weights
from onnxlab.metrics import Gap
from onnxlab.runners.process import shelves
from onnxlab.runners.process.shelves import Held

_ROUNDING = 1 / 12  # the mean square of a rounding error, in steps
_ELEMENT_BY_ELEMENT = (
    "Add",
    "Sub",
    "Mul",
    "Gather",
)  # Each element of the result has one stored value in it.
_PACKED = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "QEmbedLayerNormalization")
_OPAQUE = ("QAttention", "DynamicQuantizeLSTM")  # These also quantise activations, out of sight.
_THINNING = 7  # Every seventh value of a weight says enough about its size.
_BEYOND = 4  # An error this many times the expected one is a fault, not quantisation.
_LARGEST_WEIGHT = 1 << 24  # elements that are read to see what a scale for each channel would give


@dataclass(frozen=True)
class Breakdown:
    """The shares of a layer's squared own error, which add up to 1."""

    weights: float
    activations: float
    clipping: float
    steps: float  # the largest own error, in quantisation steps; NaN where the result is not quantised
    is_expected: bool  # whether quantisation explains an error of this size
    per_channel_gain: float  # the share that a scale for each channel of the weight would remove
    is_known: bool = True  # whether the shares could be told apart

    def describe(self) -> str:
        if not self.is_expected:
            return "far more error than its quantisation explains: check its scales and stored values"
        if not self.is_known:
            return (
                "the error is from weights and activations, which this operator does not let one tell apart"
            )
        shares = {"weights": self.weights, "activations": self.activations, "clipping": self.clipping}
        causes = sorted(shares, key=lambda cause: -shares[cause])
        named = [f"{cause} ({shares[cause]:.0%})" for cause in causes if shares[cause] >= 0.2]
        return f"the error is from {' and '.join(named)}"


class _Coding(NamedTuple):
    """How a tensor is quantised. A dynamic quantiser has no `quantization`: it takes the tensor's range."""

    quantization: Quantization | None
    dtype: np.dtype


class _Request(NamedTuple):
    result: Question
    result_coding: _Coding | None
    operand: Held | None  # what the weight is applied to
    operand_coding: _Coding | None


class _Squares(NamedTuple):
    """The mean squares of a tensor, and of what rounding and clipping do to it."""

    signal: float = 1
    rounding: float = 0
    clipping: float = 0


class _Weight(NamedTuple):
    """A's weight, and the mean square step of B's quantised form of it."""

    stored: weights.Weight
    channel_axis: int
    terms: int  # in the sum that makes each element of the result
    step_square: float
    has_one_scale: bool


def break_down(
    bench: Bench,
    gaps: Mapping[Piece, Gap],
    run: Capture,
    wanted: Mapping[str, Held],
    in_a: Mapping[str, Held],
) -> dict[Piece, Breakdown]:
    """For the quantised pieces with an error, whose results `run` holds and should equal `wanted`."""
    pieces = [
        piece
        for piece, gap in gaps.items()
        if piece.quantised and not gap.rounding and math.isfinite(gap.rel_l2)
    ]
    requests = [_request(bench, piece, run, wanted, in_a) for piece in pieces]
    answers = bench.worker.call(_measure, requests)
    return {
        piece: _breakdown(piece, gaps[piece], request, *answer)
        for piece, request, answer in zip(pieces, requests, answers, strict=True)
    }


def has_infinite_range(piece: Piece, own: Gap) -> bool:
    """Whether a piece quantises infinite values, or has a scale that was calibrated on some."""
    names = [piece.pair.name_b, *piece.b.inner, *piece.b.needs]
    scales = (found.scale for name in names if (found := quantization(piece.b.model, name)))
    return piece.quantised and (own.nonfinite_a > 0 or any(not np.isfinite(scale).all() for scale in scales))


def per_channel_share(layers: Iterable[tuple[Gap, Breakdown]]) -> float:
    """The share of these layers' squared error that per-channel weights would remove."""
    squares = [(own.rel_l2**2, breakdown.per_channel_gain) for own, breakdown in layers]
    return sum(square * gain for square, gain in squares) / (sum(square for square, _ in squares) or 1)


def _request(
    bench: Bench, piece: Piece, run: Capture, wanted: Mapping[str, Held], in_a: Mapping[str, Held]
) -> _Request:
    pair, node_a = piece.pair, piece.a.principal
    result = Question(pair, wanted[pair.name_a], run.at(pair.name_b))
    operand = in_a.get(node_a.inputs[0]) if node_a and node_a.inputs else None
    return _Request(result, _result_coding(bench, piece), operand, _operand_coding(piece.b))


def _result_coding(bench: Bench, piece: Piece) -> _Coding | None:
    """How B's result is quantised, or was just before."""
    model, name = piece.b.model, piece.pair.name_b
    maker = model.main.producers[name]
    if maker.op == "DequantizeLinear" and maker.inputs[0] in piece.b.inner:
        source = model.main.producers[maker.inputs[0]]
        # What is only picked from a stored table has been rounded as a weight.
        found = None if source.op in operators.SELECTING else quantization(model, source.id)
        return _Coding(found, _integer_type(maker)) if found else None
    found = piece.pair.quantization_b or quantization(model, name)
    dtype = bench.dtype_b(piece.pair)
    return _Coding(found, dtype) if found and dtype.itemsize <= 2 and dtype != np.float16 else None


def _operand_coding(side: Side) -> _Coding | None:
    """How B quantises what goes into the piece's principal node, if it does that within the piece."""
    for node in side.working:
        if node.op in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul"):
            return _Coding(None, np.dtype(np.uint8))
        if node is side.principal:
            break
        if node.op == "QuantizeLinear" and (found := quantization(side.model, node.id)):
            return _Coding(found, _integer_type(node))
    return None


def _integer_type(converter: Node) -> np.dtype:
    """The type of a QuantizeLinear's result or a DequantizeLinear's input, which is its zero point's."""
    zero_point = converter.scope.weights.get(converter.inputs[2]) if len(converter.inputs) > 2 else None
    if zero_point is None or weights.unread(zero_point):
        return np.dtype(np.uint8)
    return weights.to_array(zero_point).dtype


def _breakdown(
    piece: Piece, own: Gap, request: _Request, result: _Squares, operand: _Squares, steps: float
) -> Breakdown:
    error = own.rel_l2**2 * result.signal
    weight, stored_steps = _weight(piece), list(_stored_steps(piece.b))
    rounding, clipping = result.rounding, result.clipping
    if weight and request.operand_coding:
        spread = weight.terms * _mean_square(next(weights.chunks(weight.stored))[::_THINNING])
        rounding, clipping = rounding + spread * operand.rounding, clipping + spread * operand.clipping
    if weight:
        of_stored = weight.terms * operand.signal * weight.step_square * _ROUNDING
    else:
        of_stored = sum(stored_steps) * _ROUNDING * (max(1, operand.signal) if _multiplies(piece) else 1)
    # The result's own rounding was measured, so it needs far less of a margin than the estimates do.
    measured = result.rounding + result.clipping
    limit = 2 * measured + _BEYOND**2 * (rounding + clipping - measured + of_stored)
    is_expected = error <= limit or not _is_predictable(piece, request)
    rest = max(0.0, error - rounding - clipping)
    of_weights, total = rest if weight or stored_steps else 0.0, rounding + clipping + rest
    if not 0 < total < math.inf:
        return Breakdown(0, 1, 0, steps, True, 0)
    gain = _per_channel_gain(weight) if weight and weight.has_one_scale and is_expected else 0
    shares = of_weights / total, (rounding + rest - of_weights) / total, clipping / total
    return Breakdown(
        *shares,
        steps,
        is_expected,
        gain * of_weights / total,
        all(node.op not in _OPAQUE for node in piece.b.working),
    )


def _multiplies(piece: Piece) -> bool:
    return piece.b.principal is not None and operators.family(piece.b.principal.op) == "Mul"


def _is_predictable(piece: Piece, request: _Request) -> bool:
    """Whether every rounding in a piece is accounted for, so that a larger error can be called a fault."""
    node, has_weight = piece.b.principal, _weight(piece) is not None
    if node is None or any(map(quantises, piece.a.working)):
        return False
    roundings = sum(each.op in ("QuantizeLinear", "DynamicQuantizeLinear") for each in piece.b.working)
    ends_dequantised = piece.b.model.main.producers[piece.pair.name_b].op == "DequantizeLinear"
    if roundings > ends_dequantised + bool(has_weight and request.operand_coding):
        return False
    return has_weight or operators.family(node.op) in _ELEMENT_BY_ELEMENT or not any(_stored_steps(piece.b))


def _stored_steps(side: Side) -> Iterator[float]:
    """The mean square step of each quantised weight that a piece reads: a matrix, a table or a bias."""
    for node in side.working:
        if node.op in (*_PACKED, *_OPAQUE):
            yield math.inf
        slots = [each.data for each in operators.quantized_operands(node)] or (
            [0] if node.op == "Gather" else []
        )
        for name in map(node.input, slots):
            if name in node.scope.weights and (found := quantization(side.model, name)):
                yield _mean_square(found.scale)


def _weight(piece: Piece) -> _Weight | None:
    """The weight of a Conv, MatMul or Gemm that B has quantised and A has not."""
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
    return _Weight(stored, axis, terms, _mean_square(scales), scales.size == 1)


def _weight_scales(side: Side, node: Node) -> np.ndarray | None:
    if node.op == "MatMulNBits":
        stored = node.scope.weights.get(node.inputs[2])
        return None if stored is None or weights.unread(stored) else next(weights.chunks(stored))
    slots = operators.quantized_operands(node)
    name = node.inputs[slots[1].data if len(slots) > 1 else 1] if len(node.inputs) > 1 else ""
    maker = node.scope.producers.get(name)
    if maker and maker.op == "DequantizeLinear":
        name = maker.inputs[0]
    found = quantization(side.model, name)
    return found.scale if found else None


def _per_channel_gain(weight: _Weight) -> float:
    """The share of the weight's squared rounding error that is gone when each channel has its own scale."""
    if math.prod(weight.stored.dims) > _LARGEST_WEIGHT:
        return 0.0
    values = weights.to_array(weight.stored)
    others = tuple(axis for axis in range(values.ndim) if axis != weight.channel_axis)
    peaks = np.maximum(values.max(others), -values.min(others)).astype(np.float64)
    return 1 - _mean_square(peaks) / peaks.max() ** 2 if peaks.max() > 0 else 0.0


def _mean_square(values: np.ndarray) -> float:
    flat = values.reshape(-1).astype(np.float64, copy=False)
    return float(np.einsum("i,i->", flat, flat)) / max(flat.size, 1)


def _measure(requests: Sequence[_Request]) -> list[tuple[_Squares, _Squares, float]]:
    """For each request, the squares of the result and of the operand, and the error in steps.

    In the worker.
    """
    answers = []
    for request in requests:
        wanted, made = request.result.values()
        coding, steps = request.result_coding, math.nan
        if coding and (found := coding.quantization) and found.fits(made.shape):
            if wanted.dtype.kind in "iu":  # Both sides hold integers, so a step is 1.
                steps, coding = float(np.abs(wanted.astype(np.int64) - made).max(initial=0)), None
            else:
                steps = statistics.largest_step(request.result, found)
        operand = (
            _squares(shelves.get(request.operand), request.operand_coding) if request.operand else _Squares()
        )
        answers.append((_squares(wanted, coding), operand, steps))
    return answers


def _squares(values: np.ndarray, coding: _Coding | None) -> _Squares:
    if not isinstance(values, np.ndarray) or values.dtype.kind in "OSU" or not values.size:
        return _Squares()
    with np.errstate(all="ignore"):
        signal = _mean_square(values)
        if coding is None or (coding.quantization and not coding.quantization.fits(values.shape)):
            return _Squares(signal)
        if coding.quantization is None:
            step = (max(float(values.max()), 0) - min(float(values.min()), 0)) / 255
            return _Squares(signal, step**2 * _ROUNDING)
        restored = dequantized(quantized(values, coding.quantization, coding.dtype), coding.quantization)
        errors = np.abs(values.astype(np.float64) - restored)
        clipped = errors > np.abs(broadcast_parameters(coding.quantization, values.shape)[0])
        return _Squares(signal, _mean_square(errors * ~clipped), _mean_square(errors * clipped))
