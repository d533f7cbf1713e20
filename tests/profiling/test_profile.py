"""No test here depends on a speed, only on work that differs by a factor of fifty."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import parse
from support.weighted import cnn, with_weights

from onnxlab import OptionError, RunError, examples, profile
from onnxlab.profiling.measuring import Spread
from onnxlab.runners.process.worker import Worker

TEXT = """g (float[1,32,96,96] x) => (y) {{
    c = Conv(x, u) r = Relu(c) [middle] d = Conv<pads={}>(r, v) s = {}(d) y = Conv(s, w) }}"""


def model(kernel, activation):
    shapes = {"u": (32, 32, 1, 1), "v": (32, 32, kernel, kernel), "w": (32, 32, 1, 1)}
    return with_weights(TEXT.format([kernel // 2] * 4, activation), shapes)


@pytest.fixture(scope="module")
def slower():
    return profile(model(1, "Relu"), examples.scrambled(model(15, "Relu")), runs=7)


def test_the_slow_conv_is_the_first_region(slower):
    first = slower.regions.iloc[0]
    assert first.kind.startswith("Conv") and first.ms_b > first.ms_a
    assert slower.nodes.name_a[0] == "middle" and "slower" in slower.reason


def test_every_table_adds_up_to_a_whole_run(slower):
    for side, whole in zip(("ms_a", "ms_b"), slower.summary.median_ms, strict=True):
        assert slower.nodes[side].sum() == pytest.approx(whole)
        assert slower.regions[side].sum() == pytest.approx(whole)
        assert slower.blocks[slower.blocks.depth == 0][side].sum() == pytest.approx(whole)
    assert slower.regions.kind.tolist()[-2:] == ["(unchanged nodes)", "(not placed)"]
    assert (slower.summary.low_ms <= slower.summary.median_ms).all()


def test_a_fused_nodes_time_goes_to_where_it_came_from():
    alone = profile(cnn(), runs=7)
    assert len(alone.summary) == 1 and alone.nodes.ms_b.isna().all() and "A run takes" in repr(alone)
    assert {f"conv{index}" for index in range(4)} <= set(alone.nodes.name_a)


def test_the_page_has_the_plot_and_the_call(slower):
    page = slower.to_html()
    assert "image/png" in page and "onnxlab.profile(" in page and "runs=7" in page


def test_bad_requests_say_why():
    with pytest.raises(OptionError, match="runs is 0"):
        profile(cnn(), runs=0)
    with pytest.raises(RunError, match="cannot be timed"):
        profile(parse("g (float[N] x) => (y) <int64[1] s = {999}> { y = Reshape(x, s) }"), dims={"N": 2})


@pytest.mark.parametrize("runs", [6, 7, 8, 11, 16, 21, 25, 30, 50, 100, 500])
def test_the_interval_holds_the_true_median_in_95_of_100_simulations(runs):
    times = np.random.default_rng(runs).lognormal(size=(4000, runs))  # The true median is 1.
    covered = np.mean([spread.low <= 1 <= spread.high for spread in map(Spread.of, times)])
    assert 0.943 <= covered <= 0.997  # The simulation's own standard error is 0.0034.


@pytest.mark.parametrize(("runs", "low", "high"), [(6, 1, 6), (9, 2, 8), (21, 6, 16), (100, 40, 61)])
def test_the_interval_has_the_ranks_of_the_sign_test(runs, low, high):
    assert Spread.of(range(1, runs + 1))[1:] == (low, high)


@pytest.mark.parametrize("runs", [1, 5])
def test_too_few_runs_claim_no_ratio_and_no_interval(runs):
    for found in (profile(cnn(), cnn(), runs=runs), profile(cnn(), runs=runs)):
        assert "at least 6 runs" in found.reason and "×" not in found.reason and "95%" not in found.reason
        assert found.summary[["low_ms", "high_ms"]].isna().all(axis=None)
        assert (found.summary.median_ms > 0).all()


def shares(model):
    """Each node's part of the time that was placed, by its name."""
    times = profile(model, runs=3).nodes[:-1].set_index("name_a").ms_a
    return times / times.sum()


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize("call", ["Mish(x)", "HardSwish(x)", "GroupNormalization<num_groups=2>(x, g, g)"])
def test_an_operator_that_the_runtime_expands_keeps_its_time(call, dtype):
    found = shares(
        parse(f"""g ({dtype}[1,4,512,512] x, {dtype}[4] g) => (y, z) {{
            [large] y = {call} [small] z = Neg(g) }}""")
    )
    assert found["large"] > 0.9


