"""Upgrading and folding an early version of an operator give what ONNX Runtime gives, or are refused."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support import parse

from onnxlab import Graph, ModelError

IMAGE = "float[1,2,7,9]"
WEIGHTS = """<float[4] down = {1,1,0.6,0.75}, float[4] up = {1,1,1.7,2.5}, float[4] mixed = {1,1,0.6,1.7},
    int64[1,2] at = {2,0}, int64 depth = {3},
    float[0] none = {}, int64[4] sizes = {1,2,4,5}, float[2] two = {0.5,2}, float[1] one = {1.5},
    float[2,4] boxes = {0.5,1,6,5, 2,2,4,6.5}, int64[2] batch = {0,0}, float[1,2] new = {8,9},
    float[1,2,2,2] grid = {-0.9,0.3,0.2,0.5,1.1,-0.2,0.7,0.7}, int64[3] hot = {1,0,2}>"""
# The opset, the type of `x`, and the nodes.
CASES = [
    *(
        (10, IMAGE, f'y = Resize<mode="{m}">(x, {s})')
        for m in ("nearest", "linear")
        for s in ("down", "up", "mixed")
    ),
    (10, IMAGE, "s = Abs(mixed) y = Resize(x, s)"),
    (10, "uint8[1,2,7,9]", "y = Resize(x, down)"),
    *((9, IMAGE, f'y = Upsample<mode="{mode}">(x, up)') for mode in ("nearest", "linear")),
    *(
        (7, IMAGE, f'y = Upsample<mode="{mode}", scales=[1.0,1.0,1.7,2.5]>(x)')
        for mode in ("nearest", "linear")
    ),
    (11, IMAGE, "y = Resize(x, none, none, sizes)"),
    (11, IMAGE, 'y = Resize<mode="cubic">(x, none, mixed)'),
    *(
        (11, IMAGE, f"y = {op}{axis}(x)")
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ("", "<axis=-2>", "<axis=3>")
    ),
    *((7, f"{kind}[2,3]", "y = Clip<min=0.2>(x)") for kind in ("float", "float16")),
    *(
        (10, f"{kind}[2,3]", "y = Pad<pads=[0,1,1,-1], value=2.0>(x)")
        for kind in ("float", "float16", "double")
    ),
    (10, "float[2,3]", 'y = Pad<pads=[0,1,0,1], mode="reflect">(x)'),
    (7, "float[2,3]", "y, unused = Dropout(x)"),
    (10, "float[2,3]", "y, unused = Dropout(x)"),
    (11, "float[2,3]", "y = Unsqueeze<axes=[2,0]>(x)"),
    (11, "float[1,3,0]", "y = Softmax(x)"),
    (11, "float[1,3,1]", "y = Squeeze(x)"),
    (9, "float[1,3]", "y = Scatter<axis=1>(x, at, new)"),
    (9, "float[4,5]", "y = Slice<starts=[1,-3], ends=[100,-1]>(x)"),
    (9, "float[4,5]", "y, where = TopK<k=2, axis=0>(x)"),
    (9, "float[2]", "y = OneHot(hot, depth, x)"),
    (13, "float[6,2]", "a, y, b = Split(x)"),
    (11, "float[6,2]", "y = ReduceSum<keepdims=0>(x)"),
    (13, "float[6,2]", "y = ReduceMax<axes=[-1]>(x)"),
    (10, IMAGE, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, batch)"),
    (10, IMAGE, 'y = RoiAlign<mode="max", sampling_ratio=2>(x, boxes, batch)'),
    (16, IMAGE, 'y = GridSample<mode="bicubic">(x, grid)'),
    (16, IMAGE, "y = GridSample(x, grid)"),
    *(
        (11, IMAGE, f"y = {op}<kernel_shape=[2,3], strides=[2,4], ceil_mode=1{more}>(x)")
        for op, more in [
            ("MaxPool", ""),
            ("AveragePool", ""),
            ("AveragePool", ", pads=[1,1,1,1]"),
            ("AveragePool", ", count_include_pad=1"),
            ("AveragePool", ", count_include_pad=1, pads=[0,1,1,1]"),
        ]
    ),
    (
        11,
        IMAGE,
        'y = AveragePool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_LOWER", count_include_pad=1>(x)',
    ),
    (11, IMAGE, "y = LpPool<kernel_shape=[2,2], pads=[1,1,0,0], p=3>(x)"),
    (7, IMAGE, "y = BatchNormalization(x, two, two, two, two)"),
    (17, "float[2,4,3,1]", "y = DFT(x)"),
    (17, "float[2,4,3,1]", "y = DFT<axis=2, onesided=1>(x)"),
    (10, "float[2,3]", "y = QuantizeLinear(x, one)"),
]
REFUSED = {
    "Resize": (
        11,
        IMAGE,
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, mixed)',
    ),
    "BatchNormalization": (7, "float[3,2]", "y = BatchNormalization<spatial=0>(x, two, two, two, two)"),
    "GroupNormalization": (18, IMAGE, "y = GroupNormalization<num_groups=1>(x, one, one)"),
    "Dropout": (10, "float[2]", "kept, y = Dropout(x)"),
    "Scan": (
        8,
        "float[1,3,2]",
        "y = Scan<num_scan_inputs=1, body = b (float[2] i) => (float[2] o) { o = Neg(i) }>(, x)",
    ),
}


def build(opset, kind, nodes):
    model = parse(f"""<ir_version: 7, opset_import: ["": {opset}]>
        g ({kind} x) => (float y) {WEIGHTS} {{ {nodes} }}""")
    model.graph.output[0].ClearField("type")
    declared = model.graph.input[0].type.tensor_type
    values = np.random.default_rng(0).uniform(0, 9, [size.dim_value for size in declared.shape.dim])
    return model, (values / (1 if "int" in kind else 9)).astype(
        onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    )


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(["y"], {"x": x})[0]


@pytest.mark.parametrize(("opset", "kind", "nodes"), CASES)
def test_an_upgrade_computes_the_same(opset, kind, nodes):
    model, x = build(opset, kind, nodes)
    graph = Graph(model)
    try:
        graph.upgrade_opset(21)
    except ModelError as error:
        assert "AveragePool" in nodes and "Upgrade onnxruntime" in str(error)
        return
    found, expected = run(graph.to_onnx(), x), run(model, x)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("op", REFUSED)
def test_what_has_no_later_equal_is_refused_by_name(op):
    with pytest.raises(ModelError, match=op):
        Graph(build(*REFUSED[op])[0]).upgrade_opset(21)


@pytest.mark.parametrize(("opset", "kind", "nodes"), [case for case in CASES if "Dropout" not in case[2]])
def test_a_constant_has_the_value_that_the_runtime_computes(opset, kind, nodes):
    model, x = build(opset, kind, nodes)
    expected = run(model, x)
    del model.graph.input[:]
    model.graph.initializer.append(numpy_helper.from_array(x, "x"))
    np.testing.assert_array_equal(Graph(model).value("y"), expected, strict=True)
