"""Follow a wish for an inner tensor's values back to the inputs, or to the sizes, that could grant it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.analysis import flow, traits, uses
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.ops import constants, types
from onnxlab.graph.storage import weights
from onnxlab.inputs.columns import affine

_MOST_STEPS = 200  # for one wish
_MOST_CONSTANTS = 4  # of an operand that has one for each channel
_LEAST_EMBEDDING = 8  # features
_INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **dict.fromkeys(("Relu", "Clip", "Floor", "Ceil", "Round", "Dropout"), np.positive),
    "Neg": np.negative,
    "Abs": lambda values: np.concatenate([values, -values]),
    "Sqrt": np.square,
    "Exp": np.log,
    "Log": np.exp,
    "Tanh": np.arctanh,
    "Reciprocal": np.reciprocal,
    "Sigmoid": lambda values: np.log(values / (1 - values)),
}


@dataclass(frozen=True)
class Wish:
    """Values that a tensor should take."""

    values: np.ndarray
    # `some` elements should hold them, or `all` should hold one of them, or that should be their `sum`.
    spread: Literal["some", "all", "sum"] = "some"
    axis: int | None = None  # which element is meant, if the tensor turns out to be a shape
    is_exact: bool = True  # whether nothing on the way could round
    count: int = 0  # how many elements must hold the value


class Endpoint(NamedTuple):
    """Where a wish ends: at an input's values, at a size, or at an operator that cannot be undone."""

    kind: Literal["input", "size", "blocked"]
    name: str | None  # of the input or the dimension; None for a size that has none
    wish: Wish


def trace(model: Model, node: Node, position: int, values: Iterable[float]) -> list[Endpoint]:
    """What would make an operand take these values."""
    pending = [
        (node.scope, name, Wish(np.array(list(values), float)))
        for name in node.inputs[position : position + 1]
    ]
    found, seen = [], set[tuple[Scope, str, int | None]]()
    while pending and len(seen) < _MOST_STEPS:
        scope, name, wish = pending.pop()
        home = scope.home(name)
        if home is None or (home, name, wish.axis) in seen or not wish.values.size:
            continue
        if name in home.weights or constants.is_constant(model, name, home):
            continue
        seen.add((home, name, wish.axis))
        producer = home.producers.get(name)
        if producer is None and home is model.main:
            found.append(Endpoint("input", name, wish))
        elif producer is None:
            pending += _from_callers(model, home, name, wish)
        elif traits.has(producer.op, Trait.MEASURES):
            found += _sizes(model, producer, wish)
        elif function := flow.callee(model, producer):
            slot = producer.outputs.index(name)
            pending += [(function, result, wish) for result in function.outputs[slot : slot + 1]]
        elif operands := _undone(model, producer, wish):
            pending += [(home, producer.inputs[place], earlier) for place, earlier in operands]
        else:
            found.append(Endpoint("blocked", None, wish))
    return found


def _from_callers(model: Model, body: Scope, name: str, wish: Wish) -> list[tuple[Scope, str, Wish]]:
    position = body.inputs.index(name)
    if body.owner and body.owner.op == "Loop" and position == 0:
        wish = replace(wish, values=wish.values + 1)  # The round's number needs one more trip than itself.
    callers = flow.callers(model, body)
    return [(node.scope, read, wish) for node in callers for read in node.inputs[position : position + 1]]


def _sizes(model: Model, node: Node, wish: Wish) -> list[Endpoint]:
    shape = model.shape_of(node.inputs[0], node.scope)
    if shape is None:
        return [Endpoint("size", None, wish)]
    if node.op == "Shape":
        shape = shape[node.attributes.get("start", 0) : node.attributes.get("end")]
        if wish.axis is not None and -len(shape) <= wish.axis < len(shape):
            shape = (shape[wish.axis],)
    else:
        fixed = np.prod([size for size in shape if isinstance(size, int)]) or 1
        wish = replace(
            wish, values=np.concatenate([np.floor(wish.values / fixed), np.ceil(wish.values / fixed)])
        )
    return [Endpoint("size", size, wish) for size in shape if not isinstance(size, int)]


