"""What would tell the two sides of a change apart: values for each node that has a special case."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits, uses
from onnxlab.graph.ops import types
from onnxlab.metrics import elements

_ORDINARY_LIMIT = 1e6  # A larger constant stands for "no limit", or for a mask.
_TINY = 1e-2  # A smaller constant is taken for an epsilon.
_PAST_EXP = 100.0  # float32 ends at exp(88.7)
_HALVES = (0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 1.0, 2.0, -1.0, 0.0)
_LIMIT_ATTRIBUTES = {"Clip": ("min", "max"), "ThresholdedRelu": ("alpha",), "Binarizer": ("threshold",)}
_LIMIT_ATTRIBUTES |= {"Shrink": ("lambd",), "Imputer": ("replaced_value_float",)}
_SIGNIFICAND_BITS: dict[int, int] = {
    TensorProto.FLOAT: 24,
    TensorProto.DOUBLE: 53,
    TensorProto.FLOAT16: 11,
    TensorProto.BFLOAT16: 8,
}


class Aim(NamedTuple):
    """Values that one operand of a node should take."""

    edge: str  # the name of the edge that it belongs to
    why: str  # what the node does, to follow its name
    position: int
    values: Sequence[float]
    # If the values cannot be traced to an input, the inputs are scaled by these factors in the hope of them.
    factors: Sequence[float] = ()


def of_any_node(model: Model, node: Node) -> Iterator[Aim]:
    """The special cases that a graph provides for. They may lead to a change, so all nodes count."""
    if node.op == "IsNaN" or (node.op == "Equal" and len(set(node.inputs)) == 1):
        if not follows_softmax(node):
            yield Aim("NaN", "tests for NaN", 0, [math.nan])
    elif node.op == "IsInf":
        yield Aim("infinity", "tests for infinity", 0, [math.inf, -math.inf])
    elif node.op == "Imputer":
        missing = node.attributes.get("replaced_value_float", 0.0)
        yield Aim("NaN" if math.isnan(missing) else "limits", "replaces missing values", 0, [missing])
    elif node.op == "Mod":
        yield from _multiples(model, node)
    elif node.op in traits.COMPARISONS:
        for position in (0, 1):
            yield from _limits(node, "compares with", position, uses.constant(model, node, 1 - position))


def of_changed_node(model: Model, node: Node) -> Iterator[Aim]:
    """The inputs on which this node's way of doing its job could part from another way."""
    op, attributes = node.op, node.attributes
    if op in ("Clip", "Min", "Max"):
        for position in range(len(node.inputs)):
            operand = 0 if op == "Clip" or position else 1
            yield from _limits(node, "is limited at", operand, uses.constant(model, node, position))
    for name in _LIMIT_ATTRIBUTES.get(op, ()):
        if isinstance(limit := attributes.get(name), float):
            yield from _limits(
                node, "has a limit at", 0, np.array([limit, -limit] if op == "Shrink" else limit)
            )
    if op == "HardSigmoid" and attributes["alpha"]:
        ends = (np.array([0, 1]) - attributes["beta"]) / attributes["alpha"]
        yield from _limits(node, "levels off at", 0, ends)
    if op == "Mod" and uses.number(model, node, 1, "float"):
        yield from _limits(node, "wraps around at", 0, uses.constant(model, node, 1))
    if op in traits.RECURRENT_OPERANDS and (clip := attributes.get("clip")):
        yield Aim("limits", f"clips its gates at {clip:g}", 0, [], (2 * clip,))
    if op in ("Round", "Floor", "Ceil") or (op == "Cast" and _kind(attributes.get("to", 0)) == "int"):
        yield Aim("rounding", "rounds", 0, _HALVES)
    if op == "QuantizeLinear" and (scale := uses.number(model, node, 1)):
        yield Aim("rounding", "rounds", 0, [half * scale for half in _HALVES])
    if op in ("Exp", "Cosh", "Sinh") or (op == "Log" and _producer(node) in ("Softmax", "Sigmoid")):
        yield Aim(
            "large values",
            "overflows or underflows in float32",
            0,
            [_PAST_EXP, -1.1 * _PAST_EXP] if op != "Log" else [],
            (30, 300),
        )
    if op in ("Tanh", "Softsign", "Atan"):
        yield Aim("limits", "levels off", 0, [1.5, -1.5])
    if op in ("Add", "Sub"):
        yield from _offsets(model, node)
    if op == "NonMaxSuppression":
        yield from _limits(node, "drops scores up to", 1, uses.constant(model, node, 4))
    if op == "Div":
        yield from _multiples(model, node)
    if op in ("Mod", "Abs"):
        yield Aim("index −1", "turns negative numbers into positive ones", 0, [-1])
    yield from _epsilons(model, node)


