"""Whether the two sides break a tie by different rules.

Where a result jumps at the slightest nudge, two correct models can land on different sides by rounding alone.
A difference there is a fault only if the operators that decide such cases were themselves changed.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from onnx import TensorProto

from onnxlab.graph import Model, Node
from onnxlab.inputs import uses
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.search import tracing
from onnxlab.verdict.search.strategies import trees
from onnxlab.verdict.search.strategies.targeted import Targeting

_DECIDING = {
    "ArgMax",
    "ArgMin",
    "Hardmax",
    "TopK",
    "Round",
    "Floor",
    "Ceil",
    "Sign",
    "Equal",
    "Mod",
    "Unique",
}
_DECIDING |= {"NonZero", "NonMaxSuppression", "Binarizer", "ThresholdedRelu", "Shrink", "QuantizeLinear"}
_DECIDING |= {"GridSample", *trees.OPERATORS}
_COMPARISONS = {"Less": "<", "Greater": "<", "LessOrEqual": "≤", "GreaterOrEqual": "≤"}
_PLACEMENT = {"axis", "keepdims"}  # These say where a result goes, not which one it is.
_FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}


def rule_changed(pair: Pair, changes: Changes, targeting: Targeting) -> bool:
    if pair.has_two_graphs and changes.regions:
        return any(
            _rules(targeting, pair.a.model, region.a) != _rules(targeting, pair.b.model, region.b)
            for region in changes.regions
        )
    # The other side cannot be seen. But if this one decides on the inputs as they are, it has not rounded.
    deciders = [
        (model, node) for node, model in targeting.changed.items() if _rules(targeting, model, [node])
    ]
    return bool(deciders) and all(_reads_exact_values(model, node) for model, node in deciders)


def _rules(targeting: Targeting, model: Model, nodes: Iterable[Node]) -> Counter[Hashable]:
    deciding = (node for node in nodes if any(targeting.reads_floats(model, node, place) for place in (0, 1)))
    return Counter(rule for node in deciding if (rule := _rule(node)))


def _rule(node: Node) -> Hashable | None:
    if node.op in _COMPARISONS:
        return _COMPARISONS[node.op]
    if node.op == "Cast":
        return None if node.attributes.get("to") in _FLOATS else "truncation"
    if node.op in _DECIDING or (node.op == "MaxPool" and len(node.outputs) > 1):
        return node.op, repr(sorted(item for item in node.attributes.items() if item[0] not in _PLACEMENT))
    return None


def _reads_exact_values(model: Model, node: Node) -> bool:
    sources = [source for place in (0, 1) for source in tracing.trace(model, node, place, [1])]
    if node.op == "Cast" and (producer := uses.producer(node, 0)) and _rule(producer):
        return True  # It only converts what another node has decided.
    return all(source.kind != "blocked" and source.wish.is_exact for source in sources)
