import os

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper
from support import parse
from support.faults import inject

from onnxlab import Graph, OptionError, compare, examples, progress
from onnxlab.metrics.gap import measure, measure_quickly

CHAIN = """g (float[4,8] x) => (float[4,8] y) <float j = {{{}}}, float k = {{{}}}>
    {{ a = Tanh(x) b = Mul(a, j) c = Sin(b) d = Mul(c, k) y = Exp(d) }}"""
QDQ = """g (float[256] x) => (float[256] y) <float s = {{{}}}, int8 z = {{0}}>
    {{ t = Tanh(x) q = QuantizeLinear(t, s, z) d = DequantizeLinear(q, s, z) y = Neg(d) }}"""
TANH = parse("g (float[256] x) => (float[256] y) { t = Tanh(x) y = Neg(t) }")


@pytest.fixture(scope="module")
def two_faults():
    return compare(parse(CHAIN.format(2, 3)), examples.scrambled(parse(CHAIN.format(2.2, 4.5))))


def test_independent_faults_all_appear_worst_first(two_faults):
    assert two_faults.culprits.name_a.tolist() == ["d", "b"]
    assert two_faults.culprits.own_rel_l2.tolist() == pytest.approx([0.5, 0.1], rel=1e-5)
    assert two_faults.layers.status.tolist() == ["same", "culprit", "inherited", "culprit", "inherited"]


def test_impact_is_the_error_with_that_fault_alone():
    a, inputs = parse(CHAIN.format(2, 3)), {"x": np.linspace(-1, 1, 32).reshape(4, 8)}
    impact = compare(a, parse(CHAIN.format(2.2, 4.5)), inputs=inputs).impact().set_index("name_a").rel_l2
    for name, alone in (("b", CHAIN.format(2.2, 3)), ("d", CHAIN.format(2, 4.5))):
        assert impact[name] == pytest.approx(compare(a, parse(alone), inputs=inputs).outputs.rel_l2[0])


def test_tensors_are_fetched_by_either_name(two_faults):
    a, b = two_faults.tensors("b")
    np.testing.assert_allclose(b, a * 1.1, rtol=1e-6)
    np.testing.assert_array_equal(two_faults.tensors(two_faults.culprits.name_b[1])[1], b)
    with pytest.raises(OptionError, match="no paired tensor"):
        two_faults.tensors("nothing")


def test_plots(two_faults):
    assert two_faults.plot().axes[0].get_yscale() in ("log", "symlog")
    assert len(two_faults.plot("d").axes) >= 2


@pytest.mark.parametrize(("first", "culprits"), [("Sin", []), ("Tanh", ["s"])])
def test_layers_follow_the_given_names(first, culprits):
    a = parse("g (float[8] x, float[8] w) => (p, q) { s = Sin(x) t = Cos(w) p = Relu(s) q = Neg(t) }")
    b = parse(f"g (float[8] v, float[8] u) => (n, m) {{ i = {first}(u) j = Cos(v) m = Relu(i) n = Neg(j) }}")
    result = compare(a, b, names={"x": "u", "w": "v", "p": "m", "q": "n"})
    assert len(result.layers) == 4 and result.culprits.name_a.tolist() == culprits


def test_the_budget_does_not_change_the_table():
    a = examples.transformer()
    b = examples.faulty(a)
    assert compare(a, b, memory_budget=40_000).layers.equals(compare(a, b).layers)


def test_a_factor_that_moved_is_no_culprit():
    moved = """g (float[8] x) => (float[8] y) <float j = {{{}}}, float k = {{{}}}>
        {{ m = Mul(x, j) r = Relu(m) y = Mul(r, k) }}"""
    result = compare(parse(moved.format(2, 3)), parse(moved.format(3, 2)))
    assert result and result.culprits.empty


@pytest.mark.parametrize(
    ("node", "status"),
    [("Log(m)", "nonfinite"), ("Flatten<axis=0>(m)", "shape"), ("Reshape(m, five)", "failed")],
)
def test_what_breaks_outranks_what_drifts(node, status):
    text = """g (float[N,4] x) => (float[?,?] y) <float k = {{{}}}, int64[2] five = {{5, 5}}>
        {{ m = Mul(x, k) t = {} y = Exp(t) }}"""
    result = compare(parse(text.format(1, "Neg(m)")), parse(text.format(100, node)), dims={"N": 2})
    assert result.culprits[["name_a", "status"]].values.tolist() == [["t", status], ["m", "culprit"]]


