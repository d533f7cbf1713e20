"""Tensors that are the same in every run: stored ones, and those computed only from stored ones."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from onnxlab.errors import ModelError
from onnxlab.graph.analysis import flow
from onnxlab.graph.model import Model
from onnxlab.graph.ops import schemas, types
from onnxlab.graph.ops.computing import Budget, compute
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights

SMALL = 4096  # elements in any tensor on the way to a `small_value`
_SHORT = 32  # nodes that `small_value` will run

_computed: WeakKeyDictionary[Scope, set[str]] = WeakKeyDictionary()
_small: WeakKeyDictionary[Scope, dict[str, np.ndarray | None]] = WeakKeyDictionary()


def is_constant(model: Model, name: str, scope: Scope) -> bool:
    """Whether a tensor, as seen from a scope, is stored or computed only from stored ones."""
    if model.constant(name, scope) is not None:
        return True
    home = scope.home(name)
    if home is None or name not in home.producers:
        return False
    if home not in _computed:
        found: set[str] = set()
        for node in home.order:
            reads = needs(model, node)
            known = (n in found if n in home.producers else is_constant(model, n, home) for n in reads)
            if all(known) and _repeatable(model, node):
                found.update(node.outputs)
        _computed[home] = found
    return name in _computed[home]


def needs(model: Model, node: Node) -> Collection[str]:
    """The tensors whose values decide a node's results. A CastLike takes only the type of its second."""
    is_typed = node.label == "CastLike" and types.element_type(model.type_of(node.input(1), node.scope))
    return node.inputs[:1] if is_typed else node.reads


def _repeatable(model: Model, node: Node) -> bool:
    """Whether the same inputs give the same outputs, also in all the bodies and functions that it runs."""
    if any(attribute.ref_attr_name for attribute in node.proto.attribute):
        return False  # It lies in a function, and each caller may give another value.
    pending, seen = [node], set[Scope]()
    while pending:
        node = pending.pop()
        bodies = set(node.bodies.values())
        if function := flow.callee(model, node):
            bodies.add(function)
        elif node.op in schemas.RANDOM or not schemas.schema(node.domain, node.op, node.version):
            return False  # An unknown operator may be random too.
        for body in bodies - seen:
            seen.add(body)
            pending += body.nodes
    return True


def value(model: Model, name: str, scope: Scope, budget: Budget | None = None) -> Any:
    """A constant's value. Raises `ModelError` if it is none, or costs more than the budget."""
    if (weight := model.constant(name, scope)) is not None:
        return weights.to_array(weight)
    if not is_constant(model, name, scope):
        raise ModelError(f"{name!r} is not constant: it depends on an input or on chance. Run the model.")
    budget, nodes = budget or Budget(), list(recipe(model, name, scope))
    uses = Counter([name, *(read for node in nodes for read in needs(model, node))])
    values: dict[str, Any] = {}
    for node in nodes:
        for read in needs(model, node):
            if read not in values:
                values[read] = stored_value(model, read, node.scope, budget)
        values |= compute(model, node, {read: values[read] for read in needs(model, node)}, budget)
        uses.subtract(needs(model, node))
        for spent in (*needs(model, node), *node.outputs):
            if not uses[spent]:
                values.pop(spent, None)
        budget.check_held(name, values.values())
    return values[name]


def stored_value(model: Model, name: str, scope: Scope, budget: Budget) -> np.ndarray:
    weight = model.constant(name, scope)
    assert weight is not None
    budget.check_size(name, math.prod(weight.dims), weights.byte_size(weight) or 0)
    return weights.to_array(weight)


def small_value(model: Model, name: str, scope: Scope) -> np.ndarray | None:
    """A constant's value if it is small and quick to get. The array is shared: do not change it."""
    known = _small.setdefault(scope, {})
    if name not in known:
        known[name] = _try_small(model, name, scope)
    return known[name]


def _try_small(model: Model, name: str, scope: Scope) -> np.ndarray | None:
    if (weight := model.constant(name, scope)) is not None:
        return None if math.prod(weight.dims) > SMALL or weights.unread(weight) else weights.to_array(weight)
    if not is_constant(model, name, scope):
        return None
    nodes = list(recipe(model, name, scope))
    may_run_long = (node.bodies or not schemas.schema(node.domain, node.op, node.version) for node in nodes)
    if len(nodes) > _SHORT or any(may_run_long):
        return None
    try:
        found = value(model, name, scope, Budget(elements=SMALL))
    except ModelError:
        return None
    return found if isinstance(found, np.ndarray) else None


def recipe(model: Model, name: str, scope: Scope) -> Iterator[Node]:
    """The nodes that compute a constant, producers first."""

    def producer(name: str, scope: Scope) -> Node | None:
        return scope.producer(name) if model.constant(name, scope) is None else None

    pending, seen = [(producer(name, scope), False)], set()
    while pending:
        node, inputs_done = pending.pop()
        if node and inputs_done:
            yield node
        elif node and node not in seen:
            seen.add(node)
            pending += [(node, True), *((producer(read, node.scope), False) for read in needs(model, node))]
