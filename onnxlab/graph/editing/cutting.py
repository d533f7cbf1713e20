"""Runnable parts of a model's main graph, for looking at the tensors inside it."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from onnx import ModelProto, ValueInfoProto, helper

from onnxlab.graph import Model, Node


def upstream(model: Model, names: Iterable[str], stops: Collection[str]) -> tuple[list[Node], list[str]]:
    """The nodes that compute `names` from `stops`, and the tensors that they need from outside.

    A name that is itself a stop is still computed.
    """
    producers = model.main.producers
    names = list(names)
    pending = [producers[name] for name in names if name in producers]
    nodes, needs = set(pending), dict.fromkeys(name for name in names if name not in producers)
    while pending:
        for name in pending.pop().reads:
            if name in stops or name not in producers:
                needs[name] = None
            elif producers[name] not in nodes:
                nodes.add(producers[name])
                pending.append(producers[name])
    return sorted(nodes, key=lambda node: node.index), list(needs)


def cut(model: Model, outputs: Sequence[str], fed: Mapping[str, int]) -> ModelProto:
    """The part that computes `outputs`, in that order. Tensors in `fed` become inputs of that element type.

    When a tensor is both, its consumers read the input, and the output is what its own node makes.
    """
    main, source = model.main, model.proto
    nodes, needs = upstream(model, outputs, fed)
    proto = ModelProto(
        ir_version=source.ir_version, opset_import=source.opset_import, functions=source.functions
    )
    graph, taken, needed = proto.graph, set(main.defined), set(needs)
    graph.name = source.graph.name or "graph"
    made = {name: name for node in nodes for name in node.outputs}
    made |= {name: fresh(name, taken) for name in made if name in fed and name in needed}
    for node in nodes:
        graph.node.append(node.proto)
        graph.node[-1].output[:] = [made[name] for name in node.outputs]
    graph.input.extend(helper.make_tensor_value_info(name, fed[name], None) for name in needs if name in fed)
    needed -= fed.keys()
    graph.input.extend(value for value in source.graph.input if value.name in needed)
    graph.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in needed)
    graph.sparse_initializer.extend(t for t in source.graph.sparse_initializer if t.values.name in needed)
    graph.output.extend(ValueInfoProto(name=made.get(name, name)) for name in outputs)
    return proto


def with_shapes_only(proto: ModelProto) -> ModelProto:
    """Make a cut return each output's shape in its place."""
    graph = proto.graph
    taken = {name for node in graph.node for name in node.output} | {value.name for value in graph.input}
    for value in graph.output:
        shape = fresh(value.name, taken)
        graph.node.append(helper.make_node("Shape", [value.name], [shape]))
        value.name = shape
    if not any(opset.domain in ("", "ai.onnx") for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=13)
    return proto


def fresh(name: str, taken: set[str]) -> str:
    """A name like `name` that is not taken, and now is."""
    while (name := f"{name}'") in taken:
        pass
    taken.add(name)
    return name
