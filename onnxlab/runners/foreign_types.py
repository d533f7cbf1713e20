"""Types that NumPy lacks (bfloat16, 8-bit floats, 4-bit integers) cross into an engine as float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxlab.graph.names import rename


def dtype(runtime_type: str) -> np.dtype | None:
    """The dtype for ONNX Runtime's name of a type, such as `tensor(float)`; None for what is no tensor."""
    name = runtime_type.removeprefix("tensor(").removesuffix(")").upper()
    known = name in TensorProto.DataType.keys()  # noqa: SIM118 (it is no dict)
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name)) if known else None


def is_foreign(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.type.__module__ != "numpy"


ELEMENT_TYPES = {
    each for each in helper.get_all_tensor_dtypes() if is_foreign(helper.tensor_dtype_to_np_dtype(each))
}


def to_runtime(value: Any) -> Any:
    return value.astype(np.float32) if isinstance(value, np.ndarray) and is_foreign(value.dtype) else value


def with_casts(model: bytes, output_dtypes: Sequence[np.dtype | None]) -> bytes:
    """The model with float32 in place of each foreign input and output. Inputs keep their names."""
    proto = ModelProto.FromString(model)
    graph = proto.graph
    taken = {name for node in graph.node for name in node.output} | {value.name for value in graph.input}
    defaults = {tensor.name: tensor for tensor in graph.initializer}
    for value in graph.input:
        wanted = value.type.tensor_type.elem_type
        if wanted in ELEMENT_TYPES:
            default = defaults.get(value.name)
            outer, inner = value.name, _unused(value.name, taken)
            rename(graph, {outer: inner})
            value.name, value.type.tensor_type.elem_type = outer, TensorProto.FLOAT
            if default is not None:
                default.CopyFrom(numpy_helper.from_array(to_runtime(numpy_helper.to_array(default)), outer))
            graph.node.insert(0, _cast(outer, inner, wanted))
    for value, output_dtype in zip(graph.output, output_dtypes, strict=True):
        if is_foreign(output_dtype):
            outer = _unused(value.name, taken)
            graph.node.append(helper.make_node("Cast", [value.name], [outer], to=TensorProto.FLOAT))
            value.CopyFrom(ValueInfoProto(name=outer))
    return proto.SerializeToString()


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "'"
    taken.add(name)
    return name


def _cast(source: str, target: str, element_type: int) -> NodeProto:
    node = helper.make_node("Cast", [source], [target], to=element_type)
    if element_type == TensorProto.FLOAT8E5M2:  # the one type with an infinity that a Cast would clip
        node.attribute.append(helper.make_attribute("saturate", 0))
    return node
