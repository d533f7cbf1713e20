import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import parse

from onnxlab import RunError, compare

TABLE = "<float[5,2] t = {0,1,2,3,4,5,6,7,8,9}, int64 two = {2}>"


def fed(text, other=None, **options):
    result = compare(parse(text), parse(other or text), **options)
    assert result, result.reason
    return result.inputs


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Gather(t, i)", (0, 4)),
        ("y = Gather<axis=1>(t, i)", (0, 1)),
        ("c = Cast<to=6>(i) f = Flatten(c) y = Gather(t, f)", (0, 4)),
        ("s = Add(i, two) y = Gather(t, s)", (0, 2)),
        ("s = Sub(i, two) y = Gather(t, s)", (2, 6)),
        ("p = Gather(t, i) y = Gather<axis=1>(t, i)", (0, 1)),
        ("y = Div(two, i)", (1, 9)),
        (
            "c = Equal(two, two) y = If(c) <then_branch = a () => (float[?,?] p) { p = Gather(t, i) },"
            " else_branch = b () => (float[?,?] q) { q = Identity(t) }>",
            (0, 4),
        ),
    ],
)
def test_integer_ranges_come_from_their_consumers(body, expected):
    assert set(fed(f"g (int64[32] i) => (y) {TABLE} {{ {body} }}")["range"]) == {expected}


def test_an_index_follows_a_dynamic_size():
    table = fed("g (float[N] x, int64[32] i) => (y) { y = Gather(x, i) }", dims={"N": 7})
    assert set(table[table.name == "i"]["range"]) == {(0, 6)}


def test_a_sequence_length_fits_its_sequence():
    text = "g (float[B,T] x, int64[B] n) => (y) { y = ReverseSequence<batch_axis=0, time_axis=1>(x, n) }"
    table = fed(text, samples=6)
    for (_, length), (low, high) in zip(
        table[table.name == "x"]["shape"], table[table.name == "n"]["range"], strict=True
    ):
        assert 1 <= low <= high <= length


BLOCKED = "i = Sub(one, f) b = Mul(i, low) s = Add(x, b) p = Softmax(s)"
SELECTED = "s = Where(c, low, x) p = Softmax(s)"


def attention(dtype, body, name="m"):
    """It returns the input `name` as it was fed, and then what `body` makes of it."""
    return parse(f"""g ({dtype}[N,S] {name}, float[N,S] x) => (f, p)
        <float one = {{1}}, float zero = {{0}}, float low = {{-10000}}>
        {{ f = Cast<to=1>({name}) {body} }}""")


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("int64", BLOCKED),
        ("float", BLOCKED),
        ("float", f"c = Equal(f, zero) {SELECTED}"),
        ("float", f"i = Sub(one, f) c = Cast<to=9>(i) {SELECTED}"),
        ("int64", f"k = Abs(x) t = Add(k, f) c = Equal(t, zero) {SELECTED}"),
        ("bool", f"c = Not(m) {SELECTED}"),
        ("bool", "p = Identity(x)"),
        ("float", "t = Mul(x, f) s = ReduceSum(t) n = ReduceSum(f) d = Max(n, one) p = Div(s, d)"),
    ],
)
def test_no_row_of_a_mask_is_all_zero(dtype, body):
    model = attention(dtype, body)
    metrics = {"emptiest": lambda a, _: a.sum(-1).min(), "least": lambda a, _: a.min()}
    samples = compare(model, model, metrics=metrics, samples=9, outputs=["f"]).samples
    assert samples.emptiest.min() >= 1 and samples.least.min() == 0


@pytest.mark.parametrize("name", ["m", "mask_input", "position_ids"])
@pytest.mark.parametrize("dtype", ["float", "int64"])
@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(x, f)",
        "t = Mul(x, f) s = ReduceSum(t) n = ReduceSum(f) p = Mul(s, n)",
        "s = Add(x, f) p = Softmax(s)",
        "c = Equal(f, zero) s = Where(c, low, f) p = Relu(s)",
    ],
)
def test_a_name_narrows_nothing(name, dtype, body):
    a = attention(dtype, body, name)
    b = attention(dtype, body, name)
    b.graph.node[0].output[0] = "signed"
    b.graph.node.insert(1, helper.make_node("Relu", ["signed"], ["f"]))
    assert compare(a, b, search=False).verdict == "mismatch"


