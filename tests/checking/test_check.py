"""Each property holds for a sound model, and fails at the right node for a model with that fault."""

import pickle
from importlib.metadata import version

import numpy as np
import pytest
from onnx import numpy_helper
from support import parse, stateful

import onnxlab
from onnxlab import OptionError, RunError, Runtime, check

SQUARE = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def model(text, **weights):
    made = parse(text)
    made.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return made


def finding(made, name, **options):
    (row,) = check(made, properties=name, **options).findings.itertuples()
    return row


def encoder(ignoring=None, length="length", real="mask"):
    """Two layers of attention, then the first token's state. One layer may ignore the mask."""
    layers = [
        f"""q{n} = MatMul(x{n}, w) turned{n} = Transpose<perm = [0, 2, 1]>(x{n})
        scores{n} = MatMul(q{n}, turned{n})
        masked{n} = {f"Identity(scores{n})" if n == ignoring else f"Where(spread, scores{n}, blocked)"}
        [softmax{n}] shares{n} = Softmax(masked{n}) mixed{n} = MatMul(shares{n}, x{n})
        x{n + 1} = Add(x{n}, mixed{n})"""
        for n in range(2)
    ]
    text = f"""g (float[batch,{length},4] x0, bool[batch,{length}] mask)
        => (float[batch,{length},4] x2, float[batch,4] pooled)
        <int64[1] one = {{1}}, int64 zero = {{0}}, float blocked = {{-1e30}}> {{
        inverse = Not(mask) spread = Unsqueeze({real}, one) {" ".join(layers)}
        pooled = Gather<axis = 1>(x2, zero) }}"""
    return model(text, w=SQUARE / 8)


def training():
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    text = """g (float[batch,4] x) => (float[batch,4] y) { h = MatMul(x, w)
        [norm] n, mean, variance = BatchNormalization<training_mode = 1>(h, scale, bias, m, v)
        y = Tanh(n) }"""
    return model(text, w=SQUARE, scale=ones, bias=zeros, m=zeros + 0.5, v=ones * 2)


def test_a_sound_decoder_holds_all_that_applies():
    result = check(stateful.decoder())
    assert result
    assert dict(result.findings[["property", "status"]].to_numpy()) == {
        **dict.fromkeys(
            ("sizes", "batch", "padding", "cache", "repeatable", "optimizers", "float16"), "holds"
        ),
        "saturation": "skipped",
    }
    assert all(
        result[name].verdict == "match" for name in ("sizes", "batch", "padding", "cache", "optimizers")
    )
    assert pickle.loads(pickle.dumps(result)).findings.equals(result.findings)
    assert "onnxlab.check(" in result.to_html()
    with pytest.raises(KeyError, match="Nothing was compared"):
        result["saturation"]


@pytest.mark.parametrize("target", ["1, 4", "2, 4", "1, -1", "7, 4"])
def test_a_frozen_batch_is_blamed_on_its_reshape(target):
    text = f"""g (float[batch,2,2] x) => (float[batch,4] y) <int64[2] shape = {{{target}}}>
        {{ h = Relu(x) [frozen] flat = Reshape(h, shape) y = MatMul(flat, w) }}"""
    result = check(model(text, w=SQUARE))
    assert not result and not result["sizes"]
    assert result.findings.query("status == 'fails'")[["property", "node"]].values.tolist() == [
        ["sizes", "frozen"]
    ]


def test_an_output_must_have_its_declared_shape():
    row = finding(parse("g (float[n,4] x) => (float[n,4] y) { h = Relu(x) y = Squeeze(h) }"), "sizes")
    assert (row.status, row.node) == ("fails", "y") and "'n' = 1" in row.detail


def test_a_frozen_length_fails_though_size_one_broadcasts():
    text = "g (float[1,length,4] x) => (float[1,?,4] y) { [positions] y = Add(x, table) }"
    row = finding(model(text, table=np.ones((8, 4), np.float32)), "sizes")
    assert (row.status, row.node) == ("fails", "positions")


def test_a_table_of_positions_is_a_limit_and_no_failure():
    text = """g (float[1,length,4] x) => (float[1,length,4] y) <int64[1] zero = {0}>
        { n = Shape<start = 1, end = 2>(x) some = Slice(table, zero, n) y = Add(x, some) }"""
    row = finding(model(text, table=np.ones((40, 4), np.float32)), "sizes")
    assert row.status == "holds" and "limit of 40" in row.detail


