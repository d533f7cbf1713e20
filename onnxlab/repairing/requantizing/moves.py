"""What can be done for a quantized layer short of restoring it. A new move is one class, listed below."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from onnxlab.blame.quantization.error_sources import Breakdown
from onnxlab.repairing.requantizing.forms import Blocked
from onnxlab.repairing.requantizing.simulation import Recipe, Simulation

_WORTH = 0.9  # A move is kept if it leaves at most this share of the squared error.
_TERMS_PER_OUTLIER = 64
_SMALLEST_BLOCK = 16  # that MatMulNBits takes


class Move:
    how: ClassVar[str]  # its name in `Repair.restored`
    cause: ClassVar[str]  # the share of blame's `Breakdown` that it lowers

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        """The ways to change a recipe that are worth a try; none if the move does not suit the layer."""
        raise NotImplementedError


class PerChannel(Move):
    how, cause = "per-channel", "weights"

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if layer.form.has_channels and not recipe.per_channel:
            yield {"is_fresh": True, "per_channel": True}


class NoSaturation(Move):
    """Every weight that is rounded afresh leaves room for its neighbour."""

    how, cause = "no saturation", "saturation"

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if layer.may_saturate and not recipe.is_fresh:
            yield {"is_fresh": True}


class MovedOutliers(Move):
    how, cause = "outliers moved", "activations"

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if _takes_factor(layer):
            for migration in (0.5, 0.75):
                yield {"is_fresh": True, "per_channel": True, "migration": migration}


class FloatResult(Move):
    how, cause = "float result", "activations"

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if layer.form.round_trip:
            yield {"keeps_result": True}


class CorrectedBias(Move):
    how, cause = "bias corrected", ""  # It comes last, and takes what the others leave.

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if layer.form.bias and layer.is_real:
            yield {"corrects_bias": True}


class ErrorAwareRounding(Move):
    how, cause = "error-aware rounding", "weights"

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if isinstance(layer.form, Blocked):
            yield {"is_fresh": True, "feeds_back": True}


class FloatOutliers(Move):
    """For a term that is huge in both the data and the weight, so that moving it helps neither."""

    how, cause = "outliers in float", "activations"

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if _takes_factor(layer) and layer.form.last and (count := layer.terms // _TERMS_PER_OUTLIER):
            yield {"is_fresh": True, "per_channel": True, "outliers": count}


class SmallerBlock(Move):
    how, cause = "smaller block", "weights"

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if recipe.block_size > _SMALLEST_BLOCK:
            yield {"is_fresh": True, "block_size": max(recipe.block_size // 4, _SMALLEST_BLOCK)}


class EightBits(Move):
    how, cause = "8 bits", "weights"

    def changes(self, layer: Simulation, recipe: Recipe) -> Iterator[dict[str, Any]]:
        if recipe.bits < 8:
            yield {
                "how": (),
                "is_fresh": True,
                "feeds_back": False,
                "bits": 8,
                "block_size": layer.as_in_b.block_size,
            }


FREE: tuple[Move, ...] = (
    NoSaturation(),
    PerChannel(),
    MovedOutliers(),
    FloatResult(),
    ErrorAwareRounding(),
    CorrectedBias(),
)
# These add bytes, so each is a step of its own.
GROWING: tuple[Move, ...] = (FloatOutliers(), SmallerBlock(), EightBits())


def recipes(layer: Simulation, causes: Breakdown | None) -> Iterator[tuple[Recipe, float]]:
    """Ever better recipes with their errors, from B's own. The largest cause of error is met first."""
    best = layer.as_in_b, layer.error(layer.as_in_b)
    yield (last := best)
    for move in sorted(FREE, key=lambda move: -getattr(causes, move.cause, 0)):
        best = _tried(move, layer, *best)
    if best != last:
        yield (last := best)
    for move in GROWING:
        if (best := _tried(move, layer, *best)) != last:
            yield (last := best)


def _takes_factor(layer: Simulation) -> bool:
    """A static quantizer then needs a new range, which only real data can give."""
    form = layer.form
    return bool(form.unquantized) and form.has_channels and (layer.is_real or form.is_dynamic)


def _tried(move: Move, layer: Simulation, recipe: Recipe, error: float) -> tuple[Recipe, float]:
    options = [replace(recipe, **each) for each in move.changes(layer, recipe)]
    found, least = min(
        ((each, layer.error(each)) for each in options), key=lambda each: each[1], default=(recipe, error)
    )
    return (replace(found, how=(*found.how, move.how)), least) if least < _WORTH * error else (recipe, error)
