from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from support import real_pairs
from support.weighted import with_weights

from onnxlab import Graph, OptionError, compare, repair
from onnxlab.blame.quantization.saturation import saturation_error

MLP = """g (float[N,64] x) => (float[N,64] y) {
    [m0] a = Gemm(x, w0, b0) [t0] b = Tanh(a) [m1] c = Gemm<transB = 1>(b, w1, b1) [t1] d = Tanh(c)
    [m2] y = MatMul(d, w2) }"""
CNN = """g (float[N,8,8,8] x) => (float[N,8,8,8] y) {
    [c0] a = Conv<pads = [1,1,1,1]>(x, w0, b0) [r0] b = Relu(a)
    [c1] c = Conv<pads = [1,1,1,1], group = 8>(b, w1, b1) [r1] d = Relu(c) [c2] y = Conv(d, w2) }"""
SHAPES = {
    MLP: {"w0": (64, 64), "w1": (64, 64), "w2": (64, 64), "b0": (64,), "b1": (64,)},
    CNN: {"w0": (8, 8, 3, 3), "w1": (8, 1, 3, 3), "w2": (8, 8, 1, 1), "b0": (8,), "b1": (8,)},
}
INTEGER_KERNELS = ("QGemm", "QLinear", "Integer", "DynamicQuantizeMatMul", "MatMulNBits")


def rows(count, text=MLP, seed=0):
    shape = (count, 64) if text == MLP else (count, 8, 8, 8)
    return {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)}


def model(text=MLP, **edits):
    """Each of the `edits` is a function that changes a weight in place."""
    made = with_weights(text, SHAPES[text])
    for tensor in (each for each in made.graph.initializer if each.name in edits):
        edits[tensor.name](values := numpy_helper.to_array(tensor).copy())
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return made


def first_times(factor, axis=0):
    def edit(values):
        np.moveaxis(values, axis, 0)[0] *= factor

    return edit


def with_outlier(values):
    values[0, 0] = 12


def quantized(a, folder, form, feed, **options):
    onnx.save(a, folder / "float.onnx")
    if form == "dynamic":
        quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", **options)
    else:
        real_pairs.quantize(folder / "float.onnx", folder / "int8.onnx", [feed], form, **options)
    return onnx.load(folder / "int8.onnx")


def error(a, b, feed):
    """In plain ONNX Runtime."""
    x, y = (onnxruntime.InferenceSession(each.SerializeToString()).run(None, feed)[0] for each in (a, b))
    return np.linalg.norm(x - y) / np.linalg.norm(x)


