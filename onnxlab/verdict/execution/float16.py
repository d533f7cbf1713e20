"""Run a model with its float16 tensors really held in float16.

The CPU lacks float16 kernels for most operators, so ONNX Runtime keeps whole stretches in float32. That hides
the overflow which float16 hardware would meet.
"""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from onnxlab import metrics
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops import types
from onnxlab.metrics import elements

_GROSS = 0.25  # of an element's magnitude, which no rounding explains


def held(model: Model) -> ModelProto:
    """The model with each result that may be float16 passed through two Identity nodes.

    Identity has a float16 kernel. ONNX Runtime would widen a lone one along with its neighbours, but not two.
    """
    copy, fresh = model.derive(model.copy_proto()), FreshNames()
    for scope, twin in reversed(list(zip(model.scopes, copy.scopes, strict=True))):  # inner bodies first
        nodes = []
        for node in scope.order:
            nodes.append(proto := twin.proto.node[node.index])
            for slot, name in enumerate(node.outputs):
                if _may_be_float16(model, node, name):
                    made, between = fresh(model, f"{name}_made"), fresh(model, f"{name}_held")
                    proto.output[slot] = made
                    nodes.append(helper.make_node("Identity", [made], [between]))
                    nodes.append(helper.make_node("Identity", [between], [name]))
        count = len(twin.proto.node)
        twin.proto.node.extend(nodes)
        del twin.proto.node[:count]
    return copy.proto


def with_sums(model: Model) -> ModelProto:
    """The held model with one more output for each float16 tensor: its sum, which is finite only if it is."""
    proto, fresh = held(model), FreshNames()
    for name in _float16_tensors(model):
        wide, total = fresh(model, f"{name}_wide"), fresh(model, f"{name}_sum")
        proto.graph.node.append(helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT))
        proto.graph.node.append(helper.make_node("ReduceSum", [wide], [total]))
        proto.graph.output.add(name=total)
    return proto


def first_overflow(model: Model, outputs: dict[str, Any]) -> str | None:
    """The first tensor that is not finite, from the outputs of `with_sums(model)`.

    One that holds only −∞ comes last, since masks do that harmlessly.
    """
    sums = (float(value.sum()) for name, value in outputs.items() if name not in model.main.returned)
    totals = dict(zip(_float16_tensors(model), sums, strict=True))
    spoilt = [name for name, total in totals.items() if not np.isfinite(total)]
    return min(spoilt, key=lambda name: totals[name] == -np.inf, default=None)


def _float16_tensors(model: Model) -> list[str]:
    made = (name for node in model.main.order for name in node.outputs if name and node.op != "Constant")
    return [name for name in made if types.element_type(model.type_of(name)) == TensorProto.FLOAT16]


def differs_grossly(plain: Any, narrow: Any) -> bool:
    """Whether holding the tensors in float16 has changed an output by far more than rounding."""
    (structure, x), (other, y) = elements.flatten(plain), elements.flatten(narrow)
    if structure != other or elements.kind(x.dtype) != "float":
        return structure != other or not np.array_equal(x, y)
    return metrics.failing(x, y, _GROSS * metrics.typical(x), _GROSS).size > 0


def _may_be_float16(model: Model, node: Node, name: str) -> bool:
    if (
        not name
        or node.op == "Constant"
        or traits.has(node.op, Trait.MEASURES)
        or node.domain == "ai.onnx.ml"
    ):
        return False
    type_ = model.type_of(name, node.scope)
    return type_ is None or types.element_type(type_) == TensorProto.FLOAT16