def test_a_stride_is_a_limit_and_no_failure():
    text = """g (float[1,1,h,w] x) => (float[1,1,h,w] y) <float[4] twice = {1, 1, 2, 2}> {
        small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        up = Resize(small, , twice) y = Add(x, up) }"""
    row = finding(parse(text), "sizes")
    assert row.status == "holds" and "stride" in row.detail


def test_one_length_may_go_by_two_names():
    text = "g (float[1,a,4] x, float[1,b,4] z) => (float[1,a,4] y) { y = Add(x, z) }"
    assert finding(parse(text), "sizes").detail.startswith("'a' = 'b' takes")


def test_batch_statistics_in_training_mode():
    result = check(training())
    (row,) = result.findings.query("status == 'fails'").itertuples()
    assert (row.property, row.node, result["batch"].verdict) == ("batch", "norm", "mismatch")
    assert f"{result['batch'].outputs.max_abs[0]:.3g}" in row.detail


def test_rows_are_found_behind_a_merged_axis_and_in_single_rows_of_data():
    text = """g (float[batch,3,4] x) => (float[batch,3,4] y)
        <int64[2] flat = {-1, 4}, int64[3] back = {3, -1, 4}> {
        t = Transpose<perm = [1, 0, 2]>(x) f = Reshape(t, flat) [quantize] q, s, z = DynamicQuantizeLinear(f)
        d = DequantizeLinear(q, s, z) r = Reshape(d, back) y = Transpose<perm = [1, 0, 2]>(r) }"""
    row = finding(parse(text), "batch", inputs={"x": np.ones((1, 3, 4), np.float32)})
    assert (row.status, row.node) == ("fails", "quantize")


@pytest.mark.parametrize(
    ("signature", "status"),
    [
        ("(float[batch,4] x) => (float[batch,4] y, float[1,1] z) { y = Relu(x) z = ReduceMean(x) }", "holds"),
        ("(float[time,batch,4] x) => (float[time,batch,4] y) { y = Softmax<axis = 0>(x) }", "holds"),
        ("(float[n] x) => (float[n] y) { y = Softmax(x) }", "skipped"),
        ("(float[time,4] x) => (float[time,4] y) { y = Softmax<axis = 0>(x) }", "skipped"),
        ("(float[batch,4] x) => (float[batch,4] y) { y = Softmax<axis = 0>(x) }", "fails"),
    ],
)
def test_only_the_rows_of_a_batch_must_be_independent(signature, status):
    assert finding(parse(f"g {signature}"), "batch").status == status


@pytest.mark.parametrize("length", ["length", 9])
@pytest.mark.parametrize("ignoring", [None, 0, 1])
def test_a_mask_that_one_layer_ignores(ignoring, length):
    row = finding(encoder(ignoring, length), "padding")
    assert (row.status, row.node) == (("holds", "") if ignoring is None else ("fails", f"softmax{ignoring}"))


def test_a_mask_may_be_true_for_the_padding():
    assert finding(encoder(real="inverse"), "padding").status == "holds"


def test_a_causal_layer_that_ignores_the_mask():
    made = stateful.decoder()
    next(node for node in made.graph.node if node.name == "block1").input[0] = "causal"
    row = finding(made, "padding")
    assert (row.status, row.node) == ("fails", "shares1")


@pytest.mark.parametrize(
    ("fault", "node"),
    [("offset", "shift_positions"), ("swap", "out_key1"), ("leak", "out_value0"), ("cut", "block1")],
)
def test_a_wrong_cache(fault, node):
    row = finding(stateful.decoder(fault), "cache")
    assert (row.status, row.node) == ("fails", node)


@pytest.mark.parametrize("form", [{"grouped": True}, {"cache": "float16"}, {"fault": "window"}])
def test_other_sound_decoders(form):
    if "grouped" in form and version("onnxruntime").startswith("1.23."):
        pytest.skip("On ONNX Runtime 1.23, padding does change what GroupQueryAttention gives")
    result = check(stateful.decoder(**form), properties=["sizes", "batch", "padding", "cache"])
    assert result and set(result.findings.status) == {"holds"}


