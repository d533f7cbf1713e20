"""Bring the bodies that run on one sample into the main graph, so that their nodes get layers like any other.

Function calls are inlined, and each If is replaced by the branch that it takes. Every node carries a number
in its doc string on the way, by which its tensors are traced back to where the user knows them.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, helper, inliner

from onnxlab.blame.measuring.capture import Capture
from onnxlab.graph import Model, Node
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.names import FreshNames, rename
from onnxlab.runners import Run
from onnxlab.runners.process.worker import Worker


class Place(NamedTuple):
    """A tensor as the user knows it: the body that it is in, and its own name there."""

    scope: str
    name: str


@dataclass(frozen=True)
class Inlined:
    """A model on one sample, with its nodes in order. `originals` is empty where nothing had to change."""

    run: Run
    originals: list[Node]

    def original(self, node: Node) -> Node:
        """The user's node that one of this model's stands for."""
        number = node.proto.doc_string.partition(":")[0]
        return self.originals[int(number)] if self.originals and number.isdigit() else node

    def place(self, name: str) -> Place:
        node = self.run.model.main.producers.get(name)
        if node is None or (original := self.original(node)) is node:
            return Place("", name)
        _, is_result_of_if, index = node.proto.doc_string.partition(":")
        return Place(
            original.scope.path, original.outputs[int(index) if is_result_of_if else node.outputs.index(name)]
        )


def inline(worker: Worker, a: Run, b: Run, partners: Mapping[Node, Node]) -> tuple[Inlined, Inlined]:
    """Both models without function calls, and without the Ifs in which they go the same way.

    Where partners take different branches, the fault lies before them, so each stays one layer.
    """
    sides = [_inlined(a), _inlined(b)]
    while True:
        choices = [_choices(worker, side) for side in sides]
        taken: dict[Node, list[bool]] = {}
        for side, found in zip(sides, choices, strict=True):
            for node, choice in found.items():
                taken.setdefault(side.original(node), []).append(choice)
        agreed = {
            node for node, ways in taken.items() if node not in partners or taken.get(partners[node]) == ways
        }
        if not agreed:
            return sides[0], sides[1]
        sides = [
            _with_branches(
                side, {node: choice for node, choice in found.items() if side.original(node) in agreed}
            )
            for side, found in zip(sides, choices, strict=True)
        ]


def in_order(run: Run) -> Inlined:
    """A model with its bodies left as they are."""
    main = run.model.main
    return Inlined(run, []) if main.order == main.nodes else _numbered(run)


def _inlined(run: Run) -> Inlined:
    model = run.model
    if not (model.functions or "If" in model.main.by_op):
        return in_order(run)
    numbered = _numbered(run)
    if not model.functions or model.problems:
        return numbered
    return _changed(numbered, inliner.inline_local_functions(numbered.run.model.proto))


def _numbered(run: Run) -> Inlined:
    model, proto = run.model, run.model.copy_proto()
    bodies = proto_steps.bodies(model, proto)
    originals = [node for scope in model.scopes for node in scope.nodes]
    for number, node in enumerate(originals):
        bodies[node.scope].node[node.index].doc_string = str(number)
    return _changed(Inlined(run, originals), model.derive(proto).sorted_proto())


def _changed(side: Inlined, proto: ModelProto) -> Inlined:
    return Inlined(side.run._replace(model=side.run.model.derive(proto)), side.originals)


def _choices(worker: Worker, side: Inlined) -> dict[Node, bool]:
    """The condition of each If in the main graph, as far as the model runs."""
    model = side.run.model
    nodes = [node for node in model.main.by_op.get("If", ()) if not node.domain]
    values = Capture(worker, side.run, "conditions").values({node.inputs[0] for node in nodes})
    return {node: bool(values[node.inputs[0]].any()) for node in nodes if node.inputs[0] in values}


def _with_branches(side: Inlined, choices: Mapping[Node, bool]) -> Inlined:
    model, fresh = side.run.model, FreshNames()
    proto = model.copy_proto()
    nodes: list[NodeProto] = []
    for node in model.main.nodes:
        if node not in choices:
            nodes.append(node.proto)
            continue
        branch = _own_names(model, node, "then_branch" if choices[node] else "else_branch", fresh)
        nodes += proto_steps.store(proto, proto.graph, branch.initializer)
        proto.graph.sparse_initializer.extend(branch.sparse_initializer)
        nodes += branch.node
        for index, (inner, outer) in enumerate(zip(branch.output, node.outputs, strict=False)):
            if outer:
                nodes.append(helper.make_node("Identity", [inner.name], [outer]))
                nodes[-1].doc_string = f"{node.proto.doc_string}:{index}"
    proto_steps.assign(proto.graph.node, nodes)
    return _changed(side, proto)


def _own_names(model: Model, node: Node, attribute: str, fresh: FreshNames) -> GraphProto:
    """A copy of a branch whose tensors and nodes clash with none in the main graph."""
    scope = node.bodies[attribute]
    branch = deepcopy(scope.proto)
    assert isinstance(branch, GraphProto)
    rename(branch, {name: fresh(model, name) for name in sorted(scope.defined)})
    for inner in branch.node:
        inner.name = fresh(model, inner.name) if inner.name else ""
    return branch
