"""A node's attributes as they take effect, with the defaults that depend on the rank of a window."""

from typing import Any

from onnx import AttributeProto

from onnxlab.graph.ops import schemas
from onnxlab.graph.scope import Node

_CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "ConvInteger", "FusedConv"})
_WINDOWED = _CONVOLUTIONS | {"QLinearConv", "MaxPool", "AveragePool", "LpPool"}
_GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


def effective(node: Node) -> dict[str, Any]:
    """The attributes with all defaults applied. Bodies are left out."""
    found = node.attributes
    for attribute in node.proto.attribute:
        if attribute.type in _GRAPHS and not attribute.ref_attr_name:
            found.pop(attribute.name, None)
    return _defaults(node, found) | found


def non_default(node: Node) -> dict[str, Any]:
    """The attributes without which the node would do something else."""
    found = effective(node)
    defaults = schemas.defaults(node.domain, node.op, node.version) | _defaults(node, found)
    if node.op not in _CONVOLUTIONS:  # Only a weight implies the window.
        defaults.pop("kernel_shape", None)
    return {name: value for name, value in found.items() if value != defaults.get(name)}


def kernel(node: Node) -> tuple[int, ...]:
    """The window that a convolution's stored weight implies."""
    if node.op in _CONVOLUTIONS and len(node.inputs) > 1 and (home := node.scope.home(node.inputs[1])):
        weight = home.weights.get(node.inputs[1])
        return () if weight is None else tuple(weight.dims[2:])
    return ()


def _defaults(node: Node, given: dict[str, Any]) -> dict[str, Any]:
    """The schemas state these only in prose."""
    if node.op not in _WINDOWED or node.domain not in ("", "com.microsoft"):
        return {}
    window = given.get("kernel_shape") or list(kernel(node))
    if not window or not isinstance(window, list):
        return {}
    rank = len(window)
    found = {"kernel_shape": window, "strides": [1] * rank, "dilations": [1] * rank}
    if given.get("auto_pad") == "NOTSET":
        found["pads"] = [0] * 2 * rank
    if node.op == "ConvTranspose":
        found["output_padding"] = [0] * rank
    return found
