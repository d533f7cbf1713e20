"""`same_graph` overlooks exactly what does not matter, and `identical` only how weights are stored."""

import random
import struct
from itertools import combinations

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import parse

from onnxlab import diff, examples


def graph(body, weights="", inputs="float[2] x", outputs="float[2] y"):
    return f"g ({inputs}) => ({outputs}) {f'<{weights}>' if weights else ''} {{ {body} }}"


def with_opsets(opsets, text, ir=10):
    return f"<ir_version: {ir}, opset_import: [{opsets}]> {text}"


def calling(function, call="y = local.F<k = 2.0>(x)", opset=21):
    header = f'<domain: "local", opset_import: ["": {opset}]>'
    return with_opsets('"": 21, "local": 1', f"{graph(call)} {header} {function}")


def branches(then, otherwise):
    bodies = f"then_branch = t () => (float[2] r) {{ {then} }}"
    bodies += f", else_branch = e () => (float[2] r) {{ {otherwise} }}"
    return graph(f"p = Exp(x) q = Sin(x) y = If(c) <{bodies}>", inputs="float[2] x, bool c")


def loop(carried, results="float[2] s, float[2] t"):
    body = f"b (int64 i, bool go, {carried}) => (bool on, {results})"
    body += " { on = Identity(go) s = Sub(u, v) t = Abs(v) }"
    return graph(f'n = Neg(x) y, z = Loop(m, "", x, n) <body = {body}>', "int64 m = {2}")


def conv(attributes):
    return graph(f"y = Conv{attributes}(x, w)", "float[1,1,1] w = {2}", "float[1,1,2] x", "float[1,1,2] y")


