"""Activations that exporters spell out in several nodes."""

from onnxlab.rules.composing import NOT_DOUBLE, joined, lines

# Each of these computes `gate`, which is twice the share of `x` that GELU lets through.
_EXACT_GATES = [
    """
    scaled = Div(x, $root)
    erf = Erf(scaled)
    gate = Add(erf, 1)
    where $root >= 1.41421, $root <= 1.41422, scalar(x, $root)  # the root of 2, which some cut short""",
    """
    scaled = Mul(x, 0.7071067811865476)
    erf = Erf(scaled)
    gate = Add(erf, 1)""",
    """
    negated = Neg(x)
    scaled = Mul(negated, 0.7071067811865476)
    erf = Erf(scaled)
    gate = Sub(1, erf)""",
]
_CUBIC = """
    small = Mul(cube, 0.044715)
    cubic = Add(x, small)
    inner = Mul(cubic, $root)"""
_TANH = """
    tanh = Tanh(inner)
    gate = Add(tanh, 1)"""
_TANH_GATES = [
    lines("cube = Pow(x, 3)", _CUBIC, _TANH),
    lines("square = Mul(x, x)", "cube = Mul(x, square)", _CUBIC, _TANH),
    lines(
        """
        small = Mul(x, 0.044715)
        square = Mul(small, x)
        factor = Add(square, 1)
        scaled = Mul(x, $root)
        inner = Mul(scaled, factor)""",
        _TANH,
    ),
]
_ROOT = "where $root >= 0.7978845, $root <= 0.7978846, scalar(x, $root)  # the root of 2/pi"
# The three orders in which `x`, `gate` and a half are multiplied.
_PRODUCTS = [
    "product = Mul(x, gate)\ny = Mul(product, 0.5)",
    "half = Mul(gate, 0.5)\ny = Mul(x, half)",
    "half = Mul(x, 0.5)\ny = Mul(half, gate)",
]

gelu = joined(
    "GELU, exact or by tanh, becomes one Gelu node. It needs opset 20.",
    [
        *(
            lines(gate, product, NOT_DOUBLE, "=>", "y = Gelu(x)")
            for gate in _EXACT_GATES
            for product in _PRODUCTS
        ),
        *(
            lines(gate, product, _ROOT, NOT_DOUBLE, "=>", 'y = Gelu<approximate="tanh">(x)')
            for gate in _TANH_GATES
            for product in _PRODUCTS
        ),
    ],
)

silu = joined(
    """
    SiLU, or Swish, becomes the node that ONNX Runtime has for it.
    For a runtime that knows opset 24, write y = Swish(x) instead.""",
    [
        """
        scaled = Mul?(x, 1)
        gate = Sigmoid(scaled)
        y = Mul(x, gate)
        =>
        y = com.microsoft.QuickGelu<alpha=1.0>(x)"""
    ],
)

_RELU6 = "shifted = Add(x, 3)\nclipped = Clip(shifted, 0, 6)"
_SIXTHS = [
    "product = Mul(x, clipped)\ny = Div(product, 6)",
    "product = Mul(x, clipped)\ny = Mul(product, 0.16666666666666666)",
    "gate = Div(clipped, 6)\ny = Mul(x, gate)",
    "gate = Mul(clipped, 0.16666666666666666)\ny = Mul(x, gate)",
]
_HARD_SIGMOID = """
    gate = HardSigmoid<alpha=$alpha, beta=0.5>(x)
    y = Mul(x, gate)
    where $alpha >= 0.166666, $alpha <= 0.166667"""

hard_swish = joined(
    "x * relu6(x + 3) / 6 becomes one HardSwish node. It needs opset 14.",
    [
        lines(left, NOT_DOUBLE, "=>", "y = HardSwish(x)")
        for left in (_HARD_SIGMOID, *(lines(_RELU6, sixth) for sixth in _SIXTHS))
    ],
)
