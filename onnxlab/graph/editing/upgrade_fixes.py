"""Where onnx's version converter would change what ONNX Runtime computes: mend that, or refuse it by name."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper, parser

from onnxlab.errors import ModelError
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.model import Model, Origin
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops import constants, types
from onnxlab.graph.scope import Node
from onnxlab.graph.storage import weights

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


def refuse_unsound(model: Model, version: int) -> None:
    """Raise `ModelError` for the first node that has no equal in the later opset."""
    for node in model.nodes:
        if not node.domain and (why := _obstacle(node, version)):
            raise ModelError(f"The {node.op} node {node.id!r} cannot move to opset {version}: {why}.")


def _obstacle(node: Node, version: int) -> str | None:
    if node.op == "Scan" and _crosses(node, 9, version):
        return "from opset 9 on, Scan has no batch axis. Export the model with a later opset"
    if node.op == "BatchNormalization" and _crosses(node, 9, version) and node.attributes.get("spatial") == 0:
        return "spatial=0 ends with opset 8. Replace the node with a Mul and an Add first"
    if node.op == "Dropout" and _crosses(node, 12, version):
        mask = node.outputs[-1]
        if mask != node.id and (mask in node.scope.consumers or mask in node.scope.returned):
            return "its mask is used, and gets other values from opset 12 on. Replace the node first"
    if node.op == "Resize" and _crosses(node, 13, version):
        mode = node.attributes.get("coordinate_transformation_mode")
        if mode == "tf_half_pixel_for_nn":
            return f"the mode {mode} ends with opset 12. Replace the node first"
    if node.op == "AveragePool" and _crosses(node, 19, version):
        attributes = node.attributes
        if attributes.get("ceil_mode") and attributes["count_include_pad"] and not _pools_alike():
            return "the installed ONNX Runtime averages its last window otherwise there. Upgrade onnxruntime"
    return None


@cache
def _pools_alike() -> bool:
    """Older runtimes count what overhangs the input as padding, but only before opset 19."""
    results = []
    for opset in (18, 19):
        text = f"""<ir_version: 8, opset_import: ["": {opset}]>
            g () => (float[1,1,2] y) <float[1,1,3] x = {{1,1,1}}>
            {{ y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x) }}"""
        model = Model(parser.parse_model(text), Origin())
        results.append(constants.value(model, "y", model.main))
    return np.array_equal(*results)


def _crosses(node: Node, change: int, version: int) -> bool:
    """Whether moving a node to `version` passes the opset in which its operator changed."""
    return (node.version or change) < change <= version


def mark_last_axes(model: Model, draft: Model, version: int) -> None:
    """In a copy of the model, write a softmax's last axis as -1, in place.

    The converter knows fewer ranks than we do. Where it is unsure, it adds a Flatten and a Reshape.
    """
    scopes = {scope.path: scope for scope in model.scopes}
    for node in draft.nodes:
        if node.label in _SOFTMAXES and _crosses(node, 13, version) and node.scope.path in scopes:
            shape = types.shape(model.type_of(node.input(0), scopes[node.scope.path]))
            if shape and node.attributes["axis"] == len(shape) - 1:
                _set(node.proto, axis=-1)


class _Site(NamedTuple):
    """A node before the converter, and a copy of it after."""

    model: Model
    old: Node
    new: NodeProto
    version: int
    fresh: Callable[[str], str]


def mend(before: Model, converted: Model, version: int) -> None:
    """Correct the converter's result in place."""
    fresh, earlier = FreshNames(), {scope.path: scope for scope in before.scopes}
    for scope in reversed(converted.scopes):
        mended: dict[Node, list[NodeProto]] = {}
        for node in scope.nodes:
            old = earlier[scope.path].producers.get(node.id) if scope.path in earlier else None
            if old and old.label in _SOFTMAXES and node.op == "Reshape":
                _keep_empty(node.proto, version)
            if old is None or old.label not in _FIXES or node.op != _SUCCESSORS.get(old.op, old.op):
                continue
            change, fix = _FIXES[old.op]
            if _crosses(old, change, version):
                site = _Site(before, old, deepcopy(node.proto), version, lambda hint: fresh(converted, hint))
                mended[node] = fix(site)
        if mended:
            nodes = [each for node in scope.nodes for each in mended.get(node, [node.proto])]
            proto_steps.assign(scope.proto.node, nodes)


