"""Compare what a pattern spells with what a model holds, and spell it."""

import json
import math
import operator
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxlab.graph import Model, Node, Scope, constants, schemas, types, weights
from onnxlab.patterns.syntax import Call, Capture, Condition, Term

Bound = dict[str, Any]  # variables to tensor names, and `$captures` to values

_BROADCASTING = schemas.COMMUTATIVE | {
    "Sub",
    "Div",
    "Pow",
    "Mod",
    "BitShift",
    "PRelu",
    "Where",
    "StringConcat",
}
_BROADCASTING |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def as_array(value: Any) -> np.ndarray | None:
    """An attribute's or a constant's value in its own type; None for graphs and the like."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, TensorProto):
        small = math.prod(value.dims) <= constants.SMALL and not weights.unread(value)
        return weights.to_array(value) if small else None
    first = value[0] if isinstance(value, list) and value else value
    dtype = {float: np.float32, int: np.int64, list: np.int64, str: object}.get(type(first))
    return None if dtype is None else np.array(value, dtype)


def equals(literal: Any, value: Any) -> bool:
    """A number equals one element, and a list a 1-D tensor, in the value's own type and with no slack."""
    if (array := as_array(value)) is None:
        return False
    if not isinstance(literal, list):
        return array.size == 1 and _equals(literal, array.reshape(-1)[0], array.dtype)
    pairs = zip(literal, array.reshape(-1), strict=False)
    return array.shape == (len(literal),) and all(x is None or _equals(x, y, array.dtype) for x, y in pairs)


def _equals(literal: Any, element: Any, dtype: np.dtype) -> bool:
    if isinstance(literal, str) or dtype.kind in "OU":
        return isinstance(literal, str) and isinstance(element, str) and literal == element
    if dtype.kind == "b" or "int" in dtype.name:
        return literal == int(element)
    if math.isnan(literal):
        return bool(element != element)
    with np.errstate(all="ignore"):
        return bool(np.array(float(literal)).astype(dtype) == element)


def same(a: Any, b: Any) -> bool:
    """Whether two captured values are equal."""
    first, second = as_array(a), as_array(b)
    if first is None or second is None:
        return first is second and a == b
    return first.ravel().tolist() == second.ravel().tolist() and (
        first.size == 1 or first.shape == second.shape
    )


def raises_rank(model: Model, node: Node, position: int, rank: int) -> bool:
    """Whether an input of that rank may give the node's result more dimensions than a scalar would."""
    if not rank:
        return False
    if schemas.schema(node.domain, node.op, node.version) and node.op not in _BROADCASTING:
        return (node.op, position) == ("Gather", 1)
    others = (name for index, name in enumerate(node.inputs) if index != position)
    return all(len(types.shape(model.type_of(name, node.scope)) or ()) < rank for name in others)


def spell(value: Any) -> str:
    """A value as a pattern would write it."""
    if isinstance(value, TensorProto) and (array := as_array(value)) is not None:
        value = array
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, np.ndarray):
        value = value[()]
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, np.generic | int | float):
        return str(value).removesuffix(".0")
    return "?" if value is None else f"a {type(value).__name__}"


def unmet(condition: Condition, bound: Bound, model: Model, scope: Scope) -> str | None:
    """Why a condition fails. What is unknown fails; a name of an absent optional node passes."""
    if not all(name in bound for name in condition.names):
        return None
    terms = condition.terms
    values = [_evaluate(term, bound, model, scope) for term in terms]
    known = all(value is not None for value in values)
    if known and _holds(condition, values) != condition.negated:
        return None
    facts = (_fact(term, value, bound) for term, value in zip(terms, values, strict=True))
    return f"{condition.text} does not hold: {', and '.join(filter(None, facts))}"


def _evaluate(term: Term, bound: Bound, model: Model, scope: Scope) -> Any:
    if not isinstance(term, Call):
        return bound[term.name] if isinstance(term, Capture) else term.value
    name = bound[term.variable]
    if term.function == "const":
        return constants.is_constant(model, name, scope)
    if term.function == "single_use":
        home = scope.home(name) or scope
        return _readers(home, name) == 1 and name not in home.outputs
    type_ = model.type_of(name, scope)
    if term.function == "dtype":
        return types.element_type(type_) or None
    shape = types.shape(type_)
    return len(shape) if term.function == "rank" and shape is not None else shape


def _readers(scope: Scope, name: str) -> int:
    """How many nodes read a tensor, here and in the bodies."""
    nodes = scope.consumers.get(name, [])
    inner = [body for node in nodes for body in node.bodies.values() if name in body.captures]
    direct = sum(name in node.inputs for node in nodes)
    return direct + sum(_readers(body, name) + (name in body.outputs) for body in inner)


def _holds(condition: Condition, values: list[Any]) -> bool:
    if not condition.comparison:
        return bool(values[0])
    if ordering := _ORDERINGS.get(condition.comparison):
        a, b = map(_number, values)
        return a is not None and b is not None and ordering(a, b)
    return _equal_terms(condition.terms, values) == (condition.comparison == "==")


def _equal_terms(terms: tuple[Term, ...], values: list[Any]) -> bool:
    a, b = values
    if isinstance(a, tuple) or isinstance(b, tuple):  # a shape; `?` in a list is any size, but unknown is not
        shape, other = (a, b) if isinstance(a, tuple) else (b, a)
        if not isinstance(other, list | tuple) or len(shape) != len(other):
            return False
        pairs = zip(shape, other, strict=True)
        return all(isinstance(other, list) if y is None else x == y for x, y in pairs)
    captured = [isinstance(term, Capture) for term in terms]
    if any(captured):
        return same(a, b) if all(captured) else equals(b, a) if captured[0] else equals(a, b)
    return a == b


def _number(value: Any) -> float | None:
    if isinstance(value, int | float):
        return value
    array = value if isinstance(value, np.ndarray) else None
    return (
        float(array.item())
        if array is not None and array.size == 1 and array.dtype.kind not in "OUc"
        else None
    )


def _fact(term: Term, value: Any, bound: Bound) -> str:
    if not isinstance(term, Call):
        return (
            f"{term.name} is {'absent' if value is None else spell(value)}"
            if isinstance(term, Capture)
            else ""
        )
    name = bound[term.variable]
    if term.function == "const":
        return f"{name} is {'' if value else 'not '}constant"
    if term.function == "single_use":
        return f"{name} has {'no other use' if value else 'other uses, or is an output'}"
    text = (
        "unknown" if value is None else types.dtype_name(value) if term.function == "dtype" else spell(value)
    )
    return f"the {term.function} of {name} is {text}"
