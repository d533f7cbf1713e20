import random
import warnings

import pytest
from support import parse

from onnxlab import Pattern, PatternError, examples, rewrite
from onnxlab.patterns.starters import STARTERS

SILU = "c = Conv(...)\ns = Sigmoid(c)\ny = Mul(c, s)"


@pytest.mark.parametrize(
    ("text", "line", "column", "words"),
    [
        ("", 1, 1, "empty"),
        ("y = Relu(x", 1, 11, "expected ')' or ',', found the end of the line"),
        ("\n  # note\ny = Relu(x))", 3, 12, "found ')'"),
        ("y = Relu(x; z)", 1, 11, "expected"),
        ("y = Relu(@)", 1, 10, "found '@'"),
        ("Conv(?)", 1, 7, "expected ','"),
        ("Conv(?, c)\ny = Relu(c)", 2, 1, "one form"),
        ("a = Relu(x)\nb = Abs(z)", 2, 1, "not connected"),
        ("a = Relu(x)\na = Abs(x)", 2, 1, "already defined on line 1"),
        ("a = Relu(b)\nb = Abs(a)", 1, 1, "its own output"),
        ("y = Sum(..., x)", 1, 9, "must come last"),
        ("y = Cast?(x)", 1, 9, "not optional"),
        ("y = Cast<to=flaot16>(x)", 1, 13, "'float16'"),
        ("y = Elu<alpha=1, alpha=2>(x)", 1, 18, "twice"),
        ("y = Relu(x)\nwhere rank(z) == 1", 2, 12, "z is not defined"),
        ("y = Relu(x)\nwhere size(x) == 1", 2, 7, "one of const"),
        ("y = Relu(x)\nwhere rank(x)", 2, 14, "a comparison"),
        ("y = Relu(x) => y = x", 1, 13, "on a line of its own"),
        ("y = x", 1, 1, "after '=>'"),
        ("y = Relu(x)\n=>", 2, 1, "a line after"),
        ("y = Relu(x)\n=>\ny = Abs(q)", 3, 9, "q is not defined"),
        ("y = Relu(x)\n=>\ny = Elu<alpha=$a>(x)", 3, 15, "$a is not defined"),
        ("y = Relu(x)\n=>\nz = Abs(x)", 3, 1, "redefines nothing"),
        ("y = Relu(x)\n=>\nx = Abs(y)", 3, 1, "input of the pattern"),
        ("y = Relu(x)\n=>\ny = Abs(?)", 3, 9, "in place of '?'"),
        ("y = Relu(x)\n=>\ny = x\ny = Abs(x)\n=>\ny = x", 5, 1, "'---'"),
        ("y = Relu(x)\n=>\ny = x\n---\ny = Abs(x)", 5, 1, "expected '=>'"),
        ('y = __import__("os").system("x")', 1, 21, "expected"),
    ],
)
def test_errors_say_where_and_what(text, line, column, words):
    with pytest.raises(PatternError) as caught:
        Pattern(text)
    first, _, caret = str(caught.value).splitlines()
    assert (caught.value.line, caught.value.column) == (line, column)
    assert first.startswith(f"line {line}, column {column}: ") and words in first
    assert caret == " " * (column + 1) + "^"


@pytest.mark.parametrize(
    "text",
    [
        SILU.replace("\n", "\r\n"),
        SILU.replace("\n", "\r"),
        "\ufeff" + SILU,
        SILU.replace(" ", "\t"),
        SILU.replace(" ", "\u00a0"),
        SILU.replace(" ", ""),
        "\n\n    " + SILU.replace("\n", "  # why (not) => this\n\n\t") + "\n",
        SILU.replace("s", "größe").replace("y", "where_inf"),
    ],
)
def test_layout_changes_nothing(text):
    model = examples.yolo()
    assert Pattern(text).find(model).to_frame().equals(Pattern(SILU).find(model).to_frame())


def test_a_misspelt_operator_only_warns():
    with pytest.warns(UserWarning, match="'Avgpool'. Did you mean 'AveragePool'") as caught:
        pattern = Pattern("Conv/Avgpool(?, c0)")
    assert pattern.warnings == (str(caught[0].message),)
    assert len(pattern.find(examples.yolo())) == 13
    assert Pattern("y = com.microsoft.BiasGelu/ZipMap/?(x)").warnings == ()


def test_a_rule_is_a_pattern_too():
    rule = Pattern(f"{SILU}\n=>\ny = Relu(c)")
    assert (rule.is_rule, Pattern(SILU).is_rule, len(rule.find(examples.yolo()))) == (True, False, 11)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 100_001, "100,000 characters"),
        ("Relu(?, ?)\n" * 1001, "1,000 nodes"),
        ("".join(f"t{i + 1} = Abs?(t{i})\n" for i in range(9)) + "y = Relu(t9)", "8 optional"),
    ],
    ids=["characters", "nodes", "optional"],
)
def test_size_limits(text, limit):
    with pytest.raises(PatternError, match=limit):
        Pattern(text)


def test_the_longest_pattern_matches():
    lines = [f"t{i + 1} = {'Neg' if i else 'Abs'}(t{i})" for i in range(1000)]
    model = parse(f"g (float t0) => (float t1000) {{ {' '.join(lines)} }}")
    assert len(Pattern("\n".join(lines)).find(model)) == 1


def test_any_text_is_a_pattern_or_a_pattern_error():
    rng = random.Random(0)
    model = parse("""g (float[2,2] x) => (float[2,2] y) <float k = {2}> {
        s = Sigmoid(x) m = Mul(x, s) p = Mul(m, k) y = Softmax(p) }""")
    seeds = [
        *STARTERS.values(),
        "Sigmoid/?(?, s)\nMul([s, x], [y, ?])",
        "s = Sigmoid?(x)\ny = Mul(x, s)\n=>\ny = Clip(x, , 6)\n---\ny = Mul(x, $c)\n=>\ny = Elu<alpha=$c>(x)",
        'y = Softmax<axis=$k>(x, ...)\nwhere $k == -1, shape(x) != [1, "a"], not const(x)\n'
        "=>\ny = Add(x, [1, 2])",
    ]
    pieces = [
        *"()[]<>,=?/$#.\"'\\\n\0 -é²9xy",
        "=>",
        "---",
        "...",
        "where ",
        "1e999",
        "nan",
        "9" * 5000,
        "[]",
        '""',
    ]
    parsed = 0
    for _ in range(3000):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", rng.choice(pieces)]) + text[at + rng.randrange(3) :]
        try:
            with warnings.catch_warnings(action="ignore"):
                pattern = Pattern(text)
        except PatternError as error:
            assert error.line >= 1 and error.column >= 1
            continue
        parsed += 1
        assert len(pattern.explain(model))
        assert (rewrite(model, pattern).count if pattern.is_rule else 0) <= len(pattern.find(model))
    assert parsed > 300
