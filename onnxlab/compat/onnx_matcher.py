"""The interface of the onnx_matcher project. Unlike the rest of onnxlab, it edits a `ModelProto` in place."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnxlab.errors import ModelError, RewriteError
from onnxlab.graph import checks, edit
from onnxlab.graph.model import Model, Origin
from onnxlab.graph.splice import rename
from onnxlab.patterns import Pattern, search
from onnxlab.views.cells import plain

__all__ = [
    "Matcher",
    "cleanup",
    "find_consts",
    "find_initializers",
    "find_node_by_input",
    "find_node_by_output",
    "find_nodes_by_input",
    "find_nodes_by_output",
    "remove_costnode_by_tensor",
    "remove_node_and_info",
]


class Matcher:
    def __init__(self, text: str) -> None:
        self._pattern = Pattern(text)

    def match(self, model: ModelProto) -> list[list[NodeProto]]:
        """The model's own nodes for each match in its main graph."""
        index = _index(model)
        found = [f.nodes for f in search.find(index, self._pattern._rules) if f.nodes[0].scope is index.main]
        # Scripts number their matches, so keep onnx_matcher's order: later branches first.
        found.sort(key=lambda nodes: (nodes[0].index, [-node.index for node in nodes]))
        return [[node.proto for node in nodes] for nodes in found]

    def print_match(self, model: ModelProto) -> None:
        matches = self.match(model)
        print(f"Found {len(matches)} subgraphs:")
        for i, nodes in enumerate(matches):
            print(f"  {i}:", plain(", ".join(f"{node.name}({node.op_type})" for node in nodes)))

    def delete(self, model: ModelProto) -> int:
        return self.replace(model)

    def replace(self, model: ModelProto, fn: Callable[..., Any] | None = None) -> int:
        """Put `fn(model, i, subgraph)`'s nodes and initializers in each match's place; returns the count.

        A match that lost a node to an earlier one is passed over. On any error the model is restored.
        """
        matches, backup, count = self.match(model), deepcopy(model), 0
        try:
            for i, nodes in enumerate(matches):
                if len(_positions(model.graph, nodes)) == len(nodes):
                    _exchange(model, nodes, *_call(fn, model, i, nodes))
                    count += 1
            _finish(model, backup)
        except BaseException:
            model.CopyFrom(backup)
            raise
        return count


def find_nodes_by_input(model: ModelProto, name: str) -> list[NodeProto]:
    return [node for node in model.graph.node if name in node.input and node.op_type != "Constant"]


def find_nodes_by_output(model: ModelProto, name: str) -> list[NodeProto]:
    return [node for node in model.graph.node if name in node.output and node.op_type != "Constant"]


def find_node_by_input(model: ModelProto, name: str) -> NodeProto | None:
    return next(iter(find_nodes_by_input(model, name)), None)


def find_node_by_output(model: ModelProto, name: str) -> NodeProto | None:
    return next(iter(find_nodes_by_output(model, name)), None)


def find_consts(model: ModelProto, name: str) -> list[NodeProto]:
    return [node for node in model.graph.node if name in node.output and node.op_type == "Constant"]


def find_initializers(model: ModelProto, name: str) -> list[TensorProto]:
    return [tensor for tensor in model.graph.initializer if tensor.name == name]


def remove_costnode_by_tensor(model: ModelProto, name: str) -> bool:
    """Remove the Constant node that gives this tensor; returns whether there was one."""
    return bool(_remove(model.graph, find_consts(model, name)))


def remove_node_and_info(model: ModelProto, node: NodeProto) -> None:
    """Remove the weights that only `node` reads. As in onnx_matcher, the node itself is the caller's job."""
    index = _index(model)
    _remove_weights(index, _own_weights(index, [node]))


def cleanup(model: ModelProto) -> None:
    """Remove the nodes and initializers that no output needs."""
    edit.prune(_index(model))


