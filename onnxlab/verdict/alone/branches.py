"""Make two models take the branches that lead to a changed region, whatever their conditions say."""

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import helper, numpy_helper

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow
from onnxlab.graph.analysis.ranges import Range, Ranges
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.names import FreshNames
from onnxlab.verdict.changes import Changes, Region

Route = frozenset[tuple[Node, bool]]  # the Ifs of both models on the way to a body, each with its condition


def routes(models: tuple[Model, Model], changes: Changes, region: Region) -> set[Route]:
    """One for each branch that holds some of a region's nodes."""
    found = set()
    for model, nodes in zip(models, (region.a, region.b), strict=True):
        for node in {node.scope: node for node in nodes}.values():
            steps = list(_enclosing(model, node))
            partners = [(changes.partner[each], way) for each, way in steps if each in changes.partner]
            found.add(frozenset(steps + [(each, way) for each, way in partners if each.op == "If"]))
    return found - {frozenset()}


def _enclosing(model: Model, node: Node) -> Iterator[tuple[Node, bool]]:
    scope = node.scope
    while owner := scope.owner or next(
        iter(flow.callers(model, scope) if scope is not model.main else ()), None
    ):
        if owner.op == "If":
            yield owner, scope is owner.bodies.get("then_branch")
        scope = owner.scope


def is_closed(model: Model, route: Route, ranges: Ranges) -> bool:
    """Whether the analysis rules out that a model goes this way."""
    own = ((node, way) for node, way in route if node.scope in model.scopes)
    return any(ranges.of(node.inputs[0], node.scope) == Range(not way, not way) for node, way in own)


def is_about_sizes(models: tuple[Model, Model], route: Route) -> bool:
    """Whether no value that is fed has a say in it."""
    conditions = {value for node, _ in route for value in flow.operands(node, slice(1))}
    return all(conditions.isdisjoint(flow.from_inputs(model)) for model in models)


def forced(model: Model, route: Route) -> tuple[Model, Mapping[Node, Node]]:
    """The model with constant conditions on this route, and the original of each of its nodes."""
    proto, fresh, ways = model.copy_proto(), FreshNames(), dict(route)
    for scope, body in proto_steps.bodies(model, proto).items():
        for node in (node for node in scope.nodes if node in ways):
            body.node[node.index].input[0] = name = fresh(model, "forced")
            value = numpy_helper.from_array(np.array(ways[node]))
            body.node.append(helper.make_node("Constant", [], [name], value=value))
    copy = model.derive(proto)
    twins = zip(copy.scopes, model.scopes, strict=True)
    return copy, {new: old for each in twins for new, old in zip(each[0].nodes, each[1].nodes, strict=False)}
