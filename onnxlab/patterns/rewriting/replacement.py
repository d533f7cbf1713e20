"""What replaces one match, and how that is made from the protobufs that a function returned."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, TypeVar

from onnx import NodeProto, TensorProto, helper

from onnxlab.errors import RewriteError
from onnxlab.graph import Model
from onnxlab.graph.editing.splice import Splice
from onnxlab.graph.names import FreshNames, rename_in_node
from onnxlab.patterns.matching.search import Found
from onnxlab.patterns.rewriting.inference import Inference, Unfit

Item = TypeVar("Item")


class Replacement(NamedTuple):
    """The new nodes for one match."""

    change: Splice
    retyped: bool  # whether a redefined tensor is known to get another type or shape
    foldable: Sequence[str] = ()  # the new tensors that are to be computed now, and stored


def from_protos(model: Model, found: Found, returned: Any, fresh: FreshNames) -> Replacement:
    """What is not a matched node's output gets a fresh name. Raises `Unfit` if the protobufs will not do."""
    items = list(map(deepcopy, _flattened(returned)))
    change = Splice(found.nodes[0].scope)
    change.nodes += [item for item in items if isinstance(item, NodeProto)]
    matched = {name for node in found.nodes for name in node.outputs}
    for tensor in (item for item in items if isinstance(item, TensorProto)):
        if tensor.name in matched:
            change.nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            change.tensors.append(tensor)
    defined = [*change.defined, *(tensor.name for tensor in change.tensors)]
    if matched.isdisjoint(defined):
        raise Unfit("the replacement defines no output of the matched nodes")
    if "" in defined:
        raise Unfit("the replacement has a tensor without a name")
    if len(set(defined)) < len(defined):
        raise Unfit("the replacement defines a name twice")
    names = {name: fresh(model, name) for name in defined if name not in matched}
    inference = Inference(model, change)
    for tensor in change.tensors:
        tensor.name = names[tensor.name]
        inference.add_tensor(tensor)
    for node in change.nodes:
        rename_in_node(node, names)
        if node.name and not _keeps_name(node, found):
            node.name = fresh(model, node.name)
    for node in ordered([(node, node.input, node.output) for node in change.nodes]):
        inference.add_node(node)
    return Replacement(change, inference.retyped)


def _keeps_name(node: NodeProto, found: Found) -> bool:
    return any(old.name == node.name and old.outputs == tuple(node.output) for old in found.nodes)


def _flattened(returned: Any) -> Iterable[NodeProto | TensorProto]:
    if isinstance(returned, NodeProto | TensorProto):
        return [returned]
    if not isinstance(returned, list | tuple):
        raise RewriteError(
            f"The replacement function returned a value of type {type(returned).__name__}. "
            "Return a list of NodeProtos and TensorProtos, or None to leave the match alone."
        )
    return [item for part in returned for item in _flattened(part)]


def ordered(steps: list[tuple[Item, Iterable[str], Iterable[str]]]) -> list[Item]:
    """Of items that come with what they read and define, the producers first."""
    definers = {name: index for index, (_, _, defined) in enumerate(steps) for name in defined if name}
    needs = {
        index: [definers[x] for x in reads if x in definers] for index, (_, reads, _) in enumerate(steps)
    }
    try:
        return [steps[index][0] for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise Unfit("the replacement would make a cycle: it reads what it defines") from None
