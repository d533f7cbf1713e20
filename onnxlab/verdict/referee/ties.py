"""Whether the two sides break a tie by different rules.

Where a result jumps, two correct models can land on different sides by rounding alone. A difference there is
a fault only if the operators that decide such cases were themselves changed.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, precision, traits
from onnxlab.graph.analysis.flow import Value
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.ops import constants, types
from onnxlab.graph.ports import Port
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.pair import Pair

_COMPARISONS = {"Less": "<", "Greater": "<", "LessOrEqual": "≤", "GreaterOrEqual": "≤"}
_PLACEMENT = {"axis", "keepdims"}  # These say where a result goes, not which one it is.


def with_changed_rule(pair: Pair, changes: Changes) -> set[Port]:
    """The outputs that depend on such a change."""
    a, b = pair.a.model, pair.b.model
    if not pair.has_two_graphs:
        # The other side cannot be seen. But where this one decides on the bare inputs, nothing has rounded.
        rounded = flow.downstream(a, flow.results(node for node in a.nodes if _may_round(a, node)))
        near = [node for node in deciders(a) if not rounded.isdisjoint(flow.operands(node))]
        exact = flow.downstream(a, flow.results(deciders(a))) - flow.downstream(a, flow.results(near))
        return {port for port in pair.outputs if (a.main, port.name) in exact}
    reached: set[Value] = set()
    for region in changes.regions:
        in_a, in_b = deciders(a, region.a), deciders(b, region.b)
        if Counter(map(_rule, in_a)) != Counter(map(_rule, in_b)):
            reached |= flow.downstream(a, flow.results(in_a)) | flow.downstream(b, flow.results(in_b))
    return {port for port in pair.outputs if (a.main, port.a) in reached or (b.main, port.b) in reached}


def deciders(model: Model, among: Iterable[Node] | None = None) -> list[Node]:
    """The nodes that make a choice from floats which depend on the inputs."""
    nodes = model.nodes if among is None else among
    return [
        node
        for node in nodes
        if (traits.decides(node) or (node.op == "MaxPool" and len(node.outputs) > 1))
        and any(_is_real(model, value) for value in flow.operands(node, slice(2)))
    ]


@once_per_model
def has_deciders(model: Model) -> bool:
    return bool(deciders(model))


def _is_real(model: Model, value: Value) -> bool:
    scope, name = value
    if value not in flow.from_inputs(model):
        return False
    if element_type := types.element_type(model.type_of(name, scope)):
        return "float" in types.dtype_name(element_type)
    return bool(precision.floats(model, name, scope))


def _rule(node: Node) -> Hashable:
    if node.op in _COMPARISONS:
        return _COMPARISONS[node.op]
    if node.op == "Cast":
        return "truncation"
    return node.op, repr(sorted(item for item in node.attributes.items() if item[0] not in _PLACEMENT))


def _may_round(model: Model, node: Node) -> bool:
    """Powers of two scale a value without rounding, and a few binary digits shift a simple one."""
    if node.op in ("Mul", "Div", "Add", "Sub"):
        for scope, name in flow.operands(node):
            if (array := constants.small_value(model, name, scope)) is not None and array.size == 1:
                number = float(array.item())
                is_shift = node.op in ("Add", "Sub")
                return not ((number * 16).is_integer() if is_shift else abs(math.frexp(number)[0]) == 0.5)
    return traits.rounds(node)
