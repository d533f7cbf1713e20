"""The one way to look inside a model: a copy whose outputs are inner tensors, or figures about them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from onnx import ModelProto, NodeProto, TypeProto, helper

from onnxlab.graph.editing import cutting
from onnxlab.graph.model import Model
from onnxlab.graph.names import FreshNames

# The nodes that turn a tensor into a figure, given both names. Names that start with the figure's are free.
Probe = Callable[[str, str], Iterable[NodeProto]]

_PROBE_OPSET = 13  # for a model that has no standard operator of its own


def tap(
    model: Model, names: Sequence[str], fed: Mapping[str, TypeProto] | None = None, probe: Probe | None = None
) -> ModelProto:
    """A model with an output for each of these tensors of the main graph, in that order.

    With a `probe` the output is its figure, so the tensor itself is neither kept nor sent. The tensors in
    `fed` become inputs of those types. Nodes that no output needs are left out.
    """
    proto = cutting.cut(model, names, fed or {})
    if probe:
        fresh = FreshNames()
        for value in proto.graph.output:
            figure = fresh(model, f"{value.name}_probed")
            proto.graph.node.extend(probe(value.name, figure))
            value.name = figure
        if "" not in model.opsets:
            proto.opset_import.add(domain="", version=_PROBE_OPSET)
    return proto


def shape_of(tensor: str, figure: str) -> list[NodeProto]:
    return [helper.make_node("Shape", [tensor], [figure])]
