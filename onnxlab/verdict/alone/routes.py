"""The way from a model's main graph to the body that holds a changed region."""

from collections.abc import Iterator

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow
from onnxlab.graph.analysis.ranges import Range, Ranges
from onnxlab.verdict.changes import Body, Changes, Region
from onnxlab.verdict.pair import Letter

# The Ifs, Loops and Scans of both models on the way. An If has its condition, and the others have True.
Route = frozenset[tuple[Node, bool]]
_LETTERS: tuple[Letter, Letter] = "A", "B"


def routes(models: tuple[Model, Model], changes: Changes, region: Region) -> dict[Route, set[Body]]:
    """The bodies that hold a region's nodes, by their route. A function needs none, since it is inlined."""
    found: dict[Route, set[Body]] = {}
    for letter, model, nodes in zip(_LETTERS, models, (region.a, region.b), strict=True):
        for node in {node.scope: node for node in nodes}.values():
            steps = list(_enclosing(model, node))
            partners = [(changes.partner.get(each, each), way) for each, way in steps]
            if route := frozenset(steps + [(each, way) for each, way in partners if each.bodies]):
                found.setdefault(route, set()).add(Body(letter, node.scope.path))
    return found


def _enclosing(model: Model, node: Node) -> Iterator[tuple[Node, bool]]:
    scope = node.scope
    while scope is not model.main and (owner := scope.owner or next(iter(flow.callers(model, scope)), None)):
        if owner.bodies:
            yield owner, scope is not owner.bodies.get("else_branch")
        scope = owner.scope


def conditions(route: Route) -> dict[Node, bool]:
    return {node: way for node, way in route if node.op == "If"}


def is_closed(model: Model, route: Route, ranges: Ranges) -> bool:
    """Whether the analysis rules out that a model goes this way."""
    own = ((node, way) for node, way in conditions(route).items() if node.scope in model.scopes)
    return any(ranges.of(node.inputs[0], node.scope) == Range(not way, not way) for node, way in own)


def is_about_sizes(models: tuple[Model, Model], route: Route) -> bool:
    """Whether it passes Ifs, and no value that is fed has a say in any of them."""
    values = {value for node in conditions(route) for value in flow.operands(node, slice(1))}
    return bool(values) and all(values.isdisjoint(flow.from_inputs(model)) for model in models)
