import pytest
from support import parse

from onnxlab.testing import compare_strict

GOLDEN = """g (float[N,2] x) => (float[N,2] y) <float[2] w = {1,2}>
    { s = Add(x, w) t = Clip(s) y = Softmax<axis=1>(t) }"""


def against_golden(old, new, **options):
    assert old in GOLDEN
    return compare_strict(parse(GOLDEN.replace(old, new)), parse(GOLDEN), **options)


def test_dynamic_dimensions_agree_whatever_their_names():
    for name in ("batch", "?"):
        result = against_golden("N", name, attributes=True, values=True)
        assert result and result.is_ok and result.message == ""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x) =>", "x, bool c) =>", "input count: 2 in the model, 1 in the reference"),
        ("float[N,2] x", "float[N,2] z", "input 0 name: 'z' in the model, 'x'"),
        ("float[N,2]", "double[N,2]", "input 0 (x) element type: 'float64' in the model, 'float32'"),
        ("[N,2] x", "[N] x", "input 0 (x) rank: 1 in the model, 2"),
        ("[N,2] y", "[1,2] y", "output 0 (y) dimension 0: 1 in the model, 'dynamic'"),
        ("{1,2}", "{1,2}, float k = {0}", "initializer count: 2 in the model, 1"),
        ("float[2] w", "float[2] v", "initializer 0 name: 'v' in the model, 'w'"),
        ("float[2] w", "int32[2] w", "initializer 0 (w) element type: 'int32'"),
        ("float[2] w", "float[1,2] w", "initializer 0 (w) rank: 2 in the model, 1"),
        ("[2] w = {1,2}", "[1] w = {1}", "initializer 0 (w) dimension 0: 1 in the model, 2"),
        ("t = Clip(s)", "", "node count: 2 in the model, 3"),
        ("Add", "Sub", "node 0 operator: 'Sub' in the model, 'Add'"),
        ("(x, w)", "(w, x)", "node 0 (Add) input 0 name: 'w' in the model, 'x'"),
        ("Clip(s)", "Clip(s, w)", "node 1 (Clip) input count: 2 in the model, 1"),
        ("t = ", "u = ", "node 1 (Clip) output 0 name: 'u' in the model, 't'"),
    ],
)
def test_the_first_difference_is_given(old, new, message):
    result = against_golden(old, new)
    assert not result and not result.is_ok and result.message.startswith(message)


@pytest.mark.parametrize(
    ("old", "new", "option", "message"),
    [
        (
            "axis=1",
            "axis=0",
            "attributes",
            "node 2 (Softmax) attribute axis: 0 in the model, 1 in the reference",
        ),
        ("{1,2}", "{1,3}", "values", "initializer 0 (w) element 1: 3.0 in the model, 2.0 in the reference"),
    ],
)
def test_attributes_and_values_are_compared_on_request(old, new, option, message):
    assert against_golden(old, new)
    assert against_golden(old, new, **{option: True}).message == message


def test_attributes_include_subgraphs():
    text = """g (float[2] x, bool c) => (float[2] y) {{ y = If(c) <then_branch = t () => (float[2] p)
        {{ p = Neg(x) }}, else_branch = e () => (float[2] q) {{ q = {}(x) }}> }}"""
    result = compare_strict(parse(text.format("Abs")), parse(text.format("Relu")), attributes=True)
    assert result.message.startswith("node 0 (If) else_branch node 0 operator: 'Abs'")
