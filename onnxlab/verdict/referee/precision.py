"""The precision that each output was really computed in, which its declared type does not tell."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.ops import types
from onnxlab.graph.storage import weights
from onnxlab.inputs import uses

# ONNX Runtime computes Sigmoid as 0.5 plus a correction, so even a score of 1e-5 moves in steps of 1e-7.
_SIGMOID_ERROR = 5e-7
_IN_FLOAT32 = {"Scaler", "Normalizer", "TreeEnsembleRegressor", "TreeEnsembleClassifier"}
_IN_FLOAT32 |= {"LinearRegressor", "LinearClassifier", "SVMRegressor", "SVMClassifier"}
_SELECTING = {"TopK", "Max", "Min", "MaxPool", "ReduceMean", "Clip", "Relu", "Resize", "ZipMap"}


class Precision(NamedTuple):
    """How exact a tensor can be."""

    floats: frozenset[str] = frozenset()  # the float types that its values went through
    floor: float = 0.0  # an absolute error that is to be expected however small the values are

    @property
    def narrow(self) -> list[str]:
        """Those of the float types that have 16 bits or fewer."""
        return sorted(self.floats - {"float32", "float64"})

    def joined(self, other: "Precision") -> "Precision":
        return Precision(self.floats | other.floats, max(self.floor, other.floor))


@once_per_model
def of_outputs(model: Model) -> dict[str, Precision]:
    """A type counts only for the outputs that its values reach: not those that only take a shape from it."""
    known: dict[str, Precision] = {}
    for node in model.main.order:
        if node.op in uses.MEASURING or node.op == "Constant":
            continue
        floats = frozenset(_float_types(model, node)).union(
            *(known[n].floats for n in node.reads if n in known)
        )
        known |= dict.fromkeys(node.outputs, Precision(floats, _floor(model, node, known)))
    return {name: known.get(name, Precision()) for name in model.main.outputs}


def _floor(model: Model, node: Node, known: dict[str, Precision]) -> float:
    if node.op == "Sigmoid":
        return _SIGMOID_ERROR
    floors = [known[name].floor if name in known else 0.0 for name in node.inputs]
    if not any(floors):
        return 0.0
    if node.op in _SELECTING or node.op in uses.PASSING:
        return max(floors)
    if node.op == "Mul" and all(floors):  # such as a detector's objectness times its class score
        return sum(floors)
    if node.op in ("Mul", "Div") and (
        factor := uses.number(model, node, floors.index(0) if 0 in floors else 1)
    ):
        return max(floors) * abs(factor if node.op == "Mul" else 1 / factor)
    return 0.0


def _float_types(model: Model, node: Node) -> Iterator[str]:
    """The types that a node brings in itself. All that happens in its bodies, or in its function, counts."""
    pending, seen = [node], set[Scope]()
    while pending:
        node = pending.pop()
        names = map(types.dtype_name, _element_types(node))
        yield from (name for name in names if "float" in name)
        for scope in (*node.bodies.values(), uses.callee(model, node)):
            if scope and scope not in seen:
                seen.add(scope)
                pending += scope.nodes


def _element_types(node: Node) -> Iterator[int]:
    yield from (entry.i for entry in node.proto.attribute if entry.name in ("to", "dtype", "output_dtype"))
    if node.domain == "ai.onnx.ml" and node.op in _IN_FLOAT32:
        yield TensorProto.FLOAT
    for name in node.inputs:
        if not (home := node.scope.home(name)):
            continue
        if (weight := home.weights.get(name)) is not None:
            element_type = weights.element_type(weight)
        elif name not in home.producers:
            element_type = types.element_type(home.declared.get(name))
        else:
            continue
        # A float32 input or weight that is widened at once has not been computed in float32.
        if element_type != TensorProto.FLOAT or node.op not in ("Cast", "CastLike"):
            yield element_type


def epsilon(precision: Precision, bits: int) -> float:
    """The relative size of one rounding, for an output of that many bits."""
    if precision.narrow or bits == 16:
        return 2.0**-7 if "bfloat16" in precision.floats else 2.0**-10
    return float(np.finfo(np.float64 if bits == 64 and "float32" not in precision.floats else np.float32).eps)
