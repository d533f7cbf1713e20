"""Whether a `where` condition holds, and why not."""

import operator
from typing import Any

import numpy as np

from onnxlab.graph import Model, Scope
from onnxlab.graph.ops import types
from onnxlab.patterns.language import spelling
from onnxlab.patterns.language.spelling import Bound
from onnxlab.patterns.language.syntax import Call, Capture, Condition, Literal, Term
from onnxlab.patterns.matching import functions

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


def _evaluate(term: Term | str, bound: Bound, model: Model, scope: Scope) -> Any:
    if isinstance(term, str):
        return functions.Tensor(model, scope, bound[term])
    if isinstance(term, Call):
        arguments = (_evaluate(argument, bound, model, scope) for argument in term.arguments)
        return functions.FUNCTIONS[term.function].evaluate(*arguments)
    return bound[term.name] if isinstance(term, Capture) else term.value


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
    # Equality was judged in the value's own type, so it goes before the order.
    return "=" in condition.comparison if equal else _ORDERINGS[condition.comparison](a, b)


def _equal(terms: tuple[Term, ...], sides: list[Any]) -> bool | None:
    (left, right), (a, b) = terms, sides
    if isinstance(a, tuple) or isinstance(b, tuple):
        return _equal_shapes(a, b) if isinstance(a, tuple) else _equal_shapes(b, a)
    if not (isinstance(left, Capture) or isinstance(right, Capture)):
        return a == b
    if isinstance(left, Literal):
        return spelling.equals(a, b)
    return spelling.equals(b, a) if isinstance(right, Literal) else spelling.same(a, b)


def _equal_shapes(shape: types.Shape, other: Any) -> bool | None:
    """`other` is a shape too, or else a pattern's list or a captured vector."""
    none_is_any_size = not isinstance(other, tuple)  # In a shape, None is an unknown size.
    other = other.tolist() if isinstance(other, np.ndarray) else other
    if not isinstance(other, list | tuple) or len(shape) != len(other):
        return False
    certain = True
    for size, wanted in zip(shape, other, strict=True):
        fits = none_is_any_size if wanted is None else size == wanted
        if not fits and not (types.is_nameless(size) or types.is_nameless(wanted)):
            return False
        certain &= fits
    return True if certain else None


def _number(value: Any) -> float | None:
    if isinstance(value, int | float):
        return value
    array = None if isinstance(value, list) else spelling.as_array(value)
    if array is None or array.size != 1 or array.dtype.kind in "OUc":
        return None
    return float(array.item())


def _fact(term: Term, value: Any, bound: Bound) -> str:
    """What a term turned out to be, in words."""
    if isinstance(term, Literal):
        return ""
    if isinstance(term, Capture):
        return f"{term.name} is {spelling.brief(term.name, value)}"
    name, function = bound[term.variable], functions.FUNCTIONS[term.function]
    if function.verdicts:
        return f"{name} {'is not known well enough' if value is None else function.verdicts[bool(value)]}"
    if value is None:
        return f"the {term.function} of {name} is unknown"
    spell = types.dtype_name if term.function == "dtype" else spelling.spell
    return f"the {term.function} of {name} is {spell(value)}"
