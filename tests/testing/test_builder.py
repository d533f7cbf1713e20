import inspect

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxlab import Graph, ModelError, OptionError, compare
from onnxlab.testing import ModelBuilder


def run(builder):
    model = builder.build()
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, builder.feeds)


def test_inputs_and_initializers():
    b = ModelBuilder()
    x, given = b.input([2, 50], low=3, high=4), b.input(data=[[1.0], [2.0]])
    flags = b.node("And", b.input([50], bool), b.initializer(shape=[50], dtype=bool))
    total = b.node("Sum", x, given, b.initializer(10.0), b.initializer(shape=[50], low=0, high=1e-9))
    b.output(b.node("Where", flags, total, b.initializer([0.0])))
    (result,) = run(b)
    assert 3 <= b.feeds[x].min() < b.feeds[x].max() < 4 and 0 < np.count_nonzero(result) < 100
    np.testing.assert_allclose(result, np.where(result, b.feeds[x] + [[11], [12]], 0), rtol=1e-6)


def test_a_seed_fixes_the_data():
    def data(seed):
        b = ModelBuilder(seed=seed)
        return b.feeds[b.input([4])].tolist()

    assert data(1) == data(1) != data(2)


@pytest.mark.parametrize("shape", [["N", None, 4], None])
def test_symbolic_shapes_and_unknown_ranks_have_no_feed(shape):
    b = ModelBuilder()
    b.output(b.node("Relu", b.input(shape)))
    assert not b.feeds and compare(b, b)


def test_several_outputs_omitted_inputs_and_intermediates():
    b = ModelBuilder(opset=18)
    left, right = b.node("Split", b.input(data=[-1.0, 2.0, 3.0, 4.0]), num_outputs=2, outputs=2)
    declared = b.intermediate(np.float32, [2])
    b.output(b.node("Clip", declared, None, b.initializer(5.0)))
    b.node("Add", left, right, outputs=declared)
    assert run(b)[0].tolist() == [2, 5] and Graph(b).opsets == {"": 18}


@pytest.mark.parametrize("arguments", [(), (128,), (np.int8(-3),), (None, np.int8), (0, np.uint16)])
def test_quantize_and_dequantize(arguments):
    b = ModelBuilder()
    q = b.quantize_linear(b.input(data=[0.26, 1.0]), 0.5, *arguments)
    b.output(b.dequantize_linear(q, 0.5, *arguments[:1]))
    assert run(b)[0].tolist() == [0.5, 1]


def test_int32_is_only_dequantized():
    b = ModelBuilder()
    b.output(b.dequantize_linear(b.input(data=np.int32([[4, 4]])), [0.5, 2], axis=1))
    assert run(b)[0].tolist() == [[2, 8]]
    with pytest.raises(OptionError, match="QuantizeLinear does not take int32"):
        b.quantize_linear(b.input([2]), 0.5, dtype=np.int32)


def test_wrong_quantized_types_are_refused():
    b = ModelBuilder()
    with pytest.raises(OptionError, match="does not take float32"):
        b.dequantize_linear(b.input([2]), 0.5)
    for zero_point in (np.int8(1), 300, 0.5):
        with pytest.raises(OptionError, match="is no uint8"):
            b.dequantize_linear(b.input([2], np.uint8), 0.5, zero_point)


def test_qlinear_operators():
    b = ModelBuilder()
    x = b.input(data=np.full((1, 1, 1, 1), 14, np.uint8))  # 2.0, with scale 0.5 and zero point 10
    conv = b.qlinear_conv(x, 0.5, 10, b.initializer(np.full((1, 1, 1, 1), 3, np.uint8)), 1, 0, 1, 0)
    total = b.qlinear_binary("QLinearAdd", conv, 1, 0, x, 0.5, 10, 2, 1)
    joined = b.qlinear_concat("QLinearConcat", [(conv, 1, 0), (total, 2, 1)], 1, 0, axis=1)
    b.output(b.qlinear_activation("QLinearLeakyRelu", joined, 1, 7, 0.5, 100, alpha=0.5))
    assert run(b)[0].ravel().tolist() == [99, 102]
    with pytest.raises(OptionError, match="QLinearAdd does not take float32"):
        b.qlinear_binary("QLinearAdd", b.input([1]), 1, 0, x, 1, 0, 1, 0)


def test_the_runtime_types_its_own_operators():
    b = ModelBuilder()
    b.output(b.node("Gelu", b.input([3]), domain="com.microsoft"))
    assert run(b)[0].shape == (3,)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda b, x: b.node("MatMul", x, b.initializer(shape=[7, 7])),
        lambda b, x: b.node("Relu", x, colour=3),
        lambda b, x: b.node("Rleu", x),
        lambda b, x: b.node("Add", x, "nothing"),
        lambda b, x: b.node("Add", x, b.initializer([1])),
        lambda b, x: b.node("Gleu", x, domain="com.microsoft"),
        lambda b, x: b.conv(x, b.initializer(shape=[1])),
    ],
)
def test_an_error_points_at_the_line_that_added_the_node(mistake):
    if "conv" in inspect.getsource(mistake) and onnx.__version__.startswith("1.20."):
        pytest.skip("onnx 1.20 does not check the rank of a Conv's weight")
    b = ModelBuilder()
    b.output(b.node("Neg", mistake(b, b.node("Abs", b.input([2, 3])))))
    with pytest.raises(ModelError, match=rf"test_builder\.py:{inspect.getsourcelines(mistake)[1]}: lambda"):
        b.build()


def test_a_model_needs_an_output():
    with pytest.raises(ModelError, match="no output"):
        ModelBuilder().build()


def test_minus_one_is_a_dynamic_size():
    builder = ModelBuilder()
    x = builder.input([-1, 4], data=np.ones((3, 4), np.float32))
    builder.output(builder.node("Add", x, builder.input([-1, 4])), shape=[-1, 4])
    graph = builder.build().graph
    assert not any(value.type.tensor_type.shape.dim[0].HasField("dim_value") for value in graph.input)
    assert builder.feeds[x].shape == (3, 4)
    with pytest.raises(OptionError, match="fixed shape"):
        builder.initializer(shape=[-1, 4])
