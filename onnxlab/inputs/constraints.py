"""What a model's nodes reveal about the inputs that it can take."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, traits, uses
from onnxlab.graph.analysis.uses import Use, items, number, operand_shape
from onnxlab.graph.facts import once_per_model

LONGEST = "the longest sequence"  # stands for a size: that of the inputs' sequence dimension
CACHED = "the cached tokens"  # stands for the length of a decoder's cache, or for 0


class Bound(NamedTuple):
    """Integers from `low` up to, but without, `high + extra`. `high` may name a dynamic dimension."""

    low: int
    high: int | str
    why: str
    extra: int = 0
    # An `index` picks a row, a `length` must fit a dimension, and a `habit` only keeps a number sensible.
    kind: Literal["index", "length", "habit"] = "length"


_INDEXING = {"Gather", "GatherElements", "GatherBlockQuantized", "Scatter", "ScatterElements"}
_SIZING = {("Reshape", 1), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0), ("Loop", 0), ("Range", 1)}


def bounds(model: Model, name: str) -> Iterator[Bound]:
    """Every limit that the consumers of an integer input put on it."""
    for use in uses.of_input(model, name):
        if bound := _bound(model, use):
            yield bound._replace(
                low=max(bound.low - use.offset, min(bound.low, 0)), extra=bound.extra - use.offset
            )


def compared_with(model: Model, name: str) -> list[int]:
    """The values at which a comparison of an integer input with a constant turns, such as sample rates."""
    limits = (
        (number(model, use.node, 1 - use.position), use.offset)
        for use in uses.of_input(model, name)
        if use.node.op in traits.COMPARISONS
    )
    return [int(limit) - offset for limit, offset in limits if limit is not None]


def is_divisor(model: Model, name: str) -> bool:
    return any(use.is_(("Div", 1), ("Reciprocal", 0)) for use in uses.of_input(model, name))


@once_per_model
def is_position(model: Model, name: str) -> bool:
    """Whether a row of integers numbers the tokens: an operator takes it so, or it becomes rotary angles."""
    for use in uses.of_input(model, name):
        if use.is_in(traits.POSITION_OPERANDS):
            return True
        if use.node.op in ("Mul", "MatMul", "Einsum") and _leads_to(model, use.node, {"Sin", "Cos"}):
            return True
    return False


def is_waveform(model: Model, name: str) -> bool:
    """Whether an input is cut into frames by a transform or a wide convolution, perhaps once normalized."""
    for use in uses.of(model, [(model.main, name)], lambda use: use.node.op in ("Add", "Sub", "Mul", "Div")):
        kernel = operand_shape(model, use.node, 1) if use.is_(("Conv", 0)) else None
        if kernel and len(kernel) == 3 and kernel[1] == 1 and use.node.attributes.get("group", 1) == 1:
            return isinstance(kernel[2], int) and kernel[2] >= 10
        if use.is_(("STFT", 0)):
            return True
    return False


def _leads_to(model: Model, node: Node, ops: set[str]) -> bool:
    """Whether a node's result is only moved around until one of these operators reads it."""
    return any(use.node.op in ops for use in uses.of(model, flow.results([node])))


def is_extended(model: Model, name: str, rank: int) -> bool:
    """Whether something is appended to an input along its last axis but one, as to a decoder's cache."""
    return any(
        use.is_in(traits.CACHE_OPERANDS)
        or (use.is_(("Concat", 0)) and use.node.attributes.get("axis") in (rank - 2, -2))
        for use in uses.of_input(model, name)
    )


def image_layer(model: Model, name: str) -> tuple[int, int] | None:
    """The rank and channel count that a convolution wants of this input."""
    for node in model.main.consumers.get(name, ()):
        kernel = operand_shape(model, node, 1) if node.op == "Conv" and node.inputs[:1] == (name,) else None
        if kernel and len(kernel) > 2 and isinstance(kernel[1], int):
            return len(kernel), kernel[1] * node.attributes.get("group", 1)
    return None


def width(model: Model, name: str) -> int | None:
    """The last dimension that a matrix product wants of this input."""
    for node in model.main.consumers.get(name, ()):
        if node.op in ("MatMul", "Gemm") and node.inputs[0] == name and not node.attributes.get("transA"):
            matrix = operand_shape(model, node, 1) or ()
            if len(matrix) == 2 and isinstance(rows := matrix[node.attributes.get("transB", 0)], int):
                return rows
    return None


def vocabulary(model: Model, name: str, textual: bool) -> list[Any]:
    """The labels or keys that an input's consumers know."""
    fields = ("keys_strings", "cats_strings", "string_vocabulary", "pool_strings", "classes_strings")
    fields_in_use = fields if textual else ("int64_vocabulary", "cats_int64s", "keys_int64s")
    return [key for use in uses.of_input(model, name) for f in fields_in_use for key in items(use.node, f)]


@once_per_model
def thresholds(model: Model) -> set[float]:
    """The magnitudes at which a model clips or compares its floats."""
    found = set()
    for node in model.nodes:
        if node.op in ("Clip", "Min", "Max") or traits.orders(node):
            limits = [number(model, node, position, "float") for position in range(len(node.inputs))]
            found |= {abs(n) for n in (*limits, *node.attributes.values()) if isinstance(n, float)}
    return found


def _bound(model: Model, use: Use) -> Bound | None:
    node, position = use.node, use.position
    op, axis = node.op, node.attributes.get("gather_axis", node.attributes.get("axis", 0))

    def size(operand: int, axis: int) -> int | str | None:
        shape = operand_shape(model, node, operand) or ()
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def index(rows: int | str | None) -> Bound:
        if rows is None:
            return Bound(0, 2, f"indexes a table of unknown size, in {op}", kind="index")
        return Bound(0, rows, f"indexes {rows} rows, in {op}", kind="index")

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
        return index(int(number(model, node, 1) or 0) or None)
    if op in ("LSTM", "GRU", "RNN") and position == 4:
        return Bound(
            1, size(0, node.attributes.get("layout", 0)) or LONGEST, f"a sequence length, in {op}", 1
        )
    if op == "ReverseSequence" and position == 1:
        return Bound(
            1, size(0, node.attributes.get("time_axis", 0)) or LONGEST, f"a sequence length, in {op}", 1
        )
    if traits.orders(node) and (other := uses.origin(node, 1 - position)) and other.op == "Range":
        return Bound(1, LONGEST, "a sequence length, compared with positions", 1)
    if op == "TopK" and position == 1:
        return Bound(1, size(0, axis) or 1, "how many to take, in TopK", 1)
    if op in ("Div", "Mod", "Pow") and position == 1:
        return Bound(1, 4 if op == "Pow" else 10, f"the second operand of {op}", kind="habit")
    return Bound(1, 5, f"a size or count, in {op}", kind="habit") if (op, position) in _SIZING else None
