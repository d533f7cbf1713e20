"""Rules that merge a layer with the nodes after it."""

from typing import NamedTuple

from onnxlab.rules.composing import joined, lines


class _Layer(NamedTuple):
    """A kind of layer that computes `bare` from `x` and the weight `w`."""

    old: str
    scaling: str  # makes `scaled`, which is `wide` with each output channel multiplied by `factor`
    own_bias: str  # makes `own`, which is `start` plus the layer's own bias
    new: str


# Without `perm`, Transpose reverses the axes. So this holds for a weight of any rank.
_FIRST_AXIS = "reversed = Transpose(wide)\nmultiplied = Mul(reversed, factor)\nscaled = Transpose(multiplied)"
_LAST_AXIS = "scaled = Mul(wide, factor)"
_BY_GROUP = """
    $sizes = Shape(w)
    $inputs = Shape<end=1>(w)
    $outputs = Shape<start=1, end=2>(w)
    $each = Div($inputs, $group)
    $groups = Reshape($group, [1])
    $weight_shape = Concat<axis=0>($groups, $each, $outputs, [-1])
    $factor_shape = Concat<axis=0>($groups, [1, -1, 1])
    grouped = Reshape(wide, $weight_shape)
    factors = Reshape(factor, $factor_shape)
    multiplied = Mul(grouped, factors)
    scaled = Reshape(multiplied, $sizes)"""
_ANY_BIAS = """
    wide_zeros = Sub(start, start)
    zeros = CastLike(wide_zeros, w)
    given = Sum(zeros, ...)  # the layer's bias, if it has one
    wide_bias = Cast<to=float64>(given)
    own = Add(start, wide_bias)"""
_GEMM_BIAS = "wide_bias = Cast<to=float64>(b)\nown = Add(start, wide_bias)"
_NO_BIAS = "own = start"

_LAYERS = [
    _Layer("bare = Conv<...>(x, w, ...)", _FIRST_AXIS, _ANY_BIAS, "y = Conv<...>(x, weight, bias)"),
    _Layer(
        """
        # tf2onnx writes a Conv1D as a Conv2D over one row.
        row = Conv<...>(x, w, ...)
        bare = Squeeze<axes=[2]>(row)
        where single_use(row)""",
        _FIRST_AXIS,
        _ANY_BIAS,
        "folded = Conv<...>(x, weight, bias)\ny = Squeeze<axes=[2]>(folded)",
    ),
    _Layer(
        "bare = ConvTranspose<group=$group, ...>(x, w, ...)",
        _BY_GROUP,
        _ANY_BIAS,
        "y = ConvTranspose<group=$group, ...>(x, weight, bias)",
    ),
    *(
        _Layer(
            f"bare = Gemm<transB={transposed}, beta=1, ...>{inputs}",
            _FIRST_AXIS if transposed else _LAST_AXIS,
            own_bias,
            f"y = Gemm<transB={transposed}, ...>(x, weight, bias)",
        )
        for transposed in (0, 1)
        for inputs, own_bias in (("(x, w)", _NO_BIAS), ("(x, w, b)\nwhere const(b)", _GEMM_BIAS))
    ),
    _Layer(
        "bare = MatMul(x, w)\nwhere rank(x) == 2, rank(w) == 2",
        _LAST_AXIS,
        _NO_BIAS,
        "y = Gemm(x, weight, bias)",
    ),
]


class _Norm(NamedTuple):
    """A way to write `y = (layer + start) * factor + shift`, with a float64 vector for each of the three."""

    left: str
    right: str


_NORMS = [
    _Norm(
        """
        y = BatchNormalization<epsilon=$epsilon, training_mode=0>(layer, gamma, beta, mean, variance)
        where const(gamma), const(beta), const(mean), const(variance), rank(gamma) == 1""",
        """
        wide_variance = Cast<to=float64>(variance)
        padded = Add(wide_variance, $epsilon)
        deviation = Sqrt(padded)
        factor = Div(wide_gamma, deviation)
        shift = Cast<to=float64>(beta)
        wide_mean = Cast<to=float64>(mean)
        start = Neg(wide_mean)""",
    ),
    _Norm(
        """
        # tf2onnx folds the statistics itself, and leaves a Mul and an Add.
        product = Mul(layer, gamma)
        y = Add(product, beta)
        where const(gamma), const(beta), single_use(product)
        where along(bare, [1], gamma), along(bare, [1], beta)""",
        """
        factor = Reshape(wide_gamma, [-1])
        wide_beta = Cast<to=float64>(beta)
        shift = Reshape(wide_beta, [-1])
        start = Mul(factor, 0)""",
    ),
]

_ADDED = "layer = Add?(bare, added)\nwhere const(added), along(bare, [1], added)"
_FOLDABLE = """
    where const(w), floating(w), not quantized(w), not quantized(gamma)
    where single_use(bare), single_use(layer)"""
_WIDENED = """
    # The new weights are computed in float64 and rounded once. In float16, even epsilon may be 0.
    wide = Cast<to=float64>(w)
    wide_gamma = Cast<to=float64>(gamma)"""
_WEIGHT_AND_BIAS = """
    added = 0  # where there is no such Add
    wide_added = Cast<to=float64>(added)
    extra = Reshape(wide_added, [-1])
    total = Add(own, extra)
    moved = Mul(total, factor)
    shifted = Add(moved, shift)
    weight = CastLike(scaled, w)
    bias = CastLike(shifted, w)"""


def _fold(layer: _Layer, norm: _Norm) -> str:
    left = lines(layer.old, _ADDED, norm.left, _FOLDABLE)
    return lines(left, "=>", _WIDENED, norm.right, layer.scaling, layer.own_bias, _WEIGHT_AND_BIAS, layer.new)


fold_batch_norm = joined(
    "A batch norm is folded into the weight and the bias of the layer before it.",
    [_fold(layer, norm) for norm in _NORMS for layer in _LAYERS],
)

gemm = joined(
    "A MatMul of two matrices and the Add of its bias become one Gemm.",
    [
        """
        product = MatMul(x, w)
        y = Add(product, b)
        where rank(x) == 2, rank(w) == 2, floating(w), single_use(product)
        where const(b), along(product, [1], b)
        =>
        y = Gemm(x, w, b)"""
    ],
)
