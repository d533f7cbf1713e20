"""The operators that NumPy computes bit for bit as ONNX Runtime does: moving values, and IEEE arithmetic.

Most computed constants need no others, which spares starting a process. Each function takes the node, the
shape that ONNX infers for its result, and its inputs. It returns None to leave a case to the runtime.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from onnxlab.graph.scope import Node

Shape = tuple[int, ...]

_EARLIEST = 7  # Before this opset, broadcasting had other rules.
_PLAIN = "biuf"  # the kinds of NumPy's own numbers


def compute(node: Node, shape: Shape, inputs: list[Any]) -> np.ndarray | None:
    """The node's one result, or None if it is not simple. An omitted input is None."""
    operator = _OPERATORS.get(node.label)
    if operator is None or (node.version or 0) < _EARLIEST:
        return None
    try:
        with np.errstate(all="ignore"):
            result = operator(node, shape, *inputs)
    except (ValueError, IndexError):  # The runtime will say what is wrong.
        return None
    return np.asarray(result) if result is not None and np.shape(result) == shape else None


def _elementwise(function: Callable[..., Any], kinds: str = _PLAIN) -> Callable[..., Any]:
    def operator(node: Node, shape: Shape, *inputs: np.ndarray) -> Any:
        return function(*inputs) if all(each.dtype.kind in kinds for each in inputs) else None

    return operator


def _sum(*terms: np.ndarray) -> np.ndarray | None:
    """The order in which more than two are added is up to the runtime."""
    return reduce(np.add, terms) if len(terms) <= 2 else None


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    if a.dtype.kind == "f":
        return a / b
    return a // b if (a >= 0).all() and (b > 0).all() else None  # Otherwise the runtime rounds towards zero.


def _cast(node: Node, shape: Shape, x: np.ndarray, like: np.ndarray | None = None) -> np.ndarray | None:
    dtype = helper.tensor_dtype_to_np_dtype(node.attributes["to"]) if like is None else like.dtype
    if not (_is_plain(x.dtype) and _is_plain(dtype)) or (x.dtype.itemsize > 4 and dtype == np.float16):
        return None  # The runtime may round twice on the way to float16.
    result = x.astype(dtype)
    # What a float out of an integer's range becomes is up to the processor.
    in_range = x.dtype.kind != "f" or dtype.kind not in "iu" or np.array_equal(result, np.trunc(x))
    return result if in_range else None


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind in _PLAIN and dtype.isbuiltin == 1


def _filled(node: Node, shape: Shape, _: np.ndarray) -> np.ndarray:
    given = node.attributes.get("value")
    fill = np.float32(0) if given is None else numpy_helper.to_array(given).reshape(())
    return np.full(shape, fill, fill.dtype)


def _shape(node: Node, shape: Shape, x: np.ndarray) -> np.ndarray:
    return np.array(x.shape[node.attributes.get("start") : node.attributes.get("end")], np.int64)


def _slice(node: Node, shape: Shape, x: np.ndarray, *bounds: np.ndarray | None) -> np.ndarray | None:
    given = bounds or [node.attributes.get(name) for name in ("starts", "ends", "axes")]
    starts, ends, axes, steps = [None if each is None else list(each) for each in (*given, None, None)][:4]
    if starts is None or ends is None or any(step < 0 for step in steps or ()):
        return None  # Going backwards, ONNX clamps the bounds otherwise than Python does.
    index = [slice(None)] * x.ndim
    for place, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[place], ends[place], steps[place] if steps else None)
    return x[tuple(index)]


_OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        lambda node, shape, x, *_: x.reshape(shape),
    ),
    "Expand": lambda node, shape, x, _: np.broadcast_to(x, shape).copy(),
    "Transpose": lambda node, shape, x: x.transpose(node.attributes.get("perm")),
    "Concat": lambda node, shape, *parts: np.concatenate(parts, node.attributes["axis"]),
    "Gather": lambda node, shape, x, indices: np.asarray(x.take(indices, node.attributes["axis"]), x.dtype),
    "Shape": _shape,
    "Slice": _slice,
    "ConstantOfShape": _filled,
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Sum": _elementwise(_sum),
    "Add": _elementwise(np.add),
    "Sub": _elementwise(np.subtract),
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Equal": _elementwise(np.equal),
    "Not": _elementwise(np.logical_not),
    "Where": _elementwise(np.where, kinds="biu"),
    "Div": _elementwise(_divide),
    "Sqrt": _elementwise(np.sqrt, kinds="f"),
}
