"""Rules that merge a layer with the nodes after it."""

from typing import NamedTuple

from onnxlab.rules.composing import joined, lines


class _Layer(NamedTuple):
    """A kind of layer that computes `bare` from `x` and the weight `w`."""

    old: str
    scaling: str  # makes `weight`, in which each output channel is multiplied by `factor`
    own_bias: str  # makes `own`, which is `start` plus the layer's own bias
    new: str


# Without `perm`, Transpose reverses the axes. So this holds for a weight of any rank.
_FIRST_AXIS = "reversed = Transpose(w)\nscaled = Mul(reversed, factor)\nweight = Transpose(scaled)"
_LAST_AXIS = "weight = Mul(w, factor)"
_BY_GROUP = """
    $sizes = Shape(w)
    $inputs = Shape<end=1>(w)
    $outputs = Shape<start=1, end=2>(w)
    $each = Div($inputs, $group)
    $groups = Reshape($group, [1])
    $weight_shape = Concat<axis=0>($groups, $each, $outputs, [-1])
    $factor_shape = Concat<axis=0>($groups, [1, -1, 1])
    grouped = Reshape(w, $weight_shape)
    factors = Reshape(factor, $factor_shape)
    scaled = Mul(grouped, factors)
    weight = Reshape(scaled, $sizes)"""
_ANY_BIAS = "own = Sum(start, ...)  # with the layer's bias, if it has one"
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
        for inputs, own_bias in (("(x, w)", _NO_BIAS), ("(x, w, b)\nwhere const(b)", "own = Add(start, b)"))
    ),
    _Layer(
        "bare = MatMul(x, w)\nwhere rank(x) == 2, rank(w) == 2",
        _LAST_AXIS,
        _NO_BIAS,
        "y = Gemm(x, weight, bias)",
    ),
]


class _Norm(NamedTuple):
    """A way to write `y = (layer + start) * factor + shift`, with a vector for each of the three."""

    left: str
    right: str


_NORMS = [
    _Norm(
        """
        y = BatchNormalization<epsilon=$epsilon, training_mode=0>(layer, gamma, shift, mean, variance)
        where const(gamma), const(shift), const(mean), const(variance), rank(gamma) == 1""",
        """
        padded = Add(variance, $epsilon)
        deviation = Sqrt(padded)
        factor = Div(gamma, deviation)
        start = Neg(mean)""",
    ),
    _Norm(
        """
        # tf2onnx folds the statistics itself, and leaves a Mul and an Add.
        product = Mul(layer, gamma)
        y = Add(product, beta)
        where const(gamma), const(beta), single_use(product)
        where along(bare, [1], gamma), along(bare, [1], beta)""",
        """
        factor = Reshape(gamma, [-1])
        shift = Reshape(beta, [-1])
        start = Mul(factor, 0)""",
    ),
]

_ADDED = "layer = Add?(bare, added)\nwhere const(added), along(bare, [1], added)"
_FOLDABLE = """
    where const(w), floating(w), op(w) != "DequantizeLinear"
    where single_use(bare), single_use(layer)"""
_BIAS = """
    added = 0  # where there is no such Add
    extra = Reshape(added, [-1])
    total = Add(own, extra)
    moved = Mul(total, factor)
    bias = Add(moved, shift)"""


def _fold(layer: _Layer, norm: _Norm) -> str:
    left = lines(layer.old, _ADDED, norm.left, _FOLDABLE)
    return lines(left, "=>", norm.right, layer.scaling, layer.own_bias, _BIAS, layer.new)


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