def test_each_call_of_a_function_has_its_own_time():
    text = """<ir_version: 10, opset_import: ["": 21, "my": 1]>
        g (float[1,32,96,96] x) => (y) {
            [first] a = my.Outer(x, wide) [light] b = my.Outer(a, thin) [last] y = my.Outer(b, wide) }
        <domain: "my", opset_import: ["": 21, "my": 1]>
        Outer (i, w) => (o) { t = my.Inner(i, w) o = Tanh(t) }
        <domain: "my", opset_import: ["": 21]>
        Inner (i, w) => (o) { o = Conv<auto_pad="SAME_UPPER">(i, w) }"""
    found = shares(with_weights(text, {"wide": (32, 32, 15, 15), "thin": (32, 32, 1, 1)}))
    assert min(found["first"], found["last"]) > found["light"] > 0


LOOP = """Loop(trips, go, s) <body = b (int64 i, bool c, float[4] old) => (bool again, float[4] new) {
    again = Identity(c) t = Tanh(old) new = Add(t, x) }>"""
IF_LOOP = f"""If(go) <then_branch = a () => (float[4] p) {{ p = {LOOP} }},
    else_branch = e () => (float[4] q) {{ q = Neg(s) }}>"""


@pytest.mark.parametrize("call", [LOOP, IF_LOOP, "my.F(trips, go, s, x)"], ids=["loop", "if", "function"])
def test_a_long_loop_is_timed_without_a_record_of_each_trip(call, monkeypatch):
    text = f"""<ir_version: 10, opset_import: ["": 21, "my": 1]>
        g (float[4] x) => (y) <int64 trips = {{10000}}, bool go = {{1}}> {{
            [before] s = Sin(x) [loop] l = {call} [after] y = Cos(l) }}"""
    if call.startswith("my"):
        text += f'<domain: "my", opset_import: ["": 21]> F (trips, go, s, x) => (o) {{ o = {LOOP} }}'
    call_worker, profiled = Worker.call, []

    def watched(worker, function, *arguments):
        if function.__name__ == "node_seconds":
            profiled.extend(node.op_type for node in onnx.load_from_string(arguments[0].model).graph.node)
        return call_worker(worker, function, *arguments)

    monkeypatch.setattr(Worker, "call", watched)
    found = shares(parse(text))
    assert found["loop"] > 0.9 and set(found.index) == {"before", "loop", "after"}
    assert sorted(profiled) == ["Cos", "Sin"]


def test_a_loop_over_a_sequence_is_timed():
    found = shares(
        parse("""g (float[4] x) => (y) <int64 trips = {500}, bool go = {1}> { e = SequenceEmpty()
            [loop] l = Loop(trips, go, e) <body = b (int64 i, bool c, seq(float[4]) old)
                => (bool again, seq(float[4]) new) { again = Identity(c) new = SequenceInsert(old, x) }>
            y = ConcatFromSequence<axis=0>(l) }""")
    )
    assert found.idxmax() == "loop"


def test_a_branch_that_is_always_taken_counts_for_its_if():
    found = shares(
        parse("""g (float[512,512] x, float[1] k) => (y, z) <bool go = {1}> {
            [if] y = If(go) <then_branch = a () => (float[512,512] p) { m = MatMul(x, x) p = Abs(m) },
                else_branch = b () => (float[512,512] q) { q = Neg(x) }>
            [other] z = Neg(k) }""")
    )
    assert found["if"] > 0.9


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("size", [4, 256], ids=["for the profile", "for the weights"])
def test_a_temporary_folder_without_room_is_named(size, tmp_path):
    text = f"g (float[1,{size}] x) => (y) {{ y = MatMul(x, w) }}"
    onnx.save(with_weights(text, {"w": (size, size)}), tmp_path / "model.onnx")
    script = """if True:
        import resource, sys, onnxlab
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        onnxlab.profile(sys.argv[1], runs=1)"""
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # The limit would cut cached bytecode short.
    last = subprocess.run(command, capture_output=True, text=True, env=env).stderr.splitlines()[-1]
    assert "ModelError: Cannot write to the temporary folder" in last and "TMPDIR" in last
