"""The interface of the onnx_matcher project. Unlike the rest of onnxlab, it edits a `ModelProto` in place."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxlab.errors import ModelError, OptionError, RewriteError
from onnxlab.graph import walk
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.model import Model, Origin
from onnxlab.graph.names import listed, rename_in_node
from onnxlab.graph.ops import checks, constants
from onnxlab.patterns import Pattern, parser, search
from onnxlab.wording import plain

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
        found = [
            f.nodes
            for f in search.find(index, parser.parse(self._pattern.text))
            if f.nodes[0].scope is index.main
        ]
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
        if fn is not None and not callable(fn):
            raise OptionError(f"Pass a function fn(model, i, subgraph), not {type(fn).__name__}.")
        matches, backup, count, released = self.match(model), deepcopy(model), 0, set[str]()
        try:
            for i, nodes in enumerate(matches):
                if len(_positions(model.graph, nodes)) == len(nodes):
                    released |= _exchange(model, nodes, *_call(fn, model, i, nodes))
                    count += 1
            _remove_weights(model, released)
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
    _remove_weights(model, set(node.input), [node])


def cleanup(model: ModelProto) -> None:
    """Remove the nodes and initializers that no output needs. The rest stay the objects they were."""
    dead, gone = proto_steps.unused(_index(model))
    for scope, names in gone.items():
        _remove(scope.proto, (node.proto for node in scope.nodes if node in dead))
        proto_steps.forget(scope.proto, names)


def _index(model: ModelProto) -> Model:
    """An index over the caller's own protobuf, good until the next change."""
    if not isinstance(model, ModelProto):
        raise ModelError(f"onnx_matcher works on a ModelProto, not {type(model).__name__}. Use onnx.load.")
    return Model(model, Origin())


def _call(
    fn: Callable[..., Any] | None, model: ModelProto, i: int, nodes: list[NodeProto]
) -> tuple[list[NodeProto], list[TensorProto]]:
    if fn is None:
        return [], []
    parameters = inspect.signature(fn).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    result = fn(i, list(nodes)) if len(required) == 2 else fn(model, i, list(nodes))
    if isinstance(result, tuple | list) and len(result) == 2:
        new, tensors = (listed(part or []) for part in result)
        if all(isinstance(x, NodeProto) for x in new) and all(isinstance(x, TensorProto) for x in tensors):
            return new, tensors
    raise RewriteError("The function must return (new_nodes, new_initializers). The model was restored.")


def _exchange(
    model: ModelProto, old: list[NodeProto], new: list[NodeProto], tensors: list[TensorProto]
) -> set[str]:
    """Returns what the dropped nodes read. Those that stay remain the objects that later matches hold."""
    graph = model.graph
    dropped, added = [node for node in old if node not in new], [node for node in new if node not in old]
    sources = [] if new else _sources(model, old[0])
    defined = {tensor.name for tensor in tensors} | {name for node in added for name in node.output}
    made, read = ({x for node in old for x in getattr(node, side)} for side in ("output", "input"))
    _remove_weights(model, (defined & read) - made, old)  # new ones take their names
    place = min(_positions(graph, dropped or old), default=len(graph.node))
    for node in reversed(added):
        graph.node.insert(place, node)
    _remove(graph, dropped)
    graph.initializer.extend(tensors)
    for source, result in zip(sources, filter(None, old[-1].output), strict=False):
        _reconnect(model, source, result)
    return {name for node in dropped for name in node.input}


def _sources(model: ModelProto, node: NodeProto) -> list[str]:
    """What flows into a node: its inputs but the weights, and computed constants only for want of others."""
    index = _index(model)
    names = [name for name in node.input if name and name not in index.main.weights]
    return sorted(names, key=lambda name: len(names) > 1 and constants.is_constant(index, name, index.main))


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
        rename_in_node(node, names)
    proto_steps.forget(model.graph, {result} - {*main.inputs, *main.initializers})


def _finish(model: ModelProto, backup: ModelProto) -> None:
    after, before = _index(model), _index(backup)
    if faults := proto_steps.new_wiring_faults(before, after):
        raise RewriteError(f"The replacement would break the model, so it was restored: {faults}.")
    proto_steps.forget(model.graph, before.main.producers.keys() - after.main.defined)
    proto_steps.prune(after, suspects=())  # only sorts
    if (message := checks.checker_message(model, True)) and not checks.checker_message(backup, True):
        warnings.warn(f"After the replacement, some nodes no longer fit: {message}", stacklevel=3)


def _remove_weights(model: ModelProto, names: set[str], readers: Sequence[NodeProto] = ()) -> None:
    """Remove those of these tensors that are weights, and that nothing needs but `readers`."""
    if not names:
        return
    index = _index(model)
    main = index.main
    stored = {name for name in names if index.constant(name) is not None}.difference(main.outputs)
    own = {name for name in stored if all(node.proto in readers for node in main.consumers.get(name, ()))}
    _remove(model.graph, [main.producers[name].proto for name in own if name in main.producers])
    proto_steps.forget(model.graph, own)


def _positions(graph: walk.Body, nodes: Iterable[NodeProto]) -> list[int]:
    wanted = set(map(id, nodes))
    return [index for index, node in enumerate(graph.node) if id(node) in wanted]


def _remove(graph: walk.Body, nodes: Iterable[NodeProto]) -> list[int]:
    for index in reversed(positions := _positions(graph, nodes)):
        del graph.node[index]
    return positions
