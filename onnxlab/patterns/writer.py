"""Write the pattern for a selection of nodes."""

import json
import re
from collections import Counter
from typing import Any

import numpy as np

from onnxlab.errors import OptionError
from onnxlab.graph import Model, Node
from onnxlab.graph.ops import constants, schemas, types
from onnxlab.patterns.language import spelling

_LONGEST_LIST = 16  # items
_LONGEST_INPUT = 32  # characters; a longer constant is a weight, and gets a name
RESERVED = {"where", "not", "inf", "nan"}


def write(model: Model, nodes: list[Node]) -> str:
    if len({node.scope for node in nodes}) != 1:
        raise OptionError("Select at least one node, and all of them in one graph, subgraph or function.")
    chosen = {node for node in nodes if node.op != "Constant"} or set(nodes)  # constants become literals
    writer = _Writer(model, [node for node in nodes[0].scope.order if node in chosen])
    lines = [writer.line(node) for node in writer.nodes]
    conditions = ", ".join(f"const({name})" for name in writer.weights)
    return "\n".join([*lines, f"where {conditions}"] if conditions else lines)


def operator(node: Node) -> str:
    """In quotes, unless it is a plain name."""
    plain = re.fullmatch(r"[A-Za-z_]\w*(\.\w+)*", node.label) and node.label not in RESERVED
    return node.label if plain else json.dumps(node.label)


class _Writer:
    """Writes a line for each node, and gives their tensors short variables."""

    def __init__(self, model: Model, nodes: list[Node]) -> None:
        self.model, self.nodes = model, nodes
        self.counts: Counter[str] = Counter()
        self.weights: list[str] = []
        self.made = {name for node in nodes for name in node.outputs}
        self.variables: dict[str, str] = {}
        self.links = self._links()

    def _links(self) -> set[str]:
        """The shared constants that must keep a name, because only they connect the selection."""
        group = {node: {node} for node in self.nodes}  # the nodes that each is connected with so far
        touching: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in filter(None, node.inputs + node.outputs):
                touching.setdefault(name, []).append(node)
        links, scope = set(), self.nodes[0].scope

        def is_outer_constant(name: str) -> bool:
            return name not in self.made and constants.is_constant(self.model, name, scope)

        for name in sorted(touching, key=is_outer_constant):  # Constants link only what nothing else does.
            first, *others = touching[name]
            for other in others:
                if group[other] is not group[first]:
                    links.add(name)
                    group[first] |= group[other]
                    group |= dict.fromkeys(group[other], group[first])
        if apart := [node for node in self.nodes if node not in group[self.nodes[0]]]:
            raise OptionError(
                f"A pattern is connected, but {self.nodes[0].id!r} and {apart[0].id!r} are not. "
                "Select the nodes between them as well."
            )
        return links

    def line(self, node: Node) -> str:
        inputs = ", ".join(self._operand(node, position) for position in range(len(node.inputs)))
        outputs = ", ".join(self._variable(name, node.op.lower()) if name else "?" for name in node.outputs)
        return f"{outputs} = {operator(node)}{_attributes(node)}({inputs})"

    def _operand(self, node: Node, position: int) -> str:
        if not (name := node.inputs[position]):
            return '""'
        if name in self.made or not constants.is_constant(self.model, name, node.scope):
            return self._variable(name, "x")
        array = None if name in self.links else constants.small_value(self.model, name, node.scope)
        if (literal := _literal(array)) and literal != '""' and len(literal) <= _LONGEST_INPUT:
            return literal
        if name not in self.variables:
            self.weights.append(self._variable(name, "w"))
        return self.variables[name]

    def _variable(self, tensor: str, stem: str) -> str:
        if tensor not in self.variables:
            stem = re.sub("[^a-z]", "", stem) or "t"
            self.counts[stem] += 1
            numbered = self.counts[stem] > 1 or stem in RESERVED
            self.variables[tensor] = f"{stem}{self.counts[stem]}" if numbered else stem
        return self.variables[tensor]


def _attributes(node: Node) -> str:
    """Those that differ from their defaults, and that a pattern can spell."""
    defaults, spelled = schemas.defaults(node.domain, node.op, node.version), []
    for name, value in node.attributes.items():
        text = _literal(spelling.as_array(value))
        if name == "to" and value in types.dtypes().values():
            text = types.dtype_name(value)
        if text and value != defaults.get(name) and name.isidentifier():
            spelled.append(f"{name}={text}")
    return f"<{', '.join(spelled)}>" if spelled else ""


def _literal(array: Any) -> str | None:
    if array is None or array.ndim > 1 or array.size > _LONGEST_LIST or array.dtype.kind == "c":
        return None
    if array.dtype.kind == "V":  # ml_dtypes prints too few digits to tell its values apart
        array = array.astype(np.float32)
    return spelling.spell(array)
