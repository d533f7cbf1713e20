"""Tell the layers that make error from those that only pass it on."""

from collections.abc import Collection, Sequence

from onnxlab.blame.layer import Layer
from onnxlab.graph.ops import types
from onnxlab.wording import quote

_BREAKING = ("failed", "shape", "type", "nonfinite")  # these come first, in graph order


def rank(layers: Sequence[Layer], outputs: Collection[str]) -> list[Layer]:
    """Give every layer its status, and return the culprits, worst first. `outputs` are B's."""
    harmless = _harmless(layers, outputs)
    for layer in layers:
        layer.status, layer.detail = _status(layer, layer in harmless)
    breaking = [layer for layer in layers if layer.status in _BREAKING]
    drifting = [layer for layer in layers if layer.status == "culprit"]
    return breaking + sorted(drifting, key=lambda layer: -layer.own.badness if layer.own else 0)


def _status(layer: Layer, harmless: bool) -> tuple[str, str]:
    gap, own = layer.gap, layer.own
    if layer.failure:
        return "failed", layer.failure
    if layer.overflow:
        return "nonfinite", f"float16 overflows in {quote(layer.overflow)}"
    if own and own.unmatched:
        cause = "float16 overflow: " if own.dtype_b == "float16" and layer.unfit else ""
        return (
            "nonfinite",
            f"{cause}NaN or infinity in {own.unmatched:,} places where the other side has none",
        )
    # A value that B clamps to fit its type, to no effect, is an attention mask or the like.
    if layer.cancelled or (layer.unfit and harmless and _adds_error(layer)):
        return "cancelled", "B differs here, but the difference cancels out downstream"
    if own and own.problem == "shape":
        return "shape", f"{types.shape_text(own.shape_a)} in A, {types.shape_text(own.shape_b)} in B"
    if own and own.problem:
        return "type", f"{own.dtype_a} in A, {own.dtype_b} in B"
    if gap and gap.unmatched and all(each.gap and not each.gap.unmatched for each in layer.inputs):
        return "nonfinite", "the first NaN or infinity, brought on by error from upstream"
    if _adds_error(layer):
        return "culprit", "A's values are too large for B's type, and are clamped" if layer.unfit else ""
    if gap is None:
        return "uncaptured", ""
    return ("same" if gap.rounding else "inherited"), "" if own else "its own error could not be measured"


def _adds_error(layer: Layer) -> bool:
    own = layer.own
    if own is None or own.rounding:
        return False
    # Equal from equal. The cut run differs only where the CPU had kept float16 values in float32.
    if all(each.gap and each.gap.equal for each in (layer, *layer.inputs)):
        return False
    # A value on the edge between two quantisation steps goes either way at the slightest rounding.
    return not (not own.bits and layer.steps <= 1 and own.rel_l2 < 1e-3)


def _harmless(layers: Sequence[Layer], outputs: Collection[str]) -> set[Layer]:
    """The layers whose difference dies out on every path to the outputs."""
    harmless, felt = set(), set()
    for layer in reversed(layers):
        if (layer.gap and layer.gap.rounding) or not (layer.name_b in outputs or layer in felt):
            harmless.add(layer)
        else:
            felt.update(layer.inputs)
    return harmless
