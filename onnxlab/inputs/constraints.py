"""What a model's nodes reveal about the inputs that it can take."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.ops import types
from onnxlab.graph.storage import weights
from onnxlab.metrics import elements

LONGEST = "the longest sequence"  # stands for a size: that of the inputs' sequence dimension


class Bound(NamedTuple):
    """Integers from `low` up to, but without, `high + extra`. `high` may name a dynamic dimension."""

    low: int
    high: int | str
    why: str
    extra: int = 0


class _Use(NamedTuple):
    node: Node
    position: int
    offset: int  # what was added to the values on their way here


# Operators that only move values around, and the inputs whose values they pass on (None: all).
_PASSING: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), (0,)),
    **dict.fromkeys(("Transpose", "Expand", "Tile", "Slice", "Split", "Pad", "Compress", "Abs"), (0,)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ReduceMax", "ReduceMin"), (0,)),
    **dict.fromkeys(("ArrayFeatureExtractor", "StringNormalizer", "StringSplit", "Tokenizer"), (0,)),
    "Concat": None,
    "Where": (1, 2),
}
_INDEXING = {"Gather", "GatherElements", "GatherBlockQuantized", "Scatter", "ScatterElements"}
_SIZING = {("Reshape", 1), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0), ("Loop", 0), ("Range", 1)}
_COMPARING = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def bounds(model: Model, name: str) -> Iterator[Bound]:
    """Every limit that the consumers of an integer input put on it."""
    for use in _uses(model, name):
        if bound := _bound(model, use):
            yield bound._replace(
                low=max(bound.low - use.offset, min(bound.low, 0)), extra=bound.extra - use.offset
            )


def is_mask(model: Model, name: str, kind: str) -> bool:
    """Whether an input is called a mask, or is an integer used as one: as a condition, or taken from 1."""
    if re.search("mask(?!ed)", name, re.IGNORECASE):
        return True
    return kind == "int" and any(
        (node.op, position) in (("Where", 0), ("Not", 0), ("And", 0), ("And", 1))
        or ((node.op, position) == ("Sub", 1) and _number(model, node, 0) == 1 and node.inputs[1] != name)
        for node, position, _ in _uses(model, name)
    )


def is_divisor(model: Model, name: str) -> bool:
    return any(
        (node.op, position) in (("Div", 1), ("Reciprocal", 0)) for node, position, _ in _uses(model, name)
    )


def is_extended(model: Model, name: str, axis: int, rank: int) -> bool:
    """Whether something is appended to an input along an axis, as to a decoder's cache."""
    return any(
        (node.op, position) == ("Concat", 0) and node.attributes.get("axis") in (axis, axis - rank)
        for node, position, _ in _uses(model, name)
    )


def image_layer(model: Model, name: str) -> tuple[int, int] | None:
    """The rank and channel count that a convolution wants of this input."""
    for node in model.main.consumers.get(name, ()):
        kernel = _shape(model, node, 1) if node.op == "Conv" and node.inputs[:1] == (name,) else None
        if kernel and len(kernel) > 2 and isinstance(kernel[1], int):
            return len(kernel), kernel[1] * node.attributes.get("group", 1)
    return None


def width(model: Model, name: str) -> int | None:
    """The last dimension that a matrix product wants of this input."""
    for node in model.main.consumers.get(name, ()):
        if node.op in ("MatMul", "Gemm") and node.inputs[0] == name and not node.attributes.get("transA"):
            matrix = _shape(model, node, 1) or ()
            if len(matrix) == 2 and isinstance(rows := matrix[node.attributes.get("transB", 0)], int):
                return rows
    return None


def vocabulary(model: Model, name: str, textual: bool) -> list[Any]:
    """The labels or keys that an input's consumers know."""
    fields = ("keys_strings", "cats_strings", "string_vocabulary", "pool_strings", "classes_strings")
    fields_in_use = fields if textual else ("int64_vocabulary", "cats_int64s", "keys_int64s")
    return [key for use in _uses(model, name) for f in fields_in_use for key in _items(use.node, f)]


def features(model: Model, name: str) -> dict[int, tuple[float, float]]:
    """The centre and spread of a table's columns, as a scaler or the splits of trees reveal them."""
    found = {}
    shape = types.shape(model.type_of(name))
    for node, position, _ in _uses(model, name):
        if node.domain != "ai.onnx.ml" or _shape(model, node, position) != shape:
            continue
        scaler = _items(node, "offset"), _items(node, "scale")
        for column, (offset, scale) in enumerate(zip(*scaler, strict=False)):
            found[column] = offset, 1 / (scale or 1)
        splits: dict[int, list[float]] = {}
        limits = _items(node, "nodes_values", "nodes_values_as_tensor", "nodes_splits")
        tree = _items(node, "nodes_featureids"), limits, _items(node, "nodes_modes")
        for column, split, mode in zip(*tree, strict=False):
            if mode != "LEAF" and math.isfinite(split):
                splits.setdefault(column, []).append(split)
        for column, known in splits.items():
            found[column] = float(np.mean(known)), float(np.std(known)) or abs(known[0]) or 1
    return found


def _items(node: Node, *names: str) -> list[Any]:
    """The first of these attributes that is given, whether as a list or as a tensor."""
    value = next((node.attributes[name] for name in names if name in node.attributes), None)
    if isinstance(value, TensorProto) and not weights.unread(value):
        return weights.to_array(value).reshape(-1).tolist()
    return value if isinstance(value, list) else []


