"""Nodes as a networkx graph that the views can draw."""

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from onnxlab.graph.model import Model
from onnxlab.graph.ops import types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights

if TYPE_CHECKING:
    import networkx as nx

_READERS = 6  # of one tensor; more would bury the nodes that matter


def whole(model: Model, scope: Scope) -> "nx.DiGraph":
    picture = _Picture(model, dict.fromkeys(scope.nodes, "same"), "same")
    for name in (*scope.inputs, *scope.initializers):
        picture.source(name, scope)
    for name in scope.outputs:
        picture.output(name, scope)
    return picture.graph


def neighbourhood(model: Model, nodes: Iterable[Node], status: str = "matched") -> "nx.DiGraph":
    """The nodes in that status, with what feeds them and what they feed as context."""
    shown = dict.fromkeys(nodes, status)
    focus = list(shown)
    for node in focus:
        for name in node.outputs:
            readers = (reader for reader in node.scope.consumers.get(name, ()) if reader not in shown)
            shown |= dict.fromkeys(islice(readers, _READERS), "context")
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
        kind, label = ("constant", name) if name in home.initializers else ("input", "Input")
        return self._box(name, home, kind, label, name, self.background)

    def output(self, name: str, scope: Scope) -> None:
        key = self._box(name, scope, "output", "Output", name, self.background)
        self._edge(self.source(name, scope), key, name, scope, self.background)

    def _node(self, node: Node, status: str) -> str:
        kind = "constant" if node.op == "Constant" else "node"
        return self._box(node.id, node.scope, kind, node.op, node.name or node.id, status)

    def _box(self, tensor: str, scope: Scope, kind: str, op: str, name: str, status: str) -> str:
        key = ":".join(filter(None, ("output" * (kind == "output"), scope.path, tensor)))
        if key not in self.graph:
            self.graph.add_node(key, op=op, name=name, kind=kind, side="both", status=status)
            self.graph.nodes[key].update(scope=scope.path, output_a=tensor)
            if kind == "constant" and (weight := scope.weights.get(tensor)) is not None:
                self.graph.nodes[key]["note"] = _brief(weight)
        return key

    def _edge(self, source: str, target: str, name: str, scope: Scope, status: str) -> None:
        told = self.graph.nodes[source]["kind"] == "constant"  # its box says more than its shape would
        shape = "" if told else types.shape_text(self.model.shape_of(name, scope))
        self.graph.add_edge(source, target, side="both", status=status, tensor=name, shape=shape)


def _brief(weight: weights.Weight) -> str:
    """A few numbers themselves, since patterns match on them; otherwise the shape."""
    dims = tuple(weight.dims)
    if len(dims) > 1 or (dims and dims[0] > 5) or weights.unread(weight):
        return types.shape_text(dims) + " values" * (len(dims) == 1)
    text = ", ".join(map(str, weights.to_array(weight).reshape(-1)))
    return f"[{text}]" if dims else text
