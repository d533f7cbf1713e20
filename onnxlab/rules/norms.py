"""Normalisations over the last axes that exporters spell out in several nodes."""

from typing import NamedTuple

from onnxlab.rules.composing import NOT_DOUBLE, joined, lines


class _Mean(NamedTuple):
    """One way to write a mean over the last axes."""

    op: str
    condition: str  # when it is one
    axes: str
    first_axis: str


_REDUCE = _Mean("ReduceMean<axes=$axes, keepdims=1>", "last_axes(x, $axes)", "$axes", "Gather($axes, 0)")
_POOL = _Mean("GlobalAveragePool", "rank(x) == 3, last_axes(x, [-1])", "[-1]", "-1")  # as tf2onnx writes it

_ROOT = """
    padded = Add(variance, $epsilon)
    root = Sqrt(padded)
    where scalar(x, $epsilon)"""
_DIVIDED = "normed = Div({0}, root)"
_BY_INVERSE = [
    "inverse = Div(1, root)\nnormed = Mul({0}, inverse)",
    "inverse = Reciprocal(root)\nnormed = Mul({0}, inverse)",
]
_ONES = """
    $sizes = Shape<start=$axis>(x)
    scale = Expand(1, $sizes)  # where the norm has none"""


def _to_layer_norm(left: str, mean: _Mean, has_bias: bool = True) -> str:
    return lines(
        left,
        f"where along(x, {mean.axes}, scale)" + has_bias * f", along(x, {mean.axes}, bias)",
        NOT_DOUBLE,
        "=>",
        f"$axis = {mean.first_axis}",
        _ONES,
        f"y = LayerNormalization<axis=$axis, epsilon=$epsilon>(x, scale{has_bias * ', bias'})",
    )


def _layer_norm(mean: _Mean, square: str, ending: str, has_bias: bool = True) -> str:
    moments = [f"mean = {mean.op}(x)", "centred = Sub(x, mean)", square, f"variance = {mean.op}(square)"]
    return _to_layer_norm(lines(*moments, _ROOT, ending, f"where {mean.condition}"), mean, has_bias)


_POW, _MUL = "square = Pow(centred, 2)", "square = Mul(centred, centred)"
_AFFINE = "scaled = Mul?(normed, scale)\ny = Add?(scaled, bias)"
# PyTorch computes a part of a float16 norm in a wider type.
_WIDENED = "wide = Cast(centred)\nsquare = Pow(wide, 2)"
_NARROWED = """
    quotient = Div(wide, root)
    normed = Cast(quotient)
    where lossless(x, wide), not known_double(wide), dtype(normed) == dtype(x)"""
_TENSORFLOW = """
    inverse = Reciprocal(root)
    factor = Mul?(inverse, scale)
    scaled = Mul(x, factor)
    {}
    y = Add(scaled, offset)"""
_WITH_BIAS = "moved = Mul(mean, factor)\n    offset = Sub(bias, moved)"
_WITHOUT_BIAS = "negated = Neg(mean)\n    offset = Mul(negated, factor)"

_KERAS = """
    # Keras makes each row a channel, and normalises those as a batch.
    rows = Reshape(x, ?)
    mean = ReduceMean<axes=[0, 2, 3], keepdims=1>(rows)
    centred = Sub(rows, mean)
    total = ReduceSumSquare<axes=[0, 2, 3], keepdims=0>(centred)
    sizes = Shape(rows)
    reduced = Gather(sizes, [0, 2, 3])
    count = ReduceProd(reduced, ...)
    divisor = Cast(count)
    variance = Div(total, divisor)
    means = Squeeze(mean, ...)
    channels = BatchNormalization<epsilon=$epsilon, training_mode=0>(rows, ones, zeros, means, variance)
    where shape(rows) == [1, ?, ?, 1], dim(rows, 2) == dim(x, -1), dim(x, -1) > 1
    where filled(ones, 1), filled(zeros, 0)"""
_MEASURED = "narrow = Cast?(shape)\nwide = Cast?(narrow)\nnormed = Reshape(channels, wide)"
# The ways back to the shape of `x`: a fixed one, a measured one, and one measured before a Transpose.
_KERAS_ENDINGS = [
    "normed = Reshape(channels, $shape)\nwhere shape(normed) == shape(x)",
    lines("shape = Shape(x)", _MEASURED),
    lines(
        "x = Transpose<perm=$perm>(image)", "before = Shape(image)\nshape = Gather(before, $perm)", _MEASURED
    ),
]

layer_norm = joined(
    "A layer norm over the last axes becomes one LayerNormalization node. It needs opset 17.",
    [
        *(
            _layer_norm(_REDUCE, square, lines(ending.format("centred"), _AFFINE))
            for square in (_POW, _MUL)
            for ending in (_DIVIDED, *_BY_INVERSE)
        ),
        *(
            _layer_norm(_REDUCE, _POW, lines("again = Sub(x, mean)", ending.format("again"), _AFFINE))
            for ending in (_DIVIDED, *_BY_INVERSE)
        ),
        _layer_norm(_REDUCE, _WIDENED, lines(_NARROWED, _AFFINE)),
        *(
            _layer_norm(mean, _MUL, _TENSORFLOW.format(offset), has_bias=offset is _WITH_BIAS)
            for mean in (_REDUCE, _POOL)
            for offset in (_WITH_BIAS, _WITHOUT_BIAS)
        ),
        *(_to_layer_norm(lines(_KERAS, ending, _AFFINE), _POOL) for ending in _KERAS_ENDINGS),
    ],
)


def _rms_norm(mean: _Mean, square: str, ending: str) -> str:
    return lines(
        "wide = Cast?(x)",
        f"square = {square}",
        f"variance = {mean.op}(square)",
        _ROOT,
        ending,
        f"where {mean.condition}, along(x, {mean.axes}, scale)",
        "where floating(x), dtype(y) == dtype(x), lossless(x, wide), not known_double(wide)",
        'where op(x) != "Sub"  # which would be the rest of a layer norm',
        NOT_DOUBLE,
        "=>",
        f"$axis = {mean.first_axis}",
        "" if ending is _REORDERED else _ONES,
        "y = SimplifiedLayerNormalization<axis=$axis, epsilon=$epsilon, stash_type=1>(x, scale)",
    )


_SCALED = "narrowed = Cast?(normed)\ny = Mul?(narrowed, scale)"
_RMS_ENDINGS = [lines(ending.format("wide"), _SCALED) for ending in (_DIVIDED, *_BY_INVERSE)]
# T5 multiplies the narrow input by the wide inverse, so the exporter casts it a second time.
_T5_ENDINGS = [lines("again = Cast(x)", ending.format("again"), _SCALED) for ending in _BY_INVERSE]
_REORDERED = "inverse = Reciprocal(root)\nfactor = Mul(inverse, scale)\ny = Mul(wide, factor)"

rms_norm = joined(
    """
    An RMS norm over the last axes becomes the node that ONNX Runtime has for it in every opset.
    For a runtime that knows opset 23, write RMSNormalization instead.""",
    [
        *(_rms_norm(_REDUCE, "Pow(wide, 2)", ending) for ending in (*_RMS_ENDINGS, *_T5_ENDINGS, _REORDERED)),
        *(_rms_norm(_REDUCE, "Mul(wide, wide)", ending) for ending in (*_RMS_ENDINGS, _REORDERED)),
        *(_rms_norm(_POOL, "Mul(wide, wide)", ending) for ending in (_RMS_ENDINGS[-1], _REORDERED)),
    ],
)