def thresholds(model: Model) -> set[float]:
    """The magnitudes at which a model clips or compares its floats."""
    found = set()
    for node in (node for scope in model.scopes for node in scope.nodes):
        if node.op in ("Clip", "Min", "Max", *_COMPARING):
            limits = [_number(model, node, position, "float") for position in range(len(node.inputs))]
            found |= {abs(n) for n in (*limits, *node.attributes.values()) if isinstance(n, float)}
    return found


def _uses(model: Model, name: str) -> Iterator[_Use]:
    """The nodes that an input's values reach, through reshapes, casts, subgraphs and function calls."""
    pending: list[tuple[Scope, str, int]] = [(model.main, name, 0)]
    seen = set()
    while pending:
        scope, name, offset = pending.pop()
        if (scope, name) in seen:
            continue
        seen.add((scope, name))
        for node in scope.consumers.get(name, ()):
            pending += [(body, name, offset) for body in node.bodies.values() if name in body.captures]
            for position in (index for index, read in enumerate(node.inputs) if read == name):
                yield _Use(node, position, offset)
                pending += _onward(model, _Use(node, position, offset))


def _onward(model: Model, use: _Use) -> list[tuple[Scope, str, int]]:
    node, position, offset = use
    callee = model.functions.get((node.domain, node.op, node.proto.overload)) or node.bodies.get("body")
    if callee:
        return [(callee, name, offset) for name in callee.inputs[position : position + 1]]
    if node.op == "Add" or (node.op, position) == ("Sub", 0):
        if (step := _number(model, node, 1 - position, "int")) is None:
            return []
        offset += int(step if node.op == "Add" else -step)
    elif node.op not in _PASSING or position not in (_PASSING[node.op] or (position,)):
        return []
    return [(node.scope, name, offset) for name in node.outputs if name]


def _bound(model: Model, use: _Use) -> Bound | None:
    node, position, _ = use
    op, axis = node.op, node.attributes.get("gather_axis", node.attributes.get("axis", 0))

    def size(operand: int, axis: int) -> int | str | None:
        shape = _shape(model, node, operand) or ()
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def index(rows: int | str | None) -> Bound:
        if rows is None:
            return Bound(0, 2, f"indexes a table of unknown size, in {op}")
        return Bound(0, rows, f"indexes {rows} rows, in {op}")

    if op in _INDEXING and position == 1:
        return index(size(0, axis))
    if op in ("GatherND", "ScatterND") and position == 1:
        first, depth = node.attributes.get("batch_dims", 0), size(1, -1)
        sizes = [size(0, first + n) for n in range(min(depth, 16) if isinstance(depth, int) else 1)]
        return index(min((n for n in sizes if isinstance(n, int)), default=size(0, first)))
    if op in ("EmbedLayerNormalization", "QEmbedLayerNormalization") and position in (0, 1, 8):
        return index(size({0: 2, 1: 4, 8: 3}[position], 0))
    if op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss") and position == 1:
        return index(size(0, 1))
    if op == "OneHot" and position == 0:
        return index(int(_number(model, node, 1) or 0) or None)
    if op in ("LSTM", "GRU", "RNN") and position == 4:
        return Bound(
            1, size(0, node.attributes.get("layout", 0)) or LONGEST, f"a sequence length, in {op}", 1
        )
    if op == "ReverseSequence" and position == 1:
        return Bound(
            1, size(0, node.attributes.get("time_axis", 0)) or LONGEST, f"a sequence length, in {op}", 1
        )
    if op in _COMPARING and _counts_up(node, 1 - position):
        return Bound(1, LONGEST, "a sequence length, compared with positions", 1)
    if op == "TopK" and position == 1:
        return Bound(1, size(0, axis) or 1, "how many to take, in TopK", 1)
    if op in ("Div", "Mod", "Pow") and position == 1:
        return Bound(1, 4 if op == "Pow" else 10, f"the second operand of {op}")
    return Bound(1, 5, f"a size or count, in {op}") if (op, position) in _SIZING else None


def _counts_up(node: Node, position: int) -> bool:
    """Whether an operand is a Range, perhaps reshaped."""
    for _ in range(8):
        source = node.scope.producers.get(node.inputs[position]) if 0 <= position < len(node.inputs) else None
        if source is None or source.op not in _PASSING:
            return source is not None and source.op == "Range"
        node, position = source, 0
    return False


def _shape(model: Model, node: Node, position: int) -> types.Shape | None:
    return (
        types.shape(model.type_of(node.inputs[position], node.scope)) if position < len(node.inputs) else None
    )


def _number(model: Model, node: Node, position: int, kind: str | None = None) -> float | None:
    """An operand's value, if it is a constant with one finite number, of that kind if one is given."""
    weight = model.constant(node.inputs[position], node.scope) if 0 <= position < len(node.inputs) else None
    if weight is None or math.prod(weight.dims) != 1 or weights.unread(weight):
        return None
    array = weights.to_array(weight)
    if elements.kind(array.dtype) not in ([kind] if kind else ["float", "int"]) or array.dtype.kind == "c":
        return None
    return number if math.isfinite(number := float(array.item())) else None