def test_dropout_in_training_mode_is_not_taken_for_a_fault_of_the_batch():
    text = """g (float[batch,64] x) => (float[batch,64] y) <float p = {0.5}, bool on = {1}>
        { [drop] h = Dropout(x, p, on) y = Neg(h) }"""
    rows = check(parse(text)).findings.set_index("property")
    assert (rows.status.repeatable, rows.node.repeatable, rows.status.batch) == ("fails", "drop", "skipped")


@pytest.mark.parametrize(("size", "fate"), [(1000, "overflows"), (1e-5, "vanishes")])
def test_a_norm_that_float16_cannot_hold(size, fate):
    text = f"""g (float[batch,4] x) => (float[batch,4] y) <float size = {{{size}}}, int64[1] last = {{-1}}> {{
        [scale] h = Mul(x, size) [square] s = Mul(h, h) [mean] m = ReduceMean(s, last) [root] r = Sqrt(m)
        [divide] y = Div(h, r) }}"""
    result = check(parse(text), properties="float16")
    (row,) = result.findings.itertuples()
    assert result and (row.status, row.node) == ("risk", "square") and fate in row.detail
    assert result.keep_float32 == ["square", "mean", "root"] and str(result.keep_float32) in row.detail
    assert result["float16"].verdict == "mismatch"


def test_a_mask_is_no_overflow():
    assert finding(encoder(), "float16").status == "holds"


@pytest.mark.parametrize(("weight", "status"), [(127, "risk"), (63, "holds")])
@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, s, u) [layer] r = QLinearMatMul(q, s, u, w, s, i, big, u) y = Cast<to = 1>(r)",
        *(
            f"q = QuantizeLinear(x, s, {zero}) d = DequantizeLinear(q, s, {zero}) "
            "e = DequantizeLinear(w, s, i) [layer] y = MatMul(d, e)"
            for zero in "ui"
        ),
    ],
    ids=["qoperator", "qdq", "qdq_int8"],
)
def test_saturation(body, weight, status):
    text = f"""g (float[1,2] x) => (float[1,1] y)
        <float s = {{1}}, float big = {{500}}, uint8 u = {{0}}, int8 i = {{0}}> {{ {body} }}"""
    made = model(text, w=np.full((2, 1), weight, np.int8))
    row = finding(made, "saturation", inputs={"x": np.full((1, 2), 255, np.float32)})
    assert row.status == status
    if status == "risk":  # 2 × 255 × 127 is clamped to 32,767.
        assert row.node == "layer" and "3.2e+04" in row.detail and "reduce_range" in row.detail


def test_a_convolution_saturates():
    text = """g (float[1,2,3,3] x) => (y) <float s = {1}, uint8 u = {0}, int8 i = {0}> {
        q = QuantizeLinear(x, s, u) d = DequantizeLinear(q, s, u) e = DequantizeLinear(w, s, i)
        [layer] y = Conv<pads = [1, 1, 1, 1]>(d, e) }"""
    made = model(text, w=np.full((4, 2, 3, 3), 127, np.int8))
    assert finding(made, "saturation", ranges={"x": (200, 255)}).node == "layer"


def test_an_optimizer_that_changes_the_result():
    text = """g (float[1,4] x) => (float[1,4] y) <float s = {0.5}, float t = {0.01}, uint8 o = {0}> {
        q = QuantizeLinear(x, s, o) d = DequantizeLinear(q, s, o)
        r = QuantizeLinear(d, t, o) e = DequantizeLinear(r, t, o) y = Neg(e) }"""
    row = finding(parse(text), "optimizers")
    assert row.status == "fails" and row.node in tuple("qdre") and "DoubleQDQPairsRemover" in row.detail


def test_another_engine_has_no_levels():
    rows = check(encoder(1), runtime="reference").findings.set_index("property")
    assert (rows.status.optimizers, rows.node.padding) == ("skipped", "softmax1")


def test_all_of_the_samples_count():
    text = "g (float[batch,4] x) => (float[batch,4] y) { [square] y = Mul(x, x) }"
    data = ({"x": np.full((2, 4), size, np.float32)} for size in (1, 2, 3, 4, 300))
    result = check(parse(text), inputs=data, runtime=Runtime("all"))
    assert result.keep_float32 == ["square"] and "5 samples" in repr(result)


