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


def matching(name, path):
    graph = Graph(path)
    count = len(Pattern(MUL_INTO_ADD).find(graph))
    ours = best_of(10, lambda: list(Pattern(MUL_INTO_ADD).find(graph)))
    for orders, words, target in (
        (2, "both operand orders", 10),
        (1, "the peer in one operand order only", 3),
    ):
        theirs, their_count = run_script(peer_python(), ONNXSCRIPT, path, orders)
        yield Row(
            f"Mul into Add on a loaded {name} graph, {words}",
            f"{theirs / ours:.1f}× ({ours * 1000:.1f} ms for {count} matches; "
            f"onnxscript {theirs * 1000:.0f} ms for {their_count})",
            f"{target}× onnxscript's matcher",
            theirs >= target * ours,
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


def single_edits():
    """1,000 of Piper's nodes are each made anew, without their names. Both times include loading."""
    path = real_models.piper("ljspeech")
    nodes = [node for node in Graph(path).nodes if node.op_type in ("Mul", "Add", "Concat", "Unsqueeze")][
        :1000
    ]
    remade = {node.output[0]: helper.make_node(node.op_type, node.input, node.output) for node in nodes}
    for node in nodes:
        remade[node.output[0]].attribute.extend(node.attribute)

    def one_by_one():
        graph = Graph(path)
        for name, node in remade.items():
            graph.replace(name, node)
        return graph.op_counts

    def at_once():
        result = rewrite(
            path, "y = Mul/Add/Concat/Unsqueeze(...)", lambda match: remade.get(match.values["y"])
        )
        assert result.count == 1000
        return result.graph.op_counts

    edits, whole = best_of(3, one_by_one), best_of(3, at_once)
    measured = f"{edits / whole:.1f}× ({edits:.2f} s and {whole:.2f} s)"
    return Row(
        "1,000 single edits of Piper, against one rewrite",
        measured,
        "at most 3× the time",
        edits <= 3 * whole,
    )


def run():
    yield from matching("Piper", real_models.piper("ljspeech"))
    yield from matching(
        "Kokoro", real_models.download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    )
    yield single_edits()
    small, large = replacing(1000), replacing(10_000)
    yield Row(
        "1,000 and 10,000 replacements in one model",
        f"{large / small:.1f}× ({small:.2f} s and {large:.2f} s)",
        "at most 13× the time",
        large <= 13 * small,
    )