W = "float[2] w = {1,2}"
TWO = "float[2] x, float[2] z"
LEAKY = "F <k, j> (a) => (b) { b = LeakyRelu<alpha: float = @k>(a) }"
SAME = {
    "inner names": (graph("p = Exp(x) y = Neg(p)"), graph("q = Exp(x) y = Neg(q)")),
    "node order": (graph("p = Exp(x) y = Neg(p)"), graph("y = Neg(p) p = Exp(x)")),
    "commutative operands": (graph("y = Add(x, w)", W), graph("y = Add(w, x)", W)),
    "spelled-out default": (graph("y = Softmax(x)"), graph("y = Softmax<axis = -1>(x)")),
    "implied default": (conv(""), conv("<strides = [1], pads = [0,0], dilations = [1], kernel_shape = [1]>")),
    "Constant": (graph("y = Add(x, w)", W), graph("k = Constant<value_floats = [1.0, 2.0]>() y = Add(x, k)")),
    "repeated constant": (
        graph("p = Add(x, w) y = Mul(p, w)", W),
        graph("p = Add(x, w) y = Mul(p, v)", f"{W}, float[2] v = {{1,2}}"),
    ),
    "trailing omitted input": (graph("y = Clip(x)"), graph('y = Clip(x, "", "")')),
    "unused opset": (with_opsets('"": 21', graph("y = Abs(x)")), graph("y = Abs(x)")),
    "weights listed before IR 4": (
        with_opsets('"": 9', graph("y = Add(x, w)", W, "float[2] x, float[2] w"), ir=3),
        with_opsets('"": 9', graph("y = Add(x, w)", W)),
    ),
    "names in a function": (calling(LEAKY), calling(LEAKY.replace("(a)", "(c)"))),
    "names in a body": (
        loop("float[2] u, float[2] v"),
        loop("float[2] u, float[2] v").replace(" on", " more"),
    ),
}
DIFFERENT = {
    "axis -1 and -2": (graph("y = Softmax<axis = -1>(x)"), graph("y = Softmax<axis = -2>(x)")),
    "operands of Sub": (graph("y = Sub(x, z)", inputs=TWO), graph("y = Sub(z, x)", inputs=TWO)),
    "opset": (with_opsets('"": 20', graph("y = Abs(x)")), graph("y = Abs(x)")),
    "stride": (conv(""), conv("<strides = [2]>")),
    "sign of a zero weight": (
        graph("y = Div(x, w)", "float w = {0.0}"),
        graph("y = Div(x, w)", "float w = {-0.0}"),
    ),
    "sign of a zero attribute": (graph("y = Elu<alpha = 0.0>(x)"), graph("y = Elu<alpha = -0.0>(x)")),
    "weight's shape": (graph("y = Add(x, w)", "float w = {1}"), graph("y = Add(x, w)", "float[1] w = {1}")),
    "weight's type": (graph("y = Pow(x, w)", "int32 w = {0}"), graph("y = Pow(x, w)", "float w = {0}")),
    "unused weight": (graph("y = Abs(x)"), graph("y = Abs(x)", W)),
    "dead node": (graph("y = Abs(x)"), graph("y = Abs(x) d = Neg(x)")),
    "tensor attribute": tuple(
        graph(f"s = Shape(x) y = ConstantOfShape<value = float[1] {{{value}}}>(s)") for value in (1, 2)
    ),
    "overridable weight": (graph("y = Add(x, w)", W), graph("y = Add(x, w)", W, "float[2] x, float[2] w")),
    "which equal default is read": tuple(
        graph(body, f"{W}, float[2] v = {{1,2}}", "float[2] x, float[2] w, float[2] v")
        for body in ("p = Add(x, w) y = Mul(p, v)", "p = Add(x, v) y = Mul(p, w)")
    ),
    "a weight or its rounded form": tuple(
        graph(f"i = Cast<to = 6>(w) c = Cast<to = 1>(i) {body} y = Sub(p, q)", W)
        for body in ("p = Add(x, c) q = Mul(x, w)", "p = Add(x, w) q = Mul(x, c)")
    ),
    "position of an optional input": (graph("y = Clip(x, w)", W), graph('y = Clip(x, "", w)', W)),
    "number of outputs": (graph("y, z = Split(x)"), graph("y, z, u = Split(x)")),
    "position of an output": (graph("y, z = Split(x)"), graph("z, y = Split(x)")),
    "shared random node": (
        graph("r = RandomNormalLike(x) y = Sub(r, r)"),
        graph("r = RandomNormalLike(x) s = RandomNormalLike(x) y = Sub(r, s)"),
    ),
    "which random draw is read": tuple(
        graph(f"r = RandomNormalLike(x) s = RandomNormalLike(x) {body} y = Add(p, q)")
        for body in ("p = Mul(r, r) q = Mul(s, s)", "p = Mul(r, s) q = Mul(r, s)")
    ),
    "input order": (
        graph("y = Add(x, z)", inputs=TWO),
        graph("y = Add(x, z)", inputs="float[2] z, float[2] x"),
    ),
    "input name": (graph("y = Abs(x)"), graph("y = Abs(z)", inputs="float[2] z")),
    "input type": (graph("y = Abs(x)"), graph("y = Abs(x)", inputs="double[2] x")),
    "input shape": (graph("y = Abs(x)"), graph("y = Abs(x)", inputs="float[N] x")),
    "shape in a sequence": tuple(graph("y = Identity(x)", inputs=f"seq(float[{n}]) x") for n in (2, 3)),
    "output order": tuple(
        graph("y = Abs(x) z = Neg(x)", outputs=order)
        for order in ("float[2] y, float[2] z", "float[2] z, float[2] y")
    ),
    "outputs swapped": tuple(
        graph(body, outputs="float[2] y, float[2] z")
        for body in ("y = Abs(x) z = Neg(x)", "z = Abs(x) y = Neg(x)")
    ),
    "constant output": (graph("", "float[2] y = {1,2}"), graph("", "float[2] y = {1,3}")),
    "captures": (branches("r = Abs(p)", "r = Abs(q)"), branches("r = Abs(q)", "r = Abs(p)")),
    "branches swapped": (branches("r = Abs(p)", "r = Neg(q)"), branches("r = Neg(q)", "r = Abs(p)")),
    "order of a body's inputs": (loop("float[2] u, float[2] v"), loop("float[2] v, float[2] u")),
    "order of a body's outputs": (
        loop("float[2] u, float[2] v"),
        loop("float[2] u, float[2] v", "float[2] t, float[2] s"),
    ),
    "function body": (calling(LEAKY), calling(LEAKY.replace("LeakyRelu", "Elu"))),
    "attribute reference": (calling(LEAKY), calling(LEAKY.replace("@k", "@j"))),
    "function's default": tuple(calling(LEAKY.replace("<k,", f"<k: float = {k},")) for k in (1.0, 2.0)),
    "function's opset": (calling(LEAKY), calling(LEAKY, opset=15)),
    "function's input order": tuple(
        calling(f"F ({order}) => (c) {{ c = Sub(a, b) }}", "n = Neg(x) y = local.F(x, n)")
        for order in ("a, b", "b, a")
    ),
    "dangling input": (graph("y = Add(x, lost)"), graph("y = Add(x, gone)")),
}


@pytest.mark.parametrize("case", SAME)
def test_does_not_matter(case):
    a, b = map(parse, SAME[case])
    for result in (diff(a, b), diff(b, a)):
        assert (result.same_graph, result.identical, result.score) == (True, False, 1)
        assert result.regions.empty
        assert str(result).startswith("Same graph")


@pytest.mark.parametrize("case", DIFFERENT)
def test_matters(case):
    a, b = map(parse, DIFFERENT[case])
    there, back = diff(a, b), diff(b, a)
    assert not (there.same_graph or back.same_graph or there.identical)
    assert there.score == back.score < 1
    assert str(there).startswith("Difference detected")
    assert there.to_networkx("overview") and len(there.weights) == len(back.weights)
    assert len(there.nodes) == len(back.nodes)
    assert diff(a, a).identical and diff(b, b).identical
    assert diff(b, examples.scrambled(b)).same_graph


def adding(*weights):
    model = parse(graph(f"y = Sum(x, {', '.join(weight.name for weight in weights)})"))
    model.graph.initializer.extend(weights)
    return model


