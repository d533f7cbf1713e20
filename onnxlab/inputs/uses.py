"""Follow an input's values to the nodes that use them, and read those nodes' constants."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto

from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.ops import types
from onnxlab.graph.storage import weights
from onnxlab.metrics import elements

# Operators that only move values around, and the operands whose values they pass on (None: all).
PASSING: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), (0,)),
    **dict.fromkeys(("Transpose", "Expand", "Tile", "Slice", "Split", "Pad", "Compress", "Abs"), (0,)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ReduceMax", "ReduceMin"), (0,)),
    **dict.fromkeys(("ArrayFeatureExtractor", "StringNormalizer", "StringSplit", "Tokenizer"), (0,)),
    **dict.fromkeys(("Imputer", "OptionalGetElement"), (0,)),
    "Concat": None,
    "Where": (1, 2),
}
COMPARING = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
MEASURING = {"Shape", "Size"}  # their results do not depend on their operand's values
_SMALL = 4096  # elements; a larger constant is a weight, and says nothing about the inputs


class Use(NamedTuple):
    """A node that reads an input's values as its operand number `position`."""

    node: Node
    position: int
    offset: int  # what was added to the values on their way here

    def is_(self, *places: tuple[str, int]) -> bool:
        """Whether this is one of the given operands, each an operator and a position."""
        return (self.node.op, self.position) in places


_Consumers = dict[tuple[Scope, str], list[tuple[Node, int]]]
_consumers: WeakKeyDictionary[Model, _Consumers] = WeakKeyDictionary()


def consumers(model: Model, scope: Scope, name: str) -> list[tuple[Node, int]]:
    """The nodes that list a tensor as an operand, in its scope or a nested one, each with the position.

    The index is made once, so that a Concat of thousands of inputs is not scanned for each of them.
    """
    if model not in _consumers:
        index: _Consumers = {}
        for node in (node for each in model.scopes for node in each.nodes):
            for position, read in enumerate(node.inputs):
                if home := node.scope.home(read):
                    index.setdefault((home, read), []).append((node, position))
        _consumers[model] = index
    return _consumers[model].get((scope, name), [])


def uses(model: Model, name: str) -> Iterator[Use]:
    """The nodes that an input's values reach, through reshapes, casts, subgraphs and function calls."""
    pending: list[tuple[Scope, str, int]] = [(model.main, name, 0)]
    seen = set()
    while pending:
        scope, name, offset = pending.pop()
        if (scope, name) not in seen:
            seen.add((scope, name))
            for node, position in consumers(model, scope, name):
                yield Use(node, position, offset)
                pending += _onward(model, Use(node, position, offset))


def _onward(model: Model, use: Use) -> list[tuple[Scope, str, int]]:
    node, position, offset = use
    if body := callee(model, node) or node.bodies.get("body"):
        return [(body, name, offset) for name in body.inputs[position : position + 1]]
    if node.op == "Add" or use.is_(("Sub", 0)):
        if (step := number(model, node, 1 - position, "int")) is None:
            return []
        offset += int(step if node.op == "Add" else -step)
    elif not passes(node, position):
        return []
    return [(node.scope, name, offset) for name in node.outputs if name]


def passes(node: Node, position: int) -> bool:
    """Whether the values of an operand reappear in the node's result."""
    return node.op in PASSING and position in (PASSING[node.op] or (position,))


def callee(model: Model, node: Node) -> Scope | None:
    """The model's own function that a node calls."""
    return model.functions.get((node.domain, node.op, node.proto.overload)) if model.functions else None


def producer(node: Node, position: int) -> Node | None:
    """The node that makes an operand."""
    name = node.inputs[position] if 0 <= position < len(node.inputs) else ""
    home = node.scope.home(name)
    return home.producers.get(name) if home else None


def operand_shape(model: Model, node: Node, position: int) -> types.Shape | None:
    if position >= len(node.inputs):
        return None
    return types.shape(model.type_of(node.inputs[position], node.scope))


def constant(model: Model, node: Node, position: int) -> np.ndarray | None:
    """An operand's value, if it is a small stored tensor of real numbers, perhaps cast on its way."""
    if (maker := producer(node, position)) and maker.op in ("Cast", "CastLike", "Identity", "Unsqueeze"):
        node, position = maker, 0
    weight = model.constant(node.inputs[position], node.scope) if 0 <= position < len(node.inputs) else None
    if weight is None or math.prod(weight.dims) > _SMALL or weights.unread(weight):
        return None
    array = weights.to_array(weight)
    return array if elements.kind(array.dtype) in ("float", "int") and array.dtype.kind != "c" else None


def number(model: Model, node: Node, position: int, kind: str | None = None) -> float | None:
    """An operand's value, if it is a constant with one finite number, of that kind if one is given."""
    array = constant(model, node, position)
    if array is None or array.size != 1 or kind not in (None, elements.kind(array.dtype)):
        return None
    return value if math.isfinite(value := float(array.item())) else None


def items(node: Node, *names: str) -> list[Any]:
    """The first of these attributes that is given, whether as a list or as a tensor."""
    attributes = node.attributes
    value = next((attributes[name] for name in names if name in attributes), None)
    if isinstance(value, TensorProto) and not weights.unread(value):
        return weights.to_array(value).reshape(-1).tolist()
    return value if isinstance(value, list) else []
