"""The attributes that a new node takes over from a matched one, and those that it loses."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto

from onnxlab.graph import Node
from onnxlab.graph.ops import attributes, schemas
from onnxlab.patterns.language import spelling
from onnxlab.patterns.matching.search import Found
from onnxlab.patterns.rewriting import opsets
from onnxlab.patterns.rewriting.inference import Unfit
from onnxlab.wording import plain, quote

# By name: an attribute, or the tensor that gives its value where the node's opset has made it an input.
Inherited = dict[str, AttributeProto | str]


class Loss(NamedTuple):
    """A matched node, and those of its attributes that the node in its place lacks."""

    node: Node
    attributes: dict[str, Any]
    new_op: str

    @property
    def message(self) -> str:
        spelled = ", ".join(
            name if value is None else f"{name}={spelling.brief(name, value)}"
            for name, value in self.attributes.items()
        )
        old, new, name = self.node.op, self.new_op, self.node.name or self.node.id
        marks = f"{new}<...> after '=>'" if new == old else f"{old}<...> before '=>' and {new}<...> after it"
        return plain(
            f"The new {new} loses {spelled} of {quote(name)}. To keep all attributes, write {marks}, "
            "or copy them in the function. To change one, set it."
        )


def other_attributes(found: Found, new: NodeProto, reads: Sequence[Any]) -> Inherited:
    """What `...` stands for among the attributes of a new node."""
    marked = {node: line for node, line in zip(found.nodes, found.lines, strict=True) if line.more_attributes}
    old = _remade(list(marked or found.nodes), new, reads)
    if old is None and len(marked) == 1:
        (old,) = marked
    if old is None:
        raise Unfit(f"it is unclear whose attributes {new.op_type} takes; write <...> on just that line")
    line = found.lines[found.nodes.index(old)]
    taken: Inherited = {attribute.name: attribute for attribute in old.proto.attribute}
    if new.op_type in opsets.MOVED or opsets.spelled_otherwise(line, old):
        taken |= _moved_inputs(old.label, old.inputs)
    named = line.attributes if line.more_attributes else ()
    return {name: value for name, value in taken.items() if name not in named}


def _moved_inputs(op: str, inputs: Sequence[str]) -> dict[str, str]:
    """The tensors that give what an earlier opset has as attributes, by the names of those."""
    names = opsets.MOVED[op].names if op in opsets.MOVED else ()
    return {name: tensor for name, tensor in zip(names, inputs[1:], strict=False) if tensor}


def further_inputs(found: Found, new: NodeProto) -> Inherited:
    """What `...` stands for among the inputs, where the matched node's opset has those as attributes."""
    ((line, old),) = (
        (line, node) for line, node in zip(found.lines, found.nodes, strict=True) if line.more_inputs
    )
    if old.label not in opsets.MOVED or new.op_type not in opsets.MOVED:
        return {}
    names = set(opsets.MOVED[old.op].names[max(len(line.inputs) - 1, 0) :])
    names &= set(opsets.MOVED[new.op_type].names)
    return {attribute.name: attribute for attribute in old.proto.attribute if attribute.name in names}


def losses(found: Found, new_nodes: Sequence[NodeProto]) -> Iterator[Loss]:
    """The matched nodes that are made anew without an attribute which was not at its default."""
    if not any(node.proto.attribute or node.op in opsets.MOVED for node in found.nodes):
        return
    for new in new_nodes:
        # A single node of that operator is remade too if it now reads or writes a helper tensor.
        is_alone = sum(other.op_type == new.op_type for other in new_nodes) == 1
        old = _remade(list(found.nodes), new, new.input, alone_will_do=is_alone)
        settings = _settings(old) if old else {}
        if old is None:
            old = next((node for node in found.nodes if [*node.inputs[:1]] == new.input[:1]), None)
            settings = _settings_for(new, old, found) if old else {}
        kept = {attribute.name for attribute in new.attribute}.union(_moved_inputs(new.op_type, new.input))
        lost = {name: value for name, value in settings.items() if name not in kept}
        if old and old.op != "Constant" and lost:
            yield Loss(old, lost, new.op_type)


def _settings(node: Node) -> dict[str, Any]:
    """A node's attributes that are not at their defaults. Those that its opset has as inputs are None."""
    return attributes.non_default(node) | dict.fromkeys(_moved_inputs(node.label, node.inputs))


def _settings_for(new: NodeProto, old: Node, found: Found) -> dict[str, Any]:
    """What the pattern leaves open about a node, and another operator in its place could be told too."""
    schema = schemas.schema(schemas.domain(new.domain), new.op_type, old.scope.opsets.get(new.domain))
    # A runtime's operator has no schema here, but is named after the one that it extends, as FusedConv is.
    known = schema.attributes if schema else old.attributes if new.op_type.endswith(old.op) else ()
    named = found.lines[found.nodes.index(old)].attributes
    return {name: value for name, value in _settings(old).items() if name in known and name not in named}


def _remade(
    matched: list[Node], new: NodeProto, reads: Sequence[Any], alone_will_do: bool = True
) -> Node | None:
    """The matched node with the same operator that a new one stands for, by the tensors that they share."""
    same = [node for node in matched if (node.domain, node.op) == (schemas.domain(new.domain), new.op_type)]
    by_output = [node for node in same if node.id in new.output]
    by_input = [node for node in same if reads and node.input(0) == reads[0]]
    options = by_output or by_input or (same if alone_will_do else [])
    return options[0] if len(options) == 1 else None
