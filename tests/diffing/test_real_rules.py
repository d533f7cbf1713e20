"""What ONNX Runtime and onnxslim do to real models, learnt as rules and replayed."""

from collections import Counter

import onnx
import pytest
from support import real_pairs, unavailable

from onnxlab import Graph, compare, diff, examples, rewrite


@pytest.fixture
def resnet():
    pytest.importorskip("transformers")
    try:
        real_pairs.resnet("export")
    except OSError as error:
        unavailable(f"cannot download a test model: {error}")
    return real_pairs.resnet


@pytest.fixture
def source(request):
    """The path of a model, by its fixture's name."""
    return lambda name: request.getfixturevalue(name)("export" if name == "resnet" else "float").resolve()


def operators(model):
    return Counter(op for op in Graph(model).to_frame().op if op != "Constant")


def learnt(path, folder):
    basic, extended = (real_pairs.optimized(path, level, folder) for level in ("basic", "extended"))
    return basic, extended, diff(basic, examples.scrambled(onnx.load(extended)))


@pytest.mark.parametrize("name", ["minilm", "distilbert", "resnet"])
def test_a_few_rules_do_what_onnx_runtime_does(name, source, tmp_path):
    basic, extended, result = learnt(source(name), tmp_path)
    assert 0 < len(result.rules) <= 15 and (result.rules.status == "holds").all(), result.to_rules()
    replayed = rewrite(basic, result.to_rules())
    assert operators(replayed.graph) == operators(extended) and not replayed.warnings
    assert compare(basic, replayed.graph, samples=1, search=False)


def test_rules_carry_over_to_another_model(source, tmp_path):
    """Both come from PyTorch's TorchScript exporter, in other opsets and with other widths."""
    text = learnt(source("minilm"), tmp_path)[2].to_rules()
    other = real_pairs.optimized(source("distilbert"), "basic", tmp_path)
    replayed = rewrite(other, text)
    assert operators(replayed.graph)["com.microsoft.BiasGelu"] == replayed.count == 6
    assert compare(other, replayed.graph, samples=1, search=False)


def test_rules_cover_what_onnxslim_does(minilm):
    pytest.importorskip("onnxslim")
    result = diff(minilm("float"), minilm("slim"))
    assert result.rules.query("status == 'holds'")["count"].sum() >= 0.9 * len(result.regions)
    assert compare(
        minilm("float"), rewrite(minilm("float"), result.to_rules()).graph, samples=1, search=False
    )
