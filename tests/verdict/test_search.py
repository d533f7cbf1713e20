import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support import parse
from support.cases import CASES, models, right_verdicts

from onnxlab import OptionError, Runtime, compare, examples

# On that runtime the other verdict is the true one.
OTHERWISE_ON_1_23 = {
    "layer_norm_spelt_out": "gives NaN for a nearly constant row of a LayerNormalization",
    "flag_through_uint8": "drops a narrowing Cast before a Cast to bool, at every level",
}
RELU = "g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
RESPELT_RELU = "g (float[N,4] x) => (float[N,4] y) { i = Identity(x) y = Relu(i) }"


def plain_run(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)[0]


def branching(condition, then="Neg", operands="x", inputs=""):
    return parse(f"""g (float[N,4] x{inputs}) => (y) <int64 z = {{0}}, int64 far = {{100000000}},
        float minus = {{-1}}>
        {{ {condition}
        y = If(c) <then_branch = t () => (float[N,4] p) {{ p = {then}({operands}) }},
            else_branch = e () => (float[N,4] q) {{ q = Relu(x) }}> }}""")


@pytest.mark.parametrize(
    "name, seed",
    [
        ("where_never_taken", 2),
        ("branch_behind_a_layer", 7),
        ("branch_never_run", 24),
        ("branch_never_run", 50),
    ],
)
def test_a_branch_that_met_only_one_sign_or_only_infinities_is_not_cleared(name, seed):
    assert compare(*models(name), seed=seed).verdict in right_verdicts(name)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    if name in OTHERWISE_ON_1_23 and onnxruntime.__version__.startswith("1.23."):
        pytest.skip(f"ONNX Runtime 1.23 {OTHERWISE_ON_1_23[name]}")
    case = CASES[name]
    result = compare(*models(name), seed=len(name))
    assert result.verdict in right_verdicts(name), result.reason
    statuses = result.edges.set_index("edge").status
    if "edge" in case:
        assert statuses[case["edge"]] == "differs" and "differs on an input where" in result.reason
    if "warning" in case:
        assert statuses[case["warning"]] == "warning" and "warning" in result.reason
    if "culprit" in case:
        assert result.culprits.name_a[0] == case["culprit"]


@pytest.mark.parametrize("name", ["pad_into_maxpool", "round_half_up", "left_padding", "tree_missing_value"])
def test_the_find_reproduces_in_plain_onnx_runtime(name):
    a, b = models(name)
    result = compare(a, b)
    assert not np.allclose(plain_run(a, result.feed()), plain_run(b, result.feed()), atol=1e-3)
    assert not compare(a, b, inputs=result.feed())


def test_the_find_is_shrunk_and_named():
    result = compare(*models("ceil_mode_lost"))
    assert "differs on an input where the height 'H' is odd" in result.reason
    batch, _, height, width = result.feed()["x"].shape
    assert (batch, height % 2, width % 2) == (1, 1, 0)
    x = compare(*models("round_half_up")).feed()["x"]
    assert x.shape == (1, 16) and np.count_nonzero(x % 0.5 == 0) == 1


def test_a_long_size_is_shrunk_to_where_the_models_part():
    c = parse("g (float[N,T] x) => (y) { n = Shape(x) i = Cast<to = 3>(n) y = Cast<to = 7>(i) }")
    assert compare(parse("g (float[N,T] x) => (y) { y = Shape(x) }"), c).feed()["x"].shape == (1, 128)


def test_only_a_find_joins_the_samples():
    found, agreed = compare(*models("hardmax_tie")), compare(parse(RELU), parse(RESPELT_RELU))
    assert found.samples.status.tolist() == ["match"] * 3 + ["mismatch"]
    assert found.inputs.why.iloc[-1] == "the search: ties" and found.worst_sample == 3
    assert len(agreed.samples) == 3 and agreed.edges.samples.sum() > 10


