"""The interface of the onnx_matcher project. Unlike the rest of onnxlab, it edits a `ModelProto` in place."""

import traceback
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto

from onnxlab.compat import in_place
from onnxlab.errors import OptionError
from onnxlab.graph.editing import proto_steps
from onnxlab.patterns import Pattern
from onnxlab.patterns.language import parser
from onnxlab.patterns.matching import search
from onnxlab.wording import plain

__all__ = [
    "Lexer",
    "Matcher",
    "cleanup",
    "find_consts",
    "find_initializers",
    "find_node_by_input",
    "find_node_by_output",
    "find_nodes_by_input",
    "find_nodes_by_output",
    "log",
    "remove_costnode_by_tensor",
    "remove_node_and_info",
    "remove_node_and_init_by_indexs",
]


class Lexer:
    """A pattern in pieces: its text as `pattern`, its `lines` without spaces, and their `patterns`.

    Each of `patterns` is three lists: the operators, the inputs and the outputs. A malformed pattern raises
    `PatternError`.
    """

    def __init__(self, pattern: str) -> None:
        self.pattern = Pattern(pattern).text
        self.lines = [line for line in pattern.replace(" ", "").splitlines() if line]
        lines = (line for rule in parser.parse(pattern) for line in rule.lines)
        self.patterns = [[list(line.ops), list(line.inputs), list(line.outputs)] for line in lines]


class Matcher:
    """Finds and replaces a pattern, which is given as `text` or as `pattern`.

    Raises:
        PatternError: The pattern is malformed.

    Example:
        >>> Matcher("Conv(?, c0)\\nSigmoid(c0, s0)\\nMul([s0, c0], ?)").print_match(model)
    """

    def __init__(self, text: str | None = None, *, pattern: str | None = None) -> None:
        self.lexer = Lexer(_either(text, pattern, "pattern"))

    def match(self, model: ModelProto) -> list[list[NodeProto]]:
        """The model's own nodes for each match in its main graph."""
        index = in_place.indexed(model)
        found = [
            f.nodes
            for f in search.find(index, parser.parse(self.lexer.pattern))
            if f.nodes[0].scope is index.main
        ]
        # Scripts number their matches, so keep onnx_matcher's order: later branches first.
        found.sort(key=lambda nodes: (nodes[0].index, [-node.index for node in nodes]))
        return [[node.proto for node in nodes] for nodes in found]

    def print_match(self, model: ModelProto) -> None:
        """Print the nodes of each match."""
        matches = self.match(model)
        print(f"Found {len(matches)} subgraphs:")
        for i, nodes in enumerate(matches):
            print(f"  {i}:", plain(", ".join(f"{node.name}({node.op_type})" for node in nodes)))

    def delete(self, model: ModelProto) -> int:
        """Take each match out, and connect what it read to what read it. Returns the count."""
        return self.replace(model)

    def replace(
        self,
        model: ModelProto,
        fn: Callable[..., Any] | None = None,
        *,
        new_graph_fn: Callable[..., Any] | None = None,
    ) -> int:
        """Put `fn(model, i, subgraph)`'s nodes and initializers in each match's place; returns the count.

        A match that lost a node to an earlier one is passed over. On any error the model is restored.
        `new_graph_fn` is another name for `fn`.

        Raises:
            RewriteError: The result would have a dangling input, a duplicate name or a cycle.
        """
        fn = new_graph_fn if fn is None else fn
        if fn is not None and not callable(fn):
            raise OptionError(f"Pass a function fn(model, i, subgraph), not {type(fn).__name__}.")
        matches, backup, count, released = self.match(model), deepcopy(model), 0, set[str]()
        try:
            for i, nodes in enumerate(matches):
                if len(in_place.positions(model.graph, nodes)) == len(nodes):
                    released |= in_place.exchange(model, nodes, *in_place.call(fn, model, i, nodes))
                    count += 1
            in_place.remove_weights(model, released)
            in_place.finish(model, backup)
        except BaseException:
            model.CopyFrom(backup)
            raise
        return count


def log(msg: object) -> None:
    """Print a message with onnx_matcher's prefix and the caller's line number."""
    print(f"[ONNX_Matcher:{traceback.extract_stack(limit=2)[0].lineno}]: {msg}")


def find_nodes_by_input(
    model: ModelProto, name: str | None = None, *, input: str | None = None
) -> list[NodeProto]:
    """The nodes that read a tensor, which is given as `name` or as `input`."""
    name = _either(name, input, "input")
    return [node for node in model.graph.node if name in node.input and node.op_type != "Constant"]


def find_nodes_by_output(
    model: ModelProto, name: str | None = None, *, output: str | None = None
) -> list[NodeProto]:
    """The nodes other than Constants that make a tensor, which is given as `name` or as `output`."""
    name = _either(name, output, "output")
    return [node for node in model.graph.node if name in node.output and node.op_type != "Constant"]


def find_node_by_input(
    model: ModelProto, name: str | None = None, *, input: str | None = None
) -> NodeProto | None:
    """The first of `find_nodes_by_input`, or None."""
    return next(iter(find_nodes_by_input(model, name, input=input)), None)


def find_node_by_output(
    model: ModelProto, name: str | None = None, *, output: str | None = None
) -> NodeProto | None:
    """The first of `find_nodes_by_output`, or None."""
    return next(iter(find_nodes_by_output(model, name, output=output)), None)


def find_consts(model: ModelProto, name: str) -> list[NodeProto]:
    """The Constant nodes that make the tensor `name`."""
    return [node for node in model.graph.node if name in node.output and node.op_type == "Constant"]


def find_initializers(model: ModelProto, name: str) -> list[TensorProto]:
    """The initializers called `name`."""
    return [tensor for tensor in model.graph.initializer if tensor.name == name]


def remove_costnode_by_tensor(
    model: ModelProto, name: str | None = None, *, tensor_name: str | None = None
) -> bool:
    """Remove the Constant node that gives this tensor; returns whether there was one."""
    return bool(in_place.remove(model.graph, find_consts(model, _either(name, tensor_name, "tensor_name"))))


def remove_node_and_init_by_indexs(model: ModelProto, inodes: Iterable[int], inints: Iterable[int]) -> None:
    """Remove the nodes at the indices `inodes`, and the initializers at `inints`. Each goes only once."""
    fields: list[Any] = [model.graph.node, model.graph.initializer]
    # A wrong index raises IndexError here, before anything is removed.
    places = [
        {range(len(field))[i] for i in given} for field, given in zip(fields, (inodes, inints), strict=True)
    ]
    for field, indices in zip(fields, places, strict=True):
        for index in sorted(indices, reverse=True):
            del field[index]


def remove_node_and_info(model: ModelProto, node: NodeProto) -> None:
    """Remove the weights that only `node` reads. As in onnx_matcher, the node itself is the caller's job."""
    in_place.remove_weights(model, set(node.input), [node])


def cleanup(model: ModelProto) -> None:
    """Remove the nodes and initializers that no output needs. The rest stay the objects they were."""
    dead, gone = proto_steps.unused(in_place.indexed(model))
    for scope, names in gone.items():
        in_place.remove(scope.proto, (node.proto for node in scope.nodes if node in dead))
        proto_steps.forget(scope.proto, names)


def _either(ours: str | None, theirs: str | None, keyword: str) -> str:
    """An argument that has two names: onnx_matcher's `keyword`, and the one that it has always had here."""
    given = [each for each in (ours, theirs) if each is not None]
    if len(given) != 1:
        raise TypeError(f"Give the argument {keyword!r} exactly once.")
    return given[0]
