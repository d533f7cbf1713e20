"""Build a valid, runnable test model in a few lines."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, TypeProto, helper, numpy_helper

from onnxlab.errors import OptionError
from onnxlab.graph.ops import schemas, types
from onnxlab.metrics import elements
from onnxlab.testing.draft import MICROSOFT, Draft

Shape = Sequence[int | str | None]

_QUANTIZED = ("uint8", "int8", "uint16", "int16", "uint4", "int4")


class ModelBuilder:
    """Each method adds to the model and returns the new tensor's name. `feeds` holds the inputs' data.

    Random data is uniform from `low` up to, but without, `high`. Python floats become float32. In a shape, a
    name, None or -1 is a dynamic size.

    Args:
        opset: The version of the default domain.
        seed: For the random data.

    Raises:
        OptionError: A method's arguments do not fit together.
        ModelError: `build` finds the model invalid. The message names the line that added the faulty node.

    Example:
        >>> builder = ModelBuilder()
        >>> builder.output(builder.node("Relu", builder.input([-1, 4])))
        >>> model = builder.build()
    """

    def __init__(self, opset: int = schemas.DEFAULT_OPSET, seed: int = 0) -> None:
        self._draft, self._random = Draft(opset), np.random.default_rng(seed)
        self.feeds: dict[str, np.ndarray] = {}

    @property
    def opset(self) -> int:
        """The version of the default domain."""
        return self._draft.opset

    def input(
        self,
        shape: Shape | None = None,
        dtype: DTypeLike | None = None,
        *,
        data: ArrayLike | None = None,
        low: float | None = None,
        high: float | None = None,
        name: str | None = None,
    ) -> str:
        """An input with given or random data. A symbolic or unknown shape without `data` gets no feed."""
        name, shape = self._draft.name("input", name), _with_dynamic_sizes(shape)
        if data is not None or (shape is not None and all(isinstance(size, int) for size in shape)):
            array = self.feeds[name] = self._array(data, shape, dtype, low, high)
            shape, dtype = array.shape if shape is None else shape, array.dtype
        elif (low, high) != (None, None):
            raise OptionError("A range needs a fixed shape. Give data too, or pass ranges= when comparing.")
        self._draft.graph.input.append(helper.make_value_info(name, _type(dtype or np.float32, shape)))
        return name

    def initializer(
        self,
        data: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        shape: Sequence[int] | None = None,
        low: float | None = None,
        high: float | None = None,
        name: str | None = None,
    ) -> str:
        """A weight from `data` (a scalar, a list or an array), or a random one of a `shape`."""
        array, name = self._array(data, shape, dtype, low, high), self._draft.name("weight", name)
        self._draft.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def intermediate(
        self, dtype: DTypeLike | None = None, shape: Shape | None = None, *, name: str | None = None
    ) -> str:
        """A tensor for a node's `outputs`, with a declared type and shape if wanted."""
        name = self._draft.name("tensor", name)
        if dtype is not None or shape is not None:
            self._draft.graph.value_info.append(
                helper.make_value_info(name, _type(dtype or np.float32, shape))
            )
        return name

    def output(self, tensor: str, dtype: DTypeLike | None = None, shape: Shape | None = None) -> str:
        """Make a tensor an output. Its type and shape are inferred unless given."""
        value = self._draft.graph.output.add(name=tensor)
        if dtype is not None or shape is not None:
            value.type.CopyFrom(_type(dtype or self._dtype(tensor), shape))
        return tensor

    @overload
    def node(
        self, op: str, *inputs: str | None, domain: str = "", outputs: int | list[str], **attributes: Any
    ) -> tuple[str, ...]: ...
    @overload
    def node(
        self, op: str, *inputs: str | None, domain: str = "", outputs: str | None = None, **attributes: Any
    ) -> str: ...
    def node(
        self,
        op: str,
        *inputs: str | None,
        domain: str = "",
        outputs: int | str | list[str] | None = None,
        **attributes: Any,
    ) -> str | tuple[str, ...]:
        """Any node; None omits an input. `outputs` is a name, or a count or list of names for a tuple."""
        if not all(isinstance(name, str | None) for name in inputs):
            raise OptionError(f"The inputs of {op} must be tensors' names. Wrap data in initializer(...).")
        if isinstance(outputs, int | None):
            names = [self.intermediate() for _ in range(outputs or 1)]
        else:
            names = [outputs] if isinstance(outputs, str) else list(outputs)
        arrays: dict[str, Any] = {
            key: numpy_helper.from_array(v) for key, v in attributes.items() if isinstance(v, np.ndarray)
        }
        reads = [name or "" for name in inputs]
        while reads and not reads[-1]:
            reads.pop()
        node = helper.make_node(op, reads, names, self._draft.name(op), domain=domain, **attributes | arrays)
        self._draft.graph.node.append(node)
        return names[0] if isinstance(outputs, str | None) else tuple(names)

    def conv(self, x: str, weight: str, bias: str | None = None, **attributes: Any) -> str:
        """A Conv of the tensor `x` with a `weight`, and perhaps a `bias`."""
        return self.node("Conv", x, weight, bias, **attributes)

    def quantize_linear(
        self,
        x: str,
        scale: ArrayLike,
        zero_point: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        **attributes: Any,
    ) -> str:
        """QuantizeLinear to `dtype`: by default that of a NumPy `zero_point`, or else uint8."""
        dtype = np.dtype(dtype or getattr(zero_point, "dtype", np.uint8))
        parameters = self._scaled("QuantizeLinear", dtype, scale, zero_point, self._dtype(x))
        if zero_point is None and dtype != np.uint8:
            attributes["output_dtype"] = helper.np_dtype_to_tensor_dtype(dtype)
        return self.node("QuantizeLinear", x, *parameters, **attributes)

    def dequantize_linear(
        self, x: str, scale: ArrayLike, zero_point: ArrayLike | None = None, **attributes: Any
    ) -> str:
        """DequantizeLinear. The zero point takes the type of `x`."""
        return self.node(
            "DequantizeLinear", *self._operand("DequantizeLinear", x, scale, zero_point), **attributes
        )

    def qlinear_conv(
        self,
        x: str, x_scale: ArrayLike, x_zero_point: ArrayLike,
        weight: str, weight_scale: ArrayLike, weight_zero_point: ArrayLike,
        y_scale: ArrayLike, y_zero_point: ArrayLike,
        bias: str | None = None,
        **attributes: Any,
    ) -> str:  # fmt: skip
        """QLinearConv. Scales and zero points are numbers, and the result has the type of `x`."""
        op = "QLinearConv"
        operands = [
            *self._operand(op, x, x_scale, x_zero_point),
            *self._operand(op, weight, weight_scale, weight_zero_point),
        ]
        return self.node(
            op, *operands, *self._scaled(op, self._dtype(x), y_scale, y_zero_point), bias, **attributes
        )

    def qlinear_binary(
        self,
        op: str,
        a: str, a_scale: ArrayLike, a_zero_point: ArrayLike,
        b: str, b_scale: ArrayLike, b_zero_point: ArrayLike,
        y_scale: ArrayLike, y_zero_point: ArrayLike,
    ) -> str:  # fmt: skip
        """com.microsoft's QLinearAdd or QLinearMul."""
        operands = [
            *self._operand(op, a, a_scale, a_zero_point),
            *self._operand(op, b, b_scale, b_zero_point),
        ]
        return self._microsoft(
            op, a, [*operands, *self._scaled(op, self._dtype(a), y_scale, y_zero_point)], {}
        )

    def qlinear_concat(
        self,
        op: str,
        inputs: Sequence[tuple[str, ArrayLike, ArrayLike]],
        y_scale: ArrayLike,
        y_zero_point: ArrayLike,
        **attributes: Any,
    ) -> str:
        """com.microsoft's QLinearConcat and its like. Each input is (tensor, scale, zero point)."""
        result = self._scaled(op, self._dtype(inputs[0][0]), y_scale, y_zero_point)
        operands = [name for each in inputs for name in self._operand(op, *each)]
        return self._microsoft(op, inputs[0][0], [*result, *operands], attributes)

    def qlinear_activation(
        self,
        op: str,
        x: str, x_scale: ArrayLike, x_zero_point: ArrayLike,
        y_scale: ArrayLike, y_zero_point: ArrayLike,
        **attributes: Any,
    ) -> str:  # fmt: skip
        """com.microsoft's QLinearSigmoid, QLinearLeakyRelu and their like."""
        result = self._scaled(op, self._dtype(x), y_scale, y_zero_point)
        return self._microsoft(op, x, [*self._operand(op, x, x_scale, x_zero_point), *result], attributes)

    def build(self) -> ModelProto:
        """The checked model. An error names the line that added the faulty node."""
        return self._draft.finish()

    @property
    def model_proto(self) -> ModelProto:
        """`build()`, which makes a builder a model argument."""
        return self.build()

    def _microsoft(self, op: str, like: str, inputs: list[str | None], attributes: dict[str, Any]) -> str:
        return self.node(
            op, *inputs, domain=MICROSOFT, outputs=self.intermediate(self._dtype(like)), **attributes
        )

    def _operand(self, op: str, x: str, scale: ArrayLike, zero_point: ArrayLike | None) -> list[str | None]:
        return [x, *self._scaled(op, self._dtype(x), scale, zero_point)]

    def _scaled(
        self,
        op: str,
        dtype: np.dtype,
        scale: ArrayLike,
        zero_point: ArrayLike | None,
        real: DTypeLike = np.float32,
    ) -> list[str | None]:
        """The scale and zero point of a quantized tensor of this type."""
        allowed = (*_QUANTIZED, "int32") if op == "DequantizeLinear" else _QUANTIZED
        if dtype.name not in allowed:
            raise OptionError(
                f"{op} does not take {dtype.name} as a quantized type. Use {', '.join(allowed)}."
            )
        if zero_point is None:
            return [self.initializer(scale, real), None]
        plain = np.broadcast_to(zero_point, np.shape(scale))
        if getattr(zero_point, "dtype", dtype) != dtype or not np.array_equal(plain.astype(dtype), plain):
            raise OptionError(
                f"The zero point {zero_point!r} of {op} is no {dtype.name}. Give a plain integer in range."
            )
        return [self.initializer(scale, real), self.initializer(plain.astype(dtype))]

    def _dtype(self, tensor: str) -> np.dtype:
        if not (found := types.element_type(self._draft.model().type_of(tensor))):
            raise OptionError(f"The type of {tensor!r} is unknown. Declare it with intermediate(dtype).")
        return helper.tensor_dtype_to_np_dtype(found)

    def _array(
        self,
        data: ArrayLike | None,
        shape: Any,
        dtype: DTypeLike | None,
        low: float | None,
        high: float | None,
    ) -> np.ndarray:
        if data is not None:
            array = np.array(data, dtype)
            if dtype is None and array.dtype == np.float64 and not hasattr(data, "dtype"):
                array = array.astype(np.float32)
            fixed = shape is not None and all(isinstance(size, int) for size in shape)
            return array.reshape(shape) if fixed else array
        if shape is None:
            raise OptionError("Give data, or a shape to fill with random values.")
        if not all(isinstance(size, int) for size in _with_dynamic_sizes(shape) or ()):
            raise OptionError(
                f"Random values need a fixed shape, not {list(shape)}. Give each size, or data."
            )
        dtype = np.dtype(dtype or np.float32)
        if elements.kind(dtype) == "float":
            return np.asarray(
                self._random.uniform(-1 if low is None else low, 1 if high is None else high, shape), dtype
            )
        least, most = elements.integer_limits(dtype) if dtype.itemsize == 1 else (0, 10)
        drawn = self._random.integers(
            int(least if low is None else low), int(most if high is None else high), shape
        )
        return np.asarray(drawn).astype(dtype)


def _type(dtype: DTypeLike, shape: Shape | None) -> TypeProto:
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), _with_dynamic_sizes(shape)
    )


def _with_dynamic_sizes(shape: Shape | None) -> Shape | None:
    if shape is None:
        return None
    sizes = [int(size) if isinstance(size, np.integer) else size for size in shape]
    if any(isinstance(size, int) and size < -1 for size in sizes):
        raise OptionError(
            f"The shape {sizes} has a negative size. Write -1, None or a name for a dynamic one."
        )
    return [None if size == -1 else size for size in sizes]
