"""Errors that only the optimizers make."""

import numpy as np
import pytest
from support import parse

from onnxlab import Runtime, compare, examples, repair
from onnxlab.blame.optimizers import departure

NONE, ALL = Runtime("none"), Runtime("all")
DEPLOYED = {"runtime_a": ALL, "runtime_b": ALL}

# An optimizer merges the two quantizations, and so drops the coarse rounding.
TWICE_TEXT = """g (float[64] x) => (float[64] y) <float s = {0.5}, float t = {0.01}, uint8 z = {0}> {
    h = Abs(x) [coarse] q = QuantizeLinear(h, s, z) d = DequantizeLinear(q, s, z)
    [fine] r = QuantizeLinear(d, t, z) e = DequantizeLinear(r, t, z) y = Gelu(e) }"""
TWICE = parse(TWICE_TEXT)
SPELLED_OUT = parse("""g (float[64] x) => (float[64] y) <float s = {0.5}, float t = {0.01}, uint8 z = {0}> {
    h = Abs(x) u = Div(h, s) v = Round(u) d = Mul(v, s)
    r = QuantizeLinear(d, t, z) e = DequantizeLinear(r, t, z) y = Gelu(e) }""")


@pytest.mark.parametrize(
    ("a", "b", "runtime_a", "side"),
    [(SPELLED_OUT, TWICE, ALL, "B"), (TWICE, SPELLED_OUT, ALL, "A"), (TWICE, TWICE, NONE, "B")],
)
def test_the_optimizer_and_the_nodes_that_it_fused_are_named(a, b, runtime_a, side, tmp_path):
    result = compare(a, b, runtime_a=runtime_a, runtime_b=ALL, samples=1)
    (culprit,) = result.culprits.itertuples()
    assert (culprit.optimizer, culprit.status) == ("DoubleQDQPairsRemover", "culprit")
    assert (
        culprit.detail.startswith(f"in {side},")
        and "'coarse'" in culprit.detail
        and "'fine'" in culprit.detail
    )
    assert result.layers.optimizer.tolist().count("") == len(result.layers) - 1
    assert result.layers.columns.get_loc("optimizer") == result.layers.columns.get_loc("span") + 1
    assert result.impact().rel_l2[0] == pytest.approx(result.outputs.rel_l2[0], rel=0.1)
    in_a, in_b = (each.astype(np.float64) for each in result.tensors(culprit.name_a))
    assert np.linalg.norm(in_a - in_b) / np.linalg.norm(in_a) == pytest.approx(culprit.own_rel_l2, rel=0.1)
    folder = result.save_repro(culprit.name_a, tmp_path)
    again = compare(folder / "a.onnx", folder / "b.onnx", inputs=folder, runtime_a=NONE, runtime_b=NONE)
    assert again.outputs.rel_l2[0] == pytest.approx(culprit.own_rel_l2)


def test_a_smaller_fault_of_the_model_comes_after_the_optimizer():
    spoilt = parse(TWICE_TEXT.replace("Gelu", 'Gelu<approximate = "tanh">'))
    culprits = compare(SPELLED_OUT, spoilt, **DEPLOYED).culprits
    assert culprits.optimizer.tolist() == ["DoubleQDQPairsRemover", ""] and culprits.op[1] == "Gelu"


def test_each_of_two_optimizers_gets_its_own_nodes():
    model = parse("""g (float[1,1,4] x) => (float[1,1,4] y, float[1,1,4] z)
        <float s = {0.5}, float t = {0.01}, uint8 o = {0}, float[1,1,1] w = {1},
         float[1] big = {1e8}, float[1,1] back = {-1e8}>
        { q = QuantizeLinear(x, s, o) d = DequantizeLinear(q, s, o)
          r = QuantizeLinear(d, t, o) e = DequantizeLinear(r, t, o) y = Neg(e)
          c = Conv(x, w, big) a = Add(c, back) z = Neg(a) }""")
    result = compare(model, model, inputs={"x": [[[0.2, 0.7, 1.2, 1.9]]]}, runtime_a=NONE, runtime_b=ALL)
    found = dict(zip(result.culprits.optimizer, result.culprits.node_b, strict=True))
    assert found == {"ConvAddFusion": "c", "DoubleQDQPairsRemover": "q"}


def test_repair_mends_what_an_optimizer_spoils():
    mended = repair(SPELLED_OUT, TWICE, **DEPLOYED)
    assert mended and "Gelu" not in set(mended.restored.op)


@pytest.mark.parametrize("vary", [examples.faulty, examples.quantized])
def test_innocent_optimizers_are_not_named_and_cost_no_run(vary, monkeypatch):
    monkeypatch.delattr(departure, "ModelRunner")
    model = examples.transformer()
    culprits = compare(model, vary(model), **DEPLOYED).culprits
    assert set(culprits.optimizer) == {""}


def test_a_culprit_without_a_name_goes_by_its_output():
    text = "g (float[8] x) => (y) {{ t = {}(x) y = Neg(t) }}"
    culprits = compare(parse(text.format("Tanh")), parse(text.format("Sin"))).culprits
    assert culprits[["node_a", "node_b"]].values.tolist() == [["t", "t"]]
