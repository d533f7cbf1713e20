"""Give every node a block: those with a hint first, and then the rest from their neighbours."""

from collections.abc import Mapping

from onnxlab.graph.analysis import flow, traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.blocks import bottlenecks, hints, paths
from onnxlab.graph.model import Model
from onnxlab.graph.scope import Node, Scope

Blocks = dict[Node, str]

# A few names with a slash or a dot in them are an accident, and must not label the whole model.
_ENOUGH_NODES, _ENOUGH_LAYERS = 0.25, 0.5


def assign(model: Model) -> Blocks:
    """The block of every node, in all scopes."""
    return inherit(model, stated(model) or bottlenecks.numbered_parts(model.main))


def stated(model: Model) -> Blocks:
    """The blocks that the model itself states. It is empty if too few nodes state theirs."""
    # A function serves all of its callers, so the names inside it speak for only one of them.
    nodes = [node for scope in model.main.walk() for node in scope.nodes if node.op != "Constant"]
    working = sum(node.op not in traits.ADAPTERS for node in nodes)
    named = {node: block for node in nodes if (block := hints.from_exporter(node)) is not None}
    if any(named.values()) and len(named) >= _ENOUGH_NODES * working:
        return named
    weighted = {node: block for node in nodes if (block := hints.from_weights(node)) is not None}
    layers = sum(traits.has(node.op, Trait.WEIGHTED) for node in nodes)
    return weighted if len(weighted) >= _ENOUGH_LAYERS * layers else {}


def inherit(model: Model, known: Mapping[Node, str]) -> Blocks:
    """`known`, and a block for each of the model's other nodes."""
    blocks: Blocks = {}
    callers: dict[Scope, set[str]] = {}  # the blocks from which each function is called
    # Exporters list a function before those that call it, so going backwards meets the callers first.
    for top in (model.main, *reversed(model.functions.values())):
        for scope in top.walk():
            around = blocks[scope.owner] if scope.owner else paths.common(callers.get(scope, ()))
            blocks |= _fill(scope, known, around)
            for node in scope.nodes:
                if function := flow.callee(model, node):
                    callers.setdefault(function, set()).add(blocks[node])
    return blocks


def _fill(scope: Scope, known: Mapping[Node, str], around: str) -> Blocks:
    """`around` is for the nodes that no known one is connected with."""
    if all(node in known for node in scope.nodes):
        return {node: known[node] for node in scope.nodes}
    before, after = _nearest_known(scope, known)
    blocks: Blocks = {}
    for node in reversed(scope.order):
        if node in known:
            blocks[node] = known[node]
        elif node not in before or _prepares(node, known):
            consumers = [blocks[consumer] for consumer in _consumers(node) if consumer in blocks]
            blocks[node] = consumers[0] if consumers else before.get(node, around)
        elif node.op in traits.ADAPTERS:
            blocks[node] = before[node]
        else:
            blocks[node] = _between(before[node], after.get(node))
    return blocks


def _nearest_known(scope: Scope, known: Mapping[Node, str]) -> tuple[Blocks, Blocks]:
    """For each node, the block of the last known node that it depends on, and of the first that needs it."""
    order = scope.order
    last: dict[Node, int] = {}
    for place, node in enumerate(order):
        producers = (scope.producers.get(name) for name in node.reads)
        if (
            places := [place]
            if node in known
            else [last[producer] for producer in producers if producer in last]
        ):
            last[node] = max(places)
    first: dict[Node, int] = {}
    for place, node in reversed(list(enumerate(order))):
        if (
            places := [place]
            if node in known
            else [first[each] for each in _consumers(node) if each in first]
        ):
            first[node] = min(places)
    before, after = ({node: known[order[at]] for node, at in found.items()} for found in (last, first))
    return before, after


def _consumers(node: Node) -> list[Node]:
    return [consumer for name in node.outputs for consumer in node.scope.consumers.get(name, ())]


def _prepares(node: Node, known: Mapping[Node, str]) -> bool:
    """Whether a node belongs with its consumer: a dynamic quantizer, or a layer that only its bias names."""
    if node.op == "DynamicQuantizeLinear":
        return True
    consumers = _consumers(node)
    has_bias = len(consumers) == 1 and consumers[0].op == "Add" and consumers[0] in known
    return has_bias and traits.has(node.op, Trait.WEIGHTED)


def _between(before: str, after: str | None) -> str:
    """A node between two modules is their parent's work, but one between two layers ends the first."""
    layer = paths.layer_of(before)
    if after is None or paths.layer_of(after) != layer:
        return layer or before
    return paths.common([before, after]) or before
