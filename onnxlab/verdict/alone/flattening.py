"""Two models with the bodies on a route brought into their main graphs, whatever their conditions say."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from onnxlab.blame import inlining
from onnxlab.errors import RunError
from onnxlab.graph import Model, Node
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.names import FreshNames, rename
from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.runners import Run
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.alone.routes import Route, conditions
from onnxlab.verdict.execution.seeding import Seeder
from onnxlab.verdict.pair import Pair


class Flat(NamedTuple):
    """A pair that was made from the user's, and for each of its nodes the user's node that it stands for."""

    pair: Pair
    originals: Mapping[Node, Node]

    def changed_to(self, a: Model, b: Model, sources: Mapping[Node, Node]) -> "Flat":
        """`sources` has this pair's node for each one of the new models."""
        pair = replace(self.pair, a=replace(self.pair.a, model=a), b=replace(self.pair.b, model=b))
        return Flat(pair, {new: self.originals[old] for new, old in sources.items() if old in self.originals})


def unoptimized(pair: Pair) -> Flat:
    """The pair as its graphs say, with random operators seeded alike."""
    a, b = (replace(side.unoptimized, model=Seeder(pair).model(side, 0)) for side in pair.sides)
    return Flat(replace(pair, a=a, b=b), _twins(a.model, pair.a.model) | _twins(b.model, pair.b.model))


def along(flat: Flat, route: Route, feed: Feed, worker: Worker) -> Flat:
    """Calls and branches are inlined. Inside a loop, the outputs are those of one more trip of its body.

    Raises `RunError` if the two models have no like loops there.
    """
    loops = {node for node, _ in route} - conditions(route).keys()
    ways = {
        node: way for node, old in flat.originals.items() if (way := conditions(route).get(old)) is not None
    }
    (a, b), before = (_forced(side.model, ways) for side in flat.pair.sides), flat.pair
    flat = flat.changed_to(a, b, _twins(a, before.a.model) | _twins(b, before.b.model))
    while True:
        flat = _inlined(flat, feed, worker)
        if not loops:
            return flat
        in_a, in_b = (
            next((node for node in side.model.main.nodes if flat.originals.get(node) in loops), None)
            for side in flat.pair.sides
        )
        if in_a is None or in_b is None or _interface(in_a) != _interface(in_b):
            raise RunError("The models have no like loops.")
        loops -= {flat.originals[in_a], flat.originals[in_b]}
        (a, from_a), (b, from_b) = _with_trip(flat.pair.a.model, in_a), _with_trip(flat.pair.b.model, in_b)
        flat = flat.changed_to(a, b, from_a | from_b)
        outputs = [Port(*names) for names in zip(a.main.outputs, b.main.outputs, strict=True)]
        names = {port.a: port.b for port in (*flat.pair.inputs, *outputs) if port.a and port.b}
        flat = flat._replace(pair=replace(flat.pair, outputs=outputs, names=names))


def _twins(copy: Model, model: Model) -> dict[Node, Node]:
    """For a copy that differs only in attributes, operands and nodes that were added at the end."""
    scopes = zip(copy.scopes, model.scopes, strict=False)
    return {new: old for ours, theirs in scopes for new, old in zip(ours.nodes, theirs.nodes, strict=False)}


def _constant(name: str, value: np.generic) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def _forced(model: Model, ways: Mapping[Node, bool]) -> Model:
    proto, fresh = model.copy_proto(), FreshNames()
    for scope, body in proto_steps.bodies(model, proto).items():
        for node in (node for node in scope.nodes if node in ways):
            body.node[node.index].input[0] = name = fresh(model, "forced")
            body.node.append(_constant(name, np.bool_(ways[node])))
    return model.derive(proto)


def _inlined(flat: Flat, feed: Feed, worker: Worker) -> Flat:
    a, b = flat.pair.sides
    sides = inlining.inline(
        worker, Run(a.model, a.runtime, feed.a, {}), Run(b.model, b.runtime, feed.b, {}), {}
    )
    sources = {node: each.original(node) for each in sides for node in each.run.model.nodes}
    return flat.changed_to(sides[0].run.model, sides[1].run.model, sources)


def _interface(loop: Node) -> tuple[str, int, int]:
    if loop.op not in ("Loop", "Scan") or "body" not in loop.bodies:
        raise RunError(f"The body of a {loop.op} cannot be run alone.")
    return loop.op, len(loop.bodies["body"].inputs), len(loop.bodies["body"].outputs)


def _with_trip(model: Model, loop: Node) -> tuple[Model, dict[Node, Node]]:
    """The model with a copy of the loop's body after it, and the body's node for each one of that copy.

    The trip starts from the loop's last state. That is as real as any, and no constant as the first may be.
    """
    scope, proto, fresh = loop.bodies["body"], model.copy_proto(), FreshNames()
    body, graph = deepcopy(scope.proto), proto.graph
    assert isinstance(body, GraphProto)
    rename(body, {name: fresh(model, name) for name in sorted(scope.defined)})
    graph.node.extend(_trip_inputs(loop, [value.name for value in body.input], fresh(model, "first")))
    graph.node.extend(proto_steps.store(proto, graph, body.initializer))
    graph.sparse_initializer.extend(body.sparse_initializer)
    start = len(graph.node)
    for node in body.node:
        node.name = ""
    graph.node.extend(body.node)
    del graph.output[:]
    for value in body.output:
        graph.node.append(helper.make_node("Identity", [value.name], [fresh(model, "result")]))
        graph.output.add(name=graph.node[-1].output[0])
    copy = model.derive(proto)

    def with_inner(node: Node) -> list[Node]:
        return [
            node,
            *(each for body in node.bodies.values() for scope in body.walk() for each in scope.nodes),
        ]

    copied = zip(copy.main.nodes[start:], scope.nodes, strict=False)
    return copy, {x: y for new, old in copied for x, y in zip(with_inner(new), with_inner(old), strict=True)}


def _trip_inputs(loop: Node, names: list[str], first: str) -> list[NodeProto]:
    """The nodes that make a body's inputs. `first` is a free name."""
    nodes = [_constant(first, np.int64(0))]
    if loop.op == "Loop":
        counter, condition, *carried = names
        nodes += [helper.make_node("Identity", [first], [counter]), _constant(condition, np.True_)]
        starts = loop.inputs[2:]
    else:
        count = len(names) - loop.attributes["num_scan_inputs"]
        carried, starts = names[:count], loop.inputs[:count]
        axes = loop.attributes.get("scan_input_axes") or [0] * len(names)
        for name, whole, axis in zip(names[count:], loop.inputs[count:], axes, strict=False):
            nodes.append(helper.make_node("Gather", [whole, first], [name], axis=axis))
    for place, (name, start) in enumerate(zip(carried, starts, strict=False)):
        last = loop.outputs[place] if place < len(loop.outputs) else ""
        nodes.append(helper.make_node("Identity", [last or start], [name]))
    return nodes
