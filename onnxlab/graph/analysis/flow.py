"""Which tensors' values depend on which, through bodies and function calls. A mere shape carries no value."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxlab.graph.analysis import traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.model import Model
from onnxlab.graph.scope import Node, Scope

Value = tuple[Scope, str]  # a tensor, and the scope that defines it


def callee(model: Model, node: Node) -> Scope | None:
    """The model's own function that a node calls."""
    return model.functions.get((node.domain, node.op, node.proto.overload)) if model.functions else None


def callers(model: Model, body: Scope) -> list[Node]:
    """The nodes that run a subgraph or a function."""
    return [body.owner] if body.owner else _calls(model).get(body, [])


@once_per_model
def _calls(model: Model) -> dict[Scope, list[Node]]:
    found: dict[Scope, list[Node]] = {}
    for node in model.nodes if model.functions else ():
        if function := callee(model, node):
            found.setdefault(function, []).append(node)
    return found


def returned_as(model: Model, value: Value) -> list[Value]:
    """What a result of a function or of an If's branch is called outside it."""
    scope, name = value
    if name not in scope.returned or (scope.owner and scope.owner.op != "If"):
        return []
    return [
        (node.scope, outer)
        for node in callers(model, scope)
        for inner, outer in zip(scope.outputs, node.outputs, strict=False)
        if inner == name and outer
    ]


def operands(node: Node, positions: slice = slice(None)) -> list[Value]:
    return _seen_from(node.scope, node.inputs[positions])


def results(nodes: Iterable[Node]) -> list[Value]:
    return [(node.scope, name) for node in nodes for name in node.outputs if name]


def upstream(model: Model, values: Iterable[Value]) -> set[Value]:
    """These tensors, and all whose values they depend on."""
    return _reached(_sources(model), values)


def downstream(model: Model, values: Iterable[Value]) -> set[Value]:
    """These tensors, and all that depend on their values."""
    return _reached(_dependents(model), values)


@once_per_model
def from_inputs(model: Model) -> set[Value]:
    """The tensors that depend on what is fed, and not only on its sizes."""
    return downstream(model, ((model.main, name) for name in model.fed_inputs))


@once_per_model
def sizing_inputs(model: Model) -> set[str]:
    """The inputs whose values, and not only their shapes, decide a tensor's size or how long a loop runs."""
    sizes = []
    for node in model.nodes:
        sizes += _seen_from(node.scope, map(node.input, traits.SIZE_OPERANDS.get(node.op, ())))
        if node.op == "Loop" and (body := node.bodies.get("body")):
            sizes += _seen_from(body, body.outputs[:1])
    sources = upstream(model, sizes) if sizes else ()
    return {name for name in model.fed_inputs if (model.main, name) in sources}


def _reached(edges: Mapping[Value, Sequence[Value]], values: Iterable[Value]) -> set[Value]:
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += edges.get(value, ())
    return found


@once_per_model
def _sources(model: Model) -> dict[Value, list[Value]]:
    found: dict[Value, list[Value]] = {}
    for node in model.nodes:
        for value, sources in _links(model, node):
            found.setdefault(value, []).extend(sources)
    return found


@once_per_model
def _dependents(model: Model) -> dict[Value, list[Value]]:
    found: dict[Value, list[Value]] = {}
    for value, sources in _sources(model).items():
        for source in sources:
            found.setdefault(source, []).append(value)
    return found


def _links(model: Model, node: Node) -> Iterator[tuple[Value, list[Value]]]:
    """Each tensor that a node gives a value, with those that it takes it from."""
    if function := callee(model, node):
        for inner, outer in zip(function.inputs, node.inputs, strict=False):
            yield (function, inner), _seen_from(node.scope, [outer])
        for inner, outer in zip(function.outputs, node.outputs, strict=False):
            yield (node.scope, outer), _seen_from(function, [inner])
        return
    if traits.has(node.op, Trait.MEASURES):
        return
    sources = operands(node, slice(1 if node.op == "CastLike" else None))
    for body in node.bodies.values():
        returned = _seen_from(body, body.outputs)
        for position, name in enumerate(body.inputs):
            yield (body, name), operands(node, slice(position, position + 1)) + _carried(node, body, position)
        sources = sources + returned
    yield from ((value, sources) for value in results([node]))


def _carried(node: Node, body: Scope, position: int) -> list[Value]:
    """The result of a loop's body that one of its inputs holds in the next round."""
    if node.op == "Loop":  # The round's number comes first, and is no result.
        return _seen_from(body, body.outputs[position - 1 : position] if position else [])
    is_state = position < len(body.inputs) - node.attributes.get("num_scan_inputs", len(body.inputs))
    return _seen_from(body, body.outputs[position : position + is_state])


def _seen_from(scope: Scope, names: Iterable[str]) -> list[Value]:
    return [(home, name) for name in names if name and (home := scope.home(name))]
