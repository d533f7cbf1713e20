"""Rules that keep values, on random graphs with branches, loops and a function."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
from support import parse

from onnxlab import rewrite

SHRINKING = [
    "y = Identity(x) => y = x",
    "y = Dropout(x) => y = x",
    "y = Add(x, 0) => y = x",
    "n = Neg(x); y = Neg(n) => y = x",
    "a = Relu(x); y = Relu(a) => y = a",
    "a = Relu(x); b = Relu(x) => b = a",
    "a = Neg(x); b = Neg(x) => a = b",
    "n = Neg(x); y = Abs(n) => y = Abs(x)",
    "a, b = Split(x); y = Concat(a, b) => y = x",
]
OTHERS = [
    "y = Sub(a, b) => n = Neg(b); y = Add(a, n)",
    "y = Add(x, x) => two = 2; y = Mul(x, two)",
    "y = Add(x, $c) => y = Add($c, x)",
    "c = Identity?(x); y = Abs(c) => n = Neg(x); y = Max(x, n)",
    "a = Neg(x); b = Abs(x) => a = Mul(x, -1); b = Abs(a)",
    "a = Neg(x); b = Neg(a) => b = x; a = Neg(b)",
    "a, b = Split(x) => a = Slice(x, [0], [1])",
]
PLAIN = [f"{{y}} = {op}({{a}})" for op in ("Identity", "Neg", "Relu", "Abs", "Dropout", "Identity", "Neg")]
PLAIN += [
    "{y} = Add({a}, {b})",
    "{y} = Sub({a}, {b})",
    "{y}k = Constant<value_float = 0.0>() {y} = Add({y}k, {a})",
    "{y}d, {y}m = Dropout({a}) {y} = Where({y}m, {y}d, {b})",
    "{y}a, {y}b = Split<num_outputs = 2>({a}) {y} = Concat<axis = 0>({y}a, {y}b)",
]
IF = """{y} = If(c) <then_branch = t () => (float[2] {last}) {{ {body} }},
    else_branch = e () => (float[2] {y}e) {{ {y}e = Identity({a}) }}>"""
LOOP = """{y}n = Constant<value_int = 2>() {y} = Loop({y}n, , {a}) <body =
    b (int64 {y}i, bool {y}c, float[2] {y}v) => (bool {y}k, float[2] {y}w) {{
        {y}k = Identity({y}c) {body} {y}w = Add({y}v, {last}) }}>"""


def nodes(draw, visible, prefix, count, extra=()):
    """The text of some nodes, and their results."""
    lines, names = [], list(visible)
    for name in (f"{prefix}{index}" for index in range(count)):
        form = draw.choice([*PLAIN, *extra, *([IF, LOOP] if len(prefix) < 3 else [])])
        body, inner = nodes(draw, names, f"{prefix}s", 3) if form in (IF, LOOP) else ("", [""])
        lines.append(
            form.format(y=name, a=draw.choice(names[-2:]), b=draw.choice(names), body=body, last=inner[-1])
        )
        names.append(name)
    return " ".join(lines), names[len(visible) :]


def random_model(draw):
    body, names = nodes(draw, ["w", "x"], "t", 9, ["{y} = lib.f({a}, c)"])
    function, inner = nodes(draw, ["x"], "ts", 4)
    outputs = ", ".join(f"float[2] {name}" for name in sorted({names[-1], *draw.sample(names, 2)}))
    model = parse(f"""<ir_version: 10, opset_import: ["": 21, "lib": 1]>
        g (float[2] x, bool c) => ({outputs}) <float[2] w = {{-1, 3}}> {{ {body} }}
        <domain: "lib", opset_import: ["": 21]> f (x, c) => ({inner[-1]}) {{ {function} }}""")
    return onnx.shape_inference.infer_shapes(model) if draw.random() < 0.5 else model


def outputs(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [session.run(None, {"x": np.float32([1.5, -2]), "c": np.array(c)}) for c in (True, False)]


@pytest.mark.parametrize("repeat", [False, True])
def test_the_result_is_valid_and_computes_the_same(repeat):
    count = 0
    for seed in range(40):
        model = random_model(draw := random.Random(seed))
        rules = ";---;".join(draw.sample(SHRINKING if repeat else SHRINKING + OTHERS, 7))
        result = rewrite(model, rules.replace("=>", ";=>;").replace(";", "\n"), repeat=repeat)
        after = result.graph.to_onnx()
        assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output), seed
        np.testing.assert_array_equal(outputs(after), outputs(model), f"seed {seed}")
        count += result.count
    assert count > 100
