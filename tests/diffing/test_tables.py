"""What the tables of a diff say."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import parse

from onnxlab import Graph, ModelError, diff, examples
from onnxlab.alignment import align
from onnxlab.diffing.report import headline
from onnxlab.graph import as_model
from onnxlab.graph.ops.quantization import quantization

TABLES = ("summary", "validity", "nodes", "weights", "interface", "metadata", "regions", "changes", "blocks")


def model(body, weights="float k = {2}"):
    return parse(f"g (float[2] x, float[2] z) => (float[2] y) <{weights}> {{ {body} }}")


def differing(a, b):
    nodes = diff(a, b).nodes
    return [(row.status, row.detail) for row in nodes.itertuples() if row.status not in ("same", "renamed")]


@pytest.mark.parametrize(
    ("a", "b", "status", "detail"),
    [
        ("y = Softmax<axis = 1>(x)", "y = Softmax(x)", "changed", "axis: 1 → -1"),
        ("y = Elu<alpha = 0.1>(x)", "y = Elu(x)", "changed", "alpha: 0.1 → 1.0"),
        ("y = Cast<to = 1>(x)", "y = Cast<to = 10>(x)", "changed", "to: float32 → float16"),
        ("y = Relu(x)", "y = Tanh(x)", "changed", "operator: Relu → Tanh"),
        ("y = Identity(x)", "y = Mul(x, k)", "changed", "operator: Identity → Mul"),
        ("y = Sub(x, z)", "y = Sub(z, x)", "changed", "inputs swapped"),
        ("y = Relu(x)", "y = Relu(z)", "changed", "input 0 rewired: x → z"),
        ("y = Sub(x, x)", "y = Sub(x, z)", "changed", "input 1 rewired: x → z"),
        ("y = Clip(x, k, k)", "y = Clip(x, k)", "changed", "input 2 removed"),
        ("y = Clip(x)", "y = Clip(x, k)", "changed", "input 1 added"),
        (
            "y = Mul(x, k)",
            "c = Constant<value_float = 3.0>() y = Mul(c, x)",
            "reweighted",
            "input 1: 2.0 → 3.0",
        ),
        ("y = Relu(x)", "n = Neg(x) y = Relu(n)", "added", ""),
        ("p = Exp(x) y = Relu(p)", "y = Exp(x)", "removed", ""),
    ],
)
def test_one_edit_is_one_row(a, b, status, detail):
    assert differing(model(a), model(b)) == [(status, detail)]


def test_a_detail_stays_short():
    a, b = (model(f"y = Concat<axis = 0>({', '.join(name * 100)})") for name in "xz")
    ((_, detail),) = differing(a, b)
    assert detail.startswith("input 0 rewired: x → z; input 1 rewired") and detail.endswith("; and 93 more")


def test_a_change_in_a_branch_is_named_with_its_scope():
    text = """g (float[8] x, bool c) => (float[8] y) {
        r = If(c) <then_branch = t () => (float[8] p) { p = Neg(x) },
        else_branch = e () => (float[8] q) { q = Abs(x) }> y = Exp(r) }"""
    result = diff(parse(text), parse(text.replace("Abs", "Relu")))
    (row,) = result.nodes[result.nodes.status != "same"].itertuples()
    assert (row.output_a, row.scope, row.region) == ("q", "r/else_branch", 0)
    assert ("r", "r") in result._alignment.tensors


def test_a_folded_batch_norm_is_one_region():
    ports = "g (float[1,1,4,4] x) => (float[1,1,4,4] y)"
    a = parse(f"""{ports} <float[1,1,1,1] w = {{0.7}}, float[1] s = {{3}}, float[1] o = {{0.1}}>
        {{ c = Conv(x, w) y = BatchNormalization(c, s, o, o, s) }}""")
    b = parse(f"{ports} <float[1,1,1,1] v = {{1.05}}, float[1] b = {{-0.65}}> {{ y = Conv(x, v, b) }}")
    result = diff(a, b)
    assert result.regions.to_numpy().tolist() == [[0, "Conv, BatchNormalization → Conv", 2, 1, ""]]
    assert result._alignment.tensors == [("x", "x"), ("y", "y")]


def test_interface_and_metadata():
    a = parse("g (float[N,2] x, int64[1] k) => (float[N,2] y) { y = Abs(x) }")
    b = parse(
        '<ir_version: 10, opset_import: ["": 20]> g (double[1,2] x) => (float[N,2] out) { out = Abs(x) }'
    )
    helper.set_model_props(b, {"author": "me"})
    result = diff(a, b)
    assert list(result.interface.status) == ["changed", "removed", "renamed"]
    assert result.interface.detail[0] == "type: float32 → float64; shape: N×2 → 1×2"
    statuses = dict(zip(result.metadata.field, result.metadata.status, strict=True))
    assert (statuses["opset ai.onnx"], statuses["property author"]) == ("changed", "added")
    assert result.summary.loc["inputs"].tolist() == [0, 2, 1]
    assert headline(result.outline).text.endswith("opset ai.onnx 21 → 20; inputs or outputs differ")


def weighted(values, body="y = Mul(x, w)", **others):
    result = model(body)
    del result.graph.initializer[:]
    result.graph.initializer.extend(
        numpy_helper.from_array(v, name) for name, v in {"w": values, **others}.items()
    )
    return result


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        ([0.1, 1], [0.1, 1], "rounding only"),
        ([0.5, 1], [0.5, 1], "equal values"),
        ([1e9, 1], [65504, 1], "1 clamped"),
        ([-3e38, 1e-12], [-1e4, 1e-7], "2 clamped"),
        ([1e-12, 1], [0, 1], "1 flushed to zero"),
        ([1e9, 1], [np.inf, 1], "1 made non-finite"),
        ([0.1, 1], [0.11, 1], "1 differ by more than rounding"),
    ],
)
def test_what_float16_did_to_a_weight(a, b, words):
    a, b = weighted(np.float32(a)), weighted(np.float16(b))
    assert diff(a, b).weights.detail[0] == f"float32 → float16; {words}"
    assert diff(b, a).weights.detail[0] == f"float16 → float32; {words}"


@pytest.mark.parametrize(
    ("attributes", "scale", "spread"),
    [
        ("", 0.1, lambda scale: scale),
        ("<axis = 0>", [0.1, 0.2], lambda scale: scale[:, None]),
        ("<axis = -1>", [0.1, 0.2, 0.3, 0.4], lambda scale: scale),
        ("<axis = 1, block_size = 2>", [[0.1, 0.2], [0.3, 0.4]], lambda scale: scale.repeat(2, axis=1)),
    ],
)
def test_quantized_weights_are_dequantized(attributes, scale, spread):
    values, scale = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32), np.float32(scale)
    stored = (np.round(values / spread(scale)) + 100).astype(np.uint8)
    body = f"d = DequantizeLinear{attributes}(w, s, zero) y = Mul(x, d)"
    b = weighted(stored, body, s=scale, zero=np.full(scale.shape, 100, np.uint8))
    row = diff(weighted(values), b).weights.iloc[0]
    assert row.detail == "float32 → uint8; dequantized, rounding only"
    assert row.max_abs == pytest.approx(np.abs((stored - 100.0) * spread(scale) - values).max())


def test_quantization_is_found_around_a_tensor():
    body = "q = QuantizeLinear(x, s, zero) t = Transpose(q) y = DequantizeLinear(t, s, zero)"
    quantized = as_model(model(body, "float s = {0.5}, uint8 zero = {3}"))
    assert [tuple(quantization(quantized, name)) for name in "qt"] == [(0.5, 3, None, 0)] * 2
    assert quantization(quantized, "x") is None and quantization(quantized, "y") is None


def test_weights_of_integer_matmuls_differ_by_rounding():
    table = diff(a := examples.transformer(), examples.scrambled(examples.quantized(a))).weights
    assert (
        table[table.status == "changed"].detail.tolist()
        == ["float32 → int8; dequantized, rounding only"] * 12
    )


def test_columns_and_dtypes_do_not_depend_on_the_content():
    empty = parse("g () => () {}")
    bare, full = diff(empty, empty), diff(examples.yolo(), examples.quantized(examples.yolo()))
    assert bare.identical
    for name in TABLES:
        assert getattr(bare, name).dtypes.to_dict() == getattr(full, name).dtypes.to_dict(), name
    assert (full.nodes.region.isna() == full.nodes.status.isin(["same", "renamed"])).all()


def test_layers_that_share_a_quantizer_are_counted_one_by_one():
    changes = diff(a := examples.transformer(), b := examples.scrambled(examples.quantized(a))).changes
    assert changes[["count", "kind", "nodes_a", "nodes_b"]].to_numpy().tolist() == [
        [12, "MatMul → DynamicQuantizeLinear, MatMulInteger, Cast, Mul", 12, 56]
    ]
    assert diff(b, a).changes["count"].tolist() == [12]


@pytest.mark.parametrize("name", TABLES)
def test_results_are_read_only(name):
    result = diff(model("y = Mul(x, k)"), model("y = Add(x, k)"))
    before, table = getattr(result, name).to_csv(), getattr(result, name)
    table.iloc[0, 0] = table.iloc[0, 0] * 2
    del table[table.columns[-1]]
    table.index.name = "mine"
    assert getattr(result, name).to_csv() == before
    with pytest.raises(AttributeError):
        setattr(result, name, table)


def test_a_diff_has_no_truth_value():
    with pytest.raises(TypeError, match=r"identical.*same_graph"):
        bool(diff(examples.yolo(), examples.yolo()))


@pytest.mark.parametrize(
    "body",
    [
        "p = Add(x, q) q = Relu(p) y = Neg(q)",
        "y = Identity(y)",
        "p = Cast<to = 1>(q) q = Cast<to = 1>(p) y = Neg(q)",
        "y = Add(x, nowhere)",
        "p = Relu(x) p = Neg(x) y = Abs(p)",
        "x = Relu(z) k = Neg(x) y = Abs(k)",
        "p = Relu(x)",
        "y = QLinearConv() q = DequantizeLinear() = Cast(x) c = Constant()",
    ],
)
def test_a_broken_graph_is_still_compared(body):
    broken, sound = model(body), model("p = Add(x, k) y = Neg(p)")
    assert diff(broken, broken).identical
    for result, valid in ((diff(broken, sound), [False, True]), (diff(sound, broken), [True, False])):
        assert not result.same_graph
        assert result.validity.valid.tolist() == valid
        assert ("z", "z") in result._alignment.tensors
        assert "Difference detected" in result.to_html()


def saved(path, seed=0):
    onnx.save(examples.transformer(seed), path, save_as_external_data=True, location=f"{path.stem}.data")
    return path


def test_unread_weights_never_match(tmp_path):
    a, b = saved(tmp_path / "a.onnx"), saved(tmp_path / "b.onnx")
    (tmp_path / "b.data").unlink()
    for result in (diff(a, b), diff(b, b)):
        assert not (result.same_graph or result.identical) and result.score < 1
        unread = result.weights[result.weights.status != "same"]
        assert len(unread) == 14 and unread.detail.str.contains("unread in B: its data file").all()
        assert set(result.nodes.status) == {"same", "reweighted"}
        assert "weights unread" in str(result)


def test_lazy_tables_refuse_an_overwritten_file(tmp_path):
    result = diff(saved(tmp_path / "a.onnx"), saved(tmp_path / "b.onnx", seed=1))
    (tmp_path / "b.data").write_bytes(b"")
    with pytest.raises(ModelError, match="changed or removed"):
        _ = result.weights


def test_an_alignment_is_shared_and_keeps_nothing_alive():
    a, b = Graph(examples.yolo()), Graph(examples.yolo(1))
    result, model_a = diff(a, b), weakref.ref(as_model(a))
    assert align(as_model(a), as_model(b)) is result._alignment
    del a, b, result
    gc.collect()
    assert model_a() is None


def test_printing_a_diff_needs_no_inference_checker_or_plotting():
    script = """if True:
        import sys, onnxlab
        from onnxlab.examples import quantized, transformer
        result = onnxlab.diff(transformer(), quantized(transformer()))
        str(result)
        print({"matplotlib", "onnxruntime", "ipywidgets", "networkx"} & set(sys.modules))
        print({"_inferred", "problems"} & {*vars(result._alignment.a), *vars(result._alignment.b)})
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["set()"] * 2
