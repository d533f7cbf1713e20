"""Say where a quantized layer's own error comes from: its weights, its activations, clipping or saturation.

Rounding and clipping of the result are measured. What an input's rounding does to a product is estimated:
rounding errors are independent, so their squares add up over the terms of each sum. Saturation is computed.
The weights get the rest.
"""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

import numpy as np

from onnxlab.blame.measuring.capture import Capture
from onnxlab.blame.measuring.statistics import Question
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner
from onnxlab.blame.pieces import Piece, Side, quantizes
from onnxlab.blame.quantization import saturation
from onnxlab.blame.quantization.squared_error import (
    ROUNDING,
    Coding,
    Request,
    Squares,
    mean_square,
    measure_squares,
    saturated_share,
)
from onnxlab.blame.quantization.weight_steps import OPAQUE, per_channel_gain, steps_of_stored, weight_of
from onnxlab.graph import Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import operators
from onnxlab.graph.ops.quantization import quantization
from onnxlab.graph.storage import weights
from onnxlab.metrics import Gap
from onnxlab.runners.process.tensor_store import Held

# Each element of these operators' results has one stored value in it.
_ELEMENT_BY_ELEMENT = ("Add", "Sub", "Mul", "Gather")
_THINNING = 7  # Every seventh value of a weight says enough about its size.
_NAMED = 0.2  # the share of an error from which its cause is worth a mention
_BEYOND = 4  # An error this many times the expected one is a fault, not quantization.


@dataclass(frozen=True)
class Breakdown:
    """The shares of a layer's squared own error, which add up to 1."""

    weights: float
    activations: float
    clipping: float
    steps: float  # the largest own error, in quantization steps; NaN where the result is not quantized
    is_expected: bool  # whether quantization explains an error of this size
    per_channel_gain: float  # the share that a scale for each channel of the weight would remove
    is_known: bool = True  # whether the shares could be told apart
    saturation: float = 0
    unexplained: float = 0  # the share beyond what rounding and clipping should make

    @property
    def saturates(self) -> bool:
        return self.saturation >= _NAMED

    def describe(self) -> str:
        if self.saturates:
            return (
                f"uint8 × int8 saturation makes {self.saturation:.0%} of the error, as pairs of products "
                f"overflow 16 bits. {saturation.REMEDY}"
            )
        if not self.is_expected:
            return "far more error than its quantization explains: check its scales and stored values"
        if not self.is_known:
            return (
                "the error is from weights and activations, which this operator does not let one tell apart"
            )
        shares = {"weights": self.weights, "activations": self.activations, "clipping": self.clipping}
        causes = sorted(shares, key=lambda cause: -shares[cause])
        named = [f"{cause} ({shares[cause]:.0%})" for cause in causes if shares[cause] >= _NAMED]
        return f"the error is from {' and '.join(named)}"


def break_down(
    subgraphs: SubgraphRunner,
    gaps: Mapping[Piece, Gap],
    run: Capture,
    held: Set[str],
    wanted: Mapping[str, Held],
    in_a: Mapping[str, Held],
) -> dict[Piece, Breakdown]:
    """For the quantized pieces with an error, whose results `run` holds and should equal `wanted`.

    `held` are all the tensors that it holds.
    """
    pieces = [
        piece
        for piece, gap in gaps.items()
        if piece.quantized and not gap.rounding and math.isfinite(gap.rel_l2)
    ]
    requests = [_request(subgraphs, piece, run, wanted, in_a) for piece in pieces]
    answers = subgraphs.worker.call(measure_squares, requests)
    found = {}
    for piece, request, answer in zip(pieces, requests, answers, strict=True):
        found[piece] = _breakdown(piece, gaps[piece], request, *answer)
        product = piece.b.product
        if product and found[piece].unexplained >= _NAMED and held >= set(product.taps):
            tapped = {name: run.at(name) for name in product.taps}
            if (share := subgraphs.worker.call(saturated_share, request, product, tapped)) >= _NAMED:
                found[piece] = _breakdown(piece, gaps[piece], request, *answer, share)
    return found


def taps(piece: Piece) -> list[str]:
    """B's tensors besides its result that it takes to break a piece's error down."""
    return piece.b.product.taps if piece.b.product else []


def has_infinite_range(piece: Piece, own: Gap) -> bool:
    """Whether a piece quantizes infinite values, or has a scale that was calibrated on some."""
    names = [piece.pair.name_b, *piece.b.inner, *piece.b.needs]
    scales = (found.scale for name in names if (found := quantization(piece.b.model, name)))
    return piece.quantized and (own.nonfinite_a > 0 or any(not np.isfinite(scale).all() for scale in scales))


def per_channel_share(layers: Iterable[tuple[Gap, Breakdown]]) -> float:
    """The share of these layers' squared error that per-channel weights would remove."""
    squares = [(own.rel_l2**2, breakdown.per_channel_gain) for own, breakdown in layers]
    return sum(square * gain for square, gain in squares) / (sum(square for square, _ in squares) or 1)