def test_a_node_that_crashes_the_runtime_is_found():
    text = "g (int64[1] x, int64[1] d) => (int64[1] y) {{ e = Neg(d) t = {}(x, e) y = Abs(t) }}"
    result = compare(parse(text.format("Max")), parse(text.format("Div")), inputs={"x": [-(2**63)], "d": [1]})
    if "B fails" not in result.reason:
        pytest.skip("this processor does not trap the division")
    assert result.culprits[["name_a", "status"]].values.tolist() == [["t", "failed"]]
    assert any("could not be captured" in note for note in result.notes)


@pytest.mark.parametrize(("scale", "least", "most"), [(0.01, 0.4, 0.501), (0.004, 100, 125)])
def test_quantization_error_is_given_in_steps(scale, least, most):
    (culprit,) = compare(TANH, parse(QDQ.format(scale))).culprits.itertuples()
    assert culprit.name_a == "t" and least < culprit.own_steps < most


def test_notes_count_the_unpaired_tensors():
    result = compare(TANH, parse(QDQ.format(0.01)))
    assert len(result.layers) == 3 and any("0 in A and 1 in B" in note for note in result.notes)


def test_overflow_inside_an_unpaired_stretch_is_found():
    a = parse("g (float[1,4] x) => (float[1,4] y) { y = LpNormalization(x) }")
    b = parse("""g (float[1,4] x) => (float[1,4] y)
        { h = Cast<to=10>(x) p = Mul(h, h) m = ReduceSum(p) s = Sqrt(m) d = Div(h, s) y = Cast<to=1>(d) }""")
    culprits = compare(a, b, inputs={"x": [[300] * 4]}).culprits
    assert culprits.status.tolist() == ["nonfinite"] and "overflows" in culprits.detail[0]


@pytest.mark.parametrize("model", [examples.yolo, examples.transformer])
def test_float16_rounding_is_no_culprit_in_either_direction(model):
    full, half = model(), examples.float16(model())
    assert compare(full, half).culprits.empty and compare(half, full, fill="ones").culprits.empty


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (parse(CHAIN.format(2, 3)), examples.scrambled(parse(CHAIN.format(2, 4)))),
        (TANH, parse(QDQ.format(0.01))),
        (examples.transformer(), examples.scrambled(examples.quantized(examples.transformer()))),
        (examples.yolo(), examples.float16(examples.faulty(examples.yolo()))),
    ],
    ids=["scrambled", "inserted", "quantized", "float16"],
)
def test_a_repro_shows_the_same_error(a, b, tmp_path):
    result = compare(a, b)
    culprit = result.culprits.iloc[0]
    result.save_repro(culprit.name_a, tmp_path)
    for side in "ab":
        onnx.checker.check_model(tmp_path / f"{side}.onnx", full_check=True)
        assert len(onnx.load(tmp_path / f"{side}.onnx").graph.node) < 10
    assert (tmp_path / "test_data_set_0" / "output_0.pb").exists()
    again = compare(tmp_path / "a.onnx", tmp_path / "b.onnx", inputs=tmp_path)
    precision = 1e-3 if "float16" in result.reason else 1e-4
    assert again.outputs.rel_l2[0] == pytest.approx(culprit.own_rel_l2, rel=precision)


def test_a_repro_overwrites_no_model_of_the_users(two_faults, tmp_path):
    (tmp_path / "a.onnx").write_text("mine")
    with pytest.raises(OptionError, match="Choose another folder"):
        two_faults.save_repro("d", tmp_path)
    assert (tmp_path / "a.onnx").read_text() == "mine"


def assert_blamed(model, seed):
    faulty, name = inject(model, seed)
    culprits = compare(model, examples.scrambled(faulty, seed), samples=1, seed=seed).culprits
    assert culprits.name_a.tolist()[:1] == [name]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("model", [examples.yolo, examples.transformer])
def test_an_injected_fault_comes_first(model, seed):
    assert_blamed(model(), seed)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONNXLAB_TRIALS", 8))))
def test_an_injected_fault_comes_first_in_minilm(minilm, seed):
    assert_blamed(onnx.load(minilm()), seed)


def test_minilm_has_a_culprit_for_each_quantized_layer(minilm):
    assert compare(minilm(), minilm("quantized")).culprits.op.value_counts().to_dict() == {
        "MatMul": 36,
        "Gather": 3,
    }
    assert compare(minilm(), minilm("optimized")).culprits.empty


