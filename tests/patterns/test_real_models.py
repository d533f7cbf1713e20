import pytest
from support import parse

import onnxlab
from onnxlab import Graph, Pattern, examples, rewrite
from onnxlab.patterns.starters import STARTERS

FUSIONS = f"""
{STARTERS["Layer norm"]}
=>
y = LayerNormalization<axis=-1, epsilon=$epsilon>(x, scale, bias)
---
{STARTERS["GELU"]}
=>
y = Gelu(x)
"""
SMALL = parse("""g (float[1,1,4] x) => (float[1,1,4] y)
    <float[1,1,1] w = {1}, float[1] k = {1}, float s = {1}> {
    c = Conv(x, w) n = BatchNormalization(c, k, k, k, k)
    q = QuantizeLinear(n, s) y = DequantizeLinear(q, s) }""")


def test_each_starter_matches():
    models = [Graph(model) for model in (examples.yolo(), examples.transformer(), SMALL)]
    assert {name: sum(len(Pattern(text).find(m)) for m in models) for name, text in STARTERS.items()} == {
        "SiLU": 11,
        "GELU": 2,
        "Layer norm": 5,
        "Conv with BatchNormalization": 1,
        "Q/DQ pair": 1,
        "Attention": 2,
    }


@pytest.mark.parametrize(("name", "count"), [("GELU", 6), ("Layer norm", 13), ("Attention", 6)])
def test_starters_on_minilm(minilm, name, count):
    assert len(Pattern(STARTERS[name]).find(minilm("float"))) == count


def test_fusing_minilm(minilm):
    graph = Graph(minilm("float"))
    assert "needs opset 17" in rewrite(graph, FUSIONS).skipped.reason[0]
    graph.upgrade_opset(20)
    result = rewrite(graph, FUSIONS)
    counts = result.graph.to_frame().op.value_counts()
    assert (result.count, counts["LayerNormalization"], counts["Gelu"], "Erf" in counts) == (19, 13, 6, False)
    assert onnxlab.compare(minilm("float"), result.graph).verdict == "match"