def test_one_seed_gives_one_result():
    first, again, other = (compare(*models("hardmax_tie"), seed=seed) for seed in (1, 1, 2))
    assert first.edges.equals(again.edges) and np.array_equal(first.feed()["x"], again.feed()["x"])
    assert not np.array_equal(first.feed()["x"], other.feed()["x"])


@pytest.mark.parametrize(
    "options", [{"search": False}, {"search": 0}, {"samples": 3}, {"fill": "ones"}, {"inputs": {}}]
)
def test_the_search_is_off(options):
    result = compare(*models("round_half_up"), **options)
    assert result and result.edges.empty


def test_the_same_graph_is_not_searched_unless_it_runs_differently():
    model = examples.yolo()
    assert compare(model, examples.scrambled(model)).edges.empty
    assert len(compare(parse(RELU), parse(RELU), runtime_b=Runtime("all")).edges)


def test_a_number_bounds_the_samples():
    result = compare(parse(RELU), parse(RESPELT_RELU), search=4)
    assert result.edges.samples.sum() == 4 and any("no samples left" in note for note in result.notes)
    with pytest.raises(OptionError, match="search is 'yes'"):
        compare(parse(RELU), parse(RELU), search="yes")


def test_the_users_inputs_are_varied_on_request():
    x = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    assert compare(*models("ceil_mode_lost"), inputs={"x": x})
    result = compare(*models("ceil_mode_lost"), inputs={"x": x}, search=True)
    assert not result and np.isin(result.feed()["x"], x).all()


def test_the_search_keeps_to_dims_and_ranges():
    assert compare(*models("ceil_mode_lost"), dims={"H": 8, "W": 6})
    assert compare(*models("pad_into_maxpool"), ranges={"x": (0, 1)})
    assert compare(*models("softmax_without_shift"), ranges={"x": (-5, 5)})
    assert compare(*models("tree_missing_value"), ranges={"x": (0, 9)})
    found = compare(*models("round_half_up"), ranges={"x": (10, 11)}).feed()["x"]
    assert found.min() >= 10 and found.max() < 11 and 10.5 in found


def test_an_input_that_a_rejects_is_skipped():
    a, b = (parse(f"g (float[N,4] x) => (y) <int64[1] k = {{2}}> {{ {top} }}") for top in
            ("y, i = TopK<axis = 0>(x, k)", "c = Identity(x) y, i = TopK<axis = 0>(c, k)"))  # fmt: skip
    row = compare(a, b).edges.set_index("edge").loc["size 1"]
    assert row.status == "skipped" and "A rejects it" in row.detail


def test_a_changed_row_of_a_large_table_is_looked_up():
    def embedding(table):
        model = parse("g (int64[N] i) => (y) { y = Gather(t, i) }")
        model.graph.initializer.append(numpy_helper.from_array(table, "t"))
        return model

    table = np.random.default_rng(0).random((20_000, 4), np.float32)
    changed = table.copy()
    changed[12_345] += 1
    assert compare(embedding(table), embedding(changed)).feed()["i"].tolist() == [12_345]
    cut = compare(embedding(table), embedding(table[:100]))
    assert not cut and "B fails" in cut.reason


def test_a_region_that_never_ran_is_a_match_only_if_it_agrees_alone():
    condition = "s = Shape(x) n = Gather(s, z) c = Greater(n, far)"
    result = compare(branching(condition), branching(condition, "Abs"))
    assert (
        result.verdict == "inconclusive"
        and "region 0 (Neg → Abs, at 'p' in 'y/then_branch')" in result.reason
    )
    assert result.coverage[["status", "alone"]].values.tolist() == [["unreached", "differs"]]
    assert "too large" in result.edges.set_index("edge").detail["limits"]
    result = compare(branching(condition), branching(condition, "Mul", "x, minus"))
    assert result and "never ran" in result.reason and "agrees alone" in result.reason
    assert result.coverage[["status", "alone"]].values.tolist() == [["unreached", "agrees"]]


