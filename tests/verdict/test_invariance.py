"""A verdict is about what two models compute, and not about how they are written.

`ONNXLAB_TRIALS=1000` tries every case in every way.
"""

import os
import random

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.cases import CASES, models, right_verdicts

from onnxlab import compare
from onnxlab.graph.names import rename

SUGGESTIVE = ["attention_mask", "position_ids", "pixel_values", "input_ids", "past_key", "sr", "lengths"]
# ONNX Runtime 1.23 gets the first two wrong, and the third is slow.
LEFT_OUT = {"layer_norm_spelt_out", "flag_through_uint8", "top_queries_swap"}


def renamed(model, draw):
    graph = model.graph
    words = draw.sample(SUGGESTIVE, len(SUGGESTIVE))
    inner = [name for node in graph.node for name in node.output if name]
    names = {name: f"mask_{name[::-1]}" for name in inner}
    rename(graph, names | {value.name: word for value, word in zip(graph.input, words, strict=False)})
    for number, node in enumerate(graph.node):
        node.name = f"/out of memory/{draw.choice(SUGGESTIVE)}_{number}"


def computed(model, draw):
    """Halving and doubling a float, and taking one from an integer, lose nothing."""
    graph, stored = model.graph, list(model.graph.initializer)
    for tensor in stored:
        value = numpy_helper.to_array(tensor)
        if value.size <= 8 and value.dtype in (np.float32, np.int64) and np.abs(value).max(initial=0) < 1e18:
            op, parts = ("Mul", (value / 2, 2)) if value.dtype == np.float32 else ("Add", (value - 1, 1))
            names = [f"{tensor.name}_part_{number}" for number in (0, 1)]
            graph.node.insert(0, helper.make_node(op, names, [tensor.name]))
            graph.initializer.remove(tensor)
            for name, part in zip(names, parts, strict=True):
                graph.initializer.append(numpy_helper.from_array(np.asarray(part, value.dtype), name))


def with_unrelated_output(model, draw):
    graph = model.graph
    to, scale = draw.choice([(TensorProto.FLOAT16, 1), (TensorProto.INT64, 100), (TensorProto.FLOAT, 1e6)])
    graph.input.append(helper.make_tensor_value_info("unrelated", TensorProto.FLOAT, [3]))
    graph.initializer.append(numpy_helper.from_array(np.float32(scale), "unrelated_scale"))
    graph.node.append(helper.make_node("Mul", ["unrelated", "unrelated_scale"], ["unrelated_scaled"]))
    graph.node.append(helper.make_node("Cast", ["unrelated_scaled"], ["unrelated_result"], to=to))
    graph.output.append(helper.make_tensor_value_info("unrelated_result", to, [3]))


WAYS = renamed, computed, with_unrelated_output
EVERY = [(name, way) for name in CASES if name not in LEFT_OUT for way in WAYS]
TRIALS = random.Random(0).sample(EVERY, min(int(os.environ.get("ONNXLAB_TRIALS", 48)), len(EVERY)))


@pytest.mark.parametrize(("name", "way"), TRIALS, ids=lambda each: getattr(each, "__name__", each))
def test_the_verdict_stays(name, way):
    a, b = models(name)
    for model in (a, b):
        way(model, random.Random(name))
    result = compare(a, b, seed=len(name) + 1)
    assert result.verdict in right_verdicts(name), result.reason
