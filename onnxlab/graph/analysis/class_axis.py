"""Along which axis an output holds the scores of its classes, as the nodes that make it tell."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxlab.graph.analysis import flow, traits, uses
from onnxlab.graph.analysis.flow import Value
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.model import Model
from onnxlab.graph.ops.operators import family
from onnxlab.graph.scope import Node

NORMALIZING = frozenset({"Softmax", "LogSoftmax", "Hardmax"})
_KEEPING_AXES = {
    *("Resize", "Upsample", "Slice", "Pad", "CenterCropPad", "Dropout"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
}

Axes = tuple[int, ...] | None  # for each axis of a tensor, the output's; None once a reshape lies between


class _Place(NamedTuple):
    value: Value
    axes: Axes


def class_axis(model: Model, output: str, shape: Sequence[int]) -> int | None:
    """The axis, for an output that came out in this shape. None if the graph leaves it open.

    It is the axis that a softmax or an arg max works along, or else the one that the last layer's weights
    make. Failing those, it is the only axis whose size the model fixes.
    """
    for reader, _ in uses.consumers(model, model.main, output):
        if reader.op in NORMALIZING or reader.op == "ArgMax":
            return _own_axis(reader) % len(shape) or None
    start = _Place((model.main, output), tuple(range(len(shape))))
    pending, seen = deque([start]), {start}
    while pending:
        (scope, name), axes = place = pending.popleft()
        if (node := scope.producers.get(name)) is None:
            continue
        if _makes_classes(model, node):
            axis = _own_axis(node)
            if axes is not None:
                return axes[axis % len(axes)] or None
            size = (model.shape_of(name, scope) or (None, None))[axis]
            return _only([each for each in range(1, len(shape)) if shape[each] == size])
        earlier = [each for each in _earlier(model, node, place) if each not in seen]
        seen.update(earlier)
        pending += earlier
    declared = model.shape_of(output) or ()
    return _only([axis for axis, size in enumerate(declared) if axis and isinstance(size, int) and size > 1])


def _only(axes: Sequence[int]) -> int | None:
    return axes[0] if len(axes) == 1 else None


def _makes_classes(model: Model, node: Node) -> bool:
    op = family(node.op)
    if op == "Gather":  # a table with a row of scores for each token
        return node.attributes.get("axis", 0) == 0 and _is_weight(model, node, 0)
    if op == "MatMul":
        return _is_weight(model, node, 3 if node.op in ("QLinearMatMul", "QGemm") else 1)
    return op in NORMALIZING or op in ("Conv", "ConvTranspose")


def _is_weight(model: Model, node: Node, position: int) -> bool:
    return flow.from_inputs(model).isdisjoint(flow.operands(node, slice(position, position + 1)))


def _own_axis(node: Node) -> int:
    op = family(node.op)
    if op in ("Conv", "ConvTranspose"):
        return -1 if node.op.startswith("Nhwc") or node.attributes.get("channels_last") else 1
    return int(node.attributes.get("axis", -1)) if op in NORMALIZING or op == "ArgMax" else -1


def _earlier(model: Model, node: Node, place: _Place) -> Iterator[_Place]:
    """The tensors from which a node takes its result's axes."""
    axes, op, position = place.axes, family(node.op), node.outputs.index(place.value[1])
    function = flow.callee(model, node)
    if function or node.op == "If":
        for body in [function] if function else node.bodies.values():
            yield from (_Place((body, name), axes) for name in body.outputs[position : position + 1])
        return
    if op == "Transpose" and axes is not None:
        order = list(node.attributes.get("perm") or reversed(range(len(axes))))
        axes = tuple(axes[order.index(axis)] for axis in sorted(order)) if len(order) == len(axes) else None
    elif traits.has(op, Trait.REARRANGES) or op == "Gather":
        axes = None
    elif not (traits.has(op, Trait.ELEMENTWISE) or op in _KEEPING_AXES):
        return
    operands = flow.operands(node, slice(None if traits.has(op, Trait.BROADCASTS) else 1))
    yield from (_Place(value, axes) for value in operands if value in flow.from_inputs(model))


@once_per_model
def class_labels(model: Model) -> list[int]:
    """The numbers by which a classifier calls the columns of its scores, if the graph lists any."""
    for node in model.main.nodes:
        if listed := node.attributes.get("classlabels_ints") or node.attributes.get("classlabels_int64s"):
            return list(listed)
        index = uses.origin(node, 1) if node.op == "ArrayFeatureExtractor" else None
        table = uses.constant(model, node, 0) if index and index.op == "ArgMax" else None
        if table is not None and table.dtype.kind == "i":
            return table.ravel().tolist()
    return []
