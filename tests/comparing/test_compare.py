import gc
import weakref

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse

from onnxlab import ModelError, OptionError, RunError, compare, examples


def scaled(factor, dtype="float", size=64):
    return parse(
        f"g ({dtype}[{size}] x) => ({dtype}[{size}] y) <{dtype} k = {{{factor}}}> {{ y = Mul(x, k) }}"
    )


RELU = parse("g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
TWO = "g (float[8] x) => (float[8] p, float[8] q) {{ p = Relu(x) q = {}(x) }}"


@pytest.mark.parametrize(
    ("dtype", "factor", "verdict"),
    [
        ("float", 1.00001, "match"),
        ("float", 1.001, "mismatch"),
        ("double", 1 + 1e-11, "match"),
        ("double", 1 + 1e-7, "mismatch"),
    ],
)
def test_default_tolerance_follows_the_type(dtype, factor, verdict):
    assert compare(scaled(1, dtype), scaled(factor, dtype)).verdict == verdict


def test_float16_loosens_the_tolerance_and_says_so():
    half = """g (float[64] x) => (float[64] y) <float k = {{{}}}>
        {{ h = Cast<to=10>(x) f = Cast<to=1>(h) y = Mul(f, k) }}"""
    result = compare(scaled(1), parse(half.format(1.01)))
    assert result and "rtol is 0.02 because of float16" in result.reason
    assert not compare(scaled(1), parse(half.format(1.05)))


def test_a_dead_float16_node_loosens_nothing():
    dead = parse("g (float[64] x) => (float[64] y) <float k = {1.01}> { h = Cast<to=10>(x) y = Mul(x, k) }")
    assert not compare(scaled(1), dead)


def test_one_huge_value_excuses_no_other():
    masked = "g (float[4] x) => (float[4] y) <float[4] k = {{-1e30, 0, 0, {}}}> {{ y = Add(x, k) }}"
    result = compare(parse(masked.format(0)), parse(masked.format(0.5)))
    assert result.verdict == "mismatch" and result.outputs.mismatch_fraction[0] == 0.25
    assert result.culprits.name_a.tolist() == ["y"]


def test_figures_are_right():
    x = np.arange(1, 65, dtype=np.float32)
    row = compare(scaled(1), scaled(1.5), inputs={"x": x}).outputs.iloc[0]
    figures = row[["max_abs", "max_rel", "rel_l2", "cosine", "mismatch_fraction"]].tolist()
    assert figures == pytest.approx([32, 0.5, 0.5, 1, 1])


def test_an_output_shows_its_worst_sample():
    result = compare(scaled(1), scaled(1.00001), samples=5)
    assert result.outputs.max_abs[0] == result.samples.max_abs.max()
    assert f"{result.outputs.max_abs[0]:.3g}" in result.reason


def test_rejudge_equals_a_new_comparison():
    a, b = scaled(1), scaled(1.01)
    first = compare(a, b)
    for tolerances in (
        {"rtol": 0.02},
        {"atol": 0.005, "rtol": 0},
        {"max_rel_l2": 0.02},
        {"max_rel_l2": {"y": 0.001}},
    ):
        again, fresh = first.rejudge(**tolerances), compare(a, b, **tolerances)
        assert again.verdict == fresh.verdict and again.samples.equals(fresh.samples)
    assert first.verdict == "mismatch" and first.rejudge(rtol=0.02)
    assert not first.rejudge(rtol=0.02).rejudge(rtol=None)


def test_cosine_only_adds_a_condition():
    assert not compare(scaled(1), scaled(2), min_cosine=0.9)
    result = compare(scaled(1), scaled(-1), max_rel_l2=5, min_cosine=0.9)
    assert not result and "min_cosine" in result.reason


def test_one_seed_gives_one_result():
    a, b = scaled(1), scaled(2)
    assert compare(a, b, seed=5).samples.equals(compare(a, b, seed=5).samples)
    assert not compare(a, b, seed=5).samples.equals(compare(a, b, seed=6).samples)


def test_ports_pair_by_names_then_name_then_position():
    a = parse("g (float[4] x, float[4] w) => (float[4] y) { y = Sub(x, w) }")
    b = parse("g (float[4] q, float[4] p) => (float[4] z) { z = Sub(p, q) }")
    by_position = compare(a, b)
    assert not by_position and "position" in by_position.reason
    named = compare(a, b, names={"x": "p", "w": "q", "y": "z"})
    assert named and "position" not in named.reason


def test_an_extra_output_is_a_mismatch_until_it_is_left_out():
    a, b = parse("g (float[8] x) => (float[8] p) { p = Relu(x) }"), parse(TWO.format("Neg"))
    assert "'q' is missing from A" in compare(a, b).reason
    result = compare(a, b, outputs=["p"])
    assert result and "These outputs of B were not compared: 'q'." in result.notes


def test_an_input_that_only_one_model_takes_is_named():
    result = compare(RELU, parse("g (float[N,4] x, float unused) => (float[N,4] y) { y = Relu(x) }"))
    assert result and "only one of the models takes 'unused'" in result.reason


def test_a_float_input_is_cast_to_values_that_both_types_hold():
    half = parse("g (float16[N,4] x) => (float16[N,4] y) { y = Relu(x) }")
    result = compare(RELU, half, rtol=0)
    assert result and any("cast to float16" in note for note in result.notes)


def test_metrics_get_a_column():
    result = compare(scaled(1), scaled(2), metrics={"ratio": lambda a, b: b.max() / a.max()}, samples=2)
    assert result.samples.ratio.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("type_", "same", "other"),
    [
        ("string[6]", "Identity(x)", "StringConcat(x, x)"),
        ("int64[6]", "Identity(x)", "Abs(x)"),
        ("uint8[6]", "Identity(x)", "BitwiseNot(x)"),
        ("bool[6]", "Identity(x)", "Not(x)"),
        ("float", "Identity(x)", "Relu(x)"),
        ("bfloat16[6]", "Identity(x)", "Concat<axis=0>(x, x)"),
        ("float8e4m3fn[2,2]", "Identity(x)", "Cast<to=19>(x)"),
        ("seq(float[2])", "Identity(x)", "SequenceErase(x)"),
        ("optional(float[2])", "Identity(x)", "Optional<type = float[2]>()"),
    ],
)
def test_every_type_is_compared(type_, same, other):
    a, b = (parse(f"g ({type_} x) => (y) {{ y = {node} }}") for node in (same, other))
    assert compare(a, a).verdict == "match"
    assert compare(a, b).verdict == "mismatch"