def test_a_wrong_quantization_scale_comes_first(minilm):
    quantized = onnx.load(minilm("quantized"))
    layer = "/encoder/layer.2/intermediate/dense/MatMul_output_0"
    weight = Graph(minilm()).producer(layer).input[1]
    (scale,) = (tensor for tensor in quantized.graph.initializer if tensor.name == f"{weight}_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(1.6), scale.name))
    assert compare(minilm(), examples.scrambled(quantized)).culprits.name_a[0] == layer


def test_a_fault_behind_a_moved_factor_is_measured_across_it():
    moved = """g (float[8] x) => (float[8] y) <float j = {{{}}}, float k = {{{}}}>
        {{ m = Mul(x, j) r = Relu(m) y = Mul(r, k) }}"""
    result = compare(parse(moved.format(2, 30)), parse(moved.format(30, 2.02)))
    assert result.layers.status.tolist() == ["cancelled", "cancelled", "culprit"]
    assert result.culprits.own_rel_l2[0] == pytest.approx(0.01, rel=1e-3)


def test_a_float16_model_has_no_culprit_against_itself():
    model = parse("""g (float16[64] x) => (float16[64] y) <float k = {300}>
        { h = Cast<to=10>(k) s = Add(x, h) y = Sub(s, h) }""")
    assert compare(model, model).culprits.empty


def test_impact_ranks_every_culprit_on_one_output():
    text = """g (float[64] x) => (p, q) <float j = {{{}}}, float k = {{{}}}, float small = {{1e-3}}>
        {{ m = Mul(x, j) s = Mul(m, small) n = Mul(x, k) p = Add(s, n) q = Sin(m) }}"""
    result = compare(parse(text.format(1, 1)), parse(text.format(2, 1.1)))
    assert result.culprits.name_a.tolist() == ["m", "n"]
    assert result.impact(top=1)[["name_a", "output"]].values.tolist() == [["n", "p"]]
    on_q = result.impact(top=None, output="q")
    assert on_q.name_a.tolist() == ["m", "n"] and on_q.detail[1] == "this output does not depend on it"
    with pytest.raises(OptionError, match="was not compared"):
        result.impact(output="m")


def test_impact_explains_what_it_cannot_measure():
    text = "g (float[N,M] x) => (y) {{ t = {} y = Add(t, x) }}"
    impact = compare(parse(text.format("Neg(x)")), parse(text.format("Transpose(x)"))).impact()
    assert "the rest of A fails on its result" in impact.detail[0]


@pytest.mark.parametrize("step", ["Sizing tensors", "Comparing layers"])
def test_a_worker_that_is_killed_during_blame_marks_no_layer(step):
    result, killed = compare(parse(CHAIN.format(2, 3)), parse(CHAIN.format(2, 4))), []

    def kill_once(label, *_):
        if label == step and not killed:
            killed.extend(
                child for child in psutil.Process().children() if "serve()" in " ".join(child.cmdline())
            )
            for worker in killed:
                worker.kill()

    with progress.watching(kill_once):
        assert result.culprits[["name_a", "status"]].values.tolist() == [["d", "culprit"]]
    assert killed


@pytest.mark.parametrize("size", [1, 7, 300, 70_000])
@pytest.mark.parametrize(("scale", "noise"), [(1, 0), (1, 1e-7), (1, 1e-3), (1, 3), (1e-30, 1), (1e30, 1e-3)])
def test_the_quick_figures_are_the_careful_ones(size, scale, noise):
    a, error = np.random.default_rng(size).standard_normal((2, size)) * scale
    a, b = a.astype(np.float32), (a + noise * error).astype(np.float32)
    quick, careful = measure_quickly(a, b), measure(a, b)
    assert (quick.equal, quick.rounding) == (careful.equal, careful.rounding)
    for figure in ("max_abs", "rel_l2", "cosine"):
        assert getattr(quick, figure) == pytest.approx(getattr(careful, figure), rel=1e-5, abs=0)


def test_subnormal_numbers_neither_make_a_culprit_nor_clear_one():
    def stack(tenth):
        steps = (
            f"t{k} = {'Tanh' if k % 10 else tenth}(c{k}) n{k} = Neg(t{k}) c{k + 1} = Add(c{k}, n{k})"
            for k in range(30)
        )
        return parse(f"g (float[8] c0) => (float[8] c30, float[8] c2) {{ {' '.join(steps)} }}")

    result = compare(stack("Tanh"), stack("Sin"))
    assert result.culprits.name_a.tolist() == ["t0"]
    assert "cancelled" not in set(result.layers.status)
