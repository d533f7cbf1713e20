"""The matcher against brute force, and the rewriter against the runtime, on random graphs."""

import itertools
import random

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import parse

from onnxlab import Graph, Pattern, PatternError, rewrite

ARITY = {"Relu": 1, "Neg": 1, "Add": 2, "Sub": 2, "Sum": 3}


def random_nodes(rng, count, inputs):
    names, nodes = list(inputs), []
    for index in range(count):
        op = rng.choice(list(ARITY))
        nodes.append((op, [rng.choice(names[-4:]) for _ in range(ARITY[op])], f"t{index}"))
        names.append(f"t{index}")
    return nodes


def model_of(nodes, outputs):
    body = " ".join(f"{out} = {op}({', '.join(ins)})" for op, ins, out in nodes)
    return parse(
        f"g (float[2] x, float[2] z) => ({', '.join(f'float[2] {o}' for o in outputs)}) {{ {body} }}"
    )


def fits_graph_form(lines, chosen):
    if any(
        op not in ("?", node[0]) or len(ins) != len(node[1])
        for (op, ins, _), node in zip(lines, chosen, strict=True)
    ):
        return False
    orders = [itertools.permutations(ins) if op in ("Add", "Sum") else [ins] for op, ins, _ in chosen]
    for inputs in itertools.product(*orders):
        pairs = {
            pair
            for (_, ins, out), actual, node in zip(lines, inputs, chosen, strict=True)
            for pair in zip([*ins, out], [*actual, node[2]], strict=True)
            if pair[0] != "?"
        }
        if len(pairs) == len(dict(pairs)):
            return True
    return False


def fits_chain_form(lines, chosen):
    bound = {}
    for index, ((op, ins, out), node) in enumerate(zip(lines, chosen, strict=True)):
        linked = not index or chosen[index - 1][2] in node[1]
        if op not in ("?", node[0]) or not linked or any(bound[x] not in node[1] for x in ins if x != "?"):
            return False
        bound[out] = node[2]
    return True


@pytest.mark.parametrize("chain", [False, True])
def test_the_matcher_agrees_with_brute_force(chain):
    rng, total = random.Random(0), 0
    for _ in range(400):
        nodes = random_nodes(rng, 9, "xz")
        lines = [
            (rng.choice([op, op, "?"]), [rng.choice([x, x, "?"]) for x in ins], out)
            for op, ins, out in random_nodes(rng, rng.randint(1, 3), "?" if chain else "ab")
        ]
        if not chain:
            rng.shuffle(lines)
        form = "{0}([{1}], {2})" if chain else "{2} = {0}({1})"
        text = "\n".join(form.format(op, ", ".join(ins), out) for op, ins, out in lines)
        try:
            matches = Pattern(text).find(model_of(nodes, ["t8"]))
        except PatternError as error:
            assert "not connected" in str(error)
            continue
        fits = fits_chain_form if chain else fits_graph_form
        every = itertools.permutations(nodes, len(lines))
        expected = {tuple(sorted(node[2] for node in chosen)) for chosen in every if fits(lines, chosen)}
        assert sorted(tuple(sorted(n.output[0] for n in m.nodes)) for m in matches) == sorted(expected), text
        total += len(expected)
    assert total > 200


def test_true_rules_keep_random_graphs_valid_and_equal():
    rules = Pattern("""
        n = Neg(x)\n y = Neg(n)\n =>\n y = x\n ---
        r = Relu(x)\n y = Relu(r)\n =>\n y = r\n ---
        n = Neg(b)\n y = Add(a, n)\n =>\n y = Sub(a, b)\n ---
        y = Sum(a, b, c)\n =>\n t = Add(a, b)\n y = Add(t, c)\n ---
        p = Relu(x)\n q = Relu(x)\n =>\n q = p""")
    rng, total = random.Random(1), 0
    feeds = {"x": np.float32([1, -2]), "z": np.float32([-3, 5])}
    for round in range(150):
        model = model_of(random_nodes(rng, 12, "xz"), ["t11", *rng.sample([f"t{i}" for i in range(11)], 3)])
        result = rewrite(model, rules, repeat=bool(round % 2))
        after = result.graph.to_onnx()
        onnx.checker.check_model(after, full_check=True)
        assert after.graph.output == model.graph.output
        np.testing.assert_array_equal(*(ReferenceEvaluator(m).run(None, feeds) for m in (model, after)))
        total += result.count
    assert total > 300


def test_a_written_pattern_matches_its_selection():
    rng = random.Random(2)
    for _ in range(100):
        graph = Graph(model_of(random_nodes(rng, 10, "xz"), ["t9"]))
        selection = {f"t{rng.randrange(10)}"}
        for _ in range(6):
            node = graph.node(rng.choice(sorted(selection)))
            near = [*filter(None, map(graph.producer, node.input)), *graph.consumers(node.output[0]), node]
            selection.add(rng.choice(near).output[0])
        matches = Pattern.from_nodes(graph, selection).find(graph)
        assert selection in [{node.output[0] for node in match.nodes} for match in matches]
