"""No test here depends on a speed, only on work that differs by a factor of fifty."""

import pytest
from support import parse
from support.weighted import cnn, with_weights

from onnxlab import OptionError, RunError, examples, profile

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
    alone = profile(cnn(), runs=3)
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
