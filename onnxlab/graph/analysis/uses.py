"""What reads a tensor's values, what makes a node's operand, and which operands are constant."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnxlab.graph.analysis import flow, traits
from onnxlab.graph.analysis.flow import Value
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.model import Model
from onnxlab.graph.ops import constants, types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights
from onnxlab.metrics import elements


class Use(NamedTuple):
    """A node that reads some values as its operand number `position`."""

    node: Node
    position: int
    offset: int = 0  # what was added to the values on their way here

    def is_(self, *places: tuple[str, int]) -> bool:
        """Whether this is one of the given operands, each an operator and a position."""
        return (self.node.op, self.position) in places

    def is_in(self, operands: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether one of the tables of operands in `traits` lists this one."""
        return self.position in operands.get(self.node.label, ())


def consumers(model: Model, scope: Scope, name: str) -> list[tuple[Node, int]]:
    """The nodes that list a tensor as an operand, in its scope or a nested one, each with the position."""
    return _consumers(model).get((scope, name), [])


@once_per_model
def _consumers(model: Model) -> dict[Value, list[tuple[Node, int]]]:
    """The index is made once, so that a Concat of thousands of inputs is not scanned for each of them."""
    index: dict[Value, list[tuple[Node, int]]] = {}
    for node in model.nodes:
        for position, name in enumerate(node.inputs):
            if home := node.scope.home(name):
                index.setdefault((home, name), []).append((node, position))
    return index


def of_input(model: Model, name: str) -> Iterator[Use]:
    """The nodes that an input's values reach, through reshapes, casts, subgraphs and function calls."""
    return of(model, [(model.main, name)])


def of(model: Model, values: Iterable[Value], through: Callable[[Use], bool] | None = None) -> Iterator[Use]:
    """The nodes that these tensors' values reach, also `through` further nodes than those that move them."""
    pending = [(value, 0) for value in values]
    seen = set()
    while pending:
        value, offset = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        pending += [(outer, offset) for outer in flow.returned_as(model, value)]
        for node, position in consumers(model, *value):
            yield (use := Use(node, position, offset))
            if body := flow.callee(model, node) or node.bodies.get("body"):
                pending += [((body, name), offset) for name in body.inputs[position : position + 1]]
            elif (step := _step(model, use)) is not None or (through and through(use)):
                pending += [(result, offset + (step or 0)) for result in flow.results([node])]


def _step(model: Model, use: Use) -> int | None:
    """What a node adds to the values that it hands on; None if it does something else with them."""
    if use.node.op == "Add" or use.is_(("Sub", 0)):
        step = number(model, use.node, 1 - use.position, "int")
        return None if step is None else int(step if use.node.op == "Add" else -step)
    return 0 if traits.passes(use.node, use.position) else None


def producer(node: Node, position: int) -> Node | None:
    """The node that makes an operand."""
    return node.scope.producer(node.input(position)) if position >= 0 else None


def origin(node: Node, position: int) -> Node | None:
    """The node that computes an operand, casts and reshapes aside."""
    found, seen = producer(node, position), set()
    while found and traits.passes(found, 0) and found not in seen:
        seen.add(found)
        found = producer(found, 0)
    return found


def operand_shape(model: Model, node: Node, position: int) -> types.Shape | None:
    return types.shape(model.type_of(node.input(position), node.scope))


def constant(model: Model, node: Node, position: int) -> np.ndarray | None:
    """An operand's value, if it is a small constant of real numbers, be it stored or computed."""
    name = node.input(position) if position >= 0 else ""
    array = constants.small_value(model, name, node.scope) if name else None
    if array is None or elements.kind(array.dtype) not in ("float", "int") or array.dtype.kind == "c":
        return None
    return array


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