def test_coverage_follows_the_inputs_that_were_given():
    a, b = branching("", inputs=", bool c"), branching("n = Neg(x) m = Neg(n)", "Abs", inputs=", bool c")
    off, on = (compare(a, b, inputs={"c": flag}) for flag in (False, True))
    assert off and "never ran" in off.reason and sorted(off.coverage.status) == ["agrees", "unreached"]
    assert sorted(on.coverage.status) == ["agrees", "differs"]


def test_a_setting_that_is_given_rules_a_branch_out_and_data_does_not():
    rate = "c = Equal(rate, far)"
    a, b = (branching(rate, then, inputs=", int64 rate") for then in ("Neg", "Abs"))
    assert compare(a, b, inputs={"rate": 16000}) and not compare(a, b)
    large = "m = ReduceMax<keepdims = 0>(x) n = Cast<to = 7>(m) c = Greater(n, far)"
    a, b, data = branching(large), branching(large, "Abs"), {"x": np.ones((2, 4), np.float32)}
    assert compare(a, b, inputs=data).verdict == "inconclusive" and compare(a, b, inputs=data, search=False)


def test_a_body_inside_a_loop_and_a_function_is_seen_to_run():
    def model(step):
        return parse(f"""<ir_version: 10, opset_import: ["": 17, "my": 1]>
            g (float[4] x, bool k) => (float[4] y) <int64 n = {{2}}, bool go = {{1}}> {{
                y = Loop(n, go, x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {{
                    d = Identity(c) w = my.F(v, k) }}> }}
            <domain: "my", opset_import: ["": 17]> F (p, f) => (q) {{
                q = If(f) <then_branch = t () => (float[4] l) {{ {step} }},
                    else_branch = e () => (float[4] r) {{ r = Abs(p) }}> }}""")

    a, b = model("l = Relu(p)"), model("m = Relu(p) l = Abs(m)")
    assert compare(a, b).coverage.status.tolist() == ["agrees"]
    assert compare(a, b, inputs={"k": False}).coverage.status.tolist() == ["unreached"]


def test_coverage_tells_the_faulty_region_from_the_harmless_one():
    a = parse("g (float[8] x) => (y) { p = Relu(x) q = Sin(p) r = Neg(q) y = Cos(r) }")
    b = parse("g (float[8] x) => (y) <float z = {0}> { p = Max(x, z) q = Sin(p) r = Neg(q) y = Tanh(r) }")
    assert compare(a, b).coverage[["status", "alone"]].values.tolist() == [["agrees"] * 2, ["differs"] * 2]


def test_a_region_behind_a_fault_is_still_tested_alone():
    text = """g (float[8] x) => (y) <float z = {{0}}, float top = {{90}}>
        {{ p = {}(x) q = Sin(p) r = Exp(q) s = {} t = Log(s) u = Tan(t) v = Neg(u) w = {} y = Asinh(w) }}"""
    a = parse(text.format("Tanh", "Relu(r)", "Min(v, top)"))
    b = parse(text.format("Cos", "Max(r, z)", "Identity(v)"))
    assert compare(a, b).coverage[["status", "alone"]].values.tolist() == [
        ["differs", "differs"],
        ["agrees", "agrees"],
        ["agrees", "differs"],
    ]
    assert compare(a, b, search=False).coverage.alone.tolist() == ["differs", "untested", "untested"]


def test_a_change_that_no_sample_felt_is_noted():
    a, b = (
        parse(f"g (float[8] x) => (y) {{ p = Abs(x) y = LeakyRelu<alpha = {alpha}>(p) }}")
        for alpha in (0.1, 0.2)
    )
    result = compare(a, b)
    assert result and any("No sample felt" in note and "alpha" in note for note in result.notes)