@pytest.mark.parametrize(
    "body",
    [
        "t = Mul(x, f) s = ReduceSum(t) n = ReduceSum(f) p = Div(s, n)",
        "c = Equal(f, zero) h = Tanh(f) t = Transpose(x) k = MatMul(h, t) u = MatMul(k, x) "
        "s = Where(c, low, u) p = Softmax(s)",
    ],
)
def test_weights_and_features_are_no_masks(body):
    model = attention("float", body)
    assert (
        compare(model, model, metrics={"least": lambda a, _: a.min()}, outputs=["f"]).samples.least.min() < 0
    )


def test_the_name_of_a_dimension_sets_no_size():
    text = "g (float[1,{0}] audio, float[1,2,{1},{2}] x) => (y, z) {{ y = Neg(audio) z = Neg(x) }}"
    shapes = [list(fed(text.format(*names))["shape"]) for names in ("THW", ("batch", "past_seq", "len"))]
    assert shapes[0] == shapes[1]


def test_an_integer_first_takes_the_values_that_it_is_compared_with():
    table = fed("""g (int64 rate) => (y) <int64 wide = {16000}, int64 two = {2}>
        { narrow = Div(wide, two) p = Equal(rate, wide) q = Equal(narrow, rate) y = Or(p, q) }""")
    assert list(table["range"][:2]) == [(16000, 16000), (8000, 8000)]


def test_both_branches_of_a_condition_run():
    assert set(fed("g (bool c) => (y) { y = Not(c) }")["range"]) == {(True, True), (False, False)}


def test_values_reach_a_limit_that_only_one_model_has():
    relu = parse("g (float[8] x) => (y) { y = Relu(x) }")
    relu6 = parse("g (float[8] x) => (y) <float lo = {0}, float hi = {6}> { y = Clip(x, lo, hi) }")
    assert compare(relu, relu6).verdict == "mismatch"


def test_a_dimension_has_one_size_across_inputs_and_models():
    table = fed(
        "g (float[N,S] x, float[N,?] w) => (y) { y = Add(x, w) }",
        "g (float[batch,len] x, float[batch,len] w) => (y) { y = Add(w, x) }",
        dims={"len": 6},
    )
    assert table["shape"].tolist() == [(2, 6)] * 2 + [(1, 6)] * 2 + [(3, 6)] * 2


def test_a_size_that_one_model_fixes_is_used_and_named():
    a, b = (parse(f"g (float[{size},4] x) => (y) {{ y = Relu(x) }}") for size in ("N", 1))
    result = compare(a, b)
    assert result and "fixes 'N' at 1" in result.reason


def test_given_inputs_set_the_sizes_of_the_rest():
    table = fed("g (float[N] x, float[N] w) => (y) { y = Add(x, w) }", inputs={"x": [1] * 7})
    assert set(table["shape"]) == {(7,)}


@pytest.mark.parametrize(
    "text",
    [
        "g (float[A,B] x, float[C,D] w) => (y) { y = MatMul(x, w) }",
        "g (float[N,3,H,W] x) => (y) <int64[2] s = {1, 150528}> { y = Reshape(x, s) }",
        "g (float[64] x) => (y) { r = Sqrt(x) y = ReduceSum(r) }",
        "g (float[N,C,H,W] x) => (y) <float[1,3,1,1] w = {1,2,3}> { y = Conv(x, w) }",
        f"g (float[N,K] x) => (y) {TABLE} {{ y = MatMul(x, t) }}",
        "g (float[] x) => (y) { y = Relu(x) }",
    ],
)
def test_usual_choices_are_tried(text):
    assert len(fed(text))


def test_giving_up_names_the_options_that_help():
    model = parse("g (float[N] x) => (y) <int64[1] s = {77}> { y = Reshape(x, s) }")
    result = compare(model, model)
    assert result.verdict == "inconclusive" and "dims=" in result.reason and "Reshape" in result.reason
    assert compare(model, model, dims={"N": 77})


def test_ranges_and_fill():
    text = "g (float[99] x, int32[99] i) => (y, z) { y = Relu(x) z = Neg(i) }"
    floats, integers = fed(text, ranges={"x": (5, 6), "i": (3, 7)}, samples=1)["range"]
    assert 5 <= floats[0] < floats[1] < 6 and integers == (3, 6)
    assert set(fed(text, fill="ones")["range"]) == {(1, 1)}