def _upsample(site: _Site) -> list[NodeProto]:
    """Older releases of the converter leave the later defaults in force, which shift the image."""
    _set(site.new, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return [site.new]


def _resize(site: _Site) -> list[NodeProto]:
    """Opset 10 takes the next pixel along an axis that shrinks, and the previous along one that grows."""
    (node,) = _upsample(site)
    if site.old.attributes["mode"] != "nearest":
        return [node]
    stored = site.model.constant(site.old.input(1), site.old.scope)
    scales = None if stored is None else weights.to_array(stored)
    if scales is not None and (scales >= 1).all():
        return [node]
    _set(node, nearest_mode="ceil")
    if scales is not None and (scales <= 1).all():
        return [node]
    # The scales go both ways, or are not known yet. So one node shrinks, and a second one grows.
    one, down, up, shrunk = (site.fresh(f"{site.old.id}_{role}") for role in ("one", "down", "up", "shrunk"))
    given, growing = node.input[2], deepcopy(node)
    node.input[2], node.output[0], node.name = down, shrunk, site.fresh(node.name) if node.name else ""
    growing.input[0], growing.input[2] = shrunk, up
    _set(growing, nearest_mode="floor")
    return [
        helper.make_node("Constant", [], [one], value=numpy_helper.from_array(np.ones(1, np.float32))),
        helper.make_node("Min", [given, one], [down]),
        helper.make_node("Max", [given, one], [up]),
        node,
        growing,
    ]


def _typed_values(site: _Site) -> list[NodeProto]:
    """Clip's bounds and Pad's value were float32 attributes. As inputs, they need the data's type."""
    node, old = site.new, site.old
    wanted = types.element_type(site.model.type_of(old.input(0), old.scope))
    if wanted == TensorProto.FLOAT or (not wanted and site.version < 15):
        return [node]
    casts = []
    for position in range(1 if old.op == "Clip" else 2, len(node.input)):
        if given := node.input[position]:
            node.input[position] = typed = site.fresh(f"{given}_typed")
            if wanted:
                casts.append(helper.make_node("Cast", [given], [typed], to=wanted))
            else:
                casts.append(helper.make_node("CastLike", [given, node.input[0]], [typed]))
    return [*casts, node]


def _hardmax(site: _Site) -> list[NodeProto]:
    """Before opset 13 it worked on all axes from `axis` on. Older releases of the converter miss that."""
    node, axis = site.new, site.old.attributes["axis"]
    rank = len(types.shape(site.model.type_of(site.old.input(0), site.old.scope)) or ())
    _set(node, axis=-1)
    if axis in (-1, rank - 1):
        return [node]
    source, result = node.input[0], node.output[0]
    shape, flat, chosen = (site.fresh(f"{result}_{role}") for role in ("shape", "flat", "chosen"))
    node.input[0], node.output[0] = flat, chosen
    return [
        helper.make_node("Shape", [source], [shape]),
        helper.make_node("Flatten", [source], [flat], axis=axis),
        node,
        _keep_empty(helper.make_node("Reshape", [chosen, shape], [result]), site.version),
    ]


def _keep_empty(reshape: NodeProto, version: int) -> NodeProto:
    """A Reshape back to a measured shape must take a size of 0 as it is. Only opset 14 can say so."""
    if version >= 14:
        _set(reshape, allowzero=1)
    return reshape


def _set(node: NodeProto, **attributes: int | str) -> None:
    kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
    proto_steps.assign(
        node.attribute, [*kept, *(helper.make_attribute(*each) for each in attributes.items())]
    )


_SUCCESSORS = {"Upsample": "Resize"}
# For each operator, the opset in which it changed and what mends it.
_FIXES: dict[str, tuple[int, Callable[[_Site], list[NodeProto]]]] = {
    "Resize": (11, _resize),
    "Upsample": (11, _upsample),
    "Clip": (11, _typed_values),
    "Pad": (11, _typed_values),
    "Hardmax": (13, _hardmax),
}
