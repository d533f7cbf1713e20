"""The nodes that turn one side's form of a paired tensor into the other's, for repros and repaired models."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from onnxlab.alignment.tensors.pairs import Layout, TensorPair
from onnxlab.graph import Model
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops.quantization import Quantization

_FLOAT = np.dtype(np.float32)
_NCHWC = "com.microsoft.nchwc"


class Converter:
    """Collects nodes to add to `model`. Each method takes a tensor's name, and returns that of the result."""

    def __init__(self, model: Model, fresh: FreshNames) -> None:
        self._model, self._fresh = model, fresh
        self.nodes: list[NodeProto] = []
        self.opsets: dict[str, int] = {}  # those that the nodes need, and the model lacks

    def to_b(self, pair: TensorPair, name: str, dtype_a: np.dtype, dtype_b: np.dtype) -> str:
        """From A's form of a pair to B's."""
        if pair.quantization_a:
            name, dtype_a = self._dequantize(name, pair.quantization_a, dtype_a), _FLOAT
        name = self._cast(name, dtype_a, _FLOAT if pair.quantization_b else dtype_b)
        if pair.layout:
            name = self._arrange_for_b(name, pair.layout)
        return self._quantize(name, pair.quantization_b, dtype_b) if pair.quantization_b else name

    def to_a(self, pair: TensorPair, name: str, dtype_a: np.dtype, dtype_b: np.dtype) -> str:
        """From B's form of a pair to A's."""
        if pair.quantization_b:
            name, dtype_b = self._dequantize(name, pair.quantization_b, dtype_b), _FLOAT
        if pair.layout:
            name = self._arrange_for_a(name, pair.layout)
        name = self._cast(name, dtype_b, _FLOAT if pair.quantization_a else dtype_a)
        return self._quantize(name, pair.quantization_a, dtype_a) if pair.quantization_a else name

    def _arrange_for_b(self, name: str, layout: Layout) -> str:
        inverse = np.argsort(layout.order).tolist()
        if layout.is_transposed:
            return self._add("Transpose", name, perm=inverse)
        padding = [0] * len(layout.padded) + np.subtract(layout.padded, layout.shape_a).tolist()
        if any(padding):
            name = self._add("Pad", name, np.array(padding, np.int64))
        if self._has_reorder(layout):
            return self._add("ReorderInput", name, domain=_NCHWC)
        name = self._add("Reshape", name, np.array([layout.view[axis] for axis in layout.order], np.int64))
        return self._add(
            "Reshape", self._add("Transpose", name, perm=inverse), np.array(layout.shape_b, np.int64)
        )

    def _arrange_for_a(self, name: str, layout: Layout) -> str:
        if layout.is_transposed:
            return self._add("Transpose", name, perm=layout.order)
        if self._has_reorder(layout):
            return self._add("ReorderOutput", name, domain=_NCHWC, channels=layout.shape_a[1])
        name = self._add(
            "Transpose", self._add("Reshape", name, np.array(layout.view, np.int64)), perm=layout.order
        )
        name = self._add("Reshape", name, np.array(layout.padded, np.int64))
        if layout.padded == layout.shape_a:
            return name
        return self._add(
            "Slice", name, np.zeros(len(layout.shape_a), np.int64), np.array(layout.shape_a, np.int64)
        )

    def _has_reorder(self, layout: Layout) -> bool:
        """A model in ONNX Runtime's blocked layout runs only where its operators for that layout do."""
        return layout.is_blocked and _NCHWC in self._model.opsets

    def _cast(self, name: str, have: np.dtype, want: np.dtype) -> str:
        return name if have == want else self._add("Cast", name, to=helper.np_dtype_to_tensor_dtype(want))

    def _quantize(self, name: str, quantization: Quantization, dtype: np.dtype) -> str:
        return self._convert("QuantizeLinear", name, quantization, dtype)

    def _dequantize(self, name: str, quantization: Quantization, dtype: np.dtype) -> str:
        return self._convert("DequantizeLinear", name, quantization, dtype)

    def _convert(self, op: str, name: str, quantization: Quantization, dtype: np.dtype) -> str:
        scale, zero_point = quantization.scale.astype(np.float32), quantization.zero_point.astype(dtype)
        if quantization.axis is None:
            return self._add(op, name, scale.reshape(()), zero_point.reshape(()))
        blocks: dict[str, Any] = {"block_size": quantization.block_size} if quantization.block_size else {}
        return self._add(op, name, scale, zero_point, axis=quantization.axis, **blocks)

    def _add(self, op: str, name: str, *constants: np.ndarray, domain: str = "", **attributes: Any) -> str:
        inputs = [name]
        for value in constants:
            inputs.append(self._fresh(self._model, f"{name}_{op}_operand"))
            self.nodes.append(
                helper.make_node("Constant", [], inputs[-1:], value=numpy_helper.from_array(value))
            )
        result = self._fresh(self._model, f"{name}_{op}")
        self.nodes.append(helper.make_node(op, inputs, [result], result, domain=domain or None, **attributes))
        if "" not in self._model.opsets:
            self.opsets[""] = 13
        return result
