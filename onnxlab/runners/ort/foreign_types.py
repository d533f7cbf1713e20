"""Types that NumPy lacks (bfloat16, 8-bit floats, 4-bit integers) cross into ONNX Runtime as float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from onnxlab.graph.editing.cutting import fresh
from onnxlab.graph.names import rename


def dtype(runtime_type: str) -> np.dtype | None:
    """The dtype for ONNX Runtime's name of a type, such as `tensor(float)`; None for what is no tensor."""
    name = runtime_type.removeprefix("tensor(").removesuffix(")").upper()
    known = name in TensorProto.DataType.keys()  # noqa: SIM118 (it is no dict)
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name)) if known else None


def is_foreign(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.type.__module__ != "numpy"


def to_runtime(value: Any) -> Any:
    return value.astype(np.float32) if isinstance(value, np.ndarray) and is_foreign(value.dtype) else value


def with_casts(model: bytes, output_dtypes: Sequence[np.dtype | None]) -> bytes:
    """The model with float32 in place of each foreign input and output. Inputs keep their names."""
    proto = ModelProto.FromString(model)
    graph = proto.graph
    taken = {name for node in graph.node for name in node.output} | {value.name for value in graph.input}
    defaults = {tensor.name for tensor in graph.initializer}
    for value in graph.input:
        wanted = value.type.tensor_type.elem_type
        if wanted and value.name not in defaults and is_foreign(helper.tensor_dtype_to_np_dtype(wanted)):
            outer, inner = value.name, fresh(value.name, taken)
            rename(graph, {outer: inner})
            value.name, value.type.tensor_type.elem_type = outer, TensorProto.FLOAT
            graph.node.insert(0, helper.make_node("Cast", [outer], [inner], to=wanted))
    for value, output_dtype in zip(graph.output, output_dtypes, strict=True):
        if is_foreign(output_dtype):
            outer = fresh(value.name, taken)
            graph.node.append(helper.make_node("Cast", [value.name], [outer], to=TensorProto.FLOAT))
            value.CopyFrom(ValueInfoProto(name=outer))
    return proto.SerializeToString()