@pytest.mark.parametrize("declared", ["float[1000000,250000]", "uint8[2000000000]"])
def test_a_huge_input_is_refused(declared):
    model = parse(f"g ({declared} x) => (y) {{ y = Identity(x) }}")
    with pytest.raises(RunError, match=r"'x' .* too large to generate"):
        compare(model, model)


@pytest.mark.parametrize("total", ["total", "?"])
@pytest.mark.parametrize("dims", [{}, {"past": 0}, {"new": 1}])
def test_a_decoders_mask_spans_its_cache_and_the_new_tokens(total, dims):
    text = f"""g (float[B,new,4] x, int64[B,{total}] mask, float[B,past,4] keys) => (y)
        <int64[1] last = {{2}}> {{
            k = Concat<axis=1>(keys, x) m = Cast<to=1>(mask) u = Unsqueeze(m, last) y = Mul(k, u) }}"""
    for new, spanned, past in np.reshape([shape[1] for shape in fed(text, dims=dims)["shape"]], (-1, 3)):
        assert spanned == past + new


def test_indices_come_from_what_a_accepts():
    a = parse(f"g (int64[8] i) => (y) {TABLE} {{ y = Gather(t, i) }}")
    b = parse("g (int64[8] i) => (y) <float[4,2] t = {0,1,2,3,4,5,6,7}> { y = Gather(t, i) }")
    assert "B fails" in compare(a, b, search=False).reason
    assert set(compare(b, a).inputs["range"]) == {(0, 3)}


@pytest.mark.parametrize(("name", "use"), [("position_ids", "y = Neg(f)"), ("p", "m = Mul(f, w) y = Cos(m)")])
def test_positions_count_up_after_the_cache(name, use):
    model = parse(f"""g (int64[B,new] {name}, float[B,past,4] keys) => (y, k) <float w = {{0.1}}>
        {{ f = Cast<to = 1>({name}) {use} k = Concat<axis = 1>(keys, keys) }}""")
    feed = compare(model, model).feed(0)
    (batch, new), past = feed[name].shape, feed["keys"].shape[1]
    assert feed[name].tolist() == [list(range(past, past + new))] * batch


def test_a_scalers_hints_pass_through_concat_imputer_and_reshape():
    table = fed("""g (float[N,1] age, int64[N,1] pay) => (y) <int64[2] s = {-1, 2}> { f = Cast<to = 1>(pay)
        c = Concat<axis = 1>(age, f) r = Reshape(c, s)
        i = ai.onnx.ml.Imputer<imputed_value_floats = [0.0], replaced_value_float = nan>(r)
        y = ai.onnx.ml.Scaler<offset = [40.0, 50000.0], scale = [1.0, 0.001]>(i) }""")
    (young, old), (poor, rich) = table["range"][:2]
    assert 35 < young < 40 < old < 45 and 45_000 < poor < 50_000 < rich < 55_000


@pytest.mark.parametrize("declared", ["float[1,T] waveform", "float[T] audio", "float[1,1,T] x"])
def test_a_waveform_gets_a_useful_length(declared):
    name = declared.split()[1]
    body = f"scaled = Mul({name}, gain) row = Reshape(scaled, s) y = Conv(row, w)"
    text = f"""g ({declared}, float gain, int64 rate) => (y)
        <float[1,1,10] w = {{1,2,3,4,5,6,7,8,9,0}}, int64[3] s = {{1,1,-1}}> {{ {body} }}"""
    table = fed(text)
    assert min(shape[-1] for shape in table[table.name == name]["shape"]) >= 8000


def test_a_float8_infinity_arrives_as_one():
    test = parse("g (float8e5m2[2] x) => (y) { f = Cast<to = 1>(x) y = IsInf(f) }")
    expected = parse("g (float8e5m2[2] x) => (y) { y = Constant<value = bool[2] {1, 0}>() }")
    assert compare(test, expected, inputs={"x": [np.inf, 1]})


@pytest.mark.parametrize("size", [2, 4096])  # The larger one stays on disk.
def test_a_bfloat16_default_can_be_overridden(size):
    model = parse(f"g (bfloat16[{size}] w) => (y) {{ y = Cast<to = 1>(w) }}")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(size, ml_dtypes.bfloat16), "w"))
    first = {"first": lambda a, _: a[0]}
    assert compare(model, model, metrics=first).samples["first"][0] == 1
    assert compare(model, model, metrics=first, inputs={"w": np.full(size, 5)}).samples["first"][0] == 5
