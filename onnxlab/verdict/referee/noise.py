"""How far float32's rounding alone moves A's outputs.

A deep model, such as a vocoder, can amplify the last bit of its sums beyond any fixed tolerance. Every
correct change to the order of those sums would then be a false alarm.
"""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnxlab import metrics
from onnxlab.graph import Model, Node
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops import operators, types
from onnxlab.verdict.judging.criteria import Limits
from onnxlab.verdict.records import Reading

_SHAKE = 2.0**-21  # four roundings, as a long sum has
_SPREAD = 8  # times; in a Piper voice, the effects of two ways to round are up to five times apart
_LARGEST_NOISE = 3e-4  # as a relative L2 error, above which nothing is put down to rounding


def may_explain(reading: Reading, default: Limits) -> bool:
    """Whether a float32 output misses its default tolerance, but by so little that noise could be why."""
    if reading.frontier is None or reading.gap.bits != 32 or not reading.gap.rel_l2 <= _LARGEST_NOISE:
        return False
    return reading.frontier.excess(default.atol, default.rtol) > 1


def sums(model: Model) -> list[Node]:
    """The float32 nodes whose results depend on the order in which they add up."""
    layers = (node for node in model.main.order if operators.family(node.op) in operators.LAYERS)
    return [node for node in layers if types.element_type(model.type_of(node.id)) == TensorProto.FLOAT]


def shaken(model: Model) -> ModelProto:
    """The model with the result of each long sum moved in its last bits, up and down in turn."""
    proto, fresh, added = model.copy_proto(), FreshNames(), []
    for number, node in enumerate(sums(model)):
        exact, factor = fresh(model, f"{node.id}_exact"), fresh(model, f"{node.id}_shake")
        proto.graph.node[node.index].output[node.outputs.index(node.id)] = exact
        value = numpy_helper.from_array(np.array(1 + _SHAKE * (-1) ** number, np.float32))
        added.append(helper.make_node("Constant", [], [factor], value=value))
        added.append(helper.make_node("Mul", [exact, factor], [node.id]))
    proto.graph.node.extend(added)
    return model.derive(proto).sorted_proto()


def with_noise(reading: Reading, plain: Any, from_shaken: Any) -> Reading:
    """The reading with A's noise, if B is about as close to A as the shaken A is."""
    noise, gap = metrics.measure_output(plain, from_shaken), reading.gap
    is_alike = gap.max_abs <= _SPREAD * noise.max_abs and gap.rel_l2 <= _SPREAD * noise.rel_l2
    is_smooth = noise.rel_l2 <= _SPREAD * _LARGEST_NOISE  # A step that tips over is no measure of noise.
    return reading._replace(noise=_SPREAD * noise.max_abs) if is_alike and is_smooth else reading