def _index(model: ModelProto) -> Model:
    """An index over the caller's own protobuf, good until the next change."""
    if not isinstance(model, ModelProto):
        raise ModelError(f"onnx_matcher works on a ModelProto, not a {type(model).__name__}. Use onnx.load.")
    return Model(model, Origin())


def _call(
    fn: Callable[..., Any] | None, model: ModelProto, i: int, nodes: list[NodeProto]
) -> tuple[list[NodeProto], list[TensorProto]]:
    if fn is None:
        return [], []
    parameters = inspect.signature(fn).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    result = fn(i, list(nodes)) if len(required) == 2 else fn(model, i, list(nodes))
    if not isinstance(result, tuple | list) or len(result) != 2 or isinstance(result[0], NodeProto):
        raise RewriteError("The function must return (new_nodes, new_initializers). The model was restored.")
    return list(result[0]), list(result[1])


def _exchange(
    model: ModelProto, old: list[NodeProto], new: list[NodeProto], tensors: list[TensorProto]
) -> None:
    """Nodes that are returned stay the objects they were, since later matches may hold them."""
    graph = model.graph
    dropped, added = [node for node in old if node not in new], [node for node in new if node not in old]
    index = _index(model)
    sources = [name for name in old[0].input if name and name not in index.main.weights]
    superseded = {tensor.name for tensor in tensors} | {name for node in added for name in node.output}
    still_read = {name for node in added for name in node.input} - superseded
    unused = _own_weights(index, dropped, still_read)
    place = min(_positions(graph, dropped or old), default=len(graph.node))
    for node in reversed(added):
        graph.node.insert(place, node)
    _remove(graph, dropped)
    _remove_weights(index, unused)
    graph.initializer.extend(tensors)
    for source, result in zip(sources, filter(None, old[-1].output), strict=False) if not new else ():
        _reconnect(model, source, result)


def _reconnect(model: ModelProto, source: str, result: str) -> None:
    """Make the two names one tensor. The script may have renamed the source's producer already."""
    main = _index(model).main
    if result in main.defined:
        names = {} if source in main.defined else {source: result}
    elif result not in main.consumers and result not in main.outputs:
        names = {}
    elif source in main.producers and source not in main.outputs:
        names = {source: result}
    elif result not in main.outputs:
        names = {result: source}
    else:
        model.graph.node.append(helper.make_node("Identity", [source], [result]))
        names = {}
    for node in model.graph.node:
        rename(node, names)
    edit.forget(model.graph, {result} - {*main.inputs, *main.initializers})


def _finish(model: ModelProto, backup: ModelProto) -> None:
    after, before = _index(model), _index(backup)
    if faults := edit.new_wiring_faults(before, after):
        raise RewriteError(f"The replacement would break the model, so it was restored: {faults}.")
    edit.forget(model.graph, before.main.producers.keys() - after.main.defined)
    edit.prune(after, suspects=())  # only sorts
    if (message := checks.checker_message(model, True)) and not checks.checker_message(backup, True):
        warnings.warn(f"After the replacement, types or shapes no longer fit: {message}", stacklevel=3)


def _own_weights(index: Model, nodes: list[NodeProto], spared: Iterable[str] = ()) -> set[str]:
    """The weights that these nodes read, and nothing else needs."""
    stored = {name for node in nodes for name in node.input if index.constant(name) is not None}
    shared = {name for name in stored for r in index.main.consumers.get(name, ()) if r.proto not in nodes}
    return stored.difference(shared, index.main.outputs, spared)


def _remove_weights(index: Model, names: set[str]) -> None:
    graph, producers = index.proto.graph, index.main.producers
    _remove(graph, [producers[name].proto for name in names if name in producers])
    edit.forget(graph, names)


def _positions(graph: GraphProto, nodes: Iterable[NodeProto]) -> list[int]:
    wanted = set(map(id, nodes))
    return [index for index, node in enumerate(graph.node) if id(node) in wanted]


def _remove(graph: GraphProto, nodes: Iterable[NodeProto]) -> list[int]:
    for index in reversed(positions := _positions(graph, nodes)):
        del graph.node[index]
    return positions
