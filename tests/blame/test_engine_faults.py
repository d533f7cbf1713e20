"""From a fault of an engine to its node, and to a bug report."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support import parse
from support.engine_faults import FAULTS, hidden, needs, on_onnx_runtime

from onnxlab import OptionError, Runtime, compare

CHAIN = """g (float[N,24] secret_x) => (float[N,24] secret_y) <float secret_k = {{{}}}>
    {{ secret_a = Tanh(secret_x) secret_m = MatMul(secret_a, secret_w) secret_r = {}(secret_m)
       secret_s = Mul(secret_r, secret_k) secret_y = Sin(secret_s) }}"""
WEIGHT = np.random.default_rng(0).standard_normal((24, 24)).astype(np.float32)


def chain(weight=WEIGHT, activation="Relu", factor=2):
    model = parse(CHAIN.format(factor, activation).replace("N,", "secret_size,"))
    model.graph.initializer.append(numpy_helper.from_array(weight, "secret_w"))
    model.doc_string = model.graph.name = model.graph.node[1].name = model.graph.node[1].doc_string = "secret"
    return model


def bad_fusion(path):
    """An engine that fuses a Relu into a MatMul whose result is not exposed, and gets it wrong."""
    model = onnx.load(path)
    fused = {node.output[0] for node in model.graph.node if node.op_type == "MatMul"}
    fused -= {value.name for value in model.graph.output}
    for node in model.graph.node:
        if node.op_type == "Relu" and node.input[0] in fused:
            node.op_type = "Abs"
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda feed: session.run(None, feed)


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def operators(folder, side="b"):
    return [node.op_type for node in onnx.load(folder / f"{side}.onnx").graph.node]


def exit_code(folder):
    script = folder / "repro.py"
    assert not any(b"import onnxlab" in text or b"from onnxlab" in text for text in files(folder).values())
    return subprocess.run([sys.executable, "-B", script], capture_output=True, check=False).returncode


def assert_can_be_posted(folder, model):
    written = b"".join(content for file, content in files(folder).items() if file.suffix != ".pickle")
    assert len(written) < 50_000
    names = [name for node in model.graph.node for name in (node.name, *node.input) if len(name) > 5]
    assert not [name for name in [*names, "secret"] if name.encode() in written]
    own = np.concatenate(
        [numpy_helper.to_array(each).ravel() for each in model.graph.initializer if each.dims[1:]]
    )
    for side in "ab":
        onnx.checker.check_model(small := onnx.load(folder / f"{side}.onnx"), full_check=True)
        assert not any(np.isin(numpy_helper.to_array(each), own).any() for each in small.graph.initializer)


@pytest.mark.parametrize("name", FAULTS)
def test_a_real_fault_is_the_only_culprit_and_shrinks_to_its_node(name, tmp_path):
    engine, op, build = FAULTS[name]
    needs(engine)
    model = hidden(build)
    assert len(model.graph.node) > 100
    if result := compare(model, model, runtime_b=engine, samples=1):
        pytest.skip(f"{engine} has mended this")
    (guilty,) = (node.name for node in model.graph.node if node.op_type == op)
    assert result.culprits[["node_a", "follows_spec"]].values.tolist() == [[guilty, "a"]]
    assert result.minimize(tmp_path).verdict == "mismatch"
    assert operators(tmp_path) == [op]
    assert_can_be_posted(tmp_path, model)
    if name in ("max_pool", "center_crop"):
        assert exit_code(tmp_path) == 1
        assert "agrees with A, and not with B" in (tmp_path / "README.md").read_text("utf-8")


@pytest.mark.parametrize("side", "ab")
def test_nodes_that_fail_only_together_are_named_together(side, tmp_path):
    model = chain()
    result = compare(model, model, samples=1, **{f"runtime_{side}": bad_fusion})
    (culprit,) = result.culprits.itertuples()
    assert culprit.detail == "these nodes fail only together: MatMul 'secret', Relu 'secret_r'"
    assert (culprit.op, culprit.span, culprit.follows_spec) == ("MatMul", 2, "b" if side == "a" else "a")
    assert result.impact().max_abs[0] == pytest.approx(result.outputs.max_abs[0], rel=1e-3)
    assert not result.minimize(tmp_path)
    assert operators(tmp_path) == ["MatMul", "Relu"] and exit_code(tmp_path) == 1
    assert_can_be_posted(tmp_path, model)


def test_openvino_s_saturation_is_explained_and_needs_no_weights(tmp_path):
    needs("openvino")
    model = parse("""g (float[8,32] x) => (float[8,16] y) <float s = {0.1}, uint8 z = {200}, int8 o = {0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s, o)
        m = MatMul(d, v) y = Neg(m) }""")
    weight = np.random.default_rng(0).integers(-127, 128, (32, 16), np.int8)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    if result := compare(model, model, runtime_b="openvino", samples=1, max_rel_l2=0.01):
        pytest.skip("this processor does not saturate")
    first = result.culprits.iloc[0]
    assert (first.op, first.follows_spec) == ("MatMul", "a")
    assert "fail only together" in first.detail and "saturation makes 100% of the error" in first.detail
    assert not result.minimize(tmp_path) and operators(tmp_path)[-1] == "MatMul"


def test_a_fault_that_shows_only_with_open_sizes_keeps_them_open(tmp_path):
    def static_only(path):
        graph = onnx.load(path).graph
        is_open = any(dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim)
        if is_open and any(node.op_type == "Relu" for node in graph.node):
            raise ValueError("it needs fixed sizes")
        return on_onnx_runtime(path)

    result = compare(chain(), chain(), runtime_b=static_only, samples=1)
    assert result.culprits[["op", "status", "follows_spec"]].values.tolist() == [["Relu", "failed", "a"]]
    assert "needs fixed sizes" in result.minimize(tmp_path).reason and operators(tmp_path) == ["Relu"]


def test_shrinking_does_not_slip_to_a_fault_that_needs_the_user_s_data(tmp_path):
    def two_faults(path):
        run = on_onnx_runtime(path)
        return lambda feed: [each + (each.size > 2 or np.float32(-0.1234) in each) for each in run(feed)]

    model = parse("g (float[6] x) => (float[6] y) { y = Neg(x) }")
    result = compare(model, model, runtime_b=two_faults, inputs={"x": np.full(6, 0.1234, np.float32)})
    assert result.minimize(tmp_path).inputs["shape"].tolist() == [(3,)]


def test_two_models_shrink_to_the_nodes_that_differ(tmp_path):
    small = compare(chain(), chain(activation="Abs"), samples=1).minimize(tmp_path)
    assert (operators(tmp_path, "a"), operators(tmp_path)) == (["Relu"], ["Abs"])
    assert small.inputs["shape"].tolist() == [(1, 1)] and exit_code(tmp_path) == 1
    assert_can_be_posted(tmp_path, chain())
    (tmp_path / "b.onnx").write_bytes((tmp_path / "a.onnx").read_bytes())
    assert exit_code(tmp_path) == 0


def test_a_fault_in_the_weights_asks_for_them(tmp_path):
    wrong = WEIGHT.copy()
    wrong[20, 21] += 5
    result = compare(chain(activation="Neg"), chain(wrong, "Neg"), samples=1)
    with pytest.raises(OptionError, match=r"own weights.*keep_weights=True"):
        result.minimize(tmp_path / "report")
    assert not (tmp_path / "report").exists()
    assert not result.minimize(tmp_path / "report", keep_weights=True)
    (kept,) = onnx.load(tmp_path / "report/b.onnx").graph.initializer
    assert wrong[20, 21] in numpy_helper.to_array(kept) and np.prod(kept.dims) <= 4


def test_an_optimizer_s_fault_shrinks_to_the_nodes_that_it_fuses(tmp_path):
    model = parse("""g (float[64] x) => (float[64] y) <float s = {0.5}, float t = {0.01}, int8 z = {0}> {
        e = Tanh(x) q = QuantizeLinear(e, s, z) d = DequantizeLinear(q, s, z)
        r = QuantizeLinear(d, t, z) f = DequantizeLinear(r, t, z) y = Neg(f) }""")
    if result := compare(model, model, runtime_b=Runtime("all"), samples=1):
        pytest.skip("ONNX Runtime has mended this")
    assert result.culprits.follows_spec.tolist() == ["a"]
    assert not result.minimize(tmp_path)
    assert operators(tmp_path) == ["QuantizeLinear", "DequantizeLinear"] * 2 and exit_code(tmp_path) == 1


def test_weights_and_names_inside_a_body_stay_private(tmp_path):
    text = """g (float[3] x, int64 trips) => (float[3] y) { y = Loop(trips, "", x) <body = secret
        (int64 secret_i, bool secret_go, float[3] secret_old) => (bool secret_on, float[3] secret_new) {
        secret_on = Identity(secret_go) secret_w = Constant<value = float[3] {0.1234, 0.2345, 0.3456}>()
        secret_new = Add(secret_old, secret_w) }> }"""

    def no_loops(path):
        assert all(node.op_type != "Loop" for node in onnx.load(path).graph.node), "it has no Loop"
        return on_onnx_runtime(path)

    result = compare(parse(text), parse(text), runtime_b=no_loops, inputs={"trips": np.array(2)}, samples=1)
    assert not result.minimize(tmp_path) and operators(tmp_path) == ["Loop"]
    written = b"".join(content for file, content in files(tmp_path).items() if file.suffix != ".pickle")
    assert b"secret" not in written and np.float32(0.1234).tobytes() not in written


def test_only_an_earlier_repro_is_replaced(tmp_path):
    result = compare(chain(), chain(factor=3), samples=1)
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(OptionError, match=r"already holds 'README\.md'"):
        result.minimize(tmp_path)
    assert list(files(tmp_path).values()) == [b"mine"]
    for _ in range(2):
        result.minimize(tmp_path / "report")
    result.save_repro("secret_s", tmp_path / "report")
    assert {file.suffix for file in files(tmp_path / "report")} == {".onnx", ".pb"}
    with pytest.raises(OptionError, match="no fault to minimize"):
        compare(chain(), chain(), samples=1).minimize(tmp_path / "none")


def test_real_models_raise_no_false_alarm_on_openvino(minilm):
    needs("openvino")
    assert compare(minilm(), minilm(), runtime_b="openvino", samples=1)
