"""Change everything about a model that does not matter."""

import random
from collections import ChainMap
from collections.abc import Iterator, MutableSequence
from copy import deepcopy

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from onnxlab.graph.ops.schemas import COMMUTATIVE

_Names = ChainMap[str, str]


def scrambled(model: ModelProto, seed: int = 0) -> ModelProto:
    """The same graph with new inner names, in another order, and with commutative operands shuffled.

    `seed` decides the names and the order. `model` is left as it is.

    Example:
        >>> diff(model, scrambled(model)).same_graph
        True
    """
    result = deepcopy(model)
    scrambler = _Scrambler(seed, _public_names(model))
    scrambler.graph(result.graph, ChainMap(), keep_public=True)
    for function in result.functions:
        scrambler.function(function)
    return result


def _public_names(model: ModelProto) -> set[str]:
    """The tensors that callers, and the model's training step, refer to by name."""
    names = {value.name for value in (*model.graph.input, *model.graph.output)}
    for training in model.training_info:
        names.update(entry.key for entry in (*training.initialization_binding, *training.update_binding))
        names.update(name for node in training.algorithm.node for name in node.input)
    return names


class _Scrambler:
    """Scrambles one scope at a time, in place. Each scope returns the tensors that it reads."""

    def __init__(self, seed: int, public: set[str]) -> None:
        self._random = random.Random(seed)
        self._public = public
        self._taken = set(public)

    def graph(self, graph: GraphProto, outer: _Names, keep_public: bool = False) -> set[str]:
        tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        defined = [*(value.name for value in graph.input), *(t.name for t in tensors), *_outputs(graph)]
        names = outer.new_child(
            self._renaming([n for n in defined if not (keep_public and n in self._public)])
        )
        for values in (graph.input, graph.output, graph.value_info, tensors):
            for value in values:
                if value.name in names:
                    value.name = names[value.name]
        for annotation in graph.quantization_annotation:
            annotation.tensor_name = names.get(annotation.tensor_name, annotation.tensor_name)
            for entry in annotation.quant_parameter_tensor_names:
                entry.value = names.get(entry.value, entry.value)
        for field in (graph.initializer, graph.sparse_initializer, graph.value_info):
            field.sort(key=lambda _: self._random.random())
        return self._nodes(graph, names) | {value.name for value in graph.output}

    def function(self, function: FunctionProto) -> None:
        names = ChainMap(self._renaming([*function.input, *_outputs(function)]))
        _rename(function.input, names)
        _rename(function.output, names)
        for value in function.value_info:
            value.name = names.get(value.name, value.name)
        self._nodes(function, names)

    def _nodes(self, body: GraphProto | FunctionProto, names: _Names) -> set[str]:
        nodes = list(body.node)
        reads = [self._node(node, names) for node in nodes]
        position = {nodes[index].name: place for place, index in enumerate(self._order(nodes, reads))}
        body.node.sort(key=lambda node: position[node.name])
        return set().union(*reads)

    def _node(self, node: NodeProto, names: _Names) -> set[str]:
        node.name = self._fresh("n")
        _rename(node.input, names)
        _rename(node.output, names)
        if _commutes(node) and self._random.random() < 0.5:
            node.input.reverse()
        reads = set(node.input)
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                reads |= self.graph(subgraph, names)
        return reads

    def _order(self, nodes: list[NodeProto], reads: list[set[str]]) -> list[int]:
        """A random topological order. Nodes that a cycle holds up come last."""
        producer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
        consumers: list[list[int]] = [[] for _ in nodes]
        waiting = []
        for index, names in enumerate(reads):
            sources = {producer[name] for name in names if name in producer}
            waiting.append(len(sources))
            for source in sources:
                consumers[source].append(index)
        ready = [index for index, count in enumerate(waiting) if not count]
        order = []
        while ready:
            pick = self._random.randrange(len(ready))
            ready[pick], ready[-1] = ready[-1], ready[pick]
            order.append(ready.pop())
            for consumer in consumers[order[-1]]:
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    ready.append(consumer)
        return order + [index for index, count in enumerate(waiting) if count]

    def _renaming(self, names: list[str]) -> dict[str, str]:
        return {name: self._fresh("t") for name in names if name}

    def _fresh(self, prefix: str) -> str:
        while (name := f"{prefix}{self._random.getrandbits(32):08x}") in self._taken:
            pass
        self._taken.add(name)
        return name


def _outputs(body: GraphProto | FunctionProto) -> Iterator[str]:
    return (name for node in body.node for name in node.output)


def _rename(field: MutableSequence[str], names: _Names) -> None:
    for index, name in enumerate(field):
        if name in names:
            field[index] = names[name]


def _commutes(node: NodeProto) -> bool:
    # Before opset 7 a `broadcast` attribute made these one-sided. A name that is not UTF-8 reads
    # as bytes, and protobuf refuses to store it again.
    plain = node.domain in ("", "ai.onnx") and not node.attribute
    return plain and node.op_type in COMMUTATIVE and [type(name) for name in node.input] == [str, str]
