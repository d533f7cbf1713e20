"""Go into a Loop or a Scan: run both bodies on A's state, and hand over the iterations that differ."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto, TypeProto, helper

from onnxlab import metrics, progress
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame.case import Case
from onnxlab.blame.measuring import capture
from onnxlab.blame.measuring.capture import Capture
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner
from onnxlab.blame.pieces import Piece
from onnxlab.errors import RunError
from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.ports import Port
from onnxlab.runners import ModelRunner, Run, Timeout
from onnxlab.runners.process import tensor_store

_MOST_ITERATIONS = 20_000


class _Loop(NamedTuple):
    """A Loop or a Scan, with the values of all that it reads."""

    node: Node
    values: Mapping[str, Any]

    @property
    def body(self) -> Scope:
        return self.node.bodies["body"]

    @property
    def lead(self) -> int:
        """A Loop's body has its condition before the outputs that the node hands on."""
        return int(self.node.op == "Loop")

    @property
    def carried(self) -> int:
        others = 2 if self.node.op == "Loop" else self.node.attributes["num_scan_inputs"]
        return len(self.body.inputs) - others

    def first_state(self) -> list[Any]:
        return [self.values[name] for name in self.node.inputs[2 * self.lead :][: self.carried]]

    def feed(self, iteration: int, state: list[Any]) -> dict[str, Any] | None:
        """The body's inputs in one iteration; None when the node does not get that far."""
        if self.node.op == "Scan":
            slices = list(self._slices(iteration))
            inputs = [*state, *slices] if len(slices) == self.node.attributes["num_scan_inputs"] else None
        else:
            trips, wanted = (self.values.get(name) for name in (*self.node.inputs, "", "")[:2])
            is_over = (trips is not None and iteration >= trips.item()) or (
                wanted is not None and not wanted.all()
            )
            inputs = None if is_over else [np.array(iteration, np.int64), np.array(True), *state]
        if inputs is None:
            return None
        captured = {name: self.values[name] for name in self.body.captures if name in self.values}
        return dict(zip(self.body.inputs, inputs, strict=True)) | captured

    def _slices(self, iteration: int) -> Iterator[np.ndarray]:
        scanned, attributes = self.node.inputs[self.carried :], self.node.attributes
        axes, directions = (
            attributes.get(f"scan_input_{what}") or [0] * len(scanned) for what in ("axes", "directions")
        )
        for name, axis, backwards in zip(scanned, axes, directions, strict=True):
            if iteration < self.values[name].shape[axis]:
                yield np.asarray(self.values[name].take(-1 - iteration if backwards else iteration, axis))


def can_enter(piece: Piece) -> bool:
    """Whether both sides of a piece are the same kind of loop, with bodies that take and give as much."""
    a, b = piece.a.principal, piece.b.principal
    if not (
        a and b and a.op == b.op and a.op in ("Loop", "Scan") and "body" in a.bodies and "body" in b.bodies
    ):
        return False
    is_batched_scan = a.op == "Scan" and min(a.version or 0, b.version or 0) < 9
    bodies = a.bodies["body"], b.bodies["body"]
    return not is_batched_scan and len({(len(body.inputs), len(body.outputs)) for body in bodies}) == 1


def differing_iterations(
    subgraphs: SubgraphRunner, case: Case, piece: Piece, pairs: Mapping[str, TensorPair]
) -> Iterator[tuple[int, Case]]:
    """Each iteration in which B's body gives other results than A's, as a case of its own.

    `pairs` are the pairs of the two main graphs, by B's names.
    """
    a, b = _loops(subgraphs, piece)
    if not (a and b):
        return
    order = _order(a, b, pairs)
    state = a.first_state()
    for iteration in range(_MOST_ITERATIONS):
        progress.report("Running the loop's bodies", iteration)
        feed_a, feed_b = a.feed(iteration, state), b.feed(iteration, _for_b(state, order, b))
        if feed_a is None or feed_b is None:
            return
        if iteration == 0:
            bodies = _body_case(case, a, b, feed_a, feed_b, order, pairs)
            runners = [ModelRunner(subgraphs.worker, run.model, run.runtime) for run in (bodies.a, bodies.b)]
        made_a, made_b = (
            _attempt(runner, feed) for runner, feed in zip(runners, (feed_a, feed_b), strict=True)
        )
        if not made_a:
            return
        if not made_b or not all(
            metrics.measure(made_a[port.a], made_b[port.b], piece.eps).rounding
            for port in bodies.outputs
            if port.a and port.b
        ):
            runs = bodies.a._replace(feed=feed_a), bodies.b._replace(feed=feed_b)
            yield iteration, replace(bodies, a=runs[0], b=runs[1])
        results = [made_a[name] for name in a.body.outputs]
        if a.lead and not results[0].all():
            return
        state = results[a.lead :][: a.carried]


