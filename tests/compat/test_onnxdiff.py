import pytest
from support import parse

from onnxlab.compat.onnxdiff import differ


def model(body, outputs="float[8] y"):
    return parse(f"g (float[8] x) => ({outputs}) <float zero = {{0}}, float bit = {{0.01}}> {{ {body} }}")


SAME = model("y = Identity(x)")


def test_it_prints_the_table_and_the_cosines(capsys):
    assert (
        differ(SAME, model("y = Add(x, x)"), 1, 1, 0, 3) is True
    )  # cosine is blind to scale, as it was there
    printed = capsys.readouterr().out
    assert "matched" in printed and "cosine" in printed and "max_abs" not in printed


@pytest.mark.parametrize("body", ["y = Neg(x)", "y = Mul(x, zero)", "y = Sqrt(x)", "y = Add(x, bit)"])
def test_what_never_passes(body):
    assert differ(SAME, model(body)) is False and differ(model(body), SAME, struct=0) is False


def test_only_nan_on_both_sides_does_not_pass():
    nan = model("y = Div(zero, zero)", "float y")
    assert not differ(nan, nan)


def test_max_diff_and_input_mode():
    assert differ(SAME, model("y = Add(x, bit)"), max_diff=0.01, detail=0)
    assert differ(SAME, model("y = Abs(x)"), input_mode="ones")


def test_outputs_that_do_not_correspond_show_their_shapes(capsys):
    assert not differ(model("y = Identity(x) z = ReduceSum(x)", "float[8] y, float[1] z"), SAME)
    assert "shape_a" in capsys.readouterr().out


def test_without_a_run_the_answer_is_structural():
    assert differ(SAME, SAME, ort=0) is True and differ(SAME, model("y = Add(x, x)"), ort=0) is False
