"""Ranks that onnx's shape inference gives up on. A Reshape's is the length of its shape, known or not."""

from collections.abc import Iterable

from onnx import TypeProto, helper

from onnxlab.graph.ops import types
from onnxlab.graph.scope import Node, Scope

_LARGEST_RANK = 64


def declare_missing(scopes: Iterable[Scope]) -> bool:
    """Add those ranks to the types that the scopes declare, in place. Returns whether there were any."""
    found = [(node, type_) for scope in scopes for node in scope.nodes if (type_ := _missing_type(node))]
    for node, type_ in found:
        declared = node.scope.declared
        if node.id not in declared:
            declared[node.id] = node.scope.proto.value_info.add(name=node.id).type
        declared[node.id].CopyFrom(type_)
    return bool(found)


def _missing_type(node: Node) -> TypeProto | None:
    if node.op != "Reshape" or node.domain or types.shape(node.scope.declared.get(node.id)) is not None:
        return None
    element_type = types.element_type(_declared(node, node.id)) or types.element_type(
        _declared(node, node.input(0))
    )
    match types.shape(_declared(node, node.input(1))):
        case (int(rank),) if element_type and rank <= _LARGEST_RANK:
            return helper.make_tensor_type_proto(element_type, [None] * rank)
    return None


def _declared(node: Node, name: str) -> TypeProto | None:
    home = node.scope.home(name)
    return home.declared.get(name) if home else None