def _attempt(runner: ModelRunner, feed: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return runner.run(feed)
    except Timeout:
        raise
    except RunError:
        return {}


def _loops(subgraphs: SubgraphRunner, piece: Piece) -> list[_Loop | None]:
    """Both nodes with what they read: A's in its plain run, and B's when its piece is fed A's values."""
    found: list[_Loop | None] = []
    for side, run in (
        (piece.a, Capture(subgraphs.worker, subgraphs.reference.run, "loop")),
        (piece.b, subgraphs.cut(piece.sources)),
    ):
        node = side.principal
        assert node
        fed = {source.name_b: source for source in piece.sources} if side is piece.b else {}
        # Weights that the body reads from outside stay on disk, and become the body's own.
        names = [name for name in node.reads if name in node.inputs or side.model.constant(name) is None]
        values = run.values([name for name in names if name not in fed])
        for name in fed.keys() & names:
            pair = fed[name]
            (value,) = subgraphs.worker.call(
                tensor_store.fetch, [subgraphs.reference.hold([pair.name_a])[pair.name_a]]
            )
            values[name] = pair.for_b(value, subgraphs.dtype_b(pair))
        found.append(_Loop(node, values) if len(values) == len(names) else None)
    return found


def _order(a: _Loop, b: _Loop, pairs: Mapping[str, TensorPair]) -> list[int]:
    """For each result of B's body, the position of A's that it stands for."""
    positions = list(range(len(b.body.outputs) - b.lead))
    partners = [pairs[name].name_a if name in pairs else None for name in b.node.outputs]
    if len(partners) == len(positions) and set(partners) == set(a.node.outputs):
        order = [a.node.outputs.index(name or "") for name in partners]
        return order if sorted(order[: b.carried]) == positions[: b.carried] else positions
    return positions


def _for_b(state: list[Any], order: list[int], b: _Loop) -> list[Any]:
    """A's state in B's order and element types."""
    return [
        state[position].astype(first.dtype) if isinstance(first, np.ndarray) else state[position]
        for position, first in zip(order, b.first_state(), strict=False)
    ]


def _body_case(
    case: Case,
    a: _Loop,
    b: _Loop,
    feed_a: dict[str, Any],
    feed_b: dict[str, Any],
    order: list[int],
    pairs: Mapping[str, TensorPair],
) -> Case:
    results = [*range(a.lead), *(a.lead + position for position in order)]
    outputs = [Port(a.body.outputs[index], name) for index, name in zip(results, b.body.outputs, strict=True)]
    takes = list(range(len(a.body.inputs)))
    takes[2 * a.lead : 2 * a.lead + a.carried] = [2 * a.lead + position for position in order[: a.carried]]
    outer = {port.b: port.a for port in case.inputs} | {name: pair.name_a for name, pair in pairs.items()}
    inputs = [Port(a.body.inputs[index], name) for index, name in zip(takes, b.body.inputs, strict=True)]
    inputs += [
        Port(outer[name], name) for name in b.body.captures if name in feed_b and outer.get(name) in feed_a
    ]
    return replace(
        case,
        a=Run(_as_model(case.a.model, a.body, feed_a), case.a.runtime, feed_a, {}),
        b=Run(_as_model(case.b.model, b.body, feed_b), case.b.runtime, feed_b, {}),
        inputs=inputs,
        outputs=outputs,
        names={port.a: port.b for port in (*inputs, *outputs) if port.a and port.b},
    )


def _as_model(outer: Model, body: Scope, feed: Mapping[str, Any]) -> Model:
    """A body as a model of its own. What it reads from outside becomes its inputs and weights."""
    graph = deepcopy(body.proto)
    assert isinstance(graph, GraphProto)
    del graph.input[:], graph.output[:], graph.value_info[:]
    for name, value in feed.items():
        declared = body.declared.get(name) or outer.type_of(name) or _sequence_type(value)
        graph.input.add(
            name=name, type=capture.tensor_type(value.dtype) if isinstance(value, np.ndarray) else declared
        )
    for name in dict.fromkeys(body.outputs):
        graph.output.add(name=name)
    for name in body.captures:
        if isinstance(weight := None if name in feed else outer.constant(name), SparseTensorProto):
            graph.sparse_initializer.append(weight)
            graph.sparse_initializer[-1].values.name = name
        elif weight is not None:
            graph.initializer.append(weight)
            graph.initializer[-1].name = name
    source = outer.proto
    return outer.derive(
        ModelProto(
            ir_version=max(source.ir_version, 4),
            opset_import=source.opset_import,
            functions=source.functions,
            graph=graph,
        )
    )


def _sequence_type(value: Any) -> TypeProto:
    is_filled = isinstance(value, list) and value
    item = (
        capture.tensor_type(value[0].dtype)
        if is_filled
        else helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    )
    return helper.make_sequence_type_proto(item)