def _undone(model: Model, node: Node, wish: Wish) -> list[tuple[int, Wish]]:
    """The operands that a wish for a node's result passes to, each with what it becomes there."""
    op, values = node.op, wish.values
    if op in ("Add", "Sub", "Mul", "Div", "Pow"):
        return _arithmetic(model, node, wish)
    if op in _INVERSES:
        with np.errstate(all="ignore"):
            earlier = _finite_like(_INVERSES[op](values), values)
        return [(0, replace(wish, values=earlier, is_exact=wish.is_exact and op in ("Neg", "Abs", "Relu")))]
    if traits.has(op, Trait.POOLS):
        return [(0, replace(wish, spread="all" if wish.spread == "some" else wish.spread))]
    if traits.has(op, Trait.SUMS):
        return [(0, replace(wish, spread="sum", is_exact=False))]
    if op == "Equal" and wish.spread == "sum" and (counted := uses.number(model, node, 1, "int")) is not None:
        return [(0, Wish(np.array([counted], float), "all", count=int(values.max())))]
    if op == "Range":  # It counts up to one less than its limit, and an empty one grants no wish.
        return [(1, replace(wish, values=values[values >= 0] + 1))]
    if op in ("Gather", "Slice") and (place := uses.number(model, node, 1, "int")) is not None:
        return [(0, replace(wish, axis=int(place)))]
    if op in ("Min", "Max"):
        return [(position, wish) for position in range(len(node.inputs))]
    return [(position, wish) for position in range(len(node.inputs)) if traits.passes(node, position)]


def _arithmetic(model: Model, node: Node, wish: Wish) -> list[tuple[int, Wish]]:
    values, rounded = wish.values, replace(wish, is_exact=False)
    first, second = uses.constant(model, node, 0), uses.constant(model, node, 1)
    constant = second if second is not None else first
    is_square = node.inputs[0] == node.inputs[1] and node.op == "Mul"
    if is_square or (node.op == "Pow" and second is not None and (second == 2).all()):
        return [(0, replace(rounded, values=np.sqrt(values[~(values < 0)])))]
    if constant is None or node.op == "Pow":
        # The other operand is unknown. Taking it for small serves a sum such as cached plus new tokens.
        return (
            [(0, rounded), (1, rounded)] if node.op == "Add" else [(0, rounded)] if node.op == "Sub" else []
        )
    numbers = np.unique(constant.astype(float))[:_MOST_CONSTANTS].tolist()
    earlier = []
    with np.errstate(all="ignore"):
        for number in numbers:
            if second is None and node.op in ("Sub", "Div"):
                earlier.append(number - values if node.op == "Sub" else number / values)
            else:
                scale, shift = affine(node.op, number)
                earlier.append((values - shift) / scale)
    # Powers of two, and sums of a few of them, scale and shift simple values without rounding.
    is_exact = wish.is_exact and all(_is_simple(number, node.op) for number in numbers)
    values = _finite_like(np.concatenate(earlier or [values[:0]]), values)
    return [(0 if second is not None else 1, replace(wish, values=values, is_exact=is_exact))]


def _is_simple(number: float, op: str) -> bool:
    return (number * 16).is_integer() if op in ("Add", "Sub") else abs(np.frexp(number)[0]) == 0.5


def _finite_like(values: np.ndarray, wished: np.ndarray) -> np.ndarray:
    """Values that an operator cannot make are dropped, unless NaN or an infinity is what was wished for."""
    return values[np.isfinite(values)] if np.isfinite(wished).all() else values


def counts_from_first_column(model: Model) -> bool:
    """Whether a model looks up learnt positions by column, whatever the mask says, as BERT does."""
    by_values = flow.from_inputs(model)
    for node in model.main.nodes:
        if node.op.endswith("EmbedLayerNormalization") and len(node.inputs) < 9:
            return True
        table = model.constant(node.inputs[0]) if node.op in ("Gather", "Slice") and node.inputs else None
        if table is None or len(table.dims) < 2 or table.dims[-1] < _LEAST_EMBEDDING:
            continue
        is_float = "float" in types.dtype_name(weights.element_type(table))
        is_added = any(consumer.op == "Add" for consumer, _ in uses.consumers(model, model.main, node.id))
        if is_float and is_added and (model.main, node.id) not in by_values:
            return True
    return False
