"""Each engine gives a verdict, says what it is, and fails with a message."""

import os
import sys
import threading
import venv
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import parse
from support.engine_faults import needs, on_onnx_runtime
from support.weighted import with_weights

from onnxlab import OptionError, RunError, Runtime, compare, compare_all, profile
from onnxlab.cli import main
from onnxlab.runners.pool import borrow

MODEL = parse("""g (float[N,3] x) => (float[N,2] y) <float[3,2] w = {0.1, 0.2, -0.3, 0.4, 0.5, 0.6}>
    { m = MatMul(x, w) t = Tanh(m) y = Neg(t) }""")


@pytest.fixture(params=["openvino", "tract", "reference"])
def engine(request):
    if request.param != "reference":
        needs(request.param)
    return request.param


def test_a_sound_model_matches_and_the_verdict_states_the_engine(engine):
    result = compare(MODEL, MODEL, runtime_b=engine)
    assert result and len(result.edges) > 0
    name = {"openvino": r"OpenVINO 20", "tract": "tract 0.", "reference": "onnx's evaluator 1."}[engine]
    assert f"B ran on {name}" in result.reason and "(CPU, " in result.reason
    assert result.layers.status.tolist() == ["same"] * 3 and result.culprits.empty


def test_two_models_are_blamed_and_timed_on_any_engine(engine):
    other = parse("""g (float[N,3] x) => (float[N,2] y) <float[3,2] w = {0.1, 0.2, -0.3, 0.4, 0.5, 0.6}>
        { m = MatMul(x, w) t = Sin(m) y = Neg(t) }""")
    result = compare(MODEL, other, runtime_a=engine, runtime_b=engine, samples=1)
    assert result.culprits.name_a.tolist() == ["t"]
    assert result.impact().rel_l2[0] == pytest.approx(result.outputs.rel_l2[0], rel=1e-3)
    speed = profile(MODEL, MODEL, runtime_b=engine, runs=6)
    assert (speed.summary.median_ms > 0).all() and speed.nodes.ms_b.isna().all()
    assert speed.blocks.ms_b.isna().all() and speed.regions.ms_b.isna().all()
    assert "does not time single nodes" in speed._repr_html_()


def test_sizes_integers_and_types_that_numpy_lacks_come_back_as_they_are(engine):
    model = parse("""g (float[2,3] x, float[2] unused) => (int64[2] s, int64[2,3] i, bool[2,3] p)
        { s = Shape(x) i = Cast<to=7>(x) n = Neg(x) p = Less(x, n) }""")
    assert compare(model, model, runtime_b=engine, samples=1)
    if engine != "tract":  # It has no bfloat16.
        narrow = parse("g (bfloat16[4] x) => (bfloat16[4] y) { f = Cast<to=1>(x) y = Cast<to=16>(f) }")
        assert compare(narrow, narrow, runtime_b=engine, samples=1)


def test_a_sequence_of_steps_runs_on_any_engine(engine):
    model = parse("""g (float[1,2] x, float[1,2] state) => (float[1,2] y, float[1,2] stateN)
        { stateN = Add(x, state) y = Tanh(stateN) }""")
    stream = [{"x": np.full((1, 2), step / 10, np.float32)} for step in range(4)]
    result = compare(model, model, runtime_b=engine, inputs=stream, steps=True)
    assert result and result.steps.step.max() == 3


def test_a_variant_may_be_an_engine(engine):
    data = {"x": np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)}
    variants = {"named": engine, "own": Runtime(engine=on_onnx_runtime)}
    found = compare_all(MODEL, variants, inputs=data, batch_size=3, require="top1 >= 1")
    assert found and (found.table.median_ms > 0).all()
    assert "B ran on" in found["named"].reason


def test_the_command_takes_an_engine_and_writes_a_report(tmp_path, capsys):
    onnx.save(MODEL, a := tmp_path / "a.onnx")
    onnx.save(parse("g (float[N,3] x) => (float[N,3] y) { y = Sin(x) }"), b := tmp_path / "b.onnx")
    onnx.save(parse("g (float[N,3] x) => (float[N,3] y) { y = Cos(x) }"), c := tmp_path / "c.onnx")
    assert main([str(a), str(a), "--engine-b", "reference"]) == 0
    assert "evaluator" in capsys.readouterr().out
    assert main([str(b), str(c), "--minimize", str(tmp_path / "report")]) == 1
    assert (tmp_path / "report/repro.py").exists() and "report" in capsys.readouterr().out


def test_tract_can_be_given_the_sizes_of_each_feed():
    needs("tract")
    model = parse("g (float[N,M,2] x) => (float[K,2] y, int64[3] s) { y = Flatten<axis=2>(x) s = Shape(x) }")
    assert compare(model, model, runtime_b=Runtime(engine="tract", config={"fixed_sizes": True}), samples=3)


