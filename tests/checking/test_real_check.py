"""MiniLM as it is published, and with a fault planted in it."""

import numpy as np
import onnx
from onnx import numpy_helper

from onnxlab import Runtime, check, compare


def first_row(model, name):
    return next(check(model, properties=name).findings.itertuples())


def node_named(model, name):
    return next(node for node in model.graph.node if node.name == name)


def test_minilm_is_sound(minilm):
    rows = check(minilm(), search=False).findings.set_index("property")
    assert rows.status[rows.status != "holds"].to_dict() == {"cache": "skipped", "saturation": "skipped"}
    assert "limit of 512" in rows.detail["sizes"]


def test_dynamic_int8_depends_on_the_batch(minilm):
    row = first_row(minilm("quantized"), "batch")
    assert row.status == "fails"
    assert node_named(onnx.load(minilm("quantized").resolve()), row.node).op_type == "DynamicQuantizeLinear"


def test_planted_faults(minilm):
    model = onnx.load(minilm().resolve())
    softmax = node_named(model, "/encoder/layer.3/attention/self/Softmax")
    softmax.input[0] = next(node for node in model.graph.node if softmax.input[0] in node.output).input[0]
    assert first_row(model, "padding").node == softmax.name

    reshape = node_named(model, "/encoder/layer.2/attention/self/Reshape_1")
    reshape.input[1] = "frozen"
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, -1, 12, 32]), "frozen"))
    assert first_row(model, "sizes").node == reshape.name


def test_the_converter_takes_the_nodes_to_keep(minilm):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = onnx.load(minilm().resolve())
    table = next(each for each in model.graph.initializer if "word_embeddings" in each.name)
    table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table) * 5000, table.name))
    result = check(model, properties="float16")
    assert result.findings.node[0] == "/embeddings/LayerNorm/Pow"
    half = OnnxModel(onnx.ModelProto.FromString(model.SerializeToString()))
    half.convert_float_to_float16(False, keep_io_types=True, node_block_list=result.keep_float32)
    half.topological_sort()
    assert compare(model, half.model, samples=1, max_rel_l2=0.05, runtime_b=Runtime())