def test_bad_input():
    with pytest.raises(OptionError, match="padding"):
        check(encoder(), properties="paddings")
    with pytest.raises(OptionError, match="no option of check"):
        check(encoder(), runtime_b=onnxlab.Runtime())
    lookup = model("g (int64[n,1] i) => (float[n,1,4] y) { y = Gather(w, i) }", w=SQUARE)
    with pytest.raises(RunError, match="Check the data"):
        check(lookup, inputs={"i": np.array([[9]])})


@pytest.mark.parametrize("order", ["0, 1, 2, 3", "1, 0, 2, 3", "1, 2, 0, 3"])
@pytest.mark.parametrize(("axis", "status"), [(1, "holds"), (0, "fails")])
def test_an_output_may_merge_the_rows_with_other_axes(order, axis, status):
    text = f"""g (float[batch,2,3,4] x) => (float[?,4] y) <int64[2] flat = {{-1, 4}}>
        {{ [mix] s = Softmax<axis = {axis}>(x) t = Transpose<perm = [{order}]>(s) y = Reshape(t, flat) }}"""
    row = finding(parse(text), "batch")
    assert (row.status, row.node) == (status, "mix" * (status == "fails"))


def test_an_output_that_is_left_out_is_named():
    text = "g (float[batch,4] x) => (float[batch,4] y, float[1,1] loss) { y = Relu(x) loss = ReduceMean(x) }"
    assert "left out: 'loss'" in finding(parse(text), "batch").detail


def test_data_without_padding_hides_no_mix_up_of_the_masks():
    text = """g (float[batch,length] x, int64[batch,length] attention_mask) => (float[batch,length] y)
        <int64[1] zero = {0}, int64[1] one = {1}>
        { [first] m = Slice(attention_mask, zero, one) f = Cast<to = 1>(m) y = Mul(x, f) }"""
    data = {"x": SQUARE, "attention_mask": np.ones((4, 4), np.int64)}
    assert finding(parse(text), "batch", inputs=data).node == "first"


def test_a_recurrent_layer_that_takes_the_batch_for_time():
    text = (
        "g (float[batch,time,4] x) => (float[batch,1,time,4] y) { [rnn] y = RNN<hidden_size = 4>(x, w, w) }"
    )
    assert finding(model(text, w=SQUARE[None]), "batch").node == "rnn"


@pytest.mark.parametrize("real", ["mask", "inverse"])
@pytest.mark.parametrize(("read", "status"), [("x", "fails"), ("blanked", "holds")])
def test_a_convolution_that_reads_the_padding(real, read, status):
    text = f"""g (float[batch,2,length] x, bool[batch,length] mask) => (float[batch,2,length] y)
        <int64[1] one = {{1}}, float zero = {{0}}> {{
        inverse = Not(mask) spread = Unsqueeze({real}, one) blanked = Where(spread, x, zero)
        c = Conv<pads = [1, 1]>({read}, w) y = Where(spread, c, zero) }}"""
    assert finding(model(text, w=SQUARE[:3].reshape(2, 2, 3)), "padding").status == status


def test_a_frozen_size_is_not_blamed_on_the_batch():
    text = "g (float[batch,length] x) => (float[batch,length] y) <int64[2] twice = {1, 2}>"
    detail = finding(parse(text + "{ y = Tile(x, twice) }"), "sizes").detail
    assert "'batch' =" not in detail and "with length =" in detail


@pytest.mark.parametrize(
    ("op", "size", "node"), [("Div", 1e6, "apply"), ("Min", 1e6, ""), ("Add", 1e-12, "")]
)
def test_a_constant_that_float16_cannot_hold(op, size, node):
    text = f"g (float[batch,4] x) => (float[batch,4] y) <float c = {{{size}}}> {{ [apply] y = {op}(x, c) }}"
    row = finding(parse(text), "float16")
    assert (row.status, row.node) == ("risk" if node else "holds", node)


@pytest.mark.parametrize("seed", range(6))
def test_a_maximum_that_takes_in_the_padding(seed):
    text = """g (float[batch,length] x, int64[batch,length] attention_mask) => (float[batch,length] y)
        { [peak] top = ReduceMax(x) m = Cast<to = 1>(attention_mask) d = Sub(x, top) y = Mul(d, m) }"""
    row = finding(parse(text), "padding", seed=seed)
    assert (row.status, row.node) == ("fails", "peak")
