"""The ordered, name-exact comparison, for golden files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, ValueInfoProto

from onnxlab.graph import ModelLike, Node, Scope, as_model
from onnxlab.graph.ops import types
from onnxlab.graph.storage import weights
from onnxlab.wording import plain

# What is compared, then its value in the model and in the reference. The facts come lazily and the first
# difference ends them, so each may rely on all earlier ones being equal.
_Facts = Iterator[tuple[str, object, object]]


@dataclass(frozen=True)
class StrictResult:
    """True when nothing differs; otherwise `message` gives the first difference."""

    is_ok: bool
    message: str = ""

    def __bool__(self) -> bool:
        return self.is_ok


def compare_strict(
    model: ModelLike, reference: ModelLike, *, attributes: bool = False, values: bool = False
) -> StrictResult:
    """Compare inputs, outputs, initializers and nodes in order and by name.

    Args:
        model: The model to check.
        reference: The model as it should be.
        attributes: Also compare the nodes' attributes, and with them subgraphs.
        values: Also compare the weights' values.

    Raises:
        ModelError: A model cannot be read.

    Example:
        >>> result = compare_strict(optimized, "golden.onnx", attributes=True)
        >>> assert result, result.message
    """
    for what, found, expected in _graph(as_model(model).main, as_model(reference).main, attributes, values):
        if found != expected:
            return StrictResult(
                False, plain(f"{what}: {found!r} in the model, {expected!r} in the reference")
            )
    return StrictResult(True)


def _graph(a: Scope, b: Scope, attributes: bool, values: bool) -> _Facts:
    yield from _each("input", a.proto.input, b.proto.input, _value_info)
    yield from _each("output", a.proto.output, b.proto.output, _value_info)
    stored_a, stored_b = (list(scope.initializers.items()) for scope in (a, b))
    yield from _each("initializer", stored_a, stored_b, partial(_initializer, values=values))
    yield from _each("node", a.nodes, b.nodes, partial(_node, attributes=attributes, values=values))


def _each(kind: str, a: Sequence[Any], b: Sequence[Any], facts: Callable[[Any, Any], _Facts]) -> _Facts:
    yield f"{kind} count", len(a), len(b)
    for index, pair in enumerate(zip(a, b, strict=True)):
        yield from _within(f"{kind} {index}", facts(*pair))


def _within(place: str, facts: _Facts) -> _Facts:
    return ((f"{place} {what}".rstrip(), found, expected) for what, found, expected in facts)


def _value_info(a: ValueInfoProto, b: ValueInfoProto) -> _Facts:
    yield "name", a.name, b.name
    yield f"({a.name}) element type", types.type_name(a.type), types.type_name(b.type)
    yield from _within(f"({a.name})", _shape(*(types.shape(types.tensor_type(v.type)) for v in (a, b))))


def _shape(a: Sequence[object] | None, b: Sequence[object] | None) -> _Facts:
    yield "rank", "unknown" if a is None else len(a), "unknown" if b is None else len(b)
    for axis, sizes in enumerate(zip(a or (), b or (), strict=True)):
        found, expected = (size if isinstance(size, int) else "dynamic" for size in sizes)
        yield f"dimension {axis}", found, expected


def _initializer(a: tuple[str, weights.Weight], b: tuple[str, weights.Weight], values: bool) -> _Facts:
    (name_a, weight_a), (name_b, weight_b) = a, b
    yield "name", name_a, name_b
    yield from _within(f"({name_a})", _weight(weight_a, weight_b, values))


def _weight(a: weights.Weight, b: weights.Weight, values: bool) -> _Facts:
    yield "element type", types.dtype_name(weights.element_type(a)), types.dtype_name(weights.element_type(b))
    yield from _shape(list(a.dims), list(b.dims))
    if not values:
        return
    for number, (x, y) in enumerate(zip(weights.chunks(a), weights.chunks(b), strict=True)):
        both_nan = (x != x) & (y != y)
        for index in np.flatnonzero((x != y) & ~both_nan)[:1]:
            yield f"element {number * weights.CHUNK + index}", x.item(index), y.item(index)


def _node(a: Node, b: Node, attributes: bool, values: bool) -> _Facts:
    yield "operator", a.label, b.label
    facts = [
        _each("input", a.proto.input, b.proto.input, _name),
        _each("output", a.proto.output, b.proto.output, _name),
    ]
    if values and a.id in a.scope.weights and b.id in b.scope.weights:  # Constant nodes
        facts.append(_weight(a.scope.weights[a.id], b.scope.weights[b.id], values))
    if attributes:
        facts.append(_attributes(a, b, values))
    for each in facts:
        yield from _within(f"({a.op})", each)


def _name(a: str, b: str) -> _Facts:
    yield "name", a, b


def _attributes(a: Node, b: Node, values: bool) -> _Facts:
    yield "subgraphs", sorted(a.bodies), sorted(b.bodies)
    for name, body in a.bodies.items():
        yield from _within(name, _graph(body, b.bodies[name], True, values))
    bodies = {
        each.name for each in a.proto.attribute if each.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS)
    }
    for name in sorted({*a.attributes, *b.attributes} - bodies):
        x, y = a.attributes.get(name), b.attributes.get(name)
        if all(isinstance(value, TensorProto | SparseTensorProto) for value in (x, y)):
            yield from _within(f"attribute {name}", _weight(x, y, values or a.op != "Constant"))  # type: ignore[arg-type]
        elif repr(x) != repr(y):  # as text, NaN equals NaN
            yield f"attribute {name}", x, y
