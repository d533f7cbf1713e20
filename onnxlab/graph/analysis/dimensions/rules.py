"""What single operators do to shapes, and to the small integer tensors in which models compute shapes.

A rule returns None where it cannot tell. On a malformed node it may raise one of `FAILURES`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxlab.graph.analysis import traits
from onnxlab.graph.analysis.dimensions import sizes
from onnxlab.graph.analysis.dimensions.sizes import Size
from onnxlab.graph.scope import Node
from onnxlab.graph.storage import weights

FAILURES = (ValueError, TypeError, IndexError, KeyError, OverflowError)

_TO_THE_END = 2**31 - 1  # Exporters write an open end as the largest int32 or int64.
_KEEPING_VALUES = frozenset({"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": sizes.add,
    "Sub": sizes.subtract,
    "Mul": sizes.multiply,
    "Div": sizes.divide,
    "Equal": sizes.equal,
    "Where": lambda condition, yes, no: {1: yes, 0: no}.get(condition),
}

Dims = tuple[Size, ...]


@dataclass(frozen=True)
class Known:
    """What is known of a tensor. `values` is an array of sizes."""

    element_type: int = 0
    dims: Dims | None = None
    values: np.ndarray | None = None


def shape(node: Node, inputs: Sequence[Known]) -> Dims | None:
    """The shape of the node's output, for the operators at which onnx loses names."""
    dims = [known.dims for known in inputs if known.dims is not None]
    match node.op, [None if known.values is None else tuple(known.values.flat) for known in inputs]:
        case "ConstantOfShape", [tuple(target)]:
            return target
        case "Range", [(start,), (limit,), (1,)]:
            return (sizes.subtract(limit, start),)
        case "Reshape", [_, tuple(target)]:
            return _reshaped(inputs[0].dims, target, bool(node.attributes.get("allowzero")))
        case _ if len(dims) < len(inputs) - node.inputs.count(""):
            return None
        case "Expand", [_, tuple(target)]:
            return broadcast([dims[0], target])
        case "Flatten", _:
            axis = node.attributes["axis"]
            return sizes.product(dims[0][:axis]), sizes.product(dims[0][axis:])
        case "Conv" | "ConvInteger", _:
            return _convolved(dims[0], dims[1], node.attributes)
        case "Pad", [_, tuple(pads)] | [_, tuple(pads), _]:
            return _padded(dims[0], pads)
        case "Concat", _:
            return _joined(dims, node.attributes["axis"])
        case "Slice", _ if (cuts := _cuts(node, inputs)) is not None:
            return tuple(
                _cut(size, cuts[axis]) if axis in cuts else size for axis, size in enumerate(dims[0])
            )
        case op, _ if op in traits.BROADCASTING and (node.version or 0) >= 7:
            return broadcast(dims)
    return None


def element_type(node: Node, inputs: Sequence[Known]) -> int:
    """Of the output of an operator that `shape` knows."""
    match node.op:
        case "ConstantOfShape":
            return node.proto.attribute[0].t.data_type if node.proto.attribute else TensorProto.FLOAT
        case "ConvInteger":
            return TensorProto.INT32
        case op if op in traits.COMPARISONS:
            return TensorProto.BOOL
    return inputs[1 if node.op == "Where" else 0].element_type


def values(node: Node, inputs: Sequence[Known], dims: tuple[int, ...]) -> Any:
    """The elements of the node's output, whose shape is `dims`."""
    arrays = [known.values for known in inputs if known.values is not None]
    match node.op:
        case "Shape" if inputs[0].dims is not None:
            return inputs[0].dims[node.attributes.get("start") : node.attributes.get("end")]
        case "Size" if inputs[0].dims is not None:
            return sizes.product(inputs[0].dims)
        case "ConstantOfShape":
            (fill,) = node.proto.attribute
            return np.full(dims, int(weights.to_array(fill.t).item()), object)
        case op if op in _KEEPING_VALUES:
            return inputs[0].values
        case _ if len(arrays) < len(inputs) - node.inputs.count(""):
            return None
        case "Expand":
            return np.broadcast_to(arrays[0], dims)
        case "ReduceProd" if arrays[0].ndim == 1 and dims in ((), (1,)):
            return sizes.product(arrays[0])
        case "Transpose":
            return np.transpose(arrays[0], node.attributes.get("perm"))
        case "Gather":
            return np.take(arrays[0], arrays[1].astype(np.int64), node.attributes["axis"])
        case "Concat":
            return np.concatenate(arrays, node.attributes["axis"])
        case "Slice" if (cuts := _cuts(node, inputs)) and all(map(_is_fixed, cuts.values())):
            return arrays[0][tuple(cuts.get(axis, slice(None)) for axis in range(len(dims)))]
        case op if op in _ARITHMETIC and (node.version or 0) >= 7:
            return [_ARITHMETIC[op](*operands) for operands in np.broadcast(*arrays)]
    return None


