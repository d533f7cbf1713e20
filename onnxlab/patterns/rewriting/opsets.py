"""One rule serves every opset: what is an attribute in one may be an input in a later one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from onnx.defs import OpSchema

from onnxlab.graph import Model, Node
from onnxlab.graph.ops import constants, schemas
from onnxlab.graph.ops.attributes import non_default
from onnxlab.patterns.language import spelling
from onnxlab.patterns.language.syntax import ABSENT, ANY, Line, Literal, Operand, is_variable


class Moved(NamedTuple):
    """The attributes that became an operator's inputs after the first, and the opset that did it."""

    since: int
    names: tuple[str, ...]


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
MOVED = {
    **{f"Reduce{kind}": Moved(18, ("axes",)) for kind in _REDUCTIONS},
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), Moved(13, ("axes",))),
    "Clip": Moved(11, ("min", "max")),
    "Dropout": Moved(12, ("ratio",)),
    "Pad": Moved(11, ("pads", "value")),
    "Reshape": Moved(5, ("shape",)),
    "Slice": Moved(10, ("starts", "ends", "axes")),
    "Split": Moved(13, ("split",)),
    "TopK": Moved(10, ("k",)),
    "Upsample": Moved(9, ("scales",)),
}

RUNTIME = "onnxruntime"  # Written as the domain of one of `EARLY_OPERATORS`, it asks for it in any opset.

# Attributes that a later opset added, with the value at which the operator does what it did before.
_IMPLIED = {"allowzero": 0, "ceil_mode": 0, "count_include_pad": 0, "noop_with_empty_axes": 0}
_IMPLIED |= {"select_last_index": 0, "training_mode": 0}


class Reading(NamedTuple):
    """A line and a node that are spelled alike: with one input, and all else as attributes."""

    line: Line
    attributes: Mapping[str, Any]


def attributes(node: Node, wanted: Mapping[str, Operand]) -> dict[str, Any]:
    """A node's attributes, and those of the `wanted` that its opset lacks or that are to be unset."""
    found = node.attributes
    for name in wanted.keys() & (_IMPLIED.keys() - found.keys()):
        if name in schemas.defaults(node.domain, node.op, schemas.DEFAULT_OPSET):
            # Before it had the attribute, a BatchNormalization trained when it had further outputs.
            trains = name == "training_mode" and len(node.outputs) > 1
            found[name] = 1 if trains else _IMPLIED[name]
    unset = [name for name, operand in wanted.items() if operand == Literal("")]
    return found | {name: "" for name in unset if name not in non_default(node)}


def is_implied(schema: OpSchema | None, name: str, value: Any) -> bool:
    """Whether an attribute that an operator does not have yet says only what it does anyway."""
    is_missing = schema is not None and name in _IMPLIED and name not in schema.attributes
    return is_missing and spelling.equals(_IMPLIED[name], value)


def takes_inputs(op: str, version: int | None) -> bool:
    """Whether one of the `MOVED` operators has the later spelling in that opset."""
    return (version or 0) >= MOVED[op].since


def spelled_otherwise(line: Line, node: Node) -> bool:
    """Whether the line has as attributes what the node has as inputs, or the other way round."""
    if node.label not in MOVED:
        return False
    if not takes_inputs(node.op, node.version):
        return len(line.inputs) > 1
    names_one = not line.attributes.keys().isdisjoint(MOVED[node.op].names)
    return len(line.inputs) == 1 and (names_one or (line.more_attributes and not line.more_inputs))


def reconciled(model: Model, line: Line, node: Node) -> Reading | str:
    """Both in the spelling with attributes, or why that cannot be."""
    if takes_inputs(node.op, node.version):
        return _node_with_attributes(model, line, node)
    return _line_with_attributes(line, node)


def _node_with_attributes(model: Model, line: Line, node: Node) -> Reading | str:
    since, names = MOVED[node.op]
    found = attributes(node, line.attributes)
    for position, name in enumerate(names, 1):
        if name not in line.attributes:
            continue
        if not (tensor := node.input(position)):
            # Clip's old defaults were the limits of float32, which stand for no bound.
            found[name] = None if node.op == "Clip" else schemas.defaults("", node.op, since - 1).get(name)
        elif (value := constants.small_value(model, tensor, node.scope)) is not None:
            found[name] = value.tolist() if value.dtype.kind == "i" else value
        else:
            return f"{name} ({tensor}) is not a constant"
    further = node.inputs[len(names) + 1 :]
    if node.op == "Slice" and further:
        steps = constants.small_value(model, further[0], node.scope)
        further = () if steps is not None and (steps == 1).all() else further
    if further:
        return f"it has the input {further[-1]}, for which there is no attribute"
    return Reading(line, found)


def _line_with_attributes(line: Line, node: Node) -> Reading | str:
    names = MOVED[node.op].names
    given = {attribute.name for attribute in node.proto.attribute}
    wanted = dict(line.attributes)
    if line.fewest_inputs > len(names) + 1:
        return f"in opset {node.version} it has no input {line.fewest_inputs}"
    for position, name in enumerate(names, 1):
        operand = (
            line.inputs[position] if position < len(line.inputs) else ANY if line.more_inputs else ABSENT
        )
        if is_variable(operand):
            return f"in opset {node.version}, {name} is an attribute and no tensor; capture it as ${name}"
        if operand == ABSENT and name in given:
            return f"{name} is set, not absent"
        if operand not in (ABSENT, ANY):
            if name not in given:
                return f"{name} is absent"
            wanted[name] = operand
    respelled = replace(line, inputs=line.inputs[:1], attributes=wanted)
    return Reading(respelled, attributes(node, wanted))
