import math

import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto, defs
from support import parse

from onnxlab.graph import as_model
from onnxlab.graph.analysis import flow, precision, traits, uses
from onnxlab.graph.analysis.ranges import Range, Ranges
from onnxlab.graph.analysis.traits import Trait

NESTED = as_model(
    parse("""<ir_version: 10, opset_import: ["": 21, "own": 1]>
    g (float[4] x, float[4] other, int64 trips, bool c, int64[2] i) => (y, n, picked)
        <float p = {5}, float q = {10}, int64 one = {1}> {
        limit = Mul(p, q)  low = Min(x, limit)  half = own.Halve(low)
        branch = If(c) <then_branch = t () => (float[4] u) { u = Relu(half) },
                        else_branch = e () => (float[4] v) { v = Sigmoid(half) }>
        y = Loop(trips, c, branch) <body = b (int64 k, bool go, float[4] old) => (bool on, float[4] new)
            { on = Identity(go) new = Neg(old) }>
        n = Shape(other)
        same = own.Same(i)  next = Add(same, one)  picked = Gather(other, next) }
    <domain: "own", opset_import: ["": 21]>
    Halve (a) => (b) { h = Cast<to = 10>(a) b = Cast<to = 1>(h) }
    <domain: "own", opset_import: ["": 21]>
    Same (a) => (b) { b = Identity(a) }""")
)


def inputs_behind(name):
    sources = flow.upstream(NESTED, [(NESTED.main, name)])
    return {name for name in NESTED.fed_inputs if (NESTED.main, name) in sources}


def test_values_flow_through_functions_and_bodies_but_not_through_shapes():
    assert inputs_behind("y") == {"x", "c", "trips"}
    assert inputs_behind("n") == inputs_behind("limit") == set()
    assert flow.sizing_inputs(NESTED) == {"trips", "c"}


def test_an_input_is_followed_into_a_function_and_out_again():
    assert [(use.position, use.offset) for use in uses.of_input(NESTED, "i") if use.node.op == "Gather"] == [
        (1, 1)
    ]


def test_a_computed_constant_is_read():
    minimum = NESTED.main.producers["low"]
    assert [uses.number(NESTED, minimum, position) for position in range(3)] == [None, 50, None]


def test_precision_remembers_a_cast_inside_a_function():
    assert precision.floats(NESTED, "low") == {"float32"}
    assert precision.floats(NESTED, "y") == {"float16", "float32"}


def test_ranges_pass_through_functions_and_branches():
    ranges = Ranges(NESTED)
    assert ranges.of("half") == (-math.inf, 50)
    assert ranges.of("branch") == (0, 50)
    assert ranges.of("y") == Range()


def test_each_call_of_a_function_has_its_own_range():
    model = as_model(
        parse("""<ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float[2] x, float[2] z) => (p, q) { p = own.F(x) q = own.F(z) }
        <domain: "own", opset_import: ["": 21]> F (a) => (b) { b = Relu(a) }""")
    )
    ranges = Ranges(model, {"x": Range(-1, 2), "z": Range(5, 6)})
    assert (ranges.of("p"), ranges.of("q")) == ((0, 2), (5, 6))
    assert ranges.of("b", model.functions["own", "F", ""]) == Range()


def test_each_operator_has_one_row_and_exists():
    listed = [op for ops in traits._TABLE.values() for op in ops.split()]
    known = {schema.name for schema in defs.get_all_schemas()}
    known |= {schema.name for schema in onnxruntime.capi._pybind_state.get_all_operator_schema()}
    assert len(listed) == len(set(listed))
    assert set(listed) - known <= {"Swish", "ReorderInput", "ReorderOutput"}  # Some builds lack these.


def test_a_variant_has_the_traits_of_its_plain_operator():
    assert traits.has("QLinearConv", Trait.WEIGHTED) and traits.has("MatMulNBits", Trait.WEIGHTED)
    assert not traits.has("Unheard", ~Trait(0))


