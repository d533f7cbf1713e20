"""Whether a graph uses an input as a mask: as zeros and ones that say which tokens are padding.

A mask is fed nothing else, so its name is no evidence. Any other value could raise a false alarm, because a
fused attention reads a mask as a length or a condition where the plain one multiplies by it.
"""

from onnx import TensorProto

from onnxlab.graph import Model
from onnxlab.graph.analysis import flow, traits, uses
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.analysis.uses import Use
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.ops import constants

_BLOCKING = 1000  # A score that is lowered by this much has no share left in a softmax.


@once_per_model
def is_mask(model: Model, name: str, kind: str) -> bool:
    """`kind` is that of the input's elements. Floats need the most evidence, since most are data."""
    direct = list(uses.of_input(model, name))
    if any(use.is_in(traits.PADDING_OPERANDS) for use in direct) or _weights_a_mean(
        model, name, kind, direct
    ):
        return True
    if kind == "bool":
        return any(_reaches_attention(model, use) for use in direct)
    if kind == "int" and any(_is_condition(model, use, name) for use in direct):
        return True
    if kind == "int" and _numbers_tokens(model, direct):
        return True
    if kind == "float" and _is_data(model, name, direct):
        return False
    # Exporters add the mask to a causal one, or take it from 1, before they test or scale it.
    near = uses.of(model, [(model.main, name)], lambda use: use.node.op in ("Add", "Sub", "ReduceSum"))
    return any(_switches(model, use, kind) and _reaches_attention(model, use) for use in near)


def gates(model: Model, name: str) -> bool:
    """Whether an input multiplies or selects among computed values, as a mask outside attention does."""
    return any(
        use.is_(("Where", 0))
        or (use.node.op == "Mul" and uses.constant(model, use.node, 1 - use.position) is None)
        for use in uses.of_input(model, name)
    )


def _is_condition(model: Model, use: Use, name: str) -> bool:
    if use.is_(("Sub", 1)):
        return uses.number(model, use.node, 0) == 1 and use.node.inputs[1] != name
    return use.is_(("Where", 0), ("Not", 0), ("And", 0), ("And", 1))


def _numbers_tokens(model: Model, direct: list[Use]) -> bool:
    """Whether its running sum is multiplied by itself, which numbers the tokens and leaves padding at 0."""
    products = {use.node for use in direct if use.node.op == "Mul"}
    sums = flow.results(use.node for use in direct if use.is_(("CumSum", 0)))
    return any(use.node in products for use in uses.of(model, sums))


def _is_data(model: Model, name: str, direct: list[Use]) -> bool:
    """Whether the values count for themselves, as those of features do whose zeros also mark padding."""

    def normalizes(use: Use) -> bool:
        node = use.node
        is_alone = all(constants.is_constant(model, other, node.scope) for other in node.reads[1:])
        return (
            is_alone
            and not traits.decides(node)
            and not _attends(use)
            and not traits.has(node.op, Trait.MEASURES)
        )

    normalized = uses.of(model, [(model.main, name)], normalizes)
    if any(traits.has(use.node.op, Trait.WEIGHTED) and use.position < 2 for use in normalized):
        return True
    return any(use.is_(("Where", 1), ("Where", 2), ("Softmax", 0)) for use in direct)


def _switches(model: Model, use: Use, kind: str) -> bool:
    """Whether a node makes a yes or no of the values, or a score that blocks."""
    node = use.node
    if node.op == "Cast":
        return node.attributes.get("to") == TensorProto.BOOL
    if node.op == "Mul":
        blocks = abs(uses.number(model, node, 1 - use.position) or 0) >= _BLOCKING
        return blocks and (kind == "int" or _is_from_one(model, use))
    if node.op == "Equal" or (kind == "int" and traits.orders(node)):
        return uses.number(model, node, 1 - use.position) in (0, 0.5, 1)
    return use.is_in(traits.PADDING_OPERANDS)


def _is_from_one(model: Model, use: Use) -> bool:
    """Whether an operand is `1 - mask` or `mask - 1`. A float that is only scaled may be a score itself."""
    source = uses.origin(use.node, use.position)
    return source is not None and any(abs(uses.number(model, source, n) or 0) == 1 for n in (0, 1))


def _reaches_attention(model: Model, start: Use) -> bool:
    """Whether a node's result gets to a softmax or an attention operator with no layer in between."""

    def is_plain(use: Use) -> bool:
        return traits.has(use.node.op, Trait.ELEMENTWISE | Trait.SUMS)

    onward = uses.of(model, flow.results([start.node]), is_plain) if not _attends(start) else [start]
    return not traits.has(start.node.op, Trait.MEASURES) and any(map(_attends, onward))


def _attends(use: Use) -> bool:
    return use.node.op == "Softmax" or ("Attention" in use.node.op and use.position > 2)


def _weights_a_mean(model: Model, name: str, kind: str, direct: list[Use]) -> bool:
    """Whether its sum counts the tokens that a pooled sum of other values is divided by."""
    counts = flow.results(use.node for use in direct if use.is_(("ReduceSum", 0)))
    floored = uses.of(model, counts, lambda use: use.node.op in ("Clip", "Max", "Add"))
    if not any(use.is_(("Div", 1)) for use in floored):
        return False
    if kind == "float" and any(use.is_(("Div", 1)) for use in uses.of(model, counts)):
        return False  # Without a floor for a row of padding, these may be any weights.
    sources = flow.upstream(model, flow.results(use.node for use in direct if use.node.op == "Mul"))
    return any((model.main, other) in sources for other in model.fed_inputs if other != name)
