"""Which blocks a diff says have changed."""

from copy import deepcopy

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import parse

from onnxlab import diff, examples, profile
from onnxlab.graph import as_model, blocks

MODEL = examples.transformer(layers=6)


def blocks_of(model):
    return {node.id: block for node, block in blocks.assign(as_model(model)).items()}


def without_node_names(model):
    """As older exporters wrote it: only the parameters have names."""
    model = deepcopy(model)
    kept = {value.name for value in (*model.graph.initializer, *model.graph.input, *model.graph.output)}
    numbers = {}
    for node in model.graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [n if n in kept else str(numbers.setdefault(n, len(numbers))) for n in names]
    return model


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"input_ids": np.arange(8)[None], "attention_mask": np.ones((1, 8), np.int64)}]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantize_layers_1_and_4(how, path):
    chosen = [node.name for node in MODEL.graph.node if "/layer.1/" in node.name or "/layer.4/" in node.name]
    onnx.save(MODEL, path)
    if how == "dynamic":
        quantization.quantize_dynamic(path, path, nodes_to_quantize=chosen)
    else:
        form = quantization.QuantFormat[how]
        quantization.quantize_static(path, path, Samples(), quant_format=form, nodes_to_quantize=chosen)
    return onnx.load(path)


@pytest.mark.parametrize("how", ["dynamic", "QDQ", "QOperator"])
def test_quantizing_two_layers_names_just_those(how, tmp_path):
    quantized = quantize_layers_1_and_4(how, tmp_path / "b.onnx")
    for a in (MODEL, without_node_names(MODEL)):
        assert diff(a, examples.scrambled(quantized)).outline.changed_blocks == "layers 1 and 4"
    table = diff(MODEL, quantized).blocks.set_index("block")
    assert list(table.query("depth == 2 and changed > 0").index) == ["encoder/layer.1", "encoder/layer.4"]
    assert table.bytes_b["encoder/layer.1"] < table.bytes_b["encoder/layer.2"] / 2


def test_the_names_of_b_serve_when_a_has_none():
    faulty = examples.faulty(MODEL)
    named = diff(MODEL, faulty).outline.changed_blocks
    assert named.startswith("layer ")
    assert diff(examples.scrambled(MODEL), faulty).outline.changed_blocks == named


QUERY = "encoder/layer.1/attention/self/query"


def with_lora(rename=str):
    """A low-rank branch beside layer 1's query, which reads what the last node of layer 0 makes."""
    model = deepcopy(MODEL)
    nodes = list(model.graph.node)
    query = next(node for node in nodes if node.name == f"/{QUERY}/MatMul")
    result, query.output[0] = query.output[0], "base"
    branch = [
        onnx.helper.make_node("MatMul", [query.input[0], "down"], ["low"], f"/{QUERY}/lora_A/MatMul"),
        onnx.helper.make_node("MatMul", ["low", "up"], ["delta"], f"/{QUERY}/lora_B/MatMul"),
        onnx.helper.make_node("Add", ["base", "delta"], [result], f"/{QUERY}/Add_1"),
    ]
    place = nodes.index(query) + 1
    del model.graph.node[:]
    model.graph.node.extend([*nodes[:place], *branch, *nodes[place:]])
    for name, shape in (("down", (32, 2)), ("up", (2, 32))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(shape, 0.1, np.float32), name))
    for node in model.graph.node:
        node.name = rename(node.name)
    return model


@pytest.mark.parametrize(
    "rename",
    [str, lambda name: f"/base_model/model{name}", lambda name: name.replace("layer.1", "layer.7")],
    ids=["same names", "wrapped", "renumbered"],
)
def test_an_added_branch_lies_where_its_own_names_say(rename):
    b = with_lora(rename)
    result = diff(MODEL, b)
    added = result.nodes.query("status == 'added'")
    assert sorted(added.block) == [QUERY, f"{QUERY}/lora_A", f"{QUERY}/lora_B"]
    assert result.outline.changed_blocks == "layer 1 (attention/self/query)"


def test_an_added_branch_is_timed_in_its_own_block():
    timed = profile(MODEL, with_lora(), runs=1).nodes
    assert timed.block[timed.name_b == f"/{QUERY}/lora_A/MatMul"].tolist() == [f"{QUERY}/lora_A"]


def test_a_parent_counts_all_that_is_inside_it():
    result = diff(MODEL, examples.quantized(MODEL))
    table, nodes = result.blocks.set_index("block"), result.nodes
    assert table.nodes_a[""] == result.summary.total_a["nodes"]
    assert table.changed[""] == (~nodes.status.isin(["same", "renamed"])).sum()
    assert (
        table.nodes_b["encoder/layer.2"] == nodes.op_b[nodes.block.str.startswith("encoder/layer.2")].count()
    )
    assert table.bytes_a["encoder/layer.0/attention/self/key"] == 4 * (32 * 32 + 32)
    assert result.regions.block.str.endswith(("query", "key", "value", "dense")).all()


def test_dynamo_metadata_gives_the_same_paths_as_node_names():
    model = parse("g (float[2] x) => (float[2] y) { a = Relu(x) b = Cast<to = 1>(a) y = Neg(b) }")
    scopes = {0: "['', 'body', 'body.layer.3', 'body.layer.3.act', 'relu']", 2: "['', 'neg']"}
    for index, value in scopes.items():
        model.graph.node[index].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=value)
    assert blocks_of(model) == {"a": "body/layer.3/act", "b": "body/layer.3/act", "y": ""}


def test_a_body_and_a_function_lie_in_the_block_that_runs_them():
    model = parse("""<ir_version: 10, opset_import: ["": 21, "my": 1]>
        g (float[2] x, bool c) => (float[2] y) {
            ["/head/If"] t = If(c) <then_branch = a () => (float[2] p) { p = Neg(x) },
                else_branch = b () => (float[2] q) { q = Abs(x) }>
            ["/tail/F"] y = my.F(t) }
        <domain: "my", opset_import: ["": 21]> F (i) => (o) { o = Relu(i) }""")
    assert blocks_of(model) == {"t": "head", "p": "head", "q": "head", "y": "tail", "o": "tail"}


def test_a_nameless_model_is_cut_between_its_residual_blocks():
    model = examples.scrambled(MODEL)
    nodes = diff(model, model).nodes
    assert list(nodes.block[nodes.op_a == "Softmax"]) == [f"part.{2 * layer}" for layer in range(6)]
    assert list(nodes.block[nodes.op_a == "Erf"]) == [f"part.{2 * layer + 1}" for layer in range(6)]


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ([], ""),
        (["enc/layer.1/a", "enc/layer.1/b"], "layer 1"),
        (["enc/layer.2/a/b"], "layer 2 (a/b)"),
        ([f"enc/layer.{n}" for n in (0, 1, 2, 3, 7)], "layers 0 to 3 and 7"),
        (["emb/norm", "emb/words", "enc/layer.1", "enc/layer.4"], "emb, and layers 1 and 4"),
        (["", "enc", "features.3", "features.5"], "the top level, enc itself, and features.3 and features.5"),
        (["enc/layer.1", "dec/layers.2"], "layer 1 of enc and layer 2 of dec"),
    ],
)
def test_blocks_in_words(chosen, words):
    assert blocks.phrase(chosen, [*chosen, "enc/layer.0"]) == words
