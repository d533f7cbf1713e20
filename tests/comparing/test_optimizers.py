import onnxruntime
import pytest
from support import parse

from onnxlab import RunError, Runtime, bisect_optimizers, compare, examples

# One optimizer drops a quantization on the way to `y`, and another reorders a sum on the way to `z`.
TWO_CHANGES = parse("""g (float[1,1,4] x) => (float[1,1,4] y, float[1,1,4] z)
    <float s = {0.5}, float t = {0.01}, uint8 o = {0}, float[1,1,1] w = {1},
     float[1] big = {1e8}, float[1,1] back = {-1e8}>
    { q = QuantizeLinear(x, s, o) d = DequantizeLinear(q, s, o)
      r = QuantizeLinear(d, t, o) e = DequantizeLinear(r, t, o) y = Neg(e)
      c = Conv(x, w, big) a = Add(c, back) z = Neg(a) }""")


def test_every_optimizer_that_must_go_is_named_with_its_own_error():
    table = bisect_optimizers(TWO_CHANGES, inputs=iter([{"x": [[[0.2, 0.7, 1.2, 1.9]]]}]))
    errors = table.set_index("optimizer").max_abs
    assert set(table.level) == {"basic"} and len(errors) == 2
    assert errors.pop("DoubleQDQPairsRemover") == pytest.approx(0.2) and errors[
        "ConvAddFusion"
    ] == pytest.approx(1.9)
    restored = Runtime("basic", disabled_optimizers=table.optimizer.tolist())
    assert compare(TWO_CHANGES, TWO_CHANGES, runtime_b=restored)


def test_levels_that_agree_leave_an_empty_table():
    assert bisect_optimizers(examples.transformer()).empty


def test_a_model_that_shows_nothing_gets_no_empty_table():
    with pytest.raises(RunError, match="only NaN"):
        bisect_optimizers(parse("g (float[4] x) => (y) { e = Exp(x) n = Neg(e) y = Log(n) }"))


def test_a_missing_provider_is_an_error():
    with pytest.raises(RunError, match="NoSuchExecutionProvider is not available"):
        compare(TWO_CHANGES, TWO_CHANGES, runtime_b=Runtime(providers=["NoSuchExecutionProvider"]))


@pytest.mark.parametrize("provider", onnxruntime.get_available_providers())
def test_every_installed_provider_can_be_compared_with_the_cpu(provider):
    model = parse("g (float[4] x) => (y) { y = Relu(x) }")
    assert compare(model, model, runtime_b=Runtime(providers=[(provider, {})]))


@pytest.mark.parametrize("providers", [("CPUExecutionProvider", {}), [["CPUExecutionProvider", {}]]])
def test_one_provider_with_its_options(providers):
    assert compare(TWO_CHANGES, TWO_CHANGES, runtime_b=Runtime(providers=providers))


def test_tf32_is_off_on_cuda_unless_it_is_asked_for():
    cuda = "CUDAExecutionProvider"
    assert Runtime(providers=cuda).provider_options == {cuda: {"use_tf32": "0"}}
    assert "TF32 off" in Runtime(providers=cuda).caveats[0]
    assert "TF32 on" in Runtime(providers=(cuda, {"use_tf32": True})).caveats[0]
