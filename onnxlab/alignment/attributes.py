"""A node's attributes as they take effect, and how two sets of them differ in words."""

import math
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, TypeProto

from onnxlab.alignment.weight_ids import Values
from onnxlab.graph import Node
from onnxlab.graph.ops import types
from onnxlab.graph.storage import weights
from onnxlab.graph.storage.weights import Weight
from onnxlab.wording import shorten

CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "ConvInteger", "FusedConv"})
_WINDOWED = CONVOLUTIONS | {"QLinearConv", "MaxPool", "AveragePool", "LpPool"}
_GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


def effective(node: Node) -> dict[str, Any]:
    """With defaults applied. Bodies are left out, since their nodes are compared one by one."""
    found = node.attributes
    for attribute in node.proto.attribute:
        if attribute.type in _GRAPHS and not attribute.ref_attr_name:
            found.pop(attribute.name, None)
    return _window_defaults(node, found) | found if node.op in _WINDOWED else found


def kernel(node: Node) -> tuple[int, ...]:
    """The window that a convolution's stored weight implies."""
    if node.op in CONVOLUTIONS and len(node.inputs) > 1 and (home := node.scope.home(node.inputs[1])):
        weight = home.weights.get(node.inputs[1])
        return () if weight is None else tuple(weight.dims[2:])
    return ()


def _window_defaults(node: Node, given: dict[str, Any]) -> dict[str, Any]:
    """The schemas state these only in prose, because their length depends on the rank."""
    window = given.get("kernel_shape") or list(kernel(node))
    if not window or not isinstance(window, list) or node.domain not in ("", "com.microsoft"):
        return {}
    rank = len(window)
    found = {"kernel_shape": window, "strides": [1] * rank, "dilations": [1] * rank}
    if given.get("auto_pad") == "NOTSET":
        found["pads"] = [0] * 2 * rank
    if node.op == "ConvTranspose":
        found["output_padding"] = [0] * rank
    return found


def differences(a: Node, b: Node, values: Values) -> list[str]:
    """Such as `axis: 1 → -1`."""
    left, right = effective(a), effective(b)
    found = []
    for name in sorted({*left, *right}):
        if values.key(left.get(name)) != values.key(right.get(name)):
            before, after = text(name, left.get(name)), text(name, right.get(name))
            found.append(f"{name}: {before} → {after}" if before != after else f"{name}: values differ")
    return found


def text(name: str, value: Any) -> str:
    """An attribute's value, short enough for a table's cell."""
    if value is None:
        return "unset"
    if name in ("to", "dtype", "output_dtype") and isinstance(value, int):
        return types.dtype_name(value)
    if isinstance(value, list):
        return shorten(f"[{', '.join(text('', item) for item in value[:100])}]", 60)
    if isinstance(value, TensorProto | SparseTensorProto):
        return weight_text(value)
    if isinstance(value, TypeProto):
        return types.type_name(value)
    if isinstance(value, AttributeProto):
        return f"@{value.ref_attr_name}"
    return shorten(str(np.float32(value) if isinstance(value, float) else value), 60)


def shape_text(type_: TypeProto | None) -> str:
    """Without the names that shape inference makes up for sizes that it does not know."""
    return types.shape_text(types.without_made_up_names(types.shape(type_)))


def weight_text(weight: Weight) -> str:
    """The values when they are few, and otherwise the type and shape."""
    if math.prod(weight.dims) > 6 or weights.unread(weight):
        return f"{types.dtype_name(weights.element_type(weight))} {types.shape_text(tuple(weight.dims))}"
    listed = shorten(", ".join(map(str, weights.to_array(weight).reshape(-1))), 60)
    return f"[{listed}]" if weight.dims else listed
