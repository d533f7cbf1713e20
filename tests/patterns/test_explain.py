import pytest
from support import parse

from onnxlab import OptionError, Pattern

MODEL = parse("""g (float[2,3] x) => (float[2,3] y) <float k = {3}> {
    [first] a = Softmax<axis = 1>(x)  [log] b = Log(a)  [sum] c = Add(b, k)
    [second] d = Softmax(c)  [last] y = Exp(d) }""")


def rows(text, node=None):
    table = Pattern(text).explain(MODEL, node)
    assert list(table.columns) == ["line", "node", "reason", "scope", "survivors"]
    return [tuple(row) for row in table[["line", "node", "reason"]].fillna("").values]


def test_closest_misses_come_first_then_the_counts():
    assert rows("s = Softmax(x)\nl = Log(s)\ny = Mul(l, ?)") == [
        (3, "c", "expected Mul, found Add at sum"),
        (2, "y", "expected Log, found Exp at last"),
        (1, "", "2 candidates survive this line"),
        (2, "", "1 candidate survives this line"),
        (3, "", "0 candidates survive this line"),
    ]


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        ("s = Softmax<axis=-1>(x)\ny = Log(s)", 2, "expected Log, found Exp"),
        ("s = Softmax<axis=0>(x)", 1, "axis is 1, not 0"),
        ("y = Add(x, 2)", 1, "input 2 is 3, not 2"),
        ("y = Add(2, x)", 1, "input 2 is 3, not 2"),
        ("y = Log(2)", 1, "input 1 (a) is not a constant"),
        ("y = Add(x)", 1, "it has 2 inputs, not 1"),
        ("y = Add(x, x)", 1, "input 2 is k, not x (b)"),
        ("y = Sigmoid(x)", 1, "expected Sigmoid, but the model has none"),
        ("e = Exp(x)\ny = Abs(e)", 2, "no other node reads y"),
        ("y = Softmax<axis=1>(r)\nr = Relu(x)", 2, "no node in this scope produces x"),
        ("y = Log(x)\n\nwhere rank(x) == 3", 3, "rank(x) == 3 does not hold: the rank of a is 2"),
        ("y = Log(x)\nwhere dtype(x) == float16", 2, "the dtype of a is float32"),
        ("Softmax(?, s)\nLog(s, l)\nAdd([l, s], ?)", 3, "s (a) is not among its inputs"),
        ("c = Cast?(x)\ny = Add(c, 2)", 2, "input 2 is 3, not 2"),
    ],
)
def test_the_closest_miss(text, line, reason):
    closest = rows(text)[0]
    assert closest[0] == line and reason in closest[2]


@pytest.mark.parametrize("text", ["s = Softmax(x)\ny = Log(s)", "Softmax(x, s)\nLog(s, y)"])
def test_one_node(text):
    assert rows(text, "log") == [(2, "b", "it matches")]
    assert rows(text, "second")[0] == (2, "y", "expected Log, found Exp at last")
    assert rows(text, "c")[0] == (1, "c", "expected Softmax, found Add at sum")


@pytest.mark.parametrize("text", ["r = Relu(x)\ny = Exp(r)", "Relu(x, r)\nExp(r, y)"])
def test_one_node_on_a_later_line(text):
    assert rows(text, MODEL.graph.node[-1])[0] == (1, "d", "expected Relu, found Softmax at second")


def test_an_unknown_node_gets_a_suggestion():
    with pytest.raises(OptionError, match="Did you mean 'second'"):
        rows("y = Exp(x)", "secnod")


def test_the_counts_are_a_column():
    table = Pattern("s = Softmax(x)\nl = Log(s)\ny = Mul(l, ?)").explain(MODEL)
    assert table.survivors.dropna().tolist() == [2, 1, 0] and table.survivors.isna().sum() == 2


def test_a_miss_ranks_by_how_much_of_the_whole_pattern_fits():
    others = " ".join(f"d{n} = Div(x, x)" for n in range(8))
    model = parse(
        "g (float[2] x) => (float[2] y) <float k = {1.4142135}, float one = {1}>"
        f"{{ {others} d = Div(x, k) e = Erf(d) y = Add(e, one) }}"
    )
    closest = Pattern("d = Div(x, 1.41421)\ne = Erf(d)\na = Add(e, 1)").explain(model).iloc[0]
    assert closest.node == "d" and "not 1.41421" in closest.reason


def test_a_miss_names_its_scope():
    model = parse("""g (bool c, float[2] x) => (float[2] y) {
        y = If<then_branch = t () => (float[2] o) { o = Neg(x) },
               else_branch = e () => (float[2] o) { o = Softmax(x) }>(c) }""")
    closest = Pattern("y = Softmax<axis=0>(x)").explain(model).iloc[0]
    assert (closest.node, closest.scope) == ("o", "y/else_branch")