def test_nan_equals_only_itself():
    a, b = (
        adding(TensorProto(name="w", data_type=1, raw_data=struct.pack("I", 0x7FC00000 + n))) for n in (0, 1)
    )
    assert diff(a, a).identical
    assert not diff(a, b).same_graph
    assert diff(a, b).weights.detail[0] == "only signs of zeros or NaN payloads differ"


@pytest.mark.parametrize("size", [3, 100, 5000])
def test_storage_is_all_that_identical_overlooks(size, tmp_path):
    values = np.arange(size, dtype=np.float32)
    raw = adding(numpy_helper.from_array(values, "w"))
    assert diff(raw, adding(helper.make_tensor("w", TensorProto.FLOAT, [size], values))).identical
    onnx.save(
        adding(*raw.graph.initializer), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0
    )
    assert str(diff(raw, tmp_path / "m.onnx")).startswith("Exact match")
    values[-1] += 1
    assert not diff(raw, adding(numpy_helper.from_array(values, "w"))).same_graph


def test_equal_looking_weights_that_trade_names_are_not_identical():
    zeros, almost = np.zeros(5000, np.float32), np.eye(1, 5000, 4999, np.float32)[0]
    a, b = (adding(*map(numpy_helper.from_array, both, "vw")) for both in ((zeros, almost), (almost, zeros)))
    assert (diff(a, b).same_graph, diff(a, b).identical) == (True, False)


def test_a_sparse_weight_equals_its_dense_form():
    dense, sparse = parse(graph("y = Add(x, w)", "float[2] w = {0,5}")), parse(graph("y = Add(x, w)"))
    values, indices = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([1]))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    assert diff(dense, sparse).same_graph and diff(sparse, sparse).identical


def test_training_steps_count():
    def trained(body, step):
        model = parse(graph(body, f"{W}, float[2] v = {{1,2}}"))
        info = model.training_info.add()
        info.algorithm.node.append(helper.make_node(step, ["w"], ["new"]))
        info.update_binding.add(key="w", value="new")
        return model

    a = trained("p = Add(x, w) y = Mul(p, v)", "Neg")
    assert diff(a, examples.scrambled(a)).same_graph
    assert not diff(a, trained("p = Add(x, w) y = Mul(p, v)", "Abs")).same_graph
    assert not diff(a, trained("p = Add(x, v) y = Mul(p, w)", "Neg")).same_graph


def step(choose, names, name):
    """One node in ONNX text, with a place for each operand. Rounding makes a Cast matter."""
    branch = "{0} () => (float[2] {1}{0}) {{{{ {1}{0} = {2}({{}}) }}}}".format
    forms = ["Add({}, {})", "Sub({}, {})", "Mul({}, {})", "Identity({})", "Neg({})"]
    lines = [f"{name} = {form}" for form in forms]
    lines += [f"{name}i = Cast<to = 6>({{}}) {name} = Cast<to = 1>({name}i)"] * 2
    branches = f"then_branch = {branch('t', name, 'Abs')}, else_branch = {branch('e', name, 'Abs')}"
    line = choose.choice([*lines, f"{name} = If(c) <{branches}>"])
    return line, choose.choices(names, k=line.count("{}"))


def crossed(seed):
    """A random graph, and the same with two operands exchanged."""
    choose, names, lines, operands, known = random.Random(seed), ["x", "w", "v"], [], [], []
    for index in range(5):
        line, read = step(choose, names, f"t{index}")
        lines.append(line)
        operands += read
        known += [set(names)] * len(read)
        names.append(f"t{index}")
    places = combinations(range(len(operands)), 2)
    i, j = choose.choice([(i, j) for i, j in places if operands[j] in known[i]])
    body = " ".join(lines) + " y = Concat<axis = 0>(t2, t3, t4)"
    weights = "float[2] w = {1.5,2.25}, float[2] v = {1.5,2.25}"
    for _ in "ab":
        yield parse(graph(body.format(*operands), weights, "float[2] x, bool c", "float[6] y"))
        operands[i], operands[j] = operands[j], operands[i]


def test_the_same_graph_computes_the_same():
    feed = {"x": np.float32([0.75, -3.5]), "c": np.array(True)}
    same = [(seed, a, b) for seed in range(1000) for a, b in [crossed(seed)] if diff(a, b).same_graph]
    assert 100 < len(same) < 900
    for seed, *models in same:
        x, y = (ReferenceEvaluator(model).run(None, feed)[0].tolist() for model in models)
        assert x == y, seed


@pytest.mark.parametrize(("op", "same"), [("Split", False), ("Dropout", True)])
def test_an_omitted_last_output_counts_where_it_changes_the_others(op, same):
    a, b = (
        parse(f'<ir_version: 8, opset_import: ["": 13]> g (float[4] x) => (float[?] y) {{ y = {op}(x) }}')
        for _ in "ab"
    )
    b.graph.node[0].output.append("")
    assert diff(a, b).same_graph is same
