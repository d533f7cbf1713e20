"""Pairing holds up without names: in repeated layers, tangles of equal nodes, and real conversions."""

import random
import re
from copy import deepcopy

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import parse
from support.edits import blocks, edit, reported
from support.real_models import MINILM_FORMS

from onnxlab import diff, examples

MODELS = {"blocks": lambda: blocks(40), "yolo": examples.yolo, "transformer": examples.transformer}


def tangle(seed, size=25):
    """A random graph of few operators, full of repeats, symmetries and dead ends."""
    choose, nodes, names = random.Random(seed), [], ["x"]
    for index in range(size):
        op, arity = choose.choice(
            [("Relu", 1), ("Relu", 1), ("Identity", 1), ("Add", 2), ("Add", 2), ("Sub", 2)]
        )
        nodes.append(
            helper.make_node(op, choose.choices(names[-choose.choice([3, size]) :], k=arity), [f"t{index}"])
        )
        names.append(f"t{index}")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in (names[0], names[-1]))
    return helper.make_model(helper.make_graph(nodes, "tangle", [x], [y]))


def rows(result, first, second):
    mirror = {"added": "removed", "removed": "added"} if first == "b" else {}
    table = (
        result.nodes[["status", f"output_{first}", f"output_{second}", "region"]].astype(object).fillna("")
    )
    return {(mirror.get(status, status), *rest) for status, *rest in table.itertuples(index=False)}


def test_a_scrambled_tangle_is_the_same_graph():
    assert [n for n in range(300) if not diff(tangle(n), examples.scrambled(tangle(n), n)).same_graph] == []


@pytest.mark.parametrize("name", MODELS)
def test_exactly_the_edits_are_reported(name):
    a = MODELS[name]()
    for seed in range(20):
        expected = edit(b := deepcopy(a), 1 + seed % 10, seed)
        result = diff(a, examples.scrambled(b, seed))
        assert reported(result) == expected, seed
        assert len(result.regions) == expected.total()


def test_swapping_the_arguments_mirrors_the_result():
    yolo, transformer = examples.yolo(), examples.transformer()
    pairs = [(tangle(n), tangle(n + 1)) for n in range(30)] + [(yolo, transformer)]
    pairs += [
        (m, f(m))
        for m in (yolo, transformer)
        for f in (examples.quantized, examples.float16, examples.faulty)
    ]
    for a, b in pairs:
        there, back = diff(a, b := examples.scrambled(b)), diff(b, a)
        assert there.score == back.score
        assert rows(there, "a", "b") == rows(back, "b", "a")
        assert there.summary.to_numpy().tolist() == back.summary.iloc[:, [0, 2, 1]].to_numpy().tolist()


def original_names(model, scrambled):
    """For each node of a scrambled copy, the name that it had."""
    nodes = diff(model, scrambled).nodes
    return dict(zip(nodes.name_b, nodes.name_a, strict=True))


@pytest.mark.parametrize("make", [examples.yolo, examples.transformer])
def test_retrained_layers_pair_in_place(make):
    nodes = diff(make(0), b := examples.scrambled(make(1))).nodes
    assert set(nodes.status) == {"renamed", "reweighted"}
    assert (nodes.name_a == nodes.name_b.map(original_names(make(1), b))).all()


def test_a_dropped_layer_is_one_region():
    result = diff(examples.transformer(layers=3), examples.scrambled(examples.transformer(layers=2)))
    assert set(result.nodes.status) == {"renamed", "removed"}
    assert len(result.regions) == 1


LAYER = """q = MatMul(x, wq); k = MatMul(x, wk); s = MatMul(q, k); m = Add(s, mask); e = Softmax(m);
    o = MatMul(e, wo); c = Add(o, bo); a = Add(c, x); p = LayerNormalization(a, g1); f = MatMul(p, w1);
    g = Add(f, b1); u = Mul(g, g); v = Add(u, g); t = Tanh(v); r = Mul(t, g); d = MatMul(r, w2);
    i = Add(d, b2); j = Add(i, p); y = LayerNormalization(j, g2)"""
FUSIONS = {  # by the nodes that they replace
    "qksme": "e = Attention(x, wq, wk, mask)",
    "ap": "p = SkipLayerNormalization(c, x, g1)",
    "uvtr": "r = Gelu(g)",
    "jy": "y = SkipLayerNormalization(i, p, g2)",
}