def follows_softmax(node: Node) -> bool:
    """Such a test for NaN is there for a row whose scores are all masked, not for NaN in the data."""
    return _producer(node) == "Softmax"


def _producer(node: Node) -> str:
    """The operator that computes a node's first operand, casts and reshapes aside."""
    producer = uses.origin(node, 0)
    return producer.op if producer else ""


def _limits(node: Node, verb: str, position: int, constant: np.ndarray | None) -> Iterator[Aim]:
    if constant is None:
        return
    is_integer = elements.kind(constant.dtype) == "int"
    for limit in np.unique(constant.astype(float))[:8].tolist():
        if math.isinf(limit) and node.op == "Equal":
            yield Aim("infinity", "tests for infinity", position, [limit])
        elif abs(limit) <= (2**52 if is_integer else _ORDINARY_LIMIT):
            near = [limit] if node.op == "Equal" else _around(limit, is_integer)
            factors = [factor for factor in (4, 30, 2 * abs(limit)) if 1 < abs(limit) > factor / 20]
            yield Aim("limits", f"{verb} {limit:g}", position, near, factors)


def _multiples(model: Model, node: Node) -> Iterator[Aim]:
    if (step := uses.number(model, node, 1, "int")) and step > 1:
        yield Aim("limits", f"divides by {step:g}", 0, [step, step + 1, 2 * step + 1])


def _offsets(model: Model, node: Node) -> Iterator[Aim]:
    """A length less a window changes its sign there, and whatever reads it then behaves otherwise."""
    for position in (0, 1):
        if (offset := uses.number(model, node, 1 - position, "int")) and 2 < abs(offset) < _ORDINARY_LIMIT:
            yield Aim("limits", f"is offset by {abs(offset):g}", position, [abs(offset) + 1, abs(offset) + 2])


def _around(limit: float, is_integer: bool) -> list[float]:
    """A limit itself, and values on both sides of it: near ones, and ones that pass it clearly."""
    if is_integer:
        return [limit, limit + 1, limit - 1]
    steps = [abs(limit) * share for share in (2e-5, 5e-4, 1e-2, 0.75)] if limit else [1e-3]
    return [limit, *(limit + sign * step for step in reversed(steps) for sign in (1, -1))]


def of_cast(model: Model, node: Node) -> Iterator[Aim]:
    """Integers that the type which they are cast to does not hold, or that need the room which it gives."""
    if node.op not in ("Cast", "CastLike"):
        return
    source, target = (
        types.element_type(model.type_of(name, node.scope)) for name in (node.inputs[0], node.id)
    )
    if _kind(source) != "int" or not (target in _SIGNIFICAND_BITS or _kind(target) == "int"):
        return
    largest, exact = _largest_integer(source), _largest_integer(target)
    if values := [value for value in (exact + 1, exact + 3, 101 * exact + 1) if value <= min(largest, 2**53)]:
        yield Aim("large integers", f"keeps integers only up to {exact:,}", 0, values)
    elif largest < exact and _kind(target) == "int":
        # At the very end of the range even adding 1 would overflow, and no real data lies there.
        yield Aim("large integers", f"makes room for results beyond {largest:,}", 0, [largest // 4])


def casts_narrowly(node: Node) -> bool:
    """Whether it casts to a type of so few bits that even a size or a count can be too large for it."""
    target = node.attributes.get("to", 0) if node.op == "Cast" else 0
    return _kind(target) in ("int", "float") and helper.tensor_dtype_to_np_dtype(target).itemsize <= 2


def casts_to_small_integers(node: Node) -> bool:
    return casts_narrowly(node) and _kind(node.attributes["to"]) == "int"


def _largest_integer(element_type: int) -> int:
    """Up to this, the type holds every integer."""
    if element_type in _SIGNIFICAND_BITS:
        return 2 ** _SIGNIFICAND_BITS[element_type]
    return int(elements.extremes(helper.tensor_dtype_to_np_dtype(element_type))[1])


def _epsilons(model: Model, node: Node) -> Iterator[Aim]:
    """An epsilon shows only where the values beside it are as small as it is."""
    found = [node.attributes.get("epsilon")]
    if node.op in ("Add", "Max", "Clip"):
        found += [uses.number(model, node, position, "float") for position in (0, 1)]
    for epsilon in found:
        if isinstance(epsilon, float) and 0 < epsilon < _TINY:
            yield Aim("small values", f"has an epsilon of {epsilon:g}", 0, [], (math.sqrt(epsilon), epsilon))


def _kind(element_type: int) -> str:
    known = element_type and element_type in TensorProto.DataType.values()
    return elements.kind(helper.tensor_dtype_to_np_dtype(element_type)) if known else ""
