"""The attributes that a new node takes over from a matched one, and those that it loses."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto

from onnxlab.graph import Node
from onnxlab.graph.ops import attributes, schemas
from onnxlab.patterns import opsets, spelling
from onnxlab.patterns.inference import Unfit
from onnxlab.patterns.search import Found
from onnxlab.wording import plain, quote

# By name: an attribute, or the tensor that gives its value where the node's opset has made it an input.
Inherited = dict[str, AttributeProto | str]


class Loss(NamedTuple):
    """A matched node, and those of its attributes that the node in its place lacks."""

    node: Node
    attributes: dict[str, Any]

    @property
    def message(self) -> str:
        spelled = ", ".join(
            f"{name}={spelling.brief(name, value)}" for name, value in self.attributes.items()
        )
        op, name = self.node.op, self.node.name or self.node.id
        return plain(
            f"The new {op} loses {spelled} of {quote(name)}. To keep all attributes, write {op}<...> after "
            "'=>', or copy them in the function. To change one, set it."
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
    if opsets.spelled_otherwise(line, old):
        moved = zip(opsets.MOVED[old.op].names, old.inputs[1:], strict=False)
        taken |= {name: tensor for name, tensor in moved if tensor}
    named = line.attributes if line.more_attributes else ()
    return {name: value for name, value in taken.items() if name not in named}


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
    if not any(node.proto.attribute for node in found.nodes):
        return
    for new in new_nodes:
        # A single node of that operator is remade too if it now reads or writes a helper tensor.
        is_alone = sum(other.op_type == new.op_type for other in new_nodes) == 1
        old = _remade(list(found.nodes), new, new.input, alone_will_do=is_alone)
        if old is None or old.op == "Constant":
            continue
        kept = {attribute.name for attribute in new.attribute}
        if lost := {name: value for name, value in attributes.non_default(old).items() if name not in kept}:
            yield Loss(old, lost)


def _remade(
    matched: list[Node], new: NodeProto, reads: Sequence[Any], alone_will_do: bool = True
) -> Node | None:
    """The matched node with the same operator that a new one stands for, by the tensors that they share."""
    same = [node for node in matched if (node.domain, node.op) == (schemas.domain(new.domain), new.op_type)]
    by_output = [node for node in same if node.id in new.output]
    by_input = [node for node in same if reads and node.input(0) == reads[0]]
    options = by_output or by_input or (same if alone_will_do else [])
    return options[0] if len(options) == 1 else None
