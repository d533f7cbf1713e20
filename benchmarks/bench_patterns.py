"""Matching against onnxscript's matcher, and how rewriting scales."""

from harness import Row, best_of, peer_python, run_script
from onnx import TensorProto, helper
from support import real_models

from onnxlab import Graph, Pattern, rewrite

MUL_INTO_ADD = "m = Mul(a, b)\ny = Add(m, c)"
SILU_TO_RELU = "s = Sigmoid(x)\ny = Mul(x, s)\n=>\ny = Relu(x)"

# Both operand orders, as ours has them; a Mul with other readers counts, as it does for us.
ONNXSCRIPT = """
import json, sys, time
import onnx_ir
from onnxscript.rewriter import pattern

model = onnx_ir.load(sys.argv[1])
orders = [lambda op, a, b, c: op.Add(op.Mul(a, b), c), lambda op, a, b, c: op.Add(c, op.Mul(a, b))]
patterns, times = [pattern.Pattern(order) for order in orders[: int(sys.argv[2])]], []
for _ in range(10):
    start = time.perf_counter()
    count = 0
    for node in model.graph:
        for each in patterns:
            count += bool(each.match(model, model.graph, node, check_nodes_are_removable=False))
    times.append(time.perf_counter() - start)
print(json.dumps([min(times), count]))
"""


def matching():
    path = real_models.piper("ljspeech")
    graph = Graph(path)
    count = len(Pattern(MUL_INTO_ADD).find(graph))
    ours = best_of(10, lambda: list(Pattern(MUL_INTO_ADD).find(graph)))
    for orders, words in ((2, "both operand orders"), (1, "the peer in one operand order only")):
        theirs, their_count = run_script(peer_python(), ONNXSCRIPT, path, orders)
        yield Row(
            f"Mul into Add on a loaded Piper graph, {words}",
            f"{theirs / ours:.1f}× ({ours * 1000:.1f} ms for {count} matches; "
            f"onnxscript {theirs * 1000:.0f} ms for {their_count})",
            "3× faster than onnxscript's matcher",
            theirs >= 3 * ours,
        )


def silu_chain(length):
    nodes = []
    for i in range(length):
        nodes.append(helper.make_node("Sigmoid", [f"t{i}"], [f"s{i}"], f"sigmoid{i}"))
        nodes.append(helper.make_node("Mul", [f"t{i}", f"s{i}"], [f"t{i + 1}"], f"mul{i}"))
    first, last = (helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, [8]) for i in (0, length))
    return helper.make_model(helper.make_graph(nodes, "chain", [first], [last]))


def replacing(count):
    model = silu_chain(count)
    assert rewrite(model, SILU_TO_RELU).count == count
    return best_of(3, lambda: rewrite(model, SILU_TO_RELU))


def run():
    yield from matching()
    small, large = replacing(1000), replacing(10_000)
    yield Row(
        "1,000 and 10,000 replacements in one model",
        f"{large / small:.1f}× ({small:.2f} s and {large:.2f} s)",
        "at most 13× the time",
        large <= 13 * small,
    )
