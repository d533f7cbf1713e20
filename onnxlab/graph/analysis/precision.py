"""The precision that each tensor was really computed in, which its declared type does not tell."""

from collections.abc import Iterator

from onnx import TensorProto

from onnxlab.graph.analysis import flow, traits
from onnxlab.graph.analysis.flow import Value
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.model import Model
from onnxlab.graph.ops import types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights

_IN_FLOAT32 = {"Scaler", "Normalizer", "TreeEnsembleRegressor", "TreeEnsembleClassifier"}
_IN_FLOAT32 |= {"LinearRegressor", "LinearClassifier", "SVMRegressor", "SVMClassifier"}


def floats(model: Model, name: str, scope: Scope | None = None) -> frozenset[str]:
    """The names of the float types that a tensor's values went through."""
    value = (scope or model.main).home(name), name
    return frozenset(type_ for type_, reached in _reached(model).items() if value in reached)


@once_per_model
def _reached(model: Model) -> dict[str, set[Value]]:
    origins: dict[str, list[Node]] = {}
    for node in model.nodes:
        if node.op != "Constant" and not traits.has(node.op, Trait.MEASURES):
            for name in map(types.dtype_name, set(_brought_in(node))):
                origins.setdefault(name, []).append(node)
    return {
        name: flow.downstream(model, flow.results(nodes))
        for name, nodes in origins.items()
        if "float" in name
    }


def _brought_in(node: Node) -> Iterator[int]:
    """The element types that a node converts to, or reads from an input or a weight."""
    yield from (entry.i for entry in node.proto.attribute if entry.name in ("to", "dtype", "output_dtype"))
    if node.domain == "ai.onnx.ml" and node.op in _IN_FLOAT32:
        yield TensorProto.FLOAT
    for home, name in flow.operands(node):
        if (weight := home.weights.get(name)) is not None:
            element_type = weights.element_type(weight)
        elif name not in home.producers:
            element_type = types.element_type(home.declared.get(name))
        else:
            continue
        # A float32 input or weight that is widened at once has not been computed in float32.
        if element_type != TensorProto.FLOAT or node.op not in ("Cast", "CastLike"):
            yield element_type