def _request(
    subgraphs: SubgraphRunner,
    piece: Piece,
    run: Capture,
    wanted: Mapping[str, Held],
    in_a: Mapping[str, Held],
) -> Request:
    pair, node_a = piece.pair, piece.a.principal
    result = Question(pair, wanted[pair.name_a], run.at(pair.name_b))
    operand = in_a.get(node_a.inputs[0]) if node_a and node_a.inputs else None
    return Request(result, _result_coding(subgraphs, piece), operand, _operand_coding(piece.b))


def _result_coding(subgraphs: SubgraphRunner, piece: Piece) -> Coding | None:
    """How B's result is quantized, or was just before."""
    model, name = piece.b.model, piece.pair.name_b
    producer = model.main.producers[name]
    if producer.op == "DequantizeLinear" and producer.inputs[0] in piece.b.inner:
        source = model.main.producers[producer.inputs[0]]
        # What is only picked from a stored table has been rounded as a weight.
        found = None if source.op in traits.SELECTING else quantization(model, source.id)
        return Coding(found, _integer_type(producer)) if found else None
    found = piece.pair.quantization_b or quantization(model, name)
    dtype = subgraphs.dtype_b(piece.pair)
    return Coding(found, dtype) if found and dtype.itemsize <= 2 and dtype != np.float16 else None


def _operand_coding(side: Side) -> Coding | None:
    """How B quantizes what goes into the piece's principal node, if it does that within the piece."""
    for node in side.working:
        if node.op in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul"):
            return Coding(None, np.dtype(np.uint8))
        if node is side.principal:
            break
        if node.op == "QuantizeLinear" and (found := quantization(side.model, node.id)):
            return Coding(found, _integer_type(node))
    return None


def _integer_type(converter: Node) -> np.dtype:
    """The type of a QuantizeLinear's result or a DequantizeLinear's input, which is its zero point's."""
    zero_point = converter.scope.weights.get(converter.inputs[2]) if len(converter.inputs) > 2 else None
    if zero_point is None or weights.unread(zero_point):
        return np.dtype(np.uint8)
    return weights.to_array(zero_point).dtype


def _breakdown(
    piece: Piece,
    own: Gap,
    request: Request,
    result: Squares,
    operand: Squares,
    steps: float,
    saturated: float = 0,
) -> Breakdown:
    error = own.rel_l2**2 * result.signal * (1 - saturated)
    weight, stored_steps = weight_of(piece), list(steps_of_stored(piece.b))
    rounding, clipping = result.rounding, result.clipping
    if weight and request.operand_coding:
        spread = weight.terms * mean_square(next(weights.chunks(weight.stored))[::_THINNING])
        rounding, clipping = rounding + spread * operand.rounding, clipping + spread * operand.clipping
    if weight:
        of_stored = weight.terms * operand.signal * weight.step_square * ROUNDING
    else:
        of_stored = sum(stored_steps) * ROUNDING * (max(1, operand.signal) if _multiplies(piece) else 1)
    # The result's own rounding was measured, so it needs far less of a margin than the estimates do.
    measured = result.rounding + result.clipping
    limit = 2 * measured + _BEYOND**2 * (rounding + clipping - measured + of_stored)
    is_expected = error <= limit or not _is_predictable(piece, request, weight is not None)
    rest = max(0.0, error - rounding - clipping)
    of_weights, total = rest if weight or stored_steps else 0.0, rounding + clipping + rest
    if not 0 < total < math.inf:
        return Breakdown(0, 1 - saturated, 0, steps, True, 0, saturation=saturated)
    total += own.rel_l2**2 * result.signal * saturated
    gain = per_channel_gain(weight) if weight and weight.has_one_scale and is_expected else 0
    shares = of_weights / total, (rounding + rest - of_weights) / total, clipping / total
    return Breakdown(
        *shares,
        steps,
        is_expected,
        gain * of_weights / total,
        all(node.op not in OPAQUE for node in piece.b.working),
        saturated,
        max(0.0, rest - (of_stored if weight else 0)) / total,
    )


def _multiplies(piece: Piece) -> bool:
    return piece.b.principal is not None and operators.family(piece.b.principal.op) == "Mul"


def _is_predictable(piece: Piece, request: Request, has_weight: bool) -> bool:
    """Whether every rounding in a piece is accounted for, so that a larger error can be called a fault."""
    node = piece.b.principal
    if node is None or any(map(quantizes, piece.a.working)):
        return False
    roundings = sum(each.op in ("QuantizeLinear", "DynamicQuantizeLinear") for each in piece.b.working)
    ends_dequantized = piece.b.model.main.producers[piece.pair.name_b].op == "DequantizeLinear"
    if roundings > ends_dequantized + bool(has_weight and request.operand_coding):
        return False
    return has_weight or operators.family(node.op) in _ELEMENT_BY_ELEMENT or not any(steps_of_stored(piece.b))
