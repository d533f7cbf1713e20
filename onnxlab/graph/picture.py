"""Nodes as a networkx graph that the views can draw."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from onnxlab.graph import blocks
from onnxlab.graph.analysis.shapes import named_shape
from onnxlab.graph.model import Model
from onnxlab.graph.ops import types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights
from onnxlab.views.picture_data import EdgeData, Kind, NodeData

if TYPE_CHECKING:
    import networkx as nx

_CONSUMERS = 6  # of one tensor; more would bury the nodes that matter


def whole(model: Model, scope: Scope) -> "nx.DiGraph":
    picture = _Picture(model, dict.fromkeys(scope.nodes, "same"), "same")
    for name in (*scope.inputs, *scope.initializers):
        picture.source(name, scope)
    for name in scope.outputs:
        picture.output(name, scope)
    return picture.graph


def for_map(model: Model) -> "nx.DiGraph":
    """Every node with its block, and the main graph's inputs and outputs, with producers first."""
    picture, named = _Picture(model, {}, "same"), blocks.assign(model)
    for name in model.fed_inputs:
        picture.source(name, model.main)
    for scope in (model.main, *model.functions.values()):
        for node in _inside_out(scope):
            picture.add_to_map(node, named[node])
    for name in model.main.outputs:
        if name not in model.main.weights:
            picture.output(name, model.main)
    return picture.graph


def key_of(tensor: str, scope: str) -> str:
    """The key of the node whose first output this is."""
    return f"{scope}:{tensor}" if scope else tensor


def _inside_out(scope: Scope) -> Iterator[Node]:
    """The nodes but the constants, each after the nodes of its bodies."""
    for node in scope.order:
        for body in node.bodies.values():
            yield from _inside_out(body)
        if node.op != "Constant":
            yield node


def neighbourhood(model: Model, nodes: Iterable[Node], status: str = "matched") -> "nx.DiGraph":
    """The nodes in that status, with what feeds them and what they feed as context."""
    shown = dict.fromkeys(nodes, status)
    focus = list(shown)
    for node in focus:
        for name in node.outputs:
            consumers = (consumer for consumer in node.scope.consumers.get(name, ()) if consumer not in shown)
            shown |= dict.fromkeys(islice(consumers, _CONSUMERS), "context")
    picture = _Picture(model, shown, "context")
    for node in focus:
        for name in node.outputs:
            if name in node.scope.outputs:
                picture.output(name, node.scope)
    return picture.graph


class _Picture:
    """A node's key is its first output's name, with the scope in front outside the main graph."""

    def __init__(self, model: Model, shown: dict[Node, str], background: str) -> None:
        import networkx as nx

        self.model, self.background = model, background
        self.graph: nx.DiGraph = nx.DiGraph()
        keys = {node: self._node(node, status) for node, status in shown.items()}
        for node, status in shown.items():
            for name in node.reads:
                inside = node.scope.producers.get(name)
                if status != "context" or inside in shown:
                    linked = status if inside and shown.get(inside) == status else background
                    self._edge(self.source(name, node.scope), keys[node], name, node.scope, linked)

    def source(self, name: str, scope: Scope) -> str:
        home = scope.home(name) or scope
        if node := home.producers.get(name):
            return self._node(node, self.background)
        if name in home.initializers:
            return self._box(name, home, "constant", name, name, self.background)
        return self._box(name, home, "input", "Input", name, self.background)

    def add_to_map(self, node: Node, block: str) -> None:
        """With edges from the boxes that are there already, which leaves out the weights."""
        key = self._node(node, "same")
        self.graph.nodes[key]["block"] = block
        results = [(name, body) for body in node.bodies.values() for name in body.outputs]
        for name, scope in [*((name, node.scope) for name in node.inputs), *results]:
            home = scope.home(name) or scope
            producer = home.producers.get(name)
            if (source := key_of(producer.id if producer else name, home.path)) in self.graph:
                self._edge(source, key, name, scope, "same")

    def output(self, name: str, scope: Scope) -> None:
        key = self._box(name, scope, "output", "Output", name, self.background)
        self._edge(self.source(name, scope), key, name, scope, self.background)

    def _node(self, node: Node, status: str) -> str:
        kind: Kind = "constant" if node.op == "Constant" else "node"
        return self._box(node.id, node.scope, kind, node.op, node.name or node.id, status)

    def _box(self, tensor: str, scope: Scope, kind: Kind, op: str, name: str, status: str) -> str:
        key = "output:" * (kind == "output") + key_of(tensor, scope.path)
        if key not in self.graph:
            box = NodeData(op=op, name=name, kind=kind, side="both", status=status)
            box["scope"], box["output_a"] = scope.path, tensor
            if kind == "constant" and (weight := scope.weights.get(tensor)) is not None:
                box["note"] = _brief(weight)
            self.graph.add_node(key, **box)
        return key

    def _edge(self, source: str, target: str, name: str, scope: Scope, status: str) -> None:
        told = self.graph.nodes[source]["kind"] == "constant"  # its box says more than its shape would
        shape = "" if told else types.shape_text(named_shape(self.model, name, scope))
        self.graph.add_edge(source, target, **EdgeData(side="both", status=status, tensor=name, shape=shape))


def _brief(weight: weights.Weight) -> str:
    """A few numbers themselves, since patterns match on them; otherwise the shape."""
    dims = tuple(weight.dims)
    if len(dims) > 1 or (dims and dims[0] > 5) or weights.unread(weight):
        return types.shape_text(dims) + " values" * (len(dims) == 1)
    text = ", ".join(map(str, weights.to_array(weight).reshape(-1)))
    return f"[{text}]" if dims else text