def integer_kernels(proto, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    ops = [node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node]
    weighted = (op for op in ops if any(word in op for word in ("Gemm", "MatMul", "Conv")))
    return Counter(any(word in op for word in INTEGER_KERNELS) for op in weighted)


def mended_to(share, a, b, feed, folder):
    """The rows of `restored`, once the model has been checked on other data, and for its kernels."""
    mended = repair(a, b, inputs=feed, max_rel_l2=share * error(a, b, feed), holdout=0)
    assert mended, mended.reason
    proto, pruned = mended.graph.to_onnx(), Graph(mended.graph.to_onnx())
    onnx.checker.check_model(proto, full_check=True)
    pruned.remove_unused()
    assert pruned.to_onnx() == proto
    other = {"x": np.random.default_rng(9).permutation(feed["x"]) * np.float32(-1)}
    assert error(a, proto, other) < 1.3 * share * error(a, b, other)
    assert proto.ByteSize() - b.ByteSize() == pytest.approx(mended.steps["bytes"].iloc[-1], abs=200)
    assert integer_kernels(proto, folder) == integer_kernels(b, folder)
    return mended.restored


@pytest.mark.parametrize("form", ["dynamic", "qdq", "qoperator"])
def test_a_large_channel_gets_a_scale_of_its_own(form, tmp_path):
    a, feed = model(w1=with_outlier), rows(64)
    found = mended_to(0.5, a, quantized(a, tmp_path, form, feed, reduce_range=True), feed, tmp_path)
    assert len(found) == 1 and found.how[0].startswith("per-channel") and found["bytes"][0] < 600


@pytest.mark.parametrize("form", ["dynamic", "qdq", "qoperator"])
def test_a_depthwise_convolution_gets_a_scale_for_each_channel(form, tmp_path):
    def shrunk(values):
        values[1:] /= 40

    def grown(values):
        values[:, 1:] *= 40

    a, feed = model(CNN, w1=shrunk, b1=shrunk, w2=grown), rows(16, CNN)
    a.graph.initializer[1].CopyFrom(with_dead_first_channel(a.graph.initializer[1]))
    # ConvInteger takes int8 weights only in later runtimes.
    options = {"weight_type": QuantType.QUInt8} if form == "dynamic" else {}
    b = quantized(a, tmp_path, form, feed, reduce_range=True, **options)
    found = mended_to(0.7, a, b, feed, tmp_path)
    assert "per-channel" in found.set_index("node_a").how["c1"] and "restored" not in set(found.how)


def with_dead_first_channel(tensor):
    """After the Relu before it, a kernel that is all negative makes nothing, so the results stay small."""
    values = numpy_helper.to_array(tensor).copy()
    values[0] = -np.abs(values[0]) - 1
    return numpy_helper.from_array(values, tensor.name)


@pytest.mark.parametrize("text", [MLP, CNN], ids=["MLP", "CNN"])
@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_ranges_that_clip_are_taken_from_the_data(form, text, tmp_path):
    a, feed = model(text), rows(64, text)
    b = quantized(a, tmp_path, form, {"x": feed["x"] / 8}, reduce_range=True, per_channel=True)
    found = mended_to(0.15, a, b, feed, tmp_path)
    assert "activation range" in set(found.how) and found["bytes"].sum() < 1000
    assert "activation range" not in set(repair(a, b, max_rel_l2=0.3).restored.how)


@pytest.mark.parametrize("form", ["dynamic", "qdq"])
def test_outliers_move_into_the_weights(form, tmp_path):
    a, feed = model(w0=first_times(1 / 60)), rows(64)
    feed["x"][:, 0] *= 60
    found = mended_to(
        0.3, a, quantized(a, tmp_path, form, feed, reduce_range=True, per_channel=True), feed, tmp_path
    )
    assert found.node_a.tolist() == ["m0"] and "outliers moved" in found.how[0]


@pytest.mark.parametrize("form", ["dynamic", "qdq"])
def test_a_term_that_is_huge_on_both_sides_stays_in_floats(form, tmp_path):
    text = "g (float[N,128] x) => (float[N,96] y) { [m] h = MatMul(x, w) y = Tanh(h) }"
    a = with_weights(text, {"w": (128, 96)})
    weight = numpy_helper.to_array(a.graph.initializer[0]).copy()
    weight[0] *= 300
    a.graph.initializer[0].CopyFrom(numpy_helper.from_array(weight, "w"))
    feed = {"x": np.random.default_rng(0).standard_normal((256, 128), np.float32)}
    feed["x"][:, 0] = np.where(np.arange(256) % 16, 0, 300)
    options = {"extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]}} if form == "qdq" else {}
    b = quantized(a, tmp_path, form, feed, reduce_range=True, op_types_to_quantize=["MatMul"], **options)
    mended = repair(a, b, inputs=feed, max_rel_l2=0.03, holdout=0)
    assert (
        mended
        and mended.restored.how[0].endswith("outliers in float")
        and mended.steps["bytes"].iloc[-1] < 3000
    )
    assert error(a, mended.graph.to_onnx(), feed) < 0.03 < error(a, b, feed) / 10
    assert integer_kernels(mended.graph.to_onnx(), tmp_path)[True] == 1


def test_fresh_weights_cannot_saturate(tmp_path):
    def all_alike_but_one(values):
        values[:] = np.sign(values) / 8
        with_outlier(values)

    a, feed = model(w2=all_alike_but_one), rows(64)
    b = quantized(a, tmp_path, "dynamic", feed, op_types_to_quantize=["MatMul"], reduce_range=True)
    mended = repair(a, b, inputs=feed, max_rel_l2=0.7 * error(a, b, feed), holdout=0)
    assert mended and "restored" not in set(mended.restored.how)
    stored = map(numpy_helper.to_array, mended.graph.to_onnx().graph.initializer)
    matrices = [each for each in stored if each.dtype == np.int8 and each.ndim == 2]
    assert max(np.abs(each).max() for each in matrices) > 64
    assert not any(saturation_error(np.full((1, 64), 255, np.uint8), each).any() for each in matrices)


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize(
    ("share", "how"), [(0.7, "error-aware rounding"), (0.1, "8 bits")], ids=["rounding", "8 bits"]
)
def test_four_bits(share, how, is_symmetric, tmp_path):
    pytest.importorskip("onnx_ir")
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    text = "g (float[N,200] x) => (float[N,96] y) { [m] y = MatMul(x, w) }"
    a, draw = with_weights(text, {"w": (200, 96)}), np.random.default_rng(0)
    feed = {"x": (draw.normal(size=(512, 20)) @ draw.normal(size=(20, 200))).astype(np.float32)}
    quantizer = MatMulNBitsQuantizer(
        with_weights(text, {"w": (200, 96)}), block_size=64, is_symmetric=is_symmetric
    )
    quantizer.process()
    assert mended_to(share, a, quantizer.model.model, feed, tmp_path).how.tolist() == [how]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    a = model(w1=with_outlier)
    return a, quantized(a, tmp_path_factory.mktemp("pair"), "dynamic", None, reduce_range=True)


@pytest.mark.parametrize("batch_size", [10, None])
def test_a_quarter_of_the_rows_is_held_out(pair, batch_size):
    mended = repair(*pair, inputs=rows(400), batch_size=batch_size, require="top1 >= 0.9")
    assert mended and mended.comparison.scores.rows.tolist() == [100]
    held, searched = mended.comparison.scores["mean"][0], mended.steps.figure.iloc[-1]
    assert f"{round(100 * held)} of 100 predictions agree" in mended.reason
    assert f"100 rows held out; on the 300 that the search used, top1 is {searched:.6g}" in mended.reason
    assert mended.times.model.tolist() == ["A", "B", "mended"] and " for B and " in mended.reason


def test_a_target_that_fails_on_the_rows_held_out_is_not_met():
    """B is wrong for a large value, which only one row that is held out has."""
    text = """g (float[N,4] x) => (y) <float top = {{50}}>
        {{ [first] p = {}(x) e = Sqrt(p) s = Mul(e, e) c = {} y = Neg(c) }}"""
    a = with_weights(text.format("Relu", "Min(s, top)"), {})
    b = with_weights(text.format("Abs", "Identity(s)"), {})
    data = {"x": np.random.default_rng(0).standard_normal((40, 4), np.float32)}
    data["x"][20] = 99
    mended = repair(a, b, inputs=data, batch_size=10)
    assert not mended and "misses the target on rows that the search has not seen" in mended.reason
    assert mended.restored.node_a.tolist() == ["first"] and mended.steps.passes.iloc[-1]
    assert repair(a, b, inputs=data, batch_size=10, holdout=0)


def test_the_steps_are_a_frontier_with_their_real_figures(tmp_path):
    layers = " ".join(f"m{n} = MatMul(t{n}, w{n}) t{n + 1} = Tanh(m{n})" for n in range(8))
    a = with_weights(f"g (float[N,64] t0) => (t8) {{ {layers} }}", {f"w{n}": (64, 64) for n in range(8)})
    b, data = quantized(a, tmp_path, "dynamic", None, reduce_range=True), {"t0": rows(128)["x"]}
    options = {"inputs": data, "batch_size": 2}
    limit = compare(a, b, **options).samples.rel_l2.max() / 3
    mended = repair(a, b, **options, max_rel_l2=limit, holdout=0)
    steps = mended.steps
    assert len(steps) > 3 and steps.figure.is_monotonic_decreasing and steps["bytes"].is_monotonic_increasing
    assert compare(a, mended.at(2), **options).samples.rel_l2.max() == pytest.approx(steps.figure[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": 1}, "holdout is 1"),
        ({"holdout": "25%"}, "holdout is '25%'"),
        ({"holdout": 0.5}, "two or more samples of your own"),
        ({"requantize": "no"}, "requantize is 'no'"),
    ],
)
def test_bad_options_say_why(pair, options, message):
    with pytest.raises(OptionError, match=message):
        repair(*pair, **options)