def test_openvino_takes_its_settings_and_never_loads_its_telemetry():
    needs("openvino")
    runtime = Runtime(engine="openvino", config={"device": "CPU", "PERFORMANCE_HINT": "LATENCY"}, threads=1)
    assert "(CPU, f32" in compare(MODEL, MODEL, runtime_b=runtime, samples=1).reason
    lowered = Runtime(engine="openvino", config={"INFERENCE_PRECISION_HINT": "bf16"})
    result = compare(MODEL, MODEL, runtime_b=lowered, samples=1)
    assert ("(CPU, bf16" in result.reason) == (result.outputs.max_abs[0] > 1e-5)
    with borrow(60) as worker:
        assert worker.call(eval, "__import__('sys').modules['openvino_telemetry']") is None
    for config, cause in (({"device": "ABACUS"}, "ABACUS"), ({"NO_SUCH": "1"}, "NO_SUCH")):
        with pytest.raises(RunError, match=cause):
            compare(MODEL, MODEL, runtime_b=Runtime(engine="openvino", config=config))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "openvin"}, "Did you mean 'openvino'"),
        ({"optimization": "tract"}, "Use engine='tract'"),
        ({"engine": "tract", "providers": ["CUDAExecutionProvider"]}, "providers is no setting"),
        ({"engine": on_onnx_runtime, "config": {"a": 1}}, "Set that in your function"),
        ({"python": "no/such/python"}, "no program"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(OptionError, match=message):
        Runtime(**settings)


def test_a_compiled_model_is_no_side():
    import onnxruntime

    session = onnxruntime.InferenceSession(MODEL.SerializeToString())
    with pytest.raises(OptionError, match="Pass the ONNX model itself, with runtime_b='onnxruntime'"):
        compare(MODEL, session)


def test_a_function_is_an_engine_that_runs_in_the_worker():
    caller, buffer = os.getpid(), np.zeros((2, 2), np.float32)

    def mine(path):
        assert os.getpid() != caller
        run, reused = on_onnx_runtime(path), buffer.copy()
        return lambda feed: np.copyto(reused, run(feed)[0]) or {"y": reused}

    result = compare(MODEL, MODEL, runtime_b=Runtime(engine=mine), dims={"N": 2}, samples=8)
    assert result and "B ran on the engine 'mine'" in result.reason
    assert "Runtime(engine=YOUR_ENGINE)" in result.subject.call()


def test_what_goes_wrong_in_a_function_costs_a_message():
    lock = threading.Lock()
    with pytest.raises(OptionError, match="inside the function"):
        compare(MODEL, MODEL, runtime_b=lambda path: lock)
    with pytest.raises(RunError, match="Return a function"):
        compare(MODEL, MODEL, runtime_b=lambda path: None)
    with pytest.raises(RunError, match=r"division by zero.*even a Relu"):
        compare(MODEL, MODEL, runtime_b=lambda path: 1 / 0)
    result = compare(MODEL, MODEL, runtime_b=lambda path: lambda feed: {}, samples=1)
    assert result.verdict == "mismatch" and "returned no output 'y'" in result.reason


def test_an_engine_that_aborts_on_a_node_has_that_node_named():
    def fragile(path):
        return os.abort() if b"Tanh" in Path(path).read_bytes() else on_onnx_runtime(path)

    model = parse("g (float[2] x) => (float[2] y) { n = Neg(x) y = Tanh(n) }")
    result = compare(model, model, runtime_b=fragile, samples=1)
    assert result.verdict == "mismatch" and "crashed" in result.reason
    assert result.culprits[["op", "status"]].values.tolist() == [["Tanh", "failed"]]


def test_another_environment_runs_a_side():
    result = compare(MODEL, MODEL, runtime_b=Runtime("all", python=sys.executable))
    assert result and "in another environment" in result.reason
    assert result.layers.status.tolist() == ["same"] * 3


def test_a_missing_engine_comes_with_its_install_command(tmp_path):
    venv.create(tmp_path)
    python = tmp_path / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    with pytest.raises(RunError, match="-m pip install numpy tract"):
        compare(MODEL, MODEL, runtime_b=Runtime(engine="tract", python=python))
    with borrow(60) as worker:
        worker.call(exec, "import sys; sys.modules['tract'] = None")
    try:
        with pytest.raises(RunError, match=r'pip install "onnxlab\[tract\]"'):
            compare(MODEL, MODEL, runtime_b="tract")
    finally:
        with borrow(60) as worker:
            worker.stop()


def test_a_plug_in_provider_works_by_name(monkeypatch):
    needs("onnxruntime_ep_webgpu")
    driver = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
    if not (driver.exists() and find_library("vulkan")):
        pytest.skip("without a GPU, WebGPU needs libvulkan1 and the software driver of Debian's Chromium")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    runtime = Runtime(providers="WebGpuExecutionProvider", config={"session.disable_cpu_ep_fallback": 1})
    with borrow(60) as worker:
        worker.stop()  # The next one starts with this environment.
    result = compare(MODEL, MODEL, runtime_b=runtime, samples=1, atol=1e-3)
    assert result and "(WebGpu, " in result.reason


def test_an_input_that_openvino_refuses_does_not_spoil_the_next():
    needs("openvino")
    model = with_weights(
        "g (float[N,4,H,W] x) => (y) { c = Conv(x, w, b) y = Relu(c) }", {"w": (8, 4, 3, 3), "b": (8,)}
    )
    result = compare(model, model, runtime_b="openvino")
    assert result, result.reason


def test_the_gates_of_a_recurrent_layer_may_round_otherwise():
    a = with_weights(
        "g (float[5,2,4] x) => (y) { y = LSTM<hidden_size = 64>(x, w, r) }",
        {"w": (1, 256, 4), "r": (1, 256, 64)},
    )
    session = on_onnx_runtime(a.SerializeToString())
    assert compare(a, lambda x: session({"x": x})[0] + np.float32(7e-7))