def test_a_changed_weight_that_the_outputs_feel_faintly_is_no_match():
    def model(shift):
        made = parse(f"""g (float[600] x) => (y) <float k = {{{shift}}}, float one = {{1}}>
            {{ t = Tanh(x) p = Add(t, k) s = MatMul(p, w) y = Add(s, one) }}""")
        made.graph.initializer.append(numpy_helper.from_array(np.full((600, 600), 5e-7, np.float32), "w"))
        return made

    result = compare(model(1), model(1.1))
    assert result.verdict == "inconclusive" and "which the outputs feel faintly" in result.reason


def test_a_match_by_rejudging_says_that_nothing_was_searched():
    a, b = (parse(f"g (float[8] x) => (y) <float k = {{{k}}}> {{ y = Mul(x, k) }}") for k in (1, 1.01))
    assert "search for unusual inputs has not run" in compare(a, b).rejudge(rtol=0.02).reason


def test_a_comparison_can_be_pickled():
    result = compare(*models("pad_into_maxpool"))
    assert len(result.culprits)
    copy = pickle.loads(pickle.dumps(result))
    assert copy.reason == result.reason and copy.edges.equals(result.edges)
    assert copy.culprits.name_a.tolist() == ["y"] and not copy.rejudge(rtol=1e-3)


def test_random_models_stay_in_step():
    a = parse("g (float[N,8] x) => (y) { n = RandomNormalLike(x) r = Round(x) y = Add(r, n) }")
    same = parse(
        "g (float[N,8] x) => (y) { n = RandomNormalLike(x) r = Round(x) i = Identity(n) y = Add(r, i) }"
    )
    assert compare(a, same)
    faulty = parse("""g (float[N,8] x) => (y) <float h = {0.5}>
        { n = RandomNormalLike(x) u = Add(x, h) r = Floor(u) y = Add(r, n) }""")
    assert compare(a, faulty).culprits.name_a.tolist() == ["r"]


def test_an_encoder_fused_for_right_padding_gets_a_warning(minilm):
    from support.real_pairs import fused_minilm

    result = compare(minilm(), onnx.load(fused_minilm()))
    assert result and "padded on the left" in result.reason


@pytest.mark.parametrize(
    "use", ["y = HannWindow(n)", "m = Mul(n, n) s = Unsqueeze(m, k) y = ConstantOfShape(s)"]
)
def test_an_input_that_sets_a_size_gets_no_extreme_value(use):
    model = parse(f"g (int64 n) => (y) <int64[1] k = {{0}}> {{ {use} }}")
    assert "large integers" not in set(compare(model, model, runtime_b=Runtime("all")).edges.edge)


def test_an_error_that_the_ordinary_samples_just_miss_is_found():
    """Only a value far from zero is off by enough, and the ordinary samples of this seed hold none."""
    a = parse("g (float[8] x) => (y) <float k = {10}> { c = Cos(x) y = Add(c, k) }")
    b = parse(
        "g (float[8] x) => (y) <float k = {10}, float e = {0.0009}> "
        "{ c = Cos(x) d = Mul(x, e) y = Sum(c, k, d) }"
    )
    seed = next(seed for seed in range(20) if compare(a, b, seed=seed, search=False))
    assert compare(a, b, seed=seed).edges.status.iloc[-1] == "differs"


def test_a_fault_in_a_channel_that_noise_never_wakes():
    """It answers to an area that is more red than blue, and noise averages out over any area."""
    text = """g (float[1,3,64,64] x) => (y) <float[1,3,1,1] w = {{1, 0, -1}}, float[1] c = {{-1.5}},
        float k = {{{}}}>
        {{ p = AveragePool<kernel_shape = [16,16], strides = [16,16]>(x)
           d = Conv(p, w, c) r = Relu(d) y = Mul(r, k) }}"""
    edges = compare(parse(text.format(1)), parse(text.format(2))).edges
    assert edges.edge[edges.status == "differs"].tolist() == ["pictures"]
