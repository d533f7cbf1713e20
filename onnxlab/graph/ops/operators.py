"""Fused and quantized operators: which plain one each is a variant of, and where it takes its operands."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from onnxlab.graph.scope import Node

_VARIANTS = {
    "MatMul": "Gemm QGemm FusedGemm FusedMatMul MatMulInteger MatMulIntegerToFloat MatMulNBits "
    "DynamicQuantizeMatMul",
    "Conv": "FusedConv ConvInteger NhwcConv NhwcFusedConv",
    "MaxPool": "NhwcMaxPool",
}
_FAMILIES = {variant: family for family, variants in _VARIANTS.items() for variant in variants.split()}


class Slots(NamedTuple):
    """The positions at which a quantized operator takes one operand of the plain operator."""

    data: int
    scale: int | None = None
    zero_point: int | None = None

    @property
    def is_coded(self) -> bool:
        """Whether the operand comes with a scale or a zero point of its own."""
        return self.scale is not None or self.zero_point is not None


_ONE = [Slots(0, 1, 2)]
_TWO = [Slots(0, 1, 2), Slots(3, 4, 5)]
_INTEGER = [Slots(0, zero_point=2), Slots(1, zero_point=3)]
_QUANTIZED: dict[str, list[Slots]] = {
    "DequantizeLinear": _ONE,
    "QLinearAdd": _TWO,
    "QLinearMul": _TWO,
    "QLinearMatMul": _TWO,
    "QLinearConv": [*_TWO, Slots(8)],
    "QLinearWhere": [Slots(0), Slots(1, 2, 3), Slots(4, 5, 6)],
    "QGemm": [*_TWO, Slots(6)],
    "MatMulInteger": _INTEGER,
    "ConvInteger": _INTEGER,
    "MatMulIntegerToFloat": [Slots(0, 2, 4), Slots(1, 3, 5), Slots(6)],
    "DynamicQuantizeMatMul": [Slots(0), Slots(1, 2, 3), Slots(4)],
}
_RESULT_SCALE = {"QuantizeLinear": 1, "QLinearConcat": 0, "QLinearWhere": 7, "QGemm": 7}


def family(op: str) -> str:
    """The plain operator that `op` is a fused or quantized variant of."""
    return _FAMILIES.get(op) or op.removeprefix("QLinear")


def quantized_operands(node: Node) -> list[Slots]:
    """One entry for each operand of the plain operator; none if the operator is not quantized."""
    if node.op == "QLinearConcat":
        return [Slots(index, index + 1, index + 2) for index in range(2, len(node.inputs), 3)]
    return _QUANTIZED.get(node.op, _ONE if node.op.startswith("QLinear") else [])


def result_scale(node: Node) -> int | None:
    """Which input is the scale of a quantized result. Its zero point is the next one."""
    index = _RESULT_SCALE.get(node.op)
    if index is None and node.op.startswith("QLinear"):
        # It follows the operands, which take three inputs each.
        index = 6 if quantized_operands(node)[:2] == _TWO else 3
    return index if index is not None and index < len(node.inputs) else None


def is_nchw(node: Node) -> bool:
    """False for ONNX Runtime's operators that work in a layout of their own."""
    special = "nchwc" in node.domain or "nhwc" in node.domain or node.op.startswith("Nhwc")
    return not (special or (node.domain and node.attributes.get("channels_last")))


def ports(node: Node) -> Sequence[Hashable]:
    """The role of each input. Inputs that may be swapped share one, and variants use the plain operator's."""
    count = len(node.inputs)
    if node.is_commutative:
        return ["either"] * count
    if not (slots := quantized_operands(node)):
        return range(count)
    roles = {each.data: place for place, each in enumerate(slots)}
    return [roles.get(index, ("quantization", index)) for index in range(count)]


def is_parameter(port: Hashable) -> bool:
    """Whether a port takes a scale or a zero point."""
    return isinstance(port, tuple) and port[0] == "quantization"
