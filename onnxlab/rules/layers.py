"""Rules that merge a layer with the nodes after it."""

from typing import NamedTuple

from onnxlab.rules.composing import joined, lines


class _Layer(NamedTuple):
    """A kind of layer with the weight `w`, and how each of its output channels is multiplied by `factor`."""

    old: str
    new: str
    scaling: str
    condition: str = ""


# Without `perm`, Transpose reverses the axes. So these hold for a weight of any rank.
_FIRST_AXIS = "reversed = Transpose(w)\nscaled = Mul(reversed, factor)\nweight = Transpose(scaled)"
_SECOND_AXIS = lines("column = Reshape(factor, [-1, 1])", _FIRST_AXIS.replace("factor", "column"))
_LAST_AXIS = "weight = Mul(w, factor)"

_CONV = _Layer("Conv<...>", "Conv<...>", _FIRST_AXIS)
_CONV_TRANSPOSE = _Layer("ConvTranspose<group=1, ...>", "ConvTranspose<...>", _SECOND_AXIS)
_GEMM = _Layer("Gemm<transB=0, beta=1, ...>", "Gemm<...>", _LAST_AXIS)
_GEMM_TRANSPOSED = _Layer("Gemm<transB=1, beta=1, ...>", "Gemm<transB=1, ...>", _FIRST_AXIS)
_MATMUL = _Layer("MatMul", "Gemm", _LAST_AXIS, "where rank(x) == 2, rank(w) == 2")


class _Bias(NamedTuple):
    """A way for a layer to compute `layer`, and how its bias becomes the vector `flat` if it has one."""

    left: str
    flattening: str


_NO_BIAS = _Bias("layer = {op}(x, w)", "")
_OWN_BIAS = _Bias("layer = {op}(x, w, b)\nwhere const(b), rank(b) == 1", "flat = b")
_ADDED = "bare = {op}(x, w)\nlayer = Add(bare, b)\nwhere const(b), single_use(bare), "
_ADDED_TO_IMAGE = _Bias(_ADDED + "shape(b) == [1, ?, 1, 1], rank(w) == 4", "flat = Reshape(b, [-1])")
_ADDED_TO_ROWS = _Bias(_ADDED + "rank(b) == 1", "flat = b")


class _Norm(NamedTuple):
    """A way to write `y = layer * factor + offset`."""

    left: str
    right: str


_NODE = _Norm(
    """
    y = BatchNormalization<epsilon=$epsilon, training_mode=0>(layer, gamma, beta, mean, variance)
    where const(gamma), const(beta), const(mean), const(variance), rank(gamma) == 1""",
    """
    padded = Add(variance, $epsilon)
    deviation = Sqrt(padded)
    factor = Div(gamma, deviation)
    moved = Mul(mean, factor)
    offset = Sub(beta, moved)""",
)
# tf2onnx folds the statistics itself, and leaves a Mul and an Add.
_AFFINE = lines(
    "product = Mul(layer, gamma)",
    "y = Add(product, beta)",
    "where const(gamma), const(beta), single_use(product), shape(beta) == shape(gamma)",
)
_FLATTENED = "factor = Reshape(gamma, [-1])\noffset = Reshape(beta, [-1])"
_AFFINE_IMAGE = _Norm(
    lines(_AFFINE, "where shape(gamma) == [1, ?, 1, 1], dim(gamma, 1) == dim(w, 0), rank(w) == 4"),
    _FLATTENED,
)
_AFFINE_ROWS = _Norm(lines(_AFFINE, "where rank(gamma) == 1, dim(gamma, 0) == dim(w, 1)"), _FLATTENED)


def _fold(layer: _Layer, bias: _Bias, norm: _Norm) -> str:
    summed = lines(bias.flattening, "kept = Mul(flat, factor)", "bias = Add(kept, offset)")
    return lines(
        bias.left.format(op=layer.old),
        norm.left,
        "where const(w), single_use(layer)",
        layer.condition,
        "=>",
        norm.right,
        layer.scaling,
        summed if bias.flattening else "bias = offset",
        f"y = {layer.new}(x, weight, bias)",
    )


fold_batch_norm = joined(
    "A batch norm is folded into the weight and the bias of the layer before it.",
    [
        *(
            _fold(layer, bias, _NODE)
            for layer in (_CONV, _CONV_TRANSPOSE)
            for bias in (_NO_BIAS, _OWN_BIAS, _ADDED_TO_IMAGE)
        ),
        *(_fold(layer, _OWN_BIAS, _NODE) for layer in (_GEMM, _GEMM_TRANSPOSED)),
        *(_fold(_CONV, bias, _AFFINE_IMAGE) for bias in (_NO_BIAS, _OWN_BIAS)),
        *(
            _fold(_MATMUL, bias, norm)
            for norm in (_NODE, _AFFINE_ROWS)
            for bias in (_NO_BIAS, _ADDED_TO_ROWS)
        ),
    ],
)

_PRODUCT = """
    product = MatMul(x, w)
    y = Add(product, b)
    where rank(x) == 2, rank(w) == 2, floating(w), single_use(product), const(b)"""
_ROW_BIASES = ["where rank(b) == 1", "where shape(b) == [1, ?]"]

gemm = joined(
    "A MatMul of two matrices and the Add of its bias become one Gemm.",
    [lines(_PRODUCT, f"{row}, dim(b, -1) == dim(w, 1)", "=>", "y = Gemm(x, w, b)") for row in _ROW_BIASES],
)
