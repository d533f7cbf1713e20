"""Edits of a script's own `ModelProto`, which keep the nodes that it holds alive and in the graph."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxlab.errors import ModelError, RewriteError
from onnxlab.graph import walk
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.model import Model, Origin
from onnxlab.graph.names import listed, rename_in_node
from onnxlab.graph.ops import checks, constants


def indexed(model: ModelProto) -> Model:
    """An index over the caller's own protobuf, good until the next change."""
    if not isinstance(model, ModelProto):
        raise ModelError(f"onnx_matcher works on a ModelProto, not {type(model).__name__}. Use onnx.load.")
    return Model(model, Origin())


def call(
    fn: Callable[..., Any] | None, model: ModelProto, i: int, nodes: list[NodeProto]
) -> tuple[list[NodeProto], list[TensorProto]]:
    """Call a script's function. Early releases of onnx_matcher did not pass it the model."""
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


def exchange(
    model: ModelProto, old: list[NodeProto], new: list[NodeProto], tensors: list[TensorProto]
) -> set[str]:
    """Returns what the dropped nodes read. Those that stay remain the objects that later matches hold."""
    graph = model.graph
    dropped, added = [node for node in old if node not in new], [node for node in new if node not in old]
    sources = [] if new else _sources(model, old[0])
    defined = {tensor.name for tensor in tensors} | {name for node in added for name in node.output}
    made, read = ({x for node in old for x in getattr(node, side)} for side in ("output", "input"))
    remove_weights(model, (defined & read) - made, old)  # new ones take their names
    place = min(positions(graph, dropped or old), default=len(graph.node))
    for node in reversed(added):
        graph.node.insert(place, node)
    remove(graph, dropped)
    graph.initializer.extend(tensors)
    for source, result in zip(sources, filter(None, old[-1].output), strict=False):
        _reconnect(model, source, result)
    return {name for node in dropped for name in node.input}


def _sources(model: ModelProto, node: NodeProto) -> list[str]:
    """What flows into a node: its inputs but the weights, and computed constants only for want of others."""
    index = indexed(model)
    names = [name for name in node.input if name and name not in index.main.weights]
    return sorted(names, key=lambda name: len(names) > 1 and constants.is_constant(index, name, index.main))


def _reconnect(model: ModelProto, source: str, result: str) -> None:
    """Make the two names one tensor. The script may have renamed the source's producer already."""
    main = indexed(model).main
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


def finish(model: ModelProto, backup: ModelProto) -> None:
    """Sort the edited model. Raises `RewriteError` if its wiring is broken."""
    after, before = indexed(model), indexed(backup)
    if faults := proto_steps.new_wiring_faults(before, after):
        raise RewriteError(f"The replacement would break the model, so it was restored: {faults}.")
    proto_steps.forget(model.graph, before.main.producers.keys() - after.main.defined)
    proto_steps.prune(after, suspects=())  # only sorts
    if (message := checks.checker_message(model, True)) and not checks.checker_message(backup, True):
        warnings.warn(f"After the replacement, some nodes no longer fit: {message}", stacklevel=3)


def remove_weights(model: ModelProto, names: set[str], consumers: Sequence[NodeProto] = ()) -> None:
    """Remove those of these tensors that are weights, and that nothing needs but `consumers`."""
    if not names:
        return
    index = indexed(model)
    main = index.main
    stored = {name for name in names if index.constant(name) is not None}.difference(main.outputs)
    own = {name for name in stored if all(node.proto in consumers for node in main.consumers.get(name, ()))}
    remove(model.graph, [main.producers[name].proto for name in own if name in main.producers])
    proto_steps.forget(model.graph, own)


def positions(graph: walk.Body, nodes: Iterable[NodeProto]) -> list[int]:
    wanted = set(map(id, nodes))
    return [index for index, node in enumerate(graph.node) if id(node) in wanted]


def remove(graph: walk.Body, nodes: Iterable[NodeProto]) -> list[int]:
    for index in reversed(found := positions(graph, nodes)):
        del graph.node[index]
    return found
