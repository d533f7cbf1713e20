"""Weights have figures also when they are transposed, packed or blocked."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support import parse, real_pairs
from support.weighted import cnn

from onnxlab import diff
from onnxlab.graph import as_model
from onnxlab.graph.ops.packing import unpack

RANDOM = np.random.default_rng(0)


def layer(node, weight, **others):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = parse(f"{header} g (float[48,48] x) => (float[48,?] y) {{ y = {node} }}")
    for name, values in {"w": weight, **others}.items():
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


@pytest.mark.parametrize("columns", [20, 48])
def test_a_transposed_weight_is_turned_back(columns):
    w = RANDOM.normal(size=(48, columns)).astype(np.float32)
    (row,) = diff(layer("MatMul(x, w)", w), layer("Gemm<transB=1>(x, w)", 1.01 * w.T)).weights.itertuples()
    assert row.rel_l2 == pytest.approx(0.01, 1e-3) and "transposed" in row.detail


def test_a_transposition_that_nothing_makes_up_for_keeps_its_large_figures():
    w = RANDOM.normal(size=(48, 48)).astype(np.float32)
    (row,) = diff(layer("MatMul(x, w)", w), layer("MatMul(x, w)", w.T.copy())).weights.itertuples()
    assert row.rel_l2 > 1 and row.detail == "transposed, equal values, but read in the same way"


@pytest.mark.parametrize("columns", [20, 48])
@pytest.mark.parametrize("zero_points", [False, True])
def test_matmul_nbits_is_unpacked_as_the_runtime_does(columns, zero_points):
    others = {"s": RANDOM.uniform(0.1, 1, (columns, 2)).astype(np.float32)}
    if zero_points:
        others["z"] = RANDOM.integers(0, 256, (columns, 1), np.uint8)
    node = f"com.microsoft.MatMulNBits<K=48, N={columns}, bits=4, block_size=32>(x, w, {', '.join(others)})"
    packed = layer(node, RANDOM.integers(0, 256, (columns, 2, 16), np.uint8), **others)
    session = onnxruntime.InferenceSession(packed.SerializeToString())
    (real,) = session.run(None, {"x": np.eye(48, dtype=np.float32)})
    integers, coding = unpack(as_model(packed).main.consumers["w"][0], "w")
    np.testing.assert_allclose(coding.dequantize(integers).T, real, atol=1e-5)
    row = diff(layer("MatMul(x, w)", real), packed).weights.iloc[0]
    assert row.rel_l2 < 1e-6 and "unpacked" in row.detail


def test_blocked_weights_are_put_back_in_order(tmp_path):
    onnx.save(cnn(), tmp_path / "a.onnx")
    real_pairs.blocked(tmp_path / "a.onnx", tmp_path / "b.onnx")
    weights = diff(tmp_path / "a.onnx", tmp_path / "b.onnx").weights
    assert weights.set_index("name_a").rel_l2[["w0", "w1", "w2", "w3"]].tolist() == [0] * 4