UNARY = "Neg Abs Relu Exp Log Sqrt Tanh Atan Sigmoid Softplus Floor Ceil Round Sign Sin Erf Softsign Softmax"
UNARY += " LogSoftmax HardSigmoid HardSwish Gelu Mish Transpose Trilu"
STEPS = [
    *(f"{{y}} = {op}({{a}})" for op in UNARY.split()),
    *(f"{{y}} = {op}({{a}}, {{b}})" for op in ("Add", "Sub", "Mul", "Div", "Min", "Max") * 3),
    *(f"{{y}}_ = {op}({{a}}, {{b}}) {{y}} = Cast<to = 1>({{y}}_)" for op in sorted(traits.COMPARISONS)),
    *(f"{{y}}_ = Cast<to = {to}>({{a}}) {{y}} = Cast<to = 1>({{y}}_)" for to in (2, 3, 6, 9, 10, 11)),
    *(f"{{y}}_ = Reduce{op}({{a}}) {{y}} = Expand({{y}}_, shape)" for op in ("Mean", "Max", "Sum", "L2")),
    "{y}_ = Cast<to = 6>({a}) {y}2 = Mul({y}_, large) {y} = Cast<to = 1>({y}2)",
    "{y}_ = Less({a}, {b}) {y} = Where({y}_, {b}, k)",
    "{y}_ = Pad({a}, pads, k) {y} = Identity({y}_)",
    "{y} = Clip({a}, k)",
    "{y} = Clip({a}, , k)",
    "{y} = Pow({a}, two)",
    "{y} = MatMul({a}, w)",
    "{y} = Gemm<transB = 1, alpha = -0.5>({a}, w, {b})",
    "{y} = LayerNormalization({a}, gain)",
]


def random_graph(random):
    names, lines = ["x", "z", "w"], []
    for number in range(12):
        a, b = random.choice(names, 2)
        lines.append(random.choice(STEPS).format(y=f"t{number}_", a=a, b=b))
        names.append(f"t{number}_")

    def numbers(count):
        return ", ".join(f"{value:.3f}" for value in random.normal(0, 2, count))

    model = parse(f"""g (float[3,3] x, float[3,3] z) => (t11_) <float[3,3] w = {{{numbers(9)}}},
        float[3] gain = {{{numbers(3)}}}, float k = {{{numbers(1)}}},
        float two = {{2}}, int32 large = {{1000000000}},
        int64[2] shape = {{3,3}}, int64[4] pads = {{1,0,-1,0}}> {{ {" ".join(lines)} }}""")
    del model.graph.output[:]
    model.graph.output.extend(ValueInfoProto(name=node.output[0]) for node in model.graph.node)
    return model


@pytest.mark.parametrize("seed", range(10))
def test_a_range_is_never_too_narrow(seed):
    random, bounded = np.random.default_rng(seed), 0
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for _ in range(30):
        model = random_graph(random)
        ends = {name: np.sort(random.normal(0, 10 ** random.uniform(-2, 2), 2)).astype("f") for name in "xz"}
        ranges = Ranges(as_model(model), {name: Range(*each.tolist()) for name, each in ends.items()})
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        for _ in range(8):
            # Half of the values lie on the ends of their range.
            shares = random.uniform(-0.5, 1.5, (2, 3, 3))
            feed = {
                name: (low + share * (high - low)).clip(low, high).astype("f")
                for share, (name, (low, high)) in zip(shares, ends.items(), strict=True)
            }
            spoilt = set()
            for node, value in zip(model.graph.node, session.run(None, feed), strict=True):
                if np.isnan(value).any() or not spoilt.isdisjoint(node.input):
                    spoilt.update(node.output)
                    continue
                low, high = ranges.of(node.output[0])
                assert low <= float(value.min()) and float(value.max()) <= high, (node.op_type, node.output)
                bounded += math.isfinite(high - low)
    assert bounded > 1500, "ranges that say nothing are never too narrow either"