def test_large_integers_are_exact_at_any_tolerance():
    a, b = (parse(f"g () => (int64 y) {{ y = Constant<value_int = {2**62 + n}>() }}") for n in (0, 1))
    result = compare(a, b, rtol=1, atol=10, max_rel_l2=1)
    assert not result and result.outputs.max_abs[0] == 1


def test_nan_and_infinity_are_compared_by_position():
    log = parse("g (float[3] x) => (float[3] y) { y = Log(x) }")
    sqrt = parse("g (float[3] x) => (float[3] y) { y = Sqrt(x) }")
    inputs = {"x": [-1, 0, 1]}
    same = compare(log, log, inputs=inputs)
    assert same and same.outputs.nonfinite_a[0] == 2
    assert not compare(log, sqrt, inputs=inputs, atol=np.inf)
    assert not compare(log, sqrt, inputs=inputs, max_rel_l2=np.inf)


def test_a_verdict_does_not_rest_on_nothing():
    result = compare(RELU, RELU, dims={"N": 0})
    assert result.verdict == "inconclusive" and "No element was compared" in result.reason
    assert result.outputs.shape_a[0] == (0, 4) and result.outputs.status[0] == "inconclusive"


def test_one_empty_output_among_others_is_called_out():
    model = parse("g (float[N] x, float[2] w) => (float[N] p, float[2] q) { p = Relu(x) q = Neg(w) }")
    result = compare(model, model, dims={"N": 0})
    assert result and "'p' held no finite value other than zero" in result.reason


def test_two_draws_are_not_one():
    twice = parse(
        "g (float[8] x) => (float[8] y) { m = RandomNormalLike(x) n = RandomNormalLike(x) y = Add(m, n) }"
    )
    once = parse("g (float[8] x) => (float[8] y) { n = RandomNormalLike(x) y = Add(n, n) }")
    assert compare(twice, examples.scrambled(twice)) and not compare(twice, once)


def test_each_call_of_a_function_draws_anew():
    def model(second):
        return parse(f"""<ir_version: 10, opset_import: ["": 21, "my": 1]>
            g (float[8] x) => (float[8] y) {{ m = my.Noise(x) n = {second} y = Add(m, n) }}
            <domain: "my", opset_import: ["": 21]> Noise (a) => (b) {{ b = RandomNormalLike(a) }}""")

    assert compare(model("my.Noise(x)"), model("RandomNormalLike(x)"))
    assert not compare(model("my.Noise(x)"), model("Identity(m)"))


