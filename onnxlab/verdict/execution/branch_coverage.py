"""Make a model report which of its bodies ran: the branches of an If, a Loop's body, a function."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.analysis import flow
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.names import FreshNames

_CONTROL = {"If", "Loop", "Scan"}


def reporting(model: Model) -> ModelProto:
    """The model with one more output, the last: a 1 for each of `model.scopes` that ran.

    Every scope returns a vector with a 1 at its own place, and at those of the scopes that it ran.
    """
    copy, fresh = model.derive(model.copy_proto()), FreshNames()
    count = len(model.scopes)
    for scope, twin in zip(model.scopes, copy.scopes, strict=True):
        if scope.owner and scope.owner.op not in _CONTROL:
            continue
        own, by_rows = fresh(model, "ran"), fresh(model, "by_rows")
        # The bodies of other operators cannot report, so they count as run with their owners.
        silent = [body for node in scope.nodes if node.op not in _CONTROL for body in node.bodies.values()]
        added = [
            _constant(own, np.array([[each is scope or each in silent for each in model.scopes]], "f")),
            _constant(by_rows, np.array([-1, count], np.int64)),
        ]
        rows = [own]
        for node in scope.nodes:
            if (results := _result_count(model, node)) is not None:
                inner, row = fresh(model, "inner_runs"), fresh(model, "inner_rows")
                _add_result(twin.proto.node[node.index], results, inner)
                added.append(helper.make_node("Reshape", [inner, by_rows], [row]))
                rows.append(row)
        stacked, total = fresh(model, "all_rows"), fresh(model, "runs")
        added.append(helper.make_node("Concat", rows, [stacked], axis=0))
        if scope.opsets.get("", 0) >= 18:  # From then on, the axes are an operand.
            added.append(_constant(axes := fresh(model, "first_axis"), np.zeros(1, np.int64)))
            added.append(helper.make_node("ReduceMax", [stacked, axes], [total]))
        else:
            added.append(helper.make_node("ReduceMax", [stacked], [total], axes=[0]))
        twin.proto.node.extend(added)
        if isinstance(twin.proto, FunctionProto):
            twin.proto.output.append(total)
        else:
            twin.proto.output.append(helper.make_tensor_value_info(total, TensorProto.FLOAT, [1, count]))
    return copy.proto


def idle(model: Model, report: Any) -> set[str]:
    """The paths of the scopes that did not run, from the last output of `reporting(model)`."""
    return {scope.path for scope, ran in zip(model.scopes, report.reshape(-1), strict=True) if not ran}


@once_per_model
def certain(model: Model) -> Collection[Scope]:
    """The scopes that run whatever the inputs are: the main graph, and the functions that it always calls."""
    found, pending = {model.main}, [model.main]
    while pending:
        called = {scope for node in pending.pop().nodes if (scope := flow.callee(model, node))}
        pending += called - found
        found |= called
    return found


def _result_count(model: Model, node: Node) -> int | None:
    """How many results a node that runs other scopes has at most; None for any other node."""
    if function := flow.callee(model, node):
        return len(function.outputs)
    if node.op in _CONTROL and node.bodies:
        return len(next(iter(node.bodies.values())).outputs) - (node.op == "Loop")  # less its condition
    return None


def _add_result(node: NodeProto, declared: int, name: str) -> None:
    node.output.extend([""] * (declared - len(node.output)) + [name])
    for attribute in node.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)


def _constant(name: str, value: np.ndarray) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
