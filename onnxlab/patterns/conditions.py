"""Whether a `where` condition holds, and why not."""

import operator
from typing import Any

import numpy as np

from onnxlab.graph import Model, Scope
from onnxlab.graph.ops import constants, types
from onnxlab.patterns import spelling
from onnxlab.patterns.spelling import Bound
from onnxlab.patterns.syntax import Call, Capture, Condition, Literal, Term

_ORDERINGS = {"<": operator.lt, "<=": operator.lt, ">": operator.gt, ">=": operator.gt}  # of unequal numbers


def unmet(condition: Condition, bound: Bound, model: Model, scope: Scope) -> str | None:
    """Why a condition fails. What is unknown fails; a name of an absent optional node passes."""
    if not all(name in bound for name in condition.names):
        return None
    terms = condition.terms
    sides = [_evaluate(term, bound, model, scope) for term in terms]
    if _holds(condition, sides) == (not condition.negated):
        return None
    facts = (_fact(term, side, bound) for term, side in zip(terms, sides, strict=True))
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


def _holds(condition: Condition, sides: list[Any]) -> bool | None:
    """None when it cannot be told."""
    if any(side is None for side in sides):
        return None
    if not condition.comparison:
        return bool(sides[0])
    if (equal := _equal(condition.terms, sides)) is None:
        return None
    if condition.comparison not in _ORDERINGS:
        return equal == (condition.comparison == "==")
    a, b = map(_number, sides)
    if a is None or b is None:
        return None
    return "=" in condition.comparison if equal else _ORDERINGS[condition.comparison](a, b)


def _equal(terms: tuple[Term, ...], sides: list[Any]) -> bool | None:
    a, b = sides
    if isinstance(a, tuple) or isinstance(b, tuple):
        return _equal_shapes(a, b) if isinstance(a, tuple) else _equal_shapes(b, a)
    if any(isinstance(term, Capture) for term in terms):
        if isinstance(terms[0], Literal):
            return spelling.equals(a, b)
        return spelling.equals(b, a) if isinstance(terms[1], Literal) else spelling.same(a, b)
    return a == b


def _equal_shapes(shape: types.Shape, other: Any) -> bool | None:
    """`other` may be a pattern's list, in which None is any size. In a shape, it is an unknown one."""
    spelled = not isinstance(other, tuple)
    other = other.tolist() if isinstance(other, np.ndarray) else other
    if not isinstance(other, list | tuple) or len(shape) != len(other):
        return False
    pairs = zip(shape, other, strict=True)
    unlike = [pair for pair in pairs if (not spelled if pair[1] is None else pair[0] != pair[1])]
    if any(not any(map(types.is_nameless, pair)) for pair in unlike):
        return False
    return None if unlike else True


def _number(value: Any) -> float | None:
    if isinstance(value, int | float):
        return value
    array = None if isinstance(value, list) else spelling.as_array(value)
    if array is None or array.size != 1 or array.dtype.kind in "OUc":
        return None
    return float(array.item())


def _fact(term: Term, value: Any, bound: Bound) -> str:
    if isinstance(term, Literal):
        return ""
    if isinstance(term, Capture):
        return f"{term.name} is {spelling.brief(term.name, value)}"
    name = bound[term.variable]
    if term.function == "const":
        return f"{name} is {'' if value else 'not '}constant"
    if term.function == "single_use":
        return f"{name} has {'no other use' if value else 'other uses, or is an output'}"
    if value is None:
        return f"the {term.function} of {name} is unknown"
    spell = types.dtype_name if term.function == "dtype" else spelling.spell
    return f"the {term.function} of {name} is {spell(value)}"
