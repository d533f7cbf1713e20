"""Tell the layers that make error from those that only pass it on, and put the worst first."""

from collections.abc import Mapping, Sequence

from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame.layer import BREAKING, Layer, Status
from onnxlab.blame.measuring.measure import Measurement
from onnxlab.blame.pairing.pair_refinement import RefinedPairs
from onnxlab.blame.pieces import Piece
from onnxlab.blame.quantization import error_sources
from onnxlab.graph.ops import types
from onnxlab.wording import quote

_BROUGHT_ON = "the first NaN or infinity, brought on by error from upstream"


def statuses(outcome: RefinedPairs) -> dict[Piece, Status]:
    by_pair = {piece.pair: measurement for piece, measurement in outcome.measured.items()}
    found = {piece: _status(piece, by_pair, piece in outcome.harmless) for piece in outcome.measured}
    cancelled = Status("cancelled", "B differs here, but makes up for that downstream")
    return found | dict.fromkeys(outcome.cancelled, cancelled)


def once_each(layers: Sequence[Layer]) -> list[Layer]:
    """The layers, with only one of those that have an error in the same tensor of A.

    That is the last, since the layer of a Q/DQ includes its operator, unless an earlier one is far worse.
    """
    blamed: dict[str, Layer] = {}
    for layer in (layer for layer in layers if layer.status.is_culprit):
        earlier = blamed.get(name := layer.piece.pair.name_a, layer)
        is_worse = _badness(earlier.measurement) > 2 * _badness(layer.measurement)
        blamed[name] = earlier if is_worse or earlier.status.word in BREAKING else layer
    return [
        layer for layer in layers if not layer.status.is_culprit or blamed[layer.piece.pair.name_a] is layer
    ]


def culprits(layers: Sequence[Layer]) -> list[Layer]:
    """First what the optimizers make, then faults, and last what quantization explains.

    Within each, what breaks comes first, in graph order, unless it is right on A's values.
    """
    breaking = [layer for layer in layers if layer.status.word in BREAKING]
    drifting = [layer for layer in layers if layer.status.word == "culprit"]
    drifting.sort(key=lambda layer: -_badness(layer.measurement))
    # A function that is called twice has two layers for each of its tensors.
    first: dict[object, Layer] = {}
    for layer in sorted((*breaking, *drifting), key=_kind):
        first.setdefault(layer.a.place, layer)
    return list(first.values())


def _kind(layer: Layer) -> tuple[bool, bool, bool]:
    return not layer.status.optimizer, layer.status.from_quantization, layer.status.detail == _BROUGHT_ON


def _badness(measurement: Measurement) -> float:
    return measurement.own.badness if measurement.own else 0


def _status(piece: Piece, measured: Mapping[TensorPair, Measurement], harmless: bool) -> Status:
    measurement = measured[piece.pair]
    if measurement.failure and _fails_on_bad_inputs(measurement, [measured[each] for each in piece.sources]):
        return Status("inherited", f"it is right on A's values, but {measurement.failure}")
    if measurement.failure:
        return Status("failed", measurement.failure)
    if harmless:
        return Status("harmless", "B differs here, but no output feels that")
    if fault := _fault(piece, measurement, [measured[source] for source in piece.sources]):
        span = len(piece.a.own_nodes)
        caveat = (
            f"the layer spans {span:,} nodes of A, and the cause may be in any of them" if span > 1 else ""
        )
        if not piece.a.nodes and not piece.quantized and piece.b.principal:
            caveat = f"only B has this {piece.b.principal.op}"
        return fault._replace(detail="; ".join(filter(None, (fault.detail, caveat))))
    if measurement.accumulated is None:
        return Status("uncaptured")
    word = "same" if measurement.accumulated.rounding else "inherited"
    return Status(word, "" if measurement.own else "its own error could not be measured")


def _fails_on_bad_inputs(measurement: Measurement, inputs: Sequence[Measurement]) -> bool:
    """Whether a piece fails only on what an earlier layer got wrong, such as a shape."""
    is_right = measurement.own is not None and measurement.own.rounding
    return is_right and any(each.accumulated and not each.accumulated.rounding for each in inputs)


def _fault(piece: Piece, measurement: Measurement, inputs: Sequence[Measurement]) -> Status | None:
    own, accumulated = measurement.own, measurement.accumulated
    if measurement.overflow:
        return Status("nonfinite", f"float16 overflows in {quote(measurement.overflow)}")
    if own and own.unmatched and error_sources.has_infinite_range(piece, own):
        detail = "it is quantized, but its range is infinite, as an attention mask's is; keep it in floats"
        return Status("nonfinite", detail, from_quantization=True)
    if own and own.unmatched:
        cause = "float16 overflow: " if own.dtype_b == "float16" and measurement.too_large else ""
        return Status(
            "nonfinite", f"{cause}NaN or infinity in {own.unmatched:,} places where the other side has none"
        )
    if own and own.problem == "shape":
        return Status("shape", f"{types.shape_text(own.shape_a)} in A, {types.shape_text(own.shape_b)} in B")
    if own and own.problem:
        return Status("type", f"{own.dtype_a} in A, {own.dtype_b} in B")
    inputs_are_finite = all(each.accumulated and not each.accumulated.unmatched for each in inputs)
    if accumulated and accumulated.unmatched and inputs_are_finite:
        return Status("nonfinite", _BROUGHT_ON)
    if not measurement.adds_error:
        return None
    if measurement.too_large:
        return Status("culprit", "A's values are too large for B's type, and are clamped")
    if breakdown := measurement.breakdown:
        return Status("culprit", breakdown.describe(), breakdown.is_expected)
    return Status("culprit")