def test_an_iterable_is_consumed_one_sample_at_a_time():
    alive = []

    def stream():
        for number in range(10):
            gc.collect()
            assert sum(ref() is not None for ref in alive) <= 1
            array = np.full((1, 4), number + 1, np.float32)
            alive.append(weakref.ref(array))
            yield {"x": array}

    assert compare(RELU, RELU, inputs=stream()).inputs["range"].tolist() == [(n, n) for n in range(1, 11)]


def test_inputs_come_from_files(tmp_path):
    x = np.full((5, 4), 7, np.float32)
    np.savez(tmp_path / "x.npz", x=x)
    (tmp_path / "test_data_set_0").mkdir()
    onnx.save_tensor(numpy_helper.from_array(x), tmp_path / "test_data_set_0" / "input_0.pb")
    for inputs in (tmp_path / "x.npz", tmp_path, str(tmp_path / "test_data_set_0")):
        fed = compare(RELU, RELU, inputs=inputs).inputs
        assert fed[["shape", "range", "why"]].values.tolist() == [[(5, 4), (7, 7), "given"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"z": 1}}, r"'z', which is no input.*'x' \(float32\[N×4\]\)"),
        ({"inputs": {"x": np.ones((2, 5))}}, r"'x' expects float32\[N×4\], but got the shape 2×5"),
        ({"inputs": {"x": [["a"] * 4]}}, "'x' expects float32"),
        ({"inputs": []}, "no sample"),
        ({"inputs": [np.ones((1, 4))]}, "where a dict is expected"),
        ({"inputs": "nowhere.npz"}, "no such file"),
        ({"dims": {"M": 2}}, "'M', which no input has.*'N'.*x is N×4"),
        ({"dims": {"N": -1}}, "'N' of 'x'"),
        ({"dims": {"N": 2}, "inputs": {"x": np.ones((3, 4))}}, "'x' has 3"),
        ({"ranges": {"x": (1, 1)}}, "'x'.*expects float32"),
        ({"ranges": {"y": (0, 1)}}, "'y', which is no input"),
        ({"outputs": ["x"]}, "no output. Use 'y'"),
        ({"names": {"x": "y"}}, "not both inputs or both outputs"),
        ({"atol": {"z": 1}}, "'z', which is no output"),
        ({"rtol": float("nan")}, "rtol is nan"),
        ({"samples": 0}, "samples is 0"),
        ({"fill": "twos"}, "'random', 'zeros', 'ones'"),
        ({"runtime_b": "all"}, "onnxlab.Runtime"),
        ({"metrics": {"bad": lambda a, b: a}}, "'bad' failed on the output 'y'"),
    ],
)
def test_a_wrong_option_names_its_cause(options, message):
    with pytest.raises(OptionError, match=message):
        compare(RELU, RELU, **options)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("g (float[N,4] x) => (float[N,4] y) { y = Frobnicate(x) }", "Frobnicate"),
        ('<ir_version: 10, opset_import: ["": 99]> g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }', "99"),
    ],
)
def test_what_the_runtime_lacks_is_named(text, named):
    with pytest.raises(RunError, match=rf"ONNX Runtime \d+\.\d+.* cannot load B.*{named}"):
        compare(RELU, parse(text))


def test_an_overwritten_file_is_an_error_until_it_is_loaded_again(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(examples.yolo(), path)
    result = compare(path, examples.yolo())
    onnx.save(examples.yolo(seed=1), path)
    with pytest.raises(ModelError, match="run the cell again"):
        _ = result.layers
    assert result and not compare(path, examples.yolo())


def test_text_from_a_model_stays_text():
    name = "<img src=x onerror=alert(1)>$\\foo{$\x1b[31m"
    a, b = scaled(1), scaled(2)
    for model in (a, b):
        model.graph.output[0].name = model.graph.node[0].output[0] = name
    result = compare(a, b)
    assert len(result.culprits) == 1
    assert "<img src=x" not in result.to_html() and "&lt;img src=x" in result.to_html()
    assert "\x1b" not in repr(result) + result.reason and "$\\foo{$" in result.reason


@pytest.mark.parametrize(
    ("form", "verdict"),
    [("slim", "match"), ("optimized", "match"), ("float16", "match"), ("quantized", "mismatch")],
)
def test_minilm(minilm, form, verdict):
    assert compare(minilm(), minilm(form)).verdict == verdict