def broadcast(shapes: Sequence[Dims]) -> Dims:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reduce(sizes.broadcast, column) for column in columns)[::-1]


def _joined(shapes: Sequence[Dims], axis: int) -> Dims:
    columns = list(zip(*shapes, strict=True))
    # Off the axis all are equal, so any that has a name will do.
    dims = [min(column, key=lambda size: sizes.shown(size) is None) for column in columns]
    dims[axis] = reduce(sizes.add, columns[axis])
    return tuple(dims)


def _padded(dims: Dims, pads: Sequence[Size]) -> Dims:
    sides = zip(dims, pads[: len(dims)], pads[len(dims) :], strict=True)
    return tuple(reduce(sizes.add, parts) for parts in sides)


def _convolved(data: Dims, weight: Dims, given: dict[str, Any]) -> Dims | None:
    """Only with a stride of 1, since any other rounds."""
    lengths, window = data[2:], weight[2:]
    if set(given.get("strides", ())) - {1}:
        return None
    if given["auto_pad"] in ("SAME_UPPER", "SAME_LOWER"):
        return data[0], weight[0], *lengths
    pads = given.get("pads") if given["auto_pad"] == "NOTSET" else None
    padded = _padded(lengths, pads) if pads else lengths
    gaps = zip(window, given.get("dilations", [1] * len(window)), strict=True)
    lost = [sizes.multiply(sizes.subtract(size, 1), dilation) for size, dilation in gaps]
    return data[0], weight[0], *map(sizes.subtract, padded, lost)


def _reshaped(old: Dims | None, target: Dims, allows_zero: bool) -> Dims:
    dims = [
        (old[axis] if old else None) if size == 0 and not allows_zero else size
        for axis, size in enumerate(target)
    ]
    if old is not None and dims.count(-1) == 1:
        rest = [size for size in dims if size != -1]
        if all(map(sizes.is_count, rest)):
            dims[dims.index(-1)] = _quotient(old, rest)
    return tuple(dims)


def _quotient(above: Dims, below: Sequence[Size]) -> Size:
    """Equal factors cancel first, since a sum cannot be divided out of a product."""
    left, right = list(above), []
    for size in below:
        if size in left:
            left.remove(size)
        else:
            right.append(size)
    return sizes.divide(sizes.product(left), sizes.product(right))


def _cuts(node: Node, inputs: Sequence[Known]) -> dict[int, slice] | None:
    """A Slice's bounds by axis. Before opset 10 they were attributes."""
    given = node.attributes
    for role, name, known in zip(
        ("starts", "ends", "axes", "steps"), node.inputs[1:], inputs[1:], strict=False
    ):
        if name:
            if known.values is None:
                return None
            given[role] = list(known.values.flat)
    count, every_axis = len(given["starts"]), range(len(inputs[0].dims or ()))
    axes, steps = given.get("axes", range(count)), given.get("steps", [1] * count)
    bounds = zip(axes, given["starts"], given["ends"], steps, strict=True)
    return {every_axis[axis]: slice(start, end, step) for axis, start, end, step in bounds}


def _is_fixed(cut: slice) -> bool:
    """Whether Python's slice does the same. Going backwards, runtimes clamp far bounds in their own ways."""
    are_numbers = all(isinstance(bound, int) for bound in (cut.start, cut.stop, cut.step))
    return are_numbers and (cut.step > 0 or (cut.start == -1 and cut.stop < 0))


def _cut(size: Size, cut: slice) -> Size:
    """The length of a slice of one axis."""
    if isinstance(size, int) and _is_fixed(cut):
        return len(range(size)[cut])
    stop = size if isinstance(cut.stop, int) and cut.stop >= _TO_THE_END else cut.stop
    if cut.step != 1 or not (sizes.is_count(cut.start) and sizes.is_count(stop)):
        return None
    if sizes.is_count(sizes.subtract(size, stop)):
        return sizes.subtract(stop, cut.start)
    return sizes.clipped(stop, size) if cut.start == 0 and isinstance(size, int) else None
