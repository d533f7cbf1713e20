"""Read the module that a node came from, wherever an exporter has left it."""

import re

from onnxlab.graph.scope import Node

_DYNAMO_KEY = "pkg.torch.onnx.name_scopes"
_DYNAMO_UNKNOWN = "_empty_nn_module_stack"  # for a node that one of its own passes made
_QUOTED = re.compile(r"'([^']*)'")
# ONNX Runtime appends the optimizer to the name of a node that it replaces: `…/MatMul/MatMulScaleFusion/`.
_OPTIMIZER = re.compile(r"(/[A-Z]\w*(Fusion|Transformer)\w*)+/*$")
_TENSORFLOW_WRAPPERS = ("StatefulPartitionedCall", "PartitionedCall")
_PARAMETER = re.compile(r"([\w-]+(?:\.[\w-]+)*)\.[A-Za-z]\w*")  # such as `encoder.layer.0.dense.weight`
_DEEPEST = 32  # parts of a path; each is a row of a table


def from_exporter(node: Node) -> str | None:
    """From the dynamo exporter's metadata, or else from a name such as `/encoder/layer.0/MatMul`."""
    for entry in node.proto.metadata_props:
        if entry.key == _DYNAMO_KEY:
            # It lists each enclosing module by its full name, and then the operator.
            modules = _QUOTED.findall(entry.value)[:-1]
            return None if _DYNAMO_UNKNOWN in entry.value else _from_dotted(modules[-1] if modules else "")
    name = node.name if "/" in node.name else node.id
    return _from_slashed(name) if "/" in name else None


def from_weights(node: Node) -> str | None:
    """From the name of a parameter that only this node reads."""
    for name in node.inputs:
        home = node.scope.home(name)
        if not home or name not in home.weights or len(home.consumers.get(name, ())) > 1:
            continue
        if parameter := _PARAMETER.fullmatch(name):
            return _from_dotted(parameter[1])
    return None


def _from_slashed(name: str) -> str:
    first = name.partition(";")[0]  # TensorFlow Lite joins the names of the nodes that it fused
    modules = _OPTIMIZER.sub("", first).split("/")[:-1]
    return "/".join([part for part in modules if part and part not in _TENSORFLOW_WRAPPERS][:_DEEPEST])


def _from_dotted(module: str) -> str:
    """`encoder.layer.0.dense` becomes `encoder/layer.0/dense`, as the older exporter spells it."""
    parts: list[str] = []
    for part in filter(None, module.split(".")):
        if part.isdecimal() and parts:
            parts[-1] += f".{part}"
        else:
            parts.append(part)
    return "/".join(parts[:_DEEPEST])
