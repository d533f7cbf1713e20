"""A run of edits shares one copy of the model, and ends as the same edits do one at a time."""

import random

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import parse

from onnxlab import Graph, ModelError, OnnxLabError, OptionError, diff, examples
from onnxlab.graph import Model
from onnxlab.graph.editing.batch import Batch

MODEL = """g (float[2,3] x) => (float[2,3] y, float[3,2] z)
    <float[3] w = {1,2,3}, float[2,3] v = {1,2,3,4,5,6}, int64[2] shape = {3,2}> {
    k = Constant<value_float = 2.0>() a = Relu(x) b = Add(a, w) c = Mul(b, k) d = Neg(a) e = Sub(c, d)
    f = Tanh(e) idle = Abs(f) y = Add(f, v) z = Reshape(e, shape) }"""
NAMES = [*"xwvkabcdefyz", "idle", "new0", "new1"]


def random_edit(choose):
    """Many are unsound: they make cycles, dangling inputs, duplicate names or clashing types."""
    if choose.random() < 0.2:
        name, value = choose.choice([*"wvka", "shape"]), np.ones(choose.choice([(), (3,), (2, 3), (2,)]))
        return lambda graph: graph.set_value(name, value)
    old = choose.sample(NAMES[3:], choose.choice([1, 1, 2]))
    new = []
    for output in choose.choice([old, old, old[:1], [choose.choice(NAMES), *old], []]):
        op, count = choose.choice(
            [("Neg", 1), ("Add", 2), ("Transpose", 1), ("Shape", 1), ("Nonsense", 1), ("", 0)]
        )
        inputs = choose.choices(NAMES[:7] + new_names(new), k=count)
        weight = numpy_helper.from_array(np.ones((2, 3), np.float32), output)
        new.append(helper.make_node(op, inputs, [output]) if op else weight)
    return lambda graph: graph.replace(old, new)


def new_names(parts):
    return [part.name if isinstance(part, TensorProto) else part.output[0] for part in parts]


def play(seed):
    """What each edit and each look-up gave, and the graph in the end."""
    choose, graph, story = random.Random(seed), Graph(parse(MODEL)), []
    for _ in range(8):
        name, question = (
            choose.choice(NAMES),
            choose.choice(["shape", "dtype", "producer", "consumers", "is_constant"]),
        )
        for step in (random_edit(choose), lambda graph: getattr(graph, question)(name)):  # noqa: B023
            try:
                answer = step(graph)
                story.append(sorted(map(str, answer)) if isinstance(answer, list) else answer)
            except OnnxLabError as error:
                story.append(type(error))
    return story, graph


def test_batched_edits_end_as_single_ones_do(monkeypatch):
    batched = [play(seed) for seed in range(60)]
    monkeypatch.setattr(Batch, "replace", lambda *_: False)
    monkeypatch.setattr(Batch, "set_value", lambda *_: False)
    for seed, (story, graph) in enumerate(batched):
        expected_story, expected = play(seed)
        assert story == expected_story, seed
        assert diff(graph, expected).same_graph, seed


def test_a_loop_of_look_ups_and_edits_copies_the_model_once(monkeypatch):
    graph, copies, copy = Graph(examples.yolo()), [], Model.copy_proto
    gates = [node for node in graph.nodes if node.op_type == "Sigmoid" and "/act/" in node.name]
    graph.shape(gates[0].output[0])
    monkeypatch.setattr(Model, "copy_proto", lambda model: copies.append(1) or copy(model))
    for gate in gates:
        (product,), conv = graph.consumers(gate.output[0]), graph.producer(gate.input[0])
        graph.replace(
            [gate, product], helper.make_node("Relu", gate.input, product.output, graph.fresh_name())
        )
        graph.set_value(conv.input[2], graph.value(conv.input[2]) + 1)
    assert graph.op_counts["Relu"] == 11
    assert len(copies) == 1


def test_a_loop_may_ask_about_what_it_has_just_replaced(monkeypatch):
    graph, copies, copy = Graph(parse(MODEL)), [], Model.copy_proto
    graph.shape("y")
    monkeypatch.setattr(Model, "copy_proto", lambda model: copies.append(1) or copy(model))
    graph.replace("b", first := helper.make_node("Sub", ["x", "w"], ["b"]))
    graph.replace("c", second := helper.make_node("Div", ["b", "k"], ["c"]))
    assert graph.producer("b") == first and graph.consumers("b") == [second]
    assert [node.op_type for node in graph.consumers("x")] == ["Relu", "Sub"]
    assert not graph.is_constant("c") and not copies
    graph.replace("d", helper.make_node("Neg", ["v"], ["d"]))
    assert graph.is_constant("d")


def test_entries_describe_themselves_and_can_be_replaced():
    graph = Graph(parse(MODEL))
    index = next(index for index, entry in enumerate(graph) if entry.op_type == "Add")
    entry = graph[index]
    assert (entry.inputs, entry.outputs, entry.is_constant) == (["a", "w"], ["b"], False)
    assert [(e.inputs, e.outputs, e.is_constant) for e in graph[:2]] == [
        ([], ["x"], False),
        ([], ["w"], True),
    ]
    graph.replace(index, helper.make_node("Sub", entry.inputs, entry.outputs))
    graph.replace(graph[index + 1], helper.make_node("Div", ["b", "k"], ["c"]))
    assert [entry.op_type for entry in graph[index : index + 2]] == ["Sub", "Div"]
    graph.replace(index, entry)
    assert graph[index].op_type == "Add"
    with pytest.raises(OptionError, match="no entry 99"):
        graph.replace(99, [])
    with pytest.raises(OptionError, match="is an output"):
        graph.replace(-1, [])


def test_inputs_and_initializers_can_be_replaced():
    graph = Graph(parse(MODEL))
    graph.replace("w", helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))
    assert graph.inputs == ["x", "w"]
    raw = helper.make_tensor_value_info("raw", TensorProto.UINT8, [2, 3])
    graph.replace(0, [raw, helper.make_node("Cast", ["raw"], ["x"], to=TensorProto.FLOAT)])
    assert graph.inputs == ["raw", "w"]
    graph.replace(graph[1].proto, numpy_helper.from_array(np.zeros(3, np.float32), "w"))
    graph.replace(next(entry for entry in graph if entry.name == "v"), helper.make_node("Neg", ["w"], ["v"]))
    assert graph.inputs == ["raw"] and graph.value("v").tolist() == [0, 0, 0]
    with pytest.raises(ModelError, match="dangling"):
        graph.replace("raw", [])
