"""Normalisations over the last axis that exporters spell out in several nodes."""

from typing import NamedTuple

from onnxlab.rules.composing import joined, lines


class _Mean(NamedTuple):
    """One way to write a mean over the last axis, and when it is one."""

    op: str
    condition: str


_REDUCE = _Mean("ReduceMean<axes=$axes, keepdims=1>", "where last_axis(x, $axes)")
_POOL = _Mean("GlobalAveragePool", "where rank(x) == 3")  # as tf2onnx writes it

_ROOT = "padded = Add(variance, $epsilon)\nroot = Sqrt(padded)"
_SCALE_FITS = "where rank(scale) == 1, dim(scale, 0) > 1"
_LAYER_NORM = lines(
    _SCALE_FITS,
    "where shape(bias) == shape(scale)",
    "=>",
    "y = LayerNormalization<axis=-1, epsilon=$epsilon>(x, scale, bias)",
)


def _layer_norm(mean: _Mean, square: str, ending: str) -> str:
    moments = [f"mean = {mean.op}(x)", "centred = Sub(x, mean)", square, f"variance = {mean.op}(square)"]
    return lines(*moments, _ROOT, ending, mean.condition, _LAYER_NORM)


_POW, _MUL = "square = Pow(centred, 2)", "square = Mul(centred, centred)"
_DIVIDED = """
    normed = Div(centred, root)
    scaled = Mul(normed, scale)
    y = Add?(scaled, bias)"""
_TENSORFLOW = """
    inverse = Reciprocal(root)
    factor = Mul(inverse, scale)
    scaled = Mul(x, factor)
    moved = Mul(mean, factor)
    offset = Sub(bias, moved)
    y = Add(scaled, offset)"""
_KERAS = """
    # Keras makes each row a channel, and normalises those as a batch.
    rows = Reshape(x, [1, -1, ?, 1])
    mean = ReduceMean<axes=[0, 2, 3], keepdims=1>(rows)
    centred = Sub(rows, mean)
    total = ReduceSumSquare<axes=[0, 2, 3], keepdims=0>(centred)
    sizes = Shape(rows)
    reduced = Gather(sizes, [0, 2, 3])
    count = ReduceProd(reduced, ...)
    divisor = Cast(count)
    variance = Div(total, divisor)
    means = Squeeze(mean, ...)
    ones = Expand(1, ?)
    zeros = Expand(0, ?)
    normed = BatchNormalization<epsilon=$epsilon, training_mode=0>(rows, ones, zeros, means, variance)
    shape = Shape(x)
    narrow = Cast?(shape)
    wide = Cast?(narrow)
    restored = Reshape(normed, wide)
    scaled = Mul(restored, scale)
    y = Add?(scaled, bias)
    where dim(rows, 2) == dim(x, -1)"""

layer_norm = joined(
    "A layer norm over the last axis becomes one LayerNormalization node. It needs opset 17.",
    [
        _layer_norm(_REDUCE, _POW, _DIVIDED),
        _layer_norm(_REDUCE, _MUL, _DIVIDED),
        _layer_norm(_REDUCE, _MUL, _TENSORFLOW),
        _layer_norm(_POOL, _MUL, _TENSORFLOW),
        lines(_KERAS, _LAYER_NORM),
    ],
)


def _rms_norm(mean: _Mean, square: str, ending: str) -> str:
    return lines(
        "x = Cast?(given)",
        f"square = {square}",
        f"variance = {mean.op}(square)",
        _ROOT,
        ending,
        mean.condition,
        _SCALE_FITS,
        "where dtype(given) == dtype(scale), lossless(given, x)",
        'where op(x) != "Sub"  # which would be the rest of a layer norm',
        "=>",
        "y = SimplifiedLayerNormalization<axis=-1, epsilon=$epsilon, stash_type=1>(given, scale)",
    )


_SCALED = "narrowed = Cast?(normed)\ny = Mul(narrowed, scale)"
_RMS_ENDINGS = [
    lines("normed = Div(x, root)", _SCALED),
    lines("inverse = Div(1, root)", "normed = Mul(x, inverse)", _SCALED),
    lines("inverse = Reciprocal(root)", "normed = Mul(x, inverse)", _SCALED),
    "inverse = Reciprocal(root)\nfactor = Mul(inverse, scale)\ny = Mul(x, factor)",
]

rms_norm = joined(
    """
    An RMS norm over the last axis becomes the node that ONNX Runtime has for it in every opset.
    For a runtime that knows opset 23, write RMSNormalization instead.""",
    [
        *(_rms_norm(_REDUCE, square, end) for square in ("Pow(x, 2)", "Mul(x, x)") for end in _RMS_ENDINGS),
        *(_rms_norm(_POOL, "Mul(x, x)", ending) for ending in _RMS_ENDINGS[2:]),
    ],
)
