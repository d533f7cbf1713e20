"""Find nodes and tensors by the names that users give, and make new names."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto

from onnxlab.errors import OptionError
from onnxlab.graph import walk
from onnxlab.graph.model import Model
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights
from onnxlab.wording import suggest

NodeLike = NodeProto | str  # a node, its name, or the name of one of its outputs


class FreshNames:
    """Hands out names that no tensor or node has in any scope, and none of them twice."""

    def __init__(self) -> None:
        self._issued: set[str] = set()
        self._tried: Counter[str] = Counter()

    def __call__(self, model: Model, hint: str, also_taken: Container[str] = ()) -> str:
        name = hint
        while not name or name in self._issued or name in model.names or name in also_taken:
            self._tried[hint] += 1
            name = f"{hint}_{self._tried[hint]}"
        self._issued.add(name)
        return name


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors throughout a graph and its subgraphs, in place."""
    named: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for each in (*named, *(tensor.values for tensor in graph.sparse_initializer)):
        if each.name in names:
            each.name = names[each.name]
    for node in graph.node:
        rename_in_node(node, names)


def rename_in_node(node: NodeProto, names: Mapping[str, str]) -> None:
    """Rename tensors in a node and its subgraphs, in place."""
    for ends in (node.input, node.output):
        if not names.keys().isdisjoint(ends):
            ends[:] = [names.get(name, name) for name in ends]
    for _, graph in walk.subgraphs(node):
        rename(graph, names)


def listed(items: Any) -> list[Any]:
    """An argument that may be one item or several."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def find_scope(model: Model, path: str) -> Scope:
    for scope in model.scopes:
        if scope.path == path:
            return scope
    raise OptionError(f"There is no scope {path!r}.{suggest(path, (s.path for s in model.scopes))}")


def _searched(model: Model, path: str | None) -> list[Scope]:
    return model.scopes if path is None else [find_scope(model, path)]


def find_tensor(model: Model, name: str, path: str | None = None) -> Scope:
    """The scope that defines a tensor: as seen from `path`, or else the first one that does."""
    if not isinstance(name, str):
        raise OptionError(f"A tensor is given by its name, not as {type(name).__name__}.")
    for scope in _searched(model, path):
        if home := scope.home(name):
            return home
    if inner := next((scope for scope in model.scopes if name in scope.defined), None):
        raise OptionError(f"{name!r} is in {inner.path}, and cannot be seen from {path or 'the main graph'}.")
    known = (known for scope in model.scopes for known in scope.defined)
    raise OptionError(f"There is no tensor {name!r}.{suggest(name, known)}")


def find_nodes(model: Model, nodes: NodeLike | Iterable[NodeLike], path: str | None = None) -> list[Node]:
    """The nodes, once each. Names repeat between scopes, so one scope that has them all is preferred."""
    scopes = _searched(model, path)
    options = [_candidates(model, node, scopes) for node in listed(nodes)]
    shared = next((scope for scope in scopes if all(scope in found for found in options)), None)
    return list(dict.fromkeys(found[shared or next(iter(found))] for found in options))


def find_named(model: Model, name: str, path: str | None = None) -> Node:
    """Unlike `find_nodes`, this prefers a node's name to another node's output."""
    if name and isinstance(name, str):
        for scope in _searched(model, path):
            if node := _named(scope, name):
                return node
    return find_nodes(model, [name], path)[0]


def _candidates(model: Model, node: NodeLike, scopes: list[Scope]) -> dict[Scope, Node]:
    """The node that each scope has under that name or with that output."""
    if not isinstance(node, NodeProto | str):
        raise OptionError(f"{node!r} is not a node. Pass a NodeProto, a node's name or an output's name.")
    name = node if isinstance(node, str) else next(filter(None, node.output), "")
    found = {scope: scope.producers[name] for scope in scopes if name in scope.producers}
    if isinstance(node, NodeProto):
        found = {scope: mine for scope, mine in found.items() if mine.op == node.op_type}
        if len(found) > 1:
            found = {scope: mine for scope, mine in found.items() if mine.proto == node} or found
    elif name:
        found = {s: mine for s in scopes if (mine := found.get(s) or _named(s, name))}
    if not found:
        known = (known for scope in scopes for mine in scope.nodes for known in (mine.name, mine.id))
        raise OptionError(f"{model.name} has no node {name!r}.{suggest(name, known)}")
    return found


def _named(scope: Scope, name: str) -> Node | None:
    nodes = scope.by_name.get(name, [])
    if len(nodes) > 1:
        raise OptionError(f"{len(nodes)} nodes are named {name!r}. Use an output, such as {nodes[0].id!r}.")
    return nodes[0] if nodes else None


def detached(node: Node) -> NodeProto:
    """A copy for the user to keep or change, with its weights in it."""
    holder = ModelProto()
    copy = holder.graph.node.add()
    copy.CopyFrom(node.proto)
    if copy.attribute:
        for tensor, _ in walk.tensors(holder):
            weights.inline(tensor)
    return copy