def shared_layers(fusions):
    """Layers that all share their weights, each with its own choice of fusions."""
    body = "y0 = Neg(x)"
    for number, chosen in enumerate(fusions, 1):
        kept = [line for line in LAYER.split(";") if line.split()[0] not in "".join(chosen)]
        text = re.sub(r"\b[a-z]\b", rf"\g<0>{number}_", " ".join(kept + [FUSIONS[name] for name in chosen]))
        body += " " + text.replace(f"x{number}_", f"y{number - 1}_" if number > 1 else "y0")
    model = parse(f"g (float[8,8] x, float[8,8] mask) => (float[8,8] y{len(fusions)}_) {{ {body} }}")
    for seed, name in enumerate(("wq", "wk", "wo", "w1", "w2", "bo", "b1", "b2", "g1", "g2")):
        values = np.random.default_rng(seed).random((8, 8) if name[0] == "w" else 8, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def test_layers_that_share_weights_pair_in_place():
    plain = shared_layers([()] * 5)
    for seed in range(80):
        choose = random.Random(seed)
        fusions = [choose.sample(list(FUSIONS), choose.randint(0, 4)) for _ in range(5)]
        tensors = diff(plain, shared_layers(fusions if seed % 2 else fusions[:1] * 5))._alignment.tensors
        assert [(a, b) for a, b in tensors if a != b] == [], seed
        assert {f"{name}{number}_" for name in "cgi" for number in range(1, 6)} <= set(dict(tensors)), seed


def test_an_integer_bias_is_not_taken_for_a_residual():
    def residual(conv, other):
        """All else differs, so that only the Conv leads to the Add."""
        body = f"{conv} e = {other}(x) g = {other}(e) r = Add(c, g) t = {other}(r) u = {other}(t)"
        weights = "float[1,1,1] w = {2}, uint8[1,1,1] v = {20}, float b = {1}"
        return parse(f"g (float[1,1,2] x) => (float[1,1,2] y) <{weights}> {{ {body} y = {other}(u) }}")

    integer = """q, s, z = DynamicQuantizeLinear(x) d = Div(b, s) i = Cast<to = 6>(d)
        n = ConvInteger(q, v, z) m = Add(n, i) f = Cast<to = 1>(m) c = Mul(f, s)"""
    nodes = diff(residual("c = Conv(x, w, b)", "Sin"), residual(integer, "Cos")).nodes
    assert nodes.output_b[nodes.output_a == "r"].tolist() == ["r"]


def test_a_long_chain_needs_no_recursion():
    expected = edit(b := deepcopy(a := blocks(400)), 5)
    assert reported(diff(a, examples.scrambled(b))) == expected


@pytest.mark.parametrize("form", MINILM_FORMS)
def test_minilm_survivors_pair_as_their_names_say(minilm, form):
    b = onnx.load(minilm(form))
    nodes = diff(minilm(), hidden := examples.scrambled(b)).nodes
    kept = {(node.name, node.op_type) for node in b.graph.node}
    survivors = nodes[[both in kept for both in zip(nodes.name_a, nodes.op_a, strict=True)]]
    assert len(survivors) > 150
    assert (survivors.name_a == survivors.name_b.map(original_names(b, hidden))).mean() >= 0.99


def test_minilm_conversions_read_as_a_few_lines(minilm):
    def changes(form):
        table = diff(minilm(), examples.scrambled(onnx.load(minilm(form)))).changes
        return {kind: (count, nodes) for kind, count, nodes in table[["kind", "count", "nodes_a"]].to_numpy()}

    assert changes("quantized") == {
        "MatMul → DynamicQuantizeLinear, MatMulInteger, Cast, Mul": (36, 36),
        "Gather → Gather, DequantizeLinear": (3, 3),
    }
    fused = changes("optimized")
    assert fused["ReduceMean, Sub, Pow, Add, Sqrt, Div, Mul → LayerNormalization"] == (13, 117)
    assert fused["Add, Div, Erf, Mul → BiasGelu"] == (6, 36)
    assert len(fused) <= 6


def test_piper_voices_differ_only_in_weights(piper):
    result = diff(piper("ljspeech"), piper("john"))
    assert set(result.nodes.status) == {"same", "reweighted"}
    assert result.summary.loc["initializers"].pipe(lambda row: row.total_a - row.matched) == 350


@pytest.mark.parametrize("make", [examples.yolo, lambda: examples.transformer(layers=1)])
def test_any_one_operator_replaced_pairs_in_place(make):
    a = make()
    tensors = [name for name, _ in diff(a, a)._alignment.tensors]
    for index, node in enumerate(a.graph.node):
        if node.op_type != "Constant":
            (b := deepcopy(a)).graph.node[index].op_type = "Other"
            result = diff(a, examples.scrambled(b, index))
            assert reported(result) == {("changed", node.output[0]): 1}
            assert sorted(name for name, _ in result._alignment.tensors) == sorted(tensors), node.name
