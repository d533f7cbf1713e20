"""Attributes, shapes and weights in words, and how the attributes of two nodes differ."""

import math
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, TypeProto

from onnxlab.alignment.weight_ids import Values
from onnxlab.graph import Node
from onnxlab.graph.ops import types
from onnxlab.graph.ops.attributes import effective
from onnxlab.graph.storage import weights
from onnxlab.graph.storage.weights import Weight
from onnxlab.wording import shorten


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
