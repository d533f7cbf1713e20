"""uint8 × int8 saturation: the computation on any processor, and blame on the one at hand."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from support import parse
from support.real_pairs import quantize

from onnxlab import Runtime, compare, repair
from onnxlab.blame.quantization.saturation import saturation_error

NONE, ALL = Runtime("none"), Runtime("all")
RANDOM = np.random.default_rng(0)
DATA, WEIGHT = RANDOM.integers(0, 256, (9, 33), np.uint8), RANDOM.integers(-128, 128, (33, 20), np.int8)


def error_of_this_processor():
    model = parse("g (uint8[M,K] a, int8[K,N] b) => (int32[M,N] y) { y = MatMulInteger(a, b) }")
    (made,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"a": DATA, "b": WEIGHT})
    return made - DATA.astype(int) @ WEIGHT


SATURATES = error_of_this_processor().any()
needs_saturation = pytest.mark.skipif(not SATURATES, reason="this processor does not saturate")

FORMS = {
    "matmul": ("MatMul(x, w)", (4, 6, 64), (64, 32)),
    "gemm": ("Gemm<transB = 1>(x, w)", (24, 64), (32, 64)),
    "conv": ("Conv<pads = [1,0,1,2], strides = [2,1]>(x, w)", (2, 16, 9, 8), (32, 16, 3, 3)),
    "same": ('Conv<auto_pad = "SAME_UPPER", strides = [2,2]>(x, w)', (2, 3, 10, 9), (32, 3, 3, 3)),
    "groups": ("Conv<group = 2, dilations = [2]>(x, w)", (2, 16, 20), (32, 8, 3)),
}


def pair(folder, kind, form, **options):
    """Uniform weights and data, of which many are near the ends of their range."""
    call, data, weight = FORMS[kind]
    random = np.random.default_rng(0)
    model = parse(f"""g (float{list(data)} x) => (float[{",".join("?" * len(data))}] y)
        {{ [product] p = {call} r = Relu(p) y = Gelu(r) }}""")
    model.graph.initializer.append(numpy_helper.from_array(random.uniform(-1, 1, weight).astype("f"), "w"))
    a, b, feed = folder / "a.onnx", folder / "b.onnx", {"x": random.uniform(-1, 1, data).astype("f")}
    onnx.save(model, a)
    if form == "dynamic":
        quantize_dynamic(a, b, per_channel=True, **options)
    else:
        quantize(a, b, [feed], form, per_channel=True, **options)
    return a, b, feed


def test_the_computation_clamps_each_pair_of_products():
    products = np.pad(DATA[:, :, None].astype(int) * WEIGHT, [(0, 0), (0, 1), (0, 0)])
    pairs = products[:, 0::2] + products[:, 1::2]
    expected = (pairs.clip(-32768, 32767) - pairs).sum(1)
    assert expected.any() and np.array_equal(saturation_error(DATA, WEIGHT), expected)
    assert not saturation_error(DATA, WEIGHT // 2).any()


@needs_saturation
def test_the_computation_is_what_the_processor_does():
    assert np.array_equal(saturation_error(DATA, WEIGHT), error_of_this_processor())


@pytest.mark.parametrize(
    ("kind", "form"),
    [("matmul", "dynamic"), *((kind, form) for kind in FORMS for form in ("qdq", "qoperator"))],
)
def test_saturation_is_named_where_it_happens(kind, form, tmp_path):
    a, b, feed = pair(tmp_path, kind, form)
    result = compare(a, b, inputs=feed, runtime_a=ALL, runtime_b=ALL)
    details = " ".join(result.culprits.detail)
    assert "check its scales" not in details and ("saturation" in details) == SATURATES
    if SATURATES:
        first = result.culprits.iloc[0]
        assert first.node_a == "product" and bool(first.optimizer) == (form == "qdq")
        assert all(
            word in first.detail for word in ("processor", "reduce_range", "uint8 weights", "x64quant")
        )


@pytest.mark.parametrize("form", ["dynamic", "qdq"])
def test_the_remedies_work(form, tmp_path):
    exact = Runtime("all", config={"session.x64quantprecision": "1"})
    for options, runtime in (({"reduce_range": True}, ALL), ({}, exact)):
        a, b, feed = pair(tmp_path, "matmul", form, **options)
        assert compare(a, b, inputs=feed, runtime_b=runtime, max_rel_l2=0.03)


def test_a_wrong_scale_is_not_put_down_to_saturation(tmp_path):
    a, b, feed = pair(tmp_path, "matmul", "dynamic")
    model = onnx.load(b)
    (scale,) = (each for each in model.graph.initializer if each.name == "w_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / 2, scale.name))
    assert "check its scales" in compare(a, model, inputs=feed, runtime_b=NONE).culprits.detail[0]


@needs_saturation
def test_repair_mends_a_product_that_saturates_once_it_is_fused(tmp_path):
    a, b, feed = pair(tmp_path, "matmul", "qdq")
    target = {"inputs": feed, "runtime_a": ALL, "runtime_b": ALL, "max_rel_l2": 0.03}
    mended = repair(a, b, **target)
    assert not compare(a, b, **target) and compare(a, mended.graph, **target) and len(mended.restored) == 1
